"""The run's incidents, by key."""

from collections import Counter
from collections.abc import Callable
from datetime import datetime

from cachetools import LRUCache
from msgspec.structs import replace

from sidecar.model import RETRYABLE_KINDS, Incident, Kind

MAX_INCIDENTS = 100
MAX_KEYS = 10 * MAX_INCIDENTS
MAX_EVIDENCE = 12


class IncidentTable:
    """The run's incidents as the detectors wrote them: not yet masked, cut or linked to their causes."""

    def __init__(self, timestamp: Callable[[], datetime | None], attempt: Callable[[], int]) -> None:
        self.timestamp, self.current_attempt = timestamp, attempt
        self.by_id: dict[int, Incident] = {}
        self.last_id = 0
        self.opened: Counter[Kind] = Counter()
        self.dropped = 0
        """How many incidents were left out for lack of room."""
        self.revision = 0
        """Grows with every change."""

    def incidents(self) -> tuple[Incident, ...]:
        """All incidents, oldest first."""
        return tuple(self.by_id.values())

    def new_id(self) -> int:
        """Makes room by dropping the oldest that no longer matters, or else the newest, since causes come early."""
        if len(self.by_id) >= MAX_INCIDENTS:
            attempt = self.current_attempt()

            def worth(i: Incident) -> tuple[bool, bool, bool, int]:
                return not i.resolved, i.failing, i.attempt == attempt, -i.id if i.failing else i.id

            self.remove(min(self.by_id.values(), key=worth).id)
            self.dropped += 1
        self.last_id += 1
        return self.last_id

    def set(self, incident: Incident) -> None:
        known = self.by_id.get(incident.id)
        if known is None or known.kind is not incident.kind or (known.resolved and not incident.resolved):
            self.opened[incident.kind] += 1
        self.by_id[incident.id] = incident
        self.last_id = max(self.last_id, incident.id)
        self.revision += 1

    def remove(self, id: int) -> None:
        if self.by_id.pop(id, None):
            self.revision += 1


class IncidentStore:
    """How a detector writes to the table: by key, for one attempt or for whichever is the current one.

    A key is a detector's own name for one failure, such as `loss:nan`, and each key has one detector. `put` is the
    only write; `repeat`, `reword` and `resolve` are its common uses.
    """

    def __init__(self, table: IncidentTable, attempt: int | None = None) -> None:
        self._table, self._attempt = table, attempt
        self._ids: LRUCache[str, int] = LRUCache(MAX_KEYS)

    def resume(self) -> None:
        """Takes over the keys of the incidents that an earlier monitor left in the table."""
        self._ids.update({i.key: i.id for i in self._table.incidents() if self._attempt in (None, i.attempt or 1)})

    def get(self, key: str) -> Incident | None:
        return self._table.by_id.get(self._ids.get(key, 0))

    def is_open(self, key: str) -> bool:
        return (incident := self.get(key)) is not None and not incident.resolved

    def put(self, key: str, incident: Incident) -> None:
        """Adds or replaces the key's incident. A known one keeps its id, its step and the time it was first seen."""
        table, known = self._table, self.get(key)
        if known is None:
            self._ids[key] = table.new_id()
        resolved_at, attempt = None, self._attempt or table.current_attempt()
        if incident.resolved:
            resolved_at = known.resolved_at if known and known.resolved else table.timestamp()
            attempt = (known and known.attempt) or attempt
        stored = replace(
            incident,
            id=self._ids[key],
            key=key,
            attempt=attempt,
            step=known.step if known else incident.step,
            steps_trained=known.steps_trained if known else incident.steps_trained,
            first_seen=known.first_seen if known else table.timestamp(),
            resolved_at=resolved_at,
            retryable=incident.kind in RETRYABLE_KINDS if incident.retryable is None else incident.retryable,
            evidence=incident.evidence[:MAX_EVIDENCE],
        )
        table.set(stored)

    def repeat(self, key: str, incident: Incident) -> None:
        """Opens the key's incident. A known one keeps its first words, and its count grows."""
        known = self.get(key)
        self.put(key, replace(known, count=known.count + incident.count, resolved=False) if known else incident)

    def reword(self, key: str, incident: Incident) -> None:
        """Opens the key's incident with these words. The count of a known one grows only if it was resolved."""
        if known := self.get(key):
            incident = replace(incident, count=known.count + 1 if known.resolved else known.count)
        self.put(key, incident)

    def resolve(self, key: str) -> None:
        if (known := self.get(key)) and not known.resolved:
            self.put(key, replace(known, resolved=True))

    def retire(self, key: str) -> None:
        """Resolves the incident for good: the key's next write makes a new one."""
        self.resolve(key)
        self._ids.pop(key, None)

    def withdraw(self, key: str) -> None:
        """Removes an incident that turned out to be part of another, or nothing at all."""
        self._table.remove(self._ids.pop(key, 0))

    def note_dropped(self) -> None:
        self._table.dropped += 1
