"""How much longer a training step takes under `watch`, to half a percent."""

import json
import math
import statistics
import sys
from pathlib import Path

from benchmarks.harness import WATCH, Row, destination, monitor_of
from tests.live import until

SECONDS = 70
TARGET = 0.005


def step_time(lab, options):
    for kind in ("a file", "a pipe", "a terminal"):
        with destination(lab, kind) as watched, destination(lab, kind) as bypass:
            job = [sys.executable, Path(__file__).with_name("timed_steps.py"), SECONDS, bypass]
            process = lab.start([*WATCH, *job], stdout=watched, stderr=watched, pass_fds=[bypass])
            (lab.folder / "pid").write_text(str(until(lambda: monitor_of(lab)).pid))
            (lab.folder / "pid").rename(lab.folder / "monitor")
            assert process.wait() == 0
        (lab.folder / "monitor").unlink()
        rounds = json.loads((lab.folder / "rounds.json").read_text())
        change = _median_with_interval([r["wrapped"] / statistics.mean([r["unwrapped"], r["control"]]) for r in rounds])
        control = _median_with_interval([r["control"] / r["unwrapped"] for r in rounds])
        step = statistics.median(r["unwrapped"] for r in rounds)
        result = f"{_in_words(*change)}; control {_in_words(*control)}"
        yield Row(f"A step of {step * 1000:.1f} ms, printed to {kind}", result, f"{TARGET:.1%}", change[0] <= TARGET)


def _median_with_interval(ratios):
    """As changes. The 95% interval is that of the sign test, which assumes nothing about the noise's shape."""
    changes = sorted(ratio - 1 for ratio in ratios)
    outside = max(0, math.floor(len(changes) / 2 - 0.98 * math.sqrt(len(changes))) - 1)
    return statistics.median(changes), changes[outside], changes[-1 - outside]


def _in_words(median, low, high):
    return f"{median:+.2%} ({low:+.2%} to {high:+.2%})"
