"""Which nodes are alive, judged by whether their files change, on the gatherer's own clock."""

from collections.abc import Iterable
from dataclasses import dataclass

from sidecar.model import NodeReport
from sidecar.nodes.messages import Intervals, NodeMessage, Summary
from sidecar.observations.nodes import NodeActivity

MISSED_BEATS = 3
LATE_STEPS = 2
"""The other nodes may still show this many steps after one has died."""


@dataclass
class Member:
    """One node, with what has been seen of it over time."""

    node: NodeMessage
    silent_seconds: float = 0.0
    unanswered_seconds: float = 0.0
    """The part of the silence that fell in a roll call."""
    silent: bool = False
    job_steps_when_silent: int | None = None
    outlived: bool = False
    """The job has trained on without it. So it was not needed, or only its sidecar died."""

    @property
    def lost(self) -> bool:
        return self.silent and self.node.state == "running" and not self.node.left

    @property
    def present(self) -> bool:
        """Its sidecar is still there, though its job may have ended."""
        return not (self.silent or self.node.left)

    @property
    def running(self) -> bool:
        return self.present and self.node.state == "running"

    @property
    def gone(self) -> bool:
        """The other ranks may be waiting for it in vain."""
        return (self.lost or self.node.ended) and not self.outlived

    def report(self) -> NodeReport:
        node = self.node
        state = node.state if self.running or node.ended else "unknown"
        kind = next((incident.kind for incident in node.incidents if incident.failing), None)
        waiting = self.running and node.facts.activity is NodeActivity.WAITING
        return NodeReport(
            host=node.host, run_id=node.run_id, state=state, status=node.status, kind=kind, waiting=waiting
        )


class Roster:
    def __init__(self, inherited: Summary, now: float) -> None:
        self.members: dict[str, Member] = {}
        self._inherited = inherited
        self._read_at = now

    def update(self, nodes: Iterable[NodeMessage], now: float, *, roll_call: bool) -> None:
        """`roll_call`: the nodes have been asked for a quick heartbeat since the last update."""
        intervals = Intervals.for_nodes(len(self.members))
        # If the file system or this node stood still, the others could not be heard, and are not to blame.
        elapsed = min(now - self._read_at, 2 * intervals.quick_poll + 1 if roll_call else 1.5 * intervals.calm_beat)
        self._read_at = now
        for member in self.members.values():
            member.silent_seconds += elapsed
            member.unanswered_seconds = member.unanswered_seconds + elapsed if roll_call else 0.0
        for node in nodes:
            known = self.members.get(node.run_id)
            if known is None:
                silent, outlived = node.run_id in self._inherited.lost, node.run_id in self._inherited.outlived
                self.members[node.run_id] = Member(node, silent=silent, outlived=outlived)
            elif node.beat != known.node.beat:
                self.members[node.run_id] = Member(node)
        job_steps = max((member.node.facts.steps for member in self.members.values()), default=0)
        for member in self.members.values():
            overdue = member.silent_seconds >= MISSED_BEATS * intervals.calm_beat
            if overdue or member.unanswered_seconds >= intervals.silence:
                member.silent = True
            if member.silent and member.job_steps_when_silent is None:
                member.job_steps_when_silent = job_steps
            if member.job_steps_when_silent is not None and job_steps > member.job_steps_when_silent + LATE_STEPS:
                member.outlived = True
