"""The format of a rule pack. It is a public promise: docs/rules.md describes every field."""

from typing import Literal

from msgspec import Struct

from sidecar.model import Kind, Role, Severity
from sidecar.observations.errors import Stage
from sidecar.rules.frames import FrameRule, TaskRule

PACK_SCHEMA = 1

BenignMeaning = Literal[
    "nothing", "handled", "recovered", "completed", "logged_traceback", "launch", "launch_ended", "trial", "trial_ended"
]


class Rule(Struct, frozen=True, kw_only=True, forbid_unknown_fields=True, omit_defaults=True):
    id: str
    pattern: str | tuple[str, ...]
    """Of several, the first that matches gives the fields."""
    unless: str | None = None
    within: str | None = None
    """Applies only to an exception with such a frame in its traceback."""
    aside: bool = False
    """With `within`: only if that traceback is of another thread or a helper process."""
    raised: bool = False
    """Applies only to the message of an exception that no other rule explains, so its pattern can be loose."""
    kind: Kind | None = None
    role: Role = Role.CAUSE
    severity: Severity | None = None
    """Left out, what follows the message decides."""
    explains: tuple[Kind, ...] = ()
    """A warning becomes the cause of these kinds, if one follows before the next step."""
    quiet: bool = False
    """With `explains`: the warning is not reported unless it becomes such a cause."""
    waited: bool = False
    """The rank that prints the line only waited in a collective, so the culprit is worked out from all such lines."""
    asynchronous: bool = False
    """The fault arose elsewhere, so a traceback only shows where the job heard of it. That always holds for asserts."""
    fallback: bool = False
    """Gives way to any other rule of its kind."""
    each: str | None = None
    """The message comes in floods, and is counted by this text."""
    exit: str | None = None
    """The line reports this exit code or signal, which decides the kind."""
    xid: str | None = None
    """The line reports this Xid. The rule applies only if that is of its kind, and takes its advice from the Xid."""
    only_sigkill: bool = False
    """The line shows only that a process was killed, so `host_oom` is a guess that the kernel's counters can undo."""
    lasting: bool = False
    """Something was not saved, so further steps do not mend it. That always holds for `disk_full`."""
    means: BenignMeaning = "nothing"
    retryable: bool | None = None
    summary: str = ""
    reason: str = ""
    advice: str = ""
    matches: tuple[str, ...] = ()
    ignores: tuple[str, ...] = ()

    @property
    def patterns(self) -> tuple[str, ...]:
        return (self.pattern,) if isinstance(self.pattern, str) else self.pattern


class AdviceRule(Struct, frozen=True, kw_only=True, forbid_unknown_fields=True, omit_defaults=True):
    """Replaces an error's advice in a particular case. All conditions that are given must hold."""

    id: str
    applies_to: tuple[str, ...]
    """Ids of rules, or kinds."""
    pattern: str | tuple[str, ...] = ()
    unless: str | None = None
    within: str | None = None
    when: Stage | None = None
    advice: str
    matches: tuple[str, ...] = ()
    ignores: tuple[str, ...] = ()

    @property
    def patterns(self) -> tuple[str, ...]:
        return (self.pattern,) if isinstance(self.pattern, str) else self.pattern


class ProgressFormat(Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    id: str
    pattern: str
    matches: tuple[str, ...] = ()
    ignores: tuple[str, ...] = ()

    @property
    def patterns(self) -> tuple[str, ...]:
        return (self.pattern,)


class Pack(Struct, frozen=True, kw_only=True):
    path: str
    rules: tuple[Rule, ...] = ()
    advice: tuple[AdviceRule, ...] = ()
    progress: tuple[ProgressFormat, ...] = ()
    frames: tuple[FrameRule | TaskRule, ...] = ()
    silence: tuple[str, ...] = ()
