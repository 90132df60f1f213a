"""Tells apart the launches, restarts, trials and folds that one run's output holds."""

import math
from dataclasses import dataclass
from datetime import datetime
from typing import Literal

from cachetools import FIFOCache

from sidecar.job.loss_windows import LossWindows
from sidecar.job.steps import MAX_ORIGINS, Step, StepTracker
from sidecar.model import Attempt, Kind, Role
from sidecar.observations import Reading
from sidecar.observations.errors import Finding, Milestone
from sidecar.parsing.names import MAX_LOSS_NAMES, RAY_TAG, TRIAL_TAG

MAX_ATTEMPTS = 1000
STEPS_AS_PROOF = 3
"""A line such as "best epoch 1, loss 0.4" looks like a new start too, so a curve must go on this far to be one."""
LEAST_FALL = 0.3
"""A loss that had fallen by this share of its first value, and is back near that value, has started again."""
BACK_NEAR_START = 0.6
LINES_FURTHER, LINES_AS_PROOF = 20, 200
"""A launch that shows no step is one once it has printed this much more than the one that crashed, or this much."""
BUFFER_BYTES = 8192
"""How much of its output Python holds back when it writes to a file."""

Start = Literal["launch", "trial", "loop"]
"""A new process; a trial or fold that the log announces; or a curve that starts again within one process."""


def fits_in_buffer(first_line: int, reading: Reading) -> bool:
    """Whether Python could have held back everything from that line to the reading, taking all lines to be as long."""
    return ((reading.line or 0) - first_line) * len(reading.text) <= BUFFER_BYTES


@dataclass(slots=True)
class _Curve:
    """Where one origin's readings began and now stand."""

    first: Reading
    last: Reading
    first_loss: float | None = None
    last_loss: float | None = None
    epoch: float | None = None
    """That of the last reading, which may have been printed on a line of its own."""


class AttemptState:
    def __init__(self, number: int, start: Start) -> None:
        self.number, self.start = number, start
        self.name: str | None = None
        self.announced = start == "trial"
        """The log calls it a trial or a fold, so others will follow."""
        self.steps = StepTracker(number)
        self.loss_windows = LossWindows()
        self.first_step: int | None = None
        self.step_of_last_loss: int | None = None
        self.advances = 0
        self.has_errors = False
        self.has_exit = False
        """The log has reported the end of one of its processes."""
        self.has_crash = False
        """An error of its own has ended a process."""
        self.crashed_at_start = False
        """Its program ended in a traceback before any step."""
        self.in_doubt_from: int | None = None
        """Its first line, while its steps may all be the crashed launch's, which a pipe delivered late."""
        self.was_closed = False
        """A study has said that this trial is over, so it has outlived the trial's errors."""
        self.is_guess = False
        """Only a line that looks like a start began it, as the first of an evaluation may."""
        self.ended_at: datetime | None = None
        self.curves: FIFOCache[tuple[str, int | None], _Curve] = FIFOCache(MAX_ORIGINS)
        self.validation_losses: FIFOCache[str, float] = FIFOCache(MAX_LOSS_NAMES)

    @property
    def last_step(self) -> int | None:
        """The step of its latest loss, where it shows one: its bar may already count the next attempt's steps."""
        return self.steps.count.step if self.step_of_last_loss is None else self.step_of_last_loss

    @property
    def is_empty(self) -> bool:
        return self.step_of_last_loss is None and not self.curves and not self.has_errors

    @property
    def is_proven(self) -> bool:
        return not self.is_guess or self.advances >= STEPS_AS_PROOF


