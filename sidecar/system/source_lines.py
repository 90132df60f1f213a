"""The text of the lines in a stack, as the job loaded them."""

import contextlib
import os
import stat
import threading
from typing import NamedTuple

from cachetools import LRUCache
from msgspec.structs import replace

from sidecar.observations.processes import ThreadStack
from sidecar.system import proc

MAX_FRAMES = 6
MAX_CODE_CHARS = 4096
MAX_FILES = 16
MAX_FILE_BYTES = 1 << 20
CLOCK_SLACK_SECONDS = 1.0


class _SourceFile(NamedTuple):
    modified_at: float
    content: bytes


class SourceLines:
    """People edit a script while it runs, and its line numbers then point at other code.

    So a file is believed only as it was when the process started. A copy is kept from before any edit, and a file
    that was changed before we saw it gives no text. Reading the job's disk may block.
    """

    def __init__(self) -> None:
        self._files: LRUCache[str, _SourceFile] = LRUCache(MAX_FILES)
        self._lock = threading.Lock()

    def keep_scripts_of(self, pid: int) -> None:
        """Copies the scripts on the process's command line, in the background."""

        def read_all() -> None:
            for word in proc.command_of(pid):
                self._content(pid, word)

        threading.Thread(target=read_all, name="scripts", daemon=True).start()

    def add_to(self, stack: ThreadStack, program_pid: int) -> ThreadStack:
        """Fills in the innermost lines of the user's own code, as the process `program_pid` loaded it."""
        frames = list(stack.frames)
        own = [(index, frame) for index, frame in enumerate(frames) if not frame.in_library]
        for index, frame in own[:MAX_FRAMES]:
            lines = self._content(program_pid, frame.file).splitlines()
            if frame.line and 0 < frame.line <= len(lines):
                code = lines[frame.line - 1].decode("utf-8-sig", errors="replace")
                frames[index] = replace(frame, code=code.strip()[:MAX_CODE_CHARS])
        return replace(stack, frames=tuple(frames))

    def _content(self, pid: int, file: str) -> bytes:
        if not file.endswith(".py") or not (process := proc.stat_of(pid)):
            return b""
        path = os.path.normpath(os.path.join(proc.folder_of(pid) or "/", file))
        loaded_by = process.started_at + CLOCK_SLACK_SECONDS
        with self._lock:
            known = self._files.get(path)
        with contextlib.suppress(OSError):
            status = os.stat(visible := proc.path_of(pid, f"root{path}"))
            is_new = known is None or known.modified_at != status.st_mtime
            if is_new and stat.S_ISREG(status.st_mode) and status.st_mtime <= loaded_by:
                with open(visible, "rb") as source:
                    known = _SourceFile(status.st_mtime, source.read(MAX_FILE_BYTES))
                with self._lock:
                    self._files[path] = known
        return known.content if known and known.modified_at <= loaded_by else b""
