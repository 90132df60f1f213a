"""What the engine concludes: incidents, the report, and the snapshot that outputs read."""

import math
from datetime import datetime
from enum import StrEnum
from typing import Any, Literal

from msgspec import Struct

REPORT_SCHEMA = 1
LOG_KEY_PREFIX = "log:"
WATCH_KEY_PREFIX = "watch:"


class UserError(Exception):
    """A wrong option, configuration or input. The message names the cause and is shown without a traceback."""


class Kind(StrEnum):
    NAN_LOSS = "nan_loss"
    NAN_GRADIENT = "nan_gradient"
    DIVERGENCE = "divergence"
    NOT_LEARNING = "not_learning"
    DEVICE_ASSERT = "device_assert"
    SEGFAULT = "segfault"
    DATALOADER_STALL = "dataloader_stall"
    DATALOADER_FAILURE = "dataloader_failure"
    HANG = "hang"
    CUDA_ERROR = "cuda_error"
    GPU_OOM = "gpu_oom"
    HOST_OOM = "host_oom"
    SHM_EXHAUSTED = "shm_exhausted"
    DISK_FULL = "disk_full"
    COLLECTIVE_FAILURE = "collective_failure"
    GPU_HARDWARE = "gpu_hardware"
    NATIVE_ABORT = "native_abort"
    TERMINATED = "terminated"
    EXCEPTION = "exception"
    EXIT_ERROR = "exit_error"
    LOSS_SPIKE = "loss_spike"
    NAN_VALIDATION = "nan_validation"
    SLOWDOWN = "slowdown"
    STRAGGLER = "straggler"
    GPU_THROTTLED = "gpu_throttled"


WARNING_ONLY_KINDS = frozenset(
    {Kind.LOSS_SPIKE, Kind.NAN_VALIDATION, Kind.SLOWDOWN, Kind.STRAGGLER, Kind.GPU_THROTTLED}
)
STALL_KINDS = frozenset({Kind.DATALOADER_STALL, Kind.HANG})
LEARNING_KINDS = frozenset({Kind.NAN_LOSS, Kind.NAN_GRADIENT, Kind.DIVERGENCE, Kind.NOT_LEARNING})
"""These ruin one trial's model, and leave the process able to run the next."""
RETRYABLE_KINDS = frozenset(
    {Kind.DATALOADER_STALL, Kind.HANG, Kind.SEGFAULT, Kind.COLLECTIVE_FAILURE, Kind.GPU_HARDWARE}
)

# Between failures with the same role, the earlier kind is the likelier cause of the later one.
CAUSAL_ORDER = (
    Kind.GPU_HARDWARE,
    Kind.NAN_LOSS,
    Kind.NAN_GRADIENT,
    Kind.DIVERGENCE,
    Kind.NOT_LEARNING,
    Kind.DEVICE_ASSERT,
    Kind.SHM_EXHAUSTED,
    Kind.DISK_FULL,
    Kind.GPU_OOM,
    Kind.HOST_OOM,
    Kind.DATALOADER_FAILURE,
    Kind.CUDA_ERROR,
    Kind.SEGFAULT,
    Kind.EXCEPTION,
    Kind.DATALOADER_STALL,
    Kind.HANG,
    Kind.COLLECTIVE_FAILURE,
    Kind.NATIVE_ABORT,
    Kind.TERMINATED,
    Kind.EXIT_ERROR,
)


class Severity(StrEnum):
    CRITICAL = "critical"
    WARNING = "warning"


class Role(StrEnum):
    """Where a message usually stands in a chain of failures."""

    CAUSE = "cause"
    CONSEQUENCE = "consequence"
    WRAPPER = "wrapper"
    BENIGN = "benign"


State = Literal["running", "exited", "stopped", "unknown"]
Status = Literal["healthy", "degraded", "failed"]
Number = float | Literal["nan", "inf", "-inf"]


