"""The probe, which finds the fast paths that leave a model's outputs as they are by trying each against the model."""

from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor
from transformers import PreTrainedModel

from instep.data.tokenized.sequence import TokenSequence
from instep.devices.contract import is_installed
from instep.distributed.errors import WorkFailedError
from instep.distributed.world import World
from instep.errors import InputError
from instep.lm.forward.attention import PACKED, current_attention, set_attention, short_spans, unpackable_layers
from instep.lm.forward.layerwise import layerwise
from instep.lm.forward.logprobs import FastPaths, Forward
from instep.lm.forward.patch_layers import fuse, unfuse
from instep.lm.forward.rope import RopeSwitch
from instep.lm.hf.score_head import is_scorer
from instep.lm.lora.trainable_tokens import head_parts
from instep.lm.recurrent.leaks import finding_leaks
from instep.lm.recurrent.patch import mixers, take_recurrence
from instep.lm.recurrent.row import RECURRENCE
from instep.notices import notice

_LENGTHS = (14, 9, 12)
_SHARED = 9
# Relative to the spread of the log-probabilities, which in an untrained model is tiny. Rounding gives about 1e-5.
_TOLERANCE = 5e-4
# Where one of these is installed, the model's own recurrent layers round more in fp32. Leaks have an exact check.
_ROUNDING_LIBRARIES, _TOLERANCE_BESIDE_THEM = ("fla", "mamba_ssm"), 5e-3
# The kinds of layer that hybrids have besides attention.
_HYBRID_LAYERS = {"linear_attention", "mamba", "conv", "hybrid", "mlp", "moe"}
_FALLBACKS = {
    "chunked_head": "This model's logits are computed at every position",
    "packing": "This model's rows are run one at a time",
    "sharing": "This model computes a shared prompt once for each row",
}


def choose_fast_paths(model: PreTrainedModel, world: World, group: World | None = None) -> Forward:
    """Probe the model in fp32, a block at a time. It is left with the attention and the fused layers that passed.

    With a `group`, the result divides its rows among that, unless the model is frozen and doesn't allow it.
    """
    kernels = world.accelerator.layer_kernels()
    unfuse(model)
    take_recurrence(model, on=False)
    with torch.no_grad(), layerwise(model, world, torch.float32), short_spans(model):
        probe = _Probe(model, world)
        fast_paths = FastPaths(packing=True, sharing=True, chunked_head=not is_scorer(model))
        fuse(model, kernels)
        if probe.obstacle(fast_paths):
            unfuse(model)
            fast_paths = _paths_that_work(model, probe)
            is_fused = fuse(model, kernels)
            obstacle = probe.obstacle(fast_paths) if any(world.all_gather_object(is_fused)) else None
            if obstacle:
                notice(f"This model's layers run on torch's own kernels, which is slower: {obstacle}.")
                unfuse(model)
        if group and group.size > 1 and (obstacle := probe.obstacle_to_dividing(fast_paths, group)):
            problem = f"This model's rows can't be divided among {group.size} ranks: {obstacle}."
            if any(parameter.requires_grad for parameter in model.parameters()):
                raise InputError(f"{problem} Pass --context-parallel 1.")
            notice(f"{problem} Each rank runs whole ones, which takes more memory.")
            group = None
        probe.prepare(fast_paths)
    return Forward(model, world, fast_paths).divided_among(group)


def _paths_that_work(model: PreTrainedModel, probe: "_Probe") -> FastPaths:
    fast_paths = FastPaths()
    for path, fallback in _FALLBACKS.items():
        if (path == "sharing" and not fast_paths.packing) or (path == "chunked_head" and is_scorer(model)):
            continue
        candidate = replace(fast_paths, **{path: True})
        if obstacle := probe.obstacle(candidate):
            notice(f"{fallback}, which is slower: {obstacle}.")
        else:
            fast_paths = candidate
    return fast_paths


