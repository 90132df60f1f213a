"""Polls the folder that the job's nodes share."""

import threading
import time
from collections.abc import Iterator

from sidecar.nodes.peers import Peers
from sidecar.observations import Observation, SourceStatus
from sidecar.sources.base import Source

FIRST_RETRY_SECONDS, RETRY_SECONDS = 0.2, 5.0


class NodesSource(Source):
    """This node's file is written here too, and not by an output, because a poll must write before it reads."""

    name = "nodes"

    def __init__(self, peers: Peers) -> None:
        super().__init__()
        self.has_left = threading.Event()
        self._peers = peers
        self._failed = False

    def poll(self) -> Iterator[Observation]:
        peers = self._peers
        is_leaving = peers.exchange.node.left
        try:
            self.interval = peers.exchange.poll(time.monotonic())
            peers.error, self._failed = None, False
        except OSError as error:
            if self._failed:  # a network file system fails a single call now and then
                peers.error = error.strerror or type(error).__name__
            self.interval, self._failed = RETRY_SECONDS if self._failed else FIRST_RETRY_SECONDS, True
        if is_leaving:
            self.has_left.set()
        yield SourceStatus(source=self.name, up=peers.error is None)
