"""Makes checkpoints without a framework."""

import json
import struct
from pathlib import Path

NAN = float("nan")


def save(path, value=1.0, count=100, name="fc.weight"):
    """A safetensors file whose last value is `value`."""
    header = json.dumps({name: {"dtype": "F32", "shape": [count], "data_offsets": [0, 4 * count]}}).encode()
    values = struct.pack("<f", 1.0) * (count - 1) + struct.pack("<f", value)
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    Path(path).write_bytes(struct.pack("<Q", len(header)) + header + values)
    return path
