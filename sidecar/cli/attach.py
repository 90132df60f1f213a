"""`sidecar attach`."""

from sidecar.cli.options import check_in_a_child, with_settings
from sidecar.settings import WATCH_ONLY, Settings, all_but


@with_settings(*all_but(WATCH_ONLY))
def attach(settings: Settings) -> None:
    """Watch a job that something else started.

    Ends with the process if one is named, otherwise on SIGTERM or Ctrl-C. Exits 0 whatever became of the job.
    """
    from sidecar.monitor.attach import attach

    check_in_a_child(settings)
    attach(settings)
