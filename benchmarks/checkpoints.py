"""How fast checkpoints are checked, beside `cat`."""

import os
import statistics

from benchmarks.harness import Row, cost_of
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
    for name, write in FILES.items():
        lab.start(python(WRITE + write)).wait()
        path = lab.folder / name
        for place in ("the disk", "the page cache"):
            pairs = []
            for _ in range(3):
                commands = ["sh", "-c", 'cat "$0" > /dev/null', path], [*SIDECAR, "checkpoints", path]
                pairs.append([_cost(lab, command, path, cached=place != "the disk") for command in commands])
            assert all(ours.printed.startswith("good") for _, ours in pairs)
            cat, ours = (GIGABYTES / statistics.median(pair[i].wall_seconds for pair in pairs) for i in (0, 1))
            peak = max(ours.peak_megabytes for _, ours in pairs)
            result = f"{ours / cat:.2f}x ({ours:.1f} against {cat:.1f} GiB/s), {peak:.0f} MB"
            yield Row(f"`checkpoints` against `cat`: {name} from {place}", result, "150 MB", peak < 150)
        path.unlink()


def _cost(lab, command, path, *, cached):
    if not cached:
        with path.open("rb") as file:
            os.fsync(file.fileno())
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
    return cost_of(lab, command)
