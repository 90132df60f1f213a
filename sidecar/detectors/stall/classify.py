"""Compares two inspections of a quiet job, and asks: does it work, and if not, what could wake it?"""

from collections.abc import Sequence
from enum import StrEnum, auto
from math import inf

from msgspec import Struct

from sidecar.detectors.stall.gpu_use import GpuUse
from sidecar.detectors.stall.process_delta import Chance, ProcessDelta, Waker
from sidecar.detectors.stall.process_roles import Process, ProcessRoles, Thread
from sidecar.model import Kind
from sidecar.observations.processes import ProcessState, Wait
from sidecar.rules.frames import FrameMeaning

TORCH_POLL_SECONDS = 5.0
"""PyTorch's trainer and its idle workers each wake this often to see whether the other side is alive."""
WAKEUPS_PER_POLL = 3

_WAITS = (FrameMeaning.INPUT, FrameMeaning.PEER, FrameMeaning.DEVICE, FrameMeaning.RENDEZVOUS)
_SLOW_BY_NATURE = {FrameMeaning.LONG_OPERATION, FrameMeaning.REMOTE, FrameMeaning.RENDEZVOUS, FrameMeaning.LAUNCHER}


class Condition(StrEnum):
    """The state of this node's part of a job that makes no progress."""

    WORKING = auto()
    STARVED = auto()
    """A trainer waits for its loader, and the loader is idle."""
    STUCK = auto()
    """Nothing could wake it: all waits are without a timeout, a rank is stopped or dead, or a collective is hung."""
    SEEMS_STUCK = auto()
    """It looks stuck, but part of the proof cannot be seen."""
    WAITING = auto()
    """It may go on by itself."""
    WAITING_FOR_NODE = auto()
    """Every rank here only waits for a rank elsewhere."""


class Assessment(Struct, frozen=True, kw_only=True):
    condition: Condition
    trainer: Process
    """The trainer that holds up the rest. If all ranks wait or work, one that stands for them."""
    stands_out: bool = True
    """False if other ranks look just the same, so that naming this one would be a guess."""
    worker: Process | None = None
    """The loader worker that owes the trainer a batch."""
    thread: Thread | None = None
    """The thread whose line is to blame."""
    waker: Waker | None = None
    waiters: tuple[Process, ...] = ()
    """The ranks that only wait for other ranks."""
    ended_rank: int | None = None
    """A rank that was here, and has exited while the others wait."""
    frozen: bool = False
    """The job is stuck, or starved by a loader that is."""
    still: bool = False
    """The job works, but every trainer was at the same line both times, and no data moved."""
    long_operation: bool = False
    """The job is in something that may look idle for minutes, such as a checkpoint or an evaluation."""
    asleep: bool = False
    """The trainer is in one long sleep, which has an end."""
    spinning_gpus: int = 0
    cores: float = 0.0
    """The CPU use of the busiest process."""

    @property
    def idle(self) -> bool:
        return self.condition is not Condition.WORKING

    @property
    def all_ranks_wait(self) -> bool:
        return self.trainer in self.waiters

    @property
    def culprit_rank(self) -> int | None:
        """The rank that is not waiting for the others, or that has exited."""
        return self.trainer.rank if self.stands_out else self.ended_rank

    @property
    def kind(self) -> Kind:
        return Kind.DATALOADER_STALL if self.condition is Condition.STARVED else Kind.HANG


def is_excused(roles: ProcessRoles, *, prompting: bool) -> bool:
    """True if the job is stopped as a whole, or waits for a person or a terminal.

    `prompting`: the output ends in an unfinished question, which is all that shows of one without ptrace.
    """
    processes = list(roles.processes.values())
    if processes[0].stopped or all(trainer.stopped and not _is_launched_rank(trainer) for trainer in roles.trainers):
        return True
    if any(p.sample.state is ProcessState.TRACED or FrameMeaning.PROMPT in p.meanings for p in processes):
        return True
    return roles.output_blocked or any(
        trainer.wait is Wait.STDIN
        or (prompting and not trainer.main and trainer.wait in (Wait.READ, Wait.SOCKET, Wait.POLL, Wait.UNKNOWN))
        for trainer in roles.trainers
    )


