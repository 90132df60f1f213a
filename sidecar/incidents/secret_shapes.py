"""Recognises a secret that nobody told us about: by the name beside it, or by its own form."""

import re
from collections.abc import Iterator
from enum import Enum, auto

Span = tuple[int, int]

_MAX_NAME_CHARS = 60
_JUDGED_CHARS = 200
"""A value is judged by its start, which keeps the time linear in the length of the text."""
_SHORTEST_TOKEN = 8

_KEYWORD = re.compile(r"(?i)(?:key|token|pass|pwd|secret|cred|auth|login|[_-]pat\b)[\w-]{0,40}")
_NAME_START = re.compile(r"[\w.-]*")
_WORD = re.compile(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])")
_PASSWORD = re.compile(r"(?:passw(?:or)?d|passphrase|secret|credentials?|creds)$")
_ACCESS_KEY = re.compile(
    r"(?:api|access|secret|private|licen[cs]e|auth|account|master|encryption|signing|client|subscription|app|service"
    r"|wandb|openai|anthropic|comet|kaggle) ?key(?: id)?s?$"
)
_HARMLESS_QUALIFIER = re.compile(
    r"pad|[be]os|eo[dt]|unk|mask|sep|cls|start|end|stop|special|blank|image|video|audio|placeholder|instance|class"
    r"|next|last|first|second|per|max|min|num|new|sort|label|text|target|input|output|metric|monitor|loss|data"
    r"|dataset|split|cache|primary|public|group|state|rng|prng|random|forward|backward|single|multi"
)

_SEPARATOR = re.compile(
    r"""\\{0,3}["']?\]?\ {0,40}(?::\ ?str\ ?=|:=|=>|=(?!=)|(?P<colon>:)(?!:)|\.{3,200}(?=\ )|[|│])[\ \t]{0,80}
      | (?P<listed>\\{0,3}["'],\ ?)(?=\\{0,3}["'])
      | >(?=[^<\n]{1,200}</)
      | (?P<space>(?:\ is:?)?[\ \t]{1,80})""",
    re.VERBOSE,
)
_VALUE = re.compile(
    r"""(?:\w{0,12}[(\[])?[bru]?(?: (?P<escape>\\{1,3})(?P<inner>["'])(?P<escaped>(?:(?!(?P=escape)(?P=inner)).)*)
                                  | (?P<quote>["'`])(?P<quoted>(?:\\.|(?!(?P=quote)).)*) )
      | (?P<bare>(?:(?![,;&][\w.-]{1,40}[=:]|</|\\[n"']|["'](?!\w))\S)+)""",
    re.VERBOSE,
)
_REST_OF_LINE = re.compile(r"[^\n#]*[^\s#]")
_NO_VALUE = re.compile(
    r"(?i:none|null|nil|true|false|yes|no|required|optional|missing|str|\*+|\.+|-+)"
    r"|\$[A-Z_]+|\$?\{.*|\$\(.*|<[^>]*>|\[[A-Z]+\]?|%s|--[a-z].*"
)
_CODE = re.compile(
    r"(?:self|args|cfg|config|os|settings|opts?|FLAGS)[.\[].*|[a-z_.]+\((?:[a-z_.]*\)?)"
    r"|(?:[a-z_.]*[_.])?(?:token|key)|[a-z_.]*[_.]password"
)
_NUMBER = re.compile(r"[-+]?[\d.,]+(?:e[-+]?\d+)?[a-z/%]{0,4}")
_PATH = re.compile(r"[~.]{0,2}/[\w.-]+(?:/[\w.-]*)*")
_LONG_WORD = re.compile(r"[A-Za-z0-9]{10,}")
_UUID = re.compile(r"[0-9a-f]{8}(?:-[0-9a-f]{4}){3}")

_BY_FORM = re.compile(
    r"""://(?P<login>[^\s/@:]{0,200}:[^\s/"']{1,2000}|[\w-]{20,200})@
      | (?i:[?&][\w-]{0,30}(?:token|key|secret|sig|signature|password|credential))=(?P<query>[^\s&"']{8,})
      | (?i:authorization)\\?["']?\]?\ ?[:=,]\ ?b?\\?["']?(?:[A-Za-z][\w-]{2,20}\ (?=[^\s"']{6})|(?=[^\s"']{12}))
            (?P<header>[^\s"'\\]+)
      | \b(?i:bearer)\ (?P<bearer>(?![a-z]{1,16}\b(?![-.]\w))[\w.~+/=-]{8,})
      | \b(?i:cookie)["']?:\ ["']?(?P<cookie>[\w.-]{1,80}=[^\n"']+)
      | \s(?:-u|--user)[\ =]["']?[\w.@-]{1,80}:(?P<curl>(?!\d+\s)[^\s"'/:]{4,})
      | (?:hooks\.slack\.com/\w{1,20}|/api/webhooks|/webhookb2)/(?P<webhook>[\w/@-]{16,})
      | api\.telegram\.org/bot(?P<bot>[\w:-]{16,})
      | (?<![A-Za-z0-9])(?P<prefixed>
            (?:hf_|api_org_|gh[pousr]_|npm_|gsk_|r8_|dapi|[sr]k_live_)[A-Za-z0-9]{24,}
          | (?:github_pat_|glpat-|xox[abeprs]-|xapp-|nvapi-|pypi-AgE|wandb_v1_|dckr_pat_|AIza|ya29\.)[\w.-]{16,}
          | sk-(?=[\w-]{0,40}[A-Z0-9])[\w-]{20,}
          | A[KS]IA[A-Z0-9]{16}\b
          | eyJ(?=[\w-]{10,99}\.|[\w-]{100})[\w.-]+ )
      | PRIVATE\ KEY(?:\ BLOCK)?-----(?P<pem>(?:(?:\\n|\s)*+[A-Za-z0-9+/=]{16,}+)++(?:(?:\\n|\s)[A-Za-z0-9+/=]+)?)
      # Lines of a key whose first line is out of sight. A path or a hash has not this mixture of characters.
      | (?<![^\s:])(?P<pem_lines>(?=[a-z0-9+/]{0,20}[A-Z])(?=[A-Z0-9+/]{0,20}[a-z])(?=[A-Za-z/]{0,60}[0-9+])
            (?:[A-Za-z0-9+/]{64}|[A-Za-z0-9+/]{70})$(?:\n[A-Za-z0-9+/=]+$)*)
      | (?<![^\s:])(?P<pem_end>[A-Za-z0-9+/=]{1,70}+)(?=\s[^\n]{0,80}?-----END\ [A-Z\ ]{0,20}PRIVATE)""",
    re.VERBOSE | re.MULTILINE,
)


