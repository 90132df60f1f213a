"""A large table, read in bulk, against the same table read line by line."""

import pytest

from sidecar.parsing.metrics_files import table
from tests.metrics_files import append, read, readings
from tests.sources.test_metrics_files import follow
from tests.sources.test_saved import report

STEPS = 6000
FAULTS = {
    "none": {},
    "spike": {(4321, "loss"): "9876.5"},
    "one nan": {(4321, "loss"): "nan"},
    "nan in a term": {(step, "box_loss"): "nan" for step in range(4321, STEPS + 1)},
    "nan to the end": {(step, "loss"): "nan" for step in range(4321, STEPS + 1)},
    "damage": {(3000, "loss"): "0.4x", (5000, "loss"): "0.5,1", (5001, "loss"): "NA"},
}


def rows(faults):
    for step in range(1, STEPS + 1):
        loss = faults.get((step, "loss"), f"{0.5 + step * 7 % 50 / 1000:.3f}")
        yield step, loss, faults.get((step, "box_loss"), "0.25")


def plain(faults):
    return "step,loss,box_loss,note\n" + "".join(f"{step},{loss},{term},fine\n" for step, loss, term in rows(faults))


def european(faults):
    return "Run 4\r\n" + plain(faults).replace(",", ";").replace(".", ",").replace("\n", "\r\n")


def lightning(faults):
    lines = ["box_loss,epoch,lr-Adam,step,loss,val_loss"]
    for step, loss, term in rows(faults):
        lines += [f",,0.001,{step},,", f"{term},{step // 1000},,{step},{loss},"]
        if step % 500 == 0:
            lines.append(f",{step // 1000},,{step},,0.9")
    return "\n".join([*lines, ""])


@pytest.mark.parametrize(
    ("layout", "fault"), [*((plain, fault) for fault in FAULTS), (european, "spike"), (lightning, "one nan")]
)
def test_the_report_is_the_same(tmp_path, monkeypatch, layout, fault):
    append(path := tmp_path / "metrics.csv", layout(FAULTS[fault]))
    in_bulk = report(path)
    monkeypatch.setattr(table, "MIN_LINES_FOR_BULK", 10**9)
    assert in_bulk == report(path) and in_bulk.progress.step == STEPS
    assert bool(in_bulk.incidents) is (fault not in ("none", "damage"))


@pytest.mark.parametrize("layout", [plain, european, lightning])
def test_every_loss_is_passed_on_and_few_singly(layout):
    found = [row for row in read("metrics.csv", layout({}), cuts=[70_001])[0] if "loss" in row.values]
    losses = [loss for row in found for loss in [*(row.earlier.losses if row.earlier else ()), row.values["loss"]]]
    assert losses == [float(loss) for _, loss, _ in rows({})] and len(found) < STEPS / 5


def test_a_large_table_that_is_rewritten_longer_repeats_no_step(tmp_path):
    lines = plain({}).splitlines(keepends=True)
    append(path := tmp_path / "metrics.csv", "".join(lines[:3000]))
    followed = follow(path).poll()
    path.write_text("".join(f"extra,{line}" for line in lines))
    steps = [step for r in readings(followed.end().seen) for step in [*(r.earlier.steps if r.earlier else ()), r.step]]
    assert steps == list(range(1, STEPS + 1))


def test_steps_that_are_no_plain_counts_read_as_they_do_singly(tmp_path, monkeypatch):
    append(path := tmp_path / "metrics.csv", plain({}).replace("\n3000,", "\ninf,").replace("\n6000,", "\n6.000,"))
    in_bulk = report(path)
    monkeypatch.setattr(table, "MIN_LINES_FOR_BULK", 10**9)
    assert in_bulk == report(path) and in_bulk.progress.step == STEPS
