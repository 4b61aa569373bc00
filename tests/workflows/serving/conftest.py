import pytest


@pytest.fixture(scope="session")
def taught(tmp_path_factory):
    from tests.serving import teach  # loads torch, which must see the number of threads first

    return teach(tmp_path_factory.mktemp("taught"))
