from sidecar.guard import Guard
from sidecar.monitor import pollers
from sidecar.monitor.pollers import Poller
from sidecar.observations import LogChunk, SourceStatus
from sidecar.sources.base import Source
from tests.live import until


class Flaky(Source):
    name, interval, polls = "flaky", 0.001, 0

    def poll(self):
        self.polls += 1
        return [] if self.polls > 1 else [1 / 0]

    def last_poll(self):
        yield LogChunk(source="flaky", data=b"last words")


def test_a_source_that_raises_is_down_until_it_works_again_and_still_gets_its_last_poll(monkeypatch):
    monkeypatch.setattr(pollers, "RETRY_SECONDS", 0)
    seen, source, guard = [], Flaky(), Guard()
    poller = Poller(source, seen.append, guard)
    until(lambda: source.polls > 2)
    poller.stop()
    until(lambda: poller.done)
    statuses = [observation for observation in seen if isinstance(observation, SourceStatus)]
    assert [status.up for status in statuses] == [True, False, True]
    assert "ZeroDivisionError" in guard.blind_spots()[0].message
    assert seen[-1].data == b"last words"


class Restful(Source):
    name, interval, calm_interval = "restful", 0.001, 1e9

    def __init__(self):
        super().__init__()
        self.waits, wait = [], self.wake.wait
        self.wake.wait = lambda seconds: (self.waits.append(seconds), wait(seconds))

    def poll(self):
        return []


def test_a_source_rests_in_a_calm_run_and_is_woken_when_that_ends():
    source = Restful()
    poller = Poller(source, [].append, Guard())
    poller.set_calm(True)
    until(lambda: source.waits and source.waits[-1] > 1)
    poller.set_calm(False)
    until(lambda: source.waits[-1] == source.interval)
    poller.stop()
