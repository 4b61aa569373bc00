"""Each training command as one call. Its flags are the keywords, as in `batch_size=32` and `from_="runs/a@100"`."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Mapping
from functools import cache, partial
from typing import TYPE_CHECKING, Any

from instep.api.callbacks import Callbacks
from instep.api.launch import launch_training
from instep.api.models import ModelsInMemory
from instep.api.rows import with_rows_in_files
from instep.api.signatures import taking_settings
from instep.config import parser
from instep.console.messages import showing_notices
from instep.console.throttle import throttled_progress
from instep.distributed.world import World
from instep.recipes.registry import RECIPES
from instep.training.run.branch import branched_config
from instep.workflows.pipeline.config import STAGES, PipelineConfig

if TYPE_CHECKING:
    from instep.recipes.harness.run import Finished
    from instep.workflows.pipeline.run import PipelineResult

_HELP = """{summary}

`model` is a name, a folder, or a transformers or peft model, which then ends with the trained weights. `data` is a
path, rows, or a list of those. `on_log` gets each step's metrics and `on_evaluate` each evaluation's. Once
`stop_when` returns true for a step's, the model is exported and the call returns. The same call again resumes."""


@cache
def recipe_call(name: str) -> Callable[..., Finished]:
    """`instep.NAME`, for the registry's recipe of that name."""

    def train(
        *,
        tokenizer: Any = None,
        on_log: Callable[[dict[str, Any]], object] | None = None,
        on_evaluate: Callable[[dict[str, Any]], object] | None = None,
        stop_when: Callable[[dict[str, Any]], object] | None = None,
        progress: bool = True,
        **settings: Any,
    ) -> Finished:
        from instep.recipes.harness.run import run_recipe

        callbacks = Callbacks(on_log, on_evaluate, stop_when)
        if name == "dpo" and callable(settings.get("loss")):
            from instep.recipes.preference.custom_loss import CustomLossConfig, run_custom_dpo

            return _train(name, run_custom_dpo, CustomLossConfig, settings, tokenizer, callbacks, progress)
        return _train(name, partial(run_recipe, name), config_class, settings, tokenizer, callbacks, progress)

    config_class = RECIPES[name].config_class()
    train.__module__, train.__name__, train.__qualname__ = "instep", name, name
    train.__doc__ = _HELP.format(summary=" ".join((inspect.getdoc(config_class) or "").split()).split(" Run again")[0])
    return taking_settings(config_class)(train)


@taking_settings(PipelineConfig)
def pipeline(
    *,
    tokenizer: Any = None,
    on_log: Callable[[dict[str, Any]], object] | None = None,
    on_evaluate: Callable[[dict[str, Any]], object] | None = None,
    stop_when: Callable[[dict[str, Any]], object] | None = None,
    progress: bool = True,
    **settings: Any,
) -> PipelineResult:
    """Run all stages. Each one's own settings are a dict, as in `sft={"epochs": 2}`.

    The callbacks' metrics also name their `stage`. A stop raises `StoppedError`, and the same call again resumes.
    """
    from instep.workflows.pipeline import run as workflow

    settings |= {key: with_rows_in_files(settings[key]) for key in STAGES if isinstance(settings.get(key), Mapping)}
    callbacks = Callbacks(on_log, on_evaluate, stop_when)
    return _train("pipeline", workflow.pipeline, PipelineConfig, settings, tokenizer, callbacks, progress)


def _train(
    name: str,
    run: Callable[..., Any],
    config_class: type,
    settings: Mapping[str, Any],
    tokenizer: Any,
    callbacks: Callbacks,
    progress: bool,
) -> Any:
    read = partial(parser.from_keywords, config_class, call=f"instep.{name}", inherited=branched_config)
    with showing_notices():
        models = ModelsInMemory(with_rows_in_files(settings), tokenizer)
        config: Any = models.config(read)
        job = partial(_job, run, config, progress)
        result = launch_training(job, config, callbacks, has_stages=name == "pipeline")
        models.take_result(result.model, config)
    return result


def _job(run: Callable[..., Any], config: Any, progress: bool, world: World) -> Any:
    with throttled_progress("tokens", shown=progress) as observer:
        return run(config, world, observer)
