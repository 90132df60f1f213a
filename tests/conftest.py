import logging
import os
import signal
import sys
import threading

import pytest
from hypothesis import HealthCheck, settings

from tests.live import Lab
from tests.receivers import Receiver

settings.register_profile(
    "seeded", derandomize=True, max_examples=60, deadline=None, database=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")

# Under `nohup` or `&` these start out ignored, and so would they in every process that a test starts. A handler that
# does nothing keeps them harmless to us, and is not inherited.
for number in (signal.SIGHUP, signal.SIGINT, signal.SIGQUIT):
    if signal.getsignal(number) is signal.SIG_IGN:
        signal.signal(number, lambda *_: None)
# Neither the user's configuration file nor the site's has a say in a test.
os.environ["XDG_CONFIG_HOME"] = os.environ["SIDECAR_SITE_CONFIG"] = os.path.join(os.devnull, "none")
# Nor has a scheduler, if the tests run in one of its jobs.
for variable in [
    name for name in os.environ if name.startswith(("SLURM_JOB", "SLURM_STEP", "SLURM_ARRAY", "PBS_", "LSB_"))
]:
    del os.environ[variable]


@pytest.fixture
def lab(tmp_path):
    lab = Lab(tmp_path)
    yield lab
    lab.close()


@pytest.fixture
def receiver():
    with Receiver() as receiver:
        yield receiver


@pytest.fixture(autouse=True)
def _forget_the_log(monkeypatch):
    """A test that sets up the tool's log must not leave it writing to that test's folder."""
    logger = logging.getLogger("sidecar")
    monkeypatch.setattr(logger, "handlers", [])
    monkeypatch.setattr(sys, "excepthook", sys.excepthook)
    monkeypatch.setattr(threading, "excepthook", threading.excepthook)
    yield
    logger.setLevel(logging.NOTSET)
