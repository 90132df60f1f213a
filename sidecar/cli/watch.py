"""`sidecar watch`."""

import contextlib
import os
import sys
from typing import Annotated, Any

import typer
from msgspec.structs import replace

from sidecar.cli.options import mistakes_in_rules_and_urls, with_settings
from sidecar.model import UserError
from sidecar.monitor.plan import make_plan
from sidecar.render.style import Style
from sidecar.settings import ATTACH_ONLY, Settings, all_but, flag_of


@with_settings(*all_but(ATTACH_ONLY))
def watch(
    command: Annotated[list[str], typer.Argument(metavar="COMMAND", help="The job, as you would run it.")],
    settings: Settings,
) -> dict[str, Any]:
    """Run a job and watch it: sidecar watch -- python train.py

    The job's output, input, signals and exit status stay as they were.
    """
    _refuse_descriptors(settings)
    if mistakes := mistakes_in_rules_and_urls(settings):
        raise UserError("\n".join(mistakes.values()))
    plan = make_plan(settings, command, Style.of(sys.stderr))
    with contextlib.suppress(OSError):  # the folder may have been removed
        plan = replace(plan, working_dir=os.getcwd())
    # The arguments of `relay.main.run`, which cli/main.py calls in a process that has not imported typer.
    return {"command": command, "config": plan.to_text(), "pty": settings.pty, "set_env": not settings.no_env}


def _refuse_descriptors(settings: Settings) -> None:
    """Our descriptors go to the job. The monitor, which writes these files, holds none of them."""
    for name in ("report", "textfile", "termination_log"):
        if (path := getattr(settings, name)) and path.startswith(("/dev/std", "/dev/fd/", "/proc/self/")):
            raise UserError(f"{flag_of(name)}: {path} belongs to the job. Name a file.")
