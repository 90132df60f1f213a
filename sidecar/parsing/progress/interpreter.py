"""Reads one log's lines in the light of those before them."""

import math
import sys
from dataclasses import dataclass

from cachetools import LRUCache
from msgspec.structs import replace

from sidecar.observations import Ignored, Observation, Reading
from sidecar.observations.numerics import COLLAPSED_SCALE, Overflow
from sidecar.parsing.lines.ranks import rank_of
from sidecar.parsing.names import (
    LossPriority,
    as_counter,
    as_epoch,
    loss_priority,
    without_averages,
)
from sidecar.parsing.numbers import Span, all_finite, read_logged_number
from sidecar.parsing.progress.context import Trust
from sidecar.parsing.progress.fields import Form
from sidecar.parsing.progress.formats import ProgressFormats
from sidecar.parsing.progress.layouts import ReadingLayout, SetAside
from sidecar.parsing.progress.shapes import shape_of
from sidecar.parsing.progress.tables import Header, with_digits
from sidecar.rules.words import WORDS

MAX_WORDINGS = 256
LARGE_SCALE = 128
READINGS_UNDER_A_HEADING = 8
"""This many losses with no step after a line such as "Evaluating" are the evaluation's."""
NANS_OF_AN_UNNAMED_LOSS = 2
_NOT_BELIEVED = {
    Trust.IF_COUNTING: "the number may be a setting, and is believed once it has been seen to grow",
    Trust.IF_FAMILIAR: "it reads like prose, and no finite loss was printed in the same words",
}


@dataclass(slots=True)
class _UnnamedValue:
    was_finite: bool = False
    nans_in_a_row: int = 0
    is_loss: bool = False


