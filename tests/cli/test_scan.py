import json
import os
import pty
import subprocess
import sys

import pytest

from tests.live import FIXTURES, SIDECAR

POSIX_ONLY = ["fcntl", "termios", "pty", "tty", "pwd", "grp", "resource"]


@pytest.mark.parametrize(("log", "code"), [("step 1 loss 0.5\n", 0), ("step 1 loss nan\n", 1)])
def test_the_exit_status_tells_a_failed_run(lab, log, code):
    done = lab.sidecar("scan", "--json", "-", input=log)
    assert done.returncode == code
    assert json.loads(done.stdout, parse_constant=pytest.fail)["progress"]["step"] == 1


def test_a_missing_file_is_named_without_a_traceback(lab):
    done = lab.sidecar("scan", "absent.log")
    assert (done.returncode, done.stdout) == (2, "")
    assert done.stderr.count("\n") == 1
    assert "absent.log" in done.stderr


def test_scan_runs_where_posix_modules_do_not_exist(lab):
    source = f"import sys; sys.modules.update(dict.fromkeys({POSIX_ONLY})); from sidecar.__main__ import main; main()"
    log = FIXTURES / "core/tf1-input-queue-closed.log"
    for words, said in [(["scan", log, "--html", "run.html"], b"dataloader_failure"), (["--help"], b"scan")]:
        scan = lab.start([sys.executable, "-c", source, *words], stdout=subprocess.PIPE, stderr=subprocess.PIPE)
        stdout, stderr = scan.communicate()
        assert said in stdout, stderr
    assert "fifo_queue" in (lab.folder / "run.html").read_text()


def test_a_long_scan_shows_a_bar_on_a_terminal(lab):
    ours, theirs = pty.openpty()
    os.set_blocking(ours, False)
    scan = lab.start([*SIDECAR, "scan", "-"], {"TERM": "xterm"}, stdin=subprocess.PIPE, stderr=theirs)
    shown = b""
    while b"Scanning" not in shown:
        scan.stdin.write(b"nothing to see\n" * 20_000)
        try:
            shown += os.read(ours, 4096)
        except BlockingIOError:
            continue
    scan.stdin.close()
    assert scan.wait() == 0
    os.close(ours)
    os.close(theirs)


def test_with_json_the_explanation_leaves_standard_output_to_the_report(lab):
    done = lab.sidecar("scan", "--explain", "--json", "-", input="step 7 loss 0.25\n")
    assert json.loads(done.stdout)["progress"]["step"] == 7
    assert "loss = 0.25  [progress.names]" in done.stderr
