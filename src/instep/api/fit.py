"""`instep.fit`: the recipes' loop for any module and dataset."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from os import PathLike
from typing import Any, Literal, get_args

import torch
from torch import nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler
from torch.utils.data import DataLoader, IterableDataset, default_collate

from instep.api.callbacks import Callbacks
from instep.api.launch import launch_training
from instep.config import parser
from instep.console.throttle import throttled_progress
from instep.distributed.world import World
from instep.errors import InputError
from instep.jobs import call
from instep.training.config import LoopConfig
from instep.training.fit.objective import Objective, RowMeasure, Split
from instep.training.fit.recipe import UserComponents
from instep.training.fit.run import FitArguments, Fitted, load_result, run_fit


def fit(
    model: nn.Module,
    data: Any,
    loss: Callable[[Any, Any], Any],
    *,
    out: str | PathLike[str],
    optimizer: Optimizer | Callable[[list[nn.Parameter]], Optimizer] = torch.optim.AdamW,
    scheduler: LRScheduler | Callable[[Optimizer], LRScheduler] | None = None,
    schedule_every: Literal["step", "epoch"] = "step",
    epochs: float | None = None,
    steps: int | None = None,
    batch_size: int = 32,
    seed: int = 0,
    max_grad_norm: float | None = None,
    weight: RowMeasure | Mapping[str, RowMeasure] | None = None,
    split: Split = "passes",
    collate: Callable[[list[Any]], Any] = default_collate,
    eval_data: Any = None,
    eval_every: int | None = None,
    metrics: Callable[..., Mapping[str, Any]] | None = None,
    keep_best: str | None = None,
    lower_is_better: bool | None = None,
    patience: int | None = None,
    after_step: Callable[[dict[str, Any]], Mapping[str, Any] | None] | None = None,
    on_log: Callable[[dict[str, Any]], object] | None = None,
    on_evaluate: Callable[[dict[str, Any]], object] | None = None,
    stop_when: Callable[[dict[str, Any]], object] | None = None,
    state: Mapping[str, Any] | None = None,
    settings: Mapping[str, Any] | None = None,
    save_every: int = 0,
    save_minutes: float = 15,
    keep_checkpoints: int = 2,
    start_over: bool = False,
    log_to: str | Sequence[str] = (),
    progress: bool = True,
    device: str = "auto",
    processes: int | None = None,
    workers: int = 0,
    precision: Literal["auto", "fp32", "bf16", "fp16"] = "fp32",
    strategy: Literal["replicate", "shard-optimizer", "shard"] = "replicate",
    shard_size: int | None = None,
    blocks: Sequence[nn.Module] = (),
    cost: RowMeasure | None = None,
    micro_cost: float | None = None,
    max_memory: str | None = None,
    max_restarts: int = 0,
    timeout: float = 1800,
    profile: bool = False,
) -> Fitted:
    """Train `model` on a map-style dataset, in the folder `out`. The same call again resumes.

    `loss(model, batch)` returns a sum over the batch's rows, a value for each row, or a dict of those in which `loss`
    is trained and the rest are metrics. Afterwards `model` has the last weights, or the best ones under `keep_best`.
    `batch_size` is the global batch, which `split="passes"` divides into micro-batches for gradient accumulation.
    docs/library.md describes every argument.
    """
    _require_rows(data, "data")
    if eval_data is not None:
        _require_rows(eval_data, "eval_data")
    _require_choice(split, "split", get_args(Split))
    _require_choice(schedule_every, "schedule_every", ("step", "epoch"))
    if not isinstance(workers, int) or workers < 0:
        raise InputError(f"workers={workers!r} is no number of processes. 0 reads the rows in this one.")
    if eval_data is None and (metrics or keep_best):
        raise InputError(f"{'metrics' if metrics else 'keep_best'} needs rows to evaluate on. Pass eval_data.")
    if patience is not None and keep_best is None:
        raise InputError("patience needs a metric to watch, such as keep_best='loss'.")
    if keep_best:
        keep_best = f"eval_{keep_best.removeprefix('eval_')}"

    keywords = {
        "out": out, "epochs": epochs, "steps": steps, "batch_size": batch_size, "seed": seed,
        "max_grad_norm": max_grad_norm or 0, "eval_every": eval_every or 0, "patience": patience,
        "keep_best": keep_best, "save_every": save_every,
        "save_minutes": save_minutes, "keep_checkpoints": keep_checkpoints, "start_over": start_over, "log_to": log_to,
        "device": device, "processes": processes, "precision": precision, "strategy": strategy,
        "shard_size": shard_size, "max_memory": max_memory, "max_restarts": max_restarts, "timeout": timeout,
        "profile": profile,
    }  # fmt: skip
    config = parser.from_keywords(LoopConfig, keywords, call="instep.fit")
    if eval_every is None:
        config = replace(config, eval_every=math.ceil(len(data) / config.batch_size))
    arguments = FitArguments(
        model=model,
        data=data,
        eval_data=eval_data,
        collate=collate,
        workers=workers,
        objective=Objective(loss, weight, cost, split),
        optimizer=optimizer,
        components=UserComponents(scheduler, schedule_every, metrics, after_step, state or {}),
        lower_is_better=lower_is_better,
        settings=settings or {},
        blocks=blocks,
        micro_cost=micro_cost,
    )
    if getattr(model, "peft_config", None):
        from instep.api.adapters import save_adapter

        arguments = replace(arguments, save_adapter=save_adapter)
    is_elsewhere = call.ranks_to_start(config) > 0
    callbacks = Callbacks(on_log, on_evaluate, stop_when)
    fitted = launch_training(partial(_job, arguments, config, progress), config, callbacks)
    if not is_elsewhere:
        return fitted
    on_host = replace(
        config, device="cpu", processes=1, precision="fp32", strategy="replicate", shard_size=None, max_memory=None
    )
    call.run_here(partial(load_result, arguments, on_host, fitted), on_host)
    return fitted


def _job(arguments: FitArguments, config: LoopConfig, progress: bool, world: World) -> Fitted:
    with throttled_progress("rows", shown=progress) as observer:
        return run_fit(arguments, config, world, observer)


def _require_choice(value: Any, name: str, choices: Sequence[str]) -> None:
    if value not in choices:
        raise InputError(f"{name}={value!r} is none of {', '.join(map(repr, choices))}.")


def _require_rows(data: Any, name: str) -> None:
    if isinstance(data, DataLoader):
        raise InputError(f"{name} is a DataLoader. Pass its dataset: fit makes the batches, the same on any hardware.")
    if isinstance(data, IterableDataset | str) or not (hasattr(data, "__len__") and hasattr(data, "__getitem__")):
        raise InputError(f"{name} needs len() and rows by index, so that each process can read its local batch.")
    if not len(data):
        raise InputError(f"{name} has no rows.")
