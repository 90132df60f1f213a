"""Finds the numbers in a line's shape and names them, by their labels or by where they stand."""

import re
from dataclasses import dataclass
from enum import Enum, auto
from itertools import pairwise
from operator import attrgetter

from sidecar.parsing.names import (
    COUNTERS,
    LossPriority,
    NameMeaning,
    Quantity,
    meaning_of,
    words_of,
)
from sidecar.parsing.numbers import INTEGER, VALUE, Span
from sidecar.parsing.progress.formats import ProgressFormats, compile_rule
from sidecar.parsing.progress.labels import ELSEWHERE, Label, read_label
from sidecar.rules.progress import ProgressMeaning
from sidecar.rules.words import WORDS

MASK = "\0"
"""Stands in for text that has been dealt with, so that offsets stay true."""

_LABEL_CHARS = 160
_UNNAMED_STEP = NameMeaning(Quantity.STEP, preference=9)
_BEFORE_A_FRACTION = WORDS.training | ELSEWHERE | WORDS.fillers | {""}

_TOKEN = re.compile(
    r"(?=[-+.0nNiI])(?:(?<![A-Za-z0_.@])"
    r"|(?=0)(?:(?<=(?i:epoch|batch))|(?<=(?i:step|iter))|(?<=\b(?i:step|iter)_)|(?<=(?i:loss))(?=0++\.0)))"
    rf"(?:(?P<count>{INTEGER})\]? {{0,6}}(?:/|of |out of ) {{0,9}}\[?(?P<total>{INTEGER})(?![.\-/]0)"
    rf"|(?P<value>{VALUE}))"
)
_LOSS_BEFORE_COUNTER = re.compile(
    r"(?i)(.*(?:loss|cost))(?: \([\w ]+\))?,? (?:at|after|for|in|of|on|@) (?:[a-z]+[ _])?"
    r"(?:step|iter\w*|epoch|batch)(?: is)?\W*$"
)
# The 1 of `loss-1 0.5` and `loss 1: 0.5` is part of the name.
_NUMBERED_LOSS = re.compile(r"oss(?:-(?=00?[:= ])| (?=0[:=]))(?=0++[:= ]{1,3}-?(?:0++\.0|nan|inf))")
_NAME_LIST = re.compile(r"[\s:\]|-]*+(?P<names>[\w ]{1,40}(?:, ?[\w ]{1,40}){1,7})[:=] ?[(\[]?")
_TAG_AFTER_A_VALUE = re.compile(r" ?[(\[](?P<split>[A-Za-z]{3,10})(?: set)?[)\]]\s*+(?:$|[,;|])")
_DURATION_OR_SHARE = re.compile(r"(?: ?[mµu]?s|m|%)(?![\w:=])")
_THOUSANDS = re.compile(r"[kKM](?![A-Za-z])")
_NEXT_TO_THE_EPOCH = re.compile(r"[\])]?[ ,:|-]{0,4}[\[(]? {0,9}")
_NAME_AFTER_BRACKET = re.compile(r"\] [\w/]{1,60} ?=")
_STEP_UNIT = re.compile(r" (?:training )?(?:steps?|iter(?:ation)?s|batches)\b(?![ :=]{1,9}0)")
_LIKELY_TERM = re.compile(
    r"total|tot|[dg](?:_\w+)?|\w+_[lc]|l0|l_\w+|kld?|kl_\w+|rec(?:on)?|adv|gan|b?ce|ctc|mse|cls|reg|b?box|obj|mel"
    r"|loc|cla|conf|(?:cycle|idt)_\w+|(?:un)?sup|hm|wh|dfl|recons?_\w+|(?:disc|gen)(?:riminator|erator)?"
    r"|(?:train(?:ing)?[ _/-])?(?:ppl|perplexity|err(?:or)?|objective|bp[bcd])|rmse|train(?:ing)?|trn|[jl]|误差"
)
_LIST_OF_LOSSES = re.compile(
    r"(?i)(?P<name>\w*(?:losses|loss(?:_dict|_terms)?(?=\W{1,5}\{|: \[\w+: )))['\"]? ?"
    r"[-:=({][\s:=({\['\"]*+[\w /.-]{1,40}['\"]? ?[:=]? ?$"
)
# Figures that are undefined now and then in a healthy run, or that no update depends on.
_NOT_A_LOSS = re.compile(
    r"acc|prec|recall|sens|spec|f0|\bf\b|au[cpr]|roc|iou|dice|\b[mb]?ap|top|score|bleu|rouge|[wce]er\b|psnr|ssim|fid|corr|pears"
    r"|spear|mcc|kappa|\br0?\b|rew|return|success|win|len|eps|ratio|rate|frac|var|std|min|max|best|last|prev|time|eta|sec"
    r"|speed|/s|fps|ips|flop|mfu|mem|scale|norm|grad|lr|temp|weight|metric|mean|avg|ppl|perplex"
)
_SECONDS = re.compile(r" ?(?:m?s|sec(?:ond)?s?|min(?:ute)?s?)(?![\w/:=])")


