"""The outputs that the settings ask for."""

from pathlib import Path

from sidecar.outputs.base import Output
from sidecar.outputs.report_file import ReportFile, TerminationLog
from sidecar.settings import Settings


def destinations(settings: Settings) -> list[Output]:
    """Each is imported only when it is used, to keep the monitor small."""
    outputs: list[Output] = []
    if settings.report:
        outputs.append(ReportFile(Path(settings.report)))
    if settings.termination_log:
        outputs.append(TerminationLog(Path(settings.termination_log)))
    if settings.webhook:
        from sidecar.outputs.webhook import Webhook

        outputs += map(Webhook, settings.webhook)
    if settings.alertmanager:
        from sidecar.outputs.alertmanager import Alertmanager

        outputs += map(Alertmanager, settings.alertmanager)
    if settings.notify:
        from sidecar.outputs.notify import Notifier

        outputs.append(Notifier(settings.notify))
    if settings.pushgateway:
        from sidecar.outputs.pushgateway import Pushgateway

        outputs.append(Pushgateway(settings.pushgateway))
    if settings.textfile:
        from sidecar.outputs.textfile import Textfile

        outputs.append(Textfile(Path(settings.textfile)))
    return outputs
