import json
import shutil

import msgspec
import pytest

from sidecar.model import UserError
from sidecar.record import archive
from sidecar.record.archive import EVENTS, REPORT, SERIES, read_report, read_series, run_folder
from sidecar.record.jobs import find_run
from tests.live import FIXTURES
from tests.record.recording import RUN_ID, recorded
from tests.replay import START


def without_newer_fields(opened, stored):
    if isinstance(stored, dict):
        return {key: without_newer_fields(opened[key], value) for key, value in stored.items()}
    if isinstance(stored, list):
        return [without_newer_fields(*pair) for pair in zip(opened, stored, strict=True)]
    return opened


def test_what_is_read_back_is_what_was_recorded(tmp_path):
    report, _ = recorded(tmp_path, [0.5, 0.25, "nan"])
    folder, found = find_run(tmp_path, None, START)
    assert msgspec.json.encode(found) == msgspec.json.encode(report)
    assert read_series(folder).history.losses == {"loss": [(1, 0.5), (2, 0.25), (3, "nan")]}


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
    assert without_newer_fields(opened, stored) == stored
    assert report.root_cause.kind == "nan_loss"
    history = read_series(folder).history
    assert history.losses["loss"][-1] == (150, "nan")
    assert any("loss inf" in line for line in history.marks[report.root_cause.id].log)


def test_ids_made_in_one_second_differ():
    assert len({archive.new_run_id() for _ in range(20_000)}) == 20_000


def test_a_run_is_found_by_its_name_before_another_by_a_part_of_its_id(tmp_path):
    older, newer = "20270101-000000-0123456789ab", "20270102-000000-ba9876543210"
    for run_id in (older, newer):
        recorded(tmp_path, [0.5], run_id)
    path = run_folder(tmp_path, older) / REPORT
    path.write_text(json.dumps(json.loads(path.read_text()) | {"run": "2027"}))
    found = {wanted: find_run(tmp_path, wanted, START)[0].name for wanted in ("2027", "202701", "89ab", newer)}
    assert found == {"2027": older, "202701": newer, "89ab": older, newer: newer}
