"""Stalls with the readings of real cards, on a driven clock. Each GPU is `(utilisation, watts, memory activity)`."""

import pytest

from sidecar.model import Kind, Role, Severity
from sidecar.monitor.stop import StopPolicy
from sidecar.observations.processes import ProcessState, Wait
from tests.simulation import ALL_REDUCE, LIB, LOOP, MINUTE, Job, gpu

AT_ITEM = ("train (/app/train.py:41) total += loss.item()", LOOP)
BARRIER = (f"barrier ({LIB}/torch/distributed/distributed_c10d.py:4800)", LOOP)
FIRST_COLLECTIVE = (f"_verify_param_shape_across_processes ({LIB}/torch/distributed/utils.py:281)", LOOP)
TRAINING, SPINNING, IDLE = (0.98, 630, 0.4), (1, 120, 0), (0, 110, 0)

CARDS = {
    "H100": (630, 120, 700),
    "T4": (63, 32, 70),
    "no power limit readable": (630, 120, None),
    "trains on little power": (250, 120, 700),
}
each_card = pytest.mark.parametrize(("usual", "spin", "limit"), CARDS.values(), ids=CARDS)
memory_or_not = pytest.mark.parametrize("reads_memory", [True, False], ids=["memory activity", "power alone"])


def set_gpus(job, *readings, limit=700, reads_memory=True):
    job.gpus = tuple(gpu(i, *reading[: 3 if reads_memory else 2], limit=limit) for i, reading in enumerate(readings))


def trained(ranks, reading=TRAINING, world_size=None, stacks=True, **card):
    job = Job(ranks=ranks, world_size=world_size, stacks=stacks)
    for rank in job.ranks:
        rank.accelerator = True
    set_gpus(job, *[reading] * ranks if reading else (), **card)
    return job.train(30)


def all_spin(job, stack, reading=SPINNING, **card):
    for rank in job.ranks:
        rank.spin(stack)
    set_gpus(job, *[reading] * len(job.ranks) if reading else (), **card)
    return job


@each_card
@memory_or_not
def test_a_hung_collective_is_judged_against_the_jobs_own_load(usual, spin, limit, reads_memory):
    card = {"limit": limit, "reads_memory": reads_memory}
    incident = all_spin(trained(2, (0.98, usual, 0.4), **card), ALL_REDUCE, (1, spin, 0), **card).within(30)
    assert (incident.kind, incident.rank, incident.role) == (Kind.HANG, None, Role.CAUSE)
    assert "waiting for each other" in incident.summary and "no sign of real work" in incident.reason


@each_card
@memory_or_not
def test_a_deadlocked_rank_is_blamed_on_any_card(usual, spin, limit, reads_memory):
    job = trained(2, (0.98, usual, 0.4), limit=limit, reads_memory=reads_memory)
    job.ranks[0].spin(ALL_REDUCE)
    job.ranks[1].deadlock()
    set_gpus(job, (1, spin, 0), (0, 0.85 * spin, 0), limit=limit, reads_memory=reads_memory)
    assert job.within(30).rank == 1


def test_idle_memory_gives_away_a_spin_that_draws_as_much_as_training():
    assert all_spin(trained(2, (0.98, 120, 0.4)), ALL_REDUCE).within(30).kind is Kind.HANG


def test_a_spin_that_looks_like_the_jobs_training_is_critical_only_after_minutes():
    job = all_spin(trained(2, (0.98, 90, 0)), ALL_REDUCE)
    assert job.seconds_until() == pytest.approx({Severity.WARNING: MINUTE, Severity.CRITICAL: 3 * MINUTE}, abs=10)


def test_ranks_in_a_collective_whose_gpus_use_their_memory_are_working():
    all_spin(trained(2), ALL_REDUCE, (1, 200, 0.2)).is_quiet_for(20 * MINUTE)


@memory_or_not
def test_a_hang_at_the_first_collective_is_reported_before_the_watchdog(reads_memory):
    job = Job(ranks=2)
    set_gpus(job, (0, 70, 0), (0, 70, 0))
    job.wait(10)
    all_spin(job, FIRST_COLLECTIVE, reads_memory=reads_memory).is_quiet_for(50)
    assert "NCCL_P2P_DISABLE=1" in job.within(3 * MINUTE).advice


def test_the_first_collective_of_several_nodes_is_a_warning_within_minutes():
    job = all_spin(Job(ranks=2, world_size=4), FIRST_COLLECTIVE)
    assert "NCCL_P2P_DISABLE=1" in job.within(6 * MINUTE, Severity.WARNING).advice


@pytest.mark.parametrize("polled_at", [0, 5000])
def test_polls_of_the_masters_store_do_not_hide_a_wait_for_other_nodes(polled_at):
    job = all_spin(trained(8, world_size=128), ALL_REDUCE)
    job.processes[0].rates["socket"] = polled_at
    assert job.seconds_until() == pytest.approx({Severity.WARNING: MINUTE, Severity.CRITICAL: 30 * MINUTE}, abs=10)
    assert job.report.root_cause.role is Role.CONSEQUENCE


