import json
import math
import os

import pytest
from msgspec.structs import replace

from sidecar.model import Kind
from tests.checkpoints import save
from tests.detectors.training import after, curve_log, record, restarted, told
from tests.parsing.progress.test_bulk import in_bulk, line_by_line
from tests.replay import Replay, scan

BARE = "step {step} loss {loss:.4f}"
BY_EPOCH = "epoch {epoch} step {batch}/100 loss {loss:.4f} grad_norm {norm:.3f}"
CRITICAL = [("divergence", "critical", 401, False)]


def creep(step, loss):
    return {"loss": loss + 0.03 * (step - 400), "norm": 1.02 ** (step - 400)} if step > 400 else None


def stage(step, loss):
    return {"loss": 4 + 6 * math.exp((400 - step) / 40)} if step > 400 else None


def live(log):
    replay = Replay()
    replay.print(log, end="")
    return replay


@pytest.mark.parametrize(
    ("values", "proof"),
    [
        ({"loss": 10.8}, "back_at_start"),
        ({"loss": 4, "norm": 60}, "gradient"),
        ({"loss": 300}, "beyond"),
        ({"loss": 1e12}, "exploded"),
        ({"loss": 1e300}, "exploded"),
    ],
)
def test_a_jump_with_strong_evidence_is_critical_while_the_job_runs_and_is_no_spike(values, proof):
    report = live(curve_log(after(400, **values), last=560)).report
    assert told(report) == CRITICAL and report.root_cause.details["proof"] == proof
    assert [line.line for line in report.root_cause.evidence] == [400, 401]
    assert not report.blind_spots


def test_a_warning_comes_first_and_the_end_of_the_run_settles_it():
    replay = live(curve_log(after(400, loss=10.8), last=450))
    assert told(replay.report) == [("divergence", "warning", 401, False)]
    assert told(replay.exit(0)) == CRITICAL


def test_a_creep_is_dated_from_where_it_left_the_noise():
    cause = scan(curve_log(creep)).root_cause
    assert cause.kind is Kind.DIVERGENCE and 401 <= cause.step <= 415 and "began to climb" in cause.summary


def test_a_loss_of_1e12_for_a_thousand_steps_of_a_large_log_is_told_once():
    report = scan(curve_log(after(20_000, 21_000, loss=1e12), last=30_000))
    assert (report.status, told(report)) == ("degraded", [("divergence", "critical", 20_001, True)])


def test_a_resumed_run_that_shows_no_fall_can_diverge():
    log = curve_log(lambda step, _: {"loss": 0.12 if step <= 5100 else 12}, first=5000, last=5200, line=BARE)
    assert told(scan(log)) == [("divergence", "critical", 5101, False)]


@pytest.mark.parametrize(
    ("change", "line"),
    [
        (None, BARE),
        (stage, BARE),
        (after(400, 412, loss=4), BARE),
        (lambda step, loss: {"loss": loss + (1 - step % 250 / 250) ** 2}, BARE),
        (lambda step, _: {"loss": 0.7 * step}, BARE),
        (lambda step, _: {"loss": 0.7 * (1 + step % 300)}, BARE),
        (lambda step, _: {"loss": 3 * math.exp(-step / 30) + (0.01 if step > 600 else 0.001)}, BARE),
        (after(400, loss=50), "step {step} loss {loss:.4f} reward 3.5"),
        (after(400, loss=50), "step {step} loss_G {loss:.4f} loss_D 0.5"),
        (lambda step, loss: {"loss": 20 if step > 400 else loss - 3}, BARE),
    ],
    ids=["plateau", "stage", "burst", "restarts", "sum", "sums", "tiny", "reward", "gan", "negative"],
)
def test_healthy_shapes_are_no_divergence(change, line):
    assert Kind.DIVERGENCE not in {incident.kind for incident in scan(curve_log(change, line=line)).incidents}


@pytest.mark.parametrize(
    ("change", "line"),
    [
        (after(400, loss=6), BARE),
        (lambda step, loss: {"loss": loss + 0.03 * max(0, step - 400)}, BARE),
        (after(400, loss=10.8, rate=3e-3), "step {step} loss {loss:.4f} lr {rate:g}"),
        (after(400, loss=10.8), BY_EPOCH),
    ],
    ids=["a new level", "a penalty that is phased in", "a new learning rate", "a new epoch"],
)
def test_what_may_be_planned_is_only_a_warning(change, line):
    report = scan(curve_log(change, last=650, line=line))
    assert [(kind, severity) for kind, severity, _, _ in told(report)] == [("divergence", "warning")]


def test_a_collapse_is_a_warning_while_it_comes_down_to_chance():
    log = curve_log(lambda step, loss: {"loss": 10.8 + 9 * 0.98 ** (step - 400) if step > 400 else loss}, last=475)
    assert told(scan(log)) == [("divergence", "warning", 401, False)]


