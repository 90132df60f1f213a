"""The short-lived process that reads or copies checkpoints for the monitor.

The monitor so stays small, and can leave behind a read that hangs on a dead mount. The task comes as a line of JSON on
standard input, and each result leaves as a line on standard output.
"""

import contextlib
import json
import os
import sys
import threading
from collections.abc import Iterable, Iterator

import msgspec

from sidecar.observations.checkpoints import CheckpointChecked
from sidecar.sources.checkpoints.check import check
from sidecar.sources.checkpoints.layout import StoredCheckpoint
from sidecar.sources.checkpoints.task import WorkerTask, encode


def check_in_turn(
    checkpoints: Iterable[StoredCheckpoint], *, sample_only: bool, drop_cache: bool
) -> Iterator[CheckpointChecked]:
    """Up to the first good one. A sample comes first: it finds most ruined ones at once, and is an early answer."""
    for checkpoint in checkpoints:
        yield (result := check(checkpoint, sample=True))
        if result.partial and not sample_only:
            yield (result := check(checkpoint, drop_cache=drop_cache))
        if result.state == "good":
            return


def main() -> None:
    task = msgspec.convert(json.loads(sys.stdin.buffer.readline()), WorkerTask)
    results: Iterable[msgspec.Struct]
    if task.keep_in:
        from sidecar.sources.checkpoints.keep import keep

        results = keep(task.checkpoints[0], task.keep_in, task.earlier_copy)
    else:
        threading.Thread(target=_exit_with_the_monitor, daemon=True).start()
        results = check_in_turn(task.checkpoints, sample_only=task.sample_only, drop_cache=task.drop_cache)
    for result in results:
        with contextlib.suppress(BrokenPipeError):  # a copy is finished even after the monitor has gone
            sys.stdout.buffer.write(encode(result))
            sys.stdout.buffer.flush()
    os._exit(0)


def _exit_with_the_monitor() -> None:
    os.read(0, 1)
    os._exit(0)
