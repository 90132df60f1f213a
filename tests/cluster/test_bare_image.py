"""The copied tool needs nothing from the training image, and changes nothing for the job."""

import pytest

from tests.cluster.kube import container, set_variables
from tests.live import get

pytestmark = [pytest.mark.cluster, pytest.mark.timeout(900)]
THEIRS = {
    "PYTHONHOME": "/broken",
    "PYTHONPATH": "/broken",
    "LD_LIBRARY_PATH": "/broken:/driver",
    "NVML_STANDIN_STATE": "/driver",
    "CUDA_VISIBLE_DEVICES": "0,1",
    "a.name-that.shells.drop": "two words",
}
FROM_THE_RUNTIME = ("PATH", "HOME", "HOSTNAME", "KUBERNETES_")


@pytest.mark.parametrize("shape", ["wrapped", "sidecar"])
def test_an_image_with_no_python_shell_or_c_library(cluster, submit, images, shape):
    manifest = cluster.manifest(shape)
    trainer = container(manifest, "trainer")
    trainer["args"] = ["/train"]
    trainer["securityContext"]["readOnlyRootFilesystem"] = True
    set_variables(trainer, THEIRS)
    job = submit(manifest, images.bare)

    logs = job.until(lambda: "the orphan is gone" in (text := job.logs()) and text)
    given = dict(line.removeprefix("env ").split("=", 1) for line in logs.splitlines() if line.startswith("env "))
    hook, _, given["PYTHONPATH"] = given["PYTHONPATH"].partition(":")
    assert hook == "/opt/sidecar/packages/sidecar/relay/hook"
    assert THEIRS.items() <= given.items()
    added = given.keys() - {entry["name"] for entry in trainer["env"]}
    assert {name for name in added if not name.startswith(FROM_THE_RUNTIME)} == {
        "PYTHONFAULTHANDLER",
        "TRAINING_SIDECAR_PIPES",
    }
    wanted = "sidecar_gpu_power_watts{" if shape == "wrapped" else "sidecar_training_loss{"
    job.until(lambda: wanted in get(f"http://{job.address}/metrics"))

    job.expire()
    assert job.ended("trainer")["exitCode"] == 42
    assert "SIGTERM came 1 time(s)" in job.logs()
    assert "terminated" in job.verdict()
