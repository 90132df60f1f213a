"""The snapshot as Prometheus metrics."""

from collections.abc import Iterable, Iterator, Mapping
from datetime import datetime
from functools import lru_cache
from itertools import islice

from prometheus_client import generate_latest
from prometheus_client.core import Metric
from prometheus_client.registry import Collector

from sidecar import __version__
from sidecar.incidents.announcer import is_advisory
from sidecar.incidents.causes import cause_score
from sidecar.model import WARNING_ONLY_KINDS, Kind, Number, Report, Severity, Snapshot
from sidecar.parsing.names import MAX_LOSS_NAMES
from sidecar.render.words import job_cause

CONTENT_TYPE = "text/plain; version=0.0.4; charset=utf-8"
MAX_LABEL_CHARS = 256
MAX_CACHED_FAMILIES = 128
STATUS_CODES = {"healthy": 0, "degraded": 1, "failed": 2}

Labels = dict[str, str]
Samples = Iterable[tuple[Labels, Number | None]]
KnownSamples = tuple[tuple[tuple[tuple[str, str], ...], Number], ...]

GPU_GAUGES = {
    "utilization_ratio": "Share of the time in which some kernel ran.",
    "memory_used_bytes": "GPU memory in use.",
    "memory_total_bytes": "GPU memory installed.",
    "power_watts": "Power that the GPU draws.",
    "power_limit_watts": "Power that the GPU may draw.",
    "temperature_celsius": "Temperature of the GPU.",
}


def exposition(snapshot: Snapshot) -> bytes:
    """All metrics, in the text format 0.0.4."""
    return b"".join(_Families(snapshot).all())


def identity(report: Report) -> Labels:
    """The labels that tell this node's run from all others, on metrics and on alerts."""
    labels = {**report.labels, "run": report.run, "run_id": report.run_id, "host": report.host}
    return {name: _label_value(value) for name, value in labels.items() if value}


class _OneFamily(Collector):
    def __init__(self, family: Metric) -> None:
        self._family = family

    def collect(self) -> list[Metric]:
        return [self._family]


@lru_cache(MAX_CACHED_FAMILIES)
def _family_text(run: str, name: str, meaning: str, series: KnownSamples) -> bytes:
    """Cached, because most of a scrape's several hundred samples are as they were at the last."""
    kind = "counter" if name.endswith("_total") else "gauge"
    family = Metric(f"sidecar_{name.removesuffix('_total')}", meaning, kind)
    for labels, value in series:
        cleaned = {key: _label_value(text) for key, text in (("run", run), *labels)}
        family.add_sample(f"sidecar_{name}", cleaned, float(value))
    return generate_latest(_OneFamily(family))