class Form(Enum):
    """How a number was recognised."""

    NAMED = auto()
    BY_RULE = auto()
    BAR = auto()
    KERAS_BAR = auto()
    FOLLOWS_EPOCH = auto()
    UNNAMED = auto()
    GUESSED = auto()


_FORMS = {
    ProgressMeaning.BAR: Form.BAR,
    ProgressMeaning.KERAS_BAR: Form.KERAS_BAR,
    ProgressMeaning.VALUES: Form.BY_RULE,
}


@dataclass(slots=True)
class Field:
    """One number of a shape, with its total if it is written `50/200`."""

    start: int
    end: int
    value: Span
    total: Span | None = None
    form: Form = Form.UNNAMED
    meaning: NameMeaning | None = None
    key: str = ""
    """A key that comes again begins another reading."""
    rule: str = ""
    """The id of the rule that found it, if one did."""
    name: Span | str = "loss"
    label: str = ""
    """The text since the previous number."""
    held_out: bool = False
    """It is a validation value, by its name or by a word such as "Test" before it."""
    begins_line: bool = False
    """It is the first value of a line that was glued to the end of a bar."""
    may_be_loss: bool = False
    """Its name says nothing, neither that it is a loss nor that it is something else."""

    def is_a(self, quantity: Quantity) -> bool:
        return self.meaning is not None and self.meaning.quantity is quantity

    @property
    def preference(self) -> int:
        return self.meaning.preference if self.meaning else LossPriority.TERM

    def take(self, label: Label, label_start: int, meaning: NameMeaning | None) -> None:
        self.key, self.name = label.key, (label_start + label.name[0], label_start + label.name[1])
        if meaning:
            self.meaning, self.form = meaning, Form.NAMED
            self.held_out |= meaning.validation


def fields_of(shape: str, formats: ProgressFormats) -> tuple[str, list[Field]]:
    """The shape with its noise masked, and its numbers in order."""
    text, fields = _fields_by_rule(formats.overwritten(ProgressMeaning.COLOUR, shape, " "), formats)
    text = formats.overwritten(ProgressMeaning.WRAPPER, text, " ")
    text = _NUMBERED_LOSS.sub("oss_", formats.overwritten(ProgressMeaning.NOISE, text, MASK))
    for token in _TOKEN.finditer(text):
        total = token.span("total") if token["total"] else None
        fields.append(Field(*token.span(), value=token.span("count" if total else "value"), total=total))
    fields.sort(key=attrgetter("start"))
    _name_by_label(text, fields)
    _name_in_order(text, fields)
    _apply_tags_after_losses(text, fields)
    _name_losses_before_counters(text, fields)
    _name_counters_by_position(text, fields)
    _name_listed_losses(text, fields)
    _guess_losses(text, fields)
    return text, fields


def _fields_by_rule(text: str, formats: ProgressFormats) -> tuple[str, list[Field]]:
    """The text with each rule's matches masked, and the numbers that they held."""
    fields = []
    for meaning, form in _FORMS.items():
        for rule in formats.candidates(meaning, text):
            pattern = compile_rule(rule.pattern)
            for found in pattern.finditer(text):
                groups = found.groupdict()
                total = found.span("total") if (groups.get("total") or "").startswith("0") else None
                for group in filter(groups.get, ("epoch", "step", "loss", "lr")):
                    key = group if form is Form.BY_RULE else "bar"
                    fields.append(Field(*found.span(), found.span(group), total, form, meaning_of(group), key, rule.id))
            text = pattern.sub(lambda found: MASK * len(found[0]), text)
    return text, fields


def _name_by_label(text: str, fields: list[Field]) -> None:
    done, held_out = 0, False
    counters: set[str] = set()
    in_held_out_bar = after_held_out_bar = False
    for field in fields:
        start = max(done, field.start - _LABEL_CHARS)
        field.label, done = text[start : field.start], field.end
        label = read_label(field.label, field is fields[0] or field.form is not Form.UNNAMED or _is_whole(text, field))
        if label.meaning and label.meaning.quantity in COUNTERS:
            held_out = held_out and label.key not in counters  # a counter that comes again begins a glued line
            counters.add(label.key)
        after_held_out_bar |= in_held_out_bar and field.label.count("]") > field.label.partition("]")[0].count("[")
        if after_held_out_bar and label.meaning:
            field.begins_line = label.meaning.quantity in COUNTERS or label.training is True
            held_out = held_out and not field.begins_line
            in_held_out_bar = after_held_out_bar = False
        field.held_out = held_out = held_out if label.training is None else not label.training
        in_held_out_bar |= held_out and field.form is Form.BAR
        if field.form is Form.UNNAMED:
            field.take(label, start, label.meaning if label.meaning and _fits(label.meaning, text, field) else None)
            if field.is_a(Quantity.STEP) and _THOUSANDS.match(text, field.end):
                if field.total:
                    field.total = field.total[0], field.end + 1
                else:
                    field.value = field.value[0], field.end + 1


