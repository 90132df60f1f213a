"""What Slurm, PBS or LSF says about the job that we are part of."""

import getpass
import os
from collections.abc import Mapping
from typing import NamedTuple

_NAME_VARIABLES = ("SLURM_JOB_NAME", "PBS_JOBNAME", "LSB_JOBNAME", "TRAINING_JOB_NAME")
_DEFAULT_NAMES = frozenset({"bash", "sh", "zsh", "interactive", "wrap", "sbatch", "STDIN"})
_USER_VARIABLES = ("SLURM_JOB_USER", "PBS_O_LOGNAME", "LSFUSER")


def job_name(environment: Mapping[str, str]) -> str | None:
    names = (environment.get(variable) for variable in _NAME_VARIABLES)
    return next((name for name in names if name and name not in _DEFAULT_NAMES), None)


def job_id(environment: Mapping[str, str]) -> str | None:
    """With its array index, as the scheduler's own commands show it."""
    if (array := environment.get("SLURM_ARRAY_JOB_ID")) and (index := environment.get("SLURM_ARRAY_TASK_ID")):
        return f"{array}_{index}"
    if found := environment.get("SLURM_JOB_ID") or environment.get("PBS_JOBID"):
        return found
    if found := environment.get("LSB_JOBID"):
        index = environment.get("LSB_JOBINDEX")
        return found if index in (None, "", "0") else f"{found}[{index}]"
    return None


def job_user(environment: Mapping[str, str]) -> str:
    """Who submitted the job, or else whom we run as."""
    if user := next(filter(None, map(environment.get, _USER_VARIABLES)), None):
        return user
    try:
        return getpass.getuser()
    except (KeyError, OSError):  # a container's user may have no name
        return str(os.getuid())


class SlurmTasks(NamedTuple):
    """The tasks that Slurm started together with this one."""

    launch: tuple[str, ...]
    """Differs for each requeue, and for each `srun` of several tasks."""
    number: int
    """0 if each node's task was started on its own."""


def slurm_tasks(environment: Mapping[str, str]) -> SlurmTasks | None:
    """None outside Slurm, and for a single task in a job of one node."""
    if not environment.get("SLURM_JOB_ID"):
        return None
    launch = environment.get("SLURM_CLUSTER_NAME", ""), environment.get("SLURM_RESTART_COUNT", "0")
    if (count := _count(environment, "SLURM_STEP_NUM_TASKS")) > 1:
        return SlurmTasks((*launch, environment.get("SLURM_STEP_ID", "")), count)
    return SlurmTasks(launch, 0) if _count(environment, "SLURM_JOB_NUM_NODES") > 1 else None


def _count(environment: Mapping[str, str], variable: str) -> int:
    text = environment.get(variable, "")
    return int(text) if text.isdecimal() and len(text) < 10 else 0
