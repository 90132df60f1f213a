"""`--notify`: messages to chat, mail and pagers through Apprise, which is loaded only when there is one to send."""

import functools
import re
import threading
from collections.abc import Sequence
from contextvars import ContextVar
from pathlib import Path
from typing import Any

from sidecar.incidents.announcer import Announcement
from sidecar.model import Change, Kind, Report, Severity, Snapshot, UserError
from sidecar.outputs.endpoint import refusal
from sidecar.outputs.outbox import MessageOutput, QueuedMessage
from sidecar.outputs.retry import DeliveryError
from sidecar.render.message import MAX_TITLE_CHARS, body, end_body, end_title, inert, title
from sidecar.render.words import job_cause, job_health

# These wake someone for any message at all, so they get neither warnings nor recoveries.
PAGER_SCHEMES = frozenset(
    {
        "betterstack",
        "firehydrant",
        "goalert",
        "ilert",
        "incidentio",
        "jira",
        "lfg",
        "opsgenie",
        "pagerduty",
        "pagertree",
        "signl4",
        "spike",
        "splunk",
        "squadcast",
        "victorops",
        "xmatters",
    }
)
MIN_BODY_CHARS = 80
JUST_TOLD_SECONDS = 600
"""A run that ends this soon after its failure gets no second message for its end."""

_loading = threading.Lock()
_responses: ContextVar[list[Any]] = ContextVar("responses")
"""The HTTP responses to the message that is being sent."""


def check_notify_urls(urls: Sequence[str]) -> None:
    unusable = next((_name(number, url) for number, url in enumerate(urls, 1) if _service(url) is None), None)
    if unusable:
        raise UserError(
            f"--notify: Apprise cannot use {unusable}: the service is unknown, or a part that it needs is missing."
            " The forms are listed at https://github.com/caronc/apprise."
        )


class Notifier(MessageOutput):
    """One Apprise URL. `number` is its place among the user's, by which errors name it."""

    def __init__(self, url: str, outbox: Path | None = None, number: int = 1, *, tell_end: bool = False) -> None:
        super().__init__(_name(number, url), outbox)
        self._url, self._tell_end = url, tell_end
        self._failure: tuple[Kind, float] | None = None
        """The job's root cause, and since when it has been so."""

    def update(self, snapshot: Snapshot, changes: Sequence[Change]) -> None:
        self._note_failure(snapshot)
        super().update(snapshot, changes)

    def wants_end(self, snapshot: Snapshot) -> bool:
        self._note_failure(snapshot)
        just_told = self._failure is not None and snapshot.now - self._failure[1] < JUST_TOLD_SECONDS
        return self._tell_end and snapshot.tells_end and not just_told

    def send(self, message: QueuedMessage) -> bool:
        news, report = message.news, message.report
        service, tone = _service(self._url), _tone(news) if news else _end_tone(report)
        if (news is None or tone != "failure") and not PAGER_SCHEMES.isdisjoint(service.schemas()):
            return False
        heading = title(news, report) if news else end_title(report)
        room = max(MIN_BODY_CHARS, service.body_maxlen - len(f"{heading}\r\n"))
        _notify(service, heading, body(news, report, room) if news else end_body(report, room), tone)
        return True

    def send_test(self, text: str, snapshot: Snapshot) -> None:
        _notify(_service(self._url), inert(f"Test: {snapshot.report.run}", MAX_TITLE_CHARS), inert(text), "info")

    def _note_failure(self, snapshot: Snapshot) -> None:
        """A termination is not announced, so the message for the end is the first word of it."""
        cause = job_cause(snapshot.report)
        if cause is None or cause.kind is Kind.TERMINATED:
            self._failure = None
        elif self._failure is None or self._failure[0] is not cause.kind:
            self._failure = cause.kind, snapshot.now


def _name(number: int, url: str) -> str:
    """Any part but the scheme may be a token, even the one in the host's place."""
    scheme = re.match(r"[A-Za-z0-9]{1,20}://", url)
    return f"notify URL {number}" + (f" ({scheme[0]}…)" if scheme else "")


def _tone(news: Announcement) -> str:
    if news.event == "resolved":
        return "success"
    return "failure" if news.incident.severity is Severity.CRITICAL else "warning"


def _end_tone(report: Report) -> str:
    if report.state not in ("exited", "stopped"):
        return "info"
    return {"failed": "failure", "degraded": "warning", "healthy": "success"}.get(job_health(report), "info")


def _service(url: str) -> Any:
    with _loading:
        import apprise

        _record_responses()
        asset = apprise.AppriseAsset(
            app_id="training-sidecar", app_desc="training-sidecar", async_mode=False, http_redirects=False
        )
        service = apprise.Apprise.instantiate(url, asset=asset)
        return service if service is not None and service.enabled else None


@functools.cache
def _record_responses() -> None:
    """Apprise tells only that a message failed. The status and Retry-After are taken from `requests`, beneath it."""
    import requests

    send = requests.Session.send

    def send_and_record(*args: Any, **kwargs: Any) -> Any:
        response = send(*args, **kwargs)
        _responses.get([]).append(response)
        return response

    requests.Session.send = send_and_record  # type: ignore[method-assign]


def _notify(service: Any, heading: str, text: str, tone: str) -> None:
    import apprise

    responses: list[Any] = []
    _responses.set(responses)
    if apprise.Apprise(service).notify(body=text, title=heading, notify_type=tone, body_format="text"):
        return
    for response in responses:
        if not 200 <= response.status_code < 300:
            raise refusal(response.status_code, response.headers)
    raise DeliveryError("it could not be reached, or refused the message")
