"""Replayed runs whose pages the tests read. `python -m tests.render.stories FOLDER` writes the pages, to look at."""

import math
import random
import sys
from pathlib import Path

from msgspec.structs import replace

from sidecar.model import GpuReading, Identity, JobReport, NodeReport
from sidecar.observations import JobExit
from sidecar.observations.checkpoints import CheckpointChecked, CheckpointSeen
from sidecar.observations.hardware import GpuSweep
from sidecar.render.page import page
from tests.replay import Replay
from tests.simulation import ALL_REDUCE, Job, Wait

ASSERT = "Loss.cu:111: block: [0,0,0], thread: [1,0,0] Assertion `input_val >= zero && input_val <= one` failed."


class Training(Replay):
    """Prints every tenth step, with a loss that falls as real ones do."""

    def __init__(self, name):
        super().__init__()
        self.engine.identity = Identity(name, "20270115-080000-5e1f0c9a77d2", "gpu-07", {"user": "ml"})
        self.random, self.states = random.Random(1), {}

    def train(self, first, last, *, total=4000, loss=None, norm=None, prefix="", speed=400, save=None):
        for step in range(first, last + 1, 10):
            seconds = self.random.uniform(11, 13)
            self.wait(seconds, tick=seconds)
            usual = 0.6 + 3.2 * math.exp(-step / speed) + 40 / (step + 100)
            value = loss(step) if loss else usual * self.random.uniform(0.93, 1.07)
            gradient = norm(step) if norm else self.random.uniform(0.8, 1.4)
            rate = 3e-4 * min(step / 300, (1 + math.cos(math.pi * step / total)) / 2)
            self.print(f"{prefix}step {step}/{total} loss {value:.4g} lr {rate:.3g} grad_norm {gradient:.3g}")
            if step % 200 == 0:
                self.print(f"{prefix}validation: val_loss {value * 1.05 if loss else usual + 0.25:.4g}")
            if save and step % 400 == 0:
                self.save(step, save)
            if step % 50 == 0:
                usage = {"utilization_ratio": self.random.uniform(0.9, 1), "memory_used_bytes": 61 * 2**30}
                self.observe(GpuSweep(gpus=tuple(GpuReading(index=i, uuid=f"GPU-{i}", **usage) for i in (0, 1))))

    def save(self, step, state):
        path = f"/data/out/checkpoint-{step}"
        self.states[path] = state
        self.observe(CheckpointSeen(path=path, version=1, saved_at=self.now + 0.1))

    def shown(self, exit_code=None):
        if exit_code is not None:
            self.observe(JobExit(code=exit_code))
            self.engine.finish()
        while paths := self.engine.job.checkpoints.request().check:
            state = self.states[paths[0]]
            reason = "No NaN in its 148 tensors." if state == "good" else "It holds NaN, first in head.weight."
            self.observe(CheckpointChecked(path=paths[0], version=1, state=state, reason=reason))
        return self.report, self.engine.history()


def nan_with_checkpoints():
    run = Training("segmenter-large")
    run.train(10, 2170, save="good")
    run.train(2180, 2180, loss=lambda _: 2e34, norm=lambda _: 7e18)
    run.train(2190, 2900, loss=lambda _: math.nan, norm=lambda _: math.nan, save="ruined")
    run.print(ASSERT)
    return run.shown(1)


def divergence():
    run = Training("gpt-medium")
    run.train(10, 1900, save="good")

    def loss(step):
        return min(7.5, 0.7 * 1.012 ** (step - 1900)) * run.random.uniform(0.95, 1.05)

    run.train(1910, 3100, loss=loss, norm=lambda _: run.random.uniform(4, 19), save="good")
    return run.shown()


def healthy():
    run = Training("resnet-50")
    run.train(10, 2500, save="good")
    return run.shown()


def sweep():
    run = Training("lr-sweep")
    for trial, speed in enumerate((500, 120, 250, 180)):
        options = {"total": 800, "prefix": f"trial {trial} ", "speed": speed}
        run.train(10, 330 if trial == 1 else 800, **options)
        if trial == 1:
            run.train(340, 800, loss=lambda _: math.nan, norm=lambda _: math.nan, **options)
    return run.shown(0)


def restart():
    run = Training("resumed")
    run.train(10, 1500, save="good")
    run.print('Traceback (most recent call last):\n  File "train.py", line 3, in <module>\nOSError: Stale file handle')
    run.wait(30)
    run.train(1210, 2100, save="good")
    run.train(2110, 2500, loss=lambda _: math.nan, save="ruined")
    return run.shown(0)


def stall_on_another_node():
    """The page of n1, which prints the steps and waits for n3, whose data loader is stuck."""
    waiter, culprit = Job(ranks=1, world_size=3), Job()
    for job, host in ((waiter, "n1"), (culprit, "n3")):
        job.engine.identity = Identity("llama-8b", f"id-{host}", host, {"job_id": "118_2"})
        job.total = 5000
    for step in range(1, 301):
        waiter.wait(2, tick=2)
        waiter.print(f"step {step}/5000 loss {2 + 6 * math.exp(-step / 80):.4f}")
    waiter.trainer.do(Wait.POLL, ALL_REDUCE)
    waiter.wait(400, tick=4)
    culprit.train(300, seconds=2).starve(culprit.trainer)
    culprit.wait(400, tick=4)
    nodes = (
        NodeReport(host="n1", run_id="id-n1", state="running", status="failed", kind="hang", waiting=True),
        NodeReport(host="n2", run_id="id-n2", state="running", status="failed", kind="hang", waiting=True),
        NodeReport(host="n3", run_id="id-n3", state="running", status="failed", kind="dataloader_stall"),
    )
    cause = replace(culprit.report.root_cause, rank=2)
    job = JobReport(id="118_2", launch="id-n1", status="failed", root_cause=cause, node_count=3, nodes=nodes)
    return replace(waiter.report, job=job), waiter.engine.history()


if __name__ == "__main__":
    for story in (nan_with_checkpoints, divergence, healthy, sweep, restart, stall_on_another_node):
        Path(sys.argv[1], f"{story.__name__}.html").write_text(page(*story()))
