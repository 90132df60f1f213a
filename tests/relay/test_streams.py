"""Output passes unchanged, whatever the user's side does."""

import errno
import os
import random
import signal
import socket
import subprocess

import pytest

from sidecar.relay.protocol import Message
from tests.live import until
from tests.relay.rig import PIPES, frames, has_ended, job, marked, payloads, relay, release, run

ALTERNATING = job("for i in range(2000): os.write(1 + i % 2, b'%d\\n' % i)")
FLOOD = "while True: os.write(1, b'x' * 65536)"


@pytest.mark.parametrize("pty", [False, True])
def test_any_bytes_reach_the_user_and_the_monitor_unchanged(lab, pty):
    data = random.Random(1).randbytes(5_000_000)
    (lab.folder / "data").write_bytes(data)
    assert run(lab, relay(["sh", "-c", "cat data; echo aside >&2"], pty=pty)) == (0, data, b"aside\n")
    assert b"".join(payloads(lab, Message.STDOUT)) == data
    assert payloads(lab, Message.STDERR) == [b"aside\n"]


def test_streams_that_go_to_one_place_keep_their_order(lab):
    wanted = b"".join(b"%d\n" % i for i in range(2000))
    assert run(lab, relay(ALTERNATING), stderr=subprocess.STDOUT)[1] == wanted
    assert b"".join(payloads(lab, Message.MERGED)) == wanted


def test_the_monitor_gets_separate_streams_in_the_order_they_came(lab):
    source = "for i in range(6): os.write(2 - i % 2, b'%d' % i); gate(f'seen-{i}')"
    process = lab.start(relay(job(source)), **PIPES)
    for i in range(6):
        assert (process.stdout if i % 2 else process.stderr).read(1) == b"%d" % i
        release(lab, f"seen-{i}")
    process.wait(60)
    assert frames(lab)[1:-1] == [(Message.STDOUT if i % 2 else Message.STDERR, b"%d" % i) for i in range(6)]


def test_the_last_step_reaches_the_monitor_before_the_error_that_follows_it(lab):
    for _ in range(5):
        run(lab, relay(["sh", "-c", "sleep .1; echo step; echo error >&2"]))
    assert payloads(lab, Message.STDOUT, Message.STDERR) == [b"step\n", b"error\n"] * 5


def test_a_chatty_job_reaches_the_monitor_in_batches(lab):
    run(lab, relay(job("for i in range(300): print(i); time.sleep(.001)")))
    assert len(payloads(lab, Message.STDOUT)) < 100


def test_a_pipe_stays_a_pipe_unless_a_terminal_is_asked_for(lab):
    show = job("print(os.isatty(1), os.isatty(2), *(os.get_terminal_size() if os.isatty(1) else ()))")
    assert run(lab, relay(show))[1] == b"False False\n"
    assert run(lab, relay(show, pty=True))[1] == b"True True 200 50\n"


def test_a_reader_that_leaves_breaks_the_jobs_pipe(lab):
    pipeline = ["bash", "-c", '"$@" | head -1; echo ${PIPESTATUS[0]}', "bash"]
    assert run(lab, pipeline + relay(["yes"])) == run(lab, [*pipeline, "yes"]) == (0, b"y\n141\n", b"")


def test_a_full_disk_costs_neither_the_job_nor_the_monitors_copy(lab):
    with open("/dev/full", "wb") as full:
        code, _, err = run(lab, relay(["head", "-c", "5000000", "/dev/zero"]), stdout=full)
    assert code == 74 and err.count(b"No space left on device") == 1
    assert len(b"".join(payloads(lab, Message.STDOUT))) == 5_000_000


def test_the_monitor_hears_of_a_failed_write_before_the_exit(lab):
    with open("/dev/full", "wb") as full:
        run(lab, relay(["echo", "lost"]), stdout=full)
    assert frames(lab)[-2:] == [(Message.WRITE_FAILED, b"%d" % errno.ENOSPC), (Message.EXIT, b"0")]


