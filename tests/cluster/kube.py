"""The cluster that SIDECAR_TEST_KUBECONFIG names, and the shipped Jobs running in it."""

import json
import subprocess
import threading
import time

import yaml

from tests.live import ROOT, free_port, require, until

MANIFESTS = ROOT / "deploy/kubernetes"
PATIENCE = 180
SIDECAR_IMAGE = "training-sidecar:"
TRAINER_LIMITS = {"cpu": "500m", "memory": "320Mi"}


class Cluster:
    def __init__(self, kubeconfig, namespace):
        self.kubeconfig, self.namespace = kubeconfig, namespace
        self.command = [require("kubectl"), "--kubeconfig", kubeconfig, "--namespace", namespace]

    def attempt(self, *words, given=None):
        return subprocess.run([*self.command, *map(str, words)], input=given, capture_output=True, text=True)

    def kubectl(self, *words, given=None):
        done = self.attempt(*words, given=given)
        assert done.returncode == 0, done.stderr
        return done.stdout

    def get(self, *words):
        return json.loads(self.kubectl("get", "--output=json", *words))

    def manifest(self, shape, patch=None):
        path = MANIFESTS / f"{shape}-job.yaml"
        if patch is None:
            return yaml.safe_load(path.read_text())
        patch_file = MANIFESTS / "patches" / f"{patch}.yaml"
        return json.loads(self.kubectl("patch", "--local", "-f", path, "--patch-file", patch_file, "--output=json"))


def container(job, name):
    pod = job["spec"]["template"]["spec"]
    return next(each for each in pod.get("initContainers", []) + pod["containers"] if each["name"] == name)


def set_variables(target, variables):
    kept = [entry for entry in target.get("env", ()) if entry["name"] not in variables]
    target["env"] = kept + [{"name": name, "value": value} for name, value in variables.items()]


def watcher_of(job):
    """The name of the container in which the monitor runs."""
    return "sidecar" if job["spec"]["template"]["spec"].get("shareProcessNamespace") else "trainer"


def fit(job, name, sidecar_image, trainer_image):
    """Patches a shipped Job for a small cluster with no registry, no GPU and no Pod network. Returns its port."""
    job["metadata"]["name"] = name
    pod = job["spec"]["template"]["spec"]
    pod["hostNetwork"] = True
    for each in pod.get("initContainers", []) + pod["containers"]:
        each["image"] = sidecar_image if each["image"].startswith(SIDECAR_IMAGE) else trainer_image
        each["imagePullPolicy"] = "Never"
    container(job, "trainer")["resources"] = {"requests": TRAINER_LIMITS, "limits": TRAINER_LIMITS}
    watcher = container(job, watcher_of(job))
    port = free_port()
    if "ports" in watcher:  # else the Job is one for the injection policy, which finds the port by its name
        set_variables(watcher, {"SIDECAR_LISTEN": f"0.0.0.0:{port}"})
    watcher["ports"] = [{"name": "sidecar-metrics", "containerPort": port}]
    return port


class Running:
    """A Job's first Pod, with its metrics port forwarded to `address`."""

    def __init__(self, cluster, lab, job, port):
        self._cluster, self._lab = cluster, lab
        self.name, self.watcher = job["metadata"]["name"], watcher_of(job)
        cluster.kubectl("create", "-f", "-", given=json.dumps(job))
        self.pod_name = until(self.pods)[0]["metadata"]["name"]
        local = free_port()
        self.address = f"127.0.0.1:{local}"
        self._closed = threading.Event()
        threading.Thread(target=self._forward, args=(f"{local}:{port}",), daemon=True).start()

    def _forward(self, ports):
        """kubectl gives up whenever the Pod refuses a connection."""
        while not self._closed.wait(0.5):
            self._lab.start([*self._cluster.command, "port-forward", self.pod_name, ports]).wait()

    def pods(self):
        return self._cluster.get("pods", "--selector", f"batch.kubernetes.io/job-name={self.name}")["items"]

    def pod(self):
        return self._cluster.get("pod", self.pod_name)

    def status(self, name):
        status = self.pod()["status"]
        every = status.get("initContainerStatuses", []) + status.get("containerStatuses", [])
        return next((each for each in every if each["name"] == name), {"state": {}, "restartCount": 0})

    def ended(self, name):
        """Waits for the container's end."""
        return self.until(lambda: self.status(name)["state"].get("terminated"))

    def verdict(self):
        return self.ended(self.watcher).get("message", "")

    def outcome(self):
        """Waits for the Job to complete, to fail or to try again."""

        def decided():
            for condition in self._cluster.get("job", self.name)["status"].get("conditions", ()):
                if condition["type"] in ("Complete", "Failed"):
                    return "complete" if condition["type"] == "Complete" else f"failed by {condition['reason']}"
            return "retried" if len(self.pods()) > 1 else None

        return self.until(decided)

    def logs(self, name="trainer"):
        return self._cluster.attempt("logs", self.pod_name, "--container", name, "--tail=400").stdout

    def run_in(self, name, *command):
        return self._cluster.attempt("exec", self.pod_name, "--container", name, "--", *command).stdout

    def go(self):
        """Lets the trainer meet its fate."""
        self.run_in("trainer", "touch", "/tmp/go")

    def expire(self):
        """Has the kubelet stop the Pod as for a deletion, but keep it to be looked at."""
        self._cluster.kubectl("patch", "pod", self.pod_name, "--patch", '{"spec": {"activeDeadlineSeconds": 1}}')

    def until(self, probe):
        """Slowly: each probe is a run of kubectl."""
        return until(lambda: probe() or time.sleep(0.5), PATIENCE)

    def close(self):
        self._closed.set()
        print(self._cluster.attempt("describe", "pod", self.pod_name).stdout)  # pytest shows it after a failure
        for name in {"trainer", self.watcher}:
            print(self.logs(name)[-3000:])
        self._cluster.kubectl("delete", "job", self.name, "--cascade=orphan")
        pods = f"--selector=batch.kubernetes.io/job-name={self.name}"
        self._cluster.kubectl("delete", "pods", pods, "--grace-period=1")
