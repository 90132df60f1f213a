import os
import pty
import signal
import socket
import subprocess
import threading
import time

import psutil
import pytest

from sidecar.observations import SourceStatus
from sidecar.observations.processes import Inspection, ProcessSweep, Wait
from sidecar.sources import inspections
from sidecar.sources.processes import ProcessSource
from sidecar.system import proc, waits
from sidecar.system import pyspy as stacks
from sidecar.system.process_tree import JobTree
from tests.live import python, until
from tests.ptrace import needs_stacks

MB = 1 << 20


def last(kind, source):
    return [observation for observation in source.poll() if isinstance(observation, kind)][-1]


def inspect(source):
    source.request_inspection()
    return last(Inspection, source)


def start(lab, code, stacks="off", **options):
    """Runs the code up to its `ready()`."""
    prelude = "import os, sys, threading, time\ndef ready(): open('ready', 'w').close()\n"
    (lab.folder / "job.py").write_text(prelude + code)
    job = lab.start([python("")[0], "job.py"], **options)
    until((lab.folder / "ready").exists)
    return job, ProcessSource(JobTree(job.pid), stacks)


def test_a_sweep_gives_each_process_with_its_rank(lab):
    code = "import subprocess\nsubprocess.Popen(['sleep', '100'], env={**os.environ, 'RANK': '3', 'WORLD_SIZE': '8'})"
    _, source = start(lab, f"{code}\nready(); time.sleep(100)")
    parent, child = last(ProcessSweep, source).processes
    assert (parent.rank, child.rank, child.world_size, child.name, child.parent) == (None, 3, 8, "sleep", parent.pid)


def test_cpu_time_includes_children_that_ended_unseen_and_never_goes_back(lab):
    code = "if not os.fork():\n    while time.process_time() < .3: pass\n    os._exit(0)"
    job, source = start(lab, f"{code}\nos.wait(); ready(); time.sleep(100)")
    used = last(ProcessSweep, source).cpu_seconds
    job.kill()
    job.wait()
    assert 0.28 <= used == last(ProcessSweep, source).cpu_seconds


def test_memory_that_forks_share_is_counted_once(lab):
    code = (
        f"data = b'x' * {100 * MB}\nfor _ in range(4):\n    if not os.fork(): time.sleep(100)\nready(); time.sleep(100)"
    )
    _, source = start(lab, code)
    estimated, measured = last(ProcessSweep, source), last(ProcessSweep, source)
    assert sum(process.resident_bytes for process in measured.processes) > 500 * MB
    assert 100 * MB < estimated.memory_bytes < 140 * MB and 100 * MB < measured.memory_bytes < 140 * MB


@pytest.mark.parametrize(
    ("code", "wait"),
    [
        ("lock = threading.Lock(); lock.acquire(); lock.acquire()", Wait.LOCK),
        ("threading.Event().wait(100)", Wait.LOCK),
        ("time.sleep(100)", Wait.SLEEP),
        ("os.read(os.pipe()[0], 1)", Wait.READ),
        ("import socket; pair = socket.socketpair(); pair[0].recv(1)", Wait.READ),
        ("import socket; socket.create_server(('127.0.0.1', 0)).accept()", Wait.SOCKET),
        ("os.system('sleep 100')", Wait.CHILD),
        ("input()", Wait.STDIN),
        ("print('x' * 10**6)", Wait.STDOUT),
        ("while True: pass", Wait.NOTHING),
    ],
)
@needs_stacks
def test_the_kernel_says_what_the_main_thread_waits_for(lab, code, wait):
    _, source = start(lab, f"ready()\n{code}", stdin=subprocess.PIPE, stdout=subprocess.PIPE)
    until(lambda: inspect(source).processes[0].wait is wait)


@pytest.mark.parametrize("call_hidden", [False, True])
@pytest.mark.parametrize("make_stdin", [pty.openpty, lambda: os.pipe()[::-1]], ids=["terminal", "pipe"])
def test_a_question_is_seen_with_or_without_ptrace(lab, monkeypatch, make_stdin, call_hidden):
    read = proc.read
    monkeypatch.setattr(
        proc, "read", lambda pid, name: "" if call_hidden and name.endswith("syscall") else read(pid, name)
    )
    ours, theirs = make_stdin()
    _, source = start(lab, "ready(); input('Go on? ')", stdin=theirs)
    until(lambda: inspect(source).processes[0].wait is Wait.STDIN)
    os.close(ours)
    os.close(theirs)


def test_bytes_sent_over_a_socket_are_counted(lab):
    with socket.create_server(("127.0.0.1", 0)) as server:
        connect = f"import socket; s = socket.create_connection({server.getsockname()})"
        _, source = start(lab, f"{connect}; s.sendall(bytes(20_000)); ready(); time.sleep(100)")
        until(lambda: 20_000 <= sum(inspect(source).processes[0].socket_bytes.values()) < 21_000)


