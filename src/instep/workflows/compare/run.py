"""Models' answers to the same prompts, scored if there is a reward."""

import gc
import itertools
import math
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from pathlib import Path

from instep.data.chat.adapt import Notes
from instep.data.prompts import Prompt, read_prompts, with_system_prompt
from instep.data.schema.notes import Tally
from instep.distributed.rank_zero import on_rank_zero
from instep.distributed.world import World
from instep.engine.precision import choose_precision
from instep.errors import InputError, InstepError
from instep.ledger import refuse_foreign_file, write_output
from instep.lm.memory.layout import Layout
from instep.lm.memory.planner import choose_layout
from instep.lm.sampling import Reply, Request, Sampling
from instep.notices import notice
from instep.rl.rewards.calling import Completion
from instep.rl.rewards.combined import Rewards
from instep.rl.rewards.tool_calls import before_last_calls
from instep.text import counted, printable
from instep.training.config import HardwareConfig
from instep.workflows.chat_model import ChatModel
from instep.workflows.compare.config import CompareConfig
from instep.workflows.compare.results import Answer, Comparison, are_replies
from instep.workflows.reply_files import check_out
from instep.workflows.rescue import rescue

_EVERYDAY_PROMPTS = (
    "What is the capital of Australia?",
    "Explain in two sentences why the sky is blue.",
    "I can't fall asleep. What could I try?",
    "Write a short note thanking a neighbour for watering my plants.",
)


class RepliesNotWrittenError(InstepError):
    """The comparison was made, but `out` could not take its replies."""

    def __init__(self, message: str, comparison: Comparison) -> None:
        super().__init__(message)
        self.comparison = comparison


def compare(
    config: CompareConfig,
    world: World,
    prompts: Sequence[Prompt] | None = None,
    *,
    names: Sequence[str] | None = None,
    on_model: Callable[[str, int], None] | None = None,
    on_token: Callable[[int], None] | None = None,
) -> Comparison:
    """Have each model answer the prompts, and score the replies. Every rank calls it and gets the result.

    One of the models is in memory at a time. `prompts` take the place of the config's, and `names` of the models'
    paths. `on_model` is told which model is about to write how many replies, and `on_token` each token that this
    rank samples.
    """
    if config.out is not None:
        on_rank_zero(world, partial(_check_out, Path(config.out).expanduser(), config.data))
    asked = list(_read_prompts(config) if prompts is None else prompts)[: config.limit]
    # The system turn goes into the prompts themselves, so that a reward sees it too, as it does in training.
    asked = [replace(one, conversation=with_system_prompt(one.conversation, config.system_prompt)) for one in asked]
    models = [ChatModel(name, config.system_prompt, config.template_args) for name in config.models]
    asked, tokens = _answerable(asked, models)
    names = names or config.models
    labels = [f"{name} ({n})" if names.count(name) > 1 else name for n, name in enumerate(names, 1)]

    with ExitStack() as stack:
        rewards = None
        if rewards_config := config.rewards():
            precision = choose_precision(world, config.precision)
            layout = Layout("shard") if config.strategy == "shard" else Layout()
            rewards = stack.enter_context(Rewards(rewards_config, world, precision=precision, layout=layout))
            rewards.prepare(asked)
        by_model = []
        groups: list[list[Completion]] = [[] for _ in asked]
        for label, model, prompt_ids in zip(labels, models, tokens, strict=True):
            if on_model:
                on_model(label, len(asked) * config.samples)
            sampled = _sample(model, prompt_ids, config, world, on_token)
            by_model.append([[Answer(model.text(r.ids), len(r.ids), r.ended) for r in own] for own in sampled])
            for group, own in zip(groups, sampled, strict=True):
                group += [Completion.decode(model.tokenizer, r.ids, ended=r.ended, parser=model.parser) for r in own]
            gc.collect()
            world.accelerator.release_memory()
        comparison = Comparison(labels, asked, [list(answers) for answers in zip(*by_model, strict=True)])
        try:
            comparison = _scored(comparison, rewards, groups) if rewards else comparison
        finally:  # the replies took long, and a reward function that raises should not cost them
            if config.out is not None and world.rank == 0:
                _write_replies(comparison, Path(config.out).expanduser())
    return comparison


def _write_replies(comparison: Comparison, out: Path) -> None:
    text = "".join(comparison.lines())
    try:
        write_output(out, text)
    except OSError as error:
        message = f"Could not write the replies to {out}: {error.strerror}. {rescue(text, 'replies', '.jsonl')}"
        raise RepliesNotWrittenError(message, comparison) from error


