"""The job's NVIDIA GPUs: which they are, their readings and Xid events, and whether the driver still answers."""

import contextlib
import os
import time
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence

import psutil
from msgspec.structs import replace

from sidecar.model import BlindSpot, GpuReading
from sidecar.observations import Observation, SourceStatus
from sidecar.observations.hardware import DriverSilence, GpuLost, GpuSweep, Xid
from sidecar.sources.base import Source
from sidecar.system import proc
from sidecar.system.nvml import Device, Inventory, Measured, Nvml, Processes, Question, Unavailable, XidEvent
from sidecar.system.process_tree import JobTree

MAX_ENVIRONMENTS = 32
HOST_PID_NAMESPACE = "pid:[4026531836]"

Grant = dict[int, set[int]]
"""GPU indices, each with the MIG instances that are meant, or none for the whole GPU."""

POLL_SECONDS = 2.0
NEVER_SECONDS = 86_400.0
REPLY_WAIT_SECONDS = 0.7
STALE_SECONDS = 6.0
"""After this long without an answer, the last readings are withdrawn and the source is down."""
POLLS_PER_SURVEY = 5
"""How often we ask again which GPUs are the job's."""
MAX_RESTARTS = 3
UNSEEN = "so GPU readings and hardware faults are not observed"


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


class JobGpus:
    """Which of the machine's GPUs are the job's.

    The driver's process lists are the best evidence. Until they show the job, its environment stands in.
    """

    def __init__(self, tree: JobTree, devices: Sequence[Device]) -> None:
        self._tree, self._devices = tree, devices
        self._grant = granted(os.environ, devices)
        self._used: set[int] = set()
        self._unlisted: set[int] = set()
        self._taken: set[int] = set()
        self._occupied: set[int] = set()
        """GPUs with processes whose ids mean nothing here, and which may be the job's."""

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
        for indices in (self._unlisted, self._taken, self._occupied):
            indices.discard(index)
        if pids is None:
            self._unlisted.add(index)
        elif not _in_our_namespace(pids):
            self._occupied.add(index)
        elif any(map(self._tree.was_member, pids)):
            self._used.add(index)
        elif pids and self._tree.members():
            self._taken.add(index)

    def watched(self) -> dict[int, bool]:
        """The indices of the GPUs to watch, each with whether it is surely the job's."""
        if self._used:
            return dict.fromkeys(sorted(self._used | (self._unlisted & set(self._grant or ()))), True)
        if self._grant is not None:
            # A script can narrow its own grant, which /proc does not show: a GPU that stays empty may not be its.
            in_use = self._occupied & self._grant.keys()
            return {index: not in_use or index in in_use | self._unlisted for index in sorted(self._grant)}
        return {device.index: False for device in self._devices if device.index not in self._taken}

    def instances(self, index: int) -> set[int]:
        """The job's MIG instances on that GPU. Empty if it has the whole GPU, or names none."""
        return (self._grant or {}).get(index, set())

    def concerns_job(self, event: XidEvent) -> bool:
        instances = self.instances(event.index)
        return event.index in self.watched() and (not instances or event.instance in (None, *instances))


def _in_our_namespace(pids: Sequence[int]) -> bool:
    """Inside a container, older drivers list the host's process ids, and then the job's own look like a stranger's."""
    return proc.link("self", "ns/pid") == HOST_PID_NAMESPACE or all(map(psutil.pid_exists, pids))


def unavailable_spot(reply: Unavailable) -> BlindSpot:
    if reply.absent:
        return BlindSpot("no_gpu", f"{reply.error}, {UNSEEN}.")
    return BlindSpot("gpu_unreadable", f"NVML does not work ({reply.error}), {UNSEEN}.")


def device_spots(devices: list[Device], unreadable: dict[int, str]) -> Iterator[BlindSpot]:
    if unreadable:
        errors = ", ".join(f"GPU {index} ({error})" for index, error in unreadable.items())
        yield BlindSpot("gpu_unreadable", f"The driver cannot read {errors}.")
    if split := [str(device.index) for device in devices if device.mig_instances is not None]:
        message = "in MIG mode: there is no utilisation, and all readings but memory are the whole card's"
        yield BlindSpot("gpu_mig", f"GPU {', '.join(split)} is {message}.")
    if deaf := [str(device.index) for device in devices if not device.reports_xids]:
        why = " Those of a MIG instance need privileges." if split else ""
        yield BlindSpot("no_xid_events", f"The driver withholds Xid events for GPU {', '.join(deaf)}; see dmesg.{why}")


