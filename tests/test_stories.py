"""What a verdict tells beyond its kind: the frame, the rank, the telling part of the message, and the advice."""

import re

import pytest

from sidecar.model import Kind
from tests.replay import scan
from tests.test_diagnosis import cases


def steps(count):
    return "".join(f"step {step} loss {3 - step / 100:.2f}\n" for step in range(1, count + 1))


@pytest.mark.parametrize(("kind", "text"), cases("stories.txt"))
def test_the_verdict_tells_the_story(kind, text):
    expected = re.findall(r"(?m)^\? (\w+) (.*)$", text)
    log = re.sub(r"(?m)^@steps (\d+)\n", lambda found: steps(int(found[1])), re.sub(r"(?m)^\? .*\n", "", text))
    report = scan(log)
    if kind == "healthy":
        assert report.incidents == ()
        return
    cause = report.root_cause
    assert cause.kind == kind
    told = f"{cause.summary} {cause.advice}"
    for check, value in expected:
        assert {"says": value in told, "omits": value not in told, "rank": value == str(cause.rank)}[check], cause


def nan_log(gradient_from, loss_from):
    return "".join(
        f"step {step} loss {'nan' if step >= loss_from else 2} grad_norm {'nan' if step >= gradient_from else 1}\n"
        for step in range(1, 80)
    )


@pytest.mark.parametrize(
    ("gradient_from", "loss_from", "chain"),
    [
        (10, 11, [(Kind.NAN_LOSS, None)]),
        (10, 60, [(Kind.NAN_GRADIENT, None), (Kind.NAN_LOSS, 1)]),
        (11, 10, [(Kind.NAN_LOSS, None), (Kind.NAN_GRADIENT, 1)]),
    ],
)
def test_a_nan_gradient_is_a_consequence_only_if_it_came_second(gradient_from, loss_from, chain):
    report = scan(nan_log(gradient_from, loss_from))
    assert [(incident.kind, incident.caused_by) for incident in report.incidents] == chain
    assert report.root_cause.kind is chain[0][0]


@pytest.mark.parametrize("steps_follow", [True, False])
def test_without_line_breaks_only_later_steps_show_that_an_error_was_survived(steps_follow):
    error = 'Traceback (most recent call last):\n  File "data.py", line 9, in load\n    read()\nOSError: bad file\n'
    before, after = steps(10), steps(20).removeprefix(steps(10))
    log = before + error + (after if steps_follow else "")
    assert scan(log.replace("\n", " ")).status == scan(log).status == ("degraded" if steps_follow else "failed")


def test_without_line_breaks_steps_before_a_lone_message_do_not_resolve_it():
    log = steps(20) + "Process finished with exit code -1073741819 (0xC0000005)\n"
    assert scan(log.replace("\n", " ")).root_cause.kind is Kind.SEGFAULT


@pytest.mark.parametrize(
    "generated",
    [
        'File "<string>", line 1, in <module>',
        'File "/tmp/torchinductor_u/7m/c7mbvjrj.py", line 3957, in call',
        'File "/tmp/__autograph_generated_file8x.py", line 15, in tf__step',
    ],
)
def test_the_frame_is_the_users_and_not_that_of_code_made_for_it(generated):
    log = f'Traceback (most recent call last):\n  File "train.py", line 31, in main\n  {generated}\nKeyError: 3\n'
    assert scan(log).root_cause.summary.endswith("At train.py:31 in main.")


def test_a_folds_first_nan_is_not_taken_for_a_remark():
    report = scan("Epoch 1 - avg_train_loss: nan\nMSE loss: 2.3\n")
    assert report.root_cause.kind is Kind.NAN_LOSS
