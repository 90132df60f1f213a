"""Real jobs that really get stuck, watched by the real command. --stall-after only saves time."""

import os
import signal
import subprocess
import sys

import pytest

from tests import live
from tests.live import JOBS, job, stepping, until
from tests.ptrace import needs_stacks, untraceable, without_the_right_to_trace

SOON = ("--stall-after", 3)
GUILTY_LINE = next(n for n, line in enumerate((JOBS / "common.py").open(), 1) if "os.read(os.pipe()" in line)


def verdict(lab, watched, kind):
    """The root cause, once the fault has struck and the cause is of that kind."""

    def found():
        cause = watched.status()["root_cause"]
        return cause if cause and cause["kind"] == kind and (lab.folder / "out/fault_at").exists() else None

    return until(found, 90)


def assert_blames_the_sample(incident):
    assert f"sample (common.py:{GUILTY_LINE})" in incident["summary"]
    assert "os.read(os.pipe()[0], 1)" in incident["evidence"][0]["text"]
    assert incident["details"]["stacks"][0]["frames"][0].endswith(f"common.py:{GUILTY_LINE})")


@needs_stacks
def test_a_pytorch_loader_stall_names_the_line_and_stays_the_cause_when_the_job_is_ended(lab):
    watched = lab.watch(job("torch", "--fault", "loader_stall", "--workers", 0), *SOON)
    assert_blames_the_sample(verdict(lab, watched, "dataloader_stall"))
    watched.process.send_signal(signal.SIGTERM)
    assert watched.finish()["root_cause"]["kind"] == "dataloader_stall"


@needs_stacks
@pytest.mark.parametrize(("fault", "kind"), [("loader_stall", "dataloader_stall"), ("hang", "hang")])
def test_under_torchrun_the_rank_that_is_not_waiting_is_blamed(lab, fault, kind):
    watched = lab.watch(job("ddp", "--fault", fault, "--bad-rank", 1), *SOON)
    incident = verdict(lab, watched, kind)
    assert (incident["rank"], incident["details"]["waiting_ranks"]) == (1, [0])
    assert "common.py" in incident["summary"] and incident["details"]["condition"] in ("stuck", "starved")
    assert ("worker_pid" in incident["details"]) == (kind == "dataloader_stall")


def test_where_ptrace_is_refused_proc_still_tells_a_loader_stall_from_a_hang(lab, monkeypatch):
    monkeypatch.setattr(live, "SIDECAR", [*without_the_right_to_trace(), *live.SIDECAR])
    stalled, hung = (lab.watch(untraceable(job("torch", "--fault", f)), *SOON) for f in ("loader_stall", "hang"))
    for incident in (verdict(lab, stalled, "dataloader_stall"), verdict(lab, hung, "hang")):
        assert "no stacks" in incident["reason"] and incident["details"]["stacks"] == []
    spots = {spot["code"]: spot["message"] for spot in hung.status()["blind_spots"]}
    assert "SYS_PTRACE" in spots["stacks_refused"]


def test_a_job_that_is_not_python_hangs_and_comes_back(lab):
    steps = 'for i in $(seq $1 $2); do echo "step $i loss 1.0"; sleep 0.05; done'
    os.mkfifo(lab.folder / "gate")
    watched = lab.watch(
        ["sh", "-c", f"steps() {{ {steps}; }}; steps 1 9; read go < gate; steps 10 12"], "--stall-after", 1
    )
    until(lambda: watched.incident("hang"))
    (lab.folder / "gate").write_text("\n")
    report = watched.finish()
    assert report["status"] == "degraded" and all(incident["resolved"] for incident in report["incidents"])


def test_a_debugger_a_question_a_stop_and_a_checkpoint_are_no_hangs(lab):
    write = "f = open('big', 'wb', 0)\nwhile True: f.seek(0); f.write(bytes(10**5)); time.sleep(.05)"
    pauses = ("breakpoint()", "input()", "os.kill(os.getpid(), 19)", write)
    quiet = [lab.watch(stepping(5, then), "--stall-after", 1, stdin=subprocess.PIPE) for then in pauses]
    for watched in quiet:
        until(lambda watched=watched: watched.status()["progress"]["step"] == 5)
    # A real hang that starts later, and is borne longer, shows that the others have had their time.
    witness = lab.watch(stepping(5, "time.sleep(999)"), *SOON)
    until(lambda: witness.incident("hang"))
    assert [watched.status()["root_cause"] for watched in quiet] == [None] * len(pauses)


@needs_stacks
def test_the_examples_home_made_loader_is_recognised(lab):
    watched = lab.watch([sys.executable, live.ROOT / "examples/train.py", "--fail", "stall"], "--stall-after", 1)
    assert "train.py" in until(lambda: watched.incident("dataloader_stall"))["summary"]


@pytest.mark.frameworks
@needs_stacks
@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize("name", ["keras", "keras_sequence", "paddle"])
def test_keras_and_paddle_loader_stalls_name_the_line(lab, name, workers):
    framework = job(name.partition("_")[0], "--fault", "loader_stall", "--workers", workers)
    watched = lab.watch([framework[0], JOBS / f"{name}_job.py", *framework[2:]], *SOON)
    assert_blames_the_sample(verdict(lab, watched, "dataloader_stall"))


@pytest.mark.frameworks
@needs_stacks
@pytest.mark.parametrize("name", ["keras", "paddle", "lightning", "hf"])
def test_a_frameworks_own_threads_neither_excuse_a_deadlock_nor_make_it_a_loader_stall(lab, name):
    watched = lab.watch(job(name, "--fault", "hang"), *SOON)
    assert verdict(lab, watched, "hang")["details"]["condition"] == "stuck"
    assert not watched.incident("dataloader_stall")
