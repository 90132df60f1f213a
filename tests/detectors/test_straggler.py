import random

from sidecar.detectors.straggler import INSPECTIONS, find_straggler
from sidecar.model import Kind
from sidecar.observations.nodes import PeerFacts, RankWaits, Straggler
from sidecar.observations.processes import Wait
from tests.simulation import AWAITING_BATCH, BACKWARD, COMPUTING, Job


def stragglers(job):
    return [incident for incident in job.incidents if incident.kind is Kind.STRAGGLER and not incident.resolved]


def test_on_one_node_the_rank_that_does_not_wait_is_named_with_its_line_until_the_pace_is_back():
    job = Job(ranks=4).train(60)
    for rank in job.ranks:
        rank.do(Wait.LOCK, BACKWARD, cores=0.5)
    job.ranks[2].do(Wait.NOTHING, COMPUTING, cores=1)
    [incident] = stragglers(job.train(30, seconds=3))
    assert incident.rank == 2 and "forward (model.py:12)" in incident.summary
    assert not stragglers(job.train(40))


def test_a_fall_too_small_for_a_slowdown_is_enough():
    job = Job(ranks=2).train(60)
    job.ranks[0].do(Wait.LOCK, BACKWARD, cores=0.5)
    assert [(incident.kind, incident.rank) for incident in job.train(60, seconds=1.5).incidents] == [
        (Kind.STRAGGLER, 1)
    ]


def test_a_slowdown_in_which_all_ranks_wait_alike_has_no_straggler():
    job = Job(ranks=4).train(60)
    for rank in job.ranks:
        rank.do(Wait.LOCK, BACKWARD, cores=0.5)
    assert [incident.kind for incident in job.train(30, seconds=3).incidents] == [Kind.SLOWDOWN]


def test_a_silent_node_counts_when_asked_and_reports_only_its_own_rank():
    job = Job(ranks=1, world_size=16)
    job.trainer.do(Wait.POLL, AWAITING_BATCH, cores=0.5)
    job.observe(PeerFacts(slow=True, straggler=Straggler(9, 0.7)))
    job.wait(30)
    assert job.engine.node_facts().rank_waits == (RankWaits(0, 0, INSPECTIONS),) and not stragglers(job)
    job.observe(PeerFacts(slow=True, straggler=Straggler(0, 0.7)))
    job.wait(1)
    assert "waiting for its data loader" in stragglers(job)[0].summary


def test_chance_seldom_makes_a_straggler_and_seldom_hides_one():
    chance = random.Random(0)

    def found(shares):
        counts = [sum(chance.random() < share for _ in range(INSPECTIONS)) for share in shares]
        return find_straggler([RankWaits(rank, count, INSPECTIONS) for rank, count in enumerate(counts)])

    for ranks in (2, 64):
        assert sum(bool(found([0.5] * ranks)) for _ in range(200)) <= 4
        assert sum(bool(found([0.02] + [0.67] * (ranks - 1))) for _ in range(200)) >= 190
