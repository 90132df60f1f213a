"""The job's processes: cheap sweeps of CPU, I/O, memory and state all the time, threads and stacks on request."""

import contextlib
import random
import threading
import time
from collections.abc import Iterator, Mapping

import psutil
from msgspec import Struct

from sidecar.model import BlindSpot
from sidecar.observations import Observation, SourceStatus
from sidecar.observations.processes import ProcessSample, ProcessState, ProcessSweep, ProgramExit
from sidecar.settings import StackMode
from sidecar.sources.base import REST_SECONDS, Source
from sidecar.sources.inspections import MAX_COMMAND_CHARS, Inspector, is_fork
from sidecar.system import proc
from sidecar.system.exit_status import ExitWatch
from sidecar.system.process_tree import SHELLS, JobTree

SWEEP_CPU_SHARE = 0.001
MIN_INTERVAL = 2.0
MAX_INTERVAL = 10.0
MAX_RESTS = 6
QUICK_SWEEPS = 4
"""A job builds its tree in its first moments, so the first sweeps come quickly."""
QUICK_INTERVAL = 0.5
MAX_WATCHED_PROGRAMS = 64

NO_PROCESS = BlindSpot(
    "no_process",
    "The job's process is not visible, so a stall cannot be told from quiet work and is reported late. "
    "Name the process with --pid or --match, or set --stall-after.",
)

# The first that is set wins, so a launcher's own variables come before those of the scheduler that started it.
RANK_VARIABLES = ("RANK", "PADDLE_TRAINER_ID", "OMPI_COMM_WORLD_RANK", "PMI_RANK", "LOCAL_RANK", "SLURM_PROCID")
WORLD_VARIABLES = ("WORLD_SIZE", "PADDLE_TRAINERS_NUM", "OMPI_COMM_WORLD_SIZE", "PMI_SIZE", "SLURM_STEP_NUM_TASKS")
PSS_CPU_SHARE = 0.0004
PSS_SECONDS_AT_ONCE = 0.015
INSPECTION_JITTER_SECONDS = 0.4
MIN_PSS_INTERVAL = 10.0


class ProcessSource(Source):
    name = "processes"
    interval = QUICK_INTERVAL

    def __init__(self, tree: JobTree, stacks: StackMode = "nonblocking") -> None:
        super().__init__()
        self._tree = tree
        self._sweeper = Sweeper()
        self._programs = _ShellPrograms()
        self._inspector = Inspector(stacks)
        self._requested = threading.Event()
        self._root: psutil.Process | None = None
        self._sweeps = 0

    @property
    def calm_interval(self) -> float:
        return REST_SECONDS * min(MAX_RESTS, round(self.interval)) if self._sweeps >= QUICK_SWEEPS else 0.0

    def request_inspection(self) -> None:
        """The next poll, which this brings forward, yields an `Inspection` whatever can or cannot be seen."""
        self._requested.set()
        self.wake.set()

    def poll(self) -> Iterator[Observation]:
        began = time.thread_time()
        is_routine = self._sweeps >= QUICK_SWEEPS and not self._requested.is_set()
        sweep = self._sweeper.sweep(self._tree.sweep(fresh=not is_routine))
        self._set_interval(time.thread_time() - began)
        root = self._tree.root
        if root is not None:
            yield sweep
            yield from self._programs.exits(sweep)
            if root is not self._root:
                self._root, self._sweeps = root, 0
                self._inspector.check_access(root.pid)
                self._inspector.source_lines.keep_scripts_of(root.pid)
        if self._requested.is_set():
            # Requests tend to come just after the job has printed, which is always at the same point of a step.
            time.sleep(random.uniform(0, INSPECTION_JITTER_SECONDS))
            self._requested.clear()
            inspection = self._inspector.inspect(sweep.processes)
            yield self._status()
            yield inspection
        else:
            yield self._status()
            self._sweeper.refine_memory()

    def last_poll(self) -> Iterator[Observation]:
        if self._tree.root is not None:
            yield (sweep := self._sweeper.sweep(self._tree.sweep()))
            yield from self._programs.exits(sweep)
        yield self._status()

    def _set_interval(self, cost: float) -> None:
        self._sweeps += 1
        affordable = min(MAX_INTERVAL, max(MIN_INTERVAL, cost / SWEEP_CPU_SHARE))
        self.interval = QUICK_INTERVAL if self._sweeps < QUICK_SWEEPS else affordable

    def _status(self) -> SourceStatus:
        up = self._root is not None
        spot = self._inspector.blind_spot if self._tree.named else NO_PROCESS
        return SourceStatus(source=self.name, up=up, blind_spots=(spot,) if spot else ())


class _ShellPrograms:
    """Follows the programs that the job's shells start: a shell can hide their exit status, and say nothing."""

    def __init__(self) -> None:
        self._watches: dict[int, ExitWatch] = {}
        self._cpu_seconds: dict[int, float] = {}

    def exits(self, sweep: ProcessSweep) -> Iterator[ProgramExit]:
        shells = {process.pid for process in sweep.processes if process.name in SHELLS}
        if not (shells or self._watches):
            return
        totals = {process.pid: process.cpu_seconds for process in sweep.processes}
        for process in reversed(sweep.processes):  # children before their parents
            if process.parent in totals:
                totals[process.parent] += totals[process.pid]
            is_program = process.parent in shells and process.pid not in shells
            if is_program and process.pid not in self._watches and len(self._watches) < MAX_WATCHED_PROGRAMS:
                self._watches[process.pid] = ExitWatch(process.pid)
        for pid, watch in list(self._watches.items()):
            if pid in totals:
                self._cpu_seconds[pid] = totals[pid]
                continue
            code = watch.returncode()
            if code is not None:
                yield ProgramExit(returncode=code, cpu_seconds=self._cpu_seconds[pid])
            if code is not None or not psutil.pid_exists(pid):
                self._watches.pop(pid).close()
                del self._cpu_seconds[pid]


