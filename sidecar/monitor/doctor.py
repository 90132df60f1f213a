"""What can be observed on this machine, found by trying it, and how to get the rest."""

import contextlib
import errno
import os
import socket
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Literal, NamedTuple

from sidecar.model import UserError
from sidecar.outputs.server import PORTS_TO_TRY
from sidecar.rules.packs import load_rules
from sidecar.settings import DEFAULT_HOST, DEFAULT_PORT, OPTIONS, Settings, config_files, flag_of, split_address
from sidecar.sources.gpu import device_spots, granted, unavailable_spot
from sidecar.system.cgroup import find_cgroup, host_oom_kills, tightest_memory
from sidecar.system.disks import SHARED_MEMORY, Place, measure
from sidecar.system.nvml import Inventory, Measured, Nvml, Unavailable
from sidecar.system.pyspy import stack_access
from sidecar.text import size

NVML_SECONDS = 20.0
SMALL_SHM_BYTES = 1 << 30
SMALL_STATE_BYTES = 100 << 20
GIVE_GPUS = (
    "If this machine has an NVIDIA GPU, see that nvidia-smi works here. A container needs --gpus all, with 'utility' "
    "in NVIDIA_DRIVER_CAPABILITIES."
)
READINGS = {
    "utilization_ratio": "utilisation",
    "memory_used_bytes": "memory",
    "power_watts": "power",
    "temperature_celsius": "temperature",
    "throttle_reasons": "throttle reasons",
    "uncorrectable_ecc_errors": "ECC errors",
}


class CheckResult(NamedTuple):
    verdict: Literal["ok", "limited", "wrong"]
    """`limited`: a job runs and is watched, but with less. `wrong`: `watch` would refuse to start."""
    text: str
    fix: str = ""


def checkup(settings: Settings, mistake: UserError | None) -> Iterator[tuple[str, CheckResult]]:
    """Findings by topic, as they are made."""
    checks: dict[str, Callable[[], Iterator[CheckResult]]] = {
        "configuration": lambda: _configuration(settings, mistake),
        "GPU": _gpus,
        "stacks": lambda: _stacks(settings),
        "memory": _memory,
        SHARED_MEMORY: _shared_memory,
        "port": lambda: _port(settings.listen),
        "state folder": lambda: _state_folder(settings.state_folder),
    }
    if os.name != "posix":
        yield (
            "platform",
            CheckResult("limited", "watch and attach need Linux. scan works here.", "Run the job under WSL."),
        )
        checks = {"configuration": checks["configuration"]}
    for topic, check in checks.items():
        try:
            for finding in check():
                yield topic, finding
        except UserError as error:
            yield topic, CheckResult("wrong", str(error), "Correct it: until then watch and attach refuse to start.")
        except (OSError, ImportError) as error:
            yield topic, CheckResult("limited", f"This could not be checked: {error}.")


def _configuration(settings: Settings, mistake: UserError | None) -> Iterator[CheckResult]:
    if mistake:
        raise mistake
    defaults = Settings()
    # Names only: a URL may hold a token.
    given = [flag_of(name) for name in OPTIONS if getattr(settings, name) != getattr(defaults, name)]
    state = f"Set: {', '.join(given)}." if given else "Everything is at its default."
    if files := config_files(None, os.environ):
        state += f" Settings are read from {' and '.join(files)}."
    yield CheckResult("ok", f"{state} {len(load_rules(settings.rule_paths).rules)} rules are in force.")


def _gpus() -> Iterator[CheckResult]:
    with contextlib.closing(Nvml()) as nvml:
        replies = nvml.replies(NVML_SECONDS)
        match replies[:1]:
            case [Unavailable() as reply]:
                fix = "See that nvidia-smi works here. After a driver update, the machine needs a reboot."
                yield CheckResult("limited", unavailable_spot(reply).message, GIVE_GPUS if reply.absent else fix)
            case [Inventory() as inventory]:
                yield from _devices(nvml, inventory)
        if nvml.unanswered:
            what = "died" if nvml.ended else f"has had no answer for {NVML_SECONDS:.0f} s"
            fix = "Look for 'NVRM: Xid' in dmesg. If nvidia-smi fails too, reboot the node."
            yield CheckResult("limited", f"The process that calls the GPU driver {what}.", fix)


def _devices(nvml: Nvml, inventory: Inventory) -> Iterator[CheckResult]:
    devices = {device.index: device for device in inventory.devices}
    if not devices and not inventory.unreadable:
        yield CheckResult("limited", "The driver shows no GPU.", GIVE_GPUS)
        return
    yield CheckResult("ok", f"NVML works (driver {inventory.driver or 'of unknown version'}).")
    nvml.ask(("measure", index) for index in devices)
    for reply in nvml.replies(NVML_SECONDS):
        if isinstance(reply, Measured):
            device = devices[reply.reading.index]
            title = f"GPU {device.index}: {device.name or 'unnamed'}, {device.uuid}."
            missing = [word for field, word in READINGS.items() if getattr(reply.reading, field) is None]
            if reply.lost:
                yield CheckResult("limited", f"{title} {reply.lost}.", "Have the GPU reset or the node rebooted.")
            else:
                yield CheckResult("ok", f"{title} It does not report: {', '.join(missing)}." if missing else title)
    for spot in device_spots(inventory.devices, inventory.unreadable):
        yield CheckResult("limited", spot.message, "Compare with nvidia-smi -q, run as the same user.")
    if devices and granted(os.environ, inventory.devices) == {}:
        text = "CUDA_VISIBLE_DEVICES names none of these, so a job started here gets no GPU."
        yield CheckResult("limited", text, "Unset it, or list the job's GPUs in it.")


