"""The outputs that the settings ask for. Each is imported only when it is used, to keep the monitor small."""

from collections.abc import Iterator
from pathlib import Path

from sidecar.outputs.base import Output, QueuedOutput
from sidecar.outputs.report_file import ReportFile, TerminationLog
from sidecar.record.archive import outbox_name
from sidecar.settings import Settings


def destinations(settings: Settings, record: Path, *, has_peers: bool = False) -> Iterator[Output]:
    """The files and the receivers. `record` is the run's folder."""
    if settings.report:
        yield ReportFile(Path(settings.report))
    if settings.termination_log:
        yield TerminationLog(Path(settings.termination_log))
    if settings.textfile:
        from sidecar.outputs.textfile import Textfile

        yield Textfile(Path(settings.textfile))
    yield from receivers(settings, record, has_peers=has_peers)


def receivers(settings: Settings, record: Path | None = None, *, has_peers: bool = False) -> Iterator[QueuedOutput]:
    """The outputs that send to another program. Without `record`, what is waiting is kept only in memory."""

    def outbox(option: str, number: int) -> Path | None:
        return record / outbox_name(option, number) if record else None

    for number, url in enumerate(settings.webhook, 1):
        from sidecar.outputs.webhook import Webhook

        yield Webhook(url, outbox("webhook", number))
    for number, url in enumerate(settings.alertmanager, 1):
        from sidecar.outputs.alertmanager import Alertmanager

        yield Alertmanager(url, outbox("alertmanager", number))
    for number, url in enumerate(settings.notify, 1):
        from sidecar.outputs.notify import Notifier

        yield Notifier(url, outbox("notify", number), number, tell_end=settings.notify_end)
    if settings.pushgateway:
        from sidecar.outputs.pushgateway import Pushgateway

        yield Pushgateway(settings.pushgateway, may_share_host=has_peers)
