"""Follows one process's Python traceback, with its chain, line by line.

Prefixes need not be known: whatever stands before a frame, the source below it is indented further.
"""

import re
from enum import Enum, auto
from typing import NamedTuple

from sidecar.observations.errors import Finding, TracebackOrigin
from sidecar.parsing.errors.frames import PrintedFrame, innermost, python_frame
from sidecar.parsing.errors.line import LogLine

MAX_FRAMES = 200
MAX_STRAY_LINES = 30
MAX_MESSAGE_LINES = 12

HEADER = re.compile(r"(?<!C\+\+ )Traceback \(most recent call last\)")
IGNORED = r"Exception ignored (?:in|on|while)|Error in (?:atexit|sys\.exitfunc)|--- Logging error ---"
_THREAD_STARTS = ("_bootstrap", "_bootstrap_inner", "__bootstrap_inner", "_feed", "_serve")
OTHER_THREAD = r"Exception in thread |exception was never retrieved"
HYDRA_JOB = r"Error executing job with overrides"
"""Hydra prints the traceback below this without its outer frames, and exits."""
_HYDRA_MAIN = "run_and_report"
"""Any other error is printed from this frame of Hydra's, which then exits too."""

_LINK = re.compile(
    r"(?P<handling>During handling of the above)|(?P<cause>was the direct cause of the following)"
    r"|(?P<nested>Original\s*$|terminated with the following error|RemoteTraceback|in user code:)"
)
_SPAWNED_RANK = re.compile(r"-- Process ([0-9]{1,6}) terminated with")
_REST = r"(?::(?: +(?P<message>.*))?|\s*)$"
_ANY_NAME = re.compile(r"(?P<type>(?:[\w<>]+\.){1,12}\w+|_?[A-Z][a-z]+[A-Z]\w+|Empty|Full|error)" + _REST)
_KNOWN_NAME = r"(?P<type>(?:\w+\.){0,12}(?:[A-Z_]\w{0,60})?(?:Error|Exception|Interrupt|NotMet|StopIteration))"
_ERROR_NAME = re.compile(r"(?<![\w.'\"(=])(?<!raise )(?<!except )" + _KNOWN_NAME + r"(?: ?\([\w. ]+\))?" + _REST)
_BARE_ERROR = re.compile(
    r"(?: {1,4}\d+: )?(?:\(\w+ pid=\d+\) |\S{1,30}[\]>:] ?){0,3}"
    + _KNOWN_NAME
    + r": +(?P<message>(?![-+]?[\d.]+|nan\b|None$).+)"
)
_DECORATION = re.compile(r"[│╭╰└]|-> +\d+ |(?:^|[:)\]]) {3,}\d+ |\[Previous line repeated")
_NEW_RECORD = re.compile(r"\d\d:\d\d:\d\d|terminate called|\d%\||^\S*(?:ERROR|WARNING|INFO|wandb|srun|slurmstepd)\b")


class Part(Enum):
    STACK = auto()
    """A frame or its source, which may quote any error."""
    EXCEPTION = auto()
    MESSAGE = auto()
    """May continue the exception's message."""
    STRAY = auto()


class Raised(NamedTuple):
    type: str
    message: str
    """Masked."""

    def __str__(self) -> str:
        name = self.type.rpartition(".")[2]
        name = name if name[0].isupper() else self.type
        return f"{name}: {self.message}" if self.message else name


def _raised(found: re.Match[str], line: LogLine) -> Raised:
    return Raised(found["type"], line.masked_part(*found.span("message")).strip() if found["message"] else "")


def bare_exception(line: LogLine) -> Raised | None:
    """An exception printed without its traceback."""
    found = _BARE_ERROR.match(line.text)
    return _raised(found, line) if found and found["type"] != "Error" else None


