"""Which of the machine's GPUs are the job's."""

import contextlib
import os
from collections.abc import Mapping, Sequence

import psutil

from sidecar.system.nvml import Device, XidEvent
from sidecar.system.process_tree import JobTree

MAX_ENVIRONMENTS = 32
HOST_PID_NAMESPACE = "pid:[4026531836]"

Grant = dict[int, set[int]]
"""GPU indices, each with the MIG instances that are meant, or none for the whole GPU."""


def granted(environment: Mapping[str, str], devices: Sequence[Device]) -> Grant | None:
    """The GPUs that this environment names. None if it names none in particular, or we cannot tell which."""
    setting = environment.get("CUDA_VISIBLE_DEVICES")
    if setting is None:
        # Kubernetes' device plugin names a container's GPUs here.
        setting = environment.get("NVIDIA_VISIBLE_DEVICES", "")
        if not setting.startswith(("GPU-", "MIG-")):
            return None
    # CUDA numbers the fastest GPU first, and NVML goes by the bus. Among equals, CUDA does too.
    same_order = environment.get("CUDA_DEVICE_ORDER") == "PCI_BUS_ID" or len({d.name for d in devices}) == 1
    grant: Grant = {}
    for word in (word.strip() for word in setting.split(",")):
        if word.isdecimal() and not same_order:
            return None
        # CUDA counts only the GPUs that it can open.
        name = devices[int(word)].uuid if word.isdecimal() and int(word) < len(devices) else word
        matches = [(device, instances) for device in devices if (instances := _named(name, device)) is not None]
        if not matches and word.startswith("MIG-") and any(d.mig_instances is not None for d in devices):
            return None
        if len(matches) != 1:
            break  # as CUDA does at the first entry that it cannot use
        grant.setdefault(matches[0][0].index, set()).update(matches[0][1])
    return grant


def _named(word: str, device: Device) -> set[int] | None:
    if word.startswith("MIG-GPU-"):
        uuid, _, instance = word.removeprefix("MIG-").partition("/")
        instance = instance.partition("/")[0]
        return {int(instance)} if device.uuid.startswith(uuid) and instance.isdecimal() else None
    if word.startswith("MIG-"):
        return {number for uuid, number in (device.mig_instances or {}).items() if uuid.startswith(word)} or None
    return set() if word == device.uuid or (word.startswith("GPU-") and device.uuid.startswith(word)) else None


class GpuShare:
    """The driver's process lists are the best evidence. Until they show the job, its environment stands in."""

    def __init__(self, tree: JobTree, devices: Sequence[Device]) -> None:
        self._tree, self._devices = tree, devices
        self._grant = granted(os.environ, devices)
        self._used: set[int] = set()
        self._unlisted: set[int] = set()
        self._taken: set[int] = set()

    def read_environments(self) -> None:
        """A launch script often sets the variable for its children only, or one value for each rank."""
        found = []
        for process in self._tree.members()[:MAX_ENVIRONMENTS]:
            with contextlib.suppress(psutil.Error, OSError):
                if environment := process.environ():
                    found.append(granted(environment, self._devices))
        if found:
            grants = [grant for grant in found if grant is not None]
            merged = {index: set().union(*(g.get(index, ()) for g in grants)) for grant in grants for index in grant}
            self._grant = merged if grants else None

    def note_processes(self, index: int, pids: Sequence[int] | None) -> None:
        self._unlisted.discard(index)
        self._taken.discard(index)
        if pids is None:
            self._unlisted.add(index)
        elif any(map(self._tree.ever_held, pids)):
            self._used.add(index)
        elif pids and self._tree.members() and _in_our_namespace(pids):
            self._taken.add(index)

    def watched(self) -> dict[int, bool]:
        """The indices of the GPUs to watch, each with whether it is surely the job's."""
        if self._used:
            return dict.fromkeys(sorted(self._used | (self._unlisted & set(self._grant or ()))), True)
        if self._grant is not None:
            return dict.fromkeys(sorted(self._grant), True)
        return {device.index: False for device in self._devices if device.index not in self._taken}

    def concerns_job(self, event: XidEvent) -> bool:
        instances = (self._grant or {}).get(event.index)
        return event.index in self.watched() and (not instances or event.instance in (None, *instances))


def _in_our_namespace(pids: Sequence[int]) -> bool:
    """Inside a container, older drivers list the host's process ids, and then the job's own look like a stranger's."""
    with contextlib.suppress(OSError):
        if os.readlink("/proc/self/ns/pid") == HOST_PID_NAMESPACE:
            return True
    return all(map(psutil.pid_exists, pids))
