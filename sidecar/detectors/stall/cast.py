"""Who is who in an inspection: the trainers, the processes that work for each, and what each thread is in."""

from collections import defaultdict
from collections.abc import Iterator

from sidecar.observations.processes import Frame, Inspection, ProcessDetail, ProcessState, ThreadStack, Wait
from sidecar.rules.frames import FrameKnowledge, FrameMeaning

_NOT_TRAINERS = {FrameMeaning.LAUNCHER, FrameMeaning.WORKER, FrameMeaning.HELPER}


class Strand:
    """One thread's stack, with the meanings of its frames, innermost first."""

    def __init__(self, stack: ThreadStack, knowledge: FrameKnowledge) -> None:
        self.stack = stack
        self.frames = _own_frames(stack.frames)
        self.meanings = [meaning for frame in self.frames if (meaning := knowledge.of_frame(frame))]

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


class Actor:
    """One process."""

    def __init__(self, detail: ProcessDetail, stacks: list[ThreadStack], knowledge: FrameKnowledge) -> None:
        self.detail, self.sample, self.pid = detail, detail.sample, detail.sample.pid
        self.rank = self.sample.rank
        self.strands = [Strand(stack, knowledge) for stack in stacks]
        self.main = next((strand for strand in self.strands if strand.stack.main), None)
        self.task = knowledge.of_task(self.sample.command)
        self.meanings = {self.task, *(self.main.meanings if self.main else ())}
        self.children: list[Actor] = []
        self.crew: list[Actor] = []
        """For a trainer, the processes that work for it."""
        noisy = {
            s.stack.thread_id for s in self.strands if s is not self.main and FrameMeaning.BACKGROUND in s.meanings
        }
        self.background_threads = noisy | {
            thread.id for thread in detail.threads if knowledge.of_task(thread.name) is FrameMeaning.BACKGROUND
        }

    @property
    def stopped(self) -> bool:
        return self.sample.state is ProcessState.STOPPED or self.detail.wait is Wait.FREEZER

    def descendants(self) -> Iterator["Actor"]:
        for child in self.children:
            yield child
            yield from child.descendants()

    @property
    def only_launches(self) -> bool:
        """A shell or a script that waits for the program that it started, or the parent of a whole set of ranks."""
        below = [
            actor for actor in self.descendants() if not actor.meanings & {FrameMeaning.WORKER, FrameMeaning.HELPER}
        ]
        if self.rank is None and any(actor.rank == 0 for actor in below):
            return True
        if not (self.detail.python or "python" in self.sample.command):
            return bool(below) and self.detail.wait in (Wait.CHILD, Wait.READ, Wait.UNKNOWN)
        programs = [actor for actor in below if actor.detail.python and actor.task is not FrameMeaning.CHORE]
        return bool(programs) and (self.detail.wait is Wait.CHILD or FrameMeaning.JOIN in self.meanings)


class Cast:
    def __init__(self, inspection: Inspection, knowledge: FrameKnowledge, at: float) -> None:
        self.at = at
        self.output_blocked = any(detail.wait is Wait.STDOUT for detail in inspection.processes)
        stacks = defaultdict(list)
        for stack in inspection.stacks:
            stacks[stack.pid].append(stack)
        self.actors: dict[int, Actor] = {}
        ignored: set[int] = set()
        roots: list[Actor] = []
        for detail in inspection.processes:
            actor = Actor(detail, stacks[detail.sample.pid], knowledge)
            if self.actors and (actor.task is FrameMeaning.BACKGROUND or actor.sample.parent in ignored):
                ignored.add(actor.pid)
                continue
            parent = self.actors.get(actor.sample.parent)
            (parent.children if parent else roots).append(actor)
            self.actors[actor.pid] = actor
        self.trainers: list[Actor] = []
        for root in roots:
            self._assign(root, None)
        self.trainers = self.trainers or roots
        self._number_ranks()

    def _assign(self, actor: Actor, trainer: Actor | None) -> None:
        own_rank = trainer is None or actor.rank not in (None, trainer.rank) or FrameMeaning.SPAWNED in actor.meanings
        if own_rank and not actor.meanings & _NOT_TRAINERS and not actor.only_launches:
            trainer = actor
            self.trainers.append(actor)
        elif trainer:
            trainer.crew.append(actor)
        for child in actor.children:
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
