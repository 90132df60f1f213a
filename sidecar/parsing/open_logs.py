"""The logs that are being read, each with its own parsers."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import NamedTuple

from sidecar.guard import Guard
from sidecar.observations import LogChunk, LogEnd, Observation
from sidecar.parsing.checkpoints.mentions import mentions_in
from sidecar.parsing.errors.signatures import Signatures
from sidecar.parsing.lines.block import Block
from sidecar.parsing.log import LogParser

MAX_OPEN_LOGS = 512
BAR_QUIET_SECONDS = 0.3
TRACEBACK_QUIET_SECONDS = 2.0
"""After this long without output, an unfinished traceback is taken as it stands. It outlasts a batch of the relay."""


class Parsed(NamedTuple):
    observations: list[Observation]
    block: Block | None = None
    """The lines that they came from, unless a parser had held them back."""


class OpenLogs:
    def __init__(
        self, signatures: Signatures, guard: Guard, *, live: bool, mask: Callable[[str], str], explain: bool
    ) -> None:
        self._guard, self._live = guard, live
        self._new_parser = partial(LogParser, signatures=signatures, live=live, mask=mask, explain=explain)
        self._logs: dict[str, LogParser] = {}
        self._last_output_at: dict[str, float] = {}

    def read(self, chunk: LogChunk, now: float) -> Iterator[Parsed]:
        if chunk.source not in self._logs:
            if len(self._logs) >= MAX_OPEN_LOGS:
                yield from self.end(next(iter(self._logs)))
            self._logs[chunk.source] = self._new_parser(chunk.source)
        log, self._last_output_at[chunk.source] = self._logs[chunk.source], now
        yield from self._parse(log, self._guard.call("LineSplitter", log.lines.feed, chunk.data))

    def read_quiet_ones(self, now: float) -> Iterator[Parsed]:
        """A bar's latest state, or half a traceback, is taken as it stands once its log has gone quiet."""
        for source, last in list(self._last_output_at.items()):
            log = self._logs[source]
            if now - last >= BAR_QUIET_SECONDS:
                yield from self._parse(log, self._guard.call("LineSplitter", log.lines.flush_redraw))
            if now - last >= TRACEBACK_QUIET_SECONDS:
                del self._last_output_at[source]
                yield self._held_back(log)

    def end(self, source: str) -> Iterator[Parsed]:
        """What is left of the log, and then its `LogEnd`."""
        if log := self._logs.pop(source, None):
            self._last_output_at.pop(source, None)
            yield from self._parse(log, self._guard.call("LineSplitter", log.lines.flush))
            yield self._held_back(log)
        yield Parsed([LogEnd(source=source)])

    def end_all(self) -> Iterator[Parsed]:
        for source in list(self._logs):
            yield from self.end(source)

    def skip_line(self, source: str) -> None:
        """Bytes were lost from that log or, if no log has its name, from any."""
        for log in [self._logs[source]] if source in self._logs else self._logs.values():
            log.lines.skip_line()

    def _parse(self, log: LogParser, block: Block | None) -> Iterator[Parsed]:
        if block is None:
            return
        findings = self._guard.call("FailureReader", log.read_failures, block) or []
        readings = self._guard.call("ProgressReader", log.progress.read, block, [at for at, _ in findings]) or []
        observations = log.in_order(block, readings, findings)
        if self._live:
            observations += self._guard.call("mentions_in", mentions_in, block) or ()
        yield Parsed(observations, block)

    def _held_back(self, log: LogParser) -> Parsed:
        return Parsed(self._guard.call("FailureReader", log.failures.flush) or [])
