"""`dataloader_stall` and `hang`: the job makes no progress, and its processes show no good reason."""

import logging
import re
from math import inf

from msgspec.structs import replace

from sidecar.detectors.base import Context, Detector
from sidecar.detectors.stall import message, thresholds
from sidecar.detectors.stall.activity import Activity
from sidecar.detectors.stall.classify import Assessment, Condition, is_excused
from sidecar.detectors.stall.gpu_use import GpuTracker
from sidecar.detectors.stall.inspection_schedule import FIRST_INSPECTION, IDLE_SPACING, InspectionSchedule
from sidecar.detectors.stall.process_roles import ProcessRoles
from sidecar.detectors.stall.step_timing import StepTiming
from sidecar.job.steps import Step
from sidecar.model import Incident, Kind, Role, Severity
from sidecar.observations import JobExit, LogChunk, LogGap, Observation, OutputBlocked
from sidecar.observations.hardware import GpuSweep
from sidecar.observations.nodes import NodeActivity, PeerFacts
from sidecar.observations.processes import Inspection, ProcessState, ProcessSweep

log = logging.getLogger(__name__)

KEY = "liveness:stall"
SUSPENSION_SECONDS = 15.0
"""Ticks come every second, so after a gap like this it was the machine or the monitor that stood still."""
GAP_FACTOR = 1.5
RECOVERY_SECONDS = 15.0
"""Work that lasts this long is a job that has come back, not one that is cleaning up on its way out."""
FLUSH_SECONDS = 3.0
CATCH_UP_SECONDS = 8.0
"""tqdm redraws a bar that has stood still for 10 s or more."""
QUIET_SECONDS = 5.0
"""The other nodes are told of a silence no sooner than this."""
TAIL_BYTES = 200

_PROMPT = re.compile(rb"\n[^\r\n]*(?:[:?>)] ?|\] )\Z")


