"""Faults of the job's GPUs: Xids, ECC errors, a lost card, a silent driver, and throttling."""

from typing import Any

from msgspec.structs import replace

from sidecar.detectors.base import Context, Detector
from sidecar.job.resources import MAX_GPUS
from sidecar.model import Evidence, GpuReading, Incident, Kind, Severity
from sidecar.observations import Observation
from sidecar.observations.hardware import DriverSilence, GpuLost, GpuSweep, Xid
from sidecar.rules.xids import LATER, REBOOT, RESET, TEST, XIDS, GpuFault, Gravity

UNRESPONSIVE_SECONDS = 30
UNRESPONSIVE_AT_START_SECONDS = 120
SUSPICION_SECONDS = 120
"""A job that still makes progress this long after a fault has lived through it."""
SYMPTOMS = frozenset({Kind.CUDA_ERROR, Kind.COLLECTIVE_FAILURE, Kind.HANG, Kind.NATIVE_ABORT, Kind.SEGFAULT})
DRIVER_KEY = "gpu:driver"

THROTTLED_SECONDS = 15
"""Time throttled, less time not throttled, before the warning."""
MAX_THROTTLED_SECONDS = 30
MAX_SWEEP_GAP_SECONDS = 5
HARMFUL_THROTTLES = {
    0x08: "hardware slowdown",
    0x20: "thermal slowdown by the driver",
    0x40: "thermal slowdown by the hardware",
    0x80: "the power supply's brake",
}

_LOST = GpuFault(Gravity.FATAL, "can no longer be used by the driver", REBOOT)
_NOT_ANSWERING = GpuFault(Gravity.SUSPECT, "fails every call to its driver", REBOOT)
_REPAIRS = {
    "remap_pending": GpuFault(Gravity.WARNING, "has a faulty row of memory that only a reset will replace", LATER),
    "remap_failed": GpuFault(Gravity.WARNING, "has faulty memory that could not be replaced", TEST),
    "reset": XIDS[154],
}


def _title(gpu: GpuReading) -> str:
    return f"GPU {gpu.index} ({gpu.name})" if gpu.name else f"GPU {gpu.index}"


