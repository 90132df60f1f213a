import signal
import subprocess
import sys

import pytest

from sidecar.detectors.log_errors.detector import MAX_PENDING
from sidecar.model import History, Kind, Severity
from sidecar.observations import JobExit, LogEnd, Reading, SignalSeen, StopBegan
from sidecar.observations.hardware import OomKills
from tests.replay import Replay, scan

OOM = 'Traceback (most recent call last):\n  File "train.py", line 9, in step\nRuntimeError: CUDA out of memory.'
UNCAUGHT = "Traceback (most recent call last):\n  File \"train.py\", line 9, in <module>\nKeyError: 'labels'"
LOST = "Traceback (most recent call last):\nRuntimeError: Connection closed by peer [127.0.0.1]:4301"


def train(replay, steps, source="stdout"):
    for step in steps:
        replay.print(f"step {step} loss 0.5", source)
        replay.wait(1)


@pytest.fixture
def job():
    replay = Replay()
    train(replay, range(1, 6))
    return replay


def states(report):
    return [(incident.kind, incident.severity, incident.resolved) for incident in report.incidents]


def test_a_catchable_error_is_a_warning_until_the_exit_decides(job):
    job.print(OOM, "stderr")
    job.wait(2)
    assert states(job.report) == [(Kind.GPU_OOM, Severity.WARNING, False)]
    report = job.exit(1)
    assert (states(report), report.root_cause.step) == ([(Kind.GPU_OOM, Severity.CRITICAL, False)], 5)


def test_further_steps_resolve_it(job):
    job.print(OOM, "stderr")
    train(job, range(6, 9))
    assert states(job.report) == [(Kind.GPU_OOM, Severity.WARNING, True)]


def test_a_job_that_exits_with_0_survived_it(job):
    job.print(OOM, "stderr")
    assert job.exit(0).status == "degraded"


def test_an_error_that_was_survived_does_not_explain_a_later_exit(job):
    job.print(UNCAUGHT, "stderr")
    train(job, range(6, 12))
    assert job.exit(1).root_cause.kind is Kind.EXIT_ERROR


def test_output_that_is_flushed_after_the_traceback_does_not_hide_it(job):
    job.print(UNCAUGHT, "stderr")
    job.print("\n".join(f"step {step} loss 0.5" for step in range(6, 60)))
    assert job.exit(1).root_cause.kind is Kind.EXCEPTION


def test_steps_that_reach_a_metrics_file_after_the_traceback_do_not_hide_it():
    job = Replay()
    job.print(OOM, "stderr")
    job.wait(2)
    job.observe(*(Reading(source="metrics.csv", from_file=True, step=n, losses={"loss": 0.5}) for n in range(50)))
    assert job.exit(1).root_cause.kind is Kind.GPU_OOM


def test_a_repeat_reopens_the_incident_with_the_first_step(job):
    job.print(OOM, "stderr")
    train(job, range(6, 12))
    job.print(OOM, "stderr")
    (incident,) = job.exit(1).incidents
    assert (incident.count, incident.step, incident.failing) == (2, 5, True)


def test_silence_after_an_error_makes_it_the_cause_of_the_hang():
    job = Replay(stall_after=10)
    train(job, range(1, 6))
    job.print(LOST, "stderr")
    job.wait(60)
    cause = job.report.root_cause
    assert cause.kind is Kind.COLLECTIVE_FAILURE
    assert [incident.caused_by for incident in job.report.incidents if incident.kind is Kind.HANG] == [cause.id]


def test_a_kernel_assertion_is_critical_at_once_and_a_restart_resolves_it(job):
    job.print("Loss.cu:250: block: [0,0,0], thread: [3,0,0] Assertion `t >= 0 && t < n_classes` failed.", "stderr")
    train(job, [6])
    assert job.report.status == "failed"
    train(job, range(1, 12))
    assert states(job.report) == [(Kind.DEVICE_ASSERT, Severity.CRITICAL, True)]


