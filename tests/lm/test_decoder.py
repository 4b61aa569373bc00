"""The decoder's batch: replies that join, leave and go on, the pages that they hold, and steps replayed as graphs."""

import sys
from dataclasses import replace

import pytest
import torch

import instep
from instep.devices.cuda.decoding import CudaDecoding
from instep.devices.ops import paged_attention
from instep.devices.ops.decoding import Decoding
from instep.devices.ops.layers import LayerKernels
from instep.devices.ops.paged_attention import PAGE, PagedLayer
from instep.lm.model import make_language_model
from instep.lm.sampling import Request, Sampling, make_sampler
from instep.lm.sampling.decoding import CachedDecoder
from instep.lm.sampling.hf_generate import GenerateDecoder
from instep.lm.sampling.state import BatchLimits, initial_states
from instep.testing.sim.hardware import ALL_LIMITS, simulate
from tests.devices.graph_standin import standing_in_for_graphs
from tests.devices.paged import check_layer
from tests.hearing import notices
from tests.lm.sampled import WARM, count_forward_passes, ids_of, prompts, requests, sampler_for
from tests.tiny import tiny_model

ROOMY = BatchLimits(16, 512, sys.maxsize)
SETTINGS = (
    Sampling(0, max_new_tokens=20),
    Sampling(0.7, top_p=0.6, max_new_tokens=30, stop_ids=range(9)),
    Sampling(1.2, top_k=4, repetition_penalty=1.5, max_new_tokens=40),
    Sampling(1, top_k=30, top_p=0.9, max_new_tokens=25),
    Sampling(0, repetition_penalty=2, max_new_tokens=35),
)


@pytest.fixture
def world():
    with instep.start("cpu") as world:
        yield world


class Rig:
    """A tiny model's decoder, with the sizes of its forward passes and the pages in use after each."""

    def __init__(self, world, architecture="llama"):
        policy = make_language_model(tiny_model(architecture), None, world)
        self.model, self.decoder = policy.model, CachedDecoder(policy.model, world, policy.forward)
        self.cache, self.sizes, self.pages = self.decoder._cache, count_forward_passes(self.model), []

    def batch(self, limits=ROOMY):
        self.sizes.clear()
        self.pages.clear()
        return self.decoder.batch(limits, gathered=True, after_pass=lambda: self.pages.append(self.cache.used - 1))

    def run(self, states, limits=ROOMY):
        with self.batch(limits) as batch:
            batch.add(states)
            assert sorted(map(id, finish(batch))) == sorted(map(id, states)) and self.cache.used == 1
        return [state.ids for state in states]


def finish(batch):
    done = []
    while batch:
        done += batch.step()
    return done


def mixed_states():
    asked = requests(counts=(1, 2, 2, 1, 1))
    return [state for pair in zip(asked, SETTINGS, strict=True) for state in initial_states([pair[0]], pair[1])]


@pytest.fixture(scope="module")
def alone():
    with instep.start("cpu") as world, torch.no_grad():
        rig = Rig(world)
        return [rig.run([state])[0] for state in mixed_states()]


@pytest.fixture(autouse=True)
def no_gradients():
    with torch.no_grad():
        yield


@pytest.mark.parametrize("cached", [True, False])
def test_replies_with_their_own_settings_join_and_leave_a_running_batch(world, alone, cached):
    rig, states, heard = Rig(world), mixed_states(), []
    if not cached:
        rig.decoder = GenerateDecoder(rig.model, world, batched=True)
    states[4].on_token = heard.append
    with rig.batch() as batch:
        for first in (3, 0):
            batch.add(states[first:] if first else states[:3])
            batch.step(), batch.step()
            assert heard == states[4].ids != []
        kept = len(states[3].ids), len(states[4].ids)
        for state in states[3:5]:
            batch.abort(state)
        batch.add(waiting := mixed_states()[:1])
        batch.abort(waiting[0])
        finish(batch)
        assert rig.cache.used == 1 and not waiting[0].ids
    assert max(kept) < 40 or not cached  # a step of `generate` finishes its replies
    assert [state.ids for state in states] == [*alone[:3], alone[3][: kept[0]], alone[4][: kept[1]], *alone[5:]]