def _check_out(out: Path, data: Sequence[str]) -> None:
    check_out(out, data)
    refuse_foreign_file(out, "a comparison's replies", are_replies)


def _read_prompts(config: CompareConfig) -> list[Prompt]:
    if not config.prompt and not config.data:
        notice("These are a few everyday prompts. Give your own with --prompt or --data.")
    texts = config.prompt if config.prompt or config.data else _EVERYDAY_PROMPTS
    prompts = [replace(Prompt.of_text(text), origin=f"prompt {n}") for n, text in enumerate(texts, 1)]
    prompts += read_prompts(config.data, config.columns, encoding=config.encoding, skip_bad_rows=config.skip_bad_rows)
    if "tool_calls" in config.reward:
        prompts = before_last_calls(prompts)
    # A file of pairs often asks the same thing many times, and repeats would make the intervals too narrow.
    distinct: dict[str, Prompt] = {}
    for prompt in prompts:
        distinct.setdefault(prompt.key, prompt)
    if repeats := len(prompts) - len(distinct):
        notice(f"Left out {counted(repeats, 'repeat')} of earlier prompts.")
    return list(distinct.values())


def _answerable(prompts: list[Prompt], models: Sequence[ChatModel]) -> tuple[list[Prompt], list[list[list[int]]]]:
    """The prompts that every model can answer, and each model's tokens for them."""
    kept, tokens, skipped = [], [], []
    tally = Tally()
    for prompt in prompts:
        notes: list[Notes] = [set() for _ in models]
        try:
            tokens.append([_encode(prompt, model, own) for model, own in zip(models, notes, strict=True)])
        except InputError as error:
            skipped.append(printable(f"{prompt.origin}, for {error}"))
            continue
        kept.append(prompt)
        for note in sorted(set.union(*notes)):
            names = [model.spec.source.name for model, own in zip(models, notes, strict=True) if note in own]
            for_some = f"For {' and '.join(names)}, {note[0].lower()}{note[1:]}"
            tally.count(note if len(names) == len(models) else for_some, prompt.origin)
    if not kept:
        raise InputError(f"There is no prompt that all the models can answer. {''.join(skipped[:1])}".strip())
    if skipped:
        notice(f"Skipped {counted(len(skipped), 'prompt')} that a model can't answer. The first is {skipped[0]}")
    tally.report()
    return kept, [list(own) for own in zip(*tokens, strict=True)]


def _encode(prompt: Prompt, model: ChatModel, notes: Notes) -> list[int]:
    name = model.spec.source.name
    try:
        ids = model.encode(prompt.conversation, notes)
    except InputError as error:
        raise InputError(f"{name}: {error}") from error
    limit = model.tokenizer.position_limit
    if limit and len(ids) >= limit:
        raise InputError(f"{name}: its {len(ids):,} tokens leave no room in a context of {limit:,}.")
    return ids


def _sample(
    model: ChatModel,
    prompts: list[list[int]],
    config: CompareConfig,
    world: World,
    on_token: Callable[[int], None] | None,
) -> list[list[Reply]]:
    """One model's replies to each prompt.

    All models get the same random numbers, so sampled replies differ only where the models do.
    """
    hardware = HardwareConfig(precision=config.precision, strategy=config.strategy)
    layout, _ = choose_layout([model.need], world, hardware)
    limit = model.tokenizer.position_limit
    requests = [
        Request(ids, config.samples, (config.seed, "compare", index), limit - len(ids) if limit else None)
        for index, ids in enumerate(prompts)
    ]
    settings = Sampling(**config.sampling_settings(), stop_ids=model.tokenizer.stop_ids)
    return model.load_sampler(world, config.precision, layout).sample(requests, settings, on_token)


def _scored(comparison: Comparison, rewards: Rewards, groups: Sequence[Sequence[Completion]]) -> Comparison:
    """The comparison with rewards. All models' replies to a prompt are one group, so that equal replies tie exactly."""
    scores = rewards.score(comparison.prompts, groups)
    indices = itertools.count()

    def with_reward(answer: Answer) -> Answer:
        index = next(indices)
        parts = {name: _finite(values[index]) for name, values in scores.parts.items()}
        return replace(answer, reward=_finite(scores.total[index]), reward_parts=parts)

    answers = [[list(map(with_reward, samples)) for samples in by_model] for by_model in comparison.answers]
    comparison = replace(comparison, answers=answers)
    if left_out := len(answers) - len(comparison.scored()):
        notice(f"The figures leave out {counted(left_out, 'prompt')} on which the reward skipped a model's replies.")
    return comparison


def _finite(value: float) -> float | None:
    return float(value) if math.isfinite(value) else None
