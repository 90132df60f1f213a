"""Keeps secrets out of incidents. Jobs echo their arguments and URLs, and incidents are sent to other people."""

import re
from collections.abc import Iterable, Mapping, Sequence
from itertools import pairwise
from typing import Any
from urllib.parse import unquote

import msgspec

from sidecar.model import Incident

MASK = "***"
_SHORTEST_SECRET = 5
_SHORTEST_URL_TOKEN = 12

_NAME = (
    r"(?:(?<!pad.)(?<![be]os.)(?<!unk.)(?<!mask.)(?<!sep.)(?<!cls.)token|secret|passw(?:or)?d|passphrase|credentials?"
    r"|(?:api|access|secret|private|licen[cs]e|auth|wandb|account)[-_.]?key)"
)
_SECRET_NAME = re.compile(rf"[-+\w.]*{_NAME}", re.IGNORECASE)
_ASSIGNMENT = re.compile(rf"""{_NAME}(?:=|["']: ?)["']?([^\s"',&]+)""", re.IGNORECASE)
_OPTION_IN_SCRIPT = re.compile(rf"""--[-\w.]{{0,40}}{_NAME} +["']?([^\s"']+)""", re.IGNORECASE)
_ALWAYS_SECRET = re.compile(
    r"(?<=://)[^\s/@:]{0,200}:[^\s/@]{1,200}(?=@)"
    r"|(?P<kept>[?&][\w-]{0,30}(?:token|key|secret|sig|signature|password|credential)=|\bBearer )[^\s&\"']{8,}"
    r"|\bhf_[A-Za-z0-9]{30,}",
    re.IGNORECASE,
)


class Redactor:
    def __init__(self) -> None:
        self._secrets: list[str] = []

    def learn_command(self, words: Sequence[str]) -> None:
        self._learn(value for name, value in pairwise(words) if _is_secret_option(name) and value[:1] != "-")
        self._learn(word.partition("=")[2] for word in words if _SECRET_NAME.fullmatch(word.partition("=")[0]))
        for pattern in (_ASSIGNMENT, _OPTION_IN_SCRIPT):
            self._learn(value for word in words for value in pattern.findall(word))
        self._learn(password for word in words for password in _url_passwords(word))

    def learn_environment(self, environment: Mapping[str, str]) -> None:
        self._learn(value for name, value in environment.items() if _SECRET_NAME.fullmatch(name))

    def learn_urls(self, urls: Iterable[str]) -> None:
        """Any long part of a receiver's URL may be its token."""
        for url in urls:
            parts = re.split(r"[/:@?&=#]", url)
            self._learn([url, *_url_passwords(url), *(part for part in parts if len(part) >= _SHORTEST_URL_TOKEN)])

    def text(self, text: str) -> str:
        for secret in self._secrets:
            text = text.replace(secret, MASK)
        return _ALWAYS_SECRET.sub(lambda match: (match["kept"] or "") + MASK, text)

    def incident(self, incident: Incident) -> Incident:
        return msgspec.structs.replace(
            incident,
            summary=self.text(incident.summary),
            reason=self.text(incident.reason),
            advice=self.text(incident.advice),
            key=self.text(incident.key),
            details=self._within(incident.details),
            evidence=tuple(msgspec.structs.replace(line, text=self.text(line.text)) for line in incident.evidence),
        )

    def _within(self, value: Any) -> Any:
        if isinstance(value, dict):
            return {key: self._within(item) for key, item in value.items()}
        if isinstance(value, list | tuple):
            return [self._within(item) for item in value]
        return self.text(value) if isinstance(value, str) else value

    def _learn(self, secrets: Iterable[str]) -> None:
        found = {form for secret in secrets for form in (secret, unquote(secret)) if _could_be_secret(form)}
        self._secrets = sorted(found.union(self._secrets), key=len, reverse=True)


def _is_secret_option(word: str) -> bool:
    return word.startswith("-") and bool(_SECRET_NAME.fullmatch(word))


def _could_be_secret(value: str) -> bool:
    return len(value) >= _SHORTEST_SECRET and value.lower() != "false"


def _url_passwords(text: str) -> list[str]:
    return re.findall(r"://[^\s/@:]*:([^\s/@]+)@", text)
