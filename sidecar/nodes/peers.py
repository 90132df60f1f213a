"""This node's side of the joint verdict: what it tells the others, and what it takes from the summary."""

from msgspec.structs import replace

from sidecar.incidents import causes
from sidecar.incidents.announcer import Topic, is_advisory, is_cause
from sidecar.model import BlindSpot, Incident, JobReport, Kind, Report, Role, Snapshot
from sidecar.nodes.exchange import Exchange
from sidecar.nodes.messages import JointStop, Summary
from sidecar.observations.nodes import NodeFacts, PeerFacts

MISSING_NODES_SECONDS = 60.0
HEALTHY_END_SECONDS = 3.0
"""How long a node that did not fail waits to hear how the job stands."""
END_MARGIN_SECONDS = 8.0
_ALONE = "This node gives its own verdict and sends its own messages."


class Peers:
    """Stands between the engine's snapshots and the exchange. It does no I/O, and is handed the time.

    While the summary is fresh, this node shows the joint verdict and sends only the messages that it is given.
    Otherwise, or if its last word goes unheard, it acts as if it were alone: two messages are better than none.
    """

    def __init__(self, exchange: Exchange, job_dir: str, expected_nodes: int, now: float) -> None:
        self.exchange = exchange
        self.error: str | None = None
        """Why the last poll failed."""
        self._job_dir, self._expected = job_dir, expected_nodes
        self._began_at = self._summary_at = now
        self._summary: Summary | None = None
        self._failed_before_signal: bool | None = None
        self._ended_at: float | None = None
        self._gave_up = False

    def offer(
        self,
        report: Report,
        facts: NodeFacts,
        *,
        told_to_stop: bool = False,
        stopping_for: Kind | None = None,
        delivered: tuple[Topic, ...] | None = None,
    ) -> bool:
        """Sets what this node's file is to hold. True if that is news. `delivered` is None while it is not known."""
        before, root = self.exchange.node, report.root_cause
        if not (told_to_stop or (root and root.kind is Kind.TERMINATED)):
            self._failed_before_signal = None
        elif self._failed_before_signal is None:
            cause = self._summary.job.root_cause if self._summary and self._summary.settled else None
            self._failed_before_signal = cause is not None and cause.kind is not Kind.TERMINATED
        if root and root.kind is Kind.TERMINATED and self._failed_before_signal:
            root = replace(root, role=Role.CONSEQUENCE)  # schedulers terminate the peers of a task that failed
        if root:
            incidents = [root, *(i for i in report.incidents if i.failing and is_cause(i) and i.id != root.id)]
        else:
            incidents = list(filter(is_advisory, report.incidents))
        self.exchange.node = replace(
            before,
            state=report.state,
            status=report.status,
            incidents=tuple(incidents),
            facts=facts,
            stopping_for=stopping_for,
            delivered=before.delivered if delivered is None else delivered,
        )
        return self.exchange.node.news() != before.news()

    def refresh(self, now: float) -> None:
        """Takes up the exchange's latest summary."""
        summary = self.exchange.summary if self.exchange.launch else None
        if summary and (self._summary is None or summary.beat != self._summary.beat):
            self._summary, self._summary_at = summary, now

    def in_touch(self, now: float) -> bool:
        """There is time enough here for a dead gatherer to be replaced, or a dead launch to be told from a live one."""
        patience = 2 * self.exchange.intervals.silence
        return not (self.error or self._gave_up) and now - self._summary_at < patience

    def facts(self, now: float) -> PeerFacts:
        summary = self._summary
        return summary.facts if summary and summary.job.node_count > 1 and self.in_touch(now) else PeerFacts()

    @property
    def stop(self) -> JointStop | None:
        return self._summary.stop if self._summary else None

    def blind_spot(self, now: float) -> BlindSpot | None:
        if self.error:
            return BlindSpot("job_dir", f"Cannot use the job's folder {self._job_dir}: {self.error}. {_ALONE}")
        if not self.in_touch(now):
            return BlindSpot("job_dir", f"The job's folder {self._job_dir} does not answer in time. {_ALONE}")
        found = self._summary.job.node_count if self._summary else 0
        if 0 < found < self._expected and now - self._began_at >= MISSING_NODES_SECONDS:
            message = (
                f"Only {found} of the job's {self._expected} tasks are in {self._job_dir}, so the joint verdict leaves "
                "the others out. If the nodes do not share that folder, give --job-dir one that they do."
            )
            return BlindSpot("nodes_missing", message)
        if self._summary and self._summary.lost:
            message = "A node's sidecar has stopped answering, so a fault there cannot be seen."
            return BlindSpot("node_lost", message)
        return None

    def joined(self, snapshot: Snapshot, now: float) -> Snapshot:
        """The engine's snapshot, with the job's verdict and with the messages that fall to this node."""
        report, summary = snapshot.report, self._summary
        if spot := self.blind_spot(now):
            report = replace(report, blind_spots=(*report.blind_spots, spot))
        if summary and summary.job.node_count > 1:
            report = _with_job(report, summary.job)
        if summary and summary.end_teller not in (None, report.run_id):
            snapshot = replace(snapshot, tells_end=False)
        if not self.in_touch(now):
            return replace(snapshot, report=report, to_announce=self._untold(snapshot.report))
        me = self.exchange.node
        assignments = summary.assignments if summary else ()
        # A node that sends to other receivers than the chosen one must not leave its own untold.
        mine = (each.incident for each in assignments if each.sender == me.run_id or each.receivers != me.receivers)
        settled = summary is not None and summary.settled and report.job == summary.job
        return replace(snapshot, report=report, to_announce=tuple(mine), job_settled=settled)

    def _untold(self, report: Report) -> tuple[Incident, ...] | None:
        """None leaves it to the node's own report, unless the job's failure is known to have been told already."""
        assignments = self._summary.assignments if self._summary else ()
        me = self.exchange.node
        told = [each for each in assignments if each.delivered and each.receivers == me.receivers]
        root = report.root_cause
        if root and not causes.precedence(root) and any(each.incident.failing for each in told):
            return tuple(each.incident for each in told if each.sender == me.run_id)
        return None

    def longest_wait(self, stop_seconds: float) -> float:
        """The bound on `must_wait`. `stop_seconds` is how long a stop may take on another node."""
        return 3 * self.exchange.intervals.silence + END_MARGIN_SECONDS + stop_seconds

    def must_wait(self, now: float, stop_seconds: float) -> bool:
        """After this node's job has ended: whether to stay for the verdict, its delivery and the others' stop.

        A scheduler may kill all tasks as soon as one exits, and a node that has left cannot stand in for a sender.
        """
        node, summary, silence = self.exchange.node, self._summary, self.exchange.intervals.silence
        if self._ended_at is None:
            self._ended_at = now
        waited = now - self._ended_at
        if not self.in_touch(now):
            return False
        heard = summary is not None and summary is self.exchange.summary and self.exchange.heard
        if node.status != "failed" and node.state != "stopped":
            undelivered = summary is not None and any(each.sender == node.run_id for each in summary.assignments)
            return waited < HEALTHY_END_SECONDS and (not heard or (undelivered and not node.delivered))
        if not (summary and heard and summary.settled):
            return waited < 2 * silence + END_MARGIN_SECONDS
        if summary.stop and not summary.all_ended:
            return waited < self.longest_wait(stop_seconds)
        return any(not each.delivered for each in summary.assignments) and waited < 2 * silence + END_MARGIN_SECONDS

    def stop_waiting(self) -> None:
        """If this node's incidents have not been given to a sender by now, it sends them itself."""
        summary, node = self._summary, self.exchange.node
        assigned = summary is not None and summary.settled and (self.exchange.heard or bool(summary.assignments))
        self._gave_up = bool(node.incidents) and not assigned

    def leave(self) -> None:
        self.exchange.node = replace(self.exchange.node, left=True)


def _with_job(report: Report, job: JobReport) -> Report:
    own, cause = report.root_cause, job.root_cause
    if report.status == "failed" and cause is None:  # the summary is behind, and must not give an all-clear
        return replace(report, job=replace(job, status="failed", root_cause=own))
    if not own or not cause or cause.run_id == report.run_id or not causes.explains(cause, own):
        return replace(report, job=job)
    where = f"on {cause.host}" if cause.host else "in the whole job"
    advice = f"This follows from the {cause.kind} {where}. {cause.advice}"
    if not advice.endswith(report.resume_advice):
        advice += f" {report.resume_advice}"
    victim = replace(own, retryable=cause.retryable, advice=advice)
    incidents = tuple(victim if incident.id == own.id else _no_retry(incident, cause) for incident in report.incidents)
    return replace(report, job=job, root_cause=victim, incidents=incidents)


def _no_retry(incident: Incident, cause: Incident) -> Incident:
    return replace(incident, retryable=False) if incident.failing and not cause.retryable else incident
