"""Turns snapshots into the few announcements that a person wants: one for each cause, and one when it is over."""

from collections.abc import Sequence
from typing import Literal, NamedTuple

from msgspec import Struct
from msgspec.structs import replace

from sidecar.incidents.causes import is_specific
from sidecar.model import WARNING_ONLY_KINDS, Change, Incident, Kind, Report, Severity, Snapshot

# Print order is not causal order: a failure waits this long for its cause, and a vague one or a warning longer.
SETTLE_SECONDS = 2
SETTLE_VAGUE_SECONDS = 5
# Bad news is never held back. Flapping is damped by believing each further recovery more slowly.
CALM_SECONDS = (0, 600, 1800, 3600)
FORGET_FLAPS_SECONDS = 6 * 3600

# Incidents of one kind and severity, such as the same error on eight ranks, are one piece of news.
Topic = tuple[Kind, Severity]


def changes_between(before: Sequence[Incident], after: Sequence[Incident]) -> list[Change]:
    """The incidents that opened, escalated or resolved from one report to the next."""
    earlier = {incident.id: incident for incident in before}
    changes = []
    for incident in after:
        known = earlier.pop(incident.id, None)
        was_open = known is not None and not known.resolved
        if known is None or (known.resolved and not incident.resolved):
            changes.append(Change("opened", incident))
            was_open = True
        elif incident.failing and (known.severity is Severity.WARNING or known.kind is not incident.kind):
            changes.append(Change("escalated", incident))
        if was_open and incident.resolved:
            changes.append(Change("resolved", incident))
    return changes


def is_cause(incident: Incident) -> bool:
    """A failure in its own right. Being stopped from outside is somebody's decision, and no news."""
    critical = incident.severity is Severity.CRITICAL
    return critical and incident.caused_by is None and incident.kind is not Kind.TERMINATED


def is_advisory(incident: Incident) -> bool:
    """An open warning of trouble ahead, as opposed to a logged error that the job may well have caught."""
    if incident.severity is not Severity.WARNING or incident.resolved:
        return False
    if incident.notify is not None:
        return incident.notify
    return incident.kind in WARNING_ONLY_KINDS or not incident.from_log


class Announcement(NamedTuple):
    event: Literal["opened", "resolved"]
    incident: Incident


class _TopicStatus(Struct):
    incident: Incident
    """As last seen."""
    since: float
    over_since: float | None = None


class AnnouncerState(Struct, frozen=True):
    """The announcer's tables, in a form that JSON can hold."""

    waiting: list[tuple[Topic, _TopicStatus]]
    told: list[tuple[Topic, _TopicStatus]]
    recoveries: list[tuple[Topic, tuple[int, float]]]


