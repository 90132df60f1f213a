"""What the names of files and folders suggest."""

import contextlib
import glob
import os
import re
from collections.abc import Sequence

from sidecar.model import BlindSpot
from sidecar.parsing.metrics_files.trainer_state import TRAINER_STATE
from sidecar.record.archive import is_named_like_a_record

MAX_LISTED = 3
COMPRESSED_SUFFIXES = (".gz", ".bz2", ".xz", ".zst", ".zip")

_ROTATED = re.compile(r"(?P<base>.+?)[.-](?:(?P<age>\d{1,4})|old|prev|(?P<date>\d{4}-?\d\d-?\d\d[-\d_T.]*))(?:\.gz)?")
_LOG_NAME = re.compile(
    r".*\.(?:log|out|err|txt|stdout|stderr|output|[oe]\d+)(?:\.rank\d+)?|(?:worker)?logs?|std(?:out|err)|output",
    re.IGNORECASE,
)
_NOT_A_LOG = re.compile(
    r"(?:requirements|constraints|readme|licen[sc]e|vocab|merges|labels?|classes|cmakelists).*\.txt|.*vdlrecords.*",
    re.IGNORECASE,
)
_WANDB_EXTRA = re.compile(
    r"/wandb/debug[\w-]*\.log$|(?P<run>.*/(?:(?:offline-)?run-\d{8}_\d{6}-[^/]+|latest-run))/"
    r"(?:logs/|files/media/|files/wandb-(?P<summary>summary|history)?)"
)
_FOREIGN_FOLDERS = frozenset({"__pycache__", "node_modules", "site-packages", "dist-packages", "venv", "conda-meta"})
SYSTEM_FOLDERS = ("/proc", "/sys", "/dev", "/etc", "/bin", "/sbin", "/lib", "/lib64", "/usr", "/boot")


def unrotated(path: str) -> str:
    """`train.log` for `train.log.2.gz` and `train.log-20260105`."""
    folder, name = os.path.split(path)
    rotated = _ROTATED.fullmatch(name)
    return os.path.join(folder, rotated["base"] if rotated else name.removesuffix(".gz"))


def generation(path: str) -> tuple[int, int, str]:
    """Sorts one log's rotated files oldest first."""
    rotated = _ROTATED.fullmatch(os.path.basename(path))
    return (0, -int(rotated["age"] or 0), rotated["date"] or "") if rotated else (1, 0, "")


def natural_order(path: str) -> list[str]:
    """`version_9` before `version_10`."""
    return [part.zfill(20) if part.isdigit() else part for part in re.split(r"(\d+)", path)]


def has_log_name(path: str) -> bool:
    name = os.path.basename(unrotated(path))
    return bool(_LOG_NAME.fullmatch(name)) and not _NOT_A_LOG.fullmatch(name)


def is_foreign_folder(path: str) -> bool:
    """Hidden folders, installed packages, our records and the system's own hold no run's files."""
    name = os.path.basename(path)
    if path.endswith("wandb/latest-run"):  # a link that moves to each new run
        return True
    return name.startswith(".") or name in _FOREIGN_FOLDERS or path in SYSTEM_FOLDERS or is_named_like_a_record(path)


def is_wandb_extra(path: str) -> bool:
    """True for wandb's own debug logs and media, and for its summary where the run's whole history is at hand."""
    found = _WANDB_EXTRA.search(path)
    if found and found["summary"]:
        return bool(glob.glob("*.wandb", root_dir=found["run"]))
    return found is not None


def checkpoint_of(path: str) -> tuple[str, int | None] | None:
    """For a `trainer_state.json`: its run's output folder, and the step of its checkpoint if it is in one."""
    folder, name = os.path.split(path)
    if name.lower() != TRAINER_STATE:
        return None
    step = re.fullmatch(r"(?:tmp-)?checkpoint-(\d{1,15})", os.path.basename(folder))
    return (os.path.dirname(folder), int(step[1])) if step else (folder, None)


def stream_of(path: str) -> str:
    """One name for all of a run's `trainer_state.json`, since each carries on from the last. Else the path itself."""
    checkpoint = checkpoint_of(path)
    return os.path.join(checkpoint[0], "**", TRAINER_STATE) if checkpoint else path


def shown(path: str) -> str:
    """The path as a message gives it: valid text, and relative if it is below the working folder."""
    with contextlib.suppress(OSError):
        path = path.removeprefix(os.path.join(os.getcwd(), ""))
    return os.fsencode(path).decode(errors="replace")


def summed_up(code: str, sentences: Sequence[str]) -> list[BlindSpot]:
    """One blind spot for any number of files with the same trouble."""
    more = [f"The same holds for {len(sentences) - MAX_LISTED} more."] if len(sentences) > MAX_LISTED else []
    return [BlindSpot(code, " ".join([*sentences[:MAX_LISTED], *more]))] if sentences else []
