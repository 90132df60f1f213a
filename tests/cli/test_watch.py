"""The main job, end to end, on jobs that really fail."""

import json
import os
import signal
import subprocess
import sys

import psutil
import pytest

from tests.live import ROOT, job, stepping, until
from tests.receivers import Receiver

EXAMPLE = [sys.executable, ROOT / "examples/train.py", "--pace", 0]
ASSERT = "Loss.cu:111: block: [%d,0,0], thread: [%d,0,0] Assertion `input_val >= zero && input_val <= one` failed.\n"


def test_a_healthy_pytorch_job_has_no_incident_and_closes_with_one_line(lab):
    watched = lab.watch(job("torch", "--pace", 0), stderr=subprocess.PIPE, text=True)
    report = watched.finish()
    assert (report["status"], report["incidents"], report["progress"]["step"]) == ("healthy", [], 60)
    (line,) = [line for line in watched.process.stderr if line.startswith("sidecar:")]
    assert "torch_job.py finished healthy (step 60/60" in line


def test_a_nan_behind_a_tqdm_bar_is_served_while_the_job_runs(lab):
    watched = lab.watch(job("torch", "--fault", "nan", "--steps", 10_000, "--tqdm", 1, "--pace", 0.02))
    incident = until(lambda: watched.incident("nan_loss"))
    assert incident["severity"] == "critical"
    assert 10 <= incident["step"] <= 30  # the NaN is at 20, but tqdm brings its count up to date only every 0.1 s
    assert watched.metric("sidecar_incident_active", kind="nan_loss") == 1
    assert watched.metric("sidecar_job_running") == 1


def test_a_segfault_in_pytorch_names_the_line_and_the_step_and_watch_dies_of_it_too(lab):
    watched = lab.watch(job("torch", "--fault", "segfault", "--pace", 0))
    report = watched.finish()
    assert (watched.process.returncode, report["exit_code"], report["signal"]) == (-signal.SIGSEGV, 139, "SIGSEGV")
    assert (report["root_cause"]["kind"], report["root_cause"]["step"]) == ("segfault", 19)
    assert "common.py" in report["root_cause"]["summary"]


def test_a_crashed_loader_worker_is_the_cause_and_not_the_exception_that_reports_it(lab):
    report = lab.watch(job("torch", "--fault", "loader_crash", "--pace", 0)).finish()
    assert report["root_cause"]["kind"] == "dataloader_failure"


def test_an_assert_flood_is_one_incident_with_an_exact_count(lab):
    flood = f"for i in range(200): sys.stderr.write(''.join({ASSERT!r} % (i, t) for t in range(1000)))\nsys.exit(1)"
    report = lab.watch(stepping(3, flood)).finish()
    assert [(incident["kind"], incident["count"]) for incident in report["incidents"]] == [("device_assert", 200_000)]


@pytest.mark.parametrize(("fault", "kind"), [(None, None), ("diverge", "nan_loss"), ("crash", "segfault")])
def test_the_example_learns_or_fails_as_asked_and_scan_agrees(lab, fault, kind):
    with (lab.folder / "train.log").open("w") as log:
        report = lab.watch([*EXAMPLE, *(["--fail", fault] if fault else [])], stdout=log, stderr=log).finish()
    scanned = json.loads(lab.sidecar("scan", "--json", "train.log").stdout)
    assert (report["root_cause"] or {}).get("kind") == (scanned["root_cause"] or {}).get("kind") == kind
    assert scanned["progress"] == report["progress"]
    assert len(scanned["incidents"]) == len(report["incidents"])
    assert fault or report["progress"]["loss"] < 0.05


def test_the_example_stalls_in_its_loader(lab):
    watched = lab.watch([*EXAMPLE, "--fail", "stall"], "--stall-after", 2)
    assert "train.py" in str(until(lambda: watched.incident("dataloader_stall")))


@pytest.mark.parametrize(
    ("words", "named"),
    [
        (["--stall-after", "x"], "--stall-after"),
        (["--nope"], "--nope"),
        (["--rules", "none.toml"], "none.toml"),
        (["--report", "/dev/stdout"], "belongs to the job"),
    ],
)
def test_a_wrong_option_is_refused_before_the_job_starts(lab, words, named):
    done = lab.sidecar("watch", *words, "--", "touch", "started")
    assert done.returncode == 2
    assert named in done.stderr
    assert not (lab.folder / "started").exists()


def test_the_jobs_own_options_are_left_to_it(lab):
    assert lab.sidecar("watch", "echo", "--name", "-h", "--", "x").stdout == "--name -h -- x\n"


def test_bad_bytes_in_arguments_and_paths_cost_nothing(lab):
    odd = os.fsdecode(b"caf\xe9")
    done = lab.sidecar("watch", "--report", f"{odd}.json", "--", "sh", "-c", "echo step 1 loss nan", f"{odd}.py")
    assert done.returncode == 0
    report = json.loads((lab.folder / f"{odd}.json").read_text())
    assert (report["run"], report["root_cause"]["kind"]) == ("caf\ufffd.py", "nan_loss")


def test_with_nowhere_to_record_the_job_runs_and_is_diagnosed(lab):
    (lab.folder / "file").touch()
    done = lab.sidecar("watch", "--state-dir", "file/state", "--", "echo", "step 1 loss nan")
    assert done.returncode == 0
    assert "FAILED: nan_loss" in done.stderr
    assert "Cannot write the run's record" in done.stderr


def test_a_restarted_monitor_carries_on_and_does_not_announce_again(lab):
    source = "print('step 4 loss nan'); gate('go'); print('step 5 loss nan')"
    with Receiver() as receiver:
        watched = lab.watch(stepping(3, source), "--webhook", receiver.url, stderr=subprocess.PIPE, text=True)
        until(receiver.bodies)
        port = int(watched.address.partition(":")[2])
        children = psutil.Process(watched.process.pid).children(recursive=True)
        (monitor,) = [child for child in children if any(c.laddr.port == port for c in child.net_connections())]
        monitor.kill()
        until(lambda: "monitor_restarted" in str(watched.status()["blind_spots"]))
        (lab.folder / "go").touch()
        report = watched.finish()
    assert [(i["kind"], i["step"], i["count"]) for i in report["incidents"]] == [("nan_loss", 4, 2)]
    assert watched.process.stderr.read().count("CRITICAL") == 1
    assert [body["event"] for body in receiver.bodies()] == ["opened", "finished"]
