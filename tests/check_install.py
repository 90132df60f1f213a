"""Builds the wheel, installs it outside the checkout, and uses it as a user would.

    python -m tests.check_install [--oldest] [REQUIREMENT]

--oldest installs each dependency at the oldest version that pyproject.toml allows. REQUIREMENT is another thing for pip
to install instead of the wheel, such as git+file:///path/to/checkout.
"""

import json
import os
import re
import subprocess
import sys
import tempfile
import tomllib
import venv
from pathlib import Path

from packaging.requirements import Requirement

from tests import nvml
from tests.live import FIXTURES, ROOT, Lab, free_port, get, until
from tests.receivers import Receiver

TRAIN = [sys.executable, ROOT / "examples/train.py", "--pace", "0"]


def oldest_versions():
    for text in tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["dependencies"]:
        requirement = Requirement(text)
        floors = [each.version for each in requirement.specifier if each.operator == ">="]
        assert floors, f"{text} declares no oldest version"
        yield f"{requirement.name}=={floors[0]}" + (f"; {requirement.marker}" if requirement.marker else "")


def install(folder, requirement, pins):
    if requirement is None:
        subprocess.run([sys.executable, "-m", "build", "-o", folder, ROOT], check=True, stdout=subprocess.DEVNULL)
        (requirement,) = folder.glob("*.whl")
    venv.create(folder / "venv")
    pip = [sys.executable, "-m", "pip", "--python", folder / "venv/bin/python"]
    subprocess.run([*pip, "install", "-q", "--no-compile", requirement, *pins], check=True)
    return Path(requirement).name


class Installed:
    """The installed command, with nothing of the checkout's environment on its paths."""

    def __init__(self, folder):
        self.lab, self.folder = Lab(folder), folder
        self.environment = {"PATH": "/usr/bin:/bin", "PYTHONPATH": "", "HOME": str(folder)}
        self.environment |= dict.fromkeys(("XDG_CACHE_HOME", "XDG_CONFIG_HOME"), str(folder / "xdg"))
        self.environment["SIDECAR_SITE_CONFIG"] = os.devnull

    def start(self, *words, env=None, **options):
        return self.lab.start([self.folder / "venv/bin/sidecar", *words], self.environment | (env or {}), **options)

    def run(self, *words, status=0):
        process = self.start(*words, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)
        output = process.communicate(timeout=120)[0]
        assert process.returncode == status, (words, process.returncode, output)
        assert not re.search("unwatched|internal_error|Traceback|Warning:", output), output
        return output


def check_help_and_mistakes(sidecar):
    commands = [line.split()[0] for line in sidecar.run("--help").partition("Commands:\n")[2].splitlines()]
    assert {"watch", "scan"} <= set(commands), commands
    for command in commands:
        assert f"Usage: sidecar {command}" in sidecar.run(command, "--help")
    assert "--nope" in sidecar.run("watch", "--nope", "true", status=2)
    assert "PATH" in sidecar.run("scan", status=2)
    assert "--linger" in sidecar.run("attach", "--linger", "soon", status=2)


def check_saved_runs(sidecar):
    sidecar.run("rules", "--test")
    # Long enough to be read in bulk, and saved as PowerShell would.
    lines = [f"step {step} loss {1 + 1 / step:.4f}" for step in range(1, 20_000)] + ["step 20000 loss nan"]
    (sidecar.folder / "train.log").write_text("\n".join(lines) + "\n", encoding="utf-16")
    cause = json.loads(sidecar.run("scan", "--json", "train.log", status=1))["root_cause"]
    assert (cause["kind"], cause["step"]) == ("nan_loss", 20_000), cause
    events = min(FIXTURES.rglob("*tfevents*"))
    report = json.loads(sidecar.start("scan", "--json", events, stdout=subprocess.PIPE).communicate()[0])
    assert report["progress"]["step"], report


def check_a_crash(sidecar):
    with Receiver() as webhook, Receiver() as chat:
        flags = ["--webhook", webhook.url, "--notify", f"json://{chat.address}", "--listen", "off"]
        sidecar.run("watch", *flags, "--", *TRAIN, "--fail", "crash", status=-11)
    assert "segfault" in str(webhook.bodies()) and "segfault" in str(chat.bodies())
    report = json.loads(sidecar.run("report", "--json", "--html", "run.html"))
    assert "call_native_kernel" in report["root_cause"]["summary"], report
    assert "<svg" in (sidecar.folder / "run.html").read_text()
    assert report["run_id"] in sidecar.run("runs")


def check_stacks_and_gpus(sidecar):
    """On an old driver, the job is the last of three processes on a GPU that its environment does not name."""
    driver, address = sidecar.folder / "driver", f"127.0.0.1:{free_port()}"
    environment = nvml.build(driver, old_driver=True) | {"CUDA_VISIBLE_DEVICES": "0"}
    job = ["sh", "-c", 'echo $$ > pid; exec "$@"', "sh", *TRAIN, "--fail", "stall"]
    sidecar.start("watch", "--listen", address, "--stall-after", "2", "--", *job, env=environment)
    pid = until(lambda: (sidecar.folder / "pid").read_text().strip())
    nvml.answer(driver, 1, pids=f"{os.getpid()} {os.getppid()} {pid}")
    until(lambda: 'sidecar_gpu_power_watts{gpu="1"' in get(f"http://{address}/metrics"))
    until(lambda: "dataloader_stall" in str(json.loads(get(f"http://{address}/status"))["incidents"]))
    status = get(f"http://{address}/status")
    assert "train.py:" in status and "internal_error" not in status, status


def main(words):
    pins = list(oldest_versions()) if "--oldest" in words else []
    requirement = next((word for word in words if word != "--oldest"), None)
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as name:
        installed = install(Path(name), requirement, pins)
        sidecar = Installed(Path(name))
        try:
            for check in (check_help_and_mistakes, check_saved_runs, check_a_crash, check_stacks_and_gpus):
                check(sidecar)
        finally:
            sidecar.lab.close()
    print(f"{installed} works outside the checkout, with {', '.join(pins) or 'the newest dependencies'}.")


if __name__ == "__main__":
    main(sys.argv[1:])