def test_a_group_shares_its_prompts_pages_and_a_finished_reply_frees_its_own(world):
    rig, (system, first, second) = Rig(world), prompts(2 * PAGE, PAGE + 3, 3)
    asked = [Request(system + first, 4, max_new_tokens=3), Request(system + second, 2, max_new_tokens=6)]
    rig.run(initial_states(asked, Sampling()))
    assert rig.pages == [2 + 1 + 6, 9, 2 + 2, 4, 4, 0] and rig.sizes == [3 * PAGE + 6, 6, 6, 2, 2, 2]
    assert rig.cache.size == 0 and not any(layer.keys.untyped_storage().nbytes() for layer in rig.cache.layers)


@pytest.mark.parametrize("pages", [1000, 17], ids=["the batch is nearly full", "and so is the KV cache"])
def test_the_last_reply_of_a_full_batch_decodes_with_the_others_in_a_pool_that_grew_once(world, pages, monkeypatch):
    rig, sizes = Rig(world), []
    grow = rig.cache.grow
    monkeypatch.setattr(rig.cache, "grow", lambda size: sizes.append(size) or grow(size))
    states = initial_states([Request(prompt) for prompt in prompts(*[5] * 16)], Sampling(max_new_tokens=4))
    rig.run(states, BatchLimits(16, 25, pages * PAGE))
    assert rig.sizes == [25, 25, 25, 5, 16, 16, 16] and sizes == [17, 0]


def test_admission_goes_by_pages_in_use_and_not_by_the_limit_on_length(world):
    rig = Rig(world)
    states = initial_states([Request([5, 6, 7], 8)], Sampling(max_new_tokens=400, stop_ids=range(40)))
    rig.run(states, replace(ROOMY, cache_tokens=800))
    assert rig.sizes[:2] == [3, sum(len(state.ids) > 1 for state in states)]


@pytest.mark.parametrize(("architecture", "pages"), [("llama", 22), ("gemma2", 22), ("phi3", 22), ("llama", 1)])
def test_replies_that_run_out_of_pages_are_recomputed_with_the_same_tokens(world, architecture, pages):
    def states():
        settings = Sampling(repetition_penalty=1.3, max_new_tokens=110 if pages > 1 else 20)
        return initial_states(requests((18, 4), (2, 1)), settings)

    rig = Rig(world, architecture)
    expected, roomy = rig.run(states()), sum(rig.sizes)
    assert rig.run(states(), replace(ROOMY, cache_tokens=pages * PAGE)) == expected
    assert sum(rig.sizes) > roomy and max(rig.pages) < max(pages, 4)


@pytest.mark.parametrize(("edit", "room", "computed"), [(None, 99, 9), (20, 99, 41), (None, 7, 57)])
def test_a_next_turn_computes_only_what_the_kept_pages_lack(world, edit, room, computed):
    """The second template rewrites the history. In the third case another reply needs the pages."""
    rig, (prompt, result, other) = Rig(world, "gemma2"), prompts(30, 7, 70)
    with rig.batch(BatchLimits(4, 512, room * PAGE)) as batch:
        [first] = initial_states([Request(prompt)], Sampling(max_new_tokens=20))
        first.keeps_cache = True
        for states in ([first], initial_states([Request(other)], Sampling(max_new_tokens=2))):
            batch.add(states)
            finish(batch)
        history = [token + (place == edit) for place, token in enumerate(first.tokens())] + result
        second, fresh = (initial_states([Request(history)], Sampling(max_new_tokens=9))[0] for _ in range(2))
        second.previous = first
        rig.sizes.clear()
        batch.add([second])
        finish(batch)
        assert sum(rig.sizes) == computed + 8 and rig.cache.used == 1
    assert [second.ids] == rig.run([fresh]) and second.log_probs == pytest.approx(fresh.log_probs, abs=2e-5)


@pytest.mark.parametrize("limits", [None, ALL_LIMITS])
def test_tokens_that_are_read_late_are_the_same(ranks, alone, limits):
    def body(world):
        with simulate(limits) as device, torch.no_grad():
            rig = Rig(world)
            found = [rig.run(mixed_states(), replace(ROOMY, cache_tokens=PAGE * pages)) for pages in (99, 16)]
            before = device.used
            rig.run(mixed_states()[:1])
            return found, device.used - before

    assert ranks(1, "sim").run(body) == [([alone] * 2, 0)]


