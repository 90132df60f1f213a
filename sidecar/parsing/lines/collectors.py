"""Takes off the wrapping that log collectors put round each line: Docker's JSON, CRI and kubectl."""

import re
from collections.abc import Callable

import msgspec

LINES_TO_DECIDE = 20
_PREFIX_BYTES = 400
_MAX_WRAPPED_BYTES = 1 << 20

_STAMP = rb"\d{4}-\d\d-\d\dT\d\d:\d\d:\d\d(?:\.\d{1,9})?(?:Z|[+-]\d\d:\d\d)"
_DOCKER = re.compile(rb'^\{"log": ?".*\n', re.MULTILINE)
_CRI = re.compile(rb"^" + _STAMP + rb" std(?:out|err) (?:F ?|P (.*)\n)", re.MULTILINE)
_KUBECTL = re.compile(rb"^(?:\[pod/[\w./-]{1,330}\] (?:" + _STAMP + rb" )?|" + _STAMP + rb" )", re.MULTILINE)


class _DockerLine(msgspec.Struct):
    log: str


def _docker_text(match: re.Match[bytes]) -> bytes:
    try:
        return msgspec.json.decode(match[0], type=_DockerLine).log.encode()
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError):
        return match[0]


_COLLECTORS: tuple[tuple[re.Pattern[bytes], Callable[[bytes], bytes]], ...] = (
    (re.compile(rb'\{"log": ?"'), lambda lines: _DOCKER.sub(_docker_text, lines)),
    (re.compile(_STAMP + rb" std(?:out|err) [FP]"), lambda lines: _CRI.sub(rb"\1", lines)),
    (_KUBECTL, lambda lines: _KUBECTL.sub(b"", lines)),
)


class Unwrapper:
    """The first lines decide which collector wrote the log, if any. An ordinary log then costs nothing here."""

    def __init__(self) -> None:
        self._unwrap: Callable[[bytes], bytes] | None = None
        self._lines_left = LINES_TO_DECIDE
        self._mid_line = False
        self._held = b""

    def feed(self, data: bytes) -> bytes:
        data, self._held = self._held + data, b""
        plain = b""
        if self._unwrap is None:
            plain, data = self._decide(data)
        if self._unwrap is None:
            return plain
        end = data.rfind(b"\n") + 1
        if len(data) - end > _MAX_WRAPPED_BYTES:
            end = len(data)
        self._held = data[end:]
        return plain + self._unwrap(data[:end])

    def flush(self) -> bytes:
        held, self._held = self._held, b""
        return self._unwrap(held + b"\n") if held and self._unwrap else held

    def _decide(self, data: bytes) -> tuple[bytes, bytes]:
        """Splits `data` into what is plain and what begins with a collector's line."""
        start = 0
        while self._lines_left and start < len(data):
            end = data.find(b"\n", start) + 1
            if not self._mid_line:
                self._unwrap = next((unwrap for mark, unwrap in _COLLECTORS if mark.match(data, start)), None)
                undecided = not end and len(data) - start < _PREFIX_BYTES and b"\r" not in data[start:]
                if undecided:
                    self._unwrap, self._held = None, data[start:]
                if undecided or self._unwrap:
                    return data[:start], data[start:]
            self._mid_line = not end
            if end:
                self._lines_left -= 1
            start = end or len(data)
        return data, b""
