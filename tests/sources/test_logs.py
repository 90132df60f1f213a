import gzip
import os
import shutil
import subprocess
import tempfile
import time
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from sidecar.observations import CatchingUp, LogChunk, LogEnd
from sidecar.sources import logs
from sidecar.sources.files import events, finding
from sidecar.sources.logs import LogSource
from sidecar.system.process_tree import JobTree
from tests.live import python, stepping, until
from tests.metrics_files import Polled, append, pieces


class Followed(Polled):
    def __init__(self, *patterns, pid=None, resume=False):
        names = [str(pattern) for pattern in patterns]
        super().__init__(LogSource(names, JobTree(pid), find_output=bool(pid), since=time.time() - 1, resume=resume))

    @property
    def text(self):
        return b"".join(chunk.data for chunk in self.seen if isinstance(chunk, LogChunk)).decode()

    @property
    def ends(self):
        return sum(isinstance(observation, LogEnd) for observation in self.seen)


@pytest.fixture(autouse=True)
def impatient(monkeypatch):
    monkeypatch.setattr(finding, "REST_PER_CPU_SECOND", 0)
    monkeypatch.setattr(logs, "ROTATION_SECONDS", 0)


@pytest.fixture
def polling_only(monkeypatch):
    """As on a network file system."""
    monkeypatch.setattr(events, "MAX_WATCHES", 0)


@pytest.fixture
def log(tmp_path):
    return tmp_path / "train.log"


def shift(log):
    for number in range(40, 0, -1):
        if (older := Path(f"{log}.{number}")).exists():
            older.rename(f"{log}.{number + 1}")


def rename(log):
    shift(log)
    log.rename(f"{log}.1")
    log.touch()


def copy_truncate(log, between=lambda: None):
    shift(log)
    shutil.copyfile(log, f"{log}.1")
    between()
    os.truncate(log, 0)


@pytest.mark.parametrize("pattern", ["train.log", "train.log*", "."])
@pytest.mark.parametrize("rotate", [rename, copy_truncate])
@settings(max_examples=40)
@given(script=st.lists(st.tuples(st.integers(0, 9999), st.booleans(), st.booleans(), st.booleans()), max_size=14))
def test_any_pieces_and_rotations_give_the_whole_log(polling_only, pattern, rotate, script):
    whole = "".join(f"step {step} loss {1 / step:.4f}\n" for step in range(1, 200)).encode()
    *parts, rest = pieces(whole, [cut for cut, *_ in script])
    with tempfile.TemporaryDirectory() as folder:
        log = Path(folder, "train.log")
        log.touch()
        followed = Followed(Path(folder, pattern)).poll()
        for part, (_, looks_before, rotates, looks_after) in zip(parts, script, strict=True):
            append(log, part)
            if looks_before:
                followed.poll()
            if rotates and len(part) > 30:  # a few bytes could pass for the start of the next generation
                rotate(log)
            if looks_after:
                followed.poll()
        append(log, rest)
        assert followed.end().text == whole.decode()
    for before, observation in zip(followed.seen, followed.seen[1:], strict=False):
        assert not (isinstance(observation, LogEnd) and isinstance(before, LogChunk)) or before.data.endswith(b"\n")


def test_a_log_that_appears_late_is_missed_until_then(tmp_path):
    followed = Followed(tmp_path / "logs/train.log").poll()
    assert followed.status.up and "log_missing" in followed.spots
    append(tmp_path / "logs/train.log", "one\n")
    assert followed.poll().text == "one\n" and not followed.end().spots


def test_only_what_was_there_already_is_a_backlog(log):
    append(log, "old\n")
    followed = Followed(log).poll()
    append(log, "new\n")
    told = [
        o.catching_up if isinstance(o, CatchingUp) else o.data
        for o in followed.end().seen
        if hasattr(o, "data") or isinstance(o, CatchingUp)
    ]
    assert told == [True, b"old\n", False, b"new\n"]


def test_a_second_monitor_starts_at_the_end(log):
    append(log, "old\n")
    followed = Followed(log, resume=True).poll()
    append(log, "new\n")
    assert followed.end().text == "new\n"


def test_a_log_rewritten_longer_between_two_looks_is_read_from_its_start(log):
    append(log, "first run\n")
    followed = Followed(log).poll()
    log.write_text("second run, which says more\n")
    assert (followed.end().text, followed.ends) == ("first run\nsecond run, which says more\n", 1)


def test_identical_generations_are_each_counted(log):
    followed = Followed(log).poll()
    for _ in range(3):
        append(log, "same\n")
        rename(log)
        followed.poll()
    assert followed.end().text == "same\n" * 3


def test_a_copy_that_is_seen_before_the_truncation_is_not_read(log, tmp_path):
    append(log, "one\n")
    followed = Followed(tmp_path / "*").poll()
    append(log, "two\n")
    copy_truncate(log, between=followed.poll)
    append(log, "three\n")
    append(tmp_path / "train.log.2.gz", gzip.compress(b"one\n"))
    assert followed.end().text == "one\ntwo\nthree\n" and not followed.spots


