import signal

import pytest

from sidecar.model import Kind
from sidecar.observations import SignalSeen
from tests.replay import Replay


def after(*lines, **options):
    replay = Replay(**options)
    for line in lines:
        replay.print(line)
        replay.wait(1)
    return replay


@pytest.mark.parametrize(
    ("lines", "reached"),
    [
        (["step 199/200 loss 0.5"], False),
        (["step 200/200 loss 0.5"], True),
        (["Epoch 1/10 step 200/200 loss 0.5"], False),
        (["Epoch 1/10 step 200/200 loss 0.5", "Epoch 9/10 step 200/200 loss 0.4"], False),
        (["Epoch 10/10 step 200/200 loss 0.5"], True),
        (["Epoch 0/10 step 200/200 loss 0.5", "Epoch 9/10 step 200/200 loss 0.4"], True),
    ],
)
def test_the_end_of_an_epoch_is_not_the_end_of_the_job(lines, reached):
    assert after(*lines).engine.job.lifecycle.reached_last_step is reached


def test_a_hang_at_the_end_of_an_epoch_is_reported_from_the_log_alone():
    replay = after(*(f"Epoch 1/10 step {step}/200 loss 0.5" for step in range(190, 201)), stall_after=3)
    replay.wait(10)
    assert replay.report.root_cause.kind is Kind.HANG


@pytest.mark.parametrize("number", [signal.SIGHUP, signal.SIGINT, signal.SIGQUIT, signal.SIGTERM, signal.SIGUSR1])
def test_any_request_to_stop_and_then_a_clean_exit_is_a_termination(number):
    replay = after("step 20/1000 loss 0.5", "step 21/1000 loss 0.4")
    replay.observe(SignalSeen(number=number))
    cause = replay.exit(0).root_cause
    assert cause.kind is Kind.TERMINATED and number.name in cause.summary


def test_a_step_takes_back_the_announcement_of_completion():
    replay = after("step 5 loss 0.5", "Training complete")
    assert replay.engine.job.lifecycle.finished_work
    replay.print("step 6 loss 0.4")
    assert not replay.engine.job.lifecycle.finished_work
