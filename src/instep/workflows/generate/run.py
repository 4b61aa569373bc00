"""One model's replies to many prompts, written as they come, so that a later start goes on where this one ended."""

import hashlib
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, closing
from dataclasses import replace
from functools import partial
from pathlib import Path

from instep.data.prompts import Prompt, prompts_in, read_prompts, with_system_prompt
from instep.data.schema.raw_row import as_json
from instep.data.sources import blank_source
from instep.distributed.rank_zero import on_rank_zero
from instep.distributed.world import World
from instep.engine.precision import choose_precision
from instep.engine.report import WorkDroppedError
from instep.errors import InputError, StoppedError
from instep.lm.building import ModelSpec
from instep.lm.fingerprint import fingerprint
from instep.lm.memory.planner import choose_layout
from instep.lm.memory.sizes import ModelSizes
from instep.lm.sampling import Sampling
from instep.notices import notice
from instep.rl.answering import Answerer, Question, questions_of
from instep.rl.rewards.combined import Rewards
from instep.rl.rewards.sources import require_extras, reward_models, rewards_digest
from instep.rl.rewards.tool_calls import before_last_calls
from instep.rl.tool_use.agent import Agent
from instep.rl.tool_use.sources import tools_digests
from instep.text import counted
from instep.training.config import HardwareConfig
from instep.training.signals import stop_requests
from instep.workflows.chat_model import ChatModel
from instep.workflows.generate.config import GenerateConfig
from instep.workflows.generate.lines import lines_of
from instep.workflows.generate.output import ReplyFile
from instep.workflows.generate.results import Generated, Outcome, summarize
from instep.workflows.reply_files import check_out

_FIRST_ROUND = 16
"""Replies for each rank before the first lines are written. Each round doubles that, since larger ones run fuller."""
_DEFINING = (
    *("max_new_tokens", "temperature", "top_k", "top_p", "repetition_penalty", "samples", "seed", "stop", "keep"),
    *("reward_weights", "pass_reward"),
)
"""The settings that decide a prompt's lines, beside the model, its template and the rewards."""


def generate(
    config: GenerateConfig,
    world: World,
    *,
    on_progress: Callable[[int, int], None] | None = None,
    on_token: Callable[[int], None] | None = None,
) -> Generated:
    """Write the replies that `config.out` still lacks. Every rank calls it, and gets the figures of the whole file.

    `on_progress` is told how many prompts are done, and of how many. `on_token` gets each token that this rank samples.
    A stop signal raises `StoppedError`.
    """
    out = Path(config.out).expanduser()
    on_rank_zero(world, partial(check_out, out, config.data))
    model = ChatModel(config.model, config.system_prompt, config.template_args, config.image_size)
    prompts = on_rank_zero(world, partial(_read_prompts, config, model))
    questions = questions_of(prompts, model.tokenizer, world)
    keys = on_rank_zero(world, partial(_keys, config, model, questions))
    file = ReplyFile(out, keys, config.samples if config.keep == "all" else 1, config.start_over)
    outcomes, _ = on_rank_zero(world, file.finished)
    if len(outcomes) < len(questions):
        with ExitStack() as stack:
            answerer = _load(config, model, questions, world, stack)
            outcomes = _complete(file, answerer, questions, config, world, on_progress, on_token)
    else:
        notice(f"{out} already holds all the replies. To write them again, pass --start-over.")
    # An environment is reset anew for each row, so rows that share an instruction are still different tasks.
    distinct = keys if config.environment else [question.prompt.key for question in questions]
    return summarize(config.out, outcomes, distinct, config.passes, has_mark=config.pass_reward is not None)


def _read_prompts(config: GenerateConfig, model: ChatModel) -> list[Prompt]:
    if config.data:
        prompts = read_prompts(
            config.data,
            config.columns,
            encoding=config.encoding,
            skip_bad_rows=config.skip_bad_rows,
            images=model.tokenizer.images,
            fetch_images=config.fetch_images,
            limit=config.limit,
            is_optional=bool(config.environment),
        )
    else:
        with blank_source(config.limit or 1) as source:
            prompts = list(prompts_in([source], {}, is_optional=True))
    if "tool_calls" in config.reward:
        prompts = before_last_calls(prompts)
    # The system turn goes into the prompts themselves, so that a reward sees it too, as it does in training.
    return [replace(one, conversation=with_system_prompt(one.conversation, config.system_prompt)) for one in prompts]


