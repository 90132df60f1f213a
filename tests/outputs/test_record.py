import json
import stat

from sidecar.record import writer
from sidecar.record.archive import EVENTS, run_folder
from tests.record.recording import RUN_ID, recorded


def test_the_record_is_private(tmp_path):
    recorded(tmp_path / "state", ["nan"])
    modes = {stat.S_IMODE(path.stat().st_mode) for path in [tmp_path / "state", *(tmp_path / "state").rglob("*")]}
    assert modes == {0o700, 0o600}


def test_a_restarted_monitor_does_not_append_to_a_torn_line(tmp_path):
    folder = run_folder(tmp_path, RUN_ID)
    folder.mkdir(parents=True)
    (folder / EVENTS).write_text('{"format":1,"eve')
    recorded(tmp_path, [0.5])
    events = [json.loads(line)["event"] for line in (folder / EVENTS).read_text().splitlines()[1:]]
    assert events == ["started", "finished"]


def test_a_full_event_log_still_takes_the_end(tmp_path, monkeypatch):
    monkeypatch.setattr(writer, "MAX_EVENTS_BYTES", 3000)
    recorded(tmp_path, ["nan", *[0.5] * 9] * 30)
    lines = (run_folder(tmp_path, RUN_ID) / EVENTS).read_text().splitlines()
    assert len(lines) < 10
    assert json.loads(lines[-1])["event"] == "finished"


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
