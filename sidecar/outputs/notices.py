"""Tells the person at the terminal when an incident opens or resolves, and when the job cannot be seen."""

from collections import deque
from collections.abc import Callable, Sequence

from sidecar.incidents.resume import without_resume_advice
from sidecar.model import Change, Incident, Report, Snapshot
from sidecar.outputs.base import Output
from sidecar.render.style import Style
from sidecar.render.verdict import job_notice, notice, remark

WARNING_DELAY_SECONDS = 3.0
"""An error that ends the job is a warning for a moment first. The verdict will tell of it."""
MAX_NOTICES = 10
"""Of each severity, in any window. The job's log is not ours to fill."""
WINDOW_SECONDS = 600.0
_FOLDER_BLIND_SPOTS = ("job_dir", "nodes_missing")
_BLIND = ("output_not_visible", "no_output", "no_loss")
"""The blind spots that leave us little to judge by, the gravest first."""


class Notices(Output):
    """Tells of a failure at once, and of a warning after a moment. Consequences of what was told are left out."""

    def __init__(self, say: Callable[[str], None], style: Style) -> None:
        self._say, self._style = say, style
        self._waiting: dict[int, float] = {}
        self._told: set[int] = set()
        self._told_of_blindness = False
        self._told_of_checkpoint = True
        self._told_at: dict[str, deque[float]] = {}
        self._job_cause: Incident | None = None
        self._told_of_folder: set[str] = set()

    def update(self, snapshot: Snapshot, changes: Sequence[Change]) -> None:
        self._tell_of_folder(snapshot.report)
        if snapshot.report.state != "running":
            return
        self._tell_of_job(snapshot)
        self._tell_of_blindness(snapshot.report)
        self._tell_of_checkpoint(snapshot.report)
        for change in changes:
            incident = change.incident
            if change.event != "resolved":
                self._waiting[incident.id] = snapshot.now + (0 if incident.failing else WARNING_DELAY_SECONDS)
            elif incident.id in self._told:
                self._told.remove(incident.id)
                self._say(notice(incident, self._style))
        if not self._waiting:
            return
        incidents = {incident.id: incident for incident in snapshot.report.incidents}
        self._told &= incidents.keys()
        for id in [id for id, due in self._waiting.items() if due <= snapshot.now]:
            del self._waiting[id]
            if id in incidents:
                self._tell(without_resume_advice(incidents[id], snapshot.report), snapshot.now)

    def _tell_of_checkpoint(self, report: Report) -> None:
        """A ruined job may run on for days, and the answer comes a moment after the failure."""
        if report.resume_from and not self._told_of_checkpoint:
            self._told_of_checkpoint = True
            self._say(remark(report.resume_advice, self._style))

    def _tell_of_blindness(self, report: Report) -> None:
        if self._told_of_blindness or report.progress.loss is not None:
            return
        messages = {spot.code: spot.message for spot in report.blind_spots}
        if code := next((code for code in _BLIND if code in messages), None):
            self._told_of_blindness = True
            self._say(remark(f"warning: {messages[code]}", self._style))

    def _tell(self, incident: Incident, now: float) -> None:
        if not (incident.resolved or incident.caused_by in self._told) and self._has_room(incident.severity, now):
            self._told.add(incident.id)
            self._told_of_checkpoint &= not incident.failing
            self._say(notice(incident, self._style))

    def _has_room(self, category: str, now: float) -> bool:
        times = self._told_at.setdefault(category, deque(maxlen=MAX_NOTICES))
        if len(times) == MAX_NOTICES and now - times[0] < WINDOW_SECONDS:
            return False
        times.append(now)
        return True

    def _tell_of_job(self, snapshot: Snapshot) -> None:
        job = snapshot.report.job
        if not job or not snapshot.job_settled or _origin(job.root_cause) == _origin(self._job_cause):
            return
        self._job_cause = job.root_cause
        if self._has_room("job", snapshot.now):
            self._say(job_notice(job, self._style))

    def _tell_of_folder(self, report: Report) -> None:
        for spot in report.blind_spots:
            if spot.code in _FOLDER_BLIND_SPOTS and spot.code not in self._told_of_folder:
                self._told_of_folder.add(spot.code)
                self._say(remark(f"warning: {spot.message}", self._style))


def _origin(cause: Incident | None) -> tuple[object, ...]:
    return (cause.kind, cause.run_id, cause.rank) if cause else ()
