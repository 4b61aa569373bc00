"""`ModelSizes`: the numbers of a model that its memory depends on."""

import math
from collections.abc import Sequence
from dataclasses import astuple, dataclass, field, replace
from operator import add
from typing import Any

from transformers import PreTrainedModel

from instep.devices.ops.quantized_moments import is_quantizable
from instep.engine.parallel.placement import Holders, is_quantized
from instep.engine.parallel.strategy import Strategy
from instep.lm import building
from instep.lm.experts.stacks import CHOICES, DOWN, Experts, experts_in
from instep.lm.forward.tileable import candidates, is_mlp
from instep.lm.hf.host_embedding import separable_embedding
from instep.lm.hf.loading import repeated_blocks
from instep.lm.hf.nf4 import Nf4Weight
from instep.lm.hf.score_head import is_scorer
from instep.lm.lora.targets import expert_weights, linear_layers
from instep.lm.memory.recurrent import RecurrentSizes
from instep.lm.memory.vision import TowerSizes
from instep.model_source import stored_quantization

_NF4_BYTES, _DOUBLE_QUANTIZED_BYTES = 0.5 + 4 / 64, 0.5 + 1 / 64 + 4 / 64 / 256
"""Of one weight: four bits, and a scale for every 64, in fp32 or in a byte with an fp32 scale for every 256."""


@dataclass(frozen=True)
class ParameterCount:
    """Numbers of parameters, by how they are held."""

    trained: int = 0
    frozen: int = 0
    quantized: int = 0

    def __add__(self, other: "ParameterCount") -> "ParameterCount":
        return ParameterCount(*map(add, astuple(self), astuple(other)))


@dataclass(frozen=True)
class ExpertRows:
    """The elements of a token's rows in a layer of routed experts, added up over the experts that it chooses."""

    inputs: int = 0
    """Of the experts' input, and of their output."""
    widened: int = 0
    """After the first stack."""
    activated: int = 0
    low_rank: int = 0
    """Inside the adapters."""
    scores: int = 0
    """The router's."""
    has_own_activation: bool = False
    """Whether it is none that the device has in one kernel."""

    @classmethod
    def of(cls, experts: Experts, choices: int) -> "ExpertRows":
        adapters = [adapter for name in (experts.up, DOWN) for adapter in experts.adapters(name)]
        ranks = sum(first.view(first.parameter).shape[2] for first, *_ in adapters if first.parameter is not None)
        widths = *experts.sizes(experts.up), experts.sizes(DOWN)[0], ranks
        inputs, widened, activated, low_rank = (choices * width for width in widths)
        return cls(inputs, widened, activated, low_rank, experts.count, experts.usual_activation() is None)


