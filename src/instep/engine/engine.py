"""The engine: one global batch gives one update, whatever the processes and however it had to be split."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from functools import partial
from typing import Any, Literal

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from instep.devices.contract import DTYPES, Precision
from instep.distributed.batchnorm import SyncBatchNorm
from instep.distributed.world import World
from instep.engine import optimizer_state
from instep.engine.events import EngineEvent, EnginePhase
from instep.engine.loss_scale import LossScale
from instep.engine.microbatch import tasks
from instep.engine.microbatch.budget import MemoryPlan
from instep.engine.microbatch.loss_sums import LOSS, LossResult, Totals, Weight, trained_names
from instep.engine.microbatch.retry import Passes
from instep.engine.parallel import shards
from instep.engine.parallel.placement import can_shard
from instep.engine.parallel.strategy import STRATEGIES, Strategy
from instep.engine.parallel.weights import Snapshot, Weights
from instep.engine.report import NonFiniteError, StepReport, UpdateFailedError
from instep.errors import InputError
from instep.notices import notice

MAX_SKIPS_IN_A_ROW = 10


class Engine:
    """Trains any module on a world's devices. Every rank makes the same calls with the same batches.

    Args:
        model: Moved to the world's device, and set to rank 0's weights and buffers.
        optimizer: Makes the optimizer from the trained parameters. Without it the model is frozen.
        precision: `fp32`, `bf16`, `fp16`, or `auto` for the chip's fastest. Master weights are always fp32.
        working_copies: Below fp32, cast the weights once a step instead of using autocast.
        micro_cost: The highest cost of one pass. By default a whole share; it shrinks when memory runs out.
        max_grad_norm: Clip the global gradient to this norm.
        lockstep: Say so if the loss calls collectives. SyncBatchNorm is found without being told.
        blocks: The model's repeated blocks, to recompute in backward if a single item does not fit. `shard` gathers
            them one at a time, so each block's weights may be used only by calling that block.
        strategy: What the ranks divide: nothing (`replicate`), the master weights and the optimizer's state
            (`shard-optimizer`), or also the weights and gradients of the passes (`shard`).
        offload: Keep the master weights and the optimizer on the host. Under `shard`, frozen weights too.
    """

    def __init__(
        self,
        model: nn.Module,
        optimizer: Callable[[list[nn.Parameter]], Optimizer] | None = None,
        *,
        world: World,
        precision: Precision | Literal["auto"] = "fp32",
        working_copies: bool = False,
        micro_cost: float | None = None,
        max_grad_norm: float | None = None,
        lockstep: bool = False,
        blocks: Sequence[nn.Module] = (),
        strategy: Strategy = "replicate",
        offload: bool = False,
    ) -> None:
        if isinstance(optimizer, Optimizer):
            raise InputError("Engine takes a function that makes the optimizer: lambda parameters: AdamW(parameters).")
        if micro_cost is not None and micro_cost <= 0:
            raise InputError(f"micro_cost is {micro_cost}, but a pass needs room for something.")
        if world.size > 1 and any(isinstance(module, nn.SyncBatchNorm) for module in model.modules()):
            raise InputError(
                "torch's SyncBatchNorm would hang on an empty share or a retry. "
                "Use model = instep.SyncBatchNorm.convert(model)."
            )
        blocks = list(dict.fromkeys(blocks))
        _check_strategy(strategy, model, blocks, world)
        self.model, self.world, self.strategy = model, world, strategy
        self.average: Snapshot | None = None
        """The weights' moving average, after `keep_average`."""
        self._decay = 0.0
        self.precision = choose_precision(world, precision)
        self.steps = 0
        """The steps taken, skipped ones included."""
        self.retries = 0
        """How often `step` and `map` have redone work, on all ranks together."""
        self._max_grad_norm = max_grad_norm
        self._loss_scale = LossScale() if self.precision == "fp16" else None
        self._skips_in_a_row = 0
        self._contexts: list[str] = []
        self._released = False

        dtype, trains = DTYPES[self.precision], optimizer is not None
        self._weights = Weights(
            model,
            blocks,
            world,
            trains=trains,
            working_dtype=dtype if working_copies else None,
            strategy=strategy,
            offload=offload,
        )
        # Autocast's cache would hold every sharded weight whole until the pass ends.
        autocast = partial(torch.autocast, world.device.type, dtype, cache_enabled=strategy != "shard")
        self._casting: Callable[[], Any] = nullcontext if working_copies or dtype == torch.float32 else autocast
        self._passes = Passes(world, MemoryPlan(micro_cost, micro_cost), blocks)
        self._loss_communicates = lockstep
        self._norms = [module for module in model.modules() if isinstance(module, SyncBatchNorm)]
        for norm in self._norms:
            norm.world = world

        if optimizer is not None and not self._weights.masters:
            raise InputError("The model has no parameter that requires a gradient, so there is nothing to optimize.")
        self.optimizer = optimizer(list(self._weights.masters.values())) if optimizer else None
        if self.optimizer is not None and self._weights.divided:
            optimizer_state.require_elementwise(self.optimizer)
        self._reserved = optimizer_state.reserve(self.optimizer) if self.optimizer else []

    def step(
        self,
        items: Sequence[Any],
        loss: Callable[[Any, Any], LossResult],
        *,
        weight: Weight | Mapping[str, Weight] | None = None,
        cost: Weight | None = None,
        load: tasks.Load | None = None,
    ) -> StepReport:
        """Update the model on one global batch, on every rank or on none.

        `loss(model, load(some_items))` returns a sum over those items, which is divided by the batch's total
        `weight`. It may return named sums: `loss`, or else every `*_loss`, is trained, and the rest are metrics.
        Shares and passes are balanced by `cost`. Both default to 1 an item, and `load` to the list itself.
        """
        if self.optimizer is None:
            raise InputError("This engine has no optimizer, so it can `map` but not `step`.")
        self._require_own_weights("step")
        self._check_parameters(self.optimizer)
        weights, scale, retries_before = self._weights, self._loss_scale, self.retries
        totals, costs, buffers = Totals(items, weight), _costs(items, cost), weights.copy_buffers()
        forward = partial(self._forward, loss, items, load)
        coupled = self._loss_communicates or any(norm.training for norm in self._norms)
        try:
            while True:
                factor = scale.value if scale else 1.0
                accumulation = tasks.Accumulation(forward, self._announce, weights, buffers, totals, factor)
                with torch.enable_grad():
                    results = self._run(accumulation, costs, coupled)
                means = totals.means([sums for sums, _ in results])
                total = sum(means[name] for name in trained_names(means))

                self._announce("reduce")
                used = weights.masters.keys() - set.intersection(*(set(unused) for _, unused in results))
                if len(items) and not used:
                    notice("The loss depends on no trained parameter, so its step changes nothing. Is it detached?")
                weights.reduce(used)
                norm = weights.gradient_norm() / factor
                # An overflow that scaling caused is redone with less of it, so that fp16 loses no batch.
                if math.isfinite(norm) or not math.isfinite(total) or not (scale := scale and scale.lowered()):
                    break
                self.retries += 1
        except BaseException:
            weights.restore_buffers(buffers)
            raise

        skipped = not (math.isfinite(total) and math.isfinite(norm))
        if skipped:
            weights.restore_buffers(buffers)
        else:
            clipping = min(1.0, self._max_grad_norm / (norm + 1e-6)) if self._max_grad_norm else 1.0
            weights.hand_over(clipping / factor)
            self._update(self.optimizer)
            self._loss_scale = scale and scale.after_good_step()
        self._count(skipped)
        metrics = {name: mean for name, mean in means.items() if name != LOSS}
        return StepReport(float(total), norm, self.retries - retries_before, skipped, metrics)

    def map(
        self,
        items: Sequence[Any],
        fn: Callable[[Any, Any], Sequence[Any] | Tensor],
        *,
        cost: Weight | None = None,
        load: tasks.Load | None = None,
    ) -> list[Any]:
        """Each item's result, in order, on the host of every rank. Runs in evaluation mode, without gradients.

        `fn(model, load(some_items))` returns one result for each of those items.
        """
        self._require_model()
        mapping = tasks.Mapping(partial(self._forward, fn, items, load), self._announce, self._weights)
        with tasks.evaluating(self.model):
            shares = self._run(mapping, _costs(items, cost), self._loss_communicates)
        results = {index: result for share in shares for index, result in share.items()}
        return [results[index] for index in range(len(items))]

    def snapshot(self) -> Snapshot:
        """The trained weights as they are now, for `using`."""
        self._require_own_weights("snapshot")
        return self._weights.snapshot(exact=False)

    @contextmanager
    def using(self, snapshot: Snapshot) -> Iterator[None]:
        """Inside, `map` runs the model with the snapshot's weights."""
        self._require_own_weights("using")
        self._announce("swap")
        with self._weights.using(snapshot), self._inside("using"):
            yield

    def keep_average(self, decay: float) -> None:
        """From now on each update also moves `average` by `1 - decay` towards the weights. Checkpoints hold it."""
        if not 0 <= decay < 1:
            raise InputError(f"The average's decay is {decay}, but it must be at least 0 and below 1.")
        self._require_own_weights("keep_average")
        self.average, self._decay = self._weights.snapshot(exact=True), decay

    @contextmanager
    def gathered(self) -> Iterator[bool]:
        """Keep sharded weights whole inside, for a `map` that calls the model many times, as sampling does.

        Gives False if some rank has no room for them. Each call of a block then gathers it, as it does outside.
        """
        self._require_model()
        with self._weights.gathered() as whole, self._inside("gathered"):
            yield whole

    def release(self) -> None:
        """End the engine's work. A sharded model becomes a plain one again, whole and on the host of every rank."""
        self._require_own_weights("release")
        self._weights.release()
        self._released = True

    @property
    def trained_count(self) -> int:
        """The number of trained parameters, over all ranks."""
        return sum(math.prod(self._weights.shapes[name]) for name in self._weights.masters)

    def parameters(self) -> dict[str, nn.Parameter]:
        """The trained master weights by name, tied ones once. After a step, `.grad` is the gradient that it used.

        Unless the strategy is `replicate`, they are this rank's rows of them.
        """
        return dict(self._weights.masters)

    def gradients(self) -> dict[str, Tensor | None]:
        """Host copies of the last step's whole gradients, under any strategy. Every rank calls it."""
        copies = {
            name: m.grad if m.grad is None else m.grad.to("cpu", copy=True) for name, m in self.parameters().items()
        }
        return shards.joined(self._parts(copies), self.world)

    @property
    def memory_plan(self) -> MemoryPlan:
        """This rank's current limits on a pass."""
        return self._passes.plan

    @memory_plan.setter
    def memory_plan(self, plan: MemoryPlan) -> None:
        self._passes.plan = plan

    def state_dict(self, *, frozen: bool = True) -> dict[str, Any]:
        """By parameter name, as live tensors and plain values. The same on every rank.

        What the ranks divide is gathered into copies on the host, so all must call it. `Checkpoints` gathers nothing.
        """
        return shards.joined(self.own_state(frozen=frozen), self.world)

    def own_state(self, *, frozen: bool = True) -> dict[str, Any]:
        """As `state_dict`, but with a `Part` in place of each tensor that the ranks divide."""
        self._require_own_weights("state_dict")
        optimizer, scale, weights = self.optimizer, self._loss_scale, self._weights
        slots = optimizer_state.by_name(optimizer, weights.masters) if optimizer else {}
        return {
            "weights": self._parts(weights.held(frozen=frozen)),
            "buffers": weights.buffers(),
            **({"average": self._parts(self.average.values)} if self.average else {}),
            "optimizer": {name: {key: weights.part(name, slots[name][key]) for key in slots[name]} for name in slots},
            "optimizer_type": type(optimizer).__name__,
            "learning_rates": optimizer_state.learning_rates(optimizer) if optimizer else [],
            "steps": self.steps,
            "skips_in_a_row": self._skips_in_a_row,
            "loss_scale": scale and [scale.value, scale.good_steps],
        }

    @torch.no_grad()
    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Take over a state from any device, precision, strategy or number of processes. Every rank calls it."""
        self._require_own_weights("load_state_dict")
        weights, given = self._weights, {**state["weights"], **state["buffers"]}
        own = {name: t for name, t in weights.held(frozen=True).items() if name in given or name in weights.masters}
        own |= weights.buffers()
        own_shapes = {(name, weights.shapes.get(name, tuple(tensor.shape))) for name, tensor in own.items()}
        if differing := own_shapes ^ {(name, tuple(tensor.shape)) for name, tensor in given.items()}:
            names = sorted({name for name, _ in differing})
            raise InputError(f"The saved state is of another model: it differs in {', '.join(names[:5])}.")
        if self.optimizer and state["optimizer"] and state["optimizer_type"] != type(self.optimizer).__name__:
            raise InputError(f"The saved state is of the optimizer {state['optimizer_type']}, which this is not.")
        for name, tensor in own.items():
            tensor.copy_(self._own_share(name, given[name]))
        for name, average in self.average.values.items() if self.average else ():
            # An average that was not saved starts from the saved weights.
            average.copy_(self._own_share(name, state.get("average", {}).get(name, given[name])))
        weights.refresh()
        if self.optimizer is not None:
            if state["optimizer"]:
                self._reserved = []
            optimizer_state.load(self.optimizer, weights.masters, state["optimizer"], self._own_share)
            for group, rates in zip(self.optimizer.param_groups, state["learning_rates"], strict=False):
                group.update(rates)
        self.steps, self._skips_in_a_row = state["steps"], state["skips_in_a_row"]
        if self._loss_scale and state["loss_scale"]:
            self._loss_scale = LossScale(*state["loss_scale"])

    def _parts(self, tensors: Mapping[str, Any]) -> dict[str, Any]:
        return {name: self._weights.part(name, tensor) for name, tensor in tensors.items()}

    def _own_share(self, name: str, saved: Any) -> Any:
        """Of a plain value, a tensor, or a checkpoint's tensor, which is read only as far as it is indexed."""
        if not hasattr(saved, "shape"):
            return saved
        return shards.own_rows(saved, self.world) if name in self._weights.divided and saved.shape else saved[...]

    @contextmanager
    def _inside(self, context: str) -> Iterator[None]:
        self._contexts.append(context)
        try:
            yield
        finally:
            self._contexts.pop()

    def _require_model(self) -> None:
        if self._released:
            raise InputError("This engine has released its model. Make a new one to go on.")

    def _require_own_weights(self, method: str) -> None:
        self._require_model()
        if self._contexts:
            raise InputError(f"`{method}` can't be called inside the engine's `{self._contexts[-1]}`. Call it outside.")

    def _check_parameters(self, optimizer: Optimizer) -> None:
        """Only the parameters that trained when the engine was made are zeroed, reduced and saved."""
        if thawed := [name for name, parameter in self._weights.frozen.items() if parameter.requires_grad]:
            raise InputError(f"{thawed[0]} was frozen when the engine was made. Make a new engine to train it.")
        own = {id(p) for p in (*self._weights.masters.values(), *self._weights.frozen.values())}
        if any(id(parameter) not in own for group in optimizer.param_groups for parameter in group["params"]):
            raise InputError(
                "The optimizer holds a parameter that the engine did not give it. Make it a part of the model, "
                "and build the optimizer from the function's argument."
            )

    def _forward(
        self, function: tasks.Function, items: Sequence[Any], load: tasks.Load | None, indices: Sequence[int]
    ) -> Any:
        part = [items[index] for index in indices]
        micro = load(part) if load else part
        with self._casting():
            return self._weights.forward(partial(function, self.model, micro))

    def _run(self, job: tasks.Accumulation | tasks.Mapping, costs: list[float], coupled: bool) -> list[Any]:
        self._weights.refresh(if_outdated=True)
        with self.world.accelerator.matrix_route(self.precision):
            results, retries = self._passes.run(
                job, costs, step=self.steps + 1, coupled=coupled, communicates=self._weights.communicates
            )
        self.retries += retries
        return results

    def _announce(self, phase: EnginePhase) -> None:
        # Evaluation follows the step that it belongs to.
        self.world.hooks.emit(EngineEvent(phase, self.steps if phase == "map" else self.steps + 1, self))

    def _update(self, optimizer: Optimizer) -> None:
        """This can't be undone, so if it fails anywhere, no rank may go on from its weights."""
        self._reserved = []
        fitted = True
        try:
            self._announce("update")
            # Guarded too: after a failed allocation, glibc would take new memory before the reserve just freed.
            with self.world.accelerator.guard_memory():
                optimizer.step()
            for name, average in self.average.values.items() if self.average else ():
                average.lerp_(self._weights.masters[name].detach(), 1 - self._decay)
        except Exception as error:
            if not self.world.accelerator.is_out_of_memory(error):
                raise
            fitted = False
        if not all(fitted_by_rank := self.world.all_gather_object(fitted)):
            raise UpdateFailedError(
                f"Rank {fitted_by_rank.index(False)} ran out of memory inside the update of step {self.steps + 1}, "
                "which leaves the weights half changed. Continue from a checkpoint."
            )
        self._weights.refresh()
        self.world.accelerator.end_step()
        self._weights.share_buffers()

    def _count(self, skipped: bool) -> None:
        self.steps += 1
        self._skips_in_a_row = self._skips_in_a_row + 1 if skipped else 0
        if self._skips_in_a_row >= MAX_SKIPS_IN_A_ROW:
            raise NonFiniteError(
                f"The loss or the gradient was not finite in {self._skips_in_a_row} steps in a row, up to step "
                f"{self.steps}. Try a lower learning rate or a higher precision, and look at the data."
            )
        if skipped:
            notice(f"Step {self.steps} had a loss or gradient that is not finite, so its update was skipped.")


