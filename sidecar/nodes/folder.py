"""The files that the nodes of a job share. Each is replaced whole, and no lock is taken.

JOB_DIR/job-NAME-DIGEST-N/    one for each launch of the job
    nodes/RUN_ID.json         each node's own
    summary.json              the gatherer's
    bell                      replaced by any node that has news for the gatherer
    closed                    there once a node has left or the job is being stopped: newcomers belong to launch N + 1
"""

import contextlib
import errno
import hashlib
import logging
import os
import re
import time
from collections.abc import Sequence
from pathlib import Path

import msgspec

from sidecar.nodes.messages import FORMAT, NodeMessage, Summary
from sidecar.record.archive import RUN_ID, decoded
from sidecar.system.files import write_whole

MAX_FILE_BYTES = 1 << 20
KEPT_LAUNCHES = 3
ABANDONED_SECONDS = 2 * 24 * 3600
"""A launch in which nothing was written for this long is over. No node's clock is that far out."""
_PRIVATE_FILE, _PRIVATE_FOLDER = 0o600, 0o700
_LAUNCH = re.compile(r"(?P<job>job-[\w.-]*-[0-9a-f]{12})-(?P<number>[1-9][0-9]{0,8})", re.ASCII)
_FILE = rf"summary\.json|bell|closed|{RUN_ID.pattern}\.json"
_OUR_FILE = re.compile(rf"{_FILE}|\.(?:{_FILE})\.[0-9a-f]+\.tmp")

log = logging.getLogger(__name__)


def job_folder_name(job_id: str, identity: Sequence[str]) -> str:
    """The id is there for people. Nodes meet if their `identity` is the same."""
    digest = hashlib.sha256(ascii((FORMAT, job_id, *identity)).encode()).hexdigest()
    return f"job-{re.sub(r'[^A-Za-z0-9_.-]', '_', job_id)[:40]}-{digest[:12]}"


class JobFolder:
    """Reads and writes one job's files. A file that is missing reads as None; other errors are raised."""

    def __init__(self, job_dir: Path, name: str) -> None:
        self.job_dir, self._name = job_dir, name

    def launches(self) -> list[int]:
        """The newest first."""
        found = (_LAUNCH.fullmatch(name) for name in self._list(self.job_dir))
        return sorted((int(match["number"]) for match in found if match and match["job"] == self._name), reverse=True)

    def read_summary(self, launch: int) -> Summary | None:
        return decoded(self._read(self._folder(launch) / "summary.json") or b"", Summary)

    def write_summary(self, launch: int, summary: Summary) -> None:
        self._write(launch, "summary.json", msgspec.json.encode(summary))

    def node_ids(self, launch: int) -> list[str]:
        names = self._list(self._folder(launch) / "nodes")
        return [name[:-5] for name in names if name.endswith(".json") and RUN_ID.fullmatch(name[:-5])]

    def read_node(self, launch: int, run_id: str) -> NodeMessage | None:
        """None for a damaged file too."""
        node = decoded(self._read(self._folder(launch) / "nodes" / f"{run_id}.json") or b"", NodeMessage)
        return node if node and node.run_id == run_id else None

    def write_node(self, launch: int, node: NodeMessage) -> None:
        self._write(launch, f"nodes/{node.run_id}.json", msgspec.json.encode(node))

    def read_bell(self, launch: int) -> bytes | None:
        return self._read(self._folder(launch) / "bell")

    def ring_bell(self, launch: int) -> None:
        self._write(launch, "bell", os.urandom(8).hex().encode())

    def is_closed(self, launch: int) -> bool:
        return self._read(self._folder(launch) / "closed") is not None

    def close(self, launch: int) -> None:
        self._write(launch, "closed", b"")

    def remove_old(self, launch: int) -> None:
        """Removes this job's earlier launches but the last few, and any job's that were abandoned."""
        for name in self._list(self.job_dir):
            if match := _LAUNCH.fullmatch(name):
                with contextlib.suppress(OSError):  # another user's, or another node is removing it too
                    superseded = match["job"] == self._name and int(match["number"]) <= launch - KEPT_LAUNCHES
                    if superseded or time.time() - (self.job_dir / name).lstat().st_mtime > ABANDONED_SECONDS:
                        log.debug("Removing %s", name)
                        _remove_our_files(self.job_dir / name)

    def _folder(self, launch: int) -> Path:
        return self.job_dir / f"{self._name}-{launch}"

    def _list(self, folder: Path) -> list[str]:
        try:
            return os.listdir(folder)
        except FileNotFoundError:
            return []

    def _read(self, path: Path) -> bytes | None:
        """Opening the file anew each time makes NFS ask the server for it."""
        try:
            with open(path, "rb", opener=lambda name, flags: os.open(name, flags | os.O_NONBLOCK)) as file:
                return file.read(MAX_FILE_BYTES)
        except OSError as error:
            if error.errno in (errno.ENOENT, errno.EISDIR, errno.ESTALE):  # stale: replaced as we opened it
                return None
            raise

    def _write(self, launch: int, name: str, data: bytes) -> None:
        folder = self._folder(launch)
        folder.mkdir(_PRIVATE_FOLDER, parents=True, exist_ok=True)
        # The nodes' files hold log text, and a summary can stop the job. Root's files may be given to `nobody` by NFS.
        if os.geteuid() not in (0, folder.lstat().st_uid):
            raise PermissionError(errno.EACCES, f"{folder.name} belongs to another user")
        write_whole(folder / name, data, _PRIVATE_FILE)


def _remove_our_files(folder: Path) -> None:
    """Follows no link. A folder that holds anything else stays."""
    if folder.is_symlink():
        return
    for entry in folder.iterdir():
        if entry.name == "nodes" and entry.is_dir():
            _remove_our_files(entry)
        elif _OUR_FILE.fullmatch(entry.name):
            entry.unlink()
    folder.rmdir()
