"""The formats of metrics files. A new format is a `RowReader` in a file of its own, listed here."""

from sidecar.parsing.metrics_files.history import HistoryReader
from sidecar.parsing.metrics_files.json_lines import JsonLinesReader
from sidecar.parsing.metrics_files.mlflow_database import MlflowDatabaseReader
from sidecar.parsing.metrics_files.mlflow_files import MlflowFileReader
from sidecar.parsing.metrics_files.reader import FileHead, RowReader
from sidecar.parsing.metrics_files.table import TableReader
from sidecar.parsing.metrics_files.tensorboard import EventReader
from sidecar.parsing.metrics_files.trainer_state import TrainerStateReader
from sidecar.parsing.metrics_files.visualdl import VisualDlReader
from sidecar.parsing.metrics_files.wandb import WandbReader

FORMATS: tuple[type[RowReader], ...] = (
    TrainerStateReader,
    HistoryReader,
    JsonLinesReader,
    TableReader,
    EventReader,
    VisualDlReader,
    WandbReader,
    MlflowDatabaseReader,
    MlflowFileReader,
)
"""Of two that match a file equally well, the earlier reads it."""


def has_metrics_name(path: str) -> bool:
    path = path.lower()
    return any(format_.has_name(path) for format_ in FORMATS)


def reader_for(head: FileHead) -> RowReader | None:
    """None for what is not, or is not yet known to be, a metrics file."""
    match, format_ = max(((format_.match(head), format_) for format_ in FORMATS), key=lambda pair: pair[0])
    return format_(head.path) if match else None