def _is_launched_rank(trainer: Process) -> bool:
    return trainer.rank is not None or any(FrameMeaning.LAUNCHER in p.meanings for p in trainer.ancestors())


def waits_for_input(trainer: Process) -> bool:
    """Whether the trainer waits for its loader, as far as one inspection can tell."""
    if trainer.main:
        return trainer.main.innermost(*_WAITS) is FrameMeaning.INPUT
    return _polls(trainer) and bool(trainer.loader_workers)


def _polls(process: Process) -> bool:
    return process.wait is Wait.POLL or (process.wait is Wait.LOCK and bool(process.detail.main_thread.has_timeout))


def shortest_window(roles: ProcessRoles) -> float:
    """Where a worker's wait is hidden, only its failure to poll gives it away, and that takes time to show."""
    workers = (worker for trainer in roles.trainers for worker in trainer.loader_workers)
    return TORCH_POLL_SECONDS + 2 if any(w.wait is Wait.UNKNOWN and not w.main for w in workers) else 0.0


class Classifier:
    """Assesses a job from two inspections.

    Ranks that only wait for other ranks are set aside first, since their waiting may look like work. Of the rest:
    one that is starved is the cause; if any works, the job works; otherwise the job is stuck unless some thread of
    theirs could go on by itself. If no rank is left, the collective is hung or waits for another node.
    """

    def __init__(self, earlier: ProcessRoles, later: ProcessRoles, gpus: GpuUse, ranks_seen: set[int]) -> None:
        world_size = max(trainer.sample.world_size or inf for trainer in later.trainers)
        ended = ranks_seen - {process.sample.rank for process in later.processes.values()}
        self._ended_ranks = {rank for rank in ended if rank < world_size}  # an earlier stage may have had more
        self._roles, self._trainers, self._gpus, self._seconds = later, later.trainers, gpus, later.at - earlier.at
        self._deltas = {process: ProcessDelta(process, earlier, self._seconds) for process in later.processes.values()}

    def assess(self) -> Assessment:
        trainers, gpus, waiters = self._trainers, self._gpus, self._waiters()
        for trainer in trainers:
            others = [other for other in trainers if other is not trainer]
            # A starved rank holds up the rest, however busy their waiting looks.
            if (starved := self._starved(trainer, waiters)) and not any(map(self._moves_on, others)):
                return self._working() if gpus.working and not starved.frozen else starved
        spin_is_explained = waiters or (len(trainers) > 1 and gpus.below_usual)
        if gpus.working or (gpus.spinning and not spin_is_explained):
            return self._working()
        for process, delta in self._deltas.items():
            is_launcher = FrameMeaning.LAUNCHER in process.meanings and process not in trainers
            if delta.works and process not in waiters and not is_launcher:
                return self._working()
        suspects = [trainer for trainer in trainers if trainer not in waiters]
        return self._not_waiting(suspects, waiters) if suspects else self._all_waiting(waiters)

    def _moves_on(self, trainer: Process) -> bool:
        delta = self._deltas[trainer]
        return delta.moves_data or (delta.computes and not delta.still and trainer.main is not None)

    # Which ranks only wait for others

    def _waiters(self) -> tuple[Process, ...]:
        trainers = self._trainers
        parked = [trainer for trainer in trainers if self._is_parked(trainer)]
        if len(trainers) == 1 and (trainers[0].sample.world_size or 1) == 1:
            return tuple(trainer for trainer in parked if FrameMeaning.PEER in trainer.meanings)
        waiters = set(filter(self._shows_wait_for_peer, parked))
        spinners = [trainer for trainer in parked if self._deltas[trainer].computes]
        idle = [trainer for trainer in trainers if trainer not in waiters and not self._deltas[trainer].works]
        if spinners and self._spin_is_waiting(spinners, idle):
            waiters |= {spinner for spinner in spinners if not self._deltas[spinner].wakeups}
        return tuple(trainer for trainer in trainers if trainer in waiters)

    def _is_parked(self, trainer: Process) -> bool:
        delta = self._deltas[trainer]
        return not trainer.stopped and not delta.moves_data and (delta.still or not trainer.main)

    def _shows_wait_for_peer(self, trainer: Process) -> bool:
        wait = trainer.main and trainer.main.innermost(*_WAITS)
        if wait in (FrameMeaning.PEER, FrameMeaning.RENDEZVOUS):
            return True
        if self._deltas[trainer].computes:
            return False
        if wait is FrameMeaning.DEVICE or (trainer.has_pending_collective and trainer.wait is Wait.LOCK):
            return True
        has_remote_ranks = (trainer.sample.world_size or 1) > len(self._trainers)
        return has_remote_ranks and not trainer.main and trainer.wait in (Wait.LOCK, Wait.UNKNOWN)

    def _spin_is_waiting(self, spinners: Sequence[Process], idle: Sequence[Process]) -> bool:
        """An NCCL collective returns at once, so its ranks spin at some later line that shows no collective."""
        has_stacks = all(trainer.main for trainer in self._trainers)
        if self._gpus.seen:
            return len(spinners) <= self._gpus.spinning and (has_stacks or bool(idle) or self._gpus.memory_idle)
        on_gpus = all(spinner.detail.accelerator for spinner in spinners)
        return on_gpus and bool(idle) and (has_stacks or len(spinners) > len(idle))

    # A rank that waits for its loader

    def _starved(self, trainer: Process, waiters: tuple[Process, ...]) -> Assessment | None:
        if any(self._deltas[process].works for process in (trainer, *trainer.helpers)) or trainer.stopped:
            return None
        supply = self._supply_from_stacks(trainer) if trainer.main else self._supply_from_proc(trainer)
        if supply is None:
            return None
        source, thread = supply
        delta = self._deltas[source]
        silent_worker = source is not trainer and source.wait in (Wait.UNKNOWN, Wait.SOCKET) and delta.wakeups == 0
        evaluates = FrameMeaning.EVALUATION in trainer.meanings and delta.wakeups != 0
        return Assessment(
            condition=Condition.STARVED,
            trainer=trainer,
            worker=None if source is trainer else source,
            thread=thread,
            waiters=tuple(waiter for waiter in waiters if waiter is not trainer),
            frozen=delta.blocked or silent_worker or source.stopped,
            long_operation=evaluates or self._gets_batches(trainer),
            cores=self._cores_of(trainer, *trainer.helpers),
        )

    def _supply_from_stacks(self, trainer: Process) -> tuple[Process, Thread | None] | None:
        """The process and the thread that should be making the batch."""
        assert trainer.main
        makers = [
            (process, thread)
            for process in (*trainer.helpers, trainer)
            for thread in process.threads
            if thread.innermost(FrameMeaning.PRODUCER, FrameMeaning.INPUT) and thread is not trainer.main
        ]
        makers.sort(
            key=lambda m: (not m[0].stopped, not m[1].in_users_code, FrameMeaning.PRODUCER not in m[1].meanings)
        )
        before = self._deltas[trainer].before
        # A TensorFlow graph pulls its own input, so there the stall shows only in the pipeline's thread.
        in_graph = trainer.main.innermost(*_WAITS) is FrameMeaning.DEVICE and not trainer.detail.torch
        if in_graph and makers and makers[0][0] is trainer and len(self._trainers) == 1:
            return makers[0]
        if not waits_for_input(trainer) or (before and before.main and not waits_for_input(before)):
            return None
        if FrameMeaning.PRODUCER in trainer.meanings:
            return trainer, trainer.main
        if makers:
            return makers[0]
        worker = self._stuck_worker(trainer)
        return (worker, worker.main) if worker else (trainer, trainer.main)

    def _supply_from_proc(self, trainer: Process) -> tuple[Process, None] | None:
        if worker := self._stuck_worker(trainer):
            wakes = trainer.wait in (Wait.LOCK, Wait.UNKNOWN) and self._deltas[trainer].wakeups
            return (worker, None) if wakes or _polls(trainer) else None
        reads_itself = trainer.detail.torch and not trainer.helpers and trainer.wait is Wait.READ
        return (trainer, None) if reads_itself else None

    def _stuck_worker(self, trainer: Process) -> Process | None:
        """An idle worker polls for its next task; one that does anything else is still making a batch."""
        for worker in trainer.loader_workers:
            never_polled = self._deltas[worker].wakeups == 0 and self._seconds > TORCH_POLL_SECONDS + 1
            looks_idle = _polls(worker) or worker.wait in (Wait.NOTHING, Wait.UNKNOWN)
            if worker.stopped or never_polled or not looks_idle:
                return worker
        return None

    def _gets_batches(self, trainer: Process) -> bool:
        """A PyTorch trainer that wakes more often than its polling explains is being fed, if slowly."""
        polls = self._seconds / TORCH_POLL_SECONDS + 1
        has_workers = any(worker.task is FrameMeaning.WORKER for worker in trainer.helpers)
        return has_workers and (self._deltas[trainer].wakeups or 0) > WAKEUPS_PER_POLL * polls

    # Idle trainers that wait for neither data nor other ranks

    def _not_waiting(self, suspects: list[Process], waiters: tuple[Process, ...]) -> Assessment:
        programs = [suspect for suspect in suspects if suspect.is_python]
        if programs and all(program.wait is Wait.LOCK for program in programs):
            suspects = programs  # a shell's other commands, such as a monitoring loop, open no lock
        culprit = min(suspects, key=self._innocence)
        waker = None if culprit.stopped else self._likeliest_waker([culprit, *suspects])
        if waker is None:
            condition = Condition.STUCK
        else:
            condition = Condition.WAITING if waker.chance is Chance.SOME else Condition.SEEMS_STUCK
        alike = [suspect for suspect in suspects if self._innocence(suspect) == self._innocence(culprit)]
        return Assessment(
            condition=condition,
            trainer=culprit,
            stands_out=len(alike) == 1,
            thread=culprit.main,
            waker=waker,
            waiters=waiters,
            frozen=waker is None,
            long_operation=not culprit.stopped and any(self._in_long_operation(s, condition) for s in suspects),
            asleep=culprit.wait is Wait.SLEEP and not self._deltas[culprit].wakeups,
            spinning_gpus=self._gpus.spinning,
            cores=self._cores_of(culprit, *culprit.helpers),
        )

    def _likeliest_waker(self, suspects: Sequence[Process]) -> Waker | None:
        """Looks at the suspects, their children, and the Python scripts that started them, with their children."""
        family: list[Process] = []
        for suspect in suspects:
            parents = [p for p in suspect.ancestors() if p.detail.python and FrameMeaning.LAUNCHER not in p.meanings]
            for head in (suspect, *parents):
                family += [head, *self._children_that_could_wake(head)]
        wakers = (waker for process in dict.fromkeys(family) for waker in self._deltas[process].wakers())
        return max(wakers, key=lambda waker: waker.chance, default=None)

    def _children_that_could_wake(self, parent: Process) -> list[Process]:
        """Loader workers, compile workers and a fork server listen all the time, but act only when asked to."""
        found = []
        for child in parent.children:
            if not (child.is_loader_worker or child.task is FrameMeaning.HELPER or child in self._trainers):
                if not (child.main and FrameMeaning.LAUNCHER in child.main.meanings):
                    found.append(child)
                found += self._children_that_could_wake(child)
        return found

    def _innocence(self, trainer: Process) -> tuple[bool, ...]:
        """Without stacks, a rank that waits for a peer is on a lock, so any other wait is the likelier culprit."""
        on_lock = trainer.wait is Wait.LOCK and not trainer.main
        return not trainer.stopped, trainer.rank is None, on_lock, not self._deltas[trainer].blocked

    def _in_long_operation(self, trainer: Process, condition: Condition) -> bool:
        delta = self._deltas[trainer]
        meanings = trainer.meanings | (delta.before.meanings if delta.before else set())
        meanings |= {helper.task for helper in trainer.helpers}
        on_device = FrameMeaning.DEVICE in meanings or (not trainer.main and not delta.blocked)
        flushes = not trainer.main and trainer.wait is Wait.DISK
        return bool(
            meanings & _SLOW_BY_NATURE
            or (FrameMeaning.EVALUATION in meanings and condition is not Condition.STUCK)
            or (on_device and trainer.detail.accelerator and not self._gpus.seen)
            or flushes
            or any(self._deltas[process].may_move_data for process in (trainer, *trainer.helpers))
        )

    # Every rank waits for another

    def _all_waiting(self, waiters: tuple[Process, ...]) -> Assessment:
        in_collective = [waiter for waiter in waiters if FrameMeaning.PEER in waiter.meanings]
        joining = any(FrameMeaning.RENDEZVOUS in waiter.meanings for waiter in waiters)
        if self._ended_ranks and not joining:
            condition = Condition.STUCK
        elif self._roles.has_remote_ranks:
            condition = Condition.WAITING_FOR_NODE
        else:
            condition = Condition.WAITING if joining else self._collective_condition(waiters, in_collective)
        evaluates = any(FrameMeaning.EVALUATION in waiter.meanings for waiter in waiters)
        shown = (in_collective or waiters)[0]
        return Assessment(
            condition=condition,
            trainer=shown,
            stands_out=False,
            thread=shown.main,
            waiters=waiters,
            ended_rank=min(self._ended_ranks, default=None),
            frozen=condition is Condition.STUCK,
            long_operation=(
                joining or condition is Condition.WAITING or (evaluates and condition is Condition.SEEMS_STUCK)
            ),
            spinning_gpus=self._gpus.spinning,
            cores=self._cores_of(*self._deltas),
        )

    def _collective_condition(self, waiters: Sequence[Process], in_collective: Sequence[Process]) -> Condition:
        """All ranks are here and wait. The collective is hung, unless they wait for real work on their GPUs."""
        gpus, deltas = self._gpus, [self._deltas[waiter] for waiter in waiters]
        spin = any(delta.computes for delta in deltas)
        if not spin and not gpus.spinning:
            unread_gpu = not gpus.seen and any(waiter.detail.accelerator for waiter in waiters)
            return Condition.WAITING if unread_gpu and not in_collective else Condition.STUCK
        if len(in_collective) < len(waiters) and not (gpus.spinning and gpus.memory_idle):
            return Condition.WAITING
        if in_collective and gpus.surely_spin:
            return Condition.STUCK
        loops = not gpus.spinning and any(delta.wakeups for delta in deltas)
        return Condition.WAITING if loops else Condition.SEEMS_STUCK

    def _working(self) -> Assessment:
        trainers = self._trainers
        busiest = max(trainers, key=self._cores_of)
        moving = self._gpus.working or any(delta.moves_data for delta in self._deltas.values())
        helpers_work = any(self._deltas[helper].works for trainer in trainers for helper in trainer.helpers)
        return Assessment(
            condition=Condition.WORKING,
            trainer=busiest,
            stands_out=len(trainers) == 1,
            thread=busiest.main,
            still=not moving and not helpers_work and all(self._deltas[trainer].still for trainer in trainers),
            spinning_gpus=self._gpus.spinning,
            cores=self._cores_of(*self._deltas),
        )

    def _cores_of(self, *processes: Process) -> float:
        return max(self._deltas[process].cores for process in processes)
