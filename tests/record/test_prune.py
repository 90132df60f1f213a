import os
import shutil

import pytest

from sidecar.record import prune as prune_module
from sidecar.record.archive import EVENTS, LOG, REPORT, SERIES, run_folder
from sidecar.record.prune import prune
from tests.live import FIXTURES
from tests.record.recording import recorded
from tests.replay import START

OLD = "20260105-095100-48213"


def record(state, run_id=OLD):
    recorded(state, [0.5], run_id)
    return run_folder(state, run_id)


def prune_to(state, runs, *, live=()):
    for folder in (state / "runs").iterdir():
        os.utime(folder, (START, START if folder in live else 0))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(prune_module, "MAX_RUNS", runs)
        prune(state / "runs", START)


def names(folder):
    return sorted(os.listdir(folder))


def test_the_oldest_runs_go_but_never_a_live_one(tmp_path):
    folders = [record(tmp_path, f"2026010{day}-000000-0000") for day in range(1, 6)]
    prune_to(tmp_path, 2, live=folders[:1])
    assert [name[:8] for name in names(tmp_path / "runs")] == ["20260101", "20260104", "20260105"]


def test_a_record_of_the_first_release_is_pruned(tmp_path):
    shutil.copytree(FIXTURES / "record-format-1", tmp_path / "state")
    prune_to(tmp_path / "state", 0)
    assert names(tmp_path / "state/runs") == []


@pytest.mark.parametrize("damaged", [EVENTS, REPORT])
def test_all_that_we_write_goes_even_from_a_damaged_record(tmp_path, damaged):
    folder = record(tmp_path)
    for name in (damaged, LOG, "sidecar.log.1", "outbox-webhook-1.json", ".report.json.4821.tmp"):
        (folder / name).write_text('{"torn')
    prune_to(tmp_path, 0)
    assert not folder.exists()


@pytest.mark.parametrize("content", ["", "[]", '{"accuracy": 0.9}', '{"format": 1}', "[" * 100_000, "\xff"])
def test_a_users_folder_keeps_even_the_files_that_are_named_like_ours(tmp_path, content):
    folder = run_folder(tmp_path, OLD)
    folder.mkdir(parents=True)
    for name in (EVENTS, REPORT, SERIES, "model.pt"):
        (folder / name).write_text(content, encoding="latin-1")
    prune_to(tmp_path, 0)
    assert len(names(folder)) == 4


def test_a_copy_of_a_record_in_a_users_folder_stays(tmp_path):
    copy = shutil.copytree(record(tmp_path, "20260101-000000-0000"), run_folder(tmp_path, OLD))
    prune_to(tmp_path, 0)
    assert names(tmp_path / "runs") == [OLD] and names(copy) == [EVENTS, REPORT, SERIES]


def test_what_a_user_put_in_a_record_stays(tmp_path):
    folder = record(tmp_path)
    (folder / "notes.txt").touch()
    (folder / "best").mkdir()
    (folder / "best" / REPORT).touch()
    prune_to(tmp_path, 0)
    assert names(folder) == ["best", "notes.txt"] and names(folder / "best") == [REPORT]


def test_a_users_large_files_push_out_no_record(tmp_path):
    older, newer = record(tmp_path, "20260101-000000-0000"), record(tmp_path)
    users = run_folder(tmp_path, "20260201-000000-0000")
    users.mkdir()
    for path in (newer / "model.pt", users / SERIES):
        path.touch()
        os.truncate(path, 600_000_000)
    prune_to(tmp_path, 2)
    assert names(older) == [EVENTS, REPORT, SERIES]


def test_no_link_is_followed_or_removed(tmp_path):
    moved = record(tmp_path / "archive")
    other = record(tmp_path, "20260101-000000-0000")
    run_folder(tmp_path, OLD).symlink_to(moved)
    (other / LOG).symlink_to(moved / REPORT)
    prune_to(tmp_path, 0)
    assert names(moved) == [EVENTS, REPORT, SERIES] and names(other) == [LOG]
    assert run_folder(tmp_path, OLD).is_symlink()


def test_a_record_in_a_newer_format_is_left_to_the_release_that_knows_its_files(tmp_path):
    folder = record(tmp_path)
    (folder / EVENTS).write_text('{"format": 2}\n')
    prune_to(tmp_path, 0)
    assert names(folder) == [EVENTS, REPORT, SERIES]
