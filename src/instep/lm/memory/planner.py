"""The memory that a run takes under each way of laying out its models, and the fastest way that fits."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, Protocol

from transformers import PreTrainedModel

from instep.devices import host_memory
from instep.devices.contract import DTYPES
from instep.distributed.world import World
from instep.engine.engine import choose_precision
from instep.engine.parallel.placement import Holders, can_shard, is_quantized
from instep.engine.parallel.shards import STAGING_BYTES
from instep.engine.parallel.strategy import STRATEGIES, Strategy
from instep.lm import building
from instep.lm.hf.loading import repeated_blocks
from instep.lm.hf.score_head import is_scorer
from instep.notices import notice
from instep.units import format_bytes

_FP32 = 4
_ADAMS_COPIES = 2
# Four bits, and a scale for every 64 weights.
_QUANTIZED_BYTES = 0.5 + 4 / 64
# Python with torch and transformers; on an accelerator, the driver's context and the libraries' workspaces.
_RUNTIME_ON_HOST, _RUNTIME_ON_DEVICE = 480_000_000, 1_000_000_000
# Passes shorter than this leave an accelerator idle.
WORTHWHILE_TOKENS = 2048
# The estimate leaves out the allocator's gaps.
USABLE = 0.95


@dataclass(frozen=True)
class Layout:
    strategy: Strategy = "replicate"
    offload: bool = False
    activation_checkpointing: bool | None = None
    """Activation checkpointing. None turns it on when a single row does not fit."""

    def for_frozen_model(self) -> "Layout":
        """It has no optimizer to offload, so its weights go to the host, which takes `shard`."""
        return replace(self, strategy="shard") if self.offload else self

    def describe(self) -> str:
        extras = ["offload"] * self.offload + ["activation checkpointing"] * bool(self.activation_checkpointing)
        return self.strategy + (f" with {' and '.join(extras)}" if extras else "")


@dataclass(frozen=True)
class Count:
    """Numbers of parameters."""

    trained: int = 0
    frozen: int = 0
    quantized: int = 0


@dataclass(frozen=True)
class ModelNeed:
    """What the memory of one model depends on."""

    whole: Count
    block: Count
    """Of the largest repeated block."""
    outer: Count
    """Outside the blocks: the embeddings and the head."""
    largest_trained: int
    layers: int
    width: int
    intermediate_size: int
    """Of a block's feed-forward part, over the experts that a token uses."""
    logits: int
    """For each token: the vocabulary, or 1 for a scorer."""
    snapshots: int = 0
    average: bool = False

    @classmethod
    def of(
        cls, spec: building.ModelSpec, *, trains: bool = True, snapshots: int = 0, average: bool = False
    ) -> "ModelNeed":
        """From the model's config alone. `snapshots` and `average` are the copies that its engine will keep."""
        need = cls.of_model(building.build_skeleton(spec), trains=trains, will_quantize=spec.quantize is not None)
        return replace(need, snapshots=snapshots, average=average)

    @classmethod
    def of_model(cls, model: PreTrainedModel, *, trains: bool, will_quantize: bool = False) -> "ModelNeed":
        holders, config = Holders(model), model.config.get_text_config()
        inner, outer = holders.by_block(repeated_blocks(model))
        trained = {name: p.numel() for name, p in model.named_parameters() if trains and p.requires_grad}

        def count(names: Sequence[str], *, in_block: bool) -> Count:
            frozen = [holders.get(name) for name in names if name not in trained]
            packed = round(sum(p.nbytes for p in frozen if is_quantized(p)) / _QUANTIZED_BYTES)
            plain = [p for p in frozen if not is_quantized(p)]
            to_pack = sum(p.numel() for p in plain if will_quantize and in_block and p.dim() == 2)
            return Count(
                sum(trained.get(name, 0) for name in names), sum(p.numel() for p in plain) - to_pack, packed + to_pack
            )

        blocks, rest = [count(names, in_block=True) for names in inner], count(outer, in_block=False)
        parts, embeddings = [*blocks, rest], model.get_input_embeddings()
        return cls(
            whole=Count(sum(p.trained for p in parts), sum(p.frozen for p in parts), sum(p.quantized for p in parts)),
            block=max(blocks, key=lambda block: block.trained + block.frozen, default=Count()),
            outer=rest,
            largest_trained=max(trained.values(), default=0),
            layers=max(1, len(blocks)),
            width=config.hidden_size,
            intermediate_size=_inner_width(config),
            logits=1 if is_scorer(model) else embeddings.weight.shape[0],
        )


def _inner_width(config: Any) -> int:
    widths = (getattr(config, name, None) for name in ("moe_intermediate_size", "intermediate_size", "ffn_dim"))
    width = next(filter(None, widths), 4 * config.hidden_size)
    experts = getattr(config, "num_experts_per_tok", None) or 1
    return (max(width) if isinstance(width, list | tuple) else width) * experts


