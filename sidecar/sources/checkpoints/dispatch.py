"""Does what the engine asks for, in at most two worker processes: one that checks, and one that copies."""

import itertools
import json
import logging
import os
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Iterable

import msgspec

import sidecar
from sidecar.job.checkpoints import CheckpointTracker
from sidecar.observations import Observation
from sidecar.observations.checkpoints import CheckpointChecked, CheckpointCopied, CheckpointRequest, WorkerEnded
from sidecar.sources.checkpoints.layout import StoredCheckpoint
from sidecar.sources.checkpoints.source import CheckpointSource
from sidecar.sources.checkpoints.task import WorkerTask, encode

MAX_CHECKED_AT_ONCE = 64
SAMPLE_EVERY_SECONDS, SAMPLES_SAVED_UP = 30.0, 20
"""A job that saves more often than this has, after a while, only its newest checkpoints sampled."""
_PROGRAM = "import sys; sys.path[:] = sys.argv[1:]; from sidecar.sources.checkpoints.worker import main; main()"

_worker_numbers = itertools.count()
logger = logging.getLogger(__name__)


class CheckpointWorkers:
    """The monitor's main thread calls this, and never touches the disk here. Results arrive through `deliver`."""

    def __init__(
        self, source: CheckpointSource, tracker: CheckpointTracker, deliver: Callable[[Observation], None]
    ) -> None:
        self._source, self._tracker, self._deliver = source, tracker, deliver
        tracker.keeping = bool(source.keep_in)
        self._checker: _Worker | None = None
        self._copier: _Worker | None = None
        self._last_copy: str | None = None
        self._samples_paid_until = time.monotonic() - SAMPLES_SAVED_UP * SAMPLE_EVERY_SECONDS

    def work(self, ending: bool) -> bool:
        """Starts what the tracker asks for, and returns whether anything is under way.

        At the end there is little time, so a check that the request no longer begins with gives way. A check ends when
        the monitor does. A copy goes on by itself, since its original may be gone.
        """
        request, self._tracker.searching = self._tracker.request(), self._source.searching
        self._source.hold_all, self._source.mentions = request.hold, self._tracker.mentions
        self._source.resumed_within = self._tracker.timeline.resumed_within
        self._source.set_urgent(self._tracker.in_trouble)
        if request.keep and not self._copier:
            task = WorkerTask(
                checkpoints=self._files_of([request.keep]), keep_in=self._source.keep_in, earlier_copy=self._last_copy
            )
            self._copier = _Worker(task, self._pass_on) if task.checkpoints else None
        if ending and self._checker and request.check and request.check[0] not in self._checker.paths:
            self._checker.cancel()
            self._checker = None
        if request.check and not self._checker and (ending or self._can_afford(request)):
            task = WorkerTask(
                checkpoints=self._files_of(request.check[:MAX_CHECKED_AT_ONCE]),
                sample_only=request.sample_only,
                drop_cache=not ending and not request.hold,  # else a copy follows, or the user's resume
            )
            self._checker = _Worker(task, self._pass_on) if task.checkpoints else None
        return bool(self._copier or (self._checker and request.check))

    def note_end(self, ended: WorkerEnded) -> None:
        if self._checker and self._checker.number == ended.worker:
            self._checker = None
        if self._copier and self._copier.number == ended.worker:
            self._copier = None

    def _files_of(self, paths: Iterable[str]) -> list[StoredCheckpoint]:
        return [stored for path in paths if (stored := self._source.files_of(path))]

    def _can_afford(self, request: CheckpointRequest) -> bool:
        if not request.sample_only or self._source.keep_in:
            return True
        now = time.monotonic()
        paid_until = max(self._samples_paid_until, now - SAMPLES_SAVED_UP * SAMPLE_EVERY_SECONDS) + SAMPLE_EVERY_SECONDS
        if paid_until <= now:
            self._samples_paid_until = paid_until
        return paid_until <= now

    def _pass_on(self, result: Observation) -> None:
        match result:
            case CheckpointChecked():
                logger.info("The checkpoint %s is %s. %s", result.path, result.state, result.reason)
            case CheckpointCopied(done=True):
                logger.info("Copied %s to %s", result.path, result.copy)
                self._last_copy = result.written
            case CheckpointCopied(problem=""):
                self._source.copies = (*self._source.copies[-3:], result.copy)
            case CheckpointCopied():
                logger.info("Could not copy %s: %s", result.path, result.problem)
        self._deliver(result)


class _Worker:
    """One process, and the thread that passes on its results. If it dies, each checkpoint still gets an answer."""

    def __init__(self, task: WorkerTask, deliver: Callable[[Observation], None]) -> None:
        self.paths = [checkpoint.path for checkpoint in task.checkpoints]
        self.number = next(_worker_numbers)
        self._task, self._deliver = task, deliver
        self._process: subprocess.Popen[bytes] | None = None
        self._cancelled = False
        threading.Thread(target=self._run, name="checkpoint worker", daemon=True).start()

    def cancel(self) -> None:
        self._cancelled = True
        if self._process:
            self._process.kill()

    def _run(self) -> None:
        answered: set[str] = set()
        try:
            with self._start() as process:
                self._pass_on_results(process, answered)
            problem = f"our reader ended with status {process.returncode}" if process.returncode else None
        except (OSError, ValueError) as error:
            problem = f"our reader failed ({error})"
        left = next((stored for stored in self._task.checkpoints if stored.path not in answered), None)
        if problem and left and not self._cancelled:
            path, version, reason = left.path, left.version, f"It could not be checked: {problem}."
            if self._task.keep_in:
                self._deliver(CheckpointCopied(path=path, version=version, problem=problem))
            else:
                self._deliver(CheckpointChecked(path=path, version=version, state="unverified", reason=reason))
        self._deliver(WorkerEnded(worker=self.number))

    def _start(self) -> subprocess.Popen[bytes]:
        descriptors = [descriptor for stored in self._task.checkpoints for descriptor in stored.descriptors]
        import_path = [*filter(os.path.isabs, sys.path), os.path.dirname(sidecar.__path__[0])]
        try:
            # It holds none of the user's streams or folders, so nobody waits for it.
            self._process = subprocess.Popen(
                [sys.executable, "-I", "-S", "-c", _PROGRAM, *import_path],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=subprocess.DEVNULL,
                pass_fds=descriptors,
                cwd="/",
                env=os.environ | {"OPENBLAS_NUM_THREADS": "1"},
                start_new_session=True,
            )
        finally:
            for descriptor in descriptors:
                os.close(descriptor)
        return self._process

    def _pass_on_results(self, process: subprocess.Popen[bytes], answered: set[str]) -> None:
        assert process.stdin and process.stdout
        if self._cancelled:
            process.kill()
        process.stdin.write(encode(self._task))
        process.stdin.flush()
        for line in process.stdout:
            result: CheckpointChecked | CheckpointCopied
            if self._task.keep_in:
                result = msgspec.convert(json.loads(line), CheckpointCopied)
                is_last = result.done or bool(result.problem)
            else:
                result = msgspec.convert(json.loads(line), CheckpointChecked)
                is_last = self._task.sample_only or not result.partial
            if is_last:
                answered.add(result.path)
            self._deliver(result)
