"""Checks of each parallel layout: two steps of a small language model, against transformers' own on the CPU."""

from functools import partial
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import nn

from instep.data.tokenized.sequence import TokenSequence
from instep.devices.trial import relative_error
from instep.distributed.world import World
from instep.engine.parallel.mesh import divisors
from instep.engine.parallel.placement import can_shard
from instep.engine.parallel.strategy import STRATEGIES
from instep.lm.memory.layout import Layout
from instep.workflows.doctor.llama import HEADS, VOCABULARY, small_llama

_TOLERANCE = 1e-4
_STEPS, _LAYERS = 2, 2
_MICRO_TOKENS = 40
_SGD = partial(torch.optim.SGD, lr=0.1)


def layouts_of(world: World) -> dict[str, Layout]:
    """The layouts that these ranks can take, by the names of their checks."""
    strategies = [each for each in STRATEGIES if each != "shard" or can_shard(world)]
    layouts: dict[str, Layout] = {each: Layout(each) for each in strategies}
    if world.device.type != "cpu":
        layouts |= {f"{each}, offload": Layout(each, offload=True) for each in strategies}
        layouts["offloaded activations"] = Layout(offload_activations=True)
    sizes = divisors(world.size)[1:]
    if len(sizes) > 1 and can_shard(world):
        layouts[f"shard size {sizes[0]}"] = Layout("shard", shard_size=sizes[0])
    if sizes and sizes[0] <= HEADS:
        layouts[f"context parallel {sizes[0]}"] = Layout(strategies[-1], context_parallel=sizes[0])
    return layouts


def check_layout(layout: Layout, world: World) -> str:
    """Check the second step's loss and gradient, which are right only if the first update reached every rank."""
    from instep.lm.model import make_language_model

    generator = np.random.default_rng(0)
    rows = [generator.integers(VOCABULARY, size=20 + 3 * (row % 5)) for row in range(2 * world.size + 1)]
    batch = [TokenSequence(ids, (np.arange(len(ids)) > 0).astype(np.float32)) for ids in rows]
    lm = make_language_model(small_llama(_LAYERS), _SGD, world, micro_tokens=_MICRO_TOKENS, layout=layout)
    if lm.forward.context_parallel != layout.context_parallel:
        raise AssertionError("the model's rows were not divided")
    options: dict[str, Any] = {
        "weight": lambda row: len(row.ids) - 1,
        "cost": lambda row: len(row.ids),
        "load": lm.forward.load,
    }
    *_, report = [lm.engine.step(batch, lm.forward.loss, **options) for _ in range(_STEPS)]
    gradients = lm.engine.gradients()

    reference = small_llama(_LAYERS)
    loss = _train_plainly(reference, rows)
    pairs = [(gradients[name], parameter.grad) for name, parameter in reference.named_parameters()]
    actual, expected = (torch.cat([each.flatten() for each in side]) for side in zip(*pairs, strict=True))
    errors = {"loss": abs(report.loss / loss - 1), "gradient": relative_error([actual], [expected])}
    found = " and ".join(f"{name} {error:.0e}" for name, error in errors.items()) + " off the CPU's"
    if not all(error <= _TOLERANCE for error in errors.values()):
        raise AssertionError(f"{found}, where two steps may differ by {_TOLERANCE:.0e}")
    return found


def _train_plainly(model: nn.Module, rows: list[np.ndarray]) -> float:
    """The last step's loss. Its gradient stays on the model. Padding on the right is hidden by the causal mask."""
    ids = nn.utils.rnn.pad_sequence([torch.from_numpy(row) for row in rows], batch_first=True, padding_value=-1)
    optimizer = _SGD(model.parameters())
    for _ in range(_STEPS):
        optimizer.zero_grad()
        logits = model(ids[:, :-1].clamp(min=0)).logits
        loss = F.cross_entropy(logits.flatten(0, 1), ids[:, 1:].flatten(), ignore_index=-1)
        loss.backward()
        optimizer.step()
    return loss.item()