@pytest.mark.parametrize(
    "options", [{}, {"window": 20, "soft_cap": 1.5}, {"sinks": True, "soft_cap": 9.0}, {"sinks": True, "window": 17}]
)
def test_portable_attention_is_that_of_separate_rows(monkeypatch, options):
    monkeypatch.setattr(paged_attention, "_TOKENS_FOR_A_CALL", 64)
    table = check_layer(Decoding().cache_layer, torch.float32, "cpu", (2, 3, 8, 12), 3e-5, **options)
    pages = [len(pages) for _, pages, _ in table.blocks(options.get("window"), torch.float32)]
    assert pages == {None: [10, 15, 2], 20: [3, 15, 2], 17: [2, 10, 2]}[options.get("window")]


class Graphed(CudaDecoding):
    """CUDA's decoding without Triton. A recording sees only torch's operators."""

    cache_layer, draw = Decoding.cache_layer, Decoding.draw


@pytest.fixture
def graphs(world, monkeypatch):
    monkeypatch.setattr(world.accelerator, "decoding", Graphed)
    monkeypatch.setattr(world.accelerator, "layer_kernels", LayerKernels)
    with standing_in_for_graphs() as captured:
        yield captured


def test_graphs_follow_a_growing_cache_and_a_shrinking_batch(world, alone, graphs):
    rig = Rig(world)
    assert rig.run(mixed_states(), replace(ROOMY, batch_size=3)) == alone
    assert rig.run(mixed_states()) == alone
    assert len(rig.sizes) < 15 < sum(graph.replays for graph in graphs)


def test_capturing_a_graph_does_not_advance_recurrent_states(world, graphs, monkeypatch):
    with notices() as said:
        replies = ids_of(sampler_for(world, "qwen3_5").sample(requests(), WARM))
    assert not said and sum(graph.replays for graph in graphs) > 5
    monkeypatch.setattr(world.accelerator, "decoding", Decoding)
    assert replies == ids_of(sampler_for(world, "qwen3_5").sample(requests(), WARM))


def test_graphs_are_kept_between_rollouts_until_the_weights_move(world, graphs, monkeypatch):
    """Like Triton's, this layer stays where a recording finds it."""

    def resize(layer, pages):
        if not layer.keys.shape[1]:
            grow(layer, 64)

    grow = PagedLayer.resize
    monkeypatch.setattr(PagedLayer, "resize", resize)
    policy = make_language_model(tiny_model("mistral"), None, world)
    policy.model.config.sliding_window = 30  # the probe's graph has a shorter one
    with notices() as said:
        sampler = make_sampler(policy)
    assert len(graphs) == 1 and not said

    def sample():
        before = len(graphs)
        replies = ids_of(sampler.sample(requests(), WARM))
        with monkeypatch.context() as patch:
            patch.setattr(world.accelerator, "decoding", Decoding)
            assert replies == ids_of(make_sampler(policy).sample(requests(), WARM))
        return len(graphs) - before

    assert sample() > 0
    sample()
    assert sample() == 0
    policy.model.load_state_dict(tiny_model("mistral", seed=1).state_dict())
    assert sample() == 0
    for parameter in policy.model.parameters():
        parameter.data = parameter.data * 1.5
    assert sample() > 0


@pytest.mark.parametrize(("fault", "words"), [("wait", "a wait for the device"), ("wrong", "a replay is")])
def test_a_step_that_cannot_be_replayed_runs_plainly_and_says_so(world, graphs, fault, words):
    policy, calls = make_language_model(tiny_model(), None, world), []

    def disturb(_, inputs, output):
        calls.append(float(output.sum()) if fault == "wait" else None)
        return output * 2 if graphs and graphs[-1].capturing else output

    policy.model.model.norm.register_forward_hook(disturb)
    with notices() as said:
        replies = ids_of(make_sampler(policy).sample(requests(), WARM))
    assert len(said) == 1 and "can't be replayed as a graph" in said[0] and words in said[0]
    assert replies == ids_of(sampler_for(world).sample(requests(), WARM))
