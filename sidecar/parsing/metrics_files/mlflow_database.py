"""MLflow's SQLite store, `mlflow.db`, which holds the metrics of all of a project's runs."""

import contextlib
import math
import os
import sys
import time
from collections.abc import Iterator
from pathlib import Path, PurePath
from typing import Any

from cachetools import LRUCache

from sidecar.parsing.metrics_files.reader import SQLITE_SIGNATURE, FileHead, FormatMatch, Row, RowReader, UnreadableFile
from sidecar.parsing.metrics_files.records import Scalar, ScalarRows

ROWS_PER_QUERY = 5000
ATTEMPTS, SECONDS_BETWEEN_ATTEMPTS = 10, 0.01
MAX_REMEMBERED_METRICS = 4096
_MLFLOW_TABLE = "SELECT name FROM sqlite_master WHERE name = 'metrics' AND sql LIKE '%run_uuid%'"
_NEW_VALUES = """
    SELECT rowid, timestamp, run_uuid, key, value, is_nan, step FROM metrics
    WHERE rowid >= ? AND run_uuid NOT IN (SELECT run_uuid FROM runs WHERE lifecycle_stage = 'deleted')
    ORDER BY rowid LIMIT ?
"""
_LAST_BEFORE = "SELECT rowid FROM metrics WHERE timestamp < ? ORDER BY rowid DESC LIMIT 1"


class MlflowDatabaseReader(RowReader):
    """Reads the values that were added to the `metrics` table since the last query.

    In MLflow's journal mode a reader's lock makes the writer wait, so the file is opened as immutable, which takes no
    lock. A query may then meet a commit that is half written: a result counts only if a second query confirms it.
    """

    title = "an MLflow database"
    is_database = True

    def __init__(self, path: PurePath) -> None:
        super().__init__(path)
        self._last: tuple[Any, ...] | None = None
        """The last record that was read. If it is gone, the database was replaced or cleaned."""
        self._metrics_seen: LRUCache[tuple[str, str], bool] = LRUCache(MAX_REMEMBERED_METRICS)

    @classmethod
    def has_name(cls, path: str) -> bool:
        return path.endswith((".db", ".sqlite", ".sqlite3"))

    @classmethod
    def match(cls, head: FileHead) -> FormatMatch:
        if not head.data.startswith(SQLITE_SIGNATURE):
            return FormatMatch.NONE
        # The schema may lie anywhere in the file, so under another name only a query can tell.
        with contextlib.suppress(UnreadableFile):
            if "mlflow" in head.name or cls(head.path)._select(_MLFLOW_TABLE):
                return FormatMatch.SIGNATURE
        return FormatMatch.NONE

    def records_training(self, head: FileHead) -> bool:
        return True

    @property
    def awaits_rows(self) -> bool:
        return True

    def query(self, since: float) -> Iterator[Row]:
        rows = ScalarRows()
        while records := self._new_records(since):
            for record in records:
                try:
                    yield from rows.add(self._scalar(*record[1:]))
                except (TypeError, ValueError):  # SQLite lets any column hold anything
                    self._skip(f"row {record[0]}")
            self._last = records[-1]
            if len(records) < ROWS_PER_QUERY - 1:
                break
        yield from rows.flush()

    def _new_records(self, since: float) -> list[tuple[Any, ...]]:
        if self._last:
            records = self._select(_NEW_VALUES, self._last[0], ROWS_PER_QUERY)
            if records[:1] == [self._last]:
                return records[1:]
            since = max(since, (self._last[1] + 1) / 1000)
        earlier = self._select(_LAST_BEFORE, since * 1000) if since else []
        return self._select(_NEW_VALUES, earlier[0][0] + 1 if earlier else 0, ROWS_PER_QUERY)

    def _scalar(self, milliseconds: int, run: str, name: str, value: float, is_nan: int, step: int) -> Scalar:
        if is_nan:
            value = math.nan
        elif abs(value) == sys.float_info.max:  # how MLflow stores an infinity
            value = math.copysign(math.inf, value)
        # A job that gives no step has all its values stored at step 0.
        unnumbered = step == 0 and (run, name) in self._metrics_seen
        self._metrics_seen[run, name] = True
        return Scalar(str(name), float(value), None if unnumbered else int(step), milliseconds / 1000, f"run {run[:8]}")

    def _select(self, statement: str, *parameters: float) -> list[tuple[Any, ...]]:
        import sqlite3  # most jobs' monitors never need its memory

        def select() -> list[tuple[Any, ...]]:
            # With a write-ahead log, readers never block the writer, and the newest rows are only in that log.
            mode = "mode=ro" if os.path.exists(f"{self.path}-wal") else "immutable=1"
            address = f"{Path(self.path).absolute().as_uri()}?{mode}"
            with contextlib.closing(sqlite3.connect(address, uri=True, timeout=0)) as database:
                return database.execute(statement, parameters).fetchall()

        problem = "it keeps changing"
        for _ in range(ATTEMPTS):
            try:
                records = select()
                if select()[: len(records)] == records:
                    return records
            except sqlite3.Error as error:
                problem = str(error)
                if problem.startswith("no such"):  # MLflow is still making its tables
                    break
            time.sleep(SECONDS_BETWEEN_ATTEMPTS)
        raise UnreadableFile(f"MLflow's metrics cannot be read from it ({problem})")
