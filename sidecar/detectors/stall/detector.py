"""`dataloader_stall` and `hang`: the job makes no progress, and its processes show no good reason."""

import re
from math import inf

from sidecar.detectors.base import Context, Detector
from sidecar.detectors.stall import message, thresholds
from sidecar.detectors.stall.activity import Activity, GpuUse
from sidecar.detectors.stall.classify import Assessment, is_excused
from sidecar.detectors.stall.inspection_schedule import FIRST_INSPECTION, MAX_SPACING_UNDECIDED, InspectionSchedule
from sidecar.detectors.stall.process_roles import ProcessRoles
from sidecar.detectors.stall.step_timing import StepTiming
from sidecar.job.steps import Step
from sidecar.model import Incident, Kind, Role, Severity
from sidecar.observations import JobExit, LogChunk, LogGap, Observation, OutputBlocked
from sidecar.observations.hardware import GpuSweep
from sidecar.observations.processes import Inspection, ProcessState, ProcessSweep

KEY = "liveness:stall"
SUSPENSION_SECONDS = 15.0
"""Ticks come every second, so after a gap like this it was the machine or the monitor that stood still."""
GAP_FACTOR = 1.5
RECOVERY_SECONDS = 15.0
"""Work that lasts this long is a job that has come back, not one that is cleaning up on its way out."""
FLUSH_SECONDS = 3.0
CATCH_UP_SECONDS = 8.0
"""tqdm redraws a bar that has stood still for 10 s or more."""
TAIL_BYTES = 200

_PROMPT = re.compile(rb"\n[^\r\n]*(?:[:?>)] ?|\] )\Z")


