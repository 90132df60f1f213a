"""One checkpoint: its place in the run, and its state once that place is taken into account."""

from dataclasses import dataclass, field
from datetime import UTC, datetime
from functools import cached_property
from typing import NamedTuple

from msgspec.structs import replace

from sidecar.job.timeline import Moment
from sidecar.model import Checkpoint, CheckpointState
from sidecar.observations.checkpoints import (
    CheckpointChecked,
    CheckpointSeen,
)
from sidecar.parsing.checkpoints.names import NamedPosition, position_in
from sidecar.text import from_system

LAST_DATE = 2**35


@dataclass(eq=False)
class KnownCheckpoint:
    seen: CheckpointSeen
    result: CheckpointChecked | None = None
    progress: Moment = field(default_factory=Moment)
    """Where the run was when it was saved."""
    gone: bool = False
    held: bool = False
    copy_of: str | None = None

    @cached_property
    def named(self) -> NamedPosition:
        return position_in(self.copy_of or self.seen.path)

    @property
    def path(self) -> str:
        return self.seen.path

    @property
    def own_step(self) -> int | None:
        """The step that its name or its contents give."""
        counted = None if self._number_counts_epochs else self.named.number
        return _first_known(self.named.step, self.result.step if self.result else None, counted)

    @property
    def step(self) -> int | None:
        return _first_known(self.own_step, self.progress.step)

    @property
    def epoch(self) -> int | None:
        counted = self.named.number if self._number_counts_epochs else None
        return _first_known(self.named.epoch, counted, self.result.epoch if self.result else None)

    @property
    def _number_counts_epochs(self) -> bool:
        if (number := self.named.number) is None:
            return False
        if self.result and self.result.epoch is not None:
            return abs(number - self.result.epoch) <= 1 and number != self.result.step
        step, epoch = self.progress.step, self.progress.epoch
        return epoch is not None and number <= epoch + 1 and (step is None or step > 2 * number)

    @property
    def is_checked(self) -> bool:
        return self.result is not None and not self.result.partial

    def is_before(self, moment: Moment) -> bool | None:
        """None if they share no measure. What is saved at the step of a bad sign holds that step's update."""
        if self.seen.saved_at < moment.attempt_began_at:
            return True
        if self.own_step is not None and moment.step is not None:
            return self.own_step < moment.step
        if self.progress.step is not None and self.progress.step < (moment.previous_step or 0):
            return True
        if moment.time is not None:
            return self.seen.saved_at < moment.time or self._is_earlier_epoch(moment)
        return self._is_earlier_epoch(moment) if self.epoch is not None and moment.epoch is not None else None

    def _is_earlier_epoch(self, moment: Moment) -> bool:
        return self.epoch is not None and moment.epoch is not None and self.epoch < int(moment.epoch)

    def entry(self) -> Checkpoint:
        state: CheckpointState = self.result.state if self.result else "unverified"
        reason = self.result.reason if self.result else "Its weights were not read."
        if self.gone and state != "gone":
            state, reason = (
                "gone",
                f"It has been removed, and was {state}." if self.is_checked else "It has been removed.",
            )
        return Checkpoint(
            path=from_system(self.path),
            step=self.step,
            epoch=self.epoch,
            state=state,
            reason=reason,
            saved_at=datetime.fromtimestamp(int(min(max(self.seen.saved_at, 0), LAST_DATE)), UTC),
            copy_of=self.copy_of and from_system(self.copy_of),
        )


class Signs(NamedTuple):
    """Where the run began to go wrong. Each is None while nothing of its sort is going on."""

    first: Moment | None = None
    """Any sign that the weights may be in danger."""
    nan: Moment | None = None
    divergence: Moment | None = None


def may_be_usable(known: KnownCheckpoint, signs: Signs) -> bool:
    if known.result and known.result.state not in ("good", "unverified"):
        return False
    if signs.divergence and (before := known.is_before(signs.divergence)) is not True:
        return before is None and known.result is None  # its step may be inside it
    is_unreadable = known.result is not None and known.is_checked and known.result.state == "unverified"
    return not (is_unreadable and is_suspect(known, signs))


def is_suspect(known: KnownCheckpoint, signs: Signs) -> bool:
    return any(sign and not known.is_before(sign) for sign in (signs.nan, signs.divergence))


def judged(known: KnownCheckpoint, signs: Signs) -> Checkpoint:
    """The entry, with what the time of its saving adds to what was read."""
    entry = known.entry()
    sign = signs.divergence or signs.nan
    if entry.state not in ("good", "unverified") or not sign:
        return entry
    before, event = known.is_before(sign), "the loss began to diverge" if signs.divergence else "the first bad sign"
    event += "" if sign.step is None else f", at step {sign.step}"
    if signs.divergence and before is False:
        return replace(entry, state="ruined", reason=f"It was saved after {event}.")
    if before is None and (signs.divergence or entry.state == "unverified"):
        return replace(
            entry, state="unverified", reason=f"{entry.reason} Nothing shows that it is from before {event}."
        )
    if entry.state == "unverified" and not (known.result and known.result.partial):
        judgement = f"it is from before {event}" if before else f"it is probably ruined: it was saved after {event}"
        return replace(entry, reason=f"{entry.reason} Judged only by time, {judgement}.")
    return entry


def _first_known(*values: int | None) -> int | None:
    return next((value for value in values if value is not None), None)
