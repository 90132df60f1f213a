"""The run's checkpoints: which are known, which to check next, and which to resume from."""

import math
import os
from collections import defaultdict
from collections.abc import Callable, Iterable
from typing import NamedTuple

from msgspec.structs import replace

from sidecar.job.known_checkpoint import KnownCheckpoint, Signs, is_suspect, judged, may_be_usable
from sidecar.job.timeline import Moment, Timeline, earliest
from sidecar.model import Checkpoint, Incident, Kind
from sidecar.observations import JobExit, Observation
from sidecar.observations.checkpoints import (
    CheckpointChecked,
    CheckpointCopied,
    CheckpointGone,
    CheckpointMentioned,
    CheckpointRequest,
    CheckpointSeen,
)
from sidecar.parsing.checkpoints.names import NamedPosition

MAX_KNOWN = 1000
MAX_REPORTED = 100
MAX_MENTIONS = 16
MAX_SAMPLED_AT_ONCE = 4
LOSS_VISIBLE_SECONDS = 60.0
"""A checkpoint is sampled if no loss was seen for this long before it."""

_NAN_KINDS = (Kind.NAN_LOSS, Kind.NAN_GRADIENT)
_SIGN_KINDS = (*_NAN_KINDS, Kind.DIVERGENCE, Kind.NOT_LEARNING, Kind.LOSS_SPIKE)


class Resumption(NamedTuple):
    """The answer to "where do I resume?"."""

    chosen: KnownCheckpoint | None
    waiting: bool
    """A checkpoint that may be the answer has yet to be read."""
    later: tuple[Checkpoint, ...]
    """The newer ones that are still there but of no use, oldest first."""
    signs: Signs
    latest: Moment
    lost_a_good_one: bool
    """One from before the first bad sign has been removed or overwritten."""
    copy: CheckpointCopied | None
    keeping: bool