class Sweeper:
    """Samples every process of the job, and keeps the totals that must outlive a process that ends."""

    def __init__(self) -> None:
        self._samples: dict[psutil.Process, ProcessSample] = {}
        self._settled: set[psutil.Process] = set()
        self._cpu_seconds = 0.0
        self._memory = _TreeMemory()

    def sweep(self, processes: list[psutil.Process]) -> ProcessSweep:
        before, samples = self._samples, {}
        for process in processes:
            with contextlib.suppress(psutil.Error, OSError):
                # What a process is gets read twice, since the first sight may fall between its fork and its exec.
                samples[process] = _sample(process, before[process] if process in self._settled else None)
        self._samples, self._settled = samples, samples.keys() & before.keys()
        self._cpu_seconds += _cpu_used(before, samples)
        return ProcessSweep(
            cpu_seconds=self._cpu_seconds,
            memory_bytes=self._memory.estimate(samples) if samples else None,
            processes=tuple(sample for sample in samples.values() if sample.state is not ProcessState.ZOMBIE),
        )

    def refine_memory(self) -> None:
        self._memory.measure_if_due(self._samples)


def _cpu_used(before: Mapping[psutil.Process, ProcessSample], now: Mapping[psutil.Process, ProcessSample]) -> float:
    """An ended process's time moves into its parent's counter, unless that parent is outside the job."""
    pids = {sample.pid for sample in before.values()}
    kept = sum(s.cpu_seconds for process, s in before.items() if process in now or s.parent in pids)
    return max(0.0, sum(sample.cpu_seconds for sample in now.values()) - kept)


class _Program(Struct):
    command: str
    rank: int | None
    world_size: int | None


def _sample(process: psutil.Process, known: ProcessSample | None) -> ProcessSample:
    counters = proc.counters_of(process)
    name = counters.name.replace(" ", "_")
    program = known if known and known.name == name else _identify(process, name)
    return ProcessSample(
        pid=process.pid,
        parent=counters.parent,
        command=program.command,
        state=counters.state,
        rank=program.rank,
        world_size=program.world_size,
        cpu_seconds=counters.cpu_seconds,
        io_bytes=counters.io_bytes,
        resident_bytes=counters.resident_bytes,
    )


def _identify(process: psutil.Process, name: str) -> _Program:
    words, environment = [], {}
    with contextlib.suppress(psutil.Error, OSError):
        words = process.cmdline()
        environment = process.environ()
    command = " ".join([name, *words])[:MAX_COMMAND_CHARS].encode(errors="replace").decode()
    return _Program(command, _number(environment, RANK_VARIABLES), _number(environment, WORLD_VARIABLES))


def _number(environment: Mapping[str, str], names: tuple[str, ...]) -> int | None:
    values = (environment.get(name, "") for name in names)
    return next((int(value) for value in values if value.isdecimal() and len(value) < 10), None)


class _TreeMemory:
    """The tree's memory with shared pages counted once.

    Proportional sizes (PSS) make the kernel walk every page, so they are measured seldom. In between, each process is
    taken to share as much as it did then.
    """

    def __init__(self) -> None:
        self._shared: dict[psutil.Process, int] = {}
        self._measured: dict[psutil.Process, int | None] = {}
        self._cost = 0.0
        self._due = 0.0

    def estimate(self, samples: Mapping[psutil.Process, ProcessSample]) -> int:
        by_pid = {sample.pid: sample for sample in samples.values()}
        self._shared = {
            process: self._shared[process] if process in self._shared else _inherited(sample, by_pid.get(sample.parent))
            for process, sample in samples.items()
        }
        return sum(max(0, sample.resident_bytes - self._shared[process]) for process, sample in samples.items())

    def measure_if_due(self, samples: Mapping[psutil.Process, ProcessSample]) -> None:
        if time.monotonic() < self._due:
            return
        self._measured = {process: shared for process, shared in self._measured.items() if process in samples}
        began = time.thread_time()
        for process in samples.keys() - self._measured.keys():
            if time.thread_time() - began >= PSS_SECONDS_AT_ONCE:
                self._cost += time.thread_time() - began
                return
            self._measured[process] = _measure_shared(process)
        # Shares add up only as a whole set, so none is used before all are there.
        self._shared |= {process: shared for process, shared in self._measured.items() if shared is not None}
        cost = self._cost + time.thread_time() - began
        self._measured, self._cost = {}, 0.0
        self._due = time.monotonic() + max(MIN_PSS_INTERVAL, cost / PSS_CPU_SHARE)


def _measure_shared(process: psutil.Process) -> int | None:
    try:
        memory = process.memory_full_info()
        return memory.rss - memory.pss
    except (psutil.Error, OSError, AttributeError):
        return None


def _inherited(sample: ProcessSample, parent: ProcessSample | None) -> int:
    """A fork starts with nothing of its own."""
    return min(sample.resident_bytes, parent.resident_bytes) if parent and is_fork(sample, parent) else 0
