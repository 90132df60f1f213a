"""Runs each source in a thread of its own, so that one that blocks or raises costs only its own view."""

import itertools
import threading
import time
from collections.abc import Callable, Iterable

from sidecar.guard import Guard
from sidecar.observations import CatchingUp, Observation, SourceStatus
from sidecar.sources.base import Source

RETRY_SECONDS = 5.0
TURN_SECONDS = 0.002

_turns = itertools.count()


class Poller:
    """Polls one source until told to stop. Sources give their status at every poll; only a change is passed on."""

    def __init__(self, source: Source, deliver: Callable[[Observation], None], guard: Guard) -> None:
        self.name, self._turn = source.name, next(_turns)
        self._source, self._deliver, self._guard = source, deliver, guard
        self._status = SourceStatus(source=source.name, up=True)
        self._failed = False
        self._stopping = False
        self._is_calm = False
        self.done = False
        threading.Thread(target=self._run, name=source.name, daemon=True).start()

    def stop(self) -> None:
        """Asks for the last poll. `done` tells when it has been delivered."""
        self._stopping = True
        self._source.wake.set()

    def set_calm(self, is_calm: bool) -> None:
        """When the calm ends, a source that was resting is polled at once."""
        self._is_calm = is_calm
        if not is_calm and self._source.calm_interval:
            self._source.wake.set()

    def _run(self) -> None:
        source = self._source
        self._deliver(self._status)
        while True:
            self._poll(source.poll)
            if not self._stopping:
                source.wake.wait(self._pause())
                source.wake.clear()
            if self._stopping:
                break
        self._poll(source.last_poll)
        self.done = True

    def _pause(self) -> float:
        source = self._source
        if self._failed:
            return max(source.interval, RETRY_SECONDS)
        if not (self._is_calm and (rest := source.calm_interval)):
            return source.interval
        # Resting sources wake one just after another, to share warm caches and one list of the machine's processes.
        return rest - (time.monotonic() - self._turn * TURN_SECONDS) % rest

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
