"""Runs the command line, and turns a user's mistake into a message and exit status 2."""

import io
import sys

from sidecar.model import UserError


def main() -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="replace")  # log text on a console with a narrow code page
    try:
        _run(sys.argv[1:])
    except UserError as error:
        from sidecar.render.words import printable

        print("sidecar: " + "\n".join(map(printable, str(error).splitlines())), file=sys.stderr)
        sys.exit(2)


def _run(words: list[str]) -> None:
    """Imports only what the command that was asked for needs."""
    if words[:1] == ["watch"]:
        from sidecar.cli.launch import launch, read_plain

        if plain := read_plain(words[1:]):
            launch(*plain)
    from sidecar.cli.app import COMMANDS, build

    asked = [name for name in words[:1] if name in COMMANDS]
    build(asked or list(COMMANDS))(prog_name="sidecar")
