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
    if problem := _problem_with_target(settings):
        raise UserError("\n".join([*mistakes, problem]))
    if mistakes and not in_sidecar_container:
        raise UserError("\n".join(mistakes))
    if mistakes and settings.stop_on:
        # The setting that was left out may be the one that keeps a healthy job from being stopped.
        settings = replace(settings, stop_on=())
        mistakes.append("--stop-on is off until the settings are right.")
    if settings.stop_on and not (settings.pid or settings.match or settings.captured):
        if context.params["stop_on"]:
            raise UserError("--stop-on needs a process to stop: give --pid or --match.")
        # From a variable or a file, where it is meant for all of the user's runs.
        typer.echo("sidecar: warning: stop_on has no effect without --pid or --match.", err=True)
        settings = replace(settings, stop_on=())
    attach(settings, mistakes)


def _problem_with_target(settings: Settings) -> str | None:
    has_process = bool(settings.pid or settings.match)
    if settings.pid and settings.match:
        return "Give either --pid or --match, not both."
    if settings.captured and (has_process or settings.exit_file):
        return "--captured gives the process and its status: leave out --pid, --match and --exit-file."
    if not (has_process or settings.captured or settings.log or settings.metrics):
        return "Nothing to attach to: give --pid, --match, --log or --metrics."
    return None
