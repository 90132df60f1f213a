"""`--alertmanager`: alerts through API v2, named and labelled like those of the shipped Prometheus rules."""

from collections.abc import Sequence
from datetime import UTC, datetime, timedelta
from functools import partial

import msgspec
from msgspec.structs import replace

from sidecar.incidents.announcer import Announcer, Topic
from sidecar.incidents.causes import PEER_KINDS
from sidecar.model import Change, Incident, Kind, Report, Severity, Snapshot
from sidecar.outputs.delivery import Courier, Delivered, Send
from sidecar.outputs.endpoint import Endpoint
from sidecar.render.message import evidence_lines, inert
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


class Alert(msgspec.Struct, frozen=True, rename="camel"):
    labels: dict[str, str]
    annotations: dict[str, str]
    starts_at: datetime
    ends_at: datetime


def alert_name(kind: Kind, severity: Severity) -> str:
    return "Training" + (kind if severity is Severity.CRITICAL else severity).title().replace("_", "")


class Alertmanager(Delivered):
    """Each post holds the whole state, so only the latest needs to arrive."""

    def __init__(self, url: str) -> None:
        self._endpoint = Endpoint(url)
        self._announcer = Announcer()
        self._firing: dict[Topic, Alert] = {}
        self._ended: dict[Topic, Alert] = {}
        self._due = 0.0
        self._courier = Courier(f"the Alertmanager at {self._endpoint.origin}", latest_only=True)
        super().__init__(self._courier)

    def update(self, snapshot: Snapshot, changes: Sequence[Change]) -> None:
        self._announcer.update(snapshot, changes)
        if snapshot.now >= self._due or self._standing(snapshot.report).keys() != self._firing.keys():
            self._post_state(snapshot)

    def finish(self, snapshot: Snapshot) -> None:
        self._announcer.update(snapshot, final=True)
        self._post_state(snapshot)
        super().finish(snapshot)

    def trials(self, text: str, snapshot: Snapshot) -> list[tuple[str, Send]]:
        """It is critical, so that it takes the route of a real failure."""
        now = datetime.fromtimestamp(snapshot.now, UTC)
        labels = {**identity(snapshot.report), "alertname": "SidecarTest", "severity": Severity.CRITICAL}
        return [(self._courier.name, self._post([Alert(labels, {"summary": inert(text)}, now, now + TEST_LEASE)]))]

    def _standing(self, report: Report) -> dict[Topic, Incident]:
        """A warning lasts only while there is a job to warn about."""
        over, standing = report.state in ("exited", "stopped"), self._announcer.standing()
        return {topic: incident for topic, incident in standing.items() if Severity.CRITICAL in topic or not over}

    def _post_state(self, snapshot: Snapshot) -> None:
        now, report = datetime.fromtimestamp(snapshot.now, UTC), snapshot.report
        firing = {topic: _alert(topic, incident, report, now) for topic, incident in self._standing(report).items()}
        ended = self._ended | {topic: replace(alert, ends_at=now) for topic, alert in self._firing.items()}
        self._firing, self._due = firing, snapshot.now + RESEND_SECONDS
        self._ended = {
            topic: alert
            for topic, alert in ended.items()
            if topic not in firing and (now - alert.ends_at < REPEAT_ENDS_FOR or self.pending())
        }
        if alerts := [*self._firing.values(), *self._ended.values()]:
            self._courier.submit(self._post(alerts))

    def _post(self, alerts: list[Alert]) -> Send:
        headers = {"Content-Type": "application/json"}
        return partial(self._endpoint.send, msgspec.json.encode(alerts), headers, path="/api/v2/alerts")


def _alert(topic: Topic, incident: Incident, report: Report, now: datetime) -> Alert:
    kind, severity = topic
    labels = {**identity(report), "alertname": alert_name(kind, severity), "kind": kind, "severity": severity}
    annotations = {
        "summary": inert(incident.summary),
        "description": inert(incident.reason),
        "advice": inert(incident.advice),
        "evidence": "\n".join(evidence_lines(incident)),
        "step": "" if incident.step is None else str(incident.step),
        "rank": "" if incident.rank is None else str(incident.rank),
        "runbook": f"docs/incidents.md#{incident.kind}",
    }
    lease = PEER_LEASE if kind in PEER_KINDS else LEASE
    # Alertmanager keeps an alert's earliest start, and skips `group_wait` for one that started longer ago than that.
    return Alert(labels, {name: text for name, text in annotations.items() if text}, now, now + lease)
