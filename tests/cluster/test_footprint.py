"""The measurement behind the manifests' resource requests. `pytest -s` shows the figures."""

import json
from pathlib import Path

import pytest

from tests.cluster.kube import container, set_variables
from tests.cluster.scraper import Scraper

pytestmark = [pytest.mark.cluster, pytest.mark.timeout(900)]
USAGE = Path(__file__).with_name("usage.py").read_text()
# What the manifests add to the trainer's own request, in MiB.
WRAPPED_ALLOWANCE, CAPTURE_ALLOWANCE = 192, 80 - 32  # the logs may take 32


@pytest.mark.parametrize("shape", ["wrapped", "sidecar"])
def test_the_requests_cover_what_is_used(cluster, submit, images, lab, shape):
    manifest = cluster.manifest(shape)
    container(manifest, "trainer")["args"] = ["/train"]
    set_variables(container(manifest, "trainer"), {"LD_LIBRARY_PATH": "/driver", "NVML_STANDIN_STATE": "/driver"})
    job = submit(manifest, images.bare)
    prometheus = Scraper(lab, cluster.namespace, job)
    job.until(lambda: (prometheus.last("sidecar_training_step") or 0) > 100)

    allowances = {"trainer": WRAPPED_ALLOWANCE}
    if shape == "sidecar":
        requested = container(manifest, "sidecar")["resources"]["requests"]["memory"]
        allowances = {"trainer": CAPTURE_ALLOWANCE, "sidecar": int(requested.removesuffix("Mi"))}
    for name, allowance in allowances.items():
        used = json.loads(job.run_in(name, "/opt/sidecar/bin/python3", "-c", USAGE))
        print(f"\n{shape} shape, {name} container: {used}")
        assert 0 < used["peak_rss_mib"] < allowance
