import pytest

from tests.rl.kit import RlRuns, scored


@pytest.fixture
def ppo(tmp_path, ranks):
    return RlRuns(tmp_path, ranks, "ppo")


@pytest.fixture
def grpo(tmp_path, ranks):
    return RlRuns(tmp_path, ranks, "grpo")


@pytest.fixture(params=["ppo", "grpo"])
def runs(request, tmp_path, ranks):
    return RlRuns(tmp_path, ranks, request.param)


@pytest.fixture
def score(ranks, tmp_path):
    """Scores groups of replies with the function `f` in some source. Gives the scores, or the refusal."""

    def score(source, replies, size=1, rows=None, **settings):
        (tmp_path / "mine.py").write_text(source)
        return ranks(size).run(scored, {"reward": f"{tmp_path / 'mine.py'}:f"} | settings, replies, rows)[-1][0]

    return score
