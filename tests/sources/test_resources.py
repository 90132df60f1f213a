"""Real jobs against a real cgroup and real small file systems."""

import contextlib
import json
import os
import threading

import psutil
import pytest

from sidecar.observations.hardware import Capacity
from sidecar.sources import resources
from sidecar.system.process_tree import JobTree
from tests.limits import MIB, MemoryLimit, small_disk, with_small_shm
from tests.live import SIDECAR, python, stepping, until
from tests.replay import Replay

LIMIT = 128 * MIB
GORGE = "held = b'x' * (400 << 20)"


@pytest.fixture
def limit():
    with contextlib.closing(MemoryLimit(LIMIT)) as limit:
        yield limit


class Bench(Replay):
    """A job that has reached its `gate('go')`, the source and the engine."""

    def __init__(self, lab, then="", wrap=list, first="", folders=()):
        super().__init__()
        self.lab = lab
        self.job = lab.start(wrap(stepping(0, then=f"{first}\nopen('ready', 'w').close(); gate('go')\n{then}")))
        until((lab.folder / "ready").exists)
        self.source = resources.ResourceSource(JobTree(self.job.pid), folders)
        self.poll()

    def poll(self):
        self.now += 2
        observations = list(self.source.poll())
        self.observe(*observations)
        return {o.place if o.resource == "disk" else o.resource: o for o in observations if isinstance(o, Capacity)}

    def go(self):
        (self.lab.folder / "go").touch()
        return self.job.wait(60)

    def end(self, code):
        self.observe(*self.source.last_poll())
        return self.exit(code)


def test_a_cgroup_that_is_full_of_page_cache_is_healthy(lab, limit):
    fill = "with open('data', 'wb') as f:\n    for _ in range(160): f.write(bytes(1 << 20)); os.fsync(f)"
    if any(p.fstype == "tmpfs" and lab.folder.is_relative_to(p.mountpoint) for p in psutil.disk_partitions(all=True)):
        pytest.skip("the temporary folder is in memory")
    run = Bench(lab, wrap=limit.around, first=fill)
    memory = run.poll()["memory"]
    assert memory.limit_bytes == LIMIT and memory.used_bytes < LIMIT / 2 and limit.folder.name in memory.place
    assert run.end(run.go()).status == "healthy"


def test_a_job_that_fails_after_its_worker_was_killed_ran_out_of_memory(lab, limit):
    run = Bench(lab, f"if not os.fork(): {GORGE}\nos.wait(); sys.exit(1)", limit.around)
    assert run.end(run.go()).root_cause.key == "memory:oom-kill"


def test_the_kill_is_known_even_if_the_cgroup_is_gone_and_the_exit_status_unknown(lab, limit):
    run = Bench(lab, GORGE, limit.around)
    assert run.go() == -9
    limit.close()
    cause = run.end(None).root_cause
    assert (cause.key, cause.details["limit_bytes"]) == ("memory:oom-kill", LIMIT)


@pytest.mark.parametrize("code", [0, 1])
def test_a_neighbours_kill_in_the_same_cgroup_is_not_the_jobs(lab, limit, code):
    neighbour = lab.start(limit.around(stepping(0, then=f"open('there', 'w'); gate('eat'); {GORGE}")))
    until((lab.folder / "there").exists)
    run = Bench(lab, f"sys.exit({code})", limit.around)
    (lab.folder / "eat").touch()
    assert neighbour.wait(60) == -9
    assert "host_oom" not in [incident.kind for incident in run.end(run.go()).incidents]


def test_counters_that_were_first_read_after_the_death_rule_nothing_out(lab):
    job = lab.start(python("import os; os.kill(os.getpid(), 9)"))
    source, replay = resources.ResourceSource(JobTree(job.pid), []), Replay()
    job.wait()
    replay.observe(*source.poll(), *source.last_poll())
    replay.exit(137, "SIGKILL")
    assert not replay.engine.job.oom_ruled_out


def test_a_disk_is_found_through_the_files_open_for_writing_and_not_those_read(lab, tmp_path):
    with small_disk(tmp_path / "out") as out, small_disk(tmp_path / "in") as data:
        (data / "set").write_bytes(bytes(16 * MIB))
        run = Bench(lab, first="a = open('out/log', 'w'); b = open('in/set')")
        seen = run.poll()
        assert seen[str(out)].limit_bytes == 16 * MIB and str(data) not in seen and run.report.incidents == ()


