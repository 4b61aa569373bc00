"""The count of necessary FLOPs against torch's count of those that transformers' own forward spends."""

import numpy as np
import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode

from instep.lm.arithmetic import Arithmetic
from instep.lm.building import Lora, ModelSpec, build_model
from instep.lm.lora.inject import add_adapters
from instep.model_source import find_model
from tests.tiny import ARCHITECTURES, VOCABULARY, gemma4_config, save_tiny_model, tiny_model

IDS = np.random.RandomState(0).randint(4, VOCABULARY, 40)
HIDDEN, MLP, KEYS_AND_VALUES = 32, 48, 2 * 16


def everywhere(ids):
    return ids, np.arange(len(ids))


def counted_by_torch(model, *, trains):
    """Eager attention computes every score, so its part is scaled to those that the model's mask lets through."""
    model.set_experts_implementation("eager")
    with FlopCounterMode(display=False) as counter, torch.set_grad_enabled(trains):
        output = model(torch.from_numpy(IDS)[None], output_attentions=True, use_cache=False)
        if trains:
            output.logits.sum().backward()
    by_module = counter.get_flop_counts()
    rope = sum(sum(counts.values()) for name, counts in by_module.items() if name.endswith(".rotary_emb"))
    attention = by_module["Global"][torch.ops.aten.bmm] - rope
    visible = np.mean([float((weights > 0).double().mean()) for weights in output.attentions])
    return counter.get_total_flops() - rope - attention * (1 - visible)


@pytest.mark.parametrize("trains", [False, True])
@pytest.mark.parametrize("architecture", sorted(ARCHITECTURES.keys() - {"qwen3_5"}))
def test_the_count_is_torchs_less_the_masked_scores(architecture, trains):
    model = tiny_model(architecture)
    expected = counted_by_torch(model, trains=trains)
    assert Arithmetic(model).flops([everywhere(IDS)], trains=trains) == pytest.approx(expected, rel=1e-9)


def test_layers_with_sizes_of_their_own_are_counted():
    model = tiny_model(config=gemma4_config())
    assert Arithmetic(model).flops([everywhere(IDS)], trains=True) == pytest.approx(
        counted_by_torch(model, trains=True)
    )


def test_a_recurrent_layer_has_no_scores():
    arithmetic = Arithmetic(tiny_model("qwen3_5"))
    one, two = (arithmetic.flops([everywhere(IDS[:length])], trains=False) for length in (1, 2))
    assert two - 2 * one == 2 * 2 * 4 * 16  # one more key, in one layer with four heads of 16


def test_frozen_weights_get_no_gradient():
    model = tiny_model("qwen3")
    add_adapters(model, 4, 8, (), seed=0)
    model.get_input_embeddings().weight.requires_grad_()  # so that torch takes the first layer's input gradient too
    assert Arithmetic(model).flops([everywhere(IDS)], trains=True) == pytest.approx(
        counted_by_torch(model, trains=True)
    )


@pytest.mark.parametrize("architecture", ["llama", "qwen2_moe"])
def test_4_bit_weights_count_as_the_frozen_ones_that_they_stand_for(tmp_path, architecture):
    source = find_model(save_tiny_model(tmp_path, architecture))
    models = (build_model(ModelSpec(source, lora=Lora(4, 8), quantize=kind)) for kind in (None, "nf4"))
    plain, packed = (Arithmetic(model).flops([everywhere(IDS)], trains=True) for model in models)
    assert packed == plain


def test_a_shared_prefix_counts_once():
    arithmetic = Arithmetic(tiny_model())
    other = np.concatenate([IDS[:25], IDS[:10]])
    first, second, prefix = (arithmetic.flops([everywhere(ids)], trains=True) for ids in (IDS, other, IDS[:25]))
    assert arithmetic.flops([everywhere(IDS), everywhere(other)], trains=True) == first + second - prefix


def test_what_no_read_position_depends_on_does_not_count():
    arithmetic = Arithmetic(tiny_model())
    layer = HIDDEN * (2 * HIDDEN + KEYS_AND_VALUES + 3 * MLP)
    first_layer = 10 * layer + 2 * HIDDEN * sum(range(1, 11))
    last_layer = 9 * HIDDEN * KEYS_AND_VALUES + layer + 2 * HIDDEN * 10
    assert arithmetic.flops([(IDS, np.array([9]))], trains=False) == 2 * (
        first_layer + last_layer + HIDDEN * VOCABULARY
    )
    assert arithmetic.flops([], trains=True) == 0
