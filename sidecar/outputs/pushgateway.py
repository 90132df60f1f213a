"""`--pushgateway`: the metrics, pushed to one group for each job and host."""

import base64

from sidecar.model import Snapshot
from sidecar.outputs.endpoint import Endpoint
from sidecar.outputs.metrics_push import MetricsPush
from sidecar.render.metrics import CONTENT_TYPE, exposition, identity


class Pushgateway(MetricsPush):
    def __init__(self, url: str, *, may_share_host: bool = False) -> None:
        """`may_share_host`: another task of the same job may run on this host."""
        self._group_by = ["run", "job_id", "user", "host", *(["run_id"] if may_share_host else [])]
        self._endpoint = Endpoint(url)
        super().__init__(f"the Pushgateway at {self._endpoint.origin}")

    def write(self, snapshot: Snapshot) -> None:
        who = identity(snapshot.report)
        group = {name: who.get(name) for name in self._group_by}
        # `instance` tells a job's nodes apart, as it does when they are scraped.
        group["instance"] = who.get("host")
        path = "".join(f"/{name}@base64/{_encoded(value)}" for name, value in group.items() if value)
        headers = {"Content-Type": CONTENT_TYPE}
        self._endpoint.send(exposition(snapshot), headers, method="PUT", path=f"/metrics/job/sidecar{path}")

    def send_test(self, text: str, snapshot: Snapshot) -> None:
        """A pushed test would stay for ever. Deleting a group that nobody writes needs the same access."""
        self._endpoint.send(b"", {}, method="DELETE", path="/metrics/job/sidecar-notify-test")


def _encoded(value: str) -> str:
    return base64.urlsafe_b64encode(value.encode()).decode()
