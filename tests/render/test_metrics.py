import math
import os
import re
import subprocess

import pytest
from msgspec.structs import replace
from prometheus_client.parser import text_string_to_metric_families

from sidecar import __version__
from sidecar.model import BlindSpot, GpuReading, JobReport, Kind, Progress
from sidecar.render.metrics import MAX_LOSS_NAMES, exposition
from tests.live import FIXTURES, ROOT, require
from tests.outputs.story import START, failure, moment, snapshot, warning
from tests.replay import Replay

GOLDEN = FIXTURES / "exposition/everything.prom"
GPU = GpuReading(
    index=0,
    uuid="GPU-0",
    name="H100",
    utilization_ratio=0.93,
    memory_used_bytes=2**30,
    memory_total_bytes=2**36,
    power_watts=412.5,
    power_limit_watts=700,
    temperature_celsius=64,
)
EVERYTHING = replace(
    snapshot(
        failure(first_seen=moment(START - 5)),
        warning(id=2, first_seen=moment(START - 30)),
        labels={"team": "vision"},
        state="exited",
        exit_code=1,
        progress=Progress(step=10, total_steps=100, epoch=1, losses={"cls": 0.5}, learning_rate=1e-3, grad_norm=2),
        blind_spots=(BlindSpot("no_stacks", "Stacks were refused."),),
    ),
    steps_total=10,
    last_progress_at=START - 10,
    seconds_per_step=5.0,
    validation_losses={"val_loss": 0.75},
    checkpoint_saved_at=1_800_000_000.0,
    incidents_total={Kind.NAN_LOSS: 1, Kind.DISK_FULL: 1},
    cpu_seconds=12.5,
    memory_bytes=2**20,
    memory_limit_bytes=2**32,
    gpus=(GPU,),
    xid_counts={"GPU-0": {48: 0, 79: 1}},
    sources_up={"gpu": True, "stacks": False},
)


def samples(of, name=None):
    families = text_string_to_metric_families(exposition(of).decode())
    return [sample for family in families for sample in family.samples if name in (None, sample.name)]


def test_the_exposition_matches_the_golden_file():
    """UPDATE_GOLDEN=1 rewrites it."""
    text = exposition(EVERYTHING).decode().replace(f'version="{__version__}"', 'version="VERSION"')
    if os.environ.get("UPDATE_GOLDEN"):
        GOLDEN.write_text(text)
    assert text == GOLDEN.read_text()


def test_promtool_finds_no_fault():
    subprocess.run([require("promtool"), "check", "metrics"], input=exposition(EVERYTHING), check=True)


def test_the_reference_lists_every_metric_with_its_type_and_labels():
    rows = re.findall(r"^\| `(sidecar_\w+)` \| (\w+) \|(.*?)\|", (ROOT / "docs/metrics.md").read_text(), re.M)
    identity = "`run_id` `host` `team`"
    documented = {
        name: (kind, {"run", *re.findall(r"`(\w+)`", labels.replace("identity", identity))})
        for name, kind, labels in rows
    }
    families = text_string_to_metric_families(exposition(EVERYTHING).decode())
    assert documented == {f.samples[0].name: (f.type, set(f.samples[0].labels)) for f in families}


def test_what_is_not_known_is_absent_and_every_kind_starts_at_zero():
    start = snapshot(state="unknown")
    names = {sample.name for sample in samples(start)}
    assert not [name for name in names if name.startswith(("sidecar_training", "sidecar_job", "sidecar_gpu"))]
    assert "sidecar_incident_first_seen_timestamp_seconds" not in names
    for name in ("sidecar_incident_active", "sidecar_incidents_total", "sidecar_root_cause"):
        assert {(sample.labels["kind"], sample.value) for sample in samples(start, name)} == {(k, 0) for k in Kind}


@pytest.mark.parametrize(("loss", "check"), [("nan", math.isnan), ("-inf", lambda value: value == -math.inf)])
def test_a_loss_that_is_not_finite_is_exported_as_it_is(loss, check):
    [sample] = samples(snapshot(progress=Progress(loss=loss)), "sidecar_training_loss")
    assert sample.labels["name"] == "loss" and check(sample.value)


def test_loss_names_are_capped():
    many = Progress(losses={f"loss{number}": 1.0 for number in range(500)})
    assert len(samples(snapshot(progress=many), "sidecar_training_loss")) == MAX_LOSS_NAMES


def test_any_run_name_stays_a_label_value():
    assert {sample.labels["run"] for sample in samples(snapshot(run='a"} 1\n\\b\udcff'))} == {'a"} 1\n\\b\\udcff'}


def test_the_culprit_may_be_a_node_that_cannot_be_scraped():
    cause = replace(EVERYTHING.report.root_cause, host="n2", run_id="lost", rank=None)
    report = replace(EVERYTHING.report, job=JobReport(id="118", launch="a", status="failed", root_cause=cause))
    assert b'{culprit_host="n2",culprit_rank="unknown",host="node-3"' in exposition(replace(EVERYTHING, report=report))


def test_the_time_left_of_a_resumed_run_goes_by_the_steps_that_were_watched():
    run = Replay()
    for step in range(9000, 9011):
        run.print(f"step {step}/10000 loss {1000 / step}")
        run.wait(2)
    families = text_string_to_metric_families(exposition(run.engine.snapshot()).decode())
    assert [f.samples[0].value for f in families if f.name == "sidecar_run_remaining_seconds"] == [2 * 990]
