import pytest

from tests.distributed.worlds import TRANSPORTS, pool_for


@pytest.fixture(params=TRANSPORTS)
def transport(request):
    return request.param


@pytest.fixture(scope="module", params=[*TRANSPORTS, "sim"])
def kind(request):
    """Module-scoped, so that the tests of one kind run together and share its processes."""
    return request.param


@pytest.fixture
def three(ranks, kind):
    return pool_for(ranks, 3, kind)
