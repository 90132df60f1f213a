"""Which incidents are worth a person's attention, and which node of a job to blame."""

import zlib

from sidecar.model import CAUSAL_ORDER, WARNING_ONLY_KINDS, Incident, Kind, Report, Role, Severity

LOGGED_ERROR = "log:"
# The kinds that say what broke. The others say only that the job stopped, as every peer of a failed node does.
SPECIFIC_KINDS = CAUSAL_ORDER[: CAUSAL_ORDER.index(Kind.HANG)]
PEER_KINDS = (Kind.HANG, Kind.COLLECTIVE_FAILURE)

# A dying process closes its connections first, so peers can complain before its own exit is seen.
HEAD_START_SECONDS = 30
# A termination wins only a tie: it pages nobody, and schedulers also terminate the peers of a real failure.
TERMINATION_HEAD_START_SECONDS = 1


def is_cause(incident: Incident) -> bool:
    """A failure in its own right. Being stopped from outside is somebody's decision, and no news."""
    critical = incident.severity is Severity.CRITICAL
    return critical and incident.caused_by is None and incident.kind is not Kind.TERMINATED


def is_advisory(incident: Incident) -> bool:
    """An open warning of trouble ahead, as opposed to a logged error that the job may well have caught."""
    if incident.severity is not Severity.WARNING or incident.resolved:
        return False
    return incident.kind in WARNING_ONLY_KINDS or not incident.key.startswith(LOGGED_ERROR)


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
