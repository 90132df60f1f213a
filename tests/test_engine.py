from itertools import pairwise

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from sidecar.detectors import registry
from sidecar.detectors.loss_spike import LossSpikeDetector
from sidecar.incidents.store import MAX_INCIDENTS, IncidentStore
from sidecar.model import Incident, Kind, Severity
from sidecar.observations import LogChunk, LogGap
from sidecar.observations.hardware import OomKills
from sidecar.parsing.errors.reader import FailureReader
from tests.live import FIXTURES
from tests.replay import Replay, scan

LOGS = sorted(FIXTURES.glob("core/*.log")) + sorted(FIXTURES.glob("recorded/*.log"))


def codes(report):
    return {spot.code: spot.message for spot in report.blind_spots}


@pytest.mark.parametrize("path", LOGS, ids=lambda path: path.name)
@settings(max_examples=15)
@given(data=st.data())
def test_cutting_a_log_anywhere_gives_the_same_report(path, data):
    log = path.read_bytes()
    cuts = [0, *sorted(data.draw(st.lists(st.integers(0, len(log)), min_size=1, max_size=40))), len(log)]
    report = scan(*(log[start:end] for start, end in pairwise(cuts)))
    assert report == scan(log)
    assert "internal_error" not in codes(report)


@pytest.mark.parametrize("path", sorted(FIXTURES.glob("core/*.log")), ids=lambda path: path.name)
def test_a_log_that_arrives_byte_by_byte_gives_the_same_report(path):
    log = path.read_bytes()
    assert scan(*(log[at : at + 1] for at in range(len(log)))) == scan(log)


@pytest.mark.parametrize(("part", "method"), [(LossSpikeDetector, "observe"), (FailureReader, "read")])
def test_a_part_that_raises_is_reported_and_the_others_go_on(monkeypatch, part, method):
    monkeypatch.setattr(part, method, lambda *_: 1 / 0)
    report = scan(*(f"step {step} loss 0.5\n" for step in range(300)), "step 300 loss nan\n")
    assert report.root_cause.kind == "nan_loss"
    assert f"{part.__name__} raised ZeroDivisionError" in codes(report)["internal_error"]


def test_a_bar_that_shows_nan_is_read_before_its_next_redraw():
    replay = Replay()
    replay.print("\rtrain:  10%|█  | 1/10 [01:00<09:00, 60.0s/it, loss=0.5]", end="")
    replay.print("\rtrain:  20%|██ | 2/10 [02:00<08:00, 60.0s/it, loss=nan]", end="")
    replay.wait(1)
    assert replay.report.root_cause.kind == "nan_loss"


def test_a_gap_is_admitted_and_does_not_glue_two_lines_into_a_nan():
    replay = Replay()
    replay.print("step 1 loss 0.5\nstep 2 loss ", end="")
    replay.observe(LogGap(source="output", dropped_bytes=5000))
    replay.print("nan iterations: 0")
    assert replay.report.incidents == ()
    assert "5,000 bytes" in codes(replay.report)["output_dropped"]


def test_an_exit_that_no_rule_explains_shows_the_last_lines():
    replay = Replay()
    replay.print("\n".join(f"line {number}" for number in range(1, 10)))
    replay.print("no such profile: large\n", source="stderr")
    evidence = [(line.source, line.line, line.text) for line in replay.exit(3).root_cause.evidence]
    assert evidence[-2:] == [("stdout", 9, "line 9"), ("stderr", 1, "no such profile: large")]


def test_a_vanished_job_is_not_healthy_without_remark():
    assert "unknown reason" in codes(Replay().exit(None))["exit_status_unknown"]


def test_endless_warnings_are_capped_and_do_not_push_out_the_failure():
    replay = Replay()
    replay.print("step 1 loss nan")
    for index in range(3 * MAX_INCIDENTS):
        warning = Incident(kind=Kind.EXCEPTION, severity=Severity.WARNING, summary="", advice="")
        IncidentStore(replay.engine.table).put(f"error:{index}", warning)
    assert len(replay.report.incidents) == MAX_INCIDENTS
    assert replay.report.root_cause.kind == "nan_loss"
    assert "incidents_dropped" in codes(replay.report)


def test_a_restored_engine_keeps_its_incident_and_can_resolve_it():
    first, second = Replay(), Replay()
    first.print("step 1 loss 0.5\nstep 2 loss nan")
    second.engine.restore(first.report, 2, first.engine.history())
    second.print("step 3 loss nan")
    assert [(incident.id, incident.step) for incident in second.report.incidents] == [(1, 2)]
    for step in range(4, 30):
        second.print(f"step {step} loss 0.5")
    assert second.report.status == "degraded"
    assert second.engine.snapshot().steps_total == 29


@pytest.mark.parametrize("path", LOGS, ids=lambda path: path.name)
def test_the_order_of_the_detectors_changes_no_verdict(monkeypatch, path):
    def verdict():
        replay = Replay()
        replay.observe(LogChunk(source="output", data=path.read_bytes()), OomKills(in_cgroup=1, on_host=1))
        report = replay.exit(137, "SIGKILL")
        return report.root_cause.key, {(i.key, i.role, i.severity, i.resolved, i.summary) for i in report.incidents}

    expected = verdict()
    monkeypatch.setattr(registry, "DETECTORS", registry.DETECTORS[::-1])
    assert verdict() == expected
