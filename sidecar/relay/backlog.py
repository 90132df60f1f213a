"""What the monitor has yet to read: a bounded queue of whole frames. No I/O."""

import zlib
from collections import deque

from sidecar.relay.protocol import HEADER, Message, frame

MAX_BYTES = 64 * 1024 * 1024
MAX_BYTES_SAVED = 7 * MAX_BYTES
"""By compression. With more than that waiting, the verdict would come too late."""
FRAME_OVERHEAD_BYTES = 128
BATCH_BYTES = 64 * 1024
MAX_EVENTS_KEPT_FROM_A_GAP = 256

_PROBE_BYTES = 256
_OUTPUT = (Message.STDOUT, Message.STDERR, Message.MERGED)
_Frame = tuple[Message, bytes | bytearray]


class _Compressed(bytes):
    """A payload that is expanded again when its turn comes."""

    full_length: int
    repeats: bool
    """The payload was these bytes over and over. That is the fastest kind of flood, and too fast for zlib."""

    @classmethod
    def of(cls, payload: bytes | bytearray) -> "_Compressed":
        period = payload.find(payload[:_PROBE_BYTES], 1)
        repeats = 0 < period <= len(payload) // 2 and payload.startswith(payload[period:])
        stored = cls(payload[:period] if repeats else zlib.compress(payload, 1))
        stored.full_length, stored.repeats = len(payload), repeats
        return stored

    def expanded(self) -> bytes:
        if self.repeats:
            return (self * (self.full_length // len(self) + 1))[: self.full_length]
        return zlib.decompress(self)


class Backlog:
    """Frames wait here in order. When it is full, output can be compressed, and failing that the oldest is dropped.

    Frames that were taken are kept for as long as they may lie unread in the socket, in case their reader dies.
    """

    def __init__(self) -> None:
        self.size = 0
        self._saved = 0
        self._frames: deque[_Frame] = deque()
        # The gap lies before all of `_frames`. It swallows output, but not the signals among it.
        self._gap_bytes = 0
        self._gap_events: deque[_Frame] = deque(maxlen=MAX_EVENTS_KEPT_FROM_A_GAP)
        self._taken: deque[_Frame] = deque()
        self._taken_bytes = 0

    def __bool__(self) -> bool:
        return bool(self._frames or self._gap_bytes or self._gap_events)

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

    def compress_one(self) -> bool:
        """Returns whether there was a frame left to try. A flood repeats itself, so it shrinks many times over."""
        if self._saved < MAX_BYTES_SAVED:
            for from_end, (message, payload) in enumerate(reversed(self._frames), 1):
                if message in _OUTPUT and not isinstance(payload, _Compressed):
                    smaller = _Compressed.of(payload)
                    self._frames[-from_end] = message, smaller
                    self.size -= len(payload) - len(smaller)
                    self._saved += len(payload) - len(smaller)
                    return True
        return False

    def drop_oldest(self) -> None:
        """Until it is no longer full."""
        while self.is_full():
            message, payload = self._pop()
            if message in _OUTPUT:
                self._gap_bytes += _full_length(payload)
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
            message, stored = self._pop()
            self._taken.append((message, stored.expanded() if isinstance(stored, _Compressed) else stored))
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

    def _pop(self) -> _Frame:
        message, stored = self._frames.popleft()
        self.size -= len(stored) + FRAME_OVERHEAD_BYTES
        self._saved -= _full_length(stored) - len(stored)
        return message, stored

    def _push_front(self, item: _Frame) -> None:
        self.size += len(item[1]) + FRAME_OVERHEAD_BYTES
        self._frames.appendleft(item)


def _full_length(payload: bytes | bytearray) -> int:
    return payload.full_length if isinstance(payload, _Compressed) else len(payload)


def _length(item: _Frame) -> int:
    return HEADER.size + len(item[1])
