"""The pipeline's stages and its comparison. Each stage is an ordinary run, so one that has finished is skipped."""

import hashlib
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack
from dataclasses import asdict, dataclass, fields, replace
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np

from instep.data.chat.render import prompt_hash
from instep.data.chat.tokenizer import load_tokenizer
from instep.data.prepare import Prepared, prepare
from instep.data.prompts import Prompt, prompts_in
from instep.data.sources import find_source
from instep.data.splits import HELD_OUT, default_held_out_share
from instep.distributed.rank_zero import on_rank_zero
from instep.distributed.world import World
from instep.engine.precision import choose_precision
from instep.errors import InputError, StoppedError
from instep.ledger import Ledger
from instep.lm.building import ModelSpec, build_model, is_reward_model
from instep.model_source import find_model
from instep.notices import notice
from instep.recipes.config import RecipeConfig
from instep.recipes.harness.algorithm import Algorithm
from instep.recipes.harness.inputs import check_settings, read_inputs
from instep.recipes.harness.run import Finished, run_recipe
from instep.recipes.online.base import prepare_rewards
from instep.recipes.online.config import RolloutConfig
from instep.recipes.registry import RECIPES
from instep.rl.rewards.combined import Rewards
from instep.rl.rewards.config import RewardsConfig
from instep.text import counted
from instep.training.config import free_settings
from instep.training.loop import Observer
from instep.training.run import host_checks
from instep.training.run.folder import RunFolder
from instep.workflows.compare.config import CompareConfig
from instep.workflows.compare.results import Comparison
from instep.workflows.compare.run import compare
from instep.workflows.pipeline import folder
from instep.workflows.pipeline.config import PipelineConfig

_COMPARED_PROMPTS = 64
_FEW_ROWS = 100
_ADVICE_TO_A_SINGLE_RUN = " Name another --out"
"""Where a run's refusal is cut off. It goes on to advise --start-over, which would delete the earlier stages too."""


@dataclass(frozen=True)
class PipelineResult:
    """What a pipeline made: each stage's run, the final model and the comparison of the models."""

    stages: dict[str, Finished]
    model: Path
    comparison: Comparison | None
    """None if nothing was held out."""


def pipeline(
    config: PipelineConfig,
    world: World,
    observer: Observer | None = None,
    on_stage: Callable[[str], None] | None = None,
    on_finished: Callable[[Finished], object] = lambda stage: None,
) -> PipelineResult:
    """Run or continue all stages, and compare the models.

    `on_stage` is called with each stage's name as it begins, and then with "compare". `on_finished` is given each
    stage's result.
    """
    host_checks.require_same_settings(world, "pipeline", config, ("torch", "transformers", "tokenizers"))
    choose_precision(world, config.precision)  # refused here, since redoing a stage would not help
    if on_rank_zero(world, partial(find_model, config.model)).lies_in(config.folder):
        raise InputError(f"The base model {config.model} lies in the pipeline's own folder. Name another --out.")
    with ExitStack() as stack:
        on_rank_zero(world, partial(stack.enter_context, folder.claimed(config.folder)))
        host_checks.require_shared_folder(world, config.folder)
        plan = on_rank_zero(world, lambda: stack.enter_context(folder.planning(config)))
        return _carry_out(config, plan, world, observer, on_stage, on_finished)


def _carry_out(
    config: PipelineConfig,
    plan: folder.Plan,
    world: World,
    observer: Observer | None,
    on_stage: Callable[[str], None] | None,
    on_finished: Callable[[Finished], object],
) -> PipelineResult:
    stages = {name: config.stage_config(name, **_evaluation(config, name, plan.rows)) for name in config.stages}
    data, finished_before = _checked(config, plan, stages, world)
    compare_config = _comparison_config(config, stages)
    on_rank_zero(world, partial(folder.begin, config, plan))

    finished = {}
    for name, stage in stages.items():
        if on_stage:
            on_stage(name)
        try:
            earlier = finished_before.get(name) or _finished_before(name, stages, world)
            finished[name] = earlier or run_recipe(name, stage, world, observer)
            if finished[name].stopped:
                raise StoppedError(
                    f"A callback stopped the run at step {finished[name].step}. The same call continues."
                )
            on_finished(finished[name])
        except StoppedError as error:
            advice = ""
            if config.start_over or config.redo:
                advice = f" Leave {'--start-over' if config.start_over else '--redo'} out then."
            raise StoppedError(f"In the {name} stage: {error}{advice}") from None
    model = finished[config.last_stage].model
    on_rank_zero(world, partial(folder.link_model, config.folder, model))

    prompts = None
    if not compare_config.data and not compare_config.prompt:
        prompts = on_rank_zero(world, partial(_unseen_prompts, stages, data, config.last_stage))
    if prompts == []:
        notice("The last stage held no prompt out, so the models are not compared. `instep compare` takes any prompts.")
        return PipelineResult(finished, model, None)
    if on_stage:
        on_stage("compare")
    return PipelineResult(finished, model, _compared(config.folder, compare_config, prompts, finished, world))


