import pytest

from sidecar.parsing.lines.splitter import LineSplitter
from sidecar.render.style import Style
from sidecar.render.verdict import notice, remark, verdict
from tests.replay import scan

FAILURE = (
    b"step 3 loss nan\nTraceback (most recent call last):\nRuntimeError: CUDA out of memory. Tried to allocate 2 GiB\n"
)
RELEASED = """\
sidecar: watching train; status and metrics at http://127.0.0.1:9400
sidecar: CRITICAL gpu_oom: CUDA out of memory.
sidecar: After a Segmentation fault, lower the batch size
sidecar: warning: the record cannot be written: No space left on device
sidecar: Stopping the job for gpu_oom: SIGTERM first, SIGKILL after 30 s.
sidecar: train FAILED: gpu_oom (exit code 1, step 3)
sidecar:   What happened  CUDA out of memory.
sidecar:   Evidence       stdout:3: step 3 loss nan
sidecar:                  stdout:4: Killed
"""


def cleaned(text, size):
    splitter, data = LineSplitter("log"), text.encode()
    blocks = [*(splitter.feed(data[at : at + size]) for at in range(0, len(data), size)), splitter.flush()]
    return b"".join(block.data for block in blocks if block).decode()


@pytest.mark.parametrize("size", [1, 50, 10_000])
@pytest.mark.parametrize("columns", [0, 60])
def test_all_that_we_write_is_removed_and_the_jobs_next_line_is_not(columns, size):
    report, style = scan(FAILURE), Style(columns=columns)
    ours = "".join(notice(incident, style) for incident in report.incidents) + remark("warning: a disk is full", style)
    ours += verdict(report, style, in_job_log=True, recorded=True)
    assert cleaned(f"{ours}  File x\n", size) == "\n" * ours.count("\n") + "  File x\n"


@pytest.mark.parametrize("prefix", ["", " 3: ", "[12:00:00] "])
def test_the_lines_of_the_first_release_are_removed_behind_any_prefix(prefix):
    log = "".join(prefix + line for line in RELEASED.splitlines(keepends=True))
    assert cleaned(log, 10_000).replace(prefix, "").strip() == ""


def test_a_notice_glued_to_a_bar_leaves_the_bar():
    assert cleaned("\r3/9 loss=0.5sidecar: warning slowdown: It is slow.\n", 99).strip() == "3/9 loss=0.5"


@pytest.mark.parametrize(
    "line",
    [
        "OSError: upload to the storage sidecar: No space left on device",
        "sidecar: No space left on device",
        "sidecar: step 5 loss nan",
        "sidecar: CRITICAL error: CUDA out of memory.",
        "the logging sidecar: warning: slow, loss nan",
        "RuntimeError: sidecar: upload FAILED",
        "sidecar: python9: command not found",
    ],
)
def test_the_jobs_own_text_stays(line):
    assert cleaned(f"{line}\n", 99) == f"{line}\n"


def test_an_indented_row_of_the_jobs_table_stays_after_a_notice():
    row = "         3/100   nan   0.5\n"
    assert cleaned(f"sidecar: warning slowdown: It is slow.\n{row}", 99) == f"\n{row}"
