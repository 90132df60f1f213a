import json
import math

from tests.metrics_files import read, values


def test_detectron2s_keys_and_bare_nan():
    [row] = values("metrics.json", '{"iteration": 19, "loss_cls": NaN, "lr": 0.001, "total_loss": Infinity}\n')
    assert math.isnan(row["loss_cls"]) and (row["iteration"], row["total_loss"]) == (19, math.inf)


def test_groups_are_opened_but_settings_are_not():
    line = '{"step": "7", "train": {"loss": 0.5}, "metrics": {"lr": [0.1]}, "config": {"loss": 9}, "ok": true}\n'
    assert values("m.jsonl", line) == [{"step": 7, "train/loss": 0.5, "lr": 0.1}]


def test_null_is_not_nan():
    assert values("m.jsonl", '{"step": 1, "loss": null}\n') == [{"step": 1}]


def test_a_record_may_say_that_it_is_validation():
    rows, _ = read("m.json", '{"mode": "train", "loss": 1}\n{"mode": "val", "loss": NaN}\n')
    assert [row.held_out for row in rows] == [False, True]


def test_broken_records_are_skipped_and_counted():
    text = '{"step": 1}\n{"step": 2, "lo{"step": 3}\n' + "[" * 100_000 + '\n{"step": 4}\n{"step": 5'
    rows, reader = read("m.jsonl", text)
    assert [row.values["step"] for row in rows] == [1, 4]
    assert (reader.damaged, reader.first_damage) == (3, "line 2")


def test_deep_values_keep_only_the_parents_that_change_their_meaning():
    learner = {name: {"learner_stats": {"total_loss": 0.5, "steps": 9}} for name in ("red", "blue")}
    record = {"training_iteration": 3, "info": {"learner": learner}, "evaluation": {"a": {"b": {"loss": 2}}}}
    assert values("result.json", json.dumps(record)) == [
        {"training_iteration": 3, "total_loss": 0.5, "total_loss#2": 0.5, "evaluation/loss": 2}
    ]
    assert values("result.json", json.dumps([record], indent=2)) == values("result.json", json.dumps(record))
