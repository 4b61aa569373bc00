"""The sampler gives a model's own replies, whatever the batch, the processes, the device and the memory."""

from collections import Counter
from dataclasses import replace

import numpy as np
import pytest
import torch
import transformers

import instep
from instep.data.tokenized.sequence import TokenSequence
from instep.engine.parallel.fsdp import weights as fsdp
from instep.engine.report import NonFiniteError, WorkDroppedError
from instep.lm.building import Lora, ModelSpec, build_model
from instep.lm.memory.layout import Layout
from instep.lm.model import make_language_model
from instep.lm.sampling import Request, Sampling, kv_cache, make_sampler
from instep.lm.sampling.next_token import TokenSampler
from instep.lm.sampling.state import initial_states
from instep.model_source import find_model
from instep.testing.faults import Fault, inject
from instep.testing.sim.hardware import ALL_LIMITS, simulate
from instep.training.signals import stop_requests
from tests.hearing import notices
from tests.lm.sampled import WARM, assert_log_probs, count_forward_passes, ids_of, prompts, requests, sampler_for
from tests.tiny import ARCHITECTURES, VOCABULARY, save_tiny_model, tiny_model


@pytest.fixture
def world():
    with instep.start("cpu") as world:
        yield world


@pytest.fixture(scope="module")
def alone():
    with instep.start("cpu") as world:
        return {name: ids_of(sampler_for(world, name).sample(requests(), WARM)) for name in ("llama", "qwen3_5")}


def generated(model, prompt, tokens):
    settings = transformers.GenerationConfig(max_new_tokens=tokens, pad_token_id=0, eos_token_id=[VOCABULARY])
    return model.generate(torch.tensor([prompt]), settings)[0, len(prompt) :].tolist()


@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_greedy_replies_to_unequal_prompts_are_transformers_own(world, architecture):
    with notices() as said:
        sampler = sampler_for(world, architecture)
    assert not any("samples" in text for text in said)
    asked, plain = requests(), tiny_model(architecture)
    expected = [[generated(plain, request.prompt_ids, 10)] * request.count for request in asked]
    assert ids_of(sampler.sample(asked, Sampling(temperature=0, max_new_tokens=10))) == expected
    short = requests((3, 17, 9), (1, 2, 2))
    assert_log_probs(plain, short, sampler.sample(short, WARM), WARM.temperature)


@pytest.mark.parametrize(("architecture", "rotated"), [("gemma2", True), ("qwen3", True), ("ernie", False)])
def test_heads_large_enough_for_the_compiled_kernels_give_the_same(world, monkeypatch, architecture, rotated):
    """Ernie's rotary embedding pairs neighbouring elements, so it must keep its own."""
    config = ARCHITECTURES.get(architecture, ARCHITECTURES["llama"])()
    if architecture == "ernie":
        config = transformers.Ernie4_5Config(**{k: v for k, v in config.to_dict().items() if k != "model_type"})
    config.head_dim = 32
    kernels, head_sizes = world.accelerator.layer_kernels(), set()
    rotate = type(kernels).rotate
    monkeypatch.setattr(type(kernels), "rotate", lambda *args: head_sizes.add(args[1].shape[-1]) or rotate(*args))
    with notices() as said:
        groups = sampler_for(world, config=config).sample(requests(), WARM)
    assert not said and (32 in head_sizes) == (rotated and kernels.fuses)
    config._attn_implementation = "eager"
    assert_log_probs(tiny_model(config=config), requests(), groups, WARM.temperature, tolerance=1e-4)


def test_a_reply_ends_with_its_stop_token_or_at_its_own_limit(world):
    asked = [replace(request, max_new_tokens=2 + n) for n, request in enumerate(requests())]
    replies = [
        (r, reply) for r, group in zip(asked, sampler_for(world).sample(asked, WARM), strict=True) for reply in group
    ]
    assert {reply.ended for _, reply in replies} == {True, False}
    for request, reply in replies:
        assert [token in WARM.stop_ids for token in reply.ids] == [False] * (len(reply.ids) - 1) + [reply.ended]
        assert len(reply.ids) <= request.max_new_tokens and (reply.ended or len(reply.ids) == request.max_new_tokens)


def test_the_kv_cache_grows_with_a_long_reply(world):
    asked = requests((5, 20), (2, 1))
    groups = sampler_for(world).sample(asked, Sampling(max_new_tokens=170))
    assert_log_probs(tiny_model(), asked, groups, 1)


