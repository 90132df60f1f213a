"""What a metric's name means, wherever it stands: a log line, a CSV header, a TensorBoard tag or a JSON key."""

import math
import re
import unicodedata
from collections.abc import Iterable, Iterator, Mapping
from enum import Enum, IntEnum, auto
from functools import lru_cache
from typing import NamedTuple

from sidecar.observations import Reading
from sidecar.rules.words import WORDS

MAX_LOSS_NAMES = 32
MAX_NAME_CHARS = 80
MAX_COUNTER = 10**15
# Searched for in every reading. A pattern that begins with plain letters is five times as quick.
TRIAL_TAG = re.compile(r"([TtFf](?<![\w/-].)(?i:(?<=t)rial|(?<=f)old))[ _#:=\[]{0,3}(\d{1,6})\b(?!\.\d)")
# Ray puts this in front of a trial's lines. Its training workers and other actors have other names.
RAY_TAG = re.compile(r"\((?:train|objective|func|ImplicitFunc|\w*Trainable)\w* (pid=\d+)")
_CACHED_NAMES = 2048


class Quantity(Enum):
    LOSS = auto()
    STEP = auto()
    TOTAL_STEPS = auto()
    EPOCH = auto()
    LEARNING_RATE = auto()
    GRAD_NORM = auto()


COUNTERS = (Quantity.STEP, Quantity.EPOCH)


class LossPriority(IntEnum):
    """Of several losses, the lowest here is the run's main one."""

    TOTAL = 0
    PLAIN = 1
    QUALIFIED = 2
    AVERAGE = 3
    TERM = 4


class NameMeaning(NamedTuple):
    quantity: Quantity
    validation: bool = False
    preference: int = 0
    """Among names for one quantity, the lowest wins. For a loss this is its `LossPriority`."""


