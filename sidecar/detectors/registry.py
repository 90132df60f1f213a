"""The detectors in force, in the order in which they see each observation."""

from sidecar.detectors.base import Detector
from sidecar.detectors.failures import FailureDetector
from sidecar.detectors.gpu import GpuDetector
from sidecar.detectors.loss_spike import SpikeDetector
from sidecar.detectors.lost_output import LostOutputDetector
from sidecar.detectors.nan_gradient import GradientDetector
from sidecar.detectors.nan_loss import LossDetector
from sidecar.detectors.resources import ResourceDetector
from sidecar.detectors.slowdown import SlowdownDetector
from sidecar.detectors.stall.detector import LivenessDetector

DETECTORS: tuple[type[Detector], ...] = (
    LossDetector,
    GradientDetector,
    SpikeDetector,
    LivenessDetector,
    SlowdownDetector,
    ResourceDetector,
    LostOutputDetector,
    GpuDetector,
    FailureDetector,  # last, so that at the end it sees whether anything else explains the exit status
)
