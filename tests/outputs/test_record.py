import json
import os
import shutil
import stat

import msgspec
import pytest

from sidecar.incidents.changes import changes_between
from sidecar.model import UserError
from sidecar.outputs import record
from sidecar.outputs.record import Record
from sidecar.record import archive
from sidecar.record.archive import EVENTS, REPORT, SERIES, find_run, read_report, read_series, run_folder
from tests.live import FIXTURES, until
from tests.replay import START, Replay

RUN_ID = "20270115-080000-abcd"


def recorded(state, losses, run_id=RUN_ID, finish=True):
    replay, before = Replay(), ()
    output = Record(run_folder(state, run_id), replay.engine.history)
    for step, loss in enumerate(losses, 1):
        replay.print(f"step {step} loss {loss}")
        snapshot = replay.engine.snapshot()
        output.update(snapshot, changes_between(before, snapshot.report.incidents))
        before = snapshot.report.incidents
    if finish:
        replay.exit(0)
        output.finish(replay.engine.snapshot())
    until(lambda: not output.pending())
    return replay.report, output


def test_what_is_read_back_is_what_was_recorded(tmp_path):
    report, _ = recorded(tmp_path, [0.5, 0.25, "nan"])
    folder, found = find_run(tmp_path, None, START)
    assert msgspec.json.encode(found) == msgspec.json.encode(report)
    assert read_series(folder).history.losses == {"loss": [(1, 0.5), (2, 0.25), (3, "nan")]}


def test_the_record_is_private(tmp_path):
    recorded(tmp_path / "state", ["nan"])
    modes = {stat.S_IMODE(path.stat().st_mode) for path in [tmp_path / "state", *(tmp_path / "state").rglob("*")]}
    assert modes == {0o700, 0o600}


def test_events_cut_at_any_byte_give_the_run_up_to_there(tmp_path):
    recorded(tmp_path, [0.5, "nan"])
    folder = run_folder(tmp_path, RUN_ID)
    events = (folder / EVENTS).read_bytes()
    (folder / REPORT).write_bytes((folder / REPORT).read_bytes()[:100])
    (folder / SERIES).write_bytes(b'{"format": 1, "hist')
    seen = []
    for length in range(len(events) + 1):
        (folder / EVENTS).write_bytes(events[:length])
        report = read_report(folder, START * 2)
        seen.append(report and (report.state, report.status))
    assert list(dict.fromkeys(seen)) == [None, ("unknown", "healthy"), ("unknown", "failed"), ("exited", "failed")]
    assert read_series(folder).history.losses == {}


def test_a_restarted_monitor_does_not_append_to_a_torn_line(tmp_path):
    folder = run_folder(tmp_path, RUN_ID)
    folder.mkdir(parents=True)
    (folder / EVENTS).write_text('{"format":1,"eve')
    recorded(tmp_path, [0.5])
    events = [json.loads(line)["event"] for line in (folder / EVENTS).read_text().splitlines()[1:]]
    assert events == ["started", "finished"]


def test_a_full_event_log_still_takes_the_end(tmp_path, monkeypatch):
    monkeypatch.setattr(record, "MAX_EVENTS_BYTES", 3000)
    recorded(tmp_path, ["nan", *[0.5] * 9] * 30)
    lines = (run_folder(tmp_path, RUN_ID) / EVENTS).read_text().splitlines()
    assert len(lines) < 10
    assert json.loads(lines[-1])["event"] == "finished"


def test_the_oldest_runs_go_but_never_a_live_one(tmp_path, monkeypatch):
    monkeypatch.setattr(archive, "MAX_RUNS", 2)
    for day in range(1, 6):
        folder = run_folder(tmp_path, f"2026010{day}-000000-0000")
        folder.mkdir(parents=True)
        os.utime(folder, (START, START if day == 1 else 0))
    (tmp_path / "runs/notes").mkdir()
    archive.prune(tmp_path / "runs", START)
    assert sorted(path.name[:8] for path in (tmp_path / "runs").iterdir()) == [
        "20260101",
        "20260104",
        "20260105",
        "notes",
    ]


def test_an_unwritable_folder_is_a_problem_and_not_an_error(tmp_path):
    (tmp_path / "file").touch()
    _, output = recorded(tmp_path / "file/state", [0.5])
    assert "Cannot write the run's record" in output.problem()


def test_a_full_disk_is_a_problem_and_not_an_error(tmp_path):
    folder = run_folder(tmp_path, RUN_ID)
    folder.mkdir(parents=True)
    (folder / EVENTS).symlink_to("/dev/full")
    report, output = recorded(tmp_path, ["nan"])
    assert "No space left on device" in output.problem()
    assert report.root_cause.kind == "nan_loss"


def test_a_newer_format_is_refused_with_the_remedy(tmp_path):
    recorded(tmp_path, [0.5])
    (run_folder(tmp_path, RUN_ID) / EVENTS).write_text('{"format": 2}\n')
    with pytest.raises(UserError, match=r"format 2\. Upgrade"):
        find_run(tmp_path, None, START)


@pytest.mark.parametrize("lost", [None, REPORT])
def test_a_run_recorded_in_format_1_opens_whole(tmp_path, lost):
    shutil.copytree(FIXTURES / "record-format-1", tmp_path / "state")
    (folder,) = archive.run_folders(tmp_path / "state")
    stored = json.loads((folder / REPORT).read_text())
    if lost:
        (folder / lost).unlink()
    _, report = find_run(tmp_path / "state", "demo", START)
    opened = json.loads(msgspec.json.encode(report))
    assert {key: opened[key] for key in stored} == stored
    assert report.root_cause.kind == "nan_loss"
    history = read_series(folder).history
    assert history.losses["loss"][-1] == (150, "nan")
    assert any("loss inf" in line for line in history.marks[report.root_cause.id].log)
