"""`straggler`: the pace has fallen, and one rank keeps the others waiting."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from math import comb, inf
from statistics import median

from sidecar.detectors.base import Context, Detector
from sidecar.detectors.stall.classify import waits_for_input
from sidecar.detectors.stall.message import place
from sidecar.detectors.stall.process_roles import Process, ProcessRoles
from sidecar.model import Evidence, Incident, Kind, Severity
from sidecar.observations import Observation
from sidecar.observations.nodes import RankWaits, Straggler
from sidecar.observations.processes import Frame, Inspection
from sidecar.rules.frames import FrameMeaning

KEY = "straggler"
INSPECTIONS = 24
SURVEY_SECONDS = 90.0
REPEAT_SECONDS = 600.0
MIN_OTHERS_SHARE = 0.35
"""A job at half its pace spends half of its time waiting, less what sampling misses."""
MAX_CHANCE = 0.02
"""How often ranks that are all alike may show one that waits so little."""
_WAITING = (FrameMeaning.PEER, FrameMeaning.DEVICE)
"""An NCCL collective returns at once, so a rank may do its waiting at a later call to its GPU."""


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
    """While any node reports a slowdown, inspects this node's ranks now and then, to see how often each one waits.

    All ranks print at one pace, so only their waiting tells them apart. The counts go to the other nodes, and the
    incident opens on the node that has the rank.
    """

    wants = (Inspection,)
    needs_clock = True

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self._frames = context.rules.frames
        self._began_at = -inf
        self._survey: dict[int, _RankSurvey] | None = None
        """The one under way."""
        self._inspections = 0
        self._result: dict[int, _RankSurvey] = {}

    def observe(self, observation: Observation) -> None:
        if self._survey is None or not isinstance(observation, Inspection):
            return
        self._inspections += 1
        trainers = ProcessRoles(observation, self._frames, self.job.now).trainers
        ranks = {trainer.rank: trainer for trainer in trainers if trainer.rank is not None and trainer.main}
        for rank, trainer in ranks.items():
            self._survey.setdefault(rank, _RankSurvey()).add(trainer)
        if len(trainers) < 2 and all((trainer.sample.world_size or 1) == 1 for trainer in trainers):
            self._survey = None  # there is only one rank

    def tick(self) -> None:
        job = self.job
        if not (self._slow_here or job.peers.slow):
            self._survey, self._result, self._began_at = None, {}, -inf
            self.store.resolve(KEY)
        elif self._survey is None:
            if job.now - self._began_at >= REPEAT_SECONDS:
                self._survey, self._inspections, self._began_at = {}, 0, job.now
        elif self._inspections >= INSPECTIONS or job.now - self._began_at >= SURVEY_SECONDS:
            self._result, self._survey = self._survey, None
        if self._result:
            self._judge(job.peers.straggler or find_straggler(self._waits()))

    def wants_inspection(self) -> bool:
        return self._survey is not None and not self.job.lifecycle.exit

    def node_facts(self) -> dict[str, object]:
        return {"slow": self._slow_here, "rank_waits": self._waits()}

    @property
    def _slow_here(self) -> bool:
        return any(incident.kind is Kind.SLOWDOWN and not incident.resolved for incident in self.job.incidents)

    def _waits(self) -> tuple[RankWaits, ...]:
        return tuple(RankWaits(rank, each.waited, each.inspections) for rank, each in sorted(self._result.items()))

    def _judge(self, straggler: Straggler | None) -> None:
        known = self.store.get(KEY)
        if straggler is None or straggler.rank not in self._result:
            self.store.resolve(KEY)
        elif known is None or known.resolved or known.rank != straggler.rank:
            self.store.reword(KEY, _incident(straggler, self._result[straggler.rank], self.job.progress.step))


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
