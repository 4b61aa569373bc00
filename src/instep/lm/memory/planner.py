"""The memory planner: what a run needs under each parallel layout, and the fastest layout that fits.

The strategies are `replicate` (DDP), `shard-optimizer` (ZeRO-1) and `shard` (FSDP, or ZeRO-3). Each can be combined
with offloading to the host and with activation checkpointing.
"""

from collections.abc import Sequence
from dataclasses import astuple, dataclass, replace
from operator import add
from typing import Any, Protocol

from transformers import PreTrainedModel

from instep.devices import host_memory
from instep.devices.contract import DTYPES
from instep.distributed.world import World
from instep.engine.parallel.placement import Holders, can_shard, is_quantized
from instep.engine.parallel.shards import STAGING_BYTES
from instep.engine.parallel.strategy import STRATEGIES, Strategy
from instep.engine.precision import choose_precision
from instep.lm import building
from instep.lm.hf.loading import repeated_blocks
from instep.lm.hf.score_head import is_scorer
from instep.notices import notice
from instep.units import format_bytes

_FP32 = 4
_ADAM_MOMENTS = 2
_QUANTIZED_BYTES = 0.5 + 4 / 64
"""Of one NF4 weight: four bits, and an fp32 scale for every 64."""
_RUNTIME_ON_HOST = 480_000_000
"""Python with torch and transformers."""
_RUNTIME_ON_DEVICE = 1_000_000_000
"""The driver's context and the libraries' workspaces."""
WORTHWHILE_TOKENS = 2048
"""Smaller micro-batches leave an accelerator idle."""
USABLE = 0.95
"""The fraction of memory that an estimate may fill, since it leaves out the allocator's gaps."""


@dataclass(frozen=True)
class Layout:
    """How a model is placed in memory: its parallel strategy, offloading and activation checkpointing."""

    strategy: Strategy = "replicate"
    offload: bool = False
    activation_checkpointing: bool | None = None
    """None turns it on when a single row does not fit."""

    def for_frozen_model(self) -> "Layout":
        """The layout for a model with no optimizer. Only its weights can be offloaded, and that takes FSDP."""
        return replace(self, strategy="shard") if self.offload else self

    def describe(self) -> str:
        options = {"offload": self.offload, "activation checkpointing": self.activation_checkpointing}
        extras = " and ".join(name for name, is_on in options.items() if is_on)
        return f"{self.strategy} with {extras}" if extras else self.strategy


REPLICATED = Layout()
"""The default: DDP, with nothing offloaded."""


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
    logits: int
    """Outputs for each token: the vocabulary size, or 1 for a scorer."""
    snapshots: int = 0
    average: bool = False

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
            packed = round(sum(p.nbytes for p in frozen if is_quantized(p)) / _QUANTIZED_BYTES)
            plain = [p for p in frozen if not is_quantized(p)]
            to_pack = sum(p.numel() for p in plain if will_quantize and in_block and p.dim() == 2)
            unpacked = sum(p.numel() for p in plain) - to_pack
            return ParameterCount(sum(trained.get(name, 0) for name in names), unpacked, packed + to_pack)

        blocks = [count(names, in_block=True) for names in inner]
        rest = count(outer, in_block=False)
        return cls(
            whole=sum(blocks, rest),
            block=max(blocks, key=lambda block: block.trained + block.frozen, default=ParameterCount()),
            outer=rest,
            largest_trained=max(trained.values(), default=0),
            layers=max(1, len(blocks)),
            hidden_size=config.hidden_size,
            intermediate_size=_intermediate_size(config),
            logits=1 if is_scorer(model) else model.get_input_embeddings().weight.shape[0],
        )


def _intermediate_size(config: Any) -> int:
    sizes = (getattr(config, name, None) for name in ("moe_intermediate_size", "intermediate_size", "ffn_dim"))
    size = next(filter(None, sizes), 4 * config.hidden_size)
    experts = getattr(config, "num_experts_per_tok", None) or 1
    return (max(size) if isinstance(size, list | tuple) else size) * experts


