"""`sidecar-capture`: runs a container's job, and leaves its output and exit status for a sidecar container.

It analyses nothing, and does not know whether anyone reads the folder.
"""

import signal
import sys
from collections.abc import Callable
from typing import NoReturn

from sidecar.relay import job, wrapper
from sidecar.relay.capture_folder import FolderWriter
from sidecar.relay.channels import RelayState
from sidecar.relay.listener import Listener
from sidecar.relay.protocol import Message

USAGE = "usage: sidecar-capture [--no-env] FOLDER -- COMMAND..."
WRONG_USAGE = 2
ENDING_SIGNALS = frozenset({signal.SIGHUP, signal.SIGINT, signal.SIGQUIT, signal.SIGTERM})


def main() -> NoReturn:
    match sys.argv[1:]:
        case ["--no-env", folder, "--", *command] if command:
            wrapper.run(command, lambda pid: _listener(folder, pid), pty=False, set_env=False)
        case [folder, "--", *command] if command and not folder.startswith("-"):
            wrapper.run(command, lambda pid: _listener(folder, pid), pty=False, set_env=True)
    print(USAGE, file=sys.stderr)
    sys.exit(WRONG_USAGE)


def _listener(folder: str, pid: int) -> Listener:
    try:
        return FolderListener(FolderWriter(folder, pid))
    except OSError as error:
        job.warn_unwatched(f"cannot write to {folder}: {error.strerror}")
        return Listener()


class FolderListener(Listener):
    def __init__(self, writer: FolderWriter) -> None:
        self._writer = writer

    def descriptors(self) -> list[int]:
        return [self._writer.state_file]

    def open(self, state: RelayState, notify: Callable[[bytes], None]) -> None:
        self.finished = state.listener_has_finished
        self._writer.resume()

    def copy(self, stream: Message, data: bytes) -> None:
        if not self.finished:
            self._writer.append(data)

    def tell(self, message: Message, number: int) -> None:
        if message is Message.SIGNAL and number in ENDING_SIGNALS and not self.finished:
            self._writer.note(signal=number)

    def end_of_job(self, returncode: int | None) -> None:
        if returncode is not None:
            self._writer.note(returncode=returncode)
        self._writer.close()
        self.finished = True


if __name__ == "__main__":
    main()
