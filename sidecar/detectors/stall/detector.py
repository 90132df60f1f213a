"""`dataloader_stall` and `hang`: the job makes no progress, and its processes show no good reason."""

import re
from math import inf

from sidecar.detectors.base import Context, Detector
from sidecar.detectors.stall import patience, wording
from sidecar.detectors.stall.activity import Activity, GpuUse
from sidecar.detectors.stall.blame import Finding, is_excused
from sidecar.detectors.stall.cast import Cast
from sidecar.detectors.stall.looks import FIRST_LOOK, MAX_SPACING_UNDECIDED, Looks
from sidecar.detectors.stall.pace import Pace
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
        self._knowledge = context.rules.frames
        self._pace = Pace(context.stall_after)
        self._activity = Activity(self._knowledge, self.job.now)
        self._gpus = GpuUse()
        self._looks = Looks(self.job.now)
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
            self._pace.reports = 2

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
                self._looks.note_gpus(self._gpus)
            case Inspection() if self._looks.awaited:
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
                self._looks = Looks(self._quiet_since)

    def wants_inspection(self) -> bool:
        return self._inspecting and self._looks.ask(self.job.now, suspicious=self._is_suspicious())

    def _keep_time(self) -> None:
        if self._clock is None or self.job.now - self._clock > SUSPENSION_SECONDS:
            self._excuse()
        self._clock = self.job.now

    def _excuse(self) -> None:
        """The silence so far is not the job's fault, and teaches nothing about its pace."""
        self._quiet_since, self._watched_throughout, self._looks = self.job.now, False, Looks(self.job.now)

    @property
    def _quiet(self) -> float:
        return self.job.now - self._quiet_since

    @property
    def _progress_is_lost(self) -> bool:
        return self.job.sources_up.get(self._progress_source) is False

    @property
    def _expects_progress(self) -> bool:
        return self._pace.established and not self._progress_is_lost

    def _advance(self, step: Step, steps: int) -> None:
        job, pace = self.job, self._pace
        if job.catching_up:
            if steps:
                pace.note_steps(steps, None)
            return
        if self._may_be_late(step) or self._bar_only_caught_up(step, steps):
            return
        self._step_before_silence = step
        if self._watched_throughout:
            pace.silences.add(job.now, self._quiet)
            if self._has_processes:
                self._note_pause(self._surely_idle_since, job.now)
        if steps:
            pace.note_steps(steps, self._quiet if self._watched_throughout else None)
        piped = step.origin.source in ("stdout", "stderr", "output")
        self._progress_source = "metrics" if step.late else step.origin.source if piped else "logs"
        self._quiet_since, self._watched_throughout, self._looks = job.now, True, Looks(job.now)
        self._late_steps_at, self._gpus = None, self._gpus.at_progress()
        self.store.resolve(KEY)

    def _may_be_late(self, step: Step) -> bool:
        """A stuck job's metrics writer still flushes the steps from before, so one such burst proves nothing."""
        stuck = self._looks.stuck
        if not (step.late and stuck and stuck.frozen and self.store.is_open(KEY)):
            return False
        if self._late_steps_at is None:
            self._late_steps_at = self.job.now
            self._looks.look_within(self.job.now, 0)
        return self.job.now - self._late_steps_at < FLUSH_SECONDS

    def _bar_only_caught_up(self, step: Step, steps: int) -> bool:
        """A stuck job's bar goes on to show the steps from before. A new step would have changed its rate."""
        if self._quiet < CATCH_UP_SECONDS or self._pace.usual_gap >= CATCH_UP_SECONDS:
            return False
        before, self._step_before_silence = self._step_before_silence, None
        rate = (before and before.bar_rate) or 0
        return rate == step.bar_rate and 0 < steps <= rate * FLUSH_SECONDS

    def _note_pause(self, began: float, ended: float) -> None:
        """The job has come back from what the sweeps took for idling, unless the looks found it at work."""
        looks = self._looks
        if looks.stuck:
            self._pace.note_pause(self.job.now, ended - looks.since, looks.stuck.kind)
        elif not (looks.finding and looks.taken_at > began):
            self._pace.note_pause(self.job.now, ended - began, None)

    def _sweep(self, sweep: ProcessSweep) -> None:
        activity, stuck = self._activity, self._looks.stuck
        self._has_processes = True
        self._stopped = bool(sweep.processes) and sweep.processes[0].state is ProcessState.STOPPED
        was_busy, idle_from = activity.busy, self._surely_idle_since
        activity.sweep(sweep, self._gpus, self.job.now)
        if was_busy or not activity.busy:
            return
        if self.store.is_open(KEY):
            self._looks.look_within(self.job.now, RECOVERY_SECONDS)
        elif not stuck:
            if self._watched_throughout or not self._pace.reports:
                self._note_pause(idle_from, activity.idle_since)
        elif not stuck.frozen and not self._expects_progress:  # work is the only progress that this job shows
            self._excuse()
            self._note_pause(idle_from, activity.idle_since)

    @property
    def _surely_idle_since(self) -> float:
        return max(self._quiet_since, self._activity.worked_until)

    @property
    def _first_look_after(self) -> float:
        return FIRST_LOOK * self._pace.limit(frozen=True)

    def _is_idle(self) -> bool:
        since = max(self._quiet_since, self._activity.idle_since)
        return not self._activity.busy and self.job.now - since >= self._first_look_after

    def _is_suspicious(self) -> bool:
        overdue = (
            self._gpus.spin_is_telling or self._pace.stall_after or self._quiet >= GAP_FACTOR * self._pace.usual_gap
        )
        if self._activity.busy:
            return bool(overdue) and self._quiet >= self._first_look_after
        return self._is_idle()

    def _has_gone_quiet(self) -> bool:
        """Since the last look, work has given way to idling or spinning. That must not wait for a distant next one."""
        looks = self._looks
        if looks.awaited or not looks.taken_at or looks.stuck:
            return False
        began_to_spin = self._gpus.spin_is_telling and not looks.saw_spin
        rested = self.job.now - looks.taken_at >= MAX_SPACING_UNDECIDED
        return (began_to_spin and rested) or (self._is_idle() and looks.taken_at < self._activity.worked_until)

    def _inspect(self, inspection: Inspection) -> None:
        job, looks, limit = self.job, self._looks, self._pace.limit(frozen=True)
        cast = Cast(inspection, self._knowledge, job.now)
        if not cast.actors or is_excused(cast, prompting=bool(_PROMPT.search(self._tail))):
            self._excuse()
            self._looks.put_off(job.now, limit)
            return
        stuck, stuck_since = looks.stuck, looks.since
        finding = looks.add(cast, self._gpus, self._activity, limit=limit, strict=not self._expects_progress)
        if finding is None:
            return
        if stuck and not finding.stuck:
            self._pace.note_pause(job.now, looks.since - stuck_since, stuck.kind)
        self._judge(finding)

    def _judge(self, finding: Finding) -> None:
        job, looks = self.job, self._looks
        seconds = job.now - looks.since if finding.stuck or finding.still else self._quiet
        limits = patience.with_finding(
            finding, self._pace, expected=self._expects_progress, finished=self.job.lifecycle.reached_last_step
        )
        known = self.store.get(KEY)
        failing = bool(known and known.failing)
        at_work = self._activity.busy and not finding.stuck
        soon = inf if at_work else max(MAX_SPACING_UNDECIDED, self._first_look_after)
        if self._late_steps_at is not None and not (finding.stuck and finding.frozen):
            self.store.resolve(KEY)
        elif not finding.stuck and known and not known.resolved and (failing or not self._expects_progress):
            soon = RECOVERY_SECONDS
            if job.now - looks.since >= RECOVERY_SECONDS and not self.job.lifecycle.told_to_stop:
                self.store.resolve(KEY)
        elif severity := limits.severity(seconds):
            silence = self._silence(self._quiet if self._pace.reports else seconds)
            self._report(wording.describe(finding, silence, severity))
            soon = inf if severity is Severity.CRITICAL and self._expects_progress else soon
        looks.look_within(job.now, min(soon, limits.remaining(seconds)))

    def _judge_by_log(self) -> None:
        others_failing = any(i.failing and i.key != KEY for i in self.job.incidents)
        if self._progress_is_lost or others_failing or self._gpus.working:
            self._excuse()
            return
        limits = patience.without_processes(
            self._pace, expected=self._pace.established, finished=self.job.lifecycle.reached_last_step
        )
        if self._pace.reports and (severity := limits.severity(self._quiet)):
            self._report(wording.describe_unseen(self._silence(self._quiet), severity))

    def _silence(self, seconds: float) -> wording.Silence:
        return wording.Silence(seconds, self.job.progress.step, self._pace.step_seconds)

    def _report(self, incident: Incident) -> None:
        """An open incident's words change only when more is known: a dying job's stacks are not the cause."""
        known = self.store.get(KEY)
        if known and known.resolved and (known.kind, known.rank) != (incident.kind, incident.rank):
            self.store.retire(KEY)
        if known is None or known.resolved or _weight(incident) > _weight(known):
            self.store.reword(KEY, incident)


def _weight(incident: Incident) -> tuple[bool, ...]:
    return incident.severity is Severity.CRITICAL, incident.role is Role.CAUSE, incident.kind is Kind.DATALOADER_STALL
