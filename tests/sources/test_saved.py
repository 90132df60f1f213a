import gzip
import json
import random
import shutil
import subprocess

import pytest

from sidecar.model import UserError
from sidecar.observations import LogChunk, LogEnd, SourceStatus
from sidecar.sources import saved
from sidecar.sources.files import run_folder
from sidecar.sources.saved import SavedRun
from tests.live import SIDECAR, python
from tests.metrics_files import METRICS, append, readings, sample
from tests.replay import Replay

TRACEBACK = 'Traceback (most recent call last):\n  File "train.py", line 9, in <module>\nKeyError: 3\n'


def observe(*paths):
    return list(SavedRun([str(path) for path in paths]).observations())


def report(*paths):
    replay = Replay(live=False)
    replay.observe(*observe(*paths))
    return replay.finish()


def text(observations):
    return b"".join(chunk.data for chunk in observations if isinstance(chunk, LogChunk)).decode()


def spots(observations):
    statuses = [status for status in observations if isinstance(status, SourceStatus)]
    return {spot.code: spot.message for status in statuses for spot in status.blind_spots}


@pytest.mark.parametrize(
    ("pattern", "step"),
    [
        ("lightning", 19),
        ("lightning/csv", 19),
        ("lightning/tb", 19),
        ("hugging-face", None),
        ("hugging-face/checkpoint-45/*", None),
        ("mmengine/*", 350),
    ],
)
def test_a_nan_is_found_in_each_frameworks_files(pattern, step):
    cause = report(sample(pattern)).root_cause
    assert cause.kind == "nan_loss" and step in (None, cause.step)


@pytest.mark.parametrize(
    ("pattern", "loss"),
    [("keras", 0.676), ("keras/train", 0.676), ("ultralytics", 0.5), ("tensorboardx", 0.2), ("visualdl", 0.05)],
)
def test_healthy_training_does_not_fail_whatever_validation_says(pattern, loss):
    found = report(sample(pattern))
    expected = ["nan_validation"] if pattern in ("keras", "ultralytics") else []
    assert [incident.kind for incident in found.incidents] == expected
    assert (found.root_cause, found.progress.loss) == (None, pytest.approx(loss, abs=1e-3))


def test_a_step_in_the_log_and_in_two_files_is_one_step(tmp_path):
    append(tmp_path / "train.log", "".join(f"step {step} lr 0.1\n" for step in range(1, 45)))
    replay = Replay(live=False)
    replay.observe(*observe(METRICS / "lightning", tmp_path))
    assert replay.finish().root_cause.kind == "nan_loss" and replay.engine.snapshot().steps_total in (44, 45)


def test_mmengines_validation_row_is_not_progress():
    assert [r.step for r in readings(observe(METRICS / "mmengine")) if r.training] == list(range(50, 450, 50))


@pytest.mark.parametrize("pattern", [".", "checkpoint-*/*"])
def test_a_history_that_several_checkpoints_hold_is_read_once(tmp_path, pattern):
    shutil.copytree(METRICS / "hugging-face", tmp_path / "out", ignore=shutil.ignore_patterns("runs"))
    paths = [tmp_path] if pattern == "." else sorted((tmp_path / "out").glob(pattern))
    assert [reading.step for reading in readings(observe(*paths))] == list(range(5, 50, 5))


@pytest.mark.parametrize("named", [False, True])
def test_rotated_logs_are_read_oldest_first(tmp_path, named):
    for name, line in {
        "train.log": "d\n",
        "train.log.1": "c\n",
        "train.log.10.gz": "a\n",
        "train.log.2": "b\n",
    }.items():
        append(tmp_path / name, gzip.compress(line.encode()) if name.endswith(".gz") else line)
    assert text(observe(*sorted(tmp_path.iterdir()) if named else [tmp_path])) == "a\nb\nc\nd\n"


