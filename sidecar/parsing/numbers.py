"""Numbers as programs print them and as people save them.

A line's *shape* is the line with every digit made a 0. The patterns here are written for shapes.
"""

import math
import re
import unicodedata

Span = tuple[int, int]

TO_SHAPE = bytes.maketrans(b"123456789", b"000000000")

INTEGER = r"(?:0{1,3}(?:,000){1,4}(?!0)|0{1,18}+)"
# A date or the next rank's line may be glued to a value, so it does not always end at a word boundary.
_DECIMALS = r"\.(?:0{1,24}?(?=0000[-/]00[-/]00)|0{1,60}+|(?![A-Za-z.]))"
_NON_FINITE = (
    r"(?:\.?(?:nan|NaN|Nan)(?:\(s?ind\)|x{3,9})?(?:(?![a-z_])|(?=step|epoch|iter|train|loss))"
    r"|[Ii]nf(?:inity|x{3,9})?(?![a-z_])|(?:NAN|INF)(?![A-Za-z_])|0\.#(?:QNAN|IND|INF)0*)"
)
VALUE = rf"[-+]?(?:{_NON_FINITE}|(?:0{{1,3}}(?:,000){{1,4}}(?!0)|0++)(?:{_DECIMALS})?(?:[eE][-+]?0{{1,3}})?|\.0++)"

_MULTIPLES = {"k": 1e3, "K": 1e3, "M": 1e6, "G": 1e9, "T": 1e12}
_WRAPPED = re.compile(r"(?:\[|(?:tf\.)?tensor\(\[?|np\.float\d+\(|array\(\[?)([^,)\]]+).*", re.IGNORECASE)
_NAN = re.compile(r"[-+]?(?:\.?nan(?:\(\w*\)|x+)?|\d\.#(?:ind|[qs]nan)\d*)", re.IGNORECASE)
_INFINITY = re.compile(r"[-+]?(?:infx+|\d\.#inf\d*|∞)", re.IGNORECASE)
_PART_OF_TOTAL = re.compile(r"(\d+) ?/ ?\d+")
_GROUPED = re.compile(r"[1-9]\d{0,2}([.,])\d{3}(?:\1\d{3})*")


def read_number(text: str, *, whole: bool = False) -> float | None:
    """The number that `text` spells, or None if it spells none.

    Besides what `float` takes, this reads `tensor(0.5)`, `2K`, `50/200`, `1 234,5`, PaddleOCR's `nanxxx`, and Windows's
    `-nan(ind)` and `1.#INF`. `1,500` and `1.500` are 1500 where a `whole` number is expected, and otherwise 1.5.
    """
    if not whole or text.isdigit():
        try:
            return float(text)
        except ValueError:
            pass
    text = unicodedata.normalize("NFKC", text).strip().replace("\u2212", "-")
    if inner := _WRAPPED.fullmatch(text) or _PART_OF_TOTAL.fullmatch(text):
        text = inner[1]
    if _NAN.fullmatch(text):
        return math.nan
    if _INFINITY.fullmatch(text):
        return -math.inf if text.startswith("-") else math.inf
    multiple = 1.0
    if text[-1:] in _MULTIPLES:
        text, multiple, whole = text[:-1], _MULTIPLES[text[-1]], False
    try:
        return float(_without_separators(text, whole=whole)) * multiple
    except ValueError:
        return None


def _without_separators(text: str, *, whole: bool) -> str:
    text = text.replace(" ", "").replace("'", "")
    if whole and (grouped := _GROUPED.fullmatch(text)):
        return text.replace(grouped[1], "")
    thousands = "." if text.rfind(",") > text.rfind(".") else ","
    return text.replace(thousands, "").replace(",", ".")


def read_logged_number(text: str) -> float | None:
    """Like `read_number`, for a log, where a comma only ever separates thousands."""
    try:
        return float(text)
    except ValueError:
        return read_number(text.replace(",", ""))


def is_non_finite(text: str) -> bool:
    return "n" in text or "N" in text or "#" in text


def all_finite(values: dict[str, float]) -> bool:
    return all(map(math.isfinite, values.values()))
