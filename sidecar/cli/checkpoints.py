"""`sidecar checkpoints`."""

import contextlib
import os
import sys
from collections.abc import Callable, Iterator
from typing import Annotated

import msgspec
import typer

from sidecar.job.known_checkpoint import KnownCheckpoint
from sidecar.model import Checkpoint, UserError
from sidecar.observations.checkpoints import CheckpointSeen
from sidecar.render.style import Style
from sidecar.render.words import printable
from sidecar.sources.checkpoints.check import check
from sidecar.sources.checkpoints.layout import StoredCheckpoint, single_file
from sidecar.sources.checkpoints.saved import checkpoints_under, may_be_checkpoint
from sidecar.sources.files.naming import shown

_COLOURS = {"good": "healthy", "ruined": "failed", "incomplete": "failed"}


def checkpoints(
    paths: Annotated[list[str], typer.Argument(metavar="PATH", help="Checkpoints, or folders that hold some.")],
    as_json: Annotated[bool, typer.Option("--json", help="Print the list as JSON.")] = False,
) -> None:
    """Check that checkpoints are whole, and that their weights hold no NaN.

    Exits 1 if any is ruined or incomplete, 0 otherwise, and 2 if a path cannot be read or holds no checkpoint.
    """
    found = {stored.path: stored for path in paths for stored in _checkpoints_at(path)}
    entries = []
    with progress_bar(sum(stored.size for stored in found.values())) as advance:
        for stored in found.values():
            seen = CheckpointSeen(path=stored.path, version=stored.version, saved_at=stored.saved_at)
            entries.append(KnownCheckpoint(seen, result=check(stored, advance=advance)).entry())
    if as_json:
        sys.stdout.buffer.write(msgspec.json.format(msgspec.json.encode(entries)) + b"\n")
    else:
        _print_table(entries, Style.of(sys.stdout))
    raise typer.Exit(int(any(entry.state in ("ruined", "incomplete") for entry in entries)))


@contextlib.contextmanager
def progress_bar(total_bytes: int | None) -> Iterator[Callable[[int], None]]:
    """Gives a function to call with the bytes read. The bar is shown only on a terminal."""
    if not sys.stderr.isatty():
        yield lambda _: None
        return
    from rich.console import Console
    from rich.progress import BarColumn, DownloadColumn, Progress, TransferSpeedColumn

    columns = "Checking weights", BarColumn(), DownloadColumn(), TransferSpeedColumn()
    with Progress(*columns, console=Console(stderr=True), transient=True) as bar:
        task = bar.add_task("check", total=total_bytes)
        yield lambda count: bar.advance(task, count)


def _checkpoints_at(path: str) -> list[StoredCheckpoint]:
    try:
        if not os.path.isdir(path):
            os.stat(path)
            if not (stored := single_file(os.path.abspath(path))):
                raise UserError(f"Cannot read {shown(path)}: it is not a regular file.")
            os.close(stored.open(stored.files[0]))
            return [stored]
        os.scandir(path).close()
    except OSError as error:
        raise UserError(f"Cannot read {shown(path)}: {error.strerror}.") from None
    found, unsearched = checkpoints_under(path, may_be_checkpoint)
    if unsearched:
        more = f" and {len(unsearched) - 1:,} more" if len(unsearched) > 1 else ""
        print(printable(f"sidecar: Could not search {shown(unsearched[0])}{more}."), file=sys.stderr)
    if not found:
        raise UserError(f"Found no checkpoint in {shown(path)}. Name the files to check.")
    return found


def _print_table(entries: list[Checkpoint], style: Style) -> None:
    places = [_place(entry) for entry in entries]
    paths = [printable(shown(entry.path)) for entry in entries]
    for entry, place, path in zip(entries, places, paths, strict=True):
        state = style.paint(entry.state.ljust(len("incomplete")), _COLOURS.get(entry.state, "degraded"))
        cells = state, path.ljust(max(map(len, paths))), place.ljust(max(map(len, places))), printable(entry.reason)
        print("  ".join(filter(None, cells)))


def _place(entry: Checkpoint) -> str:
    if entry.step is not None:
        return f"step {entry.step}"
    return "" if entry.epoch is None else f"epoch {entry.epoch}"
