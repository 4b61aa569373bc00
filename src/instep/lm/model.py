"""A language model made ready to train or to run: probed, and handed to an engine."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace

from torch import nn
from torch.optim import Optimizer
from transformers import PreTrainedModel

from instep.devices.contract import DTYPES
from instep.distributed.world import World
from instep.engine.engine import Engine, choose_precision
from instep.engine.microbatch.budget import MemoryPlan
from instep.errors import InputError
from instep.lm.forward.logprobs import Forward
from instep.lm.forward.probe import choose_fast_paths
from instep.lm.hf.loading import freeze_other_towers, repeated_blocks, report_randomness
from instep.lm.memory.activations import MicroBatchSize, bytes_per_token
from instep.lm.memory.planner import Layout, Machine, ModelNeed, estimate
from instep.notices import notice
from instep.units import format_bytes

_REPLICATED = Layout()


@dataclass(frozen=True)
class LanguageModel:
    model: PreTrainedModel
    """Use its weights only inside the functions that the engine calls."""
    engine: Engine
    forward: Forward
    micro_batch_size: MicroBatchSize


def make_language_model(
    model: PreTrainedModel,
    optimizer: Callable[[list[nn.Parameter]], Optimizer] | None,
    world: World,
    *,
    precision: str = "fp32",
    micro_tokens: int | None = None,
    max_grad_norm: float | None = None,
    layout: Layout = _REPLICATED,
) -> LanguageModel:
    """The model may be in any dtype. Without an optimizer it is frozen, and held in the precision of the passes.

    It stays in evaluation mode, which is what turns dropout and router jitter off.
    """
    chosen, trains = choose_precision(world, precision), optimizer is not None
    if not trains:
        model.requires_grad_(False)
    else:
        if all(parameter.requires_grad for parameter in model.parameters()):
            freeze_other_towers(model)
        report_randomness(model)
    need, machine = ModelNeed.of_model(model, trains=trains), Machine.of(world, chosen)
    layout = layout.for_frozen_model() if not trains and machine.can_shard else layout
    expected = estimate([need], layout, machine)
    if not machine.host_holds(expected):
        raise InputError(
            f"Offloading needs {format_bytes(expected.host)} of the host's memory for each process, and each has "
            f"{format_bytes(machine.host_memory or 0)}. Use more machines, or train adapters (--lora-rank)."
        )
    if layout.strategy == "shard" and need.whole.quantized:
        notice("Under --strategy shard, 4-bit weights are neither divided nor offloaded. Each device holds them all.")

    with _fitting(world, layout, expected.held):
        forward = choose_fast_paths(model, world)
        per_token = bytes_per_token(
            model,
            forward,
            world,
            DTYPES[chosen],
            trains=trains,
            activation_checkpointing=bool(layout.activation_checkpointing),
        )
        world.accelerator.release_memory()
        # Asked beforehand, because a CPU process that takes too much is killed instead of told.
        present = sum(p.nbytes for p in model.parameters() if p.device.type == world.device.type)
        fits = expected.held - present <= world.accelerator.memory().available
        for shortage in filter(
            None, world.all_gather_object(None if fits else _shortage(world, layout, expected.held))
        ):
            raise shortage
        engine = Engine(
            model,
            optimizer,
            world=world,
            precision=chosen,
            working_copies=True,
            max_grad_norm=max_grad_norm,
            blocks=repeated_blocks(model),
            strategy=layout.strategy,
            offload=layout.offload,
        )
    world.accelerator.release_memory()
    engine.memory_plan = MemoryPlan(
        recompute=bool(layout.activation_checkpointing), may_recompute=layout.activation_checkpointing is not False
    )
    policy = LanguageModel(model, engine, forward, MicroBatchSize(int(expected.gathered), per_token))
    size_micro_batches([policy], micro_tokens)
    return policy


def size_micro_batches(policies: Iterable[LanguageModel], micro_tokens: int | None) -> None:
    """Size the passes by the memory that is free now. Call it again once a run's other models and copies exist."""
    for policy in policies:
        tokens = micro_tokens or policy.micro_batch_size.fitting_tokens(policy.engine.world)
        policy.engine.memory_plan = replace(policy.engine.memory_plan, step_cost=tokens, map_cost=tokens)


@contextmanager
def _fitting(world: World, layout: Layout, needed: float) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        if not world.accelerator.is_out_of_memory(error):
            raise
        raise _shortage(world, layout, needed) from None


def _shortage(world: World, layout: Layout, needed: float) -> InputError:
    memory = world.accelerator.memory()
    return InputError(
        f"The model does not fit in rank {world.rank}'s memory. Under {layout.describe()}, its weights, with any "
        f"gradients and optimizer state, need {format_bytes(needed)}; {format_bytes(memory.used)} is in use and "
        f"{format_bytes(memory.available)} is left. Raise --max-memory, shard it over more devices, train adapters "
        "(--lora-rank), or take a smaller model. `instep plan` shows what would fit."
    )
