"""What a metric's name means, wherever it stands: a log line, a CSV header, a TensorBoard tag or a JSON key."""

import math
import re
import unicodedata
from collections.abc import Iterable, Mapping
from enum import Enum, IntEnum, auto
from functools import lru_cache
from typing import NamedTuple

from sidecar.observations import Reading

MAX_LOSS_NAMES = 32
MAX_NAME_CHARS = 80
MAX_COUNTER = 10**15
LIGHTNING_PLACEHOLDER = "loss=nan, v_num="
"""What Lightning 1's bar shows while it has no loss to average."""
RUN_SUMMARY_NAME = "train_runtime"
"""Marks Hugging Face's closing summary, whose `train_loss` is the mean of the whole run."""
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


def word_set(text: str) -> frozenset[str]:
    return frozenset(text.split())


VALIDATION_WORDS = word_set(
    "val valid validation validate validating eval evaluation evaluate evaluating test testing dev cv holdout"
    " evaluated validated tested"
    " vali vld va tst te devel valset validset testset heldout oof valloss validloss testloss evalloss vloss tel"
    " validacion validacao validazione validierung evaluacion prueba teste валидация валидации тест"
    " 验证 驗證 検証 검증 测试 測試 テスト 테스트 评估"
)
TRAINING_WORDS = word_set(
    "train training trn tr trainer entrenamiento entrainement treino treinamento addestramento обучение обучения 训练"
)
_AVERAGE_WORDS = word_set(
    "avg average averaged ave aver mean median running smoothed ema moving epoch avr cumulative cum 平均"
)
_TOTAL_WORDS = word_set("total tot all overall sum totalloss 总")
_FOREIGN_LOSS_WORDS = word_set("perdida perda perte perdita verlust потери потеря лосс 损失 損失 손실")
_PLAIN_WORDS = _FOREIGN_LOSS_WORDS | word_set(
    "loss losses cost function batch minibatch mini step iter current cur lm reduced global tok token s the"
    " metrics metric stats charts scalar scalars main trl"
)
_BOOKKEEPING_WORDS = word_set(
    "best min max minimum maximum lowest highest prev previous old initial stop packet use num number no"
    " baseline improved improvement decreased increased"
)
_SETTING_ENDINGS = word_set(
    "weight weights w8 wt coef coeff coefficient lambda factor ratio threshold thresh thr patience type fn func"
    " time ms count cnt std var variance window alpha beta gamma eps epsilon delta margin multiplier mult clip cap"
    " limit interval freq frequency steps iters epochs period only tolerance tol diff change decay size shape"
    " temperature smoothing scaling isnan nan finite"
)
_OTHER_LOSS_WORDS = _FOREIGN_LOSS_WORDS | word_set(
    "crossentropy smoothl nll xent trl tel errd errg lbox lcls lobj elbo"
)
_METRIC_WORDS = word_set("acc accuracy precision recall auc psnr")
_ERROR_METRICS = word_set("rmse mse mae l ce rmsle")
_STEP_NAMES = (
    word_set("globalstep globalsteps globaliter gstep totaltimesteps globalstepmaxsteps"),
    word_set("step iter iteration itr it epochiter stepnum iternum currentstep curiter trainingiteration 迭代 步数 步")
    | word_set("stepidx stepid iteridx iterid stepinepoch"),
    word_set("steps iters iterations update updates numupdates nupdates timestep timesteps totalstep round"),
    word_set("batch batches batchid batchidx batchindex minibatch 批次"),
)
_EPOCH_NAMES = word_set(
    "epoch epch epoc currentepoch epochid epochidx epochnum passid"
    " epoca epoque epoche эпоха 에폭 에포크 エポック 轮次 轮"
)
_NAMES = {
    **{name: NameMeaning(Quantity.STEP, preference=order) for order, names in enumerate(_STEP_NAMES) for name in names},
    **dict.fromkeys(word_set("totalsteps maxsteps maxiter maxiters totaliters"), NameMeaning(Quantity.TOTAL_STEPS)),
    **dict.fromkeys(_EPOCH_NAMES, NameMeaning(Quantity.EPOCH)),
    **dict.fromkeys(word_set("epochs ep pass"), NameMeaning(Quantity.EPOCH, preference=1)),
    **dict.fromkeys(
        word_set("gnorm grdn norm gradl gn totalnorm globalnorm"), NameMeaning(Quantity.GRAD_NORM, preference=1)
    ),
}
_WORD = re.compile(
    r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])|[\u0410-\u044f]+"
    r"|验证|驗證|検証|검증|测试|測試|テスト|테스트|评估|训练|平均|损失|損失|손실|에폭|에포크|エポック|学习率|迭代|批次|步数?|轮次?|总"
)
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
    validation = not VALIDATION_WORDS.isdisjoint(words) and words[:2] != ["cv", "train"]
    core = [word for word in words if word not in TRAINING_WORDS and word not in VALIDATION_WORDS]
    joined = "".join(core)
    if "lossscal" in joined or name == "scale_loss":
        return None
    if not _BOOKKEEPING_WORDS.isdisjoint(words) and joined not in _NAMES:
        return None
    if _is_loss(name, words, core):
        if words[-1] in _SETTING_ENDINGS or words[0] in ("lambda", "w", "last") or _is_filed_under_losses(name):
            return None
        return NameMeaning(Quantity.LOSS, validation, _priority(words))
    if known := _NAMES.get(joined):
        return known._replace(validation=validation)
    if _SETTING_ENDINGS.isdisjoint(words) and "warmup" not in words:
        if "lr" in words or "learningrate" in joined or joined in ("学习率", "lrate"):
            return NameMeaning(Quantity.LEARNING_RATE, validation, int("base" in words))
        if re.search(r"grad(?:ient)?s?(?:l|global|total)?norm(?:total)?$", joined) and "clipping" not in words:
            return NameMeaning(Quantity.GRAD_NORM, validation)
    return None


