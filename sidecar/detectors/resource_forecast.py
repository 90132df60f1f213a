"""Warns before memory, shared memory or a disk runs out."""

import math
from collections import deque
from itertools import pairwise
from typing import NamedTuple

from msgspec.structs import replace

from sidecar.detectors.base import Context, Detector
from sidecar.model import Evidence, Incident, Kind, Severity
from sidecar.observations import Observation
from sidecar.observations.hardware import HOST, Capacity
from sidecar.text import size, span

MEMORY_KEY, SHM_KEY = "memory:low", "shm:/dev/shm"
MAX_PLACES = 64
REWORD_SECONDS = 30
MAX_LOADING_SECONDS = 1800
"""A job that shows no steps is taken to be training after this long."""
SIGBUS_CODE = 135

PERIODS_SECONDS = (1.5, 15, 120, 900, 5400, 21_600)
"""The time scales: a flood shows on the first, a leak that takes days on the last."""
PERIODS_OF_DECLINE = 4
LEAST_SHARE_OF_MEAN_DROP = 0.25
LEAST_SHARE_FOR_LAST_DROP = 0.6
"""Below this, use is levelling off."""

RESERVE_SHARE = 0.05
MAX_RESERVE_BYTES = 2 << 30
"""With less free than the smaller of these, one more batch or checkpoint may not fit."""
RESERVE_INODES = 16
FORESIGHT = 4
"""A decline is extrapolated this many times as far as it was observed."""
MAX_FORESIGHT_SECONDS = 6 * 3600
LONG_SECONDS = 1800
FULL_FOR_LONG_DECLINE, FULL_FOR_SHORT_DECLINE, FULL_WHILE_LOADING = 0.5, 0.85, 0.92
"""How full the resource must be for a forecast to count. Loading and warm-up look like a leak until they stop."""
CALM_SECONDS = 5
MAX_CALM_SECONDS = 3600
"""The calm that resolves a warning grows fourfold each time that it came back, so that it does not flap."""

KINDS = {"memory": Kind.HOST_OOM, "shm": Kind.SHM_EXHAUSTED, "disk": Kind.DISK_FULL}
ADVICE = {
    "memory": "Give the job more memory or use less: fewer loader workers, less prefetching, and no list or cache "
    "that grows with each step. This is the machine's memory, not the GPU's.",
    "shm": "Enlarge /dev/shm (docker --shm-size; in Kubernetes an emptyDir with medium: Memory), remove what dead jobs "
    "left in it, or use fewer loader workers.",
    "disk": "Free some space there before the next checkpoint is written, for example by keeping fewer checkpoints.",
}


class ResourceForecastDetector(Detector):
    wants = (Capacity,)

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self._forecasts: dict[str, _Forecast] = {}
        self._worded_at: dict[str, float] = {}
        self._shared_memory: Capacity | None = None

    def observe(self, observation: Observation) -> None:
        if not isinstance(observation, Capacity):
            return
        capacity, job = observation, self.job
        # Memory is one resource, whichever of its limits is the nearest.
        key = MEMORY_KEY if capacity.resource == "memory" else f"{capacity.resource}:{capacity.place}"
        if key not in self._forecasts:
            if len(self._forecasts) >= MAX_PLACES:
                return
            self._forecasts[key] = _Forecast()
        if key == SHM_KEY:
            self._shared_memory = capacity
        forecast, warned = self._forecasts[key], self.store.is_open(key)
        loading = job.last_progress_at is None and job.now - job.started_at < MAX_LOADING_SECONDS
        if not forecast.update(capacity, job.now, loading=loading, warned=warned):
            self.store.resolve(key)
        elif forecast.in_danger(job.now) and (not warned or job.now - self._worded_at.get(key, 0) >= REWORD_SECONDS):
            self.store.reword(key, replace(forecast.warning(capacity), step=job.progress.step))
            self._worded_at[key] = job.now

    def finish(self) -> None:
        ended, shm, warning = self.job.lifecycle.exit, self._shared_memory, self.store.get(SHM_KEY)
        if ended and ended.code == SIGBUS_CODE and not ended.stopped_by_us and shm and warning and not warning.resolved:
            summary = f"{_title(shm)} ran out at {size(shm.limit_bytes)}, and the job died of a bus error."
            reason = "SIGBUS is what a process gets when it touches shared memory that has no room behind it."
            self.store.put(SHM_KEY, replace(warning, severity=Severity.CRITICAL, summary=summary, reason=reason))


class _Decline(NamedTuple):
    bytes_per_second: float
    observed_seconds: float


class _TimeScale:
    """The most that was free in each period: what is allocated and given back within one does not show."""

    def __init__(self, period: float) -> None:
        self._period = period
        self._peaks: deque[tuple[float, int]] = deque(maxlen=PERIODS_OF_DECLINE + 1)
        self._began = -math.inf
        self._peak: int | None = None
        self.decline: _Decline | None = None

    def add(self, now: float, free: int) -> None:
        if self._peak is not None and now - self._began < self._period:
            self._peak = max(self._peak, free)
        else:
            if self._peak is not None:
                self._peaks.append((self._began, self._peak))
                self.decline = self._judge(free)
            self._began, self._peak = now, free
        if self.decline and free > self._peaks[-1][1]:
            self.decline = None

    def _judge(self, free: int) -> _Decline | None:
        if len(self._peaks) <= PERIODS_OF_DECLINE or free >= self._peaks[-1][1]:
            return None
        (start, first), (end, last) = self._peaks[0], self._peaks[-1]
        mean = (first - last) / (end - start)
        rates = [(before - after) / (then - at) for (at, before), (then, after) in pairwise(self._peaks)]
        steady = min(rates) >= mean * LEAST_SHARE_OF_MEAN_DROP and rates[-1] >= mean * LEAST_SHARE_FOR_LAST_DROP
        return _Decline(mean, end - start) if mean > 0 and steady else None


