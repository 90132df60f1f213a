import json
import os
from unittest import mock

import pytest

from sidecar.monitor import loop
from sidecar.monitor.plan import make_plan
from sidecar.observations import LogChunk
from sidecar.outputs.notices import Notices
from sidecar.record.jobs import find_run
from sidecar.render.style import Style
from sidecar.settings import Settings
from sidecar.system.process_tree import JobTree
from tests.live import free_port, get, until

BEGAN = 1_800_000_000.0


class Driven:
    """A monitor whose job prints one step each second of a driven clock."""

    def __init__(self, folder, monkeypatch, **settings):
        self.published, self.seconds, self.address = [], 0, f"127.0.0.1:{free_port()}"
        monkeypatch.setattr(Notices, "update", lambda _, snapshot, changes: self.published.append(snapshot.now - BEGAN))
        monkeypatch.setattr(loop, "Clock", lambda: lambda: BEGAN + self.seconds)
        monkeypatch.setattr(os, "environ", os.environ.copy())
        monkeypatch.setattr("sidecar.monitor.publisher.start_log", lambda *_: None)
        plan = make_plan(Settings(listen=self.address, state_dir=str(folder), **settings), ["train"], Style())
        self.monitor = loop.Monitor(plan, JobTree(), BEGAN, lambda text: None)

    def train(self, seconds, loss="1.0"):
        for _ in range(seconds):
            self.seconds += 1
            self.monitor.deliver(LogChunk(source="stdout", data=f"step {self.seconds} loss {loss}\n".encode()))
            self.monitor._take_next(0)
            self.monitor._tick_and_publish(BEGAN + self.seconds)

    def wait(self, seconds):
        for _ in range(seconds):
            self.seconds += 1
            self.monitor._tick_and_publish(BEGAN + self.seconds)

    def served_step(self):
        return json.loads(get(f"http://{self.address}/status"))["progress"]["step"]


@pytest.fixture
def run(tmp_path, monkeypatch):
    return Driven(tmp_path, monkeypatch)


def test_a_healthy_run_is_published_seldom_and_a_failure_at_once_and_then_each_second(run):
    run.train(12)
    run.train(3, loss="nan")
    assert run.published == [1, 6, 13, 14, 15]


def test_the_first_loss_is_recorded_at_once(run, tmp_path):
    run.wait(1)
    run.train(1)
    until(lambda: not run.monitor._publisher._pending())
    assert find_run(tmp_path, None, BEGAN).report.progress.loss == 1


@pytest.mark.parametrize("trouble", [lambda run: run.wait(5), lambda run: run.train(1, loss="nan")])
def test_the_sources_and_the_relay_rest_until_there_is_trouble(run, trouble):
    told, poller = [], mock.Mock()
    run.monitor.on_calm, run.monitor._pollers = told.append, [poller]
    run.train(4)
    assert told == []
    run.train(20)
    assert told == [True]
    trouble(run)
    assert told == [True, False] and poller.set_calm.call_args_list == [mock.call(True), mock.call(False)]


@pytest.mark.parametrize(("settings", "loss"), [({"stall_after": 3}, "1.0"), ({}, "hidden")])
def test_a_run_with_a_short_stall_limit_or_no_loss_is_never_calm(tmp_path, monkeypatch, settings, loss):
    run, told = Driven(tmp_path, monkeypatch, **settings), []
    run.monitor.on_calm = told.append
    run.train(30, loss)
    assert told == []


def test_a_bars_last_state_is_read_within_a_second_in_a_calm_run_too(run):
    run.train(20)
    run.monitor.deliver(LogChunk(source="stderr", data=b"\r 21%|##| 21/100 [00:21<01:19, 1.00it/s, loss=nan]"))
    run.monitor._tick_due = BEGAN + run.seconds + loop.CALM_TICK_SECONDS
    run.monitor._take_next(0)
    run.wait(1)
    assert run.monitor.engine.snapshot().report.status == "failed"


def test_a_reader_sees_the_latest_step_and_never_an_earlier_one_after_it(run):
    run.train(4)
    assert (run.published, run.served_step()) == ([1], 4)
    with run.monitor._engine_lock:
        assert run.served_step() == 4