class Announcer:
    """Follows each topic from waiting, through announced, to resolved.

    A new topic waits a few seconds, and is dropped if by then it has proved a consequence or a passing warning.
    Otherwise it is announced, and stays so while any incident of that topic is open. Its recovery is announced once
    it has lasted long enough. The time is taken from the snapshots.
    """

    def __init__(self) -> None:
        self._waiting: dict[Topic, _TopicStatus] = {}
        self._told: dict[Topic, _TopicStatus] = {}
        self._recoveries: dict[Topic, tuple[int, float]] = {}
        """How many were announced, and when the last was."""

    def state(self) -> AnnouncerState:
        return AnnouncerState(list(self._waiting.items()), list(self._told.items()), list(self._recoveries.items()))

    def restore(self, state: AnnouncerState, report: Report) -> None:
        """Carries on from an earlier monitor. An incident that the record has lost must not pass for recovered."""
        newest = max((incident.id for incident in report.incidents), default=0)
        self._told = {
            topic: status
            for topic, status in state.told
            if status.incident.id <= newest or status.incident.run_id not in (None, report.run_id)
        }
        self._waiting, self._recoveries = dict(state.waiting), dict(state.recoveries)

    def standing(self) -> dict[Topic, Incident]:
        """What was announced as open and not yet as resolved."""
        return {topic: status.incident for topic, status in self._told.items()}

    def update(self, snapshot: Snapshot, changes: Sequence[Change] = (), *, final: bool = False) -> list[Announcement]:
        """Once the job or the watch has ended, nothing is held back any longer."""
        snapshot = _narrowed(snapshot)
        report, now = snapshot.report, snapshot.now
        final = final or report.state in ("exited", "stopped")
        for topic, status in self._told.items():
            self._follow(topic, status, snapshot)
        # A failure that was told and has since been given another kind is still the same news.
        announced = self._told.keys() | {(told.incident.kind, severity) for (_, severity), told in self._told.items()}
        passing = [] if report.root_cause else [c.incident for c in changes if c.event == "opened"]
        for incident in (*_newsworthy(report), *filter(is_cause, passing)):
            if topic_of(incident) not in announced:
                self._waiting.setdefault(topic_of(incident), _TopicStatus(incident, now))
        return [*self._openings(snapshot, final), *self._resolutions(now, final)]

    def _follow(self, topic: Topic, status: _TopicStatus, snapshot: Snapshot) -> None:
        """Notes whether an announced topic is still open, and if not, since when."""
        report = snapshot.report
        is_warning = topic[1] is Severity.WARNING
        same = next((incident for incident in report.incidents if _is_same(incident, status.incident)), None)
        others = [incident for incident in report.incidents if topic_of(incident) == topic and not incident.resolved]
        if same and not same.resolved and (same.failing or is_warning):
            status.incident, status.over_since = same, None
        elif others:
            status.incident, status.over_since = others[0], None
        # To be merged into a failure, or overtaken by one, is no recovery.
        elif not (report.root_cause and (same is None or is_warning)):
            status.incident = same or status.incident
            status.over_since = status.over_since or snapshot.now

    def _openings(self, snapshot: Snapshot, final: bool) -> list[Announcement]:
        news = []
        for topic, status in list(self._waiting.items()):
            incident = next((i for i in snapshot.report.incidents if _is_same(i, status.incident)), None)
            if not incident or topic_of(incident) != topic or not (is_cause(incident) or is_advisory(incident)):
                del self._waiting[topic]
            elif _is_due(incident, snapshot.now - status.since, final=final or snapshot.to_announce is not None):
                # A warning that became this failure lives on in it.
                self._told = {
                    other: told for other, told in self._told.items() if not _is_same(told.incident, incident)
                }
                self._told[topic] = self._waiting.pop(topic)
                news.append(Announcement("opened", replace(incident, resolved=False, resolved_at=None)))
                self._follow(topic, status, snapshot)
        return news

    def _resolutions(self, now: float, final: bool) -> list[Announcement]:
        news = []
        for topic, status in list(self._told.items()):
            count, last = self._recoveries.get(topic, (0, now))
            if status.since - last > FORGET_FLAPS_SECONDS:
                count = 0
            calm = 0 if final else CALM_SECONDS[min(count, len(CALM_SECONDS) - 1)]
            if status.over_since is not None and now - status.over_since >= calm:
                del self._told[topic]
                self._recoveries[topic] = count + 1, now
                news.append(Announcement("resolved", replace(status.incident, resolved=True)))
        return news


def topic_of(incident: Incident) -> Topic:
    return incident.kind, incident.severity


def _is_same(one: Incident, other: Incident) -> bool:
    return (one.run_id, one.id) == (other.run_id, other.id)


def _narrowed(snapshot: Snapshot) -> Snapshot:
    """For a node that sends on the job's behalf: a report with the job's cause, and the incidents that it is given."""
    report = snapshot.report
    if snapshot.to_announce is None:
        return snapshot
    cause = report.job.root_cause if report.job else report.root_cause
    if any(map(is_advisory, snapshot.to_announce)) and not any(i.failing for i in snapshot.to_announce):
        cause = None  # the job has gone on without the node that failed
    return replace(snapshot, report=replace(report, root_cause=cause, incidents=snapshot.to_announce))


def _is_due(incident: Incident, waited: float, *, final: bool) -> bool:
    """`final`: no better cause will come, because the job has ended or its nodes have already waited for one."""
    return (final and bool(is_cause(incident) or incident.notify)) or waited >= _settle_seconds(incident)


def _settle_seconds(incident: Incident) -> float:
    return SETTLE_SECONDS if is_cause(incident) and is_specific(incident) else SETTLE_VAGUE_SECONDS


def _newsworthy(report: Report) -> list[Incident]:
    """The root cause first. Most warnings matter only while there is a run to save."""
    if root := report.root_cause:
        failing = sorted((i for i in report.incidents if i.failing), key=lambda i: not _is_same(i, root))
        return [] if root.kind is Kind.TERMINATED else list(filter(is_cause, failing))
    return [i for i in report.incidents if is_advisory(i) and (report.state == "running" or i.notify)]