_PLAIN_WORDS = WORDS.plain | WORDS.loss_in_other_languages
_OTHER_LOSS_WORDS = WORDS.other_losses | WORDS.loss_in_other_languages
_NAMES = {
    name: NameMeaning(quantity, preference=preference)
    for quantity, lists in {
        Quantity.STEP: WORDS.step_names,
        Quantity.TOTAL_STEPS: [WORDS.total_step_names],
        Quantity.EPOCH: WORDS.epoch_names,
        Quantity.LEARNING_RATE: [WORDS.learning_rate_names],
        Quantity.GRAD_NORM: [frozenset[str](), WORDS.short_grad_norm_names],
    }.items()
    for preference, names in enumerate(lists)
    for name in names
}
# Chinese, Japanese and Korean names have no spaces, so only their known words are found, the longest first.
_UNSPACED_WORDS = sorted(
    (
        word
        for word in {*WORDS.training, *WORDS.validation, *WORDS.average, *WORDS.total, *_OTHER_LOSS_WORDS, *_NAMES}
        if unicodedata.east_asian_width(word[0]) == "W"
    ),
    reverse=True,
)
_WORD = re.compile("|".join([r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])|[\u0410-\u044f]+", *_UNSPACED_WORDS]))
_ACCENTED = re.compile("[À-ž]")
_LOSS_WORD = re.compile(r"(?!gloss(?:ary|y)|floss|lossless|lossy)(?:[a-z]*loss(?:es)?|loss[a-z]+)")
_BASICSR_TERM = re.compile(r"l_(?:[gd]_[a-z]+|pix|percep|style|total)")


def words_of(name: str) -> list[str]:
    """`RPNLogLoss/train_1` gives rpn, log, loss, train."""
    if not name.isascii():
        name = _ACCENTED.sub(lambda letter: unicodedata.normalize("NFD", letter[0])[0], name)
    return [word.lower() for word in _WORD.findall(name)]


@lru_cache(_CACHED_NAMES)
def meaning_of(name: str) -> NameMeaning | None:
    """None for a name that says nothing about progress, such as an accuracy or a setting."""
    words = words_of(name) if len(name) <= MAX_NAME_CHARS else []
    validation = not WORDS.validation.isdisjoint(words) and words[:2] != ["cv", "train"]
    core = [word for word in words if word not in WORDS.training and word not in WORDS.validation]
    joined = "".join(core)
    if "lossscal" in joined or name == "scale_loss":
        return None
    if not WORDS.bookkeeping.isdisjoint(words) and joined not in _NAMES:
        return None
    if _is_loss(name, words, core):
        if words[-1] in WORDS.setting_endings or words[0] in ("lambda", "w", "last") or _is_filed_under_losses(name):
            return None
        return NameMeaning(Quantity.LOSS, validation, _priority(words))
    if known := _NAMES.get(joined):
        return known._replace(validation=validation)
    if WORDS.setting_endings.isdisjoint(words) and "warmup" not in words:
        if "lr" in words or "learningrate" in joined:
            return NameMeaning(Quantity.LEARNING_RATE, validation, int("base" in words))
        if re.search(r"grad(?:ient)?s?(?:l|global|total)?norm(?:total)?$", joined) and "clipping" not in words:
            return NameMeaning(Quantity.GRAD_NORM, validation)
    return None


def name_sample_failures() -> Iterator[str]:
    for expected, names in WORDS.samples.items():
        for name in names:
            meaning = meaning_of(name)
            found = meaning.quantity.name.lower() if meaning else "nothing"
            if meaning and meaning.validation:
                found = f"validation_{found}"
            if found != expected:
                yield f"words.toml: {name!r} is read as {found}, not {expected}"


def _is_loss(name: str, words: list[str], core: list[str]) -> bool:
    if any(word in _OTHER_LOSS_WORDS or _LOSS_WORD.fullmatch(word) for word in words) or _BASICSR_TERM.fullmatch(name):
        return True
    plain = [word for word in core if word == "epoch" or word not in WORDS.average | {"s", "total", "current"}]
    if plain in (["cost"], ["cross", "entropy"], ["cross", "ent"], ["smooth", "l"], ["err", "d"], ["err", "g"]):
        return True
    if not WORDS.training.isdisjoint(words) and plain[:1] in (["mse"], ["rmse"]) and len(plain) == 2:
        return True  # train_mse_scaled
    return len(plain) == 1 and plain[0] in WORDS.formulas and len(core) < len(words)


def _is_filed_under_losses(name: str) -> bool:
    """`rpn_losses/metrics/recall` is a metric."""
    leaf = words_of(name.rpartition("/")[2])
    return "/" in name and "loss" not in leaf and not WORDS.metrics.isdisjoint(leaf)


def _priority(words: list[str]) -> LossPriority:
    named = words[:-1] if words[-1] == "value" else words
    rest = {word for word in named if word not in _PLAIN_WORDS and word not in WORDS.validation}
    if rest - WORDS.training - WORDS.total - WORDS.average - {"trainloss"}:
        return LossPriority.TERM
    # Hugging Face's `train/train_loss` is the mean of the whole run.
    if rest & WORDS.average or words == ["train", "train", "loss"]:
        return LossPriority.AVERAGE
    if rest & WORDS.total:
        return LossPriority.TOTAL
    return LossPriority.QUALIFIED if rest else LossPriority.PLAIN


@lru_cache(_CACHED_NAMES)
def loss_priority(name: str) -> int:
    meaning = meaning_of(name)
    return meaning.preference if meaning and meaning.quantity is Quantity.LOSS else LossPriority.TERM


def loss_order(name: str) -> tuple[int, bool]:
    """Sorts the main loss first. Among terms, `actor/loss` is the sum of `actor/pg_loss` and its like."""
    return loss_priority(name), not name.endswith("/loss")


def main_loss(names: Iterable[str]) -> str:
    """The total, else the plain loss, else the first term."""
    return min(names, key=loss_order)


def without_averages(losses: Mapping[str, float]) -> dict[str, float]:
    """At most `MAX_LOSS_NAMES`, the main one first, and no running average beside the value itself."""
    names = sorted(losses, key=loss_order)
    if len(names) > MAX_LOSS_NAMES:  # no NaN may be among those left out
        names[1:] = sorted(names[1:], key=lambda name: math.isfinite(losses[name]))[: MAX_LOSS_NAMES - 1]
    if names and loss_priority(names[0]) < LossPriority.AVERAGE:
        names = [name for name in names if loss_priority(name) != LossPriority.AVERAGE]
    return {name: losses[name] for name in names}


def as_counter(value: float | None) -> int | None:
    return int(value) if value is not None and 0 <= value < MAX_COUNTER else None


def as_epoch(value: float | None) -> int | float | None:
    whole = as_counter(value)
    return whole if whole is None or whole == value else value


def reading_from(
    values: Mapping[str, float],
    *,
    source: str,
    line: int | None = None,
    text: str = "",
    step: int | None = None,
    from_file: bool = False,
) -> Reading | None:
    """One record's named numbers as a reading. `step` is the record's own, where the format has one."""
    losses: dict[str, float] = {}
    held_out: dict[str, float] = {}
    best: dict[Quantity, tuple[int, float]] = {}
    for name, value in values.items():
        meaning = meaning_of(name)
        if meaning is None:
            continue
        if meaning.quantity is Quantity.LOSS:
            (held_out if meaning.validation else losses)[name.strip()] = value
        elif not meaning.validation and meaning.preference < best.get(meaning.quantity, (math.inf,))[0]:
            best[meaning.quantity] = meaning.preference, value
    found = {quantity: value for quantity, (_, value) in best.items()}
    if WORDS.run_summary_name in values:
        losses = {}
    if step is not None and values and all(name.startswith("epoch_") for name in values):
        found[Quantity.EPOCH], step = step, None  # Keras counts epochs as the step of these tags
    measured = bool(losses) or Quantity.GRAD_NORM in found or Quantity.LEARNING_RATE in found
    validation = not losses and (bool(held_out) or (not measured and any(map(_is_held_out, values))))
    if not (losses or found or validation):
        return None
    return Reading(
        source=source,
        line=line,
        text=text,
        from_file=from_file,
        training=not validation,
        step=as_counter(found.get(Quantity.STEP) if step is None else step),
        total_steps=as_counter(found.get(Quantity.TOTAL_STEPS)) or None,
        epoch=as_epoch(found.get(Quantity.EPOCH)),
        losses=without_averages(losses or held_out),
        validation_losses=without_averages(held_out) if losses and held_out else {},
        learning_rate=found.get(Quantity.LEARNING_RATE),
        grad_norm=found.get(Quantity.GRAD_NORM),
    )


@lru_cache(_CACHED_NAMES)
def _is_held_out(name: str) -> bool:
    return not WORDS.validation.isdisjoint(words_of(name[:MAX_NAME_CHARS]))
