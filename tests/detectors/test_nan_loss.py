import math

import pytest

from sidecar.detectors.nan_state import NEW_INCIDENT_AFTER_STEPS
from sidecar.model import History, Kind
from tests.detectors.training import incidents, record, scanned, train
from tests.replay import Replay


@pytest.fixture
def replay():
    return Replay()


def nans(replay):
    return incidents(replay, Kind.NAN_LOSS)


def states(replay):
    return ["resolved" if incident.resolved else "open" for incident in nans(replay)]


def test_the_first_nan_opens_an_incident_with_the_step_and_the_last_finite_value(replay):
    train(replay, [1.5, 0.75, "nan"])
    (incident,) = nans(replay)
    assert incident.summary == "The training loss became NaN at step 3; its last finite value was 0.75 at step 2."
    assert [evidence.line for evidence in incident.evidence] == [2, 3]
    assert replay.report.status == "failed"


def test_repeats_are_one_incident_that_counts_steps_and_not_redraws(replay):
    train(replay, [1.5, "inf", "nan", "nan"])
    train(replay, ["nan"], start=4)
    assert [(i.step, i.count, i.details["value"]) for i in nans(replay)] == [(2, 3, "inf")]


def test_the_term_at_fault_is_named(replay):
    replay.print("step 8 loss 1.0 cls_loss 0.5 reg_loss 0.5\nstep 9 loss nan cls_loss 0.5 reg_loss nan")
    (incident,) = nans(replay)
    assert "reg_loss" in incident.summary and "reg_loss" in incident.advice and "cls_loss" not in incident.summary


@pytest.mark.parametrize(
    ("losses", "words"),
    [(["nan"], "learning rate is not the cause"), ([2.0, 9e5, "nan"], "diverged"), ([2.0, 1.9, "nan"], "that batch")],
)
def test_the_advice_fits_how_it_came_about(replay, losses, words):
    train(replay, losses)
    assert words in nans(replay)[0].advice


def test_it_resolves_when_finite_losses_return(replay):
    train(replay, [1.5, "nan", 1.4])
    assert (states(replay), replay.report.status) == (["resolved"], "degraded")


def test_a_finite_term_does_not_resolve_another(replay):
    for step in range(1, 200):
        replay.print(f"step {step} d_loss: 0.5\nstep {step} g_loss: nan")
        assert states(replay) == ["open"]


def test_flapping_is_one_incident_that_does_not_resolve_at_every_finite_step(replay):
    train(replay, [1.5, "nan", 1.4] * 100)
    assert states(replay) == ["open"] and replay.engine.snapshot().incidents_total[Kind.NAN_LOSS] == 2
    train(replay, [1.3] * 10, start=301)
    assert states(replay) == ["resolved"]


def test_a_nan_that_comes_back_long_after_is_a_new_incident(replay):
    train(replay, [1.5, "nan", 1.4])
    train(replay, [1.3, "nan"], start=NEW_INCIDENT_AFTER_STEPS + 10)
    assert [(i.step, i.resolved) for i in nans(replay)] == [(2, True), (NEW_INCIDENT_AFTER_STEPS + 11, False)]


@pytest.mark.parametrize(("good", "bad", "rank"), [("[rank0]: ", "[rank1]: ", 1), ("", "", None)])
def test_one_ranks_nan_is_not_resolved_by_anothers_finite_losses(replay, good, bad, rank):
    for step in range(1, 30):
        train(replay, [1.5], step, good)
        assert states(replay) == ["open"] * (step > 1)
        train(replay, ["nan"], step, bad)
    assert nans(replay)[0].rank == rank


def test_one_nodes_nan_is_not_resolved_by_the_next_nodes_log():
    replay = scanned(
        node0="step 1 loss 1.0\nstep 2 loss nan\n", node1="".join(f"step {n} loss 1.{n}\n" for n in range(1, 9))
    )
    assert states(replay) == ["open"] and nans(replay)[0].evidence[0].source == "node0"


def test_a_lagging_file_neither_resolves_a_nan_nor_counts_it_again(replay):
    train(replay, [1.5, 1.4, 1.3, "nan"])
    replay.observe(record(1), record(2), record(3))
    assert states(replay) == ["open"]
    replay.observe(record(4, math.nan))
    assert nans(replay)[0].count == 1


def test_a_lagging_file_does_not_reopen_a_nan_that_has_passed(replay):
    train(replay, [1.5, "nan", "nan", 1.3, 1.2])
    replay.observe(record(1), record(2, math.nan), record(3, math.nan))
    assert states(replay) == ["resolved"]


