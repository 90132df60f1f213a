"""`--notify`: messages to chat, mail and pagers through Apprise, which is loaded only when there is one to send."""

import functools
import re
import threading
from collections.abc import Sequence
from contextvars import ContextVar
from pathlib import Path
from typing import Any

from sidecar.incidents.announcer import Announcement
from sidecar.model import Severity, Snapshot, UserError
from sidecar.outputs.endpoint import refusal
from sidecar.outputs.outbox import MessageOutput, QueuedMessage
from sidecar.outputs.retry import DeliveryError
from sidecar.render.message import MAX_TITLE_CHARS, body, inert, title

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

    def __init__(self, url: str, outbox: Path | None = None, number: int = 1) -> None:
        super().__init__(_name(number, url), outbox)
        self._url = url

    def send(self, message: QueuedMessage) -> bool:
        if (news := message.news) is None:
            return False
        service, tone = _service(self._url), _tone(news)
        if tone != "failure" and not PAGER_SCHEMES.isdisjoint(service.schemas()):
            return False
        heading = title(news, message.report)
        room = max(MIN_BODY_CHARS, service.body_maxlen - len(f"{heading}\r\n"))
        _notify(service, heading, body(news, message.report, room), tone)
        return True

    def send_test(self, text: str, snapshot: Snapshot) -> None:
        _notify(_service(self._url), inert(f"Test: {snapshot.report.run}", MAX_TITLE_CHARS), inert(text), "info")


def _name(number: int, url: str) -> str:
    """Any part but the scheme may be a token, even the one in the host's place."""
    scheme = re.match(r"[A-Za-z0-9]{1,20}://", url)
    return f"notify URL {number}" + (f" ({scheme[0]}…)" if scheme else "")


def _tone(news: Announcement) -> str:
    if news.event == "resolved":
        return "success"
    return "failure" if news.incident.severity is Severity.CRITICAL else "warning"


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
