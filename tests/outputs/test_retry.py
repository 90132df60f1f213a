import errno
import threading
from types import SimpleNamespace

import pytest

from sidecar.outputs import retry
from sidecar.outputs.retry import MAX_QUEUED, DeliveryError, RejectedError, RetryQueue
from tests.live import until


def failing(error):
    def send():
        raise error

    return send


def held(queue):
    """Keeps the queue busy until the event is set."""
    busy, release = threading.Event(), threading.Event()
    queue.submit(lambda: (busy.set(), release.wait()))
    busy.wait()
    return release


def test_a_full_queue_drops_the_oldest_and_says_so():
    queue, sent = RetryQueue("a receiver"), []
    release = held(queue)
    for number in range(MAX_QUEUED + 5):
        queue.submit(lambda number=number: sent.append(number))
    release.set()
    until(lambda: not queue.pending())
    assert sent == list(range(5, MAX_QUEUED + 5))
    assert queue.dropped == "more than 50 were waiting"


def test_a_state_replaces_the_one_that_is_waiting():
    queue, sent = RetryQueue("a receiver", latest_only=True), []
    release = held(queue)
    for number in range(3):
        queue.submit(lambda number=number: sent.append(number))
    release.set()
    until(lambda: not queue.pending())
    assert (sent, queue.failure, queue.dropped) == ([2], None, None)


def test_retries_back_off_up_to_a_limit(monkeypatch):
    delays, queue = [], RetryQueue("a receiver")
    queue.submit(lambda: None)
    until(lambda: not queue.pending())
    monkeypatch.setattr(queue._changed, "wait_for", lambda ready, delay=None: delays.append(delay))

    def send():
        if len(list(filter(None, delays))) < 9:
            raise DeliveryError("down")
        monkeypatch.undo()

    queue.submit(send)
    until(lambda: not queue.pending())
    assert list(filter(None, delays)) == [0.5, 1, 2, 4, 8, 16, 32, 60, 60]


def test_the_coming_exit_cuts_a_long_wait_short(monkeypatch):
    monkeypatch.setattr(retry, "FIRST_RETRY_SECONDS", 3600)
    queue, up = RetryQueue("a receiver"), threading.Event()
    queue.submit(lambda: up.is_set() or failing(DeliveryError("down"))())
    assert str(until(lambda: queue.failure)) == "down"
    up.set()
    queue.hurry()
    until(lambda: not queue.pending())
    assert queue.failure is None


def test_a_message_that_is_always_rejected_does_not_hold_up_the_next(monkeypatch):
    monkeypatch.setattr(retry, "FIRST_RETRY_SECONDS", 0.001)
    queue, sent = RetryQueue("a receiver"), threading.Event()
    queue.submit(failing(RejectedError("too large")))
    queue.submit(sent.set)
    until(sent.is_set)
    assert queue.dropped == "too large"


def test_the_text_of_an_unforeseen_exception_is_kept_out():
    failure = retry.attempt(failing(ValueError("https://example.test/SECRET")))
    assert str(failure) == "sending failed with ValueError"


@pytest.mark.parametrize(("asked", "waited"), [(30, 30), (10**9, retry.LONGEST_RETRY_AFTER_SECONDS)])
def test_not_even_the_coming_exit_cuts_short_the_wait_that_a_receiver_asked_for(monkeypatch, asked, waited):
    history, queue = [], RetryQueue("a receiver")
    monkeypatch.setattr(retry, "time", SimpleNamespace(sleep=history.append))

    def send():
        history.append("sent")
        if len(history) == 1:
            raise DeliveryError("busy", asked)

    queue.hurry()
    queue.submit(send)
    until(lambda: not queue.pending())
    assert history == ["sent", waited, "sent"]


def test_a_file_that_cannot_be_written_is_tried_once_and_delays_no_exit():
    queue = RetryQueue("a file", latest_only=True, retry=False)
    queue.submit(failing(OSError(errno.ENOSPC, "No space left on device")))
    until(lambda: not queue.pending())
    assert str(queue.failure) == "No space left on device"