@dataclass(frozen=True)
class ModelSizes:
    """The sizes of one model that its memory depends on."""

    whole: ParameterCount
    """Of the entire model."""
    block: ParameterCount
    """Of the largest repeated block."""
    outer: ParameterCount
    """Outside the blocks: the embeddings and the head."""
    largest_trained: int
    """The elements of the largest trained tensor."""
    layers: int
    hidden_size: int
    intermediate_size: int
    """Of a block's MLP. In a mixture, of the MLP that all tokens share beside the routed experts."""
    heads: int
    key_heads: int
    head_size: int
    logits: int
    """Outputs for each token: the vocabulary size, or 1 for a scorer."""
    experts: ExpertRows = ExpertRows()
    tiles_mlp: bool = True
    """Whether a block's MLP is a module of its own, and so can run in tiles."""
    in_long_rows: int = 0
    """The trained elements of the matrices whose moments 8-bit AdamW quantizes."""
    moments_in_8_bits: bool = False
    keeps_logit_gradients: bool = False
    """Whether its loss needs log-probabilities before their gradients are known, as all but SFT's do."""
    bytes_per_quantized: float = _NF4_BYTES
    largest_quantized: int = 0
    """The elements of the largest matrix, or stack of experts, that is dequantized at a time."""
    stacked_experts: int = 0
    """The elements of one block's stacks of experts, quantized or not."""
    separable_embedding: int = 0
    """The size of the embedding, if it could stay on the host."""
    recurrent: RecurrentSizes = field(default_factory=RecurrentSizes)
    tower: TowerSizes | None = None
    snapshots: int = 0
    average: bool = False
    samples: bool = False
    """Whether it writes replies, and so needs a KV cache."""
    strategy: Strategy | None = None
    """A frozen model's own, in place of the run's."""

    def with_images(self, tokens: int) -> "ModelSizes":
        """The sizes in a job whose largest image has so many tokens."""
        return replace(self, tower=replace(self.tower, image_tokens=tokens)) if self.tower else self

    @classmethod
    def of(
        cls, spec: building.ModelSpec, *, trains: bool = True, snapshots: int = 0, average: bool = False
    ) -> "ModelSizes":
        """From the model's config alone. `snapshots` and `average` are the copies that its engine will keep."""
        need = cls.of_model(building.build_skeleton(spec), trains=trains, spec=spec)
        return replace(need, snapshots=snapshots, average=average)

    @classmethod
    def of_model(cls, model: PreTrainedModel, *, trains: bool, spec: building.ModelSpec | None = None) -> "ModelSizes":
        """Of a model as it is, or of a skeleton as its `spec` will quantize it."""
        holders = Holders(model)
        config = model.config.get_text_config()
        inner, outer = holders.by_block(repeated_blocks(model))
        trained = {name: p.numel() for name, p in model.named_parameters() if trains and p.requires_grad}
        quantized, bytes_per_quantized = _to_be_quantized(model, spec) if spec and spec.quantize else _quantized(model)

        def count(names: Sequence[str]) -> ParameterCount:
            plain = [holders.get(name) for name in names if name not in trained and name not in quantized]
            return ParameterCount(
                sum(trained.get(name, 0) for name in names),
                sum(parameter.numel() for parameter in plain if not is_quantized(parameter)),
                sum(math.prod(quantized[name]) for name in names if name in quantized),
            )

        blocks, rest = [count(names) for names in inner], count(outer)
        shapes = {name: weight.shape for name, weight in model.named_parameters()} | quantized
        stacks = {name: math.prod(shape) for name, shape in shapes.items() if len(shape) == 3}
        experts = next(iter(experts_in(model.get_decoder())), None)
        embedding = separable_embedding(model, trains=trains)
        heads = _largest(config, "num_attention_heads") or 1
        return cls(
            whole=sum(blocks, rest),
            block=max(
                blocks, key=lambda block: block.trained + block.frozen + block.quantized, default=ParameterCount()
            ),
            outer=rest,
            largest_trained=max(trained.values(), default=0),
            in_long_rows=sum(size for name, size in trained.items() if is_quantizable(holders.get(name).shape)),
            layers=max(1, len(blocks)),
            hidden_size=config.hidden_size,
            intermediate_size=experts.shared_size if experts else _intermediate_size(config),
            experts=ExpertRows.of(experts, _choices(config)) if experts else ExpertRows(),
            heads=heads,
            key_heads=_largest(config, "num_key_value_heads") or heads,
            head_size=_largest(config, "head_dim") or config.hidden_size // heads,
            bytes_per_quantized=bytes_per_quantized,
            largest_quantized=max(map(math.prod, quantized.values()), default=0),
            stacked_experts=max((sum(stacks.get(name, 0) for name in names) for names in inner), default=0),
            separable_embedding=embedding.weight.numel() if embedding else 0,
            tiles_mlp=is_mlp(experts.block) if experts else any(map(is_mlp, candidates(model.get_decoder()))),
            recurrent=RecurrentSizes.of(model),
            tower=TowerSizes.of(model, trains=trains),
            logits=1 if is_scorer(model) else model.get_input_embeddings().weight.shape[0],
        )


def _quantized(model: PreTrainedModel) -> tuple[dict[str, Sequence[int]], float]:
    """The shapes of the 4-bit weights, by the names of their packed bytes, and the bytes of one weight."""
    weights = {f"{name}.packed": each for name, each in model.named_modules() if isinstance(each, Nf4Weight)}
    size = sum(parameter.nbytes for parameter in model.parameters() if is_quantized(parameter))
    count = sum(math.prod(weight.shape) for weight in weights.values())
    return {name: weight.shape for name, weight in weights.items()}, size / max(1, count)


def _to_be_quantized(model: PreTrainedModel, spec: building.ModelSpec) -> tuple[dict[str, Sequence[int]], float]:
    """The same of a skeleton. What a bitsandbytes release holds in 4 bits is taken from its config."""
    stored = stored_quantization(spec.source)
    release = stored.settings if stored and stored.format == "bitsandbytes" else {}
    skipped = [f".{name}." for name in release.get("llm_int8_skip_modules") or ()]
    names = [f"{layer}.weight" for layer in linear_layers(model) if ".lora_" not in layer]
    names = [name for name in names if not any(part in f".{name}" for part in skipped)]
    names += expert_weights(model) if spec.quantize_experts else []
    size = _DOUBLE_QUANTIZED_BYTES if release.get("bnb_4bit_use_double_quant", spec.double_quant) else _NF4_BYTES
    return {name: model.get_parameter(name).shape for name in names}, size


def _intermediate_size(config: Any) -> int:
    sizes = (_largest(config, name) for name in ("moe_intermediate_size", "intermediate_size", "ffn_dim"))
    return next(filter(None, sizes), 4 * config.hidden_size) * _choices(config)


def _choices(config: Any) -> int:
    return max(1, *(_largest(config, name) for name in CHOICES))


def _largest(config: Any, name: str) -> int:
    """A size's largest value among the layers, or 0. Where they differ, a config has a list, or a config for each."""
    layers = config.per_layer_config if getattr(config, "is_heterogeneous", False) else [config]
    sizes = [getattr(layer, name, None) or 0 for layer in layers]
    return max(max(size) if isinstance(size, list | tuple) else size for size in sizes)
