"""What the benchmarks share."""

import contextlib
import os
import subprocess
import time
import uuid
from typing import NamedTuple

from sidecar.relay.supervisor import MODULE
from tests.live import SIDECAR

WATCH = [*SIDECAR, "watch", "--"]


class Row(NamedTuple):
    measure: str
    result: str
    target: str = ""
    holds: bool = True


class Cost(NamedTuple):
    cpu_seconds: float
    wall_seconds: float
    peak_megabytes: float
    printed: str


def cost_of(lab, command):
    printed = lab.folder / "printed"
    with printed.open("w") as file:
        began = time.perf_counter()
        _, _, usage = os.wait4(lab.start(command, stdout=file, stderr=subprocess.DEVNULL).pid, 0)
        wall = time.perf_counter() - began
    return Cost(usage.ru_utime + usage.ru_stime, wall, usage.ru_maxrss / 1024, printed.read_text())


@contextlib.contextmanager
def destination(lab, kind):
    """A descriptor to print to. `cat` empties a pipe or a terminal."""
    path = lab.folder / uuid.uuid4().hex
    if kind in ("a file", "an appended file"):
        descriptor = os.open(path, os.O_WRONLY | os.O_CREAT | (0 if kind == "a file" else os.O_APPEND))
    else:
        reader, descriptor = os.pipe() if kind == "a pipe" else os.openpty()
        lab.start(["cat"], stdin=reader)
        os.close(reader)
    yield descriptor
    os.close(descriptor)
    path.unlink(missing_ok=True)


def monitor_of(lab):
    return next((process for process in lab.processes() if MODULE in process.cmdline()), None)
