"""`attach --captured` beside a real `sidecar-capture`."""

import os
import signal
import subprocess
import sys

import psutil
import pytest

from sidecar.observations import JobExit, LogGap
from sidecar.relay.capture_folder import LOG, STATE, FolderWriter, read_state
from sidecar.sources.captured_job import CapturedSource
from sidecar.system.process_tree import JobTree
from tests.live import SIDECAR, stepping, until


@pytest.fixture
def shared(lab):
    (lab.folder / "shared").mkdir()
    return lab.folder / "shared"


def capture(lab, command):
    return lab.start([sys.executable, "-m", "sidecar.relay.capture", "shared", "--", *command])


def outcome(sidecar):
    report = sidecar.finish()
    return report["exit_code"], report["root_cause"] and report["root_cause"]["kind"]


def blind_spots(sidecar):
    return {spot["code"] for spot in sidecar.finish()["blind_spots"]}


def test_it_waits_for_the_job_and_then_sees_its_output_its_process_and_its_end(lab, shared):
    sidecar = lab.attach("--captured", shared)
    until(lambda: sidecar.metric("sidecar_blind_spot", code="no_process"))
    capture(lab, stepping(5, then="gate('go'); ctypes.string_at(0)"))
    until(lambda: sidecar.metric("sidecar_training_step") == 5 and sidecar.metric("sidecar_job_memory_bytes"))
    until(lambda: not sidecar.metric("sidecar_blind_spot", code="no_process"))
    (lab.folder / "go").touch()
    assert outcome(sidecar) == (139, "segfault")


@pytest.mark.parametrize(("then", "expected"), [("", (0, None)), ("raise KeyError('x')", (1, "exception"))])
def test_a_job_that_ended_before_the_sidecar_started_is_diagnosed(lab, shared, then, expected):
    capture(lab, stepping(3, then=then)).wait()
    sidecar = lab.attach("--captured", shared)
    assert outcome(sidecar) == expected
    assert not blind_spots(sidecar) & {"no_process", "output_dropped"}


def test_a_sigterm_that_was_held_back_during_start_up_still_gets_the_verdict(lab, shared):
    capture(lab, stepping(3, then="raise KeyError('x')")).wait()
    sidecar = lab.attach(
        "--stay", "--captured", shared, preexec_fn=lambda: signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM])
    )
    sidecar.process.terminate()
    assert outcome(sidecar) == (1, "exception")
    assert sidecar.process.returncode == 0


@pytest.mark.parametrize("told_to_end", [False, True])
def test_a_kill_of_the_whole_container_is_a_termination_only_if_the_job_was_told_to_end(lab, shared, told_to_end):
    wrapper = capture(
        lab, stepping(3, then="import signal; signal.signal(15, signal.SIG_IGN); print('step 4 loss 1'); gate('x')")
    )
    sidecar = lab.attach("--captured", shared)
    until(lambda: sidecar.metric("sidecar_training_step") == 4)
    if told_to_end:
        wrapper.terminate()
        until(lambda: (found := read_state(shared)) and found[0].signal)
    container = psutil.Process(wrapper.pid)
    wrapper.send_signal(signal.SIGSTOP)  # or it would replace the first to die
    for process in [*reversed(container.children()), container]:
        process.kill()
    code, kind = outcome(sidecar)
    # Memory is blamed unless this machine's kernel counts its out-of-memory kills, and so rules one out.
    assert code == 137 and kind in (["terminated"] if told_to_end else ["host_oom", "exit_error"])


def test_no_line_is_lost_when_the_log_is_rotated(lab, shared):
    flood = "print(('.' * 999 + '\\n') * 20_000, end=''); print('step 4 loss nan')"
    capture(lab, stepping(3, then=f"gate('go'); {flood}"))
    sidecar = lab.attach("--captured", shared)
    until(lambda: sidecar.metric("sidecar_training_step") == 3)
    (lab.folder / "go").touch()
    assert outcome(sidecar) == (0, "nan_loss")
    assert "output_dropped" not in blind_spots(sidecar)


def test_a_frozen_sidecar_holds_no_room_and_later_gets_the_last_words_and_admits_the_gap(lab, shared):
    flood = "for _ in range(60): print(('.' * 999 + '\\n') * 1000, end='')"
    wrapper = capture(lab, stepping(3, then=f"gate('go')\n{flood}\nraise KeyError('x')"))
    sidecar = lab.attach("--captured", shared)
    until(lambda: sidecar.metric("sidecar_training_step") == 3)
    with (shared / LOG).open() as first_log:
        sidecar.process.send_signal(signal.SIGSTOP)
        (lab.folder / "go").touch()
        assert wrapper.wait() == 1
        assert os.fstat(first_log.fileno()).st_size == 0
    sidecar.process.send_signal(signal.SIGCONT)
    assert outcome(sidecar) == (1, "exception")
    assert "output_dropped" in blind_spots(sidecar)


def test_a_pid_from_another_namespace_is_not_trusted(shared):
    recorder, tree = FolderWriter(shared, os.getpid()), JobTree()
    recorder.note(pid_namespace="pid:[1]")
    [status] = CapturedSource(tree, shared).poll()
    assert "shareProcessNamespace" in status.blind_spots[0].message
    assert tree.root is None


def test_dropped_output_is_admitted_once(shared):
    recorder, source = FolderWriter(shared, os.getpid()), CapturedSource(JobTree(), shared)
    recorder.note(dropped_bytes=70)
    assert [seen.dropped_bytes for seen in (*source.poll(), *source.poll()) if isinstance(seen, LogGap)] == [70]


@pytest.mark.parametrize("text", ["", '{"pid": 7, "pid_n', "[]", '{"other": 1}'])
def test_a_state_that_cannot_be_read_is_no_end_of_the_job(shared, text):
    (shared / STATE).write_text(text)
    assert not [seen for seen in CapturedSource(JobTree(), shared).poll() if isinstance(seen, JobExit)]


def test_it_cannot_be_combined_with_another_way_to_name_the_job(lab):
    process = lab.start([*SIDECAR, "attach", "--captured", ".", "--match", "train"], stderr=subprocess.PIPE)
    assert b"leave out --pid, --match and --exit-file" in process.stderr.readline()
