"""The job's incidents: the nodes' own, ranked by `diagnose`, and what only the sum of the nodes can show."""

from collections.abc import Sequence

from msgspec.structs import replace

from sidecar.incidents import causes
from sidecar.incidents.announcer import is_cause
from sidecar.model import LEARNING_KINDS, Incident, Kind, Role, Severity
from sidecar.nodes.roster import Member

MISSING_NODE_KEY = "job:missing_node"
MAX_NAMED = 4


def joint_causes(members: Sequence[Member], *, all_waiting: bool, all_heard: bool) -> list[Incident]:
    """The job's root cause, then its other failures that are causes in their own right.

    `members` are in the order in which their failures came. `all_heard`: no node is expected to show a failure yet.
    """
    # Where the job went on without a failed node, a later failure is no consequence of that one.
    needed = [member for member in members if not member.outlived]
    if any(causes.precedence(incident) for incident in _failures(needed)):
        members = needed
    failures = _failures(members)
    if not (found := _diagnose(failures)):
        return []
    root = found[0]
    if causes.only_lost_a_peer(root):
        lost = [member for member in members if member.gone and member.lost]
        finished = [member for member in members if member.gone and member.node.status != "failed"]
        if lost or (finished and all_heard):
            return _diagnose([_missing_node(lost or finished, root), *failures])
        if all_waiting and root.kind is Kind.HANG:
            found[0] = _all_waiting(root)
    elif root.kind in LEARNING_KINDS:
        first = min((i for i in failures if (i.kind, i.role) == (root.kind, root.role)), key=lambda i: i.step or 0)
        found[0] = first if _came_first(first, members) else _shared(root)
    return found


def _failures(members: Sequence[Member]) -> list[Incident]:
    return [incident for member in members for incident in member.node.incidents if incident.failing]


def _diagnose(failures: Sequence[Incident]) -> list[Incident]:
    """Each node counts its incidents and its attempts from 1, so `diagnose` gets them numbered anew, as one attempt."""
    root, linked = causes.diagnose([replace(each, id=number, attempt=None) for number, each in enumerate(failures)])
    others = (incident for incident in linked if root and incident.id != root.id and is_cause(incident))
    return [failures[incident.id] for incident in (root, *others)] if root else []


def _missing_node(missing: Sequence[Member], symptom: Incident) -> Incident:
    node = missing[0].node
    ranks = node.facts.ranks
    who = f"Node {node.host}" + (f" ({_named(ranks, 'rank', 'ranks')})" if ranks else "")
    if hosts := [member.node.host for member in missing[1:]]:
        who += f", like {_named(hosts, 'node', 'nodes')},"
    effect = "wait for it" if symptom.kind is Kind.HANG else "lost contact with it"
    if missing[0].lost:
        summary = f"{who} has stopped answering, and the other nodes {effect}."
        reason = "Its heartbeat in the job's folder has stopped, and no node that answers has a fault of its own."
        advice = (
            "Look at that node: it may have lost power or its network, frozen, or had the job killed together with "
            "its sidecar. Retry on other nodes."
        )
    else:
        summary = f"{who} exited without an error, but the other nodes {effect}."
        reason = "No node has a fault of its own, and that node is the one that left."
        advice = "Find out why it ended early. It may have had fewer batches than the others, or stopped on its own."
    return Incident(
        kind=symptom.kind,
        severity=Severity.CRITICAL,
        key=MISSING_NODE_KEY,
        summary=summary,
        reason=f"{reason} On {symptom.host}: {symptom.summary}",
        advice=advice,
        retryable=missing[0].lost,
        first_seen=symptom.first_seen,
        step=symptom.step,
        host=node.host,
        run_id=node.run_id,
        rank=ranks[0] if len(ranks) == 1 else None,
        details={"ranks": list(ranks), "missing_nodes": len(missing)},
    )


def _all_waiting(symptom: Incident) -> Incident:
    return replace(
        symptom,
        role=Role.CAUSE,
        host=None,
        rank=None,
        summary="Every rank on every node is waiting for the others.",
        reason=f"All nodes answer, and none works or has a fault of its own. On {symptom.host}: {symptom.summary}",
        advice=(
            "Either the ranks make different collective calls, or the network between the nodes has failed. "
            "TORCH_DISTRIBUTED_DEBUG=DETAIL and NCCL_DEBUG=INFO show which."
        ),
    )


def _came_first(fault: Incident, members: Sequence[Member]) -> bool:
    """True if other nodes show their loss too, and all of them were still sound at that step."""
    others = [m.node for m in members if m.node.facts.shows_loss and m.node.run_id != fault.run_id]
    steps = [incident.step for node in others for incident in node.incidents if incident.kind in LEARNING_KINDS]
    return bool(others) and all(step is not None and fault.step is not None and step > fault.step for step in steps)


def _shared(fault: Incident) -> Incident:
    """The ranks average their gradients, so one rank's NaN or divergence is everyone's a step later."""
    reason = f"{fault.reason} It was seen on {fault.host}, but the ranks share their gradients: any may have caused it."
    return replace(fault, host=None, rank=None, reason=reason.strip())


def _named(items: Sequence[object], one: str, several: str) -> str:
    more = f" and {len(items) - MAX_NAMED} more" if len(items) > MAX_NAMED else ""
    return f"{one if len(items) == 1 else several} {', '.join(map(str, items[:MAX_NAMED]))}{more}"