@pytest.mark.parametrize("host", ["launcher", "rank"])
def test_polls_of_the_masters_store_do_not_hide_a_deadlock(host):
    job = all_spin(trained(8, world_size=1024), ALL_REDUCE)
    job.ranks[0].deadlock()
    set_gpus(job, IDLE, *[SPINNING] * 7)
    master = job.processes[0] if host == "launcher" else job.ranks[0]
    master.connections, master.rates["socket"] = 1024, 1024 * 33
    assert job.within(30).rank == 0


@pytest.mark.parametrize("stacks", [True, False])
@pytest.mark.parametrize("proxy_cores", [0, 1])
def test_nccls_spinning_thread_does_not_hide_a_stalled_loader(proxy_cores, stacks):
    job = trained(2, stacks=stacks)
    job.ranks[0].spin(AT_ITEM)
    job.starve(job.ranks[1])
    job.ranks[1].noise = proxy_cores
    set_gpus(job, SPINNING, IDLE)
    incident = job.within(30)
    assert (incident.kind, incident.rank) == (Kind.DATALOADER_STALL, 1)


@pytest.mark.parametrize(("line", "is_hung"), [("with self.lock:", True), ("ids = tokenizer(texts)", False)])
def test_an_unnamed_native_thread_is_work_only_if_the_trainer_may_be_waiting_for_it(line, is_hung):
    job = all_spin(trained(2), ALL_REDUCE)
    job.ranks[1].do(Wait.LOCK, (f"step (/app/train.py:8) {line}", LOOP)).noise = 1
    set_gpus(job, SPINNING, IDLE)
    assert (Severity.CRITICAL in job.seconds_until(4 * MINUTE)) == is_hung


@pytest.mark.parametrize("state", [ProcessState.SLEEPING, ProcessState.STOPPED])
def test_without_gpu_readings_the_frozen_rank_is_blamed(state):
    job = all_spin(trained(2, None), AT_ITEM, None)
    job.ranks[1].deadlock()
    job.ranks[1].state = state
    incident = job.within(30)
    assert (incident.rank, incident.details["waiting_ranks"]) == (1, [0])


def test_without_gpu_readings_or_stacks_the_one_idle_rank_of_many_is_blamed():
    job = all_spin(trained(4, None, stacks=False), AT_ITEM, None)
    job.ranks[2].deadlock()
    assert job.within(4 * MINUTE).rank == 2


def test_without_gpu_readings_a_rank_that_computes_at_one_line_may_keep_another_waiting():
    job = all_spin(trained(2, None), AT_ITEM, None)
    job.ranks[1].do(Wait.LOCK, BARRIER)
    assert Severity.CRITICAL not in job.seconds_until(20 * MINUTE)


def test_a_node_may_wait_at_a_barrier_while_another_evaluates():
    job, policy = all_spin(trained(8, world_size=16), BARRIER), StopPolicy((Kind.HANG,), 0)
    assert list(job.seconds_until(29 * MINUTE)) == [Severity.WARNING]
    assert job.incidents[0].notify is False and policy.plan(job.report, job.now) is None


def test_somebody_elses_busy_gpu_does_not_hide_a_deadlock():
    job = Job()
    job.unsure_gpus = frozenset({"GPU-0", "GPU-1"})
    set_gpus(job, TRAINING, TRAINING)
    job.train(30).trainer.deadlock()
    set_gpus(job, IDLE, TRAINING)
    assert job.within(30).kind is Kind.HANG


def test_a_busy_gpu_that_may_be_ours_excuses_a_wait_for_the_device():
    job = Job().train(30)
    job.unsure_gpus, job.trainer.accelerator = frozenset({"GPU-0"}), True
    set_gpus(job, TRAINING)
    job.trainer.do(Wait.LOCK, (f"block_until_ready ({LIB}/jax/_src/api.py:3000)", LOOP))
    job.is_quiet_for(4 * MINUTE)


@memory_or_not
def test_a_silent_evaluation_on_little_power_is_no_hang(reads_memory):
    job = all_spin(trained(2, reads_memory=reads_memory), AT_ITEM, (0.97, 260, 0.2), reads_memory=reads_memory)
    job.is_quiet_for(290)
    assert Severity.CRITICAL not in job.seconds_until(20 * MINUTE)


def test_a_spin_at_a_line_that_shows_no_collective_is_a_warning_first():
    job = all_spin(trained(2), AT_ITEM)
    assert job.within(70, Severity.WARNING).id == job.within(130).id


def test_ranks_that_keep_waking_at_one_line_are_looping_not_spinning():
    job = all_spin(trained(2), AT_ITEM)
    for rank in job.ranks:
        rank.do(Wait.NOTHING, AT_ITEM, cores=1, wakeups=20)
    job.is_quiet_for(4 * MINUTE)


def test_a_rank_that_exited_early_is_named():
    job = all_spin(trained(2), AT_ITEM)
    job.processes.remove(job.ranks[1])
    set_gpus(job, SPINNING, IDLE)
    incident = job.within(30)
    assert incident.rank == 1 and "rank 1 has exited, and rank 0 is waiting" in incident.summary


def test_a_spin_is_found_soon_in_a_job_that_never_prints():
    job = Job(ranks=2)
    set_gpus(job, TRAINING, TRAINING)
    job.is_quiet_for(47 * MINUTE)
    assert all_spin(job, ALL_REDUCE).within(4 * MINUTE).kind is Kind.HANG
