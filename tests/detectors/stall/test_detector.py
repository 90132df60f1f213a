"""When a silence is reported, on a driven clock."""

import pytest

from sidecar.incidents.announcer import is_advisory
from sidecar.model import Kind, Severity
from sidecar.observations import CatchingUp, JobExit, LogGap, OutputBlocked, Reading, SignalSeen, SourceStatus
from sidecar.observations.processes import ProcessState, Wait
from tests.simulation import HOUR, LIB, LOOP, MINUTE, RENDEZVOUS, Job, gpu

WARNING = Severity.WARNING


@pytest.fixture
def job():
    return Job().train(30)


@pytest.mark.parametrize("sweep_every", [2, 10])
def test_a_deadlock_is_a_hang_within_thirty_seconds_and_not_before_twenty(sweep_every):
    job = Job(sweep_every=sweep_every).train(31)
    job.trainer.deadlock()
    job.is_quiet_for(18)
    incident = job.within(7)
    assert (incident.kind, incident.step, incident.retryable) == (Kind.HANG, 31, True)


@pytest.mark.parametrize("state", ["sleep", "poll"])
def test_a_wait_is_a_warning_with_no_message_after_a_minute_and_critical_after_ten(job, state):
    getattr(job.trainer, state)()
    job.is_quiet_for(55)
    assert not is_advisory(job.within(10, WARNING))
    assert job.seconds_until()[Severity.CRITICAL] == pytest.approx(9 * MINUTE, abs=10)


def test_work_resolves_the_warning_of_a_wait(job):
    job.trainer.sleep()
    job.within(65, WARNING)
    job.trainer.compute()
    job.wait(40)
    assert job.incidents[0].resolved


def test_a_deadlock_after_a_wait_is_critical_soon_and_counts_from_its_own_start(job):
    job.trainer.sleep()
    job.wait(6 * MINUTE)
    job.trainer.deadlock()
    began = job.now
    assert job.within(130).details["stalled_since"] == pytest.approx(began, abs=MINUTE)


def test_a_job_that_advances_is_never_inspected(job):
    job.train(600)
    assert job.inspections == 0


def behind_a_bar(steps):
    job = Job()
    for step in range(2, steps + 1, 2):
        job.wait(0.2)
        job.print(f"\r 30%|███  | {step}/600 [00:01<00:04, 9.96it/s]")
    job.trainer.deadlock()
    job.wait(15)
    return job


def test_a_bar_that_shows_an_old_step_late_does_not_put_off_the_verdict():
    job = behind_a_bar(60)
    job.print("\r 32%|███  | 61/600 [00:16<00:04, 9.96it/s]")
    assert job.within(10).step == 61


def test_a_bar_whose_rate_has_changed_shows_a_new_step():
    job = behind_a_bar(60)
    job.print("\r 32%|███  | 61/600 [00:16<00:40, 1.02it/s]")
    job.is_quiet_for(18)


def test_chatter_is_not_progress(job):
    job.trainer.poll()
    for _ in range(610):
        job.print("waiting for the lock, retrying")
        job.wait(1)
    assert job.report.root_cause.kind is Kind.HANG


def test_progress_resolves_a_hang_and_a_repeat_is_counted(job):
    for pause in (40, 120):
        job.trainer.deadlock()
        job.wait(pause)
        assert job.report.status == "failed"
        job.trainer.compute()
        job.train(5)
        assert job.report.status == "degraded"
    assert [incident.count for incident in job.incidents] == [2]


def test_a_pause_that_the_job_came_back_from_is_borne_the_next_time(job):
    for _ in range(2):
        job.trainer.sleep()
        job.wait(90)
        job.trainer.compute()
        job.train(5)
    assert [incident.count for incident in job.incidents] == [1]


@pytest.mark.parametrize("kind", [Kind.DATALOADER_STALL, Kind.HANG])
def test_a_learned_wait_delays_neither_a_loader_stall_nor_a_deadlock(job, kind):
    job.trainer.sleep()
    job.wait(10 * MINUTE)
    job.trainer.compute()
    job.train(5)
    job.trainer.deadlock() if kind is Kind.HANG else job.starve(job.trainer)
    assert job.within(30).kind is kind


@pytest.mark.parametrize("state", ["compute", "sleep"])
def test_a_step_every_ten_minutes_raises_nothing_and_is_still_covered(state):
    job = Job()
    getattr(job.trainer, state)()
    job.train(6, 10 * MINUTE).is_quiet_for(0)
    job.trainer.deadlock()
    assert job.within(22 * MINUTE).kind is Kind.HANG


