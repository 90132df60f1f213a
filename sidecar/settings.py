"""Every setting, declared once, and its reading from flags, `SIDECAR_*` variables and configuration files."""

import difflib
import math
import os
import re
import sys
from collections.abc import Callable, Collection, Iterator, Mapping
from pathlib import Path
from typing import Annotated, Any, Literal, NamedTuple, get_args
from urllib.parse import urlsplit

from msgspec import Struct

from sidecar.model import WARNING_ONLY_KINDS, Kind, UserError
from sidecar.toml_files import parse_toml, read_toml_bytes

DEFAULT_HOST, DEFAULT_PORT = "127.0.0.1", 9743
RESERVED_LABELS = frozenset({"run", "run_id", "host", "version", "kind", "severity", "alertname", "job", "instance"})
MAX_MISTAKES = 10
SITE_CONFIG = "/etc/sidecar/config.toml"
StackMode = Literal["off", "nonblocking", "blocking"]


def split_address(text: str) -> tuple[str, int]:
    host, colon, port = text.rpartition(":")
    if not (colon and port.isdecimal() and int(port) < 65536 and re.fullmatch(r"[\w.-]*|\[[\w:.%]+\]", host)):
        raise ValueError(f"{text!r} is neither HOST:PORT nor off")
    return host.strip("[]") or "0.0.0.0", int(port)


def _listen(text: str) -> str:
    if text != "off":
        try:
            split_address(text)[0].encode("idna")  # as the socket will
        except UnicodeError:
            raise ValueError(f"{text!r} holds no valid host name") from None
    return text


def _text(text: str) -> str:
    if not text.strip():
        raise ValueError("it is empty")
    if "\0" in text:
        raise ValueError("it holds a null character")
    return text


def _unicode(text: str) -> str:
    """For text that is shown or sent. Under an ASCII locale, Python leaves an argument's UTF-8 undecoded."""
    return _text(text).encode(errors="surrogateescape").decode(errors="surrogateescape")


def _system_text(text: str) -> str:
    """For text that is compared with file names or command lines, which a file's Unicode may not fit."""
    try:
        os.fsencode(_text(text))
    except UnicodeEncodeError:
        return text.encode().decode(sys.getfilesystemencoding(), errors="surrogateescape")
    return text


def _name(text: str) -> str:
    text = _unicode(text)
    if re.search("[\x00-\x1f\x7f-\x9f\ud800-\udfff]", text):
        raise ValueError(f"{text!r} holds a character that cannot be printed")
    return text


def _path(text: str) -> str:
    return os.path.expanduser(_system_text(text))


def _folder(text: str) -> str:
    """Whether the folder can be written shows only later, and is then no reason to hold up the job."""
    return os.path.abspath(_path(text))


def _output_file(text: str) -> str:
    path = Path(_path(text)).absolute()
    existing = next(place for place in (path, *path.parents) if os.path.exists(place))
    if os.path.isdir(path):
        raise ValueError(f"{text} is a folder")
    if existing != path and not existing.is_dir():
        raise ValueError(f"{existing} is not a folder")
    if not os.access(existing, os.W_OK):
        raise ValueError(f"{existing} is not writable")
    return str(path)


def _output_folder(text: str) -> str:
    path = os.path.realpath(_path(text))
    existing = next(place for place in (Path(path), *Path(path).parents) if os.path.exists(place))
    if not existing.is_dir():
        raise ValueError(f"{existing} is not a folder")
    if not os.access(existing, os.W_OK):
        raise ValueError(f"{existing} is not writable")
    return path


def _seconds(text: str) -> float:
    try:
        seconds = float(text)
    except ValueError:
        seconds = math.nan
    if not 0 <= seconds < math.inf:
        raise ValueError(f"{text!r} is not a number of seconds")
    return seconds


def _positive_seconds(text: str) -> float:
    if not (seconds := _seconds(text)):
        raise ValueError("it must be more than 0 seconds")
    return seconds


def _pid(text: str) -> int:
    if not text.isdecimal() or not 0 < int(text) < 2**31:
        raise ValueError(f"{text!r} is not a process id")
    return int(text)


