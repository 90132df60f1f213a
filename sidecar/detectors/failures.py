"""Judges the errors in a log: an error that the job survives is a warning, and one that ends it is critical."""

from msgspec.structs import replace

from sidecar.detectors.bars import bar_rate
from sidecar.detectors.base import Detector, Run
from sidecar.detectors.cases import KEY_PREFIX, STRAGGLING_STEPS, Case, is_aftermath_of_a_stop, key_of
from sidecar.detectors.docket import Docket
from sidecar.detectors.exit_status import KILLED, STOP_SIGNALS, explain_exit
from sidecar.model import Kind, Role
from sidecar.observations import Advance, LogEnd, Observation, Reading, SignalSeen
from sidecar.observations.errors import ROLE_ORDER, Elaboration, Finding, Milestone

MAX_HELD = 64
NEAR_LINES, NEAR_SECONDS = 25, 10
STALE_OUTPUT_SECONDS = 1.5
STALE_OUTPUT_LINES = 200
"""Steps this soon after an error may be older output, flushed late."""
SHRUGGED_OFF_STEPS, SHRUGGED_OFF_SECONDS = 10, 2
"""A job that trains on for this long after a signal was not stopped by it."""
SIGNAL_MEMORY_SECONDS = 900

_EXIT_ERROR_KEY = f"{KEY_PREFIX}{Kind.EXIT_ERROR}"
_SHUTDOWN_NOISE = (Kind.EXCEPTION, Kind.COLLECTIVE_FAILURE, Kind.DATALOADER_FAILURE, Kind.CUDA_ERROR, Kind.TERMINATED)
_STALLED = "The job has made no progress since."
_VERDICTS = {
    "fatal": "",
    "undecided": "It stays a warning until it is clear whether the job goes on.",
    "handled": "A job can go on after this message.",
}


