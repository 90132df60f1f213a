"""The monitor process of `watch`: the relay's frames in, notices and the exit status out."""

import contextlib
import errno
import json
import os
import signal
import socket
import threading
from collections.abc import Iterator
from typing import NoReturn

from sidecar.monitor.loop import LAST_READ_SECONDS, Monitor
from sidecar.monitor.plan import Plan
from sidecar.monitor.publisher import DELIVERY_SECONDS
from sidecar.monitor.stop import stopped_status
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
from sidecar.relay.protocol import FrameReader, Message, frame
from sidecar.sources.registry import watch_sources
from sidecar.system.process_tree import JobTree

_STREAMS = {Message.STDOUT: "stdout", Message.STDERR: "stderr", Message.MERGED: "output"}
_IMPATIENT_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGQUIT)


class Link:
    """Our end of the socket to the relay."""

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
    link = Link(fd)
    frames = link.frames()
    start = json.loads(next(frames)[1])
    plan = Plan.from_text(start["config"])
    settings, since, restarted = plan.settings, start["started_at"], start["restarts"] > 0
    tree = JobTree(start["pid"])
    monitor = Monitor(plan, tree, since, lambda text: link.send(Message.NOTICE, text), restarted=restarted)
    threading.Thread(target=_listen, args=(frames, monitor), daemon=True).start()

    monitor.follow(watch_sources(settings, tree, plan.command, since, restarted=restarted))

    stopping = settings.stop_grace + KILL_SECONDS if monitor.stopper.busy else 0
    link.send(Message.EXTEND, f"{stopping + LAST_READ_SECONDS + 2:.0f}")
    report = monitor.conclude()
    if report.state == "stopped":
        link.send(Message.STATUS, str(stopped_status(report)))
    link.send(Message.EXTEND, f"{max(DELIVERY_SECONDS, settings.linger) + 2:.0f}")
    monitor.await_delivery(report)
    monitor.close()
    link.send(Message.DONE)
    os._exit(0)  # a thread may be stuck in a driver or on a dead disk


def _listen(frames: Iterator[tuple[Message, bytes]], monitor: Monitor) -> None:
    exited = False
    monitor.deliver(SourceStatus(source="output", up=True))
    for message, payload in frames:
        if exited:
            if message is Message.SIGNAL and int(payload) in _IMPATIENT_SIGNALS:
                monitor.hurry.set()
        elif message in _STREAMS:
            monitor.deliver(LogChunk(source=_STREAMS[message], data=payload))
        elif message is Message.DROPPED:
            monitor.deliver(LogGap(source="output", dropped_bytes=int(payload)))
        elif message is Message.BLOCKED:
            monitor.deliver(OutputBlocked(blocked=payload == b"1"))
        elif message is Message.WRITE_FAILED and int(payload) in (errno.ENOSPC, errno.EDQUOT):
            monitor.deliver(OutputDiskFull())
        elif message is Message.SIGNAL:
            monitor.deliver(SignalSeen(number=int(payload)))
        elif message is Message.EXIT:
            exited = True
            for stream in _STREAMS.values():
                monitor.deliver(LogEnd(source=stream))
            monitor.deliver(JobExit.from_returncode(int(payload)))
    os._exit(0)  # the relay is gone
