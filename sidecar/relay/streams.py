"""The copier's work on one channel, and how it relays a pipe or pseudo-terminal."""

import contextlib
import errno
import math
import os
import select
import time
from collections import deque

from sidecar.relay import linux
from sidecar.relay.channels import PIPE_BYTES, Channel
from sidecar.relay.linux import Pipe, Wait, Waiter
from sidecar.relay.listener import Listener
from sidecar.relay.outlet import Outlet, discard
from sidecar.relay.placement import Placement
from sidecar.relay.protocol import Message

BLOCKED_AFTER_SECONDS = 1.0
TERMINAL_READ_BYTES = 16 * 1024
# Each write that wakes us costs the job time, so small ones in quick succession are left to pile up.
SMALL_READ_BYTES = 1024
BRIEF_PAUSE_SECONDS, LONG_PAUSE_SECONDS = 0.001, 0.025
# A job that fills its pipe during a pause has to wait. This is half of the smallest pipe.
BULK_BYTES = 2048
BULK_REMEMBERED_SECONDS = 10.0


class Stream:
    def __init__(self, channel: Channel, listener: Listener, earlier: list["Stream"]) -> None:
        """`earlier` streams are read first: the last step on stdout must come before the traceback on stderr."""
        self.channel, self._listener, self._earlier = channel, listener, earlier
        self.due_at = 0.0
        """When `tick` has something to do."""
        self.heard_at = -math.inf
        self.closed_at = math.inf if channel.is_held else 0.0
        self._placement = Placement(terminal=os.isatty(channel.destination))

    def notify(self, notice: bytes) -> None:
        self._placement.add(notice, time.monotonic())
        self.due_at = 0.0

    def waits(self) -> list[Wait]:
        return []

    def is_blocked(self, now: float) -> bool:
        return False

    def is_listening(self) -> bool:
        """Whether new output would end a wait for `waits`."""
        return False

    def trickle(self, waiter: Waiter, due_at: float) -> bool:
        """Passes on single lines for as long as nothing else happens. Returns whether there were any."""
        return False

    def read(self) -> None:
        raise NotImplementedError

    def tick(self, now: float) -> None:
        raise NotImplementedError

    def end_of_job(self) -> None:
        """Marks how much output there is now. A process that goes on writing is not waited for."""
        raise NotImplementedError

    def is_copied(self) -> bool:
        """Whether the listener has the output up to that mark."""
        raise NotImplementedError

    def is_delivered(self) -> bool:
        """Whether the user has the output up to that mark, and all notices."""
        raise NotImplementedError

    def is_needed(self) -> bool:
        """Whether a process of the job depends on the copier for this stream."""
        return False

    def release_destination(self) -> None:
        self.channel.release_destination()


