"""`sidecar doctor`."""

import sys
import textwrap

import typer

from sidecar.cli.options import mistakes_in_rules_and_urls, with_settings
from sidecar.model import UserError
from sidecar.render.style import Style
from sidecar.render.words import printable
from sidecar.settings import OPTIONS, Settings

ROLES = {"ok": "healthy", "limited": "degraded", "wrong": "failed"}
VERDICT_WIDTH, TOPIC_WIDTH = 9, 15
MARGIN = " " * (VERDICT_WIDTH + TOPIC_WIDTH)


@with_settings(*OPTIONS)
def doctor(settings: Settings, mistakes: list[str]) -> None:
    """Say what can be observed here, and how to get the rest.

    It takes the options, SIDECAR_* variables and --config of watch and attach, and exits 2 only if those are wrong.
    """
    from sidecar.monitor.doctor import checkup

    mistakes += mistakes_in_rules_and_urls(settings).values()
    mistake = UserError("\n".join(mistakes)) if mistakes else None
    style, anything_wrong = Style.of(sys.stdout), False
    for topic, finding in checkup(settings, mistake):
        text = f"{finding.text}\nFix: {finding.fix}" if finding.fix else finding.text
        lines = list(map(printable, text.splitlines()))
        if style.columns:
            lines = [part for line in lines for part in textwrap.wrap(line, style.columns - len(MARGIN))]
        verdict = style.paint(finding.verdict.ljust(VERDICT_WIDTH), ROLES[finding.verdict])
        print(verdict + topic.ljust(TOPIC_WIDTH) + f"\n{MARGIN}".join(lines), flush=True)
        if finding.verdict == "wrong":
            anything_wrong = True
    if anything_wrong:
        raise typer.Exit(2)