class Traceback:
    """Tells which part of a traceback each line is.

    It starts in the stack, and the first line that is neither a frame nor indented source names the exception. The
    next few lines may go on with its message, or announce the next stack of a chain. Other output gets in between,
    so a traceback is over only after a number of lines that do not belong, or at the start of a new log record.
    """

    def __init__(self, id: int, *, ignored: bool = False, other_thread: bool = False, hydra: bool = False) -> None:
        self.id = id
        self.frames: list[PrintedFrame] = []
        self.source = ""
        """The line of code in the innermost frame."""
        self.raised: Raised | None = None
        self.link: str | None = None
        """How the current stack hangs on the one before: `handling`, `cause` or `nested`."""
        self.handled = False
        self.spawned_rank: int | None = None
        """The rank whose traceback `torch.multiprocessing.spawn` repeats."""
        self.message_lines = 0
        """How many lines have followed the latest exception."""
        self._own_frame_before: PrintedFrame | None = None
        self.finding: Finding | None = None
        """The finding that says the most about this chain so far."""
        self.cut_short = False
        """The last line was part of a stack under a header: an exception is still to come."""
        self._ignored, self._other_thread, self._hydra = ignored, other_thread, hydra
        self._has_header = self._linked = self._below_frame = False
        self._in_stack = True
        self._margin = 0
        self._lines_left = MAX_STRAY_LINES

    @property
    def over(self) -> bool:
        return self._lines_left <= 0

    @property
    def ignored(self) -> bool:
        """True if Python printed the exception and went on, as it does in a destructor or an exit handler."""
        return self._ignored or self._starts_in("__del__", "_run_finalizers", "_exitfunc", "_run_exitfuncs")

    @property
    def origin(self) -> TracebackOrigin:
        if self._other_thread or self._starts_in(*_THREAD_STARTS):
            return "other_thread"
        in_debugger = bool(self.frames) and "pydevd.py" in self.frames[0].place  # which prints what ended the program
        return "top" if in_debugger or self.precedes_flush or self._starts_in("<module>") else "inside"

    @property
    def precedes_flush(self) -> bool:
        """Python empties the buffer of stdout before it prints a script's traceback, but not under `-m`."""
        return self._hydra or self._starts_in("_run_module_as_main", _HYDRA_MAIN)

    @property
    def script(self) -> str | None:
        places = (frame.place for frame in self.frames if frame.place.endswith(" in <module>"))
        return next(places, "").partition(":")[0] or None if self.origin == "top" else None

    @property
    def stack(self) -> tuple[str, ...]:
        """The frames' lines, and the innermost line of source."""
        return (*(frame.line.text for frame in self.frames), self.source) if self.frames else ()

    @property
    def frame(self) -> PrintedFrame | None:
        """The user's innermost frame, in this stack or else an earlier one of the chain. Failing that, a library's."""
        frame = innermost(self.frames)
        return frame if frame and frame.own else self._own_frame_before or frame

    @property
    def expects_stack(self) -> bool:
        return self._linked or self.raised is None

    @property
    def complete(self) -> bool:
        """True once the exception has been named, unless more of a chain has been announced."""
        return not (self._in_stack or self._linked)

    def expect_inner(self) -> None:
        """The exception only wraps another, which its message quotes."""
        self._linked = True

    def read(self, log_line: LogLine) -> Part:
        line = log_line.text
        below_frame, self._below_frame = self._below_frame, False
        if header := HEADER.search(line):
            self._start_stack()
            self._margin, self._has_header = header.start(), True
            return self._stack_line()
        if frame := python_frame(log_line):
            return self._frame_line(frame)
        if not line.strip() or self._margin - 2 <= len(line.rstrip()) <= self._margin:
            return Part.STACK
        indented = line[self._margin : self._margin + 4].isspace()
        if self._in_stack:
            self.source = line if indented and below_frame else self.source
            return self._stack_line() if indented or _DECORATION.search(line) else self._after_stack(log_line)
        return Part.STACK if indented and below_frame else self._message_line(line)

    def _start_stack(self) -> None:
        frame = self.frame
        self._own_frame_before = frame if frame and frame.own else None
        self.frames, self._linked = [], False

    def _starts_in(self, *functions: str) -> bool:
        return bool(self.frames) and self.frames[0].place.rpartition(" ")[2] in functions

    def _stack_line(self) -> Part:
        self._in_stack, self.cut_short, self._lines_left = True, self._has_header, MAX_STRAY_LINES
        return Part.STACK

    def _frame_line(self, frame: PrintedFrame) -> Part:
        self._margin, self._below_frame = max(0, frame.column - 2), True
        if self._linked:
            self._start_stack()
        elif not self._in_stack:  # TensorFlow lists where a node was defined, and only then what went wrong
            self._lines_left = MAX_MESSAGE_LINES
            return Part.STACK
        if len(self.frames) >= MAX_FRAMES:
            del self.frames[1]
        if self.frames and frame.place.endswith(" in spawn_main"):  # multiprocessing starts its children with -c
            self.frames[-1] = self.frames[-1]._replace(own=False)
        if self.frames and frame.place.startswith("<string>:"):  # run by `eval`, whose caller has a line to show
            frame = frame._replace(own=False)
        self.frames.append(frame)
        self.source = ""
        return self._stack_line()

    def _after_stack(self, log_line: LogLine) -> Part:
        line = log_line.text
        self.cut_short = False
        found = (self._has_header and _ANY_NAME.match(line, self._margin)) or _ERROR_NAME.search(line)
        if not found:
            self._lines_left -= 1 if self._has_header else MAX_STRAY_LINES // 2
            return Part.STRAY
        self.raised, self.message_lines = _raised(found, log_line), 0
        self._in_stack, self._lines_left = False, MAX_MESSAGE_LINES
        self._margin = min(self._margin, found.start())
        self.follow_link(line)
        return Part.EXCEPTION

    def _message_line(self, line: str) -> Part:
        self._lines_left -= 1
        self.message_lines += 1
        if not self.follow_link(line) and not self._linked and _NEW_RECORD.search(line[self._margin :]):
            self._lines_left = 0
            return Part.STRAY
        return Part.MESSAGE

    def follow_link(self, line: str) -> bool:
        if link := _LINK.search(line):
            self.link, self._linked, self._lines_left = link.lastgroup, True, MAX_MESSAGE_LINES
            if spawned := _SPAWNED_RANK.search(line):
                self.spawned_rank = int(spawned[1])
        return bool(link)
