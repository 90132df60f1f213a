"""`--textfile`: the metrics in a file, for node_exporter's textfile collector."""

from pathlib import Path

from sidecar.model import Snapshot
from sidecar.outputs.metrics_push import MetricsPush
from sidecar.outputs.retry import DeliveryError
from sidecar.render.metrics import exposition
from sidecar.system.files import write_whole

READABLE_BY_ALL = 0o644  # whatever the umask: node_exporter runs as another user


class Textfile(MetricsPush):
    def __init__(self, path: Path) -> None:
        self._path = path
        super().__init__(f"the textfile {path}")

    def write(self, snapshot: Snapshot) -> None:
        if self._path.exists() and not self._path.is_file():
            raise DeliveryError("it is not a regular file")
        write_whole(self._path.resolve(), exposition(snapshot), READABLE_BY_ALL)
        self._path.chmod(READABLE_BY_ALL)
