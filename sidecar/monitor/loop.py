"""The loop that `watch` and `attach` share: observations to the engine, snapshots to the outputs."""

import contextlib
import math
import os
import socket
import threading
import time
from collections.abc import Callable

import psutil
from msgspec.structs import replace

from sidecar.engine import Engine
from sidecar.incidents.causes import exit_status_for
from sidecar.model import BlindSpot, History, Identity, Kind, Report, Snapshot
from sidecar.monitor.calm import Calm
from sidecar.monitor.inbox import Inbox
from sidecar.monitor.nodes import NodeLink
from sidecar.monitor.plan import Plan
from sidecar.monitor.pollers import Poller
from sidecar.monitor.publisher import Publisher
from sidecar.monitor.rule_cache import load_signatures
from sidecar.monitor.slurm import ask_why_stopped
from sidecar.monitor.stop import Stopper
from sidecar.observations import CatchingUp, JobExit, LogChunk, Observation, SourceStatus, StopBegan
from sidecar.observations.checkpoints import WorkerEnded
from sidecar.observations.processes import Inspection
from sidecar.record.archive import read_report, read_series, run_folder
from sidecar.sources.checkpoints.dispatch import CheckpointWorkers
from sidecar.sources.processes import ProcessSource
from sidecar.sources.registry import JobSources
from sidecar.system.process_tree import JobTree
from sidecar.text import from_system

TICK_SECONDS, CALM_TICK_SECONDS = 1.0, 2.0
EARLY_TICK_SHARE = 0.3
"""A tick that is nearly due is done while we are awake anyway."""
NEWS_SECONDS = 0.1
"""The shortest time between two snapshots, however fast incidents change."""
QUIET_SNAPSHOT_SECONDS, CALM_SNAPSHOT_SECONDS = 5.0, 15.0
EVENTFUL_SECONDS = 60.0
"""Outputs hold some news back for a while, so every tick is published for this long after the last incident."""
SERVER_WAIT_SECONDS = 0.1
LAST_POLL_SECONDS = 2.0
"""How long a source may be silent in its last poll."""
LAST_READ_SECONDS = 8.0
LAST_CHECK_SECONDS = 5.0
"""The longest that the exit waits for checkpoints to be checked or copied."""


class Clock:
    """Unix seconds that ignore changes to the system's clock, and count a suspension."""

    def __init__(self) -> None:
        self._offset = time.time() - self._elapsed()

    def __call__(self) -> float:
        return self._offset + self._elapsed()

    @staticmethod
    def _elapsed() -> float:
        return time.clock_gettime(time.CLOCK_BOOTTIME) if hasattr(time, "CLOCK_BOOTTIME") else time.monotonic()


