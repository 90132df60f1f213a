"""Snapshots of a run whose incidents and clock the test decides."""

from datetime import UTC, datetime

from msgspec.structs import replace

from sidecar.incidents.announcer import changes_between
from sidecar.model import Evidence, Incident, Kind, Report, Severity, Snapshot
from sidecar.outputs.base import Output

START = 1_800_000_000.0


def moment(seconds):
    return datetime.fromtimestamp(seconds, UTC)


def failure(kind=Kind.NAN_LOSS, id=1, **fields):
    usual = {
        "severity": Severity.CRITICAL,
        "summary": "The loss became NaN at step 11.",
        "reason": "It was finite until step 10.",
        "advice": "Lower the learning rate.",
        "step": 11,
        "evidence": (Evidence("stdout", 11, "step 11 loss nan"),),
    }
    return Incident(id=id, kind=kind, **usual | fields)


def warning(kind=Kind.DISK_FULL, id=1, **fields):
    usual = {"severity": Severity.WARNING, "summary": "The disk is nearly full.", "evidence": ()}
    return failure(kind, id, **usual | fields)


def resolved(incident):
    return replace(incident, resolved=True)


def snapshot(*incidents, now=START, **fields):
    root = next((incident for incident in incidents if incident.failing and incident.caused_by is None), None)
    usual = {
        "run": "resnet-7",
        "run_id": "20270115-080000-3fa2",
        "host": "node-3",
        "state": "running",
        "started_at": moment(now - 60),
        "status": "failed" if root else "degraded" if incidents else "healthy",
    }
    return Snapshot(now=now, report=Report(root_cause=root, incidents=incidents, **usual | fields))


class Story:
    """Calls an output as the monitor does. `inherited` are the incidents that an earlier monitor left."""

    def __init__(self, output, *, inherited=(), now=START, **fields):
        self.output, self.now, self._incidents, self._fields = output, now, inherited, fields
        self.returned = []
        if inherited and isinstance(output, Output):
            output.resume(snapshot(*inherited, now=now, **fields).report)

    def show(self, *incidents, seconds=0, **fields):
        """These are the incidents now, and for that many more seconds."""
        for second in range(seconds + 1):
            self.now += bool(second)
            latest = snapshot(*incidents, now=self.now, **self._fields | fields)
            self.returned += self.output.update(latest, changes_between(self._incidents, incidents)) or ()
            self._incidents = incidents
        return latest

    def end(self, *incidents, state="exited", **fields):
        self.output.finish(self.show(*incidents, state=state, **fields))
