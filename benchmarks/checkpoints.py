"""How fast checkpoints are checked, beside `cat`."""

import os
import statistics
from operator import attrgetter

from benchmarks.harness import Row, cost_of
from tests.checkpoints import save
from tests.live import SIDECAR, python

GIGABYTES = 2
WRITE = f"""
import torch, safetensors.torch
weight = torch.randn(1 << 24)
def tensors(dtype):
    return {{f"layer{{i}}.weight": weight.to(dtype).clone() for i in range({GIGABYTES} * 64 // dtype.itemsize)}}
"""
FILES = {
    "float32.pt": "torch.save(tensors(torch.float32), 'float32.pt')",
    "bfloat16.safetensors": "safetensors.torch.save_file(tensors(torch.bfloat16), 'bfloat16.safetensors')",
}


def checkpoint_speed(lab, _):
    """Start-up is measured on a small file and taken off, since real checkpoints are many times larger than ours."""
    small = save(lab.folder / "small.safetensors", count=100_000)
    for name, write in FILES.items():
        lab.start(python(WRITE + write)).wait()
        path = lab.folder / name
        commands = ["sh", "-c", 'cat "$0" > /dev/null', path], [*SIDECAR, "checkpoints", path]
        for place in ("the disk", "the page cache"):
            rounds = []
            for _ in range(3):
                costs = [_cost(lab, command, path, cached=place != "the disk") for command in commands]
                rounds.append([*costs, cost_of(lab, [*SIDECAR, "checkpoints", small])])
            assert all(costs[1].printed.startswith("good") for costs in rounds)
            measure = attrgetter("wall_seconds" if place == "the disk" else "cpu_seconds")
            cat, ours, start_up = (statistics.median(map(measure, costs)) for costs in zip(*rounds, strict=True))
            ours, peak = ours - start_up, max(costs[1].peak_megabytes for costs in rounds)
            speeds = f"{GIGABYTES / ours:.1f} against {GIGABYTES / cat:.1f} GiB/s"
            result = f"{cat / ours:.2f}x ({speeds}) after {start_up:.1f} s of start-up, {peak:.0f} MB"
            yield Row(f"`checkpoints` against `cat`: {name} from {place}", result, "150 MB", peak < 150)
        path.unlink()


def _cost(lab, command, path, *, cached):
    if not cached:
        with path.open("rb") as file:
            os.fsync(file.fileno())
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
    return cost_of(lab, command)
