"""The run's incidents: where detectors open, revise and resolve them."""

from collections import Counter
from collections.abc import Callable, Iterable
from datetime import datetime
from typing import Any

from msgspec.structs import replace

from sidecar.model import RETRYABLE_KINDS, Evidence, Incident, Kind

MAX_INCIDENTS = 100
MAX_EVIDENCE = 12
MAX_EVIDENCE_CHARS = 600


class Ledger:
    """Incidents by key. A key is a detector's own name for one failure, such as `loss:nan`."""

    def __init__(self, timestamp: Callable[[], datetime | None]) -> None:
        self._timestamp = timestamp
        self._incidents: dict[int, Incident] = {}
        self._ids: dict[str, int] = {}
        self.last_id = 0
        self.opened: Counter[Kind] = Counter()
        self.evicted = 0
        self.revision = 0
        """Grows with every change."""

    def incidents(self) -> list[Incident]:
        """All of them, oldest first."""
        return list(self._incidents.values())

    def get(self, key: str) -> Incident | None:
        return self._incidents.get(self._ids.get(key, 0))

    def is_open(self, key: str) -> bool:
        return (incident := self.get(key)) is not None and not incident.resolved

    def open(self, key: str, incident: Incident) -> None:
        """Records a failure. A known key only adds to the count and reopens: its words and step stay the first's."""
        if known := self.get(key):
            self.opened[known.kind] += known.resolved
            self.revise(key, count=known.count + incident.count, resolved=False, resolved_at=None)
            return
        if len(self._incidents) >= MAX_INCIDENTS:
            self._evict()
        self.last_id += 1
        self._ids[key] = self.last_id
        self.opened[incident.kind] += 1
        retryable = incident.kind in RETRYABLE_KINDS if incident.retryable is None else incident.retryable
        self._store(replace(incident, id=self.last_id, key=key, retryable=retryable, first_seen=self._timestamp()))

    def revise(self, key: str, **fields: Any) -> None:
        """Changes fields of a known incident, for example its severity."""
        if known := self.get(key):
            revised = replace(known, **fields)
            self.opened[revised.kind] += revised.kind is not known.kind
            self._store(revised)

    def resolve(self, key: str) -> None:
        if self.is_open(key):
            self.revise(key, resolved=True, resolved_at=self._timestamp())

    def retire(self, key: str) -> None:
        """Resolves the incident for good: the key's next `open` makes a new one."""
        self.resolve(key)
        self._ids.pop(key, None)

    def withdraw(self, key: str) -> None:
        """Removes an incident that turned out to be part of another, or nothing at all."""
        if self._incidents.pop(self._ids.pop(key, 0), None):
            self.revision += 1

    def restore(self, incidents: Iterable[Incident]) -> None:
        """Takes over an earlier monitor's incidents under their keys."""
        for incident in incidents:
            self._ids[incident.key] = incident.id
            self.last_id = max(self.last_id, incident.id)
            self.opened[incident.kind] += 1
            self._store(replace(incident, caused_by=None))

    def _store(self, incident: Incident) -> None:
        known = self._incidents.get(incident.id)
        if known is None or known.evidence is not incident.evidence:
            incident = replace(incident, evidence=tuple(map(_shortened, incident.evidence[:MAX_EVIDENCE])))
        self._incidents[incident.id] = incident
        self.revision += 1

    def _evict(self) -> None:
        """Drops the oldest that no longer matters; among open critical ones the newest, since causes come early."""
        victim = min(self._incidents.values(), key=lambda i: (not i.resolved, i.failing, -i.id if i.failing else i.id))
        del self._incidents[victim.id]
        if self._ids.get(victim.key) == victim.id:
            del self._ids[victim.key]
        self.evicted += 1


def _shortened(evidence: Evidence) -> Evidence:
    if len(evidence.text) <= MAX_EVIDENCE_CHARS:
        return evidence
    return replace(evidence, text=evidence.text[: MAX_EVIDENCE_CHARS - 1] + "…")
