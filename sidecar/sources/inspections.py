"""The costly look at the job: every process's threads and waits, and the stacks of those that matter."""

import threading
import time
from collections import Counter

from msgspec.structs import replace

from sidecar.model import BlindSpot
from sidecar.observations.processes import Inspection, ProcessDetail, ProcessSample, ThreadStack, Wait
from sidecar.settings import StackMode
from sidecar.system import proc, pyspy, waits
from sidecar.system.source_lines import SourceLines

DEADLINE_SECONDS = 4.0
MAX_PROCESSES = 512
MAX_DUMPED_PROGRAMS = 20
MAX_DUMPED_FORKS = 8
MAX_STUCK_THREADS = 3
MAX_COMMAND_CHARS = 300


class Inspector:
    """Reads each process's threads and waits, then asks py-spy for stacks, all within one deadline."""

    def __init__(self, mode: StackMode) -> None:
        self._blocking = mode == "blocking"
        self._py_spy = None if mode == "off" else pyspy.find_py_spy()
        self.blind_spot: BlindSpot | None = None
        if not self._py_spy:
            self.blind_spot = pyspy.STACKS_OFF if mode == "off" else pyspy.NO_PY_SPY
        self._threads: list[threading.Thread] = []
        self._wakeups_caused: Counter[int] = Counter()
        """By thread. Being paused for a dump is no sign of life."""
        self.source_lines = SourceLines()

    def check_access(self, pid: int) -> None:
        """Finds out at the start, and not at the first stall, that stacks will be refused."""
        if not self._py_spy or pyspy.may_read(pid):
            return
        try:  # py-spy may hold a capability that we lack
            pyspy.take_stacks(self._py_spy, pid, None, blocking=False, deadline=time.monotonic() + DEADLINE_SECONDS)
        except pyspy.StacksRefused:
            self.blind_spot = pyspy.refusal()
        except OSError:
            return

    def inspect(self, samples: tuple[ProcessSample, ...]) -> Inspection:
        """What could be seen before the deadline. Whatever hangs the job may hang a reader too, hence the thread."""
        details = {sample.pid: ProcessDetail(sample=sample) for sample in samples[:MAX_PROCESSES]}
        found: list[ThreadStack] = []
        self._threads = [thread for thread in self._threads if thread.is_alive()]
        if details and len(self._threads) < MAX_STUCK_THREADS:
            deadline = time.monotonic() + DEADLINE_SECONDS
            thread = threading.Thread(target=self._fill, args=(details, found, deadline), name="inspect", daemon=True)
            self._threads.append(thread)
            thread.start()
            thread.join(DEADLINE_SECONDS + 0.5)
        return Inspection(stacks=tuple(found), processes=tuple(details.values()))

    def _fill(self, details: dict[int, ProcessDetail], found: list[ThreadStack], deadline: float) -> None:
        reader = waits.WaitReader(list(details))
        caused, self._wakeups_caused = self._wakeups_caused, Counter()
        for pid, bare in details.items():
            detail = reader.describe(bare.sample)
            self._wakeups_caused.update({thread.id: caused[thread.id] for thread in detail.threads})
            threads = (replace(t, wakeups=t.wakeups and t.wakeups - caused[t.id]) for t in detail.threads)
            details[pid] = replace(detail, threads=tuple(threads))
        if self._py_spy:
            self._dump(self._py_spy, _worth_dumping(details), found, deadline)
        for index, stack in enumerate(found):
            found[index] = self.source_lines.add_to(stack, _program_of(stack.pid, details))

    def _dump(self, py_spy: str, details: list[ProcessDetail], found: list[ThreadStack], deadline: float) -> None:
        spot = None
        for detail in details:
            sample = detail.sample
            before = {t.id: proc.wakeups(sample.pid, t.id) for t in detail.threads} if self._blocking else {}
            try:
                found += pyspy.take_stacks(py_spy, sample.pid, sample.rank, blocking=self._blocking, deadline=deadline)
            except pyspy.StacksRefused:
                spot = pyspy.refusal()
            except OSError as error:
                spot = spot or pyspy.unreadable(str(error))
            for thread, count in before.items():
                if count is not None and (after := proc.wakeups(sample.pid, thread)):
                    self._wakeups_caused[thread] += after - count
        if details:
            self.blind_spot = None if found else spot


def _worth_dumping(details: dict[int, ProcessDetail]) -> list[ProcessDetail]:
    """Launchers and trainers; of their many forks, first those that are blocked while their parent polls for them."""
    programs, forks = [], []
    for detail in details.values():
        sample, parent = detail.sample, details.get(detail.sample.parent)
        if not (detail.python or "python" in sample.command):
            continue
        if parent and (is_fork(sample, parent.sample) or sample.name == "pt_data_worker"):
            forks.append(((detail.wait is Wait.POLL, parent.wait is not Wait.POLL), detail))
        else:
            programs.append(detail)
    forks.sort(key=lambda fork: fork[0])
    return programs[:MAX_DUMPED_PROGRAMS] + [detail for _, detail in forks[:MAX_DUMPED_FORKS]]


def _program_of(pid: int, details: dict[int, ProcessDetail]) -> int:
    """The process that loaded the code which this one runs: itself, or the one that it was forked from."""
    while (parent := details.get(details[pid].sample.parent)) and is_fork(details[pid].sample, parent.sample):
        pid = parent.sample.pid
    return pid


def is_fork(sample: ProcessSample, parent: ProcessSample) -> bool:
    """Whether the process still runs its parent's program, as a loader worker does."""
    ours, theirs = sample.command.partition(" ")[2], parent.command.partition(" ")[2]
    return sample.rank == parent.rank and ours[: MAX_COMMAND_CHARS // 2] == theirs[: MAX_COMMAND_CHARS // 2]
