"""Puts a shape's named numbers together into readings."""

import math
import re
from collections.abc import Callable, Hashable, Iterator
from dataclasses import dataclass, replace
from typing import NamedTuple

from sidecar.parsing.names import COUNTERS, MAX_LOSS_NAMES, LossPriority, Quantity
from sidecar.parsing.numbers import Span, is_non_finite
from sidecar.parsing.progress import context
from sidecar.parsing.progress.context import Trust
from sidecar.parsing.progress.fields import MASK, Field, Form, fields_of
from sidecar.parsing.progress.formats import ProgressFormats
from sidecar.rules.progress import ProgressMeaning
from sidecar.rules.words import WORDS

BY_NAME = "progress.names"
"""The rule that is given for values that were known by the words in front of them."""

MAX_UNNAMED_VALUES = 16

NAME_HINTS = "|".join(sorted(WORDS.name_hints))
POSITION_HINTS = r"it/s|(?:it|ep)[ :=]+0|grad_fn|avg|0 ?/ *[0?u]|0[a-z]* \[0|0\][\s\[]|^0+  +\["
"""A shape with none of these two kinds of hint, in lower case, holds no reading outside a table."""

_HINT = re.compile(f"{NAME_HINTS}|{POSITION_HINTS}")
_OF_EPOCHS = re.compile(r"(?i)\bepochs?\W*$")


class SetAside(NamedTuple):
    """Why numbers that look like progress are not."""

    rule: str
    why: str


@dataclass(frozen=True, slots=True)
class ReadingLayout:
    """Where one reading's values stand in its line."""

    text: Span
    rule: str = BY_NAME
    training: bool = True
    step: Span | None = None
    total: Span | None = None
    epoch: Span | None = None
    total_epochs: Span | None = None
    losses: tuple[tuple[Span | str, Span], ...] = ()
    """Each name, or where it stands, and its value. The main one is first."""
    validation_losses: tuple[tuple[Span | str, Span], ...] = ()
    """Likewise, for those that stand beside a training loss."""
    learning_rate: Span | None = None
    grad_norm: Span | None = None
    trust: Trust = Trust.FULL
    wording: str = ""
    """What makes two lines the same kind of line, where `trust` may depend on earlier ones."""
    averages_only: bool = False
    lone_step: int | None = None
    """Where the line has only a step, as in a table of one name to a row: its name's preference."""
    secondary: SetAside | None = None
    """Set if its losses count only in a log that has shown no other."""
    is_prose: bool = False
    """Its one value stands in a sentence, which says nothing in a log that prints its losses with their steps."""
    unnamed: tuple[tuple[Span | str, Span], ...] = ()
    """The names and values that may be losses, on a step's line that has no total loss."""
    guessed: bool = False
    """Its losses are only terms that are often losses, such as `kl`."""
    bar: Form | None = None
    unknown_bar: bool = False
    """It is a bar whose description does not say what it counts."""

    def moved(self, move: Callable[[Span], Span]) -> "ReadingLayout":
        """The same reading in a line whose values stand elsewhere."""

        def named(values: tuple[tuple[Span | str, Span], ...]) -> tuple[tuple[Span | str, Span], ...]:
            return tuple((name if isinstance(name, str) else move(name), move(span)) for name, span in values)

        return replace(
            self,
            text=move(self.text),
            step=self.step and move(self.step),
            total=self.total and move(self.total),
            epoch=self.epoch and move(self.epoch),
            total_epochs=self.total_epochs and move(self.total_epochs),
            losses=named(self.losses),
            validation_losses=named(self.validation_losses),
            learning_rate=self.learning_rate and move(self.learning_rate),
            grad_norm=self.grad_norm and move(self.grad_norm),
            unnamed=named(self.unnamed),
        )

    @property
    def treatment(self) -> Hashable:
        """All that the interpreter goes by, apart from the values."""
        doubts = (
            self.trust,
            self.wording,
            self.averages_only,
            self.secondary,
            self.guessed,
            self.is_prose,
            len(self.unnamed),
        )
        return self.rule, self.training, self.lone_step, self.bar, self.unknown_bar, doubts


def layouts_of(shape: str, formats: ProgressFormats) -> list[ReadingLayout | SetAside]:
    if not _HINT.search(shape.lower()):
        return []
    text, fields = fields_of(shape, formats)
    return [_layout(shape, text, span, group, formats) for span, group in _groups(text, fields)]


def _groups(text: str, fields: list[Field]) -> Iterator[tuple[Span, list[Field]]]:
    """Splits lines that were glued together, at the first name that comes again."""
    group: list[Field] = []
    seen: set[tuple[str, bool]] = set()
    start = 0
    for field in fields:
        if field.meaning is None:
            group += [field] if field.may_be_loss else []
            continue
        if field.meaning.quantity in COUNTERS or field.is_a(Quantity.LOSS):
            key = field.key, field.held_out and field.is_a(Quantity.LOSS)
            # `loss_1` and `loss_2` have one shape, but are terms of one reading.
            if field.begins_line or (key in seen and "0" not in field.key):
                end = field.start - len(field.label)
                yield (start, end), group
                group, seen, start = [], set(), end
            seen.add(key)
        group.append(field)
    if any(field.meaning for field in group):
        yield (start, len(text)), group


