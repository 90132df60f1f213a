import json
import math

import pytest

from tests.metrics_files import read, values

ROWS = [{"loss": 0.5, "val_loss": 0.7}, {"loss": 0.25, "val_loss": 0.6}]


@pytest.mark.parametrize("indent", [None, 2])
@pytest.mark.parametrize(
    "history",
    [
        {"loss": [0.5, 0.25], "accuracy": [0.1, 0.2], "val_loss": [0.7, 0.6]},
        {"epochs": 2, "history": {"loss": [0.5, 0.25], "val_loss": [0.7, 0.6]}},
        {"loss": {"0": 0.5, "1": 0.25}, "val_loss": {"0": 0.7, "1": 0.6}},
        {"loss": ["0.5", "0.25"], "val_loss": ["0.7", "0.6"], "config": {"lr": [0.1, 0.2]}},
    ],
    ids=["keras", "wrapped", "pandas", "strings"],
)
def test_lists_of_one_length_are_rows(history, indent):
    rows, _ = read("history.json", json.dumps(history, indent=indent), cuts=[9, 30])
    assert [row.values for row in rows] == ROWS


def test_a_list_of_another_length_is_a_series_of_its_own():
    rows, _ = read("history.json", json.dumps({"train": {"loss": [math.nan]}, "batch_loss": [3, 2], "lr": [1, 1, 1]}))
    assert [(row.series, *row.values) for row in rows] == [("", "batch_loss")] * 2 + [("train/loss", "train/loss")]


@pytest.mark.parametrize("count", [1, 2])
def test_json_lines_with_lists_in_them_are_no_history(count):
    assert values("log.json", '{"step": 1, "loss": [0.5]}\n' * count) == [{"step": 1, "loss": 0.5}] * count


@pytest.mark.parametrize("form", ["```json\n%s}\n```\n", "// run 4\n%s}", "%s,\n}"])
def test_a_history_that_was_pasted_or_edited_reads_the_same(form):
    assert values("history.json", form % '{"loss": [0.5, 0.25], "val_loss": [0.7, 0.6]') == ROWS
