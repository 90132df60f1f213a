"""Builds the report and the snapshot from the job's state and its incidents."""

from datetime import UTC, datetime

from msgspec.structs import replace

from sidecar.guard import Guard
from sidecar.incidents.redact import Redactor
from sidecar.incidents.resume import with_checkpoints
from sidecar.incidents.store import MAX_INCIDENTS, IncidentTable
from sidecar.incidents.verdict import Verdict, verdict_of
from sidecar.job.state import JobState
from sidecar.model import BlindSpot, Evidence, Identity, Incident, Kind, Report, Snapshot, State, to_number
from sidecar.observations import LogGap, Observation, SourceStatus, StopReason, StopStacks

MAX_EVIDENCE_CHARS = 600


class Reporter:
    """The one place where incidents are masked and cut. It does that again only when one of them has changed."""

    def __init__(
        self, identity: Identity, job: JobState, table: IncidentTable, redactor: Redactor, guard: Guard
    ) -> None:
        self.identity, self._job, self._table, self._redactor, self._guard = identity, job, table, redactor, guard
        self.finished = False
        self._source_blind_spots: dict[str, tuple[BlindSpot, ...]] = {}
        self._own_blind_spots: list[BlindSpot] = []
        self._stop_stacks: StopStacks | None = None
        self._stop_reason: StopReason | None = None
        self._dropped_bytes = 0
        self._asserts_total = 0
        self._shown: tuple[Incident, ...] = ()
        self._shown_revision: int | None = None

    def note(self, observation: Observation) -> None:
        match observation:
            case LogGap():
                self._dropped_bytes += observation.dropped_bytes
            case SourceStatus():
                self._source_blind_spots[observation.source] = observation.blind_spots
            case StopReason():
                self._stop_reason, self._shown_revision = observation, None
            case StopStacks():
                self._stop_stacks, self._shown_revision = observation, None

    def add_blind_spot(self, spot: BlindSpot) -> None:
        self._own_blind_spots.append(spot)

    def snapshot(self, detectors_spots: list[BlindSpot]) -> Snapshot:
        job, resources, report = self._job, self._job.resources, self._report(detectors_spots)
        arguments = report, job.checkpoints, self._redactor.text, self.finished
        report = self._guard.call("CheckpointTracker", with_checkpoints, *arguments) or report
        asserts = sum(incident.count for incident in report.incidents if incident.kind is Kind.DEVICE_ASSERT)
        self._asserts_total = max(self._asserts_total, asserts)
        return Snapshot(
            now=job.now,
            report=report,
            steps_total=job.steps_total,
            last_progress_at=job.last_progress_at,
            seconds_per_step=job.seconds_per_step,
            checkpoint_saved_at=job.checkpoints.last_saved_at,
            validation_losses={name: to_number(loss) for name, loss in job.attempts.shown.validation_losses.items()},
            incidents_total=dict(self._table.opened),
            device_asserts_total=self._asserts_total,
            output_dropped_bytes=self._dropped_bytes,
            cpu_seconds=resources.cpu_seconds,
            memory_bytes=None if job.lifecycle.exit else resources.memory_bytes,
            memory_limit_bytes=resources.memory_limit_bytes,
            gpus=resources.gpus,
            xid_counts={uuid: dict(counts) for uuid, counts in resources.xid_counts.items()},
            sources_up=dict(job.sources_up),
        )

    def _report(self, detectors_spots: list[BlindSpot]) -> Report:
        job, ended = self._job, self._job.lifecycle.exit
        verdict = self._verdict()
        return Report(
            run=self.identity.name,
            run_id=self.identity.run_id,
            host=self.identity.host,
            working_dir=self.identity.working_dir,
            labels=self.identity.labels,
            state=self._state(),
            started_at=datetime.fromtimestamp(int(job.started_at), UTC) if job.live else None,
            ended_at=job.ended_at,
            exit_code=ended.code if ended else None,
            signal=ended.signal if ended else None,
            status=verdict.status,
            root_cause=verdict.root_cause,
            incidents=verdict.incidents,
            attempts=verdict.attempts,
            progress=job.progress,
            blind_spots=self._blind_spots(verdict.root_cause, detectors_spots),
        )

    def _verdict(self) -> Verdict:
        if self._shown_revision != self._table.revision:
            self._shown_revision = self._table.revision
            self._shown = tuple(map(self._as_shown, self._table.incidents()))
        job, ended = self._job, self._job.lifecycle.exit
        arguments = self._shown, list(job.attempts.all.values()), job.attempts.current
        code = ended.code if ended else None
        verdict = self._guard.call(
            "verdict_of", verdict_of, *arguments, live=job.live, finished=self.finished, exit_code=code
        )
        failing = next((incident for incident in self._shown if incident.failing), None)
        return verdict or Verdict("failed" if failing else "degraded", failing, self._shown, ())

    def _as_shown(self, incident: Incident) -> Incident:
        """Masked first and cut afterwards, so that no cut can leave part of a secret."""
        if self._stop_stacks and incident.id == self._job.lifecycle.stopping_for and "stacks" not in incident.details:
            incident = replace(incident, details=incident.details | {"stacks": self._stop_stacks.stacks})
        if (why := self._stop_reason) and incident.kind is Kind.TERMINATED:
            reason = f"The scheduler says so. {incident.summary}"
            incident = replace(incident, summary=why.summary, reason=reason, advice=why.advice, retryable=why.retryable)
        masked = self._redactor.incident(incident)
        evidence = tuple(map(_shortened, masked.evidence))
        return replace(masked, evidence=evidence, host=self.identity.host, run_id=self.identity.run_id)

    def _state(self) -> State:
        if ended := self._job.lifecycle.exit:
            return "stopped" if ended.stopped_by_us else "exited"
        return "unknown" if self.finished else "running"

    def _blind_spots(self, root_cause: Incident | None, detectors_spots: list[BlindSpot]) -> tuple[BlindSpot, ...]:
        spots = [spot for spots in self._source_blind_spots.values() for spot in spots] + self._own_blind_spots
        if self._dropped_bytes:
            message = (
                f"{self._dropped_bytes:,} bytes of output came too fast to be analysed, so counts are lower bounds. "
                "The job's own output is complete."
            )
            spots.append(BlindSpot("output_dropped", message))
        spots += detectors_spots + self._guard.blind_spots()
        if (ended := self._job.lifecycle.exit) and ended.code is None:
            why = "" if root_cause else ", for an unknown reason"
            spots.append(BlindSpot("exit_status_unknown", f"The job ended{why}: its exit status could not be seen."))
        if self._table.dropped:
            left_out = f"Only {MAX_INCIDENTS} incidents are kept; {self._table.dropped:,} more were left out."
            spots.append(BlindSpot("incidents_dropped", left_out))
        return tuple(BlindSpot(spot.code, self._redactor.text(spot.message)) for spot in dict.fromkeys(spots))


def _shortened(evidence: Evidence) -> Evidence:
    if len(evidence.text) <= MAX_EVIDENCE_CHARS:
        return evidence
    return replace(evidence, text=evidence.text[: MAX_EVIDENCE_CHARS - 1] + "…")
