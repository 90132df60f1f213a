"""The monitor process of `watch`: the copier's frames in, notices and the exit status out."""

import contextlib
import errno
import json
import logging
import os
import signal
import socket
import threading
import time
from collections.abc import Iterator
from typing import Any, NoReturn

from sidecar.model import BlindSpot
from sidecar.monitor.left_running import LeftRunning
from sidecar.monitor.loop import LAST_CHECK_SECONDS, LAST_READ_SECONDS, Monitor
from sidecar.monitor.plan import Plan
from sidecar.monitor.publisher import DELIVERY_SECONDS
from sidecar.monitor.slurm import SQUEUE_SECONDS, srun_notice
from sidecar.monitor.termination import KILL_SECONDS
from sidecar.observations import (
    JobExit,
    LogChunk,
    LogEnd,
    LogGap,
    OutputBlocked,
    OutputDiskFull,
    SignalSeen,
    SourceStatus,
)
from sidecar.relay.batches import DUE_SECONDS
from sidecar.relay.protocol import FrameReader, Message, frame
from sidecar.sources.registry import watch_sources
from sidecar.system.process_tree import JobTree

THREAD_STACK_BYTES = 8 << 20
"""The default follows `ulimit -s`, which some jobs raise to gigabytes."""
LAST_OUTPUT_SECONDS = 2 * DUE_SECONDS + 0.1
"""For the copier's last batch of a trainer whose end it cannot see."""

log = logging.getLogger(__name__)

_STREAMS = {Message.STDOUT: "stdout", Message.STDERR: "stderr", Message.MERGED: "output"}
_IMPATIENT_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGQUIT)


class Link:
    """Our end of the socket to the copier."""

    def __init__(self, fd: int) -> None:
        self._socket = socket.socket(fileno=fd)
        self._socket.set_inheritable(False)
        self._socket.setblocking(True)
        self._lock = threading.Lock()

    def frames(self) -> Iterator[tuple[Message, bytes]]:
        reader = FrameReader()
        with contextlib.suppress(OSError):
            while data := self._socket.recv(1 << 18):
                yield from reader.feed(data)

    def send(self, message: Message, text: str = "") -> None:
        with self._lock, contextlib.suppress(OSError):
            self._socket.sendall(frame(message, text.encode()))


def main(fd: int) -> NoReturn:
    threading.stack_size(THREAD_STACK_BYTES)
    link = Link(fd)
    frames = link.frames()
    start = json.loads(next(frames)[1])
    plan = Plan.from_text(start["config"])
    settings, since, restarted = plan.settings, start["started_at"], start["restarts"] > 0
    tree = JobTree(start["trainer_pid"] or start["pid"])
    monitor = Monitor(plan, tree, since, lambda text: link.send(Message.NOTICE, text), restarted=restarted)
    monitor.on_calm = lambda is_calm: link.send(Message.CALM, str(int(is_calm)))
    threading.Thread(target=FrameTranslator(link, monitor, tree, plan, start).run, args=[frames], daemon=True).start()
    if not restarted and (notice := srun_notice(plan.command)):
        monitor.remark(notice)

    monitor.follow(watch_sources(settings, tree, plan.command, since, restarted=restarted))

    stopping = settings.stop_grace + KILL_SECONDS if monitor.stopper.busy else 0
    concluding = stopping + LAST_READ_SECONDS + SQUEUE_SECONDS + LAST_CHECK_SECONDS + monitor.longest_wait_for_nodes
    link.send(Message.EXTEND, f"{concluding + 2:.0f}")
    report = monitor.conclude()
    if status := monitor.stopped_status(report):
        link.send(Message.STATUS, str(status))
    link.send(Message.EXTEND, f"{max(DELIVERY_SECONDS, settings.linger) + 4:.0f}")
    monitor.await_delivery(report)
    monitor.close()
    link.send(Message.DONE)
    os._exit(0)  # a thread may be stuck in a driver or on a dead disk


