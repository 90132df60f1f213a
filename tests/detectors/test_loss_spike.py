import random

import pytest

from sidecar.model import Kind, Severity
from tests.detectors.training import incidents, record, train
from tests.replay import Replay


def curve(length, start=3.0, end=1.0, noise=0.03, seed=1):
    rng = random.Random(seed)
    return [round(end + (start - end) * 0.97**n + rng.gauss(0, noise), 5) for n in range(length)]


def spikes(losses):
    replay = Replay()
    train(replay, losses)
    replay.finish()
    return incidents(replay, Kind.LOSS_SPIKE)


def test_a_spike_is_a_warning_that_resolves():
    (spike,) = spikes([*curve(100), 6.0, 9.5, 4.0, *curve(50, 1.1)])
    assert (spike.severity, spike.step, spike.details["peak"], spike.resolved) == (Severity.WARNING, 101, 9.5, True)


def test_an_explosion_in_the_first_readings_is_reported_where_it_began():
    (spike,) = spikes([0.2, 0.1, 0.05, 1e39, 1e84])
    assert (spike.step, spike.details["before"]) == (4, 0.05)


def test_a_spike_of_a_negative_loss_is_seen():
    assert spikes([*curve(100, -1, -4), 12.0, *curve(30, -4, -4)])


def test_an_explosion_is_reported_while_it_lasts():
    (spike,) = spikes([*curve(100), *(1.3**n for n in range(22))])
    assert not spike.resolved


def test_repeats_are_one_incident_and_a_file_does_not_count_them_again():
    replay, losses = Replay(), [*curve(100), 20.0, *curve(150, 1.0), 20.0, *curve(30, 1.0)]
    train(replay, losses)
    replay.observe(*(record(step, loss) for step, loss in enumerate(losses, 1)))
    assert [spike.count for spike in incidents(replay, Kind.LOSS_SPIKE)] == [2]


rng = random.Random(7)
HEALTHY = {
    "noisy": curve(3000, noise=0.4),
    "heavy tails": [rng.lognormvariate(-2, 1) for _ in range(3000)],
    "nearly 0 with hard batches": [*curve(200, 2.3, 0, 0), *(rng.expovariate(1) ** 3 / 1000 for _ in range(3000))],
    "negative": curve(1000, 0.5, -0.8),
    "around 0": curve(1000, 0, 0, 0.1),
    "stages": [*curve(300, 2, 0.1, 0.01), *curve(300, 8, 2), *curve(300, 40, 5)],
    "flat stages": [*curve(100, 0.5, 0.5), *curve(100, 5, 5), *curve(100, 0.5, 0.5)],
    "rising": [n / 100 + value for n, value in enumerate(curve(1000, 0, 0))],
    "mostly 0": [0.0] * 200 + [0.7] + [0.0] * 50,
}


@pytest.mark.parametrize("name", HEALTHY)
def test_healthy_curves_are_quiet(name):
    assert spikes(HEALTHY[name]) == []


@pytest.mark.parametrize(("peak", "spikes"), [(0.04, 0), (25.0, 1)])
def test_a_policys_loss_that_hovers_at_zero_must_leap_far(peak, spikes):
    replay = Replay()
    train(replay, [*[0.001, -0.001] * 15, peak, *[0.001, -0.001] * 5])
    assert len(incidents(replay, Kind.LOSS_SPIKE)) == spikes


@pytest.mark.parametrize(("peak", "spikes"), [(0.3, 0), (9.0, 1)])
def test_one_term_of_several_must_exceed_all_that_it_has_shown(peak, spikes):
    replay = Replay()
    for step, value in enumerate([0.5, *[0.001, 0.002] * 60, peak, 0.001]):
        replay.print(f"step {step} loss_D {value} loss_G 1.5")
    assert len(incidents(replay, Kind.LOSS_SPIKE)) == spikes


def test_a_fall_after_a_steep_climb_is_no_leap():
    assert all(spike.details["peak"] > spike.details["before"] for spike in spikes([*[0.5] * 5, *[62.0] * 10, 50.0]))


@pytest.mark.parametrize("leap, is_spike", [([1.8], False), ([1.8, 1.7], True), ([2.5], True)])
def test_a_single_reading_is_a_spike_only_if_it_doubles_the_level(leap, is_spike):
    calm = curve(100, 1.0, noise=0.005)
    assert bool(spikes([*calm, *leap, *calm])) == is_spike


def test_a_high_loss_where_the_steps_start_again_is_no_spike_though_another_line_counts_them():
    replay = Replay()
    for epoch, losses in enumerate([curve(100), [6.0, 4.0, *curve(50, 1.1)]], 1):
        for step, loss in enumerate(losses, 1):
            replay.print(f"epoch {epoch} step {step}/100\nloss {loss}")
    replay.finish()
    assert not incidents(replay, Kind.LOSS_SPIKE)
