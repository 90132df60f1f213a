"""The run's incidents, by key."""

from collections import Counter
from collections.abc import Callable, Iterable
from datetime import datetime

from msgspec.structs import replace

from sidecar.model import RETRYABLE_KINDS, Incident, Kind

MAX_INCIDENTS = 100
MAX_EVIDENCE = 12


class IncidentStore:
    """Holds the incidents as the detectors wrote them: not yet masked, cut or linked to their causes.

    A key is a detector's own name for one failure, such as `loss:nan`, and each key has one detector. `put` is the
    only write; `repeat`, `reword` and `resolve` are its common uses.
    """

    def __init__(self, timestamp: Callable[[], datetime | None]) -> None:
        self._timestamp = timestamp
        self._incidents: dict[int, Incident] = {}
        self._ids: dict[str, int] = {}
        self.last_id = 0
        self.opened: Counter[Kind] = Counter()
        self.dropped = 0
        """How many incidents were left out for lack of room."""
        self.revision = 0
        """Grows with every change."""

    def incidents(self) -> tuple[Incident, ...]:
        """All incidents, oldest first."""
        return tuple(self._incidents.values())

    def get(self, key: str) -> Incident | None:
        return self._incidents.get(self._ids.get(key, 0))

    def is_open(self, key: str) -> bool:
        return (incident := self.get(key)) is not None and not incident.resolved

    def put(self, key: str, incident: Incident) -> None:
        """Adds or replaces the key's incident. A known one keeps its id, its step and the time it was first seen."""
        known = self.get(key)
        if known is None:
            if len(self._incidents) >= MAX_INCIDENTS:
                self._make_room()
            self.last_id += 1
            self._ids[key] = self.last_id
        if known is None or known.kind is not incident.kind or (known.resolved and not incident.resolved):
            self.opened[incident.kind] += 1
        resolved_at = None
        if incident.resolved:
            resolved_at = known.resolved_at if known and known.resolved else self._timestamp()
        self._incidents[self._ids[key]] = replace(
            incident,
            id=self._ids[key],
            key=key,
            step=known.step if known else incident.step,
            first_seen=known.first_seen if known else self._timestamp(),
            resolved_at=resolved_at,
            retryable=incident.kind in RETRYABLE_KINDS if incident.retryable is None else incident.retryable,
            evidence=incident.evidence[:MAX_EVIDENCE],
        )
        self.revision += 1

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
        if self._incidents.pop(self._ids.pop(key, 0), None):
            self.revision += 1

    def note_dropped(self) -> None:
        self.dropped += 1

    def restore(self, incidents: Iterable[Incident]) -> None:
        """Takes over an earlier monitor's incidents under their keys."""
        for incident in incidents:
            self._ids[incident.key] = incident.id
            self._incidents[incident.id] = replace(incident, caused_by=None)
            self.last_id = max(self.last_id, incident.id)
            self.opened[incident.kind] += 1
        self.revision += 1

    def _make_room(self) -> None:
        """Drops the oldest that no longer matters; among open critical ones the newest, since causes come early."""
        least = min(self._incidents.values(), key=lambda i: (not i.resolved, i.failing, -i.id if i.failing else i.id))
        del self._incidents[least.id]
        if self._ids.get(least.key) == least.id:
            del self._ids[least.key]
        self.note_dropped()