@dataclass(frozen=True)
class Machine:
    """The hardware that a run is planned for, with its precision and micro-batch size."""

    processes: int
    memory: float
    """Bytes for each process."""
    precision: str
    on_host: bool
    """Whether the device is the CPU, from which there is nowhere to offload to."""
    tokens: int
    """In a micro-batch that is large enough to be fast."""
    longest_row: int | None = None
    """The smallest micro-batch that must fit, in tokens. By default `tokens`."""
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
        """The hardware of a running job, as the rank with the least free memory has it now. Every rank calls it."""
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
    """The bytes that one process is expected to need."""

    weights: float
    gradients: float
    optimizer: float
    copies: float
    """Snapshots and averages of the weights."""
    gathered: float
    """All-gathered weights, unreduced gradients and communication buffers that a micro-batch holds for a moment."""
    activations: float
    runtime: float
    host: float
    """Offloaded, and so no part of the total."""
    moved: float
    """Sent to other processes in a step of one micro-batch."""

    @property
    def held(self) -> float:
        """What stays allocated between micro-batches."""
        return self.weights + self.gradients + self.optimizer + self.copies

    @property
    def total(self) -> float:
        return self.held + self.gathered + self.activations + self.runtime


def estimate(needs: Sequence[ModelSizes], layout: Layout, machine: Machine) -> MemoryEstimate:
    """The peak memory of a run's models, with AdamW. They take turns, so only the largest micro-batch counts."""
    each = [_estimate_one(need, layout, machine) for need in needs]
    busiest = max(each, key=lambda one: one.gathered + one.activations)
    additive = ("weights", "gradients", "optimizer", "copies", "host", "moved")
    return replace(busiest, **{name: sum(getattr(one, name) for one in each) for name in additive})


def _estimate_one(need: ModelSizes, layout: Layout, machine: Machine) -> MemoryEstimate:
    size = machine.processes
    compute = DTYPES[machine.precision].itemsize
    trained, frozen = need.whole.trained, need.whole.frozen
    if not trained and machine.can_shard:
        layout = layout.for_frozen_model()
    offload = layout.offload and not machine.on_host
    fsdp = layout.strategy == "shard"
    owned = trained / (1 if layout.strategy == "replicate" else size)
    optimizer = _ADAM_MOMENTS * _FP32 * owned
    copies = ((_FP32 if fsdp else compute) * need.snapshots + (_FP32 if need.average else 0)) * owned
    # The LM head's gradient, the embedding's and their sum.
    gathered = (_FP32 + 2.0 * compute) * need.largest_trained
    others = (size - 1) / size
    if fsdp:
        shard_bytes = _FP32 * owned + compute * frozen / size
        weights, gradients = (0.0, 0.0) if offload else (shard_bytes, _FP32 * owned)
        host = shard_bytes + _FP32 * owned
        # Gathered at once: the outer weights, and the blocks that are prefetched, running and being reduced.
        gathered += compute * (need.outer.trained + need.outer.frozen + 3 * (need.block.trained + need.block.frozen))
        gathered += (compute + _FP32) * need.block.trained
        if machine.on_host:  # the heap rarely finds freed room for the outer gradients' large message
            gathered += _FP32 * need.outer.trained * (1 + 1 / size)
        in_blocks = trained + frozen - need.outer.trained - need.outer.frozen
        gathered_again = in_blocks if trained else 0  # for backward
        moved = others * (compute * (trained + frozen + gathered_again) + _FP32 * trained)
    else:
        masters = 0 if compute == _FP32 or offload else _FP32 * owned
        weights = compute * (trained + frozen) + masters
        gradients = _FP32 * trained
        host = 2 * _FP32 * owned
        moved = others * trained * (_FP32 + (_FP32 if layout.strategy == "replicate" else compute))
        if owned < trained:  # ZeRO-1
            gathered += min(STAGING_BYTES, _FP32 * trained)
    usual = _RUNTIME_ON_HOST if machine.on_host else _RUNTIME_ON_DEVICE
    return MemoryEstimate(
        weights=weights + _QUANTIZED_BYTES * need.whole.quantized,
        gradients=gradients,
        optimizer=0 if offload else optimizer,
        copies=0 if offload else copies,
        gathered=gathered,
        activations=_activations(need, machine, checkpointing=bool(layout.activation_checkpointing)),
        runtime=usual if machine.runtime is None else machine.runtime,
        host=host + optimizer + copies if offload else 0,
        moved=moved,
    )


