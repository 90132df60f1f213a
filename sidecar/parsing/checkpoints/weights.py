"""Tells the weights and the optimizer's state from the scores and statistics that are saved beside them."""

import re
from collections.abc import Sequence

from sidecar.parsing.checkpoints.contents import Tensor

MAX_STATISTIC_VALUES = 100_000

_PARAMETER = re.compile(
    r"(?:^|[./_])(?:weights?|bias|kernel|embedding|[wb](?:_?\d+)?|running_(?:mean|var)"
    r"|exp_avg(?:_sq)?|momentum_buffer|moment\d_\d+)(?:_[a-z\d]{1,4}){0,2}$",
    re.IGNORECASE,
)
_STATISTIC = re.compile(
    r"(?<![a-z])(?:best|loss(?:es)?|metrics?|meters?|scores?|acc|accuracy|accuracies|m?iou|m?ap|auc|auroc|f1|dice|psnr"
    r"|precision|recall|fid|ppl|perplexity|rewards?|returns|history|stats|statistics|results?|logs?|monitor|callbacks"
    r"|loops|val|valid|validation|eval|test|preds|predictions|observer|activation_post_process|replay|hparams"
    r"|hyper_parameters|args|config)(?![a-z])",
    re.IGNORECASE,
)


def is_parameter(tensor: Tensor) -> bool:
    """True if the name alone shows a trained value. `score.weight` is one, though `score` is not."""
    return _PARAMETER.search(tensor.name[-100:]) is not None


def split_weights(tensors: Sequence[Tensor]) -> tuple[list[Tensor], list[Tensor]]:
    """The tensors in which a NaN ruins the checkpoint, and the others. What is in doubt counts as a weight."""
    has_model_section = any(len(tensor.keys) > 1 and is_parameter(tensor) for tensor in tensors)
    weights: list[Tensor] = []
    others: list[Tensor] = []
    for tensor in tensors:
        values = tensor.size // tensor.type.width
        is_loose = has_model_section and len(tensor.keys) == 1
        may_be_statistic = is_loose or values == 1 or _STATISTIC.search(tensor.name)
        is_statistic = may_be_statistic and values <= MAX_STATISTIC_VALUES and not is_parameter(tensor)
        (others if is_statistic else weights).append(tensor)
    return weights, others
