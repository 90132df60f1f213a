"""What `watch` costs the machine, and how soon it speaks."""

import re
import statistics
import subprocess
import sys
import time

import psutil

from benchmarks.harness import WATCH, Row
from tests.live import job, stepping, until

IDLE_SECONDS = 45
IDLE_SHARE, IDLE_MEGABYTES = 0.004, 60


def idle_cost(lab, options):
    for count in (1, 64):
        source = (
            f"import subprocess; workers = [subprocess.Popen(['sleep', '600']) for _ in range({count - 1})]\n"
            "open('pid', 'w').write(str(os.getpid()))\n"
            "for i in range(2, 9000): print(f'step {i} loss 1.0'); time.sleep(.1)"
        )
        watched = lab.watch(stepping(1, source))
        trainer = psutil.Process(int(until((lab.folder / "pid").read_text)))
        time.sleep(8)
        ours = set(lab.processes()) - {trainer, *trainer.children()}
        before = _cpu_seconds(ours)
        for _ in range(IDLE_SECONDS // 15):
            time.sleep(15)
            watched.metric("sidecar_job_running")
        share = (_cpu_seconds(ours) - before) / IDLE_SECONDS
        megabytes = sum(process.memory_full_info().pss for process in ours) / 2**20
        lab.close()
        (lab.folder / "pid").unlink()
        measure = f"Ten lines a second, a job of {count} process{'es' * (count > 1)}"
        result, holds = f"{share:.2%} of a core, {megabytes:.0f} MB", share < IDLE_SHARE and megabytes < IDLE_MEGABYTES
        yield Row(measure, result, f"{IDLE_SHARE:.1%}, {IDLE_MEGABYTES} MB", holds)


def _cpu_seconds(processes):
    return sum(sum(process.cpu_times()[:4]) for process in processes)


def launch_delay(lab, options):
    def delay(*prefix):
        began = time.time()
        return float(lab.start([*prefix, "date", "+%s.%N"], stdout=subprocess.PIPE).communicate()[0]) - began

    bare = [sys.executable, "-S", "-c", "import os, sys; os.execvp(sys.argv[1], sys.argv[1:])"]
    ours, theirs = map(statistics.median, zip(*[(delay(*WATCH), delay(*bare)) for _ in range(11)], strict=True))
    result = f"{ours / theirs:.1f}x ({ours * 1000:.0f} against {theirs * 1000:.0f} ms)"
    yield Row("Launch delay against a bare Python", result, "20x", ours / theirs <= 20)


def time_to_alert(lab, options):
    for fault, kind, target in [
        ("nan", "nan_loss", 2),
        ("segfault", "segfault", 2),
        ("loader_stall", "dataloader_stall", 30),
    ]:
        watched = lab.watch(job("torch", "--fault", fault, "--steps", 2000, "--out", fault), stderr=subprocess.PIPE)
        next(
            line for line in watched.process.stderr if re.match(rf"sidecar: .*(CRITICAL|FAILED:) {kind}".encode(), line)
        )
        delay = time.time() - float((lab.folder / fault / "fault_at").read_text())
        lab.close()
        yield Row(f"From fault to notice: `{kind}`", f"{delay:.1f} s", f"{target} s", delay <= target)