def _layout(
    shape: str, text: str, span: Span, group: list[Field], formats: ProgressFormats
) -> ReadingLayout | SetAside:
    words = text[slice(*span)]
    bar = next((field for field in group if field.form in (Form.BAR, Form.KERAS_BAR)), None)
    if not bar and (rule := context.rule_against(words, group, formats)):
        return SetAside(rule.id, rule.why)
    if formats.first(ProgressMeaning.HELD_OUT, words):
        for field in group:
            field.held_out = True
    step, epoch = bar or _best(group, Quantity.STEP), _best(group, Quantity.EPOCH)
    description = context.bar_description(text, bar) if bar else ""
    if not epoch and _OF_EPOCHS.search(description):
        step, epoch = None, bar
    counters = [field for field in (step, epoch) if field]
    losses = [field for field in group if field.is_a(Quantity.LOSS) and (counters or not context.is_code(text, field))]
    own = [field for field in losses if not field.held_out]
    held_out = [field for field in losses if field.held_out]
    grad_norm, rate = _best(group, Quantity.GRAD_NORM), _best(group, Quantity.LEARNING_RATE)
    if grad_norm and grad_norm.preference and not own:
        grad_norm = None  # a bare "norm" is the gradient's only beside a loss
    layout = ReadingLayout(
        span,
        rule=next((field.rule for field in group if field.rule), BY_NAME),
        step=step.value if step else None,
        total=step.total if step else None,
        epoch=epoch.value if epoch else None,
        total_epochs=epoch.total if epoch else None,
        learning_rate=rate.value if rate else None,
        grad_norm=grad_norm.value if grad_norm else None,
        bar=bar.form if bar else None,
    )
    if counters and all(field.preference == LossPriority.TERM for field in own):
        unnamed = [(field.name, field.value) for field in group if field.may_be_loss]
        layout = replace(layout, unnamed=tuple(unnamed[:MAX_UNNAMED_VALUES]))
    if own:
        if held_out:
            layout = replace(
                layout, validation_losses=_with_losses(layout, text, held_out, formats, has_counter=True).losses
            )
        return _with_losses(layout, text, own, formats, has_counter=bool(counters))
    if bar:
        training = context.is_training_bar(shape, description, bar, formats, has_epoch=epoch is not None)
        return replace(layout, training=bool(training), unknown_bar=training is None)
    if any(field.form is Form.BY_RULE for field in counters):
        return layout
    if held_out:
        return replace(_with_losses(layout, text, held_out, formats, has_counter=True), training=False)
    if (counters or grad_norm) and (rule := formats.first(ProgressMeaning.MENTION, words)):
        return SetAside(rule.id, rule.why)
    if counters:
        return _only_counters(layout, words, counters, measured=bool(grad_norm or rate))
    if grad_norm and not context.is_prose(text, words, grad_norm):
        return layout
    if any(field.is_a(Quantity.LOSS) for field in group):
        return SetAside(BY_NAME, "with no step beside it, the loss looks like source code or a setting")
    return SetAside(BY_NAME, "it has neither a loss nor a step")


def _best(group: list[Field], quantity: Quantity) -> Field | None:
    """A named counter beats a bare `50/200`, except for `batch 16` after the loss, which may be a size."""
    first_loss = min((field.start for field in group if field.is_a(Quantity.LOSS)), default=math.inf)

    def order(field: Field) -> tuple[bool, bool, int]:
        may_be_size = field.key == "batch" and field.start > first_loss and not field.total
        return field.form is Form.UNNAMED or may_be_size, field.total is None, field.preference

    return min((field for field in group if field.is_a(quantity)), key=order, default=None)


def _with_losses(
    layout: ReadingLayout, text: str, fields: list[Field], formats: ProgressFormats, *, has_counter: bool
) -> ReadingLayout:
    def is_finite(field: Field) -> bool:
        return not is_non_finite(text[slice(*field.value)])

    main, *others = sorted(fields, key=lambda field: (field.preference, not field.key.endswith("/loss")))
    if main.preference < LossPriority.AVERAGE:
        others = [field for field in others if field.preference != LossPriority.AVERAGE]
    if len(others) >= MAX_LOSS_NAMES:
        others = sorted(others, key=is_finite)[: MAX_LOSS_NAMES - 1]
    is_summary = layout.step is None and formats.first(ProgressMeaning.AVERAGE, text) is not None
    is_alone = not has_counter and not others
    is_prose = is_alone and context.is_prose(text, text[slice(*layout.text)], main)
    return replace(
        layout,
        losses=tuple((field.name, field.value) for field in (main, *others)),
        trust=Trust.IF_FAMILIAR if is_prose and not is_finite(main) else Trust.FULL,
        is_prose=is_prose and is_finite(main),
        wording=" ".join(main.label.replace(MASK, " ").split()[-4:]) if is_alone else "",
        averages_only=is_summary or all(field.preference == LossPriority.AVERAGE for field in fields),
        secondary=why_secondary(text, formats),
        guessed=main.form is Form.GUESSED,
    )


def why_secondary(text: str, formats: ProgressFormats) -> SetAside | None:
    if WORDS.run_summary_name in text:
        return SetAside(BY_NAME, "the loss is the mean of the whole run")
    rule = formats.first(ProgressMeaning.SECONDARY, text)
    return SetAside(rule.id, rule.why) if rule else None


def _only_counters(
    layout: ReadingLayout, words: str, counters: list[Field], *, measured: bool
) -> ReadingLayout | SetAside:
    trust = context.trust_in_counters(counters, measured=measured)
    if trust is None:
        return SetAside(BY_NAME, "it has no loss, and nothing says that its number is a step")
    first = counters[0]
    counts_anything = len(counters) == 1 and first.form is Form.UNNAMED and "train" not in first.label.lower()
    training = not counts_anything and not any(field.held_out for field in counters)
    is_lone_step = len(counters) == 1 and first.is_a(Quantity.STEP) and not first.total
    lone_step = first.preference if is_lone_step else None
    return replace(
        layout,
        training=training,
        trust=trust,
        wording=f"{first.key} {training}",
        lone_step=lone_step,
        is_prose=is_lone_step and not measured and context.is_sentence(words, first),
    )
