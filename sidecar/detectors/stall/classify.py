"""Compares two inspections of a quiet job: is it working, excused or stuck, and who is to blame?"""

from enum import Enum, auto

from msgspec import Struct

from sidecar.detectors.stall.activity import GpuUse
from sidecar.detectors.stall.process_delta import ProcessDelta
from sidecar.detectors.stall.process_roles import Process, ProcessRoles, Thread
from sidecar.model import Kind
from sidecar.observations.processes import ProcessState, Wait
from sidecar.rules.frames import FrameMeaning

TORCH_POLL_SECONDS = 5.0
"""PyTorch's trainer and its idle workers each wake this often to see whether the other side is alive."""
WAKEUPS_PER_POLL = 3

_WAITS = (FrameMeaning.INPUT, FrameMeaning.PEER, FrameMeaning.DEVICE, FrameMeaning.RENDEZVOUS)


class Condition(Enum):
    WORKING = auto()
    EXCUSED = auto()
    """Stopped, or waiting for a person or a terminal."""
    STARVED = auto()
    """The trainer waits for input."""
    BLOCKED = auto()
    WAITING_ON_PEER = auto()


class Assessment(Struct, frozen=True, kw_only=True):
    condition: Condition
    culprit: Process | None = None
    worker: Process | None = None
    thread: Thread | None = None
    """The thread that holds everything up."""
    waiters: tuple[Process, ...] = ()
    frozen: bool = False
    """Nothing suggests that it will go on by itself."""
    still: bool = False
    """Every trainer was at the same line both times, and no data moved."""
    long_operation: bool = False
    """It is in something that may look idle for minutes."""
    asleep: bool = False
    """It is in one long sleep, which has an end."""
    stands_out: bool = True
    """False if other ranks look just the same, so that naming this one would be a guess."""
    remote_peers: bool = False
    ended_rank: int | None = None
    """A rank that was here, and has exited while the others wait."""
    unsure: bool = False
    """The ranks spin like those in a collective, but their stacks show none."""
    spinning_gpus: int = 0
    cores: float = 0.0
    """The CPU use of the busiest process."""

    @property
    def stuck(self) -> bool:
        return self.condition not in (Condition.WORKING, Condition.EXCUSED)

    @property
    def kind(self) -> Kind:
        return Kind.DATALOADER_STALL if self.condition is Condition.STARVED else Kind.HANG


def is_excused(roles: ProcessRoles, *, prompting: bool) -> bool:
    """`prompting`: the output ends in an unfinished question, which is all that shows of one without ptrace."""
    if all(trainer.stopped for trainer in roles.trainers) or next(iter(roles.processes.values())).stopped:
        return True
    if any(
        a.sample.state is ProcessState.TRACED or FrameMeaning.PROMPT in a.meanings for a in roles.processes.values()
    ):
        return True
    return roles.output_blocked or any(
        trainer.detail.wait is Wait.STDIN
        or (prompting and not trainer.main and trainer.detail.wait in (Wait.READ, Wait.SOCKET, Wait.POLL, Wait.UNKNOWN))
        for trainer in roles.trainers
    )


def loader_workers(trainer: Process) -> list[Process]:
    return [process for process in trainer.helpers if process.meanings & {FrameMeaning.WORKER, FrameMeaning.PRODUCER}]


def waits_for_input(trainer: Process) -> bool:
    """As far as one inspection can tell."""
    if trainer.main:
        return trainer.main.innermost(*_WAITS) is FrameMeaning.INPUT
    return trainer.detail.wait is Wait.POLL and bool(loader_workers(trainer))


def shortest_window(roles: ProcessRoles) -> float:
    """Where a worker's wait is hidden, only its failure to poll gives it away, and that takes time to show."""
    workers = (worker for trainer in roles.trainers for worker in loader_workers(trainer))
    return TORCH_POLL_SECONDS + 2 if any(w.detail.wait is Wait.UNKNOWN and not w.main for w in workers) else 0.0


