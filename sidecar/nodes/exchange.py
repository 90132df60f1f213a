"""One node's part in the job's folder: joining a launch, writing its file, reading the summary, and gathering."""

import logging
import math
import os

from msgspec.structs import replace

from sidecar.model import JobReport
from sidecar.nodes.folder import KEPT_LAUNCHES, JobFolder
from sidecar.nodes.gatherer import Gatherer
from sidecar.nodes.messages import Intervals, NodeMessage, Summary

ROUNDS_TO_BE_HEARD = 2
"""The round that is under way when a node writes may have passed its file already."""
BELL_SECONDS = 1.0

log = logging.getLogger(__name__)


class Exchange:
    """Keeps this node's file current, and `summary` fresh. One thread calls `poll`; any may replace `node`.

    If every node read every file, the load would grow with the square of their number. So one node, the gatherer,
    reads them all and writes a summary, and the others read only that. The gatherer is whichever node the summary
    names. When the summary is missing, names nobody or stops changing, a node writes its own name there and looks
    again at its next poll: the last write stands. Two nodes can gather at once for a poll or so, which is harmless.

    Every time here is this node's own, and measures only how long a file has stayed the same.
    """

    def __init__(self, folder: JobFolder, job_id: str, node: NodeMessage, expected_nodes: int) -> None:
        self.node = node
        self.summary: Summary | None = None
        self.launch: int | None = None
        self.written: NodeMessage | None = None
        """What `node` was when it was last written."""
        self._folder, self._job_id, self._expected = folder, job_id, expected_nodes
        self._gatherer: Gatherer | None = None
        self._summary_changed_at: float | None = None
        self._written_at = self._gathered_at = self._looked_ahead_at = -math.inf
        self._heard_after_round = 0.0
        self._bell: bytes | None = None
        self._tidied = False

    @property
    def intervals(self) -> Intervals:
        return Intervals.for_nodes(max(self._expected, self.summary.job.node_count if self.summary else 0))

    @property
    def heard(self) -> bool:
        """True if the summary is known to take in this node's latest news."""
        written, summary = self.written, self.summary
        is_written = written is not None and written.news() == self.node.news()
        return is_written and summary is not None and summary.rounds >= self._heard_after_round

    def poll(self, now: float) -> float:
        """Returns the seconds until the next poll. Raises `OSError`, and can be called again afterwards."""
        node, intervals = self.node, self.intervals
        if self.launch is None:
            self.launch = None if node.left else self._choose_launch(now)
            if self.launch is None:
                return intervals.quick_poll
            log.info("Joined launch %d of job %s in %s", self.launch, self._job_id, self._folder.job_dir)
        launch = self.launch
        has_news = self._write_own(launch, node, now)
        self._take_summary(self._folder.read_summary(launch), now)
        summary = self.summary
        if self._heard_after_round == math.inf:
            self._heard_after_round = (summary.rounds if summary else 0) + ROUNDS_TO_BE_HEARD
        if summary and summary.gatherer == node.run_id:
            self._gather(launch, summary, node, now, has_news=has_news)
        else:
            self._gatherer = None
            if has_news or not self.heard:
                self._folder.ring_bell(launch)
            if not node.left and self._needs_a_gatherer(now):
                self._take_over(launch, now)
        self._follow_a_replaced_node(launch, now)
        summary = self.summary
        if not summary or summary.roll_call or not self.heard or node.state != "running" or self._is_taking_over:
            return intervals.quick_poll
        return max(BELL_SECONDS, intervals.quick_poll) if self._gatherer else intervals.calm_poll

    # Joining

    def _choose_launch(self, now: float) -> int | None:
        """The newest launch if it is alive and open, else the next. None while that is not known yet."""
        folder = self._folder
        launches = folder.launches()
        if not launches:
            return 1
        for launch in launches[:KEPT_LAUNCHES]:
            if folder.read_node(launch, self.node.run_id):  # the monitor before us
                return launch
        newest, earlier = launches[0], self.summary
        summary = folder.read_summary(newest)
        if folder.is_closed(newest) or (summary and summary.lost and summary.facts.node_gone):
            chosen = newest + 1
        elif summary is None or (earlier and earlier.beat != summary.beat):
            chosen = newest
        elif self._summary_changed_at is not None and now - self._summary_changed_at >= self.intervals.silence:
            chosen = newest + 1
        else:
            if earlier is None:
                folder.ring_bell(newest)
            self._take_summary(summary, now)
            return None
        self.summary = self._summary_changed_at = None
        return chosen

    def _follow_a_replaced_node(self, launch: int, now: float) -> None:
        """In an elastic job a node that takes a dead one's place begins the next launch, and the survivors move."""
        summary = self.summary
        if not (summary and summary.outlived and summary.facts.advancing):
            return
        if now - self._looked_ahead_at >= self.intervals.calm_beat:
            self._looked_ahead_at = now
            if self._folder.read_summary(launch + 1) and not self._folder.is_closed(launch + 1):
                log.info("Moving on to launch %d", launch + 1)
                self.launch = launch + 1
                self.summary = self.written = self._gatherer = self._summary_changed_at = None

    # Every node's work

    def _write_own(self, launch: int, node: NodeMessage, now: float) -> bool:
        """True if it held news."""
        has_news = self.written is None or self.written.news() != node.news()
        roll_call = node.state != "running" or bool(self.summary and self.summary.roll_call)
        if has_news or now - self._written_at >= (self.intervals.quick_beat if roll_call else self.intervals.calm_beat):
            self._folder.write_node(launch, replace(node, beat=_new_beat()))
            if has_news and (node.left or node.stopping_for):
                self._folder.close(launch)
            if has_news:  # first, because another thread may ask `heard` at any moment
                self._heard_after_round = math.inf
            self.written, self._written_at = node, now
        return has_news

    def _take_summary(self, summary: Summary | None, now: float) -> None:
        """A summary that has gone missing is kept, and written again by whoever takes over."""
        if summary and (self.summary is None or summary.beat != self.summary.beat):
            self.summary, self._summary_changed_at = summary, now

    def _needs_a_gatherer(self, now: float) -> bool:
        if self.summary is None or self.summary.gatherer is None or self._summary_changed_at is None:
            return True
        return now - self._summary_changed_at >= self.intervals.silence

    @property
    def _is_taking_over(self) -> bool:
        return self._gatherer is None and self.summary is not None and self.summary.gatherer == self.node.run_id

    def _take_over(self, launch: int, now: float) -> None:
        me = self.node.run_id
        summary = self.summary or Summary(gatherer=None, job=JobReport(id=self._job_id, launch=me))
        lost = (summary.gatherer, *summary.lost) if summary.gatherer else summary.lost
        self._write_summary(launch, replace(summary, gatherer=me, lost=lost), now)

    # The gatherer's work

    def _gather(self, launch: int, summary: Summary, node: NodeMessage, now: float, *, has_news: bool) -> None:
        folder, intervals = self._folder, self.intervals
        if self._gatherer is None:
            log.info("This node now gathers the nodes' files")
            self._gatherer, self._gathered_at = Gatherer(summary, self._expected, now), -math.inf
        bell = folder.read_bell(launch)
        has_reason = has_news or not self.heard or bell != self._bell or summary.roll_call
        since = now - self._gathered_at
        if node.left or since >= (intervals.quick_poll if has_reason else intervals.calm_beat):
            self._bell, self._gathered_at = bell, now
            nodes = (folder.read_node(launch, run_id) for run_id in folder.node_ids(launch))
            summary = self._gatherer.gather(filter(None, nodes), now)
            self._write_summary(launch, replace(summary, gatherer=None if node.left else node.run_id), now)
            self._heard_after_round = 0
        elif now - (self._summary_changed_at or 0) >= intervals.calm_poll:
            self._write_summary(launch, summary, now)
        if not self._tidied:
            self._tidied = True
            folder.remove_old(launch)

    def _write_summary(self, launch: int, summary: Summary, now: float) -> None:
        summary = replace(summary, beat=_new_beat())
        self._folder.write_summary(launch, summary)
        self.summary, self._summary_changed_at = summary, now


def _new_beat() -> int:
    return int.from_bytes(os.urandom(6))
