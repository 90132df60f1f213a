import json
import os
import random
import re
import subprocess
from html.parser import HTMLParser
from pathlib import Path

import pytest
from msgspec.structs import replace

from sidecar.model import Checkpoint, GpuReading, JobReport, NodeReport
from sidecar.observations.hardware import GpuSweep
from sidecar.record.archive import read_report, read_series
from sidecar.render.axis import Axis
from sidecar.render.chart import Across, NamedCurve, chart
from sidecar.render.page import page
from sidecar.render.run_charts import RunCharts
from tests.live import require
from tests.render import stories
from tests.render.stories import ASSERT
from tests.replay import Replay

MARKUP = "</pre></title><script>document.title='hit'</script><img src=x onerror=alert(1)>"


class Document(HTMLParser):
    def __init__(self, html):
        super().__init__()
        self.elements, self.text = [], ""
        self.feed(html)

    def handle_starttag(self, tag, attributes):
        self.elements.append((tag, dict(attributes)))

    def handle_data(self, data):
        self.text += data


@pytest.fixture(scope="module")
def html():
    replay = Replay()
    for step in range(1, 41):
        replay.print(f"step {step} loss {1 / step if step < 40 else 'nan'}")
        gpus = [GpuReading(index=i, uuid=f"GPU-{i}", utilization_ratio=0.9, memory_used_bytes=2**34) for i in (0, 1)]
        replay.observe(GpuSweep(gpus=tuple(gpus)))
        replay.wait(1)
    replay.print(f"{MARKUP}\n{ASSERT} {MARKUP}")
    report = replay.exit(1)
    stacks = [{"pid": 5, "rank": 1, "thread": MARKUP, "frames": ["read (data.py:3)"]}]
    report.root_cause.details["stacks"] = stacks
    history = replay.engine.history()
    node = NodeReport(host=MARKUP, run_id="n", state="running", status="failed")
    report = replace(
        report,
        working_dir=MARKUP,
        attempts=(replace(report.attempts[0], name=MARKUP), replace(report.attempts[0], number=2)),
        checkpoints=(Checkpoint(path=f'"{MARKUP}', step=20, state="good", reason=MARKUP),),
        job=JobReport(id=MARKUP, launch="n", status="failed", root_cause=report.root_cause, nodes=(node,)),
    )
    losses = history.losses | {f'"{MARKUP}': [(1, 1.0)]}
    spans = history.attempts | {2: replace(history.attempts[1], start=40, losses=[(1, 1.0)])}
    return page(report, replace(history, losses=losses, validation_losses={MARKUP: [(5, "nan")]}, attempts=spans))


def words_of(story):
    return " ".join(Document(page(*story).partition("<body>")[2]).text.split())


def drawn(values):
    return chart("loss", [NamedCurve("loss", list(enumerate(values)))], Across(Axis(0, len(values)), "step", []), str)


def heights(line):
    return [float(y) for _, y in re.findall(r"[ML](\S+) ([^MLh]+)", line.path)]


def test_chromium_shows_the_verdict_first_and_log_text_as_text_and_asks_for_nothing(html, tmp_path):
    (tmp_path / "run.html").write_text(html)
    quiet = ["--disable-background-networking", "--disable-component-update", "--disable-sync", "--disable-quic"]
    command = [require("chromium"), "--headless", "--disable-gpu", "--no-first-run", *quiet]
    command += ["--host-resolver-rules=MAP * ~NOTFOUND", f"--user-data-dir={tmp_path}/profile"]
    command += ["--no-sandbox"] * (os.geteuid() == 0)
    command += [f"--log-net-log={tmp_path}/net.json", "--dump-dom", (tmp_path / "run.html").as_uri()]
    shown = Document(subprocess.run(command, capture_output=True, text=True, check=True).stdout)

    tags = [tag for tag, _ in shown.elements]
    sections = [attributes["id"] for _, attributes in shown.elements if "id" in attributes]
    assert sections[:3] == ["verdict", "nodes", "main-chart"]
    assert tags.count("figure") == 5
    assert not {"script", "img"} & set(tags)
    assert all(text in shown.text for text in ("test: failed", MARKUP, "read (data.py:3)", "GPU 1"))
    requests = [event.get("params", {}) for event in json.loads((tmp_path / "net.json").read_text())["events"]]
    assert not [request for request in requests if request.get("initiator") in ("null", "file://")]


def test_the_page_refers_to_nothing_outside_itself(html):
    links = [
        value
        for _, attributes in Document(html).elements
        for key, value in attributes.items()
        if key in ("href", "src")
    ]
    assert links
    assert all(link.startswith(("#", "data:")) for link in links)
    assert not re.search(r"url\(|@import", html)


def test_incidents_and_the_nan_are_marked_on_the_curve(html):
    classes = [attributes.get("class") for _, attributes in Document(html).elements]
    assert "non-finite" in classes
    assert "mark critical" in classes


def test_any_values_fit_the_chart():
    odd = [0.0, 1.0, 1 + 2e-16, -1.0, 5e-324, 1e-310, 1.7e308, -1.7e308, 2e34, "nan", "inf"]
    choose = random.Random(0)
    for _ in range(2000):
        values = choose.choices(odd, k=choose.randint(1, 6))
        result = drawn(values)
        ys = heights(result.lines[0])
        assert len(ys) == sum(not isinstance(value, str) for value in values), values
        assert all(0 <= y <= 100 for y in ys + [y for y, _ in result.y_ticks]), values
        assert len(result.y_ticks) <= 9, values


