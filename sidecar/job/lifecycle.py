"""Whether the job has finished its work, has been told to stop, or has ended."""

from msgspec import Struct
from msgspec.structs import replace

from sidecar.job.steps import Step
from sidecar.observations import SIGNAL_BASE, JobExit, LogEnd, Observation, SignalSeen, StopBegan
from sidecar.observations.errors import Finding, Milestone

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
"""A job that trains on for this long after a signal was not stopped by it."""
SIGNAL_MEMORY_SECONDS = 900


class Lifecycle(Struct, frozen=True, kw_only=True):
    """Where the job stands between its start and its end. It is replaced on each change, so a copy can be kept."""

    reached_last_step: bool = False
    """The step has reached its total, and no further epoch is known to follow."""
    announced_completion: bool = False
    """The log says that the work is complete, and no step has followed."""
    stop_signal: int | None = None
    """A request to stop came from outside, and the job has not trained on since."""
    stopping_for: int | None = None
    """The id of the incident for which `--stop-on` is ending the job. What the job prints now is our doing."""
    exit: JobExit | None = None

    @property
    def finished_work(self) -> bool:
        return self.reached_last_step or self.announced_completion

    @property
    def told_to_stop(self) -> bool:
        """The request was seen on its way to the job, or shows in the exit status."""
        code = self.exit.code if self.exit else None
        return self.stop_signal is not None or (code is not None and code - SIGNAL_BASE in STOP_SIGNALS)


class LifecycleTracker:
    def __init__(self, *, live: bool) -> None:
        self.current = Lifecycle()
        self._live = live
        self._signalled_at = 0.0
        self._steps_since_signal = 0

    def note(self, observation: Observation, now: float) -> None:
        state = self.current
        match observation:
            case Milestone(means="completed") | Finding(exit_code=0):
                self.current = replace(state, announced_completion=True)
            case LogEnd() if not self._live:  # the next saved log may be another node's
                self.current = replace(state, announced_completion=False)
            case SignalSeen(number=number) if number in STOP_SIGNALS and state.stopping_for is None:
                self.current = replace(state, stop_signal=number)
                self._signalled_at, self._steps_since_signal = now, 0
            case StopBegan():
                self.current = replace(state, stopping_for=observation.incident_id)
            case JobExit():
                self.current = replace(state, exit=observation)

    def note_step(self, step: Step, now: float, *, is_last: bool) -> None:
        if is_last != self.current.reached_last_step:
            self.current = replace(self.current, reached_last_step=is_last)
        if step.gained is None:
            return
        if self.current.announced_completion:
            self.current = replace(self.current, announced_completion=False)
        if self.current.stop_signal:
            self._steps_since_signal += step.gained
            if self._steps_since_signal >= IGNORED_AFTER_STEPS and now - self._signalled_at >= IGNORED_AFTER_SECONDS:
                self.current = replace(self.current, stop_signal=None)

    def tick(self, now: float) -> None:
        if self.current.stop_signal and now - self._signalled_at > SIGNAL_MEMORY_SECONDS:
            self.current = replace(self.current, stop_signal=None)
