"""What a detector is."""

from collections.abc import Iterable
from typing import ClassVar, NamedTuple

from sidecar.incidents.store import IncidentStore
from sidecar.job.state import JobView
from sidecar.model import BlindSpot
from sidecar.observations import Observation
from sidecar.rules.packs import RuleSet


class Context(NamedTuple):
    job: JobView
    store: IncidentStore
    rules: RuleSet
    stall_after: float | None = None


class Detector:
    """Makes one judgement, and writes it to the store under keys of its own.

    Detectors share nothing that they can change. One that needs another's result reads `job.incidents`.
    """

    wants: ClassVar[tuple[type[Observation], ...]] = ()
    needs_clock: ClassVar[bool] = False
    """Such a detector is left out under `scan`."""
    per_attempt: ClassVar[bool] = False
    """Each launch, restart or trial gets a new one of such a detector, which sees only that attempt."""

    def __init__(self, context: Context) -> None:
        self.job, self.store = context.job, context.store

    def resume(self) -> None:
        """Called first if the store already holds the incidents of an earlier monitor."""

    def observe(self, observation: Observation) -> None:
        """Called with each observation whose type is in `wants`."""

    def tick(self) -> None:
        """Called about once a second while the run is live."""

    def wants_inspection(self) -> bool:
        """Called after each tick. True asks for the job's threads and stacks, which come as an `Inspection`."""
        return False

    def finish(self) -> None:
        """Called once, when nothing more will be observed. The job's exit may not have been seen."""

    def end_attempt(self) -> None:
        """Called instead of `finish` for an attempt that is not the last. Late steps of its own may still follow."""
        self.finish()

    def blind_spots(self) -> Iterable[BlindSpot]:
        """What this detector cannot judge just now."""
        return ()

    def node_facts(self) -> dict[str, object]:
        """The fields of `NodeFacts` that this detector decides, for the job's other nodes."""
        return {}
