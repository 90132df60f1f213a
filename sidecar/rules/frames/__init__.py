"""What stack frames, processes and threads say about a quiet job. The knowledge is in the TOML packs beside this."""

import functools
from collections.abc import Iterable
from enum import StrEnum
from importlib.resources import files
from typing import Literal

import msgspec
import re2

from sidecar.observations.processes import Frame

MAX_REMEMBERED_ANSWERS = 4096

_SAMPLE = r"(\S+) \((.+?):(\d+)\) ?(.*)"


class FrameMeaning(StrEnum):
    INPUT = "input"
    """Waits for the next batch."""
    PRODUCER = "producer"
    """Makes a batch."""
    WORKER = "worker"
    """Is a loader's worker, busy or not."""
    PEER = "peer"
    """Waits for other ranks."""
    DEVICE = "device"
    """Waits for queued device work, which may hold a collective."""
    RENDEZVOUS = "rendezvous"
    """Waits for other ranks to start."""
    LONG_OPERATION = "long_operation"
    """Saves, loads, transfers or compiles, which can look idle for minutes."""
    EVALUATION = "evaluation"
    PROMPT = "prompt"
    """Waits for a person."""
    JOIN = "join"
    """Waits for another thread or process of the job."""
    LAUNCHER = "launcher"
    """Only starts and watches the ranks."""
    SPAWNED = "spawned"
    """Is a rank whose number is in no environment variable."""
    REMOTE = "remote"
    """Stands for work that is done outside the process tree."""
    HELPER = "helper"
    """Works for the trainer, but is not one."""
    BACKGROUND = "background"
    """Runs whether or not the job advances, so its activity is no sign of life."""


class _Rule(msgspec.Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    id: str
    means: FrameMeaning
    matches: tuple[str, ...]
    ignores: tuple[str, ...]


class FrameRule(_Rule, frozen=True, kw_only=True):
    """`function` must match a whole name, with or without its class. `file` and `code` may match anywhere."""

    function: str = ".*"
    file: str = ""
    code: str = ""

    def fits(self, frame: Frame) -> bool:
        return (
            _finds(rf"(?:^|\.)(?:{self.function})$", frame.function)
            and _finds(self.file, frame.file)
            and _finds(self.code, frame.code)
        )

    def fits_sample(self, sample: str) -> bool:
        """A sample reads `function (file:line)`, then the line's text if that matters."""
        if not (parts := re2.fullmatch(_SAMPLE, sample)):
            raise ValueError(f"{self.id}: the sample {sample!r} does not read 'function (file:line) code'")
        return self.fits(Frame(parts[1], parts[2], int(parts[3]), parts[4]))


class TaskRule(_Rule, frozen=True, kw_only=True):
    """`pattern` is searched in a thread's name, or in a process's name followed by its command line."""

    pattern: str

    def fits_sample(self, sample: str) -> bool:
        return _finds(self.pattern, sample)


class FramePack(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    schema: Literal[1]
    frame: tuple[FrameRule, ...] = ()
    task: tuple[TaskRule, ...] = ()


class FrameKnowledge:
    """Where several rules fit, the first wins."""

    def __init__(self, packs: Iterable[FramePack]) -> None:
        packs = list(packs)
        self.frame_rules = [rule for pack in packs for rule in pack.frame]
        self.task_rules = [rule for pack in packs for rule in pack.task]
        self.of_frame = functools.lru_cache(MAX_REMEMBERED_ANSWERS)(self._of_frame)
        self.of_task = functools.lru_cache(MAX_REMEMBERED_ANSWERS)(self._of_task)

    def _of_frame(self, frame: Frame) -> FrameMeaning | None:
        return next((rule.means for rule in self.frame_rules if rule.fits(frame)), None)

    def _of_task(self, name: str) -> FrameMeaning | None:
        return next((rule.means for rule in self.task_rules if rule.fits_sample(name)), None)


@functools.cache
def built_in_frames() -> FrameKnowledge:
    """General rules are in the pack whose name sorts last."""
    packs = sorted((path for path in files(__name__).iterdir() if path.name.endswith(".toml")), key=lambda p: p.name)
    return FrameKnowledge(msgspec.toml.decode(path.read_bytes(), type=FramePack) for path in packs)


@functools.cache
def _compiled(pattern: str) -> "re2._Regexp":
    return re2.compile(pattern)


def _finds(pattern: str, text: str) -> bool:
    return not pattern or _compiled(pattern).search(text) is not None
