import errno
import shutil

import pytest
from msgspec.structs import replace

from sidecar.model import Kind, Role, Severity
from sidecar.nodes.messages import JointStop
from sidecar.observations.nodes import NodeActivity
from tests.nodes.cluster import Cluster, Node


@pytest.fixture
def cluster(tmp_path, request):
    """The seed decides which node gathers, and the order in which they act. Each test has its own."""
    return Cluster(tmp_path / "jobs", 3, seed=request.node.name)


def verdicts(nodes):
    return {node.verdict for node in nodes}


@pytest.mark.parametrize(
    ("kind", "role"), [(Kind.SEGFAULT, Role.CAUSE), (Kind.EXIT_ERROR, Role.WRAPPER), (Kind.NATIVE_ABORT, Role.WRAPPER)]
)
def test_a_crash_is_one_verdict_and_one_message_though_its_victims_end_first(cluster, kind, role):
    for victim in cluster.nodes[:2]:
        victim.lose_peer()
    cluster.run(6)
    cluster.nodes[2].end(kind, role)
    assert cluster.run_to_the_end() < 6
    assert verdicts(cluster.nodes) == {(kind, "n2")}
    assert cluster.sent == [("opened", kind, "n2")]
    assert all(node.printed == {(kind, "n2")} for node in cluster.nodes)
    assert cluster.nodes[0].report.root_cause.kind is Kind.COLLECTIVE_FAILURE


def test_a_failed_node_does_not_leave_on_an_old_summary_in_the_middle_of_a_poll(cluster, monkeypatch):
    def asking_first(node, work):
        def ask_and_work(*arguments):
            summary = node.peers.exchange.summary
            if node.state != "running" and not summary.job.root_cause:
                answers.append(node.peers.must_wait(node.now, 0))
            return work(*arguments)

        return ask_and_work

    answers = []
    for node in cluster.nodes:
        for name in ("read_summary", "write_summary"):
            monkeypatch.setattr(node.folder, name, asking_first(node, getattr(node.folder, name)))
        node.lose_peer()
    cluster.run_to_the_end()
    assert set(answers) == {True}


def test_victims_that_time_out_long_after_the_culprit_has_left_send_nothing(cluster):
    cluster.nodes[0].wait_for_peer()
    cluster.nodes[2].end(Kind.GPU_OOM)
    cluster.run(100)
    for victim in cluster.alive():
        victim.lose_peer()
    cluster.run_to_the_end()
    assert verdicts(cluster.nodes) == {(Kind.GPU_OOM, "n2")} and len(cluster.sent) == 1


@pytest.mark.parametrize("gathers", [True, False])
def test_a_node_that_dies_with_its_sidecar_is_named_by_the_others(cluster, gathers):
    dead = cluster.gatherer if gathers else cluster.but(cluster.gatherer)[0]
    dead.alive = False
    for victim in cluster.alive():
        victim.lose_peer()
    assert cluster.run_to_the_end() < 20
    assert verdicts(cluster.but(dead)) == {(Kind.COLLECTIVE_FAILURE, dead.host)}
    assert cluster.sent == [("opened", Kind.COLLECTIVE_FAILURE, dead.host)]
    job = cluster.but(dead)[0].report.job
    assert job.root_cause.rank == dead.facts.ranks[0]
    assert [node.state for node in job.nodes if node.host == dead.host] == ["unknown"]


def test_a_dead_sidecar_is_no_failure_and_is_not_blamed_once_the_job_has_gone_on(cluster):
    cluster.nodes[1].alive = False
    cluster.run(80)
    survivor = cluster.nodes[0]
    assert survivor.report.job.status == "healthy" and not cluster.sent
    assert [spot.code for spot in survivor.report.blind_spots] == ["node_lost"]
    assert not survivor.peers.facts(survivor.now).node_gone


