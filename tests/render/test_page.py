import json
import os
import re
import subprocess
from html.parser import HTMLParser

import pytest

from sidecar.model import GpuReading
from sidecar.observations.hardware import GpuSweep
from sidecar.render import chart
from sidecar.render.page import page
from tests.live import require
from tests.replay import Replay

MARKUP = "</pre></title><script>document.title='hit'</script><img src=x onerror=alert(1)>"
ASSERT = "Loss.cu:111: block: [0,0,0], thread: [1,0,0] Assertion `input_val >= zero && input_val <= one` failed."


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
    return page(report, replay.engine.history())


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
    assert sections[:3] == ["verdict", "chain", "losses"]
    assert tags.count("svg") == 3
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


@pytest.mark.parametrize("values", [[1.0], ["nan"], [0.0, 0.0], [-1.7e308, 1.7e308], [5e-324, 1.7e308], [1, "inf", 2]])
def test_any_values_fit_the_canvas(values):
    drawn = chart.chart("loss", {"loss": list(enumerate(values))}, [], str, str)
    points = re.findall(r"[ML](\S+) ([^MLh]+)", drawn.lines[0].path)
    assert len(points) + len(drawn.non_finite) == len(values)
    assert all(chart.LEFT <= float(x) <= chart.RIGHT and chart.TOP <= float(y) <= chart.BOTTOM for x, y in points)
