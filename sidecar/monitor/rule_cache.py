"""Keeps compiled rules between runs: compiling takes far longer than the rest of start-up."""

import contextlib
import zlib
from collections.abc import Sequence
from pathlib import Path

from sidecar.parsing.errors.signatures import Signatures
from sidecar.rules.packs import load_rules
from sidecar.settings import xdg_folder
from sidecar.system.files import write_whole

SLOTS = 16


def load_signatures(rule_paths: Sequence[Path]) -> Signatures:
    slot = zlib.crc32(repr([str(path.absolute()) for path in rule_paths]).encode()) % SLOTS + 1 if rule_paths else 0
    file = xdg_folder("XDG_CACHE_HOME", "~/.cache") / f"rules-{slot}.bin"
    cached = None
    with contextlib.suppress(OSError):
        cached = file.read_bytes()
    signatures = Signatures(load_rules(rule_paths), cached)
    if not signatures.from_cache:
        with contextlib.suppress(OSError):
            write_whole(file, signatures.serialized(), 0o600)
    return signatures
