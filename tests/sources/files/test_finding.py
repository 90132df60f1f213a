import os
import time
from pathlib import Path

import pytest

from sidecar.record.archive import new_run_id, run_folder
from sidecar.sources.files import finding
from sidecar.sources.files.finding import FolderWatch, folders_named_by
from tests.metrics_files import append, backdate


@pytest.mark.parametrize(
    "arguments",
    [
        ["--out", "/scratch/run"],
        ["--out=/scratch/run"],
        ["trainer.default_root_dir=/scratch/run"],
        ["/scratch/run/"],
        ["-c", "python train.py --out '/scratch/run' && true"],
    ],
)
def test_a_folder_is_named_in_many_ways_and_need_not_exist(tmp_path, arguments):
    assert Path("/scratch/run") in folders_named_by(["python", *arguments], tmp_path)


def test_scripts_numbers_addresses_and_system_folders_are_not_the_jobs(tmp_path):
    (tmp_path / "train.py").touch()
    command = ["python", "train.py", "--lr", "1e-3", "--url", "s3://a/b", "/", "/usr/lib", "--out", "my run"]
    assert folders_named_by(command, tmp_path) == [tmp_path / "my run"]


def watch(folder):
    return FolderWatch([str(folder)], lambda name: name.endswith(".csv"), time.time())


def names(changes):
    return [os.path.basename(path) for path, _ in changes]


def test_our_own_records_are_not_searched_but_a_users_folder_with_a_like_name_is(tmp_path):
    for folder, name in (
        (run_folder(tmp_path, new_run_id()), "ours.csv"),
        (tmp_path / "runs/20260105-095100-48213", "a.csv"),
    ):
        folder.mkdir(parents=True)
        (folder / name).touch()
    assert names(watch(tmp_path).changes()) == ["a.csv"]


def test_a_file_is_reported_when_it_appears_and_when_it_changes(tmp_path, monkeypatch):
    monkeypatch.setattr(finding, "REST_PER_CPU_SECOND", 0)
    watched = watch(tmp_path)
    assert watched.changes() == []
    append(tmp_path / "a/b/m.csv", "1")
    append(tmp_path / ".hidden/n.csv", "1")
    (tmp_path / "a/back").symlink_to(tmp_path)
    assert (names(watched.changes()), names(watched.changes())) == (["m.csv"], [])
    append(tmp_path / "a/b/m.csv", "2")
    assert names(watched.changes()) == ["m.csv"]


def test_a_large_data_set_neither_costs_more_nor_hides_the_run(tmp_path, monkeypatch):
    monkeypatch.setattr(finding, "REST_PER_CPU_SECOND", 0)
    folders = [tmp_path / f"{split}/{label}" for split in range(40) for label in range(40)]
    for folder in folders:
        append(folder / "sample.csv", "")
    (tmp_path / "experiments/mine").mkdir(parents=True)
    backdate(tmp_path, *tmp_path.glob("*"), *tmp_path.glob("*/*"))
    watched = watch(tmp_path)
    for _ in range(5):
        watched.changes()
    calls, stat = [], os.stat
    with monkeypatch.context() as patch:
        patch.setattr(os, "stat", lambda path: calls.append(path) or stat(path))
        patch.setattr(os, "scandir", None)
        watched.changes()
    assert len(calls) <= finding.ALWAYS_CHECKED + finding.CHECKED_IN_TURN
    append(tmp_path / "experiments/mine/7/metrics.csv", "1")
    assert "metrics.csv" in names(watched.changes())


def test_in_a_folder_too_costly_to_list_again_the_usual_and_the_announced_are_still_found(tmp_path, monkeypatch):
    monkeypatch.setattr(finding, "REST_PER_CPU_SECOND", 1e12)
    watched = watch(tmp_path)
    watched.changes()
    append(tmp_path / "lightning_logs/version_0/usual.csv", "1")
    append(tmp_path / "odd/announced.csv", "1")
    watched.note_new_path(str(tmp_path / "odd"))
    assert sorted(names(watched.changes())) == ["announced.csv", "usual.csv"]


def test_a_folder_that_was_empty_when_announced_stays_watched(tmp_path):
    watched = watch(tmp_path)
    watched.changes()
    (tmp_path / "out").mkdir()
    watched.note_new_path(str(tmp_path / "out"))
    watched.changes()
    append(tmp_path / "out/m.csv", "1")
    assert names(watched.changes(thorough=True)) == ["m.csv"]


def test_a_folder_that_is_renamed_is_searched_under_its_new_name(tmp_path):
    (tmp_path / "tmp-checkpoint-5").mkdir()
    watched = watch(tmp_path)
    watched.changes()
    append(tmp_path / "tmp-checkpoint-5/m.csv", "1")
    (tmp_path / "tmp-checkpoint-5").rename(tmp_path / "checkpoint-5")
    assert names(watched.changes(thorough=True)) == ["m.csv"]
