import pytest

from sidecar.job.steps import StepTracker
from sidecar.model import Progress
from sidecar.observations import Reading
from sidecar.parsing.lines.splitter import LineSplitter
from sidecar.parsing.names import MAX_LOSS_NAMES
from sidecar.parsing.progress.formats import ProgressFormats
from sidecar.parsing.progress.reader import ProgressReader
from sidecar.rules.packs import load_rules
from tests.detectors.training import record

FORMATS = ProgressFormats(load_rules().built_in_progress_rules)


class Job:
    def __init__(self):
        self.tracker, self.now, self._readers = StepTracker(), 0.0, {}

    def feed(self, *readings):
        """The steps that each reading gained, or None where the job did not move."""
        return [self.tracker.resolve(reading, self.now).gained for reading in readings]

    def print(self, *lines, source="stdout"):
        splitter, reader = self._readers.setdefault(source, (LineSplitter(source), ProgressReader(source, FORMATS)))
        block = splitter.feed("".join(line + "\n" for line in lines).encode())
        return self.feed(*(reading for _, reading in reader.read(block)))

    @property
    def at(self):
        return self.tracker.progress.step, self.tracker.steps_total


@pytest.fixture
def job():
    return Job()


def bar(step, total, label=""):
    return f"{label}{100 * step // total}%|##  | {step}/{total} [00:01<00:01,  2.00it/s]"


def test_steps_that_restart_each_epoch_keep_adding_up(job):
    for epoch in (1, 2, 3):
        job.print(*(f"epoch {epoch} step {step}/25 loss 1.{step}" for step in (10, 20)))
    assert job.at == (20, 70)


def test_a_return_to_a_checkpoint_is_progress_and_the_total_never_goes_back(job):
    assert job.print("step 1000 loss 1.0", "step 900 loss 1.1", "step 901 loss 1.2") == [1000, 1, 1]
    assert job.at == (901, 1002)


def test_one_line_for_each_epoch_counts_all_its_steps(job):
    for epoch in (1, 2, 3):
        job.print(f"Epoch {epoch}/3", "200/200 - 19s - loss: nan")
    assert job.at == (200, 600)


@pytest.mark.parametrize(
    "lines", [("Epoch {n}", "train_loss 0.{n}", "aux_loss 0.{n}"), ("Epoch {n} loss 0.5",), ("loss: 0.{n}",)]
)
def test_without_steps_each_epoch_or_new_loss_is_one(job, lines):
    for n in range(1, 6):
        job.print(*(line.format(n=n) for line in lines))
    assert job.at == (None, 5)


def test_a_step_number_in_front_of_the_line_is_not_taken_for_a_rank(job):
    assert job.print("100: loss 0.5", "200: loss 0.4", "300: loss 0.3") == [1, 1, 1]


def test_a_redrawn_bar_and_chatter_are_not_progress(job):
    job.print(bar(5, 9))
    job.now = 60
    assert not any(advance is not None for advance in job.print(bar(5, 9), "waiting for step 6", "x = batch[1]"))
    assert job.tracker.last_progress_at == 0


def test_a_bar_that_has_only_been_drawn_is_not_progress(job):
    assert job.print(bar(0, 9)) == [None]


def test_a_nan_that_is_printed_again_without_a_step_is_a_new_step(job):
    assert job.print("loss: nan", "loss: nan") == [1, 1]


@pytest.mark.parametrize("label", ["Validation: ", "Downloading: ", "Map: ", ""])
def test_another_bar_is_a_sign_of_life_and_leaves_training_progress_alone(job, label):
    job.print("step 7/50 loss 1.0")
    assert job.print(bar(300, 900, label), bar(300, 900, label), bar(600, 900, label), source="stderr") == [0, None, 0]
    assert job.at == (7, 7)


def test_a_bar_on_one_stream_counts_the_steps_of_the_losses_on_another(job):
    job.print(bar(10, 45), source="stderr")
    assert job.print("{'loss': 1.5, 'epoch': 0.2}") == [0]
    job.print(bar(60, 60), bar(11, 45), source="stderr")
    assert (job.at, job.tracker.progress.loss, job.tracker.progress.epoch) == ((11, 11), 1.5, 0.2)


def test_training_takes_over_from_a_preparatory_bar(job):
    job.print(bar(5000, 5000), source="stderr")
    assert job.print("step 1 loss 1.0", "step 2 loss 0.9") == [1, 1]
    assert job.tracker.progress.step == 2


