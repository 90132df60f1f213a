"""Words the rises of all ranks and files as one incident."""

import logging

from cachetools import FIFOCache
from msgspec.structs import replace

from sidecar.detectors.base import Context, Detector
from sidecar.detectors.divergence.course import NORM_FACTOR, RATE_CHANGE_FACTOR, Baseline, Course, Proof, Rise
from sidecar.job.loss_windows import MAX_CURVES, LossPoint, LossWindow
from sidecar.job.steps import Origin, loss_in_words
from sidecar.model import Incident, Kind, Severity
from sidecar.observations import Observation
from sidecar.text import at_step

log = logging.getLogger(__name__)

KEY = "loss:divergence"
_STAYED = "has stayed up"


class DivergenceDetector(Detector):
    """Each curve has its own `Course`. The first whose rise has lasted opens the incident, and its end resolves it."""

    wants = (LossWindow,)
    per_attempt = True

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self._courses: FIFOCache[tuple[Origin, str], Course] = FIFOCache(MAX_CURVES)
        self._told: Rise | None = None
        self._told_up_to = -1
        self._inherited: Incident | None = None

    def resume(self) -> None:
        self._inherited = self.store.get(KEY) if self.store.is_open(KEY) else None

    def observe(self, observation: Observation) -> None:
        if not isinstance(observation, LossWindow):
            return
        course = self._course_of(observation)
        rise = course.rise
        course.add(observation)
        if course.rise and course.rise.told:
            self._tell(course, course.rise)
        elif rise and rise.told and self._told and _tells_of_the_same(observation, self._told):
            self._end(observation)

    def finish(self) -> None:
        for course in self._courses.values():
            course.finish()
            if course.rise and course.rise.told:
                self._tell(course, course.rise, reword=True)

    def _course_of(self, window: LossWindow) -> Course:
        """A new stage starts afresh, unless it starts from weights that have diverged."""
        key = window.origin, window.name
        course = self._courses.get(key)
        if course is None or (course.stage != window.stage and not (course.rise and course.rise.told)):
            course = self._courses[key] = Course(window)
        if (known := self._inherited) and (known.details["name"], known.rank) == (window.name, window.origin.rank):
            self._told, self._inherited = _carry_on(course, known, window), None
        return course

    def _tell(self, course: Course, rise: Rise, *, reword: bool = False) -> None:
        known = self.store.get(KEY)
        if known is None:
            if rise.onset.position <= self._told_up_to:  # a file that lags tells of the same steps
                return
        elif not (rise.proof and not known.failing) and not (reword and rise is self._told):
            return
        self._told = rise
        log.info("The loss has been above %g for %d readings; proof: %s", rise.line, rise.readings, rise.proof)
        self.store.put(KEY, _describe(course, rise))

    def _end(self, window: LossWindow) -> None:
        if known := self.store.get(KEY):
            summary = known.summary.replace(_STAYED, "stayed up for a time")
            details = known.details | {"until_steps_trained": window.position}
            self.store.put(KEY, replace(known, summary=summary, details=details))
        self.store.retire(KEY)
        self._told, self._told_up_to = None, window.position


def _tells_of_the_same(window: LossWindow, rise: Rise) -> bool:
    return window.origin.rank == rise.windows[-1].origin.rank and window.position > rise.onset.position


def _carry_on(course: Course, known: Incident, window: LossWindow) -> Rise:
    """Puts a new course into the rise that an earlier monitor had found."""
    details = known.details
    baseline = Baseline(details["best"], 0.0, details["grad_norm_before"])
    position, epoch = known.steps_trained or 0, details["epoch"]
    before = LossPoint(baseline.level, position, details["last_good_step"], epoch, known.evidence[0])
    onset = LossPoint(details["level"], position, known.step, epoch, known.evidence[-1])
    proof = Proof(details["proof"]) if details["proof"] else None
    course.start, course.ceiling = details["start"], details["highest"]
    course.rise = Rise(baseline, details["recovers_below"], before, onset, details["abrupt"], details["planned"])
    course.rise.told, course.rise.proof = True, proof
    course.rise.windows.append(window)
    return course.rise


def _describe(course: Course, rise: Rise) -> Incident:
    best, onset, last = rise.baseline, rise.onset, rise.windows[-1]
    where = at_step(onset.number, onset.epoch, last.origin.rank)
    last_good = rise.before.number if (rise.before.number or 0) < (onset.number or 0) else None
    if last_good is not None and onset.number != last_good + 1:
        where = where.replace(" at step ", f" between steps {last_good} and ")
    if rise.abrupt:
        summary = f"jumped from about {best.level:.3g} to {rise.level:.3g}{where}, and {_STAYED}."
    else:
        summary = f"began to climb{where}, and has gone from about {best.level:.3g} to {rise.level:.3g}."
    return Incident(
        kind=Kind.DIVERGENCE,
        severity=Severity.CRITICAL if rise.proof else Severity.WARNING,
        summary=f"{loss_in_words(last.name)} {summary}",
        reason=_reason(course, rise),
        advice=_advice(rise),
        step=onset.number,
        steps_trained=onset.position,
        rank=last.origin.rank,
        details={
            "name": last.name,
            "start": course.start,
            "best": best.level,
            "highest": course.ceiling,
            "level": rise.level,
            "recovers_below": rise.line,
            "grad_norm_before": best.grad_norm,
            "grad_norm": rise.grad_norm,
            "epoch": onset.epoch,
            "last_good_step": last_good,
            "until_steps_trained": last.position,
            "abrupt": rise.abrupt,
            "planned": rise.planned,
            "proof": rise.proof and rise.proof.value,
        },
        evidence=(rise.before.evidence, onset.evidence),
    )


def _reason(course: Course, rise: Rise) -> str:
    before, now = rise.baseline.grad_norm, rise.grad_norm
    steps = rise.windows[-1].position - rise.onset.position + 1
    span = f"{rise.readings:,} readings" if rise.onset.number is None else f"{steps:,} steps"
    sentences = [f"It has been far above its best level for at least {span}."]
    if rise.proof in (Proof.EXPLODED, Proof.BEYOND):
        sentences.append(f"Before, the run had held no level above {course.ceiling:.3g}.")
    elif rise.proof is Proof.BACK_AT_START:
        sentences.append(f"The run began at about {course.start:.3g}, so what it had learned is lost.")
    if before and now and now >= NORM_FACTOR * before:
        sentences.append(f"The gradient norm went from about {before:.3g} to {now:.3g} with it.")
    if not rise.proof:
        sentences.append("A harder stage or another mix of data can look the same.")
    return " ".join(sentences)


def _advice(rise: Rise) -> str:
    before, after = rise.learning_rates
    if before and after and after >= RATE_CHANGE_FACTOR * before:
        return (
            f"The learning rate rose from {before:.3g} to {after:.3g} at that point: "
            "lower its peak, or warm up to it more slowly."
        )
    if rise.abrupt:
        return (
            "A sudden jump usually comes from too high a learning rate, unclipped gradients, fp16 or fp8 overflow, or "
            "a run of bad data. Try again with a lower rate or tighter clipping; if it jumps at the same step, inspect "
            "the batches there."
        )
    return (
        "A steady climb usually comes from too high a learning rate, too little weight decay, or logits that grow "
        "without bound. Try again with a lower rate, and check that gradients are zeroed at each step."
    )
