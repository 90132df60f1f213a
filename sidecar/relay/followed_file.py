"""The copier's work on a file that the job writes itself."""

import contextlib
import math
import os
import time
from collections import deque

from sidecar.relay.backlog import LAST_PART_BYTES
from sidecar.relay.channels import PIPE_BYTES, Channel
from sidecar.relay.listener import Listener
from sidecar.relay.placement import REMEMBERED_BYTES
from sidecar.relay.protocol import Message
from sidecar.relay.sharing import LateWriters
from sidecar.relay.streams import Stream

FOLLOW_SECONDS, BEHIND_SECONDS = 0.25, 0.01
NOTICE_RETRY_SECONDS = 0.05
SEARCH_SECONDS = 1.0
REREAD_BYTES = 4096
# After the job's end the monitor gets this long to catch up on a file. Then it is given only the last part.
CATCH_UP_SECONDS = 60.0


class FollowedFile(Stream):
    """The job writes to the user's file itself, and this reads along.

    We hold the same open file as the job, so we see its position: the bytes before it are the job's, and a process
    that opens the file later writes beyond it. Notices go through that open file too, so the job writes on after them.
    """

    def __init__(self, channel: Channel, late_writers: LateWriters, listener: Listener, earlier: list[Stream]) -> None:
        super().__init__(channel, listener, earlier)
        self._fd, self._state, self._late_writers = channel.destination, channel.state, late_writers
        self._notices: deque[tuple[int, int, bytes]] = deque()
        """Ours, which the listener must not get: the positions between which each lies, and its text."""
        self._end = self._state.position
        self._searched_at = -math.inf
        self._mark, self._ended_at = 0, math.inf
        self._has_warned = False

    def read(self) -> None:
        for stream in self._earlier:
            stream.read()
        self._find_end()
        while self._state.position < self._end and not self._listener.is_behind():
            start, end, notice = self._state.position, min(self._end, self._state.position + PIPE_BYTES), b""
            if self._notices and self._notices[0][0] <= start:
                _, end, notice = self._notices.popleft()
            elif self._notices:
                end = min(end, self._notices[0][0])
            data = os.pread(self.channel.source, max(end - start, 0), start).replace(notice, b"", 1)
            self._state.position = max(start, end)
            if data:
                self._listener.copy(self.channel.kind, data)

    def tick(self, now: float) -> None:
        if now - self._ended_at > CATCH_UP_SECONDS and self._mark - self._state.position > LAST_PART_BYTES:
            self._listener.tell(Message.DROPPED, self._mark - LAST_PART_BYTES - self._state.position)
            self._state.position = self._mark - LAST_PART_BYTES
        with contextlib.suppress(OSError):  # a stale mount, say, of which the job hears by itself
            if not self._listener.finished:
                self.read()
        self._write_notices(now)
        if self._state.position < self._end and not self._listener.finished:
            self.due_at = now + BEHIND_SECONDS
        elif self._placement.due_at() is None:
            self.due_at = max(now + FOLLOW_SECONDS, self._listener.gathering()[0])
        else:
            self.due_at = now + NOTICE_RETRY_SECONDS

    def end_of_job(self) -> None:
        self._placement.end_of_job()
        self._ended_at, self._searched_at = time.monotonic(), -math.inf
        self.tick(self._ended_at)
        self._mark = self._end

    def is_copied(self) -> bool:
        return self._state.position >= min(self._mark, self._end) or self._listener.finished

    def is_delivered(self) -> bool:
        return self._placement.due_at() is None

    def _find_end(self) -> None:
        position, size = os.lseek(self._fd, 0, os.SEEK_CUR), os.fstat(self._fd).st_size
        if max(position, size) < self._end:  # the job has cut the file short, and writes on from there
            self._state.position = self._end = max(position - REREAD_BYTES, 0)
            self._notices.clear()
        end = min(position, size)
        if end > self._end and self._late_writers.share_the_jobs_position():
            self._state.position = end
            self._warn()
        elif size > max(end, self._end) and not self._has_warned:
            end = max(end, min(size, self._end_beyond_the_position(size)))
        self._end = max(self._end, end)

    def _end_beyond_the_position(self, size: int) -> int:
        """Bytes there are a stranger's, or the job has gone back in the file, or has opened it a second time."""
        if time.monotonic() - self._searched_at < SEARCH_SECONDS:
            return 0
        self._searched_at = time.monotonic()
        if (furthest := self._late_writers.furthest_write_of_the_job()) is None:
            self._warn()
            return 0
        return furthest if self._ended_at == math.inf else size

    def _warn(self) -> None:
        if not self._has_warned:
            self._has_warned = True
            self._listener.tell(Message.FILE_SHARED, self._fd)

    def _write_notices(self, now: float) -> None:
        if self._placement.due_at() is None:
            return
        try:
            start, size = os.lseek(self._fd, 0, os.SEEK_CUR), os.fstat(self._fd).st_size
            if start < size:
                if self._ended_at == math.inf:
                    return  # a notice here would overwrite something
                start = os.lseek(self._fd, 0, os.SEEK_END)
            tail = min(start, REMEMBERED_BYTES)
            self._placement.resume_after(os.pread(self.channel.source, tail, start - tail))
            if notice := self._placement.overdue(now):
                os.write(self._fd, notice)
                self._notices.append((start, os.lseek(self._fd, 0, os.SEEK_CUR), notice))
        except OSError:
            self._placement.overdue(math.inf)
