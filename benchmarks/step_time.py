"""How much longer a training step takes under `watch`, to half a percent."""

import json
import math
import statistics
import sys
from pathlib import Path

from benchmarks.harness import WATCH, Row, destination, monitor_of
from tests.live import until

SECONDS = 60
TARGET = 0.005
STEPS_PER_LINE = 24


def step_time(lab, options):
    for kind in ("a file", "a pipe", "a terminal"):
        measure, result, change = _measure(lab, kind, STEPS_PER_LINE, SECONDS)
        yield Row(measure, result, f"{TARGET:.1%}", change <= TARGET)
    yield Row(*_measure(lab, "a pipe", 1, SECONDS / 2)[:2])


def _measure(lab, kind, steps_per_line, seconds):
    with destination(lab, kind) as watched, destination(lab, kind) as bypass:
        job = [sys.executable, Path(__file__).with_name("timed_steps.py"), seconds, steps_per_line, bypass]
        process = lab.start([*WATCH, *job], stdout=watched, stderr=watched, pass_fds=[bypass])
        (lab.folder / "pid").write_text(str(until(lambda: monitor_of(lab)).pid))
        (lab.folder / "pid").rename(lab.folder / "monitor")
        assert process.wait() == 0
    (lab.folder / "monitor").unlink()
    rounds = json.loads((lab.folder / "rounds.json").read_text())
    change = _median_with_interval([r["wrapped"] / statistics.mean([r["unwrapped"], r["control"]]) for r in rounds])
    control = _median_with_interval([r["control"] / r["unwrapped"] for r in rounds])
    lines = 1 / (steps_per_line * statistics.median(r["unwrapped"] for r in rounds))
    result = f"{_in_words(*change)}; control {_in_words(*control)}"
    return f"Step time, {lines:.0f} lines a second to {kind}", result, change[0]


def _median_with_interval(ratios):
    """As changes. The 95% interval is that of the sign test, which assumes nothing about the noise's shape."""
    changes = sorted(ratio - 1 for ratio in ratios)
    outside = max(0, math.floor(len(changes) / 2 - 0.98 * math.sqrt(len(changes))) - 1)
    return statistics.median(changes), changes[outside], changes[-1 - outside]


def _in_words(median, low, high):
    return f"{median:+.2%} ({low:+.2%} to {high:+.2%})"
