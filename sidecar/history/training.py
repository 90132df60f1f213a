"""The curves of training, and where each attempt and incident lies on them."""

from dataclasses import dataclass
from operator import itemgetter

from sidecar.history.thinning import ThinnedCurve, curve_in
from sidecar.job.attempts import MAX_ATTEMPTS
from sidecar.job.state import JobState
from sidecar.job.steps import Count, Step
from sidecar.model import AttemptSpan, Curve, History, Incident, Number, Progress, to_number
from sidecar.observations.stretch import Stretch

MAX_LOSS_CURVES = 8
MAX_TRIAL_CURVES = 16
TRIAL_BUCKETS = 60
_NO_STRETCH = Stretch()


class _ValidationCurve:
    """An evaluation may print a value for each batch. Only the last at each position is drawn."""

    def __init__(self) -> None:
        self._settled = ThinnedCurve()
        self._latest: tuple[float, float] | None = None

    def add(self, x: float, y: float) -> None:
        if self._latest and self._latest[0] != x:
            self._settled.add(*self._latest)
        self._latest = x, y

    def curve(self) -> Curve:
        if self._latest is None:
            return []
        points = [*self._settled.curve(), (self._latest[0], to_number(self._latest[1]))]
        return sorted(points, key=itemgetter(0))


@dataclass(slots=True)
class _Span:
    """An `AttemptSpan` that is still growing."""

    start: float
    end: float
    offset: float
    seconds: float
    last_loss: Number | None = None
    number: int | None = None
    """The latest step, as the job prints it."""