class Comparison:
    def __init__(self, earlier: ProcessRoles, later: ProcessRoles, gpus: GpuUse, ranks_seen: set[int]) -> None:
        self._ended_ranks = ranks_seen - {process.sample.rank for process in later.processes.values()}
        self._roles, self._gpus, self._seconds = later, gpus, later.at - earlier.at
        self._deltas = {process: ProcessDelta(process, earlier, self._seconds) for process in later.processes.values()}
        self._cores = max(delta.cores for delta in self._deltas.values())

    def assessment(self) -> Assessment:
        trainers = self._roles.trainers
        waiters = self._waiters()
        for trainer in trainers:
            others = [other for other in trainers if other is not trainer]
            # A starved rank holds up the rest, however busy their waiting looks.
            if (starved := self._starved(trainer, waiters)) and not any(map(self._moves_on, others)):
                overruled = self._gpus.working and not starved.frozen
                return self._working() if overruled else starved
        suspects = [trainer for trainer in trainers if trainer not in waiters]
        spin_explained = len(trainers) > 1 or waiters
        if self._gpus.working or (self._gpus.spinning and not spin_explained):
            return self._working()
        if any(delta.works for process, delta in self._deltas.items() if process not in waiters):
            return self._working()
        return self._blocked(suspects, waiters) if suspects else self._all_waiting(waiters)

    def _moves_on(self, trainer: Process) -> bool:
        delta = self._deltas[trainer]
        return delta.moves_data or (delta.computes and not delta.still and trainer.main is not None)

    def _waiters(self) -> tuple[Process, ...]:
        """The ranks that wait for other ranks. With NCCL they spin, often at a line that shows no collective."""
        trainers = self._roles.trainers
        if len(trainers) == 1 and (trainers[0].sample.world_size or 1) == 1:
            return tuple(t for t in trainers if FrameMeaning.PEER in t.meanings and self._is_parked(t))
        parked = [trainer for trainer in trainers if self._is_parked(trainer)]
        spinners = [trainer for trainer in parked if self._deltas[trainer].computes]
        all_on_gpus = 0 < len(spinners) <= self._gpus.spinning
        return tuple(trainer for trainer in parked if self._waits_on_peer(trainer, all_on_gpus))

    def _is_parked(self, trainer: Process) -> bool:
        delta = self._deltas[trainer]
        return not delta.moves_data and (delta.still or not trainer.main)

    def _waits_on_peer(self, trainer: Process, spins_on_gpu: bool) -> bool:
        wait = trainer.main and trainer.main.innermost(*_WAITS)
        if wait in (FrameMeaning.PEER, FrameMeaning.RENDEZVOUS):
            return True
        if self._deltas[trainer].computes:
            # Without stacks a spin looks like work, unless some other rank is plainly idle.
            plain = trainer.main is not None or self._gpus.spinning < len(self._roles.trainers)
            return spins_on_gpu and plain and not self._deltas[trainer].wakeups
        return wait is FrameMeaning.DEVICE

    def _starved(self, trainer: Process, waiters: tuple[Process, ...]) -> Assessment | None:
        if any(self._deltas[process].works for process in (trainer, *trainer.helpers)) or trainer.stopped:
            return None
        supply = self._supply_from_stacks(trainer) if trainer.main else self._supply_from_proc(trainer)
        if supply is None:
            return None
        source, thread = supply
        delta = self._deltas[source]
        hidden = source.detail.wait in (Wait.UNKNOWN, Wait.SOCKET) and delta.wakeups == 0
        return Assessment(
            condition=Condition.STARVED,
            culprit=trainer,
            worker=None if source is trainer else source,
            thread=thread,
            waiters=tuple(waiter for waiter in waiters if waiter is not trainer),
            frozen=delta.frozen or (hidden and source is not trainer) or source.stopped,
            long_operation=self._gets_batches(trainer)
            or (FrameMeaning.EVALUATION in trainer.meanings and delta.wakeups != 0),
            cores=max(self._deltas[process].cores for process in (trainer, *trainer.helpers)),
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
        if in_graph and makers and makers[0][0] is trainer and len(self._roles.trainers) == 1:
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
        wait = trainer.detail.wait
        if worker := self._stuck_worker(trainer):
            polls = wait is Wait.POLL or (wait in (Wait.LOCK, Wait.UNKNOWN) and self._deltas[trainer].wakeups)
            return (worker, None) if polls else None
        reads_itself = trainer.detail.torch and not trainer.helpers and wait is Wait.READ
        return (trainer, None) if reads_itself else None

    def _stuck_worker(self, trainer: Process) -> Process | None:
        """An idle worker polls for its next task; one that does anything else is still making a batch."""
        for worker in loader_workers(trainer):
            never_polled = self._deltas[worker].wakeups == 0 and self._seconds > TORCH_POLL_SECONDS + 1
            if worker.stopped or never_polled or worker.detail.wait not in (Wait.POLL, Wait.NOTHING, Wait.UNKNOWN):
                return worker
        return None

    def _gets_batches(self, trainer: Process) -> bool:
        """A PyTorch trainer that wakes more often than its polling explains is being fed, if slowly."""
        polls = self._seconds / TORCH_POLL_SECONDS + 1
        has_workers = any(worker.task is FrameMeaning.WORKER for worker in trainer.helpers)
        return has_workers and (self._deltas[trainer].wakeups or 0) > WAKEUPS_PER_POLL * polls

    def _blocked(self, suspects: list[Process], waiters: tuple[Process, ...]) -> Assessment:
        culprit = min(suspects, key=self._innocence)
        delta = self._deltas[culprit]
        return Assessment(
            condition=Condition.BLOCKED,
            culprit=culprit,
            thread=culprit.main,
            waiters=waiters,
            frozen=culprit.stopped or (delta.frozen and not self._waits_for_child(culprit)),
            long_operation=any(map(self._in_long_operation, suspects)),
            stands_out=sum(self._innocence(suspect) == self._innocence(culprit) for suspect in suspects) == 1,
            asleep=culprit.detail.wait is Wait.SLEEP and not delta.wakeups,
            remote_peers=not culprit.main and (culprit.sample.world_size or 1) > len(self._roles.trainers),
            spinning_gpus=self._gpus.spinning,
            cores=max(self._deltas[process].cores for process in (culprit, *culprit.helpers)),
        )

    def _innocence(self, trainer: Process) -> tuple[bool, ...]:
        """Without stacks, a rank that waits for a peer is on a lock, so any other wait is the likelier culprit."""
        on_lock = trainer.detail.wait is Wait.LOCK and not trainer.main
        return not trainer.stopped, trainer.rank is None, on_lock, not self._deltas[trainer].frozen

    def _waits_for_child(self, trainer: Process) -> bool:
        return trainer.detail.wait is Wait.READ and len(trainer.helpers) > len(loader_workers(trainer))

    def _in_long_operation(self, trainer: Process) -> bool:
        delta = self._deltas[trainer]
        meanings = trainer.meanings | (delta.before.meanings if delta.before else set())
        meanings |= {process.task for process in trainer.helpers}
        on_device = FrameMeaning.DEVICE in meanings or (not trainer.main and not delta.frozen)
        flushes = not trainer.main and trainer.detail.wait is Wait.DISK
        return bool(
            meanings
            & {FrameMeaning.LONG_OPERATION, FrameMeaning.REMOTE, FrameMeaning.RENDEZVOUS, FrameMeaning.LAUNCHER}
            or (FrameMeaning.EVALUATION in meanings and not delta.frozen)
            or (on_device and trainer.detail.accelerator and not self._gpus.seen)
            or flushes
            or any(self._deltas[process].may_move_data for process in (trainer, *trainer.helpers))
        )

    def _all_waiting(self, waiters: tuple[Process, ...]) -> Assessment:
        starting = any(FrameMeaning.RENDEZVOUS in waiter.meanings for waiter in waiters)
        in_collective = [waiter for waiter in waiters if FrameMeaning.PEER in waiter.meanings]
        spins = any(self._deltas[waiter].computes for waiter in waiters)
        unseen_device = not self._gpus.seen and any(waiter.detail.accelerator for waiter in waiters)
        shown = (in_collective or waiters)[0]
        return Assessment(
            condition=Condition.WAITING_ON_PEER,
            culprit=shown,
            thread=shown.main,
            waiters=waiters,
            frozen=not starting,
            stands_out=False,
            long_operation=starting
            or (spins and not self._gpus.spin_is_telling)
            or (unseen_device and not in_collective),
            remote_peers=self._roles.has_remote_ranks and not self._ended_ranks,
            ended_rank=min(self._ended_ranks, default=None),
            unsure=spins and not in_collective and not self._ended_ranks,
            spinning_gpus=self._gpus.spinning,
            cores=self._cores,
        )

    def _working(self) -> Assessment:
        trainers = self._roles.trainers
        busiest = max(trainers, key=lambda trainer: self._deltas[trainer].cores)
        moving = self._gpus.working or any(delta.moves_data for delta in self._deltas.values())
        idle_helpers = not any(self._deltas[process].works for trainer in trainers for process in trainer.helpers)
        return Assessment(
            condition=Condition.WORKING,
            culprit=busiest,
            thread=busiest.main,
            stands_out=len(trainers) == 1,
            still=not moving and idle_helpers and all(self._deltas[trainer].still for trainer in trainers),
            spinning_gpus=self._gpus.spinning,
            cores=self._cores,
        )
