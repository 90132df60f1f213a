"""Whether one resource is about to run out, and the warning's words."""

import math

from sidecar.detectors.depletion import Decline, Depletion
from sidecar.model import Evidence, Incident, Kind, Severity
from sidecar.observations.hardware import HOST, Capacity
from sidecar.text import size, span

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


def title(capacity: Capacity) -> str:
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


class Shortage:
    def __init__(self) -> None:
        self._depletion = Depletion()
        self._loading = True
        self._lowest_free = math.inf
        self._danger_at = -math.inf
        self._calm_needed: float = CALM_SECONDS
        self._decline: Decline | None = None

    def update(self, capacity: Capacity, now: float, *, loading: bool, warned: bool) -> bool:
        """Whether a warning should stand now."""
        if self._loading and not loading:
            # What was allocated before the first step says nothing about training.
            self._depletion, self._loading = Depletion(), False
        free = capacity.free_bytes
        self._depletion.add(now, free)
        self._lowest_free = min(self._lowest_free, free)
        self._decline = next((d for d in self._depletion.declines() if self._threatens(d, capacity, warned)), None)
        if self._decline or free <= _reserve_bytes(capacity) * (1.5 if warned else 1) or _out_of_inodes(capacity):
            self._danger_at = now
            return True
        if warned and now - self._danger_at >= self._calm_needed:
            self._calm_needed = min(self._calm_needed * 4, MAX_CALM_SECONDS)
            return False
        return warned

    def in_danger(self, now: float) -> bool:
        return self._danger_at == now

    def _threatens(self, decline: Decline, capacity: Capacity, warned: bool) -> bool:
        free = capacity.free_bytes
        foresight = min(decline.observed_seconds * FORESIGHT, MAX_FORESIGHT_SECONDS) * (2 if warned else 1)
        if free / decline.bytes_per_second > foresight:
            return False
        full = 1 - free / (capacity.limit_bytes + capacity.swap_free_bytes)
        if decline.observed_seconds >= LONG_SECONDS and not self._loading:
            return full >= FULL_FOR_LONG_DECLINE
        # A rise to a level that the job has come back from is its rhythm.
        new_low = warned or free <= self._lowest_free
        return new_low and full >= (FULL_WHILE_LOADING if self._loading else FULL_FOR_SHORT_DECLINE)

    def warning(self, capacity: Capacity) -> Incident:
        free = capacity.free_bytes
        state = f"{title(capacity)} is {min(1, capacity.used_bytes / capacity.limit_bytes):.0%} full"
        left = f"{size(free)} of {size(capacity.limit_bytes)} left"
        decline = self._decline or next(iter(self._depletion.declines()), None)
        seconds_left = round(free / decline.bytes_per_second) if decline and free else None
        if _out_of_inodes(capacity):
            summary = f"{title(capacity)} has room for only {capacity.free_inodes} more files."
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
