"""Which files, and which of their rows, are the watched job's. The jobs are real processes that write on request."""

import socket
import subprocess
import sys
import time

import pytest

from sidecar.observations import CatchingUp
from sidecar.sources.files import discovered, events, finding
from sidecar.sources.files.finding import folders_named_by
from sidecar.sources.metrics_files import MetricsSource
from sidecar.system.process_tree import JobTree
from tests.live import until
from tests.metrics_files import Polled, append, backdate, sample

ROWS = "step,loss\n1,0.5\n2,nan\n"
OBEDIENT = "import os, shutil, sys\nfor line in sys.stdin: exec(line); print(flush=True)"


class Job:
    def __init__(self, lab, *arguments):
        self.started_at, self.folder = time.time(), lab.folder
        self.command = [sys.executable, "-c", OBEDIENT, *arguments]
        # Not our child: the source runs in this process, and its own children are never rivals.
        detached = ["setsid", "--fork", *self.command]
        self.process = lab.start(detached, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)
        self.pid = int(self.do("print(os.getpid(), end='')"))

    def do(self, statement):
        print(statement, file=self.process.stdin, flush=True)
        answer = self.process.stdout.readline()
        assert answer, "the job died"
        return answer

    def write(self, path, data, mode="ab", keep_open=False):
        data = data.encode() if isinstance(data, str) else data
        self.do(f"os.makedirs(os.path.dirname({str(path)!r}) or '.', exist_ok=True)")
        self.do(f"file = open({str(path)!r}, {mode!r}, 0); file.write({data!r}); {keep_open} or file.close()")

    def write_events(self, folder, host=None):
        name = f"events.out.tfevents.1.{host or socket.gethostname()}.{self.pid}.0"
        self.do(
            f"from tensorboard.summary.writer.record_writer import RecordWriter; os.makedirs({folder!r}, 0o777, True)"
        )
        self.do("from tensorboard.compat.proto.event_pb2 import Event; import time")
        event = "Event(wall_time=time.time(), step=7, summary={'value': [{'tag': 'loss', 'simple_value': 1}]})"
        self.do(f"file = open('{folder}/{name}', 'wb'); RecordWriter(file).write({event}.SerializeToString())")
        self.do("file.close()")

    def watched(self, attached=False):
        folders = [] if attached else [self.folder, *folders_named_by(self.command, self.folder)]
        since, tree = time.time() if attached else self.started_at, JobTree(self.pid)
        return Polled(MetricsSource([], tree, discover_in=folders, since=since, resume=False, attached=attached)).poll()


@pytest.fixture(autouse=True)
def impatient(monkeypatch):
    monkeypatch.setattr(finding, "REST_PER_CPU_SECOND", 0)
    monkeypatch.setattr(events, "MAX_WATCHES", 0)


def earlier_run(path, data):
    append(path, data)
    backdate(path)
    born = time.time()
    until(lambda: time.time() > born + 0.05)


def test_a_lone_jobs_file_is_found_however_deep(lab):
    job = Job(lab)
    watched = job.watched()
    job.write("a/b/c/d/e/progress.csv", ROWS)
    assert watched.poll().steps == [1, 2] and not watched.spots


def test_a_file_written_before_the_monitor_started_is_read_whole(lab):
    job = Job(lab)
    job.write("metrics.csv", ROWS)
    assert job.watched().end().steps == [1, 2]


def test_a_named_folder_elsewhere_is_searched_once_it_exists(lab, tmp_path_factory):
    elsewhere = tmp_path_factory.mktemp("scratch") / "not/yet"
    job = Job(lab, f"trainer.out={elsewhere}")
    watched = job.watched()
    job.write(elsewhere / "metrics.csv", ROWS)
    assert watched.poll().steps == [1, 2]


def test_earlier_runs_and_data_sets_are_not_read(lab):
    earlier_run(lab.folder / "lightning_logs/version_0/metrics.csv", ROWS)
    job = Job(lab)
    watched = job.watched()
    job.write("data/claims.csv", "id,loss\n1,nan\n")
    job.write("data/chats.jsonl", '{"step": 1, "text": "loss nan"}\n')
    job.write("copied/vdlrecords.1.log", sample("visualdl/*").read_bytes())
    assert watched.poll().end().steps == [] and not watched.spots


def test_a_resumed_runs_old_rows_stay_old_even_through_a_rewrite(lab):
    earlier_run(lab.folder / "metrics.csv", ROWS)
    job = Job(lab)
    watched = job.watched()
    job.write("metrics.csv", "3,0.4\n")
    watched.poll()
    job.write("metrics.csv", "step,loss,lr\n1,0.5,\n2,nan,\n3,0.4,\n4,0.3,1\n", "wb")
    assert watched.end().steps == [3, 4]


@pytest.mark.parametrize("birth_is_known", [True, False])
def test_so_they_do_if_the_job_was_quicker_than_the_monitor(lab, monkeypatch, birth_is_known):
    if not birth_is_known:
        monkeypatch.setattr(discovered, "created_at", lambda path: None)
    earlier_run(lab.folder / "metrics.csv", ROWS)
    job = Job(lab)
    job.write("metrics.csv", "3,0.4\n")
    watched = job.watched()
    job.write("metrics.csv", "4,0.3\n")
    assert watched.end().steps == [4]


