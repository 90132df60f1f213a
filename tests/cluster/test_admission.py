"""What a real API server and kustomize make of the shipped files."""

import json

import pytest
import yaml

from tests.cluster.kube import MANIFESTS

pytestmark = pytest.mark.cluster


@pytest.mark.parametrize("name", ["wrapped-job.yaml", "sidecar-job.yaml", "indexed-job.yaml"])
def test_the_restricted_policy_admits_the_jobs_as_shipped(restricted, name):
    done = restricted((MANIFESTS / name).read_text())
    assert done.returncode == 0, done.stderr


@pytest.mark.parametrize(
    ("patch", "admitted"), [("stacks", False), ("gpus-of-the-node", True), ("gpus-by-claim", True)]
)
def test_each_patch_costs_what_it_says(cluster, restricted, patch, admitted):
    job = cluster.manifest("sidecar", patch)
    assert [each["name"] for each in job["spec"]["template"]["spec"]["initContainers"]] == [
        "install-sidecar",
        "sidecar",
    ]
    done = restricted(json.dumps(job))
    assert done.returncode == 0 if admitted else "SYS_PTRACE" in done.stderr, done.stderr


def test_kustomize_builds_the_wiring(cluster):
    # With every value as text: PyYAML's other loaders refuse a bare `=`.
    built = yaml.load_all(cluster.kubectl("kustomize", MANIFESTS), yaml.BaseLoader)
    objects = {each["kind"]: each for each in built}
    assert objects.keys() == {"PodMonitor", "PrometheusRule", "ConfigMap", "AlertmanagerConfig"}
    assert objects["PodMonitor"]["spec"]["selector"] == {"matchLabels": {"training-sidecar/scrape": "true"}}
    cluster.kubectl("apply", "--dry-run=server", "-f", "-", given=json.dumps(objects["ConfigMap"]))