def test_a_writer_that_keeps_its_offset_after_truncation_leaves_no_zeros(log):
    with log.open("wb", buffering=0) as writer:
        writer.write(b"x" * 99_999 + b"\n")
        followed = Followed(log).poll()
        os.truncate(log, 0)
        writer.write(b"after\n")
        followed.poll()
        writer.write(b"more\n")
    assert followed.end().text.endswith("x\nafter\nmore\n")


def test_a_writer_that_missed_the_rotation_is_still_heard(log):
    with log.open("wb", buffering=0) as writer:
        writer.write(b"one\n")
        followed = Followed(log).poll()
        rename(log)
        append(log, "two\n")
        followed.poll()
        writer.write(b"three\n")
    assert followed.end().text == "one\ntwo\nthree\n"


def test_a_longer_copy_put_in_its_place_carries_on(log, tmp_path):
    append(log, "one\n")
    followed = Followed(log).poll()
    append(tmp_path / ".incoming", "one\ntwo\n")
    (tmp_path / ".incoming").rename(log)
    assert followed.end().text == "one\ntwo\n"


def test_generations_deleted_before_the_next_poll_are_caught_as_they_appear(log):
    append(log, "0\n")
    followed = Followed(log).poll()
    for number in range(1, 6):
        log.rename(f"{log}.1")
        followed.source.wake.clear()
        append(log, f"{number}\n")
        assert followed.source.wake.wait(30)
    assert followed.end().text == "0\n1\n2\n3\n4\n5\n"


def test_a_deleted_log_is_lost_until_it_returns(log):
    append(log, "one\n")
    followed = Followed(log).poll()
    append(log, "two\n")
    log.unlink()
    assert not followed.poll().status.up and "log_lost" in followed.spots
    append(log, "three\n")
    assert followed.end().status.up and (followed.text, followed.spots) == ("one\ntwo\nthree\n", {})


def test_a_deleted_log_is_not_lost_while_its_writer_is_heard(log):
    with log.open("wb", buffering=0) as writer:
        writer.write(b"one\n")
        followed = Followed(log).poll()
        log.unlink()
        followed.poll()
        writer.write(b"two\n")
    assert followed.end().text == "one\ntwo\n" and followed.status.up


def test_a_deleted_log_that_is_written_again_with_the_same_words_is_a_new_one(log):
    append(log, "same\n")
    followed = Followed(log).poll()
    log.unlink()
    followed.poll()
    append(log, "same\n")
    assert followed.end().text == "same\nsame\n"


def test_a_named_pipe_is_never_opened(log):
    os.mkfifo(log)
    followed = Followed(log).end()
    assert not followed.status.up and "not a regular file" in followed.spots["log_unreadable"]


@pytest.mark.skipif(os.geteuid() == 0, reason="root may read anything")
def test_a_log_that_may_not_be_read_is_a_blind_spot_until_it_may(log):
    append(log, "one\n")
    log.chmod(0)
    followed = Followed(log).poll()
    assert not followed.status.up and "Permission denied" in followed.spots["log_unreadable"]
    log.chmod(0o600)
    assert followed.end().text == "one\n" and followed.status.up


def test_the_jobs_redirected_output_is_found_and_outlives_its_name(lab):
    with (lab.folder / "nohup.out").open("w") as out:
        job = lab.start(stepping(1, "gate('go'); print('later')"), {"PYTHONUNBUFFERED": "1"}, stdout=out, stderr=out)
    followed = Followed(lab.folder / "*.out", pid=job.pid)
    until(lambda: followed.poll().text)
    (lab.folder / "nohup.out").unlink()
    (lab.folder / "go").touch()
    job.wait()
    assert followed.end().text == "step 1 loss 2.0000\nlater\n"


def test_a_childs_redirected_output_is_found_too(lab, monkeypatch):
    monkeypatch.setattr(logs, "OUTPUT_SEARCH_INTERVAL", 0)
    job = lab.start(["sh", "-c", "(echo child; sleep 60) > rank0.log; true"])
    followed = Followed(pid=job.pid)
    until(lambda: followed.source._tree.sweep() and followed.poll().text)
    assert followed.end().text == "child\n" and followed.status.up


def test_the_jobs_pipe_is_left_to_its_reader(lab):
    job = lab.start(python("print('mine', flush=True); input()"), stdin=subprocess.PIPE, stdout=subprocess.PIPE)
    followed = Followed(pid=job.pid).poll().end()
    assert job.communicate(b"\n")[0] == b"mine\n" and followed.text == ""
    assert not followed.status.up and "standard output goes to a pipe" in followed.spots["output_not_visible"]


def test_watch_does_not_read_its_own_output_again(lab):
    with (lab.folder / "out.log").open("w") as out:
        job = stepping(0, "print('step 1 loss nan'); gate('go')")
        watched = lab.watch(job, "--log", "out.log", "--log", "*.log", stdout=out, stderr=out)
    until(lambda: watched.incident("nan_loss"))
    (lab.folder / "go").touch()
    assert watched.finish()["root_cause"]["count"] == 1
