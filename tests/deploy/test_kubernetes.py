"""What can be said of the manifests without a cluster. tests/cluster runs them."""

import json
import os
import re

import pytest
import yaml

from deploy.kubernetes.generate import DASHBOARDS, FOLDER, ROUTING, RULES, manifests
from sidecar import __version__
from sidecar.incidents.causes import EXIT_FINAL, EXIT_RETRYABLE
from sidecar.monitor.publisher import DELIVERY_SECONDS
from sidecar.relay.capture_folder import MAX_LOG_BYTES
from sidecar.settings import OPTIONS, load_settings, split_address
from tests.cluster.kube import MANIFESTS, container, watcher_of
from tests.live import ROOT

JOBS = {path.stem: list(yaml.safe_load_all(path.read_text()))[-1] for path in sorted(MANIFESTS.glob("*-job.yaml"))}
each_job = pytest.mark.parametrize("job", JOBS.values(), ids=list(JOBS))
TRAINERS_GRACE_SECONDS = 30


def monitoring(name):
    return yaml.safe_load((FOLDER / name).read_text())


def pod_of(job):
    return job["spec"]["template"]["spec"]


def settings_of(job):
    """As the kubelet would expand the variables, with each field's path in place of its value."""
    variables = {}
    for entry in container(job, watcher_of(job))["env"]:
        text = entry.get("value") or entry["valueFrom"]["fieldRef"]["fieldPath"]
        variables[entry["name"]] = re.sub(r"\$\((\w+)\)", lambda reference: variables[reference[1]], text)
    assert variables.pop("SIDECAR_TERMINATION_LOG") == "/dev/termination-log"
    return load_settings(dict.fromkeys(OPTIONS), None, {**os.environ, **variables})


def test_the_generated_files_are_current():
    assert {path: path.read_text() for path in manifests()} == manifests(), "python deploy/kubernetes/generate.py"


def test_the_generated_files_hold_the_same_rules_and_dashboards():
    assert monitoring("prometheus-rule.yaml")["spec"] == yaml.safe_load((ROOT / RULES).read_text())
    boards = [json.loads(text) for text in monitoring("dashboards.yaml")["data"].values()]
    assert boards == [json.loads(path.read_text()) for path in sorted(ROOT.glob(DASHBOARDS))] != []


@each_job
def test_the_identity_comes_from_the_downward_api(job):
    settings = settings_of(job)
    assert settings.name == "metadata.labels['batch.kubernetes.io/job-name']"
    wanted = {"namespace": "metadata.namespace", "pod": "metadata.name", "node": "spec.nodeName"}
    assert {**wanted, "job_name": settings.name, "job_id": settings.name}.items() <= dict(settings.label).items()


@each_job
def test_the_pod_monitor_finds_the_port_that_is_served(job):
    monitor = monitoring("pod-monitor.yaml")["spec"]
    assert monitor["selector"]["matchLabels"].items() <= job["spec"]["template"]["metadata"]["labels"].items()
    [port] = container(job, watcher_of(job))["ports"]
    assert port["name"] == monitor["podMetricsEndpoints"][0]["port"]
    assert split_address(settings_of(job).listen) == ("0.0.0.0", port["containerPort"])


@each_job
def test_the_grace_period_covers_the_trainer_the_deliveries_and_the_last_scrape(job):
    needed = TRAINERS_GRACE_SECONDS + DELIVERY_SECONDS + settings_of(job).linger
    assert pod_of(job)["terminationGracePeriodSeconds"] >= needed


@each_job
def test_nothing_can_hold_up_evict_or_demote_the_pod(job):
    pod = pod_of(job)
    for each in pod["initContainers"] + pod["containers"]:
        assert not [key for key in each if key.endswith("Probe")]
        assert each["resources"]["requests"] == each["resources"]["limits"]
    for volume in pod["volumes"]:
        assert "sizeLimit" not in volume["emptyDir"] or volume["emptyDir"]["medium"] == "Memory"


@each_job
def test_the_image_is_this_version(job):
    assert {each["image"] for each in pod_of(job)["initContainers"]} == {f"training-sidecar:{__version__}"}


@pytest.mark.parametrize("name", ["wrapped-job", "indexed-job"])
def test_the_failure_policy_knows_both_of_our_exit_codes(name):
    rules = [rule for rule in JOBS[name]["spec"]["podFailurePolicy"]["rules"] if "onExitCodes" in rule]
    actions = {code: rule["action"] for rule in rules for code in rule["onExitCodes"]["values"]}
    assert actions == {EXIT_FINAL: "FailJob", EXIT_RETRYABLE: "Count"}


@each_job
def test_the_trainer_has_shared_memory_for_its_loaders(job):
    [mount] = [each for each in container(job, "trainer")["volumeMounts"] if each["mountPath"] == "/dev/shm"]
    [volume] = [each for each in pod_of(job)["volumes"] if each["name"] == mount["name"]]
    assert volume["emptyDir"]["medium"] == "Memory" and volume["emptyDir"]["sizeLimit"].endswith("Gi")


def test_the_policy_installs_this_version():
    policy, _ = yaml.safe_load_all((MANIFESTS / "injection/policy.yaml").read_text())
    assert policy["spec"]["variables"][0]["expression"] == f"'training-sidecar:{__version__}'"


@pytest.mark.parametrize("name", ["job", "jobset", "trainjob"])
def test_an_injected_example_ends_for_good_on_our_final_exit_code(name):
    spec = next(yaml.safe_load_all((MANIFESTS / f"injection/examples/{name}.yaml").read_text()))["spec"]
    if name != "job":
        jobset = spec["template"]["spec"] if name == "trainjob" else spec
        [rule] = jobset["failurePolicy"]["rules"]
        assert (rule["action"], rule["onJobFailureReasons"]) == ("FailJobSet", ["PodFailurePolicy"])
        spec = jobset["replicatedJobs"][0]["template"]["spec"]
    [rule] = [rule for rule in spec["podFailurePolicy"]["rules"] if rule["action"] == "FailJob"]
    [trainer] = spec["template"]["spec"]["containers"]
    assert rule["onExitCodes"] == {"containerName": trainer["name"], "operator": "In", "values": [EXIT_FINAL]}


def test_the_clusters_routing_is_the_shipped_one_for_our_alerts_alone():
    shipped, routing = yaml.safe_load((ROOT / ROUTING).read_text()), monitoring("alertmanager-config.yaml")["spec"]

    def written(matchers):
        return [f'{each["name"]}{each["matchType"]}"{each["value"]}"' for each in matchers]

    assert written(routing["route"]["matchers"]) == ['run=~".+"']
    assert routing["route"]["groupBy"] == shipped["route"]["group_by"]
    for ours, theirs in zip(routing["route"]["routes"], shipped["route"]["routes"], strict=True):
        assert (written(ours["matchers"]), ours["receiver"]) == (theirs["matchers"], theirs["receiver"])
    for ours, theirs in zip(routing["inhibitRules"], shipped["inhibit_rules"], strict=True):
        assert written(ours["sourceMatch"]) == theirs["source_matchers"]
        assert written(ours["targetMatch"]) == [*theirs["target_matchers"], 'run=~".+"']


def test_the_shared_volume_holds_both_logs():
    [volume] = [each for each in pod_of(JOBS["sidecar-job"])["volumes"] if each["name"] == "sidecar-capture"]
    assert int(volume["emptyDir"]["sizeLimit"].removesuffix("Mi")) << 20 > 2 * MAX_LOG_BYTES
