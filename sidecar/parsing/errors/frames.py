"""Stack frames as Python, its pretty-printers and native crash handlers print them."""

import re
from typing import NamedTuple

from sidecar.observations.processes import is_library_file
from sidecar.parsing.errors.line import LogLine

MAX_SYMBOL_CHARS = 120
_TORCHSCRIPT_ARCHIVE = "code/__torch__"
"""Where a saved TorchScript model keeps the code that was generated for it."""

_PYTHON = (
    re.compile(r'File "(?P<file>[^"]{1,400})", line (?P<line>\d+)(?:,? in (?P<function>[\w<>.]+))?'),
    re.compile(r"│ (?P<file>\S[^│]{0,400}?\.py):(?P<line>\d+) in (?P<function>[\w<>.]+)"),  # rich
    re.compile(r"^File (?P<file>\S{1,400}):(?P<line>\d+)(?:, in (?P<function>[\w<>.]+))?"),  # IPython 8
    re.compile(r"^(?P<file>Cell In ?\[\d+\]), line (?P<line>\d+)(?P<function>)"),
    re.compile(r"^(?P<file>\S{1,400}\.py|<ipython-input\S+) in (?P<function>[\w<>.]+)(?P<line>)"),
)
_NATIVE = re.compile(
    r"""(?:^|\s)@\ +(?:0x[0-9a-f]+|\(nil\))\ +(?:\d+\ +)?(?P<glog>.*)
      | frame\ \#\d+:\ (?P<torch>.*)
      | \#\d+\ +0x[0-9a-f]+\ in\ (?P<gdb>.*)
      | \.so[.\d]*\((?P<backtrace>[^()]{0,400}?)(?:\+0x[0-9a-f]+)?\)
      | ^\s*\d{1,3}\ +(?P<paddle>(?:void\ )?[A-Za-z_]\w*(?:::|\().*)""",
    re.VERBOSE,
)
_HANDLER = re.compile(
    r"(?i)unknown|signal|sigaction|traceback|stack_?trace|backtrace|LogMessage|c10::Error|::Enforce|CheckFail|__restore"
    r"|^(?:std::|__cxa|__gnu|__libc|_Unwind|\?\?|ucs_|pthread_kill|(?:abort|raise|killpg|c?free|malloc)\b)"
)


class PrintedFrame(NamedTuple):
    place: str
    """For people: `train.py:41 in step`, or a native function's name."""
    own: bool
    """In the user's code, not in an installed library."""
    column: int
    line: LogLine
    native: bool = False


def python_frame(line: LogLine) -> PrintedFrame | None:
    for pattern in _PYTHON:
        if found := pattern.search(line.text):
            name = re.split(r"[/\\]", found["file"])[-1]
            number = f":{found['line']}" if found["line"] else ""
            function = f" in {found['function']}" if found["function"] else ""
            # `python -c` runs at the top level. Functions in a string are generated, as a dataclass's are.
            generated = found["file"] == "<string>" and found["function"] != "<module>"
            generated |= found["file"].startswith(_TORCHSCRIPT_ARCHIVE)
            own = not (generated or is_library_file(found["file"]))
            return PrintedFrame(name + number + function, own, found.start(), line)
    return None


def native_frame(line: LogLine) -> PrintedFrame | None:
    """`own` is false for frames without a name, and for those of the machinery that reports the crash."""
    if not (found := _NATIVE.search(line.text)):
        return None
    symbol = line.masked_part(*found.span(found.lastgroup or 0))
    symbol = symbol.removeprefix("void ").replace("(anonymous namespace)::", "")
    name = re.split(r"\(| \+ ", symbol)[0].strip()[:MAX_SYMBOL_CHARS]
    return PrintedFrame(name, bool(name) and not _HANDLER.search(name), found.start(), line, native=True)


def innermost(frames: list[PrintedFrame]) -> PrintedFrame | None:
    """The user's innermost frame, or else the innermost of all. `frames` are outermost first."""
    return next((frame for frame in reversed(frames) if frame.own), frames[-1] if frames else None)
