"""What is found out about the checkpoints. `version` tells apart what was saved to one path at different times."""

from msgspec import Struct

from sidecar.model import CheckpointState
from sidecar.observations import Observation


class CheckpointSeen(Observation, frozen=True, kw_only=True):
    path: str
    version: int
    saved_at: float
    settled: bool = True
    """False while the job may still be writing it."""


class CheckpointGone(Observation, frozen=True, kw_only=True):
    path: str
    held: bool = False
    """We still have its files open for `--keep-checkpoint`, and so can check and copy it."""


class CheckpointChecked(Observation, frozen=True, kw_only=True):
    path: str
    version: int
    state: CheckpointState
    reason: str
    partial: bool = False
    """The files are whole and a sample holds no NaN, but the rest has not been read."""
    step: int | None = None
    epoch: int | None = None
    nan_tensor: str | None = None
    nan_in_parameter: bool = False
    """The name of `nan_tensor` shows that it is a trained value."""


class CheckpointCopied(Observation, frozen=True, kw_only=True):
    """How the copy for `--keep-checkpoint` stands. With neither `done` nor `problem`, it has begun."""

    path: str
    version: int
    copy: str = ""
    """What to give the loader."""
    done: bool = False
    written: str = ""
    """What we made: `copy`, or the folder that holds it and its companions. Empty if another node made it."""
    problem: str = ""


class WorkerEnded(Observation, frozen=True, kw_only=True):
    """Follows a worker's last result, so that the engine has them all before it is asked for more work."""

    worker: int


class CheckpointMentioned(Observation, frozen=True, kw_only=True):
    """The log says that the job saves to this path, or resumes from it. The path may be relative, or no path at all."""

    path: str
    resumed: bool = False


class CheckpointRequest(Struct, frozen=True, kw_only=True):
    """What the engine wants to have done next, by path."""

    check: tuple[str, ...] = ()
    """Newest first, up to the first good one."""
    sample_only: bool = False
    keep: str | None = None
    hold: bool = False
    """A copy is to be made, so files that are held open must stay so."""
