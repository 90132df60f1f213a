"""`--webhook`: a JSON POST for each announcement, and one when the watch ends."""

import uuid
from collections.abc import Sequence
from functools import partial

import msgspec

from sidecar.incidents.announcer import Announcer
from sidecar.model import Change, Incident, Report, Snapshot
from sidecar.outputs.delivery import Courier, Delivered, Send
from sidecar.outputs.endpoint import Endpoint


class Webhook(Delivered):
    def __init__(self, url: str) -> None:
        self._endpoint = Endpoint(url)
        self._announcer = Announcer()
        self._courier = Courier(f"the webhook at {self._endpoint.origin}")
        super().__init__(self._courier)

    def update(self, snapshot: Snapshot, changes: Sequence[Change]) -> None:
        for event, incident in self._announcer.update(snapshot, changes):
            self._courier.submit(self._post(event, incident, snapshot.report))

    def finish(self, snapshot: Snapshot) -> None:
        for event, incident in [*self._announcer.update(snapshot, final=True), ("finished", None)]:
            self._courier.submit(self._post(event, incident, snapshot.report))
        super().finish(snapshot)

    def trials(self, text: str, snapshot: Snapshot) -> list[tuple[str, Send]]:
        return [(self._courier.name, self._post("test", None, snapshot.report, message=text))]

    def _post(self, event: str, incident: Incident | None, report: Report, **more: str) -> Send:
        body = msgspec.json.encode({"event": event, "run": report.run, "incident": incident, "report": report, **more})
        headers = {"Content-Type": "application/json", "Idempotency-Key": str(uuid.uuid4())}
        return partial(self._endpoint.send, body, headers)
