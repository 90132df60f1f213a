"""Writes small checkpoints here with their makers' own code. Each name begins with the right state."""

import argparse
import os
import pickle
from pathlib import Path

import numpy as np
import safetensors.torch
import torch
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.filesystem import SerializationFormat

NAN = float("nan")


class Trap:
    def __reduce__(self):
        return open, ("sprung", "w")


def weights(last, dtype=torch.float32):
    tensor = torch.ones(20, 20)
    tensor[-1, -1] = last
    looks_like_nan = torch.tensor([0x7FC00000], dtype=torch.int32)
    return {"mask": torch.full((4,), -torch.inf).to(dtype), "ids": looks_like_nan, "score.weight": tensor.to(dtype)}


def write(state, last):
    for dtype in (torch.float64, torch.float32, torch.float16, torch.bfloat16, torch.float8_e5m2):
        torch.save({"model": weights(last, dtype), "trap": Trap(), "global_step": 7}, f"{state}-{dtype}.pt")
        safetensors.torch.save_file(weights(last, dtype), f"{state}-{dtype}.safetensors")
    torch.save({"model": weights(last, torch.half)}, f"{state}-legacy.pth", _use_new_zipfile_serialization=False)

    layer = torch.nn.Linear(20, 20)
    layer.weight.data = weights(last)["score.weight"]
    torch.save(layer, f"{state}-module.pt", pickle_protocol=4)
    storage = torch.cat([torch.full((3,), NAN), layer.weight.data.flatten(), torch.full((3,), NAN)])
    torch.save({"weight": storage[3:-3].view(20, 20).T}, f"{state}-view.pt")
    statistics = {"best_loss": torch.tensor(NAN), "per_class": torch.full((5,), NAN), "epoch": 3}
    torch.save({"model": weights(last) | {"val_auroc.total": torch.full((3,), NAN)}} | statistics, f"{state}-best.pt")
    moments = {"state": {0: {"step": torch.tensor(9.0), "exp_avg": torch.full((4,), last)}}}
    torch.save({"model": weights(1.0), "optimizer": moments}, f"{state}-moments.ckpt")

    array = layer.weight.detach().numpy()
    torch.save({"a": torch.ones(3), "b": array, "args": argparse.Namespace(step=5)}, f"{state}-with-numpy.pt")
    np.save(f"{state}-big-endian.npy", array.astype(">f8"))
    np.save(f"{state}-dictionary.npy", {"w": array})
    np.savez(f"{state}-plain.npz", w=array.astype("f2"), step=4)
    np.savez_compressed(f"{state}-compressed.npz", w=array)
    for protocol in (2, 4, 5):
        Path(f"{state}-model-{protocol}.pkl").write_bytes(pickle.dumps({"w": array}, protocol))

    for form in SerializationFormat:
        writer = dcp.FileSystemWriter(f"{state}-{form.value}", thread_count=1, serialization_format=form)
        dcp.save({"model": weights(last), "step": 12}, storage_writer=writer, no_dist=True)
    os.mkdir(f"{state}-sharded")
    for number, value in ((1, 1.0), (2, last)):
        safetensors.torch.save_file(weights(value), f"{state}-sharded/model-0000{number}-of-00002.safetensors")


if __name__ == "__main__":
    write("good", 1.0)
    write("ruined", NAN)
