"""Turns the declared settings into a command's options, and checks what they name."""

import contextlib
import inspect
import os
from collections.abc import Callable
from typing import Annotated, Any

import typer

from sidecar.model import UserError
from sidecar.settings import OPTIONS, Settings, flag_of, load_settings

ConfigOption = Annotated[
    str | None,
    typer.Option(
        "--config", metavar="FILE", help="A TOML file of settings. Flags and SIDECAR_* variables override it."
    ),
]


def with_settings(*names: str) -> Callable[[Callable[..., None]], Callable[..., None]]:
    """Gives a command the named options and `--config`, and hands them to it as its `settings` parameter."""

    def decorate(command: Callable[..., None]) -> Callable[..., None]:
        def run(config: str | None, **arguments: Any) -> None:
            flags = {name: arguments.pop(name) for name in names}
            command(settings=load_settings(flags, config, os.environ), **arguments)

        own = [parameter for name, parameter in inspect.signature(command).parameters.items() if name != "settings"]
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


def check_in_depth(settings: Settings) -> None:
    """Loads the rule packs and notification URLs that the settings name. Either needs heavy imports."""
    if settings.rules:
        from sidecar.monitor.rule_cache import load_signatures

        load_signatures(settings.rule_paths)
    if settings.notify:
        from sidecar.outputs.notify import check_notify_urls

        check_notify_urls(settings.notify)


def check_in_a_child(settings: Settings) -> None:
    """`check_in_depth` for a process that lives as long as the job, and should not hold Apprise or Hyperscan."""
    if not (settings.rules or settings.notify):
        return
    answer, tell = os.pipe()
    if (child := os.fork()) == 0:
        try:
            check_in_depth(settings)
        except UserError as error:
            os.write(tell, str(error).encode(errors="replace"))
        finally:
            os._exit(0)  # a bug of ours is no reason to refuse the job; the monitor will report it
    os.close(tell)
    with open(answer, encoding="utf-8") as pipe:
        refusal = pipe.read()
    with contextlib.suppress(ChildProcessError):  # SIGCHLD may be ignored
        os.waitpid(child, 0)
    if refusal:
        raise UserError(refusal)
