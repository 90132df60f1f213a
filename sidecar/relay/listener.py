"""What the copier hands its copy of the output to."""

import math
from collections.abc import Callable

from sidecar.relay.channels import RelayState
from sidecar.relay.linux import Wait
from sidecar.relay.protocol import Message


class Listener:
    """Made in the wrapper, and opened in each copier. This base class is the listener of a job that is not watched."""

    finished = True
    """It wants nothing more."""
    carries_on = False
    """The job's first process has ended, but left a trainer running: the wrapper need not wait."""
    due_at = math.inf
    """When `tick` has something to do. If `copy` changes what `waits` returns, it must change this too."""

    def descriptors(self) -> list[int]:
        """Those that each copier must inherit."""
        return []

    def open(self, state: RelayState, notify: Callable[[bytes], None]) -> None:
        """`notify` shows whole lines on the user's standard error."""

    def copy(self, stream: Message, data: bytes) -> None: ...

    def note_written(self, data: bytes, fd: int, offset: int) -> None:
        """What `copy` was just given can now be read from this file."""

    def gathering(self) -> tuple[float, float]:
        """`copy` would only set aside what comes before the first time, and wants that by the second."""
        return -math.inf, -math.inf

    def tell(self, message: Message, number: int) -> None: ...

    def end_of_job(self, returncode: int | None) -> None:
        """After the job's last output. None if nobody saw how it ended."""

    def is_behind(self) -> bool:
        """Whether output that can wait in a file had better do so."""
        return False

    def waits(self) -> list[Wait]:
        return []

    def tick(self, now: float) -> None: ...

    def child_ended(self, pid: int, status: int) -> None: ...
