from sidecar.model import Kind, Severity
from tests.detectors.training import incidents
from tests.replay import Replay


def run(*totals, term="nan"):
    replay = Replay()
    for step, total in enumerate(totals, 1):
        replay.print(f"step {step * 10} loss {total} cls_loss 0.1 keypoint_loss {term}")
    return replay


def severities(replay):
    return [incident.severity for incident in incidents(replay, Kind.NAN_LOSS)]


def test_a_nan_term_beside_a_finite_total_is_named_at_once_in_a_warning():
    replay = run(1.5)
    assert severities(replay) == [Severity.WARNING]
    assert "keypoint_loss" in replay.report.incidents[0].summary


def test_a_run_whose_total_goes_on_falling_has_not_failed():
    assert run(1.5, 1.6, 1.3).finish().status == "degraded"


def test_a_run_that_ends_before_it_shows_any_learning_has_failed():
    assert run(1.5, 1.6).finish().root_cause.details["name"] == "keypoint_loss"


def test_the_warning_resolves_when_the_term_returns():
    replay = run(1.5)
    replay.print("step 20 loss 1.6 keypoint_loss 0.2")
    assert [incident.resolved for incident in replay.finish().incidents] == [True]


def test_when_the_total_follows_there_is_one_critical_incident():
    replay = run(1.5, 1.4, 1.3, "nan")
    assert severities(replay) == [Severity.CRITICAL] and "keypoint_loss" in replay.report.root_cause.summary


def test_the_term_does_not_keep_the_totals_incident_open():
    assert run(1.5, "nan", 1.4, 1.3, 1.2).finish().status == "degraded"


def test_with_no_total_any_term_is_critical():
    replay = Replay()
    replay.print("step 5 d_loss 0.5 g_loss nan")
    assert severities(replay) == [Severity.CRITICAL]