def _checked(
    config: PipelineConfig, plan: folder.Plan, stages: Mapping[str, RecipeConfig], world: World
) -> tuple[dict[str, Prepared], dict[str, Finished]]:
    """Each stage's data, and the stages that have finished. Whatever is refused here has changed nothing yet."""
    final, staged = (str(config.folder / name) for name in (folder.DATA, plan.staged or folder.DATA))
    moved = {str(Path(final, f"{name}.jsonl")): str(Path(staged, f"{name}.jsonl")) for name in plan.rows}

    def reading_staged(stage: RecipeConfig) -> RecipeConfig:
        data, eval_data = (tuple(moved.get(name, name) for name in names) for names in (stage.data, stage.eval_data))
        return replace(stage, data=data, eval_data=eval_data)

    stages = {name: reading_staged(stage) for name, stage in stages.items()}
    kept = {name: stage for name, stage in stages.items() if name not in plan.discarded}
    finished = {}
    try:
        data = {name: _checked_data(config, name, stages, world) for name in stages}
        for name, stage in stages.items():  # up to the first that must train, since the later ones build on it
            if name not in kept:
                algorithm = RECIPES[name].algorithm().under(stage)
                read_inputs(algorithm, replace(stage, start_over=True), RunFolder(stage.out), world)
            if name not in kept or (result := _finished_before(name, kept, world)) is None:
                break
            finished[name] = result
        on_rank_zero(world, partial(_check_weights, config.folder, stages, plan.discarded))
    except InputError as error:
        raise InputError(str(error).replace(staged, final)) from error
    return data, finished


def _check_weights(out: Path, stages: Mapping[str, RecipeConfig], discarded: list[str]) -> None:
    """Before any stage's work is deleted, load each model that its successors will take from outside the pipeline."""
    if not any(RunFolder(out / name).has_work() for name in discarded):
        return
    needed = []
    for stage in (stage for name, stage in stages.items() if name in discarded):
        terms = stage.reward_terms() if isinstance(stage, RewardsConfig) else []
        needed += [stage.model, *(term.target for term in terms if term.kind == "model")]
    own = {stage.out for stage in stages.values()}
    for source in (find_model(name) for name in dict.fromkeys(needed) if name not in own):
        build_model(ModelSpec(source, head="score" if is_reward_model(source) else "lm"), "auto", deferred=True)


def _finished_before(name: str, stages: Mapping[str, RecipeConfig], world: World) -> Finished | None:
    """The stage's result if it has already finished. Training it further is refused once a later stage has begun."""
    names = list(stages)[list(stages).index(name) :]
    begun = on_rank_zero(world, lambda: [each for each in names if RunFolder(stages[each].out).has_work()])
    if name not in begun:
        return None
    run = RunFolder(stages[name].out)
    try:
        start = read_inputs(RECIPES[name].algorithm().under(stages[name]), stages[name], run, world).start
    except InputError as error:
        cause = str(error).partition(_ADVICE_TO_A_SINGLE_RUN)[0]
        raise InputError(f"{cause} To train this stage and those after it anew, pass --redo {name}.") from error
    step = start.finished_at
    if step is None and not start.only_exports and begun[1:]:
        raise InputError(
            f"These settings would train the {name} stage further, but the {begun[1]} stage has already built on it. "
            f"Pass --redo {names[1]} to train the later stages anew, or lengthen only the last one."
        )
    return None if step is None else Finished.earlier(run, step, world)


def _evaluation(config: PipelineConfig, name: str, rows: Mapping[str, int]) -> dict[str, Any]:
    """The settings that say what a stage evaluates on, unless it has its own."""
    if name in config.shares:
        held_out = [str(config.folder / folder.DATA / f"{HELD_OUT}.jsonl")] if rows[HELD_OUT] else []
        return {"eval_data": held_out or config.eval_data, "eval_share": 0}
    if name != config.last_stage:
        return {}
    stage = config.stage_config(name)
    return {"eval_share": default_held_out_share(sum(1 for _ in islice(_prompts(stage, stage.data), _FEW_ROWS)))}


def _prompts(stage: RecipeConfig, names: tuple[str, ...]) -> Iterator[Prompt]:
    options = {name: getattr(stage, name) for name in ("encoding", "text_rows", "skip_bad_rows")}
    return prompts_in(list(map(find_source, names)), stage.columns, **options)


