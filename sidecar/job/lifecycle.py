"""Whether the job has finished its work, has been told to stop, or has ended."""

from collections import deque
from enum import Enum, auto

from msgspec import Struct
from msgspec.structs import replace

from sidecar.job.steps import Count, Step
from sidecar.observations import SIGNAL_BASE, JobExit, LogEnd, Observation, SignalSeen, StopBegan
from sidecar.observations.errors import Finding, Milestone
from sidecar.observations.processes import ProgramExit

# Linux's numbers. Schedulers warn of a time limit or a preemption with the last three.
STOP_SIGNALS = {
    1: "SIGHUP",
    2: "SIGINT (Ctrl-C)",
    3: "SIGQUIT",
    15: "SIGTERM",
    10: "SIGUSR1",
    12: "SIGUSR2",
    24: "SIGXCPU",
}
IGNORED_AFTER_STEPS, IGNORED_AFTER_SECONDS = 10, 2
"""A job that trains on for this long after a signal is not going down because of it."""
SIGNAL_MEMORY_SECONDS = 900
WIND_DOWN_SECONDS = 3600
"""A job may finish its epoch and save before it obeys."""
LATE_OUTPUT_SECONDS = 5
"""A program's last steps can be read this long after its end was seen."""
MAX_PROGRAM_EXITS = 64


class Work(Enum):
    """What the job's own counts of steps and epochs say."""

    UNKNOWN = auto()
    REMAINS = auto()
    EPOCH_DONE = auto()
    """An epoch's or a trial's steps are done, and nothing says how many more of them follow."""
    DONE = auto()


class Lifecycle(Struct, frozen=True, kw_only=True):
    """Where the job stands between its start and its end. It is replaced on each change, so a copy can be kept."""

    work: Work = Work.UNKNOWN
    announced_completion: bool = False
    """The log says that the work is complete or was stopped early on purpose, and no step has followed."""
    printed_since_step: bool = False
    stop_signal: int | None = None
    """A request to stop came from outside, and the job has not trained on since, or has since ended early."""
    stopping_for: int | None = None
    """The id of the incident for which `--stop-on` is ending the job. What the job prints now is our doing."""
    exit: JobExit | None = None
    trainer_exit: ProgramExit | None = None
    """How the trainer ended, if a shell stands round it and the kernel tells."""

    @property
    def reached_last_step(self) -> bool:
        return self.work is Work.DONE

    @property
    def finished_work(self) -> bool:
        return self.work is Work.DONE or self.announced_completion

    @property
    def may_have_finished(self) -> bool:
        return self.finished_work or self.work is Work.EPOCH_DONE

    @property
    def work_remains(self) -> bool:
        return self.work is Work.REMAINS and not self.announced_completion

    @property
    def told_to_stop(self) -> bool:
        """The request was seen on its way to the job, or shows in the exit status."""
        code = self.exit.code if self.exit else None
        return self.stop_signal is not None or (code is not None and code - SIGNAL_BASE in STOP_SIGNALS)


