"""Removes what we wrote into the job's log. Our notices quote its errors, and must not be read as more of them."""

import re

from sidecar.model import Kind
from sidecar.rules.patterns import compiled

_MARGIN = compiled("sidecar: ")  # RE2 finds plain text several times faster than `in`
_KIND = "|".join(Kind)
_HEADING = r"(?=.{13}[ ]{2}[^ ])[A-Z][a-z]+(?: [a-z]+){0,2}  "
"""A verdict's row starts with a heading, padded to 15 columns."""
# Logs outlive releases: add to these, and remove none.
_OPENINGS = (
    rf"(?P<notice>CRITICAL|warning|resolved) (?:{_KIND}): ",
    rf"(?P<verdict>[^\r\n]{{1,200}}? (?:(?:is FAILING|FAILED)(?:: (?:{_KIND})|(?= \())"
    r"|(?:is running|finished) (?:healthy|with warnings|with no failure seen)|shows (?:warnings but )?no failure"
    r"|ended for an unknown reason))(?= \(|, but no |[\r\n])",
    rf"  (?:{_HEADING}| {{15}})",
    r"\d{4}-\d\d-\d\dT[\d:.]+Z (?:DEBUG|INFO|WARNING|ERROR|CRITICAL) [\w.]+:",
    r"watching [^\r\n]{1,200}; status and metrics at |Stopping the job for \w+: |Could not stop process \d",
    r"The job will be stopped for \w+ in |Resume from /",
    rf"job [^\r\n]{{1,200}}? (?:has failed: (?:{_KIND})\b|goes on: )",
    r"Waiting up to \S+ s for Prometheus|Gave up waiting for a receiver|A part of sidecar failed",
    r"the monitor (?:did not finish|keeps crashing)|some of the job's output could not be written",
    # This one goes on in any words, so only its place tells it from "the storage sidecar: warning: …".
    r"(?<![A-Za-z][ _-]sidecar: )warning: ",
)
_OUR_LINE = re.compile(rf"sidecar: (?:{'|'.join(_OPENINGS)})[^\r\n]*".encode())
_ADVICE = re.compile(rb"[\r\n][^\r\n]{0,80}?sidecar: [^\r\n]*")
_REST_OF_SENTENCE = re.compile(rb"[\r\n] {9}[^ \r\n][^\r\n]*")
_NEXT_SENTENCE = re.compile(rb"[\r\n] {9}[A-Z`][^\r\n]*")
_VERDICT_ROW = re.compile(rf"[\r\n]  (?:{_HEADING}| {{15}}[^ \r\n])[^\r\n]*".encode())


class OwnLineRemover:
    """Knows our lines by their words, not by `sidecar: ` alone, which a job may print too.

    Some go on in the next lines: a critical notice has its advice there, and on a terminal a notice is wrapped and
    a verdict's rows have no margin. Every line break stays, so that line numbers do.
    """

    def __init__(self) -> None:
        self._latest: re.Match[bytes] | None = None
        """Our latest line, until one of the job's follows it."""
        self._advice_due = self._mid_sentence = False
        self.removed: list[tuple[int, str]] = []
        """What the last call took out, each with its offset in the result."""

    def remove(self, lines: bytes) -> bytes:
        """`lines` are whole: the last byte is a line break."""
        self.removed = []
        if not self._latest and not _MARGIN.search(lines):
            return lines
        lines = b"\n" + lines
        kept: list[bytes] = []
        at, length = 0, -1
        while True:
            while more := self._continuation(lines, at):
                kept.append(more[0][:1])
                length += 1
                self.removed.append((length, more[0][1:].decode()))
                at, self._mid_sentence = more.end(), not more[0].endswith(b".")
            if at < len(lines) - 1:
                self._latest = None
            if not (ours := _OUR_LINE.search(lines, at)):
                return b"".join([*kept, lines[at:]])[1:]
            kept.append(lines[at : ours.start()])
            length += len(kept[-1])
            self.removed.append((length, ours[0].decode()))
            at, self._mid_sentence = ours.end(), not ours[0].endswith(b".")
            self._latest, self._advice_due = ours, ours["notice"] == b"CRITICAL"

    def _continuation(self, lines: bytes, at: int) -> re.Match[bytes] | None:
        """The line after the break at `at`, if it belongs to our latest one."""
        if not self._latest:
            return None
        if self._latest["verdict"]:
            return _VERDICT_ROW.match(lines, at)
        wrapped = _REST_OF_SENTENCE if self._mid_sentence else _NEXT_SENTENCE
        if self._latest["notice"] and (rest := wrapped.match(lines, at)):
            return rest
        if self._advice_due and (advice := _ADVICE.match(lines, at)) and not _OUR_LINE.search(advice[0] + b"\n"):
            self._advice_due = False
            return advice
        return None