def _time_scales() -> list[_TimeScale]:
    return [_TimeScale(period) for period in PERIODS_SECONDS]


def _title(capacity: Capacity) -> str:
    if capacity.resource == "memory":  # a cgroup's name can fill two lines, so it is left to the evidence
        return "The host's memory" if capacity.place == HOST else "The memory of the job's cgroup"
    return (
        f"Shared memory ({capacity.place})" if capacity.resource == "shm" else f"The disk that holds {capacity.place}"
    )


def usage(capacity: Capacity, when: str = "") -> Evidence:
    swap = f", {size(capacity.swap_free_bytes)} of swap free" if capacity.swap_free_bytes else ""
    text = f"{capacity.place}: {size(capacity.used_bytes)} used of {size(capacity.limit_bytes)}{swap}{when}"
    return Evidence(capacity.resource, None, text)


def _reserve_bytes(capacity: Capacity) -> float:
    return min(capacity.limit_bytes * RESERVE_SHARE, MAX_RESERVE_BYTES)


def _out_of_inodes(capacity: Capacity) -> bool:
    return capacity.free_inodes is not None and capacity.free_inodes < RESERVE_INODES


class _Forecast:
    """Whether one resource is about to run out: little is left, or a steady decline will soon use it up.

    A decline is looked for on several time scales, each in constant space.
    """

    def __init__(self) -> None:
        self._scales = _time_scales()
        self._loading = True
        self._lowest_free = math.inf
        self._danger_at = -math.inf
        self._calm_needed: float = CALM_SECONDS
        self._decline: _Decline | None = None

    def update(self, capacity: Capacity, now: float, *, loading: bool, warned: bool) -> bool:
        """Whether a warning should stand now."""
        if self._loading and not loading:
            # What was allocated before the first step says nothing about training.
            self._scales, self._loading = _time_scales(), False
        free = capacity.free_bytes
        for scale in self._scales:
            scale.add(now, free)
        self._lowest_free = min(self._lowest_free, free)
        self._decline = next((d for d in self._declines() if self._threatens(d, capacity, warned)), None)
        if self._decline or free <= _reserve_bytes(capacity) * (1.5 if warned else 1) or _out_of_inodes(capacity):
            self._danger_at = now
            return True
        if warned and now - self._danger_at >= self._calm_needed:
            self._calm_needed = min(self._calm_needed * 4, MAX_CALM_SECONDS)
            return False
        return warned

    def in_danger(self, now: float) -> bool:
        return self._danger_at == now

    def _declines(self) -> list[_Decline]:
        """The steady declines that are going on, the longest observed first."""
        return [scale.decline for scale in reversed(self._scales) if scale.decline]

    def _threatens(self, decline: _Decline, capacity: Capacity, warned: bool) -> bool:
        free = capacity.free_bytes
        foresight = min(decline.observed_seconds * FORESIGHT, MAX_FORESIGHT_SECONDS) * (2 if warned else 1)
        if free / decline.bytes_per_second > foresight:
            return False
        full = 1 - free / (capacity.limit_bytes + capacity.swap_free_bytes)
        if decline.observed_seconds >= LONG_SECONDS and not self._loading:
            return full >= FULL_FOR_LONG_DECLINE
        # A rise to a level that the job has come back from is part of its normal cycle.
        new_low = warned or free <= self._lowest_free
        return new_low and full >= (FULL_WHILE_LOADING if self._loading else FULL_FOR_SHORT_DECLINE)

    def warning(self, capacity: Capacity) -> Incident:
        free = capacity.free_bytes
        state = f"{_title(capacity)} is {min(1, capacity.used_bytes / capacity.limit_bytes):.0%} full"
        left = f"{size(free)} of {size(capacity.limit_bytes)} left"
        decline = self._decline or next(iter(self._declines()), None)
        seconds_left = round(free / decline.bytes_per_second) if decline and free else None
        if _out_of_inodes(capacity):
            summary = f"{_title(capacity)} has room for only {capacity.free_inodes} more files."
            reason = "Its inodes are used up, so new files fail with 'No space left on device' whatever df shows."
        elif decline and seconds_left is not None:
            summary = f"{state} and will run out in about {span(seconds_left)} at this rate ({left})."
            growth = size(decline.bytes_per_second * 60)
            reason = f"Its use has grown steadily for {span(decline.observed_seconds)}, by {growth} a minute."
        else:
            summary = f"{state} ({left})."
            reason = "So little is left that one more batch or checkpoint may not fit."
        if capacity.resource == "memory":
            reason += " The page cache, which the kernel can reclaim, is not counted."
        return Incident(
            kind=KINDS[capacity.resource],
            severity=Severity.WARNING,
            summary=summary,
            reason=reason,
            advice=ADVICE[capacity.resource],
            details={
                "place": capacity.place,
                "used_bytes": capacity.used_bytes,
                "limit_bytes": capacity.limit_bytes,
                "seconds_left": seconds_left,
            },
            evidence=(usage(capacity),),
        )
