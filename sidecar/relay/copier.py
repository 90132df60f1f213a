"""The copier: the process that moves the job's output, and sees the listener through to its verdict."""

import contextlib
import errno
import math
import os
import select
import signal
import time
from dataclasses import dataclass
from operator import attrgetter

from sidecar.relay import job, linux, signals
from sidecar.relay.channels import Channel, RelayState
from sidecar.relay.followed_file import FollowedFile
from sidecar.relay.linux import Wait
from sidecar.relay.listener import Listener
from sidecar.relay.protocol import Message
from sidecar.relay.sharing import LateWriters
from sidecar.relay.streams import RelayedStream, Stream

NAME, STANDBY_NAME = "output-copier", "output-standby"
MAX_FAILURES = 3
IDLE_TICK_SECONDS, CLOSING_TICK_SECONDS = 1.0, 0.05
# A tick that is nearly due is done while we are awake anyway. While closing, that is after every event.
EARLY_TICK_SECONDS = 0.2
# For a `tee` of the job's own to pass on its last lines. Orphaned workers may hold the pipe for ever.
STRAGGLER_SECONDS = 0.25
# A job that ends this soon after a signal was told to end, and nobody wants to wait for a reader that has stopped.
ENDED_BY_SIGNAL_WITHIN_SECONDS = 30.0
# Without the wrapper, the end of the output is how a script knows that the verdict and the report are there.
HELD_FOR_THE_VERDICT_SECONDS = 12.0


@dataclass
class Relay:
    """What the wrapper sets up, and every copier inherits."""

    channels: list[Channel]
    state: RelayState
    listener: Listener
    wrapper_pid: int
    job_pid: int
    job_start_time: int | None

    def descriptors(self) -> list[int]:
        return [*(fd for channel in self.channels for fd in channel.descriptors()), *self.listener.descriptors()]

    def let_go_of_closed_channels(self) -> None:
        for channel in self.channels:
            if channel.state.is_closed and channel.is_held:
                channel.close()
                if channel.kind is Message.STDOUT:  # the next program in the pipeline may end
                    channel.release_destination()

    def plain_waits(self) -> list[Wait]:
        return [(c.source, select.POLLIN, c.copy_plainly) for c in self.channels if c.stage and c.is_held]


def run_copier(relay: Relay, link: int | None) -> None:
    """`link` leads to the wrapper. In its own process group, the copier outlives a SIGKILL of the job's."""
    os.setpgrp()
    if link is not None:
        relay.state.copier_failures -= 1
    relay.let_go_of_closed_channels()
    try:
        Copier(relay, link).run()
    except Exception:
        relay.state.copier_failures += 1
        raise


def _stand_by(relay: Relay, link: int) -> None:
    """Once the wrapper is gone, this process holds the channels in its place, and takes over if the copier dies."""
    while not linux.ready([(link, select.POLLIN, bool)]):
        pass
    if relay.state.copier_failures < MAX_FAILURES:
        linux.set_title([NAME])
        run_copier(relay, None)
        return
    job.warn_unwatched("its output could not be copied for analysis")
    while waits := relay.plain_waits():
        for copy in linux.ready(waits):
            copy()