def _fits(meaning: NameMeaning, text: str, field: Field) -> bool:
    value = text[slice(*field.value)]
    if meaning.quantity not in COUNTERS:
        is_time = field.label.rstrip(" :=").lower().endswith("cost") and _SECONDS.match(text, field.end)
        is_old_best = value == "inf" and text.startswith((" ->", " -->", "->", " →"), field.end)
        return not (is_time or is_old_best or text.startswith("%", field.end))
    if value[0] != "0" or _DURATION_OR_SHARE.match(text, field.end):
        return False
    if (unit := _SECONDS.match(text, field.end)) and not text[unit.end() : unit.end() + 2].strip(" .").isalnum():
        return False  # `Time for one epoch: 129.5 secs`, but not `epoch 3 secs 129.5` or `epoch 3 min loss`
    is_whole = "." not in value.rstrip(".") or "e+" in value or _THOUSANDS.match(text, field.end) is not None
    return is_whole or meaning.preference == 0


def _name_in_order(text: str, fields: list[Field]) -> None:
    """`epoch, loss: 3 0.5`: first all the names, and then as many values."""
    for at, first in enumerate(fields):
        if "," not in first.label or not (found := _NAME_LIST.fullmatch(first.label)):
            continue
        names = found["names"].split(",")
        values, labels = fields[at : at + len(names)], [read_label(name) for name in names]
        if len(values) < len(names) or any(field.label.strip(" ,") for field in values[1:]):
            continue
        meaning = labels[0].meaning
        if meaning is None or (meaning.quantity in COUNTERS and not _is_whole(text, first)):
            continue
        start = first.start - len(first.label) + found.start("names")
        for name, label, field in zip(names, labels, values, strict=True):
            field.meaning, field.form = None, Form.UNNAMED
            field.held_out = label.training is False or (field.held_out and not any(n.training for n in labels))
            field.take(label, start, label.meaning)
            start += len(name) + 1


def _apply_tags_after_losses(text: str, fields: list[Field]) -> None:
    """`loss 0.7 (validation)`. A tag with more behind it may speak of that instead."""
    for field in fields:
        if field.is_a(Quantity.LOSS) and (tag := _TAG_AFTER_A_VALUE.match(text, field.end)):
            split = tag["split"].lower()
            field.held_out = split in WORDS.validation or (field.held_out and split not in WORDS.training)


def _name_losses_before_counters(text: str, fields: list[Field]) -> None:
    """`Loss at step 5: 0.3` and `Loss for final step: 0.3`."""
    for field, following in zip(fields, [*fields[1:], None], strict=False):
        if len(field.label) < len("loss at step") or ("oss" not in field.label and "ost" not in field.label):
            continue
        found = _LOSS_BEFORE_COUNTER.match(field.label)
        label = read_label(found[1]) if found else None
        holder = following if field.meaning else field
        if label and label.meaning and holder and not holder.meaning:
            field.held_out |= label.meaning.validation
            if holder is field or not holder.key:
                holder.take(label, field.start - len(field.label), label.meaning)


def _name_counters_by_position(text: str, fields: list[Field]) -> None:
    """`Epoch 3 [50/200]`, `[3/10][50/200]`, `[3/10] (50)`, `Train: 3 [50/200]`, `50/200`, `50 | loss`, `50 steps`."""
    for before, field in zip([None, *fields], fields, strict=False):
        if field.meaning or not _is_whole(text, field):
            continue
        is_set_off = field.total or "[" in field.label or text.startswith("]", field.end)
        if before and before.total and before.form is Form.UNNAMED:
            is_set_off = is_set_off or text.startswith(")", field.end)
        if before and is_set_off and _NEXT_TO_THE_EPOCH.fullmatch(field.label) and _may_be_epoch(text, before):
            if before.is_a(Quantity.EPOCH) or before.key in WORDS.training:
                field.form = Form.FOLLOWS_EPOCH
            before.meaning, before.key = meaning_of("epoch"), "epoch"
        elif not _is_a_count(text, field, is_first=before is None):
            continue
        field.meaning, field.key = _UNNAMED_STEP, "count"


def _may_be_epoch(text: str, field: Field) -> bool:
    if field.is_a(Quantity.EPOCH):
        return True
    is_bracketed = "[" in field.label and not field.label.endswith(("=[", "': [", '": ['))  # but no setting's list
    return field.form is Form.UNNAMED and _is_whole(text, field) and (field.key in WORDS.training or is_bracketed)


