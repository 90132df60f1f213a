"""The GPU source, through the real binding and a stand-in for NVIDIA's library."""

import os
import subprocess

import psutil
import pytest

from sidecar.detectors import gpu as detector
from sidecar.model import GpuReading
from sidecar.sources import gpu as source
from sidecar.system.process_tree import JobTree
from tests import nvml
from tests.live import stepping, until
from tests.replay import Replay


@pytest.fixture(scope="module")
def library(tmp_path_factory):
    return nvml.build(tmp_path_factory.mktemp("nvml"))


@pytest.fixture
def environment(library, tmp_path):
    return library | {"NVML_STANDIN_STATE": str(tmp_path)}


class Bench(Replay):
    """A job, its GPU source and the engine."""

    def __init__(self, lab, visible):
        super().__init__()
        setting = [] if visible is None else [f"CUDA_VISIBLE_DEVICES={visible}"]
        self.job = lab.start(["env", *setting, "sleep", "600"])
        until(lambda: psutil.Process(self.job.pid).name() == "sleep")
        self.source = source.GpuSource(JobTree(self.job.pid))

    def until(self, probe):
        def polled():
            self.observe(*self.source.poll())
            return probe(self.engine.snapshot())

        return until(polled)

    def gpus(self):
        return self.until(lambda snapshot: all(gpu.power_watts for gpu in snapshot.gpus) and snapshot.gpus)

    def spot(self, code):
        return self.until(lambda s: next((spot.message for spot in s.report.blind_spots if spot.code == code), None))

    def end(self):
        self.observe(*self.source.last_poll())
        return self.exit(0)


@pytest.fixture
def bench(lab, environment, monkeypatch):
    for name in ("CUDA_VISIBLE_DEVICES", "NVIDIA_VISIBLE_DEVICES"):
        monkeypatch.delenv(name, raising=False)
    for name in ("LD_LIBRARY_PATH", "NVML_STANDIN_STATE"):
        monkeypatch.setenv(name, environment[name])
    benches = []
    yield lambda visible="0,1": benches.append(Bench(lab, visible)) or benches[-1]
    for made in benches:
        made.source._close()


@pytest.fixture
def impatient(monkeypatch):
    monkeypatch.setattr(source, "STALE_SECONDS", 0.5)
    monkeypatch.setattr(source, "REPLY_WAIT_SECONDS", 0.1)
    monkeypatch.setattr(detector, "UNRESPONSIVE_SECONDS", 1)


FULL_READING = GpuReading(
    index=0,
    uuid=nvml.uuid(0),
    name="Stand-in H100",
    utilization_ratio=0.93,
    memory_activity_ratio=0.4,
    memory_used_bytes=48 << 30,
    memory_total_bytes=80 << 30,
    power_watts=412.5,
    power_limit_watts=700,
    temperature_celsius=64,
    throttle_reasons=0,
    uncorrectable_ecc_errors=0,
)


def test_readings_arrive_in_base_units_and_an_unsupported_one_is_unknown(bench, tmp_path):
    nvml.answer(tmp_path, 1, utilization=nvml.NOT_SUPPORTED, ecc=nvml.NO_PERMISSION)
    first, second = bench().gpus()
    assert first == FULL_READING
    assert (second.utilization_ratio, second.uncorrectable_ecc_errors, second.power_watts) == (None, None, 412.5)


def test_an_old_driver_without_the_newer_calls_gives_the_same(bench, tmp_path, monkeypatch):
    monkeypatch.setenv("LD_LIBRARY_PATH", nvml.build(tmp_path, old_driver=True)["LD_LIBRARY_PATH"])
    run = bench(None)
    nvml.answer(tmp_path, 0, pids=run.job.pid)
    assert run.until(lambda snapshot: snapshot.gpus == (FULL_READING,))


def test_without_a_library_polling_stops_and_the_report_says_so(bench, tmp_path, monkeypatch):
    (tmp_path / "libnvidia-ml.so.1").touch()
    monkeypatch.setenv("LD_LIBRARY_PATH", str(tmp_path))
    run = bench()
    assert "No GPU driver" in run.spot("no_gpu")
    assert run.source.interval > 3600 and list(run.source.poll()) == []
    assert run.end().status == "healthy"


