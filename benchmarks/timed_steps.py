"""A training job that times each of its steps, and notes whether a process of `sidecar watch` ran during it.

Every step prints a line. A few go to standard output, and so through `watch`. The others go to a descriptor of the same
kind that bypasses it, buffered as Python would have it.
"""

import itertools
import json
import os
import sys
import time
from pathlib import Path

import torch

WARM_UP_SECONDS = 4
LINE_SECONDS = 0.1

seconds, bypass = float(sys.argv[1]), os.fdopen(int(sys.argv[2]), "w")
torch.set_num_threads(1)
model = torch.nn.Sequential(torch.nn.Linear(256, 512), torch.nn.ReLU(), torch.nn.Linear(512, 1))
optimizer = torch.optim.SGD(model.parameters(), lr=0.001)
features, target = torch.randn(512, 256), torch.randn(512, 1)
numbers = itertools.count(1)


def train(seconds, steps_per_line, clocks):
    """For each step: its time, and whether `watch` had a part in it."""
    steps, deadline, used = [], time.perf_counter() + seconds, None
    while (began := time.perf_counter()) < deadline:
        number, loss = next(numbers), torch.nn.functional.mse_loss(model(features), target)
        is_watched = number % steps_per_line == 0
        print(f"step {number} loss {loss.item():.4f}", file=sys.stdout if is_watched else bypass)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        before, used = used, sum(map(time.clock_gettime_ns, clocks))
        steps.append((time.perf_counter() - began, is_watched or used != before))
    return steps


def cpu_clock(pid):
    """What clock_getcpuclockid(3) gives."""
    return ~pid << 3 | 2


steps_per_line = max(1, round(LINE_SECONDS * len(train(WARM_UP_SECONDS, 24, ())) / WARM_UP_SECONDS))
while not Path("pids.json").exists():
    train(1, steps_per_line, ())
clocks = [cpu_clock(pid) for pid in json.loads(Path("pids.json").read_text()) if pid != os.getpid()]
Path("steps.json").write_text(json.dumps(train(seconds, steps_per_line, clocks)))
