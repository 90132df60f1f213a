"""The way from any thread to the engine."""

from queue import Empty, SimpleQueue

from sidecar.observations import Observation

MAX_QUEUED = 16


class Inbox:
    """A short queue, which holds a fast reader back. `queue.Queue` would cost several times as much for each use."""

    def __init__(self) -> None:
        self._observations: SimpleQueue[Observation] = SimpleQueue()
        self._free_places: SimpleQueue[None] = SimpleQueue()
        for _ in range(MAX_QUEUED):
            self._free_places.put(None)

    def put(self, observation: Observation) -> None:
        self._free_places.get()
        self._observations.put(observation)

    def take(self, timeout: float) -> Observation | None:
        try:
            observation = self._observations.get(timeout=timeout)
        except Empty:
            return None
        self._free_places.put(None)
        return observation

    def is_empty(self) -> bool:
        return self._observations.empty()