def test_a_job_that_prints_once_an_hour_is_covered_within_seconds():
    job = Job()
    for _ in range(3):
        job.is_quiet_for(HOUR)
        job.advance(5000)
    job.is_quiet_for(20 * MINUTE)
    job.starve(job.trainer)
    assert job.within(30).kind is Kind.DATALOADER_STALL


@pytest.mark.parametrize("with_bar", [False, True])
def test_a_twenty_minute_evaluation_every_hour_raises_nothing_and_hides_no_hang(with_bar):
    job = Job()
    for _ in range(2):
        job.train(240, 10)
        for batch in range(120):
            job.wait(10)
            if with_bar:
                job.observe(Reading(source="stdout", training=False, step=batch, total_steps=120))
    job.train(5, 10).is_quiet_for(0)
    job.trainer.deadlock()
    assert job.within(40).kind is Kind.HANG


@pytest.mark.parametrize(
    "doing",
    [
        {"wait": Wait.NOTHING, "stack": (LOOP,), "cores": 1},
        {"wait": Wait.SOCKET, "stack": (LOOP,), "socket": 2e6, "wakeups": 100},
        {"wait": Wait.SOCKET, "stack": (LOOP,)},
        {"wait": Wait.SLEEP, "stack": (LOOP,), "wakeups": 1},
        {"wait": Wait.LOCK, "stack": RENDEZVOUS},
    ],
    ids=["compiling", "downloading", "asking a server", "polling", "rendezvous"],
)
def test_a_fifteen_minute_start_raises_nothing_and_buys_no_patience_later(doing):
    job = Job()
    job.trainer.do(**doing)
    job.is_quiet_for(15 * MINUTE)
    job.trainer.compute()
    job.train(10)
    job.trainer.deadlock()
    assert job.within(30).kind is Kind.HANG


def test_a_start_that_waits_for_ever_is_a_warning_at_last():
    job = Job()
    job.trainer.poll()
    assert job.within(35 * MINUTE, WARNING).kind is Kind.HANG


def test_a_suspended_machine_is_no_stall_and_teaches_no_patience(job):
    job.trainer.sleep()
    job.wait(15)
    job.wait(8 * HOUR, tick=8 * HOUR)
    job.is_quiet_for(10)
    job.trainer.compute()
    job.train(5)
    job.trainer.deadlock()
    assert job.within(30).kind is Kind.HANG


def test_a_job_that_never_prints_raises_nothing_and_is_seldom_inspected():
    job = Job()
    job.is_quiet_for(3 * HOUR)
    assert job.inspections < 30


def test_a_job_that_never_prints_is_covered_and_its_work_resolves_the_incident():
    job = Job()
    job.wait(HOUR)
    job.trainer.deadlock()
    assert job.within(70).kind is Kind.HANG
    job.trainer.compute()
    job.wait(90)
    assert job.report.status == "degraded"


