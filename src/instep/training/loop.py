"""The training loop that all recipes share: data order, schedule, evaluation, metrics, checkpoints and stopping."""

import datetime
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import closing, contextmanager, suppress
from dataclasses import asdict, dataclass, replace
from typing import Any, Protocol, runtime_checkable

import torch

from instep import files
from instep.distributed.rank_zero import on_rank_zero
from instep.distributed.world import World
from instep.engine.engine import Engine
from instep.engine.events import EngineEvent
from instep.engine.microbatch.budget import MemoryPlan
from instep.engine.report import WorkDroppedError
from instep.errors import InputError, InstepError, StoppedError
from instep.notices import notice
from instep.seeds import derive_seed
from instep.training.best import Best
from instep.training.checkpoint.manager import Checkpoints
from instep.training.config import MEMORY_SETTINGS, LoopConfig
from instep.training.events import LoggedEvent
from instep.training.order import Order
from instep.training.profiling import profiling
from instep.training.run import metrics
from instep.training.run.folder import RunFolder
from instep.training.run.resume import Start
from instep.training.run.trackers import Trackers
from instep.training.schedule import Schedule
from instep.training.signals import StopRequest, stop_requests


class Recipe(Protocol):
    """What the loop trains: some engines, a step and an evaluation."""

    @property
    def engines(self) -> Mapping[str, Engine]:
        """The engines that train, by the names that they have in a checkpoint."""

    def step(self, items: list[int]) -> Mapping[str, Any]:
        """Train on these rows, and give the step's metrics."""

    def evaluate(self) -> Mapping[str, float]:
        """Metrics whose names start with `eval_`, or none if nothing is held out."""


@runtime_checkable
class Stateful(Protocol):
    """A recipe with state beside its engines. Rank 0's is saved, and every rank gets it back."""

    def state_dict(self) -> Any:
        """The state, as JSON values. A step can be dropped until its first update, so must not change it earlier."""

    def load_state_dict(self, state: Any) -> None: ...


class Meter(Protocol):
    """A measure of a step's speed, in units that the loop does not know."""

    def start(self) -> None:
        """A step begins."""

    def rates(self, measured: Mapping[str, Any], seconds: float) -> Mapping[str, float]:
        """Further metrics of that step, from the recipe's own and the time that it took."""


class Observer(Protocol):
    """A display of a run's progress. It is called on rank 0 only."""

    def started(self, summary: Mapping[str, str], step: int, steps: int) -> None: ...

    def stepped(self, line: Mapping[str, Any]) -> None: ...


@dataclass(frozen=True)
class _RankStatus:
    """What each rank tells the others after a step."""

    stop: bool
    save_due: bool
    save_failed: bool
    peak_memory: int
    plans: dict[str, dict[str, Any]]


