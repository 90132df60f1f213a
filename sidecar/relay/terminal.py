"""The pseudo-terminal that the job writes to. It is never the job's controlling terminal, and carries no input."""

import contextlib
import os
import termios

# For --pty without a terminal to copy. tqdm prints nothing at 0x0, and cuts the loss off at 80 columns.
DEFAULT_SIZE = (50, 200)
INPUT_FLAGS, OUTPUT_FLAGS, LOCAL_FLAGS, CHARACTERS = 0, 1, 3, 6


class Terminal:
    def __init__(self, destination: int) -> None:
        self.master, self.slave = os.openpty()
        self._job_group = os.getpgrp()
        self._real = destination if os.isatty(destination) else None
        self._modes = termios.tcgetattr(self.slave if self._real is None else self._real)
        self._leave_output_unprocessed()
        termios.tcsetwinsize(self.master, DEFAULT_SIZE)
        self.copy_size()

    def copy_size(self) -> bool:
        """Whether it has changed."""
        with contextlib.suppress(termios.error):  # hung up
            if self._real is not None and (size := termios.tcgetwinsize(self._real)) != self._size():
                termios.tcsetwinsize(self.master, size)
                return True
        return False

    def pass_on_modes(self) -> None:
        """curses and stty set modes such as "no echo" on their output, and mean the terminal that the user types on."""
        with contextlib.suppress(termios.error):
            before, wanted = self._modes, termios.tcgetattr(self.master)
            if wanted == before or self._in_background():
                return
            self._modes = wanted
            self._leave_output_unprocessed()
            if self._real is None:
                return
            modes = termios.tcgetattr(self._real)
            for field in (INPUT_FLAGS, OUTPUT_FLAGS, LOCAL_FLAGS):
                changed = before[field] ^ wanted[field]
                modes[field] = modes[field] & ~changed | wanted[field] & changed
            if wanted[CHARACTERS] != before[CHARACTERS]:
                modes[CHARACTERS] = wanted[CHARACTERS]
            termios.tcsetattr(self._real, termios.TCSANOW, modes)

    def _size(self) -> tuple[int, int]:
        return termios.tcgetwinsize(self.master)

    def _leave_output_unprocessed(self) -> None:
        """The real terminal turns "\\n" into "\\r\\n"; a file must get the job's own bytes."""
        self._modes[OUTPUT_FLAGS] &= ~termios.OPOST
        termios.tcsetattr(self.master, termios.TCSANOW, self._modes)
        self._modes = termios.tcgetattr(self.master)

    def _in_background(self) -> bool:
        try:
            return self._real is not None and os.tcgetpgrp(self._real) != self._job_group
        except OSError:  # not our controlling terminal
            return False