@pytest.mark.parametrize(
    ("answers", "code", "words"),
    [
        ({"init": nvml.DRIVER_NOT_LOADED}, "no_gpu", "No GPU driver is loaded"),
        ({"count": 0}, "no_gpu", "shows no GPU"),
        ({"init": nvml.VERSION_MISMATCH}, "gpu_unreadable", "version mismatch"),
        ({"0.power": "crash"}, "gpu_unreadable", "keeps dying"),
        ({"1.handle": nvml.GPU_IS_LOST}, "gpu_unreadable", "GPU 1 (GPU is lost)"),
        ({"0.register": nvml.NOT_SUPPORTED}, "no_xid_events", "GPU 0;"),
        ({"1.mig_instances": 2}, "gpu_mig", "GPU 1 is in MIG mode"),
    ],
)
def test_what_the_driver_will_not_show_is_a_blind_spot_and_no_incident(bench, tmp_path, answers, code, words):
    nvml.answer(tmp_path, **answers)
    run = bench()
    assert words in run.spot(code)
    assert run.end().status == "healthy"


def test_a_flood_of_xids_is_counted_in_full(bench, tmp_path):
    run = bench()
    run.gpus()
    nvml.xid(tmp_path, 13, gpu=1, times=5000)
    assert run.until(lambda snapshot: snapshot.xid_counts[nvml.uuid(1)][13] == 5000)


def test_an_xid_at_the_very_end_is_not_missed(bench, tmp_path):
    run = bench()
    run.gpus()
    nvml.xid(tmp_path, 79, gpu=1)
    assert run.end().root_cause.details == {"gpu": 1, "uuid": nvml.uuid(1), "xid": 79}


def test_a_lost_gpu_is_critical_and_the_other_is_still_read(bench, tmp_path):
    run = bench()
    run.gpus()
    nvml.answer(tmp_path, 0, everything=nvml.GPU_IS_LOST)
    assert "GPU is lost" in run.until(lambda snapshot: snapshot.report.root_cause).summary
    assert [gpu.power_watts for gpu in run.engine.snapshot().gpus] == [None, 412.5]


@pytest.mark.parametrize("visible", ["1", nvml.uuid(1)[:9]])
def test_a_gpu_that_the_job_was_not_given_cannot_fail_it(bench, tmp_path, visible):
    run = bench(visible)
    assert [gpu.index for gpu in run.gpus()] == [1]
    nvml.xid(tmp_path, 79, gpu=0)
    nvml.answer(tmp_path, 0, everything=nvml.GPU_IS_LOST)
    assert run.end().status == "healthy"


def test_a_job_that_was_given_no_gpu_has_none_watched(bench):
    run = bench("")
    assert "None of this machine's GPUs" in run.spot("no_gpu") and run.engine.snapshot().gpus == ()


@pytest.mark.parametrize("visible", [None, "0", "0,1"])
def test_the_drivers_process_lists_overrule_the_environment(bench, tmp_path, visible):
    run = bench(visible)
    nvml.answer(tmp_path, 1, pids=f"{os.getpid()} {run.job.pid}")
    run.until(lambda snapshot: [gpu.index for gpu in snapshot.gpus] == [1])
    nvml.xid(tmp_path, 79, gpu=0)
    nvml.xid(tmp_path, 48, gpu=1)
    assert [(i.details["xid"], i.severity) for i in run.end().incidents] == [(48, "critical")]


def test_with_nothing_to_go_by_a_strangers_gpu_is_left_out_and_an_idle_one_only_warns(bench, tmp_path):
    nvml.answer(tmp_path, 0, pids=os.getpid())
    run = bench(None)
    assert [gpu.index for gpu in run.gpus()] == [1] and run.spot("gpu_owner_unknown")
    nvml.xid(tmp_path, 79, gpu=1)
    assert run.end().status == "degraded"


def test_an_xid_in_another_mig_instance_is_not_the_jobs(bench, tmp_path):
    nvml.answer(tmp_path, 1, mig_instances=2)
    run = bench(nvml.uuid(1, instance=2))
    assert run.gpus()[0].memory_used_bytes == 2 << 30
    nvml.xid(tmp_path, 95, gpu=1, instance=1)
    nvml.xid(tmp_path, 31, gpu=1, instance=2)
    nvml.xid(tmp_path, 13, gpu=1)
    assert run.end().status == "healthy"
    assert {code for code, count in run.engine.snapshot().xid_counts[nvml.uuid(1)].items() if count} == {13, 31}


def test_a_call_that_does_not_return_is_reported_until_it_does_and_xids_still_arrive(bench, tmp_path, impatient):
    run = bench()
    run.gpus()
    nvml.answer(tmp_path, 0, utilization="hang")
    (incident,) = run.until(lambda snapshot: snapshot.report.incidents)
    snapshot = run.engine.snapshot()
    assert incident.kind == "gpu_hardware" and run.spot("gpu_unresponsive")
    assert snapshot.gpus[0].power_watts is None and not snapshot.sources_up["gpu"]
    nvml.xid(tmp_path, 13)
    run.until(lambda snapshot: snapshot.xid_counts[nvml.uuid(0)][13])
    nvml.answer(tmp_path, 0, utilization=None)
    assert run.until(lambda snapshot: snapshot.report.incidents[0].resolved and snapshot.sources_up["gpu"])


