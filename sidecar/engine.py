"""Observations in, incidents out. No I/O and no clock: `watch`, `attach`, `scan` and the tests all drive this."""

from collections import deque
from collections.abc import Callable, Iterable
from datetime import UTC, datetime

from msgspec import Struct
from msgspec.structs import replace

from sidecar.detectors.base import Context, Detector
from sidecar.detectors.registry import RunDetectors
from sidecar.guard import Guard
from sidecar.history.recorder import HistoryRecorder
from sidecar.incidents import causes
from sidecar.incidents.redact import Redactor
from sidecar.incidents.resume import with_checkpoints, without_resume_advice
from sidecar.incidents.store import MAX_INCIDENTS, IncidentStore, IncidentTable
from sidecar.incidents.verdict import Verdict, as_detected, verdict_of
from sidecar.job.state import JobState
from sidecar.job.steps import Step
from sidecar.model import BlindSpot, Evidence, History, Incident, Kind, Report, Snapshot, State, to_number
from sidecar.observations import LogChunk, LogEnd, LogGap, Observation, Reading, SourceStatus, StopReason, StopStacks
from sidecar.observations.hardware import GpuSweep
from sidecar.observations.nodes import NodeFacts
from sidecar.observations.processes import ProcessSweep
from sidecar.parsing.checkpoints.mentions import mentions_in
from sidecar.parsing.errors.signatures import Signatures
from sidecar.parsing.lines.block import Block
from sidecar.parsing.log import LogParser

MAX_OPEN_LOGS = 512
LAST_LINES = 4
MAX_EVIDENCE_CHARS = 600
BAR_QUIET_SECONDS = 0.3
TRACEBACK_QUIET_SECONDS = 1.5
"""After this long without output, an unfinished traceback is taken as it stands. It outlasts a batch of the relay."""


class Identity(Struct, frozen=True):
    name: str
    run_id: str | None = None
    host: str | None = None
    labels: dict[str, str] = {}
    working_dir: str | None = None


