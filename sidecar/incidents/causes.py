"""Cause and effect: each incident's role, what it was caused by, and the root cause. Nothing else decides these.

Everything here is a pure function. `role_of` gives a logged error its role once, from the errors that were open when
it was printed. The role is kept with the incident, so that `diagnose` needs nothing but a list of incidents, and
gives the same answer for a live run, for a stored one, and for the reports of several nodes.
"""

import zlib
from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from msgspec.structs import replace

from sidecar.model import CAUSAL_ORDER, LOG_KEY_PREFIX, STALL_KINDS, WATCH_KEY_PREFIX, Incident, Kind, Report, Role
from sidecar.observations import KILLED
from sidecar.observations.errors import OWN, ROLE_ORDER, VAGUE, Finding, TracebackOrigin

GRADIENT_ONSET = "gradient_onset_step"
"""The detail of a NaN loss whose gradient norm was not finite at an earlier step."""
_GUESSED_KILL_KEY = f"{LOG_KEY_PREFIX}{Kind.HOST_OOM}"
_AFTERMATH = frozenset({Kind.EXCEPTION, Kind.SEGFAULT, Kind.COLLECTIVE_FAILURE, Kind.NATIVE_ABORT, Kind.TERMINATED})
"""What a dying job goes on to print. The other kinds never merely follow from an earlier message."""
_AFTERMATH_OF_A_STOP = _AFTERMATH | {Kind.DATALOADER_FAILURE, Kind.CUDA_ERROR}
_SYMPTOMS = STALL_KINDS | {Kind.COLLECTIVE_FAILURE, Kind.NATIVE_ABORT, Kind.SEGFAULT, Kind.EXCEPTION, Kind.EXIT_ERROR}
"""Any failure can lead to these..."""
_CRASH_NOTHING = frozenset({Kind.DIVERGENCE, Kind.NOT_LEARNING})
"""...but for these, with which a job runs on."""
_KNOWN_CAUSES: dict[Kind, tuple[Kind, ...]] = {
    Kind.NAN_LOSS: (
        Kind.NAN_GRADIENT,
        Kind.GPU_HARDWARE,
    ),
    Kind.NAN_GRADIENT: (Kind.NAN_LOSS, Kind.GPU_HARDWARE),
    Kind.DIVERGENCE: (Kind.GPU_HARDWARE,),
    Kind.NOT_LEARNING: (Kind.NAN_LOSS, Kind.NAN_GRADIENT, Kind.DIVERGENCE),
    Kind.DEVICE_ASSERT: (Kind.NAN_LOSS, Kind.NAN_GRADIENT, Kind.GPU_HARDWARE),
    Kind.CUDA_ERROR: (Kind.DEVICE_ASSERT, Kind.GPU_HARDWARE, Kind.GPU_OOM, Kind.HOST_OOM, Kind.DATALOADER_FAILURE),
    Kind.GPU_OOM: (Kind.DEVICE_ASSERT, Kind.GPU_HARDWARE),
    Kind.HOST_OOM: (Kind.SHM_EXHAUSTED,),
    Kind.DISK_FULL: (Kind.SHM_EXHAUSTED,),
    Kind.DATALOADER_FAILURE: (Kind.SHM_EXHAUSTED, Kind.HOST_OOM, Kind.DISK_FULL, Kind.GPU_OOM),
}
"""The most direct first."""

# The kinds that say what broke. The others say only that the job stopped, as every peer of a failed node does.
SPECIFIC_KINDS = CAUSAL_ORDER[: CAUSAL_ORDER.index(Kind.HANG)]
PEER_KINDS = (Kind.HANG, Kind.COLLECTIVE_FAILURE)

EXIT_RETRYABLE, EXIT_FINAL = 75, 70
JOINT_CAUSE_SCORE = 100
# A dying process closes its connections first, so peers can complain before its own exit is seen.
HEAD_START_SECONDS = 30
# A termination wins only a tie: it pages nobody, and schedulers also terminate the peers of a real failure.
TERMINATION_HEAD_START_SECONDS = 1


def diagnose(incidents: Sequence[Incident]) -> tuple[Incident | None, tuple[Incident, ...]]:
    """The root cause, if a critical incident is open, and all incidents with `caused_by` filled in.

    The incidents may be those of several nodes, numbered in the order in which they became known.
    """
    incidents = [replace(i, role=Role.CONSEQUENCE) if _follows_other_nan(i, incidents) else i for i in incidents]
    failing = [incident for incident in incidents if incident.failing]
    on_node: defaultdict[str | None, list[Incident]] = defaultdict(list)
    for incident in failing:
        on_node[incident.run_id].append(incident)
    ranked = sorted(failing, key=lambda incident: _depth(incident, on_node[incident.run_id]))
    if len(on_node) > 1:
        ranked.sort(key=lambda incident: (-precedence(incident), not _is_stop_from_outside(incident)))
    deepest: dict[tuple[Kind, int | None], Incident] = {}
    causes = {}
    for incident in ranked:
        causes[incident.id] = _cause_of(incident, _of_its_attempt(incident, list(deepest.values())))
        deepest.setdefault((incident.kind, incident.attempt), incident)
    linked = tuple(replace(incident, caused_by=causes.get(incident.id)) for incident in incidents)
    return next((incident for incident in linked if ranked and incident.id == ranked[0].id), None), linked


