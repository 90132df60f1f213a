import pytest

from tests.detectors.training import restarted, told
from tests.parsing.progress.test_bulk import in_bulk, line_by_line
from tests.replay import Replay, scan

OWN_LINE = "step {n}00 loss {loss}\neval step {n}00 val_loss {value}\n"
KERAS = "Epoch {n}/900\n50/50 - 1s - loss: {loss} - val_loss: {value}\n"


def log(values, line=OWN_LINE, first=1, loss=None):
    return "".join(line.format(n=n, loss=loss or f"{1 + 1 / n:.4f}", value=v) for n, v in enumerate(values, first))


def test_three_evaluations_make_a_warning_and_a_finite_one_resolves_it():
    replay = Replay()
    replay.print(log([2.5, "nan", "nan"]), end="")
    assert not replay.report.incidents
    replay.print(log(["nan"], first=4), end="")
    assert told(replay.report) == [("nan_validation", "warning", 200, False)]
    assert "became NaN at step 200, after 2.5" in replay.report.incidents[0].summary
    successor = restarted(replay)
    successor.print(log([2.4], first=5), end="")
    assert told(successor.report) == [("nan_validation", "warning", 200, True)]


@pytest.mark.parametrize("values", [[2.5, 2.4, "nan", "nan", "nan"], ["nan"] * 3])
def test_a_value_beside_the_training_loss(values):
    assert [incident.kind for incident in scan(log(values, KERAS)).incidents] == ["nan_validation"]


@pytest.mark.parametrize(
    "text",
    [
        log((["nan"] * 19 + [2.5]) * 3, KERAS),
        log(["inf"] * 20, KERAS),
        "step 100 loss 1.5\n" + "".join(f"eval step {n}/50 val_loss nan\n" for n in range(1, 50)),
        log(["nan"] * 5, "step {n}00 loss {loss}\nval_loss 2.5\nval_loss_cat {value}\n"),
    ],
    ids=["epochs with no evaluation", "a placeholder", "the batches of one evaluation", "one term"],
)
def test_what_is_not_a_lasting_nan(text):
    assert not scan(text).incidents


@pytest.mark.parametrize("line", [OWN_LINE, KERAS])
def test_with_a_nan_in_training_it_is_no_news(line):
    assert [incident.kind for incident in scan(log(["nan"] * 15, line, loss="nan")).incidents] == ["nan_loss"]


@pytest.mark.parametrize("line", [OWN_LINE, "Epoch {n}: loss {loss}, val_loss {value}\n"])
def test_the_report_is_the_same_in_bulk(line):
    text = log([2.5] * 300 + ["nan"] * 200 + [2.4] * 200, line)
    with in_bulk():
        report = scan(text)
    with line_by_line():
        assert report == scan(text) and [incident.resolved for incident in report.incidents] == [True]