class StallDetector(Detector):
    """Watches the time since the last progress, and has the job inspected when that grows long.

    Cheap sweeps of the processes say whether the job is idle. Two inspections in a row say what it is waiting for,
    and that decides how long the silence may last before it is an incident.
    """

    wants = (Step, LogChunk, LogGap, OutputBlocked, ProcessSweep, GpuSweep, Inspection, JobExit)
    needs_clock = True

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self._frames = context.rules.frames
        self._timing = StepTiming(context.stall_after)
        self._activity = Activity(self._frames, self.job.now)
        self._gpus = GpuUse()
        self._schedule = InspectionSchedule(self.job.now)
        self._clock: float | None = None
        self._quiet_since = self.job.now
        self._watched_throughout = False
        self._has_processes = self._stopped = False
        self._inspecting = False
        self._step_before_silence: Step | None = None
        self._progress_source = ""
        self._late_steps_at: float | None = None
        self._tail = b"\n"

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
            case Step(gained=int(steps)):
                self._advance(observation, steps)
            case ProcessSweep():
                self._sweep(observation)
            case GpuSweep():
                self._gpus = self._gpus.replaced_by(observation.gpus)
                self._schedule.note_gpus(self._gpus)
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

    def _keep_time(self) -> None:
        if self._clock is None or self.job.now - self._clock > SUSPENSION_SECONDS:
            self._excuse()
        self._clock = self.job.now

    def _excuse(self) -> None:
        """The silence so far is not the job's fault, and teaches nothing about its pace."""
        self._quiet_since, self._watched_throughout, self._schedule = (
            self.job.now,
            False,
            InspectionSchedule(self.job.now),
        )

    @property
    def _quiet(self) -> float:
        return self.job.now - self._quiet_since

    @property
    def _progress_is_lost(self) -> bool:
        return self.job.sources_up.get(self._progress_source) is False

    @property
    def _expects_progress(self) -> bool:
        return self._timing.established and not self._progress_is_lost

    def _advance(self, step: Step, steps: int) -> None:
        job, timing = self.job, self._timing
        if job.catching_up:
            if steps:
                timing.note_steps(steps, None)
            return
        if self._may_be_late(step) or self._bar_only_caught_up(step, steps):
            return
        self._step_before_silence = step
        if self._watched_throughout:
            timing.silences.add(job.now, self._quiet)
            if self._has_processes:
                self._note_pause(self._surely_idle_since, job.now)
        if steps:
            timing.note_steps(steps, self._quiet if self._watched_throughout else None)
        piped = step.origin.source in ("stdout", "stderr", "output")
        self._progress_source = "metrics" if step.late else step.origin.source if piped else "logs"
        self._quiet_since, self._watched_throughout, self._schedule = job.now, True, InspectionSchedule(job.now)
        self._late_steps_at, self._gpus = None, self._gpus.at_progress()
        self.store.resolve(KEY)

    def _may_be_late(self, step: Step) -> bool:
        """A stuck job's metrics writer still flushes the steps from before, so one such burst proves nothing."""
        stuck = self._schedule.stuck
        if not (step.late and stuck and stuck.frozen and self.store.is_open(KEY)):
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
        """The job has come back from what the sweeps took for idling, unless the looks found it at work."""
        schedule = self._schedule
        if schedule.stuck:
            self._timing.note_pause(self.job.now, ended - schedule.since, schedule.stuck.kind)
        elif not (schedule.assessment and schedule.taken_at > began):
            self._timing.note_pause(self.job.now, ended - began, None)

    def _sweep(self, sweep: ProcessSweep) -> None:
        activity, stuck = self._activity, self._schedule.stuck
        self._has_processes = True
        self._stopped = bool(sweep.processes) and sweep.processes[0].state is ProcessState.STOPPED
        was_busy, idle_from = activity.busy, self._surely_idle_since
        activity.sweep(sweep, self._gpus, self.job.now)
        if was_busy or not activity.busy:
            return
        if self.store.is_open(KEY):
            self._schedule.inspect_within(self.job.now, RECOVERY_SECONDS)
        elif not stuck:
            if self._watched_throughout or not self._timing.reports:
                self._note_pause(idle_from, activity.idle_since)
        elif not stuck.frozen and not self._expects_progress:  # work is the only progress that this job shows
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
            self._gpus.spin_is_telling or self._timing.stall_after or self._quiet >= GAP_FACTOR * self._timing.usual_gap
        )
        if self._activity.busy:
            return bool(overdue) and self._quiet >= self._first_inspection_after
        return self._is_idle()

    def _has_gone_quiet(self) -> bool:
        """Since the last look, work has given way to idling or spinning. That must not wait for a distant next one."""
        schedule = self._schedule
        if schedule.awaited or not schedule.taken_at or schedule.stuck:
            return False
        began_to_spin = self._gpus.spin_is_telling and not schedule.saw_spin
        rested = self.job.now - schedule.taken_at >= MAX_SPACING_UNDECIDED
        return (began_to_spin and rested) or (self._is_idle() and schedule.taken_at < self._activity.worked_until)

    def _inspect(self, inspection: Inspection) -> None:
        job, schedule, limit = self.job, self._schedule, self._timing.limit(frozen=True)
        roles = ProcessRoles(inspection, self._frames, job.now)
        if not roles.processes or is_excused(roles, prompting=bool(_PROMPT.search(self._tail))):
            self._excuse()
            self._schedule.put_off(job.now, limit)
            return
        stuck, stuck_since = schedule.stuck, schedule.since
        assessment = schedule.add(roles, self._gpus, self._activity, limit=limit, strict=not self._expects_progress)
        if assessment is None:
            return
        if stuck and not assessment.stuck:
            self._timing.note_pause(job.now, schedule.since - stuck_since, stuck.kind)
        self._judge(assessment)

    def _judge(self, assessment: Assessment) -> None:
        job, schedule = self.job, self._schedule
        seconds = job.now - schedule.since if assessment.stuck or assessment.still else self._quiet
        limits = thresholds.with_assessment(
            assessment, self._timing, expected=self._expects_progress, finished=self.job.lifecycle.reached_last_step
        )
        known = self.store.get(KEY)
        failing = bool(known and known.failing)
        at_work = self._activity.busy and not assessment.stuck
        soon = inf if at_work else max(MAX_SPACING_UNDECIDED, self._first_inspection_after)
        if self._late_steps_at is not None and not (assessment.stuck and assessment.frozen):
            self.store.resolve(KEY)
        elif not assessment.stuck and known and not known.resolved and (failing or not self._expects_progress):
            soon = RECOVERY_SECONDS
            if job.now - schedule.since >= RECOVERY_SECONDS and not self.job.lifecycle.told_to_stop:
                self.store.resolve(KEY)
        elif severity := limits.severity(seconds):
            silence = self._silence(self._quiet if self._timing.reports else seconds)
            self._report(message.describe(assessment, silence, severity))
            soon = inf if severity is Severity.CRITICAL and self._expects_progress else soon
        schedule.inspect_within(job.now, min(soon, limits.remaining(seconds)))

    def _judge_by_log(self) -> None:
        others_failing = any(i.failing and i.key != KEY for i in self.job.incidents)
        if self._progress_is_lost or others_failing or self._gpus.working:
            self._excuse()
            return
        limits = thresholds.without_processes(
            self._timing, expected=self._timing.established, finished=self.job.lifecycle.reached_last_step
        )
        if self._timing.reports and (severity := limits.severity(self._quiet)):
            self._report(message.describe_unseen(self._silence(self._quiet), severity))

    def _silence(self, seconds: float) -> message.Silence:
        return message.Silence(seconds, self.job.progress.step, self._timing.step_seconds)

    def _report(self, incident: Incident) -> None:
        """An open incident's words change only when more is known: a dying job's stacks are not the cause."""
        known = self.store.get(KEY)
        if known and known.resolved and (known.kind, known.rank) != (incident.kind, incident.rank):
            self.store.retire(KEY)
        if known is None or known.resolved or _weight(incident) > _weight(known):
            self.store.reword(KEY, incident)


def _weight(incident: Incident) -> tuple[bool, ...]:
    return incident.severity is Severity.CRITICAL, incident.role is Role.CAUSE, incident.kind is Kind.DATALOADER_STALL
