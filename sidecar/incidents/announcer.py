"""Turns snapshots into the few announcements that a person wants: one for each cause, and one when it is over."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple

from msgspec.structs import replace

from sidecar.incidents.causes import is_specific
from sidecar.incidents.policy import is_advisory, is_cause
from sidecar.model import Change, Incident, Kind, Report, Severity, Snapshot

# Print order is not causal order: a failure waits this long for its cause, and a vague one or a warning longer.
SETTLE_SECONDS = 2
SETTLE_VAGUE_SECONDS = 5
# Bad news is never held back. Flapping is damped by believing each further recovery more slowly.
CALM_SECONDS = (0, 600, 1800, 3600)
FORGET_FLAPS_SECONDS = 6 * 3600

# Incidents of one kind and severity, such as the same error on eight ranks, are one piece of news.
Topic = tuple[Kind, Severity]


class Announcement(NamedTuple):
    event: Literal["opened", "resolved"]
    incident: Incident


@dataclass
class _Story:
    incident: Incident
    """As last seen."""
    since: float
    over_since: float | None = None


class Announcer:
    """Its tables have at most one entry for each topic. It takes the time from the snapshots."""

    def __init__(self) -> None:
        self._started = False
        self._waiting: dict[Topic, _Story] = {}
        self._told: dict[Topic, _Story] = {}
        self._recoveries: dict[Topic, tuple[int, float]] = {}
        """How many were announced, and when the last was."""

    def standing(self) -> dict[Topic, Incident]:
        """What was announced as open and not yet as resolved."""
        return {topic: story.incident for topic, story in self._told.items()}

    def update(self, snapshot: Snapshot, changes: Sequence[Change] = (), *, final: bool = False) -> list[Announcement]:
        """Once the job or the watch has ended, nothing is held back any longer."""
        report, now = snapshot.report, snapshot.now
        final = final or report.state in ("exited", "stopped")
        if not self._started:
            self._inherit(snapshot, changes)
        for topic, story in self._told.items():
            self._follow(topic, story, snapshot)
        # A failure that was told and has since been given another kind is still the same news.
        told_of = self._told.keys() | {(s.incident.kind, severity) for (_, severity), s in self._told.items()}
        passing = [] if report.root_cause else [c.incident for c in changes if c.event == "opened"]
        for incident in (*_newsworthy(report), *filter(is_cause, passing)):
            if _topic(incident) not in told_of:
                self._waiting.setdefault(_topic(incident), _Story(incident, now))
        return [*self._openings(snapshot, final), *self._resolutions(now, final)]

    def _inherit(self, snapshot: Snapshot, changes: Sequence[Change]) -> None:
        """What is open from the start without a change was announced by the monitor before this one, given time."""
        self._started = True
        changed = {change.incident.id for change in changes}
        for incident in _newsworthy(snapshot.report):
            age = snapshot.now - incident.first_seen.timestamp() if incident.first_seen else math.inf
            if incident.id not in changed and age >= _settle_seconds(incident):
                self._told.setdefault(_topic(incident), _Story(incident, snapshot.now))

    def _follow(self, topic: Topic, story: _Story, snapshot: Snapshot) -> None:
        report = snapshot.report
        same = next((incident for incident in report.incidents if incident.id == story.incident.id), None)
        heirs = [incident for incident in report.incidents if _topic(incident) == topic and not incident.resolved]
        if same and not same.resolved and (same.failing or topic[1] is Severity.WARNING):
            story.incident, story.over_since = same, None
        elif heirs:
            story.incident, story.over_since = heirs[0], None
        # To be merged into a failure, or overtaken by one, is no recovery.
        elif not (report.root_cause and (same is None or topic[1] is Severity.WARNING)):
            story.incident = same or story.incident
            story.over_since = story.over_since or snapshot.now

    def _openings(self, snapshot: Snapshot, final: bool) -> list[Announcement]:
        incidents = {incident.id: incident for incident in snapshot.report.incidents}
        news = []
        for topic, story in list(self._waiting.items()):
            incident = incidents.get(story.incident.id)
            if not incident or _topic(incident) != topic or not (is_cause(incident) or is_advisory(incident)):
                del self._waiting[topic]
            elif (final and is_cause(incident)) or snapshot.now - story.since >= _settle_seconds(incident):
                # A warning that became this failure lives on in it.
                self._told = {other: told for other, told in self._told.items() if told.incident.id != incident.id}
                self._told[topic] = self._waiting.pop(topic)
                news.append(Announcement("opened", replace(incident, resolved=False, resolved_at=None)))
                self._follow(topic, story, snapshot)
        return news

    def _resolutions(self, now: float, final: bool) -> list[Announcement]:
        news = []
        for topic, story in list(self._told.items()):
            count, last = self._recoveries.get(topic, (0, now))
            if story.since - last > FORGET_FLAPS_SECONDS:
                count = 0
            calm = 0 if final else CALM_SECONDS[min(count, len(CALM_SECONDS) - 1)]
            if story.over_since is not None and now - story.over_since >= calm:
                del self._told[topic]
                self._recoveries[topic] = count + 1, now
                news.append(Announcement("resolved", replace(story.incident, resolved=True)))
        return news


def _topic(incident: Incident) -> Topic:
    return incident.kind, incident.severity


def _settle_seconds(incident: Incident) -> float:
    return SETTLE_SECONDS if is_cause(incident) and is_specific(incident) else SETTLE_VAGUE_SECONDS


def _newsworthy(report: Report) -> list[Incident]:
    """The root cause first. Warnings matter only while there is a run to save."""
    if report.root_cause:
        failing = [report.root_cause, *(incident for incident in report.incidents if incident.failing)]
        return [] if report.root_cause.kind is Kind.TERMINATED else list(filter(is_cause, failing))
    return list(filter(is_advisory, report.incidents)) if report.state == "running" else []
