"""Lists and builds the sources of a live job. A new source is added here and nowhere else."""

import contextlib
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from sidecar.settings import Settings
from sidecar.sources.base import Source
from sidecar.sources.captured_job import CapturedLogs, CapturedSource
from sidecar.sources.checkpoints.source import CheckpointSource
from sidecar.sources.files.finding import folders_named_by
from sidecar.sources.gpu import GpuSource
from sidecar.sources.logs import LogSource
from sidecar.sources.metrics_files import MetricsSource
from sidecar.sources.processes import ProcessSource
from sidecar.sources.resources import ResourceSource
from sidecar.sources.target import TargetSource
from sidecar.system.process_tree import JobTree


@dataclass(frozen=True)
class JobSources:
    all: list[Source]
    processes: ProcessSource
    """Also in `all`. The monitor asks this source for inspections."""
    checkpoints: CheckpointSource
    """Also in `all`. The monitor asks this source for the files to check."""


def watch_sources(
    settings: Settings, tree: JobTree, command: Sequence[str], since: float, *, restarted: bool
) -> JobSources:
    """For a job that `watch` started. The job's own output and its exit come from the relay."""
    folders: list[Path] = []
    with contextlib.suppress(OSError):  # the working folder may be gone
        folders += [Path.cwd(), *folders_named_by(command, Path.cwd())]
    sources: list[Source] = [
        MetricsSource(settings.metrics, tree, discover_in=folders, since=since, resume=restarted, attached=False)
    ]
    if settings.log:
        sources.append(LogSource(settings.log, tree, find_output=False, since=since, resume=restarted))
    return _with_machine_sources(sources, settings, tree, folders, since)


def attach_sources(settings: Settings, tree: JobTree, since: float) -> JobSources:
    """For a job that something else started. Raises `UserError` if `--pid` or `--match` is wrong."""
    has_process = bool(settings.pid or settings.match)
    sources: list[Source] = []
    if settings.captured:
        sources.append(CapturedSource(tree, settings.captured))
        sources.append(CapturedLogs(settings.captured, settings.log, tree, since))
    else:
        sources.append(LogSource(settings.log, tree, find_output=has_process, since=since, resume=False))
    sources.append(MetricsSource(settings.metrics, tree, discover_in=(), since=since, resume=False, attached=True))
    if has_process or settings.exit_file:
        exit_file = Path(settings.exit_file) if settings.exit_file else None
        sources.append(TargetSource(tree, pid=settings.pid, match=settings.match, exit_file=exit_file))
    return _with_machine_sources(sources, settings, tree, (), since)


def _with_machine_sources(
    sources: list[Source], settings: Settings, tree: JobTree, folders: Sequence[Path], since: float
) -> JobSources:
    processes = ProcessSource(tree, settings.stacks)
    checkpoints = CheckpointSource(tree, discover_in=folders, since=since, keep_in=settings.keep_checkpoint)
    machine = [processes, ResourceSource(tree, folders), GpuSource(tree), checkpoints]
    return JobSources([*machine, *sources], processes, checkpoints)
