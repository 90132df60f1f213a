"""Lists the commands, runs the one that was asked for, and turns a user's mistake into a message and exit status 2."""

import errno
import importlib
import io
import os
import signal
import sys
from typing import Annotated, Any

import typer
from typer.core import TyperCommand, TyperGroup

from sidecar import __version__
from sidecar.model import UserError
from sidecar.render.words import printable

COMMANDS = {
    "watch": "watch",
    "attach": "attach",
    "scan": "scan",
    "checkpoints": "checkpoints",
    "runs": "runs",
    "report": "report",
    "rules": "rules",
    "doctor": "doctor",
    "notify-test": "notify",
}
"""Each command's module in this package."""

MISTAKE_STATUS = 2
_CANNOT_WRITE = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG, errno.EBADF)

RelayArguments = dict[str, Any]


class _TextOnlyCommand(TyperCommand):
    """For the commands that must start quickly. Their values are flags, or text that we convert ourselves."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        for parameter in self.get_params(ctx):
            _skip_conversion(parameter)
        return super().parse_args(ctx, args)


class _TextOnlyGroup(TyperGroup):
    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        for parameter in self.get_params(ctx):
            _skip_conversion(parameter)
        return super().parse_args(ctx, args)


def _skip_conversion(parameter: Any) -> None:
    """Typer imports pydantic to convert even text and absent values, which nearly doubles a job's wait."""
    convert = parameter.process_value

    def process_value(context: Any, value: Any) -> Any:
        if value is None and not parameter.required:
            return () if parameter.multiple else None
        is_text = isinstance(value, str | bool) or (isinstance(value, list | tuple) and len(value) > 0)
        return value if is_text and not parameter.callback else convert(context, value)

    parameter.process_value = process_value


def run_command(words: list[str], *, in_sidecar_container: bool = False) -> int | RelayArguments:
    """Returns the exit status, or -N to die of signal N. For a valid `watch`, returns how to start the job."""
    _prepare_streams()
    try:
        result = _run(words, in_sidecar_container)
        sys.stdout.flush()
    except BrokenPipeError:
        _discard_output()
        return -signal.SIGPIPE if hasattr(signal, "SIGPIPE") else MISTAKE_STATUS
    except OSError as error:
        if error.errno not in _CANNOT_WRITE or error.filename:
            raise
        _discard_output()
        print(f"sidecar: Cannot write the output: {error.strerror}.", file=sys.stderr)
        return MISTAKE_STATUS
    return result


def _run(words: list[str], in_sidecar_container: bool) -> int | RelayArguments:
    results: list[RelayArguments | None] = []
    app = typer.Typer(
        cls=_TextOnlyGroup,
        callback=_top_level,
        result_callback=lambda result, **_: results.append(result),
        no_args_is_help=True,
        pretty_exceptions_enable=False,
        rich_markup_mode=None,  # boxes would break a long path or option name in an error across lines
        context_settings={"help_option_names": ["-h", "--help"]},
    )
    # Only the command that was asked for is imported, so that `watch` starts its job without the engine.
    for name in [name for name in words[:1] if name in COMMANDS] or COMMANDS:
        command = getattr(importlib.import_module(f"sidecar.cli.{COMMANDS[name]}"), name.replace("-", "_"))
        context_settings = {
            # Everything after the job's program is the job's, with or without `--`.
            "allow_interspersed_args": name != "watch",
            "ignore_unknown_options": in_sidecar_container,
            "allow_extra_args": in_sidecar_container,
        }
        command_class = _TextOnlyCommand if name in ("watch", "attach", "scan") else None
        app.command(name, cls=command_class, context_settings=context_settings)(command)
    try:
        app(words, prog_name="sidecar", obj=in_sidecar_container)
    except UserError as error:
        print("sidecar: " + "\n".join(map(printable, str(error).splitlines())), file=sys.stderr)
        return MISTAKE_STATUS
    except SystemExit as end:
        if isinstance(end.__context__, BrokenPipeError):  # typer exits 1, which from `scan` would mean a failed run
            raise end.__context__ from None
        if end.code:
            return int(end.code)
    return next(filter(None, results), 0)


def _prepare_streams() -> None:
    if sys.stdout is None:  # closed by the caller
        sys.stdout = io.TextIOWrapper(io.BytesIO())
    if sys.stderr is None:
        sys.stderr = io.StringIO()
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="replace")  # log text on a console with a narrow code page


def _discard_output() -> None:
    """Python flushes standard output once more as it exits, and would print the same error."""
    os.dup2(os.open(os.devnull, os.O_WRONLY), 1)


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