def _is_loss(name: str, words: list[str], core: list[str]) -> bool:
    if any(word in _OTHER_LOSS_WORDS or _LOSS_WORD.fullmatch(word) for word in words) or _BASICSR_TERM.fullmatch(name):
        return True
    plain = [word for word in core if word == "epoch" or word not in _AVERAGE_WORDS | {"s", "total", "current"}]
    if plain in (["cost"], ["cross", "entropy"], ["cross", "ent"], ["smooth", "l"], ["err", "d"], ["err", "g"]):
        return True
    if not TRAINING_WORDS.isdisjoint(words) and plain[:1] in (["mse"], ["rmse"]) and len(plain) == 2:
        return True  # train_mse_scaled
    # Boosting libraries name the objective after its formula: `train-rmse`, `training's l2`.
    return len(plain) == 1 and plain[0] in _ERROR_METRICS and len(core) < len(words)


def _is_filed_under_losses(name: str) -> bool:
    """`rpn_losses/metrics/recall` is a metric."""
    leaf = words_of(name.rpartition("/")[2])
    return "/" in name and "loss" not in leaf and not _METRIC_WORDS.isdisjoint(leaf)


def _priority(words: list[str]) -> LossPriority:
    named = words[:-1] if words[-1] == "value" else words
    rest = {word for word in named if word not in _PLAIN_WORDS and word not in VALIDATION_WORDS}
    if rest - TRAINING_WORDS - _TOTAL_WORDS - _AVERAGE_WORDS - {"trainloss"}:
        return LossPriority.TERM
    # Hugging Face's `train/train_loss` is the mean of the whole run.
    if rest & _AVERAGE_WORDS or words == ["train", "train", "loss"]:
        return LossPriority.AVERAGE
    if rest & _TOTAL_WORDS:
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
    if RUN_SUMMARY_NAME in values:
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
    return not VALIDATION_WORDS.isdisjoint(words_of(name[:MAX_NAME_CHARS]))
