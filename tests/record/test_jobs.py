import os

import msgspec
from msgspec.structs import replace

from sidecar.model import JobReport, Kind, NodeReport
from sidecar.record import prune
from sidecar.record.archive import REPORT, run_folder
from sidecar.record.jobs import find_run
from tests.outputs.story import START, failure, snapshot


def record_job(state, number, *, nodes=3):
    """The last node crashed. The first left before it heard of that."""
    ids = [f"20270115-08000{number}-{node:04x}" for node in range(nodes)]
    cause = failure(Kind.SEGFAULT, run_id=ids[-1])
    listed = tuple(NodeReport(host="n", run_id=run_id, state="exited", status="failed") for run_id in ids)
    early = JobReport(id=f"11{number}", launch=ids[0], node_count=nodes)
    late = replace(early, status="failed", root_cause=cause, nodes=listed)
    for run_id in ids:
        fields = {"run_id": run_id, "state": "exited", "labels": {"job_id": early.id}}
        report = snapshot(
            *[cause] if run_id == ids[-1] else [], job=early if run_id == ids[0] else late, **fields
        ).report
        run_folder(state, run_id).mkdir(parents=True)
        (run_folder(state, run_id) / REPORT).write_bytes(msgspec.json.encode(report))
        os.utime(run_folder(state, run_id), (0, 0))
    return ids


def test_a_name_or_job_id_gives_the_culprits_report_and_a_run_id_that_nodes_own(tmp_path):
    older, newer = record_job(tmp_path, 1), record_job(tmp_path, 2)
    for wanted, run_id in ((None, newer[-1]), ("resnet-7", newer[-1]), ("111", older[-1]), (older[0], older[0])):
        assert find_run(tmp_path, wanted, START).report.run_id == run_id


def test_the_cap_on_records_counts_jobs(tmp_path, monkeypatch):
    monkeypatch.setattr(prune, "MAX_RUNS", 2)
    jobs = [record_job(tmp_path, number) for number in range(3)]
    prune.prune(tmp_path / "runs", START)
    assert sorted(os.listdir(tmp_path / "runs")) == jobs[1] + jobs[2]
