"""Starts `sidecar watch`. Importing typer would double the job's wait, so a plain command line is read without it."""

import os
import sys
from typing import Any, NamedTuple, NoReturn

from sidecar.cli.checks import check_in_a_child, refuse_descriptors
from sidecar.monitor.plan import make_plan
from sidecar.render.style import Style
from sidecar.settings import ATTACH_ONLY, OPTIONS, Settings, all_but, flag_of, load_settings

WATCH_OPTIONS = all_but(ATTACH_ONLY)


class CommandLine(NamedTuple):
    settings: Settings
    command: list[str]


def read_plain(words: list[str]) -> CommandLine | None:
    """Reads `[OPTIONS] -- COMMAND`. None leaves anything else to typer: help, mistakes, and a missing `--`."""
    names = {flag_of(name): name for name in (*WATCH_OPTIONS, "config")}
    flags: dict[str, Any] = dict.fromkeys(names.values())
    rest = iter(words)
    for word in rest:
        if word == "--":
            break
        flag, equals, value = word.partition("=")
        if (name := names.get(flag)) is None:
            return None
        option = OPTIONS.get(name)
        if option and not option.metavar:
            if equals:
                return None
            flags[name] = True
        else:
            value = value if equals else next(rest, "")
            flags[name] = [*(flags[name] or ()), value] if option and option.separator else value
    if not (command := list(rest)):
        return None
    config = flags.pop("config")
    return CommandLine(load_settings(flags, config, os.environ), command)


def launch(settings: Settings, command: list[str]) -> NoReturn:
    from sidecar.relay.main import run  # POSIX only, and `sidecar --help` must work on Windows

    refuse_descriptors(settings)
    check_in_a_child(settings)
    plan = make_plan(settings, command, Style.of(sys.stderr))
    run(command, plan.to_text(), pty=settings.pty, set_env=not settings.no_env)
