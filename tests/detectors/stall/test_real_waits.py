"""Real processes that wait or are deadlocked. Each is inspected once, and that is replayed on a driven clock."""
# ruff: noqa: E501

import sys
import time

import pytest

from sidecar.model import Kind, Severity
from sidecar.observations.processes import Inspection, ProcessSweep, Wait
from sidecar.sources.processes import ProcessSource
from sidecar.system import proc
from sidecar.system.process_tree import JobTree
from tests.live import Lab, until
from tests.ptrace import needs_stacks
from tests.simulation import MINUTE, Job

pytestmark = needs_stacks

PRELUDE = """\
import os, threading, time
def spawn(target, *args, **options): threading.Thread(target=target, args=args, daemon=True, **options).start()
def forever(): threading.Event().wait()
def doze(): time.sleep(9999)
def two_locks():
    one, two, both = threading.Lock(), threading.Lock(), threading.Barrier(2)
    def take(first, second):
        with first:
            both.wait()
            second.acquire()
    spawn(take, two, one)
    take(one, two)
"""
LISTENER = "import socket; server = socket.create_server(('127.0.0.1', 0)); address = server.getsockname()\n"
TRACKER = """\
import socket, threading, time
def upload():
    while True: time.sleep(5)
def listen(): socket.create_server(('127.0.0.1', 0)).accept()
def init():
    for target in (upload, listen): threading.Thread(target=target, daemon=True).start()
"""

HEALTHY = {
    "sleep": "doze()",
    "event with a timeout": "threading.Event().wait(9999)",
    "queue with a timeout": "import queue; queue.Queue().get(timeout=9999)",
    "queue fed by a thread that sleeps": "import queue; spawn(doze); queue.Queue().get()",
    "asyncio sleep": "import asyncio; asyncio.run(asyncio.sleep(9999))",
    "asyncio socket": LISTENER + "import asyncio\nasync def ask(): ends = await asyncio.open_connection(*address); await ends[0].read()\nasyncio.run(ask())",
    "select on a socket": LISTENER + "import select; select.select([server], [], [])",
    "poll on a socket": LISTENER + "import select; poll = select.poll(); poll.register(server); poll.poll()",
    "http call": LISTENER + "import http.client; c = http.client.HTTPConnection(*address); c.request('GET', '/'); c.getresponse()",
    "flock": "import fcntl\nfiles = open('lock', 'w'), open('lock')\nfor file in files: fcntl.flock(file, fcntl.LOCK_EX)",
    "child that sleeps": "import subprocess; subprocess.run(['sleep', '9999'])",
    "captured child that sleeps": "import subprocess; subprocess.run('sleep 9999; true', shell=True, capture_output=True)",
    "thread pool": "from concurrent.futures import ThreadPoolExecutor; ThreadPoolExecutor().submit(doze).result()",
    "process pool": "import multiprocessing as mp; mp.get_context('fork').Pool(2).apply(doze)",
    "queue fed by a process that sleeps": "import multiprocessing as mp; mp = mp.get_context('fork'); mp.Process(target=doze).start(); mp.Queue().get()",
    "child fed by its parent's thread": "import multiprocessing as mp; child = mp.get_context('fork').Process(target=forever); child.start(); spawn(doze); child.join()",
    "server that awaits a callback": "import socketserver as s; spawn(s.TCPServer(('127.0.0.1', 0), None).serve_forever); forever()",
    "timer": "done = threading.Event(); threading.Timer(9999, done.set).start(); done.wait()",
    "shell between two stages": "os.execlp('bash', 'bash', '-c', 'sleep 9999; echo next')",
    "user's code in a tracker's thread": "import sys; sys.path.insert(0, os.path.abspath('site-packages')); from wandb import agent; spawn(agent.run, doze); forever()",
}  # fmt: skip
DEADLOCKED = {
    "two locks": "two_locks()",
    "event": "forever()",
    "queue": "import queue; queue.Queue().get()",
    "join on a deadlocked thread": "thread = threading.Thread(target=two_locks); thread.start(); thread.join()",
    "join on a deadlocked child": "import multiprocessing as mp; child = mp.get_context('fork').Process(target=two_locks); child.start(); child.join()",
    "thread pool that awaits itself": "from concurrent.futures import ThreadPoolExecutor; pool = ThreadPoolExecutor(1); pool.submit(lambda: pool.submit(int).result()).result()",
    "process pool": "import multiprocessing as mp; mp.get_context('fork').Pool(2).apply(forever)",
    "process pool executor": "from concurrent.futures import ProcessPoolExecutor; import multiprocessing as mp; ProcessPoolExecutor(1, mp.get_context('fork')).submit(forever).result()",
    "process pool of a fork server": "import multiprocessing as mp\nif __name__ == '__main__': mp.get_context('forkserver').Pool(1).apply(forever)",
    "process manager's queue": "import multiprocessing as mp; mp.get_context('fork').Manager().Queue().get()",
    "process queue": "import multiprocessing as mp; mp.Queue().get()",
    "both ends of a pipe receive": "import multiprocessing as mp; ours, theirs = mp.Pipe(); mp.get_context('fork').Process(target=theirs.recv).start(); ours.recv()",
    "child's output is never read": "import subprocess; subprocess.Popen(['yes'], stdout=subprocess.PIPE).wait()",
    "asyncio event": "import asyncio\nasync def main(): await asyncio.Event().wait()\nasyncio.run(main())",
    "beside tqdm's monitor": "import tqdm; bar = tqdm.tqdm(total=9); two_locks()",
    "beside rich's live display": "import rich.live; rich.live.Live(refresh_per_second=0.01).start(); two_locks()",
    "beside a tracker's threads": "import sys; sys.path.insert(0, os.path.abspath('site-packages')); import wandb; wandb.init(); two_locks()",
    "beside a heartbeat": "def send_heartbeats(): doze()\nspawn(send_heartbeats); spawn(doze, name='GpuMonitor'); two_locks()",
    "beside a shell's monitoring loop": "import sys; os.execlp('bash', 'bash', '-c', f'while sleep 9999; do :; done & {sys.executable} -c \"import threading; threading.Event().wait()\"; true')",
}  # fmt: skip
CASES = {("healthy", name): code for name, code in HEALTHY.items()} | {
    ("deadlocked", name): code for name, code in DEADLOCKED.items()
}


