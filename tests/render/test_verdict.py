import re

from sidecar.render.style import Style
from sidecar.render.verdict import verdict
from tests.live import FIXTURES
from tests.replay import Replay, scan


def test_a_healthy_run_closes_with_one_line():
    replay = Replay()
    replay.print("step 60/60 loss 0.0812")
    replay.now += 75
    assert verdict(replay.exit(0), Style()) == (
        "sidecar: test finished healthy (step 60/60, loss 0.0812, exit code 0, after 1m 15s)\n"
    )


def test_silence_is_not_passed_off_as_health():
    assert "no output was visible" in verdict(Replay().exit(0), Style())
    assert "ended for an unknown reason" in verdict(Replay().exit(None), Style())


def test_a_run_that_has_only_just_begun_is_not_said_to_hide_its_loss():
    replay = Replay()
    replay.print("Loading the data")
    assert "no loss has come yet" in verdict(replay.engine.snapshot().report, Style())
    replay.engine.tick(replay.now + 600)
    assert "no loss was visible" in verdict(replay.engine.snapshot().report, Style())


def test_a_failure_reads_what_why_what_next_and_evidence():
    text = verdict(scan((FIXTURES / "core/paddleclas-label-out-of-range-then-719.log").read_bytes()), Style())
    assert "FAILED: device_assert" in text.splitlines()[0]
    assert re.findall(r"^  (\w[\w ]*?)  ", text, re.MULTILINE) == [
        "What happened",
        "Why",
        "What to do",
        "Evidence",
        "It led to",
    ]


def test_a_terminal_gets_colour_and_wrapping_and_a_file_neither():
    report = scan("step 1 loss 0.5\nstep 2 loss nan\n")
    assert "\x1b" not in verdict(report, Style())
    assert "\x1b[1;31m" in verdict(report, Style(colour=True))
    assert max(map(len, verdict(report, Style(columns=60)).splitlines()[1:])) < 60


def test_log_text_cannot_steer_the_terminal():
    text = verdict(scan("Traceback (most recent call last):\nValueError: a\x07b\u009b2Jc\u202ed\n"), Style())
    assert "a\ufffdb\ufffd2Jc\ufffdd" in text
    assert text.replace("\n", "").isprintable()


def test_repeats_are_counted_even_if_the_summary_holds_the_same_digits():
    log = "step 104 loss 0.5\n" + "".join(f"step {step} loss nan\n" for step in range(105, 115))
    assert "[seen 10 times]" in verdict(scan(log), Style())
