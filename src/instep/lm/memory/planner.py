"""The memory planner: what a run needs under each parallel layout, and the fastest layout that fits.

The strategies are `replicate` (DDP), `shard-optimizer` (ZeRO-1) and `shard` (FSDP, or ZeRO-3). Each can be combined
with offloading to the host, and for long rows with activation checkpointing, offloaded activations and tiles.
On one mesh the order of the layouts is known. Meshes are compared by the time of a step, communication included.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Protocol, cast

from instep.distributed.world import World
from instep.engine.parallel.mesh import Mesh, divisors
from instep.engine.parallel.strategy import STRATEGIES, Strategy
from instep.engine.precision import choose_precision
from instep.lm.memory.estimate import MemoryEstimate, estimate
from instep.lm.memory.layout import Layout
from instep.lm.memory.machine import Machine
from instep.lm.memory.sizes import ModelSizes
from instep.lm.memory.step_time import estimate_step
from instep.notices import notice
from instep.units import format_bytes

_WORTH_ANOTHER_MESH = 0.9
"""The fraction of a step's time below which another mesh is taken. The rates behind those times are only assumed."""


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
    asked_for = replace(asked_for, context_parallel=context_parallel)
    layers = trained_layers(needs)
    offloads = [False, True] if offload is None else [offload]
    ladder = asked_for.ladder(layers, on_host=machine.on_host)
    rungs = [(savings, False) for savings in ladder if savings.checkpointed in (0, layers)]
    # A host embedding comes last: each pass then waits for its tokens, and no decode step replays as a graph.
    if not machine.on_host and any(need.separable_embedding for need in needs):
        rungs.append((rungs[-1][0], True))
    presets = {name: replace(asked_for, strategy=name) for name in STRATEGIES}
    presets["shard"] = replace(presets["shard"], shard_size=shard_size)
    return [
        replace(presets[name], offload=offloaded, expected=savings, host_embedding=host_embedding)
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
    needs: Sequence[ModelSizes],
    world: World,
    config: LayoutSettings,
    longest_row: int | None = None,
    step_tokens: float | None = None,
) -> tuple[Layout, str]:
    """The layout for all of a run's models, and the reason, before any is loaded. Every rank gets the same."""
    machine = Machine.of(world, choose_precision(world, config.precision))
    if config.offload and machine.on_host:
        notice("--offload changes nothing here: on the CPU, everything is in the host's memory already.")
    if config.offload_activations and machine.on_host:
        notice("On the CPU, --offload-activations only checkpoints them: they are in the host's memory already.")
    machine = replace(machine, tokens=config.micro_tokens or machine.tokens, longest_row=longest_row)
    machine = replace(machine, micro_tokens=config.micro_tokens, step_tokens=step_tokens)
    return world.broadcast_object(layout_for(needs, machine, config))


def layout_for(needs: Sequence[ModelSizes], machine: Machine, config: LayoutSettings) -> tuple[Layout, str]:
    """The layout with a config's settings, and the reason. It is the first that fits, unless a mesh does better."""
    strategy = config.strategy
    if strategy == "auto" and config.shard_size:
        strategy = "shard"
    savings = config.offload, config.activation_checkpointing, config.offload_activations
    named = cast(Strategy, "replicate" if strategy == "auto" else strategy)
    asked = Mesh(machine.processes, named, config.shard_size, config.context_parallel or 1)
    first, reason = fastest_fitting(needs, machine, strategy, *savings, asked.context_parallel, asked.shard_size)
    if machine.processes == 1 or not trained_layers(needs):
        return first, reason

    ranking = {first: (_hardships(needs, first, machine), _WORTH_ANOTHER_MESH * _seconds(needs, first, machine))}
    for rival in _rivals(needs, machine, config):
        hardships = _hardships(needs, rival, machine)
        # Time alone divides no rows, since all would pay for the longest. Nor does it count on the CPU.
        counts_time = rival.context_parallel == first.context_parallel and not machine.on_host
        if not hardships[0] and (counts_time or hardships < ranking[first][0]):
            ranking.setdefault(rival, (hardships, _seconds(needs, rival, machine)))
    if (best := min(ranking, key=ranking.__getitem__)) == first:
        return first, reason
    use = _describe_use(_for_longest_row(needs, best, machine), machine)
    if ranking[best][0] < ranking[first][0]:
        otherwise = "not fit" if ranking[first][0][0] else f"take {first.describe()}"
        return best, f"it needs {use}; on one rank, the longest row would {otherwise}"
    seconds, instead = (_seconds(needs, layout, machine) for layout in (best, first))
    other = first.describe() + " only where a row needs it" * (first.describe() == best.describe())
    comparison = f"on usual links a step would take {seconds:.2g} s, and {instead:.2g} s under {other}"
    return best, f"the fastest that fits, with {use}; {comparison}"


def _rivals(needs: Sequence[ModelSizes], machine: Machine, config: LayoutSettings) -> Iterator[Layout]:
    """The first layout that fits on each mesh.

    Under `shard` also the first that always checkpoints: its micro-batches are larger, and each gathers the weights.
    """
    for mesh in _open_meshes(needs, machine, config):
        given = config.activation_checkpointing
        for checkpointing in [None, True] if given is None and mesh.strategy == "shard" else [given]:
            savings = config.offload, checkpointing, config.offload_activations
            rival, _ = fastest_fitting(needs, machine, mesh.strategy, *savings, mesh.context_parallel, mesh.shard_size)
            if config.strategy != "auto" or _is_useful(rival.strategy, rival.offload, machine):
                yield rival


def _open_meshes(needs: Sequence[ModelSizes], machine: Machine, config: LayoutSettings) -> list[Mesh]:
    """The meshes that a config leaves to choose from: groups of whole hosts share weights, and rows stay in a host."""
    ranks, host = machine.processes, machine.devices_in_a_host
    if config.shard_size:
        presets = [Mesh(ranks, "shard", config.shard_size)]
    else:
        presets = [Mesh(ranks, name) for name in STRATEGIES if config.strategy in (name, "auto")]
        if config.strategy == "auto":
            presets += [Mesh(ranks, "shard", size) for size in divisors(ranks)[1:-1] if size % host == 0]
    most = min(1 if need.recurrent.layers else need.heads for need in needs)
    degrees = [degree for degree in divisors(math.gcd(ranks, host) if ranks > host else ranks) if degree <= most]
    degrees = [config.context_parallel] if config.context_parallel else degrees
    return [replace(preset, context_parallel=degree) for degree in degrees for preset in presets]


def _hardships(needs: Sequence[ModelSizes], layout: Layout, machine: Machine) -> tuple[bool, bool, bool]:
    """What is worse than any communication, the worst first: not fitting, offloading, and more than checkpointing."""
    is_starved = layout.expected.offloaded or layout.expected.tiled or layout.host_embedding
    return not _for_longest_row(needs, layout, machine).fits(machine), layout.offload, is_starved


def _for_longest_row(needs: Sequence[ModelSizes], layout: Layout, machine: Machine) -> MemoryEstimate:
    return estimate(needs, layout, replace(machine, tokens=machine.longest_row or machine.tokens))


def _seconds(needs: Sequence[ModelSizes], layout: Layout, machine: Machine) -> float:
    return estimate_step(needs, layout, machine).seconds
