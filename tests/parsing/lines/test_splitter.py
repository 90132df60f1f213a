import json
from itertools import pairwise

import pytest
from hypothesis import given
from hypothesis import strategies as st

from sidecar.parsing.lines.splitter import MAX_LINE_BYTES, LineSplitter

STAMP = "2026-01-05T10:00:00.123456789Z"


def split(*chunks):
    """Each line with its number and position."""
    splitter, lines = LineSplitter("log"), []
    for block in filter(None, [*map(splitter.feed, chunks), splitter.flush()]):
        offset = 0
        for line in block.data.split(b"\n")[:-1]:
            lines.append((line.decode(), block.line_number(offset), block.position + offset))
            offset += len(line) + 1
    return lines


def texts(*chunks):
    return [text for text, _, _ in split(*chunks)]


@pytest.mark.parametrize(
    ("data", "expected"),
    [
        (b"a\r\nb\r\r\nc", ["a", "b", "c"]),
        (b"1%\r2%\r3%\n", ["1%", "2%", "3%"]),
        (b"\x1b[31mred\x1b[0m \x1b]0;title\x07plain\x1b(B\n", ["red plain"]),
        (b"one\x1b[2K\x1b[1Gtwo\n", ["one", "two"]),
        (b"lo\0\0ss\n", ["loss"]),
        (b"loss 0.5\b\b\bnan\n", ["loss nan"]),
        (b"1/9 - loss: nan" + b"\b" * 15 + b"2/9 - loss: 0.5\n", ["1/9 - loss: nan", "2/9 - loss: 0.5"]),
        (b"\xe9loss \xff\n", ["\ufffdloss \ufffd"]),
        (b"\xb6\xff\n" + "已杀死\n".encode(), ["\ufffd\ufffd", "已杀死"]),
        (b"a", ["a"]),
        ("é\r\nb".encode("utf-16"), ["é", "b"]),
        (b"\xfe\xff" + "é\n".encode("utf-16-be"), ["é"]),
        ("a\n".encode("utf-8-sig"), ["a"]),
    ],
)
def test_lines_come_out_as_a_reader_would_see_them(data, expected):
    assert texts(data) == expected


@pytest.mark.parametrize(
    "log",
    [
        f"{STAMP} Traceback\n{STAMP}   File x\n",
        f"[pod/train-0/main] {STAMP} Traceback\n[pod/train-0/main]   File x\n",
        f"{STAMP} stderr P Trace\n{STAMP} stderr F back\n{STAMP} stdout F   File x",
        "".join(json.dumps({"log": text, "time": STAMP}) + "\n" for text in ("Trace", "back\n", "  File x\n")),
    ],
)
def test_a_collectors_wrapping_comes_off_and_its_partial_lines_are_joined(log):
    assert texts(b"$ the command\n", log.encode()) == ["$ the command", "Traceback", "  File x"]


def test_redraws_share_a_line_number():
    assert [number for _, number, _ in split(b"a\nb\rc\r", b"\nd\n")] == [1, 2, 2, 3]


def test_a_line_that_never_ends_is_cut_between_words_and_nothing_is_lost():
    lines = texts(*[b"loss=0.25 " * 1000] * 10)
    assert max(map(len, lines)) <= MAX_LINE_BYTES
    assert all(line.endswith("0.25 ") for line in lines)
    assert "".join(lines) == "loss=0.25 " * 10_000


def test_an_overlong_line_is_not_cut_inside_a_character():
    assert "".join(texts(("a" + "段" * 20_000).encode())) == "a" + "段" * 20_000


def test_only_a_progress_bar_is_read_before_its_end():
    bar, sentence = LineSplitter("log"), LineSplitter("log")
    bar.feed(b"\r 5/9 loss=nan")
    sentence.feed(b"step 1")
    assert bar.flush_redraw().data == b" 5/9 loss=nan\n"
    assert sentence.flush_redraw() is None


PIECES = [b"\r", b"\n", b"\r\n", b"\b", b"\b" * 9, b"\0", b"\x1b[0m", b"\x1b[G", b"loss ", "段█".encode(), b"\xb6\xce"]
PIECES += [b"x" * 9000, f"{STAMP} ".encode(), f"{STAMP} stdout P ".encode(), b'{"log":"a\\n"}\n', b"\xff\xfe"]
PIECES += [b"sidecar: CRITICAL hang: a\n", b"sidecar: Look.\n", b"sidecar: a FAILED", b" " * 9]


@given(st.lists(st.sampled_from(PIECES), max_size=30).map(b"".join), st.data())
def test_cuts_change_neither_lines_nor_their_numbers(log, data):
    cuts = [0, *sorted(data.draw(st.lists(st.integers(0, len(log)), max_size=12))), len(log)]
    assert split(*(log[start:end] for start, end in pairwise(cuts))) == split(log)
