import pytest

from sidecar.job.resources import MAX_XID_CODES
from sidecar.model import GpuReading
from sidecar.observations import Reading
from sidecar.observations.hardware import DriverSilence, GpuLost, GpuSweep, Xid
from sidecar.rules.xids import XIDS, Gravity
from tests.replay import Replay, scan

UUID = "GPU-0"
CUDA_ERROR = (
    'Traceback (most recent call last):\n  File "train.py", line 9, in <module>\n'
    "RuntimeError: CUDA error: unspecified launch failure"
)


def sweep(unsure=False, **values):
    gpu = GpuReading(index=0, uuid=UUID, name="H100", **values)
    return GpuSweep(gpus=(gpu,), unsure=frozenset([UUID] * unsure))


def watching(**values):
    replay = Replay()
    replay.observe(sweep(**values))
    return replay


def hold(replay, seconds, **values):
    for _ in range(seconds // 2):
        replay.now += 2
        replay.observe(sweep(**values))


def kinds(replay):
    return [(i.kind, i.severity) for i in replay.report.incidents if not i.resolved]


@pytest.mark.parametrize("code", [46, 48, 62, 64, 74, 79, 95, 110, 119, 120, 140, 151, 158])
def test_a_hardware_xid_is_critical_and_outranks_the_cuda_error_that_follows(code):
    replay = watching()
    replay.observe(Xid(uuid=UUID, code=code))
    assert kinds(replay) == [("gpu_hardware", "critical")]
    replay.print(CUDA_ERROR)
    cause = replay.exit(1).root_cause
    assert (cause.kind, cause.retryable, cause.details["xid"]) == ("gpu_hardware", True, code)
    assert cause.summary.startswith("GPU 0 (H100)") and f"Xid {code}" in cause.summary


@pytest.mark.parametrize("code", [13, 31, 43, 45, 63, 999])
def test_other_xids_are_only_counted(code):
    replay = watching()
    replay.observe(Xid(uuid=UUID, code=code, count=3))
    assert replay.engine.snapshot().xid_counts[UUID][code] == 3 and kinds(replay) == []


def test_known_codes_start_at_zero_and_unknown_ones_are_capped():
    replay = watching()
    first = replay.engine.snapshot()
    replay.observe(*(Xid(uuid=UUID, code=code) for code in range(1000, 1200)), Xid(uuid=UUID, code=79))
    counts = replay.engine.snapshot().xid_counts[UUID]
    assert (first.xid_counts[UUID][79], counts[79], len(counts)) == (0, 1, MAX_XID_CODES)


def test_the_signs_of_one_fault_are_one_incident_worded_by_the_gravest():
    replay = watching(uncorrectable_ecc_errors=0)
    replay.observe(Xid(uuid=UUID, code=94), Xid(uuid=UUID, code=48), sweep(uncorrectable_ecc_errors=1))
    (incident,) = replay.report.incidents
    assert (incident.severity, incident.count, len(incident.evidence)) == ("critical", 3, 3)
    assert "double-bit" in incident.summary


def test_only_ecc_errors_of_this_run_are_an_incident():
    replay = watching(uncorrectable_ecc_errors=5)
    replay.observe(*(sweep(uncorrectable_ecc_errors=errors) for errors in (5, None, 5, 0)))
    assert kinds(replay) == []
    replay.observe(sweep(uncorrectable_ecc_errors=1))
    assert "from 0 to 1" in replay.report.incidents[0].summary


def test_a_lost_gpu_is_counted_once():
    replay = watching()
    replay.observe(*[GpuLost(uuid=UUID, error="GPU is lost")] * 3)
    assert (replay.report.root_cause.kind, replay.report.root_cause.count) == ("gpu_hardware", 1)


@pytest.mark.parametrize(("unsure", "code"), [(True, 79), (False, 94)])
@pytest.mark.parametrize(
    ("last_words", "exit_code", "blamed"),
    [("done", 0, False), (CUDA_ERROR, 1, True), ("Traceback (most recent call last):\nKeyError: 'x'", 1, False)],
)
def test_a_doubtful_fault_is_critical_only_if_the_job_fails_as_it_would_make_it(
    unsure, code, last_words, exit_code, blamed
):
    replay = watching(unsure=unsure)
    replay.observe(Xid(uuid=UUID, code=code))
    assert kinds(replay) == [("gpu_hardware", "warning")]
    replay.print(last_words)
    cause = replay.exit(exit_code).root_cause
    assert (cause is not None and cause.kind == "gpu_hardware") is blamed


def test_a_fault_that_the_job_trained_on_from_is_not_blamed_later():
    replay = watching()
    replay.observe(Xid(uuid=UUID, code=94))
    replay.now += 3600
    replay.observe(Reading(source="stdout", step=900, losses={"loss": 1.0}))
    replay.print(CUDA_ERROR)
    assert replay.exit(1).root_cause.kind == "cuda_error"


def test_a_warning_resolves_when_its_gpu_turns_out_to_be_someone_elses():
    replay = watching(unsure=True)
    replay.observe(Xid(uuid=UUID, code=79), GpuSweep(gpus=()))
    assert kinds(replay) == []


def test_a_slow_call_is_nothing_and_a_silent_driver_is_an_incident_until_it_answers():
    replay = watching()
    replay.observe(DriverSilence(seconds=20), DriverSilence(seconds=90, starting=True))
    assert kinds(replay) == []
    replay.observe(DriverSilence(seconds=31))
    assert kinds(replay) == [("gpu_hardware", "warning")]
    replay.observe(DriverSilence(seconds=0))
    assert kinds(replay) == []


def test_a_silent_driver_is_the_cause_of_the_failure_that_follows():
    replay = watching()
    replay.observe(DriverSilence(seconds=31))
    replay.print(CUDA_ERROR)
    assert replay.exit(1).root_cause.kind == "gpu_hardware"


@pytest.mark.parametrize("reasons", [0x8, 0x20, 0x40, 0x84])
def test_sustained_throttling_is_a_warning_until_it_ends(reasons):
    replay = watching()
    hold(replay, 20, throttle_reasons=reasons, temperature_celsius=91)
    assert kinds(replay) == [("gpu_throttled", "warning")] and "91 °C" in replay.report.incidents[0].summary
    hold(replay, 40, throttle_reasons=0)
    assert kinds(replay) == []


def test_idling_the_power_cap_and_a_passing_throttle_are_routine():
    replay = watching()
    for _ in range(20):
        hold(replay, 60, throttle_reasons=0x1 | 0x2 | 0x4)
        hold(replay, 6, throttle_reasons=0x20)
    assert replay.report.incidents == ()


@pytest.mark.parametrize(("code", "error", "status"), [(0, "", "degraded"), (1, CUDA_ERROR, "failed")])
def test_a_contained_ecc_error_is_the_cause_only_of_a_job_that_it_harms(code, error, status):
    replay = watching(uncorrectable_ecc_errors=0)
    replay.observe(Xid(uuid=UUID, code=94), Xid(uuid=UUID, code=63), sweep(uncorrectable_ecc_errors=1))
    assert kinds(replay) == [("gpu_hardware", "warning")]
    replay.print(error)
    report = replay.exit(code)
    assert (report.status, report.incidents[0].failing) == (status, bool(code))


@pytest.mark.parametrize("code", [*XIDS, 1, 131, 999])
def test_an_xid_in_a_log_means_what_it_does_from_nvml(code):
    gravity = XIDS[code].gravity if code in XIDS else Gravity.COUNTED
    kind = {Gravity.FATAL: "gpu_hardware", Gravity.SUSPECT: "gpu_hardware", Gravity.APPLICATION: "cuda_error"}
    cause = scan(f"NVRM: Xid (PCI:0000:3b:00): {code}, pid=1234, name=python\n").root_cause
    assert (cause and cause.kind) == kind.get(gravity)
