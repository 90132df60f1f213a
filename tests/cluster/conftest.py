"""docs/kubernetes.md says which variables name the cluster."""

import os
import platform
import shlex
import shutil
import subprocess
import sys
import uuid
from pathlib import Path
from types import SimpleNamespace

import pytest

from tests import nvml
from tests.cluster.kube import Cluster, Running, fit
from tests.live import ROOT, require

HERE = Path(__file__).parent
WHEELS = "build/wheels"
TAG = uuid.uuid4().hex[:8]
NEEDED = {
    "SIDECAR_TEST_KUBECONFIG": "the kubeconfig of a throwaway cluster (no default context is ever used)",
    "SIDECAR_TEST_LOAD_IMAGE": "a command that copies the named image to its nodes, such as `kind load docker-image`",
}
# What the tool's own interpreter would load from LD_LIBRARY_PATH, if it looked there first.
SHADOWED = ("libc.so.6", "libm.so.6", "libz.so.1", "libstdc++.so.6", "libgcc_s.so.1", "libssl.so.3", "libffi.so.8")


def _needed(variable):
    return os.environ.get(variable) or pytest.exit(f"Set {variable} to {NEEDED[variable]}.", returncode=2)


@pytest.fixture(scope="session", autouse=True)
def cluster():
    cluster = Cluster(_needed("SIDECAR_TEST_KUBECONFIG"), f"sidecar-test-{TAG}")
    cluster.kubectl("create", "namespace", cluster.namespace)
    cluster.attempt("create", "serviceaccount", "default")  # Pods need it, and its controller may be slower than we are
    yield cluster
    cluster.kubectl("delete", "namespace", cluster.namespace, "--wait=false")


@pytest.fixture(scope="session")
def restricted(cluster):
    """Tries a manifest under the `restricted` policy. What was admitted is printed as JSON."""
    strict = Cluster(cluster.kubeconfig, f"{cluster.namespace}-restricted")
    strict.kubectl("create", "namespace", strict.namespace)
    levels = [f"pod-security.kubernetes.io/{mode}=restricted" for mode in ("enforce", "warn")]
    strict.kubectl("label", "namespace", strict.namespace, *levels)
    strict.attempt("create", "serviceaccount", "default")
    flags = ["--dry-run=server", "--warnings-as-errors", "--output=json"]
    yield lambda text: strict.attempt("create", *flags, "-f", "-", given=text)
    strict.kubectl("delete", "namespace", strict.namespace, "--wait=false")


def _build(name, context, *flags):
    image, load = f"localhost/{name}:{TAG}", shlex.split(_needed("SIDECAR_TEST_LOAD_IMAGE"))
    builder = os.environ.get("SIDECAR_TEST_BUILDER") or shutil.which("podman") or require("docker")
    if subprocess.run([builder, "build", "--tag", image, *flags, context]).returncode:
        pytest.fail(f"{name} did not build. With no network, run `make wheels` beforehand.", pytrace=False)
    subprocess.run([*load, image], check=True)
    return image


@pytest.fixture(scope="session")
def images(tmp_path_factory):
    version = ".".join(platform.python_version_tuple()[:2])  # the one that `make wheels` downloads for
    base = os.environ.get("SIDECAR_TEST_BASE_IMAGE", f"docker.io/library/python:{version}-slim")
    offline = f"--no-index --find-links {WHEELS}" if (ROOT / WHEELS).is_dir() and sys.platform == "linux" else ""
    arguments = [f"--build-arg=BASE_IMAGE={base}", f"--build-arg=PIP_FLAGS={offline}"]
    return SimpleNamespace(
        sidecar=_build("training-sidecar", ROOT, "--file", ROOT / "deploy/Dockerfile", *arguments),
        python=_build("python-trainer", _python_trainer(tmp_path_factory.mktemp("python"), base)),
        bare=_build("bare-trainer", _bare_trainer(tmp_path_factory.mktemp("bare"))),
    )


def _python_trainer(context, base):
    shutil.copy(HERE / "train.py", context)
    (context / "Dockerfile").write_text(
        f'FROM {base}\nRUN ln -sf "$(command -v python3)" /usr/bin/python\nWORKDIR /app\nCOPY train.py .\n'
    )
    return context


def _bare_trainer(context):
    """No Python, no shell and no C library: a static program, a stand-in GPU driver, and files that are in the way."""
    root = context / "root"
    nvml.build(root / "driver")
    subprocess.run([require("gcc"), "-static", "-o", root / "train", HERE / "bare.c"], check=True)
    (root / "broken").mkdir()
    for name in (*SHADOWED, "os.py", "signal.py", "sitecustomize.py", "psutil.py"):
        (root / "broken" / name).write_text("this belongs to the training image, and is of no use to the sidecar\n" * 4)
    (context / "Dockerfile").write_text("FROM scratch\nCOPY root /\nWORKDIR /broken\n")
    return context


@pytest.fixture
def submit(cluster, images, lab):
    """Runs a Job, after fitting it to the cluster."""
    started = []

    def submit(job, image=images.python):
        port = fit(job, f"{job['metadata']['name']}-{uuid.uuid4().hex[:4]}", images.sidecar, image)
        started.append(Running(cluster, lab, job, port))
        return started[-1]

    yield submit
    for running in started:
        running.close()
