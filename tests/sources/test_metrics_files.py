import json
import os
import shutil
import tempfile
import time
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from sidecar.observations import CatchingUp
from sidecar.sources.files import events, finding
from sidecar.sources.metrics_files import MetricsSource
from sidecar.sources.saved import SavedRun
from sidecar.system.process_tree import JobTree
from tests.live import job, stepping, until
from tests.metrics_files import Polled, append, pieces, readings, sample


@pytest.fixture(autouse=True)
def impatient(monkeypatch):
    monkeypatch.setattr(finding, "REST_PER_CPU_SECOND", 0)
    monkeypatch.setattr(events, "MAX_WATCHES", 0)


def follow(*patterns, resume=False):
    names = [str(pattern) for pattern in patterns]
    return Polled(MetricsSource(names, JobTree(), discover_in=(), since=time.time(), resume=resume, attached=False))


def numbers(observations):
    return repr([(r.step, r.epoch, r.losses, r.grad_norm, r.training) for r in readings(observations)])


@pytest.mark.parametrize("pattern", ["lightning/csv/*/*", "mmengine/*", "tensorboardx/*", "hugging-face/*-45/*"])
@settings(max_examples=25)
@given(cuts=st.lists(st.integers(0, 9999), max_size=10))
def test_a_file_written_in_any_pieces_reads_like_the_whole(pattern, cuts):
    original = sample(pattern)
    with tempfile.TemporaryDirectory() as folder:
        followed = follow(path := Path(folder, original.name)).poll()
        for piece in pieces(original.read_bytes(), cuts):
            append(path, piece)
            followed.poll()
        assert numbers(followed.end().seen) == numbers(SavedRun([str(original)]).observations())
        assert not followed.spots


@pytest.mark.parametrize("name", ["metrics.csv", "metrics.jsonl"])
@pytest.mark.parametrize("wildcard", ["", "*"])
@settings(max_examples=40)
@given(script=st.lists(st.tuples(st.integers(0, 9999), st.sampled_from(["", "", "rename", "copy"])), max_size=10))
def test_rotations_anywhere_lose_and_repeat_no_row(name, wildcard, script):
    row, header = ("%d,0.5\n", "step,loss\n") if name.endswith("csv") else ('{"step": %d, "loss": 0.5}\n', "")
    *parts, rest = pieces((header + "".join(row % step for step in range(1, 100))).encode(), [c for c, _ in script])
    with tempfile.TemporaryDirectory() as folder:
        (path := Path(folder, name)).touch()
        followed = follow(f"{path}{wildcard}").poll()
        for number, (part, (_, rotation)) in enumerate(zip(parts, script, strict=True)):
            append(path, part)
            if rotation and len(part) > 30:
                (os.rename if rotation == "rename" else shutil.copyfile)(path, f"{path}-2026010{number}")
                path.write_bytes(b"")
            followed.poll()
        append(path, rest)
        assert followed.end().steps == list(range(1, 100)) and not followed.spots


@pytest.mark.parametrize("caught_midway", [False, True])
def test_lightnings_rewrite_for_a_new_column_repeats_no_row(tmp_path, caught_midway):
    append(path := tmp_path / "metrics.csv", "step,train_loss\n1,nan\n2,0.4\n")
    followed = follow(path).poll()
    if caught_midway:
        path.write_text("epoch,step,train_loss,val_loss\n,1,na")
        followed.poll()
    path.write_text("epoch,step,train_loss,val_loss\n,1,nan,\n,2,0.4,\n0,3,0.3,0.9\n")
    assert followed.end().steps == [1, 2, 3]


def test_a_file_overwritten_with_other_rows_is_read_again(tmp_path):
    append(path := tmp_path / "metrics.csv", "step,loss\n1,0.5\n2,0.4\n")
    followed = follow(path).poll()
    path.write_text("step,loss\n1,0.7\n")
    assert followed.end().steps == [1, 2, 1]


