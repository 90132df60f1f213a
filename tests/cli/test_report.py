import json

from sidecar import __version__


def test_recorded_runs_are_listed_and_shown_by_name_id_or_recency(lab):
    first = lab.watch(["echo", "step 3 loss nan"], "--name", "<b>first").finish()
    second = lab.watch(["true"], "--name", "second").finish()

    rows = lab.sidecar("runs").stdout.splitlines()[1:]
    assert [row.split()[1:5] for row in rows] == [
        ["second", "exited", "unknown", "-"],
        ["<b>first", "exited", "failed", "nan_loss"],
    ]
    assert json.loads(lab.sidecar("runs", "--json").stdout) == [second, first]
    assert json.loads(lab.sidecar("report", "--json").stdout) == second
    for wanted in ("<b>first", first["run_id"], first["run_id"][-4:]):
        assert json.loads(lab.sidecar("report", wanted, "--json").stdout) == first
    assert "What to do" in lab.sidecar("report", "<b>first", "--html", "run.html").stdout
    assert "&lt;b&gt;first" in (lab.folder / "run.html").read_text()

    unknown = lab.sidecar("report", "third")
    assert unknown.returncode == 2
    assert "'third'" in unknown.stderr


def test_runs_of_one_script_are_told_apart_and_filtered_and_no_secret_is_kept(lab):
    (lab.folder / "train.sh").write_text('echo "step 1 loss $2"')
    first, second = (
        lab.watch(["sh", "train.sh", "--loss", loss, "--password", f"hunter2-{loss}"]).finish() for loss in ("nan", "1")
    )
    assert first["run"] == second["run"] == "train.sh" and first["working_dir"] == str(lab.folder)
    [row] = lab.sidecar("runs", "--status", "failed", "--status", "running").stdout.splitlines()[1:]
    assert "  train.sh --loss nan  " in row and row.endswith(lab.folder.name)
    for name, report in (("train.sh --loss nan", first), ("train.sh", second)):
        assert json.loads(lab.sidecar("report", name, "--json").stdout) == report
    records = list(lab.folder.rglob("events.jsonl"))
    assert len(records) == 2 and not any("hunter2" in record.read_text() for record in records)


def test_with_no_runs_both_commands_say_so(lab):
    assert "No run is recorded" in lab.sidecar("runs").stdout
    assert "No run is recorded" in lab.sidecar("report").stderr


def test_version_and_shell_completion(lab):
    assert lab.sidecar("--version").stdout == f"sidecar {__version__}\n"
    asking = {"_SIDECAR_COMPLETE": "complete_bash", "COMP_WORDS": "sidecar watch --stal", "COMP_CWORD": "2"}
    assert lab.sidecar(env=asking).stdout.split() == ["--stall-after"]
