"""Judges the errors in a log: an error that the job survives is a warning, and one that ends it is critical."""

from typing import NamedTuple

from msgspec.structs import replace

from sidecar.detectors.base import Context, Detector
from sidecar.detectors.log_errors.exit_status import (
    VANISHED_KEY,
    explain_exit,
    failed_trainer,
    not_for_memory,
    vanished,
)
from sidecar.detectors.log_errors.logged_error import LoggedError, key_of
from sidecar.incidents import causes
from sidecar.incidents.store import MAX_INCIDENTS
from sidecar.job.lifecycle import STOP_SIGNALS, Lifecycle, Work
from sidecar.job.steps import Step
from sidecar.model import Kind, Role
from sidecar.observations import LogEnd, Observation, SignalSeen
from sidecar.observations.errors import Elaboration, FailedRank, Finding, LastError, Milestone, Stage

MAX_HELD = 64
MAX_PENDING = 30
LATER_STEPS = 50
NEAR_LINES, NEAR_SECONDS = 25, 10
SAME_SAVE_SECONDS = 2
"""A file that was written this soon after an error may be what the failed save left."""
STALE_OUTPUT_SECONDS = 1.5
STALE_OUTPUT_LINES = 200
"""Steps this soon after an error may be older output, flushed late."""

_SHUTDOWN_NOISE = (Kind.EXCEPTION, Kind.COLLECTIVE_FAILURE, Kind.DATALOADER_FAILURE, Kind.CUDA_ERROR, Kind.TERMINATED)
_ENDINGS = (Kind.EXIT_ERROR, Kind.TERMINATED)
_STALLED = "The job has made no progress since."
_EXITED_CLEANLY = "The job went on, and exited with code 0."
_FIRST_OUTCOMES = {
    "fatal": "",
    "undecided": "It stays a warning until it is clear whether the job goes on.",
    "handled": "A job can go on after this message.",
}


class _PlacedFinding(NamedTuple):
    """A finding, with where the job stood when it was printed."""

    finding: Finding
    step: int | None
    lifecycle: Lifecycle
    stage: Stage | None


