import os

import pytest
from hypothesis import HealthCheck, settings

from tests.live import Lab
from tests.receivers import Receiver

settings.register_profile(
    "seeded", derandomize=True, max_examples=60, deadline=None, database=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")
# Neither the user's configuration file nor the site's has a say in a test.
os.environ["XDG_CONFIG_HOME"] = os.environ["SIDECAR_SITE_CONFIG"] = os.path.join(os.devnull, "none")


@pytest.fixture
def lab(tmp_path):
    lab = Lab(tmp_path)
    yield lab
    lab.close()


@pytest.fixture
def receiver():
    with Receiver() as receiver:
        yield receiver
