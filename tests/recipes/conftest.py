import pytest

from tests.recipes.runs import Runs


@pytest.fixture
def runs(tmp_path, ranks):
    return Runs(tmp_path, ranks)
