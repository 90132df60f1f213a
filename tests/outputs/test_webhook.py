import base64
import socket

import pytest

from sidecar.outputs import endpoint, retry
from sidecar.outputs.webhook import Webhook
from tests.live import free_port, until
from tests.outputs.story import Story, failure, resolved


@pytest.fixture(autouse=True)
def quick_retries(monkeypatch):
    monkeypatch.setattr(retry, "FIRST_RETRY_SECONDS", 0.05)


def test_events_arrive_once_and_in_order_though_the_receiver_fails_at_first(receiver):
    receiver.answers = [503, 404]
    story = Story(Webhook(receiver.url))
    story.show(failure(), seconds=5)
    story.end(resolved(failure()))
    until(lambda: not story.output.pending())
    opened, recovered, finished = receiver.bodies()
    assert list(opened) == ["event", "run", "incident", "report"]
    assert (opened["event"], opened["run"], opened["incident"]["kind"]) == ("opened", "resnet-7", "nan_loss")
    assert (recovered["event"], recovered["incident"]["resolved"]) == ("resolved", True)
    assert (finished["event"], finished["incident"], finished["report"]["state"]) == ("finished", None, "exited")
    keys = [request.headers["Idempotency-Key"] for request in receiver.requests]
    assert len(set(keys[:3])) == 1 and len(set(keys)) == 3
    assert story.output.problem() is None


def test_a_failure_is_not_held_back_when_attach_ends_before_the_job(receiver):
    Story(Webhook(receiver.url)).end(failure(), state="unknown")
    until(lambda: [body["event"] for body in receiver.bodies()] == ["opened", "finished"])


def test_credentials_in_the_url_become_basic_authentication(receiver):
    Story(Webhook(f"http://me:p%40ss@{receiver.address}/hook/é?token=a%2Fb#note")).end()
    [request] = until(lambda: receiver.accepted)
    assert request.headers["Authorization"] == "Basic " + base64.b64encode(b"me:p@ss").decode()
    assert request.path == "/hook/%C3%A9?token=a%2Fb"


@pytest.mark.parametrize("status", [302, 307])
def test_a_redirect_is_not_followed(receiver, status):
    receiver.status, receiver.location = status, f"{receiver.url}/elsewhere"
    story = Story(Webhook(f"{receiver.url}/hook"))
    story.end()
    assert "redirects are not followed" in until(story.output.problem)
    assert {request.path for request in receiver.requests} == {"/hook"}


def test_a_dead_receiver_is_named_without_the_secrets_in_its_url():
    address = f"127.0.0.1:{free_port()}"
    story = Story(Webhook(f"http://me:SECRET@{address}/SECRET?token=SECRET"))
    story.end()
    assert until(story.output.problem) == f"Could not deliver to the webhook at http://{address}: Connection refused."
    assert story.output.pending()


def test_a_silent_receiver_is_given_up_on_and_tried_again(monkeypatch):
    monkeypatch.setattr(endpoint, "TIMEOUT_SECONDS", 0.1)
    with socket.create_server(("127.0.0.1", 0)) as silent:
        story = Story(Webhook(f"http://127.0.0.1:{silent.getsockname()[1]}"))
        story.end()
        assert "no answer within" in until(story.output.problem)
        assert story.output.pending()


@pytest.mark.parametrize(
    ("value", "date", "seconds"),
    [
        ("30", "", 30),
        (" 7 ", "", 7),
        ("Wed, 21 Oct 2015 07:28:30 GMT", "Wed, 21 Oct 2015 07:28:00 GMT", 30),
        ("Wednesday, 21-Oct-15 07:28:30 GMT", "Wed Oct 21 07:28:00 2015", 30),
        ("Wed, 21 Oct 2015 07:28:30 GMT", "", 0),
        ("soon", "", 0),
        ("-5", "", 0),
        ("Wed, 99 Oct 99999999999999999999 07:28:30 GMT", "", 0),
    ],
)
def test_retry_after_is_read_as_seconds_or_as_a_date_on_the_receivers_clock(value, date, seconds):
    assert endpoint.refusal(429, {"Retry-After": value, "Date": date}).retry_after == seconds
