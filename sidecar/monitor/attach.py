"""The monitor of `attach`, for a job that something else started."""

import contextlib
import os
import signal
import sys
import threading
import time
from collections.abc import Sequence
from pathlib import Path
from types import FrameType
from typing import NoReturn

import psutil

from sidecar.model import BlindSpot
from sidecar.monitor.loop import Monitor
from sidecar.monitor.plan import make_plan
from sidecar.observations import SourceStatus
from sidecar.render.style import Style
from sidecar.render.words import printable
from sidecar.settings import Settings
from sidecar.sources.registry import attach_sources
from sidecar.system.process_tree import JobTree


def attach(settings: Settings, mistakes: Sequence[str]) -> NoReturn:
    """`mistakes` describes the settings that were wrong and are left out."""
    tree, since = JobTree(), time.time()
    sources = attach_sources(settings, tree, since)
    first_file = next((Path(path).name for path in (*settings.log, *settings.metrics)), None)
    plan = make_plan(settings, _command_of(settings.pid), Style.of(sys.stderr), settings.match or first_file or "job")
    told_to_end = threading.Event()
    monitor = Monitor(plan, tree, since, _say)
    if mistakes:
        message = printable(f"Watching without the settings that are wrong. {' '.join(mistakes)}")
        _say(f"sidecar: error: {message}\n")
        monitor.deliver(SourceStatus(source="settings", up=False, blind_spots=(BlindSpot("wrong_setting", message),)))

    def end(number: int, _: FrameType | None) -> None:
        # Kubernetes sends SIGTERM just after the trainer's exit, when the verdict has yet to be delivered.
        if monitor.ending or (number == signal.SIGINT and monitor.engine.job.lifecycle.exit):
            monitor.hurry.set()
        monitor.ending = True
        told_to_end.set()

    under_nohup = signal.getsignal(signal.SIGHUP) is signal.SIG_IGN
    for number in (signal.SIGINT, signal.SIGTERM, *[signal.SIGHUP] * (not under_nohup)):
        signal.signal(number, end)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGTERM])  # in a container, it is held back until now
    monitor.follow(sources)
    monitor.await_delivery(monitor.conclude())
    if settings.stay:
        told_to_end.wait()
    monitor.close()
    os._exit(0)  # a thread may be stuck in a driver or on a dead disk


def _say(text: str) -> None:
    with contextlib.suppress(OSError):
        os.write(2, text.encode())


def _command_of(pid: int | None) -> list[str]:
    try:
        return psutil.Process(pid).cmdline() if pid else []
    except psutil.Error:
        return []
