"""Generate one reply, a token at a time. The same seed gives the same reply on every device."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from transformers import GenerationConfig, LogitsProcessorList, PreTrainedModel

from instep.distributed.world import World
from instep.seeds import derive_seed


@dataclass(frozen=True)
class Sampling:
    temperature: float
    top_p: float
    repetition_penalty: float = 1.0


def pick_token(logits: Tensor, sampling: Sampling, uniform: float) -> int:
    """The token at `uniform` along the distribution. logits: (vocabulary,), on the host."""
    if sampling.temperature == 0:
        return int(logits.argmax())
    probabilities, tokens = (logits.double() / sampling.temperature).softmax(0).sort(descending=True, stable=True)
    cumulative = probabilities.cumsum(0)
    kept = cumulative[cumulative - probabilities < sampling.top_p]
    return int(tokens[torch.searchsorted(kept, uniform * kept[-1])])


def generate(
    model: PreTrainedModel,
    world: World,
    prompt: Sequence[int],
    *,
    stop_ids: Sequence[int],
    max_new_tokens: int,
    sampling: Sampling,
    seed: int,
    on_token: Callable[[int], None],
) -> None:
    """Calls `on_token` with each token as it is chosen, the one that ends the reply included."""
    accelerator, reply = world.accelerator, list[int]()

    def choose(_: Tensor, scores: Tensor) -> Tensor:
        logits = scores[0].float().cpu().clone()
        if reply and sampling.repetition_penalty != 1:
            said = logits[reply]
            logits[reply] = torch.where(
                said > 0, said / sampling.repetition_penalty, said * sampling.repetition_penalty
            )
        reply.append(pick_token(logits, sampling, derive_seed(seed, len(reply)) / 2**63))
        on_token(reply[-1])
        only_choice = torch.full_like(logits, float("-inf"))
        only_choice[reply[-1]] = 0
        accelerator.end_step()
        return accelerator.send(only_choice[None], world.device)

    padding = accelerator.round_size(len(prompt)) - len(prompt)
    ids = torch.tensor([[stop_ids[0]] * padding + list(prompt)])
    mask = (torch.arange(ids.shape[1]) >= padding).long()[None]
    settings: dict[str, Any] = {}
    if accelerator.limits.fixed_shapes:
        length = accelerator.round_size(ids.shape[1] + max_new_tokens)
        settings = {"cache_implementation": "static", "max_cache_len": length, "disable_compile": True}
    # A fresh config, so that the publisher's sampling settings don't act on top of the ones asked for.
    model.generation_config = GenerationConfig(eos_token_id=list(stop_ids), pad_token_id=stop_ids[0], use_cache=True)
    model.generate(
        input_ids=accelerator.send(ids, world.device),
        attention_mask=accelerator.send(mask, world.device),
        max_new_tokens=max_new_tokens,
        logits_processor=LogitsProcessorList([choose]),
        **settings,
    )
