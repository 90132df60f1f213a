"""Whatever the monitor does, the job does not notice."""

import json
import os
import signal

import psutil
import pytest

from sidecar.relay.protocol import Message
from sidecar.relay.storage import Spill
from tests.live import until
from tests.relay.rig import PIPES, frames, job, marked, payloads, relay, release, run, state, witness_of

SMALL_BACKLOG = {"backlog.MAX_BYTES": 500_000, "backlog.MAX_BYTES_SAVED": 0}
LINES = "for i in range(500): os.write(1, b'%09d\\n' % i * 1000)\n"
ALL_LINES = b"".join(b"%09d\n" % i * 1000 for i in range(500))


def freeze(lab):
    pid = marked(lab, "monitor-0")
    os.kill(pid, signal.SIGSTOP)
    until(lambda: state(pid) == psutil.STATUS_STOPPED)
    return pid


def test_the_monitor_stands_apart_from_the_job(lab):
    (lab.folder / "json.py").write_text("raise SystemExit('shadowed')")
    env = {"PYTHONWARNINGS": "ignore", "CUDA_VISIBLE_DEVICES": "3"}
    process = lab.start(relay(job("mark('ready'); gate('go')"), secret="hunter2"), env, **PIPES)
    monitor = psutil.Process(marked(lab, "monitor-0"))
    start = json.loads(payloads(lab, Message.START)[0])
    assert (start["pid"], start["restarts"]) == (marked(lab, "ready"), 0) and "hunter2" in start["config"]
    assert "hunter2" not in str([monitor.cmdline(), monitor.environ()])
    assert monitor.environ()["CUDA_VISIBLE_DEVICES"] == "3" and "PYTHONWARNINGS" not in monitor.environ()
    assert os.getsid(monitor.pid) != os.getsid(process.pid)
    for pid in (monitor.pid, witness_of(process)):
        held = {os.stat(f"/proc/{pid}/fd/{fd}").st_ino for fd in os.listdir(f"/proc/{pid}/fd")}
        assert not held & {os.fstat(pipe.fileno()).st_ino for pipe in (process.stdout, process.stderr)}


def test_a_new_monitor_gets_all_that_the_dead_one_had_not_read(lab):
    process = lab.start(relay(job(f"gate('go')\n{LINES}gate('end')")), **PIPES)
    monitor = freeze(lab)
    release(lab, "go")
    assert process.stdout.read(len(ALL_LINES)) == ALL_LINES
    os.kill(monitor, signal.SIGKILL)
    marked(lab, "monitor-1")
    release(lab, "end")
    assert process.communicate(timeout=60) == (b"", b"")
    assert b"".join(payloads(lab, Message.STDOUT)) == ALL_LINES


def test_a_monitor_that_dies_at_the_exit_is_followed_by_one_that_hears_of_it(lab):
    at_exit = "restarts or os._exit(1); send(NOTICE, b'VERDICT\\n'); send(DONE)"
    assert run(lab, relay(["sh", "-c", "exit 3"], at_exit=at_exit)) == (3, b"", b"VERDICT\n")
    assert [kind for kind, _ in frames(lab)] == [Message.START, Message.EXIT] * 2


def test_a_crash_loop_ends_in_one_notice_and_the_job_goes_on(lab):
    constants = {"supervisor.RESTART_PAUSES": [0, 0.1]}
    process = lab.start(relay(job(f"gate('go')\n{LINES}exit(3)"), at_start="1 / 0", constants=constants), **PIPES)
    notice = process.stderr.readline()
    assert b"keeps crashing (ZeroDivisionError: division by zero). The job goes on" in notice
    release(lab, "go")
    assert process.communicate(timeout=60) == (ALL_LINES, b"") and process.returncode == 3
    assert [json.loads(start)["restarts"] for start in payloads(lab, Message.START)] == [0, 1, 2]


def test_a_crash_loop_does_not_hold_up_the_exit(lab):
    code, out, err = run(lab, relay(["echo", "fine"], at_start="1 / 0"))
    assert (code, out, err.count(b"\n")) == (0, b"fine\n", 1) and b"There is no verdict" in err


def test_a_monitor_that_talks_nonsense_is_replaced(lab):
    lab.start(relay(["sleep", "600"], at_start="restarts or send(99)"))
    assert marked(lab, "monitor-1") != marked(lab, "monitor-0")


def test_a_monitor_that_has_stopped_reading_is_replaced(lab):
    constants = {"supervisor.STUCK_AFTER_SECONDS": 1}
    lab.start(relay(job(f"{LINES}gate('never')"), at_start="restarts or time.sleep(600)", constants=constants))
    until(lambda: b"".join(payloads(lab, Message.MERGED)).endswith(ALL_LINES[-20_000:]))


def test_what_the_monitor_prints_is_not_shown_and_cannot_block_it(lab):
    assert run(lab, relay(["true"], at_start="print('x'); os.write(2, b'x' * 2_000_000)")) == (0, b"", b"")


