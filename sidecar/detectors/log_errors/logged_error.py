"""One failure as the log tells it: its messages so far, and whether the job has got past it."""

from collections import Counter

from msgspec.structs import replace

from sidecar.detectors.log_errors.missing_ranks import CollectiveWait
from sidecar.incidents.causes import EarlierError
from sidecar.job.attempts import fits_in_buffer
from sidecar.job.steps import Step
from sidecar.model import LOG_KEY_PREFIX, Evidence, Incident, Kind, Role, Severity
from sidecar.observations.errors import VAGUE, Finding, LastError, Milestone, Stage
from sidecar.parsing.errors.finding import finding_from_incident, word_finding
from sidecar.rules.patterns import GIVEN_FIELDS

MAX_SUPPORTING_LINES = 6
RECOVERY_LINES = 4
"""A message of recovery speaks of an error at most this far above it."""
CARRIED_ON_LINES = 500
"""This much output after a caught error is progress in a format that we cannot read."""
STUCK_REPEATS = 20
LATE_STEPS = 2
"""After a real failure, other ranks may still print this many."""
GRACE_LINES, GRACE_SECONDS = 100, 120
"""A scheduler waits before it kills a job that it has stopped, and the job may print progress all that time."""

_SKIPPABLE = frozenset({Kind.NAN_LOSS, Kind.NAN_GRADIENT, Kind.GPU_OOM})
_OUT_OF_STEP = frozenset({Kind.COLLECTIVE_FAILURE, Kind.EXCEPTION})
"""What comes of a batch that one rank gave up halfway."""
_DEVICE_FAULTS = frozenset({Kind.DEVICE_ASSERT, Kind.GPU_OOM, Kind.GPU_HARDWARE})
_PLACED_BY_ITS_REPORT = frozenset({Kind.SEGFAULT, Kind.NATIVE_ABORT})
"""A crash's own report has the frame that faulted."""


def key_of(finding: Finding) -> str:
    """All messages of one kind tell of one failure, except that exceptions have nothing in common."""
    key = f"{LOG_KEY_PREFIX}{finding.kind}"
    return f"{key}:{finding.rule}" if finding.kind is Kind.EXCEPTION else key


def _facts(finding: Finding) -> set[str]:
    return set(finding.fields or ()) - GIVEN_FIELDS


