"""No false all-clear: how a job ended, when its exit status does not say."""

import signal

import pytest

from sidecar.incidents.announcer import Announcer
from sidecar.model import Kind, Severity
from sidecar.observations import SignalSeen
from sidecar.observations.checkpoints import CheckpointSeen
from sidecar.observations.hardware import OomKills
from sidecar.observations.processes import ProcessSample, ProcessSweep, ProgramExit
from tests.live import kernel_keeps_exit_statuses, stepping, until
from tests.replay import Replay, scan

UNCAUGHT = 'Traceback (most recent call last):\n  File "train.py", line 9, in <module>\nValueError: shapes differ'
INSIDE = UNCAUGHT.replace("<module>", "main")
NO_KILLS = OomKills(in_cgroup=0, on_host=0)


def trained(last, total="/100", first=1, job=None):
    job = job or Replay()
    for step in range(first, last + 1):
        job.print(f"step {step}{total} loss {2 / step:.4f}")
        job.wait(1)
    return job


def announced(job):
    return [news.incident.kind for news in Announcer().update(job.engine.snapshot(), final=True)]


@pytest.mark.parametrize("total", ["/100", ""])
@pytest.mark.parametrize("afterwards", ["", "accuracy 0.51", "Training finished."])
@pytest.mark.parametrize(("error", "kind"), [(UNCAUGHT, Kind.EXCEPTION), ("Killed", Kind.HOST_OOM)])
def test_an_error_that_ends_the_trainer_is_a_failure_though_its_shell_exits_with_0(total, afterwards, error, kind):
    job = trained(40, total)
    job.print(f"{error}\n{afterwards}")
    job.wait(300)
    assert (job.exit(0).root_cause.kind, announced(job)) == (kind, [kind])


def test_a_traceback_that_the_trainer_printed_itself_ends_it_too_if_steps_remain():
    job = trained(40)
    job.print(INSIDE)
    assert job.exit(0).status == "failed"


@pytest.mark.parametrize(("seconds", "status"), [(1, "failed"), (600, "degraded")])
def test_with_no_steps_only_an_end_soon_after_the_error_shows_that_it_was_fatal(seconds, status):
    job = Replay()
    job.print(UNCAUGHT)
    job.wait(seconds)
    assert job.exit(0).status == status


@pytest.mark.parametrize(("last", "then"), [(100, ""), (40, "Early stopping")])
def test_a_crash_after_the_work_is_a_warning_that_is_not_called_recovered(last, then):
    job = trained(last)
    job.print(f"{then}\n{UNCAUGHT}")
    assert [(i.severity, i.resolved) for i in job.exit(0).incidents] == [(Severity.WARNING, False)]


@pytest.mark.parametrize("words", ["", "Early stopping", "good enough"])
def test_a_trainer_that_stops_early_by_itself_is_healthy(words):
    job = trained(40)
    job.print(words)
    job.observe(ProgramExit(returncode=0, cpu_seconds=40), ProgramExit(returncode=-15, cpu_seconds=1))
    assert job.exit(0).status == "healthy"


def test_a_program_that_failed_before_the_last_step_was_not_the_trainer():
    job = Replay()
    job.observe(ProgramExit(returncode=1, cpu_seconds=900))
    assert trained(40, job=job).exit(0).status == "healthy"


@pytest.mark.skipif(not kernel_keeps_exit_statuses(), reason="needs Linux 6.15")
def test_a_trainer_that_is_killed_in_a_pipeline_has_failed_though_bash_says_nothing(lab):
    trainer = stepping(3, "gate('go'); os.kill(os.getpid(), 9)")
    watched = lab.watch(["bash", "-c", '"$@" | tee log', "bash", *trainer])
    until(lambda: watched.metric("sidecar_job_cpu_seconds_total") and watched.status()["progress"]["step"] == 3)
    (lab.folder / "go").touch()
    cause = watched.finish()["root_cause"]
    assert (cause["details"]["signal"], watched.process.returncode) == ("SIGKILL", 0)


@pytest.mark.parametrize(("words", "status"), [(None, "failed"), ("good enough", "degraded")])
def test_someone_is_told_of_a_job_that_vanishes_before_its_last_step(words, status):
    job = trained(40)
    if words:
        job.print(words)
    assert (job.exit(None).status, announced(job)) == (status, [Kind.EXIT_ERROR])


@pytest.mark.parametrize(("last", "words"), [(100, ""), (99, ""), (40, "Early stopping")])
def test_a_job_that_is_gone_after_its_work_is_no_incident(last, words):
    job = trained(last)
    job.print(words)
    assert job.exit(None).incidents == ()