class AttemptTracker:
    """Decides which attempt each reading and error belongs to.

    A trial is known by a name on its lines or in a heading. Without one, a new attempt begins when the count of steps
    goes back after an error, when the epochs start again, or when both the steps and the loss are back at their start.
    A heading only announces an attempt: it begins with its first step or error, so a closing summary begins none.
    """

    def __init__(self) -> None:
        self.current = AttemptState(1, "launch")
        self.all = {1: self.current}
        self._by_name: dict[str, AttemptState] = {}
        self._by_settings: FIFOCache[str, str] = FIFOCache(MAX_ATTEMPTS)
        self._announced: tuple[Start, str | None] | None = None
        self._after_error: Start | None = None
        """How a next attempt would start: an error since the last step has ended the process, or only a function."""
        self._alive_after_error = False
        self._steps_since_error = 0
        self._last_error: Finding | None = None
        self._launch_line = 0
        self._proving_line: int | None = None
        """The line by which the announced launch, if it prints no error, has got further than the one before."""
        self._files: FIFOCache[str, tuple[AttemptState, int]] = FIFOCache(MAX_ORIGINS)
        self._closed = False

    def restore(self, attempts: tuple[Attempt, ...]) -> None:
        """Carries on from an earlier monitor."""
        for before, attempt in zip((None, *attempts), attempts, strict=False):
            start: Start = "launch" if not (attempt.trial and before and before.trial) else "loop"
            state = self.current = AttemptState(attempt.number, start)
            state.first_step, state.step_of_last_loss, state.advances = (
                attempt.first_step,
                attempt.last_step,
                STEPS_AS_PROOF,
            )
            state.name, state.announced = attempt.name, attempt.trial and attempt.name is not None
            self.all = {**(self.all if before else {}), attempt.number: state}
            if attempt.name:
                self._by_name[attempt.name] = state

    @property
    def shown(self) -> AttemptState:
        """The attempt whose progress is the run's."""
        attempt = self.current
        while not attempt.is_proven and attempt.number - 1 in self.all:
            attempt = self.all[attempt.number - 1]
        return attempt

    def close(self) -> None:
        """Begins no more attempts. A saved log cannot be lined up with those read before it."""
        self._closed = True

    def route(self, reading: Reading) -> AttemptState:
        """The attempt that the reading belongs to, which it may begin."""
        if reading.from_file:
            return self._route_row(reading)
        if not reading.training or self._closed:
            return self.current
        if tag := TRIAL_TAG.search(reading.text):
            self._enter(f"{tag[1].lower()} {int(tag[2])}", announced=True)
        elif tag := RAY_TAG.search(reading.text):
            self._enter(tag[1], announced=len(self._by_name) > 1 or (self.current.name or tag[1]) != tag[1])
        elif self._announced and (reading.losses or reading.epoch is not None or self._announced[1]):
            trains_on = bool(reading.losses) and (reading.step or 0) > (self.current.last_step or math.inf)
            self._begin(*self._announced, is_guess=self._announced[0] == "launch" and not trains_on)
        elif reading.losses and (start := self._start_shown_by(reading)):  # a bare bar may be an evaluation's
            is_first_curve = not self.current.curves
            self._begin(start, is_guess=self._after_error is None)
            self.current.in_doubt_from = (reading.line or 0) if is_first_curve else None
        return self.current

    def note_step(self, attempt: AttemptState, step: Step) -> None:
        if step.gained is not None and self._after_error:
            self._alive_after_error = True
        if step.validation_losses:
            attempt.validation_losses.update(step.validation_losses)
        if not step.training:
            return
        reading, count = step.printed, attempt.steps.count
        if attempt.in_doubt_from is not None and not fits_in_buffer(attempt.in_doubt_from, reading):
            attempt.in_doubt_from = None
        if reading.losses and not reading.from_file:
            key = reading.source, reading.rank
            curve = attempt.curves.get(key)
            if curve is None:
                curve = attempt.curves[key] = _Curve(reading, reading)
            curve.last, curve.epoch = reading, count.epoch
            if (loss := step.losses.get(step.main_loss or "")) is not None:
                curve.first_loss, curve.last_loss = loss if curve.first_loss is None else curve.first_loss, loss
        if step.gained is not None:
            advances = max(1, step.shown)
            attempt.advances += advances
            self._steps_since_error += advances
            if self._steps_since_error > STEPS_AS_PROOF:  # other ranks print a few more
                self._after_error = None
        is_current = step.gained is not None or step.number == count.step  # another line may have led
        if step.losses and step.number is not None and is_current:
            attempt.step_of_last_loss = step.number
            attempt.first_step = step.number if attempt.first_step is None else attempt.first_step

    def note_finding(self, finding: Finding) -> None:
        if finding.fatality == "handled" or finding.exit_code == 0:
            return
        is_traceback = finding.traceback_origin in ("top", "inside")
        is_new = self._is_new_failure(finding)
        is_of_announced = self._announced == ("launch", None) and is_new
        if is_new and self.current.start == "launch":
            self.current.is_guess = False  # it has begun like the last one, and has now ended by itself
        self._last_error, self._proving_line = finding, None
        if self._announced and (self._announced[1] or is_of_announced):
            self._begin(*self._announced)
        elif finding.kind is Kind.TERMINATED and self._after_error == "launch" and self._alive_after_error:
            self._begin("launch")  # what was stopped had started after the last process ended
        self.current.has_errors, self._steps_since_error = True, 0
        self.current.has_exit |= bool(finding.exit_code)
        self.note_crash(finding)
        if (is_traceback or finding.kind is not Kind.EXCEPTION) and not self._after_error:
            self._after_error = "loop"

    def note_crash(self, finding: Finding) -> None:
        """In a chain of exceptions, only the last shows whether the first has ended the process."""
        self.current.has_crash |= finding.traceback_origin == "top" or bool(finding.exit_code)
        if finding.traceback_origin == "top":
            is_whole_job = finding.rank is None and finding.kind is not Kind.TERMINATED
            self.current.crashed_at_start = is_whole_job and not (self.current.advances or finding.precedes_flush)
        if finding.ends_a_process:
            self._after_error, self._alive_after_error = "launch", False

    def _is_new_failure(self, finding: Finding) -> bool:
        """False for what the launch that crashed may yet print: a slow rank starts, and loses the one that crashed."""
        if finding.kind is Kind.TERMINATED and self._last_error and self._last_error.rule == finding.rule:
            return True
        if finding.traceback_origin not in ("top", "inside") or finding.kind is Kind.COLLECTIVE_FAILURE:
            return False
        return finding.role is Role.CAUSE or (finding.role is Role.CONSEQUENCE and self.current.has_exit)

    def note_milestone(self, milestone: Milestone) -> None:
        name, current = milestone.name, self.current
        match milestone.means:
            case _ if self._closed:
                pass
            case "launch" if self._after_error == "launch":
                self._announced = "launch", None
                lines_needed = min(milestone.line - self._launch_line + LINES_FURTHER, LINES_AS_PROOF)
                self._launch_line, self._proving_line = milestone.line, milestone.line + lines_needed
            case "paused" if milestone.line > (self._proving_line or math.inf):
                if self._announced == ("launch", None):
                    self._begin("launch")
                elif current.start == "launch":
                    current.is_guess = False
            case "launch_ended":
                if self._announced == ("launch", None):
                    self._begin("launch")
                self._announced = "launch", None
            case "trial" if milestone.settings and not name:
                if (known := self._by_settings.get(milestone.settings)) in self._by_name:
                    self._enter(known, announced=True)
            case "trial" if name not in self._by_name:
                self._announced = "trial", name
                if name and milestone.settings:
                    self._by_settings[milestone.settings] = name
            case "trial_ended" if name and name not in self._by_name and (ended := self._overtaken(milestone)):
                self._name(ended, name, announced=True)
                ended.was_closed = True
                current.start, current.announced, current.is_guess = "trial", True, False
            case "trial_ended" if name:
                if name not in self._by_name and current.name is None:
                    self._name(current, name, announced=True)
                elif name not in self._by_name:
                    self._begin("trial", name)
                self._announced, self._by_name[name].was_closed = ("trial", None), True

    def _overtaken(self, end: Milestone) -> AttemptState | None:
        """The trial that has ended, if the next one's first steps came through another stream, and reached us first."""
        current, before = self.current, self.all.get(self.current.number - 1)
        if not before or before.name or current.start != "loop" or current.advances >= before.advances:
            return None
        return None if any(source == end.source for source, _ in current.curves) else before

    def _route_row(self, reading: Reading) -> AttemptState:
        """A file lags behind the log: its rows stay with their attempt until they start again, or pass its end."""
        attempt, last = self._files.get(reading.source, (self.current, 0))
        step = reading.step
        if step is None or step < last or step > (attempt.last_step or 0):
            attempt = self.current
        if reading.training:
            self._files[reading.source] = attempt, step or 0
        return attempt

    def _start_shown_by(self, reading: Reading) -> Start | None:
        curve = self.current.curves.get((reading.source, reading.rank))
        if curve is None:
            is_relaunch = self.current.crashed_at_start and not (self.current.curves or self.current.announced)
            return self._after_error if is_relaunch else None
        first, last = curve.first, curve.last
        if reading.epoch is not None and last.epoch is not None and reading.epoch != last.epoch:
            went_back = reading.epoch < last.epoch
            # Ranks that print without a prefix may be one epoch apart.
            far = last.epoch - reading.epoch >= 2 or (isinstance(last.epoch, float) and last.epoch > 4 * reading.epoch)
            started_again = far and reading.epoch <= (reading.epoch if first.epoch is None else first.epoch)
        elif reading.step is not None and last.step is not None:
            went_back = reading.step < last.step - 1
            is_next_epoch = curve.epoch is not None and (self.current.steps.count.epoch or 0) > curve.epoch
            at_start = went_back and last.epoch is None and not is_next_epoch and reading.step <= (first.step or 0)
            started_again = at_start and _loss_is_back_at_start(curve, reading)
        else:
            return None
        if went_back and self._after_error:
            return "loop" if self.current.announced else self._after_error
        return "loop" if started_again else None

    def _enter(self, name: str, *, announced: bool) -> None:
        """Trials that run side by side take turns."""
        if name in self._by_name:
            self.current, self._announced = self._by_name[name], None
        elif self.current.name is None and (self.current.is_empty or not self.current.is_proven):
            self._name(self.current, name, announced=announced)
        else:
            self.current.announced |= self.current.name is not None
            self._begin("trial", name)

    def _begin(self, start: Start, name: str | None = None, *, is_guess: bool = False) -> None:
        if self._closed:
            return
        self._announced, self._after_error = None, None
        if not (self.current.is_empty and self.current.name is None):
            self.current = AttemptState(max(self.all) + 1, start)
            self.all[self.current.number], self.current.is_guess = self.current, is_guess
        if len(self.all) > MAX_ATTEMPTS:
            self._by_name.pop(self.all.pop(min(self.all)).name or "", None)
        if name:
            self._name(self.current, name, announced=True)

    def _name(self, attempt: AttemptState, name: str, *, announced: bool) -> None:
        attempt.name, attempt.announced, self._announced = name, announced, None
        attempt.is_guess = False
        if attempt.start == "loop":
            attempt.start = "trial"
        self._by_name[name] = attempt


def _loss_is_back_at_start(curve: _Curve, reading: Reading) -> bool:
    """Steps alone start again with each epoch, too."""
    first, last, loss = curve.first_loss, curve.last_loss, next(iter(reading.losses.values()), math.nan)
    if first is None or last is None or not math.isfinite(loss):
        return False
    if not math.isfinite(last):
        return not math.isfinite(first) or abs(loss - first) <= LEAST_FALL * abs(first)
    fall = first - last
    return fall > LEAST_FALL * abs(first) and loss - last > BACK_NEAR_START * fall
