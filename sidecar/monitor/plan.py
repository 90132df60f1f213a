"""What a monitor is asked to do. Under `watch` it travels through the relay as JSON."""

import json
import os
import re
from collections.abc import Sequence

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from sidecar.nodes.folder import job_folder_name
from sidecar.record.archive import new_run_id
from sidecar.render.style import Style
from sidecar.settings import Settings
from sidecar.system import scheduler
from sidecar.text import from_system

_LAUNCHER_MODULES = ("torch.distributed.", "paddle.distributed.", "accelerate.", "deepspeed.", "pdb", "cProfile")
_SCRIPT = re.compile(r"[^\s=-][^\s=]*\.(?:py|sh|ipynb|jl|R)")


class JobFolderPlan(Struct, frozen=True, kw_only=True):
    """Where this node meets the job's other nodes."""

    job_dir: str
    name: str
    job_id: str
    expected_nodes: int = 0
    """0 if the number is not known."""
    automatic: bool = False
    """The user named no folder, so has not said that the tasks are one job."""


class Plan(Struct, frozen=True, kw_only=True):
    settings: Settings
    name: str
    run_id: str
    labels: dict[str, str] = {}
    job_folder: JobFolderPlan | None = None
    command: tuple[str, ...] = ()
    working_dir: str | None = None
    style: Style = Style()

    # Through `json`, because msgspec refuses the surrogates that stand for a path's bad bytes.
    def to_text(self) -> str:
        return json.dumps(msgspec.to_builtins(self))

    @staticmethod
    def from_text(text: str) -> "Plan":
        return msgspec.convert(json.loads(text), Plan)


def make_plan(settings: Settings, command: Sequence[str], style: Style, fallback_name: str = "job") -> Plan:
    name = from_system(settings.name or scheduler.job_name(os.environ) or _script_name(command) or fallback_name)
    run_id = new_run_id()
    job_id = scheduler.job_id(os.environ) or settings.name or run_id
    labels = {"job_id": from_system(job_id), "user": from_system(scheduler.job_user(os.environ))}
    labels.update(settings.label)
    plan = Plan(settings=settings, name=name, run_id=run_id, labels=labels, command=tuple(command), style=style)
    return replace(plan, job_folder=_job_folder(plan))


def _job_folder(plan: Plan) -> JobFolderPlan | None:
    settings, labels, tasks = plan.settings, plan.labels, scheduler.slurm_tasks(os.environ)
    if settings.job_dir == "off" or not (settings.job_dir or tasks):
        return None
    job_id = plan.name if labels["job_id"] == plan.run_id else labels["job_id"]
    identity = [plan.name, *(labels.get(key, "") for key in ("user", "namespace", "attempt"))]
    identity += tasks.launch if tasks else ()
    return JobFolderPlan(
        job_dir=settings.job_dir or os.path.abspath(settings.state_folder / "jobs"),
        name=job_folder_name(job_id, identity),
        job_id=job_id,
        expected_nodes=tasks.number if tasks else 0,
        automatic=not settings.job_dir,
    )


def _script_name(command: Sequence[str]) -> str | None:
    for previous, word in zip(["", *command], command, strict=False):
        if _SCRIPT.fullmatch(word):
            return os.path.basename(word)
        if previous == "-m" and re.fullmatch(r"[A-Za-z_][\w.]*", word) and not word.startswith(_LAUNCHER_MODULES):
            return word
    return os.path.basename(command[0]) if command else None
