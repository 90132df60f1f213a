"""Builds the `sidecar` command, runs it, and turns a user's mistake into a message and exit status 2."""

import importlib
import io
import sys
from typing import Annotated

import typer

from sidecar import __version__
from sidecar.model import UserError
from sidecar.render.words import printable

COMMANDS = {
    "watch": "watch",
    "attach": "attach",
    "scan": "scan",
    "runs": "runs",
    "report": "report",
    "rules": "rules",
    "doctor": "doctor",
    "notify-test": "notify",
}
"""Each command's module in this package."""


def main() -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="replace")  # log text on a console with a narrow code page
    # Only the command that was asked for is imported, so that `watch` starts its job without the engine.
    asked = [name for name in sys.argv[1:2] if name in COMMANDS]
    try:
        _build_app(asked or list(COMMANDS))(prog_name="sidecar")
    except UserError as error:
        print("sidecar: " + "\n".join(map(printable, str(error).splitlines())), file=sys.stderr)
        sys.exit(2)


def _print_version(wanted: bool) -> None:
    if wanted:
        print(f"sidecar {__version__}")
        raise typer.Exit


def _top_level(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, is_eager=True, help="Show the version and exit.")
    ] = False,
) -> None:
    """Watches a training job from outside and names the root cause when it fails.

    Start with: sidecar watch -- python train.py
    """


def _build_app(names: list[str]) -> typer.Typer:
    app = typer.Typer(
        callback=_top_level,
        no_args_is_help=True,
        pretty_exceptions_enable=False,
        rich_markup_mode=None,  # boxes would break a long path or option name in an error across lines
        context_settings={"help_option_names": ["-h", "--help"]},
    )
    for name in names:
        command = getattr(importlib.import_module(f"sidecar.cli.{COMMANDS[name]}"), name.replace("-", "_"))
        # Everything after the job's program is the job's, with or without `--`.
        app.command(name, context_settings={"allow_interspersed_args": name != "watch"})(command)
    return app
