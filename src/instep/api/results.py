"""The calls that take a trained model: `generate`, `evaluate` and `export`."""

from __future__ import annotations

import json
import tempfile
from collections.abc import Iterable, Iterator, Mapping, Sequence, Sized
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import groupby
from operator import itemgetter
from os import PathLike
from pathlib import Path
from typing import TYPE_CHECKING, Any

from torch.nn import Module

from instep.api.launch import launch
from instep.api.models import ModelsInMemory
from instep.api.rows import rows_of, with_rows_in_files
from instep.api.signatures import taking_settings
from instep.config import parser
from instep.console.messages import showing_notices
from instep.console.sampling import SamplingProgress
from instep.data.schema.messages import is_message
from instep.distributed.rank_zero import on_rank_zero
from instep.distributed.world import World
from instep.errors import InputError
from instep.jobs.call import is_in_job
from instep.training.config import HardwareConfig
from instep.workflows.evaluate_config import EvalConfig
from instep.workflows.export_config import ExportConfig
from instep.workflows.generate.config import GenerateConfig
from instep.workflows.generate.results import Generated

if TYPE_CHECKING:
    from instep.workflows.export import Exported


@dataclass(frozen=True)
class Replies(Generated):
    """The result of `instep.generate`: the command's figures, and the lines that it writes."""

    lines: list[dict[str, Any]] = field(repr=False)
    texts: list[str] = field(repr=False)
    """Each line's reply. One of `prompts` that the model can't answer has no line, and an empty text here."""


@taking_settings(GenerateConfig, without=("json",))
def generate(
    model: str | PathLike[str] | Module | None = None,
    prompts: str | Iterable[str | Sequence[Mapping[str, Any]]] | None = None,
    *,
    tokenizer: Any = None,
    progress: bool = True,
    **settings: Any,
) -> Replies:
    """A model's replies to `prompts`, which are texts or conversations, or to those in `data`. Greedy by default.

    With `out` they are also written to that file, and the same call again resumes.
    """
    if prompts is not None:
        if settings.get("data") is not None:
            raise InputError("instep.generate takes its prompts from `prompts` or from `data`. Pass one of them.")
        settings["data"] = _as_rows(prompts)
    with _reading(GenerateConfig, "generate", model, tokenizer, settings) as (config, scratch):
        replies = launch(partial(_generate, config, progress), _hardware(config))
    if prompts is not None:
        replies = replace(replies, texts=_in_place(replies.lines, len(settings["data"][: config.limit])))
    return replace(replies, out="") if Path(config.out).parent == scratch else replies


def _as_rows(prompts: Any) -> list[Any]:
    """The prompts as rows. A text, or the turns of a conversation, are one."""
    if isinstance(prompts, Mapping) or not isinstance(prompts, Iterable):
        raise InputError(f"prompts takes texts or conversations, not a {type(prompts).__name__}. A file goes in data=.")
    listed: list[Any] = [prompts] if isinstance(prompts, str) else list(rows_of(prompts, "prompts"))
    if any(map(is_message, listed)):
        listed = [listed]
    for number, prompt in enumerate(listed):
        if isinstance(prompt, Mapping) or not isinstance(prompt, Sized):
            raise InputError(f"Prompt {number} is a {type(prompt).__name__}, not a text or turns. Rows go in data=.")
        if not len(prompt.strip() if isinstance(prompt, str) else prompt):
            raise InputError(f"Prompt {number} is empty. Leave it out.")
    return [{"prompt": prompt} for prompt in listed]


def _in_place(lines: list[dict[str, Any]], prompts: int) -> list[str]:
    """The lines' replies, with empty ones for each prompt that was skipped, so that they can be zipped with those."""
    texts = {index: [line["reply"] for line in own] for index, own in groupby(lines, itemgetter("index"))}
    skipped = [""] * (len(lines) // len(texts))
    return [text for index in range(prompts) for text in texts.get(index, skipped)]


def _generate(config: GenerateConfig, progress: bool, world: World) -> Replies:
    from instep.workflows.generate.run import generate

    if progress and world.rank == 0:
        shown = SamplingProgress(world.size)
        figures = generate(config, world, on_progress=shown.advance, on_token=shown.count)
    else:
        figures = generate(config, world)
    lines = list(map(json.loads, on_rank_zero(world, Path(config.out).expanduser().read_bytes).splitlines()))
    return Replies(**vars(figures), lines=lines, texts=[line["reply"] for line in lines])


@taking_settings(EvalConfig, without=("json",))
def evaluate(
    model: str | PathLike[str] | Module | None = None, *, tokenizer: Any = None, **settings: Any
) -> dict[str, Any]:
    """A model's metrics on `data`. A run's folder is measured as in that run, by default on its held-out rows."""
    with _reading(EvalConfig, "evaluate", model, tokenizer, settings) as (config, _):
        return launch(partial(_evaluate, config), _hardware(config))


def _evaluate(config: EvalConfig, world: World) -> dict[str, Any]:
    from instep.workflows.evaluate import evaluate

    return evaluate(config.model, world, **config.changes())


@taking_settings(ExportConfig)
def export(run: str | PathLike[str] | None = None, **settings: Any) -> Exported:
    """Write a transformers model, an adapter or a GGUF file from one of a run's checkpoints."""
    from instep.workflows.export import run_export

    given = settings if run is None else {"run": run, **settings}
    config = parser.from_keywords(ExportConfig, given, call="instep.export")
    if is_in_job():
        return launch(partial(run_export, config), HardwareConfig(processes=config.processes))
    if config.processes:
        return launch(partial(run_export, config), HardwareConfig(device="cpu", processes=config.processes))
    with showing_notices():
        return run_export(config, None)


@contextmanager
def _reading(
    config_class: type, name: str, model: Any, tokenizer: Any, settings: Mapping[str, Any]
) -> Iterator[tuple[Any, Path]]:
    """A call's config, and the folder that holds what it needs only while it runs."""
    if "json" in settings:
        raise InputError(f"instep.{name} returns its figures, and has no use for `json`.")
    with showing_notices(), tempfile.TemporaryDirectory(prefix="instep-") as scratch:
        given = with_rows_in_files(settings) | ({} if model is None else {"model": model})
        if config_class is GenerateConfig and given.get("out") is None:
            given["out"] = Path(scratch, "replies.jsonl")
        # A launcher's ranks need one name for a model's copy, which the cache gives them.
        models = ModelsInMemory(given, tokenizer, None if is_in_job() else Path(scratch))
        yield models.config(partial(parser.from_keywords, config_class, call=f"instep.{name}")), Path(scratch)


def _hardware(config: GenerateConfig | EvalConfig) -> HardwareConfig:
    return HardwareConfig(device=config.device, processes=config.processes, max_memory=config.max_memory)
