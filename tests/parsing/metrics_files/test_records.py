import math
import random
import struct
import time
import tracemalloc
from pathlib import PurePath

import numpy as np
import pytest
from tensorboard.compat.proto.event_pb2 import Event
from tensorboard.compat.proto.summary_pb2 import Summary
from tensorboard.compat.proto.tensor_pb2 import TensorProto
from tensorboard.summary.writer.record_writer import RecordWriter, masked_crc32c
from tensorboard.util.tensor_util import make_tensor_proto

from sidecar.parsing.metrics_files.tensorboard import EventReader
from sidecar.parsing.metrics_files.visualdl import VisualDlReader
from tests.metrics_files import read, sample, values

EVENTS = sample("hugging-face/runs/*/events*")
RECORDS = sample("visualdl/*")
BINARY = [(EventReader, EVENTS), (EventReader, sample("keras/train/*")), (VisualDlReader, RECORDS)]


def event_file(folder, *summaries):
    with (folder / "events").open("wb") as file:
        for step, value in enumerate(summaries):
            event = Event(wall_time=1.5, step=step, summary=Summary(value=[value]))
            RecordWriter(file).write(event.SerializeToString())
    return (folder / "events").read_bytes()


def test_torchs_writer_is_read_and_its_images_are_never_held(tmp_path):
    from torch.utils.tensorboard import SummaryWriter

    with SummaryWriter(tmp_path) as writer:
        writer.add_scalar("train/loss", 0.5, 1)
        writer.add_scalar("lr", 0.25, 1, new_style=True)
        writer.add_text("loss", "nan", 1)
        writer.add_histogram("loss_per_sample", np.arange(100), 1)
        noise = Summary.Image(encoded_image_string=random.Random(0).randbytes(6 << 20))
        writer.file_writer.add_summary(Summary(value=[Summary.Value(tag="samples", image=noise)]), 1)
        writer.add_scalar("train/loss", math.inf, 2, new_style=True, double_precision=True)
    reader, rows = EventReader(tmp_path), []
    tracemalloc.start()
    with next(tmp_path.iterdir()).open("rb") as file:
        while data := file.read(1 << 16):
            rows += reader.feed(data)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert [(row.step, row.values) for row in [*rows, *reader.finish()]] == [
        (1, {"train/loss": 0.5, "lr": 0.25}),
        (2, {"train/loss": math.inf}),
    ]
    assert peak < 1 << 20 and not reader.damaged


@pytest.mark.parametrize(
    "tensor",
    [
        make_tensor_proto(np.float32(1.5)),
        make_tensor_proto(np.float64(1.5)),
        make_tensor_proto(np.array([1.5], np.float32)),
        TensorProto(dtype="DT_HALF", half_val=[0x3E00]),
        TensorProto(dtype="DT_BFLOAT16", half_val=[0x3FC0]),
    ],
)
def test_a_tensor_of_one_number_is_a_scalar(tmp_path, tensor):
    assert values("events", event_file(tmp_path, Summary.Value(tag="loss", tensor=tensor))) == [{"loss": 1.5}]


def test_a_longer_tensor_is_not(tmp_path):
    vector = make_tensor_proto(np.array([math.nan, 1], np.float32))
    assert values("events", event_file(tmp_path, Summary.Value(tag="loss", tensor=vector))) == []


def test_a_steps_tags_make_one_row_and_the_closing_summary_another():
    *steps, summary = values(EVENTS.name, EVENTS.read_bytes())
    assert len(steps) == 9 and all(len(step) == 4 for step in steps)
    assert "train_runtime" in summary


def test_visualdl_scalars_are_found_among_other_records():
    rows, reader = read(RECORDS.name, RECORDS.read_bytes())
    assert [row.step for row in rows] == list(range(20)) and not reader.damaged
    assert rows[3].values == {"train/loss": 0.0, "train/lr": 0.125}


def test_a_loss_that_damage_turned_into_nan_fails_its_checksum(tmp_path):
    data = event_file(tmp_path, *(Summary.Value(tag="loss", simple_value=loss) for loss in (3, 2, 1)))
    rows, reader = read("events", data.replace(struct.pack("<f", 2), struct.pack("<f", math.nan)))
    assert ([row.values["loss"] for row in rows], reader.damaged) == ([3, 1], 1)


@pytest.mark.parametrize(("kind", "path"), BINARY)
def test_records_behind_one_that_a_crash_cut_short_are_read(kind, path):
    data = path.read_bytes()
    whole = read(path.name, data)[0]
    rows, reader = read(path.name, data[:-7] + data)
    assert repr(rows[-len(whole) + 1 :]) == repr(whole[1:]) and reader.damaged == 1


def corrupt(data, noise):
    data = bytearray(data)
    for _ in range(noise.randint(1, 4)):
        start, length = noise.randrange(len(data)), noise.choice([1, 1, 2, 8, 40])
        junk = noise.choice([noise.randbytes(length), bytes(length), b"\xff" * length, b"", noise.randbytes(200)])
        data[start : start + length] = junk
    return bytes(data)


@pytest.mark.parametrize(("kind", "path"), BINARY)
def test_random_corruption_costs_only_the_records_that_it_hits(kind, path):
    data, noise = path.read_bytes() * 4, random.Random(5)
    whole = read(path.name, data)[0]
    true = {(row.step, tag, repr(value)) for row in whole for tag, value in row.values.items()}
    for _ in range(300):
        reader = kind(PurePath("records"))
        rows = [*reader.feed(corrupt(data, noise)), *reader.finish()]
        assert len(rows) >= len(whole) - 8
        if kind is EventReader:
            assert {(row.step, tag, repr(value)) for row in rows for tag, value in row.values.items()} <= true


def header(length):
    return struct.pack("<QI", length, masked_crc32c(struct.pack("<Q", length)))


@pytest.mark.parametrize("kind", [EventReader, VisualDlReader])
@pytest.mark.parametrize(
    "junk",
    [
        random.Random(1).randbytes(1 << 16),
        bytes(1 << 16),
        (b"\1\0\0\0\0\0\0\0\n\n\n\n\x09" + bytes(115)) * 512,
        (header(900_000) + b"\x09" + bytes(115)) * 512,
        header((1 << 31) - 1) + b"\x09" * 65524,
    ],
    ids=["noise", "zeros", "false starts", "false lengths", "a huge length"],
)
def test_megabytes_of_junk_take_bounded_time_and_memory(kind, junk):
    reader, started = kind(PurePath("records")), time.process_time()
    tracemalloc.start()
    rows = [row for _ in range(48) for row in reader.feed(junk)] + list(reader.finish())
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert rows == [] and reader.damaged
    assert peak < 5 << 20 and time.process_time() - started < 20
