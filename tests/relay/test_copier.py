"""Whichever process of ours is killed or cannot start, the job goes on and its output is whole."""

import os
import resource
import signal
import subprocess

import psutil
import pytest

from sidecar.relay.protocol import Message
from tests.live import SIDECAR, until
from tests.relay.rig import PIPES, has_ended, job, marked, named, payloads, relay, release, run, witness_of

COUNTING = (
    "mark('ready'); n = 0\n"
    "while not os.path.exists('go'): os.write(1, b''.join(b'%d ' % i for i in range(n, n + {0}))); n += {0}\n"
    "os.write(1, b'end')"
)


@pytest.mark.parametrize(
    ("destination", "numbers_at_once"), [("| cat >", 3), ("| cat >", 3000), (">>", 3), (">>", 3000)]
)
def test_killing_our_processes_in_the_middle_of_a_flood_loses_and_repeats_nothing(lab, destination, numbers_at_once):
    command = relay(job(COUNTING.format(numbers_at_once)), constants={"supervisor.HOLD_SECONDS": 0})
    lab.start(["sh", "-c", f'"$@" {destination} log', "sh", *command])
    log, killed = lab.folder / "log", []
    wrapper = psutil.Process(marked(lab, "ready")).ppid()

    def kill(pid):
        size = log.stat().st_size
        os.kill(pid, signal.SIGKILL)
        killed.append(pid)
        until(lambda: log.stat().st_size > size)

    for _ in range(5):
        kill(named(lab, "output-copier", killed))
    kill(named(lab, "signal-witness"))
    named(lab, "output-copier", killed)
    kill(wrapper)
    kill(named(lab, "output-standby"))
    for _ in range(3):
        copier = named(lab, "output-copier", killed)
        named(lab, "output-standby", [*killed, copier])  # its own standby, and not itself before it took over
        kill(copier)
    release(lab, "go")
    until(lambda: not lab.processes())
    *numbers, last = log.read_bytes().split()
    assert last == b"end"
    assert next((n for n, word in enumerate(numbers) if word != b"%d" % n), None) is None


def test_after_the_wrappers_death_the_monitor_hears_of_it_and_of_the_jobs_end(lab):
    process = lab.start(relay(job("mark('ready'); gate('go'); print('on')")), **PIPES)
    marked(lab, "ready")
    witness = witness_of(process)
    process.kill()
    until(lambda: payloads(lab, Message.WRAPPER_KILLED) == [b"%d" % process.pid] and has_ended(witness))
    release(lab, "go")
    assert process.communicate(timeout=60) == (b"on\n", b"")
    assert payloads(lab, Message.STDOUT, Message.EXIT) == [b"on\n", b"None"]
    until(lambda: not lab.processes())


def test_a_search_by_name_for_the_tool_or_the_job_misses_the_copier(lab):
    lab.start(relay(["sleep", "600"]))
    pid = named(lab, "output-copier")
    with open(f"/proc/{pid}/cmdline") as words, open(f"/proc/{pid}/comm") as name:
        assert words.read().strip("\0") == name.read().strip() == "output-copier"


def test_a_frozen_copier_is_woken(lab):
    process = lab.start(relay(job("gate('go'); print('x' * 2_000_000)")), **PIPES)
    os.kill(named(lab, "output-copier"), signal.SIGSTOP)
    release(lab, "go")
    assert len(process.communicate(timeout=60)[0]) == 2_000_001


def test_with_a_copier_that_keeps_failing_the_output_is_whole_after_one_warning(lab):
    code, out, err = run(lab, relay(["sh", "-c", "seq 200000; exit 3"], constants={"streams.PIPE_BYTES": "wrong"}))
    assert (code, out) == (3, b"".join(b"%d\n" % n for n in range(1, 200_001)))
    assert err.count(b"\n") == 1 and b"unwatched" in err


@pytest.mark.parametrize("limit", ["-n 8", "-n 14", "-v 30000", "-s 4000000 -v 4000000"])
def test_under_tight_limits_the_job_runs_as_it_would_have(lab, limit):
    command = ["bash", "-c", f'ulimit {limit}; exec "$@"', "bash", *SIDECAR, "watch", "--listen", "off", "--"]
    code, out, err = run(lab, [*command, "sh", "-c", "seq 50000; exit 3"])
    assert (code, out) == (3, b"".join(b"%d\n" % n for n in range(1, 50_001)))
    assert b"Traceback" not in err and (b"unwatched" in err or b"no verdict" in err or b"FAILED" in err)


def test_where_few_processes_are_allowed_the_job_has_them_all(lab):
    if os.getuid():
        pytest.skip("becoming a user without processes needs root")
    source = (
        "import os, resource; from sidecar.relay.main import run\n"
        f"resource.setrlimit({resource.RLIMIT_NPROC}, (3, 3)); os.setuid(54321)\n"
        "run(['sh', '-c', 'echo ran | cat'], '', pty=False, set_env=True)"
    )
    code, out, err = run(lab, job(source))
    assert (code, out) == (0, b"ran\n") and err.count(b"\n") == 1 and b"ulimit -u" in err


def test_a_reader_that_waits_for_the_end_before_it_reads_gets_many_small_lines(lab):
    process = lab.start(relay(job("for i in range(400): print(i); time.sleep(.002)")), stdout=subprocess.PIPE)
    assert process.wait(60) == 0 and len(process.stdout.readlines()) == 400


def test_a_blocked_reader_still_gets_everything_after_a_signal_has_ended_the_wrapper(lab):
    process = lab.start(relay(job("os.write(1, b'x' * 400_000); mark('ready'); gate('never')")), **PIPES)
    marked(lab, "ready")
    process.terminate()
    assert process.wait(60) == -signal.SIGTERM
    assert len(process.stdout.read()) == 400_000


@pytest.mark.parametrize(("script", "code"), [("seq 9000", 74), ("seq 9000; exit 3", 3), ("echo fits", 0)])
def test_output_beyond_the_file_size_limit_makes_success_an_error(lab, script, code):
    command = ["sh", "-c", 'ulimit -S -f 8; "$@" >> log', "sh", *relay(["sh", "-c", script], at_start="send(DONE)")]
    returncode, _, err = run(lab, command)
    assert returncode == code and (b"File too large" in err) == (code != 0)


def test_a_notice_that_cannot_be_written_is_no_lost_output(lab):
    with open("/dev/full", "wb") as full:
        assert run(lab, relay(["echo"], at_exit="send(NOTICE, b'VERDICT\\n'); send(DONE)"), stderr=full)[0] == 0
