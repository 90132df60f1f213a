"""On a real Slurm. `make test-slurm` runs these inside tests/slurm/with-slurm."""

import json
import os
import shlex
import subprocess
import sys
import time

import pytest

from tests.live import ROOT, stepping, until

pytestmark = pytest.mark.slurm

HANGS_ONCE = """
import os, threading, time
import torch.distributed as dist
os.environ["GLOO_SOCKET_IFNAME"] = "lo"
dist.init_process_group("gloo")
for step in range(1, 41):
    if step == 30 and os.environ["SLURMD_NODENAME"] == "n2" and not os.environ.get("SLURM_RESTART_COUNT"):
        threading.Event().wait()
    dist.barrier()
    if os.environ["SLURMD_NODENAME"] == "n1":
        print(f"step {step} loss {1 + 1 / step:.4f}")
    time.sleep(0.1)
dist.destroy_process_group()
"""


@pytest.fixture
def slurm(lab):
    def run(*words, **variables):
        path = f"{os.path.dirname(sys.executable)}:{os.environ['PATH']}"
        environment = lab.environment({"PATH": path, "SLURM_CONF": os.environ["SLURM_CONF"], **variables})
        return subprocess.check_output(words, cwd=lab.folder, env=environment, text=True).strip()

    return run


def recorded(lab, *flags):
    return json.loads(lab.sidecar("runs", "--json", *flags).stdout)


def task(steps, *flags, then=""):
    return shlex.join(["sidecar", "watch", "--listen", "off", *flags, "--", *stepping(steps, then)])


def test_the_shipped_script_stops_all_nodes_with_75_and_is_requeued_into_a_fresh_verdict(lab, slurm):
    (lab.folder / "train.py").write_text(HANGS_ONCE)
    script, quick = ROOT / "deploy/slurm/train.sbatch", {"SIDECAR_STOP_AFTER": "5", "SIDECAR_STOP_GRACE": "5"}
    job = slurm("sbatch", "--parsable", "--nodes=2", script, "train.py", **quick)
    until(lambda: slurm("squeue", "-h", "-j", job, "-O", "State,RestartCnt").split() == ["PENDING", "1"], 120)
    log = (lab.folder / f"slurm-{job}.out").read_text()
    assert f"sidecar: job {job} has failed: hang on n2" in log
    assert log.count("Exited with exit code") == log.count("Exited with exit code 75") > 0

    # Slurm holds a requeued job for two minutes. With no pause at all, the first launch's exit can end the second.
    time.sleep(5)
    assert slurm("squeue", "-h", "-j", job, "-O", "State") == "PENDING"
    slurm("scontrol", "update", f"JobId={job}", "StartTime=now")
    until(lambda: not slurm("squeue", "-h", "-j", job), 120)
    second, first = (report["job"] for report in recorded(lab))
    assert (first["root_cause"]["host"], second["status"], second["node_count"]) == ("n2", "healthy", 2)


def test_a_time_limit_a_preemption_and_scancel_are_told_apart(lab, slurm):
    slurm("scontrol", "create", "PartitionName=urgent", "Nodes=n2", "PriorityTier=5")
    places = {"time limit": ["-w", "n1", "-t", "10"], "cancelled": ["-w", "n1"], "preempted": ["-w", "n2", "-c", "8"]}
    jobs = {why: slurm("sbatch", "--parsable", *at, "--wrap", f"srun {task(9000)}") for why, at in places.items()}
    until(lambda: sum(bool(report["progress"]["step"]) for report in recorded(lab)) == 3)
    slurm("scontrol", "update", f"JobId={jobs['time limit']}", "EndTime=now+2")
    slurm("scancel", jobs["cancelled"])
    slurm("sbatch", "-p", "urgent", "-c", "8", "--wrap", "true")
    until(lambda: not slurm("squeue", "-h"), 90)
    causes = {report["labels"]["job_id"]: report["root_cause"] for report in recorded(lab)}
    for why, job in jobs.items():
        assert why in causes[job]["summary"] and causes[job]["retryable"] == (why == "preempted")


def test_tasks_on_one_node_are_one_job_and_are_each_found_by_prometheus(lab, slurm):
    flags = "--listen", "0.0.0.0:0", "--discovery-dir", "targets"
    steps_on = "while not os.path.exists('end'): i += 1; print(f'step {i} loss 1.0'); time.sleep(.1)"
    crash = "if os.environ['SLURM_PROCID'] == '1': ctypes.string_at(0)"
    command = task(3, *flags, then=f"{steps_on}\n{crash}")
    job = slurm("sbatch", "--parsable", "-w", "n1", "-N1", "-n2", "--wrap", f"srun {command}")
    until(lambda: len(list((lab.folder / "targets").glob("sidecar-n1-*.json"))) == 2)
    (lab.folder / "end").touch()
    until(lambda: not slurm("squeue", "-h"))
    [report] = recorded(lab)
    assert (report["job"]["id"], report["job"]["node_count"], report["job"]["root_cause"]["kind"]) == (
        job,
        2,
        "segfault",
    )


def test_srun_inside_watch_gets_a_notice(lab, slurm):
    assert "srun is inside watch" in lab.sidecar("watch", "--listen", "off", "--", "srun", "true").stderr
