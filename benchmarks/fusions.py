"""What each of the CPU's small fusions saves, in fp32 and bf16, as a share of a micro-batch and of a decoded token.

python -m benchmarks.fusions

A whole step drifts by more than these save. So each is timed alone on the model's shapes, beside the code that it
replaces, and the difference is multiplied by how often the model calls it.
"""

import argparse
import time
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor
from transformers.models.llama.modeling_llama import LlamaMLP, LlamaRMSNorm, apply_rotary_pos_emb

import instep
from benchmarks.savings import trainable
from instep.data.tokenized.sequence import TokenSequence
from instep.devices.contract import DTYPES
from instep.devices.ops.grad_accumulation import GradientSum, accumulating_into
from instep.devices.ops.layers import LayerKernels
from instep.devices.ops.projections import Projection, gated_mlp, project
from instep.lm.sampling import Request, Sampling, make_sampler

ROWS, ROW_TOKENS, TRAINED_TOKENS = 6, 128, 43
DECODED_ROWS, DECODED_TOKENS = 16, 24
LORA_RANK = 16


@dataclass(frozen=True)
class Fusion:
    """One operation in its two forms, and how often a forward of the model calls it."""

    calls: int
    plain: Callable[[], Any]
    fused: Callable[[], Any]


def fastest(functions: list[Callable[[], Any]], repeats: int) -> list[float]:
    """The least seconds of each. They take turns, so that drift hits all alike."""
    seconds = np.empty((repeats, len(functions)))
    for repeat, index in np.ndindex(seconds.shape):
        began = time.perf_counter()
        functions[index]()
        seconds[repeat, index] = time.perf_counter() - began
    return seconds.min(0).tolist()


def linear_layers(config: Any) -> int:
    """The model's linear layers, counted in ones of the MLP's size."""
    attention_columns = 2 * (config.num_attention_heads + config.num_key_value_heads) * config.head_dim
    return round(config.num_hidden_layers * (3 + attention_columns / config.intermediate_size))


def layer_fusions(config: Any, kernels: LayerKernels, tokens: int, dtype: torch.dtype) -> dict[str, Fusion]:
    """The fusions of the layers. With gradients on, each runs forward and backward."""
    random = partial(torch.randn, dtype=dtype, requires_grad=True)
    layers = config.num_hidden_layers
    norm = LlamaRMSNorm(config.hidden_size).to(dtype)
    hidden = random(1, tokens, config.hidden_size)
    query = random(1, tokens, config.num_attention_heads, config.head_dim).transpose(1, 2)
    key = random(1, tokens, config.num_key_value_heads, config.head_dim).transpose(1, 2)
    angles = torch.randn(2, 1, tokens, config.head_dim, dtype=dtype).unbind()
    mlp = LlamaMLP(config).to(dtype)
    gate, up, down = weights = [mlp.gate_proj.weight, mlp.up_proj.weight, mlp.down_proj.weight]
    linear = partial(kernels.linear, bias=None)
    frozen = gate.detach()
    lora_a, lora_b = random(LORA_RANK, config.hidden_size), random(config.intermediate_size, LORA_RANK)

    def fusion(calls: int, inputs: list[Tensor], *forms: Callable[[], list[Tensor]]) -> Fusion:
        def run(form: Callable[[], list[Tensor]]) -> None:
            outputs = form()
            if torch.is_grad_enabled():
                torch.autograd.grad(outputs, inputs, [output.detach() for output in outputs])

        return Fusion(calls, *(partial(run, form) for form in forms))

    elementwise = {
        "RMS norm": fusion(
            2 * layers + 1,
            [hidden, norm.weight],
            lambda: [norm(hidden)],
            lambda: [kernels.rms_norm(hidden, norm.weight, norm.variance_epsilon, 0)],
        ),
        "RoPE": fusion(
            layers,
            [query, key],
            lambda: apply_rotary_pos_emb(query, key, *angles),
            lambda: [kernels.rotate(query, *angles), kernels.rotate(key, *angles)],
        ),
    }
    projections = {
        "the gated MLP as one function": fusion(
            layers,
            [hidden, *weights],
            lambda: [linear(mlp.act_fn(linear(hidden, gate)) * linear(hidden, up), down)],
            lambda: [gated_mlp(kernels, hidden, [Projection(weight) for weight in weights], "silu")],
        ),
        "LoRA with its base, if all layers had adapters": fusion(
            linear_layers(config),
            [hidden, lora_a, lora_b],
            lambda: [linear(hidden, frozen) + linear(linear(hidden, lora_a), lora_b) * 2],
            lambda: project(kernels, hidden, Projection(frozen, None, lora_a, lora_b, 2)),
        ),
    }
    return elementwise | projections if kernels.fuses_projections() else elementwise