def choose_precision(world: World, asked: str) -> Precision:
    """One precision for all ranks, even where their chips differ."""
    accelerator = world.accelerator
    offers = world.all_gather_object((accelerator.fastest_precision(), accelerator.precisions()))
    if asked == "auto":
        return offers[0][0] if all(fastest == offers[0][0] for fastest, _ in offers) else "fp32"
    common = [precision for precision in offers[0][1] if all(precision in works for _, works in offers)]
    if asked not in common:
        raise InputError(
            f"Precision {asked!r} does not work on this {accelerator.name} device. Use {', '.join(common)}."
        )
    return common[common.index(asked)]


def _check_strategy(strategy: str, model: nn.Module, blocks: Sequence[nn.Module], world: World) -> None:
    if strategy not in STRATEGIES:
        raise InputError(f"There is no strategy {strategy!r}. The strategies are {', '.join(STRATEGIES)}.")
    if any(hasattr(parameter, "device_mesh") for parameter in model.parameters()):
        raise InputError("The model is sharded already. Call `release()` on its engine first, or build it anew.")
    if strategy != "shard":
        return
    if not can_shard(world):
        raise InputError(f"FSDP2 does not run on this {world.accelerator.name} device. Use shard-optimizer.")
    inside = {module for block in blocks for module in block.modules() if module is not block}
    if not set(blocks) <= set(model.modules()) - inside - {model}:
        raise InputError("To be sharded, each of the `blocks` must be a part of the model, and of no other block.")
    if not blocks:
        notice("The engine was given no `blocks`, so each pass gathers the whole model at once.")


def _costs(items: Sequence[Any], cost: Weight | None) -> list[float]:
    costs = [float(cost(item)) for item in items] if cost else [1.0] * len(items)
    if not all(0 <= value < math.inf for value in costs):
        raise InputError("An item's cost is negative or not finite, so the batch can't be balanced.")
    return costs
