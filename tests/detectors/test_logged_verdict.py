import pytest

from sidecar.model import Incident, Kind, Report, Severity
from sidecar.render.style import Style
from sidecar.render.verdict import notice, remark, verdict
from tests.replay import Replay, scan

STEPS = "".join(f"step {step} loss 0.5\n" for step in range(1, 21))
MORE_STEPS = "".join(f"step {step} loss 0.4\n" for step in range(21, 40))
NOISE = 'Traceback (most recent call last):\n  File "a.py", line 9, in <module>\nRuntimeError: worker is gone\n'
STALL = Incident(
    id=1,
    kind=Kind.DATALOADER_STALL,
    severity=Severity.CRITICAL,
    summary="No progress for 25 s after step 99: the trainer is waiting for data, and its worker is blocked in a read.",
    reason="Two looks found it there.",
    advice="Check the storage or service that the data comes from, and the sample being read. A retry may help.",
)
STYLES = [Style(), Style(columns=60)]


def closing(style):
    report = Report(run="train.py", state="stopped", status="failed", root_cause=STALL, incidents=(STALL,))
    return verdict(report, style, in_job_log=True)


@pytest.mark.parametrize("style", STYLES)
@pytest.mark.parametrize("size", [7, 10_000])
@pytest.mark.parametrize("ending", ["notice", "verdict", "stop"])
def test_scan_takes_up_what_watch_saw_and_not_the_noise_of_its_stop(style, size, ending):
    stopping = remark("Stopping the job for dataloader_stall: SIGTERM first.", style)
    ours = {
        "notice": notice(STALL, style),
        "verdict": closing(style),
        "stop": notice(STALL, style) + stopping + NOISE + closing(style),
    }
    log = STEPS + ours[ending]
    report = scan(*(log[at : at + size] for at in range(0, len(log), size)))
    cause = report.root_cause
    assert (cause.kind, cause.summary, cause.advice, cause.step) == (STALL.kind, STALL.summary, STALL.advice, 20)
    assert report.progress.step == 20


@pytest.mark.parametrize("then", [MORE_STEPS, "sidecar: resolved dataloader_stall: No progress.\n"])
def test_a_stall_that_the_job_came_back_from_is_no_failure(then):
    assert scan(STEPS + notice(STALL, Style()) + then).status == "degraded"


@pytest.mark.parametrize("style", STYLES)
@pytest.mark.parametrize(
    ("text", "code"), [(STEPS + "step 21 loss nan\n", 0), (STEPS + NOISE, 1), ("", 0), ("hi\n", 0)]
)
def test_a_verdict_that_the_log_bears_out_adds_nothing(style, text, code):
    live = Replay()
    live.print(text, end="")
    report = scan(text + verdict(live.exit(code), style, in_job_log=True))
    assert [i.summary for i in report.incidents] == [i.summary for i in scan(text).incidents]
