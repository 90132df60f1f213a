"""`sidecar-capture` around real processes, with nobody reading its folder."""

import os
import pty
import signal
import subprocess
import sys
from subprocess import PIPE

import psutil
import pytest

from sidecar.relay.capture_folder import LOG, MAX_LOG_BYTES, OLD_LOG, read_state
from tests.live import python, until
from tests.relay.rig import named

CAPTURE = [sys.executable, "-m", "sidecar.relay.capture"]
COUNTS_TERMS = """
import os, signal, sys, time
terms = []
signal.signal(signal.SIGTERM, lambda *_: terms.append(1))
print("ready")
{}
while not terms: time.sleep(.01)
time.sleep(.3)
sys.exit(40 + len(terms))
"""


def capture(lab, command, *, before=(), **options):
    (lab.folder / "shared").mkdir(exist_ok=True)
    return lab.start([*before, *CAPTURE, "shared", "--", *command], **{"stdout": PIPE, "stderr": PIPE} | options)


def state(lab):
    return read_state(lab.folder / "shared")


def test_each_stream_keeps_its_bytes_and_the_folder_gets_both(lab):
    job = capture(lab, python("import os; os.write(1, bytes(range(256)) * 999); os.write(2, b'\\xff\\0oops')"))
    assert job.communicate() == (bytes(range(256)) * 999, b"\xff\0oops")
    assert (lab.folder / "shared" / LOG).read_bytes() == bytes(range(256)) * 999 + b"\xff\0oops"


def test_a_progress_bar_arrives_before_its_line_ends_and_input_reaches_the_job(lab):
    job = capture(lab, python("print('\\r 10%|#', end=''); print(input())"), stdin=PIPE)
    assert job.stdout.read(7) == b"\r 10%|#"
    assert (lab.folder / "shared" / LOG).read_bytes() == b"\r 10%|#"
    assert job.communicate(b"typed\n")[0] == b"typed\n"


@pytest.mark.parametrize(
    ("command", "returncode"),
    [(["true"], 0), (["sh", "-c", "exit 70"], 70), (["sh", "-c", "kill -SEGV $$"], -11), (["no-such-program"], 127)],
)
def test_it_ends_as_the_job_did_and_writes_that_down(lab, command, returncode):
    assert capture(lab, command).wait() == returncode
    written, alive = state(lab)
    assert (written.returncode, alive) == (returncode, False)


@pytest.mark.parametrize("send", [os.kill, os.killpg])
def test_sigterm_arrives_once(lab, send):
    job = capture(lab, python(COUNTS_TERMS.format("")))
    job.stdout.readline()
    send(job.pid, signal.SIGTERM)
    assert job.wait() == 41
    assert state(lab)[0].signal == signal.SIGTERM


def test_a_signal_that_the_job_sends_to_its_group_does_not_come_back(lab):
    assert capture(lab, python(COUNTS_TERMS.format("os.kill(0, signal.SIGTERM)"))).wait() == 41


def test_sigterm_arrives_while_nobody_takes_the_output(lab):
    job = capture(lab, ["yes"])
    pid = until(lambda: state(lab))[0].pid
    until(lambda: (lab.folder / "shared" / LOG).stat().st_size > 65536)
    job.terminate()
    until(lambda: not psutil.pid_exists(pid))
    job.communicate()
    assert job.returncode == -signal.SIGTERM


def test_on_a_terminal_the_job_reads_it_and_gets_ctrl_c(lab):
    ours, theirs = pty.openpty()
    # Short sleeps, because Python overlooks a signal that comes just before a blocking call.
    source = "import time\ntry:\n print('got', input())\n while 1: time.sleep(.02)\nexcept KeyboardInterrupt: exit(9)"
    job = capture(lab, python(source), before=["setsid", "--ctty"], stdin=theirs, start_new_session=False)
    os.write(ours, b"this\n")
    assert job.stdout.readline() == b"got this\n"
    os.write(ours, b"\x03")
    assert job.wait() == 9
    for end in (ours, theirs):
        os.close(end)


