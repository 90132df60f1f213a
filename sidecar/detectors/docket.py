"""The cases that the log has raised, kept in step with the ledger."""

from msgspec.structs import replace

from sidecar.detectors.base import Run
from sidecar.detectors.cases import KEY_PREFIX, Case, key_of
from sidecar.incidents.store import MAX_INCIDENTS
from sidecar.model import Kind
from sidecar.observations.errors import Finding

MAX_PENDING = 30

_REVISED = (
    *("severity", "summary", "reason", "advice", "count"),
    *("rank", "retryable", "role", "details", "evidence"),
)


class Docket:
    def __init__(self, run: Run) -> None:
        self._run = run
        self.cases: dict[str, Case] = {}
        self.pending: dict[str, Case] = {}
        """Those that the job has not got past. Under `scan`, only those of the log being read."""

    def adopt(self) -> None:
        """Takes over the incidents of an earlier monitor."""
        for incident in self._run.ledger.incidents():
            if incident.key.startswith(KEY_PREFIX):
                self.cases[incident.key] = Case.restored(incident)
                if not incident.resolved:
                    self.pending[incident.key] = self.cases[incident.key]

    def file(self, finding: Finding, step: int | None, verdict: str) -> None:
        key, ledger = key_of(finding), self._run.ledger
        if finding.kind is Kind.EXCEPTION and key not in self.pending and len(self.pending) >= MAX_PENDING:
            ledger.evicted += 1  # the first ones, among which the cause is, stay
            return
        case = self.cases.get(key) if key in self.pending or ledger.get(key) else None
        if case and not (key in self.pending or case.settled or case.recurs_with(finding)):
            ledger.retire(key)
            case = None
        case = case or Case(finding, step)
        case.add(finding, self._run.now)
        if not case.settled and (finding.fatality == "fatal" or not case.critical):
            case.verdict = verdict
        self.cases[key] = case
        self.reopen(key)
        if len(self.cases) > 2 * MAX_INCIDENTS:
            self._forget_evicted()

    def reopen(self, key: str) -> None:
        case = self.pending[key] = self.cases[key]
        if self._run.ledger.get(key):
            self.publish(key)
        if not (self._run.ledger.is_open(key) or case.hearsay):
            known = self._run.ledger.get(key)
            self._run.ledger.open(key, replace(known, count=0) if known else case.incident())

    def elaborate(self, finding: Finding) -> None:
        case = self.cases.get(key := key_of(finding))
        if case and (case.leader.source, case.leader.traceback_id) == (finding.source, finding.traceback_id):
            case.leader = replace(
                finding, role=case.role, fatality=case.leader.fatality, traceback_origin=case.leader.traceback_origin
            )
            self.publish(key)

    def publish(self, key: str) -> None:
        incident, known = self.cases[key].incident(), self._run.ledger.get(key)
        if known and "stacks" in known.details:  # taken by --stop-on
            incident = replace(incident, details=incident.details | {"stacks": known.details["stacks"]})
        self._run.ledger.revise(key, **{name: getattr(incident, name) for name in _REVISED})

    def escalate(self, key: str, verdict: str) -> None:
        case = self.cases[key]
        if not case.critical or not self._run.ledger.is_open(key):
            case.critical, case.handled, case.verdict = True, False, verdict
            self.reopen(key)

    def resolve(self, key: str, verdict: str) -> None:
        case = self.pending.pop(key)
        if not case.settled:
            case.verdict = verdict
            self._run.ledger.revise(key, reason=case.reason)
            self._run.ledger.resolve(key)

    def mention(self, key: str) -> None:
        """Reports hearsay after all, as a warning."""
        if not self._run.ledger.get(key):
            self._run.ledger.open(key, self.cases[key].incident())

    def withdraw(self, key: str) -> None:
        self.cases.pop(key, None)
        self.pending.pop(key, None)
        self._run.ledger.withdraw(key)

    def _forget_evicted(self) -> None:
        for key in [key for key in self.cases if not self._run.ledger.get(key)]:
            self.withdraw(key)
