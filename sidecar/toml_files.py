"""Reads users' TOML within bounds: `tomllib` has none on size or nesting."""

import re
from pathlib import Path
from typing import Any

MAX_BYTES = 8 << 20
MAX_KEY_PARTS = 100
# tomllib's time and memory grow with the square of the number of parts in a dotted key.
_KEY_PART = r"""(?:[\w-]++|"(?:[^"\\\n]|\\.)*+"|'[^'\n]*+')"""
_DEEP_KEY = rf"(?m)(?:^|[{{,])[ \t\[]*+(?:{_KEY_PART}[ \t]*+\.[ \t]*+){{{MAX_KEY_PARTS}}}"


def read_toml_bytes(path: Path) -> bytes:
    """Stops just past the limit, which `parse_toml` then reports. The path may name a device that never ends."""
    with path.open("rb") as file:
        return file.read(MAX_BYTES + 1)


def parse_toml(data: bytes) -> dict[str, Any]:
    """Raises `ValueError`, with a reason for the user."""
    import tomllib  # with no file of the user's to read, the job starts without this import

    if len(data) > MAX_BYTES:
        raise ValueError(f"it is larger than {MAX_BYTES >> 20} MiB")
    try:
        text = data.decode("utf-8-sig")
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise ValueError(f"line {line} is not UTF-8, as TOML must be") from None
    if re.search(_DEEP_KEY, text):
        raise ValueError("it is nested too deeply")
    try:
        table = tomllib.loads(text)
        repr(table)  # fails for what no message could quote: deep nesting, or a number of thousands of digits
    except RecursionError:
        raise ValueError("it is nested too deeply") from None
    except tomllib.TOMLDecodeError:
        raise
    except ValueError:
        raise ValueError("it holds a number with too many digits") from None
    return table
