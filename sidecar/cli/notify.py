"""`sidecar notify-test`: tries each destination before a run depends on it."""

import socket
import time
from functools import partial

import typer

from sidecar.cli.options import with_settings
from sidecar.model import Report, Snapshot, UserError
from sidecar.settings import Settings


@with_settings("name", "label", "webhook", "alertmanager", "notify", "pushgateway")
def notify_test(settings: Settings) -> None:
    """Send a test message to each configured destination.

    Exits 1 if any of them does not accept it.
    """
    # Imported here, so that the other commands start without the HTTP and metrics libraries.
    from sidecar.outputs.notify import check_notify_urls
    from sidecar.outputs.registry import receivers
    from sidecar.outputs.retry import attempt

    check_notify_urls(settings.notify)
    if not (outputs := list(receivers(settings))):
        raise UserError("There is nowhere to send a test. Give --webhook, --alertmanager, --notify or --pushgateway.")
    host = socket.gethostname()
    run = settings.name or "sidecar-notify-test"
    report = Report(run=run, host=host, labels=dict(settings.label), state="unknown", status="healthy")
    text = f"This is a test message from training-sidecar on {host}. No job has failed."
    all_accepted = True
    for output in outputs:
        if failure := attempt(partial(output.send_test, text, Snapshot(now=time.time(), report=report))):
            all_accepted = False
        typer.echo(f"FAILED    {output.name}: {failure}" if failure else f"accepted  {output.name}")
    if not all_accepted:
        raise typer.Exit(1)
