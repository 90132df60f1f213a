"""Warns before memory, shared memory or a disk runs out, and says afterwards whether that is what killed the job."""

from msgspec.structs import replace

from sidecar.detectors.base import Detector, Run
from sidecar.detectors.shortage import ADVICE, Shortage, title, usage
from sidecar.model import Evidence, Incident, Kind, Severity
from sidecar.observations import Observation
from sidecar.observations.hardware import HOST, Capacity, OomKills
from sidecar.text import size

OOM_KILL_KEY = "memory:oom-kill"
MEMORY_KEY, SHM_KEY = "memory:low", "shm:/dev/shm"
MAX_PLACES = 64
REWORD_SECONDS = 30
MAX_LOADING_SECONDS = 1800
"""A job that shows no steps is taken to be training after this long."""
DEATH_SECONDS = 30
"""From the kill to the job's end. A large process takes many seconds to give its memory back."""
AFTERMATH_SECONDS = 120
"""From a worker's kill to the failure of a job that shows no steps."""
LAST_STEPS_SECONDS = 10
"""Steps that are reported this soon after a kill were already under way."""
SIGKILL_CODE, SIGBUS_CODE = 137, 135
STOP_CODES = (129, 130, 143)
STUCK_KINDS = (Kind.HANG, Kind.DATALOADER_STALL)


