"""The measurement of an export against the trained model.

The two sides share no weights and no loading code. One is built as training builds it, with the checkpoint's fp32
tensors and its adapter unmerged. The other is loaded from its folder as its card says. Both run on the host in fp32,
with one block in that dtype at a time.
"""

import gc
from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from transformers import GenerationConfig, PreTrainedModel

from instep.devices.contract import DTYPES
from instep.devices.cpu.accelerator import Cpu
from instep.distributed.errors import LostRankError, WorkFailedError
from instep.distributed.world import World
from instep.errors import InstepError
from instep.lm.building import ModelSpec, build_model
from instep.lm.forward.layerwise import layerwise
from instep.lm.hf.loading import is_rearranged, quietly
from instep.lm.hf.score_head import is_scorer
from instep.lm.record import ModelFindings, Prompting
from instep.model_source import stored_quantization
from instep.recipes.export.gap import Gap
from instep.recipes.export.loader import Loader
from instep.recipes.export.relay import relayed
from instep.recipes.export.sample import Sample
from instep.seeds import derive_seed
from instep.text import describe_error
from instep.training.run.record import RunRecord

_ROUNDING_ERROR = 0.3
"""The standard deviation of stochastic rounding's relative error, in units of the dtype's epsilon."""
_NOISE_LENGTH = 100_003
_DTYPE_NAMES = {dtype: name for name, dtype in DTYPES.items()}


class WrongExportError(InstepError):
    """An export is not the model that was trained. The message says how it differs."""


class Measurement:
    """The trained model's outputs on a sample, to hold its exports against. `dtype` is that of the whole model's.

    With a `world`, all ranks make the same calls, and each reads and runs only some of the blocks.
    """

    def __init__(
        self,
        record: RunRecord,
        spec: ModelSpec,
        trained: Mapping[str, Any],
        sample: Sample,
        dtype: torch.dtype,
        world: World | None = None,
    ) -> None:
        self._record, self._sample, self._dtype = record, sample, dtype
        # What was trained without ever being whole and unquantized must be measured so.
        self._deferred = bool(spec.quantize or stored_quantization(spec.source))
        # No rank may hold a copy of the whole model, as loading a rearranged one makes it.
        self._deferred |= world is not None and is_rearranged(spec.source.whole)
        self._outputs = outputs = partial(sample_outputs, sample, world)

        def checkpoint(name: str, own: Tensor) -> Tensor:
            return trained[name].read() if name in trained else own

        def before_and_after(model: PreTrainedModel) -> tuple[Tensor, Tensor]:
            untrained = outputs(model)
            for name, buffer in model.named_buffers():
                buffer.data = checkpoint(name, buffer.data)
            return untrained, outputs(model, checkpoint)

        in_4_bits = before_and_after(build_model(spec, "auto", deferred=world is not None)) if spec.quantize else None
        gc.collect()
        is_merged = bool(spec.source.base and not spec.lora)
        model = build_model(replace(spec, quantize=None), "auto", merged=dtype, deferred=self._deferred or is_merged)
        self._unquantized = before_and_after(model)
        self._as_trained = in_4_bits or self._unquantized
        self._rounding = 0.0
        if dtype != torch.float32:
            noisy = outputs(model, with_rounding_noise(checkpoint, torch.finfo(dtype).eps))
            self._rounding = _distance(noisy, self._unquantized[1])

    def gap(self, folder: Path, loader: Loader) -> Gap:
        """The gap of the export in `folder`. Raises `WrongExportError` if it can't pass for the trained model."""
        try:
            model = loader.load(folder, deferred=self._deferred)
            fault = tokens_fault(folder, self._record, self._sample) or self._pad_token_fault(model)
            outputs = self._outputs(model)
        except Exception as error:  # whatever transformers and peft make of a bad folder
            if Cpu().is_out_of_memory(error) or isinstance(error, LostRankError | WorkFailedError):
                raise
            raise WrongExportError(f"it does not load and run ({describe_error(error)})") from error
        trained = self._as_trained[1]
        untrained, expected = self._as_trained if loader.as_trained else self._unquantized
        gap = Gap(
            quantity="score" if is_scorer(model) else "log-probability",
            rows=self._sample.origin,
            tokens=len(outputs),
            dtype=_DTYPE_NAMES[torch.float32 if loader.is_adapter else self._dtype],
            gap=_distance(outputs, trained),
            largest=float((outputs - trained).abs().max()),
            unquantized_gap=None if loader.as_trained else _distance(outputs, expected),
            rounding=0.0 if loader.is_adapter else self._rounding,
            training=_distance(expected, untrained),
            from_untrained=_distance(outputs, untrained),
        )
        if fault := fault or gap.fault():
            raise WrongExportError(fault)
        return gap

    def _pad_token_fault(self, model: PreTrainedModel) -> str | None:
        """transformers reads a row's score at its last token that is not padding."""
        pad = self._record.findings_as(ModelFindings).pad_token_id
        if is_scorer(model) and model.config.get_text_config().pad_token_id != pad:
            return f"its pad token is not {pad}, so its scores would be read at other tokens"
        return None