def test_a_lagging_file_does_not_hold_it_open(replay):
    train(replay, [1.5, "nan"])
    replay.observe(record(2, math.nan))
    train(replay, [1.3], start=3)
    assert states(replay) == ["resolved"]


def test_a_nan_that_only_a_lagging_file_shows_is_reported_at_its_own_step(replay):
    train(replay, [1.5] * 9)
    replay.observe(record(3, 0.5), record(4, math.nan))
    train(replay, [1.4] * 9, start=10)
    assert [(i.step, i.resolved, i.evidence[-1].text) for i in nans(replay)] == [(4, False, "step=4, train_loss=nan")]


def hugging_face(replay, *records):
    for step, values in enumerate(records, 1):
        replay.print(f" 10%|#   | {step * 5}/900 [00:01<00:09,  2.00it/s]", "stderr")
        replay.print(f"{{{values}, 'epoch': 0.{step}}}")


def test_the_nan_that_hugging_face_logs_as_zero_is_found(replay):
    hugging_face(
        replay, "'loss': 0.9, 'grad_norm': 0.5", "'loss': 1.4, 'grad_norm': nan", "'loss': 0.0, 'grad_norm': nan"
    )
    (incident,) = nans(replay)
    assert (incident.step, incident.details["last_finite"]) == (15, 1.4) and "exactly 0" in incident.reason


def test_without_a_gradient_norm_the_evaluation_loss_gives_it_away(replay):
    hugging_face(replay, "'loss': 0.9", "'loss': 0.0", "'loss': 0.0", "'eval_loss': nan", "'loss': 0.0")
    assert [(i.step, i.resolved) for i in nans(replay)] == [(10, False)]


@pytest.mark.parametrize(
    "records",
    [
        ["'loss': 0.9, 'grad_norm': 0.5", "'loss': 0.8, 'grad_norm': nan", "'loss': 0.7, 'grad_norm': 0.4"],
        ["'loss': 0.0, 'grad_norm': 0.5", "'loss': 0.0, 'grad_norm': nan", "'loss': 0.0, 'grad_norm': nan"],
        ["'loss': 0.0, 'grad_norm': nan", "'loss': 0.0, 'grad_norm': 0.5"],
        ["'loss': 0.0001", "'loss': 0.0", "'loss': 0.0", "'eval_loss': nan"],
    ],
    ids=["a skipped step", "a loss that is 0 by design", "an overflow at the start", "a loss that rounds to 0"],
)
def test_a_zero_or_a_nan_gradient_alone_is_no_nan_loss(replay, records):
    hugging_face(replay, *records)
    assert nans(replay) == []


def test_after_a_restart_of_the_monitor_only_newer_steps_resolve_it(replay):
    train(replay, [1.5] * 8 + ["nan"])
    second = Replay()
    second.engine.restore(replay.report, 9, History())
    second.observe(*(record(step) for step in range(1, 9)))
    train(second, ["nan"], start=10)
    assert [(i.step, i.count, i.resolved) for i in nans(second)] == [(9, 2, False)]
    train(second, [1.4] * 3, start=11)
    assert states(second) == ["resolved"]


def test_seeing_no_loss_is_admitted_after_a_fair_time_and_withdrawn(replay):
    def is_blind():
        return "no_loss" in [spot.code for spot in replay.report.blind_spots]

    replay.wait(30)
    assert not is_blind()
    replay.wait(120)
    assert is_blind()
    train(replay, [1.5])
    replay.wait(1)
    assert not is_blind()
    assert "no_loss" in [spot.code for spot in scanned(log="hello\n").report.blind_spots]


def lightning(replay, losses):
    for step, loss in enumerate(losses, 1):
        replay.print(f"Epoch 0:   1%|    | {step}/900 [00:01<07:50,  1.00it/s, loss={loss}, v_num=2]")


def test_lightnings_nan_before_its_first_update_raises_nothing(replay):
    lightning(replay, ["nan"] * 7 + [2.3])
    assert replay.finish().incidents == ()


@pytest.mark.parametrize(("steps", "ends"), [(3, True), (40, False)])
def test_lightnings_nan_that_stays_is_reported_at_its_first_step(replay, steps, ends):
    lightning(replay, ["nan"] * steps)
    assert (replay.finish() if ends else replay.report).root_cause.step == 1


def test_a_trial_that_a_sweep_gave_up_does_not_fail_the_sweep(replay):
    replay.print("| Trial name | status | iter | loss |\n| a_0 | RUNNING | 5 | 0.41 |\n| a_1 | TERMINATED | 1 | nan |")
    assert nans(replay) == []
