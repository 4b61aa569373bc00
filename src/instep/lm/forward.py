"""From token sequences to their loss, by the fastest route that gives this model's own numbers."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from instep.data.rows import Sequence as TokenSequence
from instep.distributed.world import World
from instep.lm.head import LogitTransform, weighted_loss
from instep.lm.packing import pack
from instep.lm.rotary import RotarySwitch

# Logits held at a time, for each token of the device's fastest pass.
_LOGITS_PER_FASTEST_TOKEN = 2**15


@dataclass(frozen=True)
class Route:
    """Which savings are on. Each has a slower path that works for any model."""

    packing: bool = False
    sharing: bool = False
    chunked_head: bool = False

    def describe(self) -> str:
        names = {"packed rows": self.packing, "shared prompts": self.sharing, "chunked output layer": self.chunked_head}
        return ", ".join(name for name, on in names.items() if on) or "the model's own forward, a row at a time"


@dataclass(frozen=True)
class _Call:
    """One call of the model."""

    inputs: dict[str, Any]
    places: Tensor
    """Where in the row the trained tokens are predicted."""
    targets: Tensor
    weights: Tensor
    counts: dict[int, int]
    """Whose targets these are, in order: each sequence's index in the micro-batch, and how many it has."""


MicroBatch = list[_Call]


class Forward:
    def __init__(self, model: PreTrainedModel, world: World, route: Route) -> None:
        self.route = route
        self._accelerator, self._device = world.accelerator, world.device
        config = model.config.get_text_config()
        self._transform = LogitTransform.of(config)
        self._rotary = RotarySwitch.of(config)
        logits = world.accelerator.fastest_micro_tokens * _LOGITS_PER_FASTEST_TOKEN
        self._chunk = 1 << max(6, (logits // model.get_input_embeddings().num_embeddings).bit_length() - 1)

    def load(self, sequences: Sequence[TokenSequence]) -> MicroBatch:
        """Each sequence must have a trained token."""
        groups: dict[object, dict[int, TokenSequence]] = {}
        for index, sequence in enumerate(sequences):
            company = self._rotary.frequencies(len(sequence.ids)) if self.route.packing else index
            groups.setdefault(company, {})[index] = sequence
        return [self._call(group) for group in groups.values()]

    def loss(self, model: PreTrainedModel, micro: MicroBatch) -> Tensor:
        """The sum of -weight * log p over all trained tokens."""
        return sum((self._run(model, call)[0] for call in micro), torch.zeros((), device=self._device))

    def log_probs(self, model: PreTrainedModel, micro: MicroBatch) -> list[Tensor]:
        """For each sequence, the log-probabilities of its trained tokens. They carry no gradient."""
        return _by_sequence(micro, [self._run(model, call)[1] for call in micro])

    def sequence_losses(self, model: PreTrainedModel, micro: MicroBatch) -> Tensor:
        """Each sequence's part of `loss`. They carry no gradient."""
        losses = _by_sequence(micro, [-self._run(model, call)[1] * call.weights for call in micro])
        return torch.stack([tokens.sum() for tokens in losses])

    def _is_long(self, sequence: TokenSequence) -> bool:
        return len(sequence.ids) > self._rotary.length

    def _call(self, sequences: dict[int, TokenSequence]) -> _Call:
        trained = [np.flatnonzero(sequence.weights) for sequence in sequences.values()]
        # What follows the last prediction changes nothing, unless the row's length chooses the rotary frequencies.
        inputs = [
            s.ids if self._is_long(s) else s.ids[: at[-1]] for s, at in zip(sequences.values(), trained, strict=True)
        ]
        row = pack(inputs, share=self.route.sharing, round_size=self._accelerator.round_size)
        arguments: dict[str, Any] = {"input_ids": self._send(row.ids[None]), "use_cache": False}
        if self.route.packing or len(row.ids) > len(inputs[0]):
            arguments["position_ids"] = self._send(row.positions[None])
        if self.route.packing:
            arguments["packed_attention"] = self._accelerator.attention(row.packing, self._device)

        def gathered(arrays: Sequence[np.ndarray], shift: int, dtype: type) -> Tensor:
            values = np.concatenate([array[at - shift] for array, at in zip(arrays, trained, strict=True)])
            return self._send(
                np.pad(values.astype(dtype), (0, self._accelerator.round_size(len(values)) - len(values)))
            )

        return _Call(
            arguments,
            places=gathered(row.places, 1, np.int64),
            targets=gathered([sequence.ids for sequence in sequences.values()], 0, np.int64),
            weights=gathered([sequence.weights for sequence in sequences.values()], 0, np.float32),
            counts=dict(zip(sequences, map(len, trained), strict=True)),
        )

    def _send(self, array: np.ndarray) -> Tensor:
        return self._accelerator.send(torch.from_numpy(array), self._device)

    def _run(self, model: PreTrainedModel, call: _Call) -> tuple[Tensor, Tensor]:
        if self._rotary.dynamic:
            self._rotary.forget(model)
        if self.route.chunked_head:
            layer = model.get_output_embeddings()
            hidden = _input_of(layer, model, call.inputs)[0].index_select(0, call.places).to(layer.weight.dtype)
            return weighted_loss(hidden, layer, self._transform, call.targets, call.weights, self._chunk)
        logits = model(**call.inputs).logits[0].index_select(0, call.places)
        log_probs = logits.float().log_softmax(1).gather(1, call.targets[:, None])[:, 0]
        return -(log_probs * call.weights).sum(), log_probs.detach()


def _by_sequence(micro: MicroBatch, values: Sequence[Tensor]) -> list[Tensor]:
    found: dict[int, Tensor] = {}
    for call, tokens in zip(micro, values, strict=True):
        counts = list(call.counts.values())
        found |= zip(call.counts, tokens[: sum(counts)].split(counts), strict=True)
    return [found[index] for index in range(len(found))]


def _input_of(layer: nn.Module, model: PreTrainedModel, inputs: dict[str, Any]) -> Tensor:
    """Run the whole model, whatever it wraps and projects, but give its output layer a single token."""
    captured = []

    def capture(_: nn.Module, arguments: tuple[Tensor, ...]) -> tuple[Tensor]:
        captured.append(arguments[0])
        return (arguments[0].detach()[:, :1],)

    with layer.register_forward_pre_hook(capture):
        model(**inputs)
    return captured[0]
