import math

from sidecar.history import CONTEXT_LINES, MAX_BUCKETS, MAX_LOSS_CURVES, ThinnedCurve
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
    replay = Replay()
    for step in range(1, 100):
        replay.print(f"step {step} loss_{step} 1.0 val_loss_{step} 2.0")
    history = replay.engine.history()
    assert len(history.losses) == len(history.validation_losses) == MAX_LOSS_CURVES


def test_validation_gradient_norm_and_learning_rate_are_drawn_and_survive_a_restart():
    replay = Replay()
    replay.print("step 10 loss 0.9 lr 0.01 grad_norm 3.0\nval_loss 1.5\nval_loss 1.25")
    replay.print("step 20 loss 0.8 lr 0.02 grad_norm 2.0 val_loss nan")
    history = replay.engine.history()
    assert history.validation_losses == {"val_loss": [(10, 1.25), (20, "nan")]}
    assert (history.grad_norm, history.learning_rate) == ([(10, 3.0), (20, 2.0)], [(10, 0.01), (20, 0.02)])
    successor = Replay()
    successor.engine.restore(replay.report, 20, history)
    assert successor.engine.history() == history
    assert successor.engine.snapshot().validation_losses == {"val_loss": "nan"}


def test_a_flood_that_is_read_in_bulk_keeps_its_one_large_gradient_norm():
    replay = Replay()
    replay.print("\n".join(f"step {n} loss 0.5 grad_norm {90.5 if n == 7000 else 1.5}" for n in range(1, 20_000)))
    assert max(replay.engine.history().grad_norm, key=lambda point: point[1]) == (7000, 90.5)


def test_the_log_is_kept_on_both_sides_of_an_incident():
    replay = Replay()
    for step in range(1, 100):
        replay.print(f"step {step} loss {'nan' if step >= 50 else 0.5}")
    mark = replay.engine.history().marks[replay.report.root_cause.id]
    assert mark.position == 50
    steps = range(49 - CONTEXT_LINES, 50 + CONTEXT_LINES)  # the evidence begins with the last finite loss
    assert mark.log == tuple(f"step {step} loss {'nan' if step >= 50 else 0.5}" for step in steps)