class Loop:
    """The training loop: steps a recipe to the end of its run, and evaluates, logs and saves on the way.

    Every rank runs one. They decide together, after each step, whether to save or to stop.
    """

    def __init__(
        self,
        recipe: Recipe,
        config: LoopConfig,
        run: RunFolder,
        start: Start,
        world: World,
        rows: int,
        *,
        rows_per_step: int | None = None,
        sets_lr: bool = True,
        saves_frozen: bool = False,
        best: Best | None = None,
        meter: Meter | None = None,
        evaluator: Callable[[int], Mapping[str, float]] | None = None,
    ) -> None:
        """Resumes from the folder's newest whole checkpoint, if there is one.

        `rows_per_step` replaces a batch size that counts something other than rows. Without `sets_lr`, the recipe has
        a learning rate schedule of its own and reports `lr`. `best` replaces the one that `keep_best` names.
        `evaluator` is given the step at each evaluation, and adds its metrics to the recipe's.
        """
        self._recipe = recipe
        self._meter, self._evaluator = meter, evaluator
        self._config = config
        self._run = run
        self._world = world
        self._steps = start.record.steps
        self._order = Order(rows, rows_per_step or config.batch_size, config.seed)
        self._schedule = Schedule(config.schedule, config.warmup, self._steps)
        self._checkpoints = Checkpoints(
            run.checkpoints, recipe.engines, keep=config.keep_checkpoints, frozen=saves_frozen
        )
        self._optimizers = [engine.optimizer for engine in recipe.engines.values() if engine.optimizer and sets_lr]
        self._peak_lrs = [group["lr"] for group in self._param_groups()]

        self.step, self._rows_seen = start.record.origin.step, start.record.origin.rows_seen
        self.best = best or (Best(config.keep_best) if config.keep_best else None)
        self.stopped = False
        """Whether a listener has ended the loop before the run's last step."""
        self._unevaluated: metrics.Line | None = None
        """The metrics of a step that has trained, while its evaluation has not finished."""
        self._saved_step, self._saved_at = self.step, time.monotonic()
        self._saved_plans: Any = None
        self._trackers = Trackers((), run, 0)
        self._resume()

    def run(self, observer: Observer | None) -> None:
        """Train to the end and save. A stop signal raises `StoppedError`, after saving."""
        if self._world.rank == 0 and self.step < self._steps:
            self._trackers = Trackers(self._config.log_to, self._run, self._last_complete_step())
        try:
            with (
                stop_requests(self._world.hooks) as request,
                self._checkpoints.lending_weights(),
                closing(self._trackers),
            ):
                try:
                    self._train(request, observer)
                except (WorkDroppedError, StoppedError) as error:  # the latter is a recipe's, with its own reason
                    self._save_and_wait(request)
                    caveat = ", without --start-over" if self._config.start_over else ""
                    how = f"{error} Stopped" if isinstance(error, StoppedError) else "Stopped on a signal"
                    raise StoppedError(
                        f"{how}, and saved at step {self._saved_step} of {self._steps}. "
                        f"The same command continues{caveat}."
                    ) from None
                except InputError:  # such as a row that is too long; what was trained before it is sound
                    self._save_and_wait(request)
                    raise
                self._save_and_wait(request)
        finally:
            self._checkpoints.drain()
            if self._world.rank == 0:
                with suppress(OSError):  # unsettled logs are still known as the run's
                    self._run.ledger.settle()

    def shrink_micro_batches(self) -> None:
        """Halve the recorded micro-batch size, to leave the update more memory when this run is next started."""
        for engine in self._recipe.engines.values():
            plan = engine.memory_plan
            engine.memory_plan = plan.resized((plan.step_cost or 2) / 2, plan.map_cost)
        self._exchange_status(StopRequest())

    def _train(self, request: StopRequest, observer: Observer | None) -> None:
        at_start = self._held_out_metrics() if self.step == 0 else {}
        if self._unevaluated is not None:
            self._saved_step = -1  # its checkpoint is outdated once the evaluation is in
            self._end_step(self._unevaluated, request, observer)
        batches = self._order.batches(self._rows_seen)
        trace = f"{self._run.profile.name}/rank-{self._world.rank}.json" if self._config.profile else None
        with profiling(self._run.ledger, trace, self._steps - self.step) as mark_step:
            while self.step < self._steps and not self.stopped and not self._out_of_patience():
                line = self._take_step(next(batches), request)
                mark_step()
                if self.step == 1:
                    for name, value in at_start.items():
                        line[name.replace("eval_", metrics.BEFORE_TRAINING, 1)] = value
                self._end_step(line, request, observer)

    def _take_step(self, items: list[int], request: StopRequest) -> metrics.Line:
        began = time.perf_counter()
        step = self.step + 1
        torch.manual_seed(derive_seed(self._config.seed, "step", step, self._world.rank))
        factor = self._schedule.factor(step)
        for group, peak_lr in zip(self._param_groups(), self._peak_lrs, strict=True):
            group["lr"] = peak_lr * factor
        if self._meter:
            self._meter.start()
        with self._deferring_stop(request):
            measured = self._recipe.step(items)
        self.step, self._rows_seen = step, self._rows_seen + len(items)
        line = {"step": step, **measured}
        if self._peak_lrs:
            line["lr"] = self._peak_lrs[0] * factor
        seconds = time.perf_counter() - began
        rates = self._meter.rates(measured, seconds) if self._meter else {}
        return line | {"seconds": round(seconds, 4), **rates, "epoch": round(self._rows_seen / self._order.rows, 6)}

    def _param_groups(self) -> list[dict[str, Any]]:
        """The groups whose learning rate the loop sets. Loading a checkpoint replaces them, so they are not kept."""
        return [group for optimizer in self._optimizers for group in optimizer.param_groups]

    def _last_complete_step(self) -> int:
        """The last step whose metrics are final."""
        return self.step if self._unevaluated is None else self.step - 1

    @contextmanager
    def _deferring_stop(self, request: StopRequest) -> Iterator[None]:
        """Make a stop wait for the step's end once its first update has begun. A step may hold several updates."""

        def commit(event: EngineEvent) -> None:
            if event.phase == "reduce":
                request.may_drop = False

        with self._world.hooks.listening(EngineEvent, commit):
            yield
        request.may_drop = True

    def _end_step(self, line: metrics.Line, request: StopRequest, observer: Observer | None) -> None:
        """Evaluate, log and save, as far as each is due."""
        config, step = self._config, self.step
        is_last = step == self._steps
        if is_last or (config.eval_every and step % config.eval_every == 0):
            self._unevaluated = line
            line = line | self._evaluate(line["retries"])
        self._unevaluated = None

        statuses = self._exchange_status(request)
        line["peak_memory"] = max(status.peak_memory for status in statuses)
        self._log(line)
        if observer and self._world.rank == 0:
            observer.stepped(line)
        self._world.hooks.emit(LoggedEvent("logged", step, line, self._run.path, self._stop))
        if any(status.save_failed for status in statuses):
            self._checkpoints.wait()
        if any(status.stop for status in statuses) and not is_last:
            raise WorkDroppedError
        is_best = self.best is not None and self.best.step == step
        if not is_last and (is_best or statuses[0].save_due or (config.save_every and step % config.save_every == 0)):
            self._save(background=True)

    def _stop(self) -> None:
        self.stopped = self.step < self._steps

    def _evaluate(self, retries: int) -> dict[str, Any]:
        """The evaluation's metrics, with its out-of-memory retries added to the step's `retries`."""
        engines = self._recipe.engines.values()
        retries -= sum(engine.retries for engine in engines)
        measured = self._held_out_metrics()
        if self.best is not None:
            self.best = self.best.after(self.step, measured[self.best.metric])
        return {**measured, "retries": retries + sum(engine.retries for engine in engines)}

    def _held_out_metrics(self) -> dict[str, float]:
        return {**self._recipe.evaluate(), **(self._evaluator(self.step) if self._evaluator else {})}

    def _out_of_patience(self) -> bool:
        best, patience = self.best, self._config.patience
        if best is None or patience is None or best.evaluations_since < patience:
            return False
        notice(f"Stopping early at step {self.step}: {best.metric} has not improved since step {best.step}.")
        return True

    def _exchange_status(self, request: StopRequest) -> list[_RankStatus]:
        """Gather every rank's status, and record the memory plans in the run's folder if they have changed."""
        statuses = self._world.all_gather_object(
            _RankStatus(
                stop=request.made,
                save_due=0 < self._config.save_minutes * 60 <= time.monotonic() - self._saved_at,
                save_failed=self._checkpoints.has_failed(),
                peak_memory=self._world.accelerator.memory().peak,
                plans={name: asdict(engine.memory_plan) for name, engine in self._recipe.engines.items()},
            )
        )
        plans = [status.plans for status in statuses]
        if plans != self._saved_plans and self._world.rank == 0:
            with self._writing():
                self._run.update_status(hardware=self._hardware(), memory_plans=plans)
        self._saved_plans = plans
        return statuses

    def _log(self, line: metrics.Line) -> None:
        if self._world.rank == 0:
            with self._writing():
                metrics.append(self._run.metrics, line)
            self._trackers.log(line)

    def _save_and_wait(self, request: StopRequest) -> None:
        """Save on the way out, unless a step ended between its updates: no checkpoint may hold that state."""
        if self._unevaluated is not None:
            self._log(self._unevaluated)
        if self._saved_step != self.step and request.may_drop:
            self._save(background=False)
        self._checkpoints.wait()

    def _save(self, *, background: bool) -> None:
        if self._world.rank == 0:
            with self._writing():  # a checkpoint must never be ahead of the lines on disk
                files.sync(self._run.metrics)
        state = {
            "rows_seen": self._rows_seen,
            "best": asdict(self.best) if self.best else None,
            "unevaluated": self._unevaluated,
        }
        if isinstance(self._recipe, Stateful):
            state["recipe"] = self._recipe.state_dict()
        self._checkpoints.save(self.step, state, background=background, protect=self.best.step if self.best else None)
        self._saved_step, self._saved_at = self.step, time.monotonic()

    def _resume(self) -> None:
        resumed = self._checkpoints.resume()
        if resumed is None and self.step > 0:
            raise InputError(
                f"The branch in {self._run.path} has no whole checkpoint. Run the command again to copy it anew."
            )
        if resumed is not None and isinstance(self._recipe, Stateful) and "recipe" in resumed.state:
            self._recipe.load_state_dict(resumed.state["recipe"])
        if resumed is not None and resumed.step > self.step:  # a branch's first checkpoint holds another run's state
            self.step = self._saved_step = resumed.step
            self._rows_seen, self._unevaluated = resumed.state["rows_seen"], resumed.state["unevaluated"]
            best = resumed.state["best"]
            if self.best and best and best["metric"] == self.best.metric:
                self.best = replace(self.best, **best)
        hardware = self._hardware()

        def rewind() -> dict[str, Any]:
            with self._writing():
                metrics.rewind(self._run, self._last_complete_step())
                metrics.report_gaps(self._run.metrics, self._last_complete_step())
                status = self._run.read_status()
                if self.step < self._steps:
                    now = datetime.datetime.now(datetime.UTC).isoformat(timespec="seconds")
                    start = {"after_step": self.step, "time": now, **hardware}
                    self._run.update_status(starts=[*status.get("starts", []), start])
            return status

        status = on_rank_zero(self._world, rewind)
        if self._world.broadcast_object(status.get("hardware") == hardware):
            with suppress(LookupError, TypeError, AttributeError):  # damaged plans are found anew
                for name, plan in status["memory_plans"][self._world.rank].items():
                    self._recipe.engines[name].memory_plan = MemoryPlan(**plan)

    def _hardware(self) -> dict[str, Any]:
        """The hardware and its settings. A resume reuses the recorded micro-batch sizes only if all are the same."""
        engine = next(iter(self._recipe.engines.values()))
        return {
            "device": self._world.accelerator.name,
            "chip": self._world.accelerator.chip(),
            "processes": self._world.size,
            "precision": engine.precision,
            "strategy": engine.strategy,
            "shard_size": engine.mesh.shards,
            **{name: getattr(self._config, name) for name in MEMORY_SETTINGS},
        }

    @contextmanager
    def _writing(self) -> Iterator[None]:
        """Turn a failure to write in the run's folder into an error that says what to do."""
        try:
            yield
        except OSError as error:
            raise InstepError(
                f"Could not write in {self._run.path}: {error.strerror}. Its checkpoints are whole. "
                "Once that is mended, the run can be resumed."
            ) from error