def test_an_output_folder_need_not_exist_and_a_read_only_disk_is_left_out(lab, tmp_path):
    with small_disk(tmp_path / "out") as out, small_disk(tmp_path / "in", "size=4k,ro") as data:
        seen = Bench(lab, folders=[out / "run/7", data]).poll()
        assert str(out) in seen and str(data) not in seen


def test_a_disk_that_fills_is_a_warning_until_it_is_cleared(lab, tmp_path):
    with small_disk(tmp_path / "out") as out:
        run = Bench(lab, folders=[out])
        (out / "checkpoint").write_bytes(bytes(16 * MIB - 4096))
        run.poll()
        (warning,) = run.report.incidents
        assert (warning.kind, warning.severity) == ("disk_full", "warning") and str(out) in warning.summary
        (out / "checkpoint").unlink()
        assert until(lambda: run.poll() and run.report.incidents[0].resolved)


def test_the_shared_memory_that_counts_is_the_one_that_the_job_sees(lab):
    run = Bench(lab, wrap=with_small_shm, first="open('/dev/shm/batch', 'wb').write(bytes(16 << 20))")
    assert run.poll()["shm"].limit_bytes == 16 * MIB
    assert [incident.kind for incident in run.report.incidents] == ["shm_exhausted"]


def test_a_watched_job_that_dies_of_a_bus_error_in_full_shared_memory_is_told_so(lab):
    touch = "import mmap; f = open('/dev/shm/x', 'w+b'); f.truncate(2**25); mmap.mmap(f.fileno(), 0)[:] = bytes(2**25)"
    command = with_small_shm([*SIDECAR, "watch", "--listen", "off", "--report", "report.json", "--", *python(touch)])
    lab.start(command).wait(60)
    report = json.loads((lab.folder / "report.json").read_text())
    assert (report["signal"], report["root_cause"]["kind"]) == ("SIGBUS", "shm_exhausted")


def test_a_file_system_that_hangs_does_not_hide_memory(lab, monkeypatch):
    release = threading.Event()
    monkeypatch.setattr(resources, "DISK_WAIT_SECONDS", 0.01)
    monkeypatch.setattr(os, "statvfs", lambda path, real=os.statvfs: release.wait() and real(path))
    run = Bench(lab)
    try:
        assert all(list(run.poll()) == ["memory"] for _ in range(resources.STUCK_POLLS))
        assert "disk_unresponsive" in [spot.code for spot in run.report.blind_spots]
    finally:
        release.set()
    until(lambda: len(run.poll()) > 1)
    assert "disk_unresponsive" not in [spot.code for spot in run.report.blind_spots]


def test_with_no_process_the_host_is_watched_until_one_is_named(lab, limit):
    tree, replay = JobTree(), Replay()
    source = resources.ResourceSource(tree, [])
    for _ in range(resources.EAGER_POLLS + 1):
        replay.observe(*source.poll())
    assert "no_memory_limit" in [spot.code for spot in replay.report.blind_spots]
    tree.adopt(Bench(lab, wrap=limit.around).job.pid)
    replay.observe(*source.poll())
    assert replay.engine.snapshot().memory_limit_bytes == LIMIT
    assert "no_memory_limit" not in [spot.code for spot in replay.report.blind_spots]


def test_a_watched_leak_is_forecast_and_then_named_as_the_cause_of_death(lab, limit):
    leak = (
        "import itertools\nheld = [b'x' * (70 << 20)]\nfor i in itertools.count(2):\n"
        "    print(f'step {i} loss 1.0'); time.sleep(.1)\n"
        "    held.append(b'x' * ((400 << 20) if os.path.exists('go') else (300 << 10) * (len(held) < 170)))"
    )
    watched = lab.watch(limit.around(stepping(1, then=leak)))
    warning = until(lambda: watched.incident("host_oom"))
    assert warning["severity"] == "warning" and warning["details"]["limit_bytes"] == LIMIT
    (lab.folder / "go").touch()
    report = watched.finish()
    assert (report["signal"], report["root_cause"]["kind"]) == ("SIGKILL", "host_oom")
    assert "The kernel killed the job" in report["root_cause"]["summary"]
