"""Two NCCL ranks on one card, which NCCL takes for two hosts. That tests results and faults, not speed."""

import pytest
import torch

from instep.engine.parallel.strategy import STRATEGIES
from tests.agreement import assert_same_run
from tests.gpu import checks, several_ranks
from tests.gpu.several_ranks import ON_ONE_CARD
from tests.ranks import Pool, RankFailure
from tests.tiny import read_metrics

pytestmark = [pytest.mark.gpu, pytest.mark.skipif(not torch.cuda.device_count(), reason="there is no GPU")]


@pytest.fixture
def pair(ranks):
    pool = ranks(2, "cuda", ON_ONE_CARD)
    try:
        several_ranks.the_backend_adds_up(pool, "nccl")
    except RankFailure as failure:
        if "Duplicate GPU" not in str(failure):
            raise
        pytest.skip("this NCCL refuses two ranks on one card")
    return pool


def test_doctor_passes(pair):
    pair.run(checks.doctor_passes)


@pytest.mark.parametrize("offload", [False, True])
@pytest.mark.parametrize("strategy", STRATEGIES)
def test_every_strategy_agrees_with_the_cpu(pair, strategy, offload, settings, on_cpu, tmp_path):
    settings = settings | {"strategy": strategy, "offload": offload}
    assert_same_run(pair.run(checks.train, settings, tmp_path / "run")[0], read_metrics(on_cpu))


@pytest.mark.parametrize("strategy", STRATEGIES)
def test_one_rank_runs_out_of_memory_in_backward(pair, strategy):
    several_ranks.one_rank_runs_out_of_memory_in_backward(pair, strategy)


@pytest.mark.parametrize("strategy", STRATEGIES)
def test_a_rank_killed_inside_a_collective_is_named(pair, strategy):
    with Pool(2, "cuda", ON_ONE_CARD) as doomed:
        several_ranks.a_rank_killed_inside_a_collective_is_named(doomed, strategy)
