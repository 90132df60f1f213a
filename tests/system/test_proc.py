"""The direct read of /proc against psutil's, on real processes."""

import shutil
import subprocess

import psutil
import pytest

from sidecar.observations.processes import ProcessState
from sidecar.system.proc import counters_from_proc, counters_from_psutil
from tests.live import python, until


def assert_both_agree(process, state):
    until(lambda: counters_from_psutil(process).state is state)
    ours, theirs = counters_from_proc(process), counters_from_psutil(process)
    assert ours == theirs._replace(cpu_seconds=pytest.approx(theirs.cpu_seconds))
    return ours


def test_a_process_that_has_worked_and_has_had_children(lab):
    work = "import os, sys; os.system(sys.executable + ' -c \"sum(range(10**7))\"'); os.kill(os.getpid(), 19)"
    counters = assert_both_agree(psutil.Process(lab.start(python(work)).pid), ProcessState.STOPPED)
    assert min(counters.cpu_seconds, counters.io_bytes, counters.resident_bytes) > 0


@pytest.mark.parametrize("name", ["a) R 1 (b", "a-name-longer-than-the-kernel-keeps", "訓練"])
def test_a_process_with_an_awkward_name(lab, name):
    program = shutil.copy(shutil.which("cat"), lab.folder / name)
    child = lab.start([program], stdin=subprocess.PIPE, stdout=subprocess.PIPE)
    child.stdin.write(b"\n")
    child.stdin.flush()
    child.stdout.readline()
    assert assert_both_agree(psutil.Process(child.pid), ProcessState.SLEEPING).name == name


def test_a_process_that_ends(lab):
    child = lab.start(["true"])
    process = psutil.Process(child.pid)
    assert assert_both_agree(process, ProcessState.ZOMBIE).resident_bytes == 0
    child.wait()
    with pytest.raises(psutil.NoSuchProcess):
        counters_from_proc(process)
