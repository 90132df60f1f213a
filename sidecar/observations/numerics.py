"""What a log says about mixed-precision training."""

from sidecar.observations import Observation

LOW_SCALE = 1.0
"""Most loss scalers go no lower."""
COLLAPSED_SCALE = 2.0**-12


class Overflow(Observation, frozen=True, kw_only=True):
    """An update was skipped because its gradients were not finite. Now and then, that is routine."""

    source: str
    line: int
    text: str
    scale: float | None
    """The loss scale after the overflow, if it was printed."""
    rule: str = ""
    steps: int = 1
    rank: int | None = None
