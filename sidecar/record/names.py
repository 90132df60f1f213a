"""Names that tell apart recorded runs which share one, as every `train.py` does."""

import re
from collections import defaultdict
from collections.abc import Collection, Sequence
from pathlib import Path, PurePosixPath

from sidecar.model import Report
from sidecar.record.archive import read_command

MAX_ARGUMENTS = 3
MAX_ARGUMENT_CHARS = 32
_ARGUMENT = re.compile(r"--?[A-Za-z][^\s=]* (?!--?[A-Za-z]|\S*=)\S+|\S+")
"""An option with its value, or any other word."""

Arguments = tuple[str, ...]


class _Commands:
    """The different commands of one name and folder."""

    def __init__(self) -> None:
        self._numbers: dict[Arguments, int] = {}
        self._having: defaultdict[str, set[int]] = defaultdict(set)

    def add(self, arguments: Arguments) -> None:
        number = self._numbers.setdefault(arguments, len(self._numbers))
        for argument in arguments:
            self._having[argument].add(number)

    def own_arguments(self, arguments: Arguments) -> list[str]:
        """Takes the argument that the fewest commands share, then the next among those that do, and so on."""
        alike = set(self._numbers.values())
        chosen: list[str] = []
        while arguments and len(alike) > 1 and len(chosen) < MAX_ARGUMENTS:
            rarest = min(arguments, key=lambda argument: len(alike & self._having[argument]))
            if alike <= self._having[rarest]:
                break
            alike &= self._having[rarest]
            chosen.append(rarest)
        return sorted(chosen, key=arguments.index)


def distinct_names(runs: Sequence[tuple[Path, Report]]) -> list[str]:
    """Each run's name, with as much of its folder and its arguments as sets it off, such as `vit/train.py --lr 0.1`."""
    commands: defaultdict[str, defaultdict[str, _Commands]] = defaultdict(lambda: defaultdict(_Commands))
    known = []
    for record, report in runs:
        folder, arguments = report.working_dir or "", tuple(_ARGUMENT.findall(read_command(record)))
        if arguments and not arguments[0].endswith(report.run):
            arguments = arguments[1:]  # the interpreter
        commands[report.run][folder].add(arguments)
        known.append((report.run, folder, arguments))
    return [
        _name(name, _own_end(folder, commands[name]), commands[name][folder].own_arguments(arguments))
        for name, folder, arguments in known
    ]


def _name(name: str, folder: str, arguments: list[str]) -> str:
    script = next((word for word in arguments if word.endswith(f"/{name}") and " " not in word), name)
    rest = [_shortened(argument) for argument in arguments if argument not in (script, name)]
    return " ".join([str(PurePosixPath(folder, script)) if folder else script, *rest])


def _own_end(folder: str, folders: Collection[str]) -> str:
    """The shortest end of the folder's path that no other folder has."""
    parts, others = (
        PurePosixPath(folder).parts,
        [PurePosixPath(other).parts for other in folders if other not in ("", folder)],
    )
    for count in range(1, len(parts) + 1) if others else ():
        if all(other[-count:] != parts[-count:] for other in others):
            return str(PurePosixPath(*parts[-count:]))
    return ""


def _shortened(argument: str) -> str:
    """The middle goes, since values tend to differ at their ends."""
    half = MAX_ARGUMENT_CHARS // 2
    return argument if len(argument) <= MAX_ARGUMENT_CHARS else f"{argument[: half - 1]}…{argument[-half:]}"
