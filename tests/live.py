"""Runs the real command, and reads what it serves."""

import contextlib
import json
import os
import re
import shutil
import socket
import subprocess
import sys
import time
import urllib.request
import uuid
from pathlib import Path

import psutil
import pytest
from prometheus_client.parser import text_string_to_metric_families

ROOT = Path(__file__).resolve().parent.parent
JOBS = ROOT / "tests/jobs"
FIXTURES = ROOT / "tests/fixtures"
SIDECAR = [str(Path(sys.executable).with_name("sidecar"))]
_direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))


def until(probe, seconds=60):
    """The first true result of `probe`. The bound is generous: it catches hangs, it does not time anything."""
    deadline = time.monotonic() + seconds
    while time.monotonic() < deadline:
        with contextlib.suppress(OSError):
            if value := probe():
                return value
        time.sleep(0.05)
    raise AssertionError(f"still not true after {seconds} s")


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def get(url, timeout=10):
    with _direct.open(url, timeout=timeout) as reply:
        return reply.read().decode()


def require(program):
    """The program's path. Without it the test is skipped, except in CI, where it fails."""
    if path := shutil.which(program):
        return path
    return (pytest.fail if os.environ.get("CI") else pytest.skip)(f"{program} is not installed")


def kernel_keeps_exit_statuses():
    return tuple(map(int, re.findall(r"\d+", os.uname().release)[:2])) >= (6, 15)


def python(source):
    return [sys.executable, "-c", source]


def stepping(steps, then="", pace=0.05):
    """A job that prints healthy steps and then runs `then`. `gate(name)` in it waits for that file to appear."""
    return python(
        "import ctypes, os, sys, time\n"
        "def gate(name):\n    while not os.path.exists(name): time.sleep(.02)\n"
        f"for i in range(1, {steps} + 1): print(f'step {{i}} loss {{1 + 1 / i:.4f}}'); time.sleep({pace})\n{then}"
    )


def job(name, *flags):
    """The command for one of tests/jobs. It writes under `out` in its working folder."""
    variable = {"keras": "KERAS_PYTHON", "paddle": "PADDLE_PYTHON"}.get(name)
    interpreter = os.path.abspath(os.environ[variable]) if variable else sys.executable
    ranks = ["--nnodes", 1, "--nproc-per-node", 2, "--master-addr", "127.0.0.1", "--master-port", free_port()]
    launcher = ["-m", "torch.distributed.run", *ranks] if name == "ddp" else []
    return [interpreter, *launcher, JOBS / f"{name}_job.py", *flags]


class Lab:
    """Starts processes in one folder and, at the end, kills those and their descendants and no others."""

    def __init__(self, folder):
        self.folder = folder
        self._mark = uuid.uuid4().hex
        self._started = []

    def environment(self, extra=None):
        unset = ("PYTHONUNBUFFERED", "PYTHONFAULTHANDLER")
        kept = {name: value for name, value in os.environ.items() if name not in unset}
        return {**kept, "XDG_STATE_HOME": str(self.folder / ".state"), "LAB_MARK": self._mark, **(extra or {})}

    def start(self, command, env=None, **options):
        quiet = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.DEVNULL)
        options = {**quiet, "cwd": self.folder, "start_new_session": True, **options}
        self._started.append(subprocess.Popen(list(map(str, command)), env=self.environment(env), **options))
        return self._started[-1]

    def sidecar(self, *words, env=None, **options):
        """Runs the command to its end."""
        defaults = {"cwd": self.folder, "text": True} | ({} if "input" in options else {"stdin": subprocess.DEVNULL})
        command = [*SIDECAR, *map(str, words)]
        return subprocess.run(command, capture_output=True, env=self.environment(env), **defaults | options)

    def watch(self, command, *flags, **options):
        return Watched(self, "watch", [*flags, "--", *command], **options)

    def attach(self, *flags, **options):
        return Watched(self, "attach", flags, **options)

    def processes(self):
        found = []
        for process in psutil.process_iter():
            with contextlib.suppress(psutil.Error, OSError):
                if process.environ().get("LAB_MARK") == self._mark:
                    found.append(process)
        return found

    def close(self):
        for process in self._started:
            process.kill()
        empty_rounds = 0
        while empty_rounds < 2:  # the relay replaces a helper that is killed, and one that is starting shows no mark
            left = self.processes()
            empty_rounds = 0 if left else empty_rounds + 1
            for process in left:
                with contextlib.suppress(psutil.Error):
                    process.kill()
        for process in self._started:
            process.wait()


class Watched:
    """A running `sidecar watch` or `sidecar attach`."""

    def __init__(self, lab, command, words, **options):
        port = free_port()
        self.address, self.report_path = f"127.0.0.1:{port}", lab.folder / f".report-{port}.json"
        flags = ["--listen", self.address, "--report", self.report_path]
        self.process = lab.start([*SIDECAR, command, *flags, *words], **options)

    def status(self):
        return json.loads(get(f"http://{self.address}/status"))

    def metric(self, name, **labels):
        """The sum of the matching series, or None."""
        families = text_string_to_metric_families(get(f"http://{self.address}/metrics"))
        samples = [sample for family in families for sample in family.samples if sample.name == name]
        values = [s.value for s in samples if all(s.labels.get(key) == str(labels[key]) for key in labels)]
        return sum(values) if values else None

    def incident(self, kind):
        """The open incident of that kind, or None."""
        return next((i for i in self.status()["incidents"] if i["kind"] == kind and not i["resolved"]), None)

    def finish(self, timeout=120):
        self.process.wait(timeout)
        return json.loads(self.report_path.read_text())