def _activations(need: ModelSizes, machine: Machine, *, checkpointing: bool) -> float:
    """The activation memory of a micro-batch, with a chunk of logits."""
    compute = DTYPES[machine.precision].itemsize
    # What a gated block keeps for a token: each norm's values in fp32, and the inputs of its matmuls.
    layer = need.hidden_size * (2 * _FP32 + 8 * compute) + 4 * compute * need.intermediate_size
    if not need.whole.trained:
        per_token = layer
    else:
        per_token = 2 * layer + need.layers * (compute * need.hidden_size if checkpointing else layer)
    chunk = min(machine.tokens * need.logits, 2**24 if machine.on_host else 2**29)
    return machine.tokens * per_token + 2 * _FP32 * chunk


def candidates(
    machine: Machine, strategy: str = "auto", offload: bool | None = None, activation_checkpointing: bool | None = None
) -> list[Layout]:
    """The layouts that differ on this machine and have the settings that are given, the fastest first."""
    offloads = [False, True] if offload is None else [offload]
    return [
        Layout(name, offloaded, checkpointing)
        for offloaded in ([False] if machine.on_host else offloads)
        for checkpointing in ([None, True] if activation_checkpointing is None else [activation_checkpointing])
        for name in STRATEGIES
        if name == strategy or (strategy == "auto" and _is_useful(name, offloaded, machine))
    ]


def _is_useful(strategy: Strategy, offload: bool, machine: Machine) -> bool:
    """Whether `auto` should try the strategy. One process has nothing to shard, but FSDP also offloads weights."""
    if strategy == "shard":
        return machine.can_shard and (machine.processes > 1 or offload)
    if strategy == "replicate":  # with offload, every process would make the full update on the same cores
        return machine.processes == 1 or not offload
    return machine.processes > 1


def fastest_fitting(
    needs: Sequence[ModelSizes],
    machine: Machine,
    strategy: str = "auto",
    offload: bool | None = None,
    activation_checkpointing: bool | None = None,
) -> tuple[Layout, str]:
    """The fastest layout that fits, and the reason. Settings that are given are kept.

    If nothing fits, it is the layout that comes closest.
    """
    layouts = candidates(machine, strategy, offload, activation_checkpointing)
    longest = machine.longest_row or machine.tokens
    # Small micro-batches cost less than activation checkpointing or offloading does.
    plain = [layout for layout in layouts if replace(layouts[0], strategy=layout.strategy) == layout]
    trials = [(layout, max(longest, machine.tokens)) for layout in plain] + [(layout, longest) for layout in layouts]
    tried: dict[Layout, MemoryEstimate] = {}
    for layout, tokens in trials:
        tried[layout] = estimate(needs, layout, replace(machine, tokens=tokens))
        if machine.holds(tried[layout]):
            break
    else:
        layout = min(tried, key=lambda each: (not machine.host_holds(tried[each]), tried[each].total))
        use = _describe_use(tried[layout], machine)
        return layout, f"nothing is expected to fit, and this comes closest, with {use}"
    use = _describe_use(tried.pop(layout), machine)
    if layout == layouts[0]:
        return layout, f"{'the fastest, and it' if strategy == 'auto' else 'as asked; it'} needs {use}"
    refused = []
    for other, size in tried.items():
        amount = format_bytes(size.total) if machine.host_holds(size) else f"{format_bytes(size.host)} on the host"
        refused.append(f"{other.describe()} would need {amount}")
    return layout, f"the fastest that fits, with {use}; {', '.join(refused[-3:])}"


def _describe_use(size: MemoryEstimate, machine: Machine) -> str:
    words = f"about {format_bytes(size.total)} of the {format_bytes(machine.memory)} that a process has"
    return f"{words}, and {format_bytes(size.host)} on the host" if size.host else words


class LayoutSettings(Protocol):
    """The settings of a config that a layout depends on."""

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
    needs: Sequence[ModelSizes], world: World, config: LayoutSettings, longest_row: int | None = None
) -> tuple[Layout, str]:
    """The layout for all of a run's models, and the reason, before any is loaded. Every rank gets the same."""
    machine = Machine.of(world, choose_precision(world, config.precision))
    if config.offload and machine.on_host:
        notice("--offload changes nothing here: on the CPU, everything is in the host's memory already.")
    machine = replace(machine, tokens=config.micro_tokens or machine.tokens, longest_row=longest_row)
    choice = fastest_fitting(needs, machine, config.strategy, config.offload, config.activation_checkpointing)
    return world.broadcast_object(choice)