def test_a_rerun_that_writes_the_same_rows_again_is_read(lab):
    earlier_run(lab.folder / "metrics.csv", ROWS)
    job = Job(lab)
    watched = job.watched()
    job.write("metrics.csv", "", "wb")
    watched.poll()
    job.write("metrics.csv", ROWS)
    assert watched.end().steps == [1, 2]


@pytest.mark.parametrize(("old", "expected"), [(40, [45]), (45, list(range(5, 50, 5)))], ids=["resumed", "rerun"])
def test_a_checkpoints_history_starts_where_the_run_did(lab, old, expected):
    earlier_run(lab.folder / f"out/checkpoint-{old}/trainer_state.json", sample(f"hug*/*-{old}/*").read_bytes())
    job = Job(lab)
    watched = job.watched()
    job.write("out/checkpoint-45/trainer_state.json", sample("hug*/*-45/*").read_bytes(), "wb")
    assert watched.end().steps == expected


def test_with_two_possible_writers_nothing_is_guessed(lab):
    job, rival = Job(lab), Job(lab)
    watched = job.watched()
    rival.write("metrics.csv", ROWS)
    assert watched.poll().end().steps == []
    assert str(rival.pid) in watched.spots["metrics_owner_unknown"]


def test_a_rival_that_wrote_and_left_is_remembered(lab):
    job, rival = Job(lab), Job(lab)
    watched = job.watched()
    rival.write("metrics.csv", ROWS)
    rival.process.communicate()
    assert watched.poll().end().steps == [] and "metrics_owner_unknown" in watched.spots


def test_rows_that_a_rival_may_have_written_stay_unread_once_it_has_left(lab):
    job, rival = Job(lab), Job(lab)
    watched = job.watched()
    rival.write("metrics.csv", ROWS)
    watched.poll()
    rival.do("os.chdir('/')")
    job.write("metrics.csv", "9,0.5\n")
    assert watched.poll().steps == [9] and not watched.spots


def test_an_idle_process_in_the_folder_is_no_rival(lab):
    job, _ = Job(lab), Job(lab)
    watched, seen_at = job.watched(), time.time()
    until(lambda: time.time() > seen_at + 0.05)
    job.write("metrics.csv", ROWS)
    assert watched.poll().steps == [1, 2]


def test_an_open_descriptor_tells_two_jobs_apart(lab):
    job, rival = Job(lab), Job(lab)
    watched = job.watched()
    rival.write("theirs.csv", ROWS, keep_open=True)
    job.write("ours.csv", "step,loss\n9,0.5\n", keep_open=True)
    assert watched.poll().end().steps == [9] and not watched.spots


def test_so_do_the_folders_on_their_command_lines(lab):
    job, rival = Job(lab, "--out", "a"), Job(lab, "--out=b")
    watched = job.watched()
    rival.write("b/metrics.csv", ROWS)
    job.write("a/metrics.csv", "step,loss\n9,0.5\n")
    assert watched.poll().end().steps == [9] and not watched.spots


def test_so_does_the_pid_in_an_event_files_name_which_vouches_for_its_siblings(lab):
    job, rival = Job(lab), Job(lab)
    watched = job.watched()
    for writer, folder, rows in [(rival, "logs/version_0", ROWS), (job, "logs/version_1", "step,loss\n9,0.5\n")]:
        writer.write_events(folder)
        writer.write(f"{folder}/metrics.csv", rows)
    assert sorted(watched.poll().end().steps) == [7, 9] and not watched.spots


def test_another_hosts_event_file_is_not_read(lab):
    job = Job(lab)
    watched = job.watched()
    job.write_events("runs", host="node-9.cluster")
    assert watched.end().steps == [] and "node-9.cluster" in watched.spots["metrics_owner_unknown"]


def test_a_later_job_that_overwrites_our_file_does_not_give_us_its_rows(lab):
    job = Job(lab)
    watched = job.watched()
    job.write("metrics.csv", "step,loss\n7,0.5\n8,0.4\n9,0.3\n")
    watched.poll()
    Job(lab).write("metrics.csv", ROWS, "wb")
    assert watched.end().steps == [7, 8, 9] and "metrics_owner_unknown" in watched.spots


def test_the_jobs_redirected_output_is_not_a_metrics_file(lab):
    job = Job(lab)
    watched = job.watched()
    job.write("out.jsonl", '{"step": 1, "loss": 0.5}\n', keep_open=True)
    job.do("os.dup2(file.fileno(), 2)")
    assert watched.end().steps == []


def test_attach_catches_up_on_a_file_once_it_sees_the_job_write_it(lab):
    job = Job(lab)
    job.write("metrics.csv", ROWS)
    gone = Job(lab)
    gone.write("other/metrics.csv", "step,loss\n99,nan\n")
    gone.process.communicate()
    left_at = time.time()
    until(lambda: time.time() > left_at + 0.05)
    watched = job.watched(attached=True)
    job.write("metrics.csv", "3,0.4\n")
    assert watched.poll().steps == [1, 2, 3] and "other/metrics.csv" in watched.spots["metrics_owner_unknown"]
    assert [o.catching_up for o in watched.seen if isinstance(o, CatchingUp)] == [True, False]