@needs_stacks
@pytest.mark.parametrize("mode", ["nonblocking", "blocking"])
def test_stacks_hold_the_line_and_its_text_and_leave_no_trace(lab, mode):
    job, source = start(lab, "def load():\n    ready(); os.read(os.pipe()[0], 1)\nload()", mode, env={"RANK": "2"})
    until(lambda: inspect(source).processes[0].wait is Wait.READ)
    first, second = inspect(source), inspect(source)
    (stack,) = second.stacks
    assert (stack.pid, stack.rank, stack.main) == (job.pid, 2, True)
    assert [(frame.function, frame.line) for frame in stack.frames] == [("load", 4), ("<module>", 5)]
    assert stack.frames[0].code == "ready(); os.read(os.pipe()[0], 1)"
    assert first.processes[0].main_thread.wakeups == second.processes[0].main_thread.wakeups
    assert psutil.Process(job.pid).status() == psutil.STATUS_SLEEPING


@needs_stacks
@pytest.mark.parametrize(
    ("file", "seen_before", "code"), [("job", False, "load()"), ("data", True, "wait()"), ("data", False, "")]
)
def test_an_edit_of_a_running_script_never_shows_as_its_code(lab, file, seen_before, code):
    (lab.folder / "data.py").write_text("def load(wait):\n    wait()")
    script = "import data\ndef load(): data.load(lambda: (ready(), time.sleep(100)))\nload()"
    _, source = start(lab, script, "nonblocking")
    inspect(source) if seen_before else list(source.poll())
    until(lambda: not any(thread.name == "scripts" for thread in threading.enumerate()))
    path = lab.folder / f"{file}.py"
    path.write_text("batch = next(loader)\n" * 9)
    os.utime(path, (time.time() + 5,) * 2)
    frames = [frame for frame in inspect(source).stacks[0].frames if frame.file.endswith(path.name)]
    assert frames[-1].code == code


def fake_py_spy(lab, monkeypatch, script):
    path = lab.folder / "py-spy"
    path.write_text(f"#!/bin/sh\n{script}\n")
    path.chmod(0o755)
    monkeypatch.setattr(stacks, "find_py_spy", lambda: str(path))


def test_a_blocking_dump_that_dies_leaves_the_job_running_and_is_a_blind_spot(lab, monkeypatch):
    fake_py_spy(lab, monkeypatch, "kill -STOP $5; echo 'Error: lost' >&2; exit 1")
    job, source = start(lab, "ready(); time.sleep(100)", "blocking")
    source.request_inspection()
    (spot,) = last(SourceStatus, source).blind_spots
    assert spot.code == "stacks_failed" and "(lost)" in spot.message
    assert psutil.Process(job.pid).status() != psutil.STATUS_STOPPED


def test_a_job_that_its_user_stopped_is_not_resumed(lab):
    job, source = start(lab, "ready(); time.sleep(100)", "blocking")
    job.send_signal(signal.SIGSTOP)
    until(lambda: psutil.Process(job.pid).status() == psutil.STATUS_STOPPED)
    inspect(source)
    assert psutil.Process(job.pid).status() == psutil.STATUS_STOPPED


def test_a_dump_that_fails_is_tried_again(lab, monkeypatch):
    threads = '[{"thread_name": "MainThread", "frames": [{"name": "f", "filename": "a.py", "line": 1}]}]'
    fake_py_spy(lab, monkeypatch, f"mkdir {lab.folder}/tried && exit 1\necho '{threads}'")
    _, source = start(lab, "ready(); time.sleep(100)", "nonblocking")
    assert str(inspect(source).stacks[0].frames[0]) == "f (a.py:1)"


def test_a_request_is_answered_although_a_read_never_returns(lab, monkeypatch):
    job, source = start(lab, "ready(); time.sleep(100)")
    released = threading.Event()
    monkeypatch.setattr(inspections, "DEADLINE_SECONDS", 0.1)
    monkeypatch.setattr(waits, "standard_streams", lambda _: released.wait() and set())
    assert [detail.sample.pid for detail in inspect(source).processes] == [job.pid]
    released.set()


def test_without_a_process_the_source_is_down_and_still_answers():
    source = ProcessSource(JobTree(), "nonblocking")
    source.request_inspection()
    status, inspection = source.poll()
    assert (status.up, status.blind_spots[0].code, inspection.stacks) == (False, "no_process", ())


def test_a_job_that_ended_before_the_first_sweep_is_no_blind_spot(lab):
    job = lab.start(["true"])
    job.wait()
    assert last(SourceStatus, ProcessSource(JobTree(job.pid), "nonblocking")).blind_spots == ()


@pytest.mark.parametrize(("mode", "code"), [("off", "stacks_off"), ("nonblocking", "no_py_spy")])
def test_having_no_stacks_is_admitted_from_the_start(lab, monkeypatch, mode, code):
    monkeypatch.setattr(stacks, "find_py_spy", lambda: None)
    _, source = start(lab, "ready(); time.sleep(100)", mode)
    assert [spot.code for spot in last(SourceStatus, source).blind_spots] == [code]


def test_the_doctor_is_told_how_to_allow_stacks(lab, monkeypatch):
    fake_py_spy(lab, monkeypatch, "echo 'Permission Denied: Try running again' >&2; exit 1")
    allowed, words = stacks.stack_access()
    assert not allowed and "SYS_PTRACE" in words