def test_few_slots_are_refilled_and_each_prompt_is_computed_once(world, alone, monkeypatch):
    monkeypatch.setattr(world.accelerator, "fastest_micro_tokens", 16)
    policy = make_language_model(tiny_model(), None, world)
    sampler = make_sampler(policy)
    sizes = count_forward_passes(policy.model)
    assert ids_of(sampler.sample(requests(), WARM)) == alone["llama"]
    later_tokens = sum(len(ids) - 1 for group in alone["llama"] for ids in group)
    assert sum(sizes) == sum(len(request.prompt_ids) for request in requests()) + later_tokens

    # Short replies take turns beside a long one, and add no forward pass but their prefill.
    sizes.clear()
    uneven = [Request(ids, max_new_tokens=3 if n else 12) for n, ids in enumerate(prompts(*[5] * 10))]
    sampler.sample(uneven, Sampling())
    assert len([size for size in sizes if size < 5]) == 11


def test_the_key_alone_decides_a_reply(world, alone):
    sampler, asked = sampler_for(world), requests()
    assert ids_of(sampler.sample(asked[3:0:-1], WARM)) == alone["llama"][3:0:-1]
    assert len({tuple(ids) for ids in alone["llama"][3]}) == 4
    assert ids_of(sampler.sample([replace(asked[3], key=("other",))], WARM)) != alone["llama"][3:4]
    assert sampler.sample([], WARM) == []


@pytest.mark.parametrize(("processes", "device"), [(2, "cpu"), (3, "cpu"), (2, "sim")])
def test_any_processes_and_device_sample_the_same_replies(ranks, alone, processes, device):
    def body(world):
        samplers = {name: sampler_for(world, name) for name in ("llama", "qwen3_5")}
        single = ids_of(samplers["llama"].sample(requests()[:1], WARM))  # which leaves a rank without a reply
        return {name: ids_of(sampler.sample(requests(), WARM)) for name, sampler in samplers.items()}, single

    assert ranks(processes, device).run(body) == [(alone, alone["llama"][:1])] * processes


@pytest.mark.parametrize("room_for_whole", [True, False])
def test_sharded_weights_sample_the_same_replies_also_after_memory_ran_out(ranks, alone, room_for_whole):
    def body(world):
        policy = make_language_model(tiny_model(), torch.optim.SGD, world, layout=Layout("shard"))
        with pytest.MonkeyPatch.context() as patch, notices() as said:
            if not room_for_whole:
                patch.setattr(fsdp, "_MEMORY_FRACTION_FOR_GATHERING", 0)
            sampler = make_sampler(policy)
            first = ids_of(sampler.sample(requests(), WARM))
            hybrid = sampler_for(world, "qwen3_5", layout=Layout("shard")).sample(requests()[:2], WARM)
            assert ids_of(hybrid) == alone["qwen3_5"][:2]
            if world.rank == 1:
                fail_above(patch, world, batch_size=1)
            return first, ids_of(sampler.sample(requests(), WARM)), said

    for first, second, said in ranks(3).run(body):
        assert first == second == alone["llama"]
        assert any("Rank 1 ran out of memory while sampling" in text for text in said)


def fail_above(patch, world, *, batch_size):
    """Memory runs out in the middle of any larger decode step, once the replies are under way."""
    attend, calls = kv_cache.DecodeAttention.__call__, Counter()

    def failing(self, query, *args, **options):
        calls["all"] += 1
        if calls["all"] > 3 and query.shape[2] > batch_size:
            raise world.accelerator.out_of_memory_error()
        return attend(self, query, *args, **options)

    patch.setattr(kv_cache.DecodeAttention, "__call__", failing)


def test_after_running_out_of_memory_replies_go_on_where_they_were(world, alone, monkeypatch):
    policy = make_language_model(tiny_model(), None, world)
    sampler, heard = make_sampler(policy), []
    fail_above(monkeypatch, world, batch_size=2)
    with notices() as said:
        assert ids_of(sampler.sample(requests(), WARM, heard.append)) == alone["llama"]
    assert len(heard) == sum(len(ids) for group in alone["llama"] for ids in group)
    assert policy.engine.retries == len(said) == 2 and "goes on with 2 replies at a time" in said[-1]

    fail_above(monkeypatch, world, batch_size=0)
    with pytest.raises(instep.InputError, match="Sampling a single reply of up to 57 tokens"):
        sampler.sample(requests(), WARM)


def test_injected_faults_and_stop_requests_reach_into_a_rollout(world, alone):
    sampler, heard = sampler_for(world), []
    with inject(world, Fault("oom", phase="map", times=3)) as struck:
        assert ids_of(sampler.sample(requests(), WARM)) == alone["llama"] and struck.total() == 3
    with stop_requests(world.hooks) as stop, pytest.raises(WorkDroppedError):
        sampler.sample(requests()[1:2], WARM, lambda token: (heard.append(token), setattr(stop, "made", True)))
    assert len(heard) == 3


