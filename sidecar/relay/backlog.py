"""What the monitor has yet to read: a bounded queue of whole frames."""

import math
from collections import deque

from sidecar.relay.protocol import HEADER, Message, frame
from sidecar.relay.storage import Compressed, InFile, Repeated, Spill, Stored

MAX_BYTES = 64 * 1024 * 1024
MAX_BYTES_SAVED = 2 << 30
"""By a spill or by compression. With more than that waiting, the verdict would come too late."""
LAST_PART_BYTES = 8 << 20
"""What a monitor still gets that has not caught up long after the job's end."""
FRAME_OVERHEAD_BYTES = 128
BATCH_BYTES = 64 * 1024
MAX_EVENTS_KEPT_FROM_A_GAP = 256

_OUTPUT = (Message.STDOUT, Message.STDERR, Message.MERGED)
_Payload = bytes | bytearray
_Frame = tuple[Message, _Payload]


class Backlog:
    """Frames wait here in order. When it is full, output can be stored, and failing that the oldest is dropped.

    Frames that were taken are kept for as long as they may lie unread in the socket, in case their reader dies.
    """

    def __init__(self) -> None:
        self.size = 0
        self._saved, self._spill = 0, Spill()
        self._frames: deque[tuple[Message, _Payload | Stored]] = deque()
        # The gap lies before all of `_frames`. It swallows output, but not the signals among it.
        self._gap_bytes = 0
        self._gap_events: deque[_Frame] = deque(maxlen=MAX_EVENTS_KEPT_FROM_A_GAP)
        self._taken: deque[_Frame] = deque()
        self._taken_bytes = 0

    def __bool__(self) -> bool:
        return bool(self._frames or self._gap_bytes or self._gap_events)

    @property
    def waiting_bytes(self) -> int:
        """`size` counts only what is in memory."""
        return self.size + self._saved

    def is_full(self) -> bool:
        return self.size > MAX_BYTES

    def holds(self, message: Message) -> bool:
        return any(held is message for held, _ in (*self._gap_events, *self._frames))

    def add(self, message: Message, payload: bytes) -> None:
        if message not in _OUTPUT or len(payload) >= BATCH_BYTES:
            self._frames.append((message, payload))
        elif (batch := self._open_batch(message)) is not None:
            batch += payload
            self.size -= FRAME_OVERHEAD_BYTES
        else:
            self._frames.append((message, bytearray(payload)))
        self.size += len(payload) + FRAME_OVERHEAD_BYTES

    def note_written(self, data: bytes, fd: int, offset: int) -> None:
        """This output can be read back from a file, so if it is the newest frame it need not stay in memory."""
        if self._frames and self._frames[-1][1] is data:
            self._replace(-1, InFile(data, fd, offset))

    def store_one(self) -> bool:
        """Makes the newest frame small that is not so yet. Returns whether there was one left to try."""
        if self._saved < MAX_BYTES_SAVED:
            for from_end, (message, payload) in enumerate(reversed(self._frames), 1):
                if message in _OUTPUT and not isinstance(payload, Stored):
                    self._replace(-from_end, Repeated.of(payload) or self._spill.store(payload) or Compressed(payload))
                    return True
        return False

    def drop_oldest(self, keep: float = math.inf) -> None:
        """Until it is no longer full, and no more than `keep` bytes are waiting."""
        while self.is_full() or self.waiting_bytes > keep:
            message, payload = self._pop()
            if isinstance(payload, Stored):
                self._gap_bytes += payload.full_length
                payload.release()
            elif message in _OUTPUT:
                self._gap_bytes += len(payload)
            elif message is Message.DROPPED:
                self._gap_bytes += int(payload)
            else:
                self._gap_events.append((message, payload))

    def take(self, in_transit: int) -> bytes:
        """The next frames, encoded. Those within the last `in_transit` bytes taken before can still be put back."""
        while self._taken and self._taken_bytes - _length(self._taken[0]) >= in_transit:
            self._taken_bytes -= _length(self._taken.popleft())
        self._close_gap()
        encoded, size = [], 0
        while self._frames and size < BATCH_BYTES:
            self._taken.append(_read_back(*self._pop()))
            encoded.append(frame(*self._taken[-1]))
            size += len(encoded[-1])
        self._taken_bytes += size
        return b"".join(encoded)

    def put_back(self, unread: int) -> None:
        """The reader has died before the last `unread` bytes: its successor starts with the frames that they touch."""
        self._close_gap()
        while unread > 0 and self._taken:
            unread -= _length(self._taken[-1])
            self._push_front(self._taken.pop())
        self._taken.clear()
        self._taken_bytes = 0

    def _open_batch(self, message: Message) -> bytearray | None:
        if self._frames and self._frames[-1][0] is message:
            payload = self._frames[-1][1]
            if isinstance(payload, bytearray) and len(payload) < BATCH_BYTES:
                return payload
        return None

    def _close_gap(self) -> None:
        if self._gap_bytes:
            self._push_front((Message.DROPPED, b"%d" % self._gap_bytes))
            self._gap_bytes = 0
        while self._gap_events:
            self._push_front(self._gap_events.pop())

    def _replace(self, index: int, stored: Stored) -> None:
        self._frames[index] = self._frames[index][0], stored
        self.size -= stored.full_length - len(stored)
        self._saved += stored.full_length - len(stored)

    def _pop(self) -> tuple[Message, _Payload | Stored]:
        message, stored = self._frames.popleft()
        self.size -= len(stored) + FRAME_OVERHEAD_BYTES
        self._saved -= stored.full_length - len(stored) if isinstance(stored, Stored) else 0
        return message, stored

    def _push_front(self, item: _Frame) -> None:
        self.size += len(item[1]) + FRAME_OVERHEAD_BYTES
        self._frames.appendleft(item)


def _read_back(message: Message, payload: _Payload | Stored) -> _Frame:
    if not isinstance(payload, Stored):
        return message, payload
    data = payload.read()
    payload.release()
    return (Message.DROPPED, b"%d" % payload.full_length) if data is None else (message, data)


def _length(item: _Frame) -> int:
    return HEADER.size + len(item[1])