def test_the_death_of_the_node_that_prints_is_noticed_by_those_that_wait(cluster):
    cluster.nodes[0].alive = False
    for node in cluster.alive():
        node.wait_for_peer()
    last = cluster.nodes[2]
    assert cluster.run_until(lambda: last.peers.facts(last.now).node_gone) < 20
    assert not last.peers.facts(last.now).advancing


def test_another_node_sends_the_message_if_the_chosen_one_dies_first(cluster):
    culprit = cluster.nodes[2]
    culprit.can_send = False
    culprit.add(Kind.DATALOADER_STALL)
    cluster.run(8)
    assert not cluster.sent
    culprit.alive = False
    cluster.run(60)
    assert cluster.sent == [("opened", Kind.DATALOADER_STALL, "n2")]


def test_a_recovery_is_one_message_too(cluster):
    culprit = cluster.nodes[2]
    culprit.add(Kind.DATALOADER_STALL)
    cluster.nodes[0].add(Kind.HANG, Role.CONSEQUENCE, Severity.WARNING, notify=False)
    cluster.run(30)
    culprit.incidents = (replace(culprit.incidents[0], resolved=True),)
    cluster.run(30)
    assert [event for event, _, _ in cluster.sent] == ["opened", "resolved"] and verdicts(cluster.nodes) == {None}


def test_a_warning_on_every_node_is_one_message_and_the_jobs_end_is_no_recovery(cluster):
    for node in cluster.nodes:
        node.add(Kind.DISK_FULL, severity=Severity.WARNING)
        cluster.run(3)
    cluster.run(20)
    for node in cluster.nodes:
        node.end()
    cluster.run_to_the_end()
    assert cluster.sent == [("opened", Kind.DISK_FULL, "n0")]


def test_only_nodes_with_receivers_are_chosen_and_other_receivers_are_told_too(tmp_path):
    cluster = Cluster(tmp_path, 3, start_seconds=0)
    cluster.nodes = [Node(cluster, n, expected=3, receivers=receivers) for n, receivers in enumerate([1, 3, 0])]
    cluster.run(5)
    cluster.nodes[2].end(Kind.SEGFAULT)
    cluster.run(20)
    assert cluster.sent == [("opened", Kind.SEGFAULT, "n2")] * 2


@pytest.mark.parametrize(("steps", "blamed"), [({0: 7}, None), ({0: 7, 1: 7, 2: 7}, None), ({0: 8, 1: 7, 2: 8}, "n1")])
def test_a_nan_is_blamed_on_a_node_only_if_the_others_were_seen_finite(cluster, steps, blamed):
    for number, step in steps.items():
        cluster.nodes[number].know(shows_loss=True)
        cluster.nodes[number].add(Kind.NAN_LOSS, step=step)
        cluster.run(0.5)
    cluster.run(20)
    assert verdicts(cluster.nodes) == {(Kind.NAN_LOSS, blamed)} and len(cluster.sent) == 1
    assert (cluster.nodes[0].report.job.root_cause.rank is None) == (blamed is None)


def test_after_a_nan_all_get_one_exit_status_and_no_victim_advises_a_retry(cluster):
    origin, cut_off, terminated = cluster.nodes
    origin.add(Kind.NAN_LOSS)
    cluster.run(10)
    origin.stopping_for, origin.state = Kind.NAN_LOSS, "stopped"
    cut_off.lose_peer()
    cluster.run(10)
    assert cluster.alive() == cluster.nodes, "a scheduler may kill the rest as soon as one exits"
    terminated.end(Kind.TERMINATED)
    cluster.run_to_the_end()
    assert {node.peers.stop for node in cluster.nodes} == {JointStop(Kind.NAN_LOSS, 70)}
    assert cut_off.report.root_cause.retryable is False and "nan_loss" in cut_off.report.root_cause.advice