def _switch(text: str) -> bool:
    return _one_of(text.lower(), ("true", "false", "1", "0", "yes", "no", "on", "off")) in ("true", "1", "yes", "on")


def _one_of(text: str, choices: Collection[str]) -> str:
    if text not in choices:
        raise ValueError(f"{text!r} is not one of {', '.join(choices)}")
    return text


def _kind(text: str) -> Kind:
    if text in WARNING_ONLY_KINDS:
        raise ValueError(f"{text} is only ever a warning, so it cannot stop a job")
    return Kind(_one_of(text, [kind for kind in Kind if kind not in WARNING_ONLY_KINDS]))


def _label(text: str) -> tuple[str, str]:
    key, equals, value = text.partition("=")
    if not (equals and re.fullmatch(r"[A-Za-z_][A-Za-z0-9_]*", key)):
        raise ValueError(f"{text!r} is not KEY=VALUE with a key of letters, digits and _")
    if key in RESERVED_LABELS or key.startswith("__"):
        raise ValueError(f"the label {key!r} is reserved")
    return key, value and _name(value)


def _http_url(text: str) -> str:
    try:
        parts = urlsplit(text)
        usable = parts.scheme in ("http", "https") and parts.hostname and parts.port != 0
    except ValueError:
        usable = False
    if not usable or re.search(r"\s", text):
        raise ValueError("it is not an http:// or https:// URL")  # not quoted: it may hold a token
    return _unicode(text)


class Option(NamedTuple):
    metavar: str
    help: str
    parse: Callable[[str], Any] = _text
    separator: str | None = None
    """For a setting that takes several values: the pattern between them in a variable."""


def _flag(help: str) -> Option:
    return Option("", help, _switch)


_COMMAS, _PATHS, _URLS = r"\s*,\s*", f"[,{os.pathsep}]", r"[\s,]+(?=\w+://)"