def to_number(value: float) -> Number:
    """The value as strict JSON can carry it. `float()` is the inverse."""
    if math.isfinite(value):
        return value
    return "nan" if math.isnan(value) else "inf" if value > 0 else "-inf"


class Evidence(Struct, frozen=True):
    source: str
    line: int | None
    text: str


class Incident(Struct, frozen=True, kw_only=True):
    """One failure or warning. Detectors fill in the words; the store sets `id`, `key`, `resolved` and the times."""

    id: int = 0
    kind: Kind
    severity: Severity
    resolved: bool = False
    caused_by: int | None = None
    summary: str
    """What happened, in one sentence with the specifics."""
    reason: str = ""
    """Why we think so."""
    advice: str
    """What to do next."""
    count: int = 1
    first_seen: datetime | None = None
    resolved_at: datetime | None = None
    step: int | None = None
    steps_trained: int | None = None
    """For a fault of a curve: its attempt's steps up to where it began, counted through all epochs."""
    host: str | None = None
    run_id: str | None = None
    """With `host`, the node that saw it. The engine sets both."""
    rank: int | None = None
    attempt: int | None = None
    retryable: bool | None = None
    """Left out, the store takes the kind's default."""
    notify: bool | None = None
    """Whether a warning is worth a message. Left out, it is unless it is a logged error, which jobs often catch."""
    role: Role = Role.CAUSE
    key: str = ""
    """What makes repeats one incident."""
    details: dict[str, Any] = {}
    evidence: tuple[Evidence, ...] = ()

    @property
    def failing(self) -> bool:
        return self.severity is Severity.CRITICAL and not self.resolved

    @property
    def from_log(self) -> bool:
        """True for an error message or an exit status, and False for something that we measured."""
        return self.key.startswith(LOG_KEY_PREFIX)


class Progress(Struct, frozen=True, kw_only=True):
    step: int | None = None
    total_steps: int | None = None
    epoch: int | float | None = None
    loss: Number | None = None
    losses: dict[str, Number] = {}
    learning_rate: Number | None = None
    grad_norm: Number | None = None


class Identity(Struct, frozen=True):
    name: str
    run_id: str | None = None
    host: str | None = None
    labels: dict[str, str] = {}
    working_dir: str | None = None


class BlindSpot(Struct, frozen=True):
    code: str
    message: str


CheckpointState = Literal["good", "ruined", "incomplete", "unverified", "gone"]


class Checkpoint(Struct, frozen=True, kw_only=True):
    path: str
    step: int | None = None
    state: CheckpointState
    reason: str
    epoch: int | None = None
    saved_at: datetime | None = None
    copy_of: str | None = None
    """For a copy that `--keep-checkpoint` made: the original's path."""


class Attempt(Struct, frozen=True, kw_only=True):
    """One launch, restart, trial or fold."""

    number: int
    name: str | None = None
    trial: bool = False
    """One of several curves of one launch."""
    status: Status
    first_step: int | None = None
    last_step: int | None = None
    root_cause_id: int | None = None


class NodeReport(Struct, frozen=True, kw_only=True):
    host: str | None
    run_id: str
    state: State
    status: Status
    kind: Kind | None = None
    """That of the node's own root cause."""
    waiting: bool = False
    """Every rank on the node only waits for a rank elsewhere."""


class JobReport(Struct, frozen=True, kw_only=True):
    """The verdict on a job that runs on several nodes."""

    id: str
    launch: str
    """The same on all nodes, and new each time that the job is started."""
    status: Status = "healthy"
    root_cause: Incident | None = None
    node_count: int = 0
    nodes: tuple[NodeReport, ...] = ()


class Report(Struct, frozen=True, kw_only=True):
    schema: int = REPORT_SCHEMA
    run: str
    run_id: str | None = None
    host: str | None = None
    working_dir: str | None = None
    labels: dict[str, str] = {}
    state: State
    started_at: datetime | None = None
    ended_at: datetime | None = None
    exit_code: int | None = None
    signal: str | None = None
    status: Status
    root_cause: Incident | None = None
    incidents: tuple[Incident, ...] = ()
    attempts: tuple[Attempt, ...] = ()
    progress: Progress = Progress()
    blind_spots: tuple[BlindSpot, ...] = ()
    job: JobReport | None = None
    checkpoints: tuple[Checkpoint, ...] = ()
    """Oldest first."""
    resume_from: str | None = None
    resume_advice: str = ""
    """Where to resume and what is lost, in words. The root cause's advice ends with the same."""