def test_a_cancelled_job_pages_nobody_though_some_nodes_only_saw_their_peers_go(cluster):
    cluster.nodes[0].lose_peer()
    cluster.run(1)
    for node in cluster.nodes[1:]:
        node.end(Kind.TERMINATED)
    cluster.run_to_the_end()
    assert {kind for kind, _ in verdicts(cluster.nodes)} == {Kind.TERMINATED} and not cluster.sent


def test_the_scheduler_terminating_the_peers_of_a_failure_does_not_hide_it(cluster):
    cluster.nodes[1].end(Kind.COLLECTIVE_FAILURE)
    cluster.run_until(lambda: not cluster.nodes[1].alive)
    for node in cluster.alive():
        node.end(Kind.TERMINATED)
    cluster.run_to_the_end()
    assert verdicts(cluster.nodes) == {(Kind.COLLECTIVE_FAILURE, "n1")} and len(cluster.sent) == 1


def test_a_node_that_exits_early_with_0_is_the_culprit(cluster):
    cluster.nodes[1].end()
    cluster.run(5)
    for node in cluster.alive():
        node.lose_peer()
    cluster.run_to_the_end()
    assert cluster.sent == [("opened", Kind.COLLECTIVE_FAILURE, "n1")]
    assert not cluster.nodes[0].report.job.root_cause.retryable


def test_no_node_is_blamed_where_all_wait_for_each_other(cluster):
    for node in cluster.nodes:
        node.wait_for_peer()
    cluster.run(30)
    assert all(node.peers.facts(node.now).all_waiting for node in cluster.nodes)
    for node in cluster.nodes:
        node.add(Kind.HANG, Role.CONSEQUENCE)
    cluster.run(10)
    assert cluster.sent == [("opened", Kind.HANG, None)]


def test_independent_tasks_that_fail_alike_at_different_times_are_each_told(cluster):
    cluster.nodes[1].end(Kind.EXCEPTION)
    cluster.run(100)
    cluster.nodes[2].end(Kind.EXCEPTION)
    cluster.run(10)
    assert cluster.sent == [("opened", Kind.EXCEPTION, "n1"), ("opened", Kind.EXCEPTION, "n2")]


@pytest.mark.parametrize("killed", [False, True])
def test_an_earlier_attempt_is_ignored_whether_it_ended_or_was_killed(cluster, killed):
    cluster.nodes[2].add(Kind.SEGFAULT)
    cluster.run(8)
    if not killed:
        for node in cluster.nodes:
            node.end()
        cluster.run_to_the_end()
    again = Cluster(cluster.job_dir, 3, seed=99, start_seconds=18)
    jobs = {(n.report.job.status, n.report.job.node_count, n.report.job.launch) for n in again.nodes}
    [(status, node_count, launch)] = jobs
    assert (status, node_count) == ("healthy", 3) and launch != cluster.nodes[0].report.job.launch
    assert not any(node.report.blind_spots for node in again.nodes)


def test_a_node_that_starts_late_joins_and_one_that_comes_during_a_stop_does_not(cluster):
    cluster.run(60)
    cluster.nodes.append(Node(cluster, 3, expected=0))
    cluster.run(8)
    assert {node.report.job.node_count for node in cluster.nodes} == {4}
    cluster.nodes[0].stopping_for = Kind.HANG
    cluster.run(2)
    cluster.nodes.append(newcomer := Node(cluster, 4, expected=0))
    cluster.run(8)
    assert newcomer.report.job is None and newcomer.peers.stop is None


def test_an_elastic_job_is_healthy_again_once_a_new_node_has_replaced_the_failed_one(cluster):
    cluster.nodes[2].end(Kind.GPU_HARDWARE)
    cluster.run(10)
    cluster.nodes[2] = Node(cluster, 2, expected=0)
    cluster.run(120)
    assert {(node.report.job.status, node.report.job.node_count) for node in cluster.nodes} == {("healthy", 3)}


