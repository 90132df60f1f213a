"""Runs each source in a thread of its own, so that one that blocks or raises costs only its own view."""

import threading
from collections.abc import Callable, Iterable

from sidecar.guard import Guard
from sidecar.observations import CatchingUp, Observation, SourceStatus
from sidecar.sources.base import Source

RETRY_SECONDS = 5.0


class Poller:
    """Polls one source until told to stop. Sources give their status at every poll; only a change is passed on."""

    def __init__(self, source: Source, deliver: Callable[[Observation], None], guard: Guard) -> None:
        self.name = source.name
        self._source, self._deliver, self._guard = source, deliver, guard
        self._status = SourceStatus(source=source.name, up=True)
        self._failed = False
        self._stopping = False
        self._rest = 0.0
        self.done = False
        threading.Thread(target=self._run, name=source.name, daemon=True).start()

    def stop(self) -> None:
        """Asks for the last poll. `done` tells when it has been delivered."""
        self._stopping = True
        self._source.wake.set()

    def set_rest(self, seconds: float) -> None:
        """How long the source may go unpolled, if it allows that itself. When a rest ends, it is polled at once."""
        self._rest = seconds
        if not seconds and self._source.longest_rest:
            self._source.wake.set()

    def _run(self) -> None:
        source = self._source
        self._deliver(self._status)
        while True:
            self._poll(source.poll)
            if not self._stopping:
                rest = RETRY_SECONDS if self._failed else min(self._rest, source.longest_rest)
                source.wake.wait(max(source.interval, rest))
                source.wake.clear()
            if self._stopping:
                break
        self._poll(source.last_poll)
        self.done = True

    def _poll(self, poll: Callable[[], Iterable[Observation]]) -> None:
        had_failed = self._failed
        self._failed = not self._guard.call(f"the {self.name} source", self._pass_on, poll)
        if self._failed:
            self._deliver(SourceStatus(source=self.name, up=False, blind_spots=self._status.blind_spots))
            self._deliver(CatchingUp(source=self.name, catching_up=False))
        elif had_failed:
            self._deliver(self._status)

    def _pass_on(self, poll: Callable[[], Iterable[Observation]]) -> bool:
        for observation in poll():
            if isinstance(observation, SourceStatus) and observation.source == self.name:
                if observation == self._status:
                    continue
                self._status = observation
            self._deliver(observation)
        return True
