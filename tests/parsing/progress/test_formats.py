import re
from pathlib import Path

import pytest

from sidecar.model import Kind
from sidecar.parsing.progress.formats import progress_sample_failures
from sidecar.rules.packs import load_rules
from tests.replay import scan

TEXT = (Path(__file__).parents[2] / "fixtures/progress/formats.txt").read_text(encoding="utf-8")
CASES = [
    pytest.param(lines, values.split(), id=name)
    for name, values, lines in re.findall(r"(?ms)^== ([^:]+): ([^\n]+)\n(.*?)(?=^== |\Z)", TEXT)
]
ABOUT_NUMBERS = {Kind.NAN_LOSS, Kind.NAN_GRADIENT, Kind.LOSS_SPIKE}


def value_of(text):
    return None if text == "-" else text if text in ("nan", "inf") else float(text)


@pytest.mark.parametrize(("lines", "expected"), CASES)
def test_the_last_training_values_are_read_and_only_a_training_nan_alarms(lines, expected):
    report = scan(lines)
    progress = report.progress
    assert [progress.step, progress.total_steps, progress.epoch, progress.loss] == list(map(value_of, expected))
    kinds = {incident.kind for incident in report.incidents} & ABOUT_NUMBERS
    assert kinds == ({Kind.NAN_LOSS} if expected[-1] in ("nan", "inf") else set())


def test_the_built_in_progress_rules_agree_with_their_samples():
    rules = load_rules()
    assert list(progress_sample_failures(rules)) == []
    assert len({rule.id for rule in rules.built_in_progress_rules}) == len(rules.built_in_progress_rules) > 50
