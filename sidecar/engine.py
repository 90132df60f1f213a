"""Observations in, incidents out. No I/O and no clock: `watch`, `attach`, `scan` and the tests all drive this."""

from collections import defaultdict, deque
from collections.abc import Iterable
from datetime import UTC, datetime

from msgspec import Struct

from sidecar.detectors.base import Detector, Run
from sidecar.detectors.registry import DETECTORS
from sidecar.guard import Guard
from sidecar.history import HistoryRecorder
from sidecar.incidents.causes import diagnose
from sidecar.incidents.redact import Redactor
from sidecar.incidents.store import MAX_INCIDENTS
from sidecar.model import BlindSpot, History, Incident, Kind, Report, Snapshot, State
from sidecar.observations import CatchingUp, JobExit, LogChunk, LogEnd, LogGap, Observation, Reading, SourceStatus
from sidecar.observations.hardware import Capacity, GpuSweep
from sidecar.observations.processes import ProcessSweep
from sidecar.parsing.errors.signatures import Signatures
from sidecar.parsing.lines.block import Block
from sidecar.parsing.log import LogParser

MAX_OPEN_LOGS = 512
LAST_LINES = 4
BAR_QUIET_SECONDS = 0.3
TRACEBACK_QUIET_SECONDS = 1.5
"""After this long without output, an unfinished one is taken as it stands. It outlasts a batch of the relay."""


class Identity(Struct, frozen=True):
    name: str
    run_id: str | None = None
    host: str | None = None
    labels: dict[str, str] = {}