def test_the_inner_of_two_bars_counts_the_steps(job):
    for epoch in range(3):
        job.print(bar(epoch, 3), *(bar(step, 10).replace("]", f", loss=1.{step}]") for step in range(1, 11)))
    job.print(bar(3, 3))
    assert job.at == (10, 30)


@pytest.mark.parametrize("prefix", ["[rank{}]: ", ""])
def test_ranks_that_print_the_same_steps_count_once(job, prefix):
    for step, rank in [(11, 0), (11, 1), (12, 0), (13, 0), (12, 1), (13, 1)]:
        job.print(f"{prefix.format(rank)}step {step} loss 1.{rank}")
        assert job.at[0] == job.at[1] >= step
    assert job.at == (13, 13)


def test_the_same_step_in_the_log_and_two_files_is_one_step(job):
    for step in range(1, 6):
        job.print(f"step {step} loss 1.{step}")
        assert job.feed(record(step), record(step, source="events")) == [None, None]
    assert job.at == (5, 5)


def test_a_lagging_file_moves_nothing_backwards(job):
    job.print("epoch 2 step 50 loss 0.5")
    for job.now in (10, 20, 30):
        assert job.feed(record(int(job.now), 9.0, epoch=0)) == [None]
    assert job.tracker.progress == Progress(step=50, epoch=2, loss=0.5, losses={"loss": 0.5})


def test_a_file_that_is_ahead_of_a_buffered_log_leads(job):
    job.print("step 10/90 loss 0.5")
    assert job.feed(record(40, 0.25)) == [30]
    assert job.print("step 20/90 loss 0.4") == [None]
    assert (job.at, job.tracker.progress.loss, job.tracker.progress.total_steps) == ((40, 40), 0.25, 90)


def test_a_lagging_file_gives_the_loss_that_the_log_lacks(job):
    job.print(bar(30, 45, "Epoch 0: "))
    job.feed(record(24, 0.25))
    assert (job.at, job.tracker.progress.loss) == ((30, 30), 0.25)


def test_a_files_running_count_does_not_replace_the_step_within_the_epoch(job):
    job.print("epoch 1 step 100/100 loss 0.6", "epoch 2 step 10/100 loss 0.5")
    job.feed(record(115))
    assert job.at == (10, 115)


def test_a_new_log_that_counts_from_further_back_takes_over_from_a_silent_one(job):
    job.print("step 5000 loss 1.0", source="first.log")
    for job.now in range(1, 10):
        last = job.print(f"step {job.now} loss 1.{job.now}", source="second.log")
    assert last == [1] and job.at[0] == 9 and job.at[1] > 5000


def test_an_epochs_mean_and_terms_on_their_own_lines_do_not_displace_the_loss(job):
    job.print("step 5 loss 0.5", "cls_loss: 0.1", "average loss: 0.9")
    assert (job.tracker.progress.loss, job.tracker.progress.losses) == (0.5, {"loss": 0.5, "cls_loss": 0.1})


def test_loss_names_are_capped(job):
    job.print(*(f"step {n} loss_{n}=0.5" for n in range(500)))
    assert len(job.tracker.progress.losses) == MAX_LOSS_NAMES and job.tracker.progress.loss == 0.5


def test_a_restarted_monitor_carries_on_counting(job):
    job.tracker.restore(Progress(step=10, total_steps=100, epoch=3, loss=0.5, losses={"loss": 0.5}), 210)
    assert job.feed(record(200, 9.0)) == [None]
    assert job.print("epoch 3 step 12/100 loss 0.4") == [2]
    assert (job.at, job.tracker.progress.loss) == ((12, 212), 0.4)


def test_a_validation_record_is_a_sign_of_life_unless_it_is_old(job):
    job.print("step 50 loss 0.5")
    old, new = (Reading(source="events", from_file=True, training=False, step=step) for step in (20, 50))
    assert job.feed(old, new) == [None, 0]


def test_a_bar_that_is_described_after_it_was_drawn_still_counts_the_steps(job):
    job.print(bar(0, 310), bar(40, 310, "Fold 1: "), bar(20, 52, "Fold 1: "))
    assert job.at == (40, 40)


def test_a_finished_preparatory_bar_does_not_lend_its_total(job):
    job.print(bar(5000, 5000), "step 10 loss 1.0")
    assert (job.tracker.progress.step, job.tracker.progress.total_steps) == (10, None)