class LifecycleTracker:
    """Keeps `current` up to date from the steps, the log's milestones, signals and exits."""

    def __init__(self, *, live: bool) -> None:
        self.current = Lifecycle()
        self._live = live
        self._last_step: Step | None = None
        self._last_step_at = 0.0
        self._gains: deque[int] = deque(maxlen=2)
        self._first_epoch: float | None = None
        self._is_trial = False
        self._signal: int | None = None
        self._signalled_at = 0.0
        self._steps_since_signal = 0
        self._program_exits: deque[tuple[float, ProgramExit]] = deque(maxlen=MAX_PROGRAM_EXITS)

    def note(self, observation: Observation, now: float) -> None:
        state = self.current
        match observation:
            case Milestone(means="completed") | Finding(exit_code=0):
                self.current = replace(state, announced_completion=True)
            case Milestone(means="paused") if self._is_past_last_step(observation):
                self.current = replace(state, printed_since_step=True)
            case LogEnd() if not self._live:  # the next saved log may be another node's
                self.current = replace(state, announced_completion=False, stop_signal=None)
            case SignalSeen(number=number) if number in STOP_SIGNALS and state.stopping_for is None:
                self.current = replace(state, stop_signal=number)
                self._signal, self._signalled_at, self._steps_since_signal = number, now, 0
            case StopBegan():
                self.current = replace(state, stopping_for=observation.incident_id)
            case ProgramExit():
                self._program_exits.append((now, observation))
                self.current = replace(state, trainer_exit=self._trainer_exit())
            case JobExit():
                self.current = replace(state, exit=observation)
                if observation.code == 0:
                    self._judge_signal_at_clean_exit(now)

    def note_step(self, step: Step, count: Count, now: float) -> None:
        if step.gained:
            self._gains.append(step.gained // step.shown)
        if step.training and (work := self._work(count)) is not self.current.work:
            self.current = replace(self.current, work=work)
        if step.gained is None:
            return
        self._last_step = step
        if step.training:
            self._last_step_at = now
        state = self.current
        if state.announced_completion or state.printed_since_step or state.trainer_exit:
            trainer_exit = self._trainer_exit()
            self.current = replace(
                state, announced_completion=False, printed_since_step=False, trainer_exit=trainer_exit
            )
        if state.stop_signal:
            self._steps_since_signal += step.gained
            long_after = not self._live or now - self._signalled_at >= IGNORED_AFTER_SECONDS
            if self._steps_since_signal >= IGNORED_AFTER_STEPS and long_after:
                self.current = replace(self.current, stop_signal=None)

    def begin_attempt(self, *, is_trial: bool) -> None:
        self._gains.clear()
        self._first_epoch, self._is_trial = None, is_trial
        self.current = replace(self.current, work=Work.UNKNOWN, announced_completion=False)

    def tick(self, now: float) -> None:
        if self.current.stop_signal and now - self._signalled_at > SIGNAL_MEMORY_SECONDS:
            self.current = replace(self.current, stop_signal=None)

    def _work(self, count: Count) -> Work:
        epochs_remain = None
        if count.epoch is not None:
            self._first_epoch = count.epoch if self._first_epoch is None else min(self._first_epoch, count.epoch)
            if count.total_epochs is not None:
                epochs_remain = count.epoch < (count.total_epochs - 1 if self._first_epoch == 0 else count.total_epochs)
        steps_left = count.total_steps - count.step if count.total_steps and count.step is not None else None
        # Steps that ran on through a change of epoch count the whole job.
        whole_job = not count.restarts and (count.epoch != self._first_epoch or count.epoch is None)
        if epochs_remain and not (whole_job and steps_left is not None):
            return Work.REMAINS
        if steps_left is None:
            return Work.UNKNOWN
        if steps_left <= 0:
            return Work.DONE if (whole_job or epochs_remain is False) and not self._is_trial else Work.EPOCH_DONE
        # A job that prints every tenth step, or counts from 0, never shows its last one.
        return Work.REMAINS if steps_left > min(self._gains, default=1) else Work.UNKNOWN

    def _is_past_last_step(self, paused: Milestone) -> bool:
        last = self._last_step.printed if self._last_step else None
        return last is None or paused.source != last.source or paused.line > (last.line or 0) + 1

    def _trainer_exit(self) -> ProgramExit | None:
        """The trainer is the program that did the most work, of those that lived until the last step."""
        exits = [ended for at, ended in self._program_exits if at >= self._last_step_at - LATE_OUTPUT_SECONDS]
        return max(exits, key=lambda ended: ended.cpu_seconds, default=None)

    def _judge_signal_at_clean_exit(self, now: float) -> None:
        """A job that did all its work was not stopped. One that ends early soon after a request was."""
        if self.current.work is Work.DONE:
            self.current = replace(self.current, stop_signal=None)
        elif self.current.work is Work.REMAINS and self._signal and now - self._signalled_at <= WIND_DOWN_SECONDS:
            self.current = replace(self.current, stop_signal=self._signal)
