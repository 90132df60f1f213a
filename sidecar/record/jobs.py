"""Shows the records of one job's nodes as one run."""

from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import NamedTuple

from msgspec.structs import replace

from sidecar.model import History, JobReport, Report, UserError
from sidecar.record.archive import read_report, read_series, run_folders
from sidecar.record.names import distinct_names

SHORTEST_ID_END = 4


class RecordedRun(NamedTuple):
    folder: Path
    report: Report


def one_for_each_job(runs: Iterable[RecordedRun]) -> list[RecordedRun]:
    """In the order of each job's first record."""
    jobs: dict[str, list[RecordedRun]] = {}
    for run in runs:
        jobs.setdefault(run.report.job.launch if run.report.job else run.folder.name, []).append(run)
    return [_standing_for(nodes) for nodes in jobs.values()]


def find_run(state: Path, wanted: str | None, now: float) -> RecordedRun:
    """The node with that id; else the latest job with that name or job id; else a node whose id begins or ends so.

    A name may also be one that `sidecar runs` has lengthened.
    """
    folders, abbreviated, passed = run_folders(state), None, []
    for folder in sorted(folders, key=lambda folder: folder.name != wanted):
        if not (report := read_report(folder, now)):
            continue
        run = RecordedRun(folder, report)
        if wanted == folder.name:
            return run
        if not wanted or wanted in (report.run, report.labels.get("job_id")):
            return _standing_for(_nodes_of(run, folders, now))
        if _abbreviates(wanted, folder.name) and not abbreviated:
            abbreviated = run
        passed.append(run)
    jobs = one_for_each_job(passed)
    if listed := next((run for run, name in zip(jobs, distinct_names(jobs), strict=True) if name == wanted), None):
        return listed
    if abbreviated:
        return abbreviated
    if wanted and folders:
        raise UserError(f"No run in {state} has the id, job id or name {wanted!r}. `sidecar runs` lists them.")
    raise UserError(f"No run is recorded in {state}. `sidecar watch` and `sidecar attach` record theirs.")


def history_of(run: RecordedRun, state: Path, now: float) -> History:
    """Often only one node prints the loss. The others take their curves from that one."""
    own = read_series(run.folder).history
    if own.losses or not run.report.job:
        return own
    histories = (read_series(node.folder).history for node in _nodes_of(run, run_folders(state), now))
    if not (other := next((history for history in histories if history.losses), None)):
        return own

    def position_at(seconds: float) -> float:
        return max((float(position) for at, position in other.positions_by_time if at <= seconds), default=0.0)

    marks = {id: replace(mark, position=position_at(mark.seconds)) for id, mark in own.marks.items()}
    return replace(other, resources=own.resources, marks=marks, seconds=own.seconds)


def _nodes_of(run: RecordedRun, folders: Sequence[Path], now: float) -> list[RecordedRun]:
    nodes, job = [run], run.report.job
    for folder in folders:
        if not job or len(nodes) >= job.node_count:
            break
        report = None if folder == run.folder else read_report(folder, now)
        if report and report.job and report.job.launch == job.launch:
            nodes.append(RecordedRun(folder, report))
    return nodes


def _standing_for(nodes: Sequence[RecordedRun]) -> RecordedRun:
    """The culprit's record, or else the one that saw most steps, with the latest joint verdict that any node has."""
    job = max(filter(None, (node.report.job for node in nodes)), key=_knowledge, default=None)
    if job is None:
        return nodes[0]
    culprit = job.root_cause.run_id if job.root_cause else None
    stepping = max(nodes, key=lambda node: node.report.progress.step or 0)
    reporting = [node for node in nodes if node.report.state != "unknown"] or nodes
    chosen = max(reporting, key=lambda n: (n.report.run_id == culprit, n.report.status == job.status, n is stepping))
    progress = chosen.report.progress if chosen.report.progress.step else stepping.report.progress
    return RecordedRun(chosen.folder, replace(chosen.report, job=job, progress=progress))


def _knowledge(job: JobReport) -> tuple[int, bool]:
    """A node that left later saw more of the others end."""
    return sum(node.state != "running" for node in job.nodes), job.root_cause is not None


def _abbreviates(part: str, run_id: str) -> bool:
    return run_id.startswith(part) or (len(part) >= SHORTEST_ID_END and run_id.endswith(part))