class Interpreter:
    """Makes readings of lines. A line's shape says where its values stand; this class decides what depends on the past.

    It remembers the header of the table that a row may belong to, whether an evaluation was announced, which wordings
    have proved to be progress, and whether the log has a plain loss that averages and guesses give way to.
    """

    def __init__(self, source: str, formats: ProgressFormats, *, explain: bool = False) -> None:
        self._source = source
        self._formats = formats
        self._explain = explain
        self.header: Header = ()
        self._wordings: LRUCache[str, float | None] = LRUCache(MAX_WORDINGS)
        """Those that were seen with a finite loss, and the last count of those that may be counters."""
        self._has_plain_loss = False
        self._has_whole_loss = False
        """One that is not merely a term, and so says all that its average would."""
        self._step_of_last_loss: int | None = None
        self._unnamed: LRUCache[str, _UnnamedValue] = LRUCache(MAX_WORDINGS)
        self._average_was_finite = True
        self._has_counters = False
        self._after_heading = 0
        self._training_total: int | None = None
        self._epoch: float | None = None
        self._total_epochs: int | None = None
        self._bare_total: int | None = None
        """Of a bar that has just been drawn for the first time, which tqdm does before it is given a description."""
        self._scale_was_sound = False
        self._bar_loss_was_finite = False
        self._best_lone_step = math.inf

    def read(self, line: bytes, line_number: int) -> list[Observation]:
        if taught := self._taught(line, line_number):
            return [taught]
        shape = shape_of(line, self.header, self._formats)
        if shape.header:
            self.header = with_digits(shape.header, line.decode(errors="replace"))
        if shape.announces_evaluation:
            self._after_heading = READINGS_UNDER_A_HEADING
        if not shape.layouts and not shape.overflow:
            return self._ignored(shape.set_aside, line, line_number)
        text = line.decode(errors="replace")
        rank = int(text[shape.rank[0] : shape.rank[1]]) if shape.rank else None
        skipped, nans = (_value(text, span) for span in shape.skipped) if shape.skipped else (0, 0)
        found: list[Observation] = []
        for layout in shape.layouts:
            reading, set_aside = self._reading(layout, text, line_number, rank)
            if reading:
                # Megatron prints no loss while every step's is NaN.
                found.append(replace(reading, losses={"lm loss": math.nan}) if nans and not reading.losses else reading)
            found += self._ignored(set_aside, line, line_number)
        scale = _value(text, shape.scale)
        if scale is not None and shape.scale_is_log2:
            scale = 2 ** min(scale, sys.float_info.max_exp - 1)
        if self._has_collapsed(scale) or shape.overflow or skipped:
            steps = as_counter(skipped) or 1
            found.append(
                Overflow(
                    source=self._source,
                    line=line_number,
                    text=text.strip(),
                    rule=shape.overflow,
                    scale=scale,
                    steps=steps,
                    rank=rank,
                )
            )
        return found

    def _has_collapsed(self, scale: float | None) -> bool:
        """A scale that was never large or a power of two is a setting that is off, or a loss term called `scale`."""
        if scale is None:
            return False
        self._scale_was_sound |= scale >= LARGE_SCALE or (scale > 1 and math.frexp(scale)[0] == 0.5)
        return self._scale_was_sound and scale < COLLAPSED_SCALE

    def _ignored(self, reason: SetAside | None, line: bytes, line_number: int) -> list[Observation]:
        if not (reason and self._explain):
            return []
        text = line.decode(errors="replace").strip()
        return [Ignored(source=self._source, line=line_number, text=text, rule=reason.rule, why=reason.why)]

    def _taught(self, line: bytes, line_number: int) -> Reading | None:
        """The reading by a format of the user's, which comes before all else."""
        if not self._formats.own:
            return None
        text = line.decode(errors="replace")
        if (found := self._formats.own_values(text)) is None:
            return None
        rule, values = found
        return Reading(
            source=self._source,
            line=line_number,
            text=text,
            rule=rule,
            step=as_counter(values.get("step")),
            total_steps=as_counter(values.get("total_steps")),
            epoch=as_epoch(values.get("epoch")),
            losses=without_averages({name: value for name, value in values.items() if "loss" in name.lower()}),
            learning_rate=values.get("learning_rate"),
            grad_norm=values.get("grad_norm"),
            rank=rank_of(text),
        )

    def _reading(
        self, layout: ReadingLayout, text: str, line_number: int, rank: int | None
    ) -> tuple[Reading | None, SetAside | None]:
        """The reading, and why it or its losses were left out."""
        step = as_counter(_value(text, layout.step))
        total = as_counter(_value(text, layout.total)) or None
        epoch = as_epoch(_value(text, layout.epoch))
        losses = _named_values(text, layout.losses)
        if layout.wording and not self._believes(layout, epoch if step is None else step):
            return None, SetAside(layout.rule, _NOT_BELIEVED[layout.trust])
        if layout.bar and not layout.unknown_bar:
            self._bare_total = total if layout.training and not step else None
        may_train = layout.training or (layout.unknown_bar and total is not None and total == self._bare_total)
        if losses and not layout.training and self._after_heading == 1:
            self._after_heading = 0
        if not losses and self._step_of_last_loss is not None:
            is_another_loop = layout.lone_step is not None and (step or 0) < self._step_of_last_loss
            may_train = may_train and not (layout.is_prose or is_another_loop)
        training = may_train and not self._is_evaluation(layout, step, total, epoch)
        if training and layout.lone_step is not None:
            # Of `total_timesteps`, `iterations` and `n_updates`, each on its own line, one is the step.
            self._best_lone_step = min(self._best_lone_step, layout.lone_step)
            training = layout.lone_step == self._best_lone_step
        if layout.bar and "loss" in losses:
            self._drop_placeholder(text, losses)
        set_aside = self._against_losses(layout, losses, step) if training and losses else None
        if set_aside:
            if step is None and epoch is None:
                return None, set_aside
            losses = {}
        if training and losses and step is not None:
            self._step_of_last_loss = step
        if training and layout.unnamed and (losses or not self._has_plain_loss):
            losses |= self._unnamed_losses(layout, text)
        if training and epoch is not None:
            total_epochs = as_counter(_value(text, layout.total_epochs)) or self._total_epochs
            self._total_epochs = total_epochs if total_epochs and epoch <= total_epochs else None
        reading = Reading(
            source=self._source,
            line=line_number,
            rule=layout.rule,
            text=text[layout.text[0] : layout.text[1]].strip(),
            training=training,
            step=step,
            total_steps=total,
            epoch=epoch,
            total_epochs=self._total_epochs,
            losses=losses,
            validation_losses=_named_values(text, layout.validation_losses) if layout.validation_losses else {},
            learning_rate=_value(text, layout.learning_rate),
            grad_norm=_value(text, layout.grad_norm),
            rank=rank,
        )
        return reading, set_aside

    def _unnamed_losses(self, layout: ReadingLayout, text: str) -> dict[str, float]:
        """Whatever it is called, a value that was finite and now stays NaN is taken for a loss from then on."""
        losses = {}
        for name, value in _named_values(text, layout.unnamed).items():
            known = self._unnamed.setdefault(name, _UnnamedValue())
            known.nans_in_a_row = known.nans_in_a_row + 1 if math.isnan(value) else 0
            if math.isfinite(value):
                known.was_finite = True
            if known.was_finite and known.nans_in_a_row >= NANS_OF_AN_UNNAMED_LOSS:
                known.is_loss = True
            if known.is_loss:
                losses[name] = value
        return losses

    def _believes(self, layout: ReadingLayout, count: float | None) -> bool:
        if layout.trust is Trust.IF_FAMILIAR:
            return layout.wording in self._wordings
        before = self._wordings.get(layout.wording)
        self._wordings[layout.wording] = count
        return layout.trust is Trust.FULL or (before is not None and count is not None and count > before)

    def _is_evaluation(self, layout: ReadingLayout, step: int | None, total: int | None, epoch: float | None) -> bool:
        """Keras's `evaluate` and many scripts print a plain "loss": a heading or another total gives them away."""
        if step is None and epoch is None:
            if not (self._after_heading and self._has_counters):
                return False
            self._after_heading -= 1
            return True
        if self._after_heading and layout.bar and not (total or layout.losses or epoch is not None):
            self._after_heading = 1  # the evaluation's own bar, which its loss follows
            return True
        is_suspect = self._after_heading or (layout.bar is Form.KERAS_BAR and epoch is None)
        if is_suspect and total and self._training_total not in (None, total) and epoch in (None, self._epoch):
            return True
        if epoch is not None or layout.losses:
            self._training_total = total
        self._epoch = self._epoch if epoch is None else epoch
        self._after_heading, self._has_counters = 0, True
        return False

    def _drop_placeholder(self, text: str, losses: dict[str, float]) -> None:
        """Under manual optimisation Lightning 1's own `loss` is NaN for ever, beside the losses that the job logs."""
        self._bar_loss_was_finite |= math.isfinite(losses["loss"])
        if not self._bar_loss_was_finite and WORDS.placeholder_loss in text:
            logged = {name: value for name, value in losses.items() if name != "loss"}
            if all_finite(logged) and any(loss_priority(name) != LossPriority.AVERAGE for name in logged):
                del losses["loss"]

    def _against_losses(self, layout: ReadingLayout, losses: dict[str, float], step: int | None) -> SetAside | None:
        """Why the losses do not count. Where the loss itself is printed, its average is news only when it turns NaN."""
        if layout.bar and step == 0 and not self._has_plain_loss and not all_finite(losses):
            return SetAside(layout.rule, "before the first step, a bar's loss is the mean of nothing")
        if layout.is_prose and self._step_of_last_loss is not None:
            return SetAside(layout.rule, "it reads like prose, and the log has losses with their steps")
        if layout.guessed:
            return SetAside(layout.rule, "the log has a loss that is called so") if self._has_plain_loss else None
        if layout.secondary and self._has_plain_loss:
            return layout.secondary
        if not layout.averages_only:
            if not layout.secondary:
                self._has_plain_loss = True
                self._has_whole_loss |= loss_priority(next(iter(losses))) != LossPriority.TERM
            return None
        was_finite, self._average_was_finite = self._average_was_finite, all_finite(losses)
        is_coarser = step is None and self._step_of_last_loss is not None and self._has_plain_loss
        if not (self._has_whole_loss or is_coarser) or (was_finite and any(map(math.isnan, losses.values()))):
            return None
        return SetAside(layout.rule, "the loss is an average, and the log has the loss itself")


def _value(text: str, span: Span | None) -> float | None:
    return read_logged_number(text[span[0] : span[1]]) if span else None


def _named_values(text: str, places: tuple[tuple[Span | str, Span], ...]) -> dict[str, float]:
    values = {}
    for name, (start, end) in places:
        if (value := read_logged_number(text[start:end])) is not None:
            values[name if isinstance(name, str) else text[name[0] : name[1]]] = value
    return values
