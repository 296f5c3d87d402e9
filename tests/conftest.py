import gc
import os

os.environ.setdefault("OMP_NUM_THREADS", "1")  # Tests run side by side, a core each.

import hypothesis
import pytest
from real_relay import require_relay

import support

hypothesis.settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, max_examples=50
)
hypothesis.settings.load_profile("seeded")


@pytest.hookimpl(wrapper=True)
def pytest_collection():
    """What the tests import stays to the end, and searching it for garbage takes seconds."""
    gc.disable()
    try:
        return (yield)
    finally:
        gc.freeze()
        gc.enable()


@pytest.fixture(scope="session", autouse=True)
def _private_cache(tmp_path_factory):
    """Tests neither read nor fill the user's cache and data."""
    os.environ["RELAY_GYM_CACHE"] = str(tmp_path_factory.mktemp("cache"))
    os.environ["RELAY_GYM_TPUGRAPHS"] = str(tmp_path_factory.mktemp("tpugraphs"))
    os.environ.pop("RELAY_GYM_PLUGINS", None)
    os.environ.pop("RELAY_GYM_RELAX_PYTHON", None)
    support.USUAL_VARIABLES.update(support.our_variables())


@pytest.fixture(params=["relax", pytest.param("relay", marks=pytest.mark.slow)])
def backend(request):
    """The name of each back end. Real Relay takes about a second for every build."""
    if request.param == "relay":
        require_relay()
    return request.param
