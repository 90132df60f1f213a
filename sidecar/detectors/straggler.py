"""`straggler`: the pace has fallen, and one rank keeps the others waiting."""

import logging
from collections import Counter, deque
from collections.abc import Sequence
from dataclasses import dataclass, field
from math import comb, inf
from statistics import median

from sidecar.detectors.base import Context, Detector
from sidecar.detectors.stall.classify import waits_for_input
from sidecar.detectors.stall.message import place
from sidecar.detectors.stall.process_roles import Process, ProcessRoles
from sidecar.job.steps import Step
from sidecar.model import Evidence, Incident, Kind, Severity
from sidecar.observations import Observation
from sidecar.observations.nodes import RankWaits, Straggler
from sidecar.observations.processes import Frame, Inspection
from sidecar.rules.frames import FrameMeaning

KEY = "straggler"
WINDOW_SECONDS, WINDOW_STEPS = 10.0, 3
RECENT_WINDOWS, MIN_USUAL_WINDOWS, MAX_USUAL_WINDOWS = 3, 2, 360
FALLEN_FACTOR, RECOVERED_FACTOR = 1.4, 1.2
"""Less than makes a `slowdown`, because a fall only starts a survey."""
INSPECTIONS, MAX_INSPECTIONS = 24, 72
"""A survey gives its counts after so many, and goes on if they show nothing."""
SURVEY_SECONDS = 180.0
REPEAT_SECONDS = 600.0
MIN_OTHERS_SHARE = 0.3
MAX_CHANCE = 0.02
"""How often ranks that are all alike may show one that waits so little."""
_WAITING = (FrameMeaning.PEER, FrameMeaning.DEVICE)
"""An NCCL collective returns at once, so a rank may do its waiting at a later call to its GPU."""

log = logging.getLogger(__name__)


def find_straggler(waits: Sequence[RankWaits]) -> Straggler | None:
    """The rank that waits least for the others, if they wait much and the difference is beyond chance."""
    if len(waits) < 2:
        return None
    least, *others = sorted(waits, key=lambda each: each.waited / each.inspections)
    others_share = median(each.waited / each.inspections for each in others)
    share, count = sum(each.waited for each in waits) / sum(each.inspections for each in waits), least.inspections
    chance = sum(comb(count, k) * share**k * (1 - share) ** (count - k) for k in range(least.waited + 1))
    if others_share < MIN_OTHERS_SHARE or chance * len(waits) > MAX_CHANCE:
        return None
    return Straggler(least.rank, round(others_share, 2))


class _Pace:
    """Says whether the last few windows of steps were all much slower than the median of those before."""

    def __init__(self) -> None:
        self.fallen_at: float | None = None
        self._usual: deque[float] = deque(maxlen=MAX_USUAL_WINDOWS)
        self._recent: deque[float] = deque(maxlen=RECENT_WINDOWS)
        self._began_at: float | None = None
        self._steps = 0

    def interrupt(self) -> None:
        self._began_at = None

    def add(self, steps: int, now: float) -> None:
        if self._began_at is None:
            self._began_at, self._steps = now, 0
            return
        self._steps += steps
        if now - self._began_at < WINDOW_SECONDS or self._steps < WINDOW_STEPS:
            return
        if len(self._recent) == RECENT_WINDOWS and self.fallen_at is None:
            self._usual.append(self._recent[0])
        self._recent.append((now - self._began_at) / self._steps)
        self._began_at, self._steps = now, 0
        if len(self._usual) < MIN_USUAL_WINDOWS:
            return
        usual = median(self._usual)
        if self.fallen_at is None and min(self._recent) >= FALLEN_FACTOR * usual:
            self.fallen_at = now
        elif median(self._recent) < RECOVERED_FACTOR * usual:
            self.fallen_at = None

    def accept(self) -> None:
        """The present pace is the job's own."""
        self.fallen_at = None
        self._usual.clear()


@dataclass
class _RankSurvey:
    inspections: int = 0
    waited: int = 0
    waited_for_data: int = 0
    lines: Counter[Frame] = field(default_factory=Counter)
    """Where it was when it did not wait for a peer."""

    def add(self, trainer: Process) -> None:
        assert trainer.main
        self.inspections += 1
        if trainer.main.innermost(FrameMeaning.INPUT, FrameMeaning.PEER, FrameMeaning.DEVICE) in _WAITING:
            self.waited += 1
            return
        if waits_for_input(trainer):
            self.waited_for_data += 1
        if line := trainer.main.line:
            self.lines[line] += 1


