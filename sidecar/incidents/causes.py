"""Picks the root cause among the incidents, and links each consequence to its cause."""

import zlib
from collections.abc import Sequence

from msgspec.structs import replace

from sidecar.model import CAUSAL_ORDER, Incident, Kind, Report, Role

_STALLS = frozenset({Kind.HANG, Kind.DATALOADER_STALL})
_SYMPTOMS = _STALLS | {Kind.COLLECTIVE_FAILURE, Kind.NATIVE_ABORT, Kind.SEGFAULT, Kind.EXCEPTION, Kind.EXIT_ERROR}
"""Any failure can lead to these."""
_KNOWN_CAUSES: dict[Kind, tuple[Kind, ...]] = {
    Kind.NAN_LOSS: (Kind.GPU_HARDWARE,),
    Kind.NAN_GRADIENT: (Kind.NAN_LOSS, Kind.GPU_HARDWARE),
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

# A dying process closes its connections first, so peers can complain before its own exit is seen.
HEAD_START_SECONDS = 30
# A termination wins only a tie: it pages nobody, and schedulers also terminate the peers of a real failure.
TERMINATION_HEAD_START_SECONDS = 1


def diagnose(incidents: Sequence[Incident]) -> tuple[Incident | None, tuple[Incident, ...]]:
    """The root cause, if a critical incident is open, and all incidents with `caused_by` filled in."""
    failing = [incident for incident in incidents if incident.failing]
    ranked = sorted(failing, key=lambda incident: _depth(incident, failing))
    causes = {incident.id: _cause_of(incident, ranked[:place]) for place, incident in enumerate(ranked)}
    linked = tuple(replace(incident, caused_by=causes.get(incident.id)) for incident in incidents)
    return next((incident for incident in linked if ranked and incident.id == ranked[0].id), None), linked


def _depth(incident: Incident, failing: Sequence[Incident]) -> tuple[int, int, int]:
    """Causes come before consequences and wrappers, then the order of kinds decides, and only then time."""
    role = incident.role
    if incident.kind in _STALLS and any(other.id < incident.id and other.kind not in _STALLS for other in failing):
        role = Role.BENIGN  # silence after an error is that error's doing, whatever its own role
    place = CAUSAL_ORDER.index(incident.kind) if incident.kind in CAUSAL_ORDER else len(CAUSAL_ORDER)
    return list(Role).index(role), place, incident.id


def _cause_of(incident: Incident, deeper: Sequence[Incident]) -> int | None:
    for kind in (incident.kind, *_KNOWN_CAUSES.get(incident.kind, ())):
        for other in deeper:
            if other.kind is kind and kind is not Kind.EXCEPTION:
                return other.id
    if deeper and (incident.role is not Role.CAUSE or incident.kind in _SYMPTOMS):
        return deeper[0].id
    return None


def is_specific(incident: Incident) -> bool:
    return incident.role is Role.CAUSE and incident.kind in SPECIFIC_KINDS


def cause_score(cause: Incident, report: Report) -> float:
    """Orders the root causes of a job's nodes.

    The whole part is the precedence of the kind. The fraction prefers the earlier failure, and within one second an
    arbitrary but fixed node, so that the choice does not flap between evaluations of a rule.
    """
    precedence = len(SPECIFIC_KINDS) - SPECIFIC_KINDS.index(cause.kind) if is_specific(cause) else 0
    seen = cause.first_seen.timestamp() if cause.first_seen else 0
    if cause.kind not in PEER_KINDS:
        seen -= TERMINATION_HEAD_START_SECONDS if cause.kind is Kind.TERMINATED else HEAD_START_SECONDS
    lot = zlib.crc32(ascii((report.host, report.run_id)).encode()) / 2**32
    return precedence + 2 - (seen + lot) / 2**32
