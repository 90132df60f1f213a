"""Opens and resolves one incident about non-finite values that several ranks and lagging files may all report."""

from collections import deque
from collections.abc import Callable
from dataclasses import dataclass

from msgspec.structs import replace

from sidecar.detectors.base import Context
from sidecar.job.steps import MAX_ORIGINS, Origin, Step
from sidecar.model import Incident

MAX_REMEMBERED_SPANS = 64
STEPS_IN_DOUBT = 3
"""Good steps that it takes when it is not known which rank the bad values came from."""
MAX_STEPS_TO_RESOLVE = 64
FLAPPING_FACTOR = 4
NEW_INCIDENT_AFTER_STEPS = 1000
NEW_INCIDENT_AFTER_SECONDS = 3600.0


@dataclass(slots=True)
class _Recovery:
    """How far one origin is from showing that its values are finite again."""

    late: bool
    bad_at: int
    good_at: int
    steps_needed: int
    good_steps: int = 0

    def add(self, step: Step) -> bool:
        """Takes a good step, which counts only if it is newer than the bad ones. True once there are enough."""
        if step.position > self.good_at or not step.numbered:
            self.good_at, self.good_steps = step.position, self.good_steps + 1
        return self.good_steps >= self.steps_needed


class NanState:
    """Keeps one incident open for as long as any origin's values are not finite.

    Each origin that reports a bad value must later report good ones. Each time that the values turn bad again soon
    after a recovery, more good steps are needed, so that the incident does not flap. Bad values that arrive late,
    from steps that the job is known to have recovered from, are ignored.
    """

    def __init__(self, context: Context, key: str) -> None:
        self._job, self._store, self._key = context.job, context.store, key
        self._affected: dict[Origin, _Recovery] = {}
        self._past: deque[tuple[int, int]] = deque(maxlen=MAX_REMEMBERED_SPANS)
        """The positions between which values were bad."""
        self._began_at = 0
        self._counted_at = -1
        self._ended_time = 0.0
        self._steps_needed = 1
        self._last_good: tuple[Origin, int] | None = None
        self._inherited: _Recovery | None = None
        """Stands in for the origins of an incident that an earlier monitor opened."""

    def affects(self, origin: Origin) -> bool:
        return origin in self._affected

    def add_bad(self, step: Step, describe: Callable[[], Incident]) -> None:
        origin, position = step.origin, step.position
        # Files may number steps from 0 where the log starts at 1.
        if step.late and origin not in self._affected and any(a - 1 <= position <= b for a, b in self._past):
            return
        known = self._store.get(self._key)
        if known is None or known.resolved:
            self._begin(position)
            self._store.repeat(self._key, describe())
        elif position > self._counted_at:
            self._store.put(self._key, replace(known, count=known.count + step.count_since(self._counted_at)))
        self._counted_at = max(self._counted_at, position)
        before = self._affected.get(origin)
        good_and_bad = step.numbered and self._last_good == (origin, position)
        needed = max(self._steps_needed, STEPS_IN_DOUBT if good_and_bad else 1, before.steps_needed if before else 1)
        if before or len(self._affected) < MAX_ORIGINS:
            self._affected[origin] = _Recovery(step.late, position, position, needed)

    def add_good(self, step: Step) -> None:
        self._last_good = step.origin, step.position
        if recovery := self._affected.get(step.origin):
            if recovery.add(step):
                self._recover(step.origin)
        elif not self._affected and (known := self._store.get(self._key)) and not known.resolved:
            reached = self._job.steps_total or 0
            self._inherited = self._inherited or _Recovery(False, reached, reached, STEPS_IN_DOUBT)
            if known.rank in (None, step.origin.rank) and self._inherited.add(step):
                self._end(step.position)

    def finish(self) -> None:
        """At the run's end there is no more flapping to wait out."""
        for origin, recovery in list(self._affected.items()):
            if origin in self._affected and recovery.good_steps >= min(recovery.steps_needed, STEPS_IN_DOUBT):
                self._recover(origin)

    def _begin(self, position: int) -> None:
        if self._past:
            steps, seconds = position - self._past[-1][1], self._job.now - self._ended_time
            if steps > NEW_INCIDENT_AFTER_STEPS or seconds > NEW_INCIDENT_AFTER_SECONDS:
                self._store.retire(self._key)
                self._steps_needed = 1
            else:
                self._steps_needed = min(self._steps_needed * FLAPPING_FACTOR, MAX_STEPS_TO_RESOLVE)
        self._began_at = position

    def _recover(self, origin: Origin) -> None:
        position = self._affected.pop(origin).good_at
        # A late origin that is still behind is telling of the same steps.
        self._affected = {
            other: recovery
            for other, recovery in self._affected.items()
            if not (recovery.late and recovery.bad_at < position)
        }
        if not self._affected:
            self._end(position)

    def _end(self, position: int) -> None:
        self._store.resolve(self._key)
        self._past.append((self._began_at, position))
        self._ended_time, self._inherited = self._job.now, None
