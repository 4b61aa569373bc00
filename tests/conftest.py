import os

import pytest
from hypothesis import settings

from tests.ranks import Pools, settle

# Tiny models gain nothing from threads, and on a busy machine threads that wait for each other lose a great deal.
os.environ.setdefault("OMP_NUM_THREADS", "1")
# The ranks are forked from a process whose imports ask for a GPU. Asked in the usual way, no child could then use one.
os.environ["PYTORCH_NVML_BASED_CUDA_CHECK"] = "1"

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")


def pytest_collection_modifyitems(config, items):
    if not os.environ.get("INSTEP_TEST_ALL_LAYOUTS"):
        config.hook.pytest_deselected(items=[item for item in items if item.get_closest_marker("sweep")])
        items[:] = [item for item in items if not item.get_closest_marker("sweep")]


def pytest_collection_finish():
    settle()


@pytest.fixture(scope="session", autouse=True)
def private_cache(tmp_path_factory):
    """Keep the tests, and the processes that they start, out of the user's cache."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("INSTEP_CACHE", str(tmp_path_factory.mktemp("cache")))
        yield


@pytest.fixture(scope="session")
def ranks(private_cache):
    """`ranks(n, device="cpu", env={}).run(function, *args)` calls `function(world, *args)` on n kept processes."""
    pools = Pools()
    yield pools
    pools.close()


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    """The folder of a tiny Llama."""
    from tests.tiny import save_tiny_model  # loads torch, which must see the number of threads above

    return save_tiny_model(tmp_path_factory.mktemp("tiny"))


@pytest.fixture
def cpu_alone(monkeypatch):
    """For commands that run in the test's own process, which should not be tuned."""
    monkeypatch.setattr("instep.devices.cpu.accelerator.Cpu.tune", lambda self: None)
