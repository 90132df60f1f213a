"""The load that a job's nodes put on their shared folder: `python -m benchmarks.nodes [NODES...]`.

The nodes run the real exchange on real files, in one process and on a driven clock.
"""

import sys
import tempfile
from collections.abc import Callable
from pathlib import Path

from sidecar.model import Kind
from tests.nodes.cluster import Cluster

HEALTHY_SECONDS = 100


def crash(cluster: Cluster) -> None:
    cluster.nodes[-1].end(Kind.SEGFAULT)
    for victim in cluster.nodes[:-1]:
        victim.lose_peer()


def dead_machine(cluster: Cluster) -> None:
    cluster.but(cluster.gatherer)[-1].alive = False
    for victim in cluster.alive():
        victim.lose_peer()


def _row(cluster: Cluster, state: str, seconds: float) -> str:
    load = cluster.load
    rates = [load["reads"], load["writes"], load["listings"], load["bytes"] / 1000]
    return f"| {cluster.size:,} | {state} | {seconds:.0f} | " + " | ".join(f"{n / seconds:,.1f}" for n in rates) + " |"


def measure(size: int, fault: Callable[[Cluster], None], *, healthy_first: bool) -> None:
    with tempfile.TemporaryDirectory() as folder:
        cluster = Cluster(Path(folder), size, expected=size, start_seconds=30)
        if healthy_first:
            cluster.load.clear()
            cluster.run(HEALTHY_SECONDS)
            print(_row(cluster, "healthy", HEALTHY_SECONDS), flush=True)
        cluster.load.clear()
        fault(cluster)
        survivors = cluster.alive()
        seconds = cluster.run_to_the_end()
        verdicts = {node.verdict for node in survivors}
        assert len(verdicts) == 1 and len(cluster.sent) == 1, (verdicts, cluster.sent)
        print(_row(cluster, fault.__name__.replace("_", " "), seconds), flush=True)


def main() -> None:
    print("| Nodes | State | Seconds | Reads/s | Writes/s | Listings/s | kB/s |\n|---|---|---|---|---|---|---|")
    for size in map(int, sys.argv[1:] or (10, 100, 1000)):
        measure(size, crash, healthy_first=True)
        measure(size, dead_machine, healthy_first=False)


if __name__ == "__main__":
    main()
