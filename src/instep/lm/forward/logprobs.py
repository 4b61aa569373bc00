"""The forward pass from token sequences to log-probabilities and scores, on the fast paths that the model allows."""

from collections.abc import Iterator, Sequence
from contextlib import nullcontext
from copy import copy
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers import PreTrainedModel

from instep.data.images.families import NO_IMAGES
from instep.data.tokenized.sequence import TokenSequence
from instep.distributed.world import World
from instep.errors import InputError
from instep.lm.experts.routers import Routers
from instep.lm.forward.attention import ModelAttention, RowAttention, packed_arguments
from instep.lm.forward.chunked_head import ChunkedHead, LogitTransform
from instep.lm.forward.context_parallel import DividedRecurrence, RowShare
from instep.lm.forward.divergence import Divergence, OwnLogits, Predictions
from instep.lm.forward.packing import PackedRow, pack, packed_length
from instep.lm.forward.rope import RopeSwitch
from instep.lm.lora.trainable_tokens import head_parts
from instep.lm.recurrent.patch import takes_recurrence
from instep.lm.recurrent.row import RECURRENCE, row_recurrence
from instep.lm.vision.row import RowImages, Vision

# Logits held at a time, for each token of the device's fastest micro-batch.
_LOGITS_PER_FASTEST_TOKEN = 2**15
# Of a small card's memory. A logit takes about ten bytes while its chunk is worked on.
_BYTES_FOR_EACH_LOGIT = 128
_WORTH_KEEPING_TOGETHER = 0.75


