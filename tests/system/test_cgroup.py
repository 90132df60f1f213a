"""Layouts that one machine cannot show all of, laid out as files."""

import pytest

from sidecar.system.cgroup import find_cgroup, host_oom_kills, tightest_memory

GIB = 1 << 30
PID = 7


class Machine:
    def __init__(self, folder):
        self.proc, self.mount = folder / "proc", folder / "cgroup fs"
        self.host(available=200)

    def write(self, folder, files):
        folder.mkdir(parents=True, exist_ok=True)
        for name, text in files.items():
            (folder / name).write_text(f"{text}\n")

    def host(self, available, swap=0):
        text = f"MemTotal:  {256 << 20} kB\nMemAvailable:  {available << 20} kB\nSwapFree:  {swap << 20} kB"
        self.write(self.proc, {"meminfo": text, "vmstat": "pgfault 9\noom_kill 4"})

    def place(self, membership, filesystem="cgroup2 cgroup2 rw", root="/", viewer="self", mount=None):
        point = str(mount or self.mount).replace(" ", "\\040")
        self.write(self.proc / str(PID), {"cgroup": membership})
        self.write(self.proc / viewer, {"mountinfo": f"30 25 0:26 {root} {point} rw shared:4 - {filesystem}"})

    def v2(self, folder, limit, used, cache=0, **more):
        stat = f"anon 1\nfile 5\ninactive_file {cache * GIB // 2}\nactive_file {cache * GIB // 2}\nslab_reclaimable 0"
        files = {"max": limit * GIB if limit else "max", "current": used * GIB, "stat": stat}
        files |= {"events": "oom 9\noom_kill 2\noom_group_kill 0", **more}
        self.write(self.mount / folder, {f"memory.{name.replace('_', '.')}": text for name, text in files.items()})

    @property
    def memory(self):
        capacity = tightest_memory(find_cgroup(PID, self.proc), self.proc)
        return capacity.place, capacity.limit_bytes / GIB, capacity.free_bytes / GIB


@pytest.fixture
def machine(tmp_path):
    return Machine(tmp_path)


def test_the_page_cache_is_not_counted_under_v2(machine):
    machine.place("0::/job")
    machine.v2("job", limit=32, used=32, cache=20)
    assert machine.memory == ("cgroup /job", 32, 20)
    assert (find_cgroup(PID, machine.proc).oom_kills(), host_oom_kills(machine.proc)) == (2, 4)


def test_a_limit_above_the_process_counts_as_slurm_sets_it(machine):
    machine.place("0::/job_1/step_0/task_0")
    machine.v2("job_1", limit=64, used=60)
    machine.v2("job_1/step_0", limit=None, used=10)
    (machine.mount / "job_1/step_0/task_0").mkdir()
    assert machine.memory == ("cgroup /job_1", 64, 4)
    assert find_cgroup(PID, machine.proc).name == "/job_1/step_0"


@pytest.mark.parametrize("limit", [None, 128, 512])
def test_the_host_counts_when_it_has_less_left(machine, limit):
    machine.place("0::/job")
    machine.v2("job", limit=limit, used=10)
    machine.host(available=3)
    assert machine.memory == ("the host", 256, 3)


@pytest.mark.parametrize(("swap_max", "free"), [(0, 1), (4 * GIB, 5), ("max", 9)])
def test_swap_adds_what_both_the_cgroup_and_the_host_allow(machine, swap_max, free):
    machine.place("0::/")
    machine.v2(".", limit=32, used=31, swap_max=swap_max, swap_current=0)
    machine.host(available=200, swap=8)
    assert machine.memory == ("cgroup /", 32, free)


def test_another_containers_cgroup_is_reached_through_its_own_mounts(machine):
    machine.place("0::/../trainer")
    machine.v2(".", limit=1, used=0)
    assert find_cgroup(PID, machine.proc) is None
    machine.place("0::/../trainer", root="/../trainer", viewer=str(PID), mount="/sys/fs/cgroup")
    machine.v2(machine.proc / f"{PID}/root/sys/fs/cgroup", limit=16, used=6)
    assert machine.memory[1:] == (16, 10)


def test_v1_in_a_container_knows_the_limit_above_its_view(machine):
    machine.place("4:cpu,memory:/pod/box\n0::/", "cgroup cgroup rw,cpu,memory", root="/pod/box")
    stat = f"inactive_file 1\nhierarchical_memory_limit {8 * GIB}\ntotal_inactive_file {GIB}\ntotal_active_file {GIB}"
    files = {"limit_in_bytes": 9223372036854771712, "usage_in_bytes": 7 * GIB, "stat": stat}
    machine.write(machine.mount, {f"memory.{name}": text for name, text in files.items()})
    assert machine.memory == ("cgroup /pod/box", 8, 3)


def test_without_proc_nothing_is_known(tmp_path):
    assert (find_cgroup(PID, tmp_path), tightest_memory(None, tmp_path), host_oom_kills(tmp_path)) == (None,) * 3
