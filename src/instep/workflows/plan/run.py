"""What a run would take on each device under each layout, from the models' configs alone."""

import math
import shutil
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Literal

from instep.data.chat.tokenizer import DEFAULT_MAX_LENGTH, load_tokenizer
from instep.data.prepare import prepare
from instep.devices.contract import Accelerator
from instep.devices.cpu.accelerator import Cpu
from instep.devices.registry import find_accelerator
from instep.distributed.world import World
from instep.engine.microbatch.budget import Savings
from instep.engine.parallel.strategy import STRATEGIES
from instep.engine.precision import choose_precision
from instep.errors import InputError
from instep.lm.building import ModelSpec
from instep.lm.hf.loading import load_config
from instep.lm.memory import planner
from instep.lm.memory.estimate import MemoryEstimate, estimate, kv_cache_bytes
from instep.lm.memory.layout import Layout
from instep.lm.memory.machine import USABLE, WORTHWHILE_TOKENS, Machine
from instep.lm.memory.sizes import ModelSizes
from instep.lm.memory.step_time import StepEstimate, estimate_step, transfer_seconds
from instep.model_source import ModelSource, find_model
from instep.recipes.harness.algorithm import Algorithm
from instep.recipes.harness.model_spec import with_lora
from instep.recipes.lora_config import resolve_lora
from instep.recipes.registry import RECIPES
from instep.units import parse_bytes
from instep.workflows.plan.config import NO_DATA


@dataclass(frozen=True)
class LayoutEstimate:
    """A job's memory under one layout, and whether it fits."""

    layout: Layout
    estimate: MemoryEstimate
    fits: Literal["yes", "small micro-batches", "no"]
    """With "small micro-batches" it fits only if a micro-batch is no longer than the longest row."""
    transfer_seconds: float
    """The time of the estimate's `moved` and `copied`, if no computation hides them."""


@dataclass(frozen=True)
class KvCachePlan:
    """One process's KV cache in a rollout, if every reply were as long as the longest row."""

    replies: int
    size: float
    """Bytes for all of them."""
    at_once: int
    """How many fit beside what the chosen layout holds. The others wait their turn."""


@dataclass(frozen=True)
class Plan:
    """A job's memory under each layout on one kind of machine, and the layout that a run would choose."""

    needs: Sequence[ModelSizes]
    """The run's models, the policy first."""
    device: str
    machine: Machine
    options: Sequence[LayoutEstimate]
    """The layouts, the fastest first."""
    chosen: Layout
    reason: str
    kv_cache: KvCachePlan | None
    advice: Sequence[str]
    """The settings that would lower the need, of those that are not yet set."""

    @property
    def taken(self) -> LayoutEstimate:
        return next(option for option in self.options if option.layout == self.chosen)

    @property
    def step(self) -> StepEstimate:
        """A step under the chosen layout."""
        return estimate_step(self.needs, self.chosen, self.machine)

    @property
    def fits(self) -> bool:
        return self.taken.fits != "no"

    @property
    def layers(self) -> int:
        return planner.trained_layers(self.needs)


def plan(recipe: str, config: Any) -> Plan:
    """Plan a run of the recipe. `config` is of the recipe's `plan_config_class`."""
    algorithm = RECIPES[recipe].algorithm().under(config)
    assumes_reward_model = getattr(config, "assumes_reward_model", False)
    with _open_model(config.model) as source:
        config = resolve_lora(config, source)
        spec = with_lora(ModelSpec(source, head=algorithm.head), config)
        needs = algorithm.sizes(config, spec)
        if assumes_reward_model:
            needs.append(ModelSizes.of(ModelSpec(source, head="score"), trains=False))
        longest_row, mean_row, image_tokens = _row_lengths(algorithm, config, source, needs[0])
        needs = [need.with_images(image_tokens) for need in needs]
        device, machine = _machine(config, longest_row, mean_row)
    chosen, reason = planner.layout_for(needs, machine, config)
    kv_cache = _kv_cache(needs, chosen, machine, config.batch_size) if needs[0].samples else None
    options, advice = _options(needs, chosen, machine), _advice(config, needs[0], machine.processes)
    return Plan(needs, device, machine, options, chosen, reason, kv_cache, advice)


def _options(needs: Sequence[ModelSizes], chosen: Layout, machine: Machine) -> list[LayoutEstimate]:
    """The layouts to show. Savings beyond checkpointing are left out where a strategy fits without them."""
    layers = planner.trained_layers(needs)

    def place(layout: Layout) -> tuple[bool, bool, Savings, int]:
        return layout.offload, layout.host_embedding, layout.savings(layers), STRATEGIES.index(layout.strategy)

    candidates = planner.candidates(
        needs, machine, context_parallel=chosen.context_parallel, shard_size=chosen.shard_size
    )
    layouts = {place(layout): layout for layout in (*candidates, chosen)}
    options, fitting = [], set()
    for (offload, _, savings, strategy), layout in sorted(layouts.items()):
        if layout == chosen or not (savings.offloaded or savings.tiled) or (offload, strategy) not in fitting:
            options.append(estimate_layout(needs, layout, machine))
            if options[-1].fits != "no":
                fitting.add((offload, strategy))
    return options