class GpuSource(Source):
    name = "gpu"
    interval = POLL_SECONDS

    def __init__(self, tree: JobTree) -> None:
        super().__init__()
        self._tree = tree
        self._nvml: Nvml | None = None
        self._job_gpus: JobGpus | None = None
        self._devices: dict[int, Device] = {}
        self._unreadable: dict[int, str] = {}
        self._measured: dict[int, tuple[float, Measured]] = {}
        self._xids: Counter[XidEvent] = Counter()
        self._given_up: BlindSpot | None = None
        self._polls = self._restarts = 0

    def poll(self) -> Iterator[Observation]:
        if self._given_up:
            return
        nvml = self._nvml = self._nvml or Nvml()
        self._listen(nvml, REPLY_WAIT_SECONDS)
        if self._job_gpus and not nvml.unanswered:
            self._ask(nvml, self._job_gpus)
            self._listen(nvml, REPLY_WAIT_SECONDS)
        if nvml.ended:
            self._restarts += 1
            if self._restarts > MAX_RESTARTS and not self._given_up:
                self._given_up = unavailable_spot(Unavailable("the process that calls it keeps dying", absent=False))
        yield from self._observations(nvml)
        if nvml.ended or self._given_up:
            self._close()

    def last_poll(self) -> Iterator[Observation]:
        if self._given_up:
            return
        nvml = self._nvml = self._nvml or Nvml()
        try:
            self._listen(
                nvml, REPLY_WAIT_SECONDS if self._job_gpus is None and nvml.silent_seconds < STALE_SECONDS else 0
            )
            if self._job_gpus and not nvml.unanswered:
                nvml.ask([("drain", None), *(("measure", index) for index in self._job_gpus.watched())])
                self._listen(nvml, REPLY_WAIT_SECONDS)
            if self._job_gpus is None and not self._given_up:
                self._given_up = BlindSpot("gpu_unresponsive", f"The GPU driver had not answered yet, {UNSEEN}.")
            observations = list(self._observations(nvml))
        finally:
            self._close()
        yield from observations

    def _close(self) -> None:
        if self._nvml:
            self._nvml.close()
        self._nvml = None
        if self._given_up:
            self.interval = NEVER_SECONDS

    def _ask(self, nvml: Nvml, job_gpus: JobGpus) -> None:
        survey = self._xids or self._polls < POLLS_PER_SURVEY or self._polls % POLLS_PER_SURVEY == 0
        self._polls += 1
        if survey:
            job_gpus.read_environments()
        # The job's GPUs come first, so that a call stuck on another one is not taken for their fault.
        watched = job_gpus.watched()
        questions: list[Question] = [("measure", index) for index in watched]
        if survey:
            questions += [("processes", index) for index in sorted(self._devices, key=lambda i: i not in watched)]
        nvml.ask(questions)

    def _listen(self, nvml: Nvml, timeout: float) -> None:
        for reply in nvml.replies(timeout):
            match reply:
                case Unavailable():
                    self._given_up = unavailable_spot(reply)
                case Inventory(devices=[], unreadable=unreadable) if not unreadable:
                    self._given_up = unavailable_spot(Unavailable("The driver shows no GPU", absent=True))
                case Inventory():
                    self._take_inventory(reply)
                case Measured():
                    self._measured[reply.reading.index] = time.monotonic(), reply
                case Processes() if self._job_gpus:
                    self._job_gpus.note_processes(reply.index, reply.pids)
                case XidEvent():
                    self._xids[reply] += 1

    def _take_inventory(self, inventory: Inventory) -> None:
        devices = {device.index: device for device in inventory.devices}
        if self._job_gpus is None or devices != self._devices:
            self._job_gpus = JobGpus(self._tree, inventory.devices)
        self._devices, self._unreadable = devices, inventory.unreadable

    def _observations(self, nvml: Nvml) -> Iterator[Observation]:
        watched = self._job_gpus.watched() if self._job_gpus else {}
        if self._job_gpus:
            unsure = frozenset(self._devices[index].uuid for index, sure in watched.items() if not sure)
            yield GpuSweep(gpus=tuple(map(self._reading, watched)), unsure=unsure)
            for event, count in self._xids.items():
                if self._job_gpus.concerns_job(event):
                    yield Xid(uuid=self._devices[event.index].uuid, code=event.code, count=count)
            self._xids.clear()
            for index, (_, measured) in self._measured.items():
                if index in watched and (error := measured.lost or measured.failing):
                    yield GpuLost(uuid=measured.reading.uuid, error=error, certain=bool(measured.lost))
        silent = 0.0 if nvml.ended else nvml.silent_seconds
        asked, stuck_on = nvml.unanswered[0] if silent else (None, None)
        yield DriverSilence(seconds=silent if stuck_on in (None, *watched) else 0.0, starting=asked == "start")
        if self._job_gpus or self._given_up or silent > STALE_SECONDS:
            up = not (self._given_up or nvml.ended or silent > STALE_SECONDS)
            yield SourceStatus(source=self.name, up=up, blind_spots=tuple(self._blind_spots(watched, silent)))

    def _reading(self, index: int) -> GpuReading:
        device = self._devices[index]
        if index in self._measured and not self._given_up:
            at, measured = self._measured[index]
            if time.monotonic() - at <= STALE_SECONDS:
                return replace(self._with_own_memory(measured), name=device.name)
        return GpuReading(index=index, uuid=device.uuid, name=device.name)

    def _with_own_memory(self, measured: Measured) -> GpuReading:
        """Under MIG, the job's memory is that of its instances."""
        own = self._job_gpus.instances(measured.reading.index) if self._job_gpus else set()
        memories = [memory for number, memory in measured.instance_memory.items() if number in own or not own]
        if not memories:
            return measured.reading
        used, total = map(sum, zip(*memories, strict=True))
        return replace(measured.reading, memory_used_bytes=used, memory_total_bytes=total)

    def _blind_spots(self, watched: dict[int, bool], silent: float) -> Iterator[BlindSpot]:
        if self._given_up:
            yield self._given_up
            return
        if silent > STALE_SECONDS:
            yield BlindSpot("gpu_unresponsive", "A call to the GPU driver has not returned, so there are no readings.")
        latest = [measured for index, (_, measured) in self._measured.items() if index in watched]
        devices = [self._devices[index] for index in watched]
        if any(measured.events_fail for measured in latest):
            devices = [replace(device, reports_xids=False) for device in devices]
        failing = {measured.reading.index: measured.failing for measured in latest if measured.failing}
        yield from device_spots(devices, self._unreadable | failing)
        if not all(watched.values()):
            message = (
                "Nothing shows which GPUs the job uses, so a fault on one is a warning until the job fails with it. "
                "Name the job's GPUs in CUDA_VISIBLE_DEVICES, best by UUID."
            )
            yield BlindSpot("gpu_owner_unknown", message)
        elif self._devices and not watched:
            yield BlindSpot("no_gpu", "None of this machine's GPUs is the job's, so none is watched.")
