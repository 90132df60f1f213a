"""One failure as the log tells it: its messages so far, and whether the job has got past it."""

from collections import Counter

from msgspec.structs import replace

from sidecar.model import RETRYABLE_KINDS, Evidence, Incident, Kind, Role, Severity
from sidecar.observations.errors import ROLE_ORDER, VAGUE, Finding, Milestone
from sidecar.parsing.errors.finding import finding_from_incident, word_finding

KEY_PREFIX = "log:"
MAX_SUPPORTING_LINES = 6
RECOVERY_LINES = 4
"""A message of recovery speaks of an error at most this far above it."""
CARRIED_ON_LINES = 500
"""This much output after a caught error is progress in a format that we cannot read."""
STUCK_REPEATS = 20
STRAGGLING_STEPS = 2
"""After a real failure, other ranks may still print this many."""

# What a dying job goes on to print. The other kinds are never the mere echo of an earlier message.
_AFTERMATH = frozenset({Kind.EXCEPTION, Kind.SEGFAULT, Kind.COLLECTIVE_FAILURE, Kind.NATIVE_ABORT, Kind.TERMINATED})
_SKIPPABLE = frozenset({Kind.NAN_LOSS, Kind.NAN_GRADIENT, Kind.GPU_OOM})
_OUT_OF_STEP = frozenset({Kind.COLLECTIVE_FAILURE, Kind.EXCEPTION})
"""What comes of a batch that one rank gave up halfway."""
_AFTERMATH_OF_A_STOP = _AFTERMATH | {Kind.DATALOADER_FAILURE, Kind.CUDA_ERROR}


def key_of(finding: Finding) -> str:
    """All messages of one kind tell of one failure, except that exceptions have nothing in common."""
    kind = finding.kind
    return f"{KEY_PREFIX}{kind}:{finding.rule}" if kind is Kind.EXCEPTION else f"{KEY_PREFIX}{kind}"


def is_aftermath_of_a_stop(finding: Finding) -> bool:
    return finding.kind in _AFTERMATH_OF_A_STOP or finding.exit_code is not None


