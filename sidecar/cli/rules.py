"""`sidecar rules`: list the rules in force, or check them against their samples."""

from typing import Annotated

import typer

from sidecar.cli.options import with_settings
from sidecar.model import Role
from sidecar.parsing.names import name_sample_failures
from sidecar.parsing.progress.formats import progress_sample_failures
from sidecar.rules.packs import RuleSet, load_rules
from sidecar.rules.samples import sample_failures
from sidecar.rules.schema import Rule
from sidecar.settings import Settings


@with_settings("rules")
def rules(
    settings: Settings,
    test: Annotated[bool, typer.Option("--test", help="Check every rule against its samples.")] = False,
) -> None:
    """List the rules in force, or check them against their samples."""
    in_force = load_rules(settings.rule_paths)
    if test:
        _test(in_force)
    else:
        _list(in_force)


def _test(in_force: RuleSet) -> None:
    failures = [failure for pack in in_force.packs for failure in sample_failures(pack)]
    failures += in_force.frames.sample_failures()
    failures += progress_sample_failures(in_force)
    failures += name_sample_failures()
    for failure in failures:
        typer.echo(failure, err=True)
    if failures:
        raise typer.Exit(1)
    count = sum(len(pack.rules + pack.advice + pack.progress + pack.frames) for pack in in_force.packs)
    count += len(in_force.built_in_progress_rules)
    typer.echo(f"All {count} rules in {len(in_force.packs)} packs agree with their samples.")


def _list(in_force: RuleSet) -> None:
    rows = [("ID", "KIND", "ROLE", "FROM")]
    for pack in in_force.packs:
        origin = pack.path if pack in in_force.own_packs else "built in"
        rows += [(rule.id, _kind(rule), rule.role, origin) for rule in pack.rules]
        rows += [(entry.id, "-", "advice", origin) for entry in pack.advice]
        rows += [(entry.id, "-", "progress", origin) for entry in pack.progress]
        rows += [(entry.id, "-", "frame", origin) for entry in pack.frames]
    rows += [(rule.id, "-", "progress", "built in") for rule in in_force.built_in_progress_rules]
    rows = [row for row in rows if row[0] not in in_force.silenced]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for row in rows:
        typer.echo("  ".join(map(str.ljust, row, widths)).rstrip())
    if in_force.silenced:
        typer.echo(f"{len(in_force.silenced)} silenced by your packs.")


def _kind(rule: Rule) -> str:
    if rule.role is Role.BENIGN:
        return "-"
    return "(by exit status)" if rule.exit else str(rule.kind)