def test_a_word_that_a_shell_might_have_said_is_not_reported_if_the_job_goes_on(job):
    job.print("Killed")
    job.wait(2)
    train(job, [6, 7])
    assert job.exit(0).incidents == ()


def test_much_output_after_a_caught_error_counts_as_going_on():
    assert scan(OOM + "\nstill working" * 600).status == "degraded"


@pytest.mark.parametrize(
    ("code", "name", "kind"),
    [
        (139, "SIGSEGV", Kind.SEGFAULT),
        (135, "SIGBUS", Kind.SEGFAULT),
        (139, None, Kind.SEGFAULT),
        (137, "SIGKILL", Kind.HOST_OOM),
        (134, "SIGABRT", Kind.NATIVE_ABORT),
        (143, "SIGTERM", Kind.TERMINATED),
        (130, None, Kind.TERMINATED),
        (159, "SIGSYS", Kind.EXIT_ERROR),
        (3, None, Kind.EXIT_ERROR),
    ],
)
def test_the_exit_status_alone_is_explained(job, code, name, kind):
    (incident,) = job.exit(code, name).incidents
    assert (incident.kind, incident.failing, incident.step) == (kind, True, 5)


def test_a_kill_is_not_blamed_on_the_kernel_when_the_cgroup_rules_that_out(job):
    job.observe(OomKills(in_cgroup=0, on_host=0))
    assert "not by the kernel" in job.exit(137, "SIGKILL").root_cause.summary


def test_an_exit_code_adds_nothing_to_other_evidence(job):
    job.print("step 6 loss nan")
    assert [incident.kind for incident in job.exit(1).incidents] == [Kind.NAN_LOSS]


@pytest.mark.parametrize(("code", "name"), [(0, None), (1, None), (143, "SIGTERM"), (137, "SIGKILL")])
def test_a_job_that_ends_after_sigterm_was_terminated_whatever_it_says(job, code, name):
    job.observe(SignalSeen(number=signal.SIGTERM))
    job.print(UNCAUGHT, "stderr")
    assert job.exit(code, name).root_cause.kind is Kind.TERMINATED


def test_a_signal_that_the_job_shrugged_off_explains_nothing(job):
    job.observe(SignalSeen(number=signal.SIGINT), SignalSeen(number=signal.SIGWINCH))
    train(job, range(6, 30))
    assert job.exit(0).status == "healthy"


def test_a_caught_error_at_the_start_does_not_explain_a_stop_long_after():
    job = Replay()
    job.print(OOM, "stderr")
    job.wait(20)
    job.observe(SignalSeen(number=signal.SIGTERM))
    assert job.exit(143, "SIGTERM").root_cause.kind is Kind.TERMINATED


def test_the_noise_of_our_own_stop_is_no_incident(job):
    job.print("step 6 loss nan")
    job.print(f"{LOST}\nReceived 15 death signal, shutting down workers\n{UNCAUGHT}", "stderr")
    job.observe(JobExit(code=143, signal="SIGTERM", stopped_by_us=True))
    assert [incident.kind for incident in job.finish().incidents] == [Kind.NAN_LOSS]


def test_the_noise_of_our_own_stop_is_dropped_as_it_arrives(job):
    job.print("step 6 loss nan")
    job.observe(StopBegan(incident_id=1))
    job.observe(SignalSeen(number=signal.SIGTERM))
    job.print(f"{LOST}\nReceived 15 death signal, shutting down workers\n{UNCAUGHT}\nFatal Python error: Aborted")
    job.wait(3)
    assert [incident.kind for incident in job.report.incidents] == [Kind.NAN_LOSS]


def test_a_flood_is_still_counted_while_we_stop_the_job(job):
    line = "Loss.cu:250: block: [0,0,0], thread: [3,0,0] Assertion `t >= 0 && t < n_classes` failed."
    job.print(line)
    job.observe(StopBegan(incident_id=1))
    job.print(line)
    assert [(incident.kind, incident.count) for incident in job.report.incidents] == [(Kind.DEVICE_ASSERT, 2)]


