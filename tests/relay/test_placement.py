import pytest
from hypothesis import given
from hypothesis import strategies as st

from sidecar.relay import placement
from sidecar.relay.placement import Placement

NOTICE = b"NOTICE\n"
RICH_FRAME = b"\r\x1b[2K\x1b[1A\x1b[2K\x1b[1A\x1b[2Ktrain\nvalidate\ntest"
NESTED_TQDM = b"\router\n\rinner\x1b[A"


def shown_for(place, data):
    return b"".join(place.output(data))


def waiting_after(output, *, terminal):
    place = Placement(terminal=terminal)
    assert shown_for(place, output) == output
    place.add(NOTICE, now=0)
    return place


@pytest.mark.parametrize("output", [b"", b"a line\n", b"a line\r\n"])
@pytest.mark.parametrize("terminal", [False, True])
def test_between_lines_a_notice_is_shown_at_once(output, terminal):
    assert waiting_after(output, terminal=terminal).overdue(0) == NOTICE


def test_on_a_terminal_a_line_with_nothing_to_see_is_empty():
    assert waiting_after(b"done\n\x1b[0m\x1b[?25h\r", terminal=True).overdue(0) == NOTICE


@pytest.mark.parametrize("ending", [b"\n", b"\r\n"])
def test_in_a_line_it_waits_for_the_end(ending):
    place = waiting_after(b"step 1 ", terminal=False)
    assert place.overdue(5) == b"" and shown_for(place, b"loss") == b"loss"
    assert shown_for(place, b" 0.5" + ending + b"step 2") == b" 0.5" + ending + NOTICE + b"step 2"


@pytest.mark.parametrize("terminal", [False, True])
def test_in_a_bar_it_goes_between_two_drawings(terminal):
    assert shown_for(waiting_after(b"\r 1", terminal=terminal), b"0%\r 20%") == b"0%\n" + NOTICE + b"\r 20%"


def test_a_stuck_line_in_a_file_is_ended_and_nothing_is_repeated():
    place = waiting_after(b"loading", terminal=False)
    assert place.due_at() == placement.FILE_PATIENCE_SECONDS
    assert place.overdue(place.due_at()) == b"\n" + NOTICE and place.due_at() is None


@pytest.mark.parametrize(
    ("output", "drawing"),
    [(b"\r10%\r\x1b[2K\x1b[32m20%\x1b[0m\a", b"\x1b[32m20%\x1b[0m"), (b"10%\r20%\r", b"20%\r")],
)
def test_a_stuck_bar_on_a_terminal_is_drawn_again_below(output, drawing):
    place = waiting_after(output, terminal=True)
    assert place.overdue(placement.BAR_PATIENCE_SECONDS) == b"\n" + NOTICE + drawing


def test_a_display_of_several_rows_is_not_cut_and_gets_room_to_climb():
    place = waiting_after(RICH_FRAME[:-10], terminal=True)
    shown = shown_for(place, RICH_FRAME[-10:] + RICH_FRAME)
    assert shown == RICH_FRAME[-10:] + b"\n\x1b[J" + NOTICE + b"\n\n" + RICH_FRAME


def test_bars_below_the_cursor_are_cleared_for_the_notice():
    assert waiting_after(NESTED_TQDM, terminal=True).overdue(1).startswith(b"\n\x1b[J" + NOTICE)


def test_a_display_that_has_scrolled_away_is_forgotten():
    assert waiting_after(RICH_FRAME + b"\nline" * 9 + b"\n", terminal=True).overdue(0) == NOTICE


def test_once_the_job_has_ended_nothing_waits_and_nothing_is_redrawn():
    place = waiting_after(b"\r50%", terminal=True)
    place.end_of_job()
    assert place.overdue(0) == b"\n" + NOTICE


def test_waiting_notices_are_capped():
    place = waiting_after(b"stuck", terminal=False)
    for _ in range(1000):
        place.add(b"x" * 999 + b"\n", now=0)
    assert len(place.overdue(60)) < placement.MAX_WAITING_BYTES + 2000


@given(st.lists(st.none() | st.text("ab\r\n", min_size=1).map(str.encode)), st.booleans())
def test_the_jobs_text_stays_in_order_and_every_notice_starts_a_line(steps, terminal):
    place, shown = Placement(terminal=terminal), b""
    for step in steps:
        shown += shown_for(place, step) if step else place.add(NOTICE, now=0) or place.overdue(0)
    place.end_of_job()
    *before_notices, _ = pieces = (shown + place.overdue(0)).split(NOTICE)
    assert len(before_notices) == steps.count(None)
    assert all(piece.rstrip(b"\r")[-1:] in (b"", b"\n") for piece in before_notices)
    assert b"".join(pieces).replace(b"\n", b"") == b"".join(filter(None, steps)).replace(b"\n", b"")
