"""Turns the declared settings into a command's options, and checks what they name."""

import inspect
import logging
import os
from collections.abc import Callable
from typing import Annotated, Any

import typer

from sidecar.model import UserError
from sidecar.settings import OPTIONS, Settings, flag_of, load_settings, read_settings

# Without a handler, `logging` would print our warnings on standard error. monitor/log.py sets up the real ones.
logging.getLogger("sidecar").addHandler(logging.NullHandler())

ConfigOption = Annotated[
    str | None,
    typer.Option(
        "--config", metavar="FILE", help="A TOML file of settings. Flags and SIDECAR_* variables override it."
    ),
]


def with_settings(*names: str) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    """Gives a command the named options and `--config`, and hands them to it as its `settings` parameter.

    A wrong setting ends the command, unless the command has a `mistakes` parameter and so deals with those itself.
    """

    def decorate(command: Callable[..., Any]) -> Callable[..., Any]:
        declared = inspect.signature(command).parameters

        def run(config: str | None, **arguments: Any) -> Any:
            flags = {name: arguments.pop(name) for name in names}
            if "mistakes" in declared:
                settings, arguments["mistakes"] = read_settings(flags, config, os.environ)
            else:
                settings = load_settings(flags, config, os.environ)
            return command(settings=settings, **arguments)

        own = [parameter for name, parameter in declared.items() if name not in ("settings", "mistakes")]
        parameters = [*own, _keyword("config", ConfigOption, None), *map(_parameter, names)]
        run.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
        run.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
        run.__name__, run.__doc__ = command.__name__, command.__doc__
        return run

    return decorate


def _parameter(name: str) -> inspect.Parameter:
    option = OPTIONS[name]
    declared = typer.Option(flag_of(name), metavar=option.metavar or None, help=option.help)
    if not option.metavar:
        return _keyword(name, Annotated[bool, declared], False)
    if option.separator:
        return _keyword(name, Annotated[list[str] | None, declared], None)
    return _keyword(name, Annotated[str | None, declared], None)


def _keyword(name: str, annotation: Any, default: Any) -> inspect.Parameter:
    return inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=default, annotation=annotation)


def mistakes_in_rules_and_urls(settings: Settings) -> dict[str, str]:
    """Loads the rule packs and the notification URLs, and says what is wrong, by setting. Both need heavy imports."""
    mistakes = {}
    if settings.rules:
        from sidecar.monitor.rule_cache import load_signatures

        try:
            load_signatures(settings.rule_paths)
        except UserError as error:
            mistakes["rules"] = str(error)
    if settings.notify:
        from sidecar.outputs.notify import check_notify_urls

        try:
            check_notify_urls(settings.notify)
        except UserError as error:
            mistakes["notify"] = str(error)
    return mistakes
