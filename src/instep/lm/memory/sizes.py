"""`ModelSizes`: the numbers of a model that its memory depends on."""

from collections.abc import Sequence
from dataclasses import astuple, dataclass, replace
from operator import add
from typing import Any

from transformers import PreTrainedModel

from instep.devices.ops.quantized_moments import is_quantizable
from instep.engine.parallel.placement import Holders, is_quantized
from instep.lm import building
from instep.lm.forward.tileable import candidates, is_mlp
from instep.lm.hf.loading import repeated_blocks
from instep.lm.hf.score_head import is_scorer

QUANTIZED_BYTES = 0.5 + 4 / 64
"""Of one NF4 weight: four bits, and an fp32 scale for every 64."""


@dataclass(frozen=True)
class ParameterCount:
    """Numbers of parameters, by how they are held."""

    trained: int = 0
    frozen: int = 0
    quantized: int = 0

    def __add__(self, other: "ParameterCount") -> "ParameterCount":
        return ParameterCount(*map(add, astuple(self), astuple(other)))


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
    """Of a block's MLP, summed over the experts that a token uses."""
    heads: int
    key_heads: int
    head_size: int
    logits: int
    """Outputs for each token: the vocabulary size, or 1 for a scorer."""
    tiles_mlp: bool = True
    """Whether a block's MLP is a module of its own, and so can run in tiles."""
    in_long_rows: int = 0
    """The trained elements of the matrices whose moments 8-bit AdamW quantizes."""
    moments_in_8_bits: bool = False
    snapshots: int = 0
    average: bool = False
    samples: bool = False
    """Whether it writes replies, and so needs a KV cache."""

    @classmethod
    def of(
        cls, spec: building.ModelSpec, *, trains: bool = True, snapshots: int = 0, average: bool = False
    ) -> "ModelSizes":
        """From the model's config alone. `snapshots` and `average` are the copies that its engine will keep."""
        need = cls.of_model(building.build_skeleton(spec), trains=trains, will_quantize=spec.quantize is not None)
        return replace(need, snapshots=snapshots, average=average)

    @classmethod
    def of_model(cls, model: PreTrainedModel, *, trains: bool, will_quantize: bool = False) -> "ModelSizes":
        holders = Holders(model)
        config = model.config.get_text_config()
        inner, outer = holders.by_block(repeated_blocks(model))
        trained = {name: p.numel() for name, p in model.named_parameters() if trains and p.requires_grad}

        def count(names: Sequence[str], *, in_block: bool) -> ParameterCount:
            frozen = [holders.get(name) for name in names if name not in trained]
            packed = round(sum(p.nbytes for p in frozen if is_quantized(p)) / QUANTIZED_BYTES)
            plain = [p for p in frozen if not is_quantized(p)]
            to_pack = sum(p.numel() for p in plain if will_quantize and in_block and p.dim() == 2)
            unpacked = sum(p.numel() for p in plain) - to_pack
            return ParameterCount(sum(trained.get(name, 0) for name in names), unpacked, packed + to_pack)

        blocks = [count(names, in_block=True) for names in inner]
        rest = count(outer, in_block=False)
        heads = _largest(config, "num_attention_heads") or 1
        return cls(
            whole=sum(blocks, rest),
            block=max(blocks, key=lambda block: block.trained + block.frozen, default=ParameterCount()),
            outer=rest,
            largest_trained=max(trained.values(), default=0),
            in_long_rows=sum(size for name, size in trained.items() if is_quantizable(holders.get(name).shape)),
            layers=max(1, len(blocks)),
            hidden_size=config.hidden_size,
            intermediate_size=_intermediate_size(config),
            heads=heads,
            key_heads=_largest(config, "num_key_value_heads") or heads,
            head_size=_largest(config, "head_dim") or config.hidden_size // heads,
            tiles_mlp=any(map(is_mlp, candidates(model.get_decoder()))),
            logits=1 if is_scorer(model) else model.get_input_embeddings().weight.shape[0],
        )


def _intermediate_size(config: Any) -> int:
    sizes = (_largest(config, name) for name in ("moe_intermediate_size", "intermediate_size", "ffn_dim"))
    return next(filter(None, sizes), 4 * config.hidden_size) * (_largest(config, "num_experts_per_tok") or 1)


def _largest(config: Any, name: str) -> int:
    """A size's largest value among the layers, or 0. Where they differ, a config has a list, or a config for each."""
    layers = config.per_layer_config if getattr(config, "is_heterogeneous", False) else [config]
    sizes = [getattr(layer, name, None) or 0 for layer in layers]
    return max(max(size) if isinstance(size, list | tuple) else size for size in sizes)
