"""What cannot be read as `name value`: progress bars, a few positional formats, and noise that looks like numbers."""

import re
from enum import Enum, auto
from typing import NamedTuple

from sidecar.parsing.numbers import INTEGER, VALUE, Span

MASK = "\0"
"""Stands in for text that has been dealt with, so that offsets stay true."""


class Form(Enum):
    """How a value was recognised."""

    NAMED = auto()
    IDIOM = auto()
    BAR = auto()
    KERAS_BAR = auto()
    FOLLOWS_EPOCH = auto()
    UNNAMED = auto()
    GUESSED = auto()


class Idiom(NamedTuple):
    hint: str
    """The pattern is compiled and tried only when a line holds this."""
    source: str
    form: Form = Form.IDIOM

    @property
    def pattern(self) -> re.Pattern[str]:
        return re.compile(self.source)


_AMOUNT = r"0{1,15}(?:\.0{1,3})?[kMGT]?"
_STEP_OF = rf"(?<![0.])(?P<step>{_AMOUNT}) ?/ ?(?P<total>{_AMOUNT}|\?|--)"
_STEP = r"(?<![0.])(?P<step>0{1,12})"
_EPOCH = r"(?<![0.])(?P<epoch>0{1,6})"
_LOSS = rf"(?P<loss>{VALUE})"
_TQDM_CLOCK = r"\[0{1,4}:00(?::00)?(?:<[0:?]{1,12})?(?:, {1,4}[0.?]{1,12}[kMG]? ?[\w/]{1,24})?"
_RICH_BAR = rf"(?<![━╸╺─])[━╸╺─]{{3,}}+ {{1,9}}(?:0{{1,3}}% {{1,9}})?{_STEP_OF}"
_KERAS_BAR = rf"{_STEP}/(?:Unknown|(?P<total>0{{1,12}})(?= {{1,24}}(?:\[[=>.]{{3}}|━━|- 0{{1,6}}m?s\b)))"

IDIOMS = (
    Idiom("[0", rf"{_STEP_OF} ?{_TQDM_CLOCK}", Form.BAR),
    Idiom(":00, ", rf"(?<![\w./])(?P<step>{_AMOUNT}) ?[A-Za-z]{{1,12}} (?=\[[0:]{{4,9}}, ){_TQDM_CLOCK}", Form.BAR),
    Idiom("%|", rf"(?<=%)\|[^|\0]{{0,400}}+\| ?{_STEP_OF}(?= )", Form.BAR),  # cut off by a narrow terminal
    Idiom("━", _RICH_BAR, Form.BAR),
    Idiom("─", _RICH_BAR, Form.BAR),
    Idiom("] ", rf"\[[=>#. ]{{8,200}}+\] {{1,9}}{_STEP_OF}", Form.BAR),
    Idiom("0/", _KERAS_BAR, Form.KERAS_BAR),
    Idiom(" avg", rf"{_STEP}: {_LOSS}, {VALUE} avg(?: loss)?, (?P<lr>{VALUE}) rate"),  # Darknet
    Idiom("0epoch", rf"{_EPOCH}epoch:train:0{{1,12}}-{_STEP}batch"),  # ESPnet
    Idiom("0epoch", rf"{_EPOCH}(?:/0{{1,6}})?epoch (?=started|results)"),
    Idiom("atch", rf"[Bb]atch ?\[ {{0,9}}0{{1,12}}- {{0,9}}{_STEP}\]"),  # MXNet, CNTK
    Idiom("Score at", rf"Score at iteration {_STEP} is {_LOSS}"),  # Deeplearning4j
    Idiom("Up. ", rf"Ep\. {_EPOCH} : Up\. {_STEP}(?= : Sen)"),  # Marian
    Idiom("%) [", rf"(?<=Train:) {{1,9}}{_EPOCH}/0{{1,6}} \( {{0,3}}0{{1,3}}%\)(?= \[)"),  # OpenPCDet
    Idiom(" epoch", rf"{_EPOCH}(?:st|nd|rd|-?th) epoch"),
    Idiom("N Batch", rf"(?<=TRAIN) Batch {_EPOCH}/{_STEP}"),  # WeNet
    Idiom("0]", rf"\[{_STEP}\](?=\s{{1,8}}\w{{1,40}}(?:-|'s )[\w@.-]{{1,40}}: ?[-0ni])"),  # XGBoost, LightGBM
    Idiom("learn: ", rf"{_STEP}:\s{{1,8}}learn: {_LOSS}"),  # CatBoost
    Idiom("outputs are", rf"outputs are \(Tensor\(shape=\[0?\], dtype=Float00, value= ?\[? ?{_LOSS}"),  # MindSpore
    Idiom(" T: ", rf"\[ {{0,3}}{_EPOCH}\] {{1,9}}{_STEP} \|\|[^T]{{0,200}}T: {_LOSS}"),  # YOLACT
    Idiom("Grad Norm", rf"(?<=Train) loss {_STEP} {_LOSS}"),  # Tacotron 2
    Idiom("][#", rf"\[#{_STEP}\]\[0{{1,6}}ms\]\[{_LOSS}\]"),  # DeepFaceLab
    Idiom(" [#", rf"\[#{_STEP}\](?= Loss)"),  # Faceswap
    Idiom("]    ", rf"^{_STEP} {{2,12}}\[(?:[^\]]{{0,400}}?, (?=nan))?{_LOSS}[^\]]{{0,400}}\] {{4,}}+\["),  # DeepXDE
    Idiom(", skipped=", rf"(?<=step=){_STEP}(?=, skipped=)"),  # DeepSpeed
    Idiom("epoch/iter", rf"epoch/iter: {_EPOCH}/{_STEP}"),  # FastReID
    Idiom("s:0", rf"^s:{_STEP}(?= trl:)"),  # llm.c
    Idiom("grad_fn", rf"^tensor\({_LOSS}, [^<]{{0,60}}grad_fn=<\w{{0,30}}(?:Loss|Entropy)"),  # print(loss)
    Idiom("grad_fn", r"^tensor\((?P<loss>nan), [^<]{0,60}grad_fn=<(?:Add|Mean|Div|Mul|Sum|Neg)"),
    Idiom("第", rf"第 ?(?P<epoch>{INTEGER}) ?(?:轮|个?(?i:epoch))"),
    Idiom("第", rf"第 ?(?P<step>{INTEGER}) ?(?:步|次|批|个?(?i:batch|step))"),
    Idiom("训练次数", rf"训练次数[:：] ?(?P<step>{INTEGER})"),
)