class _Families:
    def __init__(self, snapshot: Snapshot) -> None:
        self._snapshot, self._report = snapshot, snapshot.report

    def all(self) -> Iterator[bytes]:
        for group in (self._run, self._incidents, self._training, self._job, self._gpus, self._sources):
            yield from group()

    def _family(self, name: str, meaning: str, series: Samples) -> bytes:
        """Values that are not known are left out."""
        known = tuple((tuple(labels.items()), value) for labels, value in series if value is not None)
        return _family_text(self._report.run, name, meaning, known) if known else b""

    def _single(self, name: str, meaning: str, value: Number | None, labels: Labels | None = None) -> bytes:
        return self._family(name, meaning, [(labels or {}, value)])

    def _run(self) -> Iterator[bytes]:
        """Each carries the identity: alerts get it without a join, and a rerun on the same port hides nothing."""
        report, who = self._report, identity(self._report)
        root = report.root_cause
        advised = {incident.kind for incident in report.incidents if is_advisory(incident)}
        yield self._single("run_info", "The run's identity. Always 1.", 1, {**who, "version": __version__})
        yield self._single("run_status", "0 healthy, 1 degraded, 2 failed.", STATUS_CODES[report.status], who)
        yield self._single("run_ended", "1 once the job or the watch has ended.", report.state != "running", who)
        yield self._single("run_start_timestamp_seconds", "When the watch began.", _seconds(report.started_at), who)
        yield self._single(
            "run_last_seen_timestamp_seconds",
            "The present while the run is watched, and then its end.",
            _seconds(report.ended_at) or self._snapshot.now,
            who,
        )
        yield self._single(
            "run_remaining_seconds",
            "Time to the last planned step, at the mean pace so far.",
            _remaining_seconds(self._snapshot),
            who,
        )
        yield self._family(
            "run_cause_score",
            "Above 0 for the root cause. Among a job's nodes, the highest is the likeliest origin.",
            (
                ({**who, "kind": kind}, cause_score(root, report) if root and root.kind is kind else 0)
                for kind in Kind
                if kind not in WARNING_ONLY_KINDS
            ),
        )
        if cause := job_cause(report):
            rank = "unknown" if cause.rank is None else str(cause.rank)
            yield self._single(
                "run_culprit_timestamp_seconds",
                "The present, while the whole job's root cause is put down to this host and rank.",
                self._snapshot.now,
                {**who, "culprit_host": cause.host or "unknown", "culprit_rank": rank},
            )
        yield self._family(
            "run_warning",
            "1 while a warning is open that is worth a message.",
            (({**who, "kind": kind}, kind in advised) for kind in Kind),
        )

    def _incidents(self) -> Iterator[bytes]:
        snapshot, report = self._snapshot, self._report
        active = {(incident.kind, incident.severity) for incident in report.incidents if not incident.resolved}
        root_kind = report.root_cause.kind if report.root_cause else None
        yield self._family(
            "incident_active",
            "1 while an incident of this kind and severity is open.",
            (
                ({"kind": kind, "severity": severity}, (kind, severity) in active)
                for kind in Kind
                for severity in Severity
            ),
        )
        yield self._family(
            "incidents_total",
            "Times that an incident of this kind opened.",
            (({"kind": kind}, snapshot.incidents_total.get(kind, 0)) for kind in Kind),
        )
        yield self._family(
            "root_cause", "1 for the kind of the root cause.", (({"kind": kind}, kind is root_kind) for kind in Kind)
        )
        yield self._family(
            "incident_first_seen_timestamp_seconds",
            "When the oldest open incident of this kind began, or else the latest.",
            (({"kind": kind}, _first_seen(report, kind)) for kind in Kind),
        )
        yield self._single("device_asserts_total", "GPU kernel assertion messages.", snapshot.device_asserts_total)

    def _training(self) -> Iterator[bytes]:
        snapshot, progress = self._snapshot, self._report.progress
        losses: Mapping[str, Number | None] = progress.losses or {"loss": progress.loss}
        yield self._single("training_step", "The step as printed. It may restart each epoch.", progress.step)
        yield self._single("training_planned_steps", "The last step, as printed.", progress.total_steps)
        yield self._single("training_steps_total", "Training steps made. It never goes back.", snapshot.steps_total)
        yield self._single("training_epoch", "The epoch as printed.", progress.epoch)
        yield self._single(
            "training_last_progress_timestamp_seconds", "When the job last moved on.", snapshot.last_progress_at
        )
        yield self._single(
            "checkpoint_last_saved_timestamp_seconds",
            "When the job last saved a checkpoint.",
            snapshot.checkpoint_saved_at,
        )
        yield self._family(
            "training_loss",
            "The last training loss, which may be NaN or infinite.",
            (({"name": name}, value) for name, value in islice(losses.items(), MAX_LOSS_NAMES)),
        )
        yield self._family(
            "validation_loss",
            "The last validation or test loss, which may be NaN or infinite.",
            (({"name": name}, value) for name, value in snapshot.validation_losses.items()),
        )
        yield self._single("training_learning_rate", "The last learning rate.", progress.learning_rate)
        yield self._single("training_gradient_norm", "The last gradient norm.", progress.grad_norm)

    def _job(self) -> Iterator[bytes]:
        snapshot, report = self._snapshot, self._report
        running = None if report.state == "unknown" else report.state == "running"
        yield self._single("job_running", "1 while the job runs, 0 once it has ended.", running)
        yield self._single("job_exit_code", "The job's exit code, or 128 + N for signal N.", report.exit_code)
        yield self._single("job_cpu_seconds_total", "CPU time of the job's processes.", snapshot.cpu_seconds)
        yield self._single("job_memory_bytes", "Memory of the job's processes.", snapshot.memory_bytes)
        yield self._single("job_memory_limit_bytes", "Memory that the job may use.", snapshot.memory_limit_bytes)

    def _gpus(self) -> Iterator[bytes]:
        gpus = self._snapshot.gpus
        labels = {gpu.uuid: {"gpu": str(gpu.index), "uuid": gpu.uuid} for gpu in gpus}
        yield self._family(
            "gpu_info",
            "One for each of the job's GPUs. Always 1.",
            (({**labels[gpu.uuid], "name": gpu.name or ""}, 1) for gpu in gpus),
        )
        for field, meaning in GPU_GAUGES.items():
            yield self._family(f"gpu_{field}", meaning, ((labels[gpu.uuid], getattr(gpu, field)) for gpu in gpus))
        yield self._family(
            "gpu_xid_errors_total",
            "Xid errors that the driver reported.",
            (
                ({"gpu": "", "uuid": uuid, **labels.get(uuid, {}), "xid": str(code)}, count)
                for uuid, counts in self._snapshot.xid_counts.items()
                for code, count in sorted(counts.items())
            ),
        )

    def _sources(self) -> Iterator[bytes]:
        snapshot = self._snapshot
        yield self._family(
            "source_up",
            "1 while this source of observations works.",
            (({"source": source}, up) for source, up in snapshot.sources_up.items()),
        )
        yield self._family(
            "blind_spot",
            "1 for each thing that cannot be observed.",
            (({"code": code}, 1) for code in sorted({spot.code for spot in self._report.blind_spots})),
        )
        yield self._single(
            "output_dropped_bytes_total",
            "Bytes of the job's output that were not analysed.",
            snapshot.output_dropped_bytes,
        )


def _label_value(text: str) -> str:
    """Names taken from a command line or a path need not be valid UTF-8, and one such value would fail the scrape."""
    return text[:MAX_LABEL_CHARS].encode(errors="backslashreplace").decode()


def _seconds(moment: datetime | None) -> float | None:
    return moment.timestamp() if moment else None


def _first_seen(report: Report, kind: Kind) -> float | None:
    incidents = [incident for incident in report.incidents if incident.kind is kind]
    chosen = [incident for incident in incidents if not incident.resolved] or incidents[-1:]
    return _seconds(chosen[0].first_seen) if chosen else None


def _remaining_seconds(snapshot: Snapshot) -> float | None:
    progress, seconds_per_step = snapshot.report.progress, snapshot.seconds_per_step
    if not (progress.step and progress.total_steps and seconds_per_step):
        return None
    return max(0, round((progress.total_steps - progress.step) * seconds_per_step))