def tokens_fault(folder: Path, record: RunRecord, sample: Sample) -> str | None:
    """How the tokenizer, chat template or stop tokens in `folder` differ from the run's, if they do."""
    found = record.findings_as(ModelFindings)
    with quietly():
        if found.head == "lm":
            stops = GenerationConfig.from_pretrained(folder).eos_token_id
            if (stops if isinstance(stops, list) else [stops]) != list(found.stop_ids):
                return f"it stops at {stops}, where the run ends turns with {list(found.stop_ids)}"
        return sample.tokenizer_fault(folder, record.settings_as(Prompting).template_args, found.date)


@torch.no_grad()
def sample_outputs(
    sample: Sample,
    world: World | None,
    model: PreTrainedModel,
    read: Callable[[str, Tensor], Tensor] = lambda name, own: own,
) -> Tensor:
    """For each token of the sample, its log-probability, or a scorer's number at it."""
    width = max(map(len, sample.rows))
    # A causal model never sees what follows a row, so the padding needs no mask.
    ids = torch.tensor([row + row[-1:] * (width - len(row)) for row in sample.rows])
    with quietly(), relayed(model, world, read) if world else layerwise(model, None, torch.float32, read):
        if is_scorer(model):
            values = model.score(model.base_model(input_ids=ids, use_cache=False)[0])[:, 1:]
        else:
            values = model(input_ids=ids, use_cache=False).logits[:, :-1].log_softmax(2).gather(2, ids[:, 1:, None])
    outputs = torch.cat([found[: len(row) - 1, 0] for found, row in zip(values, sample.rows, strict=True)])
    if world and outputs.isnan().any():
        raise ValueError("the model gave NaN, as one does that uses a block's weights outside of it")
    # Only differences of scores mean anything, and the shift that rounding gives to all is too erratic to estimate.
    return outputs - outputs.mean() if is_scorer(model) else outputs


def with_rounding_noise(read: Callable[[str, Tensor], Tensor], epsilon: float) -> Callable[[str, Tensor], Tensor]:
    """`read`, with the errors of rounding to a dtype of this epsilon. It does not use the code that it judges."""
    noise = torch.randn(_NOISE_LENGTH, generator=torch.Generator().manual_seed(0))
    factors = 1 + _ROUNDING_ERROR * epsilon * noise

    def noisy(name: str, own: Tensor) -> Tensor:
        weight = read(name, own).to(torch.float32, copy=True, memory_format=torch.contiguous_format)
        start = derive_seed(0, name) % (_NOISE_LENGTH // 2)
        for piece in weight.view(-1).split(_NOISE_LENGTH - start):
            piece.mul_(factors[start : start + len(piece)])
        return weight

    return noisy


def _distance(one: Tensor, other: Tensor) -> float:
    return float((one - other).abs().mean())
