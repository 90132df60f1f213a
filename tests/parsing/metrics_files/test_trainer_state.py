import json
import tracemalloc
from pathlib import PurePath

import pytest

from sidecar.parsing.metrics_files.trainer_state import TrainerStateReader
from tests.metrics_files import read, sample, values

STATE = sample("hugging-face/checkpoint-45/*").read_text()


@pytest.mark.parametrize(
    "text", [STATE, json.dumps(dict(reversed(json.loads(STATE).items())))], ids=["as is", "sorted"]
)
def test_the_history_is_read_with_the_number_of_steps(text):
    rows = values("trainer_state.json", text)
    assert [row["step"] for row in rows] == list(range(5, 50, 5)) and rows[-1]["max_steps"] == 45


def test_a_plain_array_of_rows_is_read_too():
    assert values("history.json", '[{"loss": 2, "note": "}"}, {"loss": 1}]') == [{"loss": 2}, {"loss": 1}]


@pytest.mark.parametrize(("good", "bad"), [('"step": 10', '"step" 10'), ('"step": 10\n    }', '"step": 10')])
def test_a_broken_entry_costs_only_itself(good, bad):
    rows, reader = read("trainer_state.json", STATE.replace(good, bad))
    assert [row.values["step"] for row in rows] == [5, *range(15, 50, 5)] and reader.damaged == 1


def test_a_half_written_state_gives_what_it_has():
    rows, reader = read("trainer_state.json", STATE[: STATE.index('"step": 25')])
    assert (len(rows), reader.damaged) == (4, 1)


def test_a_long_history_is_not_held():
    reader, piece = (
        TrainerStateReader(PurePath("trainer_state.json")),
        b'{"loss": 1.0, "step": 5, "note": "%b"},' % (b"x" * 1000) * 100,
    )
    tracemalloc.start()
    count = sum(1 for data in [b'{"log_history": [', *[piece] * 50, b"]}"] for _ in reader.feed(data))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert count + len(list(reader.finish())) == 5000 and peak < 1 << 20
