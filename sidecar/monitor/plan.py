"""What a monitor is asked to do. Under `watch` it travels through the relay as JSON."""

import json
import os
import re
from collections.abc import Sequence

import msgspec
from msgspec import Struct

from sidecar.record.archive import new_run_id
from sidecar.render.style import Style
from sidecar.settings import Settings
from sidecar.system import scheduler
from sidecar.text import from_system

_LAUNCHER_MODULES = ("torch.distributed.", "paddle.distributed.", "accelerate.", "deepspeed.", "pdb", "cProfile")
_SCRIPT = re.compile(r"[^\s=-][^\s=]*\.(?:py|sh|ipynb|jl|R)")


class Plan(Struct, frozen=True, kw_only=True):
    settings: Settings
    name: str
    run_id: str
    labels: dict[str, str] = {}
    command: tuple[str, ...] = ()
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
    return Plan(settings=settings, name=name, run_id=run_id, labels=labels, command=tuple(command), style=style)


def _script_name(command: Sequence[str]) -> str | None:
    for previous, word in zip(["", *command], command, strict=False):
        if _SCRIPT.fullmatch(word):
            return os.path.basename(word)
        if previous == "-m" and re.fullmatch(r"[A-Za-z_][\w.]*", word) and not word.startswith(_LAUNCHER_MODULES):
            return word
    return os.path.basename(command[0]) if command else None