@pytest.mark.parametrize("trouble", ["frozen", "slow"])
def test_a_monitor_that_falls_behind_loses_the_oldest_and_is_told_how_much(lab, trouble):
    config = {"pause": 0.1} if trouble == "slow" else {}
    process = lab.start(relay(job(f"gate('go')\n{LINES}"), constants=SMALL_BACKLOG, **config), **PIPES)
    if trouble == "frozen":
        freeze(lab)
    release(lab, "go")
    assert process.communicate(timeout=60) == (ALL_LINES, b"")
    position = 0
    for kind, payload in frames(lab, Message.STDOUT, Message.DROPPED):
        assert kind is Message.DROPPED or ALL_LINES.startswith(payload, position)
        position += int(payload) if kind is Message.DROPPED else len(payload)
    assert position == len(ALL_LINES) and payloads(lab, Message.DROPPED)
    assert [kind for kind, _ in frames(lab)[-2:]] == [Message.STDOUT, Message.EXIT]


def test_a_flood_that_repeats_itself_is_kept_whole_for_a_frozen_monitor(lab):
    constants = {"backlog.MAX_BYTES": 500_000, "supervisor.HOLD_SECONDS": 60}
    process = lab.start(relay(job(f"gate('go')\n{LINES}"), constants=constants))
    freeze(lab)
    release(lab, "go")
    assert process.wait(60) == 0 and b"".join(payloads(lab, Message.MERGED)) == ALL_LINES


def flood_past_a_frozen_monitor(lab, constants, meanwhile=lambda: None, **streams):
    """Random bytes, which do not compress. Returns them."""
    (lab.folder / "flood").write_bytes(flood := os.urandom(8 << 20))
    source = (
        "gate('go'); sys.stdout.buffer.write(open('flood', 'rb').read()); sys.stdout.flush(); mark('done'); gate('end')"
    )
    constants = {"backlog.MAX_BYTES": 1 << 20, "supervisor.BEHIND_BYTES": 100_000, **constants}
    process = lab.start(relay(job(source), constants=constants), **streams)
    freeze(lab)
    release(lab, "go")
    marked(lab, "done")
    meanwhile()
    release(lab, "end")
    assert process.wait(60) == 0
    return flood


def test_a_flood_waits_on_a_local_disk_for_a_frozen_monitor(lab):
    if not Spill().store(b"x"):
        pytest.skip("no local disk has room")
    flood = flood_past_a_frozen_monitor(lab, {"supervisor.HOLD_SECONDS": 60})
    assert b"".join(payloads(lab, Message.MERGED)) == flood


@pytest.mark.parametrize("rotated", [False, True])
def test_a_flood_to_a_shared_file_is_read_back_from_there_or_else_declared_lost(lab, rotated):
    def rotate():
        until(lambda: log.stat().st_size == len(others) + (8 << 20))
        log.write_bytes(others * (1 << 20))

    log, others = lab.folder / "log", b"step 1 loss nan\n"
    log.write_bytes(others)
    with log.open("ab") as file:
        constants = {"supervisor.HOLD_SECONDS": 0}
        flood = flood_past_a_frozen_monitor(lab, constants, rotate if rotated else lambda: None, stdout=file)
    copied, dropped = b"".join(payloads(lab, Message.STDOUT)), sum(map(int, payloads(lab, Message.DROPPED)))
    assert len(copied) + dropped == len(flood) and others not in copied
    assert dropped if rotated else copied == flood


def test_long_after_the_end_a_monitor_that_is_behind_gets_only_the_last_part(lab):
    constants = {"backlog.MAX_BYTES": 1 << 30, "supervisor.LAST_PART_AFTER_SECONDS": 0}
    flood = flood_past_a_frozen_monitor(lab, constants | {"supervisor.LAST_PART_BYTES": 1 << 20})
    assert payloads(lab, Message.DROPPED) and b"".join(payloads(lab, Message.MERGED)).endswith(flood[-500_000:])
    assert frames(lab)[-1] == (Message.EXIT, b"0")


def test_a_burst_waits_for_the_monitor_rather_than_be_dropped(lab):
    run(lab, relay(job(LINES), constants={**SMALL_BACKLOG, "supervisor.HOLD_SECONDS": 60}))
    assert b"".join(payloads(lab, Message.STDOUT)) == ALL_LINES


def test_the_monitor_can_set_the_exit_code(lab):
    assert run(lab, relay(["sh", "-c", "kill $$"], at_start="send(STATUS, b'75')"))[0] == 75


def test_the_wait_for_a_verdict_is_bounded(lab):
    code, _, err = run(lab, relay(["false"], at_exit="time.sleep(600)", constants={"supervisor.VERDICT_SECONDS": 0.5}))
    assert code == 1 and b"did not finish in time" in err
    until(lambda: not lab.processes())


def test_the_monitor_can_ask_for_more_time(lab):
    at_exit = "send(EXTEND, b'60'); time.sleep(1.5); send(NOTICE, b'VERDICT\\n'); send(DONE)"
    command = relay(job("gate('monitor-0')"), at_exit=at_exit, constants={"supervisor.VERDICT_SECONDS": 1})
    assert run(lab, command)[2] == b"VERDICT\n"


def test_a_signal_cuts_the_wait_short_and_leaves_the_jobs_status(lab):
    process = lab.start(relay(["false"], at_exit="send(EXTEND, b'600')"))
    until(lambda: payloads(lab, Message.EXIT))
    process.send_signal(signal.SIGINT)
    assert process.wait(60) == 1 and frames(lab)[-1] == (Message.SIGNAL, b"2")