class Engine:
    def __init__(self, identity: Identity, run: Run, signatures: Signatures, *, keep_history: bool = True) -> None:
        self.identity = identity
        self.run = run
        self.redactor = Redactor()
        self._signatures = signatures
        self.guard = Guard()
        self._historian = HistoryRecorder(self.redactor.text) if keep_history else None
        self._detectors = [detector(run) for detector in DETECTORS]
        self._wanted: defaultdict[type, list[Detector]] = defaultdict(list)
        for detector in self._detectors:
            for wanted in detector.wants:
                self._wanted[wanted].append(detector)
        self._logs: dict[str, LogParser] = {}
        self._last_blocks: deque[Block] = deque(maxlen=LAST_LINES if run.live else 0)
        self._last_output_at: dict[str, float] = {}
        self._catching_up: set[str] = set()
        self._source_spots: dict[str, tuple[BlindSpot, ...]] = {}
        self._sweep: ProcessSweep | None = None
        self._memory_limit: int | None = None
        self._dropped_bytes = 0
        self._ended_at: datetime | None = None
        self._finished = False
        self._marked_id = 0
        self._diagnosed_revision = 0
        self._diagnosis: tuple[Incident | None, tuple[Incident, ...]] = None, ()
        self._asserts_total = 0

    def observe(self, observation: Observation, now: float | None = None) -> None:
        if now is not None and now > self.run.now:
            self.run.now = now
        if isinstance(observation, Reading):
            self._take_reading(observation)
        else:
            self._note(observation)
            self._dispatch(observation)

    def tick(self, now: float) -> None:
        self.run.now = max(self.run.now, now)
        for source, last in list(self._last_output_at.items()):
            if self.run.now - last >= BAR_QUIET_SECONDS:
                self._read(source, self._logs[source].lines.flush_redraw())
            if self.run.now - last >= TRACEBACK_QUIET_SECONDS:
                del self._last_output_at[source]
                self._release(source)
        for detector in self._detectors:
            self.guard.call(type(detector).__name__, detector.tick)
        self._mark_new_incidents()

    def finish(self) -> None:
        for source in list(self._logs):
            self.observe(LogEnd(source=source))
        for detector in self._detectors:
            self.guard.call(type(detector).__name__, detector.finish)
        self._add_last_words()
        self._mark_new_incidents()
        self._finished = True

    def restore(self, report: Report, steps_total: int | None, history: History) -> None:
        """Carries on from the record that an earlier monitor of this run left."""
        self.run.ledger.restore(report.incidents)
        self.run.tracker.restore(report.progress, steps_total)
        self._marked_id = self.run.ledger.last_id
        if self._historian:
            self._historian.restore(history)

    def history(self) -> History:
        return self._historian.history() if self._historian else History()

    def snapshot(self) -> Snapshot:
        run, report = self.run, self._report()
        asserts = sum(incident.count for incident in report.incidents if incident.kind is Kind.DEVICE_ASSERT)
        self._asserts_total = max(self._asserts_total, asserts)
        return Snapshot(
            now=run.now,
            report=report,
            steps_total=run.tracker.steps_total,
            last_progress_at=run.tracker.last_progress_at,
            incidents_total=dict(run.ledger.opened),
            device_asserts_total=self._asserts_total,
            output_dropped_bytes=self._dropped_bytes,
            cpu_seconds=self._sweep.cpu_seconds if self._sweep else None,
            memory_bytes=self._sweep.memory_bytes if self._sweep and not run.exit else None,
            memory_limit_bytes=self._memory_limit,
            gpus=run.gpus,
            xid_counts={uuid: dict(counts) for uuid, counts in run.xid_counts.items()},
            sources_up=dict(run.sources_up),
        )

    def _note(self, observation: Observation) -> None:
        """Keeps what the report and all detectors share."""
        run = self.run
        match observation:
            case LogChunk(source=source):
                self._take_chunk(source, observation.data)
            case LogEnd(source=source) if source in self._logs:
                self._read(source, self._logs[source].lines.flush())
                self._release(source)
                del self._logs[source]
                self._last_output_at.pop(source, None)
            case LogGap():
                self._take_gap(observation)
            case SourceStatus():
                run.sources_up[observation.source] = observation.up
                self._source_spots[observation.source] = observation.blind_spots
            case CatchingUp():
                (self._catching_up.add if observation.catching_up else self._catching_up.discard)(observation.source)
                run.catching_up = bool(self._catching_up)
            case ProcessSweep():
                self._sweep = observation
                self._plot("memory_bytes", observation.memory_bytes)
            case Capacity(resource="memory"):
                self._memory_limit = observation.limit_bytes
            case GpuSweep():
                run.gpus = observation.gpus
                for gpu in observation.gpus:
                    self._plot(f"gpu_utilization_ratio:{gpu.index}", gpu.utilization_ratio)
                    self._plot(f"gpu_memory_bytes:{gpu.index}", gpu.memory_used_bytes)
            case JobExit():
                run.exit, self._ended_at = observation, run.timestamp()

    def _take_chunk(self, source: str, data: bytes) -> None:
        if source not in self._logs:
            if len(self._logs) >= MAX_OPEN_LOGS:
                self.observe(LogEnd(source=next(iter(self._logs))))
            self._logs[source] = LogParser(
                source, self._signatures, live=self.run.live, mask=self.redactor.text, explain=False
            )
        self._last_output_at[source] = self.run.now
        self._read(source, self._logs[source].lines.feed(data))

    def _take_gap(self, gap: LogGap) -> None:
        for log in self._logs.values() if gap.source not in self._logs else [self._logs[gap.source]]:
            log.lines.skip_line()
        self._dropped_bytes += gap.dropped_bytes
        self.run.blind_spots["output_dropped"] = (
            f"{self._dropped_bytes:,} bytes of output came too fast to be analysed, so counts are lower bounds. "
            "The job's own output is complete."
        )

    def _take_reading(self, reading: Reading) -> None:
        tracker = self.run.tracker
        advance = self.guard.call("ProgressTracker", tracker.update, reading, self.run.now)
        if self._historian and reading.training and reading.losses:
            self._historian.add_losses(tracker.steps_total, tracker.progress.losses)
        self._dispatch(reading)
        if advance:
            self._dispatch(advance)

    def _read(self, source: str, block: Block | None) -> None:
        if block is None:
            return
        log = self._logs[source]
        self._last_blocks.append(block)
        if self._historian:
            self._historian.add_block(block)
        findings = self.guard.call("FailureReader", log.failures.read, block) or []
        readings = self.guard.call("ProgressReader", log.progress.read, block, [at for at, _ in findings]) or []
        self._observe_all(log.in_order(readings, findings))
        if self._historian:
            self._historian.end_block(block)

    def _release(self, source: str) -> None:
        self._observe_all(self.guard.call("ProgressReader", self._logs[source].progress.flush) or ())
        self._observe_all(self.guard.call("FailureReader", self._logs[source].failures.flush) or ())

    def _observe_all(self, observations: Iterable[Observation]) -> None:
        for observation in observations:
            self.observe(observation)

    def _dispatch(self, observation: Observation) -> None:
        for detector in self._wanted[type(observation)]:
            self.guard.call(type(detector).__name__, detector.observe, observation)
        self._mark_new_incidents()

    def _add_last_words(self) -> None:
        """For a failure that is known only from the exit status, the last lines are all the evidence there is."""
        lines = [line for block in self._last_blocks for line in block.last_lines(LAST_LINES)]
        for incident in self.run.ledger.incidents():
            if incident.failing and not incident.evidence:
                self.run.ledger.revise(incident.key, evidence=tuple(lines[-LAST_LINES:]))

    def _mark_new_incidents(self) -> None:
        if self._historian and self._marked_id != self.run.ledger.last_id:
            incidents = self.run.ledger.incidents()
            kept = {incident.id for incident in incidents}
            for incident in incidents:
                if incident.id > self._marked_id:
                    self._historian.mark(incident, self.run.now - self.run.started_at, kept)
            self._marked_id = self.run.ledger.last_id

    def _plot(self, name: str, value: float | None) -> None:
        if self._historian:
            self._historian.add_resource(name, self.run.now - self.run.started_at, value)

    def _report(self) -> Report:
        run, ended = self.run, self.run.exit
        if self._diagnosed_revision != run.ledger.revision:
            self._diagnosed_revision = run.ledger.revision
            incidents = tuple(map(self.redactor.incident, run.ledger.incidents()))
            fallback = next((incident for incident in incidents if incident.failing), None), incidents
            self._diagnosis = self.guard.call("diagnose", diagnose, incidents) or fallback
        root_cause, incidents = self._diagnosis
        failed = root_cause or (ended and ended.code)
        return Report(
            run=self.identity.name,
            run_id=self.identity.run_id,
            host=self.identity.host,
            labels=self.identity.labels,
            state=self._state(),
            started_at=datetime.fromtimestamp(int(run.started_at), UTC) if run.live else None,
            ended_at=self._ended_at,
            exit_code=ended.code if ended else None,
            signal=ended.signal if ended else None,
            status="failed" if failed else "degraded" if incidents else "healthy",
            root_cause=root_cause,
            incidents=incidents,
            progress=run.tracker.progress,
            blind_spots=self._blind_spots(),
        )

    def _state(self) -> State:
        if self.run.exit:
            return "stopped" if self.run.exit.stopped_by_us else "exited"
        return "unknown" if self._finished else "running"

    def _blind_spots(self) -> tuple[BlindSpot, ...]:
        run = self.run
        spots = [spot for spots in self._source_spots.values() for spot in spots]
        spots += [BlindSpot(code, message) for code, message in run.blind_spots.items()]
        spots += self.guard.blind_spots()
        if run.exit and run.exit.code is None:
            why = "" if self._diagnosis[0] else ", for an unknown reason"
            spots.append(BlindSpot("exit_status_unknown", f"The job ended{why}: its exit status could not be seen."))
        if run.ledger.evicted:
            left_out = f"Only {MAX_INCIDENTS} incidents are kept; {run.ledger.evicted:,} more were left out."
            spots.append(BlindSpot("incidents_dropped", left_out))
        return tuple(BlindSpot(spot.code, self.redactor.text(spot.message)) for spot in dict.fromkeys(spots))
