"""How fast a run trains, and how long it has to go."""

import math
from itertools import pairwise

from sidecar.model import Curve, History, Report
from sidecar.render import words
from sidecar.text import span

WINDOWS = 60
LEAST_WINDOW_SECONDS = 2.0
"""Output reaches us in batches, so a shorter time says little about the pace."""
LEAST_SILENCE_SECONDS = 15.0
RECENT_SHARE = 0.2
"""The present pace is that of this last share of the run, which is long enough to hold evaluations and saves."""


def watched_seconds(report: Report, history: History) -> float:
    """The monitor may outlast the job."""
    if report.started_at and report.ended_at:
        return min(history.seconds, (report.ended_at - report.started_at).total_seconds())
    return history.seconds


def silence(history: History, end: float) -> float:
    """The time from the last step to `end`, if that is far longer than the usual gaps. Otherwise 0."""
    times = [at for at, _ in history.positions_by_time[-10:]]
    usual = max((later - earlier for earlier, later in pairwise(times)), default=math.inf)
    return end - times[-1] if times and end - times[-1] > max(LEAST_SILENCE_SECONDS, 2 * usual) else 0.0


def step_seconds(history: History) -> float | None:
    """The time that a step has taken lately."""
    if not (points := history.positions_by_time):
        return None
    end, reached = points[-1]
    since = end - max(LEAST_WINDOW_SECONDS, RECENT_SHARE * (end - points[0][0]))
    start, position = next((point for point in reversed(points) if point[0] <= since), points[-1])
    steps = float(reached) - float(position)
    return (end - start) / steps if steps > 0 else None


def time_left(report: Report, history: History) -> tuple[str, str] | None:
    """Such as "40 min" and "to step 900". None unless the run is under way and says how far it has to go."""
    progress, seconds = report.progress, step_seconds(history)
    if report.state != "running" or words.job_cause(report) or not seconds:
        return None
    if history.steps_left is not None:
        steps, goal = history.steps_left, "to the last epoch's end"
    elif progress.total_steps and progress.step is not None:
        steps, goal = progress.total_steps - progress.step, f"to step {progress.total_steps:,}"
    else:
        return None
    if report.attempts and report.attempts[-1].trial:
        goal += " of this trial"
    return (span(steps * seconds), goal) if steps > 0 else None


def steps_per_second(history: History, end: float) -> Curve:
    """By time, averaged over windows. An unusual silence up to `end` is drawn as 0."""
    if not (points := history.positions_by_time):
        return []
    width = max(LEAST_WINDOW_SECONDS, (points[-1][0] - points[0][0]) / WINDOWS)
    edges = [points[0]]
    for point, following in zip(points[1:], [*points[2:], None], strict=False):
        ends_a_burst = following is None or following[0] > point[0]
        if point[0] - edges[-1][0] >= width and ends_a_burst:
            edges.append(point)
    curve: Curve = []
    for (start, before), (stop, after) in pairwise(edges):
        rate = (float(after) - float(before)) / (stop - start)
        curve += [(start, rate), (stop, rate)]
    last = points[-1][0]
    if curve and silence(history, end):
        curve += [(last, curve[-1][1]), (last, 0.0), (end, 0.0)]
    return curve
