"""Who is who in an inspection: the trainers, the processes that work for each, and what each thread is in."""

from collections import defaultdict
from collections.abc import Iterator

from sidecar.observations.processes import (
    Frame,
    Inspection,
    ProcessDetail,
    ProcessState,
    ThreadSample,
    ThreadStack,
    Wait,
)
from sidecar.rules.frames import FrameKnowledge, FrameMeaning

_NOT_TRAINERS = {FrameMeaning.LAUNCHER, FrameMeaning.WORKER, FrameMeaning.HELPER}
_DEFAULT_THREAD_NAMES = ("python", "pt_main_thread")


class Thread:
    """One Python thread's stack, with the meanings of its frames, innermost first."""

    def __init__(self, stack: ThreadStack, knowledge: FrameKnowledge) -> None:
        self.stack = stack
        self.frames = _own_frames(stack.frames)
        self.meanings = [meaning for frame in self.frames if (meaning := knowledge.of_frame(frame))]
        self.background = knowledge.of_task(stack.thread) is FrameMeaning.BACKGROUND or self._serves(knowledge)

    def _serves(self, knowledge: FrameKnowledge) -> bool:
        """A library's service thread that has called the user's code, as a sweep agent does, is the job's own."""
        in_users_code = False
        for frame in self.frames:
            if knowledge.of_frame(frame) is FrameMeaning.BACKGROUND and not (frame.in_library and in_users_code):
                return True
            in_users_code = in_users_code or not frame.in_library
        return False

    def innermost(self, *wanted: FrameMeaning) -> FrameMeaning | None:
        return next((meaning for meaning in self.meanings if meaning in wanted), None)

    @property
    def position(self) -> tuple[tuple[str, int | None], ...]:
        return tuple((frame.file, frame.line) for frame in self.frames)

    @property
    def in_users_code(self) -> bool:
        return any(not frame.in_library for frame in self.frames)

    @property
    def line(self) -> Frame | None:
        """The line to show: the user's own if there is one, else a package's before the standard library's."""
        own = (frame for frame in self.frames if not frame.in_library)
        packaged = (frame for frame in self.frames if "-packages/" in frame.file)
        return next(own, None) or next(packaged, None) or next(iter(self.frames), None)


def _own_frames(frames: tuple[Frame, ...]) -> tuple[Frame, ...]:
    """A forked process still carries the frames in which its parent forked it."""
    for depth, frame in enumerate(frames):
        if frame.function.endswith("_bootstrap") and frame.file.endswith("multiprocessing/process.py"):
            return frames[:depth]
    return frames