def training_fusions(config: Any, kernels: LayerKernels, dtype: torch.dtype) -> dict[str, Fusion]:
    tokens = ROWS * ROW_TOKENS
    hidden = torch.randn(tokens, config.hidden_size, dtype=dtype)
    weight = torch.randn(config.intermediate_size, config.hidden_size, dtype=dtype, requires_grad=True)
    total = torch.zeros(weight.shape)

    def through_autograd() -> None:
        output = kernels.linear(hidden, weight, None)
        total.add_(torch.autograd.grad(output, weight, output.detach())[0])

    def straight_to_the_sum() -> None:
        output = kernels.linear(hidden, weight, None)
        with accumulating_into({id(weight): GradientSum(total, lambda: None)}):
            output.backward(output.detach())

    accumulation = Fusion(linear_layers(config), through_autograd, straight_to_the_sum)
    return layer_fusions(config, kernels, tokens, dtype) | {"linear layers' gradients into their sums": accumulation}


def shares(fusions: dict[str, Fusion], whole_seconds: float, repeats: int) -> dict[str, float]:
    found = {}
    for name, fusion in fusions.items():
        plain, fused = fastest([fusion.plain, fusion.fused], repeats)
        found[name] = fusion.calls * (plain - fused) / whole_seconds
    return found


def measure(model: str, precision: str, world: instep.World) -> dict[str, dict[str, float]]:
    language_model = trainable(model, world, precision)
    kernels = world.accelerator.layer_kernels()
    dtype = DTYPES[precision]
    config, forward = language_model.model.config, language_model.forward
    sampler = make_sampler(language_model)
    ids = np.random.default_rng(0).integers(config.vocab_size, size=(2 * ROWS, ROW_TOKENS))
    rows = [
        TokenSequence(row, (np.arange(ROW_TOKENS) >= ROW_TOKENS - TRAINED_TOKENS).astype(np.float32)) for row in ids
    ]
    request = [Request(ids[0, :2], count=DECODED_ROWS)]
    step = partial(language_model.engine.step, loss=forward.loss, load=forward.load, cost=lambda row: len(row.ids))
    sample = partial(sampler.sample, request, Sampling(max_new_tokens=DECODED_TOKENS))
    one_micro_batch, two_micro_batches, rollout = fastest([partial(step, rows[:ROWS]), partial(step, rows), sample], 3)
    training = shares(training_fusions(config, kernels, dtype), two_micro_batches - one_micro_batch, repeats=25)
    with torch.no_grad():
        decoding = shares(layer_fusions(config, kernels, DECODED_ROWS, dtype), rollout / DECODED_TOKENS, repeats=200)
    return {f"training, {precision}": training, f"decoding, {precision}": decoding}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    model = parser.parse_args().model
    with instep.start("cpu") as world:
        world.accelerator.tune()
        columns = measure(model, "fp32", world) | measure(model, "bf16", world)
        print(f"{world.accelerator.chip()}\n\n| fusion | {' | '.join(columns)} |\n|---|{'--:|' * len(columns)}")
    for name in columns["training, fp32"]:
        print(f"| {name} | {' | '.join(f'{own[name]:.1%}' if name in own else '' for own in columns.values())} |")


if __name__ == "__main__":
    main()
