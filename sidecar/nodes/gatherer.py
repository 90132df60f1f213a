"""Makes the summary from all nodes' files. No I/O, and no clock but the time that it is handed."""

from collections.abc import Iterable, Sequence

from msgspec.structs import replace

from sidecar.detectors.straggler import find_straggler
from sidecar.incidents import causes
from sidecar.incidents.announcer import SETTLE_SECONDS, Topic, topic_of
from sidecar.model import Incident, JobReport, Kind, Status
from sidecar.nodes.joint_cause import MISSING_NODE_KEY, joint_causes
from sidecar.nodes.messages import MAX_LISTED_NODES, Assignment, Intervals, JointStop, NodeMessage, Summary
from sidecar.nodes.roster import Member, Roster
from sidecar.observations.nodes import NodeActivity, PeerFacts

LAST_WORD_SECONDS = 3.0
"""How much longer than a roll call takes a vague failure waits for its cause."""
WATCHED_DELIVERY_SECONDS = 60.0
"""While a message is this new and not delivered, a roll call shows whether its sender is alive."""


class Gatherer:
    """The work of the one node that reads every node's file.

    Each round gives the joint verdict, says whether it is settled, gives each message to one node that is alive, and
    fixes the exit status of a stop. What must outlast this node is in the summary, from which the next one starts.
    """

    def __init__(self, inherited: Summary, expected_nodes: int, now: float) -> None:
        self._summary, self._expected = inherited, expected_nodes
        self._roster = Roster(inherited, now)
        root = inherited.job.root_cause
        self._failed_nodes: dict[str | None, None] = {root.run_id: None} if root else {}
        """In the order in which their failures were seen."""
        self._failing_since = None if root is None else -float("inf") if inherited.settled else now
        self._assigned_at = now

    def gather(self, nodes: Iterable[NodeMessage], now: float) -> Summary:
        before = self._summary
        self._roster.update(nodes, now, roll_call=before.roll_call)
        members = self._in_order_of_failure()
        running = [member.node for member in members if member.running]
        facts = _peer_facts(members, running)
        complete = len(members) >= self._expected
        if not self._failed_nodes:
            self._failing_since = None
        elif self._failing_since is None:
            self._failing_since = now
        failing_for = 0.0 if self._failing_since is None else now - self._failing_since
        undecided = [n for n in running if n.facts.activity is not NodeActivity.WAITING and n.status != "failed"]
        overdue = failing_for >= Intervals.for_nodes(len(members)).silence + LAST_WORD_SECONDS
        all_heard = overdue or (complete and not undecided)

        found = joint_causes(members, all_waiting=facts.all_waiting, all_heard=all_heard)
        root = found[0] if found else None
        all_ended = complete and len(members) > 1 and not running
        explained = root and (root.key == MISSING_NODE_KEY or not causes.only_lost_a_peer(root))
        settled = not root or all_ended or (failing_for >= SETTLE_SECONDS and bool(explained or all_heard))
        assignments = before.assignments
        if settled:
            assignments = self._assign(_worth_a_message(found, members, assignments), now)
        stop = _stop(before.stop, members, root)
        undelivered = any(not assignment.delivered for assignment in assignments)
        self._summary = replace(
            before,
            rounds=before.rounds + 1,
            job=_job_report(before.job, members, root),
            facts=facts,
            settled=settled,
            roll_call=(
                not settled
                or bool(stop)
                or (undelivered and now - self._assigned_at < WATCHED_DELIVERY_SECONDS)
                or (not explained and _waits_unexplained(running, facts))
            ),
            all_ended=not running,
            assignments=assignments,
            stop=stop,
            end_teller=_end_teller(before.end_teller, members),
            lost=tuple(member.node.run_id for member in members if member.lost)[:MAX_LISTED_NODES],
            outlived=tuple(member.node.run_id for member in members if member.outlived)[:MAX_LISTED_NODES],
        )
        return self._summary

    def _in_order_of_failure(self) -> list[Member]:
        members = self._roster.members
        failed = [run_id for run_id in sorted(members) if any(i.failing for i in members[run_id].node.incidents)]
        still_failed = set(failed)
        self._failed_nodes = {run_id: None for run_id in (*self._failed_nodes, *failed) if run_id in still_failed}
        return [members[run_id] for run_id in dict.fromkeys((*self._failed_nodes, *sorted(members))) if run_id]

    def _assign(self, incidents: Sequence[Incident], now: float) -> tuple[Assignment, ...]:
        members = self._roster.members
        earlier = {topic_of(assignment.incident): assignment for assignment in self._summary.assignments}
        assignments = []
        for incident in incidents:
            topic = topic_of(incident)
            known = earlier.get(topic)
            origin = members.get(known.incident.run_id or "") if known else None
            if origin and origin.outlived and origin.node.run_id != incident.run_id:
                known = None  # a new failure of the same kind
            sender = members.get(known.sender) if known else None
            if known and (known.delivered or (sender and topic in sender.node.delivered)):
                assignments.append(replace(known, incident=incident, delivered=True))
            elif known and sender and sender.present:
                assignments.append(replace(known, incident=incident))
            elif node := self._choose_sender(incident):
                assignments.append(Assignment(incident=incident, sender=node.run_id, receivers=node.receivers))
                self._assigned_at = now
        return tuple(assignments)

    def _choose_sender(self, incident: Incident) -> NodeMessage | None:
        """A node that has sent it already, while it could not reach the folder; else its own node; else any."""
        topic, members = topic_of(incident), self._roster.members.values()
        able = [
            member.node
            for member in members
            if member.node.receivers and (member.present or (topic in member.node.delivered and not member.outlived))
        ]
        return min(able, key=lambda n: (topic not in n.delivered, n.run_id != incident.run_id, n.run_id), default=None)