class Case:
    def __init__(self, leader: Finding, step: int | None) -> None:
        self.leader = self.latest = leader
        self.step = step
        self.critical = False
        self.settled = False
        """A finished log ended in it, so progress in another log cannot resolve it."""
        self.handled = True
        """Only warnings, or the job said that it dealt with it."""
        self.verdict = ""
        """What became of it, which completes the incident's reason."""
        self.seen_at = 0.0
        self.steps_since = self.repeats_since_progress = 0
        self._may_redraw = True
        self._rank = leader.rank
        self._counts: Counter[str] = Counter()
        self._flood = 0
        self._supporting: dict[tuple[str, str], Evidence] = {}

    @classmethod
    def restored(cls, incident: Incident) -> "Case":
        """From the record that an earlier monitor left."""
        leader = finding_from_incident(
            incident,
            rule=incident.details.get("rule", incident.key.split(":", 2)[-1]),
            reason="",
            counted=incident.kind is Kind.DEVICE_ASSERT,
        )
        case = cls(leader, incident.step)
        case.add(leader, 0)
        return case

    @property
    def kind(self) -> Kind:
        return self.leader.kind

    @property
    def role(self) -> Role:
        return self.leader.role

    @property
    def hearsay(self) -> bool:
        """A word such as "Killed" may be the job's own output: it is not reported unless progress stops."""
        return self.leader.exit_code is not None and not self.critical

    @property
    def is_a_stray_line(self) -> bool:
        """An exception without a traceback was caught by whoever printed it."""
        return self.kind is Kind.EXCEPTION and not (self.critical or self.latest.traceback_origin)

    @property
    def ends_quietly(self) -> bool:
        """A job that gives up on a NaN, or is asked to stop, often says that it is done and exits with 0."""
        return self.kind in (Kind.NAN_LOSS, Kind.NAN_GRADIENT, Kind.TERMINATED) and not self.handled

    @property
    def stuck(self) -> bool:
        """The job keeps skipping batches, and gets nowhere."""
        return self.kind in _SKIPPABLE and self.step is not None and self.repeats_since_progress >= STUCK_REPEATS

    def matters_after_all(self, later: Kind) -> bool:
        """Whether this warning is the cause of a failure that follows it before the next step."""
        skipped_a_batch = self.kind is Kind.GPU_OOM and self.step is not None
        return later in self.leader.explains or (skipped_a_batch and later in _OUT_OF_STEP)

    @property
    def reason(self) -> str:
        return f"{word_finding(self.leader).reason} {self.verdict}".strip()

    def add(self, finding: Finding, now: float) -> None:
        if finding.counted:
            self._flood += finding.count
        if not (self._counts[finding.rule] and self._echoes(finding)):
            self._counts[finding.rule] += finding.count
        self.repeats_since_progress += 1
        if finding.priority < self.leader.priority:
            self._support(self.leader)
            self.leader, self._rank = finding, finding.rank
        elif (finding.source, finding.rule) != (self.leader.source, self.leader.rule):
            self._support(finding)
        unranked = self.leader.rank is None or self.leader.exit_code is not None
        if unranked and (finding.exit_code or self._rank is None) and finding.source == self.leader.source:
            self._rank = self._rank if finding.rank is None else finding.rank
        self.latest, self.seen_at = finding, now
        self.steps_since, self._may_redraw = 0, True
        self.handled &= finding.fatality == "handled"
        self.critical |= finding.fatality == "fatal"

    def recurs_with(self, finding: Finding) -> bool:
        """Reopens a survived case if the finding repeats it, or is a late word about the same crash."""
        if self.leader.fatality == "fatal" and finding.priority > self.leader.priority:
            return True
        if finding.rule not in self._counts:
            return False
        self.leader, self._rank = finding, finding.rank
        self.critical, self.handled, self.verdict = False, True, ""
        self._supporting.clear()
        return True

    def survives(self, steps: int, redraw_steps: int | None, *, with_loss: bool) -> bool:
        """Takes a sign of progress, which has no steps if it is an evaluation's. True if the job got past the error."""
        may_redraw, self._may_redraw = self._may_redraw, False
        if may_redraw and redraw_steps is not None and steps <= redraw_steps:
            return False
        doomed = self.critical or self.latest.traceback_origin == "top" or self.kind is Kind.TERMINATED
        self.steps_since += steps or (with_loss or not doomed)
        self.repeats_since_progress = 0
        one_of_many = self.latest.traceback_origin and self.latest.rank is not None
        if self.critical or one_of_many or self.kind is Kind.TERMINATED:
            return self.steps_since > STRAGGLING_STEPS
        if self.latest.traceback_origin:
            return self.steps_since > (self.step is not None)
        return True

    def outlasted_by(self, milestone: Milestone, last_error_line: int) -> str | None:
        """Why the milestone shows that the job got past this error, if it does."""
        last = self.latest
        if self.critical or last.traceback_origin == "top":
            return None
        # Scripts announce the end of training even after a crash, so an exit or a main thread's traceback stands.
        if (
            milestone.means == "completed"
            and last.traceback_origin != "inside"
            and not (last.exit_code or self.ends_quietly)
        ):
            return "The job went on to complete its work."
        lines_since = milestone.line - (last.line or 0) if milestone.source == last.source else None
        if milestone.means == "paused" and lines_since and milestone.line - last_error_line > CARRIED_ON_LINES:
            return "The job went on printing long after it."
        if milestone.means == "recovered" and last.exit_code is None and lines_since in range(RECOVERY_LINES + 1):
            return "The job said that it was dealing with it."
        return None

    def role_for(self, later: Finding, *, near: bool) -> Role:
        """The role of a message that comes after this failure, with no progress in between."""
        role = later.role
        if self.handled or self.role is Role.WRAPPER or not self._explains(later, near=near):
            return role
        return max(role, ROLE_ORDER[ROLE_ORDER.index(self.role) + 1], key=ROLE_ORDER.index)

    def incident(self) -> Incident:
        lead = word_finding(self.leader)
        only_triggered = lead.kind is Kind.DEVICE_ASSERT and self.leader.specificity == VAGUE
        evidence = [*lead.evidence, *(line for line in self._supporting.values() if line not in lead.evidence)]
        return replace(
            lead,
            severity=Severity.CRITICAL if self.critical else Severity.WARNING,
            reason=self.reason,
            count=self._flood or (1 if only_triggered else self._counts[self.leader.rule]),
            step=self.step,
            rank=self._rank,
            retryable=lead.kind in RETRYABLE_KINDS if lead.retryable is None else lead.retryable,
            evidence=tuple(evidence),
        )

    def _echoes(self, finding: Finding) -> bool:
        """One traceback or crash report may say the same thing twice, and a traceback what was just logged."""
        last = self.latest
        if finding.source != last.source or not self.repeats_since_progress:
            return False
        return finding.traceback_id == last.traceback_id or bool(finding.traceback_origin and not last.traceback_origin)

    def _support(self, finding: Finding) -> None:
        if finding.evidence and len(self._supporting) < MAX_SUPPORTING_LINES:
            self._supporting.setdefault((finding.source, finding.rule), finding.evidence[0])

    def _explains(self, later: Finding, *, near: bool) -> bool:
        kind = later.kind
        if self.role is Role.CONSEQUENCE:
            if kind is Kind.TERMINATED and later.specificity == VAGUE:
                return True
            if self.kind is Kind.TERMINATED and kind in (Kind.DATALOADER_FAILURE, Kind.COLLECTIVE_FAILURE):
                return True
            return later.role is Role.CONSEQUENCE and kind in _AFTERMATH
        if self.kind is Kind.TERMINATED:
            return is_aftermath_of_a_stop(later)
        if self.kind is Kind.DATALOADER_FAILURE and kind is Kind.HOST_OOM:
            return False  # the out-of-memory killer often takes a worker first
        if kind is Kind.DATALOADER_FAILURE and later.specificity == VAGUE:
            return self._takes_the_loader_along(later)
        if kind is Kind.SEGFAULT and self.is_a_stray_line:
            return False
        if kind in (Kind.EXCEPTION, Kind.SEGFAULT):
            ranks = self.latest.rank, later.rank
            if ranks == (None, None):
                return near and (self.kind is not Kind.COLLECTIVE_FAILURE or kind is Kind.SEGFAULT)
            return ranks[0] == ranks[1]
        return (kind in _AFTERMATH or later.exit_code is not None) and (near or self.critical)

    def _takes_the_loader_along(self, later: Finding) -> bool:
        """A crash or an abort may be a worker's own, and so may an exception that the main thread then reports."""
        if self.kind is Kind.EXCEPTION:
            return self.latest.traceback_origin == "top" and later.traceback_origin == "other_thread"
        if self.kind is Kind.CUDA_ERROR:
            return self.latest.traceback_origin is not None
        return self.kind is Kind.COLLECTIVE_FAILURE and self.critical