class CheckpointTracker:
    """Knows the checkpoints of the whole run, and judges each by what was read from it and by when it was saved.

    Nothing is read while all is well, but for samples where no loss is visible. Once the run is in trouble, `request`
    lists the checkpoints that could still be the answer, newest first. A source reads them and hands the results
    back, until the newest usable one is known.
    """

    def __init__(self, *, live: bool) -> None:
        self.timeline = Timeline(live=live)
        self.keeping = False
        """`--keep-checkpoint` is given."""
        self.searching = False
        """The job's folders are being searched, so that to know of no checkpoint means something."""
        self.mentions: tuple[CheckpointMentioned, ...] = ()
        self._live = live
        self._known: dict[str, KnownCheckpoint] = {}
        self._replaced: list[KnownCheckpoint] = []
        """The first and the latest that were overwritten, or forgotten for lack of room."""
        self._copy: CheckpointCopied | None = None
        self._being_copied: KnownCheckpoint | None = None
        self._onsets: dict[int, tuple[Kind, Moment]] = {}
        self._needs_answer = not live
        self._disk_full_at = math.inf
        self._exit: JobExit | None = None
        self._entries: tuple[Signs, tuple[Checkpoint, ...]] | None = None
        self._order: list[KnownCheckpoint] | None = None

    def restore(self, entries: Iterable[Checkpoint]) -> None:
        """The job's own checkpoints are found again, but not our copy."""
        for entry in entries:
            if entry.copy_of and entry.saved_at and entry.state != "gone":
                seen = CheckpointSeen(path=entry.path, version=0, saved_at=entry.saved_at.timestamp())
                result = CheckpointChecked(
                    path=entry.path, version=0, state=entry.state, reason=entry.reason, step=entry.step
                )
                self._known[entry.path] = KnownCheckpoint(seen, result, copy_of=entry.copy_of)

    def note(self, observation: Observation) -> None:
        match observation:
            case CheckpointSeen():
                self._add(observation)
            case CheckpointGone(path=path) if known := self._known.get(path):
                known.seen, known.gone, known.held = replace(known.seen, settled=True), True, observation.held
            case CheckpointChecked(path=path) if known := self._known.get(path):
                if known.seen.version == observation.version:
                    known.result = observation
            case CheckpointCopied():
                self._note_copy(observation)
            case CheckpointMentioned() if observation not in self.mentions:
                self.mentions = (*self.mentions[1 - MAX_MENTIONS :], observation)
            case JobExit():
                self._exit = observation
            case _:
                return
        self._entries = self._order = None

    def note_incidents(self, incidents: Iterable[Incident]) -> None:
        unresolved = [incident for incident in incidents if not incident.resolved]
        self._needs_answer = not self._live or any(i.failing or i.kind is Kind.DIVERGENCE for i in unresolved)
        full = [i.first_seen for i in unresolved if i.kind is Kind.DISK_FULL and i.from_log and i.first_seen]
        self._disk_full_at = min(full).timestamp() if full else math.inf
        self._onsets = {
            incident.id: (incident.kind, self._onset_of(incident))
            for incident in unresolved
            if incident.kind in _SIGN_KINDS
        }

    def get(self, path: str) -> KnownCheckpoint | None:
        return self._known.get(path)

    def oldest_first(self) -> list[KnownCheckpoint]:
        """Copying a run's folder shuffles its times, so under `scan` the steps that the log reached go by number."""
        if self._order is None:
            self._order = order = sorted(self._known.values(), key=lambda k: (k.seen.saved_at, k.copy_of is not None))
            places, last_step = defaultdict(list), self.timeline.latest.step
            for index, known in enumerate(() if self._live else order):
                if known.named != NamedPosition() and (known.named.step or known.named.number or 0) <= (
                    last_step or 2**62
                ):
                    places[os.path.dirname(known.path)].append(index)
            for indexes in places.values():
                by_number = sorted((order[i] for i in indexes), key=lambda known: [part or 0 for part in known.named])
                for index, known in zip(indexes, by_number, strict=True):
                    order[index] = known
        return self._order

    @property
    def last_saved_at(self) -> float | None:
        """While a disk is full, a save counts only once it has been found whole."""
        for known in reversed(self.oldest_first()):
            is_whole = known.result.state != "incomplete" if known.result else known.seen.saved_at < self._disk_full_at
            if is_whole and known.seen.settled and not known.copy_of:
                return known.seen.saved_at
        return None

    @property
    def in_trouble(self) -> bool:
        return self._wants_answer or self._signs().first is not None

    def request(self) -> CheckpointRequest:
        self._place_newest()
        signs = self._signs()
        is_copying = self._being_copied is not None
        if self.keeping and signs.first and not is_copying:
            candidates = self._candidates(signs, to_keep=True)
            if candidates and not candidates[0].is_checked:
                return CheckpointRequest(check=_unchecked(candidates), hold=True)
            if candidates and self._is_worth_copying(candidates[0]):
                return CheckpointRequest(keep=candidates[0].path, hold=True)
        if self._wants_answer:
            return CheckpointRequest(check=_unchecked(self._candidates(signs)), hold=is_copying)
        return CheckpointRequest(check=self._to_sample(signs), sample_only=True, hold=is_copying)

    def entries(self, mask: Callable[[str], str]) -> tuple[Checkpoint, ...]:
        """The newest ones, and the one to resume from however old it is."""
        signs = self._signs()
        if self._entries is None or self._entries[0] != signs:
            order, chosen = self.oldest_first(), self._candidates(signs)[:1]
            listed = [known for known in order[:-MAX_REPORTED] if known in chosen] + order[-MAX_REPORTED:]
            self._entries = signs, tuple(_masked(judged(known, signs), mask) for known in listed)
        return self._entries[1]

    def resumption(self, *, final: bool) -> Resumption | None:
        """None while nobody asks, or if we cannot know. Once the run is `final`, no check is waited for."""
        has_trained = self.searching and self.timeline.latest != Moment()
        if not self._wants_answer or not (self._known or has_trained):
            return None
        signs = self._signs()
        order = [known for known in self.oldest_first() if self._is_of_this_model(known)]
        unread = [known for known in self._candidates(signs) if not known.result]
        usable = [known for known in self._candidates(signs) if known.result or not is_suspect(known, signs)]
        chosen = next(iter(usable or ([] if final else unread)), None)
        newer = order[order.index(chosen) + 1 :] if chosen else order
        is_being_saved = any(not (known.seen.settled or known.gone or is_suspect(known, signs)) for known in newer)
        return Resumption(
            chosen=chosen,
            waiting=not final and (is_being_saved or (chosen is not None and chosen.result is None)),
            later=tuple(judged(known, signs) for known in newer if not known.gone and known.seen.settled),
            signs=signs,
            latest=self.timeline.latest,
            lost_a_good_one=self._lost_a_good_one(signs, newer),
            copy=self._copy,
            keeping=self.keeping,
        )

    @property
    def _wants_answer(self) -> bool:
        return self._needs_answer or (self._exit is not None and self._exit.code != 0)

    def _add(self, seen: CheckpointSeen) -> None:
        known = self._known.get(seen.path)
        if known is None or known.seen.version != seen.version:
            if known:
                self._replaced[1:] = [known]
            known = self._known[seen.path] = KnownCheckpoint(seen)
        known.seen, known.gone, known.held = seen, False, False
        known.progress = self.timeline.at_time(seen.saved_at)
        if not self._live:  # enough to tell whether a bare number can be an epoch
            known.progress = Moment(epoch=self.timeline.latest.epoch if self._has_few_epochs else None)
        if len(self._known) > MAX_KNOWN:
            oldest = min(self._known.values(), key=lambda k: (k.copy_of is not None, not k.gone, k.seen.saved_at))
            del self._known[oldest.path]

    def _place_newest(self) -> None:
        """The output that was printed just before a save may reach us after it."""
        for known in self.oldest_first()[-MAX_SAMPLED_AT_ONCE:] if self._live else ():
            if (progress := self.timeline.at_time(known.seen.saved_at))[:2] != known.progress[:2]:
                known.progress, self._entries = progress, None

    @property
    def _has_few_epochs(self) -> bool:
        step, epoch = self.timeline.latest[:2]
        return isinstance(epoch, int) and (step is None or step > 2 * (epoch + 1))

    def _note_copy(self, copied: CheckpointCopied) -> None:
        self._copy = copied
        original = self._being_copied or self._known.get(copied.path)
        self._being_copied = None if copied.done or copied.problem else original
        if copied.done and original:
            self._known = {path: known for path, known in self._known.items() if not known.copy_of}
            seen = replace(original.seen, path=copied.copy)
            self._known[copied.copy] = KnownCheckpoint(seen, original.result, original.progress, copy_of=copied.path)

    def _is_worth_copying(self, known: KnownCheckpoint) -> bool:
        was_tried = self._copy and (self._copy.path, self._copy.version) == (known.path, known.seen.version)
        return not (known.copy_of or was_tried)

    def _onset_of(self, incident: Incident) -> Moment:
        if incident.id in self._onsets:
            return self._onsets[incident.id][1]
        if known := self._known.get(incident.details.get("checkpoint", "")):
            return Moment(known.own_step, known.epoch, known.seen.saved_at)
        # Weights that diverged look sound, so none is trusted from the steps that were not printed.
        last_good = incident.details.get("last_good_step") if incident.kind is Kind.DIVERGENCE else None
        number = incident.step if last_good is None else last_good + 1
        return self.timeline.at_number(number, incident.details.get("epoch"))

    def _signs(self) -> Signs:
        def onsets(*kinds: Kind) -> list[Moment]:
            return [moment for kind, moment in self._onsets.values() if kind in kinds]

        not_finite = self.timeline.not_finite_since
        # A spike that was still open when the loss overflowed was a divergence, too quick to be named one.
        rises = onsets(Kind.DIVERGENCE, Kind.LOSS_SPIKE) if onsets(*_NAN_KINDS) else onsets(Kind.DIVERGENCE)
        return Signs(
            first=earliest(not_finite + onsets(*_SIGN_KINDS)),
            nan=earliest(not_finite + onsets(*_NAN_KINDS)),
            divergence=earliest(rises),
        )

    def _candidates(self, signs: Signs, *, to_keep: bool = False) -> list[KnownCheckpoint]:
        """Those that may yet prove usable, newest first, down to the first that is known to be."""
        found = []
        for known in reversed(self.oldest_first()):
            if not self._is_of_this_model(known):
                continue
            if (known.gone and not (to_keep and known.held)) or not known.seen.settled:
                continue
            if to_keep and signs.first and known.is_before(signs.first) is False:
                continue
            if may_be_usable(known, signs):
                found.append(known)
                if known.is_checked:
                    break
        return found

    def _is_of_this_model(self, known: KnownCheckpoint) -> bool:
        """False for an earlier trial's. Under `scan`, an earlier run's is older, yet from further than the log got."""
        if self._live:
            return known.seen.saved_at >= self.timeline.trial_began_at
        last_step, newest_step = self.timeline.latest.step, self.oldest_first()[-1].own_step
        return last_step is None or newest_step is None or not newest_step <= last_step < (known.own_step or 0)

    def _to_sample(self, signs: Signs) -> tuple[str, ...]:
        paths, loss_seen_at = [], self.timeline.loss_seen_at
        in_doubt = signs.nan or self.keeping or self._disk_full_at < math.inf
        for known in self.oldest_first()[: -MAX_SAMPLED_AT_ONCE - 1 : -1]:
            if known.result and not known.result.nan_tensor:
                break
            is_blind = loss_seen_at is None or known.seen.saved_at - loss_seen_at > LOSS_VISIBLE_SECONDS
            if known.seen.settled and not (known.gone or known.result) and (is_blind or in_doubt):
                paths.append(known.path)
        return tuple(paths)

    def _lost_a_good_one(self, signs: Signs, newer: list[KnownCheckpoint]) -> bool:
        """A quick rotation can remove checkpoints that we never saw. The steps of those that are left show it."""
        if not signs.first:
            return False
        removed = [known for known in newer if known.gone] + [
            old for old in self._replaced if self.get(old.path) in newer
        ]
        if any(known.is_before(signs.first) and may_be_usable(known, signs) for known in removed):
            return True
        steps = sorted({known.own_step for known in newer if known.own_step is not None and not known.gone})
        if len(steps) < 2 or len(newer) < len(self._known):
            return False
        interval = steps[1] - steps[0]
        return steps[0] >= 2 * interval and interval < (signs.first.step or 0) <= steps[0]


def _masked(entry: Checkpoint, mask: Callable[[str], str]) -> Checkpoint:
    return replace(
        entry, path=mask(entry.path), reason=mask(entry.reason), copy_of=entry.copy_of and mask(entry.copy_of)
    )


def _unchecked(candidates: list[KnownCheckpoint]) -> tuple[str, ...]:
    return tuple(known.path for known in candidates if not known.is_checked)