class Monitor:
    """Runs the engine for a live job.

    Each source polls in a thread of its own and hands its observations over through a short queue. The main thread
    feeds them to the engine, ticks it once a second, and publishes a snapshot then or as soon as an incident changes.
    While all is well, most ticks publish nothing, and the server asks for a snapshot when it has a reader. In a calm
    run, ticks and polls grow rarer too. The lock is there for the server's threads.
    """

    def __init__(
        self, plan: Plan, tree: JobTree, started_at: float, say: Callable[[str], None], *, restarted: bool = False
    ) -> None:
        settings = plan.settings
        self.hurry = threading.Event()
        """Set it to cut short the wait for deliveries and the last scrape."""
        self.ending = False
        """Set it to stop watching though the job has not ended."""
        self.on_calm: Callable[[bool], None] = lambda _: None
        """Called when the run becomes calm, and when that ends."""
        self._clock = Clock()
        self._inbox = Inbox()
        self._engine_lock = threading.RLock()
        self._has_unpublished_tick = False
        identity = Identity(plan.name, plan.run_id, socket.gethostname(), plan.labels)
        os.environ["OPENBLAS_NUM_THREADS"] = "1"  # NumPy, if a flood loads it, would start a thread for each core
        signatures = load_signatures(settings.rule_paths)
        self.engine = Engine(
            identity,
            signatures,
            started_at=started_at,
            live=True,
            stall_after=settings.stall_after,
        )
        self._job = self.engine.job
        self._tree, self._job_known = tree, False
        self.engine.redactor.learn_command(plan.command)
        self.engine.redactor.learn_environment(os.environ)
        self.engine.redactor.learn_urls(settings.urls)
        if plan.working_dir:
            self._set_working_dir(plan.working_dir)
        if restarted:
            self._carry_on(plan)
        self._publisher = Publisher(
            plan,
            self.engine.snapshot(),
            self._history,
            self.engine.guard,
            say,
            redact=self.engine.redactor.text,
            restarted=restarted,
            newer_snapshot=self._newer_snapshot,
        )
        self._processes: ProcessSource | None = None
        self._checkpoints: CheckpointWorkers | None = None
        self._pollers: list[Poller] = []
        self.stopper = Stopper(settings, tree, signatures.rules, self._publisher.remark)
        self._tick_due = self._snapshot_due = self._published_at = self._eventful_until = 0.0
        self._published_revision = 0
        self._calm, self._is_calm = Calm(self._job, settings.stall_after), False
        self._logs_in_mid_line: set[str] = set()
        self._nodes = NodeLink(plan, plan.job_folder, self.engine, self.deliver) if plan.job_folder else None

    @property
    def longest_wait_for_nodes(self) -> float:
        return self._nodes.longest_wait if self._nodes else 0.0

    def deliver(self, observation: Observation) -> None:
        """For any thread. It blocks while the engine is behind."""
        self._inbox.put(observation)

    def follow(self, sources: JobSources) -> None:
        """Watches until the job has ended, or `ending` is set."""
        self._processes = sources.processes
        self._checkpoints = CheckpointWorkers(sources.checkpoints, self._job.checkpoints, self.deliver)
        self._pollers = [Poller(source, self.deliver, self.engine.guard) for source in sources.all]
        while not (self._job.lifecycle.exit or self.ending):
            news = self.engine.table.revision != self._published_revision
            due = min(self._tick_due, self._published_at + NEWS_SECONDS) if news else self._tick_due
            if (now := self._clock()) >= due:
                self._tick_and_publish(now)
            elif self._take_next(due - now) and self._tick_due - self._clock() < EARLY_TICK_SHARE * self._tick_seconds:
                self._tick_due = 0.0
        self._has_unpublished_tick = False

    def conclude(self) -> Report:
        """Reads what is left, gives the verdict, and waits for it to be delivered."""
        while self.stopper.busy and not self.hurry.is_set():
            self._take_next(0.05)
        self._work_on_checkpoints(ending=True)  # which hands the log's last paths to the last poll
        self._drain()
        self._ask_scheduler()
        deadline = time.monotonic() + LAST_CHECK_SECONDS
        self._await_checkpoints(deadline)
        with self._engine_lock:
            self.engine.finish()
        self._await_checkpoints(deadline)  # some failures are known only now
        self._wait_for_nodes()
        with self._engine_lock:
            snapshot = self._snapshot()
            self._publisher.finish(snapshot)
        return snapshot.report

    def stopped_status(self, report: Report) -> int | None:
        """The exit status, if `--stop-on` has stopped the job here or on another node."""
        joint = self._nodes.exit_status() if self._nodes else None
        if report.state == "stopped":
            return joint or exit_status_for(report.job.root_cause if report.job else report.root_cause)
        return joint if report.status == "failed" else None

    def remark(self, text: str) -> None:
        self._publisher.remark(text)

    def write_report_so_far(self) -> None:
        """For any thread. `watch` is about to exit while the job goes on, and a script may look for its report."""
        with self._engine_lock:
            snapshot = self.engine.snapshot()
        self._publisher.write_report(snapshot)

    def await_delivery(self, report: Report) -> None:
        self._publisher.deliver(self.hurry, failed=report.status == "failed")
        if self._nodes:
            with self._engine_lock:
                self._nodes.leave(self._publisher.delivered())

    def close(self) -> None:
        self._publisher.close()

    def _take_next(self, timeout: float) -> bool:
        if (observation := self._inbox.take(timeout)) is None:
            return False
        if isinstance(observation, JobExit):
            observation = self.stopper.explain(observation)
        if not self._job_known:
            self._learn_from_job()
        had_loss = bool(self._job.progress.losses)
        with self._engine_lock:
            self.engine.observe(observation, self._clock())
            if isinstance(observation, Inspection) and (stacks := self.stopper.take_stacks(observation)):
                self.engine.observe(stacks)
        if isinstance(observation, LogChunk):
            self._note_line_end(observation)
        if isinstance(observation, SourceStatus | CatchingUp):
            self._snapshot_due = 0.0
        if not had_loss and self._job.progress.losses:  # until that is published, the run is not called healthy
            self._snapshot_due = self._tick_due = 0.0
        if isinstance(observation, WorkerEnded) and self._checkpoints:
            self._checkpoints.note_end(observation)
            self._tick_due = 0.0
        return True

    def _note_line_end(self, chunk: LogChunk) -> None:
        if chunk.data.endswith(b"\n"):
            self._logs_in_mid_line.discard(chunk.source)
        else:
            self._logs_in_mid_line.add(chunk.source)
            self._tick_due = min(self._tick_due, self._clock() + TICK_SECONDS)

    def _work_on_checkpoints(self, *, ending: bool = False) -> bool:
        """True while some are being checked or copied."""
        workers = self._checkpoints
        return bool(workers and self.engine.guard.call("CheckpointWorkers", workers.work, ending))

    def _await_checkpoints(self, deadline: float) -> None:
        while time.monotonic() < deadline and not self.hurry.is_set() and self._work_on_checkpoints(ending=True):
            self._take_next(0.05)

    def _tick_and_publish(self, now: float) -> None:
        inspect = False
        with self._engine_lock:
            if now >= self._tick_due:
                inspect = self.engine.tick(now)
                self._tick_due = math.inf
            self._set_pace(now)
            self._work_on_checkpoints()
            if self._nodes or self.engine.table.revision != self._published_revision:
                self._eventful_until = now + EVENTFUL_SECONDS
            self._has_unpublished_tick = self._eventful_until < now < self._snapshot_due
            if not self._has_unpublished_tick:
                inspect |= self._publish(now)
        if inspect and self._processes:
            self._processes.request_inspection()

    @property
    def _tick_seconds(self) -> float:
        """It takes a tick to read a bar's last state, and to tell the other nodes."""
        return CALM_TICK_SECONDS if self._is_calm and not (self._logs_in_mid_line or self._nodes) else TICK_SECONDS

    def _set_pace(self, now: float) -> None:
        news = self.engine.table.revision, self._job.attempts.current.number
        if self._is_calm != bool(self.engine.guard.call("Calm", self._calm.holds, news)):
            self._is_calm = not self._is_calm
            self.on_calm(self._is_calm)
            for poller in self._pollers:
                poller.set_calm(self._is_calm)
        self._tick_due = min(self._tick_due, now + self._tick_seconds)

    def _publish(self, now: float) -> bool:
        """True if the job is to be stopped from now."""
        snapshot = self._snapshot()
        self._published_at, self._published_revision = now, self.engine.table.revision
        self._snapshot_due = now + (CALM_SNAPSHOT_SECONDS if self._is_calm else QUIET_SNAPSHOT_SECONDS)
        if not all(incident.resolved for incident in snapshot.report.incidents):
            self._eventful_until = now + EVENTFUL_SECONDS
        self._publisher.publish(snapshot, catching_up=self._job.catching_up)
        if self._job.catching_up or not (stop := self._consider_stop(snapshot)):
            return False
        self.engine.observe(stop)
        self._snapshot()  # tells the other nodes, before they see this one die
        return True

    def _newer_snapshot(self) -> Snapshot | None:
        """For the server's threads. None if the published snapshot is as good, or the engine is busy."""
        if not (self._has_unpublished_tick and self._engine_lock.acquire(timeout=SERVER_WAIT_SECONDS)):
            return None
        try:
            is_quiet = self._has_unpublished_tick and self.engine.table.revision == self._published_revision
            return self.engine.snapshot() if is_quiet else None
        finally:
            self._engine_lock.release()

    def _snapshot(self) -> Snapshot:
        joint = self._nodes and self.engine.guard.call("NodeLink", self._nodes.snapshot, self._publisher.delivered())
        return joint or self.engine.snapshot()

    def _consider_stop(self, snapshot: Snapshot) -> StopBegan | None:
        elsewhere = self._nodes.stop_elsewhere() if self._nodes else None
        return self.stopper.consider(snapshot) or self.stopper.follow(elsewhere)

    def _ask_scheduler(self) -> None:
        lifecycle = self._job.lifecycle
        terminated = lifecycle.told_to_stop or any(
            i.kind is Kind.TERMINATED and not i.resolved for i in self._job.incidents
        )
        if (
            terminated
            and lifecycle.stopping_for is None
            and (why := ask_why_stopped(os.environ, lifecycle.stop_signal))
        ):
            with self._engine_lock:
                self.engine.observe(why)

    def _wait_for_nodes(self) -> None:
        """Publishes meanwhile, because this node may be given the job's message to send."""
        while self._nodes:
            with self._engine_lock:
                self._publisher.publish(self._snapshot())
                if not self._nodes.must_wait(hurried=self.hurry.is_set()):
                    return
            self._take_next(NEWS_SECONDS)

    def _drain(self) -> None:
        for poller in self._pollers:
            poller.stop()
        began = heard = time.monotonic()
        while not all(poller.done for poller in self._pollers) or not self._inbox.is_empty():
            if self._take_next(0.005):
                heard = time.monotonic()
            if time.monotonic() > min(heard + LAST_POLL_SECONDS, began + LAST_READ_SECONDS):
                break
        if unread := [p.name for p in self._pollers if not p.done and p.name in ("logs", "metrics")]:
            message = f"The {' and '.join(unread)} could not be read to their end in time."
            self.engine.add_blind_spot(BlindSpot("unread", message))

    def _learn_from_job(self) -> None:
        """Under `attach`, the job's command line and folder are known only once the job is found."""
        if job := self._tree.root:
            self._job_known = True
            with contextlib.suppress(psutil.Error, OSError):
                self.engine.redactor.learn_command(job.cmdline())
                self.engine.redactor.learn_environment(job.environ())
            with contextlib.suppress(psutil.Error, OSError):
                if not self.engine.identity.working_dir:
                    self._set_working_dir(job.cwd())

    def _set_working_dir(self, path: str) -> None:
        shown = self.engine.redactor.text(from_system(path))
        self.engine.identity = replace(self.engine.identity, working_dir=shown or None)

    def _history(self) -> History:
        with self._engine_lock:
            return self.engine.history()

    def _carry_on(self, plan: Plan) -> None:
        message = (
            "The monitor died and was restarted. A little output may have gone unread, and line numbers start again."
        )
        self.engine.add_blind_spot(BlindSpot("monitor_restarted", message))
        folder = run_folder(plan.settings.state_folder, plan.run_id)
        with contextlib.suppress(OSError):
            if report := read_report(folder, self._clock()):
                series = read_series(folder)
                self.engine.restore(report, series.steps_at(report.progress), series.history)
