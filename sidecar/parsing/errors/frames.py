"""Stack frames as Python, its pretty-printers and native crash handlers print them."""

import re
from typing import NamedTuple

from sidecar.model import Evidence

_PYTHON = (
    re.compile(r'File "(?P<file>[^"]{1,400})", line (?P<line>\d+)(?:,? in (?P<function>[\w<>.]+))?'),
    re.compile(r"│ (?P<file>\S[^│]{0,400}?\.py):(?P<line>\d+) in (?P<function>[\w<>.]+)"),  # rich
    re.compile(r"^File (?P<file>\S{1,400}):(?P<line>\d+)(?:, in (?P<function>[\w<>.]+))?"),  # IPython 8
    re.compile(r"^(?P<file>Cell In ?\[\d+\]), line (?P<line>\d+)(?P<function>)"),
    re.compile(r"^(?P<file>\S{1,400}\.py|<ipython-input\S+) in (?P<function>[\w<>.]+)(?P<line>)"),
)
_LIBRARY = re.compile(r"(?i)(?:site|dist)-packages|[/\\]lib(?:64)?[/\\]python\d|[/\\](?:envs|python|anaconda|miniconda)"
                      r"[^:]*[/\\]lib[/\\]|^<(?!string|ipython|stdin)|/bin/[\w-]+$|\.pyx$")  # fmt: skip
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


class Frame(NamedTuple):
    place: str
    """For people: `train.py:41 in step`, or a native function's name."""
    own: bool
    """In the user's code, not in an installed library."""
    column: int
    evidence: Evidence


def python_frame(evidence: Evidence) -> Frame | None:
    for pattern in _PYTHON:
        if found := pattern.search(evidence.text):
            name = re.split(r"[/\\]", found["file"])[-1]
            line = f":{found['line']}" if found["line"] else ""
            function = f" in {found['function']}" if found["function"] else ""
            return Frame(name + line + function, not _LIBRARY.search(found["file"]), found.start(), evidence)
    return None


def native_frame(evidence: Evidence) -> Frame | None:
    """`own` is false for frames without a name, and for those of the machinery that reports the crash."""
    if not (found := _NATIVE.search(evidence.text)):
        return None
    symbol = found[found.lastgroup or 0].removeprefix("void ").replace("(anonymous namespace)::", "")
    name = re.split(r"\(| \+ ", symbol)[0].strip()[:120]
    return Frame(name, bool(name) and not _HANDLER.search(name), found.start(), evidence)


def innermost(frames: list[Frame]) -> Frame | None:
    """The user's innermost frame, or else the innermost of all. `frames` are outermost first."""
    return next((frame for frame in reversed(frames) if frame.own), frames[-1] if frames else None)