def test_a_warm_restart_that_stays_at_chance_becomes_critical():
    cause = live(curve_log(after(400, loss=10.8, rate=3e-3), last=750)).report.root_cause
    assert cause.step == 401 and "rose from 0.0003 to 0.003" in cause.advice


def test_a_new_level_that_outlasts_the_run_before_it_is_accepted():
    assert told(scan(curve_log(after(400, loss=6)))) == [("divergence", "warning", 401, True)]


def test_a_nan_that_follows_is_the_root_cause_and_names_the_onset():
    log = curve_log(lambda step, loss: {"loss": math.nan if step > 600 else 1e9 if step > 400 else loss}, last=620)
    report = scan(log)
    assert told(report) == [*CRITICAL, ("nan_loss", "critical", 601, False)]
    assert report.root_cause.kind is Kind.NAN_LOSS and "begun to diverge at step 401" in report.root_cause.summary


def test_a_later_crash_is_not_blamed_on_it():
    report = scan(curve_log(after(400, loss=10.8), last=600) + "Segmentation fault (core dumped)\n")
    assert [(i.kind, i.caused_by) for i in report.incidents] == [("divergence", None), ("segfault", None)]


def test_an_earlier_spike_stays_as_it_was():
    log = curve_log(lambda step, loss: {"loss": 40 if step == 300 else 1e9 if step > 400 else loss}, last=500)
    report = scan(log)
    assert told(report) == [("loss_spike", "warning", 300, True), *CRITICAL] and report.incidents[0].count == 1


def test_ranks_and_a_file_that_lags_tell_of_one_divergence():
    replay = live(curve_log(after(400, 500, loss=1e9), last=600, line=f"[rank0]: {BARE}\n[rank1]: {BARE}"))
    replay.observe(*(record(step, 1e9 if 400 < step <= 500 else 2.0) for step in range(300, 601)))
    assert told(replay.finish()) == [("divergence", "critical", 401, True)]


@pytest.mark.parametrize(("until", "expected"), [(math.inf, CRITICAL), (470, [("divergence", "warning", 401, True)])])
def test_a_restarted_monitor_escalates_or_resolves_the_incident(until, expected):
    change = after(400, until, loss=10.8)
    successor = restarted(live(curve_log(change, last=450)))
    successor.print(curve_log(change, first=451, last=650), end="")
    assert told(successor.report) == expected


@pytest.mark.parametrize("change", [creep, after(400, 700, loss=10.8), after(400, loss=4, norm=60), stage])
@pytest.mark.parametrize(
    "line",
    [
        BY_EPOCH,
        f"{BARE}\n{BARE}",
        BARE + "\ngrad_norm: {norm:.0f}.0",
        "\r 1%|█ | {step}/9000 [00:01<00:09]\n{{'loss': {loss:.4f}, 'grad_norm': {norm:.2f}}}",
    ],
    ids=["epochs", "repeats", "a lone norm", "a bar and a dict"],
)
def test_the_incident_is_the_same_in_bulk(change, line):
    """A line that was read only in bulk is quoted by its values."""

    def found():
        return [replace(incident, evidence=()) for incident in scan(curve_log(change, line=line)).incidents]

    with in_bulk():
        bulk = found()
    with line_by_line():
        assert bulk == found()


@pytest.mark.parametrize(("line", "every"), [(BARE, 1), (BY_EPOCH, 1), (BARE, 20)])
def test_a_finite_checkpoint_from_after_the_onset_is_not_recommended(lab, line, every):
    """With a loss every 20 steps, the last good one is at 420 and the first bad one at 440."""
    (lab.folder / "out").mkdir()
    lines = curve_log(after(420, loss=10.8), last=1600, line=line).splitlines(keepends=True)
    (lab.folder / "out/train.log").write_text("".join(lines[every - 1 :: every]))
    for step in (300, 400, 430, 500, 800):
        os.utime(save(lab.folder / f"out/checkpoint-{step}/model.safetensors"), (1e9 + step,) * 2)
    report = json.loads(lab.sidecar("scan", "--json", "out").stdout)
    assert report["resume_from"] == str(lab.folder / "out/checkpoint-400")
    assert [entry["step"] for entry in report["checkpoints"] if entry["state"] == "ruined"] == [430, 500, 800]


def test_a_large_table_with_the_gradient_norm_in_rows_of_its_own(lab):
    rows = curve_log(
        lambda step, loss: creep(step - 19_600, loss), last=21_000, line="{step},{loss:.4f},\n{step},,{norm:.3f}"
    )
    (lab.folder / "metrics.csv").write_text("step,train_loss,grad_norm\n" + rows)
    cause = json.loads(lab.sidecar("scan", "--json", "metrics.csv").stdout)["root_cause"]
    assert (cause["kind"], cause["details"]["proof"]) == ("divergence", "gradient") and 20_000 < cause["step"] < 20_020
