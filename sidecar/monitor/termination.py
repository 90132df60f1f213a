"""Ends a job's whole process tree: the only code that ever touches the job."""

import contextlib
import threading
import time
from collections.abc import Callable, Iterable

import psutil

from sidecar.system.process_tree import SHELLS, JobTree

STACKS_SECONDS = 10.0
KILL_SECONDS = 5.0


class Termination:
    """Stacks first, then SIGTERM, the grace period, and SIGKILL for whatever is left of the tree."""

    def __init__(self, tree: JobTree, grace: float, say: Callable[[str], None]) -> None:
        self.stacks_taken = threading.Event()
        self.signalled = False
        self.done = False
        self._tree, self._grace, self._say = tree, grace, say
        threading.Thread(target=self._run, daemon=True).start()

    def _run(self) -> None:
        try:
            self.stacks_taken.wait(STACKS_SECONDS)
            if self._tree.root in self._alive():
                self._terminate()
                self._kill()
        finally:
            self.done = True

    def _terminate(self) -> None:
        """Launchers pass SIGTERM on, and a second one can abort a checkpoint: only those without a parent get ours."""
        told: set[psutil.Process] = set()
        deadline = time.monotonic() + self._grace
        while alive := self._alive():
            for process in set(_heads(alive)) - told:
                told.add(process)
                self._signal(process.terminate)
            if time.monotonic() >= deadline or not self.signalled:
                return
            time.sleep(0.1)

    def _kill(self) -> None:
        deadline = time.monotonic() + KILL_SECONDS
        while (alive := self._alive()) and time.monotonic() < deadline:
            for process in alive:
                self._signal(process.kill)
            time.sleep(0.1)
        if alive:
            self._say(f"Could not stop process {', '.join(str(process.pid) for process in alive[:10])}.")

    def _signal(self, send: Callable[[], None]) -> None:
        # Set first: the job's exit can be seen before `send` returns.
        before, self.signalled = self.signalled, True
        try:
            send()
        except psutil.Error:
            self.signalled = before

    def _alive(self) -> list[psutil.Process]:
        return self._tree.members(fresh=True)


def _heads(alive: list[psutil.Process]) -> Iterable[psutil.Process]:
    """The processes to which nobody would pass a signal on. Shells do not."""
    parents, launchers = {}, set()
    for process in alive:
        with contextlib.suppress(psutil.Error):
            parents[process.pid] = process.ppid()
            if process.name() not in SHELLS:
                launchers.add(process.pid)
    for process in alive:
        ancestor = parents.get(process.pid)
        while ancestor in parents and ancestor not in launchers:
            ancestor = parents[ancestor]
        if ancestor not in launchers:
            yield process