def _keys(config: GenerateConfig, model: ChatModel, questions: Sequence[Question]) -> list[str]:
    """For each question, a digest of all that its lines depend on, which is neither the hardware nor other rows."""
    if rewards := config.rewards():
        require_extras(rewards)
    tokenizer = model.tokenizer
    job = [
        fingerprint(model.spec.source),
        [tokenizer.template.sources, tokenizer.system_prompt, config.template_args],
        rewards and rewards_digest(rewards),
        [getattr(config, name) for name in _DEFINING],
        *([config.image_size] if config.image_size else []),
    ]
    if config.has_tools:
        job.append([tools_digests(config), config.max_turns, config.max_tool_output])
    shared = hashlib.sha256(as_json(job).encode(errors="replace")).digest()
    rows = (as_json([one.index, one.prompt.key, one.prompt.answer, one.prompt.row]) for one in questions)
    return [hashlib.sha256(shared + row.encode(errors="replace")).hexdigest()[:16] for row in rows]


def _load(
    config: GenerateConfig, model: ChatModel, questions: Sequence[Question], world: World, stack: ExitStack
) -> Answerer:
    """Load the tools, the rewards and then the model, so that a mistake in them shows first."""
    settings, rewards, prompts = config.rewards(), None, [question.prompt for question in questions]
    agent = stack.enter_context(closing(Agent(config, model.tokenizer, world))) if config.has_tools else None
    if agent and not (settings or agent.reward_names) and (config.keep == "best" or config.pass_reward is not None):
        raise InputError("--keep best and --pass-reward need a --reward, since the environment has no get_reward.")
    scorers = [ModelSpec.of_saved(source, "score") for source in reward_models(settings)] if settings else []
    needs = [model.need, *(ModelSizes.of(scorer, trains=False) for scorer in scorers)]
    layout, _ = choose_layout(needs, world, HardwareConfig(precision=config.precision, strategy=config.strategy))
    if settings:
        precision = choose_precision(world, config.precision)
        rewards = stack.enter_context(Rewards(settings, world, precision=precision, layout=layout))
        rewards.prepare(prompts, environments=bool(config.environment))
    if agent:
        agent.prepare(prompts, rewards)
    sampler = model.load_sampler(world, config.precision, layout)
    sampling = Sampling(**config.sampling_settings())
    return Answerer(sampler, model.tokenizer, world, sampling, stop=config.stop, rewards=rewards, agent=agent)


def _complete(
    file: ReplyFile,
    answerer: Answerer,
    questions: Sequence[Question],
    config: GenerateConfig,
    world: World,
    on_progress: Callable[[int, int], None] | None,
    on_token: Callable[[int], None] | None,
) -> list[Outcome]:
    """Answer the questions that the file lacks, a round at a time. Gives the outcomes of all."""
    with ExitStack() as stack, stop_requests(world.hooks):
        outcomes = on_rank_zero(world, partial(stack.enter_context, file.appending()))
        if outcomes:
            notice(f"{file.path} holds the replies to {counted(len(outcomes), 'prompt')}. Going on from there.")
        try:
            for some in _rounds(questions[len(outcomes) :], config.samples, world):
                if on_progress:
                    on_progress(len(outcomes), len(questions))
                answers = answerer.answer(some, samples=config.samples, seed=config.seed, on_token=on_token)
                lines = list(map(partial(lines_of, config=config), some, answers, file.keys[len(outcomes) :]))
                on_rank_zero(world, partial(file.add, [line for own in lines for line in own]))
                outcomes += map(Outcome.of, lines)
        except WorkDroppedError:
            caveat = ", without --start-over" if config.start_over else ""
            raise StoppedError(
                f"Stopped on a signal, with {len(outcomes):,} of {counted(len(questions), 'prompt')} answered in "
                f"{file.path}. The same command continues{caveat}."
            ) from None
    return outcomes


def _rounds(questions: Sequence[Question], samples: int, world: World) -> Iterator[Sequence[Question]]:
    """The questions in turn, as many at a time as are answered between two writes."""
    most = world.broadcast_object(world.accelerator.fastest_micro_tokens // 2)  # twice the sampler's largest batch
    start, replies = 0, _FIRST_ROUND
    while start < len(questions):
        count = max(1, replies * world.size // samples)
        yield questions[start : start + count]
        start, replies = start + count, min(2 * replies, most)