class _Name(Enum):
    """How much a name says about the value beside it."""

    PASSWORD = auto()
    """Any value is secret."""
    TOKEN = auto()
    """A value is secret unless it is short, or a number."""
    AMBIGUOUS = auto()
    """Such as `key`: only a value that looks random is secret."""
    ORDINARY = auto()


def secret_spans(text: str) -> Iterator[Span]:
    """Where the secrets are, in no order. They may overlap."""
    for found in _BY_FORM.finditer(text):
        yield found.span(found.lastgroup or 0)
    at = 0
    while keyword := _KEYWORD.search(text, at):
        at = keyword.end()
        if span := _value_beside(text, keyword):
            yield span
            at = max(at, span[1])


def is_secret_setting(name: str, value: str) -> bool:
    """For a variable or an option, whose name and value are known apart."""
    kind = _kind_of(name.upper().replace("-", "_"))
    if kind is _Name.TOKEN and not name.upper().endswith("KEY"):
        kind = _Name.PASSWORD
    return _is_secret(kind, value)


def _looks_random(value: str) -> bool:
    for word in _LONG_WORD.findall(value):
        digits_inside = not word.isdigit() and any(character.isdigit() for character in word)
        if digits_inside or (re.search(r"[A-Z]{3}", word) and re.search(r"[a-z]{3}", word)):
            return True
    return bool(_UUID.search(value))


def _value_beside(text: str, keyword: re.Match[str]) -> Span | None:
    """The secret after the name that holds the keyword, if there is one."""
    if not (separator := _SEPARATOR.match(text, keyword.end())):
        return None
    before = text[max(0, keyword.start() - _MAX_NAME_CHARS) : keyword.start()]
    name_start = keyword.start() - len(_NAME_START.findall(before[::-1])[0])
    name, at = text[name_start : keyword.end()], separator.end()
    kind = _kind_of(name)
    if kind is _Name.ORDINARY or not (found := _VALUE.match(text, at, at + _JUDGED_CHARS)):
        return None
    value = text[slice(*_span_of(found))]
    if found["bare"] and (_CODE.fullmatch(value) or value == name):
        return None
    is_option = name.startswith("-")
    starts_line = not text[max(0, name_start - _MAX_NAME_CHARS) : name_start].rpartition("\n")[2].strip()
    in_a_sentence = found["bare"] and value.isalpha() and re.match(r" [a-z]", text[found.end() : found.end() + 2])
    if separator["space"] or separator["listed"]:
        if not (is_option or (separator["listed"] and name.isupper())):
            kind = _Name.AMBIGUOUS
    elif separator["colon"] and in_a_sentence and not starts_line:
        kind = _Name.AMBIGUOUS
    if not _is_secret(kind, value):
        return None
    yaml_phrase = kind is _Name.PASSWORD and separator["colon"] and in_a_sentence
    if yaml_phrase and (rest := _REST_OF_LINE.match(text, at)):
        return rest.span()
    return _span_of(_VALUE.match(text, at) or found)


def _span_of(value: re.Match[str]) -> Span:
    if value["bare"]:
        return value.start(), value.start() + len(value["bare"].rstrip(",;.)]}"))
    return value.span("quoted" if value["quote"] else "escaped")


def _kind_of(name: str) -> _Name:
    words = [word.lower() for word in _WORD.findall(name)]
    phrase = " ".join(words)
    qualifier, last = ["", "", *words][-2:]
    harmless = bool(_HARMLESS_QUALIFIER.fullmatch(qualifier))
    if _PASSWORD.search(last) or _ACCESS_KEY.search(phrase):
        return _Name.PASSWORD
    if last in ("pass", "pwd", "pat") and qualifier and not harmless:
        return _Name.PASSWORD if name.isupper() else _Name.TOKEN
    if not harmless and (last.endswith("token") or (last == "key" and qualifier and name.isupper())):
        return _Name.TOKEN
    if last in ("key", "token", "pass", "pwd", "auth", "login"):
        return _Name.AMBIGUOUS
    # As in SECRET_KEY_BASE or HF_TOKEN_WRITE.
    inside = {"token", "secret", "secrets", "password"}.intersection(words) or "api key" in phrase
    return _Name.AMBIGUOUS if inside else _Name.ORDINARY


def _is_secret(kind: _Name, value: str) -> bool:
    if kind is _Name.ORDINARY or not value or _NO_VALUE.fullmatch(value):
        return False
    if _PATH.fullmatch(value) and not _looks_random(value.rpartition("/")[2]):
        return False
    if kind is _Name.TOKEN:
        return len(value) >= _SHORTEST_TOKEN and not _NUMBER.fullmatch(value)
    return kind is _Name.PASSWORD or _looks_random(value)
