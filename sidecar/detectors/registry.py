"""The detectors in force. Their order only numbers incidents that open at the same moment."""

from sidecar.detectors.base import Detector
from sidecar.detectors.blindness import BlindnessDetector
from sidecar.detectors.gpu import GpuDetector
from sidecar.detectors.log_errors.detector import LogErrorDetector
from sidecar.detectors.logged_verdict import LoggedVerdictDetector
from sidecar.detectors.loss_spike import LossSpikeDetector
from sidecar.detectors.lost_output import LostOutputDetector
from sidecar.detectors.nan_gradient import NanGradientDetector
from sidecar.detectors.nan_loss import NanLossDetector
from sidecar.detectors.nan_weights import NanWeightsDetector
from sidecar.detectors.oom_kill import OomKillDetector
from sidecar.detectors.resource_forecast import ResourceForecastDetector
from sidecar.detectors.slowdown import SlowdownDetector
from sidecar.detectors.stall.detector import StallDetector

DETECTORS: tuple[type[Detector], ...] = (
    NanLossDetector,
    NanGradientDetector,
    NanWeightsDetector,
    LossSpikeDetector,
    StallDetector,
    SlowdownDetector,
    ResourceForecastDetector,
    OomKillDetector,
    LostOutputDetector,
    GpuDetector,
    LogErrorDetector,
    LoggedVerdictDetector,
    BlindnessDetector,
)