class LoggedError:
    """Gathers the messages of one failure. The most telling one, `main`, gives the incident its words."""

    def __init__(self, first: Finding, step: int | None, stage: Stage | None = None) -> None:
        self.key = key_of(first)
        self.main = self.latest = first
        self.step, self._stage = step, stage
        self.critical = False
        self.resolved = False
        self.handled = True
        """All its messages were warnings, or the job said that it dealt with the error."""
        self.ended_a_log = False
        """A saved log ended in this error, so progress in another log cannot resolve it."""
        self.after_completion = False
        """The job had said that its work was done before the latest message."""
        self.lasting = False
        self.only_sigkill = True
        self.notify = False
        """The job went on, but what failed has not been seen to work since."""
        self.outcome = ""
        """What became of the error, which completes the incident's reason."""
        self.seen_at = 0.0
        self.steps_since = 0
        self._repeats_since_progress = 0
        self._bar_may_redraw = True
        self._grace_used = 0.0
        self._rank = first.rank
        self._with_own_frame: Finding | None = None
        """The first message whose traceback reaches the user's code. The main message may have no traceback."""
        self._wait = CollectiveWait()
        self.last_error: LastError | None = None
        self._counts: Counter[str] = Counter()
        self._flood_count = 0
        self._supporting: dict[tuple[str, str], Evidence] = {}

    @classmethod
    def restored(cls, incident: Incident) -> "LoggedError":
        """From the record that an earlier monitor left."""
        rule = incident.details.get("rule", incident.key.split(":", 2)[-1])
        first = finding_from_incident(incident, rule=rule, reason="", counted=incident.kind is Kind.DEVICE_ASSERT)
        error = cls(first, incident.step)
        error.add(first, 0)
        error.key, error.resolved = incident.key, incident.resolved
        error.lasting = error.notify = bool(incident.notify)
        return error

    @property
    def kind(self) -> Kind:
        return self.main.kind

    @property
    def unconfirmed(self) -> bool:
        """A word such as "Killed" may be the job's own output, and a quiet warning is routine. Neither is shown yet."""
        return (self.main.exit_code is not None or self.main.quiet) and not self.critical

    @property
    def is_stray_line(self) -> bool:
        """An exception without a traceback was caught by whoever printed it."""
        return self.kind is Kind.EXCEPTION and not (self.critical or self.latest.traceback_origin)

    @property
    def uncaught(self) -> bool:
        """The traceback starts at the program's top level."""
        return self.latest.traceback_origin == "top"

    @property
    def ended_a_process(self) -> bool:
        return self.uncaught or bool(self.latest.exit_code)

    @property
    def may_end_cleanly(self) -> bool:
        """A job that gives up on a NaN, or is asked to stop, often says that it is done and exits with 0."""
        return self.kind in (Kind.NAN_LOSS, Kind.NAN_GRADIENT, Kind.TERMINATED) and not self.handled

    @property
    def skips_every_batch(self) -> bool:
        return self.kind in _SKIPPABLE and self.step is not None and self._repeats_since_progress >= STUCK_REPEATS

    def leads_to(self, later: Kind) -> bool:
        """True if this warning is the cause of a failure of that kind that follows before the next step."""
        skipped_a_batch = self.kind is Kind.GPU_OOM and self.step is not None
        return later in self.main.explains or (skipped_a_batch and later in _OUT_OF_STEP)

    def as_earlier_error(self, *, near: bool) -> EarlierError:
        latest = self.latest
        return EarlierError(self.kind, self.main.role, latest.rank, latest.traceback_origin, self.critical, near)

    def add(self, finding: Finding, now: float) -> None:
        if finding.counted:
            self._flood_count += finding.count
        if not (self._counts[finding.rule] and self._restates_latest(finding)):
            self._counts[finding.rule] += finding.count
        if finding.waited:
            self._wait.add(finding)
        if finding.frame_is_own and not self._with_own_frame:
            self._with_own_frame = finding
        if finding.priority < self.main.priority or self._says_more(finding):
            self._add_supporting(self.main)
            self.main, self._rank = finding, finding.rank
        elif (finding.source, finding.rule) != (self.main.source, self.main.rule):
            self._add_supporting(finding)
        if finding.rank is not None and self._takes_rank_from(finding):
            self._rank = finding.rank
        self.latest, self.seen_at = finding, now
        self.steps_since, self._bar_may_redraw, self._grace_used = 0, True, 0.0
        self._repeats_since_progress += finding.count
        self.lasting |= finding.lasting
        self.only_sigkill &= finding.only_sigkill
        if finding.fatality != "handled":
            self.handled = False
        if finding.fatality == "fatal":
            self.critical = True

    def elaborate(self, finding: Finding) -> bool:
        """Takes a fuller version of the main message. False if the finding is another message."""
        main = self.main
        if (main.source, main.traceback_id) != (finding.source, finding.traceback_id):
            return False
        if finding.rule != main.rule:  # a vaguer message of the same traceback, of which only the frame is news
            self._with_own_frame = self._with_own_frame or (finding if finding.frame_is_own else None)
            return True
        self.main = replace(finding, role=main.role, fatality=main.fatality, traceback_origin=main.traceback_origin)
        return True

    def take_frame_of_echo(self, later: Finding) -> bool:
        """A fault on the device has no traceback of its own: the next call fails in its place, with a vaguer error."""
        is_echo = later.kind in self.main.explains or (later.kind is Kind.CUDA_ERROR and self.kind in _DEVICE_FAULTS)
        if not (is_echo and later.frame_is_own) or self._with_own_frame:
            return False
        self._with_own_frame = replace(later, asynchronous=True)
        return True

    def take_rank(self, rank: int, *, is_global: bool) -> None:
        """Takes the rank that a launcher blames, unless the message itself has one."""
        if self._rank is None or (is_global and (self.main.rank is None or self.main.exit_code is not None)):
            self._rank = rank

    def reopen_with(self, finding: Finding) -> bool:
        """For an error that the job got past. False unless the finding repeats it, or is a late word about it."""
        if self.main.fatality == "fatal" and finding.priority > self.main.priority:
            return True
        if finding.rule not in self._counts:
            return False
        self.main, self._rank = finding, finding.rank
        self.critical, self.handled, self.outcome = False, True, ""
        self._supporting.clear()
        self._with_own_frame, self._wait, self.last_error = None, CollectiveWait(), None
        return True

    def survived_with(self, step: Step, gained: int) -> bool:
        """Takes a sign of progress. True once there has been enough to show that the job got past the error."""
        may_redraw, self._bar_may_redraw = self._bar_may_redraw, False
        # A bar draws itself once more as it closes, up to a second's steps further on.
        if may_redraw and (rate := step.bar_rate) is not None and gained <= max(LATE_STEPS, int(rate)):
            return False
        grave = self.critical or self.kind is Kind.TERMINATED
        if gained:
            self.steps_since += gained
        elif (step.training and step.losses) or not (grave or self.uncaught):
            self.steps_since += 1  # a sign of life without a step number counts as one step
        self._repeats_since_progress = 0
        if grave or (self.latest.traceback_origin and self.latest.rank is not None):
            return self.steps_since > LATE_STEPS
        if self.latest.traceback_origin:
            return self.steps_since > (0 if self.step is None else 1)  # the step under way may still be printed
        return True

    def is_in_grace_period(self, step: Step, gained: int) -> bool:
        """Takes a step of a saved log, which has no clock, and says whether a stopped job could still print it."""
        if not (self.kind is Kind.TERMINATED and self.main.fatality == "fatal"):
            return False
        if rate := step.bar_rate:
            self._grace_used += gained / rate / GRACE_SECONDS
        else:
            self._grace_used += step.count_since(step.position - gained) / GRACE_LINES
        return self._grace_used <= 1

    def may_be_newer_than(self, step: Step) -> bool:
        """For a step of a saved log: whether it may have lain in the buffer of the process that this error ended."""
        if not self.latest.precedes_flush or step.bar_rate is not None:  # a bar is drawn at once
            return False
        return fits_in_buffer(self.latest.line or 0, step.printed)

    def outcome_shown_by(self, milestone: Milestone, last_error_line: int) -> str | None:
        """Why the milestone shows that the job got past this error, if it does."""
        latest = self.latest
        if self.critical or self.uncaught:
            return None
        lines_since = milestone.line - (latest.line or 0) if milestone.source == latest.source else None
        match milestone.means:
            # Scripts announce the end of training even after a crash, so an exit or a main thread's traceback stands.
            case "completed" if not (latest.traceback_origin == "inside" or latest.exit_code or self.may_end_cleanly):
                return "The job went on to complete its work."
            case "paused" if lines_since and milestone.line - last_error_line > CARRIED_ON_LINES:
                return "The job went on printing long after it."
            case "recovered" if latest.exit_code is None and lines_since in range(RECOVERY_LINES + 1):
                return "The job said that it was dealing with it."
        return None

    def incident(self) -> Incident:
        main = self._main_with_own_frame()
        if self.last_error and main.role is not Role.CAUSE:  # a cause is that very line, or says more
            inner, evidence = (*main.inner_exceptions, self.last_error.text), (*main.evidence, self.last_error.evidence)
            main = replace(main, inner_exceptions=inner, evidence=evidence)
        worded = word_finding(main, self._stage)
        only_triggered = self.kind is Kind.DEVICE_ASSERT and self.main.specificity == VAGUE
        supporting = (line for line in self._supporting.values() if line not in worded.evidence)
        incident = replace(
            worded,
            severity=Severity.CRITICAL if self.critical else Severity.WARNING,
            resolved=self.resolved,
            reason=f"{worded.reason} {self.outcome}".strip(),
            count=self._flood_count or (1 if only_triggered else self._counts[self.main.rule]),
            step=self.step,
            rank=self._rank,
            notify=self.notify or None,
            evidence=(*worded.evidence, *supporting),
        )
        return self._wait.with_culprit(incident) if self.main.waited else incident

    def _main_with_own_frame(self) -> Finding:
        """Frameworks often log an error first, and raise it afterwards."""
        main, other = self.main, self._with_own_frame
        if main.frame_is_own or not other or other.source != main.source or self.kind in _PLACED_BY_ITS_REPORT:
            return main
        if None not in (main.rank, other.rank) and main.rank != other.rank:
            return main
        return replace(
            main,
            frame=other.frame,
            frame_evidence=other.frame_evidence,
            asynchronous=main.asynchronous or other.asynchronous,
        )

    def _says_more(self, finding: Finding) -> bool:
        """True for the main message over again, but with more of its facts, such as the size that was asked for."""
        main = self.main
        if (finding.source, finding.rule, finding.priority) != (main.source, main.rule, main.priority):
            return False
        return not main.inner_exceptions and _facts(finding) > _facts(main)

    def _restates_latest(self, finding: Finding) -> bool:
        """One traceback or crash report may say the same thing twice, and a traceback what was just logged."""
        latest = self.latest
        if finding.source != latest.source or not self._repeats_since_progress:
            return False
        adds_traceback = finding.traceback_origin is not None and latest.traceback_origin is None
        return finding.traceback_id == latest.traceback_id or adds_traceback

    def _takes_rank_from(self, finding: Finding) -> bool:
        """A launcher's report of an exit knows the global rank, where the main message has none or a local one."""
        if finding.source != self.main.source or (self.main.rank is not None and self.main.exit_code is None):
            return False
        return bool(finding.exit_code) or self._rank is None

    def _add_supporting(self, finding: Finding) -> None:
        if finding.evidence and len(self._supporting) < MAX_SUPPORTING_LINES:
            self._supporting.setdefault((finding.source, finding.rule), finding.evidence[0])
