"""A test that takes `backend` runs twice: here, simulated, and on four gloo processes, where "auto" is distributed.

One that takes `gloo` runs on those processes only. Their other arguments must be picklable.
"""

import os

import hypothesis
import pytest
import torch

from tests.pool import Pool

hypothesis.settings.register_profile(
    "hp",
    max_examples=int(os.environ.get("HP_EXAMPLES", 45)),
    deadline=None,
    derandomize=True,
    database=None,
    suppress_health_check=list(hypothesis.HealthCheck),
)
hypothesis.settings.load_profile("hp")
os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"  # trl reports each trainer that is made
torch.set_num_threads(1)
POOL = Pool()
ON_RANKS = pytest.param("gloo", marks=pytest.mark.xdist_group("gloo"))


def seed():
    torch.manual_seed(0)


def pytest_generate_tests(metafunc):
    if "backend" in metafunc.fixturenames:
        metafunc.parametrize("backend", ["simulated", ON_RANKS])
    if "gloo" in metafunc.fixturenames:
        metafunc.parametrize("gloo", [ON_RANKS])


@pytest.hookimpl(tryfirst=True)
def pytest_pyfunc_call(pyfuncitem):
    seed()
    arguments = {name: pyfuncitem.funcargs[name] for name in pyfuncitem._fixtureinfo.argnames}
    if "gloo" in arguments or arguments.get("backend") == "gloo":
        POOL.run(str(pyfuncitem.path), pyfuncitem.originalname, arguments)
        return True


def pytest_sessionfinish():
    POOL.stop()