class LogErrorDetector(Detector):
    """Keeps each logged error pending until what follows decides it.

    A message alone rarely says whether the job caught the error. Further steps, a word of recovery or completion, or a
    clean exit resolve a pending error. A fatal message, a stall, or the end of the job or its log make it critical.
    """

    wants = (Finding, Elaboration, FailedRank, LastError, Milestone, Step, LogEnd, SignalSeen)
    per_attempt = True

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self._errors: dict[str, LoggedError] = {}
        self._pending: dict[str, LoggedError] = {}
        """The errors that the job has not got past. Under `scan`, only those of the log being read."""
        self._held: dict[tuple[str, int], _PlacedFinding] = {}
        """Plain exceptions, by source and traceback, while the rest of the traceback may yet say more."""
        self._last_error_line = 0
        self._oom_ruled_out = False

    def resume(self) -> None:
        self._errors = {i.key: LoggedError.restored(i) for i in self.job.incidents if i.from_log}
        self._pending = {key: error for key, error in self._errors.items() if not (error.resolved or error.notify)}

    def observe(self, observation: Observation) -> None:
        match observation:
            case Step() if observation.gained is not None:
                self._take_progress(observation, observation.gained)
            case Finding():
                self._take_finding(observation)
            case Elaboration(finding=finding):
                self._take_elaboration(finding)
            case FailedRank():
                self._judge_held()
                self._give_rank(observation.source, observation.rank, is_global=True)
            case LastError():
                self._take_last_error(observation)
            case Milestone():
                self._take_milestone(observation)
            case SignalSeen(number=number) if number in STOP_SIGNALS and self.job.lifecycle.stop_signal:
                self._take_stop_signal()
            case LogEnd() if not self.job.live:
                self._end_log()

    def tick(self) -> None:
        self._judge_held()
        self._review_kills()
        self._review_saves()
        if self._pending and self.job.stalled:
            self._escalate_pending(_STALLED)

    def finish(self) -> None:
        self._judge_held()
        self._review_kills()
        self._review_saves()
        ended = self.job.lifecycle.exit
        if ended and ended.stopped_by_us:
            self._withdraw_noise_of_our_stop()
        else:
            if ended and ended.code == 0 and not failed_trainer(self.job):
                self._take_clean_exit(None)
            if finding := explain_exit(self.job):
                self._judge(self._message(finding))
            elif incident := vanished(self.job.lifecycle, self.job.progress.step):
                self.store.put(VANISHED_KEY, incident)
        self._escalate_pending("The job made no progress after it.")

    def end_attempt(self) -> None:
        self._judge_held()
        for error in list(self._pending.values()):
            if error.is_stray_line or (error.handled and not error.skips_every_batch):
                self._resolve(error, "The job went on after it.")
        self._escalate_pending("The attempt made no progress after it.")

    def _message(self, finding: Finding) -> _PlacedFinding:
        return _PlacedFinding(finding, self.job.progress.step, self.job.lifecycle, self._stage())

    def _stage(self) -> Stage | None:
        """None between the stages, and where no step has been read: the log may only be in a format that we lack."""
        steps = self.job.steps_total
        if self.job.lifecycle.finished_work:
            return "finished"
        if self.job.progress.step is None:
            return None
        if (steps or 0) <= 1:
            return "start"
        return "later" if steps and steps >= LATER_STEPS else None

    def _give_rank(self, source: str, rank: int, *, is_global: bool) -> None:
        """A launcher names a rank and not its error, so the two are joined only if one error can be meant."""
        errors = [error for error in self._unhandled() if error.main.source == source]
        errors = [error for error in errors if error.main.role is Role.CAUSE] or errors
        errors = [error for error in errors if error.kind not in _ENDINGS] or errors
        if len(errors) == 1 and errors[0].kind is not Kind.TERMINATED:
            errors[0].take_rank(rank, is_global=is_global)
            self._update_incident(errors[0])

    def _take_finding(self, finding: Finding) -> None:
        if self.job.lifecycle.stopping_for is not None and self._is_noise_of_our_stop(finding):
            return
        self._last_error_line = finding.line or 0
        if finding.supersedes:
            self._held.pop((finding.source, finding.traceback_id), None)
        # Ranks print their tracebacks at the same time, so only a rank's own next message ends its wait.
        same_rank = any(held.finding.rank == finding.rank for held in self._held.values())
        if finding.rank is None or same_rank or len(self._held) >= MAX_HELD:
            self._judge_held()
        if finding.exit_code == 0:
            self._take_clean_exit(finding)
        elif finding.traceback_origin and finding.kind in (Kind.EXCEPTION, Kind.EXIT_ERROR):
            self._held[finding.source, finding.traceback_id] = self._message(finding)
        else:
            self._judge(self._message(finding))

    def _take_elaboration(self, finding: Finding) -> None:
        traceback = finding.source, finding.traceback_id
        if held := self._held.get(traceback):
            self._held[traceback] = held._replace(finding=finding)
        if (error := self._errors.get(key_of(finding))) and error.elaborate(finding):
            self._update_incident(error)

    def _take_last_error(self, last_error: LastError) -> None:
        for error in self._pending.values():
            same_log = error.main.source == last_error.evidence.source
            if error.kind is Kind.COLLECTIVE_FAILURE and same_log and not error.last_error:
                error.last_error = last_error
                self._update_incident(error)

    def _take_progress(self, step: Step, gained: int) -> None:
        self._judge_held()
        for error in list(self._pending.values()):
            if not self._came_after(step, error) or (not self.job.live and error.is_in_grace_period(step, gained)):
                continue
            if error.survived_with(step, gained):
                self._resolve(error, "The job went on training after it.")

    def _take_milestone(self, milestone: Milestone) -> None:
        self._judge_held()
        for error in self._unhandled():
            outcome = error.outcome_shown_by(milestone, self._last_error_line)
            if outcome and milestone.means == "recovered":
                error.handled, error.outcome = True, outcome
                self._update_incident(error)
            elif outcome:
                self._resolve(error, outcome)

    def _take_stop_signal(self) -> None:
        self._judge_held()
        if self.job.steps_total:
            return
        # Without visible steps, their absence says nothing against an old error that was caught.
        for error in self._unhandled():
            if not (error.critical or error.uncaught) and self.job.now - error.seen_at > NEAR_SECONDS:
                self._resolve(error, "The job ran on until it was stopped.")

    def _take_clean_exit(self, logged: Finding | None) -> None:
        """`logged` is the line that reports the exit. A shell exits with 0 whatever became of the trainer in it."""
        for error in list(self._pending.values()):
            if error.critical or error.may_end_cleanly:
                continue
            if not error.handled and self._ended_the_trainer(error, logged):
                self._escalate(error, "The trainer ended with it, although the job's exit code is 0.")
                continue
            if not error.main.quiet:
                self._put(error)  # an unconfirmed error is worth a warning after all
            if error.ended_a_process and not error.handled:
                del self._pending[error.key]
                error.outcome = "A process ended with it, and the job exited with code 0."
                self._put(error)
            else:
                self._resolve(error, _EXITED_CLEANLY)

    def _ended_the_trainer(self, error: LoggedError, logged_exit: Finding | None) -> bool:
        """True if no step followed an error that came before the work was done."""
        lifecycle = self.job.lifecycle
        if lifecycle.reached_last_step or error.after_completion:
            return False
        if error.ended_a_process:
            if lifecycle.trainer_exit and not lifecycle.trainer_exit.returncode:
                return False  # it was another of the script's programs
            # Where steps cannot be read, their absence means nothing unless the end came soon.
            return bool(self.job.steps_total) or self._is_near(error, logged_exit or error.latest)
        return lifecycle.work is Work.REMAINS and error.latest.traceback_origin == "inside"

    def _review_kills(self) -> None:
        """The kernel's counters are read a moment after a kill, so they can change what it was."""
        if self._oom_ruled_out != self.job.oom_ruled_out:
            self._oom_ruled_out = self.job.oom_ruled_out
            for error in self._pending.values():
                if error.only_sigkill:
                    self._update_incident(error)

    def _review_saves(self) -> None:
        for error in self._errors.values():
            waits = self.job.live and error.notify and not (error.resolved or error.key in self._pending)
            if waits and (self.job.checkpoints.last_saved_at or 0) > error.seen_at + SAME_SAVE_SECONDS:
                error.resolved, error.outcome = True, "A later checkpoint was saved."
                self._update_incident(error)

    def _end_log(self) -> None:
        self._judge_held()
        self._escalate_pending("The log shows no progress after it.")
        for error in self._pending.values():
            if error.critical:
                error.ended_a_log = True
        self._pending.clear()

    def _judge_held(self) -> None:
        held, self._held = self._held, {}
        for message in held.values():
            self._judge(message)

    def _judge(self, message: _PlacedFinding) -> None:
        finding, lifecycle = message.finding, message.lifecycle
        if finding.fatality != "handled":
            if _is_shutdown_noise(finding, lifecycle):
                self._add(replace(finding, fatality="handled"), message, "It came after the work was complete.")
                return
            self._reconsider_earlier_errors(finding)
            others = (error for error in self._unhandled() if error.key != key_of(finding))
            earlier = [error.as_earlier_error(near=self._is_near(error, finding)) for error in others]
            role = causes.role_of(finding, earlier, told_to_stop=lifecycle.stop_signal is not None)
            finding = replace(finding, role=role)
        if finding.exit_code and finding.rank is not None and finding.kind is not Kind.TERMINATED:
            self._give_rank(finding.source, finding.rank, is_global=False)
        if not causes.adds_nothing(finding, [error.kind for error in self._unhandled()], self.job.incidents):
            self._add(finding, message, _FIRST_OUTCOMES[finding.fatality] if finding.source else "")
        if finding.fatality == "fatal":
            ending = "failed" if finding.exit_code is None else "ended"
            self._escalate_pending(f"The job {ending} without another step.")

    def _reconsider_earlier_errors(self, finding: Finding) -> None:
        """A failure can show that a warning mattered after all, or that a stray error line did not."""
        ends_the_job = finding.kind is not Kind.EXCEPTION or finding.traceback_origin in ("top", "inside")
        for error in list(self._pending.values()):
            if error.take_frame_of_echo(finding):
                self._update_incident(error)
            if error.handled and error.leads_to(finding.kind) and ends_the_job:
                error.handled = False
            elif error.is_stray_line and finding.role is Role.CAUSE and not self._is_near(error, finding):
                self._resolve(error, "The job went on long after it.")
        only_an_exit_code = finding.exit_code is not None and finding.kind is Kind.EXIT_ERROR
        if only_an_exit_code and not self._unhandled() and not any(i.failing for i in self.job.incidents):
            for error in reversed(self._errors.values()):
                if self._only_seemed_survived(error, finding):
                    self._escalate(error, "The job exited with an error right after it.")
                    break

    def _only_seemed_survived(self, error: LoggedError, exit_status: Finding) -> bool:
        latest = error.latest
        if not error.steps_since:
            return latest.traceback_origin is not None and self._is_near(error, exit_status)
        if not (error.critical or (error.uncaught and exit_status.exit_code == 1)):
            return False
        if self.job.live:
            return (self.job.last_progress_at or 0) - error.seen_at <= STALE_OUTPUT_SECONDS
        lines_between = (exit_status.line or 0) - (latest.line or 0)
        return latest.source == exit_status.source and lines_between < STALE_OUTPUT_LINES

    def _is_near(self, error: LoggedError, finding: Finding) -> bool:
        if self.job.live:
            return self.job.now - error.seen_at <= NEAR_SECONDS
        return abs((finding.line or 0) - (error.latest.line or 0)) <= NEAR_LINES

    def _came_after(self, step: Step, error: LoggedError) -> bool:
        """False if the step may be older than the error, or belongs to an orderly stop."""
        if not self.job.live:
            return step.origin.source == error.latest.source and not error.may_be_newer_than(step)
        if step.late:  # a dying job flushes its metrics files
            return self.job.now - error.seen_at > NEAR_SECONDS
        return not (self.job.lifecycle.stop_signal and error.kind is Kind.TERMINATED)

    def _is_noise_of_our_stop(self, finding: Finding) -> bool:
        """False for more of a failure that is already critical, and for a fatal message that no signal brings about."""
        error = self._pending.get(key_of(finding))
        if error and error.critical:
            return False
        return finding.fatality != "fatal" or finding.role is Role.WRAPPER or causes.may_follow_a_stop(finding)

    def _withdraw_noise_of_our_stop(self) -> None:
        """Withdraws what came after the first critical incident, unless it is a failure in its own right."""
        first = next((incident.id for incident in self.job.incidents if incident.failing), 0)
        for error in self._unhandled():
            is_an_ending = error.kind in (Kind.TERMINATED, Kind.EXIT_ERROR) or error.main.exit_code is not None
            stands = error.outcome == _STALLED or (error.main.fatality == "fatal" and not is_an_ending)
            incident = self.store.get(error.key)
            if not stands and (not incident or incident.id > first):
                self._forget(error.key)
            elif not error.critical:
                error.handled = True

    def _unhandled(self) -> list[LoggedError]:
        """The pending errors that are critical, or may yet be."""
        return [error for error in self._pending.values() if not error.handled]

    def _add(self, finding: Finding, message: _PlacedFinding, outcome: str) -> None:
        key = key_of(finding)
        error = self._pending.get(key)
        if error is None:
            if finding.kind is Kind.EXCEPTION and len(self._pending) >= MAX_PENDING:
                self.store.note_dropped()  # the first ones, among which the cause is, stay
                return
            error = self._errors.get(key) if self.store.get(key) else None
            if error is None or not (error.ended_a_log or error.reopen_with(finding)):
                self.store.retire(key)
                error = self._errors[key] = LoggedError(finding, message.step, message.stage)
        error.add(finding, self.job.now)
        error.after_completion = message.lifecycle.announced_completion
        if not error.ended_a_log and (finding.fatality == "fatal" or not error.critical):
            error.outcome = outcome
        self._open(error)
        if len(self._errors) > 2 * MAX_INCIDENTS:
            for dropped in [key for key in self._errors if not self.store.get(key)]:
                self._forget(dropped)

    def _escalate_pending(self, outcome: str) -> None:
        for error in list(self._pending.values()):
            if not error.handled or error.skips_every_batch:
                self._escalate(error, outcome)

    def _escalate(self, error: LoggedError, outcome: str) -> None:
        if not error.critical or not self.store.is_open(error.key):
            error.critical, error.handled, error.outcome = True, False, outcome
            self._open(error)

    def _open(self, error: LoggedError) -> None:
        self._pending[error.key] = error
        if error.unconfirmed:
            self._update_incident(error)
        else:
            error.resolved = False
            self._put(error)

    def _resolve(self, error: LoggedError, outcome: str) -> None:
        del self._pending[error.key]
        if error.ended_a_log:
            return
        if error.lasting:
            error.critical, error.notify = False, True
            error.outcome = "The job went on, but nothing shows that a later save worked."
        else:
            error.resolved, error.outcome = True, outcome
        self._update_incident(error)

    def _put(self, error: LoggedError) -> None:
        incident = error.incident()
        is_wrong_guess = error.only_sigkill and self._oom_ruled_out and incident.kind is Kind.HOST_OOM
        self.store.put(error.key, not_for_memory(incident) if is_wrong_guess else incident)

    def _update_incident(self, error: LoggedError) -> None:
        if self.store.get(error.key):
            self._put(error)

    def _forget(self, key: str) -> None:
        self._errors.pop(key, None)
        self._pending.pop(key, None)
        self.store.withdraw(key)


def _is_shutdown_noise(finding: Finding, lifecycle: Lifecycle) -> bool:
    """True for what threads, helpers and destructors print as a job that has done its work goes down."""
    kind, role, origin = finding.kind, finding.role, finding.traceback_origin
    if finding.exit_code is not None:
        return False
    if kind is Kind.NATIVE_ABORT:
        return lifecycle.announced_completion and role is Role.WRAPPER
    if kind not in _SHUTDOWN_NOISE or finding.fatality == "fatal":
        return False
    lost_a_helper = origin is None and kind is Kind.EXCEPTION and role is Role.CONSEQUENCE
    in_other_thread = origin == "other_thread" and (kind is Kind.EXCEPTION or role is not Role.CAUSE)
    if lost_a_helper or in_other_thread:
        return lifecycle.may_have_finished
    own_failure = origin in ("top", "inside") and role is Role.CAUSE and kind is not Kind.COLLECTIVE_FAILURE
    return lifecycle.announced_completion and not own_failure
