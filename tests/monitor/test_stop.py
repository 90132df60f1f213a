import subprocess

import pytest

from sidecar.model import Kind
from sidecar.monitor.stop import NAN_SECONDS, StopPolicy
from sidecar.observations.processes import ProcessState, Wait
from tests.live import python, stepping, until
from tests.replay import Replay
from tests.simulation import ALL_REDUCE, HOUR, MINUTE, Job

COUNTS_SIGTERM = """
import os, signal, sys, time
signal.signal(signal.SIGTERM, lambda *_: open(f'terms-{sys.argv[1]}', 'a').write('x'))
open(f'terms-{sys.argv[1]}', 'a')
while True: time.sleep(1)
"""


def stopped_at(losses, seconds_per_step):
    replay, policy = Replay(), StopPolicy((Kind.NAN_LOSS,))
    for step, loss in enumerate(losses, 1):
        replay.print(f"step {step} loss {loss}")
        if (stop := policy.plan(replay.report, replay.now)) and stop.at <= replay.now:
            return step
        replay.now += seconds_per_step
    return None


def test_a_nan_stops_the_job_only_once_it_has_lasted():
    assert stopped_at([0.5, *["nan"] * 100], 1) == 2 + NAN_SECONDS


@pytest.mark.parametrize("seconds_per_step", [0.1, 600])
def test_a_bad_batch_now_and_then_stops_nothing(seconds_per_step):
    assert stopped_at(["nan", *[0.5] * 20] * 20, seconds_per_step) is None


def seconds_until_stop(job, limit=HOUR, **options):
    policy, began = StopPolicy((Kind.HANG, Kind.DATALOADER_STALL), **options), job.now
    while job.now - began < limit:
        job.wait(2, tick=2)
        if (stop := policy.plan(job.report, job.now)) and stop.at <= job.now:
            return job.now - began
    return None


@pytest.mark.parametrize(("state", "minutes"), [("deadlock", 5), ("sleep", 10)])
def test_a_stall_is_stopped_once_it_is_critical_and_has_lasted_five_minutes(state, minutes):
    job = Job().train(30)
    getattr(job.trainer, state)()
    assert seconds_until_stop(job) == pytest.approx(minutes * MINUTE, abs=10)


def test_work_without_steps_does_not_count_towards_the_stop():
    job = Job().train(30)
    job.wait(20 * MINUTE)
    job.starve(job.trainer)
    assert seconds_until_stop(job) == pytest.approx(5 * MINUTE, abs=10)


@pytest.mark.parametrize("change", ["work", "Ctrl-Z", "debugger"])
def test_a_stall_is_not_stopped_once_the_job_works_again_or_somebody_looks_into_it(change):
    job = Job().train(30)
    job.trainer.deadlock()
    job.wait(3 * MINUTE)
    if change == "work":
        job.trainer.compute()
    else:
        job.trainer.state = ProcessState.STOPPED if change == "Ctrl-Z" else ProcessState.TRACED
    assert seconds_until_stop(job, 10 * MINUTE) is None


def test_a_node_that_only_waits_for_another_is_never_stopped_before_half_an_hour():
    job = Job(ranks=1, world_size=2, stall_after=5).train(30)
    job.trainer.do(Wait.LOCK, ALL_REDUCE)
    assert seconds_until_stop(job, stop_after=5) == pytest.approx(30 * MINUTE, abs=10)


def test_the_notice_says_when_the_stop_will_come(lab):
    flags = "--stop-on", "hang", "--stall-after", 1, "--stop-after", 600
    with (lab.folder / "log").open("w") as log:
        watched = lab.watch(stepping(5, "gate('go')"), *flags, stderr=log)
    until(lambda: "will be stopped for hang in 9m" in (lab.folder / "log").read_text())
    (lab.folder / "go").touch()
    assert watched.finish()["exit_code"] == 0


def test_a_failure_that_a_retry_cannot_mend_exits_70(lab):
    line = "k.cu:9: block: [0,0,0], thread: [0,0,0] Assertion `t >= 0 && t < n_classes` failed."
    watched = lab.watch(stepping(3, f"print({line!r}); gate('never')"), "--stop-on", "device_assert")
    report = watched.finish()
    assert (watched.process.returncode, report["state"], report["signal"]) == (70, "stopped", "SIGTERM")
    assert [incident["kind"] for incident in report["incidents"]] == ["device_assert"]


def test_a_stubborn_tree_gets_one_sigterm_and_then_none_of_it_is_left(lab):
    spawn = f"subprocess.Popen({python(COUNTS_SIGTERM)!r} + ['rank'], start_new_session=True)"
    launcher = f"import signal, subprocess; rank = {spawn}; signal.signal(15, lambda *_: rank.terminate()); rank.wait()"
    flags = "--stop-on", "hang", "--stall-after", 3, "--stop-grace", 2
    watched = lab.watch(stepping(5, launcher), *flags, stderr=subprocess.PIPE)
    report = watched.finish()
    assert (watched.process.returncode, report["root_cause"]["kind"]) == (75, "hang")
    assert (lab.folder / "terms-rank").read_text() == "x"
    assert b"Stopping the job for hang" in watched.process.stderr.read()
    until(lambda: not lab.processes())


def test_a_trainer_behind_a_shell_gets_its_sigterm_and_its_time(lab):
    saves = """
import signal
signal.signal(15, lambda *_: (time.sleep(1), print('saved'), open('saved', 'w'), sys.exit()))
gate('never')
"""
    watched = lab.watch(["sh", "-c", '"$@"; true', "sh", *stepping(5, saves)], "--stop-on", "hang", "--stall-after", 3)
    assert watched.finish()["state"] == "stopped"
    assert (lab.folder / "saved").exists()


def test_without_the_flag_a_failing_job_is_left_alone(lab):
    watched = lab.watch(stepping(5, "gate('go')"), "--stall-after", 1)
    until(lambda: watched.incident("hang"))
    (lab.folder / "go").touch()
    assert watched.finish()["exit_code"] == 0
