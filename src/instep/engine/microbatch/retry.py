"""The retry loop: each local batch runs in micro-batches that fit, until all ranks succeed or all know why not."""

import gc
from collections.abc import Sequence
from contextlib import nullcontext
from dataclasses import dataclass, field
from functools import reduce
from typing import Any, TypeVar

from instep.distributed.errors import MismatchError, MissingRankError, PeerDiedError, WorkFailedError
from instep.distributed.world import World
from instep.engine.events import ErrorEvent
from instep.engine.microbatch import partition
from instep.engine.microbatch.budget import MemoryPlan, Savings
from instep.engine.microbatch.savings import MemorySaver
from instep.engine.microbatch.tasks import Task
from instep.engine.parallel.overlap import LateGradientError
from instep.engine.report import ItemTooLargeError, RankFailedError, WorkDroppedError
from instep.errors import InputError
from instep.notices import notice

T = TypeVar("T")


class _RankInputError(RankFailedError, InputError):
    """Another rank's work met bad input."""


@dataclass
class _Outcome:
    """What a rank tells the others of its attempts."""

    batch: tuple[int, float]
    """Its idea of the batch's size and cost, to catch ranks that were given different ones."""
    done: bool = False
    result: Any = None
    retries: int = 0
    notices: list[str] = field(default_factory=list)
    error: str | None = None
    bad_input: str | None = None
    """The error's message, if it is an `InputError`."""
    too_large: int | None = None
    dropped: bool = False

    @property
    def hopeless(self) -> bool:
        return self.error is not None or self.too_large is not None or self.dropped


@dataclass
class MicroBatchRunner:
    """The loop over a local batch's micro-batches, which tightens `plan` and retries when memory runs out."""

    world: World
    plan: MemoryPlan
    saver: MemorySaver
    _runs: int = 0

    def run(self, task: Task, costs: Sequence[float], *, step: int, coupled: bool) -> tuple[list[Any], int]:
        """Each rank's result, and the retries of all ranks. What raises here raises on every rank.

        Micro-batches run in lockstep if the ranks' items are `coupled`, or if getting at the weights takes collectives.
        """
        self._runs += 1
        now = step if task.weights.masters else self._runs  # a frozen model takes no steps
        attempts = _Attempts(self, task, costs, step=step, now=now, coupled=coupled)
        while True:
            outcomes = attempts.attempt_and_agree()
            for outcome in outcomes:
                for text in outcome.notices:
                    notice(text)
            _raise_failures(outcomes, costs, attempts.error)
            if all(outcome.done for outcome in outcomes):
                self.plan = self.plan.after(now)
                return [outcome.result for outcome in outcomes], sum(outcome.retries for outcome in outcomes)


