import json
import logging
import stat
import subprocess
import sys
import threading

import pytest

from sidecar.guard import Guard
from sidecar.incidents.redact import Redactor
from sidecar.model import History
from sidecar.monitor.log import print_log, start_log
from sidecar.outputs import record as record_module
from sidecar.outputs.record import Record
from sidecar.record import writer
from sidecar.record.archive import LOG, OLDER_LOG
from tests.live import stepping, until
from tests.replay import Replay

SECRET = "s3cr3t-0123456789abcdef"
log = logging.getLogger("sidecar.test")


@pytest.fixture
def redact():
    redactor = Redactor()
    redactor.learn_environment({"MY_TOKEN": SECRET})
    return redactor.text


@pytest.fixture
def folder(tmp_path):
    return tmp_path / "runs/id"


def written(record, folder):
    until(lambda: not record.pending())
    return (folder / LOG).read_text()


def a_faulty_part():
    raise ValueError(f"cannot parse {SECRET}\x1b[2J")


def test_an_internal_error_is_kept_with_its_traceback_redacted_and_private(folder, redact, capfd):
    record = Record(folder, History)
    start_log(redact, record, None)
    log.debug("detail")
    Guard().call("Parser", a_faulty_part)
    text = written(record, folder)
    assert "in a_faulty_part" in text and "ValueError: cannot parse ***" in text
    assert [left_out for left_out in (SECRET, "\x1b", "detail") if left_out in text] == []
    assert stat.S_IMODE((folder / LOG).stat().st_mode) == 0o600
    assert capfd.readouterr() == ("", "")


def test_debug_lines_are_redacted_and_are_not_read_back_as_the_jobs(folder, redact):
    said = []
    start_log(redact, Record(folder, History), said.append)
    log.debug("step 5 loss nan")
    Guard().call("Parser", a_faulty_part)
    assert " DEBUG test: step 5 loss nan" in said[0] and SECRET not in said[1]
    replay = Replay()
    replay.print("".join(said))
    replay.exit(0)
    assert replay.report.incidents == ()


def test_the_log_is_bounded_and_keeps_the_latest(folder, redact, monkeypatch):
    monkeypatch.setattr(writer, "MAX_LOG_BYTES", 1000)
    record = Record(folder, History)
    start_log(redact, record, None)
    for number in range(300):
        log.info("entry %d", number)
    assert written(record, folder).endswith("entry 299\n")
    assert {path.name: path.stat().st_size < 1100 for path in folder.iterdir()} == {LOG: True, OLDER_LOG: True}


def test_a_disk_that_hangs_holds_up_nobody_who_logs(folder, redact, monkeypatch):
    release = threading.Event()
    monkeypatch.setattr(record_module, "append_events", lambda *_: release.wait())
    record = Record(folder, History)
    start_log(redact, record, None)
    for number in range(2000):
        log.info("entry %d", number)
    release.set()
    assert len(written(record, folder).splitlines()) == record_module.MAX_UNWRITTEN


def test_a_full_disk_is_one_problem_and_prints_nothing(folder, redact, capfd):
    folder.mkdir(parents=True)
    (folder / LOG).symlink_to("/dev/full")
    record = Record(folder, History)
    start_log(redact, record, None)
    log.info("entry")
    assert "No space left on device" in until(record.problem)
    until(lambda: not record.pending())
    assert capfd.readouterr() == ("", "")


def test_the_error_that_ends_a_monitor_is_kept(folder, redact):
    record = Record(folder, History)
    start_log(redact, record, None)
    try:
        a_faulty_part()
    except ValueError:
        sys.excepthook(*sys.exc_info())
    assert "in a_faulty_part" in written(record, folder)


@pytest.mark.parametrize("debug", [False, True])
def test_without_a_record_the_traceback_needs_debug_and_the_user_is_told_so(redact, capsys, debug):
    print_log(redact, debug=debug)
    log.warning("a warning")
    for part in ("Parser", "Detector"):
        Guard().call(part, a_faulty_part)
    printed = capsys.readouterr().err
    assert SECRET not in printed
    if debug:
        assert "a warning" in printed and "in a_faulty_part" in printed
    else:
        assert len(printed.splitlines()) == 1 and "--debug" in printed


@pytest.mark.parametrize("debug", ["0", "1"])
def test_watch_logs_incidents_and_deliveries_and_prints_them_only_on_request(lab, receiver, debug):
    command = stepping(3, "print('step 4 loss nan')")
    options = {"env": {"SIDECAR_DEBUG": debug}, "stderr": subprocess.PIPE, "text": True}
    printed = lab.watch(command, "--webhook", receiver.url, **options).process.communicate()[1]
    [path] = lab.folder.rglob(LOG)
    for entry in ("opened: critical nan_loss", "Delivered 'opened nan_loss'", "Delivered 'finished'"):
        assert entry in path.read_text()
        assert (entry in printed) == (debug == "1")
    assert "DEBUG" not in path.read_text()


def test_scan_prints_its_log_beside_the_report(lab):
    done = lab.sidecar("scan", "--debug", "--json", "-", input="step 1 loss 0.5\nstep 2 loss nan\n")
    assert json.loads(done.stdout)["status"] == "failed"
    assert " DEBUG " in done.stderr and "opened: critical nan_loss" in done.stderr
