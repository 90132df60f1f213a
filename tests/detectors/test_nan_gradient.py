import pytest

from sidecar.model import Kind
from tests.detectors.training import incidents, train
from tests.replay import Replay

APEX = "Gradient overflow.  Skipping step, loss scaler 0 reducing loss scale to {1}"
OVERFLOWS = [
    APEX,
    "[INFO] [deepspeed] OVERFLOW! Rank 0 Skipping step. Attempted loss scale: {0}, reducing to {1}",
    "Found inf or nan, current scale is: {0}, decrease to: {0}*0.5",
    "NOTE: gradient overflow detected, ignoring gradient, setting loss scale to: {1}",
    "[WARNING] overflow, still update, loss scale adjust to {1}",
    "epoch: 1, loss: 2.0, overflow: True, loss_scale: {1}",
]


@pytest.fixture
def replay():
    return Replay()


def found(replay):
    return incidents(replay, Kind.NAN_GRADIENT)


def norms(replay, values, start=1, every=1):
    for index, norm in enumerate(values):
        train(replay, [1.5], start + index * every, suffix=f" grad_norm {norm}")


def halve(replay, powers, message=APEX, source="stdout"):
    for power in powers:
        replay.print(message.format(2.0 ** (power + 1), 2.0**power), source)


def test_norms_that_stay_nan_are_critical_and_resolve_when_they_recover(replay):
    norms(replay, [0.5] * 5 + ["nan"] * 15)
    (incident,) = found(replay)
    assert incident.failing and (incident.step, incident.count) == (6, 15) and "0.5" in incident.summary
    norms(replay, [0.4], start=21)
    assert found(replay)[0].resolved


@pytest.mark.parametrize("values", [["inf"] * 20 + [1.0] * 5, [1.0, 1.0, "nan", "inf"] * 50], ids=["start", "rare"])
def test_routine_overflows_of_the_norm_are_quiet(replay, values):
    norms(replay, values)
    assert replay.finish().incidents == ()


def test_a_few_norms_that_are_far_apart_are_enough(replay):
    norms(replay, ["nan"] * 6, start=50, every=50)
    assert found(replay)


def test_an_averaged_norm_does_not_alarm_while_the_loss_falls(replay):
    for window in range(1, 15):
        replay.print(f"Epoch(train) [1][{window * 50}/900] grad_norm: inf loss: {3 / window:.4f}")
    assert replay.finish().incidents == ()


def test_a_log_that_ends_in_nan_norms_has_failed(replay):
    norms(replay, [0.5] + ["nan"] * 4)
    assert not found(replay)
    assert replay.finish().root_cause.kind is Kind.NAN_GRADIENT


def test_beside_a_nan_loss_it_is_the_consequence(replay):
    train(replay, [1.5] + ["nan"] * 40, suffix=" grad_norm nan")
    assert found(replay)[0].caused_by == replay.report.root_cause.id


@pytest.mark.parametrize("message", OVERFLOWS)
def test_a_loss_scale_that_collapses_is_critical(replay, message):
    halve(replay, range(15, -5, -1), message)
    (incident,) = found(replay)
    assert incident.failing and "collapsed" in incident.summary


@pytest.mark.parametrize("message", OVERFLOWS)
def test_a_loss_scale_that_finds_its_level_at_the_start_is_quiet(replay, message):
    for power in range(32, 8, -1):
        halve(replay, [power] * 8, message)  # eight ranks
    assert replay.finish().incidents == ()


def test_a_low_scale_with_good_steps_between_overflows_is_quiet(replay):
    for power in range(20):
        train(replay, [1.5] * 10, start=power * 10)
        halve(replay, [12 - power])
    train(replay, [1.5] * 10, start=200)
    assert replay.finish().incidents == ()


def test_a_scale_that_is_stuck_at_its_minimum_is_critical(replay):
    for step in range(1, 30):
        halve(replay, [0])
        train(replay, [1.5], step)
    assert found(replay)[0].failing


def test_a_collapse_resolves_when_steps_pass_without_overflow(replay):
    halve(replay, range(15, -5, -1), source="stderr")
    train(replay, [1.5] * 10)
    assert found(replay)[0].resolved


def test_skipped_updates_without_a_scale_alarm_only_when_they_never_stop(replay):
    skip = "WARNING: The grad norm is nan. Skipping updating the model."
    for step in range(0, 3000, 20):
        replay.print(f"{skip}\nstep {step} loss 1.5")
    assert not found(replay)
    replay.print("\n".join([skip] * 120))
    assert found(replay)


@pytest.mark.parametrize(("skipped", "alarms"), [(10, True), (3, False)])
def test_megatrons_count_of_skipped_steps_alarms_when_it_is_all_of_them(replay, skipped, alarms):
    for step in range(10, 100, 10):
        counts = f"number of skipped iterations: {skipped} | number of nan iterations: 0 |"
        replay.print(f" iteration {step}/ 500 | loss scale: 1.0 | {counts}")
    assert bool(replay.finish().incidents) == alarms


@pytest.mark.parametrize(
    ("scales", "status"),
    [
        ([65536, 2, 1e-9, 0], "failed"),
        ([65536, 0.5, 1, 2], "healthy"),
        ([0, 0, 0], "healthy"),
        ([0.9, 1e-4], "healthy"),
    ],
    ids=["collapsed", "low", "switched off", "a loss term of that name"],
)
def test_a_loss_scale_on_the_steps_own_line_is_followed(scales, status):
    replay = Replay()
    for step, scale in enumerate(scales, 1):
        replay.print(f"step {step * 50} loss: 0.5{step} loss_scale: {scale}")
    assert replay.finish().status == status


@pytest.mark.parametrize(("lowest", "status"), [(14, "healthy"), (-14, "failed")])
def test_a_loss_scale_that_is_printed_as_its_logarithm_is_understood(lowest, status):
    replay = Replay()
    for power in range(19, lowest, -1):
        replay.print(f"Found NaN, decreased lg_loss_scale to {power}.25")
    assert replay.finish().status == status


@pytest.mark.parametrize(("every", "status"), [(1, "failed"), (3, "healthy")])
def test_a_norm_that_is_printed_only_on_overflow_alarms_only_if_no_step_goes_without(every, status):
    replay = Replay()
    for count in range(1, 100):
        replay.print(f"0: step {count * 10} loss 2.{count % 7}\n1: step {count * 10} loss 2.{count % 7}")
        if count % every == 0:
            replay.print("0: Gradient norm: inf\n1: Gradient norm: inf")
    assert replay.report.status == status