class FrameTranslator:
    """Turns the copier's frames into observations, in a thread of its own."""

    def __init__(self, link: Link, monitor: Monitor, tree: JobTree, plan: Plan, start: dict[str, Any]) -> None:
        self._link, self._monitor, self._plan, self._job_pid = link, monitor, plan, start["pid"]
        started_after_boot = (start["started_tick"] or 0) / os.sysconf("SC_CLK_TCK")
        self._left_running = LeftRunning(tree, monitor.engine.job, start["wrapper_pid"], started_after_boot)
        self._known_trainer: int = start["trainer_pid"]
        """Found by an earlier monitor, after the first process had ended."""
        self._blind_spots: list[BlindSpot] = []
        self._first_has_ended = self._job_has_ended = False

    def run(self, frames: Iterator[tuple[Message, bytes]]) -> None:
        self._monitor.deliver(SourceStatus(source="output", up=True))
        for message, payload in frames:
            if message is Message.SIGNAL and self._first_has_ended:
                if int(payload) in _IMPATIENT_SIGNALS:
                    self._monitor.hurry.set()
            elif not self._job_has_ended:
                self._translate(message, payload)
        os._exit(0)  # the copier is gone, and its successor starts a monitor of its own

    def _translate(self, message: Message, payload: bytes) -> None:
        deliver = self._monitor.deliver
        match message:
            case Message.STDOUT | Message.STDERR | Message.MERGED:
                deliver(LogChunk(source=_STREAMS[message], data=payload))
            case Message.DROPPED:
                deliver(LogGap(source="output", dropped_bytes=int(payload)))
            case Message.BLOCKED:
                deliver(OutputBlocked(blocked=payload == b"1"))
            case Message.SIGNAL:
                deliver(SignalSeen(number=int(payload)))
            case Message.WRITE_FAILED:
                text = f"Some of the job's output was lost: {os.strerror(int(payload))}."
                self._admit(BlindSpot("output_lost", text))
                if int(payload) in (errno.ENOSPC, errno.EDQUOT):
                    deliver(OutputDiskFull())
            case Message.FILE_SHARED:
                text = "Another process writes to the job's output file, which is not analysed while it does."
                self._admit(BlindSpot("output_shared", f"{text} Redirect with >> to share a file."))
                self._monitor.remark(f"warning: {text}")
            case Message.WRAPPER_KILLED:
                log.info("The wrapper was killed, so the job's exit status will not be known")
                self._monitor.remark(
                    f"warning: `sidecar watch` (pid {int(payload)}) was killed. The job (pid {self._job_pid}) runs on "
                    f"and is still watched. To stop it: kill {self._job_pid}"
                )
            case Message.EXIT if not self._first_has_ended:
                self._first_has_ended = True
                threading.Thread(target=self._await_the_end, kwargs=json.loads(payload), daemon=True).start()

    def _admit(self, spot: BlindSpot) -> None:
        self._blind_spots.append(spot)
        self._monitor.deliver(SourceStatus(source="output", up=True, blind_spots=tuple(self._blind_spots)))

    def _await_the_end(self, returncode: int | None, cpu_seconds: float) -> None:
        """The job's first process has ended. Unless it failed, it may have been only a launcher."""
        try:
            trainer = self._known_trainer
            if not (trainer or returncode or self._monitor.stopper.busy):
                trainer = self._left_running.find_trainer(cpu_seconds) or 0
            if trainer:
                self._carry_on_with(trainer)
                self._left_running.wait(self._monitor.hurry.is_set)
                time.sleep(LAST_OUTPUT_SECONDS)
                if self._left_running.held_the_trainer():
                    returncode = None
        finally:
            self._job_has_ended = True
            for stream in _STREAMS.values():
                self._monitor.deliver(LogEnd(source=stream))
            self._monitor.deliver(JobExit(code=None) if returncode is None else JobExit.from_returncode(returncode))

    def _carry_on_with(self, trainer: int) -> None:
        log.info("The first process has ended, and the job goes on in pid %d", trainer)
        self._monitor.remark(
            f"warning: the command has ended, but left pid {trainer} running. That is still watched: sidecar report "
            f"{self._plan.run_id}"
        )
        self._monitor.write_report_so_far()
        self._link.send(Message.CARRY_ON, str(trainer))