_COLOUR = re.compile(r"\ufffd?\[0{1,2}(?:;0{1,3}){0,4}m")
_WRAPPER = re.compile(
    r"Tensor\(shape=\[0?\],[^\[]{0,140}?(?:value= ?\[?|\[|(?:True|False),)"
    r"|\b(?:tf\.Tensor|(?:Device)?[Aa]rray|tensor|np\.float00)\("
    r"|(?<=[a-z])\.{2,6}(?=[-0n])"
)
_FILE_TYPES = "py|cc|cpp|cu|h|ckpt|pt|pth|h0|hdf0|keras|pkl|pdparams|params|safetensors|caffemodel|json|ya?ml|txt|log"
_LAUNCHER_TAG = r"\[0{1,6},0{1,6}\]<std(?:out|err)>|\(\w{1,40} pid=[^)]{0,60}\)"
_PREFIX = re.compile(rf"(?:{_LAUNCHER_TAG}|\[(?:rank|default)0{{1,6}}\]):?")
_NOISE = re.compile(
    rf"(?<![^\s'\"(\[,|:\0])(?:[^\s'\"(\[,|:\0]{{1,300}}\.(?:{_FILE_TYPES})\b(?::0++)?|[.~]{{0,2}}/[A-Za-z][^\s'\",|]*+)"
    r"|0000[-/]00[-/]00(?:[T ]00:00:00(?:[.,]0++)?)?"
    r"|(?<![0.])(?:00/00(?:/0000|/00)? {1,2})?0{1,3}:00:00?(?:[.,]0++)?"
    rf"|{_LAUNCHER_TAG}"
    r"|(?<=\w):\w{1,60}:0{1,5}(?= - )"  # loguru's function and line
    r"|tot_loss\[[^\]]{0,300}\]"  # icefall's running averages
    r"|(?:cont|reward)_(?:pos|neg)_loss \S+"  # DreamerV3's figures for one class, NaN if a batch lacks it
)


def without_colours(shape: str) -> str:
    """Blanks colour codes whose escape character was lost in pasting."""
    return _COLOUR.sub(_blank, shape) if "0m" in shape else shape


def without_wrappers(shape: str) -> str:
    """Blanks what a tensor prints before its value, or an ellipsis, so that the name stands next to the value."""
    return _WRAPPER.sub(_blank, shape) if "(" in shape or ".." in shape else shape


def without_prefix(shape: str) -> str:
    """Blanks a launcher's tag, which would be one more cell in a table's row."""
    return _blank(found) + shape[found.end() :] if (found := _PREFIX.match(shape)) else shape


def without_noise(shape: str) -> str:
    """Masks paths, file names, dates, times and launchers' tags."""
    return _NOISE.sub(lambda found: MASK * len(found[0]), shape)


def _blank(found: re.Match[str]) -> str:
    return " " * len(found[0])


def masked(text: str, spans: list[Span]) -> str:
    """The spans must be in order."""
    pieces, done = [], 0
    for start, end in spans:
        pieces += [text[done:start], MASK * (end - start)]
        done = end
    return "".join(pieces) + text[done:]
