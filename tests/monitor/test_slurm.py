import pytest

from sidecar.monitor.slurm import ask_why_stopped, stop_reason


@pytest.mark.parametrize(
    ("row", "signal", "words"),
    [
        ("COMPLETING TimeLimit N/A 0 INVALID", 15, "at its time limit"),
        ("COMPLETING None 2026-12-29T06:52:46 1 UNLIMITED", 15, "preempted"),
        ("COMPLETING None N/A 1 UNLIMITED", 15, "requeue"),
        ("COMPLETING None N/A 0 3:00", 15, "cancelled"),
        ("RUNNING None N/A 0 1:30", 10, "warned it of its time limit"),
        ("RUNNING None N/A 0 5:01:30", 10, None),
        ("RUNNING None N/A 0 1:30", 15, None),
    ],
)
def test_squeues_answer_tells_why_the_job_was_stopped(row, signal, words):
    reason = stop_reason(row.split(), "0", signal)
    assert words in reason.summary if words else reason is None


def test_without_squeue_there_is_no_reason(tmp_path):
    assert ask_why_stopped({"SLURM_JOB_ID": "7", "PATH": str(tmp_path)}, 15) is None
