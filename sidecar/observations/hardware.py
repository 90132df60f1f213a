"""What is seen of the machine: its memory, disks and GPUs."""

from typing import Literal

from sidecar.model import GpuReading
from sidecar.observations import Observation

Resource = Literal["memory", "shm", "disk"]
HOST = "the host"
"""The `place` of memory that no cgroup limits more tightly than the machine does."""


class Capacity(Observation, frozen=True, kw_only=True):
    """How full a resource is that the job can run out of. Memory that the kernel can reclaim is not counted as used."""

    resource: Resource
    place: str
    used_bytes: int
    limit_bytes: int
    swap_free_bytes: int = 0
    free_inodes: int | None = None

    @property
    def free_bytes(self) -> int:
        return max(0, self.limit_bytes - self.used_bytes) + self.swap_free_bytes


class OomKills(Observation, frozen=True, kw_only=True):
    """What the kernel's OOM killer did since the last look. Sent at first, when it did something, and at the end."""

    in_cgroup: int | None
    """Kills in the job's cgroup; None if its counter cannot be read, or went away with the job."""
    on_host: int | None
    cgroup: str | None = None
    shared: bool = True
    """The cgroup may hold other processes than the job's and ours."""
    lost_pids: tuple[int, ...] = ()
    """The job's workers that ended in the same interval."""
    job_gone: bool = False
    """The job's own process ended in the same interval."""


class GpuSweep(Observation, frozen=True, kw_only=True):
    gpus: tuple[GpuReading, ...]
    unsure: frozenset[str] = frozenset()
    """The UUIDs of those that the job could be using, with nothing to show that it does."""


class Xid(Observation, frozen=True, kw_only=True):
    """The driver reported an error on a GPU of the last sweep."""

    uuid: str
    code: int
    count: int = 1


class GpuLost(Observation, frozen=True, kw_only=True):
    """The driver can no longer use a GPU of the last sweep."""

    uuid: str
    error: str
    certain: bool = True
    """False if the driver does not say so, but fails every call without a reason."""


class DriverSilence(Observation, frozen=True, kw_only=True):
    """A call to the driver has been under way for this long; 0 once it has returned."""

    seconds: float
    starting: bool = False
    """The call is the first, which wakes every GPU and can be slow on a healthy machine."""
