"""What a monitor's successor sends, and Retry-After, for each kind of receiver."""

import email.utils
import os
import signal
import threading
import time
from types import SimpleNamespace

import pytest

from sidecar.outputs import outbox, retry
from sidecar.outputs.alertmanager import Alertmanager
from sidecar.outputs.notify import Notifier
from sidecar.outputs.webhook import Webhook
from tests.live import free_port, stepping, until
from tests.outputs.story import Story, failure, resolved
from tests.receivers import RealAlertmanager

OUTPUTS = {
    "webhook": lambda address, path: Webhook(f"http://{address}", path),
    "notify": lambda address, path: Notifier(f"json://{address}", path),
    "alertmanager": lambda address, path: Alertmanager(f"http://{address}", path),
}


@pytest.fixture
def monitor(tmp_path, monkeypatch):
    """Makes each monitor's output in turn. One whose address is None reaches nobody, like one that was killed."""
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    monkeypatch.setattr(retry, "FIRST_RETRY_SECONDS", 3600)

    def start(kind, address, *inherited):
        output = OUTPUTS[kind](address or f"127.0.0.1:{free_port()}", tmp_path / "runs/id/outbox.json")
        return Story(output, inherited=inherited, now=time.time() - 100)

    return start


def saved(story):
    until(lambda: not story.output._outbox.pending())


def delivered(story):
    until(lambda: not story.output.pending())


def events(receiver):
    names = {"failure": "opened", "success": "resolved"}
    return [body.get("event") or names[body["type"]] for body in receiver.bodies()]


@pytest.mark.parametrize("kind", ["webhook", "notify"])
def test_what_was_waiting_is_sent_once_and_in_order_however_many_monitors_follow(monitor, receiver, kind):
    first = monitor(kind, None)
    first.show(failure(), seconds=5)
    first.show(resolved(failure()))
    saved(first)
    for _ in range(2):
        successor = monitor(kind, receiver.address, resolved(failure()))
        successor.show(resolved(failure()), seconds=10)
        delivered(successor)
    assert events(receiver) == ["opened", "resolved"]


@pytest.mark.parametrize("kind", ["webhook", "notify"])
def test_a_delivered_failure_is_not_repeated_but_its_recovery_is_sent(monitor, receiver, kind):
    for inherited in ((), (failure(),)):
        story = monitor(kind, receiver.address, *inherited)
        story.show(failure(), seconds=10)
        delivered(story)
    story.show(resolved(failure()))
    delivered(story)
    assert events(receiver) == ["opened", "resolved"]


def test_the_end_is_told_once_and_a_successor_repeats_the_idempotency_key(monitor, receiver):
    receiver.answers = [503]
    first = monitor("webhook", receiver.address)
    first.show(failure(), seconds=5)
    until(first.output.problem)
    saved(first)
    for _ in range(2):
        successor = monitor("webhook", receiver.address, failure())
        successor.end(failure())
        delivered(successor)
    assert events(receiver) == ["opened", "finished"]
    refused, accepted, _ = (request.headers["Idempotency-Key"] for request in receiver.requests)
    assert refused == accepted


def test_alertmanager_gets_a_failure_and_a_recovery_that_were_waiting(monitor, lab, receiver):
    real = RealAlertmanager(lab, receiver)
    first = monitor("alertmanager", None)
    first.show(failure(), seconds=5)
    saved(first)
    delivered(monitor("alertmanager", real.address, failure()))
    assert [alert["labels"]["kind"] for alert in real.alerts()] == ["nan_loss"]

    third = monitor("alertmanager", None, failure())
    third.now = time.time()
    third.show(resolved(failure()))
    saved(third)
    delivered(monitor("alertmanager", real.address, resolved(failure())))
    assert real.alerts() == []


def test_a_damaged_outbox_costs_a_repeat_and_loses_no_failure(monitor, receiver, tmp_path):
    (tmp_path / "runs/id").mkdir(parents=True)
    (tmp_path / "runs/id/outbox.json").write_text('{"announcer": {"wai')
    story = monitor("webhook", receiver.address, failure())
    story.show(failure(), seconds=5)
    delivered(story)
    assert events(receiver) == ["opened"]


def test_a_disk_that_hangs_delays_no_message(monitor, receiver, monkeypatch):
    release = threading.Event()
    monkeypatch.setattr(outbox, "replace_file", lambda *_: release.wait())
    monitor("webhook", receiver.address).end(failure())
    assert until(lambda: events(receiver) == ["opened", "finished"])
    release.set()


@pytest.mark.parametrize("as_date", [False, True])
@pytest.mark.parametrize("kind", OUTPUTS)
def test_retry_after_is_honoured(monitor, receiver, monkeypatch, kind, as_date):
    waits = []
    monkeypatch.setattr(retry, "FIRST_RETRY_SECONDS", 0.5)
    monkeypatch.setattr(retry, "time", SimpleNamespace(sleep=waits.append))
    receiver.answers = [429]
    receiver.retry_after = email.utils.formatdate(time.time() + 600, usegmt=True) if as_date else "600"
    story = monitor(kind, receiver.address)
    story.show(failure(), seconds=3)
    delivered(story)
    assert waits == [pytest.approx(600, abs=60)] and len(receiver.accepted) == 1


def test_a_real_successor_sends_what_a_killed_monitor_could_not(lab, receiver):
    receiver.status = 503
    watched = lab.watch(stepping(3, "print('step 4 loss nan'); gate('go')"), "--webhook", receiver.url)
    until(lambda: receiver.requests)
    port = int(watched.address.rpartition(":")[2])
    [serving] = [p for p in lab.processes() if any(c.laddr.port == port for c in p.net_connections())]
    os.kill(serving.pid, signal.SIGKILL)
    receiver.status = 200
    until(lambda: receiver.accepted)
    (lab.folder / "go").touch()
    assert watched.finish()["root_cause"]["kind"] == "nan_loss"
    assert events(receiver) == ["opened", "finished"]