def test_a_blocked_stream_stops_neither_the_other_nor_signals(lab):
    source = f"signal.signal(signal.SIGUSR1, lambda *_: os.write(2, b'alive'))\n{FLOOD}"
    process = lab.start(relay(job(source)), **PIPES)
    until(lambda: payloads(lab, Message.BLOCKED) == [b"1"])
    process.send_signal(signal.SIGUSR1)
    assert process.stderr.read(5) == b"alive"
    process.terminate()
    assert process.wait(60) == -signal.SIGTERM


def test_a_slow_reader_gets_everything_even_after_the_job_has_ended(lab):
    theirs, ours = os.pipe()
    process = lab.start(relay(job("os.write(1, b'x' * 500_000); gate('go')")), stdout=ours)
    until(lambda: payloads(lab, Message.BLOCKED) == [b"1"])
    assert os.get_blocking(ours)
    os.close(ours)
    release(lab, "go")
    until(lambda: has_ended(marked(lab, "monitor-0")))
    with open(theirs, "rb") as pipe:
        assert len(pipe.read()) == 500_000 and process.wait(60) == 0


def test_the_monitor_is_told_when_the_reader_is_back(lab):
    process = lab.start(relay(job("os.write(1, b'x' * 500_000); gate('go')")), **PIPES)
    until(lambda: payloads(lab, Message.BLOCKED) == [b"1"])
    process.stdout.read(500_000)
    until(lambda: payloads(lab, Message.BLOCKED) == [b"1", b"0"])


def test_a_stream_that_another_program_made_non_blocking_loses_nothing(lab):
    theirs, ours = os.pipe()
    os.set_blocking(ours, False)
    lab.start(relay(["head", "-c", "5000000", "/dev/zero"]), stdout=ours)
    os.close(ours)
    with open(theirs, "rb") as pipe:
        assert len(pipe.read()) == 5_000_000


def test_a_notice_waits_for_the_end_of_the_line(lab):
    notify = [["half", "send(NOTICE, b'NOTICE\\n'); open('sent', 'w')"]]
    command = relay(job("os.write(1, b'half'); gate('sent'); os.write(1, b' a line\\n')"), on=notify)
    assert run(lab, command, stderr=subprocess.STDOUT)[1] == b"half a line\nNOTICE\n"


def test_a_notice_is_seen_while_a_bar_holds_the_line(lab):
    command = relay(job("os.write(2, b'\\r50%'); gate('go')"), on=[["50%", "send(NOTICE, b'NOTICE\\n')"]])
    assert lab.start(command, **PIPES).stderr.read(12) == b"\r50%\nNOTICE\n"


def test_the_verdict_has_a_line_of_its_own_on_standard_error(lab):
    command = relay(["sh", "-c", "printf out; printf err >&2"], at_exit="send(NOTICE, b'VERDICT\\n'); send(DONE)")
    assert run(lab, command) == (0, b"out", b"err\nVERDICT\n")


SINGLE_LINES = "for i in range(60): os.write(1, b'%04d\\n' % i * 400); time.sleep(.003)"
ALL_SINGLE_LINES = b"".join(b"%04d\n" % i * 400 for i in range(60))


def test_single_lines_that_fill_the_readers_socket_are_neither_lost_nor_repeated(lab):
    ours, its = socket.socketpair()
    with ours, its:
        its.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, 1)
        process = lab.start(relay(job(f"gate('monitor-0')\n{SINGLE_LINES}\nmark('done')")), stdout=its)
        marked(lab, "done")
        assert ours.recv(len(ALL_SINGLE_LINES), socket.MSG_WAITALL) == ALL_SINGLE_LINES
        assert process.wait(60) == 0
    assert b"".join(payloads(lab, Message.STDOUT)) == ALL_SINGLE_LINES
