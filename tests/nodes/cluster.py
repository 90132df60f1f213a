"""A job's nodes with real files, a clock that the caller drives, and no threads. The benchmark uses it too."""

import random
from collections import Counter

from msgspec.structs import replace

from sidecar.incidents.announcer import Announcer
from sidecar.incidents.causes import diagnose
from sidecar.model import RETRYABLE_KINDS, Incident, Kind, Report, Role, Severity, Snapshot
from sidecar.nodes.exchange import Exchange
from sidecar.nodes.folder import JobFolder, job_folder_name
from sidecar.nodes.messages import NodeMessage
from sidecar.nodes.peers import Peers
from sidecar.observations.nodes import NodeActivity, NodeFacts

TICK = 0.25
STOP_SECONDS = 45


class CountingFolder(JobFolder):
    def __init__(self, job_dir, load):
        super().__init__(job_dir, job_folder_name("118", []))
        self.load, self.error = load, None

    def _list(self, folder):
        names = super()._list(folder)
        self.load.update(listings=1, names=len(names))
        return names

    def _read(self, path):
        data = super()._read(path)
        self.load.update(reads=1, bytes=len(data or b""))
        return data

    def _write(self, launch, name, data):
        if self.error:
            raise self.error
        super()._write(launch, name, data)
        self.load.update(writes=1, bytes=len(data))


class Node:
    """Does with `Peers` what the monitor does. `sent` is shared: it is what a person gets."""

    def __init__(self, cluster, number, *, expected, receivers=1):
        self.cluster, self.host = cluster, f"n{number}"
        self.run_id = f"20270115-080000-{cluster.random.getrandbits(48):012x}"
        self.skew = cluster.random.uniform(-1e6, 1e6)
        self.folder = CountingFolder(cluster.job_dir, cluster.load)
        message = NodeMessage(run_id=self.run_id, host=self.host, receivers=receivers, can_tell_end=True)
        self.peers = Peers(Exchange(self.folder, "118", message, expected), str(cluster.job_dir), expected, self.now)
        self.facts = NodeFacts(ranks=(number,), world_size=cluster.size)
        self.incidents, self.state, self.exit_code = (), "running", None
        self.stopping_for, self.told_to_stop = None, False
        self.alive, self.frozen, self.can_send = True, False, True
        self.announcer = Announcer()
        self.report, self.printed = None, set()
        self._poll_at = cluster.now + cluster.random.random()
        self._publish_at = cluster.now + cluster.random.random()

    @property
    def now(self):
        return self.cluster.now + self.skew

    def add(self, kind, role=Role.CAUSE, severity=Severity.CRITICAL, **fields):
        usual = {"summary": f"{kind} here.", "advice": "Look.", "rank": self.facts.ranks[0]}
        usual |= {"retryable": kind in RETRYABLE_KINDS, "host": self.host, "run_id": self.run_id}
        number = len(self.incidents) + 1
        self.incidents += (Incident(id=number, kind=kind, role=role, severity=severity, **usual | fields),)

    def end(self, kind=None, role=Role.CAUSE, **fields):
        if kind:
            self.add(kind, role, **fields)
        self.state, self.exit_code = "exited", 1 if self.incidents else 0

    def lose_peer(self):
        self.end(Kind.COLLECTIVE_FAILURE, Role.CONSEQUENCE)

    def wait_for_peer(self):
        self.know(activity=NodeActivity.WAITING)

    def know(self, **facts):
        self.facts = replace(self.facts, **facts)

    def tick(self):
        now = self.cluster.now
        if self.facts.activity is NodeActivity.ADVANCING and self.state == "running":
            self.know(steps=self.facts.steps + 1)
        if now >= self._publish_at or self.state != "running":
            self._publish_at = now + 1
            self._publish()
        if self.state != "running" and not self.peers.must_wait(self.now, STOP_SECONDS):
            self.peers.stop_waiting()
            self._publish()
            self._publish()
            self.peers.leave()
            self.alive, self._poll_at = False, now
        if now >= self._poll_at and not self.frozen:
            try:
                self._poll_at, self.peers.error = now + self.peers.exchange.poll(self.now) + 0.01, None
            except OSError as error:
                self.peers.error = error.strerror

    def _publish(self):
        root, incidents = diagnose(self.incidents)
        status = "failed" if root else "degraded" if incidents else "healthy"
        report = Report(
            run="big",
            run_id=self.run_id,
            host=self.host,
            state=self.state,
            status=status,
            root_cause=root,
            incidents=incidents,
        )
        self.peers.refresh(self.now)
        delivered = tuple(self.announcer.standing()) if self.can_send else None
        said = {"told_to_stop": self.told_to_stop, "stopping_for": self.stopping_for, "delivered": delivered}
        if self.peers.offer(report, self.facts, **said):
            self._poll_at = self.cluster.now
        snapshot = self.peers.joined(Snapshot(now=self.now, report=report), self.now)
        self.report, self.tells_end = snapshot.report, snapshot.tells_end
        if snapshot.job_settled and self.verdict:
            self.printed.add(self.verdict)
        if self.can_send and self.peers.exchange.node.receivers:
            self.cluster.sent += [(n.event, n.incident.kind, n.incident.host) for n in self.announcer.update(snapshot)]

    @property
    def verdict(self):
        cause = self.report.job.root_cause if self.report and self.report.job else None
        return (cause.kind, cause.host) if cause else None


class Cluster:
    """Node 0 prints the steps. Each node's clock is wrong by days."""

    def __init__(self, job_dir, size, *, seed=0, expected=0, start_seconds=5):
        self.job_dir, self.size, self.now = job_dir, size, 0.0
        self.random, self.load, self.sent = random.Random(seed), Counter(), []
        self.nodes = [Node(self, number, expected=expected) for number in range(size)]
        self.nodes[0].know(activity=NodeActivity.ADVANCING, limit_seconds=20, shows_loss=True)
        self.run(start_seconds)

    @property
    def gatherer(self):
        return next(n for n in self.nodes if n.peers.exchange.summary.gatherer == n.run_id)

    def alive(self):
        return [node for node in self.nodes if node.alive]

    def but(self, *nodes):
        return [node for node in self.nodes if node not in nodes]

    def run(self, seconds):
        for _ in range(round(seconds / TICK)):
            self.now += TICK
            for node in self.random.sample(self.alive(), len(self.alive())):
                node.tick()

    def run_until(self, condition, limit=120):
        """The seconds that it took."""
        began = self.now
        while not condition():
            assert self.now - began < limit
            self.run(TICK)
        return self.now - began

    def run_to_the_end(self):
        return self.run_until(lambda: not self.alive())
