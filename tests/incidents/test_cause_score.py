import pytest

from sidecar.incidents.causes import cause_score
from sidecar.model import Kind, Role
from tests.outputs.story import START, failure, moment, snapshot


def score(kind, at, role=Role.CAUSE, host="a"):
    cause = failure(kind, role=role, first_seen=moment(START + at))
    return cause_score(cause, snapshot(cause, host=host).report)


@pytest.mark.parametrize(
    ("origin", "peer"),
    [
        ((Kind.SEGFAULT, 60), (Kind.COLLECTIVE_FAILURE, 0, Role.CONSEQUENCE)),
        ((Kind.DATALOADER_STALL, 5), (Kind.HANG, 0)),
        ((Kind.NAN_LOSS, 5), (Kind.DEVICE_ASSERT, 0)),
        ((Kind.EXCEPTION, 5), (Kind.CUDA_ERROR, 0, Role.CONSEQUENCE)),
        ((Kind.NAN_LOSS, 0), (Kind.NAN_LOSS, 1)),
        ((Kind.HANG, 0), (Kind.COLLECTIVE_FAILURE, 600)),
        ((Kind.EXIT_ERROR, 3), (Kind.COLLECTIVE_FAILURE, 0)),
        ((Kind.TERMINATED, 0), (Kind.COLLECTIVE_FAILURE, 0)),
        ((Kind.COLLECTIVE_FAILURE, 0, Role.CONSEQUENCE), (Kind.TERMINATED, 2)),
    ],
)
def test_the_node_where_a_fault_arose_scores_highest(origin, peer):
    assert score(*origin, host="a") > score(*peer, host="b") > 0
    assert score(*origin, host="b") > score(*peer, host="a")


def test_nodes_that_fail_alike_in_the_same_second_do_not_tie():
    assert len({score(Kind.NAN_LOSS, 0, host=f"node-{number}") for number in range(16)}) == 16
