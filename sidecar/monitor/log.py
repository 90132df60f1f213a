"""Sets up the tool's own log: `sidecar.log` in the record, and `--debug`.

Only the `sidecar` logger is listened to. Libraries' loggers are not, since Apprise's and urllib3's quote URLs.
"""

import contextlib
import functools
import logging
import sys
import threading
import time
from collections.abc import Callable, Iterable
from datetime import UTC, datetime
from types import TracebackType
from typing import TYPE_CHECKING

from sidecar.model import Change, Report
from sidecar.render.verdict import headline
from sidecar.render.words import printable

if TYPE_CHECKING:
    from sidecar.outputs.record import Record

MAX_ENTRY_CHARS = 20_000
LAST_WRITE_SECONDS = 1.0

Write = Callable[[str], object]

_our_logger = logging.getLogger("sidecar")
log = logging.getLogger(__name__)


class _LineHandler(logging.Handler):
    """Redacts an entry with its traceback, and passes it on with the time, level and module before every line."""

    def __init__(self, level: int, write: Write, redact: Callable[[str], str], margin: str = "") -> None:
        super().__init__(level)
        self._write, self._redact, self._margin = write, redact, margin

    def emit(self, record: logging.LogRecord) -> None:
        moment = datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds").replace("+00:00", "Z")
        head = f"{self._margin}{moment} {record.levelname} {record.name.removeprefix('sidecar.')}:"
        # A fault in logging must not reach the caller, and `handleError` would print the entry unredacted.
        with contextlib.suppress(Exception):
            text = self._redact(self.format(record))
            if len(text) > MAX_ENTRY_CHARS:
                text = f"{text[: MAX_ENTRY_CHARS // 2]}\n…\n{text[-MAX_ENTRY_CHARS // 2 :]}"
            self._write("".join(f"{head} {printable(line)}\n" for line in text.split("\n")))


def start_log(redact: Callable[[str], str], record: "Record", debug: Write | None) -> None:
    """For a monitor: from INFO to the record, and from DEBUG to `debug` if that is given."""
    handlers = [_LineHandler(logging.INFO, record.add_to_log, redact)]
    if debug:
        handlers.append(_debug_handler(debug, redact))
    _use(handlers)
    _log_uncaught_errors(record)


def print_log(redact: Callable[[str], str], *, debug: bool) -> None:
    """For a command that has no record. Without `debug`, it only says once that there is a traceback to be had."""

    @functools.cache
    def hint() -> None:
        sys.stderr.write("sidecar: A part of sidecar failed. Run the command again with --debug for the traceback.\n")

    _use([_debug_handler(sys.stderr.write, redact) if debug else _LineHandler(logging.ERROR, lambda _: hint(), redact)])


def log_changes(changes: Iterable[Change]) -> None:
    for change in changes:
        found = change.incident
        log.info("Incident %d %s: %s %s: %s", found.id, change.event, found.severity, found.kind, found.summary)


def log_verdict(report: Report) -> None:
    log.info("Verdict: %s", headline(report))
    for found in report.incidents:
        log.debug("Incident %d: key %s, role %s, caused by %s", found.id, found.key, found.role, found.caused_by)
    for spot in report.blind_spots:
        log.info("Not seen (%s): %s", spot.code, spot.message)


def _debug_handler(write: Write, redact: Callable[[str], str]) -> _LineHandler:
    """The margin marks the lines as ours, so that none is read back as the job's."""
    return _LineHandler(logging.DEBUG, write, redact, margin="sidecar: ")


def _use(handlers: list[_LineHandler]) -> None:
    _our_logger.handlers = list(handlers)
    _our_logger.setLevel(min(handler.level for handler in handlers))


def _log_uncaught_errors(record: "Record") -> None:
    in_main_thread, in_other_thread = sys.excepthook, threading.excepthook

    def monitor_died(kind: type[BaseException], error: BaseException, traceback: TracebackType | None) -> None:
        log.critical("The monitor died", exc_info=error)
        deadline = time.monotonic() + LAST_WRITE_SECONDS
        while record.pending() and time.monotonic() < deadline:
            time.sleep(0.01)
        in_main_thread(kind, error, traceback)

    def thread_died(death: threading.ExceptHookArgs) -> None:
        log.error("A thread died", exc_info=death.exc_value)
        in_other_thread(death)

    sys.excepthook, threading.excepthook = monitor_died, thread_died
