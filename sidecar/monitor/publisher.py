"""Hands snapshots to the outputs, and sees the last one delivered."""

import logging
import threading
import time
from collections.abc import Callable
from pathlib import Path

from sidecar import __version__
from sidecar.guard import Guard
from sidecar.incidents.announcer import Topic, changes_between
from sidecar.model import History, Incident, Snapshot
from sidecar.monitor.log import log_changes, log_verdict, start_log
from sidecar.monitor.plan import Plan
from sidecar.outputs.base import Output, QueuedOutput
from sidecar.outputs.discovery import DiscoveryEntry
from sidecar.outputs.notices import Notices
from sidecar.outputs.record import Record
from sidecar.outputs.registry import destinations
from sidecar.outputs.report_file import ReportFile
from sidecar.outputs.server import Server
from sidecar.record.archive import run_folder
from sidecar.render.verdict import remark, verdict
from sidecar.text import from_system

DELIVERY_SECONDS = 10.0
HURRIED_DELIVERY_SECONDS = 1.0
MAX_PROBLEMS = 20

log = logging.getLogger(__name__)


class Publisher:
    """Owns the outputs and the tool's log. Works out what changed between snapshots, and tells each output.

    Each call to an output is guarded, and each problem that an output has is told to the user once.
    """

    def __init__(
        self,
        plan: Plan,
        first: Snapshot,
        history: Callable[[], History],
        guard: Guard,
        say: Callable[[str], None],
        *,
        redact: Callable[[str], str],
        restarted: bool = False,
        newer_snapshot: Callable[[], Snapshot | None] = lambda: None,
    ) -> None:
        """If `restarted`, the incidents in `first` are an earlier monitor's."""
        settings = plan.settings
        self._plan, self._guard, self._say = plan, guard, say
        self._announced = first.report.incidents
        self._was_catching_up = False
        self._reported_problems: set[str] = set()
        folder = run_folder(settings.state_folder, plan.run_id)
        has_peers = plan.job_folder is not None
        command = redact(from_system(" ".join(plan.command)))
        self._record = Record(folder, history, command=command, may_have_peers=has_peers)
        guard.call("Record", self._record.update, first, ())  # before the log: the first event marks the folder as ours
        start_log(redact, self._record, say if settings.debug else None)
        log.info("sidecar %s %s %s, run %s", __version__, "resumes" if restarted else "watches", plan.name, plan.run_id)
        self._outputs: list[Output] = [self._record, Notices(say, plan.style)]
        self._outputs += destinations(settings, folder, has_peers=has_peers)
        log.debug("Outputs: %s", ", ".join(type(output).__name__ for output in self._outputs))
        if restarted:
            for output in self._outputs:
                guard.call(type(output).__name__, output.resume, first.report)
        self._server = self._discovery = None
        if settings.listen != "off":
            self._server = Server(settings.listen, settings.expose_status, history, first, newer_snapshot)
            is_news = settings.listen.endswith(":0") if settings.listen else not restarted
            if self._server.url and is_news:
                self.remark(f"watching {plan.name}; status and metrics at {self._server.url}")
            if settings.discovery_dir:
                self._discovery = DiscoveryEntry(Path(settings.discovery_dir), self._server)
                self._outputs.append(self._discovery)
        elif settings.discovery_dir:
            self.remark("warning: --discovery-dir has no effect with --listen off.")

    def remark(self, text: str) -> None:
        self._say(remark(text, self._plan.style))

    def publish(self, snapshot: Snapshot, *, catching_up: bool = False) -> None:
        if self._server:
            self._server.update(snapshot, ())
        if catching_up:
            self._was_catching_up = True
            return
        if self._was_catching_up:
            self._was_catching_up = False
            self._announced = _with_resolved_backlog(self._announced, snapshot.report.incidents)
        changes = changes_between(self._announced, snapshot.report.incidents)
        self._announced = snapshot.report.incidents
        log_changes(changes)
        for output in self._outputs:
            self._guard.call(type(output).__name__, output.update, snapshot, changes)
        self._report_problems()

    def delivered(self) -> tuple[Topic, ...] | None:
        """The open topics that every receiver has accepted. None while a message is on its way."""
        queued = [(output, output.announced()) for output in self._outputs if isinstance(output, QueuedOutput)]
        told = [(output, topics) for output, topics in queued if topics is not None]
        if not told or any(output.pending() for output, _ in told):
            return None
        return tuple(sorted(set.intersection(*(topics for _, topics in told))))

    def finish(self, snapshot: Snapshot) -> None:
        self.publish(snapshot)
        log_verdict(snapshot.report)
        for output in self._all():
            self._guard.call(type(output).__name__, output.finish, snapshot)
        _wait_while(self._record.pending, 0.5)
        self._say(verdict(snapshot.report, self._plan.style, in_job_log=True, recorded=not self._record.problem()))

    def write_report(self, snapshot: Snapshot) -> None:
        """Writes the files that are otherwise written only at the end."""
        for output in self._outputs:
            if isinstance(output, ReportFile):
                self._guard.call(type(output).__name__, output.finish, snapshot)
                _wait_while(output.pending, HURRIED_DELIVERY_SECONDS)

    def deliver(self, hurry: threading.Event, *, failed: bool) -> None:
        """Waits, within bounds, for deliveries and for the last scrape. `hurry` cuts both short."""
        began, linger, server = time.monotonic(), self._plan.settings.linger, self._server
        _wait_while(lambda: self._pending() and not hurry.is_set(), DELIVERY_SECONDS)
        _wait_while(self._pending, min(HURRIED_DELIVERY_SECONDS, began + DELIVERY_SECONDS - time.monotonic()))
        self._report_problems()
        if self._pending():
            log.warning("Gave up waiting for a receiver or a disk")
            _wait_while(self._record.pending, 0.1)
            self.remark("Gave up waiting for a receiver or a disk: not everything was delivered.")
        if failed and linger and server and server.scrapers.expected(time.monotonic()) and not hurry.is_set():
            self.remark(f"Waiting up to {linger:g} s for Prometheus to scrape the failure. Ctrl-C skips that.")
            left = began + linger - time.monotonic()
            _wait_while(lambda: server.scrapers.expected(time.monotonic()) and not hurry.is_set(), left)

    def close(self) -> None:
        """Called last, when the run is about to be served no more."""
        if self._discovery:
            self._discovery.withdraw()
            _wait_while(self._discovery.pending, HURRIED_DELIVERY_SECONDS)

    def _all(self) -> list[Output]:
        return [*self._outputs, self._server] if self._server else self._outputs

    def _pending(self) -> bool:
        return any(self._guard.call(type(output).__name__, output.pending) for output in self._outputs)

    def _report_problems(self) -> None:
        for output in self._all():
            problem = self._guard.call(type(output).__name__, output.problem)
            if problem and problem not in self._reported_problems and len(self._reported_problems) < MAX_PROBLEMS:
                self._reported_problems.add(problem)
                self.remark(f"warning: {problem}")


def _with_resolved_backlog(announced: tuple[Incident, ...], found: tuple[Incident, ...]) -> tuple[Incident, ...]:
    """What opened and resolved in the backlog is not news."""
    known = {incident.id for incident in announced}
    return (*announced, *(incident for incident in found if incident.resolved and incident.id not in known))


def _wait_while(condition: Callable[[], bool], seconds: float) -> None:
    deadline = time.monotonic() + seconds
    while condition() and time.monotonic() < deadline:
        time.sleep(0.01)
