"""From a metrics file's rows to the engine's readings, each row once."""

from array import array
from collections.abc import Iterable, Iterator

from msgspec.structs import replace

from sidecar.observations import Reading
from sidecar.parsing.metrics_files.reader import Row
from sidecar.parsing.names import meaning_of, reading_from

MAX_REMEMBERED_ROWS = 50_000
"""Beyond these, rows of a rewritten file are told apart by their position alone."""
MAX_QUOTED_VALUES = 12


class RowHistory:
    """Lightning rewrites its CSV, and each `trainer_state.json` repeats the last: which rows are new?"""

    def __init__(self) -> None:
        self._hashes = array("q")
        self._known = 0

    def is_new(self, index: int, row: Row) -> bool:
        """Whether the row at this index differs from the one seen there before. If so, all after it will too."""
        digest = hash((row.step, row.series, *sorted((k, repr(v)) for k, v in row.values.items() if k != "max_steps")))
        if index < self._known and (index >= len(self._hashes) or self._hashes[index] == digest):
            return False
        del self._hashes[index:]
        if index < MAX_REMEMBERED_ROWS:
            self._hashes.append(digest)
        self._known = index + 1
        return True

    def new_rows(self, rows: Iterable[Row]) -> Iterator[Row]:
        """Of a whole file's rows."""
        return (row for index, row in enumerate(rows) if self.is_new(index, row))


class RowInterpreter:
    """Gives one file's rows their meaning."""

    def __init__(self, source: str, *, held_out: bool = False) -> None:
        self._source = source
        self.held_out = held_out
        """The whole file is about validation or testing."""
        self._has_losses = False

    def readings(self, rows: Iterable[Row]) -> Iterator[Reading]:
        for row in rows:
            source = f"{self._source} ({row.series})" if row.series else self._source
            reading = reading_from(
                row.values, source=source, line=row.line, text=_quote(row), step=row.step, from_file=True
            )
            if reading is None:
                continue
            self._has_losses = self._has_losses or bool(reading.training and reading.losses)
            # Among rows with losses, one with only a counter is an evaluation's: MMEngine's holds the epoch as `step`.
            bare = not reading.losses and reading.learning_rate is None and reading.grad_norm is None
            held_out = self.held_out or row.held_out or (bare and self._has_losses)
            yield replace(reading, training=False) if held_out else reading


def _quote(row: Row) -> str:
    step = [] if row.step is None else [f"step={row.step}"]
    values = [
        f"{name}={value:.0f}" if value % 1 == 0 and abs(value) < 1e15 else f"{name}={value:.6g}"
        for name, value in row.values.items()
        if meaning_of(name)
    ]
    if len(values) > MAX_QUOTED_VALUES:
        values.sort(key=lambda value: not value.endswith(("nan", "inf")))
    return " ".join(step + values[:MAX_QUOTED_VALUES])
