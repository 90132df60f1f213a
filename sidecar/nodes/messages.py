"""The content of the files in a job's folder, and how often they are written and read."""

from typing import NamedTuple

from msgspec import Struct

from sidecar.incidents.announcer import Topic
from sidecar.model import Incident, JobReport, Kind, State, Status
from sidecar.observations.nodes import NodeFacts, PeerFacts

FORMAT = 1
"""It is part of the folder's name too, so that releases which could not read each other's files never meet."""
MAX_LISTED_NODES = 64
"""Every node reads the summary, so nothing in it may grow with the number of nodes."""


class NodeMessage(Struct, frozen=True, kw_only=True):
    """One node's file. Only that node writes it."""

    format: int = FORMAT
    run_id: str
    host: str | None = None
    beat: int = 0
    """Differs at every write. A reader only ever asks whether the file has changed."""
    state: State = "running"
    status: Status = "healthy"
    incidents: tuple[Incident, ...] = ()
    """The root cause and the other causes, or else the warnings that are worth a message."""
    facts: NodeFacts = NodeFacts()
    stopping_for: Kind | None = None
    """`--stop-on` has decided here to stop the job."""
    receivers: int = 0
    """A checksum of where this node sends messages, or 0 if it sends none."""
    can_tell_end: bool = False
    """It has `--notify-end`."""
    delivered: tuple[Topic, ...] = ()
    left: bool = False
    """The sidecar has exited."""

    @property
    def ended(self) -> bool:
        return self.state in ("exited", "stopped")

    def news(self) -> tuple[object, ...]:
        """What the others should hear of at once. Counts and wording can wait for the next heartbeat."""
        incidents = [(i.id, i.kind, i.severity, i.role, i.rank, i.retryable) for i in self.incidents]
        return self.state, self.status, incidents, self.facts.news(), self.stopping_for, self.delivered, self.left


class Assignment(Struct, frozen=True, kw_only=True):
    """One message that a person should get, and the node that is to send it."""

    incident: Incident
    sender: str
    receivers: int
    delivered: bool = False


class JointStop(Struct, frozen=True):
    kind: Kind
    exit_status: int


class Summary(Struct, frozen=True, kw_only=True):
    """What one node, the gatherer, has made of all nodes' files. It is the only file that the others read."""

    format: int = FORMAT
    gatherer: str | None
    """A run id. None once that node has left, until another takes over."""
    beat: int = 0
    rounds: int = 0
    """How often the nodes' files have been read."""
    job: JobReport
    facts: PeerFacts = PeerFacts()
    settled: bool = True
    """False while another node may yet show a better cause."""
    roll_call: bool = False
    """Every node is asked for a quick heartbeat, so that a dead one soon stands out."""
    all_ended: bool = False
    assignments: tuple[Assignment, ...] = ()
    stop: JointStop | None = None
    end_teller: str | None = None
    """The run id of the one node that tells how the job ended."""
    lost: tuple[str, ...] = ()
    """Nodes whose heartbeat has stopped, for the next gatherer."""
    outlived: tuple[str, ...] = ()
    """Nodes without which the job has gone on, likewise."""


class Intervals(NamedTuple):
    """Seconds. They grow with the number of nodes, up to 1,000, so that large jobs ask less of each node."""

    calm_poll: float
    quick_poll: float
    calm_beat: float
    quick_beat: float
    silence: float
    """A node that has not answered a roll call for this long is lost. So is a gatherer that has not written."""

    @staticmethod
    def for_nodes(count: int) -> "Intervals":
        calm_poll = min(10.0, max(2.0, count / 100))
        quick_poll = min(4.0, max(0.5, count / 250))
        quick_beat = max(2.0, quick_poll)
        return Intervals(calm_poll, quick_poll, 5 * calm_poll, quick_beat, calm_poll + 2 * quick_beat + 4)
