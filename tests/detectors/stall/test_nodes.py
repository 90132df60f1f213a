"""One node of a job, told what the others see."""

import pytest
from msgspec.structs import replace

from sidecar.model import Kind, Severity
from sidecar.observations.nodes import NodeActivity, PeerFacts
from sidecar.observations.processes import Wait
from tests.simulation import ALL_REDUCE, FETCHING, MINUTE, Job

ADVANCING = PeerFacts(begun=True, advancing=True, limit_seconds=20)
QUIET = PeerFacts(begun=True, quiet_seconds=6, limit_seconds=20)


def silent_node(peers=ADVANCING):
    job = Job(ranks=1, world_size=2)
    job.wait(MINUTE)
    job.observe(peers)
    return job


def waiting_node(**peers):
    job = Job(ranks=1, world_size=2).train(30)
    assert job.engine.node_facts().activity is NodeActivity.ADVANCING
    job.trainer.do(Wait.LOCK, ALL_REDUCE)
    job.wait(25)
    assert job.engine.node_facts().activity is NodeActivity.WAITING
    job.observe(replace(QUIET, **peers))
    return job


def test_a_silent_node_is_not_inspected_while_the_job_advances():
    job = silent_node()
    before = job.inspections
    job.is_quiet_for(40 * MINUTE)
    assert job.inspections - before <= 1


def test_a_silent_nodes_slow_loader_is_a_stall_only_once_the_steps_stop():
    job = silent_node()
    job.starve(job.trainer).poll(FETCHING)
    job.is_quiet_for(10 * MINUTE)
    job.observe(QUIET)
    assert job.within(20).kind is Kind.DATALOADER_STALL
    job.observe(ADVANCING)
    assert job.report.root_cause is None


def test_a_silent_node_goes_by_the_pace_of_the_one_that_prints():
    job = silent_node(replace(QUIET, limit_seconds=300))
    job.starve(job.trainer).poll(FETCHING)
    assert job.seconds_until()[Severity.CRITICAL] == pytest.approx(300, abs=30)


def test_a_deadlock_is_reported_though_another_node_advances():
    job = silent_node()
    job.trainer.deadlock()
    assert job.within(MINUTE).kind is Kind.HANG


def test_a_peer_that_works_is_no_hang_and_its_time_does_not_count_afterwards():
    job = waiting_node(working=True)
    job.is_quiet_for(60 * MINUTE)
    job.observe(replace(QUIET, all_waiting=True))
    assert job.seconds_until()[Severity.CRITICAL] == pytest.approx(3 * MINUTE, abs=10)


def test_waiting_for_a_node_that_is_gone_is_critical_at_once():
    assert waiting_node(node_gone=True).within(5).kind is Kind.HANG
