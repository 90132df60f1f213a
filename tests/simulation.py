"""A made-up job for replay tests: processes with rates, waits and stacks, which are swept and inspected."""

import re
from dataclasses import dataclass, field

from sidecar.model import GpuReading, Severity
from sidecar.observations import Reading, SourceStatus
from sidecar.observations.hardware import GpuSweep
from sidecar.observations.processes import (
    Frame,
    Inspection,
    ProcessDetail,
    ProcessSample,
    ProcessState,
    ProcessSweep,
    ThreadSample,
    ThreadStack,
    Wait,
)
from tests.replay import Replay

MINUTE, HOUR = 60, 3600
LIB = "/env/lib/python3.11/site-packages"
LOOP = "<module> (/app/train.py:30)"
COMPUTING = ("forward (/app/model.py:12)", LOOP)
LOCKED = ("flush (/app/train.py:8)", LOOP)
AWAITING_BATCH = (f"_try_get_data ({LIB}/torch/utils/data/dataloader.py:1291)", LOOP)
IDLE_WORKER = (f"_worker_loop ({LIB}/torch/utils/data/_utils/worker.py:334)",)
FETCHING = ("__getitem__ (/app/data.py:17)", f"fetch ({LIB}/torch/utils/data/_utils/fetch.py:54)", *IDLE_WORKER)
BACKWARD = (f"_engine_run_backward ({LIB}/torch/autograd/graph.py:979)", LOOP)
ALL_REDUCE = (f"all_reduce ({LIB}/torch/distributed/distributed_c10d.py:2810)", LOOP)
RENDEZVOUS = (f"init_process_group ({LIB}/torch/distributed/distributed_c10d.py:1757)", LOOP)


@dataclass
class Process:
    pid: int
    parent: int = 1
    command: str = "python python train.py"
    rank: int | None = None
    world_size: int | None = None
    state: ProcessState = ProcessState.SLEEPING
    torch: bool = True
    accelerator: bool = False
    threads: dict = field(default_factory=dict)
    """Other threads' stacks, by name."""
    noise: float = 0.0
    """The CPU use of those threads, or of a native thread with no name if there are none."""
    other_thread: tuple = ("python", Wait.LOCK, False)
    """That thread's name, its wait, and whether that has a timeout."""
    connections: int = 1
    """Its socket traffic is spread over so many."""

    def __post_init__(self):
        self.totals = dict.fromkeys(("cores", "io", "socket", "wakeups", "noise"), 0.0)
        self.compute()

    def do(self, wait, stack, *, cores=0.004, io=0, socket=0, wakeups=0, has_timeout=None):
        self.wait, self.stack, self.moving = wait, stack, False
        self.has_timeout = wait is Wait.POLL if has_timeout is None else has_timeout
        self.rates = {"cores": cores, "io": io, "socket": socket, "wakeups": wakeups}
        return self

    def compute(self):
        self.do(Wait.NOTHING, COMPUTING, cores=1, wakeups=50)
        self.moving = True

    def spin(self, stack):
        self.do(Wait.NOTHING, stack, cores=1)

    def deadlock(self):
        self.do(Wait.LOCK, LOCKED)

    def sleep(self):
        self.do(Wait.SLEEP, (LOOP,))

    def poll(self, stack=(LOOP,)):
        self.do(Wait.SLEEP, stack, wakeups=1)

    def run(self, seconds):
        for name, rate in {**self.rates, "noise": self.noise}.items():
            self.totals[name] += rate * seconds

    def sample(self, own_user):
        known = {name: getattr(self, name) for name in ("pid", "parent", "command", "rank", "world_size", "state")}
        cpu = self.totals["cores"] + self.totals["noise"]
        return ProcessSample(**known, cpu_seconds=cpu, io_bytes=int(1 + self.totals["io"]) * own_user)

    def detail(self, own_user, ptrace):
        def thread(id, name, wait, has_timeout, **counters):
            wait = wait if own_user or wait is Wait.NOTHING else Wait.UNKNOWN
            return ThreadSample(id=id, name=name, wait=wait, has_timeout=has_timeout if ptrace else None, **counters)

        main = thread(self.pid, "python", self.wait, self.has_timeout, wakeups=int(self.totals["wakeups"]))
        other = thread(-self.pid, *self.other_thread, wakeups=0, cpu_seconds=self.totals["noise"])
        sockets = dict.fromkeys(range(self.connections), int(self.totals["socket"] / self.connections))
        return ProcessDetail(
            sample=self.sample(own_user),
            threads=(main, other),
            socket_bytes=sockets if own_user else {},
            python=own_user and "python" in self.command,
            torch=own_user and self.torch,
            accelerator=self.accelerator,
        )

    def stacks(self, now):
        if "python" not in self.command:
            return []
        main = (f"layer (/app/model.py:{int(now) % 9973 + 1})",) * self.moving + self.stack
        return [
            ThreadStack(
                pid=self.pid,
                rank=self.rank,
                thread=name,
                main=name == "MainThread",
                thread_id=self.pid if name == "MainThread" else -self.pid,
                frames=tuple(map(frame, frames)),
            )
            for name, frames in {"MainThread": main, **self.threads}.items()
        ]


