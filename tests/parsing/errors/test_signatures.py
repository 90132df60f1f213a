import pytest
from hypothesis import given
from hypothesis import strategies as st

from sidecar.model import Kind
from sidecar.parsing.errors.choice import is_searched_for
from sidecar.parsing.errors.reader import FailureReader
from sidecar.parsing.errors.signatures import Signatures
from sidecar.parsing.lines.block import Block
from sidecar.rules.packs import load_rules
from tests.replay import scan, signatures

BCE = "Loss.cu:111: block: [%d,0,0], thread: [%d,0,0] Assertion `input_val >= zero && input_val <= one` failed."
INDEX = "Indexing.cu:1146: block: [%d,0,0], thread: [%d,0,0] Assertion `srcIndex < srcSelectDimSize` failed."


def in_chunks(text, size):
    data = text.encode()
    return [data[start : start + size] for start in range(0, len(data), size)]


def test_compiled_rules_are_restored_from_their_cache():
    restored = Signatures(load_rules(), signatures().serialized())
    assert restored.from_cache
    assert (
        restored.prefilter.candidates(b"fine\nKilled\n") == signatures().prefilter.candidates(b"fine\nKilled\n") != {}
    )


def test_a_damaged_or_stale_cache_is_compiled_again(tmp_path):
    cached = signatures().serialized()
    (tmp_path / "mine.toml").write_text('silence = ["shell.killed"]')
    assert not Signatures(load_rules([tmp_path]), cached).from_cache
    for damaged in (b"", cached[:-9], cached[:5000] + b"?" + cached[5001:]):
        assert not Signatures(load_rules(), damaged).from_cache


def test_a_flood_is_one_incident_with_an_exact_count():
    report = scan(*in_chunks("".join(BCE % divmod(i, 64) + "\n" for i in range(50_000)), 65_536))
    assert [(incident.kind, incident.count) for incident in report.incidents] == [(Kind.DEVICE_ASSERT, 50_000)]


@given(st.lists(st.sampled_from(["bce", "index", "glued", "bar", "other"]), max_size=60), st.integers(50, 3000))
def test_glued_and_interleaved_assertions_are_counted_wherever_chunks_are_cut(kinds, size):
    forms = {
        "bce": BCE,
        "index": f"[rank3]: {INDEX}",
        "glued": BCE + BCE % (1, 2),
        "bar": f" 4%%|▍ | 4/99 [00:01<00:09, 9.0it/s]{BCE}",
        "other": "saving part %d of %d",
    }
    text = "".join(forms[kind] % divmod(i, 7) + "\n" for i, kind in enumerate(["bce", *kinds]))
    assert scan(*in_chunks(text, size)).root_cause.count == text.count("Assertion")


def test_an_error_amid_a_flood_is_not_missed():
    flood = "".join(BCE % (i, i) + "\n" for i in range(2000))
    report = scan(*in_chunks(f"{flood}{BCE % (1, 1)}CUDA error: uncorrectable ECC error encountered\n{flood}", 4096))
    assert report.root_cause.kind is Kind.GPU_HARDWARE
    assert report.root_cause.evidence[0].line == 2001


def test_a_flood_pasted_as_one_overlong_line_is_counted_exactly():
    assert scan(" ".join(BCE % (i, i) for i in range(1500)).replace("`", "")).root_cause.count == 1500


def test_without_the_kernels_own_message_the_count_is_one():
    assert scan("RuntimeError: CUDA error: device-side assert triggered\n" * 3).root_cause.count == 1


def test_a_long_message_keeps_its_rank_and_frame():
    cause = scan(
        "[rank7]: Traceback (most recent call last):\n"
        '[rank7]:   File "sft.py", line 10, in <module>\n'
        f"[rank7]: torch.OutOfMemoryError: CUDA out of memory. {'See the documentation. ' * 30}\n"
    ).root_cause
    assert (cause.rank, cause.details["frame"]) == (7, "sft.py:10 in <module>")


