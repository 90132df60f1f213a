"""The real command, with the real monitor."""

import contextlib
import os
import signal
import subprocess
import sys

import psutil
import pytest

from sidecar.relay.backlog import MAX_BYTES
from sidecar.relay.job import HOOK_FOLDER
from tests.live import ROOT, SIDECAR, until
from tests.relay.rig import PIPES, Console, job, marked, named, release, run

WATCH = ["watch", "--listen", "off", "--"]
NAN_AFTER_GO = "print('step 1 loss 0.5'); mark('ready'); gate('go')\n{}\nprint('step 2 loss nan')"


def signal_all_but_the_relay_and_the_job(lab, watched, number):
    spared = {watched.process.pid, marked(lab, "ready")}
    until(watched.status)
    for process in lab.processes():
        if process.pid not in spared:
            with contextlib.suppress(ProcessLookupError):  # a monitor goes with its copier
                os.kill(process.pid, number)


@pytest.mark.parametrize(("command", "code"), [(["sh", "-c", "kill -SEGV $$"], -11), (["no-such-program"], 127)])
def test_watch_ends_as_the_job_did_and_leaves_nothing_behind(lab, command, code):
    assert run(lab, [*SIDECAR, *WATCH, *command])[:2] == (code, b"")
    until(lambda: not lab.processes())


def test_standard_input_reaches_standard_output_unchanged(lab):
    data = bytes(range(256)) * 8000
    assert lab.sidecar(*WATCH, "cat", input=data, text=False).stdout == data


@pytest.mark.parametrize("entry", [SIDECAR, [sys.executable, "-m", "sidecar"]], ids=["script", "module"])
def test_the_jobs_modules_do_not_replace_ours(lab, entry):
    for name in ("typer", "msgspec", "json", "socket", "psutil"):
        (lab.folder / f"{name}.py").write_text("raise SystemExit('shadowed')")
    path = os.pathsep.join([str(lab.folder), os.path.dirname(psutil.__path__[0]), str(ROOT)])
    code, out, err = run(lab, [*entry, *WATCH, "printenv", "PYTHONPATH"], env={"PYTHONPATH": path})
    assert (code, out) == (0, f"{HOOK_FOLDER}:{path}\n".encode()) and b"printenv finished" in err


def test_a_thread_started_by_the_jobs_sitecustomize_does_not_take_its_signals(lab):
    thread = "import threading, time\nthreading.Thread(target=time.sleep, args=[600], daemon=True).start()"
    (lab.folder / "sitecustomize.py").write_text(thread)
    source = "signal.signal(signal.SIGTERM, lambda *_: exit(7)); mark('ready'); gate('never')"
    watched = lab.watch(job(source), env={"PYTHONPATH": str(lab.folder)})
    marked(lab, "ready")
    until(watched.status)
    foreign = sorted(thread.id for thread in psutil.Process(watched.process.pid).threads())[1]
    os.kill(foreign, signal.SIGTERM)  # Linux offers the signal to the named thread first
    assert watched.process.wait(60) == 7


def test_a_killed_monitor_costs_neither_the_job_nor_the_diagnosis(lab):
    watched = lab.watch(job(NAN_AFTER_GO.format("")), **PIPES)
    signal_all_but_the_relay_and_the_job(lab, watched, signal.SIGKILL)
    release(lab, "go")
    assert watched.process.communicate(timeout=60)[0] == b"step 1 loss 0.5\nstep 2 loss nan\n"
    assert watched.finish()["root_cause"]["kind"] == "nan_loss" and watched.process.returncode == 0


def test_with_the_monitor_frozen_the_job_finishes_and_the_report_admits_the_gap(lab):
    noise = "base64.encodebytes(os.urandom(75_000))"  # compression saves only a quarter
    flood = f"import base64\nfor _ in range({MAX_BYTES // 70_000}): os.write(1, {noise})"
    in_a_pod = {"KUBERNETES_SERVICE_HOST": "127.0.0.1"}  # there no disk takes the flood
    watched = lab.watch(job(NAN_AFTER_GO.format(flood)), env=in_a_pod)
    signal_all_but_the_relay_and_the_job(lab, watched, signal.SIGSTOP)
    release(lab, "go")
    report = watched.finish()
    assert report["root_cause"]["kind"] == "nan_loss"
    assert "output_dropped" in [spot["code"] for spot in report["blind_spots"]]


def test_ctrl_c_on_a_terminal_ends_the_job_and_is_named(lab):
    console = Console(lab, [*SIDECAR, *WATCH, *job("print('step 1 loss 0.5'); gate('never')")])
    console.expect("loss 0.5")
    console.type("\x03")
    console.expect("terminated")
    assert console.finish() == -signal.SIGINT


def test_a_nan_in_a_tqdm_bar_is_told_on_a_line_of_its_own_while_the_bar_is_stuck(lab):
    source = (
        "from tqdm import tqdm\nbar = tqdm(total=9)\n"
        "for loss in (0.5, 0.4, float('nan')): bar.update(); bar.set_postfix(loss=loss)\ngate('never')"
    )
    log = lab.folder / "log"
    with log.open("wb") as file:
        lab.watch(job(source), stdout=file, stderr=subprocess.STDOUT)
    line = until(lambda: next((line for line in log.read_bytes().split(b"\n") if b"nan_loss" in line), None))
    assert line.startswith(b"sidecar: ") and b"\r" not in line


def test_after_sigkill_of_watch_the_monitor_names_the_job_and_still_reports(lab):
    watched = lab.watch(job(NAN_AFTER_GO.format("")), **PIPES)
    pid = marked(lab, "ready")
    watched.process.kill()
    assert next(line for line in watched.process.stderr if b"was killed" in line).count(b"pid %d" % pid) == 1
    release(lab, "go")
    assert watched.process.stdout.read() == b"step 1 loss 0.5\nstep 2 loss nan\n"
    assert b"FAILED: nan_loss" in watched.process.stderr.read()
    assert watched.finish()["exit_code"] is None
    until(lambda: not lab.processes())


@pytest.mark.parametrize(("last", "status"), [("nan", "failed"), ("0.4", "healthy")])
def test_a_trainer_that_its_launcher_leaves_behind_is_watched_to_its_end(lab, last, status):
    trainer = job(f"sum(range(3_000_000)); print('step 1 loss 0.5'); gate('go'); print('step 2 loss {last}')")
    watched = lab.watch(["sh", "-c", '"$@" &', "sh", *trainer], **PIPES)
    assert watched.finish()["state"] == "running" and watched.process.returncode == 0
    if status == "healthy":  # a new copier and its monitor must not fall back on the launcher's success
        named(lab, "output-standby")
        os.kill(named(lab, "output-copier"), signal.SIGKILL)
        until(lambda: "monitor_restarted" in str(watched.status()["blind_spots"]))
    release(lab, "go")
    out, err = watched.process.communicate(timeout=60)
    assert out.count(b"step") == 2 and b"finished healthy" not in err
    report = watched.finish()
    assert (report["state"], report["status"], report["exit_code"]) == ("exited", status, None)
    until(lambda: not lab.processes())


def test_an_idle_helper_that_a_trainer_leaves_behind_is_not_the_job(lab):
    report = lab.watch(["sh", "-c", "sleep 600 & echo step 1 loss 0.5"]).finish()
    assert (report["state"], report["status"], report["exit_code"]) == ("exited", "healthy", 0)
