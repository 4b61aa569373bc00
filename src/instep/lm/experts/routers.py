"""Watches a mixture's routers while the model runs: the tokens that each expert gets, and its probability."""

from collections import Counter
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from instep.errors import InputError
from instep.lm.experts.stacks import Experts, experts_in
from instep.notices import notice


@dataclass
class Record:
    """What the routers did with some tokens. A token counts once for each sequence that it is a part of."""

    chosen: Tensor
    """How many tokens chose each expert: (layers, experts)."""
    tokens: Tensor
    """The tokens that were routed, added up over the layers."""
    scores: list[tuple[Tensor, Tensor, bool]] = field(default_factory=list)
    """For each call of a router: its scores, how often each token counts, and whether the scores are logits."""

    def probabilities(self) -> Tensor:
        """Each expert's probability, added up over the tokens and layers: (experts,). It has a gradient."""
        total = self.chosen.new_zeros(self.chosen.shape[1])
        for scores, repeats, are_logits in self.scores:
            probabilities = scores.softmax(1, dtype=torch.float32) if are_logits else scores.float()
            total = total + (probabilities * repeats[:, None]).sum(0)
        return total


class Routers:
    """The routers of a language model's layers of experts."""

    def __init__(self, layers: list[Experts], *, with_scores: bool) -> None:
        self._layers = layers
        self.with_scores = with_scores
        """Whether they are watched for a loss, which covers every token of a sequence, read or not."""
        self._record: Record | None = None
        self._gives_logits: dict[int, bool] = {}

    @classmethod
    def of(cls, model: PreTrainedModel, *, with_scores: bool) -> "Routers | None":
        """None if the model has no experts, or none that can be watched. Then it can't be asked for scores."""
        layers = experts_in(model.get_decoder())
        is_known = all(each.takes_choices or each.takes_every_token for each in layers)
        is_watchable = is_known and len({each.count for each in layers}) == 1
        if with_scores and not (is_watchable and all(each.router is not None for each in layers)):
            reason = "has routers of a kind that instep can't read" if layers else "is no mixture of experts"
            raise InputError(f"--router-aux-loss-coef: this model {reason}. Leave the setting out.")
        if not with_scores and (own := getattr(model.config.get_text_config(), "router_aux_loss_coef", 0)) and layers:
            notice(f"The model's load-balancing loss is off. Its config has --router-aux-loss-coef {own}.")
        return cls(layers, with_scores=with_scores) if is_watchable else None

    @contextmanager
    def recording(self, device: torch.device) -> Iterator[Record]:
        """Inside, the calls that `watching` covers add to one record."""
        chosen = torch.zeros(len(self._layers), self._layers[0].count, device=device)
        self._record = Record(chosen, torch.zeros((), device=device))
        try:
            yield self._record
        finally:
            self._record = None

    @contextmanager
    def watching(self, repeats: Tensor) -> Iterator[None]:
        """Around one call of the model. repeats: (tokens,), how many sequences each token of its row stands for.

        The hooks are gone by backward, so a block that is computed again counts once. They save nothing for autograd,
        which would miss it then.
        """
        with ExitStack() as hooks:
            if self._record is not None:
                self._record.tokens += len(self._layers) * repeats.sum()
                call = _Call(self._record, repeats)
                for index, layer in enumerate(self._layers):
                    if layer.takes_choices:
                        hooks.enter_context(layer.module.register_forward_pre_hook(partial(call.note_choices, index)))
                    if layer.router is not None and (self.with_scores or not layer.takes_choices):
                        hooks.enter_context(layer.router.register_forward_hook(partial(self._note, call, index)))
            yield

    def _note(self, call: "_Call", index: int, router: nn.Module, _: Any, output: Any) -> None:
        layer = self._layers[index]
        scores = output if isinstance(output, Tensor) else output[0 if layer.takes_choices else 1]
        if not layer.takes_choices:
            call.note_choices(index, router, (scores, scores.detach().topk(layer.block.top_k).indices))
        if self.with_scores:
            if scores.shape[-1] != layer.count:
                raise InputError(f"--router-aux-loss-coef: {type(router).__name__} gives no score for each expert.")
            scores = scores.flatten(0, -2)
            if index not in self._gives_logits:  # Gemma 4's gives probabilities
                values = scores.detach().float()
                self._gives_logits[index] = bool(values.min() < 0 or (values.sum(1) - 1).abs().max() > 0.02)
            call.record.scores.append((scores, call.next_repeats(router, len(scores)), self._gives_logits[index]))


class _Call:
    """One call of the model, whose layers may take its row in tiles."""

    def __init__(self, record: Record, repeats: Tensor) -> None:
        self.record, self._repeats = record, repeats
        self._seen: Counter[object] = Counter()

    def next_repeats(self, reader: object, tokens: int) -> Tensor:
        start = self._seen[reader] % len(self._repeats)
        self._seen[reader] += tokens
        return self._repeats[start : start + tokens]

    def note_choices(self, index: int, _: nn.Module, arguments: tuple[Tensor, ...]) -> None:
        choices = arguments[1]
        repeats = self.next_repeats(index, len(choices))[:, None].expand(choices.shape)
        self.record.chosen[index].index_add_(0, choices.flatten(), repeats.flatten())
