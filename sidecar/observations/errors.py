"""What a log says about failures."""

from typing import Any, Literal

from msgspec import field

from sidecar.model import Evidence, Kind, Role
from sidecar.observations import Observation

Fatality = Literal["fatal", "undecided", "handled"]
TracebackOrigin = Literal["top", "inside", "other_thread"]
Stage = Literal["start", "later", "finished"]
"""Where training stood at an error: in its first step, many steps on, or complete."""
OWN, SPECIFIC, VAGUE = range(3)
ROLE_ORDER = tuple(Role)
MASK = "***"
"""What stands in place of a secret."""


class Finding(Observation, frozen=True, kw_only=True):
    """One error message, as fields. Its text is already masked; `word_finding` makes sentences of it."""

    source: str
    line: int | None
    rule: str
    """The rule's id. For an exception that no rule explains: its type, and its message less names and numbers."""
    kind: Kind
    role: Role = Role.CAUSE
    """As its rule declares, whatever came before it in the log."""
    rank: int | None = None
    count: int = 1
    retryable: bool | None = None
    evidence: tuple[Evidence, ...] = ()
    """The message's own line comes first."""
    fatality: Fatality
    """Whether the message means the end of the job. If it is undecided, what follows will tell."""
    traceback_id: int = 0
    """Shared by the findings of one traceback with its chain, or of one crash report."""
    specificity: int = SPECIFIC
    """OWN for a user's rule, VAGUE for a fallback or an exit status. The lowest leads among messages of one failure."""
    explains: tuple[Kind, ...] = ()
    """A warning becomes the cause of these kinds, if one follows before the next step."""
    quiet: bool = False
    """True for a warning that is not reported unless it becomes such a cause."""
    waited: bool = False
    """True if the rank that printed it only waited in a collective."""
    counted: bool = False
    """One of a flood, whose messages add up whichever rule they match."""
    exit_code: int | None = None
    """Set if the line only reports how a process ended."""
    only_sigkill: bool = False
    """True if `host_oom` is no more than a guess from a kill."""
    lasting: bool = False
    """True if something was not saved, which further steps do not mend."""
    traceback_origin: TracebackOrigin | None = None
    """Where its traceback starts: at the program's top level, further in, or in another thread or process."""
    script: str | None = None
    """The file at the top of its traceback, if that starts at the program's top level."""
    precedes_flush: bool = False
    """True if its process printed it and only then emptied its buffer, so that older output may follow."""
    supersedes: bool = False
    """True if it says what the plain exception with the same `traceback_id` really was."""

    summary: str
    reason: str = ""
    advice: str = ""
    has_advice_for_case: bool = False
    """True if an advice entry has replaced the rule's own `advice`."""
    advice_by_stage: dict[Stage, str] = field(default_factory=dict)
    """Templates that replace `advice` if training stood there."""
    fields: dict[str, str] | None = None
    """The uncut values for the placeholders in the templates above. None if those are final words."""
    details: dict[str, Any] = field(default_factory=dict)
    inner_exceptions: tuple[str, ...] = ()
    """The exceptions that the message only wrapped, outermost first."""
    frame: str | None = None
    """Where it happened: `train.py:41 in step`, or a native function's name."""
    frame_evidence: Evidence | None = None
    asynchronous: bool = False
    """True if the frame only shows where the job heard of the fault."""
    frame_is_own: bool = False
    """True if the frame is in the user's Python code."""

    @property
    def ends_a_process(self) -> bool:
        is_fatal = self.fatality == "fatal" or (self.kind is Kind.TERMINATED and self.fatality != "handled")
        return is_fatal or self.traceback_origin == "top" or bool(self.exit_code)

    @property
    def priority(self) -> tuple[bool, int, int]:
        """Of the messages about one failure, the one with the lowest value says the most."""
        return self.fatality == "handled", ROLE_ORDER.index(self.role), self.specificity


class Elaboration(Observation, frozen=True, kw_only=True):
    """Later lines told more about a finding: its faulting frame, or the exception inside it."""

    finding: Finding


class LastError(Observation, frozen=True, kw_only=True):
    """The line below "Last error:", on which NCCL says what lay behind its general error."""

    text: str
    evidence: Evidence


class FailedRank(Observation, frozen=True, kw_only=True):
    """The launcher names the rank that failed first, as numbered across all nodes."""

    source: str
    rank: int


class Milestone(Observation, frozen=True, kw_only=True):
    """The job says that it recovered from the error just printed, completed its work, or began or ended an attempt.

    `paused` is the last line so far: the log has ended or gone quiet there.
    """

    source: str
    line: int
    means: Literal["recovered", "completed", "paused", "launch", "launch_ended", "trial", "trial_ended"]
    name: str | None = None
    """The trial's, such as "fold 2"."""
    settings: str | None = None
    """The trial's, by which a later message may refer to it."""


class LoggedVerdict(Observation, frozen=True, kw_only=True):
    """What `watch` wrote into the log about a critical incident."""

    kind: Kind
    evidence: Evidence
    resolved: bool = False
    summary: str = ""
    reason: str = ""
    advice: str = ""