@pytest.mark.parametrize("trouble", ["full", "hung"])
def test_a_folder_that_fails_costs_only_the_joint_verdict_and_says_so(cluster, trouble):
    for node in cluster.nodes:
        node.frozen = trouble == "hung"
        node.folder.error = OSError(errno.ENOSPC, "No space left on device")
    crashed = cluster.nodes[2]
    crashed.end(Kind.SEGFAULT)
    assert cluster.run_until(lambda: not crashed.alive) <= 21
    assert cluster.sent == [("opened", Kind.SEGFAULT, "n2")] and crashed.verdict == (Kind.SEGFAULT, "n2")
    assert [spot.code for spot in crashed.report.blind_spots] == ["job_dir"]


def test_a_file_system_that_stands_still_for_a_while_loses_no_node(cluster):
    for node in cluster.nodes:
        node.wait_for_peer()
    cluster.run(10)
    for frozen in (True, False):
        for node in cluster.nodes:
            node.frozen = frozen
        cluster.run(40)
    assert not any(node.peers.facts(node.now).node_gone or node.report.blind_spots for node in cluster.nodes)


def test_a_folder_that_is_removed_or_damaged_is_made_again(cluster):
    shutil.rmtree(cluster.job_dir)
    cluster.run(15)
    for path in cluster.job_dir.rglob("*.json"):
        path.write_bytes(b'{"format": 1, "run_id": [')
    cluster.nodes[2].add(Kind.SEGFAULT)
    cluster.run(15)
    assert verdicts(cluster.nodes) == {(Kind.SEGFAULT, "n2")} and len(cluster.sent) == 1


def test_a_working_node_is_made_known(cluster):
    cluster.nodes[0].wait_for_peer()
    cluster.nodes[2].know(activity=NodeActivity.WORKING)
    cluster.run(6)
    facts = cluster.nodes[1].peers.facts(cluster.nodes[1].now)
    assert facts.working and facts.begun and not facts.advancing and facts.limit_seconds == 20


def test_tasks_that_do_not_share_the_folder_say_so(tmp_path):
    [alone] = Cluster(tmp_path, 1, expected=4, start_seconds=62).nodes
    assert [spot.code for spot in alone.report.blind_spots] == ["nodes_missing"] and alone.report.job is None


def test_the_load_of_a_failure_grows_no_faster_than_the_number_of_nodes(tmp_path):
    def operations(size):
        cluster = Cluster(tmp_path / str(size), size)
        cluster.load.clear()
        cluster.nodes[-1].end(Kind.SEGFAULT)
        for victim in cluster.nodes[:-1]:
            victim.lose_peer()
        cluster.run_to_the_end()
        assert verdicts(cluster.nodes) == {(Kind.SEGFAULT, f"n{size - 1}")} and len(cluster.sent) == 1
        return cluster.load["reads"] + cluster.load["writes"] + cluster.load["names"]

    assert operations(80) < 6 * operations(20)


@pytest.mark.parametrize("gap", [0, 1, 30])
@pytest.mark.parametrize("order", [(0, 1, 2), (2, 1, 0), (1, 0, 2)])
def test_only_the_node_that_shows_the_loss_tells_of_the_end(cluster, order, gap):
    for number in order:
        cluster.nodes[number].end()
        cluster.run(gap)
    cluster.run_to_the_end()
    assert [node.tells_end for node in cluster.nodes] == [True, False, False]


def test_another_node_tells_of_the_end_if_the_chosen_one_is_lost(cluster):
    cluster.nodes[0].alive = False
    cluster.run(90)
    for node in cluster.alive():
        node.end()
    cluster.run_to_the_end()
    assert sorted(node.tells_end for node in cluster.nodes[1:]) == [False, True]


def test_the_report_says_how_each_node_stands(cluster):
    cluster.nodes[0].wait_for_peer()
    cluster.nodes[2].add(Kind.DATALOADER_STALL)
    cluster.run(10)
    nodes = cluster.nodes[1].report.job.nodes
    assert [(node.kind, node.waiting) for node in nodes] == [(None, True), (None, False), ("dataloader_stall", False)]
