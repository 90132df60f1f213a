"""What the monitor tells a worker. It stands apart so that the monitor imports no reader."""

import json

import msgspec

from sidecar.sources.checkpoints.layout import StoredCheckpoint


class WorkerTask(msgspec.Struct, frozen=True, kw_only=True):
    checkpoints: list[StoredCheckpoint]
    sample_only: bool = False
    drop_cache: bool = False
    keep_in: str | None = None
    """With this, the one checkpoint is copied there instead."""
    earlier_copy: str | None = None


def encode(message: msgspec.Struct) -> bytes:
    """Through `json`, because msgspec refuses the surrogates that stand for a path's bad bytes."""
    return json.dumps(msgspec.to_builtins(message)).encode() + b"\n"