def test_a_call_stuck_on_a_strangers_gpu_is_only_a_blind_spot(bench, tmp_path, impatient):
    nvml.answer(tmp_path, 0, pids="hang")
    run = bench("1")
    run.until(lambda snapshot: run.source._nvml.silent_seconds > 1.5)
    assert run.spot("gpu_unresponsive") and run.end().incidents == ()


@pytest.mark.parametrize("command", ["watch", "attach"])
@pytest.mark.parametrize("topic", ["init", "0.temperature"])
def test_a_hung_driver_does_not_hold_up_our_exit_or_leave_anything_behind(lab, environment, command, topic):
    nvml.answer(lab.folder, **{topic: "hang"})
    job = stepping(3, then="gate('end')")
    options = {"env": environment, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    watched = lab.watch(job, **options) if command == "watch" else lab.attach("--pid", lab.start(job).pid, **options)
    worker = until(lambda: next((p for p in lab.processes() if "nvml_worker" in " ".join(p.cmdline())), None))
    until(lambda: any("libnvidia-ml" in mapping.path for mapping in worker.memory_maps()))
    (lab.folder / "end").touch()
    watched.process.communicate(timeout=60)
    assert (watched.process.returncode, watched.finish()["status"]) == (0, "healthy")
    assert until(lambda: not lab.processes())


def test_a_watched_job_that_dies_after_an_xid_is_blamed_on_the_hardware(lab, environment):
    job = stepping(3, then="gate('end'); raise RuntimeError('CUDA error: unspecified launch failure')")
    watched = lab.watch(job, env=environment)
    assert until(lambda: watched.metric("sidecar_gpu_power_watts", gpu=1, uuid=nvml.uuid(1))) == 412.5
    assert watched.metric("sidecar_gpu_xid_errors_total", gpu=1, xid=79) == 0
    nvml.xid(lab.folder, 79, gpu=1)
    (lab.folder / "end").touch()
    report = watched.finish()
    assert report["root_cause"]["kind"] == "gpu_hardware"
    assert [i["caused_by"] for i in report["incidents"] if i["kind"] == "cuda_error"] == [report["root_cause"]["id"]]


def test_an_unprivileged_mig_job_gets_its_own_memory_and_is_told_that_its_xids_are_withheld(bench, tmp_path):
    nvml.answer(tmp_path, 1, mig_instances=2)
    nvml.answer(tmp_path, privileged=0)
    run = bench(nvml.uuid(1, instance=1))
    (gpu,) = run.gpus()
    assert (gpu.memory_used_bytes, gpu.memory_total_bytes, gpu.utilization_ratio) == (1 << 30, 10 << 30, None)
    assert "privileges" in run.spot("no_xid_events")


def test_a_gpu_that_fails_every_call_without_a_reason_is_a_suspect_and_a_blind_spot(bench, tmp_path):
    run = bench()
    run.gpus()
    nvml.answer(tmp_path, 1, everything="error 999")
    assert "GPU 1" in run.spot("gpu_unreadable")
    assert [(i.kind, i.severity, i.details["gpu"]) for i in run.report.incidents] == [("gpu_hardware", "warning", 1)]


def test_a_wait_for_events_that_keeps_failing_is_a_blind_spot(bench, tmp_path):
    nvml.answer(tmp_path, event_wait="error 999")
    assert "GPU 0, 1" in bench().spot("no_xid_events")


@pytest.mark.parametrize(
    ("topic", "words"),
    [("remap_pending", "only a reset"), ("remap_failed", "not be replaced"), ("recovery_action", "says")],
)
def test_a_gpu_that_starts_the_run_in_need_of_repair_is_one_warning(bench, tmp_path, topic, words):
    nvml.answer(tmp_path, 1, **{topic: 1})
    run = bench()
    run.gpus()
    (incident,) = run.end().incidents
    assert (incident.severity, incident.count, words in incident.summary) == ("warning", 1, True)


def test_a_client_of_mps_is_found_behind_its_server(bench, tmp_path):
    run = bench(None)
    nvml.answer(tmp_path, 1, pids=os.getpid(), mps_pids=run.job.pid)
    assert run.until(lambda snapshot: [gpu.index for gpu in snapshot.gpus] == [1])


def test_with_hidden_process_ids_a_granted_gpu_that_stays_empty_is_not_surely_the_jobs(bench, tmp_path, monkeypatch):
    monkeypatch.setattr(source, "HOST_PID_NAMESPACE", "another")
    nvml.answer(tmp_path, 0, pids=4_194_000)
    run = bench()
    run.spot("gpu_owner_unknown")
    nvml.xid(tmp_path, 79, gpu=1)
    assert run.end().status == "degraded"
