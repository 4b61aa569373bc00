import pytest

from tests.rl.kit import RlRuns


@pytest.fixture
def ppo(tmp_path, ranks):
    return RlRuns(tmp_path, ranks, "ppo")


@pytest.fixture
def grpo(tmp_path, ranks):
    return RlRuns(tmp_path, ranks, "grpo")


@pytest.fixture(params=["ppo", "grpo"])
def runs(request, tmp_path, ranks):
    return RlRuns(tmp_path, ranks, request.param)