@pytest.mark.parametrize(("code", "words"), [(126, "could not be run"), (127, "was not found")])
def test_a_shells_own_exit_codes_are_explained(code, words):
    assert words in Replay().exit(code).root_cause.summary


def test_a_process_that_vanished_is_no_failure_by_itself(job):
    assert job.exit(None).incidents == ()


def test_of_several_nodes_logs_the_one_with_the_cause_is_named():
    replay = Replay(live=False)
    logs = [LOST, "\n".join(f"[rank5]: {line}" for line in OOM.splitlines()), LOST, "step 8 loss 1\nstep 20 loss 1"]
    for node, log in enumerate(logs):
        replay.print(f"step 7 loss 2.1\n{log}", f"node{node}.log")
        replay.observe(LogEnd(source=f"node{node}.log"))
    report = replay.finish()
    cause = report.root_cause
    assert (cause.kind, cause.evidence[0].source, cause.rank) == (Kind.GPU_OOM, "node1.log", 5)
    assert [(i.count, i.caused_by) for i in report.incidents if i.id != cause.id] == [(2, cause.id)]


def test_torchruns_table_gives_the_global_rank():
    log = (
        "failed (exitcode: -11) local_rank: 3 (pid: 9)\n  rank      : 11 (local_rank: 3)\n  exitcode  : -11 (pid: 9)\n"
    )
    assert scan(log).root_cause.rank == 11


def test_one_error_about_many_samples_is_one_incident():
    report = scan("".join(f"Traceback (most recent call last):\nKeyError: 'sample_{i}'\n" for i in range(300)))
    assert [incident.count for incident in report.incidents] == [300]


def test_endless_different_errors_are_capped_and_the_first_stays_the_cause():
    names = ["".join(chr(97 + int(digit)) for digit in str(number)) for number in range(500)]
    report = scan("".join(f"Traceback (most recent call last):\nValueError: {name}\n" for name in names))
    assert len(report.incidents) == MAX_PENDING
    assert report.root_cause.summary == "The job raised ValueError: a."


def test_a_restarted_monitor_carries_on_with_an_undecided_error(job):
    job.print(OOM, "stderr")
    successor = Replay()
    successor.engine.restore(job.report, 5, History())
    assert states(successor.exit(1)) == [(Kind.GPU_OOM, Severity.CRITICAL, False)]


@pytest.mark.parametrize(
    ("source", "kind", "frame"),
    [
        ("import ctypes\ndef step(): ctypes.string_at(0)\nstep()", Kind.SEGFAULT, "job.py:2 in step"),
        ("import os\ndef step(): os.abort()\nstep()", Kind.NATIVE_ABORT, "job.py:2 in step"),
        ("import json\ndef step(): json.loads('{')\nstep()", Kind.EXCEPTION, "job.py:2 in step"),
        ("def step(): bytearray(2**60)\nstep()", Kind.HOST_OOM, "job.py:1 in step"),
        ("with open('/dev/full', 'wb', 0) as file: file.write(b'x')", Kind.DISK_FULL, "job.py:1 in <module>"),
        ("import signal\nsignal.signal(2, signal.default_int_handler)\nsignal.raise_signal(2)", Kind.TERMINATED, None),
        ("def step(:\n", Kind.EXCEPTION, "job.py:1"),
    ],
)
def test_what_a_real_interpreter_prints_as_it_fails_is_understood(tmp_path, source, kind, frame):
    (tmp_path / "job.py").write_text(source)
    done = subprocess.run([sys.executable, "-X", "faulthandler", "job.py"], cwd=tmp_path, capture_output=True)
    (incident,) = scan(done.stderr).incidents
    assert incident.kind is kind
    assert frame in (None, incident.details["frame"])


def test_a_worker_that_dies_without_a_prefix_gets_the_rank_that_reports_it(job):
    job.print("ERROR: Unexpected segmentation fault encountered in worker.")
    job.print("[rank1]: RuntimeError: DataLoader worker (pid 9) is killed by signal: Segmentation fault.")
    cause = job.exit(1).root_cause
    assert (cause.kind, cause.rank) == (Kind.DATALOADER_FAILURE, 1)
