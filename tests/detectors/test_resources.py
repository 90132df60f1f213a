import math
import random

import pytest
from hypothesis import given
from hypothesis import strategies as st

from sidecar.incidents.store import IncidentStore
from sidecar.model import Incident, Kind, Severity
from sidecar.observations import Reading
from sidecar.observations.hardware import Capacity, OomKills
from tests.replay import Replay

GIB = 1 << 30
HOUR = 3600
PLACES = {"memory": "cgroup /job", "shm": "/dev/shm", "disk": "/scratch"}


class Job(Replay):
    steps = 0

    def step(self, total=None):
        self.steps += 1
        self.observe(Reading(source="stdout", step=self.steps, total_steps=total, losses={"loss": 1.0}))

    def use(self, share_at, seconds, *, resource="memory", limit=32 * GIB, every=2, training=True, **more):
        """Follows the curve. Returns the time and the warning if one is opened on the way."""
        store = self.engine.table
        opened = store.opened.total()
        for elapsed in range(0, seconds, every):
            self.now += every
            if training and elapsed % (every * 50) == 0:
                self.step()
            used = int(min(1, share_at(elapsed)) * limit)
            self.observe(
                Capacity(resource=resource, place=PLACES[resource], used_bytes=used, limit_bytes=limit, **more)
            )
            if store.opened.total() > opened:
                return elapsed, store.incidents()[-1]
        return None


def noisy(curve, spread=0.004):
    noise = random.Random(1)
    return lambda t: curve(t) + noise.uniform(-spread, spread)


@pytest.mark.parametrize(
    ("curve", "seconds", "every"),
    [
        pytest.param(noisy(lambda t: 0.9), 7 * 24 * HOUR, 30, id="a week at 90%"),
        pytest.param(noisy(lambda t: 0.9), HOUR, 2, id="an hour at 90%, closely watched"),
        pytest.param(lambda t: 0.88 * (1 - math.exp(-t / 20)), HOUR, 2, id="a warm-up that levels off"),
        pytest.param(lambda t: 0.88 * (1 - math.exp(-t / 900)), 4 * HOUR, 10, id="a cache that fills slowly"),
        pytest.param(lambda t: 0.4 + 0.4 * (t % 600) / 600, 6 * HOUR, 10, id="a rise in every epoch"),
        pytest.param(lambda t: 0.92 if t % 900 > 880 else 0.6, 3 * HOUR, 5, id="a peak at each checkpoint"),
        pytest.param(lambda t: 0.6 if t < 600 else 0.9, HOUR, 2, id="one large allocation"),
        pytest.param(lambda t: 0.6 + t / (100 * 24 * HOUR), 24 * HOUR, 60, id="a leak that would take a month"),
    ],
)
def test_healthy_use_of_memory_is_no_incident(curve, seconds, every):
    assert Job().use(curve, seconds, every=every) is None


@given(st.floats(0.1, 0.91), st.integers(2, 400))
def test_loading_that_stops_short_of_the_limit_is_no_incident(level, seconds):
    job = Job()
    assert job.use(lambda t: level * t / seconds, seconds, training=False) is None
    assert job.use(lambda t: level, 120) is None


def test_a_big_shared_disk_with_terabytes_free_is_healthy_even_while_others_fill_it():
    assert Job().use(lambda t: 0.96 + t * 2e-7, 6 * HOUR, resource="disk", limit=500_000 * GIB, every=10) is None


@pytest.mark.parametrize(
    ("lifetime", "every", "least_notice"), [(120, 2, 10), (HOUR, 2, 10 * 60), (48 * HOUR, 30, 4 * HOUR)]
)
def test_a_leak_is_announced_in_time_with_the_time_that_is_left(lifetime, every, least_notice):
    curve = noisy(lambda t: 0.3 + 0.7 * t / lifetime, 0.001)
    at, warning = Job().use(curve, lifetime, every=every)
    assert (warning.kind, warning.severity) == ("host_oom", "warning")
    assert lifetime - at >= least_notice
    assert warning.details["seconds_left"] == pytest.approx(lifetime - at, rel=0.25)
    assert "cgroup /job" in warning.evidence[0].text and "will run out in about" in warning.summary