@pytest.mark.parametrize("sign", [1, -1])
@pytest.mark.parametrize("wild", [range(1), range(60, 61), range(99, 100), range(40, 100)])
def test_huge_readings_do_not_flatten_the_curve(wild, sign):
    result = drawn([2e34 if step in wild else sign * (2 - step / 100) for step in range(100)])
    usual = [y for step, y in enumerate(heights(result.lines[0])) if step not in wild]
    assert max(usual) - min(usual) > 80
    assert result.lines[0].off_scale and result.notes == ["▲ off the scale, to 2e+34"]


@pytest.mark.parametrize("loss", [lambda step: 11 * 0.95**step, lambda step: 1 if step < 50 else 9, lambda step: step])
def test_an_ordinary_fall_or_rise_is_drawn_whole(loss):
    assert not drawn([float(loss(step)) for step in range(100)]).lines[0].off_scale


def test_a_nan_is_told_with_its_curves_and_checkpoints():
    story = stories.nan_with_checkpoints()
    loss, norm, rate = RunCharts(*story).by_steps()
    assert ([line.name for line in loss.lines], norm.title, rate.title) == (
        ["loss", "val_loss"],
        "Gradient norm",
        "Learning rate",
    )
    at = loss.across.axis
    assert {i.kind: x for x, i in loss.across.marks}["nan_gradient"] == at(2190) == loss.lines[0].not_finite[0][0]
    assert [incident.kind for _, incident in loss.marks] == ["device_assert", "nan_loss"]
    judged = {x: checkpoint.state for x, checkpoint in loss.across.checkpoints if checkpoint.state != "unverified"}
    assert judged == {at(2000): "good", at(2400): "ruined", at(2800): "ruined"}
    text = words_of(story)
    assert "resume here" in text and "Pace1.2 s a step" in text and "Time left" not in text


def test_a_divergence_is_marked_where_the_rise_began_and_later_checkpoints_are_ruined():
    across = RunCharts(*stories.divergence()).by_steps()[0].across
    [(began, incident)] = across.marks
    assert incident.kind == "divergence" and across.axis(1890) <= began <= across.axis(1950)
    assert all((checkpoint.state == "ruined") == (x > began) for x, checkpoint in across.checkpoints)


def test_a_running_job_shows_the_time_left_at_its_present_pace():
    run = stories.Training("resumed")
    run.wait(3600, tick=600)
    run.train(3000, 3500)
    assert "Time left~10 min to step 4,000" in words_of(run.shown())
    run.wait(90)
    assert "No step for1m 30s" in (text := words_of(run.shown())) and "Time left" not in text


def test_each_attempt_has_its_part_of_the_curve_its_own_steps_and_its_own_checkpoints():
    across = RunCharts(*stories.restart()).by_steps()[0].across
    first, second = across.bands
    assert (first.name, second.name, first.right) == ("attempt 1", "attempt 2", second.left)
    assert (second.left, "1,210") in across.ticks
    assert [c.step for x, c in sorted(across.checkpoints, key=lambda pair: pair[0]) if x > second.left] == [
        1600,
        2000,
        2400,
    ]
    assert [x for x, c in across.checkpoints if c.step == 2000] == [x for x, tick in across.ticks if tick == "2,000"]


def test_a_sweep_names_its_bad_trial():
    story = stories.sweep()
    loss, trials, *_ = RunCharts(*story).by_steps()
    assert [band.name for band in loss.across.bands if band.failed] == ["trial 1"]
    assert [incident.kind for _, incident in loss.marks] == ["nan_loss"]
    assert [line.failed for line in trials.lines] == [False, True, False, False]
    assert words_of(story).startswith("lr-sweep finished with warnings 3 of 4 trials are fine; trial 1 went NaN")


def test_trials_that_take_turns_are_not_drawn_as_one_curve():
    replay = Replay()
    for step in range(1, 30):
        replay.print(f"trial 0 step {step} loss {1 / step}\ntrial 1 step {step} loss {5 + 1 / step}")
    [only] = RunCharts(replay.report, replay.engine.history()).by_steps()
    assert [line.name for line in only.lines] == ["trial 0", "trial 1"]


def test_a_waiting_nodes_page_leads_with_the_culprit_and_the_pace():
    text = words_of(stories.stall_on_another_node())
    assert text.startswith("llama-8b is FAILING: dataloader_stall on n3, rank 2")
    assert "n3 the cause: dataloader_stall n1 this page waiting for another node n2 waiting" in text
    assert (
        text.index("Pace, in steps per minute") < text.index("No step for6m 40s") < text.index("The job's root cause")
    )


def test_a_run_that_could_not_be_seen_is_not_shown_as_healthy():
    replay = Replay()
    replay.print("hello")
    document = Document(page(replay.exit(0), replay.engine.history()))
    assert "test: unknown" in document.text and "no loss was visible" in document.text
    assert ("section", {"id": "verdict", "class": "card unknown"}) in document.elements


def test_a_record_of_the_first_release_has_its_curve_and_marks():
    [folder] = (Path(__file__).parents[1] / "fixtures/record-format-1/runs").iterdir()
    story = read_report(folder, 0), read_series(folder).history
    loss = RunCharts(*story).by_steps()[0]
    assert heights(loss.lines[0]) and loss.across.marks
    assert story[0].root_cause.summary in words_of(story)
