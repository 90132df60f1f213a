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
