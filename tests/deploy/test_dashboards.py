import json
import re
from urllib.parse import urlencode

from grafana import run
from grafana.generate import FOLDER, dashboards
from tests import nvml
from tests.checkpoints import save
from tests.live import get, python, until
from tests.receivers import RealPrometheus

RANGES = {"$__range_s": "600", "$__range": "10m", "$__rate_interval": "1m"}
ALL = dict.fromkeys(("$namespace", "$user", "$job_id", "$run", "$instance"), ".*")
TRAINER = """
import os, shutil, time
checkpoint = shutil.copy("weights", os.environ["RUIN"] + "-step-0.safetensors")
print("Saving checkpoint to", checkpoint)
for step in range(1, 100000):
    loss = "nan" if os.path.exists(os.environ["RUIN"]) else f"{1 + 1 / step:.4f}"
    print(f"[rank3]: epoch 1 step {step}/100000 loss {loss} lr 0.001 grad_norm 1.5 val_loss 1.25")
    time.sleep(0.05)
"""


def boards():
    return {path.stem: json.loads(path.read_text()) for path in FOLDER.glob("*.json")}


def filled(text, values):
    return re.sub(r"\$\w+", lambda variable: (RANGES | ALL | values)[variable[0]], text)


def queries(**values):
    """Each query without its default of 0, by board and title, with the labels that its legend or its table shows."""
    values = {f"${name}": value for name, value in values.items()}
    for name, board in boards().items():
        own = values if name == "fleet" else {"$run": "ruined"} | values
        for panel in board["panels"]:
            columns = [c for step in panel.get("transformations", ())[1:] for c in step["options"]["renameByName"]]
            for target in panel.get("targets", ()):
                labels = {*columns, *re.findall(r"{{(\w+)}}", target.get("legendFormat", ""))} - {"Value"}
                yield (
                    (name, panel["title"], target["refId"]),
                    filled(target["expr"].replace("or vector(0)", ""), own),
                    labels,
                )
        for marks in board["annotations"].get("list", ()):
            yield (name, marks["name"], ""), filled(marks["expr"], own), {"kind"}


def test_the_committed_json_is_what_the_generator_makes():
    assert {path: path.read_text() for path in FOLDER.glob("*.json")} == dashboards(), "python -m grafana.generate"


def test_the_dashboards_are_linked_and_use_only_the_chosen_data_source():
    assert f"/d/{run.UID}?var-run=" in json.dumps(boards()["fleet"])
    for board in boards().values():
        assert board["links"][0]["tags"] == board["tags"]
        assert board["templating"]["list"][0]["type"] == "datasource"
        assert set(re.findall(r'"type": "prometheus", "uid": "(.*?)"', json.dumps(board))) == {"${datasource}"}


def test_every_query_has_data_in_a_real_prometheus_and_obeys_the_variables(lab):
    gpus = nvml.build(lab.folder / "nvml")
    save(lab.folder / "weights")
    flags = "--label", "namespace=lab", "--label", "user=ada", "--stacks", "off"
    ruined, throttled = (
        lab.watch(python(TRAINER), "--name", name, *flags, env=gpus | {"RUIN": name})
        for name in ("ruined", "throttled")
    )
    prometheus = RealPrometheus(lab, [ruined.address, throttled.address])
    until(lambda: ruined.metric("sidecar_gpu_xid_errors_total") == 0 and ruined.metric("sidecar_training_step"))
    (lab.folder / "ruined").touch()
    nvml.answer(lab.folder / "nvml", gpu=0, throttle=0x40)
    nvml.xid(lab.folder / "nvml", 13)
    waiting = {title: (expr, labels) for title, expr, labels in queries(namespace="lab", user="ada")}

    def all_answered():
        for title, (expr, labels) in list(waiting.items()):
            if any(labels <= series["metric"].keys() for series in prometheus.query(expr)):
                del waiting[title]
        return not waiting

    try:
        until(all_answered, 120)
    finally:
        assert not list(waiting)
    for variable in ("namespace", "user", "job_id", "run"):
        assert not [title for title, expr, _ in queries(**{variable: "another"}) if prometheus.query(expr)], variable
    answers = {title[1]: prometheus.query(expr) for title, expr, _ in queries(job_id="ruined")}
    for title in ("Failing runs, and why", "At fault"):
        [shown] = [series["metric"] for series in answers[title]]
        assert (shown["kind"], shown["culprit_host"], shown["culprit_rank"]) == ("nan_loss", shown["host"], "3")
    assert 0 <= float(answers["Since last checkpoint"][0]["value"][1]) < 300

    for board in boards().values():
        for variable in board["templating"]["list"][1:]:
            selector, label = re.fullmatch(r"label_values\((.*), (\w+)\)", variable["query"]).groups()
            match = urlencode({"match[]": filled(selector, {"$run": "ruined"})})
            assert json.loads(get(f"{prometheus.url}/api/v1/label/{label}/values?{match}"))["data"], label
