"""What the words in front of a number say that it is."""

import re
from functools import lru_cache
from typing import NamedTuple

from sidecar.parsing.names import (
    COUNTERS,
    LossPriority,
    NameMeaning,
    Quantity,
    meaning_of,
    words_of,
)
from sidecar.parsing.numbers import Span
from sidecar.rules.words import WORDS

MAX_CACHED_LABELS = 4096
_MAX_TAG_CHARS = 6

# These two are matched on the reversed label, which keeps them linear.
_SEPARATOR = re.compile(
    r"(?:[\s:=：＝'\"\[(#为是]|^[-_](?=[a-z])|>{1,3}[-=]|>>|\b(?:si|saw|raf os)\b|\](?=\w{2,20}\[(?! ?\w)))*+"
)
_PHRASE = re.compile(r"[\w/.@'-]*\w(?: [\w/.@'-]*\w){0,3}")

_NOTE = re.compile(r"(?<=[A-Za-z]) ?[(\[][\w /.-]{1,24}[)\]]$")
_LOSS_OF_A_SPLIT = re.compile(
    r"(?i)\b(?P<name>loss|cost|cross.entropy) (?:on|for|in|of|over) (?:the )?"
    r"(?P<split>[a-z]+)(?: (?:data ?set|data|set))?$"
)
_MODE_WORD = re.compile(
    r"(?<![\w./-])(?:Saving dict|[A-Za-z]{3,10}(?![\w/-]|\.\w| - INFO))|验证|测试|评估|训练"
    r'|(?<=: ")[a-z]{3,5}(?=_(?:iter|epoch)")'
)
ELSEWHERE = WORDS.validation | WORDS.other_phases | {"saving dict"}


class Label(NamedTuple):
    meaning: NameMeaning | None
    name: Span
    key: str
    """The name in lower case, with any note: `loss (batch)`."""
    training: bool | None
    """What the label says about the values from here on, if anything."""


@lru_cache(MAX_CACHED_LABELS)
def read_label(text: str, may_be_heading: bool = False) -> Label:
    """`text` is what stands between two numbers. It may be a heading if it begins the line or a count follows."""
    end = len(text) - _length(_SEPARATOR, text[::-1])
    if text.count("|") == 2 and text.lstrip().startswith("|") and text.rstrip().endswith("|"):
        end = len(text.rstrip("| "))  # a row of a name-and-value table
    if label := _loss_of_a_split(text, end):
        return label
    note = _NOTE.search(text, max(0, end - 28), end)
    head = text[: note.start() if note else end]
    start = len(head) - _length(_PHRASE, head[::-1])
    words = head[start:].split(" ")
    if not head[:start].strip() and len(words) > 1 and _is_filler(words[0]):
        del words[0]  # the previous number's unit
    meaning, count = _read_phrase(words, text[len(head) : end], is_assigned=text[end:].strip() in (":", "="))
    name = len(head) - len(" ".join(words[-count:])), len(head)

    # "val loss" speaks of one value; "Test iter", "Test: [" and "Test set: loss" speak of all that follow.
    is_heading = meaning.quantity in COUNTERS if meaning else may_be_heading
    training = _mode(text if is_heading else text[:start])
    if not is_heading and not WORDS.training.isdisjoint(words_of(head[start:])):
        training = True
    elif training is None and meaning and meaning.validation and len(words) > 1:
        training = False
    return Label(meaning, name, text[name[0] : end].lower(), training)


def _loss_of_a_split(text: str, end: int) -> Label | None:
    """`Loss on the training set`, `loss for validation`."""
    found = _LOSS_OF_A_SPLIT.search(text, 0, end)
    split = found["split"].lower() if found else ""
    if not found or (split not in WORDS.training and split not in WORDS.validation):
        return None
    if meaning_of(" ".join([*text[: found.start()].split()[-1:], found["name"]])) is None:  # the best loss
        return None
    return Label(meaning_of(f"{split} {found['name']}"), found.span("name"), found[0].lower(), split in WORDS.training)


def _is_filler(word: str) -> bool:
    return word.lower().rstrip(".").rpartition("/")[2] in WORDS.fillers


def _length(pattern: re.Pattern[str], text: str) -> int:
    return found.end() if (found := pattern.match(text)) else 0


def _read_phrase(words: list[str], note: str, *, is_assigned: bool) -> tuple[NameMeaning | None, int]:
    """What the words mean, and how many of the last ones are the name."""
    last, before = meaning_of(words[-1]), words[-2].lower() if len(words) > 1 else ""
    if last and last.quantity in COUNTERS:
        if before == "global":
            return meaning_of(before + words[-1]), 2
        # "number of epochs"
        is_amount = before == "of" and len(words) > 2 and words[-3].lower() in WORDS.not_before_a_counter
        return None if is_amount or before in WORDS.not_before_a_counter else last, 1
    if len(words) > 2 and before in ("of", "per") and words[-3].lower() == "loss" and last is None:
        return meaning_of(" ".join(words)), 3  # loss per token
    pair, whole = meaning_of(" ".join(words[-2:]) + note), meaning_of(" ".join(words) + note)
    if pair is None or whole is None or pair.quantity in COUNTERS:
        return None, 2
    if pair.quantity is not Quantity.LOSS:
        return pair, 2
    if last is None:
        # A long word may follow only before a sign: "loss x 0.5" and "loss reconstruction: 0.5", not "loss exceeds 5".
        is_long = len(words[-1]) > _MAX_TAG_CHARS and pair.preference == LossPriority.TERM and before != "cross"
        is_long = is_long and not (is_assigned and not words[-1].endswith("ed"))
        if is_long or words[-1].lower() in WORDS.prepositions:
            return None, 2
        return pair._replace(validation=whole.validation), 2
    is_whole_name = not words[-1].isalpha() and before not in WORDS.training
    if is_whole_name or not before or _is_filler(before):
        return last._replace(validation=whole.validation), 1
    return pair._replace(validation=whole.validation), 2


def _mode(text: str) -> bool | None:
    for word in map(str.lower, reversed(_MODE_WORD.findall(text))):
        if word in ELSEWHERE or word in WORDS.training:
            return word in WORDS.training
    return None