def test_a_folders_code_data_and_checkpoints_are_left_alone(tmp_path):
    append(tmp_path / "slurm-7.out", "step 1 loss 0.5\n")
    for name in ["train.py", "README.md", "requirements.txt", ".git/a.log", "venv/lib/b.log", "config.json"]:
        append(tmp_path / name, TRACEBACK)
    append(tmp_path / "data/train.jsonl", json.dumps({"message": TRACEBACK}) + "\n")
    append(tmp_path / "data/text/forum.txt", TRACEBACK)
    append(tmp_path / "data/claims.csv", "id,loss\n1,nan\n")
    append(tmp_path / "model.out", random.Random(0).randbytes(999))
    (tmp_path / "data/loop").symlink_to(tmp_path)
    seen = observe(tmp_path, tmp_path / "slurm-7.out")
    assert text(seen) == "step 1 loss 0.5\n" and not readings(seen)
    assert "claims.csv" in spots(seen)["file_skipped"] and "config.json" not in spots(seen)["file_skipped"]


def test_a_folder_that_is_too_large_to_search_says_so(tmp_path, monkeypatch):
    monkeypatch.setattr(run_folder, "MAX_ENTRIES", 10)
    for number in range(20):
        append(tmp_path / f"{number}/train.log", "step 1\n")
    append(tmp_path / "train.log", "step 1\n")
    assert "folder_too_large" in spots(observe(tmp_path))


@pytest.mark.parametrize(
    ("name", "content", "why"),
    [
        ("model.pt", b"PK\3\4" + bytes(99), "checkpoint"),
        ("model.safetensors", b'\x40\0\0\0\0\0\0\0{"w"', "checkpoint"),
        ("weights", random.Random(0).randbytes(999), "binary"),
        ("loss.png", b"\x89PNG\r\n", "image"),
        ("metrics.csv", b"PK\3\4\0\0[Content_Types].xml", "save it as CSV"),
        ("people.csv", b"name,age\nAda,36\n", "column for the loss"),
        ("numbers.csv", b"1,0.5\n2,0.4\n", "header"),
        ("config.json", b'{\n  "hidden_size": 16\n}\n', "trainer_state.json"),
        ("data.jsonl", b'{"id": 1}\n', "none of its records"),
        ("events.out.tfevents.1", bytes(99), "no sound record"),
        ("optuna.db", b"SQLite format 3\0" + bytes(99), "without MLflow's tables"),
        ("train.ipynb", b'{"cells": [{"cell_type": "code", "source": "loss = 0.5"}]}', "no outputs"),
        ("train.ipynb", b'{"cells": [{"cell_type": "co', "not a whole notebook"),
        ("history.json", b'{"loss": [0.5, 0.4', "not a whole JSON object"),
        pytest.param("wide.csv", b"step" + b",loss" * 50_000 + b"\n", "50,001 columns", id="wide"),
    ],
)
def test_a_named_file_that_cannot_be_understood_says_why(tmp_path, name, content, why):
    append(tmp_path / name, content)
    with pytest.raises(UserError, match=f"{name}.*{why}"):
        observe(tmp_path / name)


def test_a_missing_file_and_an_empty_folder_are_refused_at_once(tmp_path):
    with pytest.raises(UserError, match=r"absent\.log: No such file"):
        SavedRun([str(tmp_path / "absent.log")])
    with pytest.raises(UserError, match="no log or metrics file"):
        SavedRun([str(tmp_path)])


def test_a_corrupt_record_is_reported(tmp_path):
    append(tmp_path / "m.csv", "step,loss\n1,0.5\n2,0.4x\n3,0.3\n")
    found = report(tmp_path / "m.csv")
    assert found.progress.step == 3 and any("m.csv, at line 3" in spot.message for spot in found.blind_spots)


@pytest.mark.parametrize(
    "content",
    [
        '{"log": "step 1 loss 0.5\\n", "stream": "stdout", "time": "2026-01-05T10:00:00Z"}\n',
        '{"step": 1, "loss": 0.5}\n' * 50_000 + TRACEBACK,
    ],
    ids=["docker", "traceback"],
)
def test_json_lines_may_be_a_log(tmp_path, content):
    append(tmp_path / "job.jsonl", content)
    run = SavedRun([str(tmp_path / "job.jsonl")])
    seen = list(run.observations())
    assert text(seen) == content and isinstance(seen[-1], LogEnd) and run.read_bytes == run.total_bytes


def test_a_printed_table_keeps_the_traceback_below_it(tmp_path):
    append(tmp_path / "job.out", "step,loss\n" + "".join(f"{step},0.5\n" for step in range(9)) + TRACEBACK)
    seen = observe(tmp_path / "job.out")
    assert len(readings(seen)) == 9 and text(seen).endswith(TRACEBACK)


