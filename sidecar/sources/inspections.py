"""The costly look at the job: every process's threads and waits, and the stacks of those that matter."""

import threading
import time
from collections import Counter

from msgspec.structs import replace

from sidecar.model import BlindSpot
from sidecar.observations.processes import Inspection, ProcessDetail, ProcessSample, ThreadStack, Wait
from sidecar.settings import StackMode
from sidecar.system import proc, pyspy, waits
from sidecar.system.tcp import tcp_bytes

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
        streams, traffic = waits.standard_streams(next(iter(details))), tcp_bytes()
        self._wakeups_caused = Counter({pid: n for pid, n in self._wakeups_caused.items() if pid in details})
        for pid, bare in details.items():
            detail = waits.describe(bare.sample, streams, traffic)
            details[pid] = replace(detail, wakeups=detail.wakeups and detail.wakeups - self._wakeups_caused[pid])
        if self._py_spy:
            self._dump(self._py_spy, _worth_dumping(details), found, deadline)
        for index, stack in enumerate(found):
            found[index] = pyspy.with_code(stack)

    def _dump(self, py_spy: str, samples: list[ProcessSample], found: list[ThreadStack], deadline: float) -> None:
        spot = None
        for sample in samples:
            before = proc.wakeups(sample.pid)
            try:
                found += pyspy.take_stacks(py_spy, sample.pid, sample.rank, blocking=self._blocking, deadline=deadline)
            except pyspy.StacksRefused:
                spot = pyspy.refusal()
            except OSError as error:
                spot = spot or pyspy.unreadable(str(error))
            if self._blocking and before and (after := proc.wakeups(sample.pid)):
                self._wakeups_caused[sample.pid] += after - before  # being paused is no sign of life
        if samples:
            self.blind_spot = None if found else spot


def _worth_dumping(details: dict[int, ProcessDetail]) -> list[ProcessSample]:
    """Launchers and trainers; of their many forks, first those that are blocked while their parent polls for them."""
    programs, forks = [], []
    for detail in details.values():
        sample, parent = detail.sample, details.get(detail.sample.parent)
        if not (detail.python or "python" in sample.command):
            continue
        if parent and (is_fork(sample, parent.sample) or sample.name == "pt_data_worker"):
            forks.append(((detail.wait is Wait.POLL, parent.wait is not Wait.POLL), sample))
        else:
            programs.append(sample)
    forks.sort(key=lambda fork: fork[0])
    return programs[:MAX_DUMPED_PROGRAMS] + [sample for _, sample in forks[:MAX_DUMPED_FORKS]]


def is_fork(sample: ProcessSample, parent: ProcessSample) -> bool:
    """Whether the process still runs its parent's program, as a loader worker does."""
    ours, theirs = sample.command.partition(" ")[2], parent.command.partition(" ")[2]
    return sample.rank == parent.rank and ours[: MAX_COMMAND_CHARS // 2] == theirs[: MAX_COMMAND_CHARS // 2]
