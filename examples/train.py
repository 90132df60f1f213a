"""A small real trainer that needs no framework: a one-hidden-layer network learns a curve by gradient descent.

sidecar watch -- python examples/train.py                 it learns
sidecar watch -- python examples/train.py --fail diverge  the learning rate jumps and the loss overflows
sidecar watch -- python examples/train.py --fail crash    native code reads a null pointer
sidecar watch -- python examples/train.py --fail stall    the data loader waits for storage that never answers

With --out DIR it saves a checkpoint every 20 steps and keeps the last three; --resume FILE carries on from one.
"""

import argparse
import ctypes
import json
import math
import os
import random
import struct
import time
from pathlib import Path

HIDDEN_UNITS = 12
BATCH_SIZE = 32
SAVE_EVERY, CHECKPOINTS_KEPT = 20, 3


class Network:
    def __init__(self, rng):
        self.units = [[rng.gauss(0, 1), rng.gauss(0, 1), rng.gauss(0, 0.3)] for _ in range(HIDDEN_UNITS)]

    def step(self, batch, learning_rate):
        """One update on the mean squared error, which it returns."""
        loss, gradients = 0.0, [[0.0, 0.0, 0.0] for _ in self.units]
        for x, y in batch:
            hidden = [math.tanh(slope * x + bias) for slope, bias, _ in self.units]
            error = sum(unit[2] * h for unit, h in zip(self.units, hidden, strict=True)) - y
            loss += error * error / len(batch)
            for unit, h, gradient in zip(self.units, hidden, gradients, strict=True):
                inner = error * unit[2] * (1 - h * h)
                for index, part in enumerate((inner * x, inner, error * h)):
                    gradient[index] += 2 * part / len(batch)
        for unit, gradient in zip(self.units, gradients, strict=True):
            unit[:] = [weight - learning_rate * part for weight, part in zip(unit, gradient, strict=True)]
        return loss

    def save(self, path, step):
        """As safetensors: the size of a JSON header, the header, and the values."""
        data = b"".join(struct.pack("<3d", *unit) for unit in self.units)
        tensor = {"dtype": "F64", "shape": [HIDDEN_UNITS, 3], "data_offsets": [0, len(data)]}
        header = json.dumps({"__metadata__": {"step": str(step)}, "hidden.weight": tensor}).encode()
        path.write_bytes(struct.pack("<Q", len(header)) + header + data)

    def load(self, path):
        """Returns the step at which the file was saved."""
        with path.open("rb") as file:
            header = json.loads(file.read(int.from_bytes(file.read(8), "little")))
            self.units = [list(unit) for unit in struct.iter_unpack("<3d", file.read())]
        return int(header["__metadata__"]["step"])


class DataLoader:
    def __init__(self, rng):
        self.rng = rng
        self.storage = os.open(os.devnull, os.O_RDONLY)

    def __next__(self):
        os.read(self.storage, 1)
        inputs = [self.rng.uniform(-3, 3) for _ in range(BATCH_SIZE)]
        return [(x, math.sin(x) + self.rng.gauss(0, 0.1)) for x in inputs]


def call_native_kernel():
    ctypes.string_at(0)


def save_checkpoint(network, folder, step):
    folder.mkdir(parents=True, exist_ok=True)
    network.save(folder / f"step-{step}.safetensors", step)
    (folder / f"step-{step - CHECKPOINTS_KEPT * SAVE_EVERY}.safetensors").unlink(missing_ok=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--fail", choices=["diverge", "crash", "stall"])
    parser.add_argument("--at", type=int, default=60, help="the step at which it goes wrong")
    parser.add_argument("--steps", type=int, default=150)
    parser.add_argument("--pace", type=float, default=0.03, help="seconds to wait in each step")
    parser.add_argument("--out", type=Path, help="the folder for checkpoints")
    parser.add_argument("--resume", type=Path, help="a checkpoint to carry on from")
    args = parser.parse_args()

    rng = random.Random(0)
    network, loader, learning_rate = Network(rng), DataLoader(rng), 0.03
    done = network.load(args.resume) if args.resume else 0
    for step in range(done + 1, args.steps + 1):
        if step == args.at and args.fail == "diverge":
            learning_rate = 3000.0
        elif step == args.at and args.fail == "crash":
            call_native_kernel()
        elif step == args.at and args.fail == "stall":
            loader.storage, _ = os.pipe()
        loss = network.step(next(loader), learning_rate)
        if step % 5 == 0:
            print(f"step {step}/{args.steps}  loss {loss:.4g}  lr {learning_rate:g}")
        if args.out and step % SAVE_EVERY == 0:
            save_checkpoint(network, args.out, step)
        time.sleep(args.pace)


if __name__ == "__main__":
    main()