@pytest.mark.parametrize(("last", "kind"), [(80, Kind.TERMINATED), (100, None)])
def test_a_job_that_trains_on_after_a_request_to_stop_was_stopped_only_if_it_ends_early(last, kind):
    job = trained(40)
    job.observe(SignalSeen(number=signal.SIGUSR1))
    cause = trained(last, first=41, job=job).exit(0).root_cause
    assert (cause and cause.kind) == kind


def test_exit_code_124_is_a_time_limit():
    cause = trained(40).exit(124).root_cause
    assert cause.kind is Kind.TERMINATED and "time limit" in cause.summary


@pytest.mark.parametrize(
    ("error", "kind"),
    [
        ("WARNING: could not save the checkpoint: OSError: [Errno 28] No space left on device", Kind.DISK_FULL),
        ("Failed to save checkpoint: connection reset", Kind.EXCEPTION),
        (INSIDE.replace("main", "save_checkpoint"), Kind.EXCEPTION),
    ],
)
def test_steps_do_not_mend_a_failed_save_and_it_does_not_explain_a_later_failure(error, kind):
    job = trained(30)
    job.print(error)
    trained(60, first=31, job=job)
    assert [(i.kind, i.severity, i.resolved) for i in job.report.incidents] == [(kind, Severity.WARNING, False)]
    assert announced(job) == [kind]
    assert job.exit(139, "SIGSEGV").root_cause.kind is Kind.SEGFAULT


def test_a_later_checkpoint_mends_a_failed_save_and_what_that_save_left_does_not():
    job = trained(30)
    job.print("Failed to save checkpoint: connection reset")
    job.observe(CheckpointSeen(path="/out/step-30.pt", version=1, saved_at=job.now))
    assert not trained(60, first=31, job=job).report.incidents[0].resolved
    job.observe(CheckpointSeen(path="/out/step-60.pt", version=1, saved_at=job.now))
    assert trained(62, first=61, job=job).report.incidents[0].resolved


WORKER_KILLED = "RuntimeError: DataLoader worker (pid 9) is killed by signal: Killed."
RANK_KILLED = "failed (exitcode: -9) local_rank: 1 (pid: 9) of binary: python"


@pytest.mark.parametrize("line", [WORKER_KILLED, RANK_KILLED])
@pytest.mark.parametrize(
    ("seen", "kind"),
    [
        ([NO_KILLS], Kind.EXIT_ERROR),
        ([], Kind.HOST_OOM),
        ([NO_KILLS, OomKills(in_cgroup=0, on_host=1)], Kind.HOST_OOM),
        (
            [
                NO_KILLS,
                ProcessSweep(
                    cpu_seconds=0, memory_bytes=0, processes=(ProcessSample(pid=2, parent=1, command="srun"),)
                ),
            ],
            Kind.HOST_OOM,
        ),
    ],
)
def test_a_childs_kill_is_not_for_memory_if_this_kernel_would_know_and_counted_none(line, seen, kind):
    job = trained(40)
    job.observe(*seen[:1])
    job.print(line)
    job.observe(*seen[1:])
    cause = job.exit(1).root_cause
    assert (cause.kind, "not by the kernel" in cause.summary) == (kind, kind is Kind.EXIT_ERROR)


CANCELLED = "slurmstepd: error: *** JOB 7 ON n4 CANCELLED AT 2026-01-05T10:00:00 ***\n"
BAR = "Epoch 1: 5%|#   | {step}/90000 [00:10<00:15, 50.00it/s, loss={loss}]\n"


@pytest.mark.parametrize(
    ("line", "later", "failed"),
    [("step {step} loss {loss}\n", 5, True), ("step {step} loss {loss}\n", 300, False), (BAR, 300, True)],
)
def test_a_cancelled_job_may_train_on_until_the_scheduler_kills_it(line, later, failed):
    lines = [line.format(step=10 * n, loss=round(2 / n, 4)) for n in range(1, 21 + later)]
    assert (scan("".join([*lines[:20], CANCELLED, *lines[20:]])).status == "failed") == failed


def test_a_thread_that_raises_after_a_sigterm_is_not_the_cause():
    thread = "Exception in thread Router:\n" + UNCAUGHT.replace("<module>", "_bootstrap_inner")
    assert scan(f"*** SIGTERM received at time=1730786705 on cpu 24 ***\n{thread}\n").root_cause.kind is Kind.TERMINATED
