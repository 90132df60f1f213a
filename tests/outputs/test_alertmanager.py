import time
from datetime import UTC, datetime, timedelta

import pytest

from sidecar.incidents.announcer import SETTLE_SECONDS
from sidecar.model import Kind
from sidecar.outputs.alertmanager import RESEND_SECONDS, Alertmanager
from tests.live import until
from tests.outputs.story import Story, failure, moment, resolved, warning
from tests.receivers import RealAlertmanager


@pytest.fixture
def real(lab, receiver):
    return RealAlertmanager(lab, receiver)


def node(real, behind=100, **fields):
    """Its clock starts in the past, so that it does not overtake Alertmanager's."""
    return Story(Alertmanager(real.url), now=time.time() - behind, **fields)


def names(real, story):
    until(lambda: not story.output.pending())
    return sorted(alert["labels"]["alertname"] for alert in real.alerts())


def test_a_failure_fires_with_its_verdict_and_a_recovery_resolves_it(real):
    story = node(real, labels={"team": "vision"})
    story.show(failure(), seconds=3)
    [alert] = until(real.alerts)
    assert alert["labels"] == {
        "alertname": "TrainingNanLoss",
        "severity": "critical",
        "kind": "nan_loss",
        "run": "resnet-7",
        "run_id": "20270115-080000-3fa2",
        "host": "node-3",
        "team": "vision",
    }
    notes = alert["annotations"]
    assert (notes["summary"], notes["step"]) == ("The loss became NaN at step 11.", "11")
    assert "step 11 loss nan" in notes["evidence"] and notes["runbook"] == "docs/incidents.md#nan_loss"
    story.show(resolved(failure()))
    assert names(real, story) == []


@pytest.mark.parametrize(
    ("state", "left"), [("exited", ["TrainingNanLoss"]), ("unknown", ["TrainingNanLoss", "TrainingWarning"])]
)
def test_our_exit_resolves_nothing_but_the_jobs_end_ends_its_warnings(real, state, left):
    story = node(real)
    story.show(warning(), seconds=10)
    assert names(real, story) == ["TrainingWarning"]
    story.end(warning(), failure(id=2), state=state)
    assert names(real, story) == left
    assert all(datetime.fromisoformat(a["endsAt"]) > datetime.now(UTC) + timedelta(hours=3) for a in real.alerts())


def test_a_warning_gives_way_to_the_failure_that_it_became(real):
    story = node(real)
    story.show(warning(), seconds=10)
    story.show(failure(Kind.DISK_FULL), seconds=3)
    assert names(real, story) == ["TrainingDiskFull"]


def test_the_shipped_routes_page_once_for_a_fault_that_three_nodes_report(real, receiver):
    for host, kind in (("a", Kind.COLLECTIVE_FAILURE), ("b", Kind.SEGFAULT), ("c", Kind.HANG)):
        node(real, behind=0, host=host).end(failure(kind, first_seen=moment(time.time() - 600)))
    until(lambda: len(real.alerts()) == 3)
    # Another job's hang takes the same slow route, so its page shows that the wait is over.
    node(real, behind=0, run="other", host="d").end(failure(Kind.HANG))
    until(lambda: len(receiver.accepted) >= 2)
    pages = [[(a["labels"]["host"], a["labels"]["kind"]) for a in body["alerts"]] for body in receiver.bodies()]
    assert pages == [[("b", "segfault")], [("d", "hang")]]


def test_what_is_open_is_sent_again_and_again(receiver):
    story = Story(Alertmanager(f"{receiver.url}/prefix/api/v2/alerts/"))
    story.show(failure(), seconds=SETTLE_SECONDS + RESEND_SECONDS - 1)
    until(lambda: not story.output.pending())
    story.show(failure(), seconds=1)
    until(lambda: not story.output.pending())
    [first], [second] = receiver.bodies()
    assert first["labels"] == second["labels"] and second["endsAt"] > first["endsAt"]
    assert {request.path for request in receiver.requests} == {"/prefix/api/v2/alerts"}


def test_a_healthy_run_and_a_ctrl_c_send_nothing(receiver):
    story = Story(Alertmanager(receiver.url))
    story.show(seconds=100)
    story.end(failure(Kind.TERMINATED))
    assert not story.output.pending() and not receiver.requests
