"""What is news between one report and the next."""

from collections.abc import Sequence

from sidecar.model import Change, Incident, Severity


def changes_between(before: Sequence[Incident], after: Sequence[Incident]) -> list[Change]:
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
