import pytest

from sidecar.outputs.notices import Notices
from sidecar.render import words
from sidecar.render.style import Style
from sidecar.render.verdict import headline
from tests.replay import Replay, scan


def notices(line, seconds):
    job, said = Replay(), []
    output = Notices(said.append, Style())
    for step in range(1, seconds + 1):
        if line:
            job.print(line.format(step=step))
        job.wait(1)
        output.update(job.engine.snapshot(), ())
    return job, said


@pytest.mark.parametrize(
    ("line", "within", "remedy"),
    [("", 60, "--log"), ("step {step}/900", 35, "--metrics"), ("still here", 120, "No step or training loss")],
)
def test_a_job_that_cannot_be_judged_is_said_so_early_once_and_is_not_called_healthy(line, within, remedy):
    assert len(notices(line, within)[1]) == 1
    job, said = notices(line, 300)
    assert len(said) == 1 and remedy in said[0]
    report = job.exit(0)
    assert "healthy" not in headline(report) and words.health(report) == "unknown"


def test_nothing_is_said_of_a_job_that_shows_its_loss():
    job, said = notices("step {step} loss 0.5", 300)
    assert said == [] and words.health(job.exit(0)) == "healthy"


@pytest.mark.parametrize("text", ["", "\n\n"])
def test_an_empty_log_is_not_called_healthy(text):
    assert headline(scan(text)).endswith("no output was visible")
