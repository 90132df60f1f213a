"""What the job's Python notices of our `sitecustomize`: line buffering, and nothing else."""

import os
import shutil
import sys
import venv

import pytest

from sidecar.relay.job import HOOK_FOLDER
from tests.relay.rig import relay, run

# OTHER_PYTHONS may name more interpreters, separated by colons: any from 2.7 on.
PYTHONS = [sys.executable, *filter(None, os.environ.get("OTHER_PYTHONS", "").split(":"))]
SHOW = "import sys; print((sys.path, sorted(sys.modules), getattr(sys, 'marks', None), sys.stdout.encoding))"


@pytest.mark.parametrize("python", PYTHONS)
@pytest.mark.parametrize("flags", [[], ["-I"], ["-S"], ["-E"], ["-u"]], ids=str)
def test_the_job_sees_its_own_path_and_modules(lab, python, flags):
    (lab.folder / "sitecustomize.py").write_text("import sys; sys.marks = [__name__, __file__.rstrip('c')]")
    (lab.folder / "usercustomize.py").write_text("import sys; sys.marks.append(__name__)")
    env = {"PYTHONPATH": f"{lab.folder}::/nowhere", "PYTHONFAULTHANDLER": "1"}
    command = [python, *flags, "-c", SHOW.replace("sys.path", "sys.path[-3:]") if flags == ["-S"] else SHOW]
    assert run(lab, relay(command), env=env) == run(lab, command, env=env)


@pytest.mark.parametrize("python", PYTHONS)
@pytest.mark.parametrize("own", [None, "1 / 0", "import missing"])
def test_a_missing_or_broken_sitecustomize_is_what_it_was(lab, python, own):
    env = {"PYTHONPATH": str(lab.folder) if own else "/nowhere", "PYTHONFAULTHANDLER": "1"}
    (lab.folder / "sitecustomize.py").write_text(own or "")
    command = ["sh", "-c", 'exec "$@" 2>&1', "sh", python, "-c", SHOW]
    assert run(lab, relay(command), env=env)[:2] == run(lab, command, env=env)[:2]


def test_a_grandchild_in_another_environment_keeps_its_last_line_under_a_second_watch(lab):
    venv.create(lab.folder / "env", symlinks=True)
    crash = ["sh", "-c", "env/bin/python -c \"import os; print('last'); os._exit(3)\""]
    assert run(lab, relay(relay(crash))) == (3, b"last\n", b"")


@pytest.mark.parametrize("python", ["PYTHONPATH=. env/bin/python", "env/bin/python -I"])
def test_where_the_tool_is_installed_the_last_line_is_kept_without_pythonpath(lab, python):
    venv.create(lab.folder / "env", symlinks=True)
    shutil.copy(f"{HOOK_FOLDER}/training_sidecar.pth", next(lab.folder.glob("env/lib/*/site-packages")))
    crash = ["sh", "-c", f"{python} -c \"import os; print('last'); os._exit(3)\""]
    assert run(lab, relay(crash)) == (3, b"last\n", b"")
    assert run(lab, relay(crash, set_env=False)) == run(lab, crash) == (3, b"", b"")


def test_a_script_that_extends_an_unset_pythonpath_can_still_import_from_the_working_folder(lab):
    (lab.folder / "model.py").write_text("print('found')")
    (lab.folder / "tools").mkdir()
    (lab.folder / "tools/train.py").write_text("import model")
    command = ["sh", "-c", f"PYTHONPATH=$PYTHONPATH:/x {sys.executable} tools/train.py"]
    assert run(lab, relay(command), env={"PYTHONPATH": ""}) == (0, b"found\n", b"")


def test_fsync_still_fails_where_it_would_have(lab):
    code, _, err = run(lab, ["sh", "-c", '"$@" >> log', "sh", *relay([sys.executable, "-c", "import os; os.fsync(2)"])])
    assert code == 1 and b"Invalid argument" in err
