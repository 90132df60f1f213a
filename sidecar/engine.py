"""Observations in, incidents out. No I/O and no clock: `watch`, `attach`, `scan` and the tests all drive this."""

from collections import deque
from collections.abc import Callable, Iterable

from msgspec.structs import replace

from sidecar.detectors.base import Context, Detector
from sidecar.detectors.registry import RunDetectors
from sidecar.guard import Guard
from sidecar.history.recorder import HistoryRecorder
from sidecar.incidents import causes
from sidecar.incidents.redact import Redactor
from sidecar.incidents.resume import without_resume_advice
from sidecar.incidents.store import IncidentStore, IncidentTable
from sidecar.incidents.verdict import as_detected
from sidecar.job.state import JobState
from sidecar.job.steps import Step
from sidecar.model import BlindSpot, History, Identity, Report, Snapshot
from sidecar.observations import LogChunk, LogEnd, LogGap, Observation, Reading
from sidecar.observations.hardware import GpuSweep
from sidecar.observations.nodes import NodeFacts
from sidecar.observations.processes import ProcessSweep
from sidecar.parsing.errors.signatures import Signatures
from sidecar.parsing.lines.block import Block
from sidecar.parsing.open_logs import OpenLogs, Parsed
from sidecar.reporter import Reporter

LAST_LINES = 4


class Engine:
    """Takes each observation through four stages, in one direction.

    A log's bytes are parsed into readings and findings. The job's state takes each of those in, and resolves a
    reading into a step. The detectors that want it write to the incident store. When a snapshot is asked for, the
    reporter masks the incidents, cuts them and links them to their causes.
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
        self.job = JobState(started_at=started_at, live=live)
        self.table = IncidentTable(self.job.timestamp, lambda: self._attempt)
        self.redactor = Redactor()
        self.guard = Guard()
        self._explain = explain
        self._history = HistoryRecorder(self.redactor.text) if keep_history else None
        context = Context(self.job, IncidentStore(self.table), signatures.rules, stall_after)
        self._detectors = RunDetectors(context, self.table, self.guard)
        self._logs = OpenLogs(signatures, self.guard, live=live, mask=self.redactor.text, explain=bool(explain))
        self._reporter = Reporter(identity, self.job, self.table, self.redactor, self.guard)
        self._last_blocks: deque[Block] = deque(maxlen=LAST_LINES if live else 0)
        self._shared: tuple[int, int] = 0, 1
        self._marked_id = 0

    @property
    def identity(self) -> Identity:
        return self._reporter.identity

    @identity.setter
    def identity(self, identity: Identity) -> None:
        """Under `attach`, part of it is known only once the job is found."""
        self._reporter.identity = identity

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
                self._judge_parsed(self._logs.read(observation, self.job.now))
            case LogEnd():
                self._judge_parsed(self._logs.end(observation.source))
                return
            case LogGap():
                self._logs.skip_line(observation.source)
            case Reading() if self._explain:
                self._explain(observation)
            case ProcessSweep() | GpuSweep():
                self._plot(observation)
        self._reporter.note(observation)
        self._judge(observation)

    def tick(self, now: float) -> bool:
        """Lets time pass. True if a detector asks for an `Inspection` of the job."""
        self.job.set_time(now)
        self.job.tick()
        self._judge_parsed(self._logs.read_quiet_ones(self.job.now))
        self._call_detectors(lambda detector: detector.tick())
        return any(self._detectors.call(self._attempt, lambda detector: detector.wants_inspection()))

    def finish(self) -> None:
        self._judge_parsed(self._logs.end_all())
        self._keep_reason_for_stop()
        self._detectors.end_attempts_but(self._attempt)
        self._call_detectors(lambda detector: detector.finish())
        for incident in causes.redundant(self.table.incidents()):
            self.table.remove(incident.id)
        self._add_last_lines()
        self._share_incidents()
        self._reporter.finished = True

    def add_blind_spot(self, spot: BlindSpot) -> None:
        """For what only the caller knows that it missed."""
        self._reporter.add_blind_spot(spot)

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
        found = self._detectors.call(self._attempt, lambda detector: detector.blind_spots())
        return self._reporter.snapshot([spot for spots in found for spot in spots or ()])

    @property
    def _attempt(self) -> int:
        return self.job.attempts.current.number

    def _judge_parsed(self, parts: Iterable[Parsed]) -> None:
        for observations, block in parts:
            if block:
                self._last_blocks.append(block)
                if self._history:
                    self._history.add_block(block)
            for observation in observations:
                if self._explain:
                    self._explain(observation)
                self._judge(observation)
            if block and self._history:
                self._history.end_block(block)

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
        self._shared = self.table.revision, self._attempt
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
