"""A job that `sidecar-capture` runs in another container: its process, its signals, its output and its end."""

import contextlib
import os
import signal
from collections.abc import Iterator, Sequence

import psutil

from sidecar.model import BlindSpot
from sidecar.observations import SIGNAL_BASE, JobExit, LogChunk, LogGap, Observation, SignalSeen, SourceStatus
from sidecar.relay.capture_folder import LOG, CapturedState, pid_namespace, read_state
from sidecar.sources.base import Source
from sidecar.sources.files.naming import shown
from sidecar.sources.logs import LogSource
from sidecar.system.process_tree import JobTree


class CapturedSource(Source):
    name = "job"
    interval = 0.5

    def __init__(self, tree: JobTree, folder: str) -> None:
        super().__init__()
        self._tree, self._folder = tree, folder
        self._known: CapturedState | None = None
        self._said_waiting = self._ended = False

    def poll(self) -> Iterator[Observation]:
        if self._ended:
            return
        if found := read_state(self._folder):
            yield from self._news(*found)
        elif not (self._known or self._said_waiting):
            self._said_waiting = True
            yield self._blind(f"No job has started under `sidecar-capture {self._folder}`.")

    def last_poll(self) -> Iterator[Observation]:
        return self.poll()

    def _news(self, state: CapturedState, alive: bool) -> Iterator[Observation]:
        before, self._known = self._known, state
        if before is None:
            yield self._adopt(state, alive)
            before = CapturedState(state.pid, state.pid_namespace)
        if state.signal is not None and state.signal != before.signal:
            yield SignalSeen(number=state.signal)
        if state.dropped_bytes > before.dropped_bytes:
            yield LogGap(source=shown(_log_in(self._folder)), dropped_bytes=state.dropped_bytes - before.dropped_bytes)
        if not alive:
            self._ended = True
            # Only SIGKILL ends the capture without a word, and the container's job goes with it.
            code = -signal.SIGKILL if state.returncode is None else state.returncode
            yield JobExit.from_shell_status(SIGNAL_BASE - code if code < 0 else code)

    def _adopt(self, state: CapturedState, alive: bool) -> SourceStatus:
        if state.pid_namespace != pid_namespace():
            return self._blind("The job's processes cannot be seen. In the Pod, set shareProcessNamespace: true.")
        if alive or not psutil.pid_exists(state.pid):  # otherwise the pid is someone else's by now
            self._tree.adopt(state.pid)
        return SourceStatus(source=self.name, up=True)

    def _blind(self, message: str) -> SourceStatus:
        return SourceStatus(source=self.name, up=False, blind_spots=(BlindSpot("no_process", message),))


class CapturedLogs(LogSource):
    """Follows the job's output beside the user's own logs, and admits what was rotated away unread."""

    def __init__(self, folder: str, patterns: Sequence[str], tree: JobTree, since: float) -> None:
        super().__init__([*patterns, _log_in(folder)], tree, find_output=False, since=since, resume=False)
        self._folder, self._source = folder, shown(_log_in(folder))
        self._read_bytes = 0

    def poll(self) -> Iterator[Observation]:
        return self._counted(super().poll())

    def last_poll(self) -> Iterator[Observation]:
        yield from self._counted(super().last_poll())
        if (found := read_state(self._folder)) and not found[1]:
            with contextlib.suppress(OSError):
                logged = found[0].rotated_bytes + os.path.getsize(_log_in(self._folder))
                if logged > self._read_bytes:
                    yield LogGap(source=self._source, dropped_bytes=logged - self._read_bytes)

    def _counted(self, observations: Iterator[Observation]) -> Iterator[Observation]:
        for observation in observations:
            if isinstance(observation, LogChunk) and observation.source.startswith(self._source):
                self._read_bytes += len(observation.data)
            yield observation


def _log_in(folder: str) -> str:
    return os.path.abspath(os.path.join(folder, LOG))
