"""What the nodes of one job tell each other, beside their incidents."""

from enum import StrEnum, auto

from msgspec import Struct

from sidecar.observations import Observation


class NodeActivity(StrEnum):
    UNKNOWN = auto()
    """The node shows no steps, and has not been inspected in the present silence."""
    ADVANCING = auto()
    QUIET = auto()
    """The node shows steps, and the next is overdue."""
    WORKING = auto()
    WAITING = auto()
    """Every rank on the node only waits for a rank elsewhere."""
    IDLE = auto()


class RankWaits(Struct, frozen=True):
    """In how many inspections a rank was found waiting for the others."""

    rank: int
    waited: int
    inspections: int


class Straggler(Struct, frozen=True):
    rank: int
    others_share: float
    """How much of the time the other ranks wait."""


class NodeFacts(Struct, frozen=True, kw_only=True, omit_defaults=True):
    """What this node's detectors know that the other nodes need."""

    activity: NodeActivity = NodeActivity.UNKNOWN
    steps: int = 0
    """Training steps seen here so far."""
    shows_loss: bool = False
    quiet_seconds: float = 0.0
    """Since the last step. Only durations are shared, because the nodes' clocks need not agree."""
    limit_seconds: float = 0.0
    """How long the job's pace lets it be idle. 0 where no steps show."""
    ranks: tuple[int, ...] = ()
    world_size: int = 0
    slow: bool = False
    """The pace has fallen here."""
    rank_waits: tuple[RankWaits, ...] = ()

    def news(self) -> tuple[object, ...]:
        """The facts whose change the other nodes should hear of at once."""
        return self.activity, self.shows_loss, bool(self.limit_seconds), self.ranks, self.slow, self.rank_waits


class PeerFacts(Observation, frozen=True, kw_only=True, omit_defaults=True):
    """What all nodes' facts add up to. The default stands for no other node being known."""

    begun: bool = False
    """Some node has seen training steps."""
    shows_loss: bool = False
    advancing: bool = False
    quiet_seconds: float = 0.0
    limit_seconds: float = 0.0
    working: bool = False
    """Some node is seen to work, though no steps come."""
    all_waiting: bool = False
    """Every rank of the job is watched, and waits for another."""
    node_gone: bool = False
    """A node's job has ended or its heartbeat has stopped, and the job has not gone on without it."""
    slow: bool = False
    straggler: Straggler | None = None
