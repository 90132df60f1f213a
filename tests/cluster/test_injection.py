"""The injection policy, on a real API server and a real kubelet."""

import copy
import json

import pytest
import yaml

from tests.cluster.kube import MANIFESTS, container, set_variables
from tests.cluster.scraper import Scraper
from tests.live import until

pytestmark = [pytest.mark.cluster, pytest.mark.timeout(900)]
INJECTION = MANIFESTS / "injection"
PREFIX = ["/opt/sidecar/bin/sidecar", "watch", "--"]
NOTE = "training-sidecar/injection"
HARDENED = {
    "runAsNonRoot": True,
    "allowPrivilegeEscalation": False,
    "capabilities": {"drop": ["ALL"]},
    "seccompProfile": {"type": "RuntimeDefault"},
}


def example(name):
    return list(yaml.safe_load_all((INJECTION / "examples" / f"{name}.yaml").read_text()))


def box(name="main", **fields):
    return {"name": name, "image": "mine:1", "command": ["python", "train.py"], "securityContext": HARDENED, **fields}


def pod(*containers, labels=None, annotations=None, **spec):
    labels = {"training-sidecar/inject": "true"} if labels is None else labels
    metadata = {"name": "mine", "labels": labels, "annotations": annotations}
    spec = {"containers": list(containers or [box()]), **spec}
    return {"apiVersion": "v1", "kind": "Pod", "metadata": metadata, "spec": spec}


def variables(target):
    return {entry["name"]: entry.get("value") for entry in target["env"]}


def identity(target):
    return dict(pair.split("=") for pair in variables(target)["SIDECAR_LABEL"].split(","))


@pytest.fixture(scope="module")
def admit(cluster, restricted):
    """Applies the policy. Returns what the API server, under the `restricted` policy, makes of a Pod."""

    def admit(manifest):
        done = restricted(json.dumps(manifest))
        assert done.returncode == 0, done.stderr
        return json.loads(done.stdout)

    cluster.kubectl("apply", "-k", INJECTION)
    until(lambda: NOTE in admit(pod())["metadata"].get("annotations", {}))
    yield admit
    cluster.kubectl("delete", "-k", INJECTION)


def test_a_labelled_pod_is_wrapped_once_and_another_is_untouched(admit):
    wrapped = admit(pod(box(args=["--lr", "$(RATE)"])))
    [trainer] = wrapped["spec"]["containers"]
    assert (trainer["command"], trainer["args"]) == ([*PREFIX, "python", "train.py"], ["--lr", "$(RATE)"])
    assert trainer["ports"][0].items() >= {"name": "sidecar-metrics", "containerPort": 9743}.items()
    assert wrapped["metadata"]["labels"]["training-sidecar/scrape"] == "true"
    assert wrapped["metadata"]["annotations"][NOTE] == "wrapped: main"
    assert wrapped["status"]["qosClass"] == "BestEffort"

    copied = {**pod(), "spec": wrapped["spec"]}
    assert admit(copied)["spec"] == wrapped["spec"]
    for labels in ({}, {"training-sidecar/inject": "false"}):
        assert admit(pod(labels=labels))["spec"]["containers"][0]["command"] == ["python", "train.py"]


LEFT_ALONE = {
    "has no command": pod(box(command=None, args=["train.py"])),
    "is wrapped already": pod(box(command=["sh", "-c", "cd /work && sidecar watch -- python train.py"])),
    "names no container": pod(annotations={"training-sidecar/container": "other"}),
    "is taken": pod(volumes=[{"name": "sidecar-state", "emptyDir": {}}]),
    "in the way": pod(
        box(volumeMounts=[{"name": "a", "mountPath": "/opt/sidecar/"}]), volumes=[{"name": "a", "emptyDir": {}}]
    ),
    "no room": pod(box(resources={"limits": {"memory": "100Mi"}})),
    "needs Linux": pod(nodeSelector={"kubernetes.io/os": "windows"}),
}


@pytest.mark.parametrize(("reason", "manifest"), LEFT_ALONE.items(), ids=list(LEFT_ALONE))
def test_a_pod_that_cannot_be_wrapped_is_admitted_as_it_was_and_says_why(admit, reason, manifest):
    admitted = admit(manifest)
    note = admitted["metadata"]["annotations"][NOTE]
    assert note.startswith("skipped: ") and reason in note
    assert admitted["spec"]["containers"][0].get("command") == manifest["spec"]["containers"][0]["command"]
    assert "initContainers" not in admitted["spec"]


@pytest.mark.parametrize(
    ("second", "annotations", "chosen"),
    [
        (box("b"), None, "a"),
        (box("pytorch"), None, "pytorch"),
        (box("b", resources={"limits": {"amd.com/gpu": 1}}), None, "b"),
        (box("trainer"), {"training-sidecar/container": "a"}, "a"),
    ],
)
def test_only_the_trainer_is_wrapped(admit, second, annotations, chosen):
    containers = admit(pod(box("a"), second, annotations=annotations))["spec"]["containers"]
    assert [each["name"] for each in containers if each["command"][:3] == PREFIX] == [chosen]