def test_an_orphan_that_holds_the_output_does_not_delay_the_end(lab):
    job = capture(lab, ["sh", "-c", "sleep 600 & echo last"])
    assert job.wait(60) == 0 and job.stdout.readline() == b"last\n"
    assert not state(lab)[1]


def test_a_new_copier_goes_on_with_the_same_log(lab):
    job = capture(lab, ["sh", "-c", "echo one; read line; echo two"], stdin=PIPE)
    assert job.stdout.readline() == b"one\n"
    os.kill(named(lab, "output-copier"), signal.SIGKILL)
    assert state(lab)[1]
    assert job.communicate(b"\n") == (b"two\n", b"")
    assert (lab.folder / "shared" / LOG).read_text() == "one\ntwo\n" and state(lab)[0].returncode == 0


def test_the_folder_stays_bounded_and_keeps_the_end_in_whole_lines(lab):
    source = "for n in range(600): print(f'{n:99}\\n' * 999, end='')"
    assert capture(lab, python(source), stdout=subprocess.DEVNULL).wait() == 0
    old, new = ((lab.folder / "shared" / name).read_bytes() for name in (OLD_LOG, LOG))
    assert len(os.listdir(lab.folder / "shared")) == 3
    assert max(len(old), len(new)) <= MAX_LOG_BYTES < len(old + new)
    assert len(old) % 100 == len(new) % 100 == 0
    assert new.endswith(b" 599\n")


def test_a_folder_that_cannot_be_written_costs_only_a_warning(lab):
    job = lab.start([*CAPTURE, "missing", "--", "sh", "-c", "echo fine; exit 3"], stdout=PIPE, stderr=PIPE)
    out, err = job.communicate()
    assert (out, job.returncode) == (b"fine\n", 3)
    assert b"cannot write to missing" in err


@pytest.mark.parametrize("filler", ["", "cat /dev/zero > shared/other 2> /dev/null;"])
def test_a_full_volume_costs_the_job_nothing_and_still_takes_its_status(lab, filler):
    if subprocess.run(["unshare", "--mount", "true"], stderr=subprocess.DEVNULL).returncode:
        pytest.skip("mounting a small volume needs root")
    mounted = 'mount -t tmpfs -o size=256k tmpfs shared; "$@"; status=$?; cp -r shared kept; exit $status'
    command = ["sh", "-c", f"until [ -e shared/job.json ]; do :; done; {filler} seq 300000; exit 5"]
    job = capture(lab, command, before=["unshare", "--mount", "sh", "-c", mounted, "sh"])
    assert job.communicate() == ("".join(f"{n}\n" for n in range(1, 300001)).encode(), b"")
    written, _ = read_state(lab.folder / "kept")
    assert job.returncode == written.returncode == 5
    assert written.dropped_bytes if filler else (lab.folder / "kept" / LOG).read_text().endswith("\n300000\n")


def test_the_files_can_be_read_by_another_user_whatever_the_umask(lab):
    capture(lab, ["echo"], umask=0o077).wait()
    assert {path.stat().st_mode & 0o777 for path in (lab.folder / "shared").iterdir()} == {0o644}


@pytest.mark.parametrize(("flags", "seen"), [([], b"True\n"), (["--no-env"], b"False\n")])
def test_python_is_line_buffered_unless_the_environment_is_to_be_left_alone(lab, flags, seen):
    job = lab.start([*CAPTURE, *flags, ".", "--", *python("import sys; print(sys.stdout.line_buffering)")], stdout=PIPE)
    assert job.communicate()[0] == seen


@pytest.mark.parametrize("words", [[], ["shared", "true"], ["shared", "--"], ["--no-env", "--", "true"]])
def test_wrong_arguments_show_the_usage(lab, words):
    job = lab.start([*CAPTURE, *words], stderr=PIPE)
    assert job.communicate()[1].startswith(b"usage: sidecar-capture")
    assert job.returncode == 2
