"""Keeps what a destination has been told, and what it has yet to accept, for the monitor's successor."""

import logging
import threading
import uuid
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Generic, TypeVar

import msgspec
from msgspec import Struct

from sidecar.incidents.announcer import Announcement, Announcer, AnnouncerState, Topic
from sidecar.model import Change, Report, Snapshot
from sidecar.outputs.base import QueuedOutput
from sidecar.outputs.retry import MAX_QUEUED, RetryQueue
from sidecar.record.archive import read_json
from sidecar.record.writer import replace_file

Content = TypeVar("Content")

log = logging.getLogger(__name__)


class OutboxFile(Generic[Content]):
    """One destination's file in the record. It has its own thread, so that a slow disk delays no message."""

    def __init__(self, path: Path | None, content_type: type[Content]) -> None:
        self._path, self._content_type = path, content_type
        self._queue = RetryQueue(str(path), latest_only=True, retry=False)

    def load(self) -> Content | None:
        return read_json(self._path, self._content_type) if self._path else None

    def save(self, content: Content) -> None:
        if path := self._path:
            self._queue.submit(lambda: replace_file(path, msgspec.json.encode(content)))

    def pending(self) -> bool:
        return self._queue.pending()


class QueuedMessage(Struct, frozen=True):
    id: str
    """The same at every attempt, and after a restart."""
    news: Announcement | None
    """None for the end of the watch."""
    report: Report

    def __str__(self) -> str:
        return f"{self.news.event} {self.news.incident.kind}" if self.news else "finished"


class _SavedMessages(Struct, frozen=True):
    announcer: AnnouncerState
    waiting: list[QueuedMessage]
    finished: bool


class MessageOutput(QueuedOutput, ABC):
    """A destination that gets each announcement once, in order.

    The announcer's state and the waiting messages are saved together whenever either changes. So for a successor an
    announcement is either still to be made, or waiting, or delivered.
    """

    def __init__(self, name: str, outbox: Path | None) -> None:
        super().__init__(name)
        self._outbox = OutboxFile(outbox, _SavedMessages)
        self._lock = threading.Lock()  # the queue's thread takes messages off `_waiting`, and saves
        self._announcer = Announcer()
        self._waiting: deque[QueuedMessage] = deque(maxlen=MAX_QUEUED)
        self._finished = False

    @abstractmethod
    def send(self, message: QueuedMessage) -> bool:
        """Called in the queue's thread. False if the message is not for this destination. Raises `DeliveryError`."""

    def wants_end(self, snapshot: Snapshot) -> bool:
        """Whether the end of the watch gets a message of its own."""
        return True

    def resume(self, report: Report) -> None:
        if saved := self._outbox.load():
            with self._lock:
                self._announcer.restore(saved.announcer, report)
                self._finished = saved.finished
                for message in saved.waiting:
                    self._submit(message)

    def update(self, snapshot: Snapshot, changes: Sequence[Change]) -> None:
        with self._lock:
            announcements = self._announcer.update(snapshot, changes)
            if announcements or changes:
                self._announce(announcements, snapshot.report)

    def finish(self, snapshot: Snapshot) -> None:
        with self._lock:
            if not self._finished:
                self._finished = True
                end = [None] if self.wants_end(snapshot) else []
                self._announce([*self._announcer.update(snapshot, final=True), *end], snapshot.report)
        super().finish(snapshot)

    def pending(self) -> bool:
        return super().pending() or self._outbox.pending()

    def announced(self) -> set[Topic]:
        return set(self._announcer.standing())

    def _announce(self, announcements: Sequence[Announcement | None], report: Report) -> None:
        for news in announcements:
            self._submit(QueuedMessage(str(uuid.uuid4()), news, report))
        self._save()

    def _submit(self, message: QueuedMessage) -> None:
        self._waiting.append(message)
        self._queue.submit(partial(self._deliver, message), partial(self._forget, message))

    def _deliver(self, message: QueuedMessage) -> None:
        if self.send(message):
            log.info("Delivered '%s' to %s", message, self.name)

    def _forget(self, message: QueuedMessage) -> None:
        with self._lock:
            if self._waiting and self._waiting[0] is message:  # unless a full queue has dropped it
                self._waiting.popleft()
            self._save()

    def _save(self) -> None:
        self._outbox.save(_SavedMessages(self._announcer.state(), list(self._waiting), self._finished))