# fmt: off
class Settings(Struct, frozen=True, kw_only=True):
    pid: Annotated[int | None, Option(
        "PID", "The job's process.", _pid)] = None
    match: Annotated[str | None, Option(
        "REGEX", "Wait for a process whose command line matches.", _system_text)] = None
    exit_file: Annotated[str | None, Option(
        "FILE", "Take the job's exit status from this file once it appears.", _path)] = None
    captured: Annotated[str | None, Option(
        "DIR", "Watch the job that sidecar-capture runs with this folder, in another container.", _path)] = None
    stay: Annotated[bool, _flag(
        "Keep serving the verdict after the job has ended, until SIGTERM or Ctrl-C.")] = False
    pty: Annotated[bool, _flag(
        "Give the job a terminal even when output is redirected.")] = False
    no_env: Annotated[bool, _flag(
        "Set no variable for the job: no line buffering and no fault handler for Python.")] = False

    name: Annotated[str | None, Option(
        "NAME", "The run's name, shared by all nodes of a job. Default: the scheduler's job name, else the script's.",
        _name)] = None
    label: Annotated[tuple[tuple[str, str], ...], Option(
        "KEY=VALUE", "A label for sidecar_run_info and alerts.", _label, r"\s*,\s*(?=\w+=)")] = ()
    state_dir: Annotated[str | None, Option(
        "DIR", "Where runs are recorded. Default: sidecar in the XDG state folder.", _path)] = None
    job_dir: Annotated[str | None, Option(
        "DIR", "A folder that all nodes of the job can write, for one verdict, or off. Default under Slurm: in the "
        "state folder.", lambda text: text if text == "off" else _folder(text))] = None
    debug: Annotated[bool, _flag(
        "Print the tool's own log, from level DEBUG, on standard error.")] = False

    log: Annotated[tuple[str, ...], Option(
        "PATH", "A log to follow: a file, folder or glob, which need not exist yet.", _path, _PATHS)] = ()
    metrics: Annotated[tuple[str, ...], Option(
        "PATH", "A metrics file to follow: a file, folder or glob.", _path, _PATHS)] = ()
    rules: Annotated[tuple[str, ...], Option(
        "PATH", "A rule pack of your own, or a folder of them.", _path, _PATHS)] = ()
    stall_after: Annotated[float | None, Option(
        "SECONDS", "The limit on time without progress. Default: learned from the job's pace.",
        _positive_seconds)] = None
    stacks: Annotated[StackMode, Option(
        "MODE", "How stacks are taken: off, nonblocking (the default; never pauses the job) or blocking.",
        lambda text: _one_of(text, get_args(StackMode)))] = "nonblocking"

    listen: Annotated[str | None, Option(
        "HOST:PORT", f"Serve /metrics, /status, /healthz and a page here, or off. Default: {DEFAULT_HOST}:"
        f"{DEFAULT_PORT} or the next free port.", _listen)] = None
    discovery_dir: Annotated[str | None, Option(
        "DIR", "Keep a Prometheus file_sd entry there for as long as the run is served.", _folder)] = None
    expose_status: Annotated[bool, _flag(
        "Serve /status and the page, which hold log text, to other users and beyond loopback.")] = False
    report: Annotated[str | None, Option(
        "FILE", "Write the final report there as JSON.", _output_file)] = None
    webhook: Annotated[tuple[str, ...], Option(
        "URL", "POST incidents and the final report there as JSON.", _http_url, _URLS)] = ()
    alertmanager: Annotated[tuple[str, ...], Option(
        "URL", "Send alerts to this Alertmanager.", _http_url, _URLS)] = ()
    notify: Annotated[tuple[str, ...], Option(
        "APPRISE_URL", "Send messages to Slack, mail, a pager or any other Apprise service.", _unicode, _URLS)] = ()
    notify_end: Annotated[bool, _flag(
        "--notify also tells chat and mail, never a pager, how the run ended.")] = False
    pushgateway: Annotated[str | None, Option(
        "URL", "Push metrics to this Pushgateway.", _http_url)] = None
    textfile: Annotated[str | None, Option(
        "FILE", "Keep metrics in this .prom file for node-exporter.", _output_file)] = None
    termination_log: Annotated[str | None, Option(
        "FILE", "Keep the verdict there, within 4 KiB, as a Kubernetes termination message.",
        _output_file)] = None
    linger: Annotated[float, Option(
        "SECONDS", "The longest wait for Prometheus's last scrape. Default: 60.", _seconds)] = 60.0

    stop_on: Annotated[tuple[Kind, ...], Option(
        "KIND[,KIND]", "Stop the job when one of these is critical. Otherwise it is never touched.",
        _kind, _COMMAS)] = ()
    stop_after: Annotated[float | None, Option(
        "SECONDS", "How long a critical stall must have lasted before --stop-on acts. Default: 300, or --stall-after.",
        _seconds)] = None
    stop_grace: Annotated[float, Option(
        "SECONDS", "The time from SIGTERM to SIGKILL. Default: 30.", _seconds)] = 30.0
    keep_checkpoint: Annotated[str | None, Option(
        "DIR", "When the run turns bad, copy its last good checkpoint there before the job removes or overwrites it.",
        _output_folder)] = None
# fmt: on

    @property
    def rule_paths(self) -> tuple[Path, ...]:
        return tuple(map(Path, self.rules))

    @property
    def urls(self) -> tuple[str, ...]:
        return (*self.webhook, *self.alertmanager, *self.notify, *filter(None, [self.pushgateway]))

    @property
    def state_folder(self) -> Path:
        return Path(self.state_dir) if self.state_dir else xdg_folder("XDG_STATE_HOME", "~/.local/state")


OPTIONS: dict[str, Option] = {name: hint.__metadata__[0] for name, hint in Settings.__annotations__.items()}
WATCH_ONLY = ("pty", "no_env")
ATTACH_ONLY = ("pid", "match", "exit_file", "captured", "stay")


def all_but(names: Collection[str]) -> list[str]:
    return [name for name in OPTIONS if name not in names]


def xdg_folder(variable: str, default: str) -> Path:
    return Path(os.environ.get(variable) or os.path.expanduser(default), "sidecar")


def flag_of(name: str) -> str:
    return "--" + name.replace("_", "-")


