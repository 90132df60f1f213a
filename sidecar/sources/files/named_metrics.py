"""The metrics files that `--metrics` names. Nobody asks whose they are, and they are read from their start."""

import contextlib
import os
from collections.abc import Sequence
from typing import TypeVar

from sidecar.parsing.metrics_files.records import RecordReader
from sidecar.parsing.metrics_files.table import TableReader
from sidecar.sources.files.claims import may_hold_metrics, records_training
from sidecar.sources.files.cursor import Identity, Stamp, end_of, identity_of, stamp_of
from sidecar.sources.files.metrics_tail import MetricsTail
from sidecar.sources.files.naming import shown, stream_of, unrotated
from sidecar.sources.files.patterns import Pattern

MAX_NAMED = 128
MAX_REMEMBERED = 1024

Key = TypeVar("Key")
Value = TypeVar("Value")


class NamedMetrics:
    def __init__(self, patterns: Sequence[str], since: float) -> None:
        self.patterns = [Pattern(text, may_hold_metrics, since) for text in patterns]
        self.tails: dict[str, MetricsTail] = {}
        """By `stream_of`."""
        self._matched: set[Pattern] = set()
        self._left_out = 0
        self._not_metrics: dict[str, Stamp] = {}
        self._identities: dict[Identity, MetricsTail] = {}

    def update(self, *, urgent: bool, skip: bool) -> None:
        """With `skip`, files not seen before start at their ends."""
        newest: dict[str, tuple[str, os.stat_result]] = {}
        for pattern in self.patterns:
            for path in pattern.paths(urgent=urgent):
                with contextlib.suppress(OSError):
                    status, stream = os.stat(path), stream_of(path)
                    if stream in self.tails or not pattern.is_folder or self._is_metrics(path, status):
                        self._matched.add(pattern)
                        if stream not in newest or status.st_mtime_ns > newest[stream][1].st_mtime_ns:
                            newest[stream] = path, status
        self._left_out, following = 0, set(self.tails)
        for stream, (path, status) in sorted(newest.items(), key=lambda item: item[1][1].st_mtime_ns):
            if stream in self.tails:
                self.tails[stream].path = path
            elif unrotated(path) in following or self._was_renamed(path, status):
                continue  # the tail that followed it under its old name reads the rest
            elif len(self.tails) >= MAX_NAMED:
                self._left_out += 1
                continue
            else:
                self.tails[stream] = MetricsTail(path, old=end_of(path) if skip else None)
            _remember(self._identities, identity_of(status), self.tails[stream])

    def missing(self) -> list[str]:
        unmatched = [pattern for pattern in self.patterns if pattern not in self._matched]
        crowded = [f"Only {MAX_NAMED} metrics files can be followed: {self._left_out} are not."] * bool(self._left_out)
        return [f"No metrics file has appeared at {shown(pattern.text)}." for pattern in unmatched] + crowded

    def not_understood(self) -> list[str]:
        return [
            f"{tail.name} is in no known format, or has no column for the loss, the step or the epoch."
            for tail in self.tails.values()
            if tail.stamp and tail.stamp[1] and not tail.rows and not tail.unsettled and not _has_columns(tail)
        ]

    def _was_renamed(self, path: str, status: os.stat_result) -> bool:
        """Inodes are reused, so the name must be akin too."""
        tail = self._identities.get(identity_of(status))
        return tail is not None and path.startswith(os.path.splitext(tail.path)[0])

    def _is_metrics(self, path: str, status: os.stat_result) -> bool:
        if self._not_metrics.get(path) != stamp_of(status):
            if records_training(path):
                return True
            _remember(self._not_metrics, path, stamp_of(status))
        return False


def _has_columns(tail: MetricsTail) -> bool:
    return isinstance(tail.reader, RecordReader) or (isinstance(tail.reader, TableReader) and bool(tail.reader.header))


def _remember(table: dict[Key, Value], key: Key, value: Value) -> None:
    table[key] = value
    if len(table) > MAX_REMEMBERED:
        del table[next(iter(table))]
