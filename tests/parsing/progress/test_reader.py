import random
import time
from itertools import pairwise

import pytest
from hypothesis import given
from hypothesis import strategies as st

from sidecar.model import Kind
from sidecar.observations import Reading
from sidecar.parsing.lines.block import Block
from sidecar.parsing.progress import reader
from sidecar.parsing.progress.formats import ProgressFormats
from sidecar.parsing.progress.reader import ProgressReader
from sidecar.rules.packs import load_rules
from sidecar.rules.schema import ProgressFormat
from tests.replay import Replay, scan

RULES = load_rules().built_in_progress_rules
FORMATS = ProgressFormats(RULES)
JUMBLE = [
    *["step", "Epoch", "loss", "lr", "val", "tensor(", "İ", "损失", "gpu_mem", "cls", "overflow!", "scale to"],
    *["nan", "-inf", "1", "1,000", "2.5", "1e999", "1.", "9" * 30, "3K", "4G"],
    *[" ", " ", ":", "=", "/", "[", "]", "|", ",", "\n", "%|█| ", "[00:01<"],
]


def steps(start, end, loss=None):
    noise = random.Random(start)
    return "".join(f"step {n} loss {loss or f'{2 + noise.random():.4f}'} lr 0.001\n" for n in range(start, end))


def read(text, patterns=(), stops=()):
    own = [ProgressFormat(id="own", pattern=pattern) for pattern in patterns]
    progress = ProgressReader("log", ProgressFormats(RULES, own) if own else FORMATS)
    return [found for _, found in progress.read(Block("log", text.encode()), stops)] + progress.flush()


def nan_steps(report):
    return [(i.step, i.resolved, i.details["last_finite_step"]) for i in report.incidents if i.kind is Kind.NAN_LOSS]


@pytest.fixture(scope="module")
def skimming():
    """Makes a log of some kilobytes a huge one."""
    with pytest.MonkeyPatch.context() as patch:
        for name, value in {"WHOLE_BYTES": 600, "WINDOW_BYTES": 200, "WINDOW_SPACING": 2, "CONTEXT_BYTES": 100}.items():
            patch.setattr(reader, name, value)
        patch.setattr(reader, "LASTING_READINGS", 20)
        yield


