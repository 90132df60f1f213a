import signal
import subprocess
import urllib.request

import pytest

from sidecar.guard import Guard
from sidecar.monitor.plan import make_plan
from sidecar.monitor.publisher import Publisher
from sidecar.record.jobs import find_run
from sidecar.render.style import Style
from sidecar.settings import Settings
from tests.live import get, stepping, until
from tests.replay import Replay


def scrape(watched):
    return get(urllib.request.Request(f"http://{watched.address}/metrics", headers={"User-Agent": "Prometheus/3.0"}))


def crashed_after_a_scrape(lab, *flags):
    watched = lab.watch(stepping(3, "gate('go'); ctypes.string_at(0)"), *flags, stderr=subprocess.PIPE, text=True)
    until(lambda: scrape(watched))
    (lab.folder / "go").touch()
    assert any("Waiting up to" in line for line in watched.process.stderr)
    return watched


def test_a_scraped_job_that_fails_stays_for_one_more_scrape(lab):
    watched = crashed_after_a_scrape(lab, "--linger", 600)
    assert watched.metric("sidecar_root_cause", kind="segfault") == 1
    assert watched.process.poll() is None
    scrape(watched)
    assert watched.process.wait(30) == -signal.SIGSEGV


def test_ctrl_c_cuts_the_wait_short_and_the_exit_status_stands(lab):
    watched = crashed_after_a_scrape(lab, "--linger", 600)
    watched.process.send_signal(signal.SIGINT)
    assert watched.process.wait(30) == -signal.SIGSEGV


def test_the_wait_is_bounded(lab):
    assert crashed_after_a_scrape(lab, "--linger", 1).process.wait(30) == -signal.SIGSEGV


def test_nobody_is_waited_for_if_nobody_scraped(lab):
    done = lab.sidecar("watch", "--linger", 600, "--", "false", timeout=60)
    assert done.returncode == 1
    assert "Waiting" not in done.stderr


@pytest.mark.parametrize(("last_loss", "notices"), [(0.5, 0), ("nan", 1)])
def test_of_a_backlog_only_what_is_still_open_is_announced(tmp_path, last_loss, notices):
    replay, said = Replay(), []
    plan = make_plan(Settings(listen="off", state_dir=str(tmp_path)), ["train.py"], Style())
    publisher = Publisher(plan, replay.engine.snapshot(), replay.engine.history, Guard(), said.append, redact=str)
    for step, loss in enumerate(["nan", *[0.5] * 20, last_loss]):
        replay.print(f"step {step} loss {loss}")
        publisher.publish(replay.engine.snapshot(), catching_up=True)
    publisher.publish(replay.engine.snapshot())
    assert len(said) == notices


def test_a_monitor_that_dies_before_its_first_snapshot_leaves_a_record_that_can_be_listed(tmp_path):
    engine = Replay().engine
    plan = make_plan(Settings(listen="off", state_dir=str(tmp_path)), ["train.py"], Style())
    Publisher(plan, engine.snapshot(), engine.history, Guard(), print, redact=str)
    until(lambda: list(tmp_path.rglob("sidecar.log")))
    assert find_run(tmp_path, plan.run_id, 0)[1].status == "healthy"