class GpuReading(Struct, frozen=True, kw_only=True):
    """One GPU, in base units. What the driver would not say is None."""

    index: int
    uuid: str
    name: str | None = None
    utilization_ratio: float | None = None
    memory_activity_ratio: float | None = None
    """The share of the time in which its memory was read or written."""
    memory_used_bytes: int | None = None
    memory_total_bytes: int | None = None
    power_watts: float | None = None
    power_limit_watts: float | None = None
    temperature_celsius: float | None = None
    throttle_reasons: int | None = None
    uncorrectable_ecc_errors: int | None = None
    needs_repair: Literal["remap_pending", "remap_failed", "reset"] | None = None
    """A row of its memory waits to be replaced by a spare, could not be, or the driver asks for a reset."""


class Snapshot(Struct, frozen=True, kw_only=True):
    """Everything that an output may know, at one moment. Times are Unix seconds."""

    now: float
    report: Report
    steps_total: int | None = None
    last_progress_at: float | None = None
    seconds_per_step: float | None = None
    """The mean over the steps that were watched."""
    checkpoint_saved_at: float | None = None
    validation_losses: dict[str, Number] = {}
    """The latest of each name."""
    incidents_total: dict[Kind, int] = {}
    device_asserts_total: int = 0
    output_dropped_bytes: int = 0
    cpu_seconds: float | None = None
    memory_bytes: int | None = None
    memory_limit_bytes: int | None = None
    gpus: tuple[GpuReading, ...] = ()
    xid_counts: dict[str, dict[int, int]] = {}
    """By GPU UUID, then by code. The known codes are there from the start, at 0."""
    sources_up: dict[str, bool] = {}
    to_announce: tuple[Incident, ...] | None = None
    """The job's incidents that this node is to send. None for a node on its own, which goes by its report."""
    tells_end: bool = True
    """False where another node tells how the job ended."""
    job_settled: bool = False
    """No other node is expected to show a better cause than `report.job` has."""


class Change(Struct, frozen=True):
    """How an incident differs from the previous snapshot. `escalated`: an open warning became critical."""

    event: Literal["opened", "escalated", "resolved"]
    incident: Incident


Curve = list[tuple[float, Number]]


class Mark(Struct, frozen=True):
    """Where an incident began on the curves, and the log around it."""

    position: float
    seconds: float
    source: str = ""
    log: tuple[str, ...] = ()


class AttemptSpan(Struct, frozen=True):
    """Where an attempt lies on the curves."""

    start: float
    end: float
    offset: float
    """Added to the attempt's own count of steps, it gives the position."""
    seconds: float
    """When its first step came."""
    last_loss: Number | None = None
    losses: Curve = []
    """For the latest trials: the main loss, against the trial's own steps."""


class History(Struct, frozen=True, kw_only=True):
    losses: dict[str, Curve] = {}
    """Against the position, like the next three: the training steps of the whole run so far."""
    validation_losses: dict[str, Curve] = {}
    grad_norm: Curve = []
    learning_rate: Curve = []
    resources: dict[str, Curve] = {}
    """Against seconds since the start. A name is a measure, then for a GPU a colon and its index."""
    marks: dict[int, Mark] = {}
    """By incident id."""
    attempts: dict[int, AttemptSpan] = {}
    """By attempt number."""
    positions_by_time: Curve = []
    """Against seconds since the start. Empty for a saved log."""
    seconds: float = 0.0
    """How long the run had been watched."""
    steps_left: int | None = None
    """To the end of the last epoch, for a job whose progress has no total of steps for the whole run."""