def _stacks(settings: Settings) -> Iterator[CheckResult]:
    if settings.stacks == "off":
        yield CheckResult(
            "limited", "Stacks are turned off, so a stall is not traced to its line.", "Drop --stacks off."
        )
        return
    allowed, words = stack_access()
    yield CheckResult("ok" if allowed else "limited", words)


def _memory() -> Iterator[CheckResult]:
    cgroup = find_cgroup(os.getpid())
    if (memory := tightest_memory(cgroup)) is None:
        yield CheckResult(
            "limited", "Memory cannot be watched without /proc/meminfo.", "Run on Linux, with /proc mounted."
        )
        return
    limit = f"The nearest limit is that of {memory.place}: {size(memory.limit_bytes)}, {size(memory.free_bytes)} free."
    if cgroup is None:
        fix = "If the job has a memory limit, mount /sys/fs/cgroup here; read-only will do."
        yield CheckResult("limited", f"No memory cgroup can be read. {limit}", fix)
    else:
        yield CheckResult("ok", f"cgroup v{cgroup.layout.version} is readable. {limit}")
    if cgroup and cgroup.oom_kills() is not None:
        yield CheckResult("ok", "The cgroup's OOM counter will say whether a SIGKILL was for lack of memory.")
    elif host_oom_kills() is not None:
        fix = "Give the job a memory cgroup of its own: a container, a Slurm job or systemd-run --user --scope."
        yield CheckResult("limited", "OOM kills are only counted for the whole host, other jobs' included.", fix)
    else:
        fix = "That needs Linux 4.13 or later. Until then, look in dmesg after a kill."
        yield CheckResult("limited", "There is no OOM counter, so a SIGKILL is only probably a lack of memory.", fix)


def _shared_memory() -> Iterator[CheckResult]:
    fix = "Use docker --shm-size=8g, or in Kubernetes mount an emptyDir with medium: Memory there."
    if (shm := measure(Place("shm", SHARED_MEMORY))) is None:
        yield CheckResult("limited", "It is missing, read-only or of no fixed size, so it is not watched.", fix)
        return
    text = f"{size(shm.free_bytes)} of {size(shm.limit_bytes)} is free."
    if shm.free_bytes >= SMALL_SHM_BYTES:
        yield CheckResult("ok", text)
    else:
        fix = fix if shm.limit_bytes < SMALL_SHM_BYTES else "Remove what dead jobs have left there."
        yield CheckResult("limited", f"{text} Loader workers and NCCL often need more.", fix)


def _refusal(host: str, port: int) -> OSError | None:
    try:
        with socket.socket(socket.AF_INET6 if ":" in host else socket.AF_INET) as probe:
            probe.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
            probe.bind((host, port))
    except OSError as error:
        return error
    return None


def _port(listen: str | None) -> Iterator[CheckResult]:
    if listen == "off":
        yield CheckResult("ok", "Nothing will be served (--listen off).")
        return
    host, port = split_address(listen) if listen else (DEFAULT_HOST, DEFAULT_PORT)
    if (refusal := _refusal(host, port)) is None:
        yield CheckResult("ok", f"{host}:{port} is free.")
        return
    others = () if listen else range(port + 1, port + PORTS_TO_TRY)
    if free := next((other for other in others if _refusal(host, other) is None), None):
        fix = "If Prometheus scrapes a fixed port, give each job its own with --listen HOST:PORT."
        yield CheckResult("limited", f"{host}:{port} is taken, so a run started now would use port {free}.", fix)
        return
    fix = "Stop what holds it, or choose" if refusal.errno == errno.EADDRINUSE else "Choose"
    text = f"Cannot listen on {host}:{port}: {refusal.strerror}. A job would run with nothing served."
    yield CheckResult("limited", text, f"{fix} another address with --listen HOST:PORT.")


def _state_folder(folder: Path) -> Iterator[CheckResult]:
    fix = "Choose another with --state-dir DIR or SIDECAR_STATE_DIR."
    nearest = next(place for place in (folder.absolute(), *folder.absolute().parents) if os.path.lexists(place))
    try:
        with tempfile.TemporaryFile(dir=nearest, buffering=0) as probe:
            probe.write(b"\n")
    except OSError as error:
        yield CheckResult("limited", f"Cannot write to {folder}: {error.strerror}. Runs would not be recorded.", fix)
        return
    disk = measure(Place("disk", str(nearest)))
    if disk and disk.free_bytes < SMALL_STATE_BYTES:
        yield CheckResult("limited", f"{folder} has only {size(disk.free_bytes)} free: records may be cut short.", fix)
    else:
        yield CheckResult("ok", f"Runs are recorded in {folder}.")