def _peer_facts(members: Sequence[Member], running: Sequence[NodeMessage]) -> PeerFacts:
    activities = {node.facts.activity for node in running}
    stepping = [member for member in members if member.node.facts.limit_seconds]
    world_size = max((member.node.facts.world_size for member in members), default=0)
    watched_ranks = {rank for node in running for rank in node.facts.ranks}
    advancing = NodeActivity.ADVANCING in activities
    quiet = (member.node.facts.quiet_seconds + member.silent_seconds for member in stepping)
    return PeerFacts(
        begun=bool(stepping),
        shows_loss=any(member.node.facts.shows_loss for member in members),
        advancing=advancing,
        quiet_seconds=0.0 if advancing else min(quiet, default=0.0),
        limit_seconds=max((member.node.facts.limit_seconds for member in stepping), default=0.0),
        working=NodeActivity.WORKING in activities and not advancing,
        all_waiting=activities == {NodeActivity.WAITING} and len(watched_ranks) >= world_size > 0,
        node_gone=any(member.gone for member in members),
        slow=any(node.facts.slow for node in running),
        straggler=find_straggler([waits for node in running for waits in node.facts.rank_waits]),
    )


def _waits_unexplained(running: Sequence[NodeMessage], facts: PeerFacts) -> bool:
    """A node's last word may be that it advances, and be old. So that counts only if another node bears it out."""
    others = {node.facts.activity for node in running} - {NodeActivity.ADVANCING}
    if facts.advancing:
        return others == {NodeActivity.WAITING}
    return NodeActivity.WAITING in others and not facts.working


def _worth_a_message(
    found: Sequence[Incident], members: Sequence[Member], earlier: Sequence[Assignment]
) -> list[Incident]:
    """One incident for each topic. As on one node, warnings matter only while there is a run to save."""
    failures = [] if found and found[0].kind is Kind.TERMINATED else found
    warnings = []
    if not found or any(member.outlived and member.node.run_id == found[0].run_id for member in members):
        warnings = [i for member in members if not member.lost for i in member.node.incidents if not i.failing]
        chosen = {(each.incident.run_id, each.incident.id) for each in earlier}
        warnings.sort(key=lambda warning: (warning.run_id, warning.id) not in chosen)
    by_topic: dict[Topic, Incident] = {}
    for incident in (*failures, *warnings):
        by_topic.setdefault(topic_of(incident), incident)
    return list(by_topic.values())


def _stop(before: JointStop | None, members: Sequence[Member], root: Incident | None) -> JointStop | None:
    """The exit status is fixed at the start of a stop, so that all nodes get the same."""
    kind = next((m.node.stopping_for for m in members if m.node.stopping_for and not m.outlived), None)
    if kind is None:
        return None
    return before or JointStop(root.kind if root else kind, causes.exit_status_for(root))


def _end_teller(before: str | None, members: Sequence[Member]) -> str | None:
    """A node that shows the loss, if any does. It is chosen ahead of the end, when the nodes leave without waiting."""
    if any(member.node.run_id == before and (member.node.ended or member.node.left) for member in members):
        return before
    able = [member.node for member in members if member.node.can_tell_end and member.present]
    chosen = min(able, key=lambda node: (not node.facts.shows_loss, node.run_id != before, node.run_id), default=None)
    return chosen.run_id if chosen else None


def _job_report(before: JobReport, members: Sequence[Member], root: Incident | None) -> JobReport:
    """If there are too many nodes to list, the culprit comes first, then those that are lost or in trouble."""
    statuses = {member.node.status for member in members}
    status: Status = "failed" if root or "failed" in statuses else "degraded" if "degraded" in statuses else "healthy"
    culprit = root.run_id if root else None
    listed = sorted(members, key=lambda m: (m.node.run_id != culprit, not m.lost, m.node.status == "healthy"))
    nodes = sorted((m.report() for m in listed[:MAX_LISTED_NODES]), key=lambda node: (node.host or "", node.run_id))
    return replace(before, status=status, root_cause=root, nodes=tuple(nodes), node_count=len(members))
