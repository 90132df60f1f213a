"""`dataloader_stall` and `hang`: the job makes no progress, and its processes show no good reason."""

import re
from math import inf

from sidecar.detectors.bars import bar_rate
from sidecar.detectors.base import Detector, Run
from sidecar.detectors.stall import patience, wording
from sidecar.detectors.stall.activity import Activity, GpuUse
from sidecar.detectors.stall.blame import Finding, is_excused
from sidecar.detectors.stall.cast import Cast
from sidecar.detectors.stall.looks import FIRST_LOOK, MAX_SPACING_UNDECIDED, Looks
from sidecar.detectors.stall.pace import Pace
from sidecar.model import Incident, Kind, Role, Severity
from sidecar.observations import Advance, JobExit, LogChunk, LogGap, Observation, OutputBlocked, Reading, SignalSeen
from sidecar.observations.hardware import GpuSweep
from sidecar.observations.processes import Inspection, ProcessState, ProcessSweep
from sidecar.rules.frames import built_in_frames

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
ENDING_SIGNALS = frozenset({1, 2, 3, 15})

_PROMPT = re.compile(rb"\n[^\r\n]*(?:[:?>)] ?|\] )\Z")


class LivenessDetector(Detector):
    wants = (Advance, Reading, LogChunk, LogGap, OutputBlocked, ProcessSweep, GpuSweep, Inspection, SignalSeen, JobExit)

    def __init__(self, run: Run) -> None:
        super().__init__(run)
        if not run.live:
            return
        self._knowledge = built_in_frames()
        self._pace = Pace(run.stall_after)
        self._activity = Activity(self._knowledge, run.now)
        self._gpus = GpuUse()
        self._looks = Looks(run.now)
        self._clock: float | None = None
        self._quiet_since = run.now
        self._watched_throughout = False
        self._has_processes = self._stopped = self._output_blocked = self._told_to_end = False
        self._reading: Reading | None = None
        self._reading_before_silence: Reading | None = None
        self._progress_source = ""
        self._late_steps_at: float | None = None
        self._tail = b"\n"

    def observe(self, observation: Observation) -> None:
        if not self.run.live or (self.run.exit and not isinstance(observation, JobExit)):
            return
        self._keep_time()
        match observation:
            case Reading():
                self._reading = observation
            case LogChunk():
                self._tail = (self._tail + observation.data[-TAIL_BYTES:])[-TAIL_BYTES:]
            case Advance():
                self._advance(observation)
            case ProcessSweep():
                self._sweep(observation)
            case GpuSweep():
                self._gpus = self._gpus.replaced_by(observation.gpus)
                self._looks.note_gpus(self._gpus)
            case Inspection() if self._looks.awaited:
                self._inspect(observation)
            case LogGap():
                self._excuse()
            case OutputBlocked():
                self._output_blocked = observation.blocked
                self._excuse()
            case SignalSeen():
                self._told_to_end |= observation.number in ENDING_SIGNALS
            # Some frameworks exit 0 when they are told to stop, which is no recovery.
            case JobExit(code=0, stopped_by_us=False) if not self._told_to_end:
                self.run.ledger.resolve(KEY)

    def tick(self) -> None:
        run = self.run
        if not run.live or run.exit:
            return
        self._keep_time()
        if run.catching_up or self._output_blocked or self._stopped:
            self._excuse()
        elif not self._has_processes or run.sources_up.get("processes") is False:
            self._judge_by_log()
        else:
            if self._has_gone_quiet():
                self._looks = Looks(self._quiet_since)
            run.inspections_wanted += self._looks.ask(run.now, suspicious=self._is_suspicious())

    def _keep_time(self) -> None:
        if self._clock is None:
            self._pace.reports = 2 * bool(self.run.tracker.steps_total)  # an earlier monitor saw it advance
        if self._clock is None or self.run.now - self._clock > SUSPENSION_SECONDS:
            self._excuse()
        self._clock = self.run.now

    def _excuse(self) -> None:
        """The silence so far is not the job's fault, and teaches nothing about its pace."""
        self._quiet_since, self._watched_throughout, self._looks = self.run.now, False, Looks(self.run.now)

    @property
    def _quiet(self) -> float:
        return self.run.now - self._quiet_since

    @property
    def _from_file(self) -> bool:
        return bool(self._reading and self._reading.from_file)

    @property
    def _progress_is_lost(self) -> bool:
        return self.run.sources_up.get(self._progress_source) is False

    @property
    def _expects_progress(self) -> bool:
        return self._pace.established and not self._progress_is_lost

    @property
    def _finished(self) -> bool:
        progress = self.run.tracker.progress
        return bool(progress.total_steps and (progress.step or 0) >= progress.total_steps)

    def _advance(self, advance: Advance) -> None:
        run, pace = self.run, self._pace
        if run.catching_up:
            if advance.steps:
                pace.note_steps(advance.steps, None)
            return
        if self._may_be_late() or self._bar_only_caught_up(advance):
            return
        self._reading_before_silence = self._reading
        if self._watched_throughout:
            pace.silences.add(run.now, self._quiet)
            if self._has_processes:
                self._note_pause(self._surely_idle_since, run.now)
        if advance.steps:
            pace.note_steps(advance.steps, self._quiet if self._watched_throughout else None)
        piped = advance.source in ("stdout", "stderr", "output")
        self._progress_source = "metrics" if self._from_file else advance.source if piped else "logs"
        self._quiet_since, self._watched_throughout, self._looks = run.now, True, Looks(run.now)
        self._told_to_end, self._late_steps_at, self._gpus = False, None, self._gpus.at_progress()
        run.ledger.resolve(KEY)

    def _may_be_late(self) -> bool:
        """A stuck job's metrics writer still flushes the steps from before, so one such burst proves nothing."""
        stuck = self._looks.stuck
        if not (self._from_file and stuck and stuck.frozen and self.run.ledger.is_open(KEY)):
            return False
        if self._late_steps_at is None:
            self._late_steps_at = self.run.now
            self._looks.look_within(self.run.now, 0)
        return self.run.now - self._late_steps_at < FLUSH_SECONDS

    def _bar_only_caught_up(self, advance: Advance) -> bool:
        """A stuck job's bar goes on to show the steps from before. A new step would have changed its rate."""
        if self._quiet < CATCH_UP_SECONDS or self._pace.usual_gap >= CATCH_UP_SECONDS:
            return False
        before, self._reading_before_silence = self._reading_before_silence, None
        rate = bar_rate(before) or 0
        return rate == bar_rate(self._reading) and 0 < advance.steps <= rate * FLUSH_SECONDS

    def _note_pause(self, began: float, ended: float) -> None:
        """The job has come back from what the sweeps took for idling, unless the looks found it at work."""
        looks = self._looks
        if looks.stuck:
            self._pace.note_pause(self.run.now, ended - looks.since, looks.stuck.kind)
        elif not (looks.finding and looks.taken_at > began):
            self._pace.note_pause(self.run.now, ended - began, None)

    def _sweep(self, sweep: ProcessSweep) -> None:
        activity, stuck = self._activity, self._looks.stuck
        self._has_processes = True
        self._stopped = bool(sweep.processes) and sweep.processes[0].state is ProcessState.STOPPED
        was_busy, idle_from = activity.busy, self._surely_idle_since
        activity.sweep(sweep, self._gpus, self.run.now)
        if was_busy or not activity.busy:
            return
        if self.run.ledger.is_open(KEY):
            self._looks.look_within(self.run.now, RECOVERY_SECONDS)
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
        return not self._activity.busy and self.run.now - since >= self._first_look_after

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
        rested = self.run.now - looks.taken_at >= MAX_SPACING_UNDECIDED
        return (began_to_spin and rested) or (self._is_idle() and looks.taken_at < self._activity.worked_until)

    def _inspect(self, inspection: Inspection) -> None:
        run, looks, limit = self.run, self._looks, self._pace.limit(frozen=True)
        cast = Cast(inspection, self._knowledge, run.now)
        if not cast.actors or is_excused(cast, prompting=bool(_PROMPT.search(self._tail))):
            self._excuse()
            self._looks.put_off(run.now, limit)
            return
        stuck, stuck_since = looks.stuck, looks.since
        finding = looks.add(cast, self._gpus, self._activity, limit=limit, strict=not self._expects_progress)
        if finding is None:
            return
        if stuck and not finding.stuck:
            self._pace.note_pause(run.now, looks.since - stuck_since, stuck.kind)
        self._judge(finding)

    def _judge(self, finding: Finding) -> None:
        run, looks = self.run, self._looks
        seconds = run.now - looks.since if finding.stuck or finding.still else self._quiet
        limits = patience.with_finding(finding, self._pace, expected=self._expects_progress, finished=self._finished)
        known = run.ledger.get(KEY)
        failing = bool(known and known.failing)
        at_work = self._activity.busy and not finding.stuck
        soon = inf if at_work else max(MAX_SPACING_UNDECIDED, self._first_look_after)
        if self._late_steps_at is not None and not (finding.stuck and finding.frozen):
            run.ledger.resolve(KEY)
        elif not finding.stuck and known and not known.resolved and (failing or not self._expects_progress):
            soon = RECOVERY_SECONDS
            if run.now - looks.since >= RECOVERY_SECONDS and not self._told_to_end:
                run.ledger.resolve(KEY)
        elif severity := limits.severity(seconds):
            silence = self._silence(self._quiet if self._pace.reports else seconds)
            self._report(wording.describe(finding, silence, severity))
            soon = inf if severity is Severity.CRITICAL and self._expects_progress else soon
        looks.look_within(run.now, min(soon, limits.remaining(seconds)))

    def _judge_by_log(self) -> None:
        others_failing = any(i.failing and i.key != KEY for i in self.run.ledger.incidents())
        if self._progress_is_lost or others_failing or self._gpus.working:
            self._excuse()
            return
        limits = patience.without_processes(self._pace, expected=self._pace.established, finished=self._finished)
        if self._pace.reports and (severity := limits.severity(self._quiet)):
            self._report(wording.describe_unseen(self._silence(self._quiet), severity))

    def _silence(self, seconds: float) -> wording.Silence:
        return wording.Silence(seconds, self.run.tracker.progress.step, self._pace.step_seconds)

    def _report(self, incident: Incident) -> None:
        """An open incident's words change only when more is known: a dying job's stacks are not the cause."""
        ledger = self.run.ledger
        known = ledger.get(KEY)
        if known and known.resolved and (known.kind, known.rank) != (incident.kind, incident.rank):
            ledger.retire(KEY)
            known = None
        if known is None or known.resolved:
            ledger.open(KEY, incident)
        elif _weight(incident) <= _weight(known):
            return
        wording.reword(ledger, KEY, incident)


def _weight(incident: Incident) -> tuple[bool, ...]:
    return incident.severity is Severity.CRITICAL, incident.role is Role.CAUSE, incident.kind is Kind.DATALOADER_STALL
