import math

import pytest

from sidecar.history.recorder import CONTEXT_LINES
from sidecar.history.thinning import MAX_BUCKETS, ThinnedCurve
from sidecar.history.training import MAX_LOSS_CURVES, MAX_TRIAL_CURVES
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


def test_a_mark_stands_where_the_incident_began_even_epochs_before_it_was_noticed():
    replay = Replay()
    for count in range(60):
        replay.wait(10, tick=10)
        norm = "nan" if count >= 23 else 1.5
        replay.print(f"epoch {count // 3 + 1} step {count % 3 + 1}/3 loss {1 + 1 / (count + 1)} grad_norm {norm}")
        if count == 26:
            assert not replay.report.incidents
    mark = replay.engine.history().marks[replay.report.root_cause.id]
    assert (mark.position, mark.seconds) == (24, 240)


@pytest.mark.parametrize(("kind", "bad_loss"), [("divergence", 9), ("not_learning", 0)])
def test_a_ruin_without_nan_is_marked_where_it_began_though_steps_restart_each_epoch(kind, bad_loss):
    replay = Replay()
    for count in range(600):
        loss = bad_loss * (1 + count % 3 / 100) if count >= 300 else 0.5 + 20 / (count + 10)
        replay.print(f"epoch {count // 5 + 1} step {count % 5 + 1}/5 loss {loss} grad_norm {loss}")
    [incident] = [incident for incident in replay.report.incidents if incident.kind == kind]
    assert replay.engine.history().marks[incident.id].position == 301


def test_a_stall_is_marked_at_the_last_step_and_a_slowdown_at_the_first_slow_ones():
    replay = Replay()
    for step in range(1, 501):
        replay.wait(1 if step <= 400 else 5)
        replay.print(f"step {step} loss 0.5")
    replay.wait(3600, tick=10)
    marks = {incident.kind: replay.engine.history().marks[incident.id] for incident in replay.report.incidents}
    assert (marks["hang"].position, marks["hang"].seconds) == (500, 900)
    assert replay.engine.history().seconds == 4500
    assert marks["slowdown"].position == pytest.approx(400, abs=5)


def test_an_incident_of_a_later_trial_is_marked_within_that_trial():
    replay = Replay()
    for trial in range(MAX_TRIAL_CURVES + 2):
        for step in range(1, 21):
            replay.print(f"trial {trial} step {step} loss {'nan' if trial == 2 and step >= 8 else 2 / step}")
    history = replay.engine.history()
    assert [mark.position for mark in history.marks.values()] == [48]
    assert (history.attempts[3].start, history.attempts[3].end, history.attempts[3].offset) == (41, 60, 40)
    assert [bool(span.losses) for span in history.attempts.values()] == [False] * 2 + [True] * MAX_TRIAL_CURVES
    assert history.attempts[4].losses[0] == (1, 2.0)


@pytest.mark.parametrize(
    ("line", "left"),
    [
        ("Epoch {epoch}/10 step {step}/4 loss {loss}", 30),
        ("Epoch {from_zero}/10 step {step}/4 loss {loss}", 30),
        ("Epoch {count}/40 loss {loss}", 30),
        ("Epoch {epoch}/10 step {count}/40 loss {loss}", None),
    ],
)
def test_the_steps_that_are_left_are_counted_through_the_epochs(line, left):
    replay = Replay()
    for done in range(10):
        place = {"epoch": done // 4 + 1, "from_zero": done // 4, "step": done % 4 + 1, "count": done + 1}
        replay.print(line.format(**place, loss=1 + 1 / (done + 1)))
    assert replay.engine.history().steps_left == left
