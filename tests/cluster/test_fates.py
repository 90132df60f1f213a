"""Both shipped Jobs, on a real kubelet, with a trainer that meets each fate."""

import pytest

from tests.cluster.kube import container, set_variables, watcher_of
from tests.cluster.scraper import Scraper
from tests.live import get

pytestmark = [pytest.mark.cluster, pytest.mark.timeout(900)]
SHAPES = ("wrapped", "sidecar")


@pytest.fixture
def train(cluster, submit, lab):
    """Starts a Job, and returns once Prometheus has seen it make healthy steps."""

    def train(shape, fate, patch=None):
        manifest = cluster.manifest(shape, patch)
        set_variables(container(manifest, "trainer"), {"FATE": fate})
        if fate == "stall":  # the learned limit is minutes long
            set_variables(
                container(manifest, watcher_of(manifest)),
                dict.fromkeys(("SIDECAR_STALL_AFTER", "SIDECAR_STOP_AFTER"), "8"),
            )
        job = submit(manifest)
        prometheus = Scraper(lab, cluster.namespace, job)
        job.until(lambda: (prometheus.last("sidecar_training_step") or 0) >= 30)
        assert prometheus.last("sidecar_run_status") == 0
        return job, prometheus

    return train


def assert_one_page(job, prometheus, kind):
    [page] = job.until(prometheus.pages)
    pod = job.pod()
    assert page["kind"] == kind
    assert (page["run"], page["job_name"], page["pod"]) == (job.name, job.name, job.pod_name)
    assert (page["namespace"], page["node"]) == (pod["metadata"]["namespace"], pod["spec"]["nodeName"])
    assert not [label for label in page if label.startswith("exported_")]
    assert prometheus.last(f'sidecar_root_cause{{kind="{kind}"}}') == 1


@pytest.mark.parametrize(
    ("shape", "fate", "kind", "exit_code", "outcome"),
    [
        ("wrapped", "nan", "nan_loss", 70, "failed by PodFailurePolicy"),
        ("wrapped", "segfault", "segfault", 139, "retried"),
        ("wrapped", "stall", "dataloader_stall", 75, "retried"),
        ("wrapped", "oom", "host_oom", 137, "retried"),
        ("sidecar", "nan", "nan_loss", 0, "complete"),
        ("sidecar", "segfault", "segfault", 139, "retried"),
        ("sidecar", "oom", "host_oom", 137, "retried"),
    ],
)
def test_a_failure_is_named_everywhere(train, shape, fate, kind, exit_code, outcome):
    job, prometheus = train(shape, fate)
    dies_whole = job.run_in("trainer", "cat", "/sys/fs/cgroup/memory.oom.group").strip() == "1"
    job.go()
    trainer = job.ended("trainer")
    assert (trainer["exitCode"], job.outcome()) == (exit_code, outcome)
    if (shape, fate) == ("wrapped", "oom") and dies_whole:  # cgroup v2: only Kubernetes is left to tell
        assert trainer["reason"] == "OOMKilled"
        return
    assert kind in job.verdict()
    assert_one_page(job, prometheus, kind)
    assert prometheus.last("sidecar_job_running") == 0
    assert prometheus.last("sidecar_job_exit_code") == (143 if exit_code in (70, 75) else exit_code)
    assert job.status(job.watcher)["restartCount"] == 0


@pytest.mark.parametrize("shape", SHAPES)
def test_a_healthy_job_completes_and_pages_nobody(train, shape):
    job, prometheus = train(shape, "success")
    assert "step 30 loss 1.0333" in job.logs(), "kubectl logs is live"
    assert f"{job.name} is running" in job.run_in(job.watcher, "/opt/sidecar/bin/sidecar", "report")
    job.go()
    assert job.ended("trainer")["exitCode"] == 0
    assert "healthy" in job.verdict()
    assert job.outcome() == "complete"
    assert "100%|##########| finished" in job.logs()
    assert job.pod()["status"]["qosClass"] == "Guaranteed"
    assert prometheus.series("max_over_time(sidecar_incidents_total[10m]) > 0") == prometheus.pages() == []


@pytest.mark.parametrize("patch", [None, "stacks"])
def test_a_sidecar_reports_a_stall_and_leaves_the_trainer_alone(train, patch):
    job, prometheus = train("sidecar", "stall", patch)
    job.go()
    job.until(lambda: prometheus.last("sidecar_run_status") == 2)
    # Without the patch, a node with Yama refuses stacks.
    kind = "dataloader_stall" if patch or not prometheus.last('sidecar_blind_spot{code="stacks_refused"}') else "hang"
    assert_one_page(job, prometheus, kind)
    assert "running" in job.status("trainer")["state"]
    job.expire()
    assert job.ended("trainer")["exitCode"] == 143
    assert job.logs().count("SIGTERM: saving a checkpoint") == 1
    assert kind in job.verdict()
    assert job.outcome() == "retried"


def test_a_sidecar_outlives_a_kill_of_the_whole_training_container(train):
    """As an out-of-memory kill is under cgroup v2: nothing in the container gets to write a status."""
    job, prometheus = train("sidecar", "success")
    state = "import json; print(json.load(open('/run/sidecar-capture/job.json'))['pid'])"
    job.run_in("trainer", "sh", "-c", f"kill -KILL $(cut -d' ' -f4 /proc/$(python -c \"{state}\")/stat)")
    assert job.ended("trainer")["exitCode"] == 137
    assert "killed by SIGKILL" in job.verdict()
    assert_one_page(job, prometheus, "exit_error")  # not host_oom: the kernel has counted no such kill
    assert prometheus.last("sidecar_job_exit_code") == 137


@pytest.mark.parametrize("shape", SHAPES)
def test_a_trainer_that_dies_at_once_is_diagnosed(cluster, submit, shape):
    manifest = cluster.manifest(shape)
    set_variables(container(manifest, "trainer"), {"FATE": "instant"})
    job = submit(manifest)
    assert job.ended("trainer")["exitCode"] == 1
    assert "ValueError: no such data set" in job.verdict()


@pytest.mark.parametrize(
    ("arguments", "variables", "named", "watches"),
    [
        ([], {"SIDECAR_WEBHOOK": "this is no URL"}, "SIDECAR_WEBHOOK", True),
        (["--stal-after=5"], {}, "--stal-after", True),
        (["--config", "/etc/passwd"], {"SIDECAR_RULES": "/none.toml"}, "/none.toml", True),
        (["--report", "/opt/report.json"], {"SIDECAR_STATE_DIR": "/opt/state"}, "--report", True),
        (["--name"], {}, "--name", False),
    ],
    ids=["variable", "option", "files", "unwritable", "unreadable-command-line"],
)
def test_a_sidecar_with_a_wrong_setting_costs_the_trainer_nothing(
    cluster, submit, arguments, variables, named, watches
):
    manifest = cluster.manifest("sidecar")
    set_variables(container(manifest, "trainer"), {"FATE": "success" if watches else "flood"})
    set_variables(container(manifest, "sidecar"), variables)
    container(manifest, "sidecar")["args"] += arguments
    job = submit(manifest)
    job.until(lambda: "step" in job.logs() and named in job.logs("sidecar"))
    if watches:
        job.until(lambda: 'code="wrong_setting"' in get(f"http://{job.address}/metrics"))
    job.go()  # a flood is more than the volume holds
    assert job.ended("trainer")["exitCode"] == 0
    assert named in job.verdict()
    assert job.status("sidecar")["restartCount"] == 0
    assert job.outcome() == "complete"
