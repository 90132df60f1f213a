"""What all formats have in common: bytes go in, cut anywhere, and rows of named numbers come out."""

from collections.abc import Iterable

from msgspec import Struct


class Row(Struct, kw_only=True):
    values: dict[str, float]
    step: int | None = None
    """Where the format keeps the step apart from the values."""
    line: int | None = None
    written_at: float | None = None
    """Unix seconds, where the format records them."""
    held_out: bool = False
    """The record itself says that it is about validation or testing."""


class RowReader:
    """Reads one file from its first byte. Memory is bounded whatever the bytes are."""

    def __init__(self) -> None:
        self.damaged = 0
        """How many records were skipped."""
        self.first_damage = ""
        """Where the first of them is, such as `line 7`."""

    def feed(self, data: bytes) -> Iterable[Row]:
        raise NotImplementedError

    def settle(self) -> Iterable[Row]:
        """The writer has paused: rows that were held back in case more of their step followed."""
        return ()

    def finish(self) -> Iterable[Row]:
        """The file ends here."""
        raise NotImplementedError

    def successor(self) -> "RowReader":
        """A reader for the file that takes this one's place."""
        return type(self)()

    def _skip(self, place: str) -> None:
        self.damaged += 1
        self.first_damage = self.first_damage or place