@pytest.mark.parametrize(("work", "rest"), [(2, 4), (2, 15), (3, 100)])
def test_a_silent_job_that_works_in_bursts_raises_nothing_and_is_seldom_inspected(work, rest):
    job = Job()
    for _ in range(2 * HOUR // (work + rest)):
        job.trainer.compute()
        job.wait(work)
        job.trainer.poll()
        job.is_quiet_for(rest)
    assert job.inspections < 100


def test_a_script_that_only_sleeps_raises_nothing():
    job = Job()
    job.trainer.command = "sleep sleep 3600"
    job.trainer.sleep()
    job.is_quiet_for(HOUR)


@pytest.mark.parametrize(
    "doing",
    [
        {"wait": Wait.SLEEP, "io": 5e6, "wakeups": 10},
        {"wait": Wait.SOCKET, "socket": 5e4, "wakeups": 10},
        {"wait": Wait.DISK, "wakeups": 30},
    ],
    ids=["checkpoint", "upload", "fsync"],
)
def test_moving_data_is_work(job, doing):
    job.trainer.do(stack=(LOOP,), **doing)
    job.is_quiet_for(20 * MINUTE)


def test_another_users_checkpoint_is_borne_although_its_writes_are_hidden():
    job = Job(own_user=False).train(30)
    job.trainer.do(Wait.SLEEP, (LOOP,), cores=0.01, io=5e6, wakeups=10)
    job.is_quiet_for(4 * MINUTE)


def test_a_child_that_compiles_is_work(job):
    job.trainer.do(Wait.READ, (LOOP,))
    job.add(job.trainer, "cc1plus cc1plus -quiet")
    job.is_quiet_for(20 * MINUTE)


def test_a_busy_gpu_is_work_although_the_cpu_is_idle(job):
    job.trainer.deadlock()
    job.gpus = (gpu(0, 0.98, 600, 0.4),)
    job.is_quiet_for(20 * MINUTE)


@pytest.mark.parametrize(
    "inner",
    [
        f"_save ({LIB}/torch/serialization.py:1216)",
        f"_on_finish ({LIB}/wandb/sdk/wandb_run.py:2700)",
        "evaluate (/app/train.py:70)",
        f"get_objects ({LIB}/ray/_private/worker.py:880)",
    ],
)
def test_a_long_operation_that_looks_idle_gets_minutes_but_not_for_ever(job, inner):
    job.trainer.poll((inner, LOOP))
    job.is_quiet_for(4 * MINUTE)
    job.within(2 * MINUTE, WARNING)
    assert job.within(26 * MINUTE).kind is Kind.HANG


def test_a_client_of_a_container_is_idle_whatever_the_job_does(job):
    job.trainer.command = "docker docker run trainer"
    job.trainer.do(Wait.LOCK, ())
    job.is_quiet_for(4 * MINUTE)


def test_waiting_for_a_gpu_that_cannot_be_seen_is_not_taken_for_idling(job):
    job.trainer.accelerator = True
    job.trainer.do(Wait.LOCK, (f"block_until_ready ({LIB}/jax/_src/api.py:3000)", LOOP))
    job.is_quiet_for(4 * MINUTE)


def test_after_the_last_step_a_wait_is_borne_but_a_deadlock_is_not():
    job = Job()
    job.total = 30
    job.train(30).trainer.do(Wait.SOCKET, (LOOP,))
    job.is_quiet_for(3 * MINUTE)
    job.trainer.deadlock()
    assert job.within(70).kind is Kind.HANG


def test_busy_at_one_line_is_a_warning_after_a_longer_limit_and_never_critical(job):
    job.trainer.spin(("wait_for_flag (/app/train.py:9)", LOOP))
    job.is_quiet_for(4 * MINUTE)
    warning = job.within(2 * MINUTE, WARNING)
    assert "wait_for_flag (train.py:9)" in warning.summary and is_advisory(warning)
    job.wait(HOUR)
    assert job.report.status == "degraded"


def test_busy_anywhere_is_a_warning_after_half_an_hour(job):
    job.is_quiet_for(29 * MINUTE)
    job.within(2 * MINUTE, WARNING)
    job.train(1)
    assert job.incidents[0].resolved


def test_background_threads_and_services_do_not_hide_a_deadlock(job):
    job.trainer.deadlock()
    job.trainer.threads, job.trainer.noise = {"SystemMonitor": (f"monitor ({LIB}/wandb/sdk/system.py:9)",)}, 0.6
    job.add(job.trainer, "wandb-core wandb-core --port-filename p")
    assert job.within(30).kind is Kind.HANG


@pytest.mark.parametrize("noise", [(0.15, 0.15, 0.15), (0.12, 0, 0), (0, 0.12, 0), (0, 0, 0.12)])
def test_a_little_unknown_noise_does_not_hide_a_deadlock(job, noise):
    job.trainer.deadlock()
    for job.trainer.noise in noise * 5:
        job.wait(2)
    assert job.report.root_cause.kind is Kind.HANG


@pytest.mark.parametrize("state", [ProcessState.STOPPED, ProcessState.TRACED])
def test_a_stopped_job_is_no_hang_and_is_watched_again_afterwards(job, state):
    job.trainer.deadlock()
    job.trainer.state = state
    job.is_quiet_for(HOUR)
    job.trainer.state = ProcessState.SLEEPING
    job.is_quiet_for(5)
    assert job.within(75).kind is Kind.HANG


@pytest.mark.parametrize(
    ("wait", "inner"),
    [
        (Wait.STDIN, LOOP),
        (Wait.STDOUT, LOOP),
        (Wait.POLL, "interaction (/env/lib/python3.11/pdb.py:422)"),
        (Wait.UNKNOWN, "ask (/app/train.py:5) input('Go on? ')"),
    ],
)
def test_waiting_for_a_person_is_no_hang(job, wait, inner):
    job.trainer.do(wait, (inner, LOOP))
    job.is_quiet_for(HOUR)


def test_without_stacks_an_unanswered_question_is_no_hang():
    job = Job(own_user=False).train(30)
    job.print("(Pdb) ", end="")
    job.trainer.do(Wait.STDIN, ())
    job.is_quiet_for(HOUR)


def test_without_stacks_an_unfinished_bar_is_no_question():
    job = Job(own_user=False).train(30)
    job.print(f"\rtrain: |{'█' * 100}| [00:30, 1.0it/s] ", end="")
    job.trainer.deadlock()
    assert job.within(65, WARNING).kind is Kind.HANG


def test_a_blocked_terminal_is_no_hang(job):
    job.trainer.deadlock()
    job.observe(OutputBlocked(blocked=True))
    job.is_quiet_for(HOUR)
    job.observe(OutputBlocked(blocked=False))
    assert job.within(30).kind is Kind.HANG


def test_dropped_output_may_have_held_progress(job):
    job.trainer.poll()
    for _ in range(10):
        job.is_quiet_for(10)
        job.observe(LogGap(source="stdout", dropped_bytes=1))


def test_stall_after_replaces_the_learned_limit():
    quick, slow = Job(stall_after=3).train(5), Job(stall_after=600).train(5)
    for job in (quick, slow):
        job.trainer.deadlock()
    assert quick.within(6).kind is Kind.HANG
    slow.is_quiet_for(590)
    assert slow.within(20).kind is Kind.HANG


def test_stall_after_does_not_make_work_critical():
    job = Job(stall_after=10).train(5)
    job.is_quiet_for(45)
    job.within(10, WARNING)


def test_steps_that_a_metrics_file_delivers_in_bursts_do_not_delay_the_verdict():
    job = Job()
    for _ in range(4):
        job.wait(120)
        for _ in range(20):
            job.advance(50, "metrics.csv")
    job.trainer.deadlock()
    assert job.within(30).kind is Kind.HANG


def test_a_late_flush_of_a_metrics_file_does_not_resolve_a_stall():
    job = Job()
    for _ in range(10):
        job.wait(2)
        job.advance(10, "metrics.csv")
    job.trainer.deadlock()
    job.within(30)
    job.advance(10, "metrics.csv")
    job.wait(MINUTE)
    assert job.report.status == "failed"
    job.trainer.compute()
    job.advance(10, "metrics.csv")
    assert job.report.status == "degraded"


def test_old_lines_teach_no_pace_but_a_stuck_job_is_found_on_attaching():
    job = Job()
    job.trainer.deadlock()
    job.observe(CatchingUp(source="logs", catching_up=True))
    job.train(3, 100).is_quiet_for(0)
    job.observe(CatchingUp(source="logs", catching_up=False))
    assert job.within(30).kind is Kind.HANG


def test_with_only_a_log_silence_is_a_warning_first_and_says_what_is_unknown():
    job = Job(visible=False).train(30)
    job.is_quiet_for(100)
    assert "not visible" in job.within(30, WARNING).reason
    assert job.within(30 * MINUTE).kind is Kind.HANG


def test_with_only_a_log_stall_after_is_obeyed():
    assert Job(visible=False, stall_after=5).train(5).within(7).kind is Kind.HANG


def test_a_log_that_reached_its_last_step_is_no_hang():
    job = Job(visible=False)
    job.total = 30
    job.train(30).is_quiet_for(HOUR)


@pytest.mark.parametrize(("epoch", "severity"), [("Epoch 1/10", Severity.CRITICAL), ("Epoch 1", WARNING)])
def test_the_last_step_of_an_epoch_is_not_the_end_of_the_job(epoch, severity):
    job = Job(visible=False)
    for step in range(1, 41):
        job.wait(1)
        job.print(f"{epoch} step {step}/40 loss 1.0")
    assert job.within(31 * MINUTE, severity).notify is not False


@pytest.mark.parametrize("visible", [False, True])
def test_a_lost_log_is_no_hang(visible):
    job = Job(visible=visible)
    job.trainer.poll()
    for _ in range(30):
        job.wait(1)
        job.advance(source="train.log")
    job.observe(SourceStatus(source="logs", up=False))
    job.is_quiet_for(20 * MINUTE)


@pytest.mark.parametrize(
    ("ending", "status"),
    [
        ([JobExit(code=0)], "degraded"),
        ([JobExit(code=1)], "failed"),
        ([JobExit(code=None)], "failed"),
        ([SignalSeen(number=15), JobExit(code=0)], "failed"),
        ([JobExit(code=0, stopped_by_us=True)], "failed"),
    ],
)
def test_a_stall_stays_the_cause_unless_the_job_ends_well_by_itself(job, ending, status):
    job.starve(job.trainer)
    job.within(30)
    job.trainer.compute()
    job.wait(5)
    job.observe(*ending)
    report = job.finish()
    assert report.status == status
    assert status != "failed" or report.root_cause.kind is Kind.DATALOADER_STALL


def test_an_earlier_monitors_stall_is_not_repeated_and_resolves_on_progress(job):
    job.trainer.deadlock()
    job.within(30)
    successor = Job()
    successor.engine.restore(job.report, 30, job.engine.history())
    successor.step = 30
    successor.trainer.deadlock()
    successor.wait(MINUTE)
    successor.train(2)
    assert [(incident.count, incident.resolved) for incident in successor.incidents] == [(1, True)]


def test_a_finished_log_has_no_stalls():
    job = Job(live=False).train(5)
    job.trainer.deadlock()
    job.is_quiet_for(MINUTE)
    assert job.inspections == 0
