"""Each training command as one call. Its flags are the keywords, as in `batch_size=32` and `from_="runs/a@100"`."""

import hashlib
import json
from collections.abc import Callable, Iterable, Mapping
from functools import partial
from os import PathLike
from typing import TYPE_CHECKING, Any

from instep import files
from instep.config import parser
from instep.console.throttle import throttled_progress
from instep.data.cache import cache_folder
from instep.distributed.world import World
from instep.errors import InputError
from instep.jobs import call
from instep.recipes.registry import RECIPES
from instep.training.run.branch import branched_config
from instep.workflows.pipeline.config import STAGES, PipelineConfig

if TYPE_CHECKING:
    from instep.recipes.harness.run import Finished
    from instep.workflows.pipeline.run import PipelineResult

_ROW_SETTINGS = ("data", "eval_data", "sft_data")


def sft(*, progress: bool = True, **settings: Any) -> "Finished":
    """Fine-tune `model` on `data`, in the folder `out`. `instep sft --help` lists the settings."""
    return train("sft", progress=progress, **settings)


def reward(*, progress: bool = True, **settings: Any) -> "Finished":
    """Train a reward model from `model` on the pairs in `data`. `instep reward --help` lists the settings."""
    return train("reward", progress=progress, **settings)


def dpo(*, progress: bool = True, **settings: Any) -> "Finished":
    """Tune `model` directly on the pairs in `data`. `instep dpo --help` lists the settings.

    `loss` may be a function of `(log_probs, reference, lengths)`, each (pairs, 2), that gives a loss for each pair.
    """
    if not callable(settings.get("loss")):
        return train("dpo", progress=progress, **settings)
    from instep.recipes.preference.custom_loss import dpo_with

    run = partial(dpo_with, settings.pop("loss"))
    return _call(run, _config("dpo", RECIPES["dpo"].config_class(), settings), progress)


def ppo(*, progress: bool = True, **settings: Any) -> "Finished":
    """Raise `reward`, which may be a function, on the prompts in `data`. `instep ppo --help` lists the settings."""
    return train("ppo", progress=progress, **settings)


def grpo(*, progress: bool = True, **settings: Any) -> "Finished":
    """Raise `reward`, which may be a function, on the prompts in `data`. `instep grpo --help` lists the settings."""
    return train("grpo", progress=progress, **settings)


def train(name: str, /, *, progress: bool = True, **settings: Any) -> "Finished":
    """Run the registry's recipe of that name. This is `instep.NAME` for one that has no function above."""
    from instep.recipes.harness.run import run_recipe

    return _call(partial(run_recipe, name), _config(name, RECIPES[name].config_class(), settings), progress)


def pipeline(*, progress: bool = True, **settings: Any) -> "PipelineResult":
    """Run all stages. Each one's own settings are a dict, as in `sft={"epochs": 2}`. See `instep pipeline --help`."""
    from instep.workflows.pipeline import run as workflow

    return _call(workflow.pipeline, _config("pipeline", PipelineConfig, settings), progress)


def _config(name: str, config_class: type, settings: Mapping[str, Any]) -> Any:
    keywords = _with_rows_in_files(settings)
    keywords |= {key: _with_rows_in_files(keywords[key]) for key in STAGES if isinstance(keywords.get(key), Mapping)}
    return parser.from_keywords(config_class, keywords, call=f"instep.{name}", inherited=branched_config)


def _call(run: Callable[..., Any], config: Any, progress: bool) -> Any:
    job = partial(_job, run, config, progress)
    if count := call.ranks_to_start(config):
        return call.run_in_ranks(job, config, count)
    return call.run_here(job, config)


def _job(run: Callable[..., Any], config: Any, progress: bool, world: World) -> Any:
    with throttled_progress("tokens", shown=progress) as observer:
        return run(config, world, observer)


def _with_rows_in_files(settings: Mapping[str, Any]) -> dict[str, Any]:
    paths = {key: _as_files(settings[key], key) for key in _ROW_SETTINGS if settings.get(key) is not None}
    return {**settings, **paths}


def _as_files(data: Any, setting: str) -> Any:
    """`data` as paths. Rows in memory go into a cache file named by its contents, so that the same call resumes."""
    if isinstance(data, str | PathLike):
        return data
    if hasattr(data, "to_records"):  # a data frame, whose iterator gives its columns' names
        data = data.to_dict("records")
    if isinstance(data, Mapping) or not isinstance(data, Iterable):
        raise InputError(f"{setting} takes paths or rows, but is a {type(data).__name__}. Of several splits, pass one.")
    rows = list(data)
    if all(isinstance(row, str | PathLike) for row in rows):
        return rows
    try:
        text = "".join(json.dumps(row, default=_as_list) + "\n" for row in rows)
    except (TypeError, ValueError) as error:
        raise InputError(f"The rows of {setting} must hold what JSON can: {error}.") from error
    path = cache_folder() / "rows" / f"{hashlib.sha256(text.encode()).hexdigest()[:16]}.jsonl"
    if not path.is_file() or path.read_bytes() != text.encode():
        path.parent.mkdir(parents=True, exist_ok=True)
        files.write_text(path, text)
    return path


def _as_list(value: Any) -> Any:
    """An array or a tensor as a list, for `json.dumps`."""
    if not hasattr(value, "tolist"):
        raise TypeError(f"one holds a {type(value).__name__}")
    return value.tolist()
