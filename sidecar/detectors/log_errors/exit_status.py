"""Explains the job's exit status, and the signals that it was sent."""

from sidecar.job.lifecycle import STOP_SIGNALS
from sidecar.job.state import JobView
from sidecar.model import Incident, Kind, Role, Severity
from sidecar.observations import KILLED, SIGNAL_BASE
from sidecar.observations.errors import SPECIFIC, VAGUE, Finding
from sidecar.parsing.errors.exit_codes import SHELL_CODES, STOP_ADVICE, Ending, decode_exit
from sidecar.parsing.errors.finding import finding_from_incident


def explain_exit(job: JobView) -> Finding | None:
    """The job's end as one more error message. None for a clean or unknown end that nobody asked for."""
    ended, stop_signal = job.lifecycle.exit, job.lifecycle.stop_signal
    if not ended or not (ended.code or stop_signal):
        return None
    code, signal = ended.code or 0, ended.signal
    ending = _ending(code, signal)
    if stop_signal and ending.kind is not Kind.SEGFAULT:
        return _finding(_stopped(stop_signal, ended.code), code, SPECIFIC)
    summary, reason, advice = f"The job {ending.outcome}.", "Its exit status says so.", ending.advice
    if ending.code == KILLED and job.oom_ruled_out:
        summary = "The job was killed by SIGKILL, and not by the kernel's out-of-memory killer."
        reason = "Its cgroup counted no out-of-memory kill. A memory daemon, a scheduler or a person may have sent it."
        advice = "Look in the logs of systemd-oomd or earlyoom, and of the scheduler or kubelet, for who killed it."
    elif ending.code == KILLED:
        reason = "Nothing announced the kill, which is how the kernel's out-of-memory killer acts."
    elif ending.kind is Kind.EXIT_ERROR and code not in SHELL_CODES:
        reason = "It printed no error that could be recognised."
    incident = Incident(
        kind=ending.kind,
        severity=Severity.CRITICAL,
        role=ending.role,
        summary=summary,
        reason=reason,
        advice=advice,
        details={"exit_code": code} | ({"signal": signal} if signal else {}),
    )
    return _finding(incident, ending.code, VAGUE)


def _ending(code: int, signal: str | None) -> Ending:
    ending = decode_exit(f"SIG{code - SIGNAL_BASE}" if signal else str(code))
    assert ending
    if signal and ending.kind is Kind.EXIT_ERROR:
        return ending._replace(code=code, outcome=f"was ended by {signal}")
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
        advice=STOP_ADVICE,
        details={"exit_code": code},
    )


def _finding(incident: Incident, code: int, specificity: int) -> Finding:
    return finding_from_incident(incident, rule="exit", exit_code=code, specificity=specificity)