def _checked_data(config: PipelineConfig, name: str, stages: Mapping[str, RecipeConfig], world: World) -> Prepared:
    """A stage's data, prepared before any stage trains, so that a mistake shows now and not hours from now.

    Its settings are checked too. After SFT, the tokenizer and any adapter are those that SFT sets up.
    """
    stage = stages[name]
    model, is_merged = stage.model, False
    algorithm = RECIPES[name].algorithm().under(stage)
    if name != "sft" and "sft" in stages and "model" not in getattr(config, name):
        first = stages["sft"]
        model, is_merged = first.model, first.lora_rank == 0
        if first.lora_rank and stage.lora_rank and stage.lora_rank != first.lora_rank:
            raise InputError(
                f"The {name} stage goes on with the sft stage's adapter, of rank {first.lora_rank}, so it can't have "
                f"rank {stage.lora_rank}. Give both one rank, or train all weights with --{name} lora-rank=0."
            )
        stage = replace(
            stage,
            chat_template=stage.chat_template or first.chat_template,
            eos_token=stage.eos_token or first.eos_token,
            lora_rank=first.lora_rank if stage.lora_rank is None else stage.lora_rank,
            add_tokens=(*first.add_tokens, *stage.add_tokens),
        )
    try:
        source = on_rank_zero(world, partial(find_model, model))
        data = prepare(stage, load_tokenizer(source, stage), seed=stage.seed, kind=algorithm.row_format)
        if isinstance(stage, RolloutConfig):
            _check_rewards(stage, algorithm, data, stages["reward"].out if "reward" in stages else None, world)
        choose_precision(world, stage.precision)
        on_rank_zero(world, partial(check_settings, algorithm, stage, source.whole if is_merged else source, data))
        return data
    except InputError as error:
        raise InputError(f"Before the {name} stage could run: {error}") from error


def _check_rewards(
    stage: RolloutConfig, algorithm: Algorithm[Any], data: Prepared, still_to_train: str | None, world: World
) -> None:
    """Check a stage's rewards: functions are loaded, and models only looked for."""
    terms = [term for term in stage.reward_terms() if term.given != still_to_train]
    algorithm.contents(replace(stage, reward=tuple(term.given for term in terms) or ("exact",), reward_weights=()))
    if others := tuple(term.given for term in terms if term.kind != "model"):
        with Rewards(RewardsConfig(reward=others, reward_timeout=stage.reward_timeout), world) as rewards:
            prepare_rewards(rewards, data, environments=bool(stage.environment))


def _comparison_config(config: PipelineConfig, stages: Mapping[str, RecipeConfig]) -> CompareConfig:
    last = stages[config.last_stage]
    known = {setting.name for setting in fields(CompareConfig)}
    settings: dict[str, Any] = {name: value for name, value in config.common_settings().items() if name in known}
    if settings.get("strategy") == "shard-optimizer":  # nothing trains here
        settings["strategy"] = "auto"
    has_tools = isinstance(last, RolloutConfig) and last.has_tools  # its rewards judge episodes, and not these replies
    if isinstance(last, RewardsConfig) and "reward" not in config.compare and not has_tools:
        settings |= {
            name: getattr(last, name) for name in ("reward", "reward_weights", "reward_timeout", "reward_retries")
        }
    elif "reward" in stages:
        settings["reward"] = (stages["reward"].out,)
    if new_tokens := getattr(last, "max_new_tokens", None):
        settings["max_new_tokens"] = new_tokens
    models = (config.model, *(stage.out for name, stage in stages.items() if name != "reward"))
    settings |= {"limit": _COMPARED_PROMPTS, **config.compare}
    try:
        return CompareConfig(**settings, models=models, out=str(config.folder / folder.REPLIES))
    except InputError as error:
        raise InputError(f"In the comparison: {error}") from error


def _unseen_prompts(stages: Mapping[str, RecipeConfig], data: Mapping[str, Prepared], last: str) -> list[Prompt]:
    """The prompts that the last stage held out and that no stage trained on, each once."""
    held_out = np.unique(data[last].held_out.column("prompt_hash"))
    unseen = np.setdiff1d(held_out, np.concatenate([part.train.column("prompt_hash") for part in data.values()]))
    if len(held_out) and not len(unseen):
        notice("Some stage has trained on every prompt of the comparison, so its figures may flatter the models.")
        unseen = held_out
    elif seen := len(held_out) - len(unseen):
        notice(f"The comparison leaves out {counted(seen, 'held-out prompt')} on which a stage has trained.")
    wanted = set(unseen.tolist())
    prompts = _prompts(stages[last], stages[last].eval_data or stages[last].data) if wanted else ()
    return list({one.key: one for one in prompts if prompt_hash(one.messages) in wanted}.values())


def _compared(
    out: Path, config: CompareConfig, prompts: list[Prompt] | None, finished: Mapping[str, Finished], world: World
) -> Comparison:
    """The saved comparison if its models, settings and prompts are the same, or else a new one."""

    def digest() -> str:
        settings = {name: value for name, value in asdict(config).items() if name not in free_settings(config)}
        for name in ("encoding", "template_args"):  # so that comparisons from before these settings are still found
            if not settings[name]:
                del settings[name]
        exports = [stage.model.stat().st_mtime_ns for stage in finished.values()]
        turns = [one.key if one.extras else one.messages for one in prompts or ()]
        asked = [find_source(name).digest for name in config.data], turns
        return hashlib.sha256(ascii([settings, exports, asked]).encode()).hexdigest()

    made_from = on_rank_zero(world, digest)
    comparison = on_rank_zero(world, partial(folder.saved_comparison, out, made_from))
    if comparison is None:
        names = ["base", *(name for name in finished if name != "reward")]
        on_rank_zero(world, partial(Ledger(out).make_room, folder.REPLIES))
        comparison = compare(config, world, prompts, names=names)
        on_rank_zero(world, partial(folder.save_comparison, out, comparison, made_from))
    return comparison
