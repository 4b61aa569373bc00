"""A language model made ready to train: loaded, probed, and handed to an engine."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from torch import nn
from torch.optim import Optimizer
from transformers import PreTrainedModel

from instep.distributed.world import World
from instep.engine.engine import Engine, choose_precision
from instep.engine.memory_plan import MemoryPlan
from instep.errors import InputError
from instep.lm.activations import starting_micro_tokens
from instep.lm.forward import Forward
from instep.lm.loading import freeze_other_towers, repeated_blocks, report_randomness
from instep.lm.probe import choose_route
from instep.units import format_bytes

# Besides its fp32 weight, a trained parameter has a gradient and AdamW's two averages.
_TRAINING_BYTES = 12


@dataclass(frozen=True)
class Policy:
    model: PreTrainedModel
    engine: Engine
    forward: Forward


def make_policy(
    model: PreTrainedModel,
    optimizer: Callable[[list[nn.Parameter]], Optimizer],
    world: World,
    *,
    precision: str = "fp32",
    micro_tokens: int | None = None,
    max_grad_norm: float | None = None,
) -> Policy:
    """The model stays in evaluation mode, which is what turns dropout and router jitter off."""
    chosen = choose_precision(world, precision)
    freeze_other_towers(model)
    report_randomness(model)
    trained = sum(parameter.numel() for parameter in model.parameters() if parameter.requires_grad)
    needed = trained * (_TRAINING_BYTES + (chosen != "fp32") * 2)

    with _fitting(world, needed):
        world.accelerator.place(model, world.device)
        forward = choose_route(model, world)
        # Asked beforehand, because a CPU process that takes too much is killed instead of told.
        if needed > world.accelerator.memory().available:
            raise world.accelerator.out_of_memory_error()
        engine = Engine(
            model,
            optimizer,
            world=world,
            precision=chosen,
            working_copies=True,
            max_grad_norm=max_grad_norm,
            blocks=repeated_blocks(model),
        )
        tokens = micro_tokens or starting_micro_tokens(model, forward, world)
    engine.memory_plan = MemoryPlan(tokens, tokens)
    return Policy(model, engine, forward)


@contextmanager
def _fitting(world: World, needed: int) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        if not world.accelerator.is_out_of_memory(error):
            raise
        memory = world.accelerator.memory()
        raise InputError(
            f"The model does not fit in rank {world.rank}'s memory. Besides its weights, training needs "
            f"{format_bytes(needed)} for gradients and the optimizer; {format_bytes(memory.used)} is in use and "
            f"{format_bytes(memory.available)} is left. Raise --max-memory, put fewer processes on this machine, or "
            "take a smaller model."
        ) from None