class FailureDetector(Detector):
    wants = (Finding, Elaboration, Milestone, Reading, Advance, LogEnd, SignalSeen)

    def __init__(self, run: Run) -> None:
        super().__init__(run)
        self._docket = Docket(run)
        self._adopted = False
        self._held: dict[tuple[str, int], tuple[Finding, int | None]] = {}
        """Plain exceptions with their steps, while the rest of the traceback may yet say more."""
        self._reading: Reading | None = None
        self._last_error_line = 0
        self._completed = False
        self._stop_signal: int | None = None
        self._signalled_at, self._steps_since_signal = 0.0, 0

    def observe(self, observation: Observation) -> None:
        self._adopt()
        match observation:
            case Reading():
                self._reading = observation
            case Advance():
                self._advance(observation)
            case Finding():
                self._receive(observation)
            case Elaboration(finding=finding):
                if held := self._held.get((finding.source, finding.traceback_id)):
                    self._held[finding.source, finding.traceback_id] = finding, held[1]
                self._docket.elaborate(finding)
            case Milestone():
                self._milestone(observation)
            case SignalSeen(number=number) if number in STOP_SIGNALS and not self.run.stopping:
                self._signalled(number)
            case LogEnd() if not self.run.live:
                self._end_log()

    def tick(self) -> None:
        self._adopt()
        self._release()
        if self.run.now - self._signalled_at > SIGNAL_MEMORY_SECONDS:
            self._stop_signal = None
        if self._docket.pending:
            stalls = (Kind.HANG, Kind.DATALOADER_STALL)
            if any(i.kind in stalls and i.failing for i in self.run.ledger.incidents()):
                self._escalate(_STALLED)

    def finish(self) -> None:
        self._adopt()
        self._release()
        ended = self.run.exit
        if ended and ended.stopped_by_us:
            self._discard_noise_of_our_stop()
        elif ended and ended.code == 0:
            self._survive("The job went on, and exited with code 0.")
        explained = ended and ended.stopped_by_us and self._anything_failing()
        if not explained and (ending := explain_exit(self.run, self._stop_signal)):
            self._judge(ending, self.run.tracker.progress.step)
        self._escalate("The job made no progress after it.")
        if self._anything_failing(but=_EXIT_ERROR_KEY):
            self._docket.withdraw(_EXIT_ERROR_KEY)

    def _adopt(self) -> None:
        if not self._adopted:
            self._adopted = True
            self._docket.adopt()

    def _signalled(self, number: int) -> None:
        self._release()
        self._stop_signal, self._signalled_at, self._steps_since_signal = number, self.run.now, 0
        if self.run.tracker.steps_total:
            return
        # Without visible steps, their absence says nothing against an old error that was caught.
        for key, case in self._undecided_or_critical().items():
            if (
                not case.critical
                and case.latest.traceback_origin != "top"
                and self.run.now - case.seen_at > NEAR_SECONDS
            ):
                self._docket.resolve(key, "The job ran on until it was stopped.")

    def _receive(self, finding: Finding) -> None:
        if self.run.stopping and self._is_noise_of_our_stop(finding):
            return
        self._last_error_line = finding.line or 0
        if finding.supersedes:
            self._held.pop((finding.source, finding.traceback_id), None)
        rank = finding.rank
        if rank is None or len(self._held) >= MAX_HELD or any(f.rank == rank for f, _ in self._held.values()):
            self._release()
        if finding.exit_code == 0:
            self._survive("The job went on, and exited with code 0.")
            self._completed = True
        elif finding.traceback_origin and finding.kind in (Kind.EXCEPTION, Kind.EXIT_ERROR):
            self._held[finding.source, finding.traceback_id] = finding, self.run.tracker.progress.step
        else:
            self._judge(finding, self.run.tracker.progress.step)

    def _is_noise_of_our_stop(self, finding: Finding) -> bool:
        """More of a failure that is already critical is not, nor a fatal message that no signal brings about."""
        case = self._docket.pending.get(key_of(finding))
        if case and case.critical:
            return False
        return finding.fatality != "fatal" or finding.role is Role.WRAPPER or is_aftermath_of_a_stop(finding)

    def _release(self) -> None:
        held, self._held = self._held, {}
        for finding, step in held.values():
            self._judge(finding, step)

    def _judge(self, finding: Finding, step: int | None) -> None:
        if finding.fatality != "handled" and self._is_shutdown_noise(finding):
            self._docket.file(replace(finding, fatality="handled"), step, "It came after the work was complete.")
            return
        if finding.fatality != "handled":
            self._reconsider_earlier_errors(finding)
            finding = self._in_context(finding)
        if not self._adds_nothing(finding):
            self._docket.file(finding, step, _VERDICTS[finding.fatality] if finding.source else "")
        if finding.fatality == "fatal":
            self._escalate(f"The job {'failed' if finding.exit_code is None else 'ended'} without another step.")

    def _is_shutdown_noise(self, finding: Finding) -> bool:
        incident, progress = finding, self.run.tracker.progress
        if finding.exit_code is not None:
            return False
        if incident.kind is Kind.NATIVE_ABORT:
            return self._completed and incident.role is Role.WRAPPER
        if incident.kind not in _SHUTDOWN_NOISE or finding.fatality == "fatal":
            return False
        lost_a_helper = (
            not finding.traceback_origin and incident.kind is Kind.EXCEPTION and incident.role is Role.CONSEQUENCE
        )
        aside = finding.traceback_origin == "other_thread" and (
            incident.kind is Kind.EXCEPTION or incident.role is not Role.CAUSE
        )
        if aside or lost_a_helper:
            at_the_end = progress.step is not None and progress.step == progress.total_steps
            return self._completed or at_the_end
        in_main_thread = finding.traceback_origin in ("top", "inside")
        stands = in_main_thread and incident.role is Role.CAUSE and incident.kind is not Kind.COLLECTIVE_FAILURE
        return self._completed and not stands

    def _reconsider_earlier_errors(self, finding: Finding) -> None:
        """A failure can show that a warning mattered after all, or that a stray error line did not."""
        for key, case in list(self._docket.pending.items()):
            if case.handled and case.matters_after_all(finding.kind) and _ends_the_job(finding):
                case.handled = False
            elif case.is_a_stray_line and finding.role is Role.CAUSE and not self._is_near(case, finding):
                self._docket.resolve(key, "The job went on long after it.")
        only_an_exit_code = finding.exit_code is not None and finding.kind is Kind.EXIT_ERROR
        if only_an_exit_code and not self._undecided_or_critical() and not self._anything_failing():
            for key, case in reversed(self._docket.cases.items()):
                if self._only_seemed_survived(case, finding):
                    self._docket.escalate(key, "The job exited with an error right after it.")
                    break

    def _only_seemed_survived(self, case: Case, ending: Finding) -> bool:
        if not case.steps_since:
            return case.latest.traceback_origin is not None and self._is_near(case, ending)
        if not (case.critical or (case.latest.traceback_origin == "top" and ending.exit_code == 1)):
            return False
        if self.run.live:
            return (self.run.tracker.last_progress_at or 0) - case.seen_at <= STALE_OUTPUT_SECONDS
        return case.latest.source == ending.source and (ending.line or 0) - (case.latest.line or 0) < STALE_OUTPUT_LINES

    def _is_near(self, case: Case, finding: Finding) -> bool:
        if self.run.live:
            return self.run.now - case.seen_at <= NEAR_SECONDS
        return abs((finding.line or 0) - (case.latest.line or 0)) <= NEAR_LINES

    def _in_context(self, finding: Finding) -> Finding:
        """The finding as a consequence, if what came before explains it."""
        own_key, roles = key_of(finding), [finding.role]
        if self._stop_signal and is_aftermath_of_a_stop(finding) and finding.kind is not Kind.TERMINATED:
            roles.append(Role.CONSEQUENCE)
        for key, case in self._docket.pending.items():
            if key != own_key:
                roles.append(case.role_for(finding, near=self._is_near(case, finding)))
        role = max(roles, key=ROLE_ORDER.index)
        return finding if role is roles[0] else replace(finding, role=role)

    def _adds_nothing(self, finding: Finding) -> bool:
        """An exit code, or a guess at a kill, where there is better evidence."""
        if finding.kind is Kind.EXIT_ERROR and finding.specificity:
            return any(case.kind is not Kind.EXIT_ERROR for case in self._undecided_or_critical().values())
        if finding.exit_code != KILLED or finding.kind is not Kind.HOST_OOM:
            return False
        measured = (i for i in self.run.ledger.incidents() if not i.key.startswith(KEY_PREFIX))
        return finding.role is not Role.CAUSE or any(i.kind is Kind.HOST_OOM and i.failing for i in measured)

    def _advance(self, advance: Advance) -> None:
        self._release()
        self._completed = False
        if self._stop_signal:
            self._steps_since_signal += advance.steps
            long_after = self.run.now - self._signalled_at >= SHRUGGED_OFF_SECONDS
            if self._steps_since_signal >= SHRUGGED_OFF_STEPS and long_after:
                self._stop_signal = None
        redraw_steps = _redraw_steps(self._reading) if self._docket.pending else None
        with_loss = bool(self._reading and self._reading.training and self._reading.losses)
        for key, case in list(self._docket.pending.items()):
            if self._speaks_of(advance, case) and case.survives(advance.steps, redraw_steps, with_loss=with_loss):
                self._docket.resolve(key, "The job went on training after it.")

    def _speaks_of(self, advance: Advance, case: Case) -> bool:
        if not self.run.live:
            return advance.source == case.latest.source
        if self._reading and self._reading.from_file:  # a dying job flushes its metrics files, and we read them late
            return self.run.now - case.seen_at > NEAR_SECONDS
        return not (self._stop_signal and case.kind is Kind.TERMINATED)

    def _milestone(self, milestone: Milestone) -> None:
        self._release()
        self._completed |= milestone.means == "completed"
        for key, case in self._undecided_or_critical().items():
            verdict = case.outlasted_by(milestone, self._last_error_line)
            if verdict and milestone.means == "recovered":
                case.handled, case.verdict = True, verdict
                self._docket.publish(key)
            elif verdict:
                self._docket.resolve(key, verdict)

    def _end_log(self) -> None:
        self._release()
        self._escalate("The log shows no progress after it.")
        for case in self._docket.pending.values():
            case.settled |= case.critical
        self._docket.pending.clear()
        self._completed = False

    def _undecided_or_critical(self) -> dict[str, Case]:
        return {key: case for key, case in self._docket.pending.items() if not case.handled}

    def _escalate(self, verdict: str) -> None:
        for key, case in list(self._docket.pending.items()):
            if not case.handled or case.stuck:
                self._docket.escalate(key, verdict)

    def _survive(self, verdict: str) -> None:
        for key in [key for key, case in self._docket.pending.items() if not (case.critical or case.ends_quietly)]:
            self._docket.mention(key)
            self._docket.resolve(key, verdict)

    def _anything_failing(self, but: str = "") -> bool:
        return any(incident.failing and incident.key != but for incident in self.run.ledger.incidents())

    def _discard_noise_of_our_stop(self) -> None:
        """What came after the first critical incident, unless it stands on its own."""
        ledger = self.run.ledger
        first = next((incident.id for incident in ledger.incidents() if incident.failing), 0)
        for key, case in self._undecided_or_critical().items():
            is_an_ending = case.kind in (Kind.TERMINATED, Kind.EXIT_ERROR) or case.leader.exit_code is not None
            stands = case.verdict == _STALLED or (case.leader.fatality == "fatal" and not is_an_ending)
            incident = ledger.get(key)
            if not stands and (not incident or incident.id > first):
                self._docket.withdraw(key)
            elif not case.critical:
                case.handled = True


def _ends_the_job(finding: Finding) -> bool:
    """Unless it is an exception that was caught, or raised in another thread."""
    return finding.kind is not Kind.EXCEPTION or finding.traceback_origin in ("top", "inside")


def _redraw_steps(reading: Reading | None) -> int | None:
    """A bar draws itself once more as it closes, up to a second's steps further on. None if it is no bar."""
    rate = bar_rate(reading)
    return None if rate is None else max(STRAGGLING_STEPS, int(rate))
