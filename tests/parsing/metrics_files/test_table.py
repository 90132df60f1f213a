import math

import pytest

from tests.metrics_files import read, values

CLEAN = "step,train_loss,val_loss\n1000,0.5,\n2000,0.25,NA\n"
FORMS = {
    "tabs": CLEAN.replace(",", "\t"),
    "semicolons and decimal commas": CLEAN.replace(",", ";").replace(".", ","),
    "grouped steps": CLEAN.replace(",", ";").replace(".", ",").replace("000", ".000"),
    "quoted decimal commas": CLEAN.replace("0.5", '"0,5"').replace("0.25", '"0,25"').replace("2000", '"2,000"'),
    "upper case": CLEAN.upper(),
    "padding": CLEAN.replace(",", "  ,   "),
    "blank rows": CLEAN.replace("\n", "\r\n\r\n,,\r\n"),
    "old Mac line ends": CLEAN.replace("\n", "\r"),
    "a BOM": "\ufeff" + CLEAN,
    "UTF-16": CLEAN.encode("utf-16"),
    "a title": "Experiment 4,,\n\n" + CLEAN,
    "a title that speaks of the loss": "Training loss, run 2\n" + CLEAN,
    "comments": "# lr: 0.1\n# " + CLEAN + "# stopped at step 2000\n",
    "Excel's hint": "sep=;\n" + CLEAN.replace(",", ";"),
    "units": CLEAN.replace("\n", "\n,nats,nats\n", 1),
    "a repeated header": CLEAN.replace("2000", "step,train_loss,val_loss\n2000"),
    "no last line break": CLEAN.strip(),
    "tensors": CLEAN.replace("0.5", "tensor(0.5000)").replace("0.25", '"tensor(0.2500, grad_fn=<MeanBackward0>)"'),
    "a line break in a cell": 'step,note,train_loss\n1000,"one,\ntwo",0.5\n2000,a 5" disk,0.25\n',
    "steps out of a total": CLEAN.replace("000", "000/9000"),
    "words in a column that does not matter": CLEAN.replace("NA", "skipped"),
    "a metric in each row": "step,tag,value\n1000,train_loss,0.5\n2000,train_loss,0.25\n",
}


@pytest.mark.parametrize("form", FORMS)
def test_the_way_a_table_was_saved_changes_nothing(form):
    rows, reader = read("metrics.csv", FORMS[form])
    found = [{name.lower(): value for name, value in row.values.items()} for row in rows]
    assert found == [{"step": 1000, "train_loss": 0.5}, {"step": 2000, "train_loss": 0.25}]
    assert not reader.damaged


@pytest.mark.parametrize("cell", ["nan", "NaN", "-nan(ind)", "1.#QNAN", "inf", "-Infinity", "tensor(nan)"])
def test_every_spelling_of_a_non_finite_loss_is_seen(cell):
    assert not math.isfinite(values("m.csv", f"step,loss\n1,{cell}\n")[0]["loss"])


@pytest.mark.parametrize("cell", ["", " ", "NA", "n/a", "None", "-"])
def test_a_missing_loss_is_not_nan(cell):
    assert values("m.csv", f"step,loss\n1,{cell}\n") == [{"step": 1}]


@pytest.mark.parametrize(
    "bad", ["2,0.43,0.2", "2,#VALUE!", "Total,9", '2,"0.4', "\x01\x02junk", "x" * (3 << 20)], ids=len
)
def test_a_bad_row_is_skipped_and_located(bad):
    rows, reader = read("m.csv", f"step,loss\n1,0.5\n{bad}\n3,0.25\n", cuts=[1 << 20, 2 << 20])
    assert [(row.line, row.values["step"]) for row in rows] == [(2, 1), (4, 3)]
    assert (reader.damaged, reader.first_damage) == (1, "line 3")


def test_a_last_row_that_was_cut_short_is_not_believed():
    rows, reader = read("m.csv", "epoch,step,loss\n0,100,0.5\n0,2")
    assert (len(rows), reader.damaged) == (1, 1)


def test_a_row_may_say_that_it_is_validation():
    rows, _ = read("m.csv", "epoch,phase,loss\n1,train,0.5\n1,val,nan\n")
    assert [row.held_out for row in rows] == [False, True]
