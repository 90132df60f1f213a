import math
import random
from itertools import pairwise
from unittest import mock

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from msgspec.structs import replace

from sidecar.model import Kind
from sidecar.parsing.lines.block import Block
from sidecar.parsing.numbers import TO_SHAPE
from sidecar.parsing.progress import reader, shape_table, shapes
from sidecar.parsing.progress.formats import ProgressFormats
from sidecar.parsing.progress.reader import ProgressReader
from sidecar.parsing.progress.shapes import analyse_shape, shape_filter
from sidecar.rules.packs import load_rules
from sidecar.rules.schema import ProgressFormat
from tests.live import FIXTURES
from tests.replay import Replay, scan

RULES = load_rules().built_in_progress_rules
FORMATS = ProgressFormats(RULES)
STYLES = {
    "plain": "step {step} loss {loss} lr 1e-03 grad_norm {norm}\n",
    "two ranks": "[rank0]: step {step} loss {loss}\n[rank1]: step {step} loss 2.{step}\n",
    "ranks without a prefix": "step {step} loss {loss}\n" * 2,
    "a bar and a dict": "\r 1%|█ | {step}/9000 [00:01<00:09]\n{{'loss': {loss}, 'grad_norm': {norm}}}\n",
    "the loss twice": "Iteration {step}, loss = {loss}\n  Train net output #0: loss = {loss}\n",
    "epochs only": "Epoch {step}: loss {loss}, val_loss 9.5\n",
    "terms": "iter {step} loss 2.{step} loss_cls {loss}\n",
    "a table": "{step}   {loss}\n",
}
OTHER_LINES = {
    "chatter": "reward nan\n",
    "crash": "Segmentation fault (core dumped)\n",
    "overflow": "Gradient overflow. Skipping step, reducing loss scale to 1024\n",
    "evaluation": "Evaluating\nloss 7.5\n",
}


def steps(start, end, loss=None, norm="0.5", style="plain"):
    noise = random.Random(start)
    line = STYLES[style].format
    return "".join(line(step=n, loss=loss or f"{2 + noise.random():.4f}", norm=norm) for n in range(start, end))


def in_bulk(from_bytes=0):
    return mock.patch.multiple(reader, BULK_BLOCK_BYTES=from_bytes, BULK_AFTER_BYTES=0)


def line_by_line():
    return in_bulk(math.inf)


def read(text, formats=FORMATS):
    with in_bulk():
        return [found for _, found in ProgressReader("log", formats).read(Block("log", text.encode()))]


def all_values(readings, column, own):
    stretches = [() if r.earlier is None else getattr(r.earlier, column) for r in readings]
    return [value for stretch, r in zip(stretches, readings, strict=True) for value in (*stretch, own(r))]


def incidents(report, kind):
    return [incident for incident in report.incidents if incident.kind is kind]


@pytest.mark.parametrize("spelling", ["{:.4f}", "{:.3e}", "{:.2E}", "-{:.6f}", "{!r}", "{:,.1f}", "{:.0f}"])
def test_every_value_is_handed_on_though_few_lines_are_interpreted(spelling):
    losses = [spelling.format(3000 / (1 + n / 100)) for n in range(2000)]
    found = read("".join(f"é step {n} loss {loss} lr 2.5e-04\n" for n, loss in enumerate(losses)))
    assert len(found) < 200
    assert all_values(found, "steps", lambda r: r.step) == list(range(2000))
    assert all_values(found, "learning_rates", lambda r: r.learning_rate) == pytest.approx([2.5e-4] * 2000)
    expected = [float(loss.replace(",", "")) for loss in losses]
    assert all_values(found, "losses", lambda r: r.losses["loss"]) == pytest.approx(expected, rel=1e-12)


def test_one_spike_and_one_nan_deep_in_a_large_log_are_found_and_the_last_step_is_exact():
    log = steps(0, 20_000) + steps(20_000, 20_001, "98.5") + steps(20_001, 30_000) + steps(30_000, 30_001, "nan")
    report = scan(log + steps(30_001, 40_000) + "so much to say\n" * 50_000)
    assert [(i.kind, i.step, i.resolved) for i in report.incidents] == [
        (Kind.LOSS_SPIKE, 20_000, True),
        (Kind.NAN_LOSS, 30_000, True),
    ]
    assert report.progress.step == 39_999