class RelayedStream(Stream):
    """Moves output from the source to the stage, looks at it there, and moves it on to the user.

    The source is read only while the stage is empty, so a slow reader holds up the job as it would without us.
    """

    def __init__(self, channel: Channel, stage: Pipe, listener: Listener, earlier: list[Stream]) -> None:
        super().__init__(channel, listener, earlier)
        self._stage, self._scratch = stage, linux.open_pipe(2 * PIPE_BYTES)
        self._outlet = Outlet(channel.destination, channel.state)
        self._pieces: deque[tuple[memoryview, bool]] = deque()
        """What is yet to be written, and whether it is the job's (and so lies in the stage) or a notice."""
        self._staged = self._taken = self._mark = 0
        self._at_end = not channel.is_held
        self._blocked_since = math.inf
        # Errors that were held back would reach the monitor after the steps that followed them.
        self._may_pause_long = not (self._outlet.has_reader or channel.terminal or channel.kind is Message.STDERR)
        self._resume_at = 0.0
        self._idle_since = self._bulk_at = -math.inf
        self._room = 0
        self._newest = b""
        if channel.is_held:
            self._room = linux.pipe_size(self._scratch.read_end)
            if size := linux.unread_bytes(stage.read_end):  # left by a copier that was killed
                written = self._outlet.already_written(linux.peek(stage.read_end, self._scratch, size))
                self._look_at(size - discard(stage.read_end, written))

    def waits(self) -> list[Wait]:
        if self._pieces:
            return [(self._outlet.fd, select.POLLOUT, self._write)]
        if self._at_end or self._resume_at:
            return []
        source = (self.channel.source, select.POLLIN, self._read_in_order)
        return [source, (self._outlet.fd, select.POLLERR, self._reader_left)] if self._outlet.has_reader else [source]

    def is_blocked(self, now: float) -> bool:
        return now - self._blocked_since > BLOCKED_AFTER_SECONDS

    def is_listening(self) -> bool:
        return not (self._pieces or self._at_end or self._resume_at)

    def trickle(self, waiter: Waiter, due_at: float) -> bool:
        """Most output takes this way. Each line finds the processor's caches cold, so every call left out counts."""
        now, (ripe_at, wanted_at) = time.monotonic(), self._listener.gathering()
        if now >= ripe_at or self._placement.waiting or not all(s.is_listening() for s in (self, *self._earlier)):
            return False
        source, terminal, scratch = self.channel.source, self.channel.terminal, self._scratch
        poll, move, (stage, stage_entry) = waiter.poller.poll, self._outlet.move, self._stage
        only_output, due_at, room = [(source, select.POLLIN)], min(due_at, wanted_at), self._room_to_read()
        too_quick = LONG_PAUSE_SECONDS if self._may_pause_long else BRIEF_PAUSE_SECONDS
        lines, unwritten, heard_at = [], b"", self._idle_since
        with contextlib.suppress(OSError):  # `read` meets the same error, and deals with it
            while now < ripe_at and now < due_at and poll((due_at - now) * 1000) == only_output:
                if (now := time.monotonic()) - heard_at < too_quick:
                    break
                if not (size := os.splice(source, stage_entry, room, flags=os.SPLICE_F_NONBLOCK)):
                    break
                if terminal:
                    terminal.pass_on_modes()
                unwritten, heard_at = linux.peek(stage, scratch, size), now
                lines.append(unwritten)
                if (unwritten := unwritten[move(stage, unwritten) :]) or size >= BULK_BYTES:
                    break
        if lines:
            self._end_trickle(lines, unwritten, heard_at)
        return bool(lines)

    def read(self) -> None:
        if not self._pieces:
            self._pause_after(self._take())
            self._write()

    def tick(self, now: float) -> None:
        if now >= self._resume_at:
            self._resume_at = 0.0
        self._write()

    def end_of_job(self) -> None:
        limit = self._taken + 2 * PIPE_BYTES
        while self._taken < limit and self._take():
            pass
        self._mark = self._taken + (0 if self._at_end else linux.unread_bytes(self.channel.source))
        self._placement.end_of_job()
        self._write()
        try:
            self._outlet.check_delayed_writes()
        except OSError as error:
            self.channel.state.lost_errno = error.errno or errno.EIO

    def is_copied(self) -> bool:
        return self._taken >= self._mark or self._at_end

    def is_delivered(self) -> bool:
        has_notices = self._placement.due_at() is not None or not all(is_job for _, is_job in self._pieces)
        return not has_notices and (self._taken - self._staged >= self._mark or not self.channel.is_held)

    def is_needed(self) -> bool:
        return self.channel.is_held or bool(self._pieces)

    def release_destination(self) -> None:
        super().release_destination()
        if self._outlet.fd != self.channel.destination:
            os.close(self._outlet.fd)
        self._outlet = Outlet(self.channel.destination, self.channel.state)

    def _end_trickle(self, lines: list[bytes], unwritten: bytes, heard_at: float) -> None:
        """Catches up on all that `read` does for each line."""
        data = b"".join(lines)
        self.heard_at = self._idle_since = heard_at
        if len(lines[-1]) >= BULK_BYTES:
            self._bulk_at = heard_at
        self._taken += len(data)
        self._placement.output(data)
        self._listener.copy(self.channel.kind, data)
        if unwritten:
            self._staged = len(unwritten)
            self._pieces.append((memoryview(unwritten), True))
            self._write()

    def _read_in_order(self) -> None:
        for stream in (*self._earlier, self):
            stream.read()

    def _room_to_read(self) -> int:
        return min(self._room - self._staged, TERMINAL_READ_BYTES if self.channel.terminal else PIPE_BYTES)

    def _take(self) -> int:
        """Moves what has come to the stage, and returns its size."""
        terminal, source, room = self.channel.terminal, self.channel.source, self._room_to_read()
        if self._at_end or room <= 0:
            return 0
        try:
            size = os.splice(source, self._stage.write_end, room, flags=os.SPLICE_F_NONBLOCK)
        except BlockingIOError:
            return 0
        except OSError as error:  # EIO is a pseudo-terminal's end of file. Linux 5.10 cannot splice from one.
            size = 0
            if error.errno == errno.EINVAL:
                try:
                    size = os.write(self._stage.write_end, os.read(source, select.PIPE_BUF))
                except BlockingIOError:
                    return 0
                except OSError:
                    pass
        if terminal:
            terminal.pass_on_modes()
        self._at_end = not size
        self._look_at(size)
        return size

    def _look_at(self, size: int) -> None:
        """Copies the newest `size` bytes of the stage to the listener, and queues them with any notice that fits."""
        if not size:
            return
        data = linux.peek(self._stage.read_end, self._scratch, self._staged + size)[self._staged :]
        self._staged += len(data)
        self._taken += len(data)
        before, notice, after = self._placement.output(data)
        if before:
            self._pieces.append((memoryview(before), True))
        if notice:
            self._pieces.append((memoryview(notice), False))
        if after:
            self._pieces.append((memoryview(after), True))
        self._newest = data
        self._listener.copy(self.channel.kind, data)

    def _offer_the_file(self) -> None:
        """The newest output has been written in one piece. A listener that is behind can read it there later."""
        if self._listener.is_behind() and (place := self._outlet.place_of_last_move(len(self._newest))):
            self._listener.note_written(self._newest, *place)

    def _write(self) -> None:
        while self._pieces or (self._placement.waiting and self._queue_overdue_notice()):
            (piece, is_job), reader_has_left = self._pieces[0], False
            try:
                size = self._outlet.move(self._stage.read_end, piece) if is_job else self._outlet.write(piece)
                if piece.obj is self._newest and size == len(self._newest):
                    self._offer_the_file()
            except BlockingIOError:
                self._blocked_since = min(self._blocked_since, time.monotonic())
                self.due_at = math.inf
                return
            except OSError as error:  # later output is tried all the same: a full disk may be cleared
                size = len(piece)
                if is_job:
                    discard(self._stage.read_end, size)
                    self.channel.state.lost_errno = error.errno or errno.EIO
                reader_has_left = isinstance(error, ConnectionError)
            self._blocked_since = math.inf
            if is_job:
                self._staged -= size
            self._pieces.popleft()
            if size < len(piece):
                self._pieces.appendleft((piece[size:], is_job))
            if reader_has_left:
                self._stop_reading()
        self.due_at = self._resume_at or math.inf
        if self._placement.waiting:
            self.due_at = min(self.due_at, self._placement.due_at() or math.inf)
        if self._at_end and self.channel.is_held:
            self.channel.state.is_closed, self.closed_at = True, time.monotonic()
            self.channel.close()

    def _queue_overdue_notice(self) -> bool:
        if notice := self._placement.overdue(time.monotonic()):
            self._pieces.append((memoryview(notice), False))
        return bool(notice)

    def _reader_left(self) -> None:
        self._stop_reading()
        self._write()

    def _stop_reading(self) -> None:
        """After `| head`, the job's next write fails, as it would have without us. The listener gets what has come."""
        self._take()
        self._at_end = True

    def _pause_after(self, size: int) -> None:
        if not size:
            return
        now = self.heard_at = time.monotonic()
        waited, pause = now - self._idle_since, 0.0
        if size >= BULK_BYTES:
            self._bulk_at = now
        if self._may_pause_long and now - self._bulk_at > BULK_REMEMBERED_SECONDS:
            pause = LONG_PAUSE_SECONDS if waited < LONG_PAUSE_SECONDS else 0.0
        elif size < SMALL_READ_BYTES and waited < BRIEF_PAUSE_SECONDS:
            pause = BRIEF_PAUSE_SECONDS
        self._idle_since, self._resume_at = now + pause, now + pause if pause else 0.0