def test_interleaved_ranks_keep_their_own_tracebacks():
    report = scan(
        "[rank0]: Traceback (most recent call last):\n"
        "[rank1]: Traceback (most recent call last):\n"
        '[rank1]:   File "model.py", line 5, in forward\n'
        '[rank0]:   File "train.py", line 9, in step\n'
        '[rank1]:   File "/env/site-packages/torch/nn.py", line 1, in linear\n'
        "[rank0]: RuntimeError: Connection closed by peer [127.0.0.1]:4301\n"
        "[rank1]: KeyError: 'labels'\n"
    )
    cause = report.root_cause
    assert (cause.summary, cause.rank) == ("The job raised KeyError: 'labels'. At model.py:5 in forward.", 1)
    assert [(i.rank, i.caused_by) for i in report.incidents if i.id != cause.id] == [(0, cause.id)]


def test_a_workers_exception_and_frame_are_shown_through_the_loaders_wrapper():
    report = scan(
        'Traceback (most recent call last):\n  File "train.py", line 9, in <module>\n    next(loader)\n'
        "OSError: Caught OSError in DataLoader worker process 2.\nOriginal Traceback (most recent call last):\n"
        '  File "/proj/data.py", line 30, in __getitem__\n    load(path)\nOSError: image file is truncated\n'
    )
    assert [incident.summary for incident in report.incidents] == [
        "A loader worker (2) raised an exception: OSError: image file is truncated. At data.py:30 in __getitem__."
    ]


def test_a_traceback_that_the_log_ends_in_is_reported():
    cause = scan('Traceback (most recent call last):\n  File "train.py", line 9, in <module>\n').root_cause
    assert (cause.kind, cause.details["frame"]) == (Kind.EXCEPTION, "train.py:9 in <module>")


@pytest.mark.parametrize(
    ("trace", "frame"),
    [
        (
            "Fatal Python error: Segmentation fault\n\nThread 0x01 (most recent call first):\n"
            '  File "log.py", line 3 in write\n\nCurrent thread 0x02 (most recent call first):\n'
            '  File "/usr/lib/python3.11/ctypes/__init__.py", line 519 in string_at\n'
            '  File "raster.py", line 41 in draw\n  File "train.py", line 9 in <module>\n\n'
            'Thread 0x03 (most recent call first):\n  File "other.py", line 1 in wait\n',
            "raster.py:41 in draw",
        ),
        (
            "*** SIGSEGV (@0x0) received by PID 1 (TID 0x7f) from PID 0; stack trace: ***\n"
            "    @     0x7f3aed84e91e (unknown)\n    @     0x7f3a6471fde4 caffe::Blob<>::Reshape()\n"
            "    @     0x7f3a6da79a87 main\n",
            "caffe::Blob<>::Reshape",
        ),
        (
            "C++ Traceback (most recent call last):\n0   paddle::Run(int)\n1   paddle::YoloKernel<float>::Compute()\n"
            "2   paddle::framework::SignalHandle(char const*, int)\n\n"
            "FatalError: `Segmentation fault` is detected by the operating system.\n",
            "paddle::YoloKernel<float>::Compute",
        ),
    ],
)
def test_a_crash_is_one_incident_with_its_faulting_frame_and_last_step(trace, frame):
    (crash,) = scan(f"step 19 loss 0.5\n{trace}Segmentation fault (core dumped)\n").incidents
    assert (crash.kind, crash.details["frame"], crash.step, crash.count) == (Kind.SEGFAULT, frame, 19, 1)


@pytest.mark.parametrize("explain", [False, True])
def test_a_line_that_a_benign_rule_sets_aside_is_explained_only_on_request(explain):
    rule = next(r for r in load_rules().rules if r.role == "benign" and r.means == "nothing" and is_searched_for(r))
    reader = FailureReader(signatures(), "log", mask=str, explain=explain)
    found = [(seen.rule, seen.line) for _, seen in reader.read(Block("log", f"{rule.matches[0]}\n".encode()))]
    assert found == ([(rule.id, 1)] if explain else [])