def redundant(incidents: Sequence[Incident]) -> list[Incident]:
    """At a run's end, the incidents that only repeat another.

    These are a bare exit code beside any failure, a guess at a kill beside a measured one, and a verdict of `watch`
    that the log bears out by itself.
    """
    return [incident for incident in incidents if _says_less_than(incident, incidents)]


def _says_less_than(incident: Incident, incidents: Sequence[Incident]) -> bool:
    incidents = _of_its_attempt(incident, incidents)
    others = [other for other in incidents if other.failing and other is not incident]
    if incident.key.startswith(WATCH_KEY_PREFIX):
        same_kind = [other for other in incidents if other.kind is incident.kind and other is not incident]
        return any(other.failing or incident.resolved for other in same_kind)
    if incident.kind is Kind.EXIT_ERROR and incident.key != _GUESSED_KILL_KEY:
        return any(other.key != f"{WATCH_KEY_PREFIX}{Kind.EXIT_ERROR}" for other in others)
    is_exit_status = incident.key == _GUESSED_KILL_KEY and incident.details.get("exit_code") == KILLED
    return is_exit_status and _has_measured_kill(others)


def _of_its_attempt(incident: Incident, incidents: Sequence[Incident]) -> list[Incident]:
    """No cause crosses attempts."""
    return [other for other in incidents if other.attempt == incident.attempt]


def _has_measured_kill(incidents: Iterable[Incident]) -> bool:
    return any(i.kind is Kind.HOST_OOM and i.failing and not i.from_log for i in incidents)


def began_in_gradient(incident: Incident) -> bool:
    return incident.kind is Kind.NAN_LOSS and incident.failing and GRADIENT_ONSET in incident.details


def _follows_other_nan(incident: Incident, incidents: Sequence[Incident]) -> bool:
    """Of a NaN loss and a NaN gradient that were both measured, the later is the consequence."""
    if incident.kind not in (Kind.NAN_LOSS, Kind.NAN_GRADIENT):
        return False
    earlier = {
        i.kind for i in _of_its_attempt(incident, incidents) if i.failing and i.id < incident.id and not i.from_log
    }
    if incident.kind is Kind.NAN_GRADIENT and not incident.from_log:
        return Kind.NAN_LOSS in earlier
    return began_in_gradient(incident) and Kind.NAN_GRADIENT in earlier


def _depth(incident: Incident, failing: Sequence[Incident]) -> tuple[int, int, int]:
    """Causes come before consequences and wrappers, then the order of kinds decides, and only then time."""
    role = incident.role
    if incident.kind in STALL_KINDS and any(
        other.id < incident.id and other.kind not in STALL_KINDS for other in failing
    ):
        role = Role.BENIGN  # silence after an error is that error's doing, whatever its own role
    place = CAUSAL_ORDER.index(incident.kind) if incident.kind in CAUSAL_ORDER else len(CAUSAL_ORDER)
    return ROLE_ORDER.index(role), place, incident.id


def _cause_of(incident: Incident, deeper: Sequence[Incident]) -> int | None:
    for kind in (incident.kind, *_KNOWN_CAUSES.get(incident.kind, ())):
        for other in deeper:
            if other.kind is kind and kind is not Kind.EXCEPTION:
                return other.id
    deeper = [other for other in deeper if other.kind not in _CRASH_NOTHING]
    if deeper and (incident.role is not Role.CAUSE or incident.kind in _SYMPTOMS):
        return deeper[0].id
    return None


class EarlierError(NamedTuple):
    """A logged error that the job had not got past when a later message was printed."""

    kind: Kind
    role: Role
    rank: int | None
    traceback_origin: TracebackOrigin | None
    critical: bool
    near: bool
    """The later message came within a few seconds or lines."""


def role_of(finding: Finding, earlier: Iterable[EarlierError], *, told_to_stop: bool) -> Role:
    """The role that the message's rule declares, or one behind that of an earlier error which explains it."""
    roles = [finding.role]
    if told_to_stop and may_follow_a_stop(finding) and finding.kind is not Kind.TERMINATED:
        roles.append(Role.CONSEQUENCE)
    for error in earlier:
        if error.role is not Role.WRAPPER and _explains(error, finding):
            roles.append(ROLE_ORDER[ROLE_ORDER.index(error.role) + 1])
    return max(roles, key=ROLE_ORDER.index)


def may_follow_a_stop(finding: Finding) -> bool:
    return finding.kind in _AFTERMATH_OF_A_STOP or finding.exit_code is not None


