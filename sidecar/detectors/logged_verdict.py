"""Takes up a failure that `watch` measured and left in the log, such as a stall, of which the job printed nothing."""

import re

from sidecar.detectors.base import Context, Detector
from sidecar.detectors.log_errors.logged_error import LATE_STEPS
from sidecar.job.steps import Step
from sidecar.model import WATCH_KEY_PREFIX, Incident, Role, Severity
from sidecar.observations import Observation
from sidecar.observations.errors import LoggedVerdict

_ONLY_WAITED = re.compile(r"waiting for a rank on another node")


class LoggedVerdictDetector(Detector):
    wants = (LoggedVerdict, Step)
    per_attempt = True

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self._steps_since: dict[tuple[str, str], int] = {}
        """By key and log."""

    def observe(self, observation: Observation) -> None:
        if isinstance(observation, LoggedVerdict):
            self._take(observation)
        elif isinstance(observation, Step) and observation.gained:
            for key, source in list(self._steps_since):
                if source == observation.origin.source:
                    self._steps_since[key, source] += observation.gained
                    if self._steps_since[key, source] > LATE_STEPS:
                        self._resolve(key, source)

    def _take(self, verdict: LoggedVerdict) -> None:
        key, source = f"{WATCH_KEY_PREFIX}{verdict.kind}", verdict.evidence.source
        if verdict.resolved:
            self._resolve(key, source)
            return
        role = Role.CONSEQUENCE if _ONLY_WAITED.search(verdict.summary) else Role.CAUSE
        known = self.store.get(key)
        self._steps_since[key, source] = 0
        if known and known.failing and known.evidence[0].source != source and role is Role.CONSEQUENCE:
            return  # another node's log says more
        incident = Incident(
            kind=verdict.kind,
            severity=Severity.CRITICAL,
            role=role,
            summary=verdict.summary or f"The run failed with {verdict.kind}.",
            reason=f"`sidecar watch` saw this while the job ran. {verdict.reason}".strip(),
            advice=verdict.advice or "See that run's record with `sidecar report`.",
            step=self.job.progress.step,
            evidence=(verdict.evidence,),
        )
        self.store.put(key, incident)

    def _resolve(self, key: str, source: str) -> None:
        self._steps_since.pop((key, source), None)
        if all(other != key for other, _ in self._steps_since):
            self.store.resolve(key)
