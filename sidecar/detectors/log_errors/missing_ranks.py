"""Names the rank that never joined a timed-out collective, from what the other ranks logged."""

import re
from collections import defaultdict
from itertools import groupby

from msgspec.structs import replace

from sidecar.model import Evidence, Incident
from sidecar.observations.errors import Finding

NODE_RANKS = 8
"""Most nodes' ranks start at a multiple of this."""
WAITERS_PER_MISSING_RANK = 3
"""With fewer, the launcher has probably ended the other ranks before they could report."""
MAX_RANGES_SHOWN = 4
MAX_WAITERS_NAMED = 64

_GLOBAL_TAG = re.compile(r"\[rank\d+\]:")
"""PyTorch's prefix. The "Rank 2" inside a message counts within its process group."""
_LEFT_OUT_BY_RAY = "x across cluster]"


class CollectiveWait:
    """Gathers each rank's report of one timeout.

    PyTorch's counts are the best evidence: a rank that has completed all that it enqueued, and whose next collective
    is the one that others wait in, never joined. Without counts, the ranks that report a timeout are the ones that
    waited, so a small gap in their numbers is the culprit.
    """

    def __init__(self) -> None:
        self._has_global_tags = False
        self._some_reports_are_unseen = False
        self._forget_ranks()

    def _forget_ranks(self) -> None:
        self._waiters: set[int] = set()
        self._waiters_by_log: defaultdict[str, set[int]] = defaultdict(set)
        self._awaited: set[int] = set()
        """The sequence numbers of the collectives that were waited for."""
        self._idle: dict[int, tuple[int, Evidence]] = {}
        """For each rank with nothing under way: its last collective, and the line that says so."""

    def add(self, finding: Finding) -> None:
        text = finding.evidence[0].text
        if finding.count > 1 or _LEFT_OUT_BY_RAY in text:
            self._some_reports_are_unseen = True
        is_tagged = bool(_GLOBAL_TAG.search(text))
        if is_tagged and not self._has_global_tags:
            self._has_global_tags = True
            self._forget_ranks()
        if (rank := finding.rank) is None or (self._has_global_tags and not is_tagged and "default_pg" not in text):
            return
        sequence, enqueued, completed = (_number(finding, name) for name in ("sequence", "enqueued", "completed"))
        if enqueued is not None and enqueued == completed:
            self._idle[rank] = enqueued, finding.evidence[0]
            return
        self._waiters.add(rank)
        self._waiters_by_log[finding.source].add(rank)
        if sequence is not None:
            self._awaited.add(sequence)
        elif completed is not None:
            self._awaited.add(completed + 1)

    def with_culprit(self, incident: Incident) -> Incident:
        """The incident with the culprit as its rank. A rank that only waited is never given."""
        if behind := self._behind():
            last, line = self._idle[behind[0]]
            reason = f"Rank {behind[0]} had completed all {last} of its collectives, while others waited in the next."
            incident = replace(incident, evidence=tuple(dict.fromkeys((*incident.evidence, line))))
            return _blaming(incident, behind, "never joined it", reason)
        if silent := self._silent():
            reason = f"{self._waiters_in_words()} reported the timeout, and so had been waiting."
            return _blaming(incident, silent, "reported no timeout, and so probably never joined it", reason)
        if not self._waiters:
            return replace(incident, rank=None)
        return replace(incident, rank=None, summary=f"{incident.summary} {self._waiters_in_words()} waited for others.")

    def _waiters_in_words(self) -> str:
        if len(self._waiters) > MAX_WAITERS_NAMED:
            return f"{len(self._waiters):,} ranks"
        return _named(sorted(self._waiters)).capitalize()

    def _behind(self) -> list[int]:
        return sorted(
            rank for rank, (last, _) in self._idle.items() if last + 1 in self._awaited and rank not in self._waiters
        )

    def _silent(self) -> list[int]:
        reported = self._waiters.union(self._idle) if self._idle else self._waiters
        if len(self._waiters) < 2 or self._some_reports_are_unseen:
            return []
        first, end = min(reported) // NODE_RANKS * NODE_RANKS, self._end_of_ranks(max(reported))
        if end - first - len(reported) > max(1, len(self._waiters) // WAITERS_PER_MISSING_RANK):
            return []
        return sorted(set(range(first, end)) - reported)

    def _end_of_ranks(self, highest: int) -> int:
        """One past the last rank. The very last leaves no gap, but its node is then one rank short."""
        per_log = max(map(len, self._waiters_by_log.values()))
        if len(self._waiters_by_log) > 1 and per_log > 1:
            node_ranks = per_log
        elif highest > NODE_RANKS:
            node_ranks = NODE_RANKS
        else:
            return highest + 1  # three or seven ranks may be all there are
        return highest + 2 if (highest + 2) % node_ranks == 0 else highest + 1


def _number(finding: Finding, name: str) -> int | None:
    """PyTorch writes -1 where nothing has been enqueued or completed, and counts from 1."""
    text = (finding.fields or {}).get(name, "")
    if text == "-1":
        return 0
    return int(text) if text.isascii() and text.isdecimal() and len(text) < 20 else None


def _blaming(incident: Incident, ranks: list[int], verdict: str, reason: str) -> Incident:
    return replace(
        incident,
        rank=ranks[0] if len(ranks) == 1 else None,
        summary=f"{incident.summary} {_named(ranks).capitalize()} {verdict}.",
        reason=f"{reason} {incident.reason}".strip(),
        advice=(
            f"Look at what {_named(ranks)} did last. A rank stays away when it has died, is stuck on its data, does "
            "long work alone (saving, evaluating, preparing data), or skips a batch that the others train on."
        ),
        details=incident.details | {"missing_ranks": ranks},
    )


def _named(ranks: list[int]) -> str:
    """`rank 3`, or `ranks 0-8, 10-15`."""
    runs = [[rank for _, rank in run] for _, run in groupby(enumerate(ranks), lambda pair: pair[1] - pair[0])]
    shown = [f"{run[0]}-{run[-1]}" if len(run) > 1 else str(run[0]) for run in runs[:MAX_RANGES_SHOWN]]
    more = " and more" if len(runs) > MAX_RANGES_SHOWN else ""
    return f"{'ranks' if len(ranks) > 1 else 'rank'} {', '.join(shown)}{more}"