class Process:
    """One process of the job: what /proc says, joined with its Python stacks if there are any."""

    def __init__(self, detail: ProcessDetail, stacks: list[ThreadStack], knowledge: FrameKnowledge) -> None:
        self.detail, self.sample, self.pid = detail, detail.sample, detail.sample.pid
        self.rank = self.sample.rank
        self.wait = detail.wait
        self.threads = [Thread(stack, knowledge) for stack in stacks]
        self.main = next((thread for thread in self.threads if thread.stack.main), None)
        self.task = knowledge.of_task(self.sample.command)
        self.meanings = {self.task, *(self.main.meanings if self.main else ())}
        self.parent: Process | None = None
        self.children: list[Process] = []
        self.helpers: list[Process] = []
        """For a trainer, the processes that work for it."""
        self._thread_by_id = {thread.stack.thread_id: thread for thread in self.threads}
        self._task_by_id = {thread.id: knowledge.of_task(thread.name) for thread in detail.threads}
        unplaced = [t for t in self.threads if t is not self.main and t.stack.thread_id not in self._task_by_id]
        self.knows_python_threads = self.main is not None and all(thread.background for thread in unplaced)
        """If True, a thread with no stack is a native one. Older Pythons do not say which thread a stack is of."""

    def stack_of(self, thread: ThreadSample) -> Thread | None:
        return self.main if thread.id == self.pid else self._thread_by_id.get(thread.id)

    def is_background(self, thread: ThreadSample) -> bool:
        """True for a service thread, which runs whether or not the job advances."""
        if thread.id == self.pid:
            return False
        stack = self.stack_of(thread)
        return self._task_by_id[thread.id] is FrameMeaning.BACKGROUND or bool(stack and stack.background)

    def may_be_nccls(self, thread: ThreadSample) -> bool:
        """NCCL's and NVSHMEM's service threads have no stack, and no name but the one that they inherit."""
        unnamed = thread.name == self.detail.main_thread.name or thread.name.startswith(_DEFAULT_THREAD_NAMES)
        return unnamed and self.rank is not None and thread.id != self.pid and self.stack_of(thread) is None

    @property
    def has_pending_collective(self) -> bool:
        return any(self._task_by_id[t.id] is FrameMeaning.PEER and t.has_timeout for t in self.detail.threads)

    @property
    def is_python(self) -> bool:
        """Of another user's process only the name and the command line can be read."""
        return self.detail.python or any("python" in word for word in self.sample.command.split()[:2])

    @property
    def is_loader_worker(self) -> bool:
        return bool(self.meanings & {FrameMeaning.WORKER, FrameMeaning.PRODUCER})

    @property
    def loader_workers(self) -> list["Process"]:
        return [helper for helper in self.helpers if helper.is_loader_worker]

    @property
    def stopped(self) -> bool:
        return self.sample.state is ProcessState.STOPPED or self.wait is Wait.FREEZER

    def ancestors(self) -> Iterator["Process"]:
        if self.parent:
            yield self.parent
            yield from self.parent.ancestors()

    def descendants(self) -> Iterator["Process"]:
        for child in self.children:
            yield child
            yield from child.descendants()

    @property
    def only_launches(self) -> bool:
        """True for a shell or a script that waits for the program that it started, or for the parent of all ranks."""
        below = [p for p in self.descendants() if not p.meanings & {FrameMeaning.WORKER, FrameMeaning.HELPER}]
        if self.rank is None and any(process.rank == 0 for process in below):
            return True
        has_program = any(p.detail.python and p.task is not FrameMeaning.LONG_OPERATION for p in below)
        if not self.detail.python and has_program:
            return True
        if not self.is_python:
            return bool(below) and self.wait in (Wait.CHILD, Wait.READ, Wait.UNKNOWN)
        return has_program and (self.wait is Wait.CHILD or FrameMeaning.JOIN in self.meanings)


class ProcessRoles:
    """Sorts the processes of one inspection.

    Going down the tree, the first process that does more than launch others is a trainer, and so is any below it
    with a rank of its own. The rest below a trainer are its helpers. Known services, such as `tee`, are left out.
    """

    def __init__(self, inspection: Inspection, knowledge: FrameKnowledge, at: float) -> None:
        self.at = at
        self.output_blocked = any(detail.wait is Wait.STDOUT for detail in inspection.processes)
        stacks = defaultdict(list)
        for stack in inspection.stacks:
            stacks[stack.pid].append(stack)
        self.processes: dict[int, Process] = {}
        ignored: set[int] = set()
        roots: list[Process] = []
        for detail in inspection.processes:
            process = Process(detail, stacks[detail.sample.pid], knowledge)
            if self.processes and (process.task is FrameMeaning.BACKGROUND or process.sample.parent in ignored):
                ignored.add(process.pid)
                continue
            process.parent = self.processes.get(process.sample.parent)
            (process.parent.children if process.parent else roots).append(process)
            self.processes[process.pid] = process
        self.trainers: list[Process] = []
        for root in roots:
            self._assign(root, None)
        self.trainers = self.trainers or roots
        self._number_ranks()

    def _assign(self, process: Process, trainer: Process | None) -> None:
        has_own_rank = (
            trainer is None or process.rank not in (None, trainer.rank) or FrameMeaning.SPAWNED in process.meanings
        )
        if has_own_rank and not process.meanings & _NOT_TRAINERS and not process.only_launches:
            trainer = process
            self.trainers.append(process)
        elif trainer:
            trainer.helpers.append(process)
        for child in process.children:
            self._assign(child, trainer)

    def _number_ranks(self) -> None:
        """`mp.spawn` starts its ranks in order, and Lightning's rank 0 is the script that started the others."""
        spawned = [trainer for trainer in self.trainers if FrameMeaning.SPAWNED in trainer.meanings]
        if len({trainer.rank for trainer in spawned}) == 1:
            for rank, trainer in enumerate(spawned):
                trainer.rank = rank
        for trainer in self.trainers:
            if trainer.rank is None and any(child.rank == 1 for child in trainer.children):
                trainer.rank = 0

    @property
    def has_remote_ranks(self) -> bool:
        """Also true of a lone process that waits for peers of which its environment says nothing."""
        return max((t.sample.world_size or 2 for t in self.trainers), default=0) > len(self.trainers)
