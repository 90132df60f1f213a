import time

import pytest
from hypothesis import given
from hypothesis import strategies as st

from sidecar.parsing.lines.block import Block
from sidecar.parsing.progress.formats import ProgressFormats
from sidecar.parsing.progress.reader import ProgressReader
from sidecar.rules.packs import load_rules
from sidecar.rules.schema import ProgressFormat
from tests.replay import scan

RULES = load_rules().built_in_progress_rules
FORMATS = ProgressFormats(RULES)
JUMBLE = [
    *["step", "Epoch", "loss", "lr", "val", "tensor(", "İ", "损失", "gpu_mem", "cls", "overflow!", "scale to"],
    *["nan", "-inf", "1", "1,000", "2.5", "1e999", "1.", "9" * 30, "3K", "4G"],
    *[" ", " ", ":", "=", "/", "[", "]", "|", ",", "\n", "%|█| ", "[00:01<"],
]


def read(text, patterns=(), stops=()):
    own = [ProgressFormat(id="own", pattern=pattern) for pattern in patterns]
    progress = ProgressReader("log", ProgressFormats(RULES, own) if own else FORMATS)
    return [found for _, found in progress.read(Block("log", text.encode()), stops)]


class TestWhole:
    def test_every_line_of_an_ordinary_log_is_read_with_its_number_and_rank(self):
        found = read("start\n" + "".join(f"[rank2]: step {n} loss 1.5\n" for n in range(3000)))
        assert [(r.line, r.step, r.rank) for r in found] == [(n + 2, n, 2) for n in range(3000)]

    def test_rate_and_gradient_norm_are_read(self):
        (reading,) = read("iter 5 | learning rate: 1.0E-04 | lm loss: 2.5 | loss scale: 4096.0 | grad norm: 1.25 |\n")
        assert (reading.learning_rate, reading.grad_norm, reading.losses) == (1e-4, 1.25, {"lm loss": 2.5})

    @pytest.mark.parametrize(
        "text",
        [
            "Epoch 3 trained with loss: 0.5\nEpoch 3 evaluated with loss: 0.7\n",
            "Epoch 3 Loss on the training set: 0.5\nEpoch 3 Loss on validation data: 0.7\n",
            "Epoch 3 loss on train: 0.5, loss on test: 0.7, best loss on train: 0.1\n",
            "Epoch 3 | train_loss/val_loss: 0.5/0.7\n",
            "Epoch 3: train loss and acc: 0.5 0.7\n",
        ],
    )
    def test_the_training_loss_is_told_from_the_figure_beside_it(self, text):
        assert [loss for found in read(text) if found.training for loss in found.losses.values()] == [0.5]

    @pytest.mark.parametrize(
        "after",
        ["Time for one epoch: 129.5 secs\n", "> working on iteration: 0\n> working on iteration: 30\n"],
    )
    def test_a_duration_or_a_count_in_a_sentence_is_not_where_training_stands(self, after):
        progress = scan("Epoch 3 step 40 loss 0.6\nEpoch 3 step 50 loss 0.5\n" + after).progress
        assert (progress.epoch, progress.step) == (3, 50)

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
