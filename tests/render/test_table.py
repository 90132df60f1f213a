import pytest
from rich.cells import cell_len

from sidecar.cli.runs import _HEADINGS, _lines

ID, NAME = "20270115-080000-0123456789ab", "视觉模型/train.py --config configs/a-very-long-name.yaml --lr 0.1"
ROWS = [_HEADINGS, (ID, NAME, "exited", "failed", "nan_loss", "412", "nan", "1h 2m", "118 on 4 nodes", "~/work" * 9)]


@pytest.mark.parametrize("room", [None, 400])
def test_with_room_enough_nothing_is_cut(room):
    assert _lines(ROWS, room)[1].split("  ")[:2] == [ID, NAME]


def test_no_line_is_wider_than_the_terminal():
    assert all(cell_len(line) <= room for room in range(1, 250) for line in _lines(ROWS, room))


def test_a_narrow_terminal_keeps_the_verdict_the_end_of_the_id_and_what_sets_a_name_off():
    headings, row = _lines(ROWS, 80)
    assert headings.split()[:5] == ["ID", "NAME", "STATE", "STATUS", "CAUSE"]
    assert row.startswith("456789ab  视觉…") and "--lr 0.1  exited  failed  nan_loss" in row
