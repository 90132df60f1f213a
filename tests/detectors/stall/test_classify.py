"""Who is blamed for a silence, on a driven clock."""

import pytest

from sidecar.model import Kind, Role, Severity
from sidecar.observations.processes import ProcessState, Wait
from tests.simulation import (
    ALL_REDUCE,
    AWAITING_BATCH,
    BACKWARD,
    FETCHING,
    LIB,
    LOOP,
    MINUTE,
    RENDEZVOUS,
    Job,
    gpu,
)

SPINNING, IDLE = (1.0, 125), (0.0, 70)
AT_ITEM = ("<module> (/app/train.py:33) total += loss.item()",)


def test_a_loader_stall_names_the_worker_and_its_line():
    job = Job().train(30)
    worker = job.starve(job.trainer)
    incident = job.within(30)
    assert incident.kind is Kind.DATALOADER_STALL
    assert f"worker (pid {worker.pid}) is blocked in a read at __getitem__ (data.py:17)" in incident.summary
    assert "/app/data.py:17" in incident.evidence[0].text
    assert [(stack["pid"], stack["frames"]) for stack in incident.details["stacks"]] == [
        (worker.pid, list(FETCHING)),
        (job.trainer.pid, list(AWAITING_BATCH)),
    ]


@pytest.mark.parametrize(
    "main",
    [
        f"iterator_get_next_as_optional ({LIB}/tensorflow/python/ops/gen_dataset_ops.py:3162)",
        f"quick_execute ({LIB}/tensorflow/python/eager/execute.py:53)",
    ],
    ids=["eager", "inside a graph"],
)
def test_a_tf_data_stall_names_the_line_of_the_pipelines_thread(main):
    job = Job().train(30)
    job.trainer.torch = False
    job.trainer.do(Wait.LOCK, (main, LOOP))
    job.trainer.threads = {"7": ("read (/app/data.py:4)", f"__call__ ({LIB}/tensorflow/python/ops/script_ops.py:269)")}
    incident = job.within(30)
    assert incident.kind is Kind.DATALOADER_STALL and "read (data.py:4)" in incident.summary


def test_a_deadlock_shows_the_other_threads_of_the_users_code():
    job = Job().train(30)
    job.trainer.deadlock()
    job.add_worker(job.trainer)
    job.trainer.threads = {"Flusher": ("flush (/app/train.py:9)",)}
    incident = job.within(30)
    assert incident.kind is Kind.HANG and "waiting for a lock at flush (train.py:8)" in incident.summary
    assert [stack["thread"] for stack in incident.details["stacks"]] == ["MainThread", "Flusher"]


@pytest.mark.parametrize("rates", [{"cores": 0.9}, {"socket": 1e6}, {"io": 1e6}])
def test_a_worker_that_is_still_making_its_batch_is_no_stall(rates):
    job = Job().train(30)
    job.starve(job.trainer).do(Wait.NOTHING, FETCHING, **rates)
    job.is_quiet_for(4 * MINUTE)


def test_a_silent_pass_over_a_slow_loader_is_no_stall():
    job = Job().train(30)
    job.starve(job.trainer).poll(FETCHING)
    job.trainer.do(Wait.POLL, AWAITING_BATCH, wakeups=5)
    job.is_quiet_for(4 * MINUTE)


def test_a_stopped_worker_is_a_stall_although_a_stopped_job_is_not():
    job = Job().train(30)
    worker = job.starve(job.trainer).do(Wait.UNKNOWN, FETCHING)
    worker.state = ProcessState.STOPPED
    assert f"kill -CONT {worker.pid}" in job.within(30).advice


@pytest.mark.parametrize("sight", [{}, {"stacks": False}, {"own_user": False}], ids=["stacks", "proc", "another user"])
@pytest.mark.parametrize("peers", ["gloo", "nccl", "nccl without nvml"])
def test_the_starved_rank_is_blamed_and_not_those_that_wait_for_it(peers, sight):
    job = Job(ranks=4, **sight).train(30)
    for rank in job.ranks:
        rank.do(Wait.LOCK, BACKWARD) if peers == "gloo" else rank.spin(AT_ITEM)
        job.add_worker(rank)
    if peers == "nccl":
        job.gpus = tuple(gpu(index, *IDLE if index == 2 else SPINNING) for index in range(4))
    job.starve(job.ranks[2])
    incident = job.within(30)
    assert (incident.kind, incident.rank, incident.role) == (Kind.DATALOADER_STALL, 2, Role.CAUSE)


def test_the_rank_that_is_not_waiting_is_blamed_for_a_hang():
    job = Job(ranks=3).train(30)
    for rank in job.ranks:
        rank.spin(AT_ITEM)
    job.ranks[1].deadlock()
    job.gpus = (gpu(0, *SPINNING), gpu(1, *IDLE), gpu(2, *SPINNING))
    incident = job.within(30)
    assert (incident.kind, incident.rank, incident.details["waiting_ranks"]) == (Kind.HANG, 1, [0, 2])


@pytest.mark.parametrize("work", [{"cores": 1}, {"io": 1e7}], ids=["computing a metric", "saving"])
def test_ranks_may_wait_for_one_that_works(work):
    job = Job(ranks=3).train(30)
    for rank in job.ranks:
        rank.spin(ALL_REDUCE)
    job.ranks[0].do(Wait.NOTHING, (LOOP,), **work)
    job.gpus = (gpu(0, *IDLE), gpu(1, *SPINNING), gpu(2, *SPINNING))
    job.is_quiet_for(4 * MINUTE)
    job.wait(20 * MINUTE)
    assert job.report.status != "failed"


