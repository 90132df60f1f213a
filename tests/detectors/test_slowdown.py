import random

import pytest

from sidecar.model import Kind, Severity
from sidecar.observations import CatchingUp, Reading
from sidecar.observations.processes import Wait
from tests.simulation import FETCHING, Job


def test_a_sustained_fall_in_pace_is_a_warning_that_resolves():
    job = Job().train(100, 0.5).train(12, 2)
    assert job.incidents == []
    (incident,) = job.train(15, 2).incidents
    assert (incident.kind, incident.severity) == (Kind.SLOWDOWN, Severity.WARNING)
    assert "4.0 times slower" in incident.summary and "loader" not in incident.summary
    assert not job.train(200, 2).incidents[0].resolved
    assert job.train(30, 0.5).incidents[0].resolved


@pytest.mark.parametrize("stacks", [True, False])
def test_it_says_when_the_time_goes_to_the_loader(stacks):
    job = Job(ranks=2, stacks=stacks).train(100, 0.5)
    job.starve(job.ranks[1]).do(Wait.SLEEP, FETCHING, wakeups=4)
    (incident,) = job.train(30, 2).incidents
    assert "data loader" in incident.summary and incident.rank == 1
    assert not stacks or "data.py:17" in incident.evidence[0].text


def test_it_needs_no_process():
    assert [i.kind for i in Job(visible=False).train(100, 0.5).train(30, 2).incidents] == [Kind.SLOWDOWN]


def test_slow_steps_are_judged_by_their_own_measure():
    job = Job().train(8, 60).train(4, 180)
    assert job.incidents == []
    assert [i.kind for i in job.train(3, 180).incidents] == [Kind.SLOWDOWN]


def test_jitter_and_checkpoints_are_no_slowdown():
    job, noise = Job(), random.Random(1)
    for step in range(1, 1500):
        job.train(1, 90 if step % 400 == 0 else noise.lognormvariate(0, 0.5))
    assert job.incidents == []


def test_time_spent_evaluating_is_not_training_time():
    job = Job().train(100, 0.5)
    for _ in range(20):
        for batch in range(1, 11):
            job.wait(1)
            job.observe(Reading(source="stdout", training=False, step=batch, total_steps=10))
        job.train(2, 0.5)
    assert job.incidents == []


def test_a_few_first_steps_from_a_full_queue_set_no_standard():
    assert Job().train(16, 0.3).train(100, 2).incidents == []


def test_printing_less_often_is_no_slowdown():
    job = Job().train(100, 0.5)
    for _ in range(10):
        job.wait(50)
        job.advance(100)
    assert job.incidents == []


def test_bursts_from_a_metrics_file_are_measured_by_their_steps():
    job = Job()
    for seconds, readings in [(20, 20)] * 8 + [(40, 40)] * 8:
        job.wait(seconds)
        for _ in range(readings):
            job.advance(10, "metrics.csv")
    assert job.incidents == []


def test_old_lines_set_no_standard():
    job = Job()
    job.observe(CatchingUp(source="logs", catching_up=True))
    job.train(1000, 0.01).observe(CatchingUp(source="logs", catching_up=False))
    assert job.train(100, 1).incidents == []
