"""What all formats have in common: a file is recognised by its head, and gives rows of named numbers."""

import itertools
import re
from collections.abc import Callable, Iterable
from enum import Flag, IntEnum, auto
from functools import cached_property
from pathlib import PurePath
from typing import ClassVar, Self

from msgspec import Struct

from sidecar.observations.stretch import Stretch
from sidecar.parsing.lines.encoding import Utf8Transcoder
from sidecar.parsing.names import Quantity, meaning_of

HEAD_BYTES = 1 << 16
SAMPLE_ROWS = 50
MAX_CONTROL_SHARE = 0.05
SQLITE_SIGNATURE = b"SQLite format 3\0"

_CHECKPOINT = "a checkpoint or other binary data"
_SPREADSHEET = "a spreadsheet (save it as CSV)"
_SIGNATURES = {
    rb"PK\x03\x04(?s:.{0,2000})(?:\[Content_Types\]|xl/|spreadsheet)|\xd0\xcf\x11\xe0": _SPREADSHEET,
    rb"PK\x03\x04": "a zip archive or a PyTorch checkpoint",
    rb"\x89PNG|\xff\xd8\xff|GIF8[79]a": "an image",
    SQLITE_SIGNATURE: "a database without MLflow's tables",
    rb"%PDF-": "a PDF document",
    rb"\x1f\x8b|BZh\d1AY|\xfd7zXZ|\x28\xb5\x2f\xfd|7z\xbc\xaf|(?s:.{257})ustar[\0 ]": "an archive (unpack it first)",
    rb'\x80[\x02-\x05]|\x89HDF|\x93NUMPY|GGUF[\0-\x09]|PAR1\x15|\x7fELF|(?s:.{4})\0{4}\{"': _CHECKPOINT,
}
# NUL, bell, backspace and escape are left out: logs are full of them.
_CONTROL_BYTES = bytes([*range(1, 7), *range(14, 27), *range(28, 32)])
_METRICS_NAME = re.compile(r"(?:train(?:ing)?[_-])?(?:metrics|history|log|loss|losses|progress)\.\w+", re.IGNORECASE)
_HELD_OUT_FILE = re.compile(r"(?:val|valid|validation|eval|test)(?:[_-](?:log|metrics|results|loss|losses|history))?")


class Row(Struct, kw_only=True):
    values: dict[str, float]
    step: int | None = None
    """Where the format keeps the step apart from the values."""
    line: int | None = None
    written_at: float | None = None
    """Unix seconds, where the format records them."""
    held_out: bool = False
    """The record itself says that it is about validation or testing."""
    series: str = ""
    """Where one file holds several curves, such as a database's runs: which of them."""
    earlier: Stretch | None = None
    """The values of uneventful rows of the same kind that came before this one, and were read in bulk."""
    rows_passed: int = 0
    """How many rows of any kind went into stretches between the last row and this one."""


class UnreadableFile(OSError):
    """The file is in a known format, but is past a limit or cannot be decoded."""

    def __init__(self, reason: str) -> None:
        super().__init__(0, reason)


class FileHead:
    """A file's path and first bytes, from which its format is told."""

    def __init__(self, path: str, data: bytes) -> None:
        self.path, self.data = PurePath(path), data[:HEAD_BYTES]
        self.name = self.path.name.lower()

    @cached_property
    def binary_kind(self) -> str | None:
        return binary_kind(self.data)

    @cached_property
    def text(self) -> bytes:
        """In UTF-8. Empty for a binary file."""
        return b"" if self.binary_kind else Utf8Transcoder().feed(self.data)

    @cached_property
    def lines(self) -> list[str]:
        """The first few that are not blank."""
        return [line for line in self.text.decode(errors="replace").splitlines() if line.strip(" \t,;")][:SAMPLE_ROWS]


class FormatMatch(IntEnum):
    """What shows that a file has a format. The format with the strongest sign reads the file."""

    NONE = 0
    CONTENT = 1
    NAME = 2
    SIGNATURE = 3


