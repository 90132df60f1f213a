"""Sending and writing in the background, so that no receiver or disk can hold up the monitor."""

import logging
import threading
import time
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass

MAX_QUEUED = 50
FIRST_RETRY_SECONDS = 0.5
LONGEST_RETRY_SECONDS = 60.0
LONGEST_RETRY_AT_EXIT_SECONDS = 1.0
LONGEST_RETRY_AFTER_SECONDS = 3600.0
"""One mistaken Retry-After must not silence a destination for the rest of the run."""
MAX_REJECTIONS = 5
"""A receiver that objects to one message's content will never take it, and later ones must not wait behind it."""

Send = Callable[[], None]

log = logging.getLogger(__name__)


class DeliveryError(Exception):
    """Why a message was not accepted, in words that hold no secret, and how long the receiver asked us to wait."""

    def __init__(self, reason: str, retry_after: float = 0.0) -> None:
        super().__init__(reason)
        self.retry_after = retry_after


class RejectedError(DeliveryError):
    """The receiver works, but objects to this message."""


def attempt(send: Send) -> DeliveryError | None:
    """Sends once. The text of an unforeseen exception may quote a URL, so it is kept only as the `__cause__`."""
    try:
        send()
    except DeliveryError as error:
        return error
    except Exception as error:
        if isinstance(error, OSError) and error.strerror:
            return DeliveryError(error.strerror)
        failure = DeliveryError(f"sending failed with {type(error).__name__}")
        failure.__cause__ = error
        return failure
    return None


@dataclass(eq=False)
class _Entry:
    send: Send
    on_done: Callable[[], None] | None
    rejections: int = 0


class RetryQueue:
    """One destination's queue, and the thread that works through it in order.

    An entry that fails stays at the head, and is tried again after a wait that doubles each time, or after the
    receiver's Retry-After if that is longer. With `latest_only`, a new entry replaces the one that is waiting.
    Without `retry`, an entry is tried once: that suits a file, whose next write repairs the last.
    """

    def __init__(self, name: str, *, latest_only: bool = False, retry: bool = True) -> None:
        self.name = name
        self.failure: DeliveryError | None = None
        """Why the last attempt failed."""
        self.dropped: str | None = None
        """Why an entry was given up, if any was."""
        self._entries: deque[_Entry] = deque(maxlen=1 if latest_only else MAX_QUEUED)
        self._retry = retry
        self._changed = threading.Condition()
        self._hurried = False
        self._started = False

    def submit(self, send: Send, on_done: Callable[[], None] | None = None) -> None:
        """`on_done` is called in the queue's thread, once the entry has been accepted or finally rejected."""
        with self._changed:
            if len(self._entries) == MAX_QUEUED:
                self.dropped = f"more than {MAX_QUEUED} were waiting"
            self._entries.append(_Entry(send, on_done))
            self._changed.notify()
            if not self._started:
                threading.Thread(target=self._work, name="output", daemon=True).start()
                self._started = True

    def hurry(self) -> None:
        """Exit is near: tries again at once and from then on briskly, unless the receiver asked for a wait."""
        with self._changed:
            self._hurried = True
            self._changed.notify()

    def pending(self) -> bool:
        return bool(self._entries)

    def _work(self) -> None:
        delay = FIRST_RETRY_SECONDS
        while True:
            with self._changed:
                self._changed.wait_for(self.pending)
                entry, was_hurried = self._entries[0], self._hurried
            failure = attempt(entry.send)
            if self._settle(entry, failure) or failure is None:
                delay = FIRST_RETRY_SECONDS
            else:
                self._pause(delay, failure.retry_after, was_hurried)
                delay = min(delay * 2, LONGEST_RETRY_SECONDS)

    def _settle(self, entry: _Entry, failure: DeliveryError | None) -> bool:
        """Notes the outcome of an attempt. True if the entry is done with."""
        if failure and str(failure) != str(self.failure):
            log.warning("Could not deliver to %s: %s", self.name, failure, exc_info=failure.__cause__)
        if isinstance(failure, RejectedError):
            entry.rejections += 1
        if entry.rejections >= MAX_REJECTIONS:
            log.warning("Gave up on a message to %s", self.name)
            self.dropped, failure = str(failure), None
        self.failure = failure
        if failure and self._retry:
            return False
        if entry.on_done:
            entry.on_done()
        with self._changed:
            if entry in self._entries:
                self._entries.remove(entry)
        return True

    def _pause(self, delay: float, retry_after: float, was_hurried: bool) -> None:
        """The first `hurry` cuts our own delay short. Nothing cuts short the wait that the receiver asked for."""
        if asked := min(retry_after, LONGEST_RETRY_AFTER_SECONDS):
            log.info("Waiting %.0f s, as %s asked", asked, self.name)
            time.sleep(asked)
        if was_hurried:
            delay = min(delay, LONGEST_RETRY_AT_EXIT_SECONDS)
        with self._changed:
            self._changed.wait_for(lambda: self._hurried and not was_hurried, max(0.0, delay - asked))
