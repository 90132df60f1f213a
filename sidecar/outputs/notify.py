"""`--notify`: messages to chat, mail and pagers through Apprise, which is loaded only when there is one to send."""

import re
import threading
from collections.abc import Sequence
from functools import partial
from typing import Any

from sidecar.incidents.announcer import Announcement, Announcer
from sidecar.model import Change, Report, Severity, Snapshot, UserError
from sidecar.outputs.delivery import Courier, Delivered, DeliveryError, Rejected, Send
from sidecar.outputs.endpoint import BAD_CONTENT
from sidecar.render import message

# These wake someone for any message at all, so they get neither warnings nor recoveries.
PAGER_SCHEMES = frozenset(
    {
        "goalert",
        "goalerts",
        "incidentio",
        "opsgenie",
        "pagerduty",
        "pagertree",
        "signl4",
        "spike",
        "splunk",
        "victorops",
    }
)
MIN_BODY_CHARS = 80

_loading = threading.Lock()


def check_notify_urls(urls: Sequence[str]) -> None:
    unusable = next((_name(number, url) for number, url in enumerate(urls, 1) if _service(url) is None), None)
    if unusable:
        raise UserError(
            f"--notify: Apprise cannot use {unusable}: the service is unknown, or a part that it needs is missing."
            " The forms are listed at https://github.com/caronc/apprise."
        )


class Notifier(Delivered):
    """Each URL has its own queue: a dead service neither delays the others nor makes them repeat."""

    def __init__(self, urls: Sequence[str]) -> None:
        self._announcer = Announcer()
        self._targets = [(url, Courier(_name(number, url))) for number, url in enumerate(urls, 1)]
        super().__init__(*(courier for _, courier in self._targets))

    def update(self, snapshot: Snapshot, changes: Sequence[Change]) -> None:
        self._submit(self._announcer.update(snapshot, changes), snapshot.report)

    def finish(self, snapshot: Snapshot) -> None:
        self._submit(self._announcer.update(snapshot, final=True), snapshot.report)
        super().finish(snapshot)

    def trials(self, text: str, snapshot: Snapshot) -> list[tuple[str, Send]]:
        title = message.inert(f"Test: {snapshot.report.run}", message.MAX_TITLE_CHARS)
        return [
            (courier.name, partial(_send, _service(url), title, message.inert(text), "info"))
            for url, courier in self._targets
        ]

    def _submit(self, announcements: list[Announcement], report: Report) -> None:
        for news in announcements:
            for url, courier in self._targets:
                courier.submit(partial(_announce, url, news, report))


def _name(number: int, url: str) -> str:
    """Any part but the scheme may be a token, even the one in the host's place."""
    scheme = re.match(r"[A-Za-z0-9]{1,20}://", url)
    return f"notify URL {number}" + (f" ({scheme[0]}…)" if scheme else "")


def _service(url: str) -> Any:
    with _loading:
        import apprise

        asset = apprise.AppriseAsset(
            app_id="training-sidecar", app_desc="training-sidecar", async_mode=False, http_redirects=False
        )
        service = apprise.Apprise.instantiate(url, asset=asset)
        return service if service is not None and service.enabled else None


def _announce(url: str, news: Announcement, report: Report) -> None:
    service = _service(url)
    critical = news.incident.severity is Severity.CRITICAL
    tone = "success" if news.event == "resolved" else "failure" if critical else "warning"
    if tone == "failure" or PAGER_SCHEMES.isdisjoint(service.schemas()):
        title = message.title(news, report)
        room = max(MIN_BODY_CHARS, service.body_maxlen - len(f"{title}\r\n"))
        _send(service, title, message.body(news, report, room), tone)


def _send(service: Any, title: str, body: str, tone: str) -> None:
    import apprise

    result = apprise.Apprise(service).notify(body=body, title=title, notify_type=tone, body_format="text")
    if result:
        return
    # Apprise's own words may quote the URL, so only the HTTP status is taken from them.
    if status := re.search(r"error=(\d{3})\b", " ".join(entry.message for entry in result.logs())):
        raise (Rejected if int(status[1]) in BAD_CONTENT else DeliveryError)(f"it answered {status[1]}")
    raise DeliveryError("it could not be reached, or refused the message")
