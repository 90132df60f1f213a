import os
import subprocess
import sys

PACK = """
silence = ["shell.killed"]
[[rule]]
id = "acme.licence"
kind = "exception"
pattern = 'licence expired'
summary = "The licence expired."
advice = "Renew it."
matches = ["the licence expired today"]
ignores = ["licence valid"]
"""


def rules(tmp_path, pack, *options):
    (tmp_path / "mine.toml").write_text(pack)
    environment = os.environ | {"SIDECAR_RULES": str(tmp_path / "mine.toml")}
    command = [sys.executable, "-m", "sidecar", "rules", *options]
    return subprocess.run(command, env=environment, capture_output=True, text=True)


def test_the_rules_in_force_are_listed(tmp_path):
    listed = rules(tmp_path, PACK).stdout
    assert "acme.licence" in listed and "cuda.out-of-memory" in listed and "shell.killed" not in listed


def test_rules_that_agree_with_their_samples_pass(tmp_path):
    assert rules(tmp_path, PACK, "--test").returncode == 0


def test_a_wrong_sample_is_named(tmp_path):
    done = rules(tmp_path, PACK.replace("licence valid", "no licence expired"), "--test")
    assert done.returncode == 1
    assert "mine.toml: rule 'acme.licence': it matches 'no licence expired'" in done.stderr


def test_a_broken_pack_is_refused_without_a_traceback(tmp_path):
    done = rules(tmp_path, PACK.replace("'licence expired'", "'licence ('"), "--test")
    assert done.returncode == 2
    assert "acme.licence" in done.stderr and "Traceback" not in done.stderr


def test_a_pack_that_is_nested_too_deeply_is_refused_by_name(tmp_path):
    done = rules(tmp_path, "silence = " + "[" * 5000 + "]" * 5000)
    assert done.returncode == 2 and "mine.toml: not a valid rule pack: it is nested too deeply" in done.stderr


def test_a_link_that_leads_to_itself_is_refused_by_name(lab):
    (lab.folder / "loop.toml").symlink_to("loop.toml")
    done = lab.sidecar("rules", "--rules", "loop.toml")
    assert done.returncode == 2 and "loop.toml: cannot read the rule pack" in done.stderr
