import json
import math
import os
import sys

from tests.checkpoints import NAN, save
from tests.live import ROOT, job, until


def test_the_command_lists_each_checkpoint_and_its_status_says_whether_all_are_good(lab):
    save(lab.folder / "out/checkpoint-9/model.safetensors")
    save(lab.folder / "out/checkpoint-10/model.safetensors", NAN, name="fc\x1b[2J.weight")
    done = lab.sidecar("checkpoints", "out")
    assert done.returncode == 1 and done.stdout.splitlines() == [
        "good        out/checkpoint-9   step 9   No NaN in its tensor.",
        "ruined      out/checkpoint-10  step 10  The tensor fc\ufffd[2J.weight holds NaN.",
    ]
    done = lab.sidecar("checkpoints", "--json", "out/checkpoint-9")
    assert done.returncode == 0 and [entry["step"] for entry in json.loads(done.stdout)] == [9]
    os.mkfifo(lab.folder / "pipe.pt")
    done = lab.sidecar("checkpoints", "pipe.pt")
    assert (done.returncode, done.stderr) == (2, "sidecar: Cannot read pipe.pt: it is not a regular file.\n")


def test_scan_of_a_copied_run_folder_goes_by_steps_and_leaves_out_the_starting_model(lab):
    files = {"base/model.safetensors": 1.0, "step-30.pt": NAN, "step-20.pt": 1.0, "step-10.pt": 1.0}
    for age, (name, value) in enumerate(files.items()):
        os.utime(save(lab.folder / "out" / name, value), (1e9 + age,) * 2)
    report = json.loads(lab.sidecar("scan", "--json", "out").stdout)
    assert (report["root_cause"]["kind"], report["resume_from"]) == ("nan_loss", str(lab.folder / "out/step-20.pt"))
    assert [entry["step"] for entry in report["checkpoints"]] == [10, 20, 30]


def test_scan_does_not_resume_from_what_an_earlier_run_left(lab):
    os.utime(save(lab.folder / "out/step-500.pt"), (1e9, 1e9))
    save(lab.folder / "out/step-20.pt", NAN)
    (lab.folder / "out/train.log").write_text("step 10 loss 1.5\nstep 20 loss 1.2\nSegmentation fault (core dumped)\n")
    report = json.loads(lab.sidecar("scan", "--json", "out").stdout)
    assert report["resume_from"] is None and "step-500" not in report["resume_advice"]


def test_a_message_names_the_kept_copy_while_the_job_still_runs(lab, receiver):
    program = (
        f"import sys, time; sys.path.insert(0, {str(ROOT)!r})\n"
        "from pathlib import Path; from tests.checkpoints import save\n"
        "def wait_for(name):\n    while not Path(name).exists(): time.sleep(.02)\n"
        "print('step 10 loss 1.5'); save('out/step-10.pt', count=10**6); wait_for('go')\n"
        "print('step 11 loss nan'); Path('out/step-10.pt').unlink(); wait_for('end')"
    )
    flags = "--keep-checkpoint", "safe", "--webhook", receiver.url
    watched = lab.watch([sys.executable, "-c", program], *flags)
    until(lambda: watched.metric("sidecar_checkpoint_last_saved_timestamp_seconds"))
    (lab.folder / "go").touch()
    copy = str(lab.folder / "safe/step-10.pt")
    until(lambda: watched.status()["resume_from"] == copy and receiver.accepted)
    (lab.folder / "end").touch()
    report = watched.finish()
    assert [(entry["state"], entry["copy_of"] is None) for entry in report["checkpoints"]] == [
        ("gone", True),
        ("good", False),
    ]
    assert (
        receiver.bodies()[-1]["report"]["root_cause"]["advice"].count(
            f"Resume from {copy} (step 10, checked, our copy)"
        )
        == 1
    )


def test_hugging_face_resumes_from_the_checkpoint_that_we_name(lab):
    """Its log has a finite mean loss at step 15, though the weights broke at 13."""
    flags = "--steps", 25, "--save-every", 5, "--keep", 9, "--pace", 0, "--workers", 0
    report = lab.watch(job("hf", *flags, "--fault", "nan", "--at", 13)).finish(200)
    assert report["resume_from"] == str(lab.folder / "out/checkpoint-10")
    assert [entry["state"] for entry in report["checkpoints"]][1:] == ["good", "ruined", "ruined", "ruined"]

    resumed = lab.watch(job("hf", *flags, "--resume", report["resume_from"])).finish(200)
    assert (resumed["status"], resumed["progress"]["step"]) == ("healthy", 25)
    history = json.loads((lab.folder / "out/checkpoint-25/trainer_state.json").read_text())["log_history"]
    assert len(history) == 5 and all(0 < row["loss"] < math.inf and math.isfinite(row["grad_norm"]) for row in history)
    assert lab.sidecar("checkpoints", "out").returncode == 0
