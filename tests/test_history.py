import math

from sidecar.history import CONTEXT_LINES, MAX_BUCKETS, MAX_LOSS_CURVES, HistoryRecorder, ThinnedCurve
from tests.replay import Replay


def test_thinning_keeps_the_one_spike_the_one_nan_and_the_end():
    series = ThinnedCurve()
    for step in range(100_000):
        series.add(step, {31_337: 50.0, 77_777: math.nan}.get(step, 1 + math.sin(step)))
    curve = series.curve()
    assert len(curve) <= 3 * MAX_BUCKETS + 1
    assert {(31_337, 50.0), (77_777, "nan")} <= set(curve)
    assert curve[-1][0] == 99_999


def test_endless_loss_names_do_not_make_endless_curves():
    historian = HistoryRecorder(str)
    for step in range(1, 100):
        historian.add_losses(step, {f"loss_{step}": 1.0})
    assert len(historian.history().losses) == MAX_LOSS_CURVES


def test_the_log_is_kept_on_both_sides_of_an_incident():
    replay = Replay()
    for step in range(1, 100):
        replay.print(f"step {step} loss {'nan' if step >= 50 else 0.5}")
    mark = replay.engine.history().marks[replay.report.root_cause.id]
    assert mark.position == 50
    steps = range(49 - CONTEXT_LINES, 50 + CONTEXT_LINES)  # the evidence begins with the last finite loss
    assert mark.log == tuple(f"step {step} loss {'nan' if step >= 50 else 0.5}" for step in steps)
