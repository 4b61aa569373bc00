"""Rows that are divided among ranks, against the plain loop. INSTEP_TEST_ALL_LAYOUTS=1 tries every architecture."""

import os

import pytest
import torch
import transformers

from instep.engine.microbatch.budget import Savings
from instep.errors import InputError
from instep.lm.forward.context_parallel import head_shares
from instep.lm.memory.layout import Layout
from instep.lm.model import make_language_model
from instep.testing.faults import Fault
from tests.agreement import assert_same_step, gradient_error
from tests.hearing import notices
from tests.lm.peaks import LAYERS, estimate_over_peak
from tests.lm.steps import BATCHES, assert_agrees, plain_steps, sequences, trained, tuned_steps
from tests.lm.with_adapters import adapted_model
from tests.tiny import ARCHITECTURES, HYBRIDS, OTHER_ATTENTION, VOCABULARY, gemma4_config, tiny_model


def nine_heads():
    """SmolLM2's heads, which two or four ranks can share neither evenly nor by whole key heads."""
    sizes = {"hidden_size": 36, "intermediate_size": 48, "num_attention_heads": 9, "num_key_value_heads": 3}
    return transformers.LlamaConfig(vocab_size=VOCABULARY, num_hidden_layers=2, **sizes)


CONFIGS = ARCHITECTURES | OTHER_ATTENTION | HYBRIDS | {"gemma4": gemma4_config, "nine_heads": nine_heads}
# Llama has fewer key heads than four ranks, Phi-3's RoPE goes by the last position, and gpt-oss has sinks and windows.
CASES = [("llama", 4, 4), ("nine_heads", 4, 2), ("phi3", 2, 2), ("gpt_oss", 2, 2), ("qwen3_5", 4, 4)]
if IS_SWEEP := bool(os.environ.get("INSTEP_TEST_ALL_LAYOUTS")):
    CASES += [("nine_heads", 4, 4), ("kimi_linear", 2, 2)] + [(name, 3, 3) for name in CONFIGS.keys() - {"kimi_linear"}]


def sgd(parameters):
    return torch.optim.SGD(parameters, lr=0)


def steps_on(pool, make, *faults, micro_tokens=400, **layout):
    return pool.run(lambda world: tuned_steps(world, make, micro_tokens, *faults, **layout))


@pytest.mark.parametrize(("name", "size", "degree"), sorted(CASES))
def test_divided_rows_agree_with_the_plain_loop(ranks, name, size, degree):
    config = CONFIGS[name]()

    def make():
        return tiny_model(config=config)

    results = steps_on(ranks(size), make, context_parallel=degree)
    assert_agrees(results, make)
    assert results[0][1].sharing
    assert gradient_error(results[0][0][0][1], plain_steps(make, shift=1)[0][1]) > 0.1


def test_a_row_with_fewer_tokens_than_there_are_ranks_agrees(ranks):
    batch = sequences(2, (3,))

    def train(world):
        lm = make_language_model(tiny_model(), sgd, world, layout=Layout(context_parallel=4))
        return lm.engine.step(batch, lm.forward.loss, weight=trained, load=lm.forward.load).loss, lm.engine.gradients()

    assert_same_step(ranks(4).run(train)[3], plain_steps(tiny_model, [batch])[0])


