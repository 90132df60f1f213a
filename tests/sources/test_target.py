import os
import shlex
import signal
import threading
import uuid

import pytest

from sidecar.model import UserError
from sidecar.observations import JobExit
from sidecar.sources import target
from sidecar.sources.target import TargetSource
from sidecar.system import exit_status
from sidecar.system.process_tree import JobTree
from tests.live import SIDECAR, kernel_keeps_exit_statuses, python, stepping, until
from tests.metrics_files import Polled, append, backdate

SLEEPER = "import time; time.sleep(60)"


class Target(Polled):
    def __init__(self, pid=None, match=None, exit_file=None):
        self.tree = JobTree()
        super().__init__(TargetSource(self.tree, pid=pid, match=match, exit_file=exit_file))

    @property
    def exits(self):
        return [(seen.code, seen.signal) for seen in self.seen if isinstance(seen, JobExit)]


@pytest.fixture(autouse=True)
def impatient(monkeypatch):
    monkeypatch.setattr(target, "SEARCH_INTERVAL", 0)


@pytest.mark.parametrize(
    ("options", "why"),
    [
        ({"pid": 2**22 + 1}, "no process"),
        ({"pid": -1}, "no process"),
        ({"match": "train("}, "not a regular expression"),
        ({"match": ""}, "every process"),
    ],
)
def test_a_target_that_cannot_be_is_refused(options, why):
    with pytest.raises(UserError, match=why):
        Target(**options)


def test_the_sidecars_own_pid_is_refused():
    with pytest.raises(UserError, match="sidecar itself"):
        Target(pid=os.getpid())


@pytest.mark.parametrize(
    ("ending", "expected"), [("sys.exit(3)", (3, None)), ("os.kill(os.getpid(), 9)", (137, "SIGKILL"))]
)
def test_a_status_that_nobody_collected_is_read_and_told_once(lab, ending, expected):
    watched = Target(pid=lab.start(stepping(0, f"gate('go'); {ending}")).pid).poll()
    assert watched.exits == []
    (lab.folder / "go").touch()
    until(lambda: watched.poll().exits)
    assert watched.poll().end().exits == [expected]


def test_on_an_older_kernel_a_process_that_vanished_has_no_status(lab, monkeypatch):
    monkeypatch.setattr(exit_status, "_PIDFD_GET_INFO", 0)
    job = lab.start(python(SLEEPER))
    watched = Target(pid=job.pid)
    job.kill()
    job.wait()
    assert watched.end().exits == [(None, None)]


def test_the_exit_file_is_given_a_moment(lab):
    job = lab.start(python(SLEEPER))
    watched = Target(pid=job.pid, exit_file=lab.folder / "status")
    append(lab.folder / "status", "")
    job.kill()
    job.wait()
    threading.Timer(0.1, append, [lab.folder / "status", "139\n"]).start()
    assert watched.poll().exits == [(139, "SIGSEGV")]


def test_an_earlier_attempts_exit_file_is_not_believed(lab):
    append(lab.folder / "status", "1\n")
    backdate(lab.folder / "status")
    assert Target(pid=lab.start(python(SLEEPER)).pid, exit_file=lab.folder / "status").poll().exits == []


def test_an_exit_file_needs_no_process(tmp_path):
    watched = Target(exit_file=tmp_path / "status").poll()
    assert watched.exits == []
    append(tmp_path / "status", "0\n")
    assert watched.end().exits == [(0, None)]


def test_match_waits_and_takes_the_launcher_not_its_workers_or_onlookers(lab):
    mark = uuid.uuid4().hex
    append(lab.folder / mark, "")
    lab.start(["tail", "-f", mark])
    other = lab.attach("--match", f"{mark}|x{{9}}y")
    shell = lab.start(["sh", "-c", f"{shlex.join(SIDECAR)} attach --listen off --match {mark}; true"])
    watched = lab.attach("--match", mark)
    until(lambda: all("no_match" in str(one.status()["blind_spots"]) for one in (other, watched)))
    assert shell.poll() is None
    job = lab.start([*stepping(0, "os.fork(); gate('go')"), mark])
    until(lambda: "no_match" not in str(watched.status()["blind_spots"]))
    job.send_signal(signal.SIGKILL)
    assert watched.finish()["signal"] == "SIGKILL"


def test_attach_gets_the_status_from_the_kernel_or_admits_that_it_does_not_know(lab):
    with (lab.folder / "nohup.out").open("w") as out:
        job = lab.start(stepping(3, "gate('go')"), {"PYTHONUNBUFFERED": "1"}, stdout=out, stderr=out)
    watched = lab.attach("--pid", job.pid)
    until(lambda: watched.status()["progress"]["step"] == 3)
    watched.process.send_signal(signal.SIGSTOP)
    job.kill()
    job.wait()
    watched.process.send_signal(signal.SIGCONT)
    report = watched.finish()
    expected = (137, False) if kernel_keeps_exit_statuses() else (None, True)
    assert (report["exit_code"], "exit_status_unknown" in str(report["blind_spots"])) == expected


def test_attach_announces_only_what_is_still_wrong_in_the_existing_log(lab):
    steps = "".join(f"step {step} loss {'nan' if step == 5 else 0.5}\n" for step in range(1, 40_000))
    append(lab.folder / "train.log", steps)
    with (lab.folder / ".said").open("w") as said:
        watched = lab.attach("--log", "train.log", stderr=said)
    until(lambda: watched.status()["progress"]["step"] == 39_999)
    append(lab.folder / "train.log", "step 40000 loss inf\n")
    until(lambda: "CRITICAL" in (lab.folder / ".said").read_text())
    notices = [line for line in (lab.folder / ".said").read_text().splitlines() if "CRITICAL" in line]
    assert len(notices) == 1 and "NaN" not in notices[0]