class ReadAs(Flag):
    ROWS = auto()
    LOG = auto()


class RowReader:
    """One format, and a reader of one file in it. Memory is bounded whatever the bytes are.

    The reader is fed the file from its first byte, in pieces that may be cut anywhere. A database is queried
    instead. Either may raise `UnreadableFile`.
    """

    title: ClassVar[str]
    is_database: ClassVar[bool] = False
    line_based: ClassVar[bool] = False
    """A line that a rotation cut in two goes on in the next file."""

    def __init__(self, path: PurePath) -> None:
        self.path = path
        self.damaged = 0
        """How many records were skipped."""
        self.first_damage = ""
        """Where the first of them is, such as `line 7`."""

    @classmethod
    def has_name(cls, path: str) -> bool:
        """Whether a search should open a file with this path, which is in lower case."""
        raise NotImplementedError

    @classmethod
    def match(cls, head: FileHead) -> FormatMatch:
        raise NotImplementedError

    def feed(self, data: bytes) -> Iterable[Row]:
        raise NotImplementedError

    def query(self, since: float) -> Iterable[Row]:
        """For a database: the rows that are new since the last query, and were written after `since`."""
        raise NotImplementedError

    def settle(self) -> Iterable[Row]:
        """The writer has paused: rows that were held back in case more of their step followed."""
        return ()

    def finish(self) -> Iterable[Row]:
        """The file ends here."""
        return ()

    def successor(self) -> Self:
        """A reader for the file that takes this one's place."""
        return type(self)(self.path)

    def records_training(self, head: FileHead) -> bool:
        """Whether a file that nobody named records training, or is a data set: those have steps and losses too."""
        found = quantities_in(self.successor()._names_in(head))
        counted = Quantity.STEP in found or Quantity.EPOCH in found
        return Quantity.LOSS in found and (counted or bool(_METRICS_NAME.fullmatch(head.name)))

    def is_held_out(self) -> bool:
        """Whether the path says that the whole file is about validation or testing."""
        return bool(_HELD_OUT_FILE.fullmatch(self.path.stem.lower()))

    def read_as(self, head: FileHead, read_again: Callable[[], Iterable[bytes]] | None, *, named: bool) -> ReadAs:
        """How `scan` takes the file, since a job may print rows. `read_again` is None for a stream."""
        return ReadAs.ROWS

    @property
    def awaits_rows(self) -> bool:
        """Whether a file that has given no row so far is understood all the same."""
        return False

    def why_no_rows(self) -> str | None:
        """For a whole file that gave no row: the end of a sentence, or None if the file is sound."""
        return f"it has no row that can be read (the first bad one is at {self.first_damage})" if self.damaged else None

    def damage_report(self, name: str) -> list[str]:
        if self.damaged > 1:
            return [
                f"Skipped {self.damaged} corrupt or incomplete records in {name}, the first at {self.first_damage}."
            ]
        return [f"Skipped a corrupt or incomplete record in {name}, at {self.first_damage}."] if self.damaged else []

    def _names_in(self, head: FileHead) -> list[str]:
        rows = [*itertools.islice(self.feed(head.data), SAMPLE_ROWS), *self.settle()]
        return [name for row in rows for name in row.values]

    def _skip(self, place: str) -> None:
        self.damaged += 1
        self.first_damage = self.first_damage or place


def quantities_in(names: Iterable[str]) -> set[Quantity]:
    return {meaning.quantity for name in names if (meaning := meaning_of(name))}


def binary_kind(head: bytes) -> str | None:
    """In words, what a file is that is not text."""
    for signature, kind in _SIGNATURES.items():
        if re.match(signature, head):
            return kind
    text = Utf8Transcoder().feed(head)
    controls = len(text) - len(text.translate(None, _CONTROL_BYTES))
    return _CHECKPOINT if controls > 1 + MAX_CONTROL_SHARE * len(text) else None
