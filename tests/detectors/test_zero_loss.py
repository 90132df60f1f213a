import math

import pytest

from tests.detectors.training import after, curve_log, restarted, told
from tests.replay import Replay, scan

TRL = (
    "{{'loss': '{loss:g}', 'grad_norm': '{norm:g}', 'learning_rate': '5e-05', 'entropy': '0', 'epoch': '0.{step:03}'}}"
)
ZEROS = after(100, loss=0, norm=0)


def test_a_sudden_zero_without_a_gradient_is_critical_until_the_loss_returns():
    replay = Replay()
    replay.print(curve_log(ZEROS, last=119), end="")
    assert not replay.report.incidents
    replay.print(curve_log(ZEROS, first=120, last=120), end="")
    assert told(replay.report) == [("not_learning", "critical", 101, False)]
    assert "exactly 0 since step 101." in replay.report.root_cause.summary
    successor = restarted(replay)
    successor.print(curve_log(first=121, last=125), end="")
    assert told(successor.report) == [("not_learning", "critical", 101, True)]


def test_a_short_run_with_every_label_masked_fails():
    cause = scan(curve_log(after(0, loss=0, norm=0), last=6, line=TRL)).root_cause
    assert "from the start" in cause.summary and "label" in cause.advice


def test_zeros_with_no_gradient_norm_printed_are_a_warning():
    log = curve_log(ZEROS, last=150, line="step {step} loss {loss:.4f}")
    assert told(scan(log)) == [("not_learning", "warning", 101, False)]


@pytest.mark.parametrize(("last", "expected"), [(190, []), (210, [("not_learning", "warning", 101, False)])])
def test_a_policy_without_advantage_gets_longer_and_only_a_warning(last, expected):
    log = curve_log(ZEROS, last=last, line="step {step} loss {loss:.4f} grad_norm {norm:.3f} reward 1.0")
    assert told(scan(log)) == expected


def test_a_loss_that_fades_to_zero_has_converged():
    assert not scan(curve_log(lambda step, _: {"loss": 0.9**step, "norm": 0.9**step}, last=300)).incidents


def test_zeros_that_end_in_a_tiny_loss_were_only_rounding():
    losses = [0.09, 0.05, *[0] * 30, 0.001, 0, 0]
    assert not scan("".join(f"step {step} loss {loss:.3f}\n" for step, loss in enumerate(losses, 1))).incidents


def test_a_zero_loss_with_a_gradient_is_learning():
    assert not scan(curve_log(after(100, loss=0), last=300)).incidents


def test_zeros_that_hide_a_nan_are_told_as_that_alone():
    log = curve_log(after(100, loss=0, norm=math.nan), last=200)
    assert "not_learning" not in {incident.kind for incident in scan(log).incidents}
    log = curve_log(ZEROS, last=150, line="step {step} loss {loss:.4f}") + "eval_loss nan\nstep 151 loss 0.0\n"
    assert [incident.kind for incident in scan(log).incidents] == ["nan_loss"]