def inspect(source):
    source.request_inspection()
    return next(observation for observation in source.poll() if isinstance(observation, Inspection))


def settle(sources):
    """Returns once every thread has been asleep, and has used no CPU, for a moment."""

    def counters():
        details = [detail for source in sources for detail in inspect(source).processes]
        threads = [thread for detail in details for thread in detail.threads]
        asleep = not any(thread.wait in (Wait.NOTHING, Wait.DISK) for thread in threads)
        return asleep and [(thread.id, thread.cpu_seconds) for thread in threads]

    until(lambda: (before := counters()) and not time.sleep(0.2) and counters() == before)


@pytest.fixture(scope="module")
def inspections(tmp_path_factory):
    """For each case, its inspection with the right to ptrace, and without."""
    lab = Lab(tmp_path_factory.mktemp("waits"))
    (tracker := lab.folder / "site-packages/wandb").mkdir(parents=True)
    (tracker / "__init__.py").write_text(TRACKER)
    (tracker / "agent.py").write_text("def run(function): function()")
    try:
        jobs = {}
        for number, (case, code) in enumerate(CASES.items()):
            (lab.folder / f"job{number}.py").write_text(PRELUDE + code)
            jobs[case] = lab.start([sys.executable, f"job{number}.py"])
        plain = {case: ProcessSource(JobTree(job.pid), "off") for case, job in jobs.items()}
        settle(plain.values())
        assert [case for case, job in jobs.items() if job.poll() is not None] == []
        found = {(case, True): inspect(ProcessSource(JobTree(job.pid))) for case, job in jobs.items()}
        with pytest.MonkeyPatch.context() as patch:
            read = proc.read
            patch.setattr(proc, "read", lambda pid, name: "" if name.endswith("syscall") else read(pid, name))
            return found | {(case, False): inspect(source) for case, source in plain.items()}
    finally:
        lab.close()


class Replayed(Job):
    """A job that trains, and then stays as the inspection found it."""

    def __init__(self, inspection):
        self.inspection = inspection
        super().__init__()
        self.train(5)

    def _serve(self, wanted):
        samples = tuple(detail.sample for detail in self.inspection.processes)
        self.observe(ProcessSweep(cpu_seconds=0, memory_bytes=None, processes=samples))
        if wanted:
            self.observe(self.inspection)


@pytest.mark.parametrize("name", HEALTHY)
def test_a_wait_that_may_end_is_a_quiet_warning_after_a_minute_and_critical_after_ten(inspections, name):
    job = Replayed(inspections[("healthy", name), True])
    job.is_quiet_for(55)
    assert job.within(10, Severity.WARNING).notify is False
    assert 8.5 * MINUTE < job.seconds_until()[Severity.CRITICAL] < 9.5 * MINUTE


@pytest.mark.parametrize("name", DEADLOCKED)
def test_a_deadlock_is_critical_at_once(inspections, name):
    incident = Replayed(inspections[("deadlocked", name), True]).within(25)
    assert incident.kind is Kind.HANG and "no timeout" in incident.reason


@pytest.mark.parametrize("name", HEALTHY)
def test_without_ptrace_a_wait_that_may_end_is_not_critical_for_ten_minutes(inspections, name):
    seconds = Replayed(inspections[("healthy", name), False]).seconds_until()[Severity.CRITICAL]
    assert seconds == pytest.approx(10 * MINUTE, abs=10)


@pytest.mark.parametrize("name", DEADLOCKED)
def test_without_ptrace_a_deadlock_is_critical_within_minutes(inspections, name):
    seconds = Replayed(inspections[("deadlocked", name), False]).seconds_until()[Severity.CRITICAL]
    assert seconds <= 10 * MINUTE + 10
