import re

import pytest

from sidecar.model import UserError
from sidecar.settings import OPTIONS, flag_of, load_settings
from tests.live import ROOT

NO_FILES = {"XDG_CONFIG_HOME": "/dev/null/none", "SIDECAR_SITE_CONFIG": "/dev/null/none"}


@pytest.fixture
def load(tmp_path):
    def load(config=None, environment=None, **flags):
        if config is not None:
            (tmp_path / "sidecar.toml").write_text(config, encoding="utf-8")
        path = None if config is None else str(tmp_path / "sidecar.toml")
        return load_settings(dict.fromkeys(OPTIONS) | flags, path, NO_FILES | (environment or {}))

    return load


def test_a_flag_beats_a_variable_which_beats_the_file(load):
    settings = load(
        'name = "file"\nlinger = 1\nstall-after = 1', {"SIDECAR_NAME": "env", "SIDECAR_LINGER": "2"}, name="flag"
    )
    assert (settings.name, settings.linger, settings.stall_after) == ("flag", 2, 1)


def test_the_named_file_beats_the_users_which_beats_the_sites(load, tmp_path):
    (tmp_path / "site.toml").write_text('linger = 1\nstop_grace = 1\nstall_after = 1\nlabel = {site = "a"}')
    (tmp_path / ".config/sidecar").mkdir(parents=True)
    (tmp_path / ".config/sidecar/config.toml").write_text('linger = 2\nstop_grace = 2\nlabel = {team = "b"}')
    site = {"SIDECAR_SITE_CONFIG": str(tmp_path / "site.toml")}
    for user in ({"XDG_CONFIG_HOME": str(tmp_path / ".config")}, {"XDG_CONFIG_HOME": "", "HOME": str(tmp_path)}):
        settings = load("linger = 3", site | user)
        assert (settings.linger, settings.stop_grace, settings.stall_after) == (3, 2, 1)
        assert dict(settings.label) == {"site": "a", "team": "b"}


def test_labels_add_up_key_by_key(load):
    settings = load('[label]\nteam = "a"\nseed = 1', {"SIDECAR_LABEL": "pod=p,note=x, y"}, label=["team=b"])
    assert dict(settings.label) == {"team": "b", "seed": "1", "pod": "p", "note": "x, y"}


def test_lists_may_be_written_in_each_places_own_way(load):
    environment = {"SIDECAR_NOTIFY": "mailto://u@h?to=a,b json://h", "SIDECAR_LOG": "a.log,b c.log"}
    settings = load('metrics = "m.csv"\nrules = ["x", "y"]', environment, stop_on=["hang,nan_loss", "segfault"])
    assert settings.notify == ("mailto://u@h?to=a,b", "json://h")
    assert (settings.log, settings.metrics, settings.rules) == (("a.log", "b c.log"), ("m.csv",), ("x", "y"))
    assert settings.stop_on == ("hang", "nan_loss", "segfault")


def test_a_variable_can_switch_off_what_the_file_switched_on(load):
    assert not load("\ufeffpty = true", {"SIDECAR_PTY": "0"}).pty


def test_variables_that_kubernetes_injects_are_ignored(load):
    assert load(environment={"SIDECAR_PORT": "tcp://10.0.0.1:9743", "SIDECAR_NAME": ""}) == load()


@pytest.mark.parametrize(
    ("given", "said"),
    [
        ({"stall_after": "soon"}, "--stall-after: 'soon' is not a number"),
        ({"stall_after": "0"}, "more than 0"),
        ({"linger": "nan"}, "--linger: 'nan'"),
        ({"listen": "9743"}, "--listen: '9743' is neither"),
        ({"listen": "localhost:70000"}, "--listen"),
        ({"listen": "é" * 70 + ":1"}, "no valid host name"),
        ({"stop_on": ["hang,nan"]}, "'nan' is not one of nan_loss"),
        ({"stop_on": ["slowdown"]}, "only ever a warning"),
        ({"label": ["run=x"]}, "'run' is reserved"),
        ({"label": ["my-key=x"]}, "KEY=VALUE"),
        ({"report": "/dev/null/report.json"}, "--report: /dev/null is not a folder"),
        ({"environment": {"SIDECAR_STACKS": "yes"}}, "SIDECAR_STACKS: 'yes' is not one of off"),
        ({"config": "stal_after = 3"}, "Unknown key 'stal_after' in .* Did you mean stall_after"),
        ({"config": "linger = true"}, "linger in .*: expected SECONDS, not a bool"),
        ({"config": "linger = "}, "is not TOML"),
        ({"config": "log = " + "[" * 5000 + "]" * 5000}, "nested too deeply"),
        ({"config": 'report = "a\\u0000b"'}, "report in .*: it holds a null character"),
        ({"config": "[label.team]\nname = 1"}, "'team' is a table"),
        ({"config": "".join(f"key{i} = 1\n" for i in range(500))}, "And 490 more"),
    ],
)
def test_a_wrong_value_is_refused_by_name(load, given, said):
    with pytest.raises(UserError, match=said):
        load(**given)


def test_a_wrong_url_is_not_repeated_because_it_may_hold_a_token(load):
    with pytest.raises(UserError, match="--webhook") as refusal:
        load(webhook=["htps://example.org/s3cr3t"])
    assert "s3cr3t" not in str(refusal.value)


def test_the_manual_lists_every_setting():
    listed = set(re.findall(r"^\| `(--[a-z-]+)", (ROOT / "docs/configuration.md").read_text(), re.MULTILINE))
    assert listed == set(map(flag_of, OPTIONS))
