"""`LanguageModel`: a transformers model with the engine that runs it, ready to train or to evaluate."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from functools import partial

from torch import nn
from torch.optim import Optimizer
from transformers import PreTrainedModel

from instep.data.images.processor import ImageProcessor
from instep.devices.contract import DTYPES
from instep.distributed.world import World
from instep.engine.engine import Engine
from instep.engine.microbatch.budget import MemoryPlan
from instep.engine.parallel.mesh import Mesh
from instep.engine.parallel.placement import SHARDS_QUANTIZED
from instep.engine.precision import choose_precision
from instep.errors import InputError
from instep.lm.arithmetic import Arithmetic
from instep.lm.experts.balance import MixtureEngine
from instep.lm.experts.routers import Routers
from instep.lm.forward.layerwise import layerwise, place_if_room
from instep.lm.forward.logprobs import Forward
from instep.lm.forward.probe import choose_fast_paths
from instep.lm.forward.tileable import finding_tileable
from instep.lm.hf.host_embedding import keep_on_host, separable_embedding
from instep.lm.hf.loading import freeze_other_towers, repeated_blocks, report_randomness
from instep.lm.hf.mapped_files import require_unchanged_files
from instep.lm.memory.activations import Activations
from instep.lm.memory.estimate import estimate
from instep.lm.memory.layout import REPLICATED, Layout
from instep.lm.memory.machine import Machine
from instep.lm.memory.micro_batch import MicroBatchSize, bytes_kept_per_token
from instep.lm.memory.sizes import ModelSizes
from instep.lm.vision.row import Vision
from instep.notices import notice
from instep.units import format_bytes


@dataclass(frozen=True)
class LanguageModel:
    """A model with its engine and its forward pass. It may be a policy, a reward model or a critic."""

    model: PreTrainedModel
    """The transformers model. Use its weights only inside the functions that the engine calls."""
    engine: Engine
    forward: Forward
    micro_batch_size: MicroBatchSize
    arithmetic: Arithmetic
    """A recipe adds each pass of a step to it, for `mfu`."""


def make_language_model(
    model: PreTrainedModel,
    optimizer: Callable[[list[nn.Parameter]], Optimizer] | None,
    world: World,
    *,
    precision: str = "fp32",
    micro_tokens: int | None = None,
    max_grad_norm: float | None = None,
    layout: Layout = REPLICATED,
    moments_in_8_bits: bool = False,
    aux_loss_coef: float = 0.0,
    images: ImageProcessor | None = None,
    image_tokens: int = 0,
    train_vision: bool = False,
) -> LanguageModel:
    """Check that the model fits, choose its fast paths and give it to a new engine. Every rank calls it.

    The model may be in any dtype. Without an optimizer it is frozen, and held in the compute precision. It stays in
    evaluation mode, which is what turns dropout and router jitter off. With the processor of its `images`, it takes
    sequences that hold some, and keeps room for the largest, of `image_tokens`.
    """
    precision = choose_precision(world, precision)
    trains = optimizer is not None
    if not trains:
        model.requires_grad_(False)
    else:
        is_all_trained = all(parameter.requires_grad for parameter in model.parameters())
        if is_all_trained and not train_vision and freeze_other_towers(model):
            unless = ", unless you pass --train-vision" if images else ""
            notice(f"Only the language model is trained. The model's other towers stay as they are{unless}.")
        report_randomness(model)
    routers = Routers.of(model, with_scores=aux_loss_coef > 0) if trains else None
    need, arithmetic = ModelSizes.of_model(model, trains=trains), Arithmetic(model)
    need = replace(need, moments_in_8_bits=moments_in_8_bits).with_images(image_tokens)
    machine = Machine.of(world, precision)
    if not trains and machine.can_shard:
        layout = layout.for_frozen_model()
    expected = estimate([need], layout, machine)
    on_host = expected.host - expected.host_activations  # activations that find no room stay on the device
    if not machine.host_holds(on_host):
        raise InputError(
            f"Offloading needs {format_bytes(on_host)} of the host's memory for each process, and each has "
            f"{format_bytes(machine.host_memory or 0)}. Use more machines, or train adapters (--lora-rank)."
        )
    if layout.strategy == "shard" and need.whole.quantized and not SHARDS_QUANTIZED:
        notice("Each device holds all 4-bit weights: sharding or offloading them needs torch 2.13.")

    try:
        if layout.strategy != "shard" and not layout.host_embedding:
            place_if_room(model, world, expected.total - expected.runtime)  # so that it never sets the run's peak
        group = Mesh(world.size, context_parallel=layout.context_parallel).context_group(world)
        forward = choose_fast_paths(model, world, group)
        layout = replace(layout, context_parallel=forward.context_parallel)
        with layerwise(model, world, DTYPES[precision]), finding_tileable(model) as tileable:
            kept = bytes_kept_per_token(model, forward.divided_among(None), world)
        if layout.host_embedding and (embedding := separable_embedding(model, trains=trains)):
            keep_on_host(embedding, world, DTYPES[precision])
        world.accelerator.release_memory()
        # Asked beforehand, because a CPU process that takes too much is killed instead of told.
        present = sum(p.nbytes for p in model.parameters() if p.device.type == world.device.type)
        fits = expected.held - present <= world.accelerator.memory().available
        for shortage in world.all_gather_object(None if fits else _shortage(world, layout, expected.held)):
            if shortage is not None:
                raise shortage
        forward.routers, forward.vision = routers, Vision(model, world, images) if images else None
        engine = (partial(MixtureEngine, routers, aux_loss_coef) if routers else Engine)(
            model,
            optimizer,
            world=world,
            precision=precision,
            working_copies=True,
            max_grad_norm=max_grad_norm,
            blocks=repeated_blocks(model),
            strategy=layout.strategy,
            shard_size=layout.shard_size,
            offload=layout.offload,
            context_parallel=layout.context_parallel,
        )
    except Exception as error:
        if not world.accelerator.is_out_of_memory(error):
            raise
        raise _shortage(world, layout, expected.held) from None
    require_unchanged_files(model)
    world.accelerator.release_memory()
    engine.memory_plan = MemoryPlan(
        recompute=bool(layout.activation_checkpointing),
        may_recompute=layout.activation_checkpointing is not False,
        offload=layout.offload_activations,
    )
    engine.saver.tileable = tileable
    activations = Activations(need, machine, kept / need.layers, context_parallel=layout.context_parallel)
    lm = LanguageModel(model, engine, forward, MicroBatchSize(expected.gathered, activations, layout), arithmetic)
    size_micro_batches([lm], micro_tokens)
    return lm


def size_micro_batches(models: Iterable[LanguageModel], micro_tokens: int | None) -> None:
    """Size micro-batches by the memory that is free now. Call it again once a run's other models and copies exist."""
    for lm in models:
        lm.micro_batch_size.configure(lm.engine, micro_tokens)


def _shortage(world: World, layout: Layout, needed: float) -> InputError:
    memory = world.accelerator.memory()
    return InputError(
        f"The model does not fit in rank {world.rank}'s memory. Under {layout.describe()}, its weights, with any "
        f"gradients and optimizer state, need {format_bytes(needed)}; {format_bytes(memory.used)} is in use and "
        f"{format_bytes(memory.available)} is left. Raise --max-memory, shard it over more devices, train adapters "
        "(--lora-rank), or take a smaller model. `instep plan` shows what would fit."
    )
