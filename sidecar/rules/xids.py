"""What NVIDIA's Xid codes mean for a training job, after the Xid catalogue in NVIDIA's documentation."""

from enum import IntEnum
from typing import NamedTuple


class Gravity(IntEnum):
    COUNTED = 0
    """The application's fault, or a mere notice."""
    WARNING = 1
    """Worth a look, but never taken for the cause of a failure."""
    SUSPECT = 2
    """A job may live through it. If the job fails instead, this is why."""
    FATAL = 3


class GpuFault(NamedTuple):
    gravity: Gravity
    what: str = ""
    advice: str = ""


RESUME = "Resume from the last checkpoint on another GPU"
RESET = f"{RESUME}. Have this one reset (nvidia-smi --gpu-reset), and replaced if it happens again."
REBOOT = f"{RESUME}, best on another node. Have this node rebooted and the card's seating, power and cooling checked."
LINKS = f"{RESUME}. Have the links checked (nvidia-smi nvlink --errorcounters) and the GPU reset."
RESTART = "Only the process that used that memory is stopped: restart the job. Have the GPU reset when it is free."
TEST = "No action is needed while the job runs well. If it repeats, have the GPU tested (dcgmi diag)."

XIDS = {
    # A kernel's exception, an illegal address, the channel's reset, the clean-up after it; a row remapped in time.
    **dict.fromkeys((13, 31, 43, 45, 63), GpuFault(Gravity.COUNTED)),
    48: GpuFault(Gravity.FATAL, "had a double-bit ECC error", RESET),
    62: GpuFault(Gravity.FATAL, "halted its internal microcontroller", RESET),
    64: GpuFault(Gravity.FATAL, "failed to retire or remap faulty memory", RESET),
    74: GpuFault(Gravity.FATAL, "had an NVLink error", LINKS),
    79: GpuFault(Gravity.FATAL, "has fallen off the bus", REBOOT),
    92: GpuFault(Gravity.WARNING, "is correcting single-bit ECC errors at a high rate", TEST),
    94: GpuFault(Gravity.SUSPECT, "had a contained memory error", RESTART),
    95: GpuFault(Gravity.FATAL, "had an uncontained memory error", RESET),
    109: GpuFault(Gravity.WARNING, "timed out on a context switch, through a fault of its own or a kernel's", TEST),
    119: GpuFault(Gravity.FATAL, "got no answer from its GSP firmware", RESET),
    120: GpuFault(Gravity.FATAL, "had an error in its GSP firmware", RESET),
    140: GpuFault(Gravity.FATAL, "had an ECC error that it could not recover from", RESET),
    143: GpuFault(Gravity.FATAL, "failed to initialise", RESET),
    # Each covers fatal and harmless cases, which only the kernel's log tells apart.
    **dict.fromkeys(range(144, 151), GpuFault(Gravity.SUSPECT, "reported an NVLink error", LINKS)),
}