@pytest.mark.parametrize("pattern", [".", "checkpoint-*/trainer_state.json"])
def test_each_checkpoint_adds_only_its_new_steps(tmp_path, pattern):
    followed = follow(tmp_path / pattern).poll()
    shutil.copytree(sample("hugging-face/checkpoint-40"), tmp_path / "checkpoint-40", copy_function=shutil.copyfile)
    followed.poll().poll()
    shutil.copytree(sample("hugging-face/checkpoint-45"), tmp_path / "checkpoint-45", copy_function=shutil.copyfile)
    shutil.rmtree(tmp_path / "checkpoint-40")
    assert followed.end().steps == list(range(5, 50, 5)) and not followed.spots


def test_the_last_step_is_passed_on_once_the_writer_pauses():
    followed = follow(sample("tensorboardx")).poll()
    assert followed.steps == [1, 2, 3, 4, 5]
    assert [o.catching_up for o in followed.seen if isinstance(o, CatchingUp)] == [True, False]


def test_a_second_monitor_knows_the_header_but_skips_the_rows(tmp_path):
    append(path := tmp_path / "metrics.csv", "step,loss\n1,nan\n")
    followed = follow(path, resume=True).poll()
    append(path, "2,0.4\n")
    assert followed.end().steps == [2]


def test_what_goes_wrong_with_a_named_file_is_a_blind_spot(tmp_path):
    followed = follow(path := tmp_path / "metrics.csv").poll()
    assert list(followed.spots) == ["metrics_missing"]
    append(path, "name,age\nAda,36\n")
    assert list(followed.poll().poll().spots) == ["metrics_not_understood"]
    path.write_text("step,loss\n1,0.5\n2,oops\n")
    assert list(followed.poll().spots) == ["corrupt_record"] and followed.status.up
    path.unlink()
    assert "metrics_lost" in followed.end().spots and not followed.status.up


@pytest.mark.parametrize("name", ["lightning", "hf"])
def test_the_nan_that_a_framework_hides_is_found_with_no_flags(lab, name):
    watched = lab.watch(job(name, "--fault", "nan", "--steps", 3000, "--workers", 0))
    incident = until(lambda: watched.incident("nan_loss"), 150)
    assert incident["evidence"] and "metrics_owner_unknown" not in json.dumps(watched.status())


def test_a_silent_jobs_last_rows_are_read_at_exit_and_our_own_files_never(lab):
    writes = "open('results.csv', 'w').write('step,loss\\n1,0.5\\n2,nan\\n')"
    report = lab.watch(stepping(0, writes), "--state-dir", "state").finish()
    assert report["root_cause"]["evidence"][0]["source"] == "results.csv"
    assert not [spot for spot in report["blind_spots"] if spot["code"].startswith(("metrics", "corrupt"))]


def test_our_own_processes_are_no_rivals_for_a_file_written_as_the_job_ends(lab):
    ending = "gate('go'); open('metrics.csv', 'w').write('step,loss\\n1,0.5\\n2,nan\\n'); os._exit(0)"
    watched = lab.watch(stepping(0, ending))
    until(lambda: watched.metric("sidecar_source_up", source="metrics"))
    (lab.folder / "go").touch()
    assert watched.finish()["root_cause"]["kind"] == "nan_loss"


def test_two_watched_jobs_in_one_folder_keep_their_incidents(lab):
    def trainer(name, loss):
        return stepping(
            0,
            f"open('{name}.ready', 'w'); gate('go'); file = open('{name}.csv', 'w', buffering=1)\n"
            f"file.write('step,loss\\n1,0.5\\n2,{loss}\\n'); gate('end')",
        )

    sick, well = lab.watch(trainer("sick", "nan")), lab.watch(trainer("well", 0.25))
    until(lambda: len(list(lab.folder.glob("*.ready"))) == 2)
    (lab.folder / "go").touch()
    until(lambda: sick.incident("nan_loss") and well.status()["progress"]["loss"] == 0.25)
    (lab.folder / "end").touch()
    assert well.finish()["incidents"] == [] and sick.finish()["status"] == "failed"


@pytest.mark.frameworks
@pytest.mark.parametrize("name", ["keras", "paddle"])
def test_keras_and_visualdl_files_are_found_with_no_flags(lab, name):
    silenced = ["sh", "-c", '"$@" >/dev/null 2>&1', "sh", *job(name, "--fault", "nan", "--steps", 45, "--workers", 0)]
    cause = lab.watch(silenced).finish(200)["root_cause"]
    assert cause["kind"] == "nan_loss" and cause["evidence"][0]["source"].startswith("out/")