class StallDetector(Detector):
    """Watches the time since the last progress, and has the job inspected when that grows long.

    Cheap sweeps of the processes say whether the job is idle. Two inspections in a row say what it is waiting for,
    and that decides how long the silence may last before it is an incident. A node that shows no steps goes by
    those of the node that does, and a node that only waits goes by what the others are found doing.
    """

    wants = (Step, LogChunk, LogGap, OutputBlocked, ProcessSweep, GpuSweep, Inspection, PeerFacts, JobExit)
    needs_clock = True

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self._frames = context.rules.frames
        self._timing = StepTiming(context.stall_after)
        self._activity = Activity(self._frames, self.job.now)
        self._gpus = GpuTracker()
        self._schedule = InspectionSchedule(self.job.now)
        self._clock: float | None = None
        self._quiet_since = self.job.now
        self._watched_throughout = False
        """True if the present silence began with a step and has not been excused, so that its length is known."""
        self._has_processes = self._stopped = False
        self._inspecting = False
        self._step_before_silence: Step | None = None
        self._progress_source = ""
        self._late_steps_at: float | None = None
        """When a metrics file first showed more steps of a job that is stuck."""
        self._tail = b"\n"
        """The end of the job's output, which may be a question."""
        self._peers = PeerFacts()
        self._peer_worked_at = -inf

    def node_facts(self) -> dict[str, object]:
        limit = self._timing.limit() if self._expects_progress else 0.0
        return {"activity": self._node_activity(), "quiet_seconds": self._quiet, "limit_seconds": limit}

    def _node_activity(self) -> NodeActivity:
        assessment = self._schedule.assessment
        if assessment and assessment.condition is Condition.WAITING_FOR_NODE:
            return NodeActivity.WAITING
        if assessment:
            return NodeActivity.IDLE if assessment.idle else NodeActivity.WORKING
        if not self._expects_progress:
            return NodeActivity.UNKNOWN
        overdue_after = min(self._first_inspection_after, max(QUIET_SECONDS, GAP_FACTOR * self._timing.usual_gap))
        return NodeActivity.QUIET if self._quiet >= overdue_after else NodeActivity.ADVANCING

    def resume(self) -> None:
        if self.job.steps_total:  # the earlier monitor saw the job advance
            self._timing.reports = 2

    def observe(self, observation: Observation) -> None:
        if self.job.lifecycle.exit and not isinstance(observation, JobExit):
            return
        self._keep_time()
        match observation:
            case LogChunk():
                self._tail = (self._tail + observation.data[-TAIL_BYTES:])[-TAIL_BYTES:]
            case Step() if observation.gained is not None:
                self._advance(observation, observation.gained)
            case ProcessSweep():
                self._sweep(observation)
            case GpuSweep():
                self._gpus.note_sweep(observation)
                self._schedule.note_gpus(self._gpus.use)
            case PeerFacts():
                self._hear_peers(observation)
            case Inspection() if self._schedule.awaited:
                self._inspect(observation)
            case LogGap() | OutputBlocked():
                self._excuse()
            # Some frameworks exit 0 when they are told to stop, which is no recovery.
            case JobExit(code=0, stopped_by_us=False) if not self.job.lifecycle.told_to_stop:
                self.store.resolve(KEY)

    def tick(self) -> None:
        job, self._inspecting = self.job, False
        if job.lifecycle.exit:
            return
        self._keep_time()
        if job.catching_up or job.output_blocked or self._stopped:
            self._excuse()
        elif not self._has_processes or job.sources_up.get("processes") is False:
            self._judge_by_log()
        else:
            self._inspecting = True
            if self._has_gone_quiet():
                self._schedule = InspectionSchedule(self._quiet_since)

    def wants_inspection(self) -> bool:
        return self._inspecting and self._schedule.ask(self.job.now, suspicious=self._is_suspicious())

    def _hear_peers(self, peers: PeerFacts) -> None:
        before, now, timing = self._peers, self.job.now, self._timing
        timing.note_peers_limit(0.0 if timing.established else peers.limit_seconds)
        idle = self._schedule.idle
        if peers.begun and not timing.established and (before.begun, before.advancing) != (True, peers.advancing):
            if before.begun and peers.advancing and idle:
                self._note_pause(self._quiet_since, now)
            if not (idle and idle.frozen and self.store.is_open(KEY)):
                self._quiet_since = now - peers.quiet_seconds
                self._schedule = InspectionSchedule(self._quiet_since)
                self.store.resolve(KEY)
        elif idle and idle.all_ranks_wait and _on_waiting(before) != _on_waiting(peers):
            self._schedule.inspect_within(now, 0)
        if before.working:
            self._peer_worked_at = now
        self._peers = peers

    @property
    def _advances_elsewhere(self) -> bool:
        return self._peers.advancing and not self._timing.established

    def _keep_time(self) -> None:
        if self._clock is None or self.job.now - self._clock > SUSPENSION_SECONDS:
            self._excuse()
        self._clock = self.job.now

    def _excuse(self) -> None:
        """The silence so far is not the job's fault, and teaches nothing about its pace."""
        self._quiet_since, self._watched_throughout = self.job.now, False
        self._schedule = InspectionSchedule(self.job.now)
        self._set_stalled_since(None)

    @property
    def _quiet(self) -> float:
        return self.job.now - self._quiet_since

    @property
    def _progress_is_lost(self) -> bool:
        return self.job.sources_up.get(self._progress_source) is False

    @property
    def _expects_progress(self) -> bool:
        """True if this node would show steps if there were any."""
        return self._timing.established and not self._progress_is_lost

    @property
    def _has_begun(self) -> bool:
        return self._expects_progress or self._timing.peers_limit > 0

    def _advance(self, step: Step, steps: int) -> None:
        job, timing = self.job, self._timing
        if job.catching_up:
            if steps:
                timing.note_steps(steps, None)
            return
        if self._may_be_late(step) or self._bar_only_caught_up(step, steps):
            return
        self._step_before_silence = step
        if self._watched_throughout and self._quiet:  # most steps come in a batch, with no pause between them
            timing.silences.add(job.now, self._quiet)
            if self._has_processes:
                self._note_pause(self._surely_idle_since, job.now)
        if steps:
            timing.note_steps(steps, self._quiet if self._watched_throughout else None)
        piped = step.origin.source in ("stdout", "stderr", "output")
        self._progress_source = "metrics" if step.late else step.origin.source if piped else "logs"
        self._quiet_since, self._watched_throughout, self._schedule = job.now, True, InspectionSchedule(job.now)
        self._late_steps_at = None
        self._gpus.note_progress()
        self.store.resolve(KEY)

    def _may_be_late(self, step: Step) -> bool:
        """A stuck job's metrics writer still flushes the steps from before, so one such burst proves nothing."""
        idle = self._schedule.idle
        if not (step.late and idle and idle.frozen and self.store.is_open(KEY)):
            return False
        if self._late_steps_at is None:
            self._late_steps_at = self.job.now
            self._schedule.inspect_within(self.job.now, 0)
        return self.job.now - self._late_steps_at < FLUSH_SECONDS

    def _bar_only_caught_up(self, step: Step, steps: int) -> bool:
        """A stuck job's bar goes on to show the steps from before. A new step would have changed its rate."""
        if self._quiet < CATCH_UP_SECONDS or self._timing.usual_gap >= CATCH_UP_SECONDS:
            return False
        before, self._step_before_silence = self._step_before_silence, None
        rate = (before and before.bar_rate) or 0
        return rate == step.bar_rate and 0 < steps <= rate * FLUSH_SECONDS

    def _note_pause(self, began: float, ended: float) -> None:
        """Learns from a pause that has ended. The sweeps' times are used only where no inspection knows better."""
        schedule = self._schedule
        if self._advances_elsewhere:  # the job did not pause, however idle this node looked
            return
        if schedule.idle:
            self._timing.note_pause(self.job.now, ended - schedule.since, schedule.idle.condition)
        elif not (schedule.assessment and schedule.taken_at > began):
            self._timing.note_pause(self.job.now, ended - began, None)

    def _sweep(self, sweep: ProcessSweep) -> None:
        activity, idle = self._activity, self._schedule.idle
        self._has_processes = True
        self._stopped = bool(sweep.processes) and sweep.processes[0].state is ProcessState.STOPPED
        was_busy, idle_from = activity.busy, self._surely_idle_since
        activity.sweep(sweep, self._gpus.use, self.job.now)
        began_to_work = activity.busy and not was_busy
        if not began_to_work:
            return
        if self.store.is_open(KEY):
            self._set_stalled_since(None)
            self._schedule.inspect_within(self.job.now, RECOVERY_SECONDS)
        elif not idle:
            if self._watched_throughout or not self._timing.reports:
                self._note_pause(idle_from, activity.idle_since)
        elif not idle.frozen and not self._expects_progress:  # work is the only progress that this job shows
            self._excuse()
            self._note_pause(idle_from, activity.idle_since)

    @property
    def _surely_idle_since(self) -> float:
        return max(self._quiet_since, self._activity.worked_until)

    @property
    def _first_inspection_after(self) -> float:
        return FIRST_INSPECTION * self._timing.limit(frozen=True)

    def _is_idle(self) -> bool:
        since = max(self._quiet_since, self._activity.idle_since)
        return not self._activity.busy and self.job.now - since >= self._first_inspection_after

    def _is_suspicious(self) -> bool:
        overdue = (
            self._gpus.use.surely_spin or self._timing.stall_after or self._quiet >= GAP_FACTOR * self._timing.usual_gap
        )
        if self._activity.busy:
            return bool(overdue) and not self._advances_elsewhere and self._quiet >= self._first_inspection_after
        return self._is_idle()

    def _has_gone_quiet(self) -> bool:
        """True if work has given way to idling or spinning since the last inspection. The next may be far off."""
        schedule = self._schedule
        if schedule.awaited or not schedule.taken_at or schedule.idle:
            return False
        began_to_spin = self._gpus.use.surely_spin and not schedule.saw_spin
        rested = self.job.now - schedule.taken_at >= IDLE_SPACING
        return (began_to_spin and rested) or (self._is_idle() and schedule.taken_at < self._activity.worked_until)

    def _inspect(self, inspection: Inspection) -> None:
        job, schedule, limit = self.job, self._schedule, self._timing.limit(frozen=True)
        roles = ProcessRoles(inspection, self._frames, job.now)
        if not roles.processes or is_excused(roles, prompting=bool(_PROMPT.search(self._tail))):
            self._excuse()
            self._schedule.put_off(job.now, limit)
            return
        before, idle_since = schedule.assessment, schedule.since
        assessment = schedule.add(roles, self._gpus.use, self._activity, limit=limit)
        if assessment is None:
            return
        if assessment.idle and (before is None or before.condition is not assessment.condition):
            log.info("No progress for %.0f s: %s. %s", self._quiet, assessment.condition, message.reason(assessment))
        if before and before.idle and not assessment.idle and not self._advances_elsewhere:
            self._timing.note_pause(job.now, schedule.since - idle_since, before.condition)
        self._judge(assessment)

    def _judge(self, assessment: Assessment) -> None:
        job, schedule, limits = self.job, self._schedule, self._thresholds(assessment)
        waits_for_node = assessment.condition is Condition.WAITING_FOR_NODE
        since = max(schedule.stalled_since, self._peer_worked_at) if waits_for_node else schedule.stalled_since
        seconds = job.now - since if assessment.idle or assessment.still else self._quiet
        severity = limits.severity(seconds)
        at_work = self._activity.busy and not assessment.idle
        next_inspection = inf if at_work else max(IDLE_SPACING, self._first_inspection_after)
        if (self._late_steps_at is not None and not assessment.frozen) or (waits_for_node and self._peers.working):
            self.store.resolve(KEY)
        elif not assessment.idle and self._work_would_resolve():
            next_inspection = RECOVERY_SECONDS
            if job.now - schedule.since >= RECOVERY_SECONDS and not job.lifecycle.told_to_stop:
                self.store.resolve(KEY)
        elif severity:
            silence = self._silence(self._quiet if self._timing.reports else seconds)
            self._report(message.describe(assessment, silence, severity, begun=self._has_begun), limits)
        self._set_stalled_since(since if severity is Severity.CRITICAL else None)
        schedule.inspect_within(job.now, min(next_inspection, limits.remaining(seconds)))

    def _thresholds(self, assessment: Assessment) -> thresholds.Thresholds:
        timing, finished = self._timing, self.job.lifecycle.finished_work
        if self._advances_elsewhere and not assessment.frozen:
            return thresholds.Thresholds()
        if assessment.condition is Condition.WORKING:
            return thresholds.for_busy_job(assessment, timing, expects_progress=self._has_begun, finished=finished)
        if assessment.condition is Condition.WAITING_FOR_NODE:
            peers = replace(self._peers, node_gone=False) if finished else self._peers
            if (limits := thresholds.for_waiting_node(assessment, timing, peers)) is not None:
                return limits
        return thresholds.for_idle_job(assessment, timing, begun=self._has_begun, finished=finished)

    def _work_would_resolve(self) -> bool:
        """True if an incident is open that is not itself about too much work without a step."""
        known = self.store.get(KEY)
        return bool(known and not known.resolved and known.details.get("condition") != Condition.WORKING)

    def _judge_by_log(self) -> None:
        others_failing = any(i.failing and i.key != KEY for i in self.job.incidents)
        if self._progress_is_lost or others_failing or self._gpus.use.may_compute:
            self._excuse()
            return
        limits = thresholds.for_unseen_job(self._timing, self.job.lifecycle)
        if self._timing.reports and (severity := limits.severity(self._quiet)):
            self._report(message.describe_unseen(self._silence(self._quiet), severity), limits)
            self._set_stalled_since(self._quiet_since if severity is Severity.CRITICAL else None)

    def _silence(self, seconds: float) -> message.Silence:
        return message.Silence(seconds, self.job.progress.step, self._timing.step_seconds)

    def _report(self, incident: Incident, limits: thresholds.Thresholds) -> None:
        """An open incident's words change only when more is known: a dying job's stacks are not the cause."""
        if incident.severity is Severity.WARNING and limits.critical < inf:
            incident = replace(incident, notify=False)  # the wait either ends by itself or becomes critical
        known = self.store.get(KEY)
        if known and known.resolved and (known.kind, known.rank) != (incident.kind, incident.rank):
            self.store.retire(KEY)
        if known is None or known.resolved or _weight(incident) > _weight(known):
            self.store.reword(KEY, incident)

    def _set_stalled_since(self, since: float | None) -> None:
        """`--stop-after` counts from this time. None holds the stop back, while the job is paused or stirs again."""
        known = self.store.get(KEY)
        if known and known.failing and known.details.get("stalled_since") != since:
            self.store.put(KEY, replace(known, details=known.details | {"stalled_since": since}))


def _on_waiting(peers: PeerFacts) -> tuple[bool, ...]:
    """The facts that decide how long a node may wait for the others."""
    return peers.working, peers.node_gone, peers.all_waiting


def _weight(incident: Incident) -> tuple[bool, ...]:
    worth_a_message = incident.notify is not False
    return incident.failing, worth_a_message, incident.role is Role.CAUSE, incident.kind is Kind.DATALOADER_STALL
