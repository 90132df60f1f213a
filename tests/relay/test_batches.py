import pytest

from sidecar.relay.batches import DUE_SECONDS, Batch


def waits(batch, lines, pace=0.1):
    """How long each line waits, if the batch is sent when the copier would send it."""
    waited, waiting = [], []

    def send(now):
        waited.extend(now - came_at for came_at in waiting)
        waiting.clear()
        batch.note_sent(now)

    for number, line in enumerate(lines):
        if waiting and number * pace > batch.due_at:
            send(batch.due_at)
        waiting.append(number * pace)
        if not batch.keeps(line.encode(), number * pace):
            send(number * pace)
    send(batch.due_at)
    return waited


def steps(count):
    return [f"\r{step}%|{'█' * (step % 9)} | {step}/900 [loss={1 / step:.4f}]" for step in range(1, count + 1)]


def calm():
    batch = Batch()
    batch.set_calm(True)
    return batch


def test_only_in_a_calm_run_do_lines_that_differ_in_their_numbers_wait_a_second_period():
    assert max(waits(Batch(), steps(200))) <= DUE_SECONDS < max(waits(calm(), steps(200))) <= 2 * DUE_SECONDS


@pytest.mark.parametrize("before", range(100, 116))
def test_a_new_kind_of_line_and_those_just_after_it_wait_one_period_at_most(before):
    waited = waits(calm(), steps(before) + [f"step {step} loss nan\n" for step in range(20)])
    assert max(waited[before:]) <= DUE_SECONDS


@pytest.mark.parametrize("pace", [0.9, 1, 1.5, 30])
def test_slow_steps_go_at_once_so_that_their_times_are_true(pace):
    assert set(waits(calm(), steps(50), pace)) == {0}
