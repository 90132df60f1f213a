"""What a source is."""

import threading
from collections.abc import Iterable

from sidecar.observations import Observation

REST_SECONDS = 5.0
"""No longer, because a neighbour's run that fits between two polls is not seen, and its files may pass for ours."""


class Source:
    """Reads one thing about a live job. The monitor polls each source in a thread of its own.

    A poll may block or raise: the monitor marks the source as down and the others go on. Polls that yield lazily are
    held back while the engine is busy, so a large file is never in memory. A source may yield its `SourceStatus` at
    every poll: the monitor passes on only changes.
    """

    name: str
    interval: float = 1.0
    """Seconds between polls."""

    def __init__(self) -> None:
        self.wake = threading.Event()
        """Set this event to be polled before the interval is over."""

    @property
    def calm_interval(self) -> float:
        """Seconds between polls while the run is calm, as a multiple of `REST_SECONDS`. At 0, `interval` holds."""
        return 0.0

    def poll(self) -> Iterable[Observation]:
        raise NotImplementedError

    def last_poll(self) -> Iterable[Observation]:
        """Called once at the end, in the same thread, and abandoned if it takes more than a few seconds."""
        return ()
