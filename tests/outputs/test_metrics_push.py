import os
import stat

from sidecar.outputs.metrics_push import REFRESH_SECONDS
from sidecar.outputs.pushgateway import Pushgateway
from sidecar.outputs.textfile import Textfile
from sidecar.render.metrics import exposition
from tests.live import get, until
from tests.outputs.story import Story, failure
from tests.receivers import RealPushgateway


def settle(story):
    until(lambda: not story.output.pending())


def test_each_run_and_host_has_its_own_group_in_a_real_pushgateway(lab):
    real = RealPushgateway(lab)
    for host in ("a", "b"):
        story = Story(Pushgateway(real.url), run='sweep/7 "é"', host=host)
        story.show()
        story.end(failure(), exit_code=1)
        settle(story)
    groups = sorted(real.groups(), key=lambda group: group["labels"]["host"])
    assert [group["labels"] for group in groups] == [
        {"job": "sidecar", "run": 'sweep/7 "é"', "host": host, "instance": host} for host in "ab"
    ]
    assert [group["sidecar_job_exit_code"]["metrics"][0]["value"] for group in groups] == ["1", "1"]
    assert 'sidecar_root_cause{host="b",instance="b",job="sidecar",kind="nan_loss"' in get(f"{real.url}/metrics")


def test_namesakes_and_array_tasks_on_one_host_do_not_overwrite_each_other(lab):
    real, jobs = RealPushgateway(lab), [("7_0", "ada"), ("7_1", "ada"), ("7_1", "bob")]
    for job_id, user in jobs:
        story = Story(Pushgateway(real.url), labels={"job_id": job_id, "user": user})
        story.end()
        settle(story)
    assert sorted((group["labels"]["job_id"], group["labels"]["user"]) for group in real.groups()) == jobs


def test_a_push_is_made_when_the_verdict_changes_and_otherwise_at_intervals(receiver):
    story, counts = Story(Pushgateway(receiver.url)), []
    for incidents, seconds in (((), REFRESH_SECONDS - 1), ((), 1), ((failure(),), 0), ((failure(count=2),), 0)):
        story.show(*incidents, seconds=seconds)
        settle(story)
        counts.append(len(receiver.accepted))
    assert counts == [1, 2, 3, 3]


def test_the_textfile_is_replaced_whole_and_can_be_read_by_other_users(tmp_path):
    path = tmp_path / "new/run.prom"
    story = Story(Textfile(path))
    story.show()
    settle(story)
    with path.open("rb") as reader:
        latest = story.show(failure())
        settle(story)
        assert b'kind="nan_loss",run="resnet-7"} 1.0' not in reader.read()
    assert path.read_bytes() == exposition(latest)
    assert stat.S_IMODE(path.stat().st_mode) == 0o644 and os.listdir(path.parent) == ["run.prom"]


def test_a_watch_that_ends_before_its_job_does_not_leave_running_behind(tmp_path):
    story = Story(Textfile(tmp_path / "run.prom"))
    story.end(state="running")
    settle(story)
    lines = (tmp_path / "run.prom").read_text().splitlines()
    assert [line[-3:] for line in lines if line.startswith(("sidecar_run_ended", "sidecar_job_running"))] == ["1.0"]


def test_only_a_regular_file_is_replaced(tmp_path):
    os.mkfifo(tmp_path / "pipe")
    story = Story(Textfile(tmp_path / "pipe"))
    story.show()
    assert "not a regular file" in until(story.output.problem)
    assert (tmp_path / "pipe").is_fifo()