def frame(text):
    function, file, line, code = re.fullmatch(r"(\S+) \((.+?):(\d+)\) ?(.*)", text).groups()
    return Frame(function, file, int(line), code)


def gpu(index, utilization, watts, memory_activity=None, limit=700):
    return GpuReading(
        index=index,
        uuid=f"GPU-{index}",
        utilization_ratio=utilization,
        memory_activity_ratio=memory_activity,
        power_watts=watts,
        power_limit_watts=limit,
    )


class Job(Replay):
    def __init__(self, *, ranks=0, world_size=None, stacks=True, own_user=True, visible=True, sweep_every=2, **options):
        """`stacks=False` is a system that refuses ptrace, and so hides timeouts too."""
        super().__init__(**options)
        self.has_stacks, self.own_user, self.visible = stacks and own_user, own_user, visible
        self.sweep_every = sweep_every
        self.ranks = [Process(10 + rank, 9, rank=rank, world_size=world_size or ranks) for rank in range(ranks)]
        launcher = Process(9, command="pt_elastic python -m torch.distributed.run")
        launcher.poll()
        self.processes = [launcher, *self.ranks] if ranks else [Process(10)]
        self.trainer = self.processes[bool(ranks)]
        self.gpus, self.step, self.total, self.inspections = (), 0, None, 0
        self.unsure_gpus = frozenset()
        self._swept_at = 0
        self.observe(SourceStatus(source="processes", up=visible))

    def add(self, parent, command, **options):
        self.processes.append(Process(100 + len(self.processes), parent.pid, command, parent.rank, **options))
        return self.processes[-1]

    def add_worker(self, trainer):
        return self.add(trainer, "pt_data_worker python train.py").do(Wait.POLL, IDLE_WORKER, wakeups=0.2)

    def starve(self, trainer):
        """The trainer waits for a batch from a worker that is blocked in a read. Returns that worker."""
        trainer.do(Wait.POLL, AWAITING_BATCH, wakeups=0.2)
        self.add_worker(trainer)
        return self.add_worker(trainer).do(Wait.READ, FETCHING)

    def train(self, steps, seconds=1.0):
        for _ in range(steps):
            self.wait(seconds)
            self.advance()
        return self

    def advance(self, steps=1, source="stdout"):
        self.step += steps
        reading = {"step": self.step, "total_steps": self.total, "losses": {"loss": 1000 / (1000 + self.step)}}
        self.observe(Reading(source=source, from_file=source.endswith(".csv"), **reading))

    def wait(self, seconds, tick=1.0):
        end = self.now + seconds
        while self.now < end:
            passed = min(tick, end - self.now)
            self.now = min(end, self.now + tick)
            for process in self.processes:
                process.run(passed)
            wanted = self.engine.tick(self.now)
            if self.visible:
                self._serve(wanted)
        assert not self.engine.guard.blind_spots()

    def _serve(self, wanted):
        if wanted or self.now - self._swept_at >= self.sweep_every:
            self._swept_at = self.now
            samples = tuple(process.sample(self.own_user) for process in self.processes)
            self.observe(GpuSweep(gpus=self.gpus, unsure=self.unsure_gpus))
            self.observe(ProcessSweep(cpu_seconds=0, memory_bytes=None, processes=samples))
        if wanted:
            self.inspections += 1
            stacks = [stack for process in self.processes for stack in process.stacks(self.now) if self.has_stacks]
            details = tuple(process.detail(self.own_user, self.has_stacks) for process in self.processes)
            self.observe(Inspection(stacks=tuple(stacks), processes=details))

    @property
    def incidents(self):
        return list(self.engine.table.incidents())

    def within(self, seconds, severity=Severity.CRITICAL):
        """The open incident of that severity, which must come within so long."""
        for _ in range(seconds):
            self.wait(1)
            if found := [i for i in self.incidents if i.severity is severity and not i.resolved]:
                return found[0]
        raise AssertionError(f"no {severity} incident within {seconds} s: {self.incidents}")

    def seconds_until(self, limit=2 * HOUR):
        """How long it takes until an incident is open, by severity. It waits no longer than for a critical one."""
        began, found = self.now, {}
        while self.now - began < limit and Severity.CRITICAL not in found:
            self.wait(2, tick=2)
            found = {i.severity: self.now - began for i in self.incidents if not i.resolved} | found
        return found

    def is_quiet_for(self, seconds):
        self.wait(seconds)
        assert self.incidents == []
