from unittest import mock

from hypothesis import given
from hypothesis import strategies as st

from sidecar.relay import backlog
from sidecar.relay.backlog import Backlog
from sidecar.relay.protocol import FrameReader, Message

CAP, SOCKET = 2000, 500
STEPS = st.tuples(st.sampled_from(["out", "err", "signal", "take", "read", "die", "store"]), st.integers(1, 900))


@given(st.lists(STEPS, max_size=80))
def test_across_drops_and_deaths_every_byte_is_delivered_or_declared_and_no_signal_is_lost(steps):
    queue, reader, wire = Backlog(), FrameReader(), b""
    written, signals, received = [], [], []
    with mock.patch.multiple(backlog, MAX_BYTES=CAP, BATCH_BYTES=300):
        for action, size in steps:
            if action in ("out", "err"):
                stream = Message.STDOUT if action == "out" else Message.STDERR
                data = bytes((len(written) + i) % 251 for i in range(size))
                written += [(stream, byte) for byte in data]
                queue.add(stream, data)
            elif action == "signal":
                signals.append(b"%d" % size)
                queue.add(Message.SIGNAL, signals[-1])
            elif action == "take" and len(wire) <= SOCKET:
                wire += queue.take(SOCKET)
            elif action == "read":
                received += reader.feed(wire[:size])
                wire = wire[size:]
            elif action == "store":
                queue.store_one()
            elif action == "die":
                # A frame that was read in part is sent again whole.
                queue.put_back(len(wire))
                reader, wire = FrameReader(), b""
            queue.drop_oldest()
            assert queue.size <= CAP
        while queue:
            wire += queue.take(SOCKET)
    position = 0
    for kind, payload in received + reader.feed(wire):
        if kind is Message.SIGNAL:
            assert payload == signals.pop(0)
        elif kind is Message.DROPPED:
            position += int(payload)
        else:
            assert [(kind, byte) for byte in payload] == written[position : position + len(payload)]
            position += len(payload)
    assert (position, signals, queue.size) == (len(written), [], 0)


def test_small_writes_to_one_stream_become_one_frame():
    queue = Backlog()
    for stream, data in [(Message.STDOUT, b"a"), (Message.STDOUT, b"b"), (Message.STDERR, b"c")]:
        queue.add(stream, data)
    assert FrameReader().feed(queue.take(SOCKET)) == [(Message.STDOUT, b"ab"), (Message.STDERR, b"c")]


@given(st.binary(min_size=1, max_size=300), st.integers(1, 70_000), st.binary(max_size=3))
def test_a_flood_that_repeats_itself_comes_back_whole_even_with_something_new_at_its_end(line, length, end):
    payload = (line * (length // len(line) + 1))[:length] + end
    queue = Backlog()
    queue.add(Message.STDOUT, payload)
    queue.store_one()
    assert queue.take(0).endswith(payload)
