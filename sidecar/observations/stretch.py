"""Many uneventful readings at once, so that a huge log costs no Python call for each line."""

from typing import TYPE_CHECKING, TypeAlias

from msgspec import Struct

if TYPE_CHECKING:  # NumPy is loaded only once there is bulk to read
    import numpy as np
    from numpy.typing import NDArray

Column: TypeAlias = "NDArray[np.float64]"


class Stretch(Struct, frozen=True, kw_only=True, eq=False):
    """The values of the readings that came between one reading of a curve and the next one that was handed on.

    Nothing happens in a stretch: no counter goes back, no total changes, no value turns or stops being finite or
    zero, the loss does not leap, and no error is printed. `parsing.stretches` sees to that. Each column holds
    the values that were printed, in order, and is None if there were none.
    """

    steps: "Column | None" = None
    """As long as `losses`; NaN for a loss that was printed without a step."""
    epochs: "Column | None" = None
    """Likewise."""
    losses: "Column | None" = None
    """Of the first loss of the reading that carries the stretch."""
    lines_back: "NDArray[np.intp] | None" = None
    """For each of `losses`, how many lines before that reading it was printed."""
    grad_norms: "Column | None" = None
    learning_rates: "Column | None" = None
    lone_grad_norms: "Column | None" = None
    """Where gradient norms have lines of their own: for each of `losses`, the last one before it."""
