import json
import os

import pytest

from sidecar.monitor import loop
from sidecar.monitor.plan import make_plan
from sidecar.observations import LogChunk
from sidecar.outputs.notices import Notices
from sidecar.render.style import Style
from sidecar.settings import Settings
from sidecar.system.process_tree import JobTree
from tests.live import free_port, get

BEGAN = 1_800_000_000.0


class Driven:
    """A monitor whose job prints one step each second of a driven clock."""

    def __init__(self, folder, monkeypatch):
        self.published, self.seconds, self.address = [], 0, f"127.0.0.1:{free_port()}"
        monkeypatch.setattr(Notices, "update", lambda _, snapshot, changes: self.published.append(snapshot.now - BEGAN))
        monkeypatch.setattr(loop, "Clock", lambda: lambda: BEGAN + self.seconds)
        monkeypatch.setattr(os, "environ", os.environ.copy())
        monkeypatch.setattr("sidecar.monitor.publisher.start_log", lambda *_: None)
        plan = make_plan(Settings(listen=self.address, state_dir=str(folder)), ["train"], Style())
        self.monitor = loop.Monitor(plan, JobTree(), BEGAN, lambda text: None)

    def train(self, seconds, loss="1.0"):
        for _ in range(seconds):
            self.seconds += 1
            self.monitor.deliver(LogChunk(source="stdout", data=f"step {self.seconds} loss {loss}\n".encode()))
            self.monitor._take_next(0)
            self.monitor._tick_and_publish(BEGAN + self.seconds)

    def served_step(self):
        return json.loads(get(f"http://{self.address}/status"))["progress"]["step"]


@pytest.fixture
def run(tmp_path, monkeypatch):
    return Driven(tmp_path, monkeypatch)


def test_a_healthy_run_is_published_seldom_and_a_failure_at_once_and_then_each_second(run):
    run.train(12)
    run.train(3, loss="nan")
    assert run.published == [1, 6, 11, 13, 14, 15]


def test_a_reader_sees_the_latest_step_and_never_an_earlier_one_after_it(run):
    run.train(4)
    assert (run.published, run.served_step()) == ([1], 4)
    with run.monitor._engine_lock:
        assert run.served_step() == 4
