import pytest

from tests.detectors.training import after, curve_log, told
from tests.replay import scan

FLAT = after(0, loss=10.8)
WARNING = [("not_learning", "warning", 1, False)]


def test_a_loss_that_never_moves_is_a_warning_until_it_does():
    assert told(scan(curve_log(FLAT))) == WARNING
    assert told(scan(curve_log(after(0, 800, loss=10.8)))) == [("not_learning", "warning", 1, True)]


def test_a_learning_rate_of_zero_is_named():
    report = scan(curve_log(after(0, loss=10.8, rate=0), last=120))
    assert told(report) == WARNING and report.incidents[0].details["sign"] == "no_learning_rate"


def test_a_rate_that_stays_at_its_warm_up_value_is_no_excuse():
    line = "Epoch: [{}] [{}/300] lr: 0.000001 loss: 6.9\n"
    report = scan("".join(line.format(epoch, step) for epoch in range(3) for step in range(1, 301)))
    assert told(report) == WARNING


def test_one_loss_for_each_epoch():
    (incident,) = scan(curve_log(FLAT, last=40, line="Epoch {step}: loss 2.303")).incidents
    assert "stayed at about 2.303" in incident.summary


@pytest.mark.parametrize(
    "log",
    [
        curve_log(FLAT, last=400),
        curve_log(FLAT, line="Epoch: [0] [{step}/2502] lr: 0.000001 loss: {loss:.4f}"),
        curve_log(FLAT, first=50_000, last=51_000),
        curve_log(lambda step, _: {"loss": 10.8, "rate": step * 1e-8}),
        curve_log(lambda step, _: {"loss": 2 - step * 5e-5}),
        curve_log(lambda step, _: {"loss": 1 + step * 7 % 10 / 10}),
        curve_log(after(0, rate=0)),
        curve_log(FLAT, last=400, line="step {step} loss {loss:.4f} lr 0.0000"),
    ],
    ids=["short", "timm warming up", "resumed", "warm-up", "slow", "noisy", "falls with a rate of 0", "a rounded rate"],
)
def test_what_only_looks_flat(log):
    assert not scan(log).incidents