class _Attempts:
    """One rank's attempts at its local batch."""

    def __init__(
        self, owner: MicroBatchRunner, task: Task, costs: Sequence[float], step: int, now: int, coupled: bool
    ) -> None:
        self._owner, self._task, self._costs, self._step, self._coupled = owner, task, costs, step, coupled
        self._now = now
        self._world = world = owner.world
        self._lockstep = (coupled or task.weights.communicates) and world.size > 1
        self._communicates = self._lockstep or task.group.size > 1
        # Buckets would have no fixed place among a micro-batch's own collectives, so they don't mix with those.
        self._overlap = task.weights.overlap if task.verb == "step" and not self._communicates else None
        local_batches = partition.balance(range(len(costs)), costs, world.size // task.group.size)
        self._local_batch = local_batches[world.rank // task.group.size]
        self._outcome = _Outcome(batch=(len(costs), sum(costs)))
        self._current: Sequence[int] = ()
        """The micro-batch that is running, or that failed."""
        self._savings = Savings()
        """What it runs with."""
        self._tried_unchanged = False
        self.error: Exception | None = None

    def attempt_and_agree(self) -> list[_Outcome]:
        """Alone, a rank retries until it is done. If others may wait for it, all make one attempt at a time."""
        outcome = self._outcome
        outcome.done = False
        outcome.notices = []
        awaited_in_collectives = self._communicates or self._overlap is not None
        try:
            self._attempt()
            while self._can_retry_alone() and not (outcome.done or outcome.hopeless):
                self._attempt()
            if awaited_in_collectives and not outcome.done:
                self._world.mark_failed(outcome.error or "its micro-batch did not finish")
            return self._world.all_gather_object(outcome)
        except WorkFailedError:
            if not awaited_in_collectives:
                raise
        outcome.done = False
        return self._world.all_gather_object(outcome)

    def _can_retry_alone(self) -> bool:
        """Whether no other rank has taken anything from this one's attempt."""
        return not (self._communicates or (self._overlap and self._overlap.started))

    def _attempt(self) -> None:
        accelerator, outcome = self._world.accelerator, self._outcome
        budgets = self._across_group(self._owner.plan.budget(self._task.verb))
        micro_batches = partition.split(self._local_batch, self._costs, min(filter(None, budgets), default=None))
        if self._lockstep:  # each empty one becomes a dummy micro-batch of the cheapest item
            micro_batches += [[]] * (max(self._world.all_gather_object(len(micro_batches))) - len(micro_batches))
        self._current = ()
        self._savings = self._own_savings()
        try:
            self._task.begin()
            if self._task.verb == "step":
                self._task.weights.expect(len(micro_batches), short_of_memory=self._owner.plan.full_costs is not None)
            with accelerator.guard_memory():
                for indices in micro_batches:
                    self._current = indices or [min(range(len(self._costs)), key=self._costs.__getitem__)]
                    # A checkpointed block calls its group's collectives again, so the ranks must choose the same ones.
                    self._savings = reduce(Savings.combined, self._across_group(self._own_savings()))
                    if self._overlap and indices is micro_batches[-1]:
                        self._overlap.expect_last_backward()
                    with self._owner.saver.applied(self._savings), nullcontext() if indices else self._world.filler():
                        self._task.run(self._current, dummy=not indices)
                    accelerator.end_step()
                if self._overlap:
                    self._overlap.send_rest()
                outcome.result = self._task.result()
                outcome.done = True
        except (WorkFailedError, MissingRankError, PeerDiedError):
            raise
        except WorkDroppedError:
            outcome.dropped = True
        except LateGradientError as error:
            outcome.retries += 1
            outcome.notices.append(str(error))
            return
        except Exception as error:
            if not accelerator.is_out_of_memory(error):
                if not isinstance(error, MismatchError):
                    self._world.hooks.emit(ErrorEvent("error", self._step, error))
                self.error = error
                outcome.error = f"{type(error).__name__}: {error}"
                outcome.bad_input = str(error) if isinstance(error, InputError) else None
        if not outcome.done and not outcome.hopeless:
            # Only here, outside the handler, has the traceback let go of the failed micro-batch's activations.
            gc.collect()
            accelerator.release_memory()
            self._use_less_memory()

    def _across_group(self, own: T) -> list[T]:
        """The values of all ranks that run this one's micro-batches."""
        group = self._task.group
        return group.all_gather_object(own) if group.size > 1 else [own]

    def _own_savings(self) -> Savings:
        cost = partition.cost_of(self._current, self._costs)
        return self._owner.saver.choose(self._owner.plan, self._task.verb, cost, len(self._current))

    def _use_less_memory(self) -> None:
        """Choose the next remedy: smaller micro-batches, then each of the savings, then one last try."""
        plan, saver = self._owner.plan.set_back(self._now), self._owner.saver
        verb, outcome = self._task.verb, self._outcome
        cost = partition.cost_of(self._current, self._costs)
        can_split = len(self._current) > 1 and cost > 0
        # Splitting changes the result where items are coupled, so there the same size gets a second chance first.
        if can_split and (self._tried_unchanged or not self._coupled):
            self._owner.plan = plan.halved(verb, cost)
            remedy = f"Its micro-batches now hold a cost of at most {self._owner.plan.budget(verb):,.0f}."
            if self._coupled:
                remedy += " Batch statistics and gathered rows now cover a micro-batch, not the whole batch."
        elif not can_split and (savings := saver.next_after(self._savings, plan, verb)) is not None:
            self._owner.plan = plan.saving(savings, cost)
            names = " and ".join(savings.names(len(saver.blocks)))
            remedy = f"That was a single row, so such rows now run with {names}, which is slower."
        elif not self._tried_unchanged:
            self._owner.plan, self._tried_unchanged = plan, True
            remedy = "It tries once more with its memory freed."
        else:
            outcome.too_large = self._current[0] if self._current else 0
            return
        outcome.retries += 1
        where = f"in step {self._step}" if verb == "step" else "in a micro-batch without gradients"
        outcome.notices.append(f"Rank {self._world.rank} ran out of memory {where}, at a cost of {cost:,.0f}. {remedy}")


def _raise_failures(outcomes: Sequence[_Outcome], costs: Sequence[float], own_error: Exception | None) -> None:
    # A run saves after bad input, which takes all ranks. So either all of them raise an InputError, or none does.
    faulty = [rank for rank, outcome in enumerate(outcomes) if outcome.error and outcome.bad_input is None]
    if own_error is not None and not (faulty and isinstance(own_error, InputError)):
        raise own_error
    if faulty:
        raise RankFailedError(f"Rank {faulty[0]} raised {outcomes[faulty[0]].error}")
    for outcome in outcomes:
        if outcome.bad_input is not None:
            raise _RankInputError(outcome.bad_input)
    if len({outcome.batch for outcome in outcomes}) > 1:
        found = "; ".join(f"rank {rank} has {o.batch[0]} costing {o.batch[1]:g}" for rank, o in enumerate(outcomes))
        raise InputError(f"Every rank must pass the engine the same global batch, but of its items {found}.")
    for rank, outcome in enumerate(outcomes):
        if (index := outcome.too_large) is not None:
            raise ItemTooLargeError(
                f"Item {index} of the batch, with a cost of {costs[index]:,.0f}, does not fit in rank {rank}'s memory "
                "even alone. Shorten it, or give the process more memory.",
                index,
            )
    if any(outcome.dropped for outcome in outcomes):
        raise WorkDroppedError("The current batch was dropped on request.")