def _kv_cache(needs: Sequence[ModelSizes], chosen: Layout, machine: Machine, batch_size: int) -> KvCachePlan:
    replies = math.ceil(batch_size / machine.processes)
    each = kv_cache_bytes(needs[0], machine, machine.longest_row or machine.tokens)
    size = estimate(needs, chosen, machine)
    free = USABLE * machine.memory - size.held - size.gathered - size.runtime
    return KvCachePlan(replies, replies * each, min(replies, max(0, int(free // each))))


def _advice(config: Any, policy: ModelSizes, devices: int) -> list[str]:
    tower = policy.tower
    is_open = {
        "--lora-rank": not config.lora_rank,
        "--quantize nf4": not config.quantize,
        "--double-quant": bool(config.quantize) and not config.double_quant,
        "--optimizer adamw-8bit": not config.lora_rank and config.optimizer != "adamw-8bit",
        "--context-parallel": devices > 1 and not config.context_parallel,
        "--strategy auto": config.strategy != "auto",
        "leaving out --no-offload": config.offload is False,
        "leaving out --no-activation-checkpointing": config.activation_checkpointing is False,
        "leaving out --no-offload-activations": config.offload_activations is False,
        "a higher --max-memory": config.max_memory is not None,
        "leaving out --train-vision": config.train_vision,
        "a lower --image-size": bool(tower and tower.image_tokens and tower.is_resizable),
        "a lower --max-length": True,
    }
    return [words for words, applies in is_open.items() if applies]


def estimate_layout(needs: Sequence[ModelSizes], layout: Layout, machine: Machine) -> LayoutEstimate:
    """The estimate with micro-batches that are large enough to be fast, or with the smallest if only those fit."""
    longest = machine.longest_row or machine.tokens
    fast, small = replace(machine, tokens=max(longest, machine.tokens)), replace(machine, tokens=longest)

    def sized(sizing: Machine, fits: Literal["yes", "small micro-batches", "no"]) -> LayoutEstimate:
        return LayoutEstimate(layout, estimate(needs, layout, sizing), fits, transfer_seconds(needs, layout, sizing))

    options = sized(fast, "yes"), sized(small, "small micro-batches")
    return next((option for option in options if option.estimate.fits(machine)), replace(options[0], fits="no"))


@contextmanager
def _open_model(name: str) -> Iterator[ModelSource]:
    """The model of that name. A config file on its own, under any name, stands for a model too."""
    path = Path(name).expanduser()
    if not path.is_file():
        yield find_model(name)
        return
    if path.suffix != ".json":
        raise InputError(f"{name} is not a model's config.json. Name that file, its folder or a model on the Hub.")
    with tempfile.TemporaryDirectory(prefix="instep-plan-") as folder:
        try:
            shutil.copyfile(path, Path(folder) / "config.json")
            yield ModelSource(name, str(path.parent) if path.name == "config.json" else folder)
        except PermissionError as error:
            raise InputError(f"Can't read the model's config {name}: {error.strerror}.") from error
        except InputError as error:  # transformers names the copy
            raise InputError(str(error).replace(f"{folder}/config.json", name).replace(folder, name)) from error


def _row_lengths(
    algorithm: Algorithm[Any], config: Any, source: ModelSource, policy: ModelSizes
) -> tuple[int, float, int]:
    """The tokens of the longest row, of the mean one and of the largest image.

    A row's are with the sampled reply, or with both sides of a pair.
    """
    if config.data == NO_DATA:
        limit = getattr(load_config(source).get_text_config(), "max_position_embeddings", None) or DEFAULT_MAX_LENGTH
        sequence = config.max_length or min(limit, DEFAULT_MAX_LENGTH)
        row, image = sequence * (2 if algorithm.row_format == "pairs" else 1), 0
        if policy.tower and (config.image_size or config.train_vision):  # nothing else says that there will be images
            image = min(sequence, policy.tower.largest_image(config.image_size) or sequence)
        return row, row, image
    tokenizer = load_tokenizer(source, config)
    data = prepare(config, tokenizer, seed=config.seed, kind=algorithm.row_format)
    reply = config.reply_budget(tokenizer.max_length) if algorithm.row_format == "prompts" else 0
    return int(data.train.lengths.max()) + reply, float(data.train.lengths.mean()) + reply, data.image_tokens


def _machine(config: Any, longest_row: int, mean_row: float) -> tuple[str, Machine]:
    """The name of the device to plan for, and the machine."""
    device, machine = _described_machine(config) if config.device_memory else _this_machine(config)
    memory = min(machine.memory, parse_bytes(config.max_memory)) if config.max_memory else machine.memory
    tokens = config.micro_tokens or machine.tokens
    machine = replace(machine, micro_tokens=config.micro_tokens, step_tokens=config.batch_size * mean_row)
    return device, replace(machine, memory=memory, tokens=tokens, longest_row=longest_row)


def _described_machine(config: Any) -> tuple[str, Machine]:
    """The machine that --device-memory and --devices describe."""
    on_host = config.device == Cpu.name
    precision = config.precision
    if precision == "auto":
        precision = "fp32" if on_host else "bf16"
    fastest = (Cpu if on_host else Accelerator).fastest_micro_tokens
    tokens = min(fastest, WORTHWHILE_TOKENS)
    processes = config.devices or config.processes or 1
    machine = Machine(processes, parse_bytes(config.device_memory), precision, on_host, tokens, fastest_tokens=fastest)
    return "cpu" if on_host else "accelerator", machine


def _this_machine(config: Any) -> tuple[str, Machine]:
    """This machine, as its rank 0 would find it."""
    accelerator = find_accelerator(config.device)
    processes = config.devices or config.processes or accelerator.default_processes()
    local_size = config.processes or processes
    if accelerator.device_type != "cpu":
        local_size = min(local_size, accelerator.count())
    device = accelerator.select(0, local_size)
    with World(
        accelerator, device, None, local_rank=0, local_size=local_size, timeout=1, owns_process_group=False
    ) as world:
        machine = Machine.of(world, choose_precision(world, config.precision))
    # This process has loaded less than a rank will have.
    return f"{accelerator.name} ({accelerator.chip()})", replace(machine, processes=processes, runtime=None)
