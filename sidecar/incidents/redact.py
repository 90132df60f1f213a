"""Keeps secrets out of incidents. Jobs echo their arguments and URLs, and incidents are sent to other people."""

import json
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import pairwise
from typing import Any
from urllib.parse import quote, unquote

from msgspec.structs import replace

from sidecar.incidents.secret_shapes import Span, is_secret_setting, secret_spans
from sidecar.model import Incident
from sidecar.observations.errors import MASK

_SHORTEST_SECRET = 5
_SHORTEST_URL_TOKEN = 12
_FRAGMENT_CHARS = 8

_RANDOM_RUN = re.compile(r"(?<![A-Za-z0-9])(?=[A-Za-z]*[0-9])(?=[0-9]*[A-Za-z])[A-Za-z0-9]{20,}")
_RUN = re.compile(rf"[A-Za-z0-9]{{{_FRAGMENT_CHARS},}}")
_URL_PASSWORD = re.compile(r"://[^\s/@:]*:([^\s/]+)@")
_ONE_LINE = re.compile(r"[^\n]+")


class Redactor:
    """Masks the secrets that it has learned, and any that `secret_spans` recognises by shape.

    All are looked for in the original text, so that masking one cannot hide the name or the rest of another. Give
    it text that is still whole: a value without its name has no shape. Masking twice changes nothing, and line
    breaks stay. Of a long random secret, fragments are masked too, because jobs wrap and shorten their own lines.
    """

    def __init__(self) -> None:
        # Both are replaced and never changed, since other threads mask text meanwhile.
        self._secrets: frozenset[str] = frozenset()
        self._fragments: frozenset[str] = frozenset()

    def learn_command(self, words: Sequence[str]) -> None:
        options = [(name, value) for name, value in pairwise(words) if name.startswith("-") and "=" not in name]
        settings = [(name, value) for name, value in options if not value.startswith("-")]
        settings += [(name, value) for name, _, value in (word.partition("=") for word in words) if " " not in name]
        self._learn(value for name, value in settings if is_secret_setting(name, value))
        self._learn_from_texts(words)

    def learn_environment(self, environment: Mapping[str, str]) -> None:
        self._learn(value for name, value in environment.items() if is_secret_setting(name, value))
        self._learn_from_texts(environment.values())

    def learn_urls(self, urls: Iterable[str]) -> None:
        """Any long part of a receiver's URL may be its token."""
        for url in urls:
            long_parts = (part for part in re.split(r"[/:@?&=#]", url) if len(part) >= _SHORTEST_URL_TOKEN)
            self._learn([url, *_URL_PASSWORD.findall(url), *long_parts])

    def text(self, text: str) -> str:
        pieces: list[str] = []
        copied = 0
        for start, end in _joined([*self._learned_spans(text), *secret_spans(text)]):
            pieces += text[copied:start], _ONE_LINE.sub(MASK, text[start:end])
            copied = end
        return "".join(pieces) + text[copied:]

    def incident(self, incident: Incident) -> Incident:
        return replace(
            incident,
            summary=self.text(incident.summary),
            reason=self.text(incident.reason),
            advice=self.text(incident.advice),
            key=self.text(incident.key),
            details=self._within(incident.details),
            evidence=tuple(replace(line, text=self.text(line.text)) for line in incident.evidence),
        )

    def _within(self, value: Any) -> Any:
        if isinstance(value, dict):
            return {key: self._within(item) for key, item in value.items()}
        if isinstance(value, list | tuple):
            return [self._within(item) for item in value]
        return self.text(value) if isinstance(value, str) else value

    def _learned_spans(self, text: str) -> Iterator[Span]:
        for secret in self._secrets:
            at = -1
            while (at := text.find(secret, at + 1)) >= 0:
                yield at, at + len(secret)
        if self._fragments:
            for run in _RUN.finditer(text):
                for at, fragment in enumerate(_fragments_of(run[0]), run.start()):
                    if fragment in self._fragments:
                        yield at, at + _FRAGMENT_CHARS

    def _learn_from_texts(self, texts: Iterable[str]) -> None:
        """A word of a command may be a whole script, and a variable may hold a URL or more options."""
        for text in texts:
            self._learn([*(text[start:end] for start, end in secret_spans(text)), *_URL_PASSWORD.findall(text)])

    def _learn(self, secrets: Iterable[str]) -> None:
        lines = {line.strip() for secret in secrets for line in secret.splitlines()}
        lines = {line for line in lines if len(line) >= _SHORTEST_SECRET}
        self._secrets |= {form for line in lines for form in _spellings(line) if len(form) >= _SHORTEST_SECRET}
        runs = [run for line in lines for run in _RANDOM_RUN.findall(line)]
        self._fragments |= {fragment for run in runs for fragment in _fragments_of(run)}


def _spellings(secret: str) -> set[str]:
    """As it is, in a URL, in JSON and in a Python string."""
    in_url = quote(secret, safe="", errors="replace")
    return {secret, unquote(secret), in_url, json.dumps(secret)[1:-1], repr(secret)[1:-1]}


def _fragments_of(run: str) -> Iterator[str]:
    return (run[at : at + _FRAGMENT_CHARS] for at in range(len(run) - _FRAGMENT_CHARS + 1))


def _joined(spans: list[Span]) -> list[Span]:
    """In order, with those that overlap or touch made one."""
    joined: list[Span] = []
    for start, end in sorted(spans):
        if joined and start <= joined[-1][1]:
            joined[-1] = joined[-1][0], max(end, joined[-1][1])
        else:
            joined.append((start, end))
    return joined
