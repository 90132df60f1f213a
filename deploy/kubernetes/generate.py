"""Wraps the alert rules, their routing and the dashboards as Kubernetes objects.

Run it: python deploy/kubernetes/generate.py
"""

import json
import re
import textwrap
from pathlib import Path
from typing import Any

import yaml

ROOT = Path(__file__).resolve().parents[2]
FOLDER = Path(__file__).resolve().with_name("monitoring")
RULES, DASHBOARDS = "deploy/prometheus/alerts.yml", "grafana/dashboards/*.json"
ROUTING = "deploy/alertmanager/alertmanager.yml"
RECEIVERS_SECRET = "training-sidecar-receivers"
HEADER = "# Generated from {} by deploy/kubernetes/generate.py. Do not edit.\n"

PROMETHEUS_RULE = """\
apiVersion: monitoring.coreos.com/v1
kind: PrometheusRule
metadata:
  name: training-sidecar
spec:
"""
CONFIG_MAP = """\
apiVersion: v1
kind: ConfigMap
metadata:
  name: training-sidecar-dashboards
  labels:
    grafana_dashboard: "1"
data:
"""


def manifests() -> dict[Path, str]:
    rules = textwrap.indent((ROOT / RULES).read_text(encoding="utf-8"), "  ")
    # Grafana's loader puts every ConfigMap's files in one folder, hence the prefix.
    dashboards = "".join(
        f"  training-sidecar-{path.name}: |\n    {json.dumps(json.loads(path.read_bytes()), separators=(',', ':'))}\n"
        for path in sorted(ROOT.glob(DASHBOARDS))
    )
    return {
        FOLDER / "prometheus-rule.yaml": HEADER.format(RULES) + PROMETHEUS_RULE + rules,
        FOLDER / "dashboards.yaml": HEADER.format(DASHBOARDS) + CONFIG_MAP + dashboards,
        FOLDER / "alertmanager-config.yaml": HEADER.format(ROUTING) + yaml.safe_dump(_routing(), sort_keys=False),
    }


def _routing() -> dict[str, Any]:
    config = yaml.safe_load((ROOT / ROUTING).read_text(encoding="utf-8"))
    # A cluster's Alertmanager also has other alerts, which these routes must not take.
    route = {**config["route"], "matchers": ['run=~".+"']}
    inhibit_rules = [
        {
            "sourceMatch": _matchers(rule["source_matchers"]),
            "targetMatch": _matchers([*rule["target_matchers"], 'run=~".+"']),
            "equal": rule["equal"],
        }
        for rule in config["inhibit_rules"]
    ]
    receivers = [_receiver(receiver) for receiver in config["receivers"]]
    return {
        "apiVersion": "monitoring.coreos.com/v1alpha1",
        "kind": "AlertmanagerConfig",
        "metadata": {"name": "training-sidecar"},
        "spec": {"route": _route(route), "inhibitRules": inhibit_rules, "receivers": receivers},
    }


def _route(route: dict[str, Any]) -> dict[str, Any]:
    converted = {re.sub("_(.)", lambda match: match[1].upper(), key): value for key, value in route.items()}
    converted["matchers"] = _matchers(route["matchers"])
    if "routes" in route:
        converted["routes"] = [_route(child) for child in route["routes"]]
    return converted


def _matchers(texts: list[str]) -> list[dict[str, str]]:
    parts = (re.split("(=~|!~|!=|=)", text, maxsplit=1) for text in texts)
    return [{"name": name, "matchType": operator, "value": json.loads(value)} for name, operator, value in parts]


def _receiver(receiver: dict[str, Any]) -> dict[str, Any]:
    """The operator leaves out the whole object until the Secret exists, so no alert goes to a placeholder."""
    name = receiver["name"]
    if "webhook_configs" not in receiver:
        return {"name": name}
    webhook = {"urlSecret": {"name": RECEIVERS_SECRET, "key": name}, "sendResolved": False}
    return {"name": name, "webhookConfigs": [webhook]}


if __name__ == "__main__":
    for path, text in manifests().items():
        path.write_text(text, encoding="utf-8")
