"""The job's processes: cheap sweeps all the time, threads and stacks on request."""

import threading
import time
from collections.abc import Iterator

import psutil

from sidecar.model import BlindSpot
from sidecar.observations import Observation, SourceStatus
from sidecar.settings import StackMode
from sidecar.sources.base import Source
from sidecar.sources.inspections import Inspector
from sidecar.sources.sweeps import Sweeper
from sidecar.system.process_tree import JobTree

SWEEP_CPU_SHARE = 0.001
MIN_INTERVAL = 2.0
MAX_INTERVAL = 10.0
QUICK_SWEEPS = 4
"""A job builds its tree in its first moments, so the first sweeps come quickly."""
QUICK_INTERVAL = 0.5

NO_PROCESS = BlindSpot(
    "no_process",
    "The job's process is not visible, so a stall cannot be told from quiet work and is reported late. "
    "Name the process with --pid or --match, or set --stall-after.",
)


class ProcessSource(Source):
    name = "processes"
    interval = QUICK_INTERVAL

    def __init__(self, tree: JobTree, stacks: StackMode = "nonblocking") -> None:
        super().__init__()
        self._tree = tree
        self._sweeper = Sweeper()
        self._inspector = Inspector(stacks)
        self._requested = threading.Event()
        self._root: psutil.Process | None = None
        self._sweeps = 0
        self._status: SourceStatus | None = None

    def request_inspection(self) -> None:
        """The next poll, which this brings forward, yields an `Inspection` whatever can or cannot be seen."""
        self._requested.set()
        self.wake.set()

    def poll(self) -> Iterator[Observation]:
        began = time.thread_time()
        sweep = self._sweeper.sweep(self._tree.sweep())
        self._pace(time.thread_time() - began)
        root = self._tree.root
        if root is not None:
            yield sweep
            if root is not self._root:
                self._root, self._sweeps = root, 0
                self._inspector.check_access(root.pid)
        if self._requested.is_set():
            self._requested.clear()
            inspection = self._inspector.inspect(sweep.processes)
            yield from self._status_change()
            yield inspection
        else:
            yield from self._status_change()
            self._sweeper.refine_memory()

    def last_poll(self) -> Iterator[Observation]:
        if self._tree.root is not None:
            yield self._sweeper.sweep(self._tree.sweep())
        yield from self._status_change()

    def _pace(self, cost: float) -> None:
        self._sweeps += 1
        affordable = min(MAX_INTERVAL, max(MIN_INTERVAL, cost / SWEEP_CPU_SHARE))
        self.interval = QUICK_INTERVAL if self._sweeps < QUICK_SWEEPS else affordable

    def _status_change(self) -> Iterator[SourceStatus]:
        up = self._root is not None
        spot = self._inspector.blind_spot if self._tree.named else NO_PROCESS
        status = SourceStatus(source=self.name, up=up, blind_spots=(spot,) if spot else ())
        if status != self._status:
            self._status = status
            yield status