def test_each_step_of_a_run_that_stays_nan_is_counted():
    (incident,) = incidents(scan(steps(0, 500) + steps(500, 20_000, "nan")), Kind.NAN_LOSS)
    assert (incident.step, incident.count, incident.details["last_finite_step"]) == (500, 19_500, 499)


def test_a_loss_scale_that_collapses_among_routine_overflows_is_reported_as_line_by_line():
    def overflows(*powers):
        return "".join(f"Gradient overflow. Skipping step, reducing loss scale to {2.0**power}\n" for power in powers)

    routine = "".join(steps(n, n + 200) + overflows(10, 9) for n in range(0, 2000, 200))
    log = routine + steps(2000, 2200) + overflows(*range(10, -15, -1)) + steps(2200, 2400) + overflows(5)
    with in_bulk():
        report = scan(log)
    with line_by_line():
        assert report == scan(log)
    assert "from 1024" in incidents(report, Kind.NAN_GRADIENT)[0].summary


def test_two_series_of_overflows_are_not_joined_by_leaving_out_a_routine_one_between_them():
    scales = [1] * 10 + [4, 0.5] + [1] * 10 + [8]
    log = steps(0, 300) + "".join(f"Gradient overflow. Skipping step, reducing loss scale to {s}\n" for s in scales)
    with in_bulk():
        assert not scan(log + steps(300, 400)).incidents


@pytest.mark.parametrize("steps_between, fails", [(1, True), (20, False)])
def test_overflows_at_the_lowest_scale_count_only_while_no_clean_steps_come_between(steps_between, fails):
    overflow = "Gradient overflow. Skipping step, reducing loss scale to 1\n"
    ends = [300 + n * steps_between for n in range(60)]
    log = steps(0, 300) + "".join(overflow + steps(*span) for span in pairwise(ends))
    with in_bulk():
        report = scan(log)
    with line_by_line():
        assert report == scan(log)
    assert bool(incidents(report, Kind.NAN_GRADIENT)) == fails


@pytest.mark.parametrize("mode", [in_bulk, line_by_line])
def test_lines_that_differ_only_in_their_decimals_are_analysed_once_and_each_value_is_exact(mode):
    chance = random.Random(1)
    rows = [[round(2 + chance.random(), chance.randint(1, 14)) for _ in range(4)] for _ in range(300)]
    line = "{{'étape': {}, 'loss': {}, 'grad_norm': {}, 'learning_rate': {}e-05, 'step': {n}}}\n"
    log = "".join(line.format(*row, n=100 + n) for n, row in enumerate(rows))
    with mode(), mock.patch.object(shapes, "layouts_of", wraps=shapes.layouts_of) as analyse:
        found = [one for _, one in ProgressReader("log", ProgressFormats(RULES)).read(Block("log", log.encode()))]
    assert analyse.call_count == 1
    assert all_values(found, "losses", lambda r: r.losses["loss"]) == [row[1] for row in rows]
    assert all_values(found, "grad_norms", lambda r: r.grad_norm) == [row[2] for row in rows]
    assert all_values(found, "steps", lambda r: r.step) == list(range(100, 400))


def test_a_log_with_more_shapes_than_are_remembered_has_the_same_report():
    chunks = [steps(n, n + 200) + f"saved {'x' * n}\n" for n in range(0, 1000, 200)] + [steps(1000, 1200, "nan")]
    with in_bulk(), mock.patch.object(shape_table, "MAX_TABLE_BYTES", 0):
        report = scan(*chunks)
    with line_by_line():
        assert report == scan(*chunks)
    assert report.root_cause.step == 1000


def test_a_live_flood_gives_its_last_step_at_once():
    replay = Replay()
    replay.print(steps(0, 20_000), end="")
    assert replay.report.progress.step == 19_999