class TrainingCurves:
    """Draws all attempts on one axis, the position: the training steps of the whole run so far.

    An attempt counts its own steps from its own start, or from the checkpoint that it loaded. Its span holds the offset
    between the two counts. Trials may take turns on the axis, so each of the latest also has a loss curve of its own.
    """

    def __init__(self) -> None:
        self._losses: dict[str, ThinnedCurve] = {}
        self._validation_losses: dict[str, _ValidationCurve] = {}
        self._grad_norm, self._learning_rate = ThinnedCurve(), ThinnedCurve()
        self._positions_by_time = ThinnedCurve()
        self._spans: dict[int, _Span] = {}
        self._trial_losses: dict[int, ThinnedCurve] = {}
        self._position = 0.0
        self._first_epoch = 1
        self._steps_left: int | None = None

    def add(self, step: Step, job: JobState) -> None:
        """Draws the values that the attempt's progress now shows, so that a lagging rank or file draws nothing old."""
        if step.training:
            attempt, seconds = job.attempts.all[step.origin.attempt], round(job.now - job.started_at, 1)
            progress, own_steps = attempt.steps.progress, attempt.steps.steps_total
            position = self._add_training(step, job.steps_total, progress)
            if step.gained or step.losses:
                self._extend_span(step, position, own_steps or position, seconds, progress)
            if attempt.announced and step.losses:
                self._add_to_trial(step, own_steps or position, progress)
            if step.gained and job.live and not job.catching_up:
                self._positions_by_time.add(seconds, position)
                self._first_epoch = 0 if step.epoch == 0 else self._first_epoch
                self._steps_left = _steps_left(attempt.steps.count, own_steps or 0, self._first_epoch)
        for name, value in step.validation_losses.items():
            self._add_validation(name, max(0, self._position - _steps_behind(step)), value)

    def onset_of(self, incident: Incident, seconds: float) -> tuple[float, float]:
        """The position and the time at which an incident began that is noticed now, at `seconds`."""
        span, timeline = self._spans.get(incident.attempt or 1), self._positions_by_time.curve()
        now = span.end if span else self._position
        if lasted := incident.details.get("silent_seconds") or incident.details.get("slow_seconds"):
            began = max(0.0, seconds - lasted)
            return next((float(position) for at, position in timeline if at >= began), now), began
        position = now
        if span and incident.steps_trained is not None:
            position = min(now, max(span.start, incident.steps_trained + span.offset))
        elif span and incident.step is not None and incident.step < (span.number or 0):
            position = max(span.start, now - ((span.number or 0) - incident.step))
        if position < now:
            seconds = next((at for at, reached in timeline if float(reached) >= position), seconds)
        return position, seconds

    def history(self) -> History:
        trials = {number: curve.curve() for number, curve in self._trial_losses.items()}
        return History(
            losses={name: series.curve() for name, series in self._losses.items()},
            validation_losses={name: series.curve() for name, series in self._validation_losses.items()},
            grad_norm=self._grad_norm.curve(),
            learning_rate=self._learning_rate.curve(),
            attempts={
                number: AttemptSpan(s.start, s.end, s.offset, s.seconds, s.last_loss, trials.get(number, []))
                for number, s in self._spans.items()
            },
            positions_by_time=self._positions_by_time.curve(),
            steps_left=self._steps_left,
        )

    def restore(self, history: History) -> None:
        for name, curve in history.losses.items():
            if thinned := curve_in(self._losses, MAX_LOSS_CURVES, name):
                thinned.restore(curve)
                self._position = max(self._position, thinned.end)
        for name, curve in history.validation_losses.items():
            for x, y in curve:
                self._add_validation(name, x, float(y))
        self._grad_norm.restore(history.grad_norm)
        self._learning_rate.restore(history.learning_rate)
        self._positions_by_time.restore(history.positions_by_time)
        self._steps_left = history.steps_left
        for number, span in history.attempts.items():
            self._spans[number] = _Span(span.start, span.end, span.offset, span.seconds, span.last_loss)
            if span.losses:
                self._trial_losses[number] = ThinnedCurve(TRIAL_BUCKETS)
                self._trial_losses[number].restore(span.losses)

    def _add_training(self, step: Step, steps_total: int | None, progress: Progress) -> float:
        """Returns the step's position."""
        start, earlier = self._position, step.earlier or _NO_STRETCH
        if step.losses:  # a run that prints no steps is drawn against the number of its readings
            readings = 1 if earlier.losses is None else len(earlier.losses) + 1
            self._position = max(start, steps_total) if steps_total else start + readings
        end = max(self._position, steps_total or 0)
        if step.losses:
            main = curve_in(self._losses, MAX_LOSS_CURVES, next(iter(step.losses)))
            if main and earlier.losses is not None:
                main.add_stretch(start, end - start, earlier.losses)
            for name, loss in progress.losses.items():
                if curve := curve_in(self._losses, MAX_LOSS_CURVES, name):
                    curve.add(end, float(loss))
        for curve, before, own, shown in (
            (self._grad_norm, earlier.grad_norms, step.grad_norm, progress.grad_norm),
            (self._learning_rate, earlier.learning_rates, step.learning_rate, progress.learning_rate),
        ):
            if before is not None:
                curve.add_stretch(curve.end, max(0, end - curve.end), before)
            if own is not None and shown is not None:
                curve.add(end, float(shown))
        return end

    def _extend_span(self, step: Step, position: float, own_steps: float, seconds: float, progress: Progress) -> None:
        span = self._spans.get(step.origin.attempt)
        if span is None:
            span = self._spans[step.origin.attempt] = _Span(position, position, 0, seconds)
            _keep_latest(self._spans, MAX_ATTEMPTS)
        elif not step.gained and position > span.end:  # a late row of an attempt that is over
            return
        span.end, span.offset = position, position - own_steps
        span.last_loss, span.number = progress.loss, progress.step

    def _add_to_trial(self, step: Step, own_steps: float, progress: Progress) -> None:
        curve = self._trial_losses.get(step.origin.attempt)
        if curve is None:
            curve = self._trial_losses[step.origin.attempt] = ThinnedCurve(TRIAL_BUCKETS)
            _keep_latest(self._trial_losses, MAX_TRIAL_CURVES)
        if step.earlier and step.earlier.losses is not None:
            curve.add_stretch(curve.end, max(0, own_steps - curve.end), step.earlier.losses)
        if progress.loss is not None:
            curve.add(own_steps, float(progress.loss))

    def _add_validation(self, name: str, position: float, value: float) -> None:
        if name in self._validation_losses or len(self._validation_losses) < MAX_LOSS_CURVES:
            self._validation_losses.setdefault(name, _ValidationCurve()).add(position, value)


def _keep_latest(by_attempt: dict[int, _Span] | dict[int, ThinnedCurve], count: int) -> None:
    if len(by_attempt) > count:
        del by_attempt[next(iter(by_attempt))]


def _steps_left(count: Count, steps_trained: int, first_epoch: int) -> int | None:
    """To the end of the last epoch, where the job counts in epochs and has no total of steps for the whole run."""
    if not (count.total_epochs and isinstance(count.epoch, int)):
        return None
    epochs_begun = count.epoch - first_epoch + 1
    epochs_left = max(0, count.total_epochs - epochs_begun)
    if count.step is None:
        return epochs_left if steps_trained <= epochs_begun else round(epochs_left * steps_trained / epochs_begun)
    if count.restarts and count.total_steps:
        return max(0, count.total_steps - count.step) + epochs_left * count.total_steps
    return None


def _steps_behind(step: Step) -> float:
    """A metrics file's evaluation names the training step, or else the epoch, that it followed."""
    printed = step.printed
    if not step.late or step.training:
        return 0
    if printed.step is not None and step.number is not None:
        return max(0, step.number - printed.step)
    if printed.epoch is not None and step.epoch is not None and step.epoch > printed.epoch:
        return step.position * (step.epoch - printed.epoch) / (step.epoch + 1)
    return 0
