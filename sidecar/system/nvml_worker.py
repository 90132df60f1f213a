"""The process that calls NVML, so that a call which never returns, or crashes, takes nothing else with it.

It runs as a script in a bare interpreter, to stay small. `nvml.py` starts it and defines the messages: each line of
standard input is a question, and each gets one line of JSON in reply. Xid events are sent as they come.
"""

# ruff: noqa: E402
import ctypes
import os
import sys
import time

LIBRARY = "libnvidia-ml.so.1"
PR_SET_PDEATHSIG, SIGKILL = 1, 9
NO_INSTANCE = 0xFFFFFFFF
EVENT_WAIT_MS = 5000
MAX_DRAINED_EVENTS = 1000
REPAIR_CHECK_SECONDS = 60
RECOVERY_ACTION_FIELD = 230
"""NVML_FI_DEV_GET_GPU_RECOVERY_ACTION, which older bindings do not name."""

if __name__ == "__main__":
    # Before any other import: on most machines there is no driver, and this is all that they pay.
    try:
        ctypes.CDLL(None).prctl(PR_SET_PDEATHSIG, SIGKILL)
        ctypes.CDLL(LIBRARY)
    except (OSError, AttributeError):
        os.write(1, b'{"type": "Unavailable", "error": "No GPU driver was found", "absent": true}\n')
        os._exit(0)
    sys.path.append(sys.argv[1])

import contextlib
import json
import threading
from typing import Any

import pynvml

_sending = threading.Lock()
_replies = open(os.dup(1), "w")  # noqa: SIM115


def send(message: str, **fields: object) -> None:
    with _sending:
        print(json.dumps({"type": message, **fields}), file=_replies, flush=True)


class OpenDevice:
    def __init__(self, index: int) -> None:
        self.index = index
        self.handle = pynvml.nvmlDeviceGetHandleByIndex(index)
        self.uuid = pynvml.nvmlDeviceGetUUID(self.handle)
        self.errors: list[Any] = []
        """Of the calls since the current reading began."""
        self.instances: dict[int, Any] = {}
        """The handles of its MIG instances, by id."""
        self._repair: str | None = None
        self._repair_due = 0.0

    def ask(self, name: str, *arguments: object, handle: Any = None) -> Any:
        """The answer of `nvmlDevice<name>`, or None if this binding, driver or GPU has none."""
        call = getattr(pynvml, f"nvmlDevice{name}", None)
        try:
            return call(handle or self.handle, *arguments) if call else None
        except UnicodeDecodeError:  # some drivers under WSL garble the name
            return None
        except pynvml.NVMLError as error:
            self.errors.append(error)
            return None

    def either(self, name: str, other_name: str, *arguments: object) -> Any:
        answer = self.ask(name, *arguments)
        return self.ask(other_name, *arguments) if answer is None else answer

    def mig_instances(self) -> dict[str, int] | None:
        if not (self.ask("GetMigMode") or [0])[0]:
            return None
        instances = {}
        for slot in range(self.ask("GetMaxMigDeviceCount") or 0):
            if instance := self.ask("GetMigDeviceHandleByIndex", slot):
                with contextlib.suppress(pynvml.NVMLError):
                    number = pynvml.nvmlDeviceGetGpuInstanceId(instance)
                    instances[pynvml.nvmlDeviceGetUUID(instance)] = number
                    self.instances[number] = instance
        return instances

    def register(self, events: Any) -> bool:
        with contextlib.suppress(pynvml.NVMLError):
            if events:
                pynvml.nvmlDeviceRegisterEvents(self.handle, pynvml.nvmlEventTypeXidCriticalError, events)
                # An instance's events need the same privileges as the whole card's memory.
                return not self.instances or self.ask("GetMemoryInfo") is not None
        return False

    def needs_repair(self) -> str | None:
        if time.monotonic() >= self._repair_due:
            self._repair_due = time.monotonic() + REPAIR_CHECK_SECONDS
            _, _, pending, failed = self.ask("GetRemappedRows") or (0, 0, False, False)
            action = (self.ask("GetFieldValues", [RECOVERY_ACTION_FIELD]) or [None])[0]
            if failed or pending:
                self._repair = "remap_failed" if failed else "remap_pending"
            else:
                self._repair = "reset" if action and not action.nvmlReturn and action.value.uiVal else None
        return self._repair

    def error_among(self, *codes: int) -> str | None:
        return next((str(error) for error in self.errors if error.value in codes), None)

    def send_reading(self, *, events_fail: bool) -> None:
        self.errors = []
        rates = self.ask("GetUtilizationRates")
        # The first version of this call counts the driver's own reserve as used.
        memory = self.ask("GetMemoryInfo", pynvml.nvmlMemory_v2) or self.ask("GetMemoryInfo")
        milliwatts, limit = self.ask("GetPowerUsage"), self.ask("GetEnforcedPowerLimit")
        uncorrected_since_boot = pynvml.NVML_MEMORY_ERROR_TYPE_UNCORRECTED, pynvml.NVML_VOLATILE_ECC
        reading = {
            "utilization_ratio": rates.gpu / 100 if rates else None,
            "memory_activity_ratio": rates.memory / 100 if rates else None,
            "memory_used_bytes": memory.used if memory else None,
            "memory_total_bytes": memory.total if memory else None,
            "power_watts": None if milliwatts is None else milliwatts / 1000,
            "power_limit_watts": None if limit is None else limit / 1000,
            "temperature_celsius": self.either("GetTemperature", "GetTemperatureV", pynvml.NVML_TEMPERATURE_GPU),
            "throttle_reasons": self.either("GetCurrentClocksEventReasons", "GetCurrentClocksThrottleReasons"),
            "uncorrectable_ecc_errors": self.ask("GetTotalEccErrors", *uncorrected_since_boot),
        }
        answered = any(value is not None for value in reading.values())
        memories = {number: self.ask("GetMemoryInfo", handle=handle) for number, handle in self.instances.items()}
        send(
            "Measured",
            reading={"index": self.index, "uuid": self.uuid, "needs_repair": self.needs_repair(), **reading},
            lost=self.error_among(pynvml.NVML_ERROR_GPU_IS_LOST, pynvml.NVML_ERROR_RESET_REQUIRED),
            failing=None if answered else self.error_among(pynvml.NVML_ERROR_UNKNOWN),
            events_fail=events_fail,
            instance_memory={number: (memory.used, memory.total) for number, memory in memories.items() if memory},
        )

    def send_processes(self) -> None:
        processes = self.either("GetComputeRunningProcesses_v3", "GetComputeRunningProcesses_v2")
        if processes is None:
            send("Processes", index=self.index, pids=None)
            return
        # Under MPS, the list above shows only the server.
        processes += self.ask("GetMPSComputeRunningProcesses_v3") or []
        send("Processes", index=self.index, pids=[process.pid for process in processes])