def test_each_restart_of_the_step_is_interpreted_with_the_line_before_it():
    found = [reading.step for reading in read(steps(0, 900) + steps(850, 2000) + steps(0, 700))]
    assert [pair for pair in pairwise(found) if pair[1] < pair[0]] == [(899, 850), (1999, 0)]


def test_losses_whose_names_differ_only_in_digits_are_different_curves():
    found = read("".join(f"step {n} loss_1 0.5\nstep {n} loss_2 0.7\n" for n in range(900)))
    first = [reading for reading in found if "loss_1" in reading.losses]
    assert all_values(first, "losses", lambda r: r.losses["loss_1"]) == [0.5] * 900


def test_the_quick_filter_passes_every_known_line_that_says_anything():
    samples = [sample for rule in RULES for sample in rule.matches]
    lines = [*(FIXTURES / "progress/formats.txt").read_bytes().splitlines(), *map(str.encode, samples)]
    known = {line.translate(TO_SHAPE) for line in lines if not line.startswith(b"== ")}
    analysed = {data: analyse_shape(data, (), FORMATS) for data in known if not shape_filter(FORMATS)(data)}
    assert [data for data, shape in analysed.items() if shape.kind or shape.is_landmark or shape.may_be_row] == []
    assert not shape_filter(FORMATS)(b"0000-00-00 00:00:00 INFO fetched shard 0f0a in 0.0 s")


@pytest.mark.parametrize("tag", ["trial {}", "(train_model pid=41{})"])
def test_trials_that_take_turns_keep_their_own_values(tag):
    log = "".join(f"{tag.format(trial)} step {n} loss {trial}.5\n" for n in range(900) for trial in (1, 2))
    second = [reading for reading in read(log) if tag.format(2) in reading.text]
    assert all_values(second, "losses", lambda r: r.losses["loss"]) == [2.5] * 900


def test_a_users_format_has_each_of_its_lines_read():
    formats = ProgressFormats(RULES, [ProgressFormat(id="own", pattern=r"^@(?P<step>\d+) J=(?P<loss>\S+)$")])
    assert [r.step for r in read("".join(f"@{n} J=1.5\nhello\n" for n in range(500)), formats)] == list(range(500))


@pytest.mark.parametrize("path", sorted(FIXTURES.glob("recorded/*-n[ao]n*.log")), ids=lambda path: path.name)
def test_a_recorded_log_has_the_same_report_in_bulk(path):
    with in_bulk():
        report = scan(path.read_bytes())
    with line_by_line():
        assert report == scan(path.read_bytes())


def without_text_before_a_divergence(report):
    """In bulk, the last good reading may be quoted by its values, since its line was not kept."""

    def bare(incident):
        if not incident or incident.kind is not Kind.DIVERGENCE:
            return incident
        first, *rest = incident.evidence
        return replace(incident, evidence=(replace(first, text=""), *rest))

    return replace(report, incidents=tuple(map(bare, report.incidents)), root_cause=bare(report.root_cause))


@settings(max_examples=40)
@given(
    st.sampled_from(list(STYLES)),
    st.lists(
        st.tuples(
            st.sampled_from(["", "", "nan", "90.5", "0.0", "1e12", "nan norm", "restart", *OTHER_LINES]),
            st.sampled_from([1, 3, 30, 200]),
        ),
        max_size=6,
    ),
    st.lists(st.integers(0, 30_000), max_size=5),
)
def test_the_report_is_that_of_reading_each_line_wherever_the_log_is_cut(style, parts, cuts):
    log, step = "step   loss\n" + steps(0, 200, style=style), 200
    for kind, length in parts:
        if kind in OTHER_LINES:
            log += OTHER_LINES[kind] * min(length, 3)
            continue
        step = 0 if kind == "restart" else step
        loss, norm = (None, "nan") if kind == "nan norm" else (None if kind == "restart" else kind, "0.5")
        log += steps(step, step + length, loss, norm, style)
        step += length
    data = log.encode()
    with in_bulk(2000):
        report = scan(*(data[start:end] for start, end in pairwise([0, *sorted(cuts), len(data) + 30_000])))
    with line_by_line():
        assert without_text_before_a_divergence(report) == without_text_before_a_divergence(scan(data))