def test_every_head_is_attended_with_once_and_with_its_own_keys():
    for heads, key_heads in [(9, 3), (32, 8), (28, 4), (8, 1), (6, 6)]:
        for size in range(1, heads + 1):
            found = []
            for share in head_shares(size, heads, key_heads):
                queries, keys = range(heads)[share.queries], range(key_heads)[share.keys]
                places = share.repeats or [place * len(keys) // len(queries) for place in range(len(queries))]
                assert share.held[0] % share.held[1] == 0
                found += [(query, keys[place]) for query, place in zip(queries, places, strict=True)]
            assert found == [(query, query // (heads // key_heads)) for query in range(heads)]


@pytest.mark.parametrize("strategy", ["replicate", "shard"])
def test_a_rank_that_runs_out_of_memory_is_followed_by_its_group(ranks, strategy):
    """It fails until only it has cause to checkpoint, while the others wait in their group or in the world."""
    faults = [Fault("oom", rank=1, step=1, phase="backward", times=2), Fault("oom", rank=2, step=1, phase="accumulate")]
    results = steps_on(ranks(4), tiny_model, *faults, micro_tokens=100, strategy=strategy, context_parallel=2)
    assert_agrees(results, tiny_model)
    assert [bool(plan.shortfalls) for *_, plan in results[:2]] == [False, True]


@pytest.mark.parametrize("error", [MemoryError, KeyError])
def test_a_failure_between_two_exchanges_of_backward_releases_the_others(ranks, error):
    def train(world):
        model, failures = tiny_model(), [error] * (world.rank == 3)

        def fail(_):
            if failures:
                raise failures.pop()

        def watch(module, args, output):
            if output.requires_grad:
                output.register_hook(fail)

        lm = make_language_model(model, sgd, world, layout=Layout("shard", context_parallel=2))
        model.model.layers[0].register_forward_hook(watch)
        try:
            report = lm.engine.step(BATCHES[0], lm.forward.loss, weight=trained, load=lm.forward.load)
        except Exception as raised:
            return f"{type(raised).__name__} {raised}"
        return report.retries, (report.loss, lm.engine.gradients())

    for found in ranks(4).run(train):
        if error is KeyError:
            assert "KeyError" in found
        else:
            assert found[0] == 1
            assert_same_step(found[1], plain_steps(tiny_model)[0])


def test_adapters_agree_on_a_device_with_every_saving(ranks):
    def train(world):
        lm = make_language_model(adapted_model(), sgd, world, layout=Layout("shard", True, context_parallel=2))
        lm.engine.saver.expected = lambda cost, items: Savings(2, True, True) if world.rank else Savings()
        report = lm.engine.step(BATCHES[1], lm.forward.loss, weight=trained, load=lm.forward.load)
        return report.loss, lm.engine.gradients()

    assert_same_step(ranks(2, "sim").run(train)[0], plain_steps(adapted_model, BATCHES[1:])[0])


@pytest.mark.skipif(not IS_SWEEP, reason="it costs a pool of ranks")
def test_a_device_with_fixed_shapes_agrees(ranks):
    pool = ranks(2, "sim", env={"INSTEP_SIM_LIMITS": "all"})
    assert_agrees(steps_on(pool, tiny_model, context_parallel=2), tiny_model)


def test_the_device_peaks_within_a_tenth_of_the_estimate(ranks):
    layouts = [Layout(expected=savings, context_parallel=2) for savings in (Savings(), Savings(LAYERS))]
    for ratios in ranks(2, "sim").run(estimate_over_peak, "full", "fp32", layouts, 1024):
        assert ratios == pytest.approx([1, 1], abs=0.1)


def mixing_by_positions():
    """A model that can be packed, since it tells rows apart by their positions, but mixes tokens outside attention."""

    def add_row_sums(module, args, kwargs, output):
        rows = (kwargs["position_ids"] == 0).cumsum(1)
        return output + 0.1 * (rows[:, :, None] == rows[:, None, :]).float().tril() @ output

    model = tiny_model()
    model.model.layers[0].register_forward_hook(add_row_sums, with_kwargs=True)
    return model


def with_one_head():
    config = ARCHITECTURES["gpt2"]()
    config.n_head = 1
    return tiny_model(config=config)


def mixing_rows():
    model = tiny_model()
    model.model.layers[0].mlp.register_forward_hook(lambda module, args, output: output.cumsum(1))
    return model


@pytest.mark.parametrize(
    ("make", "words"),
    [(mixing_rows, "can't be packed"), (mixing_by_positions, "changed its"), (with_one_head, "attention head")],
)
def test_a_model_that_cannot_be_divided_is_refused_or_if_frozen_runs_whole_rows(ranks, make, words):
    def load(world):
        with pytest.raises(InputError, match=f"divided among 2 ranks: .*{words}.*--context-parallel 1"):
            make_language_model(make(), sgd, world, layout=Layout(context_parallel=2))
        with notices() as said:
            frozen = make_language_model(make(), None, world, layout=Layout(context_parallel=2))
        assert "Each rank runs whole ones" in said[-1]
        assert frozen.engine.mesh.context_parallel == frozen.forward.context_parallel == 1

    ranks(2).run(load)