def head_chunk_length(vocabulary: int, fastest_tokens: int, card_memory: float | None) -> int:
    """The tokens that have logits at a time: a power of two."""
    logits = fastest_tokens * _LOGITS_PER_FASTEST_TOKEN
    if card_memory is not None:
        logits = min(logits, int(card_memory) // _BYTES_FOR_EACH_LOGIT)
    return 1 << max(6, (logits // vocabulary).bit_length() - 1)


@dataclass(frozen=True)
class FastPaths:
    """The optimisations that are on: sequence packing, prefix sharing and the chunked LM head.

    Each has a slower path that works for any model.
    """

    packing: bool = False
    sharing: bool = False
    chunked_head: bool = False

    def describe(self) -> str:
        names = {"packed rows": self.packing, "shared prompts": self.sharing, "chunked LM head": self.chunked_head}
        return ", ".join(name for name, on in names.items() if on) or "the model's own forward, a row at a time"


@dataclass(frozen=True)
class TokenValues:
    """Values for the trained tokens of all sequences, in order. Each is (tokens,)."""

    log_probs: Tensor
    entropy: Tensor | None = None
    """The entropy of each token's distribution, which carries no gradient."""


@dataclass(frozen=True)
class _LabeledSequence:
    """A sequence, the positions whose outputs are read, and the target and loss weight of each."""

    ids: np.ndarray
    positions: np.ndarray
    targets: np.ndarray
    weights: np.ndarray


@dataclass(frozen=True)
class _ModelCall:
    """The inputs of one call of the model, on the device: a packed row, and the targets in it."""

    inputs: dict[str, Any]
    indices: Tensor
    """Where in the row the trained tokens are predicted."""
    targets: Tensor
    weights: Tensor
    counts: dict[int, int]
    """The owners of the targets, in order: each sequence's index in the micro-batch, and how many it has."""
    share: RowShare | None = None
    """Under context parallelism the tensors above hold only this rank's share of the row."""
    repeats: Tensor | None = None
    """For a mixture's routers, how many sequences each token of the row stands for. Padding stands for none."""
    images: RowImages | None = None

    def whole(self, values: Tensor) -> Tensor:
        """A value for each of the row's targets, from those for this rank's."""
        return (self.share.joined(values) if self.share else values)[: sum(self.counts.values())]

    def total(self, own: Tensor) -> Tensor:
        return self.share.summed(own) if self.share else own


MicroBatch = list[_ModelCall]


class Forward:
    """A language model's forward pass: it loads micro-batches, and computes their losses, log-probabilities and scores.

    It holds no weights. Each method takes the model, which the engine hands to the function that it calls.
    """

    def __init__(self, model: PreTrainedModel, world: World, fast_paths: FastPaths) -> None:
        self.fast_paths = fast_paths
        self.routers: Routers | None = None
        self.vision: Vision | None = None
        self._accelerator, self._device = world.accelerator, world.device
        self._group: World | None = None
        self._kernels = world.accelerator.layer_kernels()
        self.recurrence = row_recurrence(world) if takes_recurrence(model) else None
        config = model.config.get_text_config()
        self._transform = LogitTransform.of(config)
        self._rotary = RopeSwitch.of(config)
        memory = None if world.device.type == "cpu" else world.accelerator.memory()
        self._chunk = head_chunk_length(
            model.get_input_embeddings().num_embeddings,
            world.accelerator.fastest_micro_tokens,
            memory.used + memory.available if memory else None,
        )

    def divided_among(self, group: World | None) -> "Forward":
        """The same pass under context parallelism. All ranks of the group load the same rows and get all results."""
        forward = copy(self)
        forward._group = group if group and group.size > 1 else None
        return forward

    @property
    def context_parallel(self) -> int:
        """The ranks among which a row is divided."""
        return self._group.size if self._group else 1

    def cost(self, sequences: Sequence[np.ndarray]) -> int:
        """The tokens that a micro-batch computes for these sequences of ids."""
        return packed_length(sequences, share=self.fast_paths.sharing)

    def sharing_groups(self, sequences: Sequence[np.ndarray], budget: float) -> list[list[int]]:
        """Runs of neighbours, by index, that cost much less together than apart and fit in one micro-batch."""
        groups: list[list[int]] = []
        cost = 0
        for index, ids in enumerate(sequences):
            added = self.cost([sequences[index - 1], ids]) - len(sequences[index - 1]) if index else len(ids)
            if added <= _WORTH_KEEPING_TOGETHER * len(ids) and cost + added <= budget / 2:
                groups[-1].append(index)
                cost += added
            else:
                groups.append([index])
                cost = len(ids)
        return groups

    def load(self, sequences: Sequence[TokenSequence]) -> MicroBatch:
        """A micro-batch that is read where the trained tokens are predicted. Each sequence must have one."""
        trained = [np.flatnonzero(sequence.weights) for sequence in sequences]
        pairs = zip(sequences, trained, strict=True)
        return self._calls([_LabeledSequence(s.ids, at - 1, s.ids[at], s.weights[at]) for s, at in pairs])

    def load_whole(self, sequences: Sequence[np.ndarray]) -> MicroBatch:
        """A micro-batch that is read at the last token of each sequence of ids."""
        return self._calls(
            [_LabeledSequence(ids, np.array([len(ids) - 1]), np.zeros(1), np.ones(1)) for ids in sequences]
        )

    def loss(self, model: PreTrainedModel, micro: MicroBatch) -> Tensor:
        """The sum of -weight * log p over all trained tokens."""
        return sum((call.total(self._loss(model, call)[0]) for call in micro), torch.zeros((), device=self._device))

    def log_probs(self, model: PreTrainedModel, micro: MicroBatch) -> list[Tensor]:
        """For each sequence, the log-probabilities of its trained tokens. They carry no gradient."""
        return _by_sequence(micro, [self._loss(model, call)[1] for call in micro])

    def sequence_losses(self, model: PreTrainedModel, micro: MicroBatch) -> Tensor:
        """Each sequence's part of `loss`. It takes any further loss; where there is none, `loss` is cheaper."""
        losses = _by_sequence(micro, [-self._log_probs(model, call)[0] * call.weights for call in micro])
        return torch.stack([tokens.sum() for tokens in losses])

    def token_log_probs(
        self, model: PreTrainedModel, micro: MicroBatch, *, temperature: float = 1.0, entropy: bool = False
    ) -> TokenValues:
        log_probs, entropies = zip(*(self._log_probs(model, call, temperature, entropy) for call in micro), strict=True)
        found = [each for each in entropies if each is not None]
        return TokenValues(_flat(micro, log_probs), _flat(micro, found) if entropy else None)

    def logits(self, model: PreTrainedModel, ids: np.ndarray, start: int) -> Iterator[Tensor]:
        """The logits that predict one sequence's tokens from `start` on, a chunk at a time: (tokens, vocabulary)."""
        [call] = self.load([TokenSequence(ids, (np.arange(len(ids)) >= start).astype(np.float32))])
        count = len(ids) - start
        if not self.fast_paths.chunked_head:
            yield from self._run(model, model, call).logits[0].index_select(0, call.indices)[:count].split(self._chunk)
            return
        scale, cap = self._transform.scale, self._transform.soft_cap
        for hidden in self._hidden(model, call)[:count].split(self._chunk):
            logits = model.get_output_embeddings()(hidden).float() * scale
            yield logits if cap is None else cap * torch.tanh(logits / cap)

    def predictions(self, model: PreTrainedModel, micro: MicroBatch) -> Predictions:
        """The distributions from which all trained tokens are predicted, in order."""
        by_call = [self._predictions(model, call) for call in micro]
        return Predictions(_flat(micro, [each.states for each in by_call]), by_call[0].head)

    def divergence(
        self, model: PreTrainedModel, micro: MicroBatch, other: Predictions, loss: Divergence
    ) -> tuple[Tensor, Tensor]:
        """The summed loss against another model's `predictions` of the same tokens, and each token's readings."""
        counts = sorted(entry for call in micro for entry in call.counts.items())
        starts = np.cumsum([0, *(count for _, count in counts)])
        total, readings = torch.zeros((), device=self._device), []
        for call in micro:
            places = np.concatenate([np.arange(starts[index], starts[index + 1]) for index in call.counts])
            places = call.share.of_read(places) if call.share else places
            states = other.states.index_select(0, self._send(np.pad(places, (0, len(call.targets) - len(places)))))
            own, read = loss(
                self._predictions(model, call), Predictions(states, other.head), call.targets, call.weights
            )
            total = total + call.total(own)
            readings.append(read)
        return total, _flat(micro, readings)

    def values(self, model: PreTrainedModel, micro: MicroBatch) -> Tensor:
        """A scorer's number in fp32 at each position that was loaded, in order."""
        return _flat(micro, [self._values(model, call) for call in micro])

    scores = values

    def _calls(self, sequences: Sequence[_LabeledSequence]) -> MicroBatch:
        groups: dict[object, dict[int, _LabeledSequence]] = {}
        for index, sequence in enumerate(sequences):
            key = self._rotary.frequencies(len(sequence.ids)) if self.fast_paths.packing else index
            groups.setdefault(key, {})[index] = sequence
        return [self._call(group) for group in groups.values()]

    def _call(self, group: dict[int, _LabeledSequence]) -> _ModelCall:
        sequences = list(group.values())
        # What follows the last position read changes nothing, unless the row's length chooses RoPE's frequencies.
        longest_cut = 0 if self.routers and self.routers.with_scores else self._rotary.length  # or a loss reads them
        inputs = [s.ids if len(s.ids) > longest_cut else s.ids[: s.positions[-1] + 1] for s in sequences]
        row = pack(inputs, share=self.fast_paths.sharing, round_size=self._accelerator.round_size)
        ids, positions, share = row.ids, row.positions, None
        read = np.concatenate([places[s.positions] for places, s in zip(row.places, sequences, strict=True)])
        if self._group:
            # Each rank's padding shows it the last position, where that chooses RoPE's frequencies.
            last = int(positions.max())
            share = RowShare(self._group, len(ids), read, spare=last >= self._rotary.length)
            ids, positions, read = share.of_tokens(ids, 0), share.of_tokens(positions, last), read // self._group.size
        images = self.images_in(row, share)
        arguments: dict[str, Any] = {"input_ids": self._send(ids.clip(min=0)[None]), "use_cache": False}
        if self.fast_paths.packing:
            attention: ModelAttention
            attention = RowAttention(row.packing, partial(self._accelerator.attention, device=self._device))
            attention = images.attention(attention) if images else attention
            attention = partial(share.attend, attention) if share else attention
            arguments |= packed_arguments(self._send(positions[None]), attention)
            if self.recurrence:
                recurrence = self.recurrence(row.packing)
                arguments[RECURRENCE] = DividedRecurrence(share, recurrence) if share else recurrence
        elif len(ids) > len(inputs[0]):
            arguments["position_ids"] = self._send(positions[None])
        if images and not self.fast_paths.packing:
            arguments |= images.unpacked_arguments()

        def own(values: np.ndarray, dtype: type) -> Tensor:
            values = (share.of_read(values) if share else values).astype(dtype)
            return self._send(np.pad(values, (0, self._accelerator.round_size(len(values)) - len(values))))

        repeats = np.bincount(np.concatenate(row.places), minlength=len(row.ids)).astype(np.float32)
        return _ModelCall(
            arguments,
            indices=own(read, np.int64),
            targets=own(np.concatenate([sequence.targets for sequence in sequences]), np.int64),
            weights=own(np.concatenate([sequence.weights for sequence in sequences]), np.float32),
            counts={index: len(sequence.positions) for index, sequence in group.items()},
            share=share,
            repeats=self._send(share.of_tokens(repeats, 0) if share else repeats) if self.routers else None,
            images=images,
        )

    def images_in(self, row: PackedRow, share: RowShare | None = None) -> RowImages | None:
        """The row's images, if it has any. Their tokens must be given to the model as 0."""
        if row.ids.min() >= 0:
            return None
        if self.vision is None:
            raise InputError(f"A row holds an image, which this model is not given. {NO_IMAGES}")
        return self.vision.in_row(row.ids, row.places, share.of_tokens if share else None)

    def _send(self, array: np.ndarray) -> Tensor:
        return self._accelerator.send(torch.from_numpy(array), self._device)

    def _loss(self, model: PreTrainedModel, call: _ModelCall) -> tuple[Tensor, Tensor]:
        if self.fast_paths.chunked_head:
            hidden = self._hidden(model, call)
            return self._head(model, 1.0).weighted_loss(hidden, call.targets, call.weights)
        log_probs, _ = self._log_probs(model, call)
        return -(log_probs * call.weights).sum(), log_probs.detach()

    def _log_probs(
        self, model: PreTrainedModel, call: _ModelCall, temperature: float = 1.0, entropy: bool = False
    ) -> tuple[Tensor, Tensor | None]:
        if self.fast_paths.chunked_head:
            hidden = self._hidden(model, call)
            return self._head(model, temperature).log_probs(hidden, call.targets, entropy=entropy)
        logits = self._run(model, model, call).logits[0].index_select(0, call.indices)
        log_softmax = (logits.float() / temperature).log_softmax(1)
        entropies = torch.special.entr(log_softmax.detach().exp()).sum(1) if entropy else None
        return log_softmax.gather(1, call.targets[:, None])[:, 0], entropies

    def _predictions(self, model: PreTrainedModel, call: _ModelCall) -> Predictions:
        if self.fast_paths.chunked_head:
            return Predictions(self._hidden(model, call), self._head(model, 1.0))
        logits = self._run(model, model, call).logits[0].index_select(0, call.indices)
        return Predictions(logits, OwnLogits(self._chunk))

    def _values(self, model: PreTrainedModel, call: _ModelCall) -> Tensor:
        hidden = self._run(model, model.base_model, call)[0][0].index_select(0, call.indices)
        # In fp32, since bf16 would leave a score under three digits, and training reads differences of scores.
        head = model.score
        return F.linear(hidden.float(), head.weight.float(), None if head.bias is None else head.bias.float())[:, 0]

    def _head(self, model: PreTrainedModel, temperature: float) -> ChunkedHead:
        parts = head_parts(model.get_output_embeddings())
        if parts is None:
            raise TypeError("the LM head is not a linear one")
        return ChunkedHead(parts, self._transform.at(temperature), self._chunk, self._kernels)

    def _hidden(self, model: PreTrainedModel, call: _ModelCall) -> Tensor:
        """Run the whole model, whatever it wraps and projects, but give its LM head a single token."""
        captured = []

        def capture(_: nn.Module, arguments: tuple[Tensor, ...]) -> tuple[Tensor]:
            captured.append(arguments[0])
            return (arguments[0].detach()[:, :1],)

        with model.get_output_embeddings().register_forward_pre_hook(capture):
            self._run(model, model, call)
        return captured[0][0].index_select(0, call.indices)

    def _run(self, model: PreTrainedModel, part: nn.Module, call: _ModelCall) -> Any:
        if self._rotary.dynamic:
            self._rotary.reset(model)
        with (
            call.images.shown_to(model) if call.images else nullcontext(),
            self.routers.watching(call.repeats) if self.routers and call.repeats is not None else nullcontext(),
        ):
            return part(**call.inputs)


def _by_sequence(micro: MicroBatch, values: Sequence[Tensor]) -> list[Tensor]:
    found: dict[int, Tensor] = {}
    for call, tokens in zip(micro, values, strict=True):
        found |= zip(call.counts, call.whole(tokens).split(list(call.counts.values())), strict=True)
    return [found[index] for index in range(len(found))]


def _flat(micro: MicroBatch, values: Sequence[Tensor]) -> Tensor:
    if len(micro) == 1:
        return micro[0].whole(values[0])
    return torch.cat(_by_sequence(micro, values))
