"""A training job that times blocks of its own steps, with and without the `sidecar watch` that started it.

Two processes differ in speed by more than the cost that is sought, so one process plays every part. In a wrapped block
it prints to its standard output. In the others the monitor is frozen, and the job prints to a descriptor of the same
kind that bypasses `watch`, buffered as Python would have it.
"""

import itertools
import json
import os
import signal
import sys
import time
from pathlib import Path

import torch

STEPS_IN_BLOCK = 8
REPEATS_IN_ROUND = 2
"""A round outlasts a batch of the relay and a tick of the monitor, so that a median of rounds hides neither."""
WARM_UP_SECONDS = 4

seconds, steps_per_line, bypass = float(sys.argv[1]), int(sys.argv[2]), os.fdopen(int(sys.argv[3]), "w")
torch.set_num_threads(1)
model = torch.nn.Sequential(torch.nn.Linear(256, 512), torch.nn.ReLU(), torch.nn.Linear(512, 1))
optimizer = torch.optim.SGD(model.parameters(), lr=0.001)
features, target = torch.randn(512, 256), torch.randn(512, 1)
outputs = {"wrapped": sys.stdout, "unwrapped": bypass, "control": bypass}
steps = {part: itertools.count() for part in outputs}


def time_block(part):
    began = time.perf_counter()
    for step in itertools.islice(steps[part], STEPS_IN_BLOCK):
        loss = torch.nn.functional.mse_loss(model(features), target)
        if step % steps_per_line == 0:  # a block's first step, so that the work which a line causes falls within it
            print(f"step {step} loss {loss.item():.4f}", file=outputs[part])
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
    return (time.perf_counter() - began) / STEPS_IN_BLOCK


def time_round(monitor):
    """Each part in each position and after each other, so that neither drift nor order favours one."""
    totals = dict.fromkeys(outputs, 0.0)
    orders = list(itertools.permutations(outputs)) * REPEATS_IN_ROUND
    for part in itertools.chain(*orders):
        os.kill(monitor, signal.SIGCONT if part == "wrapped" else signal.SIGSTOP)
        totals[part] += time_block(part) / len(orders)
    return totals


warm_at = time.monotonic() + WARM_UP_SECONDS
while time.monotonic() < warm_at or not Path("monitor").exists():
    time_block("wrapped")
monitor, rounds, deadline = int(Path("monitor").read_text()), [], time.monotonic() + seconds
while time.monotonic() < deadline:
    rounds.append(time_round(monitor))
os.kill(monitor, signal.SIGCONT)
Path("rounds.json").write_text(json.dumps(rounds))
