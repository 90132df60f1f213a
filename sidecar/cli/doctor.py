"""`sidecar doctor`."""

import functools
import sys
import textwrap
from typing import Any

import typer

from sidecar.cli.options import check_in_depth, with_settings
from sidecar.model import UserError
from sidecar.render.style import Style
from sidecar.render.words import printable
from sidecar.settings import OPTIONS, Settings

ROLES = {"ok": "healthy", "limited": "degraded", "wrong": "failed"}
VERDICT_WIDTH, TOPIC_WIDTH = 9, 15
MARGIN = " " * (VERDICT_WIDTH + TOPIC_WIDTH)


@with_settings(*OPTIONS)
def _examine(settings: Settings) -> None:
    """Say what can be observed here, and how to get the rest.

    It takes the options, SIDECAR_* variables and --config of watch and attach, and exits 2 only if those are wrong.
    """
    try:
        check_in_depth(settings)
    except UserError as mistake:
        _show(settings, mistake)
    else:
        _show(settings, None)


@functools.wraps(_examine)
def doctor(**arguments: Any) -> None:
    try:
        _examine(**arguments)
    except UserError as mistake:  # settings that cannot be read are one finding among the others
        _show(Settings(), mistake)


def _show(settings: Settings, mistake: UserError | None) -> None:
    from sidecar.monitor.doctor import checkup

    style, anything_wrong = Style.of(sys.stdout), False
    for topic, finding in checkup(settings, mistake):
        text = f"{finding.text}\nFix: {finding.fix}" if finding.fix else finding.text
        lines = list(map(printable, text.splitlines()))
        if style.columns:
            lines = [part for line in lines for part in textwrap.wrap(line, style.columns - len(MARGIN))]
        verdict = style.paint(finding.verdict.ljust(VERDICT_WIDTH), ROLES[finding.verdict])
        print(verdict + topic.ljust(TOPIC_WIDTH) + f"\n{MARGIN}".join(lines), flush=True)
        anything_wrong |= finding.verdict == "wrong"
    if anything_wrong:
        raise typer.Exit(2)
