import pytest

from sidecar.monitor.plan import make_plan
from sidecar.render.style import Style
from sidecar.settings import Settings


@pytest.mark.parametrize(
    ("command", "scheduler", "name"),
    [
        ("python -u src/train.py --config a.py", "", "train.py"),
        ("python -m torch.distributed.run --nproc-per-node 2 train.py", "", "train.py"),
        ("python -m lab.pretrain", "", "lab.pretrain"),
        ("./bin/darknet detector train", "", "darknet"),
        ("python train.py", "resnet-7", "resnet-7"),
        ("python train.py", "interactive", "train.py"),
    ],
)
def test_a_run_is_named_after_the_schedulers_job_or_else_the_script(monkeypatch, command, scheduler, name):
    monkeypatch.setenv("SLURM_JOB_NAME", scheduler)
    assert make_plan(Settings(), command.split(), Style()).name == name


@pytest.mark.parametrize(
    ("variables", "settings", "job_id", "user"),
    [
        ("SLURM_JOB_ID=118 SLURM_JOB_USER=ada", Settings(name="big"), "118", "ada"),
        ("SLURM_JOB_ID=121 SLURM_ARRAY_JOB_ID=118 SLURM_ARRAY_TASK_ID=0", Settings(), "118_0", "me"),
        ("PBS_JOBID=77[3].head PBS_O_LOGNAME=ada", Settings(), "77[3].head", "ada"),
        ("LSB_JOBID=77 LSB_JOBINDEX=0 LSFUSER=ada", Settings(), "77", "ada"),
        ("LSB_JOBID=77 LSB_JOBINDEX=3", Settings(), "77[3]", "me"),
        ("", Settings(name="big"), "big", "me"),
        ("SLURM_JOB_ID=118", Settings(label=(("job_id", "mine"), ("user", "team"))), "mine", "team"),
    ],
)
def test_the_jobs_id_and_user_are_the_schedulers_unless_labelled(monkeypatch, variables, settings, job_id, user):
    for variable in ["LOGNAME=me", *variables.split()]:
        monkeypatch.setenv(*variable.split("="))
    assert make_plan(settings, ["true"], Style()).labels == {"job_id": job_id, "user": user}


def test_a_run_with_no_name_and_no_scheduler_is_a_job_of_its_own():
    plan = make_plan(Settings(), ["python", "train.py"], Style())
    assert plan.labels["job_id"] == plan.run_id


def folder_of(monkeypatch, variables, **settings):
    with monkeypatch.context() as patch:
        for variable in variables.split():
            patch.setenv(*variable.split("="))
        return make_plan(Settings(**settings), ["train.py"], Style()).job_folder


def test_only_the_tasks_of_one_launch_of_one_users_job_meet(monkeypatch):
    job = "SLURM_JOB_ID=7 SLURM_JOB_USER=ada SLURM_STEP_ID=0 SLURM_STEP_NUM_TASKS=2"
    others = ["SLURM_JOB_ID=8", "SLURM_JOB_USER=bob", "SLURM_STEP_ID=1", "SLURM_RESTART_COUNT=1"]
    assert folder_of(monkeypatch, f"{job} SLURM_PROCID=1") == folder_of(monkeypatch, job)
    assert len({folder_of(monkeypatch, f"{job} {other}").name for other in ["", *others]}) == 5
    assert folder_of(monkeypatch, job, job_dir="off") is None
    assert folder_of(monkeypatch, f"{job} SLURM_STEP_NUM_TASKS=1") is None
    assert folder_of(monkeypatch, "", job_dir="/shared") == folder_of(monkeypatch, "", job_dir="/shared")
