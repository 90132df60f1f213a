"""How fast a job can print under `watch`, against `cat` in its place."""

import json
import random
import statistics

from benchmarks.harness import Row, destination
from benchmarks.scanning import PROGRESS
from tests.live import SIDECAR, python

BURST_MEGABYTES, FLOOD_MEGABYTES = 50, 500
RUNS = 6
TARGET = 0.7
# Timed inside the job, so that start-up and the verdict are left out.
WRITER = """
import os, sys, time
lines = memoryview(open('lines', 'rb').read())
time.sleep(1)
began = time.perf_counter()
for _ in range({copies}):
    for start in range(0, len(lines), 1 << 20):
        sys.stdout.buffer.write(lines[start : start + (1 << 20)])
sys.stdout.flush()
open('seconds', 'w').write(str(time.perf_counter() - began))
"""


def relay_throughput(lab, options):
    noise = random.Random(1)
    with (lab.folder / "lines").open("wb") as file:
        step = 0
        while file.tell() < BURST_MEGABYTES * 1e6:
            file.write(PROGRESS % (step := step + 1, b"%.5f" % (2 + noise.random())))
    for megabytes in (BURST_MEGABYTES, FLOOD_MEGABYTES):
        for kind in ("a file", "a pipe", "an appended file"):
            yield _race(lab, kind, megabytes)


def _race(lab, kind, megabytes):
    writer = python(WRITER.format(copies=megabytes // BURST_MEGABYTES))

    def speed(*prefix):
        with destination(lab, kind) as output:
            lab.start([*prefix, *writer], stdout=output).wait()
        return megabytes / float((lab.folder / "seconds").read_text())

    watch, cat = (*SIDECAR, "watch", "--report", "report.json", "--"), ("sh", "-c", '"$@" | cat', "sh")
    pairs, analysed = [], True
    for run in range(RUNS):
        # They take turns to go first: a write is quicker into memory that the last file has just given back.
        speeds = {prefix: speed(*prefix) for prefix in ((watch, cat) if run % 2 else (cat, watch))}
        pairs.append((speeds[watch], speeds[cat]))
        blind_spots = json.loads((lab.folder / "report.json").read_text())["blind_spots"]
        analysed &= all(spot["code"] != "output_dropped" for spot in blind_spots)
    ours, theirs = map(statistics.median, zip(*pairs, strict=True))
    result = f"{ours / theirs:.2f}x ({ours:.0f} against {theirs:.0f} MB/s); {'all' if analysed else 'not all'} analysed"
    return Row(f"{megabytes} MB to {kind}, against `cat`", result, f"{TARGET}x", ours / theirs >= TARGET)
