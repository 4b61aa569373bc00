"""Find which savings leave this model's log-probabilities as they are, by trying each against the model itself."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import nn
from transformers import PreTrainedModel

from instep.data.rows import Sequence as TokenSequence
from instep.distributed.world import World
from instep.lm.attention import PACKED, current_attention, unpackable_layers
from instep.lm.forward import Forward, Route
from instep.lm.rotary import RotarySwitch
from instep.notices import notice

_LENGTHS = (14, 9, 12)
_SHARED = 9
_WINDOW = 4
# Relative to the spread of the log-probabilities, which in an untrained model is tiny. Rounding gives about 1e-5.
_TOLERANCE = 5e-4


def choose_route(model: PreTrainedModel, world: World) -> Forward:
    """The model must be in fp32 on the world's device. It is left with the attention that the route needs."""
    own_attention, route = current_attention(model), Route()
    with torch.no_grad(), _short_window(model.config.get_text_config()):
        probe = _Probe(model, world)

        def adopt(obstacle: str | None, fallback: str, **saving: bool) -> None:
            nonlocal route
            candidate = replace(route, **saving)
            obstacles = world.all_gather_object(obstacle or probe.obstacle(candidate))
            if any(obstacles):
                notice(f"{fallback}, which is slower: {next(filter(None, obstacles))}.")
            else:
                route = candidate

        is_linear = type(model.get_output_embeddings()) is nn.Linear
        obstacle = None if is_linear else "its output layer is not a plain linear one"
        adopt(obstacle, "This model's logits are computed at every position", chunked_head=True)

        model.set_attn_implementation(PACKED)
        layers = unpackable_layers(model)
        obstacle = f"its {' and '.join(sorted(layers))} layers can't tell packed rows apart" if layers else None
        adopt(obstacle, "This model's rows are run one at a time", packing=True)
        if route.packing:
            adopt(None, "This model computes a shared prompt once for each row", sharing=True)
        else:
            model.set_attn_implementation(own_attention)
    return Forward(model, world, route)


class _Probe:
    """Three rows of random tokens, of unequal length, two of which begin alike."""

    def __init__(self, model: PreTrainedModel, world: World) -> None:
        self._model, self._world = model, world
        width = min(max(_LENGTHS), RotarySwitch.of(model.config.get_text_config()).length)
        vocabulary = model.get_input_embeddings().num_embeddings
        ids = np.random.RandomState(0).randint(vocabulary // 8, vocabulary // 2, (len(_LENGTHS), width))
        ids[2, :_SHARED] = ids[0, :_SHARED]
        weights = (np.arange(width) > 0).astype(np.float32)
        self._sequences = [TokenSequence(row[:n], weights[:n]) for row, n in zip(ids, _LENGTHS, strict=True)]

        tokens = torch.from_numpy(ids).long()
        logits = model(input_ids=world.accelerator.send(tokens, world.device), use_cache=False).logits.cpu()
        log_probs = logits.float().log_softmax(2)[:, :-1].gather(2, tokens[:, 1:, None])[..., 0]
        self._expected = torch.cat([row[: n - 1] for row, n in zip(log_probs, _LENGTHS, strict=True)])

    def obstacle(self, route: Route) -> str | None:
        forward = Forward(self._model, self._world, route)
        try:
            found = forward.log_probs(self._model, forward.load(self._sequences))
            difference = float((torch.cat(found).cpu() - self._expected).abs().max())
        except Exception as error:  # whatever a model makes of a call that it was not written for
            if self._world.accelerator.is_out_of_memory(error):
                raise
            return f"the faster way raised {type(error).__name__}: {str(error).splitlines()[0] if str(error) else ''}"
        if difference <= _TOLERANCE * float(self._expected.std()) + 1e-5:
            return None
        return f"the faster way changed its log-probabilities by {difference:.1g}"


@contextmanager
def _short_window(config: Any) -> Iterator[None]:
    """A real window is longer than the probe, and would go untested."""
    window = getattr(config, "sliding_window", None)
    if not window:
        yield
        return
    config.sliding_window = min(window, _WINDOW)
    try:
        yield
    finally:
        config.sliding_window = window
