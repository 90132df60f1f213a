"""How much longer training takes under `watch`, to a fraction of half a percent.

Two processes, or two minutes, differ in speed by more than the cost that is sought. But `watch` sleeps through most
steps, and cannot slow those. So each stretch of steps in which it ran is compared with the steps on either side.
"""

import bisect
import itertools
import json
import math
import os
import statistics
import sys
from pathlib import Path

import psutil

from benchmarks.harness import WATCH, Row, destination, monitor_of
from tests.live import until

SECONDS = 45
TARGET = 0.005
NEIGHBOURS = 2
"""On each side."""
CONTROL_SHIFT = 10
"""The control does the same sums so many steps later, where `watch` did nothing."""


def step_time(lab, options):
    for kind in ("a file", "a pipe", "a terminal"):
        result, highest = _measure(lab, kind)
        yield Row(f"Step time, ten lines a second to {kind}", result, f"{TARGET:.1%}", highest <= TARGET)
    one_core = ["taskset", "--cpu-list", min(os.sched_getaffinity(0))]
    yield Row("Step time, the same to a pipe with no core free", _measure(lab, "a pipe", one_core)[0])


def _measure(lab, kind, prefix=()):
    with destination(lab, kind) as watched, destination(lab, kind) as bypass:
        job = [sys.executable, Path(__file__).with_name("timed_steps.py"), SECONDS, bypass]
        process = lab.start([*prefix, *WATCH, *job], stdout=watched, stderr=watched, pass_fds=[bypass])
        until(lambda: monitor_of(lab))
        wrapper = psutil.Process(process.pid)
        lasting = [wrapper, *wrapper.children(), monitor_of(lab)]
        (lab.folder / "draft").write_text(json.dumps([each.pid for each in lasting]))
        (lab.folder / "draft").rename(lab.folder / "pids.json")
        assert process.wait() == 0
    (lab.folder / "pids.json").unlink()
    seconds, ran = zip(*json.loads((lab.folder / "steps.json").read_text()), strict=True)
    # Work on another core may be counted a step late, and leaves the caches cold for the step after.
    touched = [any(ran[max(0, step - 1) : step + 2]) for step in range(len(ran))]
    shifted = [touched[step - CONTROL_SHIFT] and not touched[step] for step in range(len(ran))]
    quiet = [not is_touched for is_touched in touched]
    change, margin = _share_lost(seconds, touched, quiet)
    control = _share_lost(seconds, shifted, [is_quiet and not s for is_quiet, s in zip(quiet, shifted, strict=True)])
    return f"{_in_words(change, margin)}; control {_in_words(*control)}", change + margin


def _share_lost(seconds, chosen, usable):
    """The time that the chosen steps took beyond their usable neighbours', and its 95% margin, as shares of the run."""
    references, excesses = [step for step, is_usable in enumerate(usable) if is_usable], []
    for is_chosen, group in itertools.groupby(range(len(seconds)), chosen.__getitem__):
        if is_chosen:
            stretch = list(group)
            at = bisect.bisect(references, stretch[0])
            usual = statistics.fmean(seconds[step] for step in references[max(0, at - NEIGHBOURS) : at + NEIGHBOURS])
            excesses.append(sum(seconds[step] - usual for step in stretch))
    return sum(excesses) / sum(seconds), 1.96 * statistics.stdev(excesses) * math.sqrt(len(excesses)) / sum(seconds)


def _in_words(change, margin):
    return f"{change:+.2%} ({change - margin:+.2%} to {change + margin:+.2%})"
