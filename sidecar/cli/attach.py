"""`sidecar attach`."""

import typer
from msgspec.structs import replace

from sidecar.cli.main import call_in_a_child
from sidecar.cli.options import mistakes_in_rules_and_urls, with_settings
from sidecar.model import UserError
from sidecar.settings import WATCH_ONLY, Settings, all_but


@with_settings(*all_but(WATCH_ONLY))
def attach(context: typer.Context, settings: Settings, mistakes: list[str]) -> None:
    """Watch a job that something else started.

    Ends with the process if one is named, otherwise on SIGTERM or Ctrl-C. Exits 0 whatever became of the job.
    """
    from sidecar.monitor.attach import attach

    if context.args:  # only options are quoted: a stray value may be a URL with a token
        options = [word.partition("=")[0] for word in context.args if word.startswith("-")]
        mistakes.append(f"No such option: {', '.join(options)}." if options else "An argument belongs to no option.")
    if settings.rules or settings.notify:
        unusable = call_in_a_child(lambda: mistakes_in_rules_and_urls(settings))
        mistakes += unusable.values()
        settings = replace(settings, **dict.fromkeys(unusable, ()))

    in_sidecar_container: bool = context.obj
    if mistakes and not in_sidecar_container:
        raise UserError("\n".join(mistakes))
    if mistakes and settings.stop_on:
        # The setting that was left out may be the one that keeps a healthy job from being stopped.
        settings = replace(settings, stop_on=())
        mistakes.append("--stop-on is off until the settings are right.")
    attach(settings, mistakes)
