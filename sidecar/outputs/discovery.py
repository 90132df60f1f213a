"""`--discovery-dir`: an entry for Prometheus's `file_sd`, which says where this run is served."""

import contextlib
import socket
import time
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from urllib.parse import quote, urlsplit

import msgspec

from sidecar.model import Change, Snapshot
from sidecar.outputs.base import QueuedOutput
from sidecar.outputs.server import Server
from sidecar.outputs.textfile import READABLE_BY_ALL
from sidecar.system.files import write_whole

REFRESH_SECONDS = 300
ABANDONED_SECONDS = 24 * 3600
"""An entry that nobody has refreshed for this long was left by a kill. No node's clock is that far out."""
_ANY_ADDRESS = ("0.0.0.0", "::")


class DiscoveryEntry(QueuedOutput):
    """The file is named after the host and the port, so a run that gets a killed run's port replaces its entry."""

    def __init__(self, folder: Path, server: Server) -> None:
        super().__init__(f"the discovery folder {folder}", latest_only=True)
        self._folder, self._server = folder, server
        self._path: Path | None = None
        self._due = 0.0

    def update(self, snapshot: Snapshot, changes: Sequence[Change]) -> None:
        if not self._server.url or snapshot.now < self._due:
            return
        address, host = urlsplit(self._server.url), socket.gethostname()
        target = f"{host}:{address.port}" if address.hostname in _ANY_ADDRESS else address.netloc
        is_first = self._path is None
        self._path = self._folder / f"sidecar-{quote(host, safe='')}-{address.port}.json"
        self._due = snapshot.now + REFRESH_SECONDS
        self._queue.submit(partial(self._write, self._path, target, tidy=is_first))

    def withdraw(self) -> None:
        """Called when the run is no longer served, which is after the last scrape."""
        if self._path:
            self._queue.submit(partial(self._path.unlink, missing_ok=True))

    def _write(self, path: Path, target: str, *, tidy: bool) -> None:
        # No labels: the series carry their own, which Prometheus would rename if the target had the same.
        write_whole(path, msgspec.json.encode([{"targets": [target]}]) + b"\n", READABLE_BY_ALL)
        path.chmod(READABLE_BY_ALL)
        if tidy:
            self._remove_abandoned()

    def _remove_abandoned(self) -> None:
        for path in self._folder.glob("sidecar-*-[0-9]*.json"):
            with contextlib.suppress(OSError):
                if time.time() - path.lstat().st_mtime > ABANDONED_SECONDS and _is_our_entry(path):
                    path.unlink()


def _is_our_entry(path: Path) -> bool:
    """A file of the user's may have a name like ours."""
    port, content = path.stem.rpartition("-")[2], path.read_text(errors="replace")
    return content.startswith('[{"targets":["') and content.endswith(f':{port}"]}}]\n') and "," not in content
