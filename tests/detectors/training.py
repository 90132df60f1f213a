"""Shorthands for the tests of progress and numeric health."""

import math
import random

import msgspec

from sidecar.model import Report
from sidecar.observations import LogChunk, LogEnd, Reading
from tests.replay import Replay


def train(replay, losses, start=1, prefix="", source="stdout", suffix=""):
    for step, loss in enumerate(losses, start):
        replay.print(f"{prefix}step {step} loss {loss}{suffix}", source)


def record(step, loss=1.0, source="metrics.csv", **fields):
    return Reading(source=source, from_file=True, step=step, losses={"train_loss": loss}, **fields)


def incidents(replay, kind):
    return [incident for incident in replay.report.incidents if incident.kind is kind]


def scanned(**logs):
    """Finished logs, one after another."""
    replay = Replay(live=False)
    for source, text in logs.items():
        replay.observe(LogChunk(source=source, data=text.encode()), LogEnd(source=source))
    replay.finish()
    return replay


def curve_log(change=None, last=1000, first=1, line="step {step} loss {loss:.4f} lr {rate:g} grad_norm {norm:.3f}"):
    """A loss that falls from 10.8 to 2. `change(step, loss)` returns the values that differ at that step."""
    noise, lines = random.Random(first), []
    for step in range(first, last + 1):
        values = {"loss": 2 + 8.8 * math.exp(-step / 60), "norm": 1 + noise.random() / 10, "rate": 3e-4}
        values |= (change and change(step, values["loss"])) or {}
        values["loss"] *= 1 + noise.gauss(0, 0.005)
        lines.append(line.format(step=step, epoch=1 + (step - 1) // 100, batch=1 + (step - 1) % 100, **values) + "\n")
    return "".join(lines)


def after(onset, until=math.inf, **values):
    return lambda step, loss: values if onset < step <= until else None


def told(report):
    return [(incident.kind, incident.severity, incident.step, incident.resolved) for incident in report.incidents]


def restarted(replay):
    """A new monitor that carries on from the record of this one."""
    successor, snapshot = Replay(), replay.engine.snapshot()
    report = msgspec.json.decode(msgspec.json.encode(snapshot.report), type=Report)
    successor.engine.restore(report, snapshot.steps_total, replay.engine.history())
    return successor