def load_settings(flags: Mapping[str, Any], config: str | None, environment: Mapping[str, str]) -> Settings:
    """Like `read_settings`, but raises `UserError` if anything is wrong."""
    settings, mistakes = read_settings(flags, config, environment)
    if mistakes:
        raise UserError("\n".join(mistakes))
    return settings


def read_settings(
    flags: Mapping[str, Any], config: str | None, environment: Mapping[str, str]
) -> tuple[Settings, list[str]]:
    """Reads the settings that `flags` names, and returns them with a sentence on each that was wrong and left out.

    A flag that was not given is None, False or empty.
    """
    given: list[tuple[str, str, Any]] = []
    mistakes: list[str] = []
    for path in config_files(config, environment):
        given += _from_config(path, mistakes)
    for name, option in OPTIONS.items():
        if text := environment.get(variable := f"SIDECAR_{name.upper()}"):
            given.append((name, variable, re.split(option.separator, text.strip()) if option.separator else text))
    given += [(name, flag_of(name), value) for name, value in flags.items() if value not in (None, False, [], ())]

    values: dict[str, Any] = {}
    for name, origin, value in given:
        if name not in flags:
            continue
        try:
            parsed = _parse(OPTIONS[name], value)
        except (ValueError, OSError) as error:
            mistakes.append(f"{origin}: {error}.")
        else:
            # Labels add up key by key, so that a platform's and a user's can be set in different places.
            values[name] = tuple(dict(values.get(name, ()) + parsed).items()) if name == "label" else parsed
    if len(mistakes) > MAX_MISTAKES:
        mistakes[MAX_MISTAKES:] = [f"And {len(mistakes) - MAX_MISTAKES} more."]
    return Settings(**values), mistakes


def config_files(config: str | None, environment: Mapping[str, str]) -> list[str]:
    """The site's file, the user's, and the one that was named. A later file overrides an earlier one."""
    users_folder = environment.get("XDG_CONFIG_HOME") or os.path.join(environment.get("HOME") or "~", ".config")
    users = os.path.expanduser(os.path.join(users_folder, "sidecar", "config.toml"))
    site = environment.get("SIDECAR_SITE_CONFIG") or SITE_CONFIG
    files = [path for path in (site, users) if os.path.exists(path)]
    if named := config or environment.get("SIDECAR_CONFIG"):
        files.append(os.path.expanduser(named))
    return files


def _parse(option: Option, value: Any) -> Any:
    if option.parse is _label and isinstance(value, dict):
        if nested := [key for key, text in value.items() if isinstance(text, dict | list)]:
            raise ValueError(f"the label {nested[0]!r} is a table or a list, not text")
        value = [f"{key}={text}" for key, text in value.items()]
    items = value if option.separator and isinstance(value, list | tuple) else [value]
    for item in items:
        if not isinstance(item, str | int | float) or (isinstance(item, bool) and option.parse is not _switch):
            raise ValueError(f"expected {option.metavar or 'true or false'}, not a {type(item).__name__}")
    texts = [str(item) for item in items]
    if option.separator == _COMMAS:
        texts = [part for text in texts for part in re.split(_COMMAS, text)]
    return tuple(map(option.parse, texts)) if option.separator else option.parse(texts[0])


def _from_config(path: str, mistakes: list[str]) -> Iterator[tuple[str, str, Any]]:
    """Yields each setting's name, origin and value, and adds to `mistakes`."""
    try:
        table = parse_toml(read_toml_bytes(Path(path)))
    except OSError as error:
        mistakes.append(f"Cannot read the configuration {path}: {error.strerror}.")
        return
    except ValueError as error:
        mistakes.append(f"The configuration {path} is not TOML that can be read: {error}.")
        return
    for key, value in table.items():
        if (name := key.replace("-", "_")) in OPTIONS:
            yield name, f"{key} in {path}", value
        else:
            close = difflib.get_close_matches(name[:80], OPTIONS, 1) if len(mistakes) < MAX_MISTAKES else []
            hint = f" Did you mean {close[0]}?" if close else ""
            mistakes.append(f"Unknown key {key[:80]!r} in {path}.{hint}")
