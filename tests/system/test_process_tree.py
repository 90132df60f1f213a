import itertools
import os
import subprocess
from types import SimpleNamespace

import psutil

from sidecar.system import proc, process_tree
from sidecar.system.process_tree import JobTree, ProcessList
from tests.live import python, until


def pids(tree):
    return {process.pid for process in tree.members(fresh=True)}


def pid_in(path):
    return int(until(path.read_text))


def test_without_a_pid_there_is_no_root_until_one_is_adopted(lab):
    tree = JobTree()
    assert (tree.root, tree.members(fresh=True)) == (None, [])
    job = lab.start(["sleep", 100])
    tree.adopt(job.pid)
    assert tree.root.pid == job.pid and tree.members() == [tree.root]


def test_a_pid_that_is_gone_gives_an_empty_tree(lab):
    job = lab.start(["true"])
    job.wait()
    assert JobTree(job.pid).members(fresh=True) == []


def test_an_orphan_in_its_own_session_stays_a_member_and_a_stranger_is_none(lab):
    job = lab.start(["sh", "-c", "setsid sh -c 'echo $$ > rank; exec sleep 100' & wait"])
    stranger, tree = lab.start(["sleep", 100]), JobTree(job.pid)
    rank = pid_in(lab.folder / "rank")
    assert pids(tree) == {job.pid, rank}
    job.kill()
    job.wait()
    assert pids(tree) == {rank}
    assert tree.was_member(job.pid) and not tree.was_member(stranger.pid)


def test_an_orphan_that_was_never_seen_with_its_parent_is_known_by_its_session(lab):
    job = lab.start(["sh", "-c", "read go; sleep 100 & echo $! > orphan"], stdin=subprocess.PIPE)
    tree = JobTree(job.pid)
    job.communicate(b"\n")
    assert pids(tree) == {pid_in(lab.folder / "orphan")}


def test_a_zombie_is_not_alive(lab):
    job = lab.start(["sleep", 100])
    tree = JobTree(job.pid)
    job.kill()
    until(lambda: tree.root.status() == psutil.STATUS_ZOMBIE)
    assert pids(tree) == set()


def test_a_reused_pid_is_no_member(lab, monkeypatch):
    job = lab.start(["sleep", 100])
    tree = JobTree(job.pid)
    # The kernel cannot be made to reuse a pid, so the member is made to look as it would then.
    listed = proc.list_processes()
    monkeypatch.setattr(proc, "list_processes", lambda: {**listed, job.pid: -1})
    monkeypatch.setattr(tree.root, "is_running", lambda: False)
    assert tree.sweep() == [] and not tree.was_member(job.pid)


def test_we_and_our_children_are_no_members_even_if_the_job_started_us(lab):
    watcher = python(
        "import os, subprocess\nfrom sidecar.system.process_tree import JobTree, ProcessList\n"
        "child = subprocess.Popen(['sleep', '100'], stdout=subprocess.DEVNULL)\n"
        "print(*(p.pid for p in JobTree(os.getppid()).members(fresh=True)))"
    )
    job = lab.start(["sh", "-c", '"$@"; true', "sh", *watcher], stdout=subprocess.PIPE)
    assert job.communicate()[0].split() == [str(job.pid).encode()]


def test_a_sweep_reads_only_processes_that_are_new(lab, monkeypatch):
    tree, read = JobTree(lab.start(["sleep", 100]).pid), []
    monkeypatch.setattr(os, "getsid", lambda pid: read.append(pid) or 0)
    tree.sweep()
    assert os.getppid() not in read


def test_the_machine_is_listed_again_only_when_its_processes_may_have_changed(monkeypatch):
    now, counters, listings = [0.0], [(300, 4000)], itertools.count(1)
    monkeypatch.setattr(process_tree, "time", SimpleNamespace(monotonic=lambda: now[0]))
    monkeypatch.setattr(proc, "task_counters", lambda: counters[0])
    monkeypatch.setattr(proc, "list_processes", lambda: next(listings))
    machine = ProcessList()

    def after(seconds, *, fresh=False):
        now[0] += seconds
        return machine.get(fresh=fresh)

    assert (after(0), after(2), after(0, fresh=True)) == (1, 1, 2)
    counters[0] = 299, 4000
    assert (after(0.1), after(1), after(1), after(process_tree.UNCHANGED_LIST_SECONDS)) == (2, 3, 3, 4)
    counters[0] = None
    assert (after(1), after(1)) == (5, 6)