def test_sampling_leaves_a_model_as_it_was_and_able_to_train(world):
    """Phi-3 replaces its RoPE buffer in each forward pass."""
    policy, fresh = (make_language_model(tiny_model("phi3"), torch.optim.SGD, world) for _ in range(2))
    make_sampler(policy).sample(requests(), WARM)
    rows = [TokenSequence(np.array(ids), (np.arange(len(ids)) > 0).astype(np.float32)) for ids in prompts(9, 50)]
    first, second = (p.engine.step(rows, p.forward.loss, load=p.forward.load) for p in (policy, fresh))
    assert first == second and not any(buffer.is_inference() for buffer in policy.model.buffers())


def test_with_fixed_shapes_there_are_few_and_the_host_seldom_waits(ranks, alone):
    def body(world):
        with simulate(ALL_LIMITS) as device:
            policy = make_language_model(tiny_model(), None, world)
            sampler = make_sampler(policy)
            hybrid = ids_of(sampler_for(world, "qwen3_5").sample(requests(), WARM))
            device.shapes.clear()
            device.synchronizations.clear()
            sizes = count_forward_passes(policy.model)
            replies = ids_of(sampler.sample(requests(), WARM))
            sampler.sample(requests((7, 21, 30, 12, 41), (2, 2, 3, 1, 2)), WARM)
            waits = sum(
                count for place, count in device.synchronizations.items() if "/lm/" in place or "/ops/" in place
            )
            return replies, hybrid, {name: len(shapes) for name, shapes in device.shapes.items()}, waits, len(sizes)

    [(replies, hybrid, shapes, waits, passes)] = ranks(1, "sim").run(body)
    assert (replies, hybrid) == (alone["llama"], alone["qwen3_5"])
    assert shapes["silu"] == 2 and max(shapes.values()) < passes
    assert 0 < waits <= passes / 5


def test_the_kv_cache_is_sized_by_the_memory_that_is_free(ranks):
    def body(world):
        sampler, asked = sampler_for(world), requests([6] * 4, [16] * 4)
        settings = Sampling(max_new_tokens=250, stop_ids=range(130))
        expected = ids_of(sampler.sample(asked, settings))
        with simulate(free=1_000_000) as device, notices() as said:
            assert ids_of(sampler.sample(asked, settings)) == expected and not said
            return device.peak - device.used

    assert ranks(1, "sim").run(body)[0] > 300_000


def test_a_model_that_the_kv_cache_gets_wrong_falls_back_and_says_so(world, alone, monkeypatch):
    policy = make_language_model(tiny_model("mistral"), None, world)
    policy.model.config.sliding_window = 100  # longer than the probe, which must shorten it to see the fault
    attend = kv_cache.DecodeAttention.__call__
    monkeypatch.setattr(kv_cache.DecodeAttention, "__call__", lambda *a, window, **k: attend(*a, window=None, **k))
    with notices() as said:
        sampler = make_sampler(policy)
    assert len(said) == 1 and "through its own KV cache, which is slower: the faster way changed" in said[0]
    policy.model.config.sliding_window = 6
    assert_log_probs(tiny_model("mistral"), requests(), sampler.sample(requests(), WARM), WARM.temperature)
    assert policy.model.config._attn_implementation == "instep_packed"


def test_a_model_that_padding_disturbs_samples_one_reply_at_a_time(world, alone, monkeypatch):
    monkeypatch.setattr("instep.lm.recurrent.patch._FUNCTIONS", {})  # a hybrid of an unknown kind
    policy = make_language_model(tiny_model("qwen3_5"), None, world)
    policy.model.register_forward_pre_hook(lambda _, a, k: (a, k | {"attention_mask": None}), with_kwargs=True)
    with notices() as said:
        sampler = make_sampler(policy)
    assert "one reply at a time" in said[-1]
    assert ids_of(sampler.sample(requests()[:2], WARM)) == alone["qwen3_5"][:2]


@pytest.mark.parametrize("quantize", [None, "nf4"])
def test_replies_come_from_the_adapters_as_they_are_now(world, tmp_path, quantize):
    if quantize:
        pytest.importorskip("bitsandbytes")
    source = find_model(save_tiny_model(tmp_path))
    model = build_model(ModelSpec(source, lora=Lora(4, 8), quantize=quantize, trained_tokens=tuple(range(4, 60))))
    policy = make_language_model(model, torch.optim.SGD, world)
    with notices() as said:
        sampler = make_sampler(policy)
    before = sampler.sample(requests(), WARM)
    for parameter in policy.engine.parameters().values():
        parameter.data.normal_(0, 0.2)
    after = sampler.sample(requests(), WARM)
    assert ids_of(after) != ids_of(before) and not said
    model.set_attn_implementation("eager")
    assert_log_probs(model, requests(), after, WARM.temperature, tolerance=1e-4)