class ResourceDetector(Detector):
    wants = (Capacity, OomKills)

    def __init__(self, run: Run) -> None:
        super().__init__(run)
        self._shortages: dict[str, Shortage] = {}
        self._latest: dict[str, Capacity] = {}
        self._worded_at: dict[str, float] = {}
        self._counters_read = False
        self._any_kill_at: float | None = None
        self._memory_before_kill: Capacity | None = None
        self._kill: tuple[float, OomKills] | None = None
        """The latest that may have been in the job."""
        self._worker_kill: tuple[float, OomKills] | None = None
        """The latest that took one of its workers, by all signs."""

    def observe(self, observation: Observation) -> None:
        match observation:
            case Capacity():
                self._weigh(observation)
            case OomKills():
                self._note(observation)

    def tick(self) -> None:
        if self._worker_kill is None:
            return
        ledger, (at, kills) = self.run.ledger, self._worker_kill
        if self._outlived(at):
            self._worker_kill = None
            ledger.retire(OOM_KILL_KEY)
        elif not ledger.get(OOM_KILL_KEY) and any(i.failing and i.kind in STUCK_KINDS for i in ledger.incidents()):
            # A pool that has lost a worker often waits for it for ever.
            self._blame(kills, "one of the job's processes", "The job has been stuck since.")

    def finish(self) -> None:
        run = self.run
        if run.exit is None or run.exit.stopped_by_us:
            return
        code = run.exit.code
        if code == 0:
            run.ledger.retire(OOM_KILL_KEY)
        elif not run.ledger.is_open(OOM_KILL_KEY):
            self._explain(code)
        # A kill elsewhere on the host leaves it open: the job may have started its trainer in another cgroup.
        run.oom_ruled_out = self._counters_read and not self._recent(self._any_kill_at, AFTERMATH_SECONDS)
        run.oom_ruled_out &= not run.ledger.is_open(OOM_KILL_KEY)
        shm = self._latest.get(SHM_KEY)
        if code == SIGBUS_CODE and shm and run.ledger.is_open(SHM_KEY):
            summary = f"{title(shm)} ran out at {size(shm.limit_bytes)}, and the job died of a bus error."
            reason = "SIGBUS is what a process gets when it touches shared memory that has no room behind it."
            run.ledger.revise(SHM_KEY, severity=Severity.CRITICAL, summary=summary, reason=reason)

    def _weigh(self, capacity: Capacity) -> None:
        run, ledger = self.run, self.run.ledger
        # Memory is one resource, whichever of its limits is the nearest.
        key = MEMORY_KEY if capacity.resource == "memory" else f"{capacity.resource}:{capacity.place}"
        if key not in self._shortages:
            if len(self._shortages) >= MAX_PLACES:
                return
            self._shortages[key] = Shortage()
        self._latest[key] = capacity
        shortage, warned = self._shortages[key], ledger.is_open(key)
        loading = run.tracker.last_progress_at is None and run.now - run.started_at < MAX_LOADING_SECONDS
        if not shortage.update(capacity, run.now, loading=loading, warned=warned):
            ledger.resolve(key)
        elif shortage.in_danger(run.now) and (not warned or run.now - self._worded_at.get(key, 0) >= REWORD_SECONDS):
            warning = shortage.warning(capacity)
            if not warned:
                ledger.open(key, replace(warning, step=run.tracker.progress.step))
            ledger.revise(key, **{f: getattr(warning, f) for f in ("summary", "reason", "details", "evidence")})
            self._worded_at[key] = run.now

    def _note(self, kills: OomKills) -> None:
        now = self.run.now
        self._counters_read = kills.in_cgroup is not None or kills.on_host is not None
        if kills.in_cgroup or kills.on_host:
            self._any_kill_at = now
        if kills.on_host if kills.in_cgroup is None else kills.in_cgroup:
            self._kill, self._memory_before_kill = (now, kills), self._latest.get(MEMORY_KEY)
            if kills.lost_pids or (kills.in_cgroup and not kills.shared):
                self._worker_kill = self._kill

    def _recent(self, moment: float | None, seconds: float) -> bool:
        return moment is not None and self.run.now - moment <= seconds

    def _outlived(self, moment: float) -> bool:
        return (self.run.tracker.last_progress_at or 0) > moment + LAST_STEPS_SECONDS

    def _explain(self, code: int | None) -> None:
        if self._kill is None or code in STOP_CODES:
            return
        at, kills = self._kill
        if code == SIGKILL_CODE and self._recent(at, DEATH_SECONDS) and not self._outlived(at):
            self._blame(kills, "the job", "The job died of SIGKILL at the same time.")
        elif code is None and kills.job_gone and not self._completed():
            self._blame(kills, "the job", "The job's process vanished at the same time; its exit status is not known.")
        elif self._worker_kill and not self._outlived(at := self._worker_kill[0]):
            # Peers can wait half an hour for a dead rank. Only steps would show that the job carried on meanwhile.
            stepped = self.run.tracker.last_progress_at is not None
            if (stepped or self._recent(at, AFTERMATH_SECONDS)) and (code is not None or not self._completed()):
                self._blame(self._worker_kill[1], "one of the job's processes", "The job did not get past that.")

    def _completed(self) -> bool:
        progress = self.run.tracker.progress
        return progress.step is not None and progress.step == progress.total_steps

    def _blame(self, kills: OomKills, victim: str, outcome: str) -> None:
        memory = self._memory_before_kill
        count = kills.in_cgroup or kills.on_host
        counter = f"cgroup {kills.cgroup}" if kills.in_cgroup else HOST
        # The host's figure says nothing when the limit was in a cgroup that we could not read.
        known = memory if memory and (kills.in_cgroup or memory.place != HOST) else None
        limit = f" at the limit of {size(known.limit_bytes)}" if known else ""
        evidence = [Evidence("kernel", None, f"oom_kill of {counter} rose by {count}")]
        if kills.lost_pids and not kills.job_gone:
            evidence.append(Evidence("processes", None, f"ended then: pid {', '.join(map(str, kills.lost_pids))}"))
        incident = Incident(
            kind=Kind.HOST_OOM,
            severity=Severity.CRITICAL,
            summary=f"The kernel killed {victim} because memory ran out{limit}.",
            reason=f"The OOM kill counter of {'its cgroup' if kills.in_cgroup else HOST} rose. {outcome}",
            advice=ADVICE["memory"],
            step=self.run.tracker.progress.step,
            details={"oom_kills": count, "cgroup": kills.cgroup, "limit_bytes": known.limit_bytes if known else None},
            evidence=(*evidence, *([usage(known, " at the last look before it")] if known else [])),
        )
        self.run.ledger.open(OOM_KILL_KEY, incident)