@dataclass(frozen=True)
class Machine:
    processes: int
    memory: float
    """Bytes for each process."""
    precision: str
    on_host: bool
    """Whether the device is the CPU, from which there is nowhere to offload to."""
    tokens: int
    """In a pass that is long enough to be fast."""
    longest_row: int | None = None
    """The shortest pass that can't be avoided. By default `tokens`."""
    runtime: float | None = None
    """What a process takes before it loads a model. By default what is usual."""
    can_shard: bool = True
    """Whether FSDP2 runs on the device."""
    host_memory: float | None = None
    """Bytes that each process may offload, where that is known."""

    def holds(self, estimate: "MemoryEstimate") -> bool:
        return estimate.total <= USABLE * self.memory and self.host_holds(estimate)

    def host_holds(self, estimate: "MemoryEstimate") -> bool:
        return self.host_memory is None or estimate.host <= USABLE * self.host_memory

    @classmethod
    def of(cls, world: World, precision: str) -> "Machine":
        """As it is now, on the rank with the least room. Every rank calls it."""
        found = world.all_gather_object((world.accelerator.memory(), host_memory.free_bytes() // world.local_size))
        memory = min((memory for memory, _ in found), key=lambda memory: memory.available)
        return cls(
            world.size,
            memory.used + memory.available,
            precision,
            on_host=world.device.type == "cpu",
            tokens=min(world.accelerator.fastest_micro_tokens, WORTHWHILE_TOKENS),
            runtime=memory.used,
            can_shard=can_shard(world),
            host_memory=min(host for _, host in found),
        )


@dataclass(frozen=True)
class MemoryEstimate:
    """Bytes for one process."""

    weights: float
    gradients: float
    optimizer: float
    copies: float
    """Snapshots and averages of the weights."""
    gathered: float
    """Whole weights and gradients that a pass holds for a moment, and buffers for messages."""
    activations: float
    runtime: float
    host: float
    """Offloaded, and so no part of the total."""
    moved: float
    """Sent to other processes in a step of one pass."""

    @property
    def held(self) -> float:
        """Between passes."""
        return self.weights + self.gradients + self.optimizer + self.copies

    @property
    def total(self) -> float:
        return self.held + self.gathered + self.activations + self.runtime


def estimate(needs: Sequence[ModelNeed], layout: Layout, machine: Machine) -> MemoryEstimate:
    """At the peak of a pass, with AdamW. The models take turns, so only the largest pass counts."""
    each = [_estimate_one(need, layout, machine) for need in needs]
    busiest = max(each, key=lambda one: one.gathered + one.activations)
    sums = {
        name: sum(getattr(one, name) for one in each)
        for name in ("weights", "gradients", "optimizer", "copies", "host", "moved")
    }
    return replace(busiest, **sums)


def _estimate_one(need: ModelNeed, layout: Layout, machine: Machine) -> MemoryEstimate:
    size, compute = machine.processes, DTYPES[machine.precision].itemsize
    trained, frozen = need.whole.trained, need.whole.frozen
    layout = layout.for_frozen_model() if not trained and machine.can_shard else layout
    offload, shards = layout.offload and not machine.on_host, layout.strategy == "shard"
    own = trained / (1 if layout.strategy == "replicate" else size)
    optimizer = _ADAMS_COPIES * _FP32 * own
    copies = ((_FP32 if shards else compute) * need.snapshots + _FP32 * need.average) * own
    # The output layer's gradient, the embedding's and their sum.
    gathered = (_FP32 + 2.0 * compute) * need.largest_trained
    others = (size - 1) / size
    if shards:
        divided = _FP32 * own + compute * frozen / size
        weights, gradients = (0.0, 0.0) if offload else (divided, _FP32 * own)
        host = divided + _FP32 * own
        # The outer weights stay whole through a pass. One block runs while the next arrives and the last is reduced.
        gathered += compute * (need.outer.trained + need.outer.frozen + 3 * (need.block.trained + need.block.frozen))
        gathered += (compute + _FP32) * need.block.trained
        if machine.on_host:  # the heap rarely finds freed room for the outer gradients' large message
            gathered += _FP32 * need.outer.trained * (1 + 1 / size)
        in_blocks = trained + frozen - need.outer.trained - need.outer.frozen
        moved = others * (compute * (trained + frozen + in_blocks * bool(trained)) + _FP32 * trained)
    else:
        masters = _FP32 * own * (compute != _FP32 and not offload)
        weights, gradients, host = compute * (trained + frozen) + masters, _FP32 * trained, 2 * _FP32 * own
        moved = others * trained * (_FP32 + (_FP32 if layout.strategy == "replicate" else compute))
        gathered += min(STAGING_BYTES, _FP32 * trained) * (own < trained)
    usual = _RUNTIME_ON_HOST if machine.on_host else _RUNTIME_ON_DEVICE
    return MemoryEstimate(
        weights=weights + _QUANTIZED_BYTES * need.whole.quantized,
        gradients=gradients,
        optimizer=0 if offload else optimizer,
        copies=0 if offload else copies,
        gathered=gathered,
        activations=_activations(need, machine, activation_checkpointing=bool(layout.activation_checkpointing)),
        runtime=usual if machine.runtime is None else machine.runtime,
        host=host + optimizer + copies if offload else 0,
        moved=moved,
    )


def _activations(need: ModelNeed, machine: Machine, *, activation_checkpointing: bool) -> float:
    compute = DTYPES[machine.precision].itemsize
    # What a gated block keeps for a token: each norm's values in fp32, and the inputs of its products.
    layer = need.width * (2 * _FP32 + 8 * compute) + 4 * compute * need.intermediate_size
    if not need.whole.trained:
        per_token = layer
    else:
        per_token = 2 * layer + need.layers * (compute * need.width if activation_checkpointing else layer)
    chunk = min(machine.tokens * need.logits, 2**24 if machine.on_host else 2**29)
    return machine.tokens * per_token + 2 * _FP32 * chunk


def candidates(machine: Machine) -> list[Layout]:
    """The layouts that differ on this machine, the fastest first."""
    return _allowed(machine, "auto", None, None)


def _allowed(
    machine: Machine, strategy: str, offload: bool | None, activation_checkpointing: bool | None
) -> list[Layout]:
    offloads = [False] if machine.on_host else [False, True] if offload is None else [offload]
    return [
        Layout(name, offloaded, recomputed)
        for offloaded in offloads
        for recomputed in ([None, True] if activation_checkpointing is None else [activation_checkpointing])
        for name in STRATEGIES
        if name == strategy or (strategy == "auto" and _is_of_use(name, offloaded, machine))
    ]


def _is_of_use(strategy: Strategy, offload: bool, machine: Machine) -> bool:
    """Alone there is nothing to divide, but offloading under `shard` takes the weights to the host too."""
    if strategy == "shard":
        return machine.can_shard and (machine.processes > 1 or offload)
    if strategy == "replicate":  # with offload, every process would make the whole update on the same cores
        return machine.processes == 1 or not offload
    return machine.processes > 1


def fastest_fitting(
    needs: Sequence[ModelNeed],
    machine: Machine,
    strategy: str = "auto",
    offload: bool | None = None,
    activation_checkpointing: bool | None = None,
) -> tuple[Layout, str]:
    """What is not given is chosen, with the reason. If nothing fits, it is the layout that comes closest."""
    layouts, longest = (
        _allowed(machine, strategy, offload, activation_checkpointing),
        machine.longest_row or machine.tokens,
    )
    # Short passes cost less than recomputing or offloading does.
    plain = [layout for layout in layouts if replace(layouts[0], strategy=layout.strategy) == layout]
    trials = [(layout, max(longest, machine.tokens)) for layout in plain] + [(layout, longest) for layout in layouts]
    tried: dict[Layout, MemoryEstimate] = {}
    for layout, tokens in trials:
        tried[layout] = estimate(needs, layout, replace(machine, tokens=tokens))
        if machine.holds(tried[layout]):
            break
    else:
        layout = min(tried, key=lambda each: (not machine.host_holds(tried[each]), tried[each].total))
        return layout, f"nothing is expected to fit, and this comes closest, with {_use(tried[layout], machine)}"
    use = _use(tried.pop(layout), machine)
    if layout == layouts[0]:
        return layout, f"{'the fastest, and it' if strategy == 'auto' else 'as asked; it'} needs {use}"
    refused = [
        f"{other.describe()} would need "
        + (format_bytes(size.total) if machine.host_holds(size) else f"{format_bytes(size.host)} on the host")
        for other, size in tried.items()
    ]
    return layout, f"the fastest that fits, with {use}; {', '.join(refused[-3:])}"


def _use(size: MemoryEstimate, machine: Machine) -> str:
    words = f"about {format_bytes(size.total)} of the {format_bytes(machine.memory)} that a process has"
    return words + f", and {format_bytes(size.host)} on the host" * bool(size.host)


class Wishes(Protocol):
    """The hardware settings that a layout depends on."""

    @property
    def precision(self) -> str: ...
    @property
    def strategy(self) -> str: ...
    @property
    def offload(self) -> bool | None: ...
    @property
    def activation_checkpointing(self) -> bool | None: ...
    @property
    def micro_tokens(self) -> int | None: ...


def choose_layout(
    needs: Sequence[ModelNeed], world: World, config: Wishes, longest_row: int | None = None
) -> tuple[Layout, str]:
    """For all of a run's models, before any is loaded. Every rank calls it, and gets the same."""
    machine = Machine.of(world, choose_precision(world, config.precision))
    if config.offload and machine.on_host:
        notice("--offload changes nothing here: on the CPU, everything is in the host's memory already.")
    machine = replace(machine, tokens=config.micro_tokens or machine.tokens, longest_row=longest_row)
    choice = fastest_fitting(needs, machine, config.strategy, config.offload, config.activation_checkpointing)
    return world.broadcast_object(choice)