def adds_nothing(finding: Finding, open_kinds: Iterable[Kind], incidents: Iterable[Incident]) -> bool:
    """True for an exit code, or a guess at a kill, where there is better evidence already."""
    if finding.kind is Kind.EXIT_ERROR and finding.specificity != OWN:
        return any(kind is not Kind.EXIT_ERROR for kind in open_kinds)
    if finding.kind is Kind.HOST_OOM and finding.exit_code == KILLED:
        return finding.role is not Role.CAUSE or _has_measured_kill(incidents)
    return False


def _explains(error: EarlierError, later: Finding) -> bool:
    kind = later.kind
    if error.role is Role.CONSEQUENCE:
        if kind is Kind.TERMINATED and later.specificity == VAGUE:
            return True
        if error.kind is Kind.TERMINATED and kind in (Kind.DATALOADER_FAILURE, Kind.COLLECTIVE_FAILURE):
            return True
        if error.kind is Kind.TERMINATED and kind is Kind.EXCEPTION and later.traceback_origin == "other_thread":
            return True
        return later.role is Role.CONSEQUENCE and kind in _AFTERMATH
    if error.kind is Kind.TERMINATED:
        return may_follow_a_stop(later)
    if error.kind is Kind.DATALOADER_FAILURE and kind is Kind.HOST_OOM:
        return False  # the out-of-memory killer often takes a worker first
    if kind is Kind.DATALOADER_FAILURE and later.specificity == VAGUE:
        return _explains_lost_worker(error, later)
    if kind is Kind.SEGFAULT and error.kind is Kind.EXCEPTION and not (error.critical or error.traceback_origin):
        return False  # an exception without a traceback was caught
    if kind in (Kind.EXCEPTION, Kind.SEGFAULT):
        if error.rank is None and later.rank is None:
            return error.near and (error.kind is not Kind.COLLECTIVE_FAILURE or kind is Kind.SEGFAULT)
        return error.rank == later.rank
    return (kind in _AFTERMATH or later.exit_code is not None) and (error.near or error.critical)


def _explains_lost_worker(error: EarlierError, later: Finding) -> bool:
    """A crash or an abort may be the worker's own, and so may an exception that the main thread then reports."""
    if error.kind is Kind.EXCEPTION:
        return error.traceback_origin == "top" and later.traceback_origin == "other_thread"
    if error.kind is Kind.CUDA_ERROR:
        return error.traceback_origin is not None
    return error.kind is Kind.COLLECTIVE_FAILURE and error.critical


def is_specific(incident: Incident) -> bool:
    return incident.role is Role.CAUSE and incident.kind in SPECIFIC_KINDS


def precedence(incident: Incident) -> int:
    """Among the failures of several nodes, the higher is the likelier origin.

    One that says what broke comes first, by its kind. Then comes a node's own end or hang. 0 is for what any node
    reports when a peer fails, which includes being terminated.
    """
    if is_specific(incident):
        return 1 + len(SPECIFIC_KINDS) - SPECIFIC_KINDS.index(incident.kind)
    if incident.role is Role.CONSEQUENCE or incident.kind in (Kind.COLLECTIVE_FAILURE, Kind.TERMINATED):
        return 0
    return 1


def only_lost_a_peer(incident: Incident) -> bool:
    return precedence(incident) == 0 and not _is_stop_from_outside(incident)


def explains(cause: Incident, other: Incident) -> bool:
    """Whether one node's failure accounts for another node's."""
    return precedence(other) == 0 or (other.kind is not cause.kind and _cause_of(other, [cause]) is not None)


def _is_stop_from_outside(incident: Incident) -> bool:
    return incident.kind is Kind.TERMINATED and incident.role is not Role.CONSEQUENCE


def exit_status_for(cause: Incident | None) -> int:
    """For a job that `--stop-on` has stopped."""
    return EXIT_RETRYABLE if cause and cause.retryable else EXIT_FINAL


def cause_score(cause: Incident, report: Report) -> float:
    """Orders the root causes of a job's nodes for Prometheus, as `diagnose` does.

    The whole part is the precedence, and is highest on the node that holds the joint verdict's cause. The fraction
    prefers the earlier failure, and within one second an arbitrary but fixed node, so that the choice does not flap
    between evaluations of a rule.
    """
    joint = report.job.root_cause if report.job else None
    whole = precedence(cause) + (JOINT_CAUSE_SCORE if joint and joint.run_id == report.run_id else 0)
    seen = cause.first_seen.timestamp() if cause.first_seen else 0
    if cause.kind not in PEER_KINDS:
        seen -= TERMINATION_HEAD_START_SECONDS if cause.kind is Kind.TERMINATED else HEAD_START_SECONDS
    lot = zlib.crc32(ascii((report.host, report.run_id)).encode()) / 2**32
    return whole + 2 - (seen + lot) / 2**32
