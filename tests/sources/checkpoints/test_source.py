import os
import shutil
import subprocess
import time

import psutil
import pytest

from sidecar.observations.checkpoints import CheckpointGone, CheckpointMentioned, CheckpointSeen
from sidecar.sources.checkpoints.source import CheckpointSource
from sidecar.system.process_tree import JobTree
from tests.checkpoints import save
from tests.live import python, until


@pytest.fixture
def work(lab):
    (lab.folder / "work").mkdir()
    return lab.folder / "work"


def source_for(lab, work, *words, env=None):
    job = lab.start([*python("import time; time.sleep(600)"), *words], env, cwd=work)
    until(psutil.Process(job.pid).environ)  # Popen returns before /proc shows the command and its variables
    return CheckpointSource(JobTree(job.pid), discover_in=[work], since=time.time(), keep_in=None)


def save_earlier(path):
    os.utime(save(path), (time.time() - 3600,) * 2)


def seen(source, work):
    return {os.path.relpath(o.path, work) for o in source.last_poll() if isinstance(o, CheckpointSeen)}


def test_only_what_this_job_saved_counts(lab, work):
    for name in ("out/checkpoint-500/model.safetensors", "base/model.safetensors"):
        save_earlier(work / name)
    source = source_for(lab, work, "--model", "base/model.safetensors")
    for name in ("out/checkpoint-20/model.safetensors", "out/tmp-checkpoint-30/model.safetensors", "out/preds.pt"):
        save(work / name)
    (work / "out/latest").symlink_to("checkpoint-20")
    assert seen(source, work) == {"out/checkpoint-20"}
    os.rename(work / "out/tmp-checkpoint-30", work / "out/checkpoint-30")
    shutil.rmtree(work / "out/checkpoint-20")
    news = {(type(o), os.path.basename(o.path)) for o in source.last_poll() if hasattr(o, "path")}
    assert news == {(CheckpointSeen, "checkpoint-30"), (CheckpointGone, "checkpoint-20")}


def test_another_jobs_checkpoints_do_not_count(lab, work):
    source = source_for(lab, work)
    theirs = "import sys, time; open(sys.argv[2] + '/last.pt', 'w').write('weights'); time.sleep(600)"
    (work / "other").mkdir()
    lab.start(["sh", "-c", '"$@" &', "sh", *python(theirs), "--out", "other"], cwd=work).wait()  # no child of ours
    until(lambda: (work / "other/last.pt").read_text())
    assert seen(source, work) == set()


def test_folders_that_the_log_or_a_variable_names(lab, work):
    source = source_for(lab, work, env={"OUTPUT_DIR": str(lab.folder / "by_variable")})
    source.mentions = (CheckpointMentioned(path="../by_log/model-1.pt"),)
    saved = {"../by_log/model-1.pt", "../by_log/model-2.pt", "../by_variable/last.pt"}
    for name in (*saved, "../elsewhere/last.pt"):
        save(work / name)
    assert seen(source, work) == saved


def test_a_variable_that_a_launch_script_sets_before_it_becomes_the_trainer(lab, work):
    script = 'read go; OUTPUT_DIR="$PWD/../by_variable" exec sleep 600'
    job = lab.start(["sh", "-c", script], cwd=work, stdin=subprocess.PIPE)
    source = CheckpointSource(JobTree(job.pid), discover_in=[work], since=time.time(), keep_in=None)
    assert seen(source, work) == set()
    job.stdin.close()
    save(work / "../by_variable/last.pt")
    assert until(lambda: seen(source, work)) == {"../by_variable/last.pt"}


def test_the_checkpoint_that_the_job_resumed_from_counts(lab, work):
    for step in (100, 200):
        save_earlier(work / f"checkpoint-{step}/model.safetensors")
    assert seen(source_for(lab, work, "--resume_from_checkpoint=checkpoint-100"), work) == {"checkpoint-100"}
    lab.close()
    silent = source_for(lab, work)
    assert seen(silent, work) == set()
    silent.resumed_within = range(200, 211)
    assert seen(silent, work) == {"checkpoint-200"}
