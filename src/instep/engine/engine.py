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
from instep.engine.events import EngineEvent, EnginePhase
from instep.engine.microbatch.budget import MemoryPlan
from instep.engine.microbatch.loss_sums import LOSS, ItemWeight, LossResult, Totals, trained_names
from instep.engine.microbatch.partition import item_costs
from instep.engine.microbatch.retry import MicroBatchRunner
from instep.engine.microbatch.savings import MemorySaver
from instep.engine.microbatch.tasks import Accumulation, Function, Inference, Load, Task, evaluating
from instep.engine.optim import optimizer_state
from instep.engine.optim.update import step_optimizer
from instep.engine.parallel.mesh import Mesh
from instep.engine.parallel.shards import unshard
from instep.engine.parallel.strategy import Strategy
from instep.engine.parallel.weights import Weights, check_mesh
from instep.engine.precision import LossScale, choose_precision
from instep.engine.report import NonFiniteError, StepReport, UpdateFailedError
from instep.engine.state import Snapshot, load_weights, local_state, swapped_in, take_snapshot
from instep.errors import InputError
from instep.notices import notice

MAX_SKIPS_IN_A_ROW = 10


class Engine:
    """The training step for any module, on a world's devices. Every rank makes the same calls with the same batches.

    Args:
        model: Moved to the world's device, and set to rank 0's weights and buffers.
        optimizer: Makes the optimizer from the trained parameters. Without it the model is frozen.
        precision: `fp32`, `bf16`, `fp16`, or `auto` for the chip's fastest. Master weights are always fp32.
        working_copies: Below fp32, cast the weights once a step instead of using autocast.
        micro_cost: The highest cost of one micro-batch. By default the local batch; it shrinks when memory runs out.
        max_grad_norm: Clip the global gradient to this norm.
        lockstep: Say so if the loss calls collectives. SyncBatchNorm is found without being told.
        blocks: The model's repeated blocks, for activation checkpointing if a single item does not fit. `shard`
            gathers them one at a time, so each block's weights may be used only by calling that block.
        strategy: What is sharded: nothing (`replicate`, as in DDP), the master weights and the optimizer's state
            (`shard-optimizer`, ZeRO-1), or also the model's weights and gradients (`shard`, FSDP or ZeRO-3).
        shard_size: Under `shard`, shard within groups of so many consecutive ranks, and replicate across them.
        offload: Keep the master weights and the optimizer on the host. Under `shard`, frozen weights too.
        context_parallel: Groups of so many ranks get the same micro-batches, for a model that divides each among its
            `context_group`. All ranks of a group must return the whole sums, of which each trains an equal fraction.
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
        shard_size: int | None = None,
        offload: bool = False,
        context_parallel: int = 1,
    ) -> None:
        if isinstance(optimizer, Optimizer):
            raise InputError("Engine takes a function that makes the optimizer: lambda parameters: AdamW(parameters).")
        if micro_cost is not None and micro_cost <= 0:
            raise InputError(f"micro_cost is {micro_cost}, but a micro-batch needs room for something.")
        if world.size > 1 and any(isinstance(module, nn.SyncBatchNorm) for module in model.modules()):
            raise InputError(
                "torch's SyncBatchNorm would hang on an empty local batch or a retry. "
                "Use model = instep.SyncBatchNorm.convert(model)."
            )
        blocks = list(dict.fromkeys(blocks))
        self.mesh = Mesh(world.size, strategy, shard_size, context_parallel)
        check_mesh(self.mesh, model, blocks, world)
        world.warm_up()
        self.model, self.world, self.strategy = model, world, strategy
        self.context_group = self.mesh.context_group(world)
        """The ranks that get the same micro-batches as this one."""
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

        dtype = DTYPES[self.precision]
        trains = optimizer is not None
        working_dtype = dtype if working_copies else None
        self._weights = Weights(
            model, blocks, world, trains=trains, working_dtype=working_dtype, mesh=self.mesh, offload=offload
        )
        # Autocast's cache would hold every sharded weight whole until the micro-batch ends.
        autocast = partial(torch.autocast, world.device.type, dtype, cache_enabled=strategy != "shard")
        self._casting: Callable[[], Any] = nullcontext if working_copies or dtype == torch.float32 else autocast
        self.saver = MemorySaver(world, blocks)
        """Chooses each micro-batch's activation checkpointing, offloading and tiles."""
        self._runner = MicroBatchRunner(world, MemoryPlan(micro_cost, micro_cost), self.saver)
        self._loss_communicates = lockstep
        self._norms = [module for module in model.modules() if isinstance(module, SyncBatchNorm)]
        for norm in self._norms:
            norm.world = world

        if trains and not self._weights.masters:
            raise InputError("The model has no parameter that requires a gradient, so there is nothing to optimize.")
        self.optimizer = optimizer(list(self._weights.masters.values())) if optimizer else None
        if self.optimizer is not None and self._weights.sharded:
            optimizer_state.require_elementwise(self.optimizer)
        self._reserved = optimizer_state.reserve(self.optimizer) if self.optimizer else None

    def step(
        self,
        items: Sequence[Any],
        loss: Callable[[Any, Any], LossResult],
        *,
        weight: ItemWeight | Mapping[str, ItemWeight] | None = None,
        cost: ItemWeight | None = None,
        load: Load | None = None,
    ) -> StepReport:
        """Update the model on one global batch, on every rank or on none.

        `loss(model, load(some_items))` returns a sum over those items, which is divided by the batch's total
        `weight`. It may return named sums: `loss`, or else every `*_loss`, is trained, and the rest are metrics.
        `cost` balances local batches and micro-batches. Both default to 1 an item, and `load` to the list itself.
        """
        if self.optimizer is None:
            raise InputError("This engine has no optimizer, so it can `map` but not `step`.")
        self._require_own_weights("step")
        optimizer_state.require_known_parameters(self.optimizer, self._weights)

        # Begin: note all that an abort has to restore.
        retries_before = self.retries
        buffers = self._weights.copy_buffers()
        scale = self._loss_scale or LossScale(1.0)
        totals, costs = Totals(items, weight), item_costs(items, cost)
        forward = partial(self._forward, loss, items, load)

        # Work: accumulate and reduce. An overflow is redone with a lower loss scale, so that fp16 loses no batch.
        try:
            while True:
                task = Accumulation(
                    forward, self._announce, self._weights, self.context_group, buffers, totals, scale.value
                )
                self._compute_gradients(task, costs)
                means, norm = self._measure(task)
                total = sum(means[name] for name in trained_names(means))
                overflowed = scale.value > 1 and math.isfinite(total) and not math.isfinite(norm)
                if not overflowed:
                    break
                scale = scale.lowered()
                self.retries += 1
        except BaseException:
            self._weights.restore_buffers(buffers)
            raise

        # Commit or skip: all ranks have the same loss and norm, so they decide alike.
        skipped = not (math.isfinite(total) and math.isfinite(norm))
        if skipped:
            self._weights.restore_buffers(buffers)
        else:
            clipping = min(1.0, self._max_grad_norm / (norm + 1e-6)) if self._max_grad_norm else 1.0
            self._update(self.optimizer, clipping / scale.value)
            self._loss_scale = scale.after_good_step() if self._loss_scale else None
        self._count_step(skipped)
        metrics = {name: mean for name, mean in means.items() if name != LOSS}
        return StepReport(float(total), norm, self.retries - retries_before, skipped, metrics)

    def map(
        self,
        items: Sequence[Any],
        fn: Callable[[Any, Any], Sequence[Any] | Tensor],
        *,
        cost: ItemWeight | None = None,
        load: Load | None = None,
        divided: bool = True,
    ) -> list[Any]:
        """Each item's result, in order, on the host of every rank. Runs in evaluation mode, without gradients.

        `fn(model, load(some_items))` returns one result for each of those items. Unless they are `divided`, each goes
        to a single rank, even under context parallelism.
        """
        self._require_model()
        group = self.context_group if divided else Mesh(self.world.size).context_group(self.world)
        task = Inference(partial(self._forward, fn, items, load), self._announce, self._weights, group)
        with evaluating(self.model):
            by_rank = self._run(task, item_costs(items, cost), self._loss_communicates)
        results = {index: result for local in by_rank for index, result in local.items()}
        return [results[index] for index in range(len(items))]

    @contextmanager
    def lent_to(self, other: "Engine") -> Iterator[Callable[[Callable[[Any], Any], float], Any]]:
        """Gives `run(fn, cost)`, which calls `fn(model)` without gradients from the `load` of the other's steps.

        The other engine retries what does not fit, and keeps the ranks in lockstep if this model is sharded.
        """

        def run(fn: Callable[[Any], Any], cost: float) -> Any:
            savings = self.saver.choose(self.memory_plan, "map", cost, 1)
            with torch.no_grad(), self.saver.applied(savings), self._weights.micro_batch(), self._casting():
                return self._weights.forward(partial(fn, self.model))

        self._require_own_weights("lent_to")
        before = other._loss_communicates
        other._loss_communicates |= self._weights.communicates and not other._weights.communicates
        try:
            yield run
        finally:
            other._loss_communicates = before

    def snapshot(self) -> Snapshot:
        """The trained weights as they are now, for `using`."""
        self._require_own_weights("snapshot")
        return take_snapshot(self._weights, exact=False)

    @contextmanager
    def using(self, snapshot: Snapshot) -> Iterator[None]:
        """Inside, `map` runs the model with the snapshot's weights."""
        self._require_own_weights("using")
        self._announce("swap")
        with swapped_in(self._weights, snapshot), self._inside("using"):
            yield

    def keep_average(self, decay: float) -> None:
        """From now on each update also moves `average` by `1 - decay` towards the weights. Checkpoints hold it."""
        if not 0 <= decay < 1:
            raise InputError(f"The average's decay is {decay}, but it must be at least 0 and below 1.")
        self._require_own_weights("keep_average")
        self.average = take_snapshot(self._weights, exact=True)
        self._decay = decay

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

    def bytes_to_hold(self) -> int:
        """The memory that a step of several micro-batches would take, with what is free now, to reduce only once."""
        return self._weights.bytes_to_hold()

    def parameters(self) -> dict[str, nn.Parameter]:
        """The trained master weights by name, tied ones once. After a step, `.grad` is the gradient that it used.

        Unless the strategy is `replicate`, they are this rank's shards of them.
        """
        return dict(self._weights.masters)

    def gradients(self) -> dict[str, Tensor | None]:
        """Host copies of the last step's whole gradients, under any strategy. Every rank calls it."""
        masters = self._weights.masters
        copies = {name: None if m.grad is None else m.grad.to("cpu", copy=True) for name, m in masters.items()}
        return unshard(self._weights.mark_shards(copies), self.world)

    @property
    def memory_plan(self) -> MemoryPlan:
        """This rank's current limits on a micro-batch."""
        return self._runner.plan

    @memory_plan.setter
    def memory_plan(self, plan: MemoryPlan) -> None:
        self._runner.plan = plan

    def state_dict(self, *, frozen: bool = True) -> dict[str, Any]:
        """The whole state by parameter name, as live tensors and plain values. The same on every rank.

        Shards are gathered into copies on the host, so every rank must call it. `Checkpoints` gathers nothing.
        """
        return unshard(self.own_state(frozen=frozen), self.world)

    def own_state(self, *, frozen: bool = True) -> dict[str, Any]:
        """This rank's state: as `state_dict`, but with a `Shard` in place of each sharded tensor."""
        self._require_own_weights("state_dict")
        scale = self._loss_scale
        return local_state(self._weights, self.optimizer, self.average, frozen=frozen) | {
            "steps": self.steps,
            "skips_in_a_row": self._skips_in_a_row,
            "loss_scale": [scale.value, scale.good_steps] if scale else None,
        }

    @torch.no_grad()
    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Load a state from any device, precision, strategy or number of processes. Every rank calls it."""
        self._require_own_weights("load_state_dict")
        load_weights(state, self._weights, self.optimizer, self.average)
        if self.optimizer is not None:
            if state["optimizer"]:
                self._reserved = None
            optimizer_state.load(self.optimizer, self._weights, state["optimizer"], state["learning_rates"])
        self.steps, self._skips_in_a_row = state["steps"], state["skips_in_a_row"]
        if self._loss_scale and state["loss_scale"]:
            self._loss_scale = LossScale(*state["loss_scale"])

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

    def _compute_gradients(self, task: Accumulation, costs: list[float]) -> None:
        """Run all micro-batches and reduce the ranks' gradients."""
        coupled = self._loss_communicates or any(norm.training for norm in self._norms)
        with torch.enable_grad():
            unused_by_rank = self._run(task, costs, coupled)
        self._announce("reduce")
        used = self._weights.masters.keys() - set.intersection(*map(set, unused_by_rank))
        if costs and not used:
            notice("The loss depends on no trained parameter, so its step changes nothing. Is it detached?")
        self._weights.reduce_gradients(used)

    def _measure(self, task: Accumulation) -> tuple[dict[str, float], float]:
        """The means of the loss function's sums, and the gradient's norm. Only here does a step wait for the device."""
        by_rank = self.world.all_gather_object(task.tally.read(beside=self._weights.gradient_squares()))
        norm = math.sqrt(sum(squares for _, squares in by_rank)) / task.loss_scale
        return task.totals.means([sums for sums, _ in by_rank]), norm

    def _forward(self, function: Function, items: Sequence[Any], load: Load | None, indices: Sequence[int]) -> Any:
        chosen = [items[index] for index in indices]
        micro_batch = load(chosen) if load else chosen
        with self._casting():
            return self._weights.forward(partial(function, self.model, micro_batch))

    def _run(self, task: Task, costs: list[float], coupled: bool) -> list[Any]:
        """Run a task over the global batch, and give each rank's result."""
        if self._weights.outdated:
            self._weights.sync()
        with self.world.accelerator.matrix_route(self.precision):
            results, retries = self._runner.run(task, costs, step=self.steps + 1, coupled=coupled)
        self.retries += retries
        return results

    def _announce(self, phase: EnginePhase) -> None:
        # Evaluation follows the step that it belongs to.
        self.world.hooks.emit(EngineEvent(phase, self.steps if phase == "map" else self.steps + 1, self))

    def _update(self, optimizer: Optimizer, grad_factor: float) -> None:
        """Step the optimizer. That can't be undone, so if it fails anywhere, no rank may go on from its weights."""
        self._reserved = None
        weights, fitted = self._weights, True
        try:
            step_optimizer(optimizer, weights, self.world.accelerator, grad_factor, partial(self._announce, "update"))
            if self.average:
                for name, average in self.average.values.items():
                    average.lerp_(weights.masters[name].detach(), 1 - self._decay)
        except Exception as error:
            if not self.world.accelerator.is_out_of_memory(error):
                raise
            fitted = False
        fitted_by_rank = self.world.all_gather_object(fitted)
        if not all(fitted_by_rank):
            raise UpdateFailedError(
                f"Rank {fitted_by_rank.index(False)} ran out of memory inside the update of step {self.steps + 1}, "
                "which leaves the weights half changed. Continue from a checkpoint."
            )
        weights.distribute(weights.masters)
        self.world.accelerator.end_step()
        weights.broadcast_buffers()

    def _count_step(self, skipped: bool) -> None:
        self.steps += 1
        self._skips_in_a_row = self._skips_in_a_row + 1 if skipped else 0
        if self._skips_in_a_row >= MAX_SKIPS_IN_A_ROW:
            raise NonFiniteError(
                f"The loss or the gradient was not finite in {self._skips_in_a_row} steps in a row, up to step "
                f"{self.steps}. Try a lower learning rate or a higher precision, and look at the data."
            )
        if skipped:
            notice(f"Step {self.steps} had a loss or gradient that is not finite, so its update was skipped.")