class StragglerDetector(Detector):
    """Once any node sees the pace fall, inspects this node's ranks now and then, to see how often each one waits.

    All ranks print at one pace, so only their waiting tells them apart. The counts go to the other nodes, and the
    incident opens on the node that has the rank.
    """

    wants = (Step, Inspection)
    needs_clock = True

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self._frames = context.rules.frames
        self._pace = _Pace()
        self._began_at = -inf
        self._surveying = False
        self._inspections = 0
        self._survey: dict[int, _RankSurvey] = {}
        self._counts: tuple[RankWaits, ...] = ()

    def observe(self, observation: Observation) -> None:
        match observation:
            case Step(training=True, gained=int(steps)) if not (self.job.catching_up or self.job.output_blocked):
                self._pace.add(steps, self.job.now)
            case Step(gained=int()):  # an evaluation, or old or blocked output
                self._pace.interrupt()
            case Inspection() if self._surveying:
                self._count(ProcessRoles(observation, self._frames, self.job.now).trainers)

    def tick(self) -> None:
        job, fallen_at = self.job, self._pace.fallen_at
        if not (self._slow_here or job.peers.slow):
            self._surveying, self._counts, self._began_at = False, (), -inf
        elif job.now - self._began_at >= REPEAT_SECONDS:
            self._surveying, self._survey, self._inspections, self._began_at = True, {}, 0, job.now
        straggler = job.peers.straggler or find_straggler(self._counts)
        if (straggler and self._inspections >= INSPECTIONS) or job.now - self._began_at >= SURVEY_SECONDS:
            self._surveying = False
        if fallen_at is not None and job.now - fallen_at >= SURVEY_SECONDS and not straggler:
            self._pace.accept()
        self._judge(straggler)

    def wants_inspection(self) -> bool:
        return self._surveying and not self.job.lifecycle.exit

    def node_facts(self) -> dict[str, object]:
        return {"slow": self._slow_here, "rank_waits": self._counts}

    @property
    def _slow_here(self) -> bool:
        slowdown = any(incident.kind is Kind.SLOWDOWN and not incident.resolved for incident in self.job.incidents)
        return slowdown or self._pace.fallen_at is not None

    def _count(self, trainers: Sequence[Process]) -> None:
        self._inspections += 1
        ranks = {trainer.rank: trainer for trainer in trainers if trainer.rank is not None and trainer.main}
        for rank, trainer in ranks.items():
            self._survey.setdefault(rank, _RankSurvey()).add(trainer)
        if self._inspections % INSPECTIONS == 0:
            self._counts = tuple(RankWaits(rank, each.waited, each.inspections) for rank, each in self._survey.items())
            log.info("How often each rank waited for the others: %s", self._counts)
        has_one_rank = len(trainers) < 2 and all((trainer.sample.world_size or 1) == 1 for trainer in trainers)
        if has_one_rank or self._inspections >= MAX_INSPECTIONS:
            self._surveying = False

    def _judge(self, straggler: Straggler | None) -> None:
        known = self.store.get(KEY)
        if straggler is None or all(each.rank != straggler.rank for each in self._counts):
            self.store.resolve(KEY)
        elif (known is None or known.resolved or known.rank != straggler.rank) and straggler.rank in self._survey:
            self.store.reword(KEY, _incident(straggler, self._survey[straggler.rank], self.job.progress.step))


def _incident(straggler: Straggler, survey: _RankSurvey, step: int | None) -> Incident:
    lines = survey.lines.most_common(3)
    loader_bound = survey.waited_for_data > (survey.inspections - survey.waited) / 2
    doing = "waiting for its data loader" if loader_bound else "spending its time"
    where = f" at {place(lines[0][0])}" if lines else " elsewhere"
    advice = "Compare that rank's GPU, CPU and share of the work with the others'. If its node is at fault, replace it."
    if loader_bound:
        advice = "Check that rank's storage and its share of the data, or add loader workers."
    return Incident(
        kind=Kind.STRAGGLER,
        severity=Severity.WARNING,
        summary=f"Rank {straggler.rank} keeps the other ranks waiting: it is {doing}{where}.",
        reason=(
            f"Since the pace fell, it waited for the others in {survey.waited} of {survey.inspections} inspections. "
            f"They waited in {straggler.others_share:.0%} of theirs."
        ),
        advice=advice,
        step=step,
        rank=straggler.rank,
        details={"others_waiting_share": straggler.others_share, "loader_bound": loader_bound},
        evidence=tuple(
            Evidence("stacks", None, f"{count} of {survey.inspections} times at {line}: {line.code}".rstrip(": "))
            for line, count in lines
        ),
    )
