"""What the names of checkpoints and their files say."""

import os
import re
from typing import NamedTuple

TRAINER_STATE = "trainer_state.json"
ORBAX_MARKER = "_CHECKPOINT_METADATA"

_SURE_SUFFIX = r"safetensors|pth?(?:\.tar)?|ckpt|distcp|pdparams|pdopt|pdema|keras|weights\.h5|nemo|data-\d{5}-of-\d{5}"
_SUFFIX = re.compile(rf"\.(?:(?P<sure>{_SURE_SUFFIX})|np[yz]|pkl|pickle|bin|h5|hdf5|msgpack|index|tar|zip)$")
_LIKELY = re.compile(
    r"checkpoint|ckpt|model|weight|param|snapshot|optim|(?<![a-z])(?:epoch|step|iter|last|latest|best|state|net)",
    re.IGNORECASE,
)
_DATA_WORDS = (
    r"data|datasets?|cached?|features?|feats?|embeddings|latents?|activations?|preds?|predictions?|logits|probs|samples?"
    r"|batch(?:es)?|tokens|tokenized|vocab|labels|targets|loss(?:es)?|metrics|history|stats|scores|replay|buffer"
    r"|rollouts?|pretrained|grads?|gradients"
)
_DATA_FILE = re.compile(rf"(?<![a-z])(?:{_DATA_WORDS})(?![a-z])", re.IGNORECASE)
_DATA_FOLDER = re.compile(rf"(?:\w+[-_])?(?:{_DATA_WORDS}|processed)", re.IGNORECASE)
_SAYS_CHECKPOINT = re.compile(
    r"checkpoint|ckpt|model|weight|best|(?:loss|score|metric)[-_=]?(?:\d+\.\d|nan)|pretrained.(?:ep|step|iter)",
    re.IGNORECASE,
)
_TEMPORARY = re.compile(r"(?:^|[-_.])(?:tmp|temp(?![-_]\d)|partial|incomplete)(?:$|[-_.])", re.IGNORECASE)

_STEP_WORD = r"(?:global_?)?steps?|iter(?:s|ation)?|it|updates?|ba"
_EPOCH_WORD = r"epochs?|ep"
_NUMBER = r"(\d{1,15})(?![\d.]\d|\d)"
_STEP = re.compile(rf"(?<![a-z])(?:{_STEP_WORD})[-_= ]?{_NUMBER}|(\d{{1,15}})[-_]?(?:steps|iters)\b", re.IGNORECASE)
_EPOCH = re.compile(rf"(?<![a-z])(?:{_EPOCH_WORD})[-_= ]?{_NUMBER}", re.IGNORECASE)
_BARE_NUMBER = re.compile(r"(?:[A-Za-z][A-Za-z\d.]*[-_.])*(?<!seed.)(?<!fold.)(?<!run.)(?:ckpt|model)?(\d{1,9})")
_NUMBERED_FOLDER = re.compile(
    rf"(?:tmp[-_])?(?:(?:checkpoint|ckpt)[-_=]\d+|(?:(?:checkpoint|ckpt)[-_])?(?:{_STEP_WORD}|{_EPOCH_WORD})[-_=]?\d+)"
    rf"(?:[-_](?:{_STEP_WORD}|{_EPOCH_WORD})[-_=]?\d+)?(?:[-_.]te?mp)?|.+\.ckpt",
    re.IGNORECASE,
)

_SHARD = re.compile(r"-(\d{5,6})-of-(\d{5,6})(?=\.|$)")
_RANK = re.compile(r"[-_.]?(?<![a-z])(?:rank|shard|part)[-_=]?\d+", re.IGNORECASE)
_AUXILIARY = (
    r"optim(?:izer)?|opt|(?:lr_)?scheduler|scaler|(?:rng_state|random_states)(?:_\d+)?|training_args|extra_state"
)
_ROLE = re.compile(rf"(?<![a-z])(?:model|{_AUXILIARY})(?![a-z])", re.IGNORECASE)
_IS_AUXILIARY = re.compile(rf"(?<![a-z])(?:{_AUXILIARY})(?![a-z])|\.pdopt$|\.pdema$|\.data-\d+-of-\d+$", re.IGNORECASE)
_FOLDER_PART = re.compile(
    r".*\.distcp|.*-\d{5,6}-of-\d{5,6}\.\w+|.*mp_rank_\d+.*_states\.pt|layer_\d+-model.*\.pt|consolidated\.\d+\.pth"
)
_PRETRAINED_PART = re.compile(
    r"(?:(?:adapter|pytorch|diffusion_pytorch|tf|flax)_)?model\.(?:safetensors|bin|h5|msgpack)"
)
_COMPANION = re.compile(
    r"\.metadata|(?:\w+_)?config\.json|.*\.index\.json|trainer_state\.json|tokenizer\.\w+|vocab\.\w+|merges\.txt"
    r"|special_tokens_map\.json|added_tokens\.json|spiece\.model|chat_template\.\w+"
)


