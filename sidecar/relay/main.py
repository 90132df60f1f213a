"""`sidecar watch`, once its command line has been read."""

from typing import NoReturn

from sidecar.relay import wrapper
from sidecar.relay.supervisor import Supervisor


def run(command: list[str], config: str, *, pty: bool, set_env: bool) -> NoReturn:
    """`config` is handed to the monitor unread."""
    wrapper.run(command, lambda pid: Supervisor(config, pid), pty=pty, set_env=set_env)
