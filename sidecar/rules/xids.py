"""What NVIDIA's Xid codes mean for a training job, from NVML and in logs alike.

The source is the Xid catalogue in NVIDIA's documentation. A code for which it asks for a reset is FATAL if the GPU has
stopped working, and SUSPECT if a job that does not use the failed part can go on.
"""

from enum import IntEnum
from typing import NamedTuple


class Gravity(IntEnum):
    COUNTED = 0
    """A mere notice."""
    APPLICATION = 1
    """A kernel's own fault."""
    WARNING = 2
    """Worth a look, but never taken for the cause of a failure."""
    SUSPECT = 3
    """A job may live through it. If the job fails instead, this is why."""
    FATAL = 4


class GpuFault(NamedTuple):
    gravity: Gravity
    what: str = ""
    advice: str = ""


RESUME = "Move the job to another GPU"
RESET = f"{RESUME}. Have this one reset (nvidia-smi --gpu-reset), and replaced if it happens again."
REBOOT = f"{RESUME}, best on another node. Have this node rebooted and the card's seating, power and cooling checked."
LINKS = f"{RESUME}. Have the links checked (nvidia-smi nvlink --errorcounters) and the GPU reset."
RESTART = "Only the process that used that memory is stopped: restart the job. Have the GPU reset when it is free."
LATER = "The job can go on. Have this GPU reset when it is free, and tested (dcgmi diag) if this comes back."
TEST = "No action is needed while the job runs well. If it repeats, have the GPU tested (dcgmi diag)."

XIDS = {
    # A kernel's exception, an illegal address, and the reset of its channel.
    **dict.fromkeys((13, 31, 43), GpuFault(Gravity.APPLICATION)),
    # The clean-up after another error, and a row of memory that was remapped in time.
    **dict.fromkeys((45, 63), GpuFault(Gravity.COUNTED)),
    46: GpuFault(Gravity.FATAL, "has stopped processing", RESET),
    48: GpuFault(Gravity.FATAL, "had a double-bit ECC error", RESET),
    62: GpuFault(Gravity.FATAL, "halted its internal microcontroller", RESET),
    64: GpuFault(Gravity.FATAL, "failed to retire or remap faulty memory", RESET),
    74: GpuFault(Gravity.FATAL, "had an NVLink error", LINKS),
    79: GpuFault(Gravity.FATAL, "has fallen off the bus", REBOOT),
    92: GpuFault(Gravity.WARNING, "is correcting single-bit ECC errors at a high rate", TEST),
    94: GpuFault(Gravity.SUSPECT, "had a contained memory error", RESTART),
    95: GpuFault(Gravity.FATAL, "had an uncontained memory error", RESET),
    109: GpuFault(Gravity.SUSPECT, "timed out on a context switch, through a fault of its own or a kernel's", RESET),
    110: GpuFault(Gravity.FATAL, "had a security fault", REBOOT),
    119: GpuFault(Gravity.FATAL, "got no answer from its GSP firmware", RESET),
    120: GpuFault(Gravity.FATAL, "had an error in its GSP firmware", RESET),
    136: GpuFault(Gravity.SUSPECT, "failed to bring up an NVLink", LINKS),
    140: GpuFault(Gravity.FATAL, "had an ECC error that it could not recover from", RESET),
    143: GpuFault(Gravity.FATAL, "failed to initialise", RESET),
    # Each covers fatal and harmless cases, which only the kernel's log tells apart.
    **dict.fromkeys(range(144, 151), GpuFault(Gravity.SUSPECT, "reported an NVLink error", LINKS)),
    151: GpuFault(
        Gravity.FATAL, "failed to rotate its encryption keys", f"{RESUME}, and restart this virtual machine."
    ),
    154: GpuFault(Gravity.SUSPECT, "needs a reset or a reboot, says its driver", RESET),
    155: GpuFault(Gravity.SUSPECT, "lost an NVLink", LINKS),
    156: GpuFault(Gravity.SUSPECT, "retired a faulty part of itself", RESET),
    158: GpuFault(Gravity.FATAL, "had a fatal timeout", RESET),
}