class NamedPosition(NamedTuple):
    step: int | None = None
    epoch: int | None = None
    number: int | None = None
    """A number that does not say what it counts, as in `model-30.pt`."""


def position_in(path: str) -> NamedPosition:
    name = stem_of(os.path.basename(path))
    step, epoch = _STEP.search(name), _EPOCH.search(name)
    if step or epoch:
        return NamedPosition(int(step[1] or step[2]) if step else None, int(epoch[1]) if epoch else None)
    bare = _BARE_NUMBER.fullmatch(_RANK.sub("", name))
    return NamedPosition(number=int(bare[1]) if bare else None)


def has_own_step(name: str) -> bool:
    """False where a number counts ranks or models, as in `rng_state_3.pth` and Accelerate's `model_1.safetensors`."""
    step, epoch, number = position_in(name)
    is_counted = number is not None and number >= 10 and not is_auxiliary(name) and not _FOLDER_PART.fullmatch(name)
    return step is not None or epoch is not None or is_counted


def series_of(path: str) -> str:
    """The same for all checkpoints that a job saves in turn: `out/epoch-#.pt`."""
    folder, name = os.path.split(path)
    return os.path.join(folder, re.sub(r"\d+(?:\.\d+)?|(?<==)(?:nan|inf)", "#", name))


def stem_of(name: str) -> str:
    return _SUFFIX.sub("", name)


def has_sure_suffix(name: str) -> bool:
    """A suffix that only weights have, unlike `.bin` or `.pkl`."""
    return bool((suffix := _SUFFIX.search(name)) and suffix["sure"])


def may_hold_tensors(name: str) -> bool:
    """By its suffix, and unless it is named for data, as `predictions.npy` is."""
    return bool(_SUFFIX.search(name) and (_SAYS_CHECKPOINT.search(name) or not _DATA_FILE.search(stem_of(name))))


def is_checkpoint_file(path: str) -> bool:
    """Whether a file that a job wrote is a checkpoint or part of one. Jobs also save data in the same formats."""
    folder, name = os.path.split(path)
    if name == ORBAX_MARKER:
        return True
    if not (suffix := _SUFFIX.search(name)):
        return name.startswith(("checkpoint", "ckpt")) and is_numbered_folder(name)  # Flax
    folder_name = os.path.basename(folder)
    if not may_hold_tensors(name) or "/models--" in folder or folder_name.lower().startswith("pretrained"):
        return False
    if _DATA_FOLDER.fullmatch(folder_name) and not _LIKELY.search(name):
        return False
    return bool(suffix["sure"] or _LIKELY.search(name) or re.search(r"checkpoint|ckpt", folder_name, re.IGNORECASE))


def is_numbered_folder(name: str) -> bool:
    """A folder that is one checkpoint: `checkpoint-20`, `global_step20`, `iter_0000020`."""
    return _NUMBERED_FOLDER.fullmatch(name) is not None


def loaded_as(name: str) -> str:
    """TensorFlow is given the start that its files' names share."""
    return name.removesuffix(".index")


def is_temporary(path: str) -> bool:
    return _TEMPORARY.search(os.path.basename(path)) is not None


def is_auxiliary(name: str) -> bool:
    """A file that is of no use without the model's, such as the optimizer's."""
    return _IS_AUXILIARY.search(name) is not None and not re.search(r"model|checkpoint|ckpt.*\.pt", name)


def is_folder_part(name: str, *, beside_config: bool) -> bool:
    """A file whose loader is given the folder, and not the file."""
    return bool(_FOLDER_PART.fullmatch(name) or (beside_config and _PRETRAINED_PART.fullmatch(name)))


def is_companion(name: str) -> bool:
    """A file without tensors that such a loader reads too."""
    return _COMPANION.fullmatch(name) is not None


def group_key(name: str) -> tuple[str, str]:
    """The same for the files of one checkpoint: `3.pdparams` and `3.pdopt`, `model-3.pt` and `optimizer-3.pt`."""
    stem = stem_of(name)
    family = re.sub(
        r"^\.pd.*|^\.(?:index|data-).*", lambda suffix: ".pd" if "p" in suffix[0] else ".tf", name[len(stem) :]
    )
    return _ROLE.sub("", _RANK.sub("", stem)).strip("-_."), family


def missing_shard(names: set[str]) -> str | None:
    """`model-00002-of-00003.safetensors`, if that is not beside its siblings."""
    sets = {(name[: found.start(1)], found[2], name[found.end() :]) for name in names if (found := _SHARD.search(name))}
    for before, total, after in sorted(sets):
        shards = (f"{before}{number:0{len(total)}}-of-{total}{after}" for number in range(int(total) + 1))
        absent = [shard for shard, _ in zip(shards, range(len(names) + 2), strict=False) if shard not in names]
        if len(absent) > 1:  # some writers count from 0, and some from 1
            return absent[1]
    return None
