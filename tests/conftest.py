import os

import pytest
from hypothesis import settings

from tests.ranks import Pools

# Tiny models gain nothing from threads, and on a busy machine threads that wait for each other lose a great deal.
os.environ.setdefault("OMP_NUM_THREADS", "1")

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")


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
