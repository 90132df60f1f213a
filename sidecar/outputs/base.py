"""What an output is."""

from collections.abc import Sequence

from sidecar.incidents.announcer import Topic
from sidecar.model import Change, Report, Snapshot
from sidecar.outputs.retry import RetryQueue


class Output:
    """One destination. The monitor's loop calls it, so anything that can block belongs in a `RetryQueue`."""

    def resume(self, report: Report) -> None:
        """Called first, in a monitor that takes over from one that died. `report` is what the record held."""

    def update(self, snapshot: Snapshot, changes: Sequence[Change]) -> None:
        """Called at once when an incident changes, each second while one is open or recent, else every 5 or 15 s."""

    def finish(self, snapshot: Snapshot) -> None:
        """Called once, after a last `update` with the same final snapshot."""

    def pending(self) -> bool:
        """Whether something is still to be delivered. After `finish`, exit waits for that, within a bound."""
        return False

    def problem(self) -> str | None:
        """What the user should be told about this output, such as a receiver that keeps refusing. No secrets."""
        return None


class QueuedOutput(Output):
    """An output that keeps trying until its destination accepts."""

    def __init__(self, name: str, *, latest_only: bool = False) -> None:
        self.name = name
        self._queue = RetryQueue(name, latest_only=latest_only)

    def announced(self) -> set[Topic] | None:
        """What this output has told a person of and is still open. None if it does not announce incidents."""
        return None

    def send_test(self, text: str, snapshot: Snapshot) -> None:
        """For `notify-test`: sends once, in the caller's thread, or raises `DeliveryError`."""
        raise NotImplementedError

    def finish(self, snapshot: Snapshot) -> None:
        self._queue.hurry()

    def pending(self) -> bool:
        return self._queue.pending()

    def problem(self) -> str | None:
        if failure := self._queue.failure:
            return f"Could not deliver to {self.name}: {failure}."
        return self._queue.dropped and f"Gave up on a message to {self.name}: {self._queue.dropped}."
