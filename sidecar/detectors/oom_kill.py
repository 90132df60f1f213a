"""`host_oom`, measured: the kernel's out-of-memory killer took the job or one of its workers."""

from typing import NamedTuple

from sidecar.detectors.base import Context, Detector
from sidecar.detectors.resource_forecast import ADVICE, usage
from sidecar.job.resources import OOM_AFTERMATH_SECONDS
from sidecar.model import Evidence, Incident, Kind, Severity
from sidecar.observations import KILLED, Observation
from sidecar.observations.hardware import HOST, Capacity, OomKills
from sidecar.text import size

KEY = "memory:oom-kill"
DEATH_SECONDS = 30
"""From the kill to the job's end. A large process takes many seconds to give its memory back."""
LAST_STEPS_SECONDS = 10
"""Steps that are reported this soon after a kill were already under way."""


class _Kill(NamedTuple):
    at: float
    counters: OomKills
    memory_before: Capacity | None


class OomKillDetector(Detector):
    """The kernel's counter says that something was killed, but not what. A kill counts only if the job then fails."""

    wants = (Capacity, OomKills)

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self._memory: Capacity | None = None
        self._kill: _Kill | None = None
        """The latest kill that may have been in the job."""
        self._worker_kill: _Kill | None = None
        """The latest kill that, by all signs, took one of the job's workers."""

    def observe(self, observation: Observation) -> None:
        match observation:
            case Capacity(resource="memory"):
                self._memory = observation
            case OomKills() if _may_be_in_the_job(observation):
                self._kill = _Kill(self.job.now, observation, self._memory)
                if observation.lost_pids or (observation.in_cgroup and not observation.shared):
                    self._worker_kill = self._kill

    def tick(self) -> None:
        if self._worker_kill is None:
            return
        if self._trained_on_after(self._worker_kill):
            self._worker_kill = None
            self.store.retire(KEY)
        elif self.job.stalled and not self.store.get(KEY):
            # A pool that has lost a worker often waits for it for ever.
            self._report(self._worker_kill, "one of the job's processes", "The job has been stuck since.")

    def finish(self) -> None:
        ended = self.job.lifecycle.exit
        if ended is None or ended.stopped_by_us:
            return
        if ended.code == 0 and not self.job.lifecycle.work_remains:  # otherwise a shell may hide the trainer's end
            self.store.retire(KEY)
        elif self._kill and not self.store.is_open(KEY):
            self._explain_end(self._kill, ended.code)

    def _explain_end(self, kill: _Kill, code: int | None) -> None:
        job, worker_kill = self.job, self._worker_kill
        if code == KILLED and job.now - kill.at <= DEATH_SECONDS and not self._trained_on_after(kill):
            self._report(kill, "the job", "The job died of SIGKILL at the same time.")
        elif job.lifecycle.told_to_stop or (code is None and job.lifecycle.may_have_finished):
            return
        elif code is None and kill.counters.job_gone:
            self._report(kill, "the job", "The job's process vanished at the same time; its exit status is not known.")
        elif worker_kill and not self._trained_on_after(worker_kill):
            # Peers can wait half an hour for a dead rank. Only steps would show that the job carried on meanwhile.
            shows_steps = job.last_progress_at is not None
            if shows_steps or job.now - worker_kill.at <= OOM_AFTERMATH_SECONDS:
                self._report(worker_kill, "one of the job's processes", "The job did not get past that.")

    def _trained_on_after(self, kill: _Kill) -> bool:
        return (self.job.last_progress_at or 0) > kill.at + LAST_STEPS_SECONDS

    def _report(self, kill: _Kill, victim: str, outcome: str) -> None:
        kills, memory = kill.counters, kill.memory_before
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
            step=self.job.progress.step,
            details={"oom_kills": count, "cgroup": kills.cgroup, "limit_bytes": known.limit_bytes if known else None},
            evidence=(*evidence, *([usage(known, " at the last look before it")] if known else [])),
        )
        self.store.repeat(KEY, incident)


def _may_be_in_the_job(kills: OomKills) -> bool:
    """The host's counter serves only where the cgroup's cannot be read."""
    return bool(kills.on_host if kills.in_cgroup is None else kills.in_cgroup)