class _Probe:
    """The model's own outputs on three random rows of unequal length, two of which share a prefix."""

    def __init__(self, model: PreTrainedModel, world: World) -> None:
        self._model, self._world = model, world
        self._own_attention = current_attention(model)
        self._is_hybrid = bool(mixers(model.get_decoder()))
        rounds = self._is_hybrid and world.accelerator.runs_fla and any(map(is_installed, _ROUNDING_LIBRARIES))
        self._tolerance = _TOLERANCE_BESIDE_THEM if rounds else _TOLERANCE
        length = min(max(_LENGTHS), RopeSwitch.of(model.config.get_text_config()).length)
        vocabulary = model.get_input_embeddings().weight.shape[0]
        ids = np.random.RandomState(0).randint(vocabulary // 8, vocabulary // 2, (len(_LENGTHS), length))
        ids[2, :_SHARED] = ids[0, :_SHARED]
        weights = (np.arange(length) > 0).astype(np.float32)
        self._sequences = [TokenSequence(row[:n], weights[:n]) for row, n in zip(ids, _LENGTHS, strict=True)]

        tokens = torch.from_numpy(ids).long()
        inputs = {"input_ids": world.accelerator.send(tokens, world.device), "use_cache": False}
        if is_scorer(model):
            outputs = _scores_everywhere(model, inputs)
        else:
            outputs = model(**inputs).logits.cpu().float().log_softmax(2)[:, :-1].gather(2, tokens[:, 1:, None])
        self._expected = torch.cat([row[: min(n, length) - 1, 0] for row, n in zip(outputs, _LENGTHS, strict=True)])

    def prepare(self, fast_paths: FastPaths) -> None:
        """Set the model's attention and recurrent layers up for packed rows, or for its own."""
        take_recurrence(self._model, on=fast_paths.packing)
        wanted = PACKED if fast_paths.packing else self._own_attention
        if current_attention(self._model) != wanted:
            set_attention(self._model, wanted)

    def obstacle(self, fast_paths: FastPaths) -> str | None:
        """Why some rank can't take these fast paths, or None. All ranks must call it."""
        return next(filter(None, self._world.all_gather_object(self._own_obstacle(fast_paths))), None)

    def obstacle_to_dividing(self, fast_paths: FastPaths, group: World) -> str | None:
        """Likewise for context parallelism, under which a rank that meets one must release those that wait for it."""
        if not fast_paths.packing:
            return "they can't be packed"
        if (heads := getattr(self._model.config.get_text_config(), "num_attention_heads", group.size)) < group.size:
            return f"each needs an attention head, and it has {heads}"
        try:
            own = self._own_obstacle(fast_paths, group)
            reasons = self._world.mark_failed(own) if own else self._world.barrier()
        except WorkFailedError as error:
            reasons = error.reasons
        return reasons[min(reasons)] if reasons else None

    def _own_obstacle(self, fast_paths: FastPaths, group: World | None = None) -> str | None:
        model = self._model
        if fast_paths.chunked_head and head_parts(model.get_output_embeddings()) is None:
            return "its LM head is not a plain linear one"
        if fast_paths.packing and (layers := unpackable_layers(model) - (_HYBRID_LAYERS if self._is_hybrid else set())):
            return f"its {' and '.join(sorted(layers))} layers can't tell packed rows apart"
        if fast_paths.packing and self._is_hybrid and self._world.accelerator.limits.fixed_shapes:
            return "its recurrent layers would have new shapes in every packed row, and this device compiles each"
        try:
            self.prepare(fast_paths)
            forward = Forward(model, self._world, fast_paths).divided_among(group)
            micro = forward.load(self._sequences)
            with finding_leaks(model, None if group else micro[0].inputs.get(RECURRENCE)) as leaking:
                found = forward.values(model, micro) if is_scorer(model) else torch.cat(forward.log_probs(model, micro))
            difference = float((found.cpu() - self._expected).abs().max())
        except Exception as error:  # whatever a model makes of a call that it was not written for
            if isinstance(error, WorkFailedError) or self._world.accelerator.is_out_of_memory(error):
                raise
            return f"the faster way raised {type(error).__name__}: {str(error).splitlines()[0] if str(error) else ''}"
        if leaking:
            return f"its {type(leaking[0]).__name__} layers carry a state from one packed row into the next"
        if difference <= self._tolerance * float(self._expected.std()) + 1e-5:
            return None
        return f"the faster way changed its {'scores' if is_scorer(model) else 'log-probabilities'} by {difference:.1g}"


def _scores_everywhere(model: PreTrainedModel, inputs: dict[str, Any]) -> Tensor:
    """The head's output at every position, of which the model itself returns one a row."""
    outputs: list[Tensor] = []
    config = model.config.get_text_config()
    # Without a pad token, transformers refuses a batch.
    pad = getattr(config, "pad_token_id", None)
    config.pad_token_id = 0
    try:
        with model.score.register_forward_hook(lambda layer, arguments, output: outputs.append(output)):
            model(**inputs)
    finally:
        config.pad_token_id = pad
    return outputs[0].cpu().float()
