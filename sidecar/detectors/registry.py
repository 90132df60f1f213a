"""The detectors in force, and the instances that one run has of them."""

from collections import defaultdict
from collections.abc import Callable
from typing import TypeVar

from sidecar.detectors.base import Context, Detector
from sidecar.detectors.blindness import BlindnessDetector
from sidecar.detectors.divergence.detector import DivergenceDetector
from sidecar.detectors.flat_loss import FlatLossDetector
from sidecar.detectors.gpu import GpuDetector
from sidecar.detectors.log_errors.detector import LogErrorDetector
from sidecar.detectors.logged_verdict import LoggedVerdictDetector
from sidecar.detectors.loss_spike import LossSpikeDetector
from sidecar.detectors.lost_output import LostOutputDetector
from sidecar.detectors.nan_gradient import NanGradientDetector
from sidecar.detectors.nan_loss import NanLossDetector
from sidecar.detectors.nan_validation import NanValidationDetector
from sidecar.detectors.nan_weights import NanWeightsDetector
from sidecar.detectors.oom_kill import OomKillDetector
from sidecar.detectors.resource_forecast import ResourceForecastDetector
from sidecar.detectors.slowdown import SlowdownDetector
from sidecar.detectors.stall.detector import StallDetector
from sidecar.detectors.straggler import StragglerDetector
from sidecar.detectors.zero_loss import ZeroLossDetector
from sidecar.guard import Guard
from sidecar.incidents.store import IncidentStore, IncidentTable
from sidecar.observations import Observation

MAX_OPEN_ATTEMPTS = 64
"""So many trials can run side by side."""

Result = TypeVar("Result")

# Their order only numbers incidents that open at the same moment.
DETECTORS: tuple[type[Detector], ...] = (
    NanLossDetector,
    NanGradientDetector,
    NanWeightsDetector,
    NanValidationDetector,
    LossSpikeDetector,
    DivergenceDetector,
    ZeroLossDetector,
    FlatLossDetector,
    StallDetector,
    SlowdownDetector,
    StragglerDetector,
    ResourceForecastDetector,
    OomKillDetector,
    LostOutputDetector,
    GpuDetector,
    LogErrorDetector,
    LoggedVerdictDetector,
    BlindnessDetector,
)


class DetectorGroup:
    """The detectors of one attempt, or those of the whole run. Each is called through the guard."""

    def __init__(self, context: Context, guard: Guard, *, per_attempt: bool) -> None:
        self.store, self._guard = context.store, guard
        kinds = (kind for kind in DETECTORS if context.job.live or not kind.needs_clock)
        self._detectors = [kind(context) for kind in kinds if kind.per_attempt == per_attempt]
        self._wanting: defaultdict[type, list[Detector]] = defaultdict(list)
        for detector in self._detectors:
            for wanted in detector.wants:
                self._wanting[wanted].append(detector)

    def observe(self, observation: Observation) -> None:
        for detector in self._wanting[type(observation)]:
            try:
                detector.observe(observation)
            except Exception as error:
                self._guard.note_failure(type(detector).__name__, error)

    def call(self, method: Callable[[Detector], Result]) -> list[Result | None]:
        return [self._guard.call(type(detector).__name__, method, detector) for detector in self._detectors]


class RunDetectors:
    """Gives each attempt detectors of its own, beside those that watch the whole run."""

    def __init__(self, context: Context, table: IncidentTable, guard: Guard) -> None:
        self._context, self._table, self._guard = context, table, guard
        self._whole_run = DetectorGroup(context, guard, per_attempt=False)
        self._attempts: dict[int, DetectorGroup] = {}

    def of(self, attempt: int) -> tuple[DetectorGroup, DetectorGroup]:
        """The groups that see what happens in that attempt. The first call for an attempt ends the one before."""
        group = self._attempts.get(attempt)
        if group is None:
            if self._attempts:
                next(reversed(self._attempts.values())).call(lambda detector: detector.end_attempt())
            if len(self._attempts) >= MAX_OPEN_ATTEMPTS:
                self._attempts.pop(next(iter(self._attempts))).call(lambda detector: detector.end_attempt())
            context = self._context._replace(store=IncidentStore(self._table, attempt))
            group = self._attempts[attempt] = DetectorGroup(context, self._guard, per_attempt=True)
        return group, self._whole_run

    def call(self, attempt: int, method: Callable[[Detector], Result]) -> list[Result | None]:
        return [result for group in self.of(attempt) for result in group.call(method)]

    def end_attempts_but(self, last: int) -> None:
        for attempt, group in self._attempts.items():
            if attempt != last:
                group.call(lambda detector: detector.end_attempt())
