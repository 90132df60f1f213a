"""Who is who in an inspection: the trainers, the processes that work for each, and what each thread is in."""

from collections import defaultdict
from collections.abc import Iterator

from sidecar.observations.processes import Frame, Inspection, ProcessDetail, ProcessState, ThreadStack, Wait
from sidecar.rules.frames import FrameKnowledge, FrameMeaning

_NOT_TRAINERS = {FrameMeaning.LAUNCHER, FrameMeaning.WORKER, FrameMeaning.HELPER}


class Thread:
    """One thread's stack, with the meanings of its frames, innermost first."""

    def __init__(self, stack: ThreadStack, frames: FrameKnowledge) -> None:
        self.stack = stack
        self.frames = _own_frames(stack.frames)
        self.meanings = [meaning for frame in self.frames if (meaning := frames.of_frame(frame))]

    def innermost(self, *wanted: FrameMeaning) -> FrameMeaning | None:
        return next((meaning for meaning in self.meanings if meaning in wanted), None)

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
    """One process."""

    def __init__(self, detail: ProcessDetail, stacks: list[ThreadStack], frames: FrameKnowledge) -> None:
        self.detail, self.sample, self.pid = detail, detail.sample, detail.sample.pid
        self.rank = self.sample.rank
        self.threads = [Thread(stack, frames) for stack in stacks]
        self.main = next((thread for thread in self.threads if thread.stack.main), None)
        self.task = frames.of_task(self.sample.command)
        self.meanings = {self.task, *(self.main.meanings if self.main else ())}
        self.children: list[Process] = []
        self.helpers: list[Process] = []
        """For a trainer, the processes that work for it."""
        noisy = {
            s.stack.thread_id for s in self.threads if s is not self.main and FrameMeaning.BACKGROUND in s.meanings
        }
        self.background_threads = noisy | {
            thread.id for thread in detail.threads if frames.of_task(thread.name) is FrameMeaning.BACKGROUND
        }

    @property
    def stopped(self) -> bool:
        return self.sample.state is ProcessState.STOPPED or self.detail.wait is Wait.FREEZER

    def descendants(self) -> Iterator["Process"]:
        for child in self.children:
            yield child
            yield from child.descendants()

    @property
    def only_launches(self) -> bool:
        """A shell or a script that waits for the program that it started, or the parent of a whole set of ranks."""
        below = [
            process
            for process in self.descendants()
            if not process.meanings & {FrameMeaning.WORKER, FrameMeaning.HELPER}
        ]
        if self.rank is None and any(process.rank == 0 for process in below):
            return True
        if not (self.detail.python or "python" in self.sample.command):
            return bool(below) and self.detail.wait in (Wait.CHILD, Wait.READ, Wait.UNKNOWN)
        programs = [
            process for process in below if process.detail.python and process.task is not FrameMeaning.LONG_OPERATION
        ]
        return bool(programs) and (self.detail.wait is Wait.CHILD or FrameMeaning.JOIN in self.meanings)


class ProcessRoles:
    def __init__(self, inspection: Inspection, frames: FrameKnowledge, at: float) -> None:
        self.at = at
        self.output_blocked = any(detail.wait is Wait.STDOUT for detail in inspection.processes)
        stacks = defaultdict(list)
        for stack in inspection.stacks:
            stacks[stack.pid].append(stack)
        self.processes: dict[int, Process] = {}
        ignored: set[int] = set()
        roots: list[Process] = []
        for detail in inspection.processes:
            process = Process(detail, stacks[detail.sample.pid], frames)
            if self.processes and (process.task is FrameMeaning.BACKGROUND or process.sample.parent in ignored):
                ignored.add(process.pid)
                continue
            parent = self.processes.get(process.sample.parent)
            (parent.children if parent else roots).append(process)
            self.processes[process.pid] = process
        self.trainers: list[Process] = []
        for root in roots:
            self._assign(root, None)
        self.trainers = self.trainers or roots
        self._number_ranks()

    def _assign(self, process: Process, trainer: Process | None) -> None:
        own_rank = (
            trainer is None or process.rank not in (None, trainer.rank) or FrameMeaning.SPAWNED in process.meanings
        )
        if own_rank and not process.meanings & _NOT_TRAINERS and not process.only_launches:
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
