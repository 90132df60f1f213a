"""wandb's and MLflow's stores, as their own writers make them."""

import contextlib
import math
import shutil
import sqlite3
import subprocess
import sys
import time
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from sidecar.parsing.metrics_files.wandb import BLOCK_BYTES
from sidecar.sources.files import events, finding
from sidecar.sources.metrics_files import MetricsSource
from sidecar.system.process_tree import JobTree
from tests.live import python
from tests.metrics_files import Polled, append, read, readings
from tests.sources.files.test_discovered import Job, earlier_run
from tests.sources.test_metrics_files import follow
from tests.sources.test_saved import observe, report

STORES = ["wandb", "mlflow.db", "mlruns"]
INSERT = "INSERT INTO metrics (key, value, timestamp, run_uuid, step, is_nan) VALUES ('loss', ?, ?, 'abc', ?, 0)"


@pytest.fixture(scope="module")
def written(tmp_path_factory):
    folder = tmp_path_factory.mktemp("trackers")
    subprocess.run([sys.executable, Path(__file__).parents[1] / "jobs/trackers_job.py"], cwd=folder, check=True)
    return folder


@pytest.fixture
def database(written, tmp_path):
    return shutil.copy(written / "mlflow.db", tmp_path)


@pytest.fixture(autouse=True)
def impatient(monkeypatch):
    monkeypatch.setattr(finding, "REST_PER_CPU_SECOND", 0)
    monkeypatch.setattr(events, "MAX_WATCHES", 0)


def log_losses(database, *steps):
    with contextlib.closing(sqlite3.connect(database)) as writer, writer:
        writer.executemany(INSERT, [(1 / (step + 1), time.time_ns() // 10**6 + 1, step) for step in steps])


def steps_with_a_loss(observations):
    return [reading.step for reading in readings(observations) if "loss" in reading.losses]


@pytest.mark.parametrize("store", STORES)
def test_scan_finds_the_nan_and_its_step(written, store):
    found = report(written / store)
    assert [(incident.kind, incident.step, incident.resolved) for incident in found.incidents] == [
        ("nan_loss", 30, False)
    ]
    assert found.progress.step == 40 and set(found.progress.losses) == {"loss", "terms/box_loss"}
    assert not found.blind_spots


@pytest.mark.parametrize("store", STORES)
def test_each_value_is_read_once_and_an_infinity_stays_one(written, store):
    seen = observe(written / store)
    assert steps_with_a_loss(seen) == list(range(1, 41))
    assert {reading.losses["val_loss"] for reading in readings(seen) if not reading.training} == {math.inf}


@pytest.mark.parametrize("store", STORES)
def test_a_store_is_found_with_no_flags(written, lab, store):
    job = Job(lab)
    source = MetricsSource([], JobTree(job.pid), discover_in=[lab.folder], since=1, resume=False, attached=False)
    watched = Polled(source).poll()
    copy = "copy(%r, %r)" if store.endswith(".db") else "copytree(%r, %r, True, copy_function=shutil.copyfile)"
    job.do("shutil." + copy % (str(written / store), store))
    assert steps_with_a_loss(watched.poll().end().seen) == list(range(1, 41)) and not watched.spots


@settings(max_examples=20)
@given(cuts=st.lists(st.integers(0, 200_000), max_size=12))
def test_where_a_wandb_file_is_cut_changes_nothing(written, cuts):
    data = next(written.glob("wandb/*/*.wandb")).read_bytes()
    rows, reader = read("download", data, [*cuts, BLOCK_BYTES - 3, BLOCK_BYTES])
    assert len(rows) == 44 and not reader.damaged and repr(rows) == repr(read("run.wandb", data)[0])


def test_damage_in_a_wandb_file_costs_only_its_block(written):
    data = bytearray(next(written.glob("wandb/*/*.wandb")).read_bytes())
    data[100] ^= 0xFF
    rows, reader = read("run.wandb", bytes(data))
    steps = [row.values["trainer/global_step"] for row in rows if "loss" in row.values]
    assert reader.damaged == 1 and 1 < steps[0] <= 11 and steps == list(range(int(steps[0]), 41))


def test_earlier_runs_in_the_database_are_not_this_jobs(written, lab):
    earlier_run(lab.folder / "mlflow.db", (written / "mlflow.db").read_bytes())
    job = Job(lab)
    watched, named = job.watched(), follow(lab.folder / "mlflow.db").poll()
    job.do("import sqlite3, time; writer = sqlite3.connect('mlflow.db')")
    job.do(f"writer.execute({INSERT!r}, (0.5, time.time_ns() // 10**6 + 1, 7)); writer.commit()")
    assert watched.poll().end().steps == named.end().steps == [7]


@pytest.mark.parametrize("journal", ["delete", "wal"])
def test_the_writer_never_waits_and_no_row_is_lost(database, lab, journal):
    followed = follow(database).poll()
    writer = lab.start(
        python(
            f"import sqlite3, time\nwriter = sqlite3.connect({database!r}, timeout=0)\n"
            f"writer.execute('PRAGMA journal_mode={journal}'); writer.execute('PRAGMA synchronous=off')\n"
            "writer.execute('SELECT 1 FROM runs').fetchall(); print(flush=True)\n"
            "for step in range(1, 1001):\n"
            f"    writer.execute({INSERT!r}, (0.5, time.time_ns() // 10**6 + 1, step)); writer.commit()"
        ),
        stdout=subprocess.PIPE,
    )
    writer.stdout.readline()
    while writer.poll() is None:
        followed.poll()
    assert writer.returncode == 0 and followed.end().steps == list(range(1, 1001)) and not followed.spots


def test_a_database_is_known_under_any_name(written, tmp_path):
    assert report(shutil.copy(written / "mlflow.db", tmp_path / "runs #1?.sqlite")).root_cause.step == 30


def test_a_database_that_is_cleaned_is_followed_on(database):
    followed = follow(database).poll()
    log_losses(database, 1, 2)
    followed.poll()
    with contextlib.closing(sqlite3.connect(database)) as writer, writer:
        writer.execute("DELETE FROM metrics")
    time.sleep(0.002)
    log_losses(database, 3)
    assert followed.end().steps == [1, 2, 3]


def test_values_that_were_logged_without_a_step_are_not_all_step_0(database, tmp_path):
    followed = follow(database).poll()
    for _ in range(3):
        time.sleep(0.002)
        log_losses(database, 0)
    append(tmp_path / "loss", "1900000000001 0.5 0\n" * 3)
    assert followed.end().steps == [reading.step for reading in readings(observe(tmp_path / "loss"))] == [0, None, None]
