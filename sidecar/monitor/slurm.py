"""What only Slurm can say: why it is ending the job, and that the tasks run where we cannot see them."""

import logging
import os
import re
import subprocess
from collections.abc import Mapping, Sequence

from sidecar.observations import StopReason

SQUEUE_SECONDS = 3.0
NEAR_LIMIT_SECONDS = 1800
_WARNING_SIGNALS = (10, 12, 24)
"""SIGUSR1, SIGUSR2 and SIGXCPU, which users choose with `sbatch --signal`."""
_FIELDS = "State:40,Reason:80,PreemptTime:40,RestartCnt:20,TimeLeft:20"
_RESUBMIT = "Submit the job again, unless Slurm requeues it."
_MORE_TIME = "Ask for more time, or save a checkpoint on a signal (sbatch --signal) and requeue."

log = logging.getLogger(__name__)


def srun_notice(command: Sequence[str]) -> str | None:
    if not command or os.path.basename(command[0]) != "srun":
        return None
    return (
        "warning: srun is inside watch, so only the tasks' output can be seen, not their processes, stacks or GPUs. "
        "Put it round watch instead: srun sidecar watch -- COMMAND"
    )


def ask_why_stopped(environment: Mapping[str, str], signal: int | None) -> StopReason | None:
    """Slurm writes the reason to the job's output file and not through the task, so it has to be asked."""
    if not (job_id := environment.get("SLURM_JOB_ID", "")).isdecimal():
        return None
    command = ["squeue", "--noheader", "--states=all", f"--jobs={job_id}", f"--Format=JobID:20,{_FIELDS}"]
    unfiltered = {name: value for name, value in environment.items() if not name.startswith("SQUEUE_")}
    try:
        done = subprocess.run(command, env=unfiltered, capture_output=True, timeout=SQUEUE_SECONDS, check=True)
    except (OSError, subprocess.SubprocessError) as error:
        log.info("Could not ask squeue why the job was stopped: %s", error)
        return None
    # An array's own id is also that of one of its tasks, and lists them all.
    rows = (line.split() for line in done.stdout.decode(errors="replace").splitlines())
    row = next((row for row in rows if row[:1] == [job_id] and len(row) >= 6), None)
    log.info("squeue says: %s", row)
    return stop_reason(row[1:], environment.get("SLURM_RESTART_COUNT", "0"), signal) if row else None


def stop_reason(row: Sequence[str], restarts: str, signal: int | None) -> StopReason | None:
    """`row` holds the values of `_FIELDS`. While Slurm ends a job, its state is COMPLETING whatever the reason."""
    state, reason, *_, preempted_at, restarts_now, time_left = row
    if state == "TIMEOUT" or reason == "TimeLimit":
        return StopReason(summary="Slurm stopped the job at its time limit.", advice=_MORE_TIME)
    if state == "PREEMPTED" or re.search(r"\d", preempted_at):
        return StopReason(summary="Slurm preempted the job.", advice=_RESUBMIT, retryable=True)
    if state == "NODE_FAIL" or reason == "NodeDown":
        return StopReason(summary="Slurm stopped the job because a node failed.", advice=_RESUBMIT, retryable=True)
    if restarts_now.isdecimal() and restarts_now != restarts:
        return StopReason(summary="Slurm stopped the job to requeue it.", advice=_RESUBMIT, retryable=True)
    if state in ("COMPLETING", "CANCELLED"):
        advice = "`sacct -j ID -o State%30` shows who cancelled it. A batch script that ends also cancels its tasks."
        return StopReason(summary="The job was cancelled, as with scancel.", advice=advice)
    if signal in _WARNING_SIGNALS and _is_near(time_left):
        return StopReason(summary="The job stopped when Slurm warned it of its time limit.", advice=_MORE_TIME)
    return None


def _is_near(time_left: str) -> bool:
    """Less than an hour is written as MINUTES:SECONDS."""
    match = re.fullmatch(r"(\d+):\d\d", time_left)
    return match is not None and int(match[1]) * 60 < NEAR_LIMIT_SECONDS
