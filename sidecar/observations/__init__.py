"""What sources and parsers hand to the engine."""

from signal import Signals
from typing import Any

from msgspec import Struct

from sidecar.model import BlindSpot
from sidecar.observations.stretch import Stretch

SIGNAL_BASE = 128
KILLED = SIGNAL_BASE + 9
"""The exit code of a death by SIGKILL."""
_SIGNAL_NAMES = {number.value: number.name for number in Signals}


class Observation(Struct, frozen=True, kw_only=True):
    """The base of everything that `Engine.observe` takes."""


class LogChunk(Observation, frozen=True, kw_only=True):
    """Raw bytes of a log, cut anywhere."""

    source: str
    data: bytes


class LogEnd(Observation, frozen=True, kw_only=True):
    """The bytes so far end here: the file is finished, or was rotated and starts again at line 1."""

    source: str


class LogGap(Observation, frozen=True, kw_only=True):
    """Bytes of this log never reached us."""

    source: str
    dropped_bytes: int


class Reading(Observation, frozen=True, kw_only=True):
    """The training values of one log line or one metrics-file record."""

    source: str
    line: int | None = None
    text: str = ""
    """The whole line. It is masked and cut only where it is shown."""
    rule: str = ""
    """The progress format that read it, for `scan --explain`."""
    from_file: bool = False
    """From a metrics file, which may lag behind the log and repeat its steps."""
    training: bool = True
    """False for validation, testing and other bars: a sign of life, but not the run's progress."""
    step: int | None = None
    total_steps: int | None = None
    epoch: int | float | None = None
    total_epochs: int | None = None
    losses: dict[str, float] = {}
    validation_losses: dict[str, float] = {}
    """Those that stand beside a training loss, as at the end of Keras's epoch."""
    learning_rate: float | None = None
    grad_norm: float | None = None
    rank: int | None = None
    earlier: Stretch | None = None
    """Where input is read in bulk: the uneventful readings of this curve since the last one that was handed on."""


class Ignored(Observation, frozen=True, kw_only=True):
    """A line that looked like an error or like progress, and was set aside. Made only for `scan --explain`."""

    source: str
    line: int | None
    text: str
    rule: str
    why: str


class SourceStatus(Observation, frozen=True, kw_only=True):
    """A source's health. Each one replaces the blind spots that the same source gave before."""

    source: str
    up: bool
    blind_spots: tuple[BlindSpot, ...] = ()


class CatchingUp(Observation, frozen=True, kw_only=True):
    """While a source catches up on the past, nothing is announced and no pace is learned."""

    source: str
    catching_up: bool


class OutputBlocked(Observation, frozen=True, kw_only=True):
    """The user's terminal or pipe stopped taking the job's output, or takes it again."""

    blocked: bool


class OutputDiskFull(Observation, frozen=True, kw_only=True):
    """The file that the user sends the job's output to took no more."""


class SignalSeen(Observation, frozen=True, kw_only=True):
    """The job was sent this signal from outside."""

    number: int


class StopReason(Observation, frozen=True, kw_only=True):
    """Why the scheduler says that it is ending the job. These become the words of the `terminated` incident."""

    summary: str
    advice: str
    retryable: bool = False


class StopBegan(Observation, frozen=True, kw_only=True):
    """`--stop-on` has begun to end the job for this incident."""

    incident_id: int


class StopStacks(Observation, frozen=True, kw_only=True):
    """Where the trainers were just before `--stop-on` signalled them, in the form of `details["stacks"]`."""

    stacks: list[dict[str, Any]]


class JobExit(Observation, frozen=True, kw_only=True):
    """The job ended. A death by signal N has the code 128 + N; both are None if the process just vanished."""

    code: int | None
    signal: str | None = None
    stopped_by_us: bool = False

    @staticmethod
    def from_returncode(code: int) -> "JobExit":
        """As the job's parent is told it: negative for a signal."""
        if code >= 0:
            return JobExit(code=code)
        return JobExit(code=SIGNAL_BASE - code, signal=_SIGNAL_NAMES.get(-code, f"signal {-code}"))

    @staticmethod
    def from_shell_status(code: int) -> "JobExit":
        return JobExit(code=code, signal=_SIGNAL_NAMES.get(code - SIGNAL_BASE))
