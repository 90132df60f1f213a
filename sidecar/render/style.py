"""How our words look on the user's terminal."""

import os
from typing import TextIO

from msgspec import Struct

_COLOURS = {"failed": "1;31", "degraded": "1;33", "healthy": "32", "heading": "1", "aside": "2"}


class Style(Struct, frozen=True):
    colour: bool = False
    columns: int | None = None
    """Where to wrap. Files and pipes are not wrapped, so that they can be searched."""

    @classmethod
    def of(cls, stream: TextIO | None) -> "Style":
        if stream is None or not stream.isatty():
            return cls()
        columns = os.get_terminal_size(stream.fileno()).columns
        colour = not os.environ.get("NO_COLOR") and os.environ.get("TERM") != "dumb"
        return cls(colour, min(columns, 120) if columns >= 50 else None)

    def paint(self, text: str, role: str) -> str:
        return f"\x1b[{_COLOURS[role]}m{text}\x1b[0m" if self.colour else text
