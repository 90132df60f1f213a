"""Connects the monitor to the other nodes of its job."""

import time
import zlib
from collections.abc import Callable
from pathlib import Path

from sidecar.engine import Engine
from sidecar.incidents.announcer import Topic
from sidecar.model import Kind, Snapshot
from sidecar.monitor.plan import JobFolderPlan, Plan
from sidecar.monitor.pollers import Poller
from sidecar.monitor.termination import KILL_SECONDS, STACKS_SECONDS
from sidecar.nodes.exchange import Exchange
from sidecar.nodes.folder import JobFolder
from sidecar.nodes.messages import NodeMessage
from sidecar.nodes.peers import Peers
from sidecar.observations import Observation
from sidecar.observations.nodes import NodeActivity
from sidecar.sources.nodes import NodesSource

HURRIED_SECONDS = 3.0
"""A second signal leaves this long for hearing whether the job is being stopped, which decides the exit status."""
LEAVE_SECONDS = 1.0


class NodeLink:
    """Takes the engine's snapshots to the other nodes, and brings back what they know. For the main thread."""

    def __init__(self, plan: Plan, shared: JobFolderPlan, engine: Engine, deliver: Callable[[Observation], None]):
        settings = plan.settings
        self._engine, self._stops, self._is_one_job = engine, bool(settings.stop_on), not shared.automatic
        self._stop_seconds = STACKS_SECONDS + settings.stop_grace + KILL_SECONDS if self._stops else 0.0
        urls = sorted((*settings.webhook, *settings.alertmanager, *settings.notify))
        receivers = zlib.crc32(ascii(urls).encode()) | 1 if urls else 0
        tells_end = settings.notify_end and bool(settings.notify)
        node = NodeMessage(run_id=plan.run_id, host=engine.identity.host, receivers=receivers, can_tell_end=tells_end)
        exchange = Exchange(JobFolder(Path(shared.job_dir), shared.name), shared.job_id, node, shared.expected_nodes)
        self._peers = Peers(exchange, shared.job_dir, shared.expected_nodes, time.monotonic())
        self._source = NodesSource(self._peers)
        self._hurried_at: float | None = None
        self.snapshot(None)  # the first file must already hold what a restarted monitor has inherited
        Poller(self._source, deliver, engine.guard)

    def snapshot(self, delivered: tuple[Topic, ...] | None) -> Snapshot:
        """`delivered` is what this node's receivers have accepted, or None while something is on its way."""
        engine, peers, now = self._engine, self._peers, time.monotonic()
        peers.refresh(now)
        if (facts := peers.facts(now)) != engine.job.peers:
            engine.observe(facts)
        snapshot, lifecycle = engine.snapshot(), engine.job.lifecycle
        reason = next((i.kind for i in snapshot.report.incidents if i.id == lifecycle.stopping_for), None)
        facts_here, signalled = engine.node_facts(), lifecycle.told_to_stop
        if peers.offer(snapshot.report, facts_here, told_to_stop=signalled, stopping_for=reason, delivered=delivered):
            self._source.wake.set()
        return peers.joined(snapshot, now)

    def stop_elsewhere(self) -> Kind | None:
        """Why another node is stopping the job, if this node is to stop too.

        Slurm's tasks may be independent runs, so there a node stops only once it is seen to depend on the others.
        """
        stop, node = self._peers.stop, self._peers.exchange.node
        depends = self._is_one_job or node.status == "failed" or node.facts.activity is NodeActivity.WAITING
        return stop.kind if stop and self._stops and depends else None

    def exit_status(self) -> int | None:
        """What every node exits with that did not finish its work, if the job was stopped."""
        stop = self._peers.stop
        return stop.exit_status if stop and self._stops else None

    @property
    def longest_wait(self) -> float:
        return self._peers.longest_wait(self._stop_seconds)

    def must_wait(self, *, hurried: bool) -> bool:
        now = time.monotonic()
        if hurried and self._hurried_at is None:
            self._hurried_at = now
        out_of_time = self._hurried_at is not None and now - self._hurried_at >= HURRIED_SECONDS
        if self._peers.must_wait(now, self._stop_seconds) and not out_of_time:
            return True
        self._peers.stop_waiting()
        return False

    def leave(self, delivered: tuple[Topic, ...] | None) -> None:
        self.snapshot(delivered)
        self._peers.leave()
        self._source.wake.set()
        self._source.has_left.wait(LEAVE_SECONDS)
