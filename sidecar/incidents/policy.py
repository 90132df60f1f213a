"""Which incidents are worth a person's attention."""

from sidecar.model import WARNING_ONLY_KINDS, Incident, Kind, Severity


def is_cause(incident: Incident) -> bool:
    """A failure in its own right. Being stopped from outside is somebody's decision, and no news."""
    critical = incident.severity is Severity.CRITICAL
    return critical and incident.caused_by is None and incident.kind is not Kind.TERMINATED


def is_advisory(incident: Incident) -> bool:
    """An open warning of trouble ahead, as opposed to a logged error that the job may well have caught."""
    if incident.severity is not Severity.WARNING or incident.resolved:
        return False
    return incident.kind in WARNING_ONLY_KINDS or not incident.from_log
