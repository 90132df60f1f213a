"""What holds for every command: its output, its locale, and a tool that cannot start."""

import json
import os
import signal
import subprocess
import sys

import pytest

from tests.live import SIDECAR, python

ASCII = {"LC_ALL": "C", "PYTHONCOERCECLOCALE": "0", "PYTHONUTF8": "0"}


def run(lab, words, **options):
    process = lab.start([*SIDECAR, *words], stderr=subprocess.PIPE, text=True, **options)
    errors = process.communicate()[1]
    return process.returncode, errors


@pytest.fixture
def closed_pipe():
    read_end, write_end = os.pipe()
    os.close(read_end)
    yield write_end
    os.close(write_end)


@pytest.mark.parametrize("line", ["runs", "runs --json", "rules", "--version", "watch --help"])
def test_a_reader_that_has_left_ends_a_command_as_it_ends_cat(lab, closed_pipe, line):
    assert run(lab, line.split(), stdout=closed_pipe) == (-signal.SIGPIPE, "")


def test_a_scan_whose_reader_has_left_writes_its_page_and_claims_no_failure(lab, closed_pipe):
    (lab.folder / "log").write_text("step 1 loss 1.0\n")
    assert run(lab, ["scan", "log", "--html", "run.html"], stdout=closed_pipe) == (-signal.SIGPIPE, "")
    assert (lab.folder / "run.html").exists()


def test_output_that_cannot_be_written_is_an_error_in_one_line(lab):
    with open("/dev/full", "w") as full:
        assert run(lab, ["runs"], stdout=full) == (2, "sidecar: Cannot write the output: No space left on device.\n")


def test_names_labels_and_paths_need_not_be_ascii_where_the_locale_is(lab):
    (lab.folder / "réglages.toml").write_text('report = "résumé.json"\nstate_dir = "états"\nlabel = {b = "Zürich"}')
    flags = ["--config", "réglages.toml", "--name", "模型", "--label", "a=équipe", "--listen", "off"]
    assert lab.sidecar("watch", *flags, "--", "echo", "step 1 loss 1", env=ASCII).returncode == 0
    report = json.loads((lab.folder / "résumé.json").read_text())
    assert (report["run"], report["labels"]["a"], report["labels"]["b"]) == ("模型", "équipe", "Zürich")
    shown = lab.sidecar("report", "模型", "--state-dir", "états", "--json", env=ASCII)
    assert json.loads(shown.stdout)["run_id"] == report["run_id"]


def test_the_process_that_waits_for_the_job_holds_none_of_our_libraries(lab):
    done = lab.sidecar("watch", "--listen", "off", "--notify", "json://127.0.0.1:1", "sh", "-c", "cat /proc/$PPID/maps")
    assert "[stack]" in done.stdout and "site-packages" not in done.stdout


def broken(module, fault):
    """The command, where importing one module goes wrong."""
    return python(
        "import os, sys\n"
        "class Finder:\n"
        "    def find_spec(name, *_):\n"
        f"        if name == {module!r}: {fault}\n"
        "sys.meta_path.insert(0, Finder)\n"
        "from sidecar.__main__ import main; main()"
    )


@pytest.mark.parametrize(
    ("module", "fault", "reason"),
    [
        ("msgspec", "raise ImportError('no msgspec')", "ImportError: no msgspec"),
        ("typer", "os.kill(os.getpid(), 9)", "a process of ours was killed"),
        ("sidecar.relay.main", "raise MemoryError", "MemoryError"),
    ],
)
def test_if_the_tool_cannot_start_the_job_runs_after_one_warning(lab, module, fault, reason):
    job = [sys.executable, "-c", "print('trained'); exit(3)"]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    process = lab.start([*broken(module, fault), "watch", "--name", "x", "--", *job], **pipes)
    warning = f"sidecar: warning: cannot start ({reason}). The job runs unwatched.\n"
    assert (*process.communicate(), process.returncode) == ("trained\n", warning, 3)


def test_a_job_waits_for_no_library_that_its_start_does_not_need(lab):
    words = ["watch", "--listen", "off", "--label", "a=b", "--pty", "--", "true"]
    command = [sys.executable, "-X", "importtime", "-m", "sidecar", *words]
    _, imports = lab.start(command, stderr=subprocess.PIPE, text=True).communicate()
    imported = {line.rpartition("|")[2].strip() for line in imports.splitlines()}
    assert "typer" in imported
    assert not imported & {"pydantic", "rich", "numpy", "hyperscan", "re2", "apprise", "sidecar.engine"}


def test_a_small_scan_loads_no_heavy_library(lab):
    command = [sys.executable, "-X", "importtime", "-m", "sidecar", "scan", "--json", "-"]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    _, imports = lab.start(command, **pipes, text=True).communicate("step 1 loss 0.5\n")
    imported = {line.rpartition("|")[2].strip() for line in imports.splitlines()}
    assert "sidecar.engine" in imported and not imported & {"pydantic", "rich", "numpy"}