class TestWhole:
    def test_every_line_of_an_ordinary_log_is_read_with_its_number_and_rank(self):
        found = read("start\n" + "".join(f"[rank2]: step {n} loss 1.5\n" for n in range(3000)))
        assert [(r.line, r.step, r.rank) for r in found] == [(n + 2, n, 2) for n in range(3000)]

    def test_rate_and_gradient_norm_are_read(self):
        (reading,) = read("iter 5 | learning rate: 1.0E-04 | lm loss: 2.5 | loss scale: 4096.0 | grad norm: 1.25 |\n")
        assert (reading.learning_rate, reading.grad_norm, reading.losses) == (1e-4, 1.25, {"lm loss": 2.5})

    def test_the_number_of_epochs_is_remembered_until_an_epoch_exceeds_it(self):
        found = read("Epoch 3/10\nstep 5 loss 0.5\nEpoch 4 step 1 loss 0.4\nEpoch 11 step 1 loss 0.3\n")
        assert [reading.total_epochs for reading in found] == [10, 10, 10, None]

    def test_a_users_pattern_comes_before_the_built_in_reading(self):
        pattern = r"@(?P<step>\d+) of (?P<total_steps>\d+) J=(?P<policy_loss>\S+)(?: g=(?P<grad_norm>\S+))?"
        taught, usual = read("@7 of 9 J=-nan(ind) loss 3.0\nstep 8 loss 1.0\n", [pattern])
        assert (taught.step, taught.total_steps, str(taught.losses)) == (7, 9, "{'policy_loss': nan}")
        assert usual.losses == {"loss": 1.0}

    def test_a_pattern_that_would_backtrack_or_captures_words_does_no_harm(self):
        assert read("a" * 16000 + "!\nJ=high\n", [r"^(a+)+(?P<loss>\d)$", r"J=(?P<loss>\w+)"]) == []

    @pytest.mark.parametrize(
        "piece",
        [
            "loss ",
            "1",
            "1/",
            "1,",
            "[1]",
            " ",
            "━",
            "=",
            "|",
            "a.",
            "/a",
            "loss=1 ",
            "1G 1 ",
            "Epoch gpu_mem ",
            "%|",
            "is ",
            "1%|| 1/1 [00:00",
        ],
    )
    def test_a_hostile_line_costs_time_in_proportion_to_its_length(self, piece):
        def cost(length):
            line = "step 1/1 1G loss " + piece * (length // len(piece.encode())) + " nan\n"
            began = time.process_time()
            read(line)
            return time.process_time() - began

        assert min(cost(16000), cost(16000)) < 30 * cost(1600) + 0.01

    @given(st.lists(st.sampled_from(JUMBLE), max_size=60))
    def test_no_jumble_of_words_and_numbers_raises(self, pieces):
        report = scan("".join(pieces) + "\nstep 5 loss 0.5\n")
        assert {spot.code for spot in report.blind_spots} <= {"no_loss"}


class TestHuge:
    def test_few_lines_are_read_but_never_a_nan_or_the_last_step(self):
        log = steps(0, 150_000) + steps(150_000, 150_001, "nan") + steps(150_001, 200_000)
        assert len(read(log)) < 40_000
        report = scan(log)
        assert (nan_steps(report), report.progress.step) == ([(150_000, True, 149_999)], 199_999)

    def test_a_long_live_run_still_has_every_step_read(self):
        progress = ProgressReader("log", FORMATS, live=True)
        found = progress.read(Block("log", steps(0, 50).encode(), position=10**11))
        assert [reading.step for _, reading in found] == list(range(50))

    def test_a_live_flood_gives_its_last_step_at_once(self):
        replay = Replay()
        replay.print(steps(0, 60_000), end="")
        assert replay.report.progress.step == 59_999


@pytest.mark.usefixtures("skimming")
class TestSkimming:
    def test_a_run_that_stays_nan_is_only_sampled(self):
        log = steps(0, 500) + steps(500, 20_000, "nan")
        assert len(read(log)) < 500
        assert nan_steps(scan(log)) == [(500, False, 499)]

    def test_harmless_nans_cost_no_readings(self):
        assert len(read("".join(f"step {n} loss 1.5 reward nan\n" for n in range(20_000)))) < 500

    def test_a_nan_loss_is_found_among_nan_gradients(self):
        log = "".join(f"step {n} loss {'nan' if n == 4000 else 1.5} grad_norm inf\n" for n in range(5000))
        assert nan_steps(scan(log)) == [(4000, True, 3999)]

    def test_the_last_values_are_found_behind_much_chatter(self):
        progress = scan(steps(0, 900) + "Epoch 7/9\n" + steps(900, 2000, "0.25") + "so much to say\n" * 5000).progress
        assert (progress.step, progress.epoch, progress.loss) == (1999, 7, 0.25)

    def test_the_step_before_a_stop_is_read(self):
        before = steps(0, 1234)
        found = read(before + "Segmentation fault\n" + steps(1234, 3000), stops=[len(before)])
        assert 1233 in [reading.step for reading in found if isinstance(reading, Reading)]

    def test_a_taught_format_has_its_nan_found(self):
        log = "".join(f"@{n} J={'nan' if n == 4000 else 1.5}\n" for n in range(5000))
        assert 4000 in [reading.step for reading in read(log, [r"@(?P<step>\d+) J=(?P<loss>\S+)"])]

    @given(
        st.lists(st.tuples(st.sampled_from(["", "nan", "90.5", "chatter", "crash"]), st.integers(1, 150)), max_size=8),
        st.lists(st.integers(0, 20_000), max_size=12),
    )
    def test_the_report_does_not_depend_on_where_the_log_is_cut(self, stretches, cuts):
        log, step = steps(0, 50), 50
        for kind, length in stretches:
            other = {"chatter": "reward nan\n" * length, "crash": "Segmentation fault (core dumped)\n"}
            log += other.get(kind) or steps(step, step + length, kind)
            step += length
        edges = [0, *sorted(cuts), len(log) + 20_000]
        assert scan(*(log[start:end] for start, end in pairwise(edges))) == scan(log)
