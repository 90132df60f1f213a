import random

import pytest
from hypothesis import given
from hypothesis import strategies as st

from sidecar.parsing.metrics_files.reader import FileHead
from sidecar.parsing.metrics_files.registry import reader_for
from tests.metrics_files import METRICS, SAMPLES, read

each_sample = pytest.mark.parametrize("path", SAMPLES, ids=lambda path: str(path.relative_to(METRICS))[:30])


@each_sample
def test_a_format_is_known_by_its_content_alone(path):
    data = path.read_bytes()
    assert type(reader_for(FileHead("download", data))) is type(reader_for(FileHead(path.name, data))) is not type(None)


@each_sample
@given(cuts=st.lists(st.integers(0, 10_000), max_size=12))
def test_where_a_file_is_cut_changes_nothing(path, cuts):
    data = path.read_bytes()
    rows, reader = read(path.name, data, cuts)
    assert rows and not reader.damaged and repr(rows) == repr(read(path.name, data)[0])


@each_sample
def test_no_damage_makes_a_reader_raise(path):
    noise = random.Random(3)
    for _ in range(100):
        data = bytearray(path.read_bytes())
        reader = reader_for(FileHead(path.name, bytes(data)))
        for _ in range(5):
            data[noise.randrange(len(data))] = noise.choice(b'\0\xff"{}[],;\n\r-e9')
        assert len([*reader.feed(bytes(data)), *reader.finish()]) <= 60


@pytest.mark.parametrize(
    "log",
    [
        "epoch 1, step 10, loss 0.5\nepoch 1, step 20, loss 0.4\nepoch 1, step 30, loss 0.3\n",
        "2026-01-05 10:00:00,123 step=1, loss=0.5\n2026-01-05 10:00:01,123 step=2, loss=0.4\n",
        "logging step, loss, lr\nstarting, please, wait\nTraceback (most recent call last):\n",
        "{'loss': 0.5, 'epoch': 1}\n{'loss': 0.4, 'epoch': 2}\n",
        "step\t1\tloss\t0.5\nstep\t2\tloss\t0.4\n",
        "[1] 4242\n",
    ],
)
def test_a_log_is_not_a_table(log):
    assert reader_for(FileHead("train.log", log.encode())) is None


@pytest.mark.parametrize(
    ("name", "text", "expected"),
    [
        ("claims.csv", "id,age,loss\n1,40,nan\n", False),
        ("transactions.csv", "step,amount\n1,9.5\n", False),
        ("train.jsonl", '{"prompt": "loss: nan", "step": 1}\n', False),
        ("loss.csv", "loss\n0.5\n", True),
        ("anything.csv", "epoch,loss\n", True),
    ],
)
def test_a_data_set_is_not_a_record_of_training(name, text, expected):
    head = FileHead(name, text.encode())
    assert reader_for(head).records_training(head) is expected
