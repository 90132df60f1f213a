import os
import shutil
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

from sidecar.sources.checkpoints.held import HeldFiles
from sidecar.sources.checkpoints.keep import keep
from sidecar.sources.checkpoints.layout import read_whole_folder, single_file
from tests.checkpoints import NAN, save


def test_a_copy_overwrites_nothing_and_replaces_our_earlier_one(tmp_path):
    original, safe = save(tmp_path / "out/last.pt"), tmp_path / "safe"
    theirs, earlier = save(safe / "last.pt", count=7).read_bytes(), save(safe / "first.pt")
    before = original.stat()
    *_, result = keep(single_file(str(original)), str(safe), str(earlier))
    assert result.done and result.copy == str(safe / "2/last.pt")
    assert (safe / "2/last.pt").read_bytes() == original.read_bytes() and (safe / "last.pt").read_bytes() == theirs
    assert sorted(os.listdir(safe)) == ["2", "last.pt"]
    assert (original.stat().st_ctime_ns, original.stat().st_nlink) == (before.st_ctime_ns, 1)


def test_nothing_is_left_of_a_copy_whose_original_was_overwritten(tmp_path):
    original, earlier = save(tmp_path / "last.pt"), save(tmp_path / "safe/first.pt")
    copying = keep(single_file(str(original)), str(tmp_path / "safe"), str(earlier))
    next(copying)
    save(original, NAN, count=101)
    assert list(copying)[-1].problem == "the job overwrote or removed it first"
    assert os.listdir(tmp_path / "safe") == ["first.pt"]


def test_the_nodes_of_a_job_share_one_copy(tmp_path):
    stored = single_file(str(save(tmp_path / "last.pt")))
    with ThreadPoolExecutor() as nodes:
        results = list(nodes.map(lambda _: list(keep(stored, str(tmp_path / "safe"), None))[-1], range(4)))
    assert {(result.done, result.copy) for result in results} == {(True, str(tmp_path / "safe/last.pt"))}
    assert os.listdir(tmp_path / "safe") == ["last.pt"] and sum(bool(result.written) for result in results) == 1


def test_room_is_left_for_the_jobs_next_checkpoints(tmp_path, monkeypatch):
    stored = single_file(str(save(tmp_path / "last.pt")))
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=2 * stored.size))
    *_, result = keep(stored, str(tmp_path / "safe"), None)
    assert "the job's next two checkpoints" in result.problem and not os.listdir(tmp_path / "safe")


def test_a_held_checkpoint_is_copied_after_its_removal(tmp_path):
    folder, held = tmp_path / "checkpoint-20", HeldFiles()
    data = save(folder / "unet/model.safetensors").read_bytes()
    held.hold(read_whole_folder(str(folder)))
    shutil.rmtree(folder)
    lent = held.lend(str(folder))
    held.release(str(folder))
    assert list(keep(lent, str(tmp_path / "safe"), None))[-1].done
    os.close(*lent.descriptors)
    assert (tmp_path / "safe/checkpoint-20/unet/model.safetensors").read_bytes() == data
