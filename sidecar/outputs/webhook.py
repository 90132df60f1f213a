"""`--webhook`: a JSON POST for each announcement, and one when the watch ends."""

import uuid
from pathlib import Path

import msgspec

from sidecar.model import Incident, Report, Snapshot
from sidecar.outputs.endpoint import Endpoint
from sidecar.outputs.outbox import MessageOutput, QueuedMessage


class Webhook(MessageOutput):
    def __init__(self, url: str, outbox: Path | None = None) -> None:
        self._endpoint = Endpoint(url)
        super().__init__(f"the webhook at {self._endpoint.origin}", outbox)

    def send(self, message: QueuedMessage) -> bool:
        event, incident = message.news or ("finished", None)
        self._post(message.id, event, incident, message.report)
        return True

    def send_test(self, text: str, snapshot: Snapshot) -> None:
        self._post(str(uuid.uuid4()), "test", None, snapshot.report, message=text)

    def _post(self, key: str, event: str, incident: Incident | None, report: Report, **more: str) -> None:
        body = msgspec.json.encode({"event": event, "run": report.run, "incident": incident, "report": report, **more})
        self._endpoint.send(body, {"Content-Type": "application/json", "Idempotency-Key": key})