def test_checkpoints_that_pile_up_are_a_forecast_for_the_disk():
    at, warning = Job().use(lambda t: 0.2 + 0.02 * (t // 1800), 20 * HOUR, resource="disk", limit=900 * GIB, every=30)
    assert warning.kind == "disk_full" and at < 18 * HOUR


def test_a_rise_that_the_job_has_come_back_from_is_not_announced_again():
    job, epoch = Job(), lambda t: 0.4 + 0.5 * (t % 300) / 300
    assert job.use(epoch, 300)
    job.use(lambda t: 0.91, 4)
    assert job.use(lambda t: 0.4, 60) is None
    assert job.use(epoch, HOUR) is None


@pytest.mark.parametrize(
    ("resource", "kind"), [("memory", "host_oom"), ("shm", "shm_exhausted"), ("disk", "disk_full")]
)
def test_a_resource_that_is_nearly_gone_is_a_warning_until_room_is_made(resource, kind):
    job = Job()
    assert job.use(lambda t: 0.99, 10, resource=resource, training=False)[1].kind == kind
    job.use(lambda t: 0.5, 20, resource=resource)
    assert [incident.resolved for incident in job.report.incidents] == [True]
    assert job.exit(0).status == "degraded"


def test_the_warning_resolves_when_a_leak_stops():
    job = Job()
    at, _ = job.use(lambda t: 0.3 + t / 400, 400)
    job.use(lambda t: 0.3 + at / 400, 120)
    assert job.report.incidents[0].resolved


def test_a_peak_that_comes_every_minute_does_not_flap_for_ever():
    job = Job()
    for _ in range(60):
        job.use(lambda t: 0.99, 2)
        job.use(lambda t: 0.5, 58)
    assert job.engine.table.opened[Kind.HOST_OOM] <= 3


def test_free_swap_is_room_too():
    assert Job().use(lambda t: 0.99, 60, swap_free_bytes=16 * GIB) is None


def test_a_disk_with_space_but_no_inodes_is_full():
    _, warning = Job().use(lambda t: 0.1, 10, resource="disk", free_inodes=0)
    assert "inodes" in warning.reason


def test_a_bus_error_with_shared_memory_full_is_its_exhaustion():
    job = Job()
    job.use(lambda t: 1, 4, resource="shm")
    assert job.exit(135, "SIGBUS").root_cause.kind == "shm_exhausted"


def kills(in_cgroup=1, on_host=1, **more):
    return OomKills(in_cgroup=in_cgroup, on_host=on_host, cgroup="/job", **more)


def blamed(job):
    return any(i.key == "memory:oom-kill" and not i.resolved for i in job.report.incidents)


@pytest.fixture
def job():
    job = Job()
    job.use(lambda t: 0.7, 10)
    return job


@pytest.mark.parametrize(("code", "signal"), [(137, "SIGKILL"), (137, None), (None, None)])
def test_a_death_as_the_counter_rises_is_the_kernels_doing(job, code, signal):
    job.observe(kills(job_gone=True))
    cause = job.exit(code, signal).root_cause
    assert (cause.key, cause.kind, cause.details["limit_bytes"]) == ("memory:oom-kill", "host_oom", 32 * GIB)
    assert not job.engine.job.oom_ruled_out


def test_the_hosts_counter_serves_when_the_cgroup_went_away_with_the_job(job):
    job.observe(kills(in_cgroup=None, job_gone=True))
    assert "of the host rose" in job.exit(None).root_cause.reason


def test_a_failure_after_a_workers_kill_is_its_consequence_even_half_an_hour_later(job):
    job.observe(kills(lost_pids=(41,)))
    job.use(lambda t: 0.1, 1800, training=False)
    job.observe(kills(0, 0))
    cause = job.exit(1).root_cause
    assert cause.kind == "host_oom" and "pid 41" in cause.evidence[1].text
    assert "22.4 GiB used" in cause.evidence[2].text
    assert not job.engine.job.oom_ruled_out


def test_a_job_that_hangs_after_a_workers_kill_is_told_why_until_it_moves_again(job):
    job.observe(kills(lost_pids=(41,)))
    job.wait(2)
    assert not blamed(job)
    IncidentStore(job.engine.table).put(
        "stuck", Incident(kind=Kind.HANG, severity=Severity.CRITICAL, summary="", advice="")
    )
    job.wait(20)
    assert job.report.root_cause.kind == "host_oom"
    job.step()
    job.wait(1)
    assert not blamed(job)


@pytest.mark.parametrize("code", [0, 1, 143, None])
def test_a_neighbours_kill_explains_nothing(job, code):
    job.observe(kills())
    job.exit(code)
    assert not blamed(job)


def test_a_kill_that_the_job_trained_on_from_does_not_explain_its_later_failure(job):
    job.observe(kills(lost_pids=(41,), shared=False))
    job.now += 20
    job.step()
    job.exit(1)
    assert not blamed(job)


def test_a_job_that_reached_its_last_step_was_not_killed_by_a_coincidence(job):
    job.step(total=job.steps + 1)
    job.observe(kills(job_gone=True))
    job.exit(None)
    assert not blamed(job)


@pytest.mark.parametrize(
    ("seen", "ruled_out"),
    [(kills(0, 0), True), (kills(None, 0), True), (kills(None, None), False), (kills(0, 1), False)],
)
def test_memory_is_ruled_out_only_by_counters_that_were_read_and_stood_still(job, seen, ruled_out):
    job.observe(seen)
    job.exit(137, "SIGKILL")
    assert not blamed(job) and job.engine.job.oom_ruled_out is ruled_out
