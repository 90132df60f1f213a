"""Explains how the job ended: its exit status, its trainer's, or the signal that it was sent."""

from msgspec.structs import replace

from sidecar.job.lifecycle import STOP_SIGNALS, Lifecycle
from sidecar.job.state import JobView
from sidecar.model import Incident, Kind, Role, Severity
from sidecar.observations import KILLED, SIGNAL_BASE, JobExit
from sidecar.observations.errors import SPECIFIC, VAGUE, Finding
from sidecar.parsing.errors.exit_codes import SHELL_CODES, Ending, decode_exit
from sidecar.parsing.errors.finding import finding_from_incident

VANISHED_KEY = "job:vanished"


def failed_trainer(job: JobView) -> JobExit | None:
    """The status of a trainer that failed before its work was done, where the job's own status hides that."""
    lifecycle = job.lifecycle
    trainer, ended = lifecycle.trainer_exit, lifecycle.exit
    if not (trainer and trainer.returncode and ended) or ended.code or lifecycle.finished_work:
        return None
    status = JobExit.from_returncode(trainer.returncode)
    # With no steps to go by, it may be any program of the script, and scripts expect errors and end their helpers.
    crashed = trainer.returncode < 0 and _ending(status).kind is not Kind.TERMINATED
    return status if job.steps_total or crashed else None


def explain_exit(job: JobView) -> Finding | None:
    """The job's end as one more error message. None for a clean or unknown end that nobody asked for."""
    trainer = failed_trainer(job)
    ended, stop_signal = trainer or job.lifecycle.exit, job.lifecycle.stop_signal
    if not ended or not (ended.code or stop_signal):
        return None
    code, ending = ended.code or 0, _ending(ended)
    if stop_signal and ending.kind is not Kind.SEGFAULT:
        return _finding(_stopped(stop_signal, ended.code), code, SPECIFIC)
    reason = "Its exit status says so."
    if ending.code == KILLED:
        reason = "Nothing announced the kill, which is how the kernel's out-of-memory killer acts."
    elif ending.kind is Kind.EXIT_ERROR and code not in SHELL_CODES:
        reason = "It printed no error that could be recognised."
    if trainer:
        reason += " The shell round it went on, so the job's own exit status does not show this."
    incident = Incident(
        kind=ending.kind,
        severity=Severity.CRITICAL,
        role=ending.role,
        summary=f"The {'trainer' if trainer else 'job'} {ending.outcome}.",
        reason=reason,
        advice=ending.advice,
        details={"exit_code": code} | ({"signal": ended.signal} if ended.signal else {}),
    )
    return _finding(incident, ending.code, VAGUE)


def not_for_memory(incident: Incident) -> Incident:
    """An incident that guessed at the out-of-memory killer, once the kernel's counters have ruled that out."""
    victim = f"Process {incident.details['pid']}" if "pid" in incident.details else "A process of the job"
    return replace(
        incident,
        kind=Kind.EXIT_ERROR,
        summary=f"{victim} was killed by SIGKILL, and not by the kernel's out-of-memory killer.",
        reason="The kernel counted no such kill. A memory daemon, a scheduler or a person may have sent the signal.",
        advice="Look in the logs of systemd-oomd or earlyoom, and of the scheduler or kubelet, for who killed it.",
    )


def vanished(lifecycle: Lifecycle, step: int | None) -> Incident | None:
    """For a job that is gone before its last step, with an exit status that could not be seen."""
    if not lifecycle.exit or lifecycle.exit.code is not None or not lifecycle.work_remains:
        return None
    if lifecycle.trainer_exit:  # its status tells more
        return None
    if lifecycle.printed_since_step:
        severity, reason = Severity.WARNING, "Its last lines show no error, so it may have stopped early on purpose."
    else:
        severity, reason = Severity.CRITICAL, "It printed nothing after that step, as when a process is killed."
    return Incident(
        kind=Kind.EXIT_ERROR,
        severity=severity,
        role=Role.WRAPPER,
        summary="The job ended before its last step, and its exit status could not be seen.",
        reason=reason,
        advice="Ask the scheduler, and `dmesg`, what ended it. `sidecar watch` and --exit-file show the status.",
        step=step,
        notify=True,
    )


def _ending(ended: JobExit) -> Ending:
    code = ended.code or 0
    ending = decode_exit(f"SIG{code - SIGNAL_BASE}" if ended.signal else str(code))
    assert ending
    if ended.signal and ending.kind is Kind.EXIT_ERROR:
        return ending._replace(code=code, outcome=f"was ended by {ended.signal}")
    return ending


def _stopped(stop_signal: int, code: int | None) -> Incident:
    then = "" if code in (None, SIGNAL_BASE + stop_signal) else f", and exited with code {code}"
    if code == KILLED:
        then = ", and killed when it did not end in time"
    return Incident(
        kind=Kind.TERMINATED,
        severity=Severity.CRITICAL,
        role=Role.CAUSE,
        summary=f"The job was stopped from outside with {STOP_SIGNALS[stop_signal]}{then}.",
        reason="The signal was seen on its way to the job.",
        advice=_ending(JobExit.from_returncode(-stop_signal)).advice,
        details={"exit_code": code},
    )


def _finding(incident: Incident, code: int, specificity: int) -> Finding:
    guess = code == KILLED and incident.kind is Kind.HOST_OOM
    return finding_from_incident(incident, rule="exit", exit_code=code, specificity=specificity, only_sigkill=guess)
