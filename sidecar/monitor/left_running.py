"""Decides whether the job goes on in the processes that its first one left running, and when it has ended."""

import os
import time
from collections.abc import Callable

from sidecar.job.state import JobView
from sidecar.system import proc
from sidecar.system.process_tree import JobTree

LOOK_SECONDS, POLL_SECONDS = 0.25, 1.0
SHUTDOWN_LOOKS = 6
"""Workers and loggers that are only shutting down are gone after so many looks."""
IDLE_SECONDS = 10.0
"""Shorter than any limit for a stall, so that an idle helper is never taken for a hung trainer."""
BUSY_SHARE_OF_A_CORE = 0.1
TRAINER_SHARE_OF_CPU = 0.1


class LeftRunning:
    """A launcher may start the trainer in the background and exit. A trainer may also leave TensorBoard behind.

    What is left counts as the job if it may be a trainer, going by its CPU time and the steps. A step that comes later
    confirms that, and the job then lasts as long as its busiest process. Without a step it is over once it is idle.
    """

    def __init__(self, tree: JobTree, job: JobView, wrapper_pid: int, started_after_boot: float) -> None:
        self._tree, self._job = tree, job
        self._wrapper_pid, self._started_after_boot = wrapper_pid, started_after_boot
        self._steps_before: int | None = None

    def find_trainer(self, used_seconds: float) -> int | None:
        """The pid of the likely trainer. `used_seconds` is the CPU time of the processes that have ended."""
        self._adopt_orphans()
        before = self._cpu_seconds()
        for look in range(SHUTDOWN_LOOKS):
            if not before:
                return None
            time.sleep(LOOK_SECONDS)  # the engine catches up on the last output meanwhile
            if look == 0:
                self._steps_before = self._job.steps_total
            now = self._cpu_seconds()
            if not now or not (_is_busy(before, now, LOOK_SECONDS) or self._may_be_training(now, used_seconds)):
                return None
            before = now
        return self._follow_busiest(before)

    def wait(self, is_over: Callable[[], bool]) -> None:
        """Until the job has ended."""
        before, active_at = self._cpu_seconds(), time.monotonic()
        steps, trainer = self._steps_before, None
        while before and not is_over() and (trainer or time.monotonic() - active_at < IDLE_SECONDS):
            time.sleep(POLL_SECONDS)
            now = self._cpu_seconds()
            if trainer and trainer not in now:  # a script may go on to its next stage
                steps, trainer, active_at = self._job.steps_total, None, time.monotonic()
            elif now and not trainer and self._job.steps_total != steps:
                trainer = self._follow_busiest(now)
            elif _is_busy(before, now, POLL_SECONDS):
                active_at = time.monotonic()
            before = now

    def held_the_trainer(self) -> bool:
        """If so, the first process's exit status says nothing of how the training ended."""
        return self._job.steps_total is None or self._job.steps_total != self._steps_before

    def _may_be_training(self, left: dict[int, float], used_seconds: float) -> bool:
        if self._job.steps_total is None:
            return sum(left.values()) > 0 or len(left) > 1  # more than one: a script that waits for its turn
        return not self._job.lifecycle.finished_work and sum(left.values()) > TRAINER_SHARE_OF_CPU * used_seconds

    def _follow_busiest(self, left: dict[int, float]) -> int:
        busiest = max(left, key=left.__getitem__)
        self._tree.adopt(busiest)
        return busiest

    def _adopt_orphans(self) -> None:
        """They have become the wrapper's children. Its others are our copier, and those from before the job."""
        for pid in proc.list_processes():
            stat = proc.stat_of(pid)
            is_child = stat and stat.parent == self._wrapper_pid and stat.seconds_after_boot >= self._started_after_boot
            if is_child and pid != os.getppid():
                self._tree.adopt(pid)

    def _cpu_seconds(self) -> dict[int, float]:
        stats = {process.pid: proc.stat_of(process.pid) for process in self._tree.members(fresh=True)}
        return {pid: stat.cpu_seconds for pid, stat in stats.items() if stat}


def _is_busy(before: dict[int, float], now: dict[int, float], seconds: float) -> bool:
    return sum(used - before.get(pid, 0.0) for pid, used in now.items()) > BUSY_SHARE_OF_A_CORE * seconds