class GpuDetector(Detector):
    """A fault that a job can live through is a warning, and becomes critical if the job then fails as it would."""

    wants = (GpuSweep, Xid, GpuLost, DriverSilence)

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self._gpus: dict[str, GpuReading] = {}
        self._unsure: frozenset[str] = frozenset()
        self._swept_at = context.job.now
        self._ecc_errors: dict[str, int] = {}
        self._throttled_seconds: dict[str, float] = {}
        self._lasting: set[tuple[str, GpuFault]] = set()
        self._gravest: dict[str, Gravity] = {}
        self._suspects: dict[str, float] = {}
        """Warnings that a failure of the job would make critical: by key, when each fault was last seen."""

    def observe(self, observation: Observation) -> None:
        match observation:
            case GpuSweep():
                self._sweep(observation)
            case Xid() if observation.uuid in self._gpus:
                self._xid(observation)
            case GpuLost(uuid=uuid) if uuid in self._gpus:
                fault = _LOST if observation.certain else _NOT_ANSWERING
                self._lasting_fault(self._gpus[uuid], fault, f"NVML answers: {observation.error}")
            case DriverSilence():
                self._silence(observation)

    def tick(self) -> None:
        for key, seen_at in list(self._suspects.items()):
            if (self.job.last_progress_at or 0) > seen_at + SUSPICION_SECONDS:
                del self._suspects[key]
        if self._suspects and self._job_shows_symptoms():
            for key in self._suspects:
                if (incident := self.store.get(key)) and incident.severity is Severity.WARNING:
                    reason = f"{incident.reason} The job failed after it, as such a fault would make it."
                    self.store.put(key, replace(incident, severity=Severity.CRITICAL, reason=reason))
            self._suspects.clear()

    def finish(self) -> None:
        self.tick()

    def _job_shows_symptoms(self) -> bool:
        # An error in the log is only a warning until the job's end shows that it was not caught.
        ended_badly = self.job.lifecycle.exit is not None and self.job.lifecycle.exit.code != 0
        symptoms = (i for i in self.job.incidents if i.kind in SYMPTOMS and not i.resolved)
        return any(incident.failing or ended_badly for incident in symptoms)

    def _sweep(self, sweep: GpuSweep) -> None:
        elapsed, self._swept_at = min(self.job.now - self._swept_at, MAX_SWEEP_GAP_SECONDS), self.job.now
        before, self._gpus = self._gpus, {gpu.uuid: gpu for gpu in sweep.gpus[:MAX_GPUS]}
        self._unsure = sweep.unsure
        for uuid in before.keys() - self._gpus.keys():
            self._forget(uuid)
        for gpu in self._gpus.values():
            if gpu.needs_repair:
                self._lasting_fault(gpu, _REPAIRS[gpu.needs_repair], "its state in NVML")
            self._check_ecc(gpu)
            self._check_throttle(gpu, elapsed)

    def _forget(self, uuid: str) -> None:
        """The GPU turned out not to be the job's."""
        key = f"gpu:fault:{uuid}"
        self._ecc_errors.pop(uuid, None)
        self._throttled_seconds.pop(uuid, None)
        self.store.resolve(f"gpu:throttled:{uuid}")
        if (incident := self.store.get(key)) and not incident.failing:
            self._suspects.pop(key, None)
            self.store.resolve(key)

    def _xid(self, xid: Xid) -> None:
        if (fault := XIDS.get(xid.code)) and fault.gravity >= Gravity.WARNING:
            self._fault(self._gpus[xid.uuid], fault, f"Xid {xid.code}", xid.count, xid=xid.code)

    def _check_ecc(self, gpu: GpuReading) -> None:
        if (errors := gpu.uncorrectable_ecc_errors) is None:
            return
        before = self._ecc_errors.get(gpu.uuid, errors)
        self._ecc_errors[gpu.uuid] = errors
        if errors > before:
            # The count is the whole card's, and the error may be contained to another process. An Xid says if not.
            fault = GpuFault(Gravity.SUSPECT, "had an uncorrectable ECC error in its memory", RESET)
            self._fault(gpu, fault, f"its count rose from {before} to {errors}", errors - before, ecc_errors=errors)

    def _lasting_fault(self, gpu: GpuReading, fault: GpuFault, sign: str) -> None:
        """A state that every sweep shows again counts once."""
        if (gpu.uuid, fault) not in self._lasting:
            self._lasting.add((gpu.uuid, fault))
            self._fault(gpu, fault, sign)

    def _fault(self, gpu: GpuReading, fault: GpuFault, sign: str, count: int = 1, **details: Any) -> None:
        """One fault usually shows in several ways, so a GPU has one incident, worded by the gravest sign."""
        key = f"gpu:fault:{gpu.uuid}"
        reason = "The NVIDIA driver reported it during this run."
        gravity = fault.gravity
        if gpu.uuid in self._unsure:
            reason += " The job can use this GPU, but we could not see whether it does."
            gravity = min(gravity, Gravity.SUSPECT)
        seen = Evidence("nvml", None, f"{gpu.uuid} {fault.what} ({sign})")
        incident = Incident(
            kind=Kind.GPU_HARDWARE,
            severity=Severity.CRITICAL if gravity is Gravity.FATAL else Severity.WARNING,
            summary=f"{_title(gpu)} {fault.what} ({sign}).",
            reason=reason,
            advice=fault.advice,
            count=count,
            step=self.job.progress.step,
            details={"gpu": gpu.index, "uuid": gpu.uuid, **details},
            evidence=(seen,),
        )
        if known := self.store.get(key):
            is_graver = not known.failing and gravity > self._gravest.get(key, Gravity.COUNTED)
            incident = replace(
                incident if is_graver else replace(known, details=incident.details | known.details),
                count=known.count + count,
                resolved=False,
                evidence=known.evidence if seen in known.evidence else (*known.evidence, seen),
            )
        self.store.put(key, incident)
        self._gravest[key] = max(gravity, self._gravest.get(key, gravity))
        if gravity is Gravity.SUSPECT:
            self._suspects[key] = self.job.now

    def _silence(self, silence: DriverSilence) -> None:
        if silence.seconds < (UNRESPONSIVE_AT_START_SECONDS if silence.starting else UNRESPONSIVE_SECONDS):
            # A new monitor's first call proves nothing until it has returned.
            if not (silence.starting and silence.seconds):
                self._suspects.pop(DRIVER_KEY, None)
                self.store.resolve(DRIVER_KEY)
            return
        self._suspects[DRIVER_KEY] = self.job.now
        if not self.store.is_open(DRIVER_KEY):
            incident = Incident(
                kind=Kind.GPU_HARDWARE,
                severity=Severity.WARNING,
                summary=f"The GPU driver has stopped answering: a call has not returned in {silence.seconds:.0f} s.",
                reason="These calls take milliseconds. They block when a GPU or its firmware has stopped.",
                advice="Look for 'NVRM: Xid' in dmesg. If nvidia-smi hangs too, move the job and reboot the node.",
                step=self.job.progress.step,
                evidence=(Evidence("nvml", None, f"no answer for {silence.seconds:.0f} s"),),
            )
            self.store.reword(DRIVER_KEY, incident)

    def _check_throttle(self, gpu: GpuReading, elapsed: float) -> None:
        if gpu.throttle_reasons is None:
            return
        key = f"gpu:throttled:{gpu.uuid}"
        reasons = [name for bit, name in HARMFUL_THROTTLES.items() if gpu.throttle_reasons & bit]
        seconds = self._throttled_seconds.get(gpu.uuid, 0.0) + (elapsed if reasons else -elapsed)
        self._throttled_seconds[gpu.uuid] = min(max(seconds, 0.0), MAX_THROTTLED_SECONDS)
        if seconds <= 0 and not reasons:
            self.store.resolve(key)
        elif seconds >= THROTTLED_SECONDS and reasons and not self.store.is_open(key):
            heat = "" if gpu.temperature_celsius is None else f" at {gpu.temperature_celsius:.0f} °C"
            incident = Incident(
                kind=Kind.GPU_THROTTLED,
                severity=Severity.WARNING,
                summary=f"{_title(gpu)} has lowered its clocks{heat}: {', '.join(reasons)}.",
                reason=f"The driver has said so for {THROTTLED_SECONDS} s or more. This is not the routine power cap.",
                advice="Have the node's cooling and power supply checked. One slow GPU holds back every rank.",
                step=self.job.progress.step,
                details={"gpu": gpu.index, "uuid": gpu.uuid, "reasons": reasons},
                evidence=(Evidence("nvml", None, f"{gpu.uuid} clock event reasons {gpu.throttle_reasons:#x}"),),
            )
            self.store.repeat(key, incident)
