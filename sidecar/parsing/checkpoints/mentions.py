"""Finds the paths that a log says the job saves to, or resumes from."""

import re
from functools import cache

from sidecar.observations.checkpoints import CheckpointMentioned
from sidecar.parsing.lines.block import Block
from sidecar.parsing.prefilter import Prefilter, build_index

MAX_LINE_BYTES = 2000
MAX_PATHS_IN_LINE = 2
_SAVES, _RESUMES = range(2)
_PATTERNS = (
    ["(?i)saving", "(?i)saved", "(?i)save model", "(?i)save checkpoint", "(?i)save ckpt"],
    ["(?i)resuming", "(?i)resumed", "(?i)resume from", "(?i)restoring states"],
)
_PATH = re.compile(r"""(?<![\w/.:-])(?:[~\w.=@+-]*/[\w.=@+/-]*[\w/]|[\w.=+-]+\.(?:pth?|ckpt|safetensors|pdparams))""")
_VERB = re.compile(r"sav(?:e|ing)|resum|restoring", re.IGNORECASE)
_DENIAL = re.compile(r"\b(?:no|not|cannot|failed|unable)\b", re.IGNORECASE)


@cache
def _prefilter() -> Prefilter:
    return Prefilter(build_index(_PATTERNS))


def mentions_in(block: Block) -> list[CheckpointMentioned]:
    """These are only places to look. What is found there is a checkpoint only if its files say so."""
    found = []
    lines = {
        block.data[start : min(block.line_span(start)[1], start + MAX_LINE_BYTES)]: _RESUMES in groups
        for start, groups in _prefilter().candidates(block.data).items()
    }
    for data, resumed in lines.items():
        line = data.decode(errors="ignore")
        if (verb := _VERB.search(line)) and not _DENIAL.search(line):
            paths = [
                path
                for path in _PATH.findall(line, verb.end())
                if not re.fullmatch(r"[\d./]+|[\w.]*/s|[\d.]*s/\w+", path)
            ]
            found += [CheckpointMentioned(path=path, resumed=resumed) for path in paths[:MAX_PATHS_IN_LINE]]
    return found
