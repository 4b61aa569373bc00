"""LoRA layers, MLPs and embeddings as fused functions, against their own forward. These are portable torch."""

from copy import deepcopy
from unittest.mock import patch

import pytest
import torch
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import checkpoint
from transformers.models.llama.modeling_llama import LlamaAttention, LlamaMLP

from instep.devices.cpu.accelerator import Cpu
from instep.devices.ops.layers import LayerKernels
from instep.engine.blocks import Stage, has_transform
from instep.lm.forward.patch_layers import fuse
from instep.lm.hf.nf4 import Quantizer
from tests.agreement import assert_same_step, gradients
from tests.lm.with_adapters import adapted_model
from tests.tiny import ARCHITECTURES, tiny_model

IDS = torch.arange(22).view(2, 11) % 7


class Portable(LayerKernels):
    fuses = True


@pytest.fixture(params=[Portable, Cpu().layer_kernels], ids=["portable", "compiled"])
def kernels(request):
    if not (kernels := request.param()).fuses:
        pytest.skip("there are no compiled kernels here")
    return kernels


def assert_fusing_changes_nothing(model, kernels):
    """Gives the names of the fused model's autograd nodes."""
    steps, fused = [], deepcopy(model)
    fuse(fused, kernels)
    for each in (model, fused):
        torch.manual_seed(0)
        loss = each(IDS, labels=IDS).loss
        loss.backward()
        steps.append((loss.item(), gradients(each.named_parameters())))
    assert_same_step(steps[1], steps[0])
    with torch.no_grad():
        torch.testing.assert_close(fused.eval()(IDS).logits, model.eval()(IDS).logits, rtol=1e-4, atol=2e-5)
    nodes, waiting = set(), [loss.grad_fn]
    while waiting:
        if (node := waiting.pop()) is not None and node not in nodes:
            nodes.add(node)
            waiting += [parent for parent, _ in node.next_functions]
    return [node.name() for node in nodes]


@pytest.mark.parametrize(
    ("architecture", "settings", "mlps", "projections"),
    [
        ("llama", {}, 2, 5),
        ("gemma2", {"use_rslora": True, "rank_pattern": {"up_proj": 5}}, 2, 5),
        ("phi3", {}, 2, 5),
        ("llama", {"target_modules": ["q_proj", "down_proj"]}, 2, 5),
        ("qwen2_moe", {"bias": "all", "target_modules": ["q_proj", "k_proj", "v_proj"]}, 2, 7),
        ("llama", {"lora_dropout": 0.5}, 2, 5),
    ],
)
def test_adapters_are_fused_with_their_base(kernels, architecture, settings, mlps, projections):
    nodes = assert_fusing_changes_nothing(adapted_model(architecture, **settings), kernels)
    assert (nodes.count("_GatedMlpBackward"), nodes.count("_ProjectBackward")) == (mlps, projections)


def test_attention_that_changes_its_input_before_projecting_it_stops_projecting_early(kernels):
    class DoublingAttention(LlamaAttention):
        def forward(self, hidden_states, **others):
            return super().forward(2 * hidden_states, **others)

    model = tiny_model()
    model.model.layers[0].self_attn.__class__ = DoublingAttention
    assert assert_fusing_changes_nothing(model, kernels).count("_ProjectBackward") == 7
    fuse(model, kernels)
    products = []
    for _ in range(3):
        with patch.object(kernels, "matmul", wraps=kernels.matmul) as matmul:
            model(IDS)
        products.append(matmul.call_count)
    assert products[0] - 3 == products[1] == products[2]


def test_a_quantized_base_is_fused_too(kernels):
    pytest.importorskip("bitsandbytes")
    model = adapted_model("qwen2_moe", target_modules=["q_proj", "v_proj"])
    layers = [layer for name, layer in model.model.named_modules() if is_base(name, layer)]
    Quantizer(dict.fromkeys(layers, ("weight",)), double=False).pack(model)
    assert assert_fusing_changes_nothing(model, kernels).count("_GatedMlpBackward") == 2


def is_base(name, layer):
    return type(layer) is nn.Linear and "_proj" in name and "lora" not in name


def each_adapter(change):
    return lambda model: [change(layer) for layer in list(model.modules()) if hasattr(layer, "lora_A")]


def doubling(layer):
    layer.register_forward_hook(lambda layer, inputs, output: 2 * output)


@pytest.mark.parametrize(
    ("settings", "change"),
    [
        ({"lora_dropout": 0.5}, each_adapter(nn.Module.train)),
        ({"use_dora": True}, None),
        ({"lora_bias": True}, None),
        ({}, each_adapter(doubling)),
        ({}, each_adapter(lambda layer: doubling(layer.base_layer))),
        ({}, each_adapter(lambda layer: doubling(layer.lora_B["default"]))),
        ({}, lambda model: [block.mlp.up_proj.enable_adapters(False) for block in model.model.layers]),
        ({}, lambda model: [block.mlp.up_proj.merge() for block in model.model.layers]),
    ],
    ids=["dropout", "DoRA", "bias", "hook", "hook on the base", "hook on B", "disabled", "merged"],
)
def test_what_is_more_than_a_projection_is_left_to_peft(settings, change):
    model = adapted_model(**settings)
    if change:
        change(model)
    assert "_GatedMlpBackward" not in assert_fusing_changes_nothing(model, Portable())


class Clamped(LlamaMLP):
    def forward(self, x):
        return self.down_proj(self.act_fn(self.gate_proj(x).clamp(max=50)) * self.up_proj(x))


class Swapped(LlamaMLP):
    def forward(self, x):
        return self.down_proj(self.act_fn(self.up_proj(x)) * self.gate_proj(x))


@pytest.mark.parametrize(("kind", "activation"), [(Clamped, nn.SiLU), (Swapped, nn.SiLU), (LlamaMLP, nn.GELU)])
def test_an_mlp_that_only_looks_like_the_usual_one_keeps_its_own_code(kind, activation):
    model = tiny_model()
    odd, usual = (block.mlp for block in model.model.layers)
    odd.__class__, odd.act_fn = kind, activation()
    fuse(model, Portable())
    assert (has_transform(odd, Stage.KERNELS), has_transform(usual, Stage.KERNELS)) == (False, True)


def test_biases_in_the_mlp_and_an_embeddings_padding_row(kernels):
    config = ARCHITECTURES["llama"]()
    config.mlp_bias, config.pad_token_id, config.tie_word_embeddings = True, 3, False
    assert "_GatedMlpBackward" in assert_fusing_changes_nothing(tiny_model(config=config), kernels)


class Products(TorchDispatchMode):
    count = 0

    def __torch_dispatch__(self, operator, types, args, kwargs=None):
        self.count += "mm" in operator.__name__
        return operator(*args, **kwargs or {})


def test_an_mlp_keeps_two_wide_tensors_and_checkpointing_never_repeats_its_last_product():
    model, x, widths = tiny_model(), torch.randn(1, 5, 32, requires_grad=True), []
    fuse(model, Portable())
    mlp = model.model.layers[0].mlp
    with torch.autograd.graph.saved_tensors_hooks(lambda t: widths.extend(t.shape[1:] * (len(t) == 5)), lambda _: x):
        mlp(x)
    output = checkpoint(mlp, x, use_reentrant=False)
    with Products() as products:
        output.sum().backward()
    assert (widths, products.count) == ([32, 48, 48], 2 + 6)