def test_half_precision_stays_on_the_fast_path_and_near_fp32(world):
    with notices() as said:
        groups = sampler_for(world, precision="bf16").sample(requests(), WARM)
    assert not said
    assert_log_probs(tiny_model(), requests(), groups, WARM.temperature, tolerance=0.3)


def chosen(world, logits, settings, count, said=(), times=1):
    states = initial_states([Request([1], count)], settings)
    for state in states:
        state.ids += said
    tokens = TokenSampler(world, world.accelerator.decoding())
    slots = tokens.join(states)
    for _ in range(times):
        tokens.draw(slots, logits.expand(count, -1))
    tokens.read(everything=True)
    return states


@pytest.mark.parametrize(
    ("settings", "kept"),
    [
        (Sampling(), 8),
        (Sampling(0.5), 8),
        (Sampling(top_k=3), 3),
        (Sampling(top_p=0.7), 4),
        (Sampling(top_p=0.1), 1),
        (Sampling(top_p=0.7, top_k=4), 3),
    ],
)
def test_sampled_frequencies_fit_the_distribution(world, settings, kept):
    """The tokens lie in the same block, in neighbouring ones, and in the last, which is not full."""
    tokens, count = [4100, 0, 63, 64, 65, 4095, 2000, 4129], 3000
    probabilities = np.array([0.3, 0.2, 0.15, 0.12, 0.1, 0.06, 0.04, 0.03])
    logits = torch.full((4130,), -1e4)
    logits[tokens] = torch.tensor(np.log(probabilities) + 3, dtype=torch.float32)
    states = chosen(world, logits, settings, count)
    counts = Counter(state.ids[0] for state in states)
    assert counts.keys() == set(tokens[:kept])
    tempered = probabilities ** (1 / settings.temperature)
    expected = count * tempered[:kept] / tempered[:kept].sum()
    # Chi-squared with 7 degrees of freedom passes 24.3 once in a thousand times.
    assert ((np.array([counts[token] for token in tokens[:kept]]) - expected) ** 2 / expected).sum() < 24.3
    assert states[0].log_probs[0] == pytest.approx(
        np.log(tempered / tempered.sum())[tokens.index(states[0].ids[0])], abs=1e-5
    )


def test_successive_tokens_are_independent(world):
    states = chosen(world, torch.zeros(4), Sampling(), 3200, times=2)
    pairs = np.array(list(Counter(tuple(state.ids) for state in states).values()))
    assert len(pairs) == 16 and ((pairs - 200) ** 2 / 200).sum() < 37.7  # 15 degrees of freedom


def test_rounding_in_the_logits_hardly_ever_changes_a_token(world):
    """With one uniform number along the cumulative distribution, about one of these tokens in twenty would change."""
    logits, noise = torch.randn(2, 49152, generator=torch.Generator().manual_seed(0))
    first, second = (
        [state.ids for state in chosen(world, each, Sampling(), 300)] for each in (logits, logits + noise / 3000)
    )
    assert first == second


def test_the_penalty_acts_on_the_reply_and_leaves_its_log_probabilities(world):
    logits = torch.tensor([1.9, 2.0, 1.0])
    assert chosen(world, logits, Sampling(0, repetition_penalty=1.1), 1)[0].ids == [1]
    [state] = chosen(world, logits, Sampling(0, repetition_penalty=1.1), 1, said=[1, 1])
    assert state.ids[-1] == 0 and state.log_probs == pytest.approx([float(logits.log_softmax(0)[0])])
    assert chosen(world, logits - 3, Sampling(0, repetition_penalty=1.2), 1, said=[1])[0].ids[-1] == 0


@pytest.mark.parametrize("settings", [Sampling(0), Sampling(top_p=0.9, top_k=5)])
def test_logits_that_are_not_finite_are_refused(world, settings):
    with pytest.raises(NonFiniteError, match="logits are not finite"):
        chosen(world, torch.tensor([0.0] * 99 + [float("nan")]), settings, 2)


@pytest.mark.parametrize(
    ("asked", "settings", "words"),
    [
        (Request([]), Sampling(), "an empty prompt"),
        (Request([1], max_new_tokens=0), Sampling(), "no room for a reply"),
        (Request([1]), Sampling(temperature=float("nan")), "temperature of nan"),
        (Request([1]), Sampling(top_p=0), "top_p of 0"),
    ],
)
def test_bad_requests_are_refused(asked, settings, words):
    with pytest.raises(instep.InputError, match=words):
        initial_states([asked], settings)
