"""From a metrics file's rows to the engine's readings, each row once."""

from array import array
from collections.abc import Iterable, Iterator

from msgspec.structs import asdict, replace

from sidecar.observations import Reading
from sidecar.observations.stretch import Stretch
from sidecar.parsing.metrics_files.reader import Row
from sidecar.parsing.names import meaning_of, reading_from

MAX_REMEMBERED_ROWS = 50_000
"""Beyond these, rows of a rewritten file are told apart by their position alone."""
MAX_QUOTED_VALUES = 12
_NOT_HASHED = 0
"""A row that was read in bulk is known by its position alone, too."""


class RowHistory:
    """Lightning rewrites its CSV, and each `trainer_state.json` repeats the last: which rows are new?

    A row is new if it differs from the one that stood at its place before, and then so are all after it.
    """

    def __init__(self) -> None:
        self._hashes = array("q")
        self._known = self._index = 0

    def start_again(self) -> None:
        """The next row is a file's first."""
        self._index = 0

    def is_new(self, row: Row) -> bool:
        index = self._index + row.rows_passed
        self._index = index + 1
        digest = hash((row.step, row.series, *sorted((k, repr(v)) for k, v in row.values.items() if k != "max_steps")))
        if index < self._known and (index >= len(self._hashes) or self._hashes[index] in (digest, _NOT_HASHED)):
            return False
        if index - row.rows_passed < self._known <= index:
            row.earlier = _last_of(row.earlier, index - self._known)
        del self._hashes[index:]
        if index < MAX_REMEMBERED_ROWS:
            self._hashes.extend([_NOT_HASHED] * (index - len(self._hashes)) + [digest])
        self._known = index + 1
        return True

    def new_rows(self, rows: Iterable[Row]) -> Iterator[Row]:
        """Of a whole file's rows."""
        self.start_again()
        return filter(self.is_new, rows)


def _last_of(stretch: Stretch | None, count: int) -> Stretch | None:
    """The end of a stretch whose start was seen before the file was rewritten."""
    if not (stretch and count):
        return None
    return replace(stretch, **{name: column[-count:] for name, column in asdict(stretch).items() if column is not None})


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
            if held_out:
                reading = replace(reading, training=False)
            yield replace(reading, earlier=row.earlier) if row.earlier and reading.training else reading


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
