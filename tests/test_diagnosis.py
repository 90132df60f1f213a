import json
import re
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from sidecar.incidents.causes import diagnose
from sidecar.model import Incident, Kind, Role, Severity
from tests.replay import scan

FIXTURES = Path(__file__).parent / "fixtures"


def cases(name):
    """A line that starts with `@20 ` stands for twenty of them."""
    text = re.sub(r"(?m)^@(\d+) (.*\n)", lambda m: m[2] * int(m[1]), (FIXTURES / "diagnosis" / name).read_text("utf-8"))
    parts = re.split(r"(?m)^=== (\w+): (.*)\n", text)[1:]
    return [pytest.param(kind, log, id=title) for kind, title, log in zip(*[iter(parts)] * 3, strict=True)]


FAILED, HEALTHY = cases("failed.txt"), cases("healthy.txt")


@pytest.mark.parametrize(("kind", "log"), FAILED)
def test_the_root_cause_is_named(kind, log):
    report = scan(log)
    assert report.root_cause and report.root_cause.kind == kind, report.incidents


@pytest.mark.parametrize(("kind", "log"), HEALTHY)
def test_a_healthy_run_that_looks_alarming_does_not_fail(kind, log):
    assert scan(log).root_cause is None


@pytest.mark.parametrize("prefix", ["[default0]:", " 3: ", "(RayTrainWorker pid=61) ", "node-7: "])
def test_a_launchers_prefix_changes_no_verdict(prefix):
    wrong = []
    for case in FAILED + HEALTHY:
        kind, log = case.values
        cause = scan("".join(prefix + line for line in log.splitlines(keepends=True))).root_cause
        wrong += [case.id] * ((cause.kind if cause else "healthy") != kind)
    assert wrong == []


@given(st.lists(st.sampled_from(FAILED + HEALTHY), min_size=1, max_size=3), st.lists(st.floats(0, 1), max_size=12))
def test_the_report_does_not_depend_on_where_chunks_are_cut(chosen, fractions):
    data = "".join(case.values[1] for case in chosen).encode()
    cuts = [0, *sorted(int(fraction * len(data)) for fraction in fractions), len(data)]
    assert scan(*(data[cuts[i] : cuts[i + 1]] for i in range(len(cuts) - 1))).incidents == scan(data).incidents


@pytest.mark.parametrize("name", sorted(json.loads((FIXTURES / "core/expected.json").read_text())))
def test_text_pasted_from_a_web_page_gets_the_same_diagnosis(name):
    text = (FIXTURES / "core" / name).read_text("utf-8")
    whole, pasted = scan(text), scan(" ".join(text.replace("`", "").split()))
    assert pasted.root_cause.kind == whole.root_cause.kind
    for before in whole.incidents:
        if before.kind in (Kind.DEVICE_ASSERT, Kind.SEGFAULT, Kind.CUDA_ERROR):
            assert (before.summary, before.count) in [(after.summary, after.count) for after in pasted.incidents]


def incidents(*specs):
    return [
        Incident(id=number, kind=kind, summary="", advice="", **{"severity": Severity.CRITICAL} | fields)
        for number, (kind, fields) in enumerate(specs, 1)
    ]


def test_each_consequence_points_to_its_most_direct_cause():
    root, linked = diagnose(incidents((Kind.CUDA_ERROR, {}), (Kind.DEVICE_ASSERT, {}), (Kind.NAN_LOSS, {})))
    assert (root.kind, [incident.caused_by for incident in linked]) == (Kind.NAN_LOSS, [2, 3, None])


@pytest.mark.parametrize("past", [{"resolved": True}, {"severity": Severity.WARNING}])
def test_what_the_job_got_over_explains_nothing(past):
    root, linked = diagnose(incidents((Kind.NAN_LOSS, past), (Kind.DEVICE_ASSERT, {})))
    assert (root.kind, [incident.caused_by for incident in linked]) == (Kind.DEVICE_ASSERT, [None, None])


def test_unrelated_failures_are_not_linked():
    _, linked = diagnose(incidents((Kind.NAN_LOSS, {}), (Kind.DISK_FULL, {})))
    assert [incident.caused_by for incident in linked] == [None, None]


def test_a_hang_causes_a_later_timeout_but_follows_from_an_earlier_error():
    hang, lost = (Kind.HANG, {}), (Kind.COLLECTIVE_FAILURE, {"role": Role.CONSEQUENCE})
    assert diagnose(incidents(hang, lost))[0].kind is Kind.HANG
    assert diagnose(incidents(lost, hang))[0].kind is Kind.COLLECTIVE_FAILURE


def test_warnings_alone_have_no_root_cause():
    assert diagnose(incidents((Kind.LOSS_SPIKE, {"severity": Severity.WARNING})))[0] is None


CAUGHT = 'Traceback (most recent call last):\n  File "a.py", line 4, in score\nValueError: two symbols\n'


@pytest.mark.parametrize(
    ("last_loss", "then", "kind"),
    [
        ("inf", "2026-01-05 10:00:09 | ERROR | if you want to avoid this, do so\n" + CAUGHT, Kind.NAN_LOSS),
        ("0.3", "", None),
    ],
)
def test_pasted_steps_and_errors_keep_their_order(last_loss, then, kind):
    losses = ["0.9", "0.8", "0.7", "0.6", last_loss]
    steps = "".join(f"2026-01-05 10:00:0{n} | INFO | iter: {n}/36, total_loss: {x}\n" for n, x in enumerate(losses, 1))
    cause = scan(" ".join((CAUGHT + steps + then).split())).root_cause
    assert (cause and cause.kind) == kind
