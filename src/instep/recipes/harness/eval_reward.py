"""--eval-reward: at each evaluation of an offline recipe, the model answers held-out prompts and is scored on them."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import partial
from statistics import fmean, stdev
from typing import Any

from instep.data.prompts import Prompt, prompts_in, with_system_prompt
from instep.data.sources import find_source
from instep.distributed.rank_zero import on_rank_zero
from instep.lm.sampling import Sampling, make_sampler
from instep.recipes.config import EvalRewardConfig, KtoConfig, naming_eval_reward
from instep.recipes.harness.algorithm import Setup
from instep.rl.answering import Answer, Answerer, Question, questions_of
from instep.rl.rewards.calling import TrainerState
from instep.rl.rewards.combined import Rewards
from instep.rl.rewards.tool_calls import before_last_calls
from instep.rl.sample_log import SampleLog, shown_messages

_LOGGED_SAMPLES = 8

Evaluator = Callable[[int], Mapping[str, float]]
"""Gives held-out metrics for the weights as they are, after that step."""
ShowSamples = Callable[[int, Sequence[Mapping[str, Any]]], None]


@contextmanager
def open_eval_reward(setup: Setup[Any], show: ShowSamples | None = None) -> Iterator[Evaluator | None]:
    """The run's evaluator, if it has an --eval-reward. `show` gets each evaluation's samples."""
    config, world = setup.config, setup.world
    if not isinstance(config, EvalRewardConfig) or (settings := setup.config.eval_rewards()) is None:
        yield None
        return
    prompts = on_rank_zero(world, partial(_held_out_prompts, setup))
    questions = questions_of(prompts, setup.tokenizer, world)
    with ExitStack() as stack:
        with naming_eval_reward():
            hardware = {"precision": setup.config.precision, "micro_tokens": setup.config.micro_tokens}
            rewards = stack.enter_context(Rewards(settings, world, layout=setup.layout, **hardware))
            rewards.prepare([question.prompt for question in questions])
        setup.models += [model.lm for model in rewards.models.values()]
        greedy = Sampling(temperature=0, max_new_tokens=config.eval_max_new_tokens)
        answerer = Answerer(make_sampler(setup.policy), setup.tokenizer, world, greedy, rewards=rewards)
        log = SampleLog(setup.run, world)

        def evaluate(step: int) -> dict[str, float]:
            state = TrainerState(step, max(setup.steps.stop - 1, 1))
            answers = [answer for [answer] in answerer.answer(questions, state=state)]
            samples = list(map(_sample, questions[:_LOGGED_SAMPLES], answers))
            log.write(step, samples, held_out=True)
            if show and world.rank == 0:
                show(step, samples)
            return _metrics(answers)

        yield evaluate


def _held_out_prompts(setup: Setup[Any]) -> list[Prompt]:
    """The distinct prompts of the held-out rows. They are read again, for their answers and columns."""
    config, rows = setup.config, setup.data.held_out
    found = prompts_in(
        [find_source(name) for name in config.eval_data or config.data],
        config.columns,
        encoding=config.encoding,
        text_rows=config.text_rows,
        skip_bad_rows=config.skip_bad_rows,
        feedback=isinstance(config, KtoConfig),
        origins={rows.origin(row) for row in range(len(rows))},
        images=setup.tokenizer.images,
        fetch_images=config.fetch_images,
    )
    prompts = before_last_calls(list(found)) if "tool_calls" in config.eval_reward else found
    distinct: dict[str, Prompt] = {}
    for prompt in prompts:
        if distinct.setdefault(prompt.key, prompt).answer is None and prompt.answer:  # as beside a bad reply
            distinct[prompt.key] = prompt
    kept = list(distinct.values())
    if len(kept) > config.eval_prompts:  # spread evenly, so that every source has its share
        kept = [kept[n * len(kept) // config.eval_prompts] for n in range(config.eval_prompts)]
    return [replace(one, conversation=with_system_prompt(one.conversation, config.system_prompt)) for one in kept]


def _sample(question: Question, answer: Answer) -> dict[str, Any]:
    sample = {"prompt": question.prompt.text, "reply": answer.text, "reward": answer.reward, "ended": answer.ended}
    return sample | {"messages": shown_messages([*question.prompt.messages, answer.turn])}


def _metrics(answers: Sequence[Answer]) -> dict[str, float]:
    """Under the names that the online recipes give them."""
    rewards = [answer.reward for answer in answers if answer.reward is not None]
    parts = {name: [answer.reward_parts[name] for answer in answers] for name in answers[0].reward_parts}
    return {
        "eval_reward": _mean(rewards),
        "eval_reward_error": stdev(rewards) / math.sqrt(len(rewards)) if len(rewards) > 1 else math.nan,
        **{f"eval_reward/{name}": _mean(values) for name, values in parts.items() if len(parts) > 1},
        "eval_reply_length": fmean(answer.tokens for answer in answers),
        "eval_ended": fmean(answer.ended for answer in answers),
        "eval_skipped_replies": len(answers) - len(rewards),
    }


def _mean(values: Sequence[float | None]) -> float:
    given = [value for value in values if value is not None]
    return fmean(given) if given else math.nan
