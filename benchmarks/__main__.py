"""Runs the benchmarks and prints a Markdown table. Exits 1 if a target is missed. It wants an idle machine."""

import argparse
import os
import sys
import tempfile
from pathlib import Path

from benchmarks import checkpoints, scanning, step_time, throughput, watching
from tests.live import Lab

BENCHMARKS = {
    benchmark.__name__: benchmark
    for benchmark in (
        scanning.against_mtail,
        scanning.growth,
        checkpoints.checkpoint_speed,
        throughput.relay_throughput,
        step_time.step_time,
        watching.idle_cost,
        watching.launch_delay,
        watching.time_to_alert,
    )
}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", action="append", choices=BENCHMARKS)
    parser.add_argument("--logs", type=Path, help="a folder of real *.log files; default: the tests' recordings")
    options = parser.parse_args()
    print("| Measure | Result | Target |\n|---|---|---|")
    missed = False
    with tempfile.TemporaryDirectory() as folder:
        # Bytecode and compiled rules are cached, as they are for an installed tool.
        os.environ.pop("PYTHONDONTWRITEBYTECODE", None)
        lab = Lab(Path(folder))
        try:
            lab.sidecar("watch", "--", "true")
            lab.sidecar("scan", "-", input="")
            for name in options.only or BENCHMARKS:
                for row in BENCHMARKS[name](lab, options):
                    print(
                        f"| {row.measure} | {row.result} | {row.target}{'' if row.holds else ' MISSED'} |", flush=True
                    )
                    missed |= not row.holds
        finally:
            lab.close()
    return missed


sys.exit(main())
