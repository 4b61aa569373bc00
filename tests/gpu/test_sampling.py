"""Sampling on a GPU, where decode steps are replayed as CUDA graphs."""

import pytest
import torch

import instep
from instep.lm.model import make_language_model
from instep.lm.sampling import Sampling, make_sampler
from tests.hearing import notices
from tests.lm.sampled import WARM, assert_log_probs, ids_of, requests, sampler_for
from tests.tiny import ARCHITECTURES, tiny_model

pytestmark = [pytest.mark.gpu, pytest.mark.skipif(not torch.cuda.device_count(), reason="there is no GPU")]


@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_fp32_samples_the_replies_of_the_cpu(ranks, architecture):
    def body(world):
        with notices() as said:
            return ids_of(sampler_for(world, architecture).sample(requests(), WARM)), said

    with instep.start("cpu") as world:
        expected, _ = body(world)
    [(replies, said)] = ranks(1, "cuda").run(body)
    assert replies == expected
    if architecture not in ("phi3", "qwen2_moe", "qwen3_5"):  # these look at values on the host
        assert not said


@pytest.mark.parametrize(("precision", "tolerance"), [("fp32", 1e-4), ("fp16", 0.05), ("bf16", 0.4)])
def test_graphs_follow_a_growing_kv_cache_a_shrinking_batch_and_new_weights(ranks, precision, tolerance):
    def body(world):
        policy = make_language_model(tiny_model(), torch.optim.SGD, world, precision=precision)
        asked, passes = requests((5, 20), (70, 70)), []
        settings = Sampling(max_new_tokens=200, stop_ids=range(3))
        with notices() as said:
            sampler = make_sampler(policy)
            policy.model.register_forward_pre_hook(lambda *_: passes.append(1))
            assert_log_probs(tiny_model(), asked, sampler.sample(asked, settings), 1, tolerance)
            assert len(passes) < 30 and not said
            policy.model.load_state_dict(tiny_model(seed=1).state_dict())
            assert_log_probs(tiny_model(seed=1), asked, sampler.sample(asked, settings), 1, tolerance)

        reserved = []
        for _ in range(6):
            sampler.sample(asked, settings)
            reserved.append(torch.cuda.memory_reserved())
        assert reserved[-1] == reserved[2]
        passes.clear()
        sampler.sample(asked, settings)
        assert len(passes) == 1  # the prefill: the graphs are those of earlier rollouts

    ranks(1, "cuda").run(body)