def _is_whole(text: str, field: Field) -> bool:
    return not text[slice(*field.value)].strip("0,")


def _is_a_count(text: str, field: Field, *, is_first: bool) -> bool:
    if field.total:  # but not `Accuracy: 98/100`, `98% (98/100)` or `20 / 6 = 3.3`
        if text.startswith(("= 0", " = 0", "=0"), field.end):
            return False
        return field.key.rpartition(" ")[2] in _BEFORE_A_FRACTION and (is_first or not field.label.endswith("("))
    if field.label.endswith("[") and _NAME_AFTER_BRACKET.match(text, field.end):
        return field.key in _BEFORE_A_FRACTION
    if _STEP_UNIT.match(text, field.end):
        return is_first and field.key in ("", "after")
    return is_first and text.startswith((" |", "|"), field.end) and not any(map(str.isalpha, field.label))


def _name_listed_losses(text: str, fields: list[Field]) -> None:
    """The rest of `Losses: [0.1, 0.2]`, and the entries of `losses = {'adv': 0.1, 'pix': 0.2}`."""
    count = 0
    for before, field in pairwise(fields):
        is_listed = before.is_a(Quantity.LOSS) and (count or before.label.rstrip().endswith("["))
        count = count + 1 if is_listed and not field.meaning and field.label.strip() in (",", "") else 0
        if count:
            field.meaning, field.held_out = NameMeaning(Quantity.LOSS, preference=LossPriority.TERM), before.held_out
            field.name = field.key = f"loss[{count}]"
    listed: NameMeaning | None = None
    for field in fields:
        if "oss" in field.label and (heading := _LIST_OF_LOSSES.search(field.label)):
            listed = meaning_of(heading["name"])
        elif any(end in field.label for end in "}]|") or (field.meaning and not field.is_a(Quantity.LOSS)):
            listed = None
        if listed and listed.quantity is Quantity.LOSS and _may_be_loss(text, field):
            field.meaning, field.form = _term_called(field.key), Form.NAMED
            field.held_out |= listed.validation


def _guess_losses(text: str, fields: list[Field]) -> None:
    """On a step's line that names no loss, terms such as `D_A`, `kl` and `train` are taken for it."""
    if "reward" in text.lower():
        return
    terms = [field for field in fields if not field.meaning and _is_likely_term(text, field)]
    is_list = len(terms) > 1 and ("loss: " in text or any(field.form is Form.BAR for field in fields))
    if not any(field.is_a(Quantity.LOSS) for field in fields) and (is_list or any(map(_is_counter, fields))):
        for field in terms:
            field.meaning, field.form = _term_called(field.key), Form.GUESSED
    for field in fields:
        field.may_be_loss = not field.held_out and _may_be_loss(text, field) and not isinstance(field.name, str)
    if _is_lone_value(text, fields):
        fields[-1].name, fields[-1].may_be_loss = "value", True


def _is_lone_value(text: str, fields: list[Field]) -> bool:
    """`epoch 5: 0.53`: all that the line tells, beside its counters, is one number with no name."""
    if len(fields) < 2 or not all(_is_counter(field) and not field.held_out for field in fields[:-1]):
        return False
    last = fields[-1]
    has_words = any(map(str.isalpha, last.label + text[last.end :]))
    return not (has_words or last.meaning or last.total or _is_whole(text, last) or "%" in text[last.end :])


def _term_called(key: str) -> NameMeaning:
    return NameMeaning(Quantity.LOSS, preference=LossPriority.TOTAL if key in ("total", "tot") else LossPriority.TERM)


def _may_be_loss(text: str, field: Field) -> bool:
    if field.meaning or field.total or _is_whole(text, field) or not any(map(str.isalpha, field.key)):
        return False
    if _SECONDS.match(text, field.end) or _DURATION_OR_SHARE.match(text, field.end):
        return False
    return not _NOT_A_LOSS.search(field.key) and WORDS.validation.isdisjoint(words_of(field.key))


def _is_likely_term(text: str, field: Field) -> bool:
    if not _LIKELY_TERM.fullmatch(field.key) or _is_whole(text, field) or _SECONDS.match(text, field.end):
        return False
    if text.startswith("%", field.end):
        return False
    # The perplexity of a large but finite loss overflows.
    return "inf" not in text[slice(*field.value)].lower() or not field.key.endswith(("ppl", "perplexity"))


def _is_counter(field: Field) -> bool:
    is_sure = field.form is Form.NAMED or (field.form in (Form.UNNAMED, Form.FOLLOWS_EPOCH) and field.total is not None)
    return is_sure and field.meaning is not None and field.meaning.quantity in COUNTERS
