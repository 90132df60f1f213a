import os

import psutil
import pytest

from sidecar.relay import linux, storage
from sidecar.relay.storage import Spill


@pytest.fixture
def spill(tmp_path, monkeypatch):
    monkeypatch.setattr(storage, "SPILL_FOLDERS", ("/no/such/folder", str(tmp_path)))
    monkeypatch.setattr(storage, "SPILL_FILE_BYTES", 2000)
    monkeypatch.setattr(linux, "is_on_a_disk", lambda _: True)
    monkeypatch.delenv("KUBERNETES_SERVICE_HOST", raising=False)
    return Spill()


def test_a_spill_has_no_name_and_gives_its_room_back_as_it_is_read(spill, tmp_path):
    held, before = psutil.Process().num_fds, psutil.Process().num_fds()
    pieces = [os.urandom(1000) for _ in range(5)]
    stored = [spill.store(piece) for piece in pieces]
    assert not os.listdir(tmp_path) and held() == before + 3
    for piece, each, files_left in zip(pieces, stored, (3, 2, 2, 1, 0), strict=True):
        assert each.read() == piece
        each.release()
        assert held() == before + files_left
    assert spill.store(b"again").read() == b"again"


@pytest.mark.parametrize(
    "hinder",
    [
        lambda patch: patch.setenv("KUBERNETES_SERVICE_HOST", "kubernetes"),
        lambda patch: patch.setattr(storage, "SHARE_OF_FREE_SPACE", 0),
        lambda patch: patch.setattr(linux, "is_on_a_disk", lambda _: False),
        lambda patch: patch.setattr(os, "pwrite", lambda *_: 0),
    ],
)
def test_nothing_is_spilled_in_a_pod_into_memory_or_onto_a_disk_that_is_filling(spill, monkeypatch, hinder):
    before = psutil.Process().num_fds()
    hinder(monkeypatch)
    assert spill.store(b"output") is None and psutil.Process().num_fds() == before


def test_shared_memory_is_not_taken_for_a_disk():
    assert not linux.is_on_a_disk("/dev/shm")
