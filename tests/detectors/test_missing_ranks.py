import pytest

from tests.replay import scan

TIMEOUT = (
    "[rank{0}]:[E105 10:10:00.1 ProcessGroupNCCL.cpp:632] [Rank {0}] Watchdog caught collective operation timeout: "
    "WorkNCCL(SeqNum={1}, OpType=ALLREDUCE, Timeout(ms)=600000) ran for 600012 milliseconds before timing out.\n"
)
COUNTS = (
    "[E105 10:10:01.1 ProcessGroupNCCL.cpp:1746] [PG ID 0 PG GUID 0(default_pg) Rank {0}] Received a dump signal due "
    "to a collective timeout from rank 0. Last enqueued NCCL work: {1}, last completed NCCL work: {2}.\n"
)


def timeouts(ranks, sequence=461):
    return "".join(TIMEOUT.format(rank, sequence) for rank in ranks)


def all_but(ranks, *absent):
    return [rank for rank in ranks if rank not in absent]


@pytest.mark.parametrize(
    ("reporters", "missing"),
    [
        ([1, 2, 3], [0]),
        (all_but(range(16), 9), [9]),
        (all_but(range(8, 16), 8), [8]),  # the second node's log alone
        (range(15), [15]),
        (all_but(range(32), *range(8, 16)), list(range(8, 16))),
        (range(8), None),
        (range(7), None),  # the job may have seven ranks
        ([1], None),
        ([2, 5], None),  # the launcher ended the others before they could report
        (range(4, 8), None),
    ],
)
def test_a_small_gap_among_the_ranks_that_waited_is_the_culprit(reporters, missing):
    cause = scan(timeouts(reporters)).root_cause
    assert cause.details.get("missing_ranks") == missing
    assert cause.rank == (missing[0] if missing and len(missing) == 1 else None)


def test_the_rank_that_completed_all_it_enqueued_never_joined():
    cause = scan(timeouts([0]) + COUNTS.format(2, 461, 460) + COUNTS.format(3, 460, 460)).root_cause
    assert (cause.rank, cause.summary) == (
        3,
        "A collective (ALLREDUCE) timed out after 600000 ms. Rank 3 never joined it.",
    )
    assert "last completed NCCL work: 460" in cause.evidence[-1].text


def test_the_counts_are_enough_without_the_timeout_itself():
    assert scan(COUNTS.format(8, 1, -1) + COUNTS.format(9, -1, -1)).root_cause.rank == 9


def test_idle_ranks_are_not_blamed_for_a_collective_of_another_group():
    cause = scan(timeouts([0], sequence=9000) + COUNTS.format(1, 12, 12) + COUNTS.format(2, 12, 12)).root_cause
    assert cause.rank is None


def test_a_timeout_takes_no_frame_from_another_ranks_traceback():
    log = 'Traceback (most recent call last):\n  File "net.py", line 21, in forward\nKeyError: 1\n' + timeouts([1])
    frames = {incident.kind: incident.details.get("frame") for incident in scan(log).incidents}
    assert frames == {"exception": "net.py:21 in forward", "collective_failure": None}


def test_no_gap_is_blamed_where_ray_has_left_out_repeated_lines():
    log = timeouts([0, 1]) + timeouts([3]).replace("\n", " [repeated 5x across cluster]\n")
    assert scan(log).root_cause.rank is None


def test_a_rank_within_a_subgroup_is_not_taken_for_the_global_one():
    within_group = "  what():  [PG ID 2 PG GUID 9 Rank 0] Watchdog caught collective operation timeout\n"
    assert scan(within_group + timeouts(range(1, 8)) + within_group).root_cause.rank == 0
