"""Judges from the words around them whether values are training progress, or only look like it."""

import re
from enum import Enum, auto

from sidecar.parsing.names import COUNTERS, Quantity, words_of
from sidecar.parsing.progress.fields import Field, Form
from sidecar.parsing.progress.formats import ProgressFormats
from sidecar.rules.progress import ProgressMeaning, ProgressRule
from sidecar.rules.words import WORDS

_MAX_WORDS_AROUND_A_LONE_VALUE = 4

_MENTION = re.compile(r"(?i)(?<!start )\b(?:at|in|on|for|after|to|of) (?:global )?\w+\W*$")
_ASSIGNED = re.compile(r"[:=：]\W{0,4}$|(?:step|iter|epoch|batch)[\[(]?$")
_EPOCH_HEADING = re.compile(r"\b(?:Epoch|EPOCH) *[:：] *$")  # settings are in lower case
_EXPRESSION = re.compile(r" ?[*+] ?[\w(]| [-/] (?:[\w.]+(?:[(\[]|$)|[A-Za-z_][\w.]*\))")
_WORD_WITHOUT_VALUE = re.compile(r" [A-Za-z]++(?![\w/]* ?[:=]? *[-0])")
_SENTENCE_AFTER_A_COUNT = re.compile(r"0[:.)*]{1,3} \**[A-Za-z]++(?:,? [A-Za-z]++){2}")
_WORD_BEFORE_WORD = re.compile(r"(?<!\S)[A-Za-z]++(?= [A-Za-z])")


class Trust(Enum):
    """Whether a line is believed by itself, or only after others like it."""

    FULL = auto()
    IF_COUNTING = auto()
    """`epoch: 100` may be a setting: it is believed once it has been seen to grow."""
    IF_FAMILIAR = auto()
    """`loss is nan` may be prose: it is believed where finite losses were printed in the same words."""


def rule_against(words: str, fields: list[Field], formats: ProgressFormats) -> ProgressRule | None:
    """The rule by which these words are settings, source code or anything else that is not progress."""
    if rule := formats.first(ProgressMeaning.NOT_PROGRESS, words):
        return rule
    has_loss = any(field.key == "loss" for field in fields)
    settings = [rule for rule, _ in formats.matches(ProgressMeaning.SETTING, words)]
    if not (has_loss or any(field.is_a(counter) for field in fields for counter in COUNTERS)):
        settings += [rule for rule, _ in formats.matches(ProgressMeaning.SWITCH, words)]
    return settings[0] if len(settings) >= (3 if has_loss else 2) else None


def is_code(text: str, loss: Field) -> bool:
    """With no step beside them, `loss = 0` and `loss = 1.0 - dice` are source code or settings."""
    return not text[slice(*loss.value)].strip("-0") or _EXPRESSION.match(text[loss.end : loss.end + 40]) is not None


def is_prose(text: str, words: str, field: Field) -> bool:
    if field.label.rstrip().endswith((" is", " was")) or _WORD_WITHOUT_VALUE.match(text[field.end : field.end + 40]):
        return True
    return len(_WORD_BEFORE_WORD.findall(words)) > _MAX_WORDS_AROUND_A_LONE_VALUE


def is_sentence(words: str, counter: Field) -> bool:
    """`Step 2: Add up the bags`, as a language model writes it, and `working on iteration 30`."""
    return bool(_SENTENCE_AFTER_A_COUNT.search(words) or _MENTION.search(counter.label))


def trust_in_counters(counters: list[Field], *, measured: bool) -> Trust | None:
    """For a line with no loss; None if its number may count anything. `measured`: it has a rate or a gradient norm."""
    first = counters[0]
    if first.form is Form.UNNAMED and not first.total:
        return None
    if first.form is Form.UNNAMED or (_MENTION.search(first.label) and not measured):
        return Trust.IF_COUNTING
    if first.total:
        return Trust.FULL
    is_singular = first.preference < (2 if first.is_a(Quantity.STEP) else 1)
    is_assigned = _ASSIGNED.search(first.label) is not None and not _EPOCH_HEADING.search(first.label)
    return Trust.FULL if is_singular and (len(counters) > 1 or not is_assigned) else Trust.IF_COUNTING


def bar_description(text: str, bar: Field) -> str:
    before = text[max(0, bar.start - 600) : bar.start]
    percent = before.rfind("%")
    label = before[:percent].rstrip("0. ") if percent >= 0 else before
    return re.split(r"[\0\]]", label)[-1][-120:]


def is_training_bar(
    shape: str, description: str, bar: Field, formats: ProgressFormats, *, has_epoch: bool
) -> bool | None:
    """For a bar with no training loss; None if its description says neither.

    One with no description may be the training loop, as in Hugging Face.
    """
    if bar.held_out or bar.form is Form.KERAS_BAR or shape[slice(*bar.value)].strip("0"):
        return False
    if formats.first(ProgressMeaning.OTHER_UNIT, shape[bar.start : bar.end + 24]):
        return False
    if formats.first(ProgressMeaning.OTHER_BAR, description):
        return False
    words = set(words_of(description)) - WORDS.log_prefix
    return True if has_epoch or not words or not words.isdisjoint(WORDS.training_bar) else None