class Events:
    def __init__(self, devices: dict[int, OpenDevice]) -> None:
        self._indices = {self._address(device.handle): index for index, device in devices.items()}
        self.set = None
        self.failing = False
        with contextlib.suppress(pynvml.NVMLError):
            self.set = pynvml.nvmlEventSetCreate()

    @staticmethod
    def _address(handle: Any) -> int | None:
        return ctypes.cast(handle, ctypes.c_void_p).value

    def _send_next(self, wait_ms: int) -> bool:
        try:
            event = pynvml.nvmlEventSetWait_v2(self.set, wait_ms)
        except pynvml.NVMLError as error:
            self.failing = error.value != pynvml.NVML_ERROR_TIMEOUT
            return False
        self.failing = False
        index = self._indices.get(self._address(event.device))
        if index is not None and event.eventType == pynvml.nvmlEventTypeXidCriticalError:
            instance = None if event.gpuInstanceId == NO_INSTANCE else event.gpuInstanceId
            send("XidEvent", index=index, code=event.eventData, instance=instance)
        return True

    def follow(self) -> None:
        while self.set:
            started = time.monotonic()
            if not self._send_next(EVENT_WAIT_MS):
                # With a lost GPU the wait fails at once, every time.
                time.sleep(max(0.0, started + 1 - time.monotonic()))

    def drain(self) -> None:
        for _ in range(MAX_DRAINED_EVENTS):
            if not (self.set and self._send_next(0)):
                break
        send("Drained")


def main() -> None:
    os.dup2(2, 1)  # the library prints warnings of its own
    try:
        pynvml.nvmlInit()
        count = pynvml.nvmlDeviceGetCount()
    except pynvml.NVMLError as error:
        absent = error.value in (pynvml.NVML_ERROR_DRIVER_NOT_LOADED, pynvml.NVML_ERROR_LIBRARY_NOT_FOUND)
        send("Unavailable", error="No GPU driver is loaded" if absent else str(error).rstrip("."), absent=absent)
        return
    devices, unreadable, version = {}, {}, None
    for index in range(count):
        try:
            devices[index] = OpenDevice(index)
        except pynvml.NVMLError as error:
            unreadable[index] = str(error)
    with contextlib.suppress(pynvml.NVMLError):
        version = pynvml.nvmlSystemGetDriverVersion()
    events = Events(devices)
    described = [
        {
            "index": device.index,
            "uuid": device.uuid,
            "name": device.ask("GetName"),
            "mig_instances": device.mig_instances(),
            "reports_xids": device.register(events.set),
        }
        for device in devices.values()
    ]
    send("Inventory", driver=version, devices=described, unreadable=unreadable)
    threading.Thread(target=events.follow, daemon=True).start()
    for question in sys.stdin:
        match question.split():
            case ["measure", gpu]:
                devices[int(gpu)].send_reading(events_fail=events.failing)
            case ["processes", gpu]:
                devices[int(gpu)].send_processes()
            case _:
                events.drain()


if __name__ == "__main__":
    main()
    os._exit(0)
