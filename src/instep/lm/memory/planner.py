"""The memory planner: what a run needs under each parallel layout, and the fastest layout that fits.

The strategies are `replicate` (DDP), `shard-optimizer` (ZeRO-1) and `shard` (FSDP, or ZeRO-3). Each can be combined
with offloading to the host, and for long rows with activation checkpointing, offloaded activations and tiles.
"""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, Protocol

from instep.distributed.world import World
from instep.engine.parallel.mesh import Mesh
from instep.engine.parallel.strategy import STRATEGIES, Strategy
from instep.engine.precision import choose_precision
from instep.lm.memory.estimate import MemoryEstimate, estimate
from instep.lm.memory.layout import Layout
from instep.lm.memory.machine import Machine
from instep.lm.memory.sizes import ModelSizes
from instep.notices import notice
from instep.units import format_bytes


def candidates(
    needs: Sequence[ModelSizes],
    machine: Machine,
    strategy: str = "auto",
    offload: bool | None = None,
    activation_checkpointing: bool | None = None,
    offload_activations: bool | None = None,
    context_parallel: int = 1,
    shard_size: int | None = None,
) -> list[Layout]:
    """The layouts that differ on this machine and have the settings that are given, the fastest first.

    They checkpoint all layers or none.
    """
    asked_for = Layout(activation_checkpointing=activation_checkpointing, offload_activations=offload_activations)
    asked_for = replace(asked_for, context_parallel=context_parallel, shard_size=shard_size)
    layers = trained_layers(needs)
    offloads = [False, True] if offload is None else [offload]
    ladder = asked_for.ladder(layers, on_host=machine.on_host)
    rungs = [(savings, False) for savings in ladder if savings.checkpointed in (0, layers)]
    # A host embedding comes last: each pass then waits for its tokens, and no decode step replays as a graph.
    if not machine.on_host and any(need.separable_embedding for need in needs):
        rungs.append((rungs[-1][0], True))
    return [
        replace(asked_for, strategy=name, offload=offloaded, expected=savings, host_embedding=host_embedding)
        for offloaded in ([False] if machine.on_host else offloads)
        for savings, host_embedding in rungs
        for name in STRATEGIES
        if name == strategy or (strategy == "auto" and _is_useful(name, offloaded, machine))
    ]


def trained_layers(needs: Sequence[ModelSizes]) -> int:
    """The layers of the deepest model that trains."""
    return max((need.layers for need in needs if need.whole.trained), default=0)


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
    offload_activations: bool | None = None,
    context_parallel: int = 1,
    shard_size: int | None = None,
) -> tuple[Layout, str]:
    """The fastest layout that fits, and the reason. Settings that are given are kept.

    If nothing fits, it is the layout that comes closest.
    """
    settings = strategy, offload, activation_checkpointing, offload_activations, context_parallel, shard_size
    layouts = candidates(needs, machine, *settings)
    longest = machine.longest_row or machine.tokens
    # Small micro-batches cost less than activation checkpointing or offloading does.
    plain = [layout for layout in layouts if replace(layouts[0], strategy=layout.strategy) == layout]
    trials = [(layout, max(longest, machine.tokens)) for layout in plain] + [(layout, longest) for layout in layouts]
    tried: dict[Layout, MemoryEstimate] = {}
    for layout, tokens in trials:
        tried[layout] = estimate(needs, layout, replace(machine, tokens=tokens))
        if tried[layout].fits(machine):
            break
    else:
        layout = min(tried, key=lambda each: (not machine.host_holds(tried[each].host), tried[each].total))
        use = _describe_use(tried[layout], machine)
        return layout, f"nothing is expected to fit, and this comes closest, with {use}"
    del tried[layout]
    fitted = replace(machine, tokens=tokens)
    layout = _with_fewest_savings(needs, layout, fitted)
    use = _describe_use(estimate(needs, layout, fitted), machine)
    if 0 < layout.expected.checkpointed < trained_layers(needs):
        use += f", when the longest row checkpoints {layout.expected.checkpointed} of {trained_layers(needs)} layers"
    if layout == layouts[0]:
        return layout, f"{'the fastest, and it' if strategy == 'auto' else 'as asked; it'} needs {use}"
    refused = []
    for other, size in tried.items():
        amount = format_bytes(size.total) if machine.host_holds(size.host) else f"{format_bytes(size.host)} on the host"
        refused.append(f"{other.describe()} would need {amount}")
    return layout, f"the fastest that fits, with {use}; {', '.join(refused[-3:])}"


def _with_fewest_savings(needs: Sequence[ModelSizes], fitting: Layout, machine: Machine) -> Layout:
    ladder = fitting.ladder(trained_layers(needs), on_host=machine.on_host)
    layouts = (replace(fitting, expected=savings) for savings in ladder)
    return next(layout for layout in layouts if estimate(needs, layout, machine).fits(machine))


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
    def shard_size(self) -> int | None: ...
    @property
    def offload(self) -> bool | None: ...
    @property
    def activation_checkpointing(self) -> bool | None: ...
    @property
    def offload_activations(self) -> bool | None: ...
    @property
    def context_parallel(self) -> int | None: ...
    @property
    def micro_tokens(self) -> int | None: ...


def choose_layout(
    needs: Sequence[ModelSizes], world: World, config: LayoutSettings, longest_row: int | None = None
) -> tuple[Layout, str]:
    """The layout for all of a run's models, and the reason, before any is loaded. Every rank gets the same."""
    machine = Machine.of(world, choose_precision(world, config.precision))
    if config.offload and machine.on_host:
        notice("--offload changes nothing here: on the CPU, everything is in the host's memory already.")
    if config.offload_activations and machine.on_host:
        notice("On the CPU, --offload-activations only checkpoints them: they are in the host's memory already.")
    machine = replace(machine, tokens=config.micro_tokens or machine.tokens, longest_row=longest_row)
    return world.broadcast_object(layout_for(needs, machine, config))


def layout_for(needs: Sequence[ModelSizes], machine: Machine, config: LayoutSettings) -> tuple[Layout, str]:
    """`fastest_fitting`, with a config's settings."""
    strategy: Any = "shard" if config.strategy == "auto" and config.shard_size else config.strategy
    mesh = Mesh(machine.processes, strategy.replace("auto", "shard"), config.shard_size, config.context_parallel or 1)
    settings = strategy, config.offload, config.activation_checkpointing, config.offload_activations
    return fastest_fitting(needs, machine, *settings, mesh.context_parallel, mesh.shard_size)
