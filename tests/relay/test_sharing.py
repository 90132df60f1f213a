"""A file of the job's own stays a file, and the monitor gets no lines from a file but the job's."""

import os

import pytest

from sidecar.relay.protocol import Message
from tests.live import until
from tests.relay.rig import job, marked, payloads, relay, release, run

IS_FILE = "import stat; print(*(stat.S_ISREG(os.fstat(fd).st_mode) for fd in (1, 2))); os.fsync(1); os.fsync(2)"


def shell(script, command):
    return ["bash", "-c", script, "bash", *command]


def copied(lab):
    return b"".join(payloads(lab, Message.STDOUT, Message.STDERR, Message.MERGED))


def logged(lab):
    return (lab.folder / "log").read_bytes()


@pytest.mark.parametrize(
    ("script", "seen"),
    [
        ('"$@" > log 2>&1', b"True True\n"),
        ('"$@" > log 2> errors', b"True True\n"),
        ('{ "$@"; true; } > log 2>&1', b"True True\n"),
        ('"$@" >> log 2> errors', b"False True\n"),
        ('{ sleep 600 & "$@"; } > log 2>&1', b"False False\n"),
    ],
)
def test_a_file_is_left_to_the_job_unless_it_is_shared_and_fsync_works_either_way(lab, script, seen):
    assert lab.start(shell(script, relay(job(IS_FILE)))).wait(60) == 0
    assert logged(lab) == copied(lab) == seen


def test_notices_go_between_the_jobs_lines_and_are_not_taken_for_its_output(lab):
    source = "print('one'); gate('go'); os.write(1, b'two')"
    notices = {"on": [["one", "send(NOTICE, b'NOTICE\\n')"]], "at_exit": "send(NOTICE, b'VERDICT\\n'); send(DONE)"}
    process = lab.start(shell('"$@" > log 2>&1', relay(job(source), **notices)))
    until(lambda: b"NOTICE" in logged(lab))
    release(lab, "go")
    assert process.wait(60) == 0
    assert (logged(lab), copied(lab)) == (b"one\nNOTICE\ntwo\nVERDICT\n", b"one\ntwo")


def test_a_job_that_goes_back_in_its_file_is_read_whole_and_not_overwritten(lab):
    source = "os.write(1, b'....\\nbody\\n'); os.lseek(1, 0, 0); os.write(1, b'head')"
    run(lab, shell('"$@" > log 2>&1', relay(job(source), at_exit="send(NOTICE, b'VERDICT\\n'); send(DONE)")))
    assert logged(lab) == b"head\nbody\nVERDICT\n" and copied(lab).endswith(b"\nbody\n")


@pytest.mark.parametrize(
    "then",
    ["os.ftruncate(1, 0); os.lseek(1, 0, 0)", "os.ftruncate(1, 0)", "sys.stdout = open('/dev/stdout', 'a', 1)"],
    ids=["started again", "rotated", "opened again"],
)
def test_what_the_job_writes_after_a_change_to_its_file_is_read(lab, then):
    lab.start(shell('"$@" > log', relay(job(f"print('first line'); gate('go'); {then}; print('next'); gate('never')"))))
    until(lambda: copied(lab))
    release(lab, "go")
    until(lambda: copied(lab) == b"first line\nnext\n")


@pytest.mark.parametrize(("first", "second", "is_admitted"), [(">>", ">>", False), (">", ">>", True)])
def test_a_writer_that_opens_the_file_later_is_not_taken_for_the_job(lab, first, second, is_admitted):
    process = lab.start(shell(f'"$@" {first} log', relay(job("print('mine'); gate('go')"))))
    until(lambda: copied(lab))
    lab.start(shell(f'exec "$@" {second} log', job("os.write(1, b'theirs\\n'); mark('written'); gate('never')")))
    marked(lab, "written")
    release(lab, "go")
    assert process.wait(60) == 0
    assert copied(lab) == b"mine\n" and bool(payloads(lab, Message.FILE_SHARED)) == is_admitted


def test_a_sibling_that_is_handed_the_open_file_later_is_not_taken_for_the_job(lab):
    with (lab.folder / "log").open("wb") as log:
        process = lab.start(relay(job("print('mine'); gate('go')")), stdout=log)
        until(lambda: copied(lab))
        lab.start(job("os.write(1, b'theirs\\n'); mark('written'); gate('never')"), stdout=log)
        marked(lab, "written")
    release(lab, "go")
    assert process.wait(60) == 0
    assert copied(lab) == b"mine\n" and payloads(lab, Message.FILE_SHARED)


def test_a_monitor_that_is_behind_on_a_file_misses_nothing(lab):
    constants = {"backlog.MAX_BYTES": 600_000, "supervisor.BEHIND_BYTES": 100_000, "supervisor.HOLD_SECONDS": 0}
    (lab.folder / "data").write_bytes(data := os.urandom(3_000_000))
    run(lab, shell('"$@" > log', relay(["cat", "data"], constants=constants, pause=0.005)))
    assert copied(lab) == data