class Copier:
    """One thread that never waits for anything but `poll`.

    When the job has ended, the copier gives stragglers a moment, marks the end of each stream, and tells the listener.
    Once the verdict and the output up to the marks are delivered, it lets the wrapper exit. It stays for as long as
    any process of the job can still write, or the listener carries on.
    """

    def __init__(self, relay: Relay, link: int | None) -> None:
        self._relay, self._state, self._listener = relay, relay.state, relay.listener
        self._link = link
        """To the wrapper, or to the standby after it."""
        self._standby: int | None = None
        self._children = linux.open_pipe()
        signals.report_signals([signal.SIGCHLD], self._children.write_end)
        self._streams: list[Stream] = []
        self._listener.open(self._state, self._notify)
        for channel in relay.channels:
            self._streams.append(self._stream_for(channel))
        self._held = [*self._streams]
        """The streams whose destination we have not let go of."""
        self._closed: list[Stream] = []
        """Those whose channel the wrapper and the standby know to be closed."""
        self._tick_at = 0.0
        self._ended_at = self._wrapper_gone_at = math.inf
        self._signalled_at = -math.inf
        self._returncode: int | None = None
        self._has_marked_the_end = self._has_told_the_end = self._has_concluded = False
        self._is_blocked = self._is_over = False
        self._has_told_of_the_wrapper = self._state.wrapper_is_gone
        self._reported_errors = {0, errno.EPIPE, errno.ECONNRESET}

    def run(self) -> None:
        while not self._is_over:
            self._serve()
        self._end_standby()

    def _serve(self) -> None:
        """Waits for one event that is more than a line passing through, and does what is due then."""
        listener, waits, due_at = self._listener, [], self._listener.due_at
        for stream in self._streams:
            waits += stream.waits()
            due_at = min(due_at, stream.due_at)
        waits += listener.waits()
        if self._link is not None:
            waits.append((self._link, select.POLLIN, self._read_link))
        # Last, because a child's death closes descriptors that are listed before.
        waits.append((self._children.read_end, select.POLLIN, self._reap))
        waiter = linux.Waiter(waits)
        speaker = max(self._streams, key=attrgetter("heard_at"), default=None)
        if not (speaker and self._ended_at == math.inf and speaker.trickle(waiter, due_at)):
            for action in waiter.ready(min(due_at, self._tick_at) - time.monotonic()):
                action()
        now = time.monotonic()
        if now >= listener.due_at:
            listener.tick(now)
        for stream in self._streams:
            if now >= stream.due_at:
                stream.tick(now)
            if stream.closed_at != math.inf and stream not in self._closed:
                self._tick_at = 0.0
        if now >= self._tick_at - EARLY_TICK_SECONDS:
            self._tick(now)

    def _stream_for(self, channel: Channel) -> Stream:
        if channel.stage:
            return RelayedStream(channel, channel.stage, self._listener, [*self._streams])
        late_writers = LateWriters(channel.destination, self._relay.wrapper_pid, self._relay.job_pid)
        return FollowedFile(channel, late_writers, self._listener, [*self._streams])

    def _notify(self, notice: bytes) -> None:
        for stream in self._streams:
            if stream.channel.kind is not Message.STDOUT:
                stream.notify(notice)

    def _tick(self, now: float) -> None:
        self._report_lost_output()
        self._keep_terminals_alike()
        if self._is_blocked != (is_blocked := any(stream.is_blocked(now) for stream in self._streams)):
            self._is_blocked = is_blocked
            self._listener.tell(Message.BLOCKED, int(is_blocked))
        if self._ended_at == math.inf:
            self._look_for_the_end(now)
        if self._ended_at < math.inf and not self._has_concluded:
            self._conclude(now)
        if self._listener.finished:
            self._state.listener_has_finished = True
        self._let_go(now)
        may_be_over = self._ended_at < math.inf or (self._state.wrapper_is_gone and not self._has_told_of_the_wrapper)
        is_closing = may_be_over and not self._has_concluded
        self._is_over = self._has_concluded and not self._is_needed()
        self._tick_at = now + (CLOSING_TICK_SECONDS if is_closing else IDLE_TICK_SECONDS)

    def _is_needed(self) -> bool:
        return not self._listener.finished or any(s.is_needed() or not s.is_delivered() for s in self._streams)

    def _look_for_the_end(self, now: float) -> None:
        relay = self._relay
        if self._state.job_has_ended:
            self._ended_at, self._returncode = now, self._state.returncode
        elif self._state.wrapper_is_gone and linux.start_time(relay.job_pid) != relay.job_start_time:
            # Only SIGKILL ends the wrapper without a word. A job that goes at the same moment was killed with it.
            self._ended_at, self._returncode = now, None if self._has_told_of_the_wrapper else -signal.SIGKILL
        elif now - self._wrapper_gone_at > STRAGGLER_SECONDS and not self._has_told_of_the_wrapper:
            self._has_told_of_the_wrapper = True
            self._listener.tell(Message.WRAPPER_KILLED, relay.wrapper_pid)

    def _conclude(self, now: float) -> None:
        streams = self._streams
        if not self._has_marked_the_end:
            could_write = any(stream.is_needed() for stream in streams) or self._state.has_orphans
            if could_write and now - self._ended_at < STRAGGLER_SECONDS:
                return
            self._has_marked_the_end = True
            for stream in streams:
                stream.end_of_job()
            self._report_lost_output()
        if not self._has_told_the_end and all(stream.is_copied() for stream in streams):
            self._has_told_the_end = True
            self._listener.end_of_job(self._returncode)
        if self._has_told_the_end and (self._listener.finished or self._listener.carries_on):
            was_told_to_end = self._ended_at - self._signalled_at < ENDED_BY_SIGNAL_WITHIN_SECONDS
            if all(stream.is_delivered() or (was_told_to_end and stream.is_blocked(now)) for stream in streams):
                self._state.wrapper_may_exit = self._has_concluded = True
                self._wake_wrapper()

    def _let_go(self, now: float) -> None:
        """Whoever reads the user's streams must see them end when they would have without us."""
        closed = [stream for stream in self._streams if stream.closed_at != math.inf]
        if needs_new_standby := closed != self._closed:
            self._closed = closed
            self._wake_wrapper()
        for stream in [stream for stream in self._held if self._may_release(stream, now)]:
            self._held.remove(stream)
            stream.release_destination()
            needs_new_standby = True
        if needs_new_standby:
            self._end_standby()
        if self._link is None and self._is_needed():
            with contextlib.suppress(OSError):
                self._standby, self._link = linux.fork(
                    [STANDBY_NAME], self._relay.descriptors(), lambda link: _stand_by(self._relay, link)
                )

    def _may_release(self, stream: Stream, now: float) -> bool:
        if stream.closed_at == math.inf or stream.is_needed() or not stream.is_delivered():
            return False
        if not self._state.wrapper_is_gone:
            return stream.channel.kind is Message.STDOUT
        closed_earlier = self._state.wrapper_may_exit and stream.closed_at < self._wrapper_gone_at < math.inf
        return closed_earlier or self._listener.finished or now - stream.closed_at > HELD_FOR_THE_VERDICT_SECONDS

    def _end_standby(self) -> None:
        if self._standby is not None and self._link is not None:
            os.kill(self._standby, signal.SIGKILL)
            os.close(self._link)
            self._standby = self._link = None

    def _wake_wrapper(self) -> None:
        if self._link is not None and not self._state.wrapper_is_gone:
            linux.send(self._link)

    def _read_link(self) -> None:
        """The wrapper sends the number of each signal that it gets."""
        assert self._link is not None
        self._tick_at, now = 0.0, time.monotonic()
        if not (numbers := linux.receive(self._link)):
            os.close(self._link)
            self._standby = self._link = None
            if not self._state.wrapper_is_gone:
                self._state.wrapper_is_gone, self._wrapper_gone_at = True, now
        for number in filter(None, numbers):
            self._listener.tell(Message.SIGNAL, number)
            if number not in signals.HARMLESS:
                self._signalled_at = now

    def _reap(self) -> None:
        os.read(self._children.read_end, select.PIPE_BUF)
        with contextlib.suppress(ChildProcessError):
            while (ended := os.waitpid(-1, os.WNOHANG))[0]:
                if ended[0] == self._standby:
                    self._standby = None
                self._listener.child_ended(*ended)

    def _report_lost_output(self) -> None:
        for number in {channel.state.lost_errno for channel in self._relay.channels} - self._reported_errors:
            self._reported_errors.add(number)
            self._listener.tell(Message.WRITE_FAILED, number)
            text = f"sidecar: some of the job's output could not be written, and is lost: {os.strerror(number)}.\n"
            self._notify(text.encode())

    def _keep_terminals_alike(self) -> None:
        resized = False
        for channel in self._relay.channels:
            if channel.terminal and channel.is_held:
                channel.terminal.pass_on_modes()
                resized |= channel.terminal.copy_size()
        if resized and self._ended_at == math.inf:
            # The terminal's own SIGWINCH may have come before the job could see the new size.
            signals.signal_group_of(self._relay.job_pid, signal.SIGWINCH)
