"""What stack frames, processes and threads say about a quiet job. The knowledge is in the TOML packs beside this."""

import functools
from collections.abc import Iterable, Iterator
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
    LOCK = "lock"
    """Waits for a lock of Python's own, and so not for a native thread."""
    LAUNCHER = "launcher"
    """Only starts and watches the ranks."""
    SPAWNED = "spawned"
    """Is a rank whose number is in no environment variable."""
    REMOTE = "remote"
    """Stands for work that is done outside the process tree."""
    HELPER = "helper"
    """Works for the trainer, but is not one."""
    BACKGROUND = "background"
    """Runs whether or not the job advances, so it is no sign of life and will not end a wait."""


class _FrameEntry(msgspec.Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    id: str
    means: FrameMeaning
    matches: tuple[str, ...] = ()
    ignores: tuple[str, ...] = ()


class FrameRule(_FrameEntry, frozen=True, kw_only=True):
    """`function` must match a whole name, with or without its class. `file` and `code` may match anywhere."""

    function: str = ""
    file: str = ""
    code: str = ""

    @property
    def patterns(self) -> tuple[str, ...]:
        return tuple(filter(None, (self.function, self.file, self.code)))

    @property
    def _function_pattern(self) -> str:
        return self.function and rf"(?:^|\.)(?:{self.function})$"

    def fits(self, frame: Frame) -> bool:
        return (
            _finds(self._function_pattern, frame.function)
            and _finds(self.file, frame.file)
            and _finds(self.code, frame.code)
        )

    def fits_sample(self, sample: str) -> bool:
        """A sample reads `function (file:line)`, then the line's text if that matters."""
        if not (parts := re2.fullmatch(_SAMPLE, sample)):
            raise ValueError(f"the sample {sample!r} does not read 'function (file:line) code'")
        return self.fits(Frame(parts[1], parts[2], int(parts[3]), parts[4]))


class TaskRule(_FrameEntry, frozen=True, kw_only=True):
    """`pattern` is searched in a thread's name, or in a process's name followed by its command line."""

    pattern: str

    @property
    def patterns(self) -> tuple[str, ...]:
        return (self.pattern,)

    def fits_sample(self, sample: str) -> bool:
        return _finds(self.pattern, sample)


class _BuiltInPack(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    schema: Literal[1]
    frame: tuple[FrameRule, ...] = ()
    task: tuple[TaskRule, ...] = ()


class FrameKnowledge:
    """Looks up what a frame, or the name of a thread or process, means. Where several rules fit, the first wins."""

    def __init__(self, rules: Iterable[FrameRule | TaskRule]) -> None:
        self.rules = list(rules)
        self.of_frame = functools.lru_cache(MAX_REMEMBERED_ANSWERS)(self._of_frame)
        self.of_task = functools.lru_cache(MAX_REMEMBERED_ANSWERS)(self._of_task)

    def sample_failures(self) -> Iterator[str]:
        for rule in self.rules:
            yield from (f"frame rule {rule.id!r}: {failure}" for failure in _sample_failures(rule))

    def _of_frame(self, frame: Frame) -> FrameMeaning | None:
        return next((rule.means for rule in self.rules if isinstance(rule, FrameRule) and rule.fits(frame)), None)

    def _of_task(self, name: str) -> FrameMeaning | None:
        return next((rule.means for rule in self.rules if isinstance(rule, TaskRule) and rule.fits_sample(name)), None)


@functools.cache
def built_in_frames() -> FrameKnowledge:
    """General rules are in the pack whose name sorts last."""
    paths = sorted((path for path in files(__name__).iterdir() if path.name.endswith(".toml")), key=lambda p: p.name)
    packs = [msgspec.toml.decode(path.read_bytes(), type=_BuiltInPack) for path in paths]
    return FrameKnowledge(rule for pack in packs for rule in pack.frame + pack.task)


def _sample_failures(rule: FrameRule | TaskRule) -> Iterator[str]:
    if not rule.matches:
        yield "it has no sample in `matches`"
    try:
        yield from (f"it does not match {sample!r}" for sample in rule.matches if not rule.fits_sample(sample))
        yield from (f"it matches {s!r}, which it should ignore" for s in rule.ignores if rule.fits_sample(s))
    except ValueError as error:
        yield str(error)


@functools.cache
def _compiled(pattern: str) -> "re2._Regexp":
    return re2.compile(pattern)


def _finds(pattern: str, text: str) -> bool:
    return not pattern or _compiled(pattern).search(text) is not None
