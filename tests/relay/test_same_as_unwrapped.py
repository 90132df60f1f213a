"""Whatever a job writes, wherever it goes and however the job ends, `watch` changes neither bytes nor status."""

import contextlib
import os
import random
import signal
import sys
import time

import pytest

from tests.live import until
from tests.relay.rig import relay

# Each write is (descriptor, size, whether to pause first). The bytes come from the seed.
JOB = """
import os, random, sys, time
seed, writes, ending = eval(sys.argv[1])
noise = random.Random(seed)
for fd, size, pause in writes:
    time.sleep(pause * .003)
    data = memoryview(noise.randbytes(size))
    while data: data = data[os.write(fd, data):]
if ending[0] == "exit": os._exit(ending[1])
import signal
if ending[1] != 9: signal.signal(ending[1], signal.SIG_DFL)
if ending[0] == "self": os.kill(os.getpid(), ending[1])
if ending[0] == "group": os.killpg(0, ending[1])
open("ready", "w")
time.sleep(600)
"""
SIZES = [1, 2, 80, 4095, 4096, 4097, 65_536, 70_001, 300_000]
SIGNALS = [signal.SIGTERM, signal.SIGINT, signal.SIGHUP, signal.SIGUSR1, signal.SIGKILL, signal.SIGPIPE]
WAYS_TO_END = ["exit", "self", "group", "outside"]


def scenario(seed, way):
    noise = random.Random(seed)
    writes = [(noise.choice([1, 2]), noise.choice(SIZES), noise.randrange(2)) for _ in range(noise.randint(1, 25))]
    signals = [number for number in SIGNALS if way != "outside" or number != signal.SIGKILL]
    number = noise.choice([0, 1, 74, 255] if way == "exit" else signals)
    return [sys.executable, "-S", "-c", JOB, repr((seed, writes, (way, int(number))))], number, noise.random() < 0.5


def outcome(lab, command, destination, merged, number):
    """The return code, and the bytes of each place."""
    names = ["out"] if merged else ["out", "err"]
    (lab.folder / "ready").unlink(missing_ok=True)
    if "file" in destination:
        for name in names:
            (lab.folder / name).write_bytes(b"earlier\n")
        flags = os.O_WRONLY | (os.O_APPEND if destination == "appended file" else os.O_TRUNC)
        readers, writers = [], [os.open(lab.folder / name, flags) for name in names]
    else:
        readers, writers = zip(*[(os.openpty if destination == "terminal" else os.pipe)() for _ in names], strict=True)
    process = lab.start(command, stdout=writers[0], stderr=writers[-1])
    for fd in writers:
        os.close(fd)
    received, still_open = dict.fromkeys(readers, b""), set(readers)
    for fd in readers:
        os.set_blocking(fd, False)
    while still_open or process.poll() is None:
        with contextlib.suppress(FileNotFoundError):
            (lab.folder / "ready").unlink()
            process.send_signal(number)
        before = sum(map(len, received.values()))
        for fd in list(still_open):
            try:
                data = os.read(fd, 8000 if destination == "slow pipe" else 1 << 20)
            except BlockingIOError:
                continue
            except OSError:  # a terminal's end of file
                data = b""
            received[fd] += data
            if not data:
                still_open.remove(fd)
                os.close(fd)
        if destination == "slow pipe" or before == sum(map(len, received.values())):
            time.sleep(0.0005)
    until(lambda: not lab.processes())
    return process.returncode, list(received.values()) or [(lab.folder / name).read_bytes() for name in names]


@pytest.mark.parametrize("way", WAYS_TO_END)
@pytest.mark.parametrize("destination", ["terminal", "pipe", "slow pipe", "file", "appended file"])
def test_wrapped_and_unwrapped_give_the_same_bytes_and_status(lab, destination, way):
    for round_number in range(int(os.environ.get("PROPERTY_ROUNDS", 1))):
        command, number, merged = scenario(f"{destination} {way} {round_number}", way)
        wanted = outcome(lab, command, destination, merged, number)
        assert any(wanted[1])
        assert outcome(lab, relay(command), destination, merged, number) == wanted
