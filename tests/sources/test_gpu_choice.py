import pytest

from sidecar.sources.gpu import granted
from sidecar.system.nvml import Device

ALIKE = [Device(0, "GPU-aa11", "H100"), Device(1, "GPU-aa22", "H100"), Device(2, "GPU-bb33", "H100", {"MIG-cc44": 5})]
MIXED = [Device(0, "GPU-aa11", "T400"), Device(1, "GPU-aa22", "H100")]


@pytest.mark.parametrize(
    ("setting", "grant"),
    [
        ("1", {1: set()}),
        ("1, 0", {0: set(), 1: set()}),
        ("", {}),
        ("-1", {}),
        ("NoDevFiles", {}),
        ("0,9,1", {0: set()}),
        ("GPU-aa2", {1: set()}),
        ("GPU-aa", {}),
        ("MIG-cc44", {2: {5}}),
        ("MIG-GPU-bb33/3/0", {2: {3}}),
        ("MIG-that-we-may-not-list", None),
    ],
)
def test_cuda_visible_devices_is_read_as_cuda_reads_it(setting, grant):
    assert granted({"CUDA_VISIBLE_DEVICES": setting}, ALIKE) == grant


def test_an_index_among_different_models_is_trusted_only_in_bus_order():
    assert granted({"CUDA_VISIBLE_DEVICES": "0"}, MIXED) is None
    assert granted({"CUDA_VISIBLE_DEVICES": "0", "CUDA_DEVICE_ORDER": "PCI_BUS_ID"}, MIXED) == {0: set()}


def test_indices_count_only_the_gpus_that_can_be_opened():
    assert granted({"CUDA_VISIBLE_DEVICES": "0"}, ALIKE[1:]) == {1: set()}


def test_a_containers_gpus_are_the_jobs_only_when_they_are_named():
    assert granted({"NVIDIA_VISIBLE_DEVICES": "GPU-aa22"}, ALIKE) == {1: set()}
    assert granted({"NVIDIA_VISIBLE_DEVICES": "all"}, ALIKE) is None
    assert granted({}, ALIKE) is None