def test_a_truncated_archive_gives_what_it_had(tmp_path):
    log = "".join(f"step {step} loss 0.5\n" for step in range(20_000))
    archive = gzip.compress(log.encode())
    append(tmp_path / "train.log.gz", archive[: len(archive) // 2])
    seen = observe(tmp_path / "train.log.gz")
    assert log.startswith(text(seen)) and len(text(seen)) > len(log) / 3 and "corrupt_archive" in spots(seen)


def test_an_archive_that_expands_without_end_is_refused_before_any_of_it_is_read(tmp_path, monkeypatch):
    monkeypatch.setattr(saved, "MAX_EXPANDED_BYTES", 16 << 20)
    append(tmp_path / "train.log.gz", gzip.compress(b"step 1 loss 0.5\n" * 65_536) * 2000)
    with pytest.raises(UserError, match="expands to over 16 MB"):
        next(SavedRun([str(tmp_path / "train.log.gz")]).observations())


def test_a_large_archive_that_shrank_as_logs_do_is_read_whole(tmp_path, monkeypatch):
    monkeypatch.setattr(saved, "MAX_EXPANDED_BYTES", 1 << 10)
    log = "".join(f"step {step} loss 0.5\n" for step in range(20_000))
    append(tmp_path / "train.log.gz", gzip.compress(log.encode()))
    assert text(observe(tmp_path / "train.log.gz")) == log


def notebook(*outputs):
    cell = {"cell_type": "code", "source": ["print(f'step 99 loss {loss:.4f}')\n", TRACEBACK], "outputs": outputs}
    return json.dumps({"cells": [{"cell_type": "markdown", "source": "loss: nan"}, cell], "nbformat": 4}, indent=1)


@pytest.mark.parametrize("name", ["train.ipynb", "download"])
def test_only_a_notebooks_outputs_are_read(tmp_path, name):
    append(tmp_path / name, notebook({"text": ["step 1 loss 0.5\n", "step 2 lo"]}, {"text": "ss 0.25\n"}))
    found = report(tmp_path / name)
    assert (found.status, found.progress.step, found.progress.loss) == ("healthy", 2, 0.25)


def test_a_notebooks_error_is_the_runs(tmp_path):
    traceback = [
        "\x1b[31m" + "-" * 75 + "\x1b[39m",
        "\x1b[31mKeyError\x1b[39m" + " " * 34 + "Traceback (most recent call last)",
        "Cell In[2], line 1\n----> 1 batch['label']\n",
        "\x1b[31mKeyError\x1b[39m: 'label'",
    ]
    append(tmp_path / "train.ipynb", notebook({"ename": "KeyError", "evalue": "'label'", "traceback": traceback}))
    assert "KeyError: 'label'" in report(tmp_path / "train.ipynb").root_cause.summary


def test_the_table_that_hugging_face_shows_in_a_notebook_is_progress(tmp_path):
    rows = "".join(
        f"    <tr>\n      <td>{step}</td>\n      <td>{loss}</td>\n    </tr>\n"
        for step, loss in [(10, "0.500000"), (20, "0.250000"), (30, "nan")]
    )
    table = f'<table border="1">\n <tr style="text-align: left;">\n<th>Step</th>\n<th>Training Loss</th>\n</tr>\n{rows}'
    append(tmp_path / "train.ipynb", notebook({"data": {"text/html": table, "text/plain": "<HTML object>"}}))
    cause = report(tmp_path / "train.ipynb").root_cause
    assert (cause.kind, cause.step) == ("nan_loss", 30)


def test_a_zipped_event_file_is_recognised_on_standard_input():
    archive = gzip.compress(sample("lightning/tb/*/*").read_bytes())
    done = subprocess.run([*SIDECAR, "scan", "--json", "-"], input=archive, capture_output=True)
    assert json.loads(done.stdout)["root_cause"]["kind"] == "nan_loss"


def test_reading_saved_files_imports_nothing_heavy_or_posix_only():
    probe = "import sys, sidecar.sources.saved; print({'psutil', 'watchdog', 'fcntl', 'termios'} & set(sys.modules))"
    assert subprocess.check_output(python(probe), text=True).strip() == "set()"
