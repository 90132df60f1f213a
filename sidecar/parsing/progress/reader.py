"""Chooses the lines of a log that are worth Python's time.

An ordinary log is read whole. Of a huge one, these are read: windows that lie ever further apart, the lines around
every non-finite loss, and the last values before each failure and before the end. Under `scan` the choice depends only
on positions in the log, never on where its blocks were cut.
"""

import functools
import math
from bisect import bisect_left
from collections.abc import Callable, Sequence
from itertools import chain

import hyperscan

from sidecar.observations import Observation, Reading
from sidecar.parsing.lines.block import Block
from sidecar.parsing.numbers import NON_FINITE_CANDIDATES, all_finite
from sidecar.parsing.progress.formats import ProgressFormats
from sidecar.parsing.progress.interpreter import Interpreter
from sidecar.parsing.progress.recent import RecentLines

WHOLE_BYTES = 512 * 1024
"""This much of a log is read line by line."""
LIVE_WHOLE_BLOCK_BYTES = 32 * 1024
"""So is every live block up to this size; a larger one is a flood or a backlog."""
WINDOW_BYTES = 4096
WINDOW_SPACING = 8
"""The next window opens after this fraction of the bytes so far."""
CONTEXT_BYTES = 1024
LOOK_BACK_BYTES = 4 * 1024 * 1024
LASTING_READINGS = 1000
"""After this many non-finite values, the rest of them are only sampled..."""
RECOVERED_READINGS = 16
"""...until this many in a row are finite."""

MAX_CHATTER_PASSED, MAX_VALIDATION_PASSED = 16, 2000
"""The search for a landmark gives up after so many other lines that hold its word."""
_LANDMARKS = ((b"oss", b"OSS"), (b"poch",), (b"tep", b"ter"))  # loss, epoch, and step or iter


class _NonFiniteRun:
    def __init__(self) -> None:
        self._bad = self._good = 0
        self.lasting = False

    def add(self, finite: bool) -> None:
        self._good = self._good + 1 if finite else 0
        self._bad = 0 if self._good >= RECOVERED_READINGS else self._bad + (not finite)
        self.lasting = self._bad >= LASTING_READINGS


class ProgressReader:
    """Finds training values in one log."""

    def __init__(self, source: str, formats: ProgressFormats, *, live: bool = False, explain: bool = False) -> None:
        self._interpreter = Interpreter(source, formats, explain=explain)
        self._explain = explain
        self._live = live
        self._recent = RecentLines(tuple(chain(*_LANDMARKS)))
        self._found: list[tuple[int, Observation]] = []
        self._read_to = 0
        self._window = 0, WHOLE_BYTES
        self._follow_to = 0
        """The lines after a non-finite value are read up to here, to see whether it lasts."""
        self._losses, self._norms = _NonFiniteRun(), _NonFiniteRun()

    def read(self, block: Block, stops: Sequence[int] = ()) -> list[tuple[int, Observation]]:
        """Readings with their lines' offsets, in order. The last one up to each stop's line is never left out.

        The offset is negative for a line that was held back from an earlier block.
        """
        self._recent.add(block)
        start, end = block.position, self._recent.end
        if self._explain or (self._live and len(block.data) <= LIVE_WHOLE_BLOCK_BYTES):
            self._read(start, end)
        else:
            candidates = functools.cache(lambda: _candidates(block))
            for stop in sorted({min(block.position + offset + 1, end) for offset in stops}):
                self._skim(block, candidates, start, stop)
                self._catch_up(stop)
                start = max(start, stop)
            self._skim(block, candidates, start, end)
            if self._live:
                self._catch_up(end)
        self._recent.forget_before(max(self._read_to, end - LOOK_BACK_BYTES))
        found, self._found = self._found, []
        return [(position - block.position, observation) for position, observation in found]

    def flush(self) -> list[Observation]:
        """The last values of a log that has ended."""
        self._catch_up(self._recent.end)
        found, self._found = self._found, []
        return [observation for _, observation in found]

    def _skim(self, block: Block, candidates: Callable[[], list[int]], position: int, end: int) -> None:
        while (position := max(position, self._read_to)) < end:
            if position < self._follow_to:
                self._read(position, min(end, self._follow_to))
            elif position >= self._window[1]:
                opens = self._window[1] + self._window[1] // WINDOW_SPACING
                self._window = opens, opens + WINDOW_BYTES
            elif position >= self._window[0]:
                self._catch_up(self._window[0])
                self._read(position, min(end, self._window[1]))
            elif self._losses.lasting:
                position = self._window[0]
            else:
                position = self._next_non_finite(block, candidates(), position, min(end, self._window[0]))

    def _next_non_finite(self, block: Block, candidates: list[int], position: int, end: int) -> int:
        """Reads up to the next line before `end` that has a non-finite training value; says how far it looked."""
        index = bisect_left(candidates, position)
        while index < len(candidates) and (found := candidates[index]) < end:
            start, stop = block.line_span(found - block.position)
            loss, norm = self._interpreter.non_finite(block.data[start:stop])
            if loss or (norm and not self._norms.lasting):
                self._catch_up(found + 1)
                self._follow_to = self._read_to + WINDOW_BYTES
                return found + 1
            index = bisect_left(candidates, block.position + stop, index + 1)
        return end

    def _catch_up(self, end: int) -> None:
        """Reads what says where training stood at `end`, however much chatter has come since."""
        start = max(self._read_to, end - LOOK_BACK_BYTES)
        if end - start > CONTEXT_BYTES:
            marks = [self._landmark(needles, start, end) for needles in _LANDMARKS]
            for mark in sorted(mark for mark in marks if mark is not None):
                self._read(max(start, mark - CONTEXT_BYTES), min(end, mark + CONTEXT_BYTES))
        self._read(end - CONTEXT_BYTES, end)

    def _landmark(self, needles: tuple[bytes, ...], start: int, end: int) -> int | None:
        """The last line that holds one of these and training values."""
        for needle in needles:
            before, chatter, validation = end, 0, 0
            while chatter < MAX_CHATTER_PASSED and validation < MAX_VALIDATION_PASSED:
                found = self._recent.rfind(needle, start, before)
                if found is None:
                    break
                before, line = self._recent.line_at(found)
                if training := self._interpreter.is_training(line):
                    return found
                chatter, validation = chatter + (training is None), validation + (training is False)
        return None

    def _read(self, start: int, end: int) -> None:
        for position, number, line in self._recent.lines(max(start, self._read_to), end):
            self._read_to = position + len(line) + 1
            for observation in self._interpreter.read(line, number):
                self._found.append((position, observation))
                if isinstance(observation, Reading) and observation.training:
                    if observation.losses:
                        self._losses.add(all_finite(observation.losses))
                    if observation.grad_norm is not None:
                        self._norms.add(math.isfinite(observation.grad_norm))


@functools.cache
def _candidate_finder() -> hyperscan.Database:
    database = hyperscan.Database()
    database.compile(expressions=list(NON_FINITE_CANDIDATES))
    return database


def _candidates(block: Block) -> list[int]:
    """A position in each word that spells a non-finite number."""
    ends: list[int] = []
    _candidate_finder().scan(block.data, match_event_handler=lambda _id, _start, end, _flags, _: ends.append(end))
    return sorted(block.position + end - 2 for end in ends)