def test_the_trainers_own_settings_ports_and_class_are_kept(admit):
    own = [{"name": "SIDECAR_LABEL", "value": "team=vision,user=ada"}, {"name": "SIDECAR_NAME", "value": "mine"}]
    resources = {"limits": {"cpu": "2", "memory": "1Gi", "nvidia.com/gpu": 1}}
    before = box("prepare", resources={"limits": {"cpu": "1", "memory": "1Gi"}})
    admitted = admit(pod(box(env=own, ports=[{"containerPort": 9743}], resources=resources), initContainers=[before]))
    [trainer] = admitted["spec"]["containers"]
    assert identity(trainer).items() >= {"team": "vision", "user": "ada", "pod": "$(SIDECAR_K8S_POD)"}.items()
    assert (variables(trainer)["SIDECAR_NAME"], variables(trainer)["SIDECAR_LISTEN"]) == ("mine", "off")
    assert "no metrics" in admitted["metadata"]["annotations"][NOTE]
    assert admitted["spec"]["initContainers"][0]["resources"]["limits"] == {"cpu": "2", "memory": "1Gi"}
    assert admitted["status"]["qosClass"] == "Guaranteed"


def test_a_root_pod_on_the_hosts_network_gets_an_installer_that_can_start_and_no_port(cluster, admit):
    manifest = pod(box(securityContext=None), hostNetwork=True, securityContext={"runAsUser": 0})
    flags = ["--dry-run=server", "--output=json", "-f", "-"]
    spec = json.loads(cluster.kubectl("create", *flags, given=json.dumps(manifest)))["spec"]
    assert spec["initContainers"][0]["securityContext"]["runAsUser"] == 65532
    assert "ports" not in spec["containers"][0]


@pytest.mark.parametrize("name", ["jobset", "trainjob"])
def test_the_pods_of_a_jobset_share_its_name(admit, restricted, name):
    """No controller runs here: the Job and the Pod are made as JobSet's and Kubeflow's would make them."""
    documents = example(name)
    jobset = documents[0]["spec"]["template"]["spec"] if name == "trainjob" else documents[0]["spec"]
    job = copy.deepcopy(jobset["replicatedJobs"][0]["template"]["spec"])
    if name == "trainjob":
        job["template"]["spec"]["containers"][0]["command"] = documents[1]["spec"]["trainer"]["command"]
    done = restricted(json.dumps({"apiVersion": "batch/v1", "kind": "Job", "metadata": {"name": "a"}, "spec": job}))
    assert done.returncode == 0, done.stderr

    labels = job["template"]["metadata"]["labels"] | {
        "jobset.sigs.k8s.io/jobset-name": "llama",
        "jobset.sigs.k8s.io/restart-attempt": "1",
        "batch.kubernetes.io/job-name": "llama-node-0",
        "batch.kubernetes.io/job-completion-index": "3",
        "training-sidecar/user": "ada",
    }
    [trainer] = admit({**pod(labels=labels), "spec": job["template"]["spec"]})["spec"]["containers"]
    assert trainer["command"][:4] == [*PREFIX, "torchrun"] and variables(trainer)["SIDECAR_NAME"] == "llama"
    assert identity(trainer).items() >= {"job_id": "llama", "user": "ada", "node_rank": "3", "attempt": "1"}.items()


def test_an_injected_job_is_diagnosed_and_stopped_on_a_real_kubelet(cluster, admit, images, submit, lab):
    image = [{"op": "replace", "path": "/spec/variables/0/expression", "value": repr(images.sidecar)}]
    cluster.kubectl("patch", "mutatingadmissionpolicy", "training-sidecar", "--type=json", "-p", json.dumps(image))
    until(lambda: admit(pod())["spec"]["initContainers"][0]["image"] == images.sidecar)

    [manifest] = example("job")
    set_variables(container(manifest, "trainer"), {"FATE": "nan"})
    job = submit(manifest)
    prometheus = Scraper(lab, cluster.namespace, job)
    job.until(lambda: (prometheus.last("sidecar_training_step") or 0) >= 30)
    assert int(job.run_in("trainer", "df", "-m", "--output=size", "/dev/shm").split()[1]) > 64
    job.go()
    assert (job.ended("trainer")["exitCode"], job.outcome()) == (70, "failed by PodFailurePolicy")
    assert "nan_loss" in job.verdict()
    [page] = job.until(prometheus.pages)
    expected = {"run": job.name, "job_id": job.name, "pod": job.pod_name, "user": cluster.namespace}
    assert page.items() >= {**expected, "kind": "nan_loss", "node": job.pod()["spec"]["nodeName"]}.items()
