"""A wrong setting ends `attach`, except in a sidecar container, where that would hold up the trainer."""

import subprocess

import pytest

from tests.live import SIDECAR, until

IN_A_POD = {"KUBERNETES_SERVICE_HOST": "127.0.0.1"}


@pytest.mark.parametrize(
    ("flags", "environment"),
    [(["--nope"], {}), (["--stay", "--linger", "soon"], {}), (["--rules", "none.toml"], IN_A_POD)],
)
def test_anywhere_else_a_wrong_setting_is_refused(lab, monkeypatch, flags, environment):
    monkeypatch.delenv("KUBERNETES_SERVICE_HOST", raising=False)
    assert lab.sidecar("attach", "--log", "train.log", *flags, env=environment, timeout=60).returncode == 2


def test_a_sidecar_container_watches_without_its_wrong_settings_and_shows_them(lab):
    (lab.folder / "pack.toml").write_text("[[")
    (lab.folder / "config.toml").write_text("stal_after = 3")
    flags = ["--captured", "shared", "--stay", "--termination-log", "message", "--stop-on", "nan_loss"]
    wrong = ["--webhok", "http://127.0.0.1:1/s3cret", "--rules", "pack.toml", "--config", "config.toml"]
    wrong += ["--textfile", "/dev/null/a.prom"]
    named = ["--webhok", "pack.toml", "stal_after", "--textfile", "SIDECAR_WEBHOOK", "--stop-on is off"]
    watched = lab.attach(*flags, *wrong, env={"SIDECAR_WEBHOOK": "no URL"}, stderr=subprocess.PIPE, text=True)
    until(lambda: watched.metric("sidecar_blind_spot", code="wrong_setting"))
    status = str(watched.status()["blind_spots"])

    (lab.folder / "shared").mkdir(exist_ok=True)
    lab.start([f"{SIDECAR[0]}-capture", "shared", "--", "echo", "step 1 loss nan"])
    until(lambda: "nan_loss" in (lab.folder / "message").read_text())
    watched.process.terminate()
    log = watched.process.communicate()[1]
    for text in (status, log, (lab.folder / "message").read_text()):
        assert [name for name in named if name not in " ".join(text.split())] == [] and "s3cret" not in text


@pytest.mark.parametrize(("flags", "named"), [([], "Nothing to attach to"), (["--match"], "requires an argument")])
def test_a_sidecar_container_with_nothing_to_watch_says_so_and_waits_for_the_pods_end(lab, flags, named):
    process = lab.start([*SIDECAR, "attach", "--stay", *flags], env=IN_A_POD, stderr=subprocess.PIPE, text=True)
    log = ""
    while "NOT watched" not in log:
        line = process.stderr.readline()
        assert line, log
        log += line
    with pytest.raises(subprocess.TimeoutExpired):
        process.wait(0.3)
    process.terminate()
    assert process.wait() == 2 and named in log


def test_stop_on_in_the_users_own_file_does_not_keep_attach_from_following_a_log(lab):
    (lab.folder / "sidecar").mkdir()
    (lab.folder / "sidecar/config.toml").write_text('stop_on = ["nan_loss"]')
    flags, environment = ["--log", "log", "--listen", "off"], {"XDG_CONFIG_HOME": "."}
    process = lab.start([*SIDECAR, "attach", *flags], env=environment, stderr=subprocess.PIPE, text=True)
    assert "stop_on has no effect" in process.stderr.readline()
    assert lab.sidecar("attach", *flags, "--stop-on", "hang", env=environment).returncode == 2


def test_the_working_folder_is_the_jobs_and_not_that_of_attach(lab):
    (lab.folder / "elsewhere").mkdir()
    job = lab.start(["sh", "-c", "cd elsewhere && touch ready && exec sleep 60"])
    until((lab.folder / "elsewhere/ready").exists)
    watched = lab.attach("--pid", str(job.pid))
    assert until(lambda: watched.status()["working_dir"]) == str(lab.folder / "elsewhere")
