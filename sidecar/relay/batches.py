"""Decides when the monitor gets the output that has gathered. No I/O: the time is handed in."""

import math
import string

RIPE_SECONDS, DUE_SECONDS = 0.75, 0.85
ROUTINE_AFTER_SECONDS = 3.0
"""After a new kind of line. A fault may take several lines to show."""
MAX_SHAPES = 1024

_NOT_SHAPE = bytes(set(range(256)) - set(f"{string.ascii_letters}\r\n".encode()))


class Batch:
    """Waking the monitor costs more than what it does with a line, so lines go in batches.

    A batch goes with the first output that comes once it is ripe, so at once after a silence, or else when it is due.
    In a calm run, a ripe batch whose lines differ from earlier ones only in their numbers gathers for a second period.
    """

    def __init__(self) -> None:
        self._began_at = self._news_at = -math.inf
        self._may_go_on = self._is_calm = False
        self._pieces: list[bytes] = []
        self._shapes: set[int] = set()

    @property
    def ripe_at(self) -> float:
        return self._began_at + RIPE_SECONDS

    @property
    def due_at(self) -> float:
        return self._began_at + DUE_SECONDS

    def set_calm(self, is_calm: bool) -> None:
        self._is_calm, self._may_go_on = is_calm, False
        self._shapes.clear()

    def keeps(self, data: bytes, now: float) -> bool:
        """Whether this output, and that before it, can wait until `due_at`."""
        if self._may_go_on:
            self._pieces.append(data)
        if now < self.ripe_at:
            return True
        if self._may_go_on and now < self.due_at and self._is_routine(now):
            self._began_at, self._may_go_on = now, False
            return True
        return False

    def note_sent(self, now: float) -> None:
        self._began_at, self._may_go_on = now, self._is_calm
        self._pieces.clear()

    def _is_routine(self, now: float) -> bool:
        shapes = set(map(hash, b"".join(self._pieces).translate(None, _NOT_SHAPE).splitlines()))
        if not shapes <= self._shapes:
            self._shapes = shapes | self._shapes if len(self._shapes) < MAX_SHAPES else shapes
            self._news_at = now
        return now - self._news_at >= ROUTINE_AFTER_SECONDS
