import json
import os
import pickle
import shutil
import struct
import subprocess
import sys
import tracemalloc
import zipfile

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from sidecar.parsing.checkpoints import floats, pickles
from sidecar.sources.checkpoints.check import check
from sidecar.sources.checkpoints.layout import read_whole_folder, single_file
from sidecar.sources.checkpoints.saved import checkpoints_under, may_be_checkpoint
from tests.checkpoints import NAN, save
from tests.live import JOBS


@pytest.fixture(scope="module")
def written(tmp_path_factory):
    folder = tmp_path_factory.mktemp("written")
    subprocess.run([sys.executable, JOBS / "checkpoint_writers.py"], cwd=folder, check=True, capture_output=True)
    return folder


def results_in(folder):
    found, _ = checkpoints_under(str(folder), may_be_checkpoint)
    return {os.path.basename(stored.path): check(stored) for stored in found}


def result_for(path, data=None):
    if data is not None:
        path.write_bytes(data)
    return check(single_file(str(path)))


def test_what_the_real_writers_save(written, monkeypatch):
    monkeypatch.chdir(written)
    results = results_in(written)
    assert {name: result.state for name, result in results.items()} == {
        name: name.partition("-")[0] for name in os.listdir(written)
    }
    assert not (written / "sprung").exists()
    assert results["ruined-torch.bfloat16.pt"].reason == "The tensor model.score.weight holds NaN."
    assert results["ruined-module.pt"].nan_tensor == "weight"
    assert results["ruined-moments.ckpt"].nan_tensor == "optimizer.state.0.exp_avg"
    assert "model-00002-of-00002" in results["ruined-sharded"].reason
    assert "not a weight" in results["good-best.pt"].reason
    steps = {"torch.float32.pt": 7, "plain.npz": 4, "torch_save": 12, "with-numpy.pt": None, "moments.ckpt": None}
    assert {name: results[f"good-{name}"].step for name in steps} == steps
    assert results["good-best.pt"].epoch == 3


