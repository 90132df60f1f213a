"""What a log says about failures."""

from typing import Literal

from sidecar.model import Incident, Kind, Role
from sidecar.observations import Observation

Outlook = Literal["fatal", "undecided", "handled"]
OWN, SPECIFIC, VAGUE = range(3)
ROLE_ORDER = tuple(Role)


class Finding(Observation, frozen=True, kw_only=True):
    """One error message, worded as the incident that it would make."""

    source: str
    line: int | None
    rule: str
    incident: Incident
    outlook: Outlook
    origin: int = 0
    """Shared by the findings of one traceback with its chain."""
    precedence: int = SPECIFIC
    """Whose words lead among the messages of one failure: the lowest."""
    explains: tuple[Kind, ...] = ()
    counted: bool = False
    """One of a flood, whose messages add up whichever rule they match."""
    exit_code: int | None = None
    """The line only reports how a process ended."""
    raised: Literal["top", "inside", "aside"] | None = None
    """Where its traceback starts: at the program's top level, further in, or in another thread or process."""
    supersedes: bool = False
    """It says what the plain exception of the same origin really was."""

    @property
    def standing(self) -> tuple[bool, int, int]:
        """Of the messages about one failure, the lowest says the most."""
        return self.outlook == "handled", ROLE_ORDER.index(self.incident.role), self.precedence


class Elaboration(Observation, frozen=True, kw_only=True):
    """Later lines told more about a finding: its faulting frame, or the exception inside it."""

    finding: Finding


class Milestone(Observation, frozen=True, kw_only=True):
    """The job says that it recovered from the error just printed, or that it completed its work.

    `paused` is the last line so far: the log has ended or gone quiet there.
    """

    source: str
    line: int
    means: Literal["recovered", "completed", "paused"]