class Engine:
    """Takes each observation through four stages, in one direction.

    A log's bytes are parsed into readings and findings. The job's state takes each of those in, and resolves a
    reading into a step. The detectors that want it write to the incident store. When a snapshot is asked for, the
    incidents are masked, cut and linked to their causes.
    """

    def __init__(
        self,
        identity: Identity,
        signatures: Signatures,
        *,
        started_at: float = 0.0,
        live: bool = False,
        stall_after: float | None = None,
        keep_history: bool = True,
        explain: Callable[[Observation], None] | None = None,
    ) -> None:
        """`explain` is called with all that is read from a log or a metrics file, in order."""
        self.identity = identity
        self.job = JobState(started_at=started_at, live=live)
        self.table = IncidentTable(self.job.timestamp, lambda: self._attempt)
        self.redactor = Redactor()
        self.guard = Guard()
        self._signatures, self._explain = signatures, explain
        self._history = HistoryRecorder(self.redactor.text) if keep_history else None
        context = Context(self.job, IncidentStore(self.table), signatures.rules, stall_after)
        self._detectors = RunDetectors(context, self.table, self.guard)
        self._logs: dict[str, LogParser] = {}
        self._last_blocks: deque[Block] = deque(maxlen=LAST_LINES if live else 0)
        self._last_output_at: dict[str, float] = {}
        self._source_blind_spots: dict[str, tuple[BlindSpot, ...]] = {}
        self._own_blind_spots: list[BlindSpot] = []
        self._stop_stacks: StopStacks | None = None
        self._stop_reason: StopReason | None = None
        self._dropped_bytes = 0
        self._finished = False
        self._shared: tuple[int, int] = 0, 1
        self._marked_id = 0
        self._shown: tuple[Incident, ...] | None = None
        self._asserts_total = 0

    def restore(self, report: Report, steps_total: int | None, history: History) -> None:
        """Carries on from the record that an earlier monitor of this run left."""
        for incident in report.incidents:
            incident = as_detected(without_resume_advice(incident, report), report.attempts)
            self.table.set(replace(incident, caused_by=None, attempt=incident.attempt or 1))
        self.job.restore(report, steps_total)
        for name, curve in history.validation_losses.items():
            if curve:
                self.job.attempts.current.validation_losses[name] = float(curve[-1][1])
        self._marked_id = self.table.last_id
        if self._history:
            self._history.restore(history)
        self._share_incidents()
        for group in self._detectors.of(self._attempt):
            group.store.resume()
        self._call_detectors(lambda detector: detector.resume())

    def observe(self, observation: Observation, now: float = 0.0) -> None:
        self.job.set_time(now)
        match observation:
            case LogChunk():
                self._read_chunk(observation)
            case LogEnd():
                self._read_to_end(observation.source)
            case LogGap():
                self._skip_gap(observation)
            case Reading() if self._explain:
                self._explain(observation)
            case SourceStatus():
                self._source_blind_spots[observation.source] = observation.blind_spots
            case StopReason():
                self._stop_reason, self._shown = observation, None
            case StopStacks():
                self._stop_stacks, self._shown = observation, None
            case ProcessSweep() | GpuSweep():
                self._plot(observation)
        self._judge(observation)

    def tick(self, now: float) -> bool:
        """Lets time pass. True if a detector asks for an `Inspection` of the job."""
        self.job.set_time(now)
        self.job.tick()
        for source, last in list(self._last_output_at.items()):
            if self.job.now - last >= BAR_QUIET_SECONDS:
                self._read_block(source, self._split(self._logs[source].lines.flush_redraw))
            if self.job.now - last >= TRACEBACK_QUIET_SECONDS:
                del self._last_output_at[source]
                self._read_unfinished(source)
        self._call_detectors(lambda detector: detector.tick())
        return any(self._detectors.call(self._attempt, lambda detector: detector.wants_inspection()))

    def finish(self) -> None:
        for source in list(self._logs):
            self._close_log(source)
        self._keep_reason_for_stop()
        self._detectors.end_attempts_but(self._attempt)
        self._call_detectors(lambda detector: detector.finish())
        for incident in causes.redundant(self.table.incidents()):
            self.table.remove(incident.id)
        self._add_last_lines()
        self._share_incidents()
        self._finished = True

    def add_blind_spot(self, spot: BlindSpot) -> None:
        """For what only the caller knows that it missed."""
        self._own_blind_spots.append(spot)

    def history(self) -> History:
        return self._history.history(self.job.now - self.job.started_at) if self._history else History()

    def node_facts(self) -> NodeFacts:
        job, here = self.job, self.job.resources
        facts = NodeFacts(
            steps=job.steps_total or 0,
            shows_loss=bool(job.progress.losses),
            ranks=here.ranks,
            world_size=here.world_size,
        )
        for fields in self._detectors.call(self._attempt, lambda detector: detector.node_facts()):
            facts = replace(facts, **fields or {})
        return facts

    def snapshot(self) -> Snapshot:
        job, resources, report = self.job, self.job.resources, self._report()
        arguments = report, job.checkpoints, self.redactor.text, self._finished
        report = self.guard.call("CheckpointTracker", with_checkpoints, *arguments) or report
        asserts = sum(incident.count for incident in report.incidents if incident.kind is Kind.DEVICE_ASSERT)
        self._asserts_total = max(self._asserts_total, asserts)
        return Snapshot(
            now=job.now,
            report=report,
            steps_total=job.steps_total,
            last_progress_at=job.last_progress_at,
            checkpoint_saved_at=job.checkpoints.last_saved_at,
            validation_losses={name: to_number(loss) for name, loss in job.attempts.shown.validation_losses.items()},
            incidents_total=dict(self.table.opened),
            device_asserts_total=self._asserts_total,
            output_dropped_bytes=self._dropped_bytes,
            cpu_seconds=resources.cpu_seconds,
            memory_bytes=None if job.lifecycle.exit else resources.memory_bytes,
            memory_limit_bytes=resources.memory_limit_bytes,
            gpus=resources.gpus,
            xid_counts={uuid: dict(counts) for uuid, counts in resources.xid_counts.items()},
            sources_up=dict(job.sources_up),
        )

    @property
    def _attempt(self) -> int:
        return self.job.attempts.current.number

    # Parsing

    def _read_chunk(self, chunk: LogChunk) -> None:
        source = chunk.source
        if source not in self._logs:
            if len(self._logs) >= MAX_OPEN_LOGS:
                self._close_log(next(iter(self._logs)))
            self._logs[source] = LogParser(
                source, self._signatures, live=self.job.live, mask=self.redactor.text, explain=bool(self._explain)
            )
        self._last_output_at[source] = self.job.now
        self._read_block(source, self._split(lambda: self._logs[source].lines.feed(chunk.data)))

    def _close_log(self, source: str) -> None:
        self._read_to_end(source)
        self._judge(LogEnd(source=source))

    def _read_to_end(self, source: str) -> None:
        if source in self._logs:
            self._read_block(source, self._split(self._logs[source].lines.flush))
            self._read_unfinished(source)
            del self._logs[source]
            self._last_output_at.pop(source, None)

    def _skip_gap(self, gap: LogGap) -> None:
        for log in [self._logs[gap.source]] if gap.source in self._logs else self._logs.values():
            log.lines.skip_line()
        self._dropped_bytes += gap.dropped_bytes

    def _split(self, next_block: Callable[[], Block | None]) -> Block | None:
        return self.guard.call("LineSplitter", next_block)

    def _read_block(self, source: str, block: Block | None) -> None:
        if block is None:
            return
        log = self._logs[source]
        self._last_blocks.append(block)
        if self._history:
            self._history.add_block(block)
        findings = self.guard.call("FailureReader", log.read_failures, block) or []
        readings = self.guard.call("ProgressReader", log.progress.read, block, [at for at, _ in findings]) or []
        self._judge_parsed(log.in_order(block, readings, findings))
        if self.job.live:
            self._judge_parsed(self.guard.call("mentions_in", mentions_in, block) or ())
        if self._history:
            self._history.end_block(block)

    def _read_unfinished(self, source: str) -> None:
        """Takes what the parsers still hold, such as half a traceback."""
        log = self._logs[source]
        self._judge_parsed(self.guard.call("FailureReader", log.failures.flush) or ())

    # Judging

    def _judge_parsed(self, observations: Iterable[Observation]) -> None:
        for observation in observations:
            if self._explain:
                self._explain(observation)
            self._judge(observation)

    def _judge(self, observation: Observation) -> None:
        if isinstance(observation, Reading):
            step = self.guard.call("StepTracker", self.job.resolve, observation)
            if step is None:
                return
            if self._history:
                self.guard.call("TrainingCurves", self._history.training.add, step, self.job)
            self._judge_windows(step)
            observation = step
        else:
            self.job.note(observation)
        for group in self._detectors.of(observation.origin.attempt if isinstance(observation, Step) else self._attempt):
            group.observe(observation)
        self._share_incidents()

    def _judge_windows(self, step: Step) -> None:
        attempt = self.job.attempts.all.get(step.origin.attempt, self.job.attempts.current)
        for window in self.guard.call("LossWindows", attempt.loss_windows.take, step) or ():
            for group in self._detectors.of(step.origin.attempt):
                group.observe(window)
            self._share_incidents()

    def _call_detectors(self, call: Callable[[Detector], None]) -> None:
        self._detectors.call(self._attempt, call)
        self._share_incidents()

    def _share_incidents(self) -> None:
        """Once all detectors have had their turn, lets each see what the others wrote."""
        if self._shared == (self.table.revision, self._attempt):
            return
        self._shared, self._shown = (self.table.revision, self._attempt), None
        incidents = self.table.incidents()
        self.job.incidents = tuple(incident for incident in incidents if incident.attempt == self._attempt)
        self.job.checkpoints.note_incidents(self.job.incidents)
        if self._history and self._marked_id != self.table.last_id:
            kept = {incident.id for incident in incidents}
            for incident in incidents:
                if incident.id > self._marked_id:
                    self._history.mark(incident, self.job.now - self.job.started_at, kept)
            self._marked_id = self.table.last_id

    def _keep_reason_for_stop(self) -> None:
        """The incident for which we stopped the job stays open, whatever the job printed on its way out."""
        lifecycle = self.job.lifecycle
        if lifecycle.exit and lifecycle.exit.stopped_by_us:
            for incident in self.table.incidents():
                if incident.id == lifecycle.stopping_for:
                    self.table.set(replace(incident, resolved=False, resolved_at=None))
            self._share_incidents()

    def _add_last_lines(self) -> None:
        """For a failure that is known only from the exit status, the last lines are all the evidence there is."""
        lines = [line for block in self._last_blocks for line in block.last_lines(LAST_LINES)]
        for incident in self.table.incidents():
            if incident.failing and incident.attempt == self._attempt and not incident.evidence:
                self.table.set(replace(incident, evidence=tuple(lines[-LAST_LINES:])))

    def _plot(self, sweep: ProcessSweep | GpuSweep) -> None:
        if not self._history:
            return
        seconds = self.job.now - self.job.started_at
        if isinstance(sweep, ProcessSweep):
            self._history.add_resource("memory_bytes", seconds, sweep.memory_bytes)
            return
        for gpu in sweep.gpus:
            self._history.add_resource(f"gpu_utilization_ratio:{gpu.index}", seconds, gpu.utilization_ratio)
            self._history.add_resource(f"gpu_memory_bytes:{gpu.index}", seconds, gpu.memory_used_bytes)

    # Reporting

    def _report(self) -> Report:
        job, ended = self.job, self.job.lifecycle.exit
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
            blind_spots=self._blind_spots(verdict.root_cause),
        )

    def _verdict(self) -> Verdict:
        self._share_incidents()
        if self._shown is None:
            self._shown = tuple(map(self._as_shown, self.table.incidents()))
        job, ended = self.job, self.job.lifecycle.exit
        arguments = self._shown, list(job.attempts.all.values()), job.attempts.current
        code = ended.code if ended else None
        verdict = self.guard.call(
            "verdict_of", verdict_of, *arguments, live=job.live, finished=self._finished, exit_code=code
        )
        failing = next((incident for incident in self._shown if incident.failing), None)
        return verdict or Verdict("failed" if failing else "degraded", failing, self._shown, ())

    def _as_shown(self, incident: Incident) -> Incident:
        """Masked first and cut afterwards, so that no cut can leave part of a secret."""
        if self._stop_stacks and incident.id == self.job.lifecycle.stopping_for and "stacks" not in incident.details:
            incident = replace(incident, details=incident.details | {"stacks": self._stop_stacks.stacks})
        if (why := self._stop_reason) and incident.kind is Kind.TERMINATED:
            reason = f"The scheduler says so. {incident.summary}"
            incident = replace(incident, summary=why.summary, reason=reason, advice=why.advice, retryable=why.retryable)
        masked = self.redactor.incident(incident)
        evidence = tuple(map(_shortened, masked.evidence))
        return replace(masked, evidence=evidence, host=self.identity.host, run_id=self.identity.run_id)

    def _state(self) -> State:
        if ended := self.job.lifecycle.exit:
            return "stopped" if ended.stopped_by_us else "exited"
        return "unknown" if self._finished else "running"

    def _blind_spots(self, root_cause: Incident | None) -> tuple[BlindSpot, ...]:
        spots = [spot for spots in self._source_blind_spots.values() for spot in spots] + self._own_blind_spots
        if self._dropped_bytes:
            message = (
                f"{self._dropped_bytes:,} bytes of output came too fast to be analysed, so counts are lower bounds. "
                "The job's own output is complete."
            )
            spots.append(BlindSpot("output_dropped", message))
        for found in self._detectors.call(self._attempt, lambda detector: detector.blind_spots()):
            spots += found or ()
        spots += self.guard.blind_spots()
        if (ended := self.job.lifecycle.exit) and ended.code is None:
            why = "" if root_cause else ", for an unknown reason"
            spots.append(BlindSpot("exit_status_unknown", f"The job ended{why}: its exit status could not be seen."))
        if self.table.dropped:
            left_out = f"Only {MAX_INCIDENTS} incidents are kept; {self.table.dropped:,} more were left out."
            spots.append(BlindSpot("incidents_dropped", left_out))
        return tuple(BlindSpot(spot.code, self.redactor.text(spot.message)) for spot in dict.fromkeys(spots))


def _shortened(evidence: Evidence) -> Evidence:
    if len(evidence.text) <= MAX_EVIDENCE_CHARS:
        return evidence
    return replace(evidence, text=evidence.text[: MAX_EVIDENCE_CHARS - 1] + "…")