def test_a_file_cut_anywhere_is_incomplete(written, tmp_path):
    for path in filter(os.path.isfile, written.glob("good-*")):
        whole = path.read_bytes()
        for size in (0, 3, 20, 70, len(whole) // 2, len(whole) - 1):
            assert result_for(tmp_path / path.name, whole[:size]).state == "incomplete", (path.name, size)


@pytest.mark.parametrize(
    ("folder", "name"),
    [("torch_save", ".metadata"), ("torch_save", "__0_0.distcp"), ("sharded", "model-00001-of-00002.safetensors")],
)
def test_a_folder_with_a_file_cut_or_missing_is_incomplete(written, tmp_path, folder, name):
    copy = shutil.copytree(written / f"good-{folder}", tmp_path / "copy")
    os.truncate(copy / name, (copy / name).stat().st_size - 9)
    assert check(read_whole_folder(str(copy))).state == "incomplete"
    (copy / name).unlink()
    assert check(read_whole_folder(str(copy))).state != "good"


def test_a_distributed_checkpoint_whose_metadata_is_too_large_to_read(written, monkeypatch):
    monkeypatch.setattr(pickles, "MAX_OPERATIONS", 200)
    good, ruined = (check(read_whole_folder(str(written / f"{state}-torch_save"))) for state in ("good", "ruined"))
    assert good.reason == "No NaN in its 2 tensors." and ruined.nan_tensor.startswith("at byte ")


@pytest.mark.parametrize("compression", [zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED])
def test_zip64_and_repacked_archives(written, tmp_path, monkeypatch, compression):
    monkeypatch.setattr(zipfile, "ZIP64_LIMIT", 1)
    for state in ("good", "ruined"):
        with (
            zipfile.ZipFile(written / f"{state}-torch.float16.pt") as original,
            zipfile.ZipFile(tmp_path / "a.pt", "w", compression) as repacked,
        ):
            for name in original.namelist():
                repacked.writestr(name, original.read(name))
        assert result_for(tmp_path / "a.pt").state == state


@settings(max_examples=200)
@given(st.data())
def test_a_damaged_file_gets_a_clear_result(written, tmp_path, data):
    original = data.draw(st.sampled_from(sorted(p for p in written.rglob("*") if p.is_file() and "good" in str(p))))
    damaged = bytearray(original.read_bytes())
    for _ in range(data.draw(st.integers(1, 4))):
        start = data.draw(st.integers(0, min(len(damaged), 900)) | st.integers(0, len(damaged)))
        patch = data.draw(st.binary(min_size=1, max_size=8) | st.just(b"\xff" * 8))
        damaged[start : start + data.draw(st.sampled_from([len(patch), 0, 30]))] = patch
    folder = tmp_path / "copy"
    shutil.rmtree(folder, ignore_errors=True)
    shutil.copytree(original.parent, folder) if original.parent != written else folder.mkdir()
    (folder / original.name).write_bytes(damaged)
    result = check(read_whole_folder(str(folder)))
    assert result.state in ("good", "ruined", "incomplete", "unverified")
    assert result.reason.endswith(".") and len(result.reason) < 400


@given(st.binary(max_size=60))
def test_any_pickle_gets_a_result(tmp_path, operations):
    assert result_for(tmp_path / "a.pkl", b"\x80\x04" + operations + b".").state in ("incomplete", "unverified")


HOSTILE = {
    "a key that takes for ever to hash": b"\x80\x04})" + b"2\x86" * 200 + b"Ns.",
    "a list inside itself": b"\x80\x04]2a.",
    "lists nested very deep": b"\x80\x04" + b"]" * 5000 + b"a" * 4999 + b".",
    "a huge memo index": b"\x80\x04Nr\xff\xff\xff\x7f.",
    "huge bytes": b"\x80\x04\x8e" + b"\xff" * 8 + b".",
    "endless objects": b"\x80\x04" + b"}" * 100_000 + b".",
    "a huge header": struct.pack("<Q", 2**31) + b"{" + b" " * 100,
    "a header nested very deep": struct.pack("<Q", 9005) + b'{"a":' + b"[" * 9000,
}


@pytest.mark.parametrize("name", HOSTILE)
def test_a_hostile_file(tmp_path, monkeypatch, name):
    monkeypatch.setattr(pickles, "MAX_HELD_BYTES", 1 << 20)
    assert result_for(tmp_path / "a.pt", HOSTILE[name]).state in ("incomplete", "unverified")


def test_tensors_that_overlap_are_read_once(tmp_path):
    header = json.dumps({f"{i}.weight": {"dtype": "F32", "data_offsets": [0, 4000]} for i in range(500)}).encode()
    (tmp_path / "a").write_bytes(struct.pack("<Q", len(header)) + header + bytes(4000))
    counts = []
    assert check(single_file(str(tmp_path / "a")), advance=counts.append).state == "good"
    assert sum(counts) == 4000


def test_large_files_are_streamed(tmp_path):
    array = np.ones(4_000_001, "f4")
    array[-1] = NAN
    (tmp_path / "a.pkl").write_bytes(pickle.dumps({"w": array}, 4))
    save(tmp_path / "a.safetensors", NAN, len(array))
    tracemalloc.start()
    states = [result_for(tmp_path / name).state for name in ("a.pkl", "a.safetensors")]
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert states == ["ruined", "ruined"] and peak < array.nbytes / 4


def test_a_sample_reads_little_and_does_not_call_the_file_good(tmp_path):
    counts = []
    result = check(single_file(str(save(tmp_path / "a", 1.0, 10**6))), sample=True, advance=counts.append)
    assert (result.state, result.partial, sum(counts)) == ("unverified", True, 8192)
    assert check(single_file(str(save(tmp_path / "a", NAN, 10**6))), sample=True).state == "ruined"


def test_a_file_that_changes_while_it_is_read_is_neither_good_nor_bad(tmp_path):
    stored = single_file(str(save(tmp_path / "a", 1.0, 10**6)))
    assert check(stored, advance=lambda _: os.truncate(stored.path, 1000)).state == "gone"


def test_every_16_bit_value():
    for kind, values in (
        (floats.FLOAT16, np.arange(2**16, dtype="u2").view("f2")),
        (floats.BFLOAT16, (np.arange(2**16, dtype="u4") << 16).view("f4")),
    ):
        bits, is_nan = np.arange(2**16, dtype="u2"), np.isnan(values)
        assert not floats.has_nan(memoryview(bits[~is_nan].tobytes()), kind)
        assert all(floats.has_nan(memoryview(value.tobytes()), kind) for value in bits[is_nan])


@pytest.mark.frameworks
def test_what_paddle_saves(tmp_path):
    program = (
        "import paddle\n"
        "for state, value in (('good', 1.0), ('ruined', float('nan'))):\n"
        "  for dtype in ('float32', 'float16', 'bfloat16'):\n"
        "    for protocol in (2, 4):\n"
        "      weights = {'weight': paddle.full([40, 40], value).astype(dtype)}\n"
        "      paddle.save(weights, f'{state}-{dtype}-{protocol}.pdparams', protocol=protocol)"
    )
    subprocess.run([os.path.abspath(os.environ["PADDLE_PYTHON"]), "-c", program], cwd=tmp_path, check=True)
    results = results_in(tmp_path)
    assert len(results) == 12 and all(name.startswith(result.state) for name, result in results.items())
