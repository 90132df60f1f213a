"""`--alertmanager`: alerts through API v2, named and labelled like those of the shipped Prometheus rules."""

import logging
from collections.abc import Sequence
from datetime import UTC, datetime, timedelta
from functools import partial
from pathlib import Path

import msgspec
from msgspec.structs import replace

from sidecar.incidents.announcer import Announcer, AnnouncerState, Topic
from sidecar.incidents.causes import PEER_KINDS
from sidecar.model import Change, Incident, Kind, Report, Severity, Snapshot
from sidecar.outputs.base import QueuedOutput
from sidecar.outputs.endpoint import Endpoint
from sidecar.outputs.outbox import OutboxFile
from sidecar.render.message import MAX_RESUME_CHARS, MAX_SENTENCE_CHARS, evidence_lines, inert
from sidecar.render.metrics import identity

# Alertmanager forgets its alerts when it restarts.
RESEND_SECONDS = 30
# Each post puts the end this far ahead, so that our exit or death resolves nothing.
LEASE = timedelta(hours=4)
# What peers of a failed node report must lapse before the cause that inhibits it, or it would page then.
PEER_LEASE = timedelta(hours=3)
# An end that is still ahead by Alertmanager's clock is ignored, so ends are repeated for a while.
REPEAT_ENDS_FOR = timedelta(minutes=15)
TEST_LEASE = timedelta(minutes=5)

log = logging.getLogger(__name__)


class Alert(msgspec.Struct, frozen=True, rename="camel"):
    labels: dict[str, str]
    annotations: dict[str, str]
    starts_at: datetime
    ends_at: datetime


def alert_name(kind: Kind, severity: Severity) -> str:
    return "Training" + (kind if severity is Severity.CRITICAL else severity).title().replace("_", "")


class _SavedAlerts(msgspec.Struct, frozen=True):
    announcer: AnnouncerState
    ended: list[tuple[Topic, Alert]]


class Alertmanager(QueuedOutput):
    """Posts the alerts that are firing and those that ended lately, on each change and at intervals.

    Each post holds the whole state, so only the latest needs to arrive, and a repeat notifies nobody.
    """

    def __init__(self, url: str, outbox: Path | None = None) -> None:
        self._endpoint = Endpoint(url)
        super().__init__(f"the Alertmanager at {self._endpoint.origin}", latest_only=True)
        self._outbox = OutboxFile(outbox, _SavedAlerts)
        self._announcer = Announcer()
        self._firing: dict[Topic, Alert] = {}
        self._ended: dict[Topic, Alert] = {}
        self._due = 0.0
        self._delivered: tuple[list[str], list[str]] = [], []

    def resume(self, report: Report) -> None:
        if saved := self._outbox.load():
            self._announcer.restore(saved.announcer, report)
            self._ended = dict(saved.ended)
            now = datetime.now(UTC)
            self._firing = {topic: _alert(topic, incident, report, now) for topic, incident in self._standing(report)}
            self._submit()

    def update(self, snapshot: Snapshot, changes: Sequence[Change]) -> None:
        announcements = self._announcer.update(snapshot, changes)
        changed = dict(self._standing(snapshot.report)).keys() != self._firing.keys()
        if changed or snapshot.now >= self._due:
            self._refresh(snapshot)
        if changed or announcements or changes:
            self._save()

    def finish(self, snapshot: Snapshot) -> None:
        self._announcer.update(snapshot, final=True)
        self._refresh(snapshot)
        super().finish(snapshot)

    def pending(self) -> bool:
        return super().pending() or self._outbox.pending()

    def announced(self) -> set[Topic]:
        return set(self._announcer.standing())

    def send_test(self, text: str, snapshot: Snapshot) -> None:
        """The test alert is critical, so that it takes the route of a real failure."""
        now = datetime.fromtimestamp(snapshot.now, UTC)
        labels = {**identity(snapshot.report), "alertname": "SidecarTest", "severity": Severity.CRITICAL}
        self._post([Alert(labels, {"summary": inert(text)}, now, now + TEST_LEASE)], [])

    def _standing(self, report: Report) -> list[tuple[Topic, Incident]]:
        """A warning lasts only while there is a job to warn about."""
        over, standing = report.state in ("exited", "stopped"), self._announcer.standing()
        return [(topic, incident) for topic, incident in standing.items() if Severity.CRITICAL in topic or not over]

    def _refresh(self, snapshot: Snapshot) -> None:
        now, report = datetime.fromtimestamp(snapshot.now, UTC), snapshot.report
        firing = {topic: _alert(topic, incident, report, now) for topic, incident in self._standing(report)}
        ended = self._ended | {topic: replace(alert, ends_at=now) for topic, alert in self._firing.items()}
        self._firing, self._due = firing, snapshot.now + RESEND_SECONDS
        self._ended = {
            topic: alert
            for topic, alert in ended.items()
            if topic not in firing and (now - alert.ends_at < REPEAT_ENDS_FOR or self._queue.pending())
        }
        self._submit()

    def _save(self) -> None:
        self._outbox.save(_SavedAlerts(self._announcer.state(), list(self._ended.items())))

    def _submit(self) -> None:
        if self._firing or self._ended:
            self._queue.submit(partial(self._post, list(self._firing.values()), list(self._ended.values())))

    def _post(self, firing: list[Alert], ended: list[Alert]) -> None:
        body = msgspec.json.encode(firing + ended)
        self._endpoint.send(body, {"Content-Type": "application/json"}, path="/api/v2/alerts")
        names = [alert.labels["alertname"] for alert in firing], [alert.labels["alertname"] for alert in ended]
        if names != self._delivered:
            self._delivered = names
            log.info("Delivered to %s: firing %s, ended %s", self.name, *names)


def _alert(topic: Topic, incident: Incident, report: Report, now: datetime) -> Alert:
    kind, severity = topic
    labels = {**identity(report), "alertname": alert_name(kind, severity), "kind": kind, "severity": severity}
    annotations = {
        "summary": inert(incident.summary),
        "description": inert(incident.reason),
        "advice": inert(incident.advice, MAX_SENTENCE_CHARS + MAX_RESUME_CHARS),
        "evidence": "\n".join(evidence_lines(incident)),
        "step": "" if incident.step is None else str(incident.step),
        "rank": "" if incident.rank is None else str(incident.rank),
        "runbook": f"docs/incidents.md#{incident.kind}",
    }
    lease = PEER_LEASE if kind in PEER_KINDS else LEASE
    # Alertmanager keeps an alert's earliest start, and skips `group_wait` for one that started longer ago than that.
    return Alert(labels, {name: text for name, text in annotations.items() if text}, now, now + lease)