def test_waiting_for_another_node_is_a_consequence_and_critical_after_half_an_hour():
    job = Job(ranks=2, world_size=4).train(30)
    for rank in job.ranks:
        rank.do(Wait.LOCK, BACKWARD)
    warning = job.within(65, Severity.WARNING)
    assert (warning.role, warning.rank) == (Role.CONSEQUENCE, None) and "another node" in warning.summary
    assert job.seconds_until()[Severity.CRITICAL] == pytest.approx(29 * MINUTE, abs=10)
    assert job.report.root_cause.id == warning.id


def test_ranks_wait_long_for_their_peers_to_start():
    job = Job(ranks=2, world_size=4)
    for rank in job.ranks:
        rank.do(Wait.POLL, RENDEZVOUS)
    job.is_quiet_for(25 * MINUTE)
    assert "to join" in job.within(6 * MINUTE, Severity.WARNING).summary


def test_a_debugger_in_one_rank_excuses_all():
    job = Job(ranks=2).train(30)
    job.ranks[0].do(Wait.POLL, ("interaction (/env/lib/python3.11/pdb.py:422)", LOOP))
    job.ranks[1].do(Wait.LOCK, BACKWARD)
    job.is_quiet_for(20 * MINUTE)


def test_ranks_of_mp_spawn_are_numbered_in_the_order_of_their_start():
    job = Job().train(30)
    job.trainer.do(Wait.POLL, (f"join ({LIB}/torch/multiprocessing/spawn.py:144)", LOOP))
    wrap = f"_wrap ({LIB}/torch/multiprocessing/spawn.py:90)"
    job.add(job.trainer, "python python -c spawn_main").do(Wait.LOCK, (*BACKWARD, wrap))
    job.add(job.trainer, "python python -c spawn_main").do(Wait.LOCK, (LOOP, wrap))
    assert job.within(30).rank == 1


def test_a_shell_and_its_pipeline_are_not_blamed():
    job = Job().train(30)
    job.trainer.command = "bash bash run.sh"
    job.trainer.do(Wait.CHILD, ())
    job.add(job.trainer, "tee tee log").do(Wait.READ, ())
    trainer = job.add(job.trainer, "python python train.py")
    trainer.deadlock()
    assert job.within(30).details["pid"] == trainer.pid


@pytest.mark.parametrize("sight", [{"stacks": False}, {"own_user": False}], ids=["proc", "another user"])
def test_without_stacks_a_deadlock_is_a_later_hang_that_admits_what_is_unknown(sight):
    job = Job(ranks=2, **sight).train(30)
    for rank in job.ranks:
        rank.deadlock()
        job.add_worker(rank)
    incident = job.within(10 * MINUTE + 10)
    assert (incident.kind, incident.rank) == (Kind.HANG, None) and "no stacks" in incident.reason


def test_another_users_loader_stall_is_not_first_called_a_hang_under_a_short_limit():
    job = Job(own_user=False, stall_after=3).train(30)
    job.starve(job.trainer)
    assert job.within(12).kind is Kind.DATALOADER_STALL


def test_without_stacks_pytorch_blocked_in_its_own_read_is_a_probable_stall():
    job = Job(stacks=False).train(30)
    job.trainer.do(Wait.READ, ())
    incident = job.within(30)
    assert incident.kind is Kind.DATALOADER_STALL and "probably" in incident.summary


@pytest.mark.parametrize("own_user", [True, False])
def test_a_lone_rank_that_is_stopped_under_its_launcher_is_a_hang(own_user):
    job = Job(ranks=1, own_user=own_user).train(30)
    job.trainer.do(Wait.UNKNOWN, ALL_REDUCE).state = ProcessState.STOPPED
    job.trainer.rank = 0 if own_user else None
    assert f"kill -CONT {job.trainer.pid}" in job.within(30).advice


def test_a_plain_script_that_is_stopped_under_a_shell_is_paused():
    job = Job().train(30)
    job.trainer.command = "bash bash run.sh"
    job.trainer.do(Wait.CHILD, ())
    job.add(job.trainer, "python python train.py").do(Wait.UNKNOWN, (LOOP,)).state = ProcessState.STOPPED
    job.is_quiet_for(20 * MINUTE)


def test_a_rank_that_backs_off_may_keep_the_others_waiting():
    job = Job(ranks=2).train(30)
    job.ranks[0].do(Wait.LOCK, ALL_REDUCE)
    job.ranks[1].sleep()
    assert job.seconds_until() == pytest.approx({Severity.WARNING: MINUTE, Severity.CRITICAL: 10 * MINUTE}, abs=10)
    assert job.report.root_cause.rank == 1


def test_gloos_thread_shows_a_collective_that_has_no_frame():
    job = Job(ranks=1, world_size=2).train(30)
    job.trainer.do(Wait.LOCK, ("step (/app/train.py:8) work.wait()", LOOP))
    job.trainer.other_thread = ("pt_gloo_runloop", Wait.LOCK, True)
    assert job.within(65, Severity.WARNING).details["condition"] == "waiting_for_node"


@pytest.mark.parametrize(("wait", "seconds"), [(Wait.SOCKET, 600), (Wait.SLEEP, 20)])
def test_a_native_thread_may_wake_the_job_only_if_it_awaits_an_answer(wait, seconds):
    job = Job().train(30)
    job.trainer.deadlock()
    job.trainer.other_thread = ("tokio-runtime-w", wait, True)
    assert job.seconds_until()[Severity.CRITICAL] == pytest.approx(seconds, abs=6)


def test_the_ranks_of_an_earlier_and_larger_stage_are_not_missed():
    job = Job(ranks=4).train(30)
    del job.processes[2:]
    job.trainer.world_size = 1
    job.trainer.do(Wait.LOCK, ALL_REDUCE)
    assert "has exited" not in job.within(30).summary
