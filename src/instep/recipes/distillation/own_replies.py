"""The student's own replies, for on-policy distillation."""

from collections.abc import Sequence
from dataclasses import replace
from statistics import fmean

import numpy as np

from instep.data.tokenized.dataset import Rows
from instep.data.tokenized.sequence import TokenSequence
from instep.lm.sampling import Request, Sampling, make_sampler
from instep.recipes.config import DistillConfig
from instep.recipes.harness.algorithm import Setup
from instep.rl.sample_log import SampleLog

_SHOWN_PER_STEP = 2


class OwnReplies:
    """Samples one reply to each prompt, from the student's weights as they are."""

    def __init__(self, setup: Setup[DistillConfig]) -> None:
        config, tokenizer = setup.config, setup.tokenizer
        self._setup, self._sampler, self._log = setup, make_sampler(setup.policy), SampleLog(setup.run, setup.world)
        self._sampling = Sampling(
            temperature=config.sampling_temperature,
            max_new_tokens=config.reply_budget(tokenizer.max_length),
            stop_ids=tokenizer.stop_ids,
        )

    def sample(
        self, rows: Rows, items: Sequence[int], step: int | None
    ) -> tuple[list[tuple[TokenSequence, ...]], dict[str, float]]:
        """Each prompt with its reply as a row to train on, and the replies' metrics.

        An evaluation has no `step`. Each draws the same random numbers, so that only learning changes its replies.
        """
        setup, prompts = self._setup, [rows[item][0] for item in items]
        key = (setup.config.seed, *(("evaluation",) if step is None else ("step", step)))
        requests = [Request(prompt.ids.tolist(), 1, (*key, place)) for place, prompt in enumerate(prompts)]
        replies = [reply for [reply] in self._sampler.sample(requests, self._sampling)]
        sequences = [
            replace(
                prompt,
                ids=np.concatenate([prompt.ids, reply.ids]),
                weights=np.repeat(np.array([0, 1], np.float32), [len(prompt.ids), len(reply.ids)]),
            )
            for prompt, reply in zip(prompts, replies, strict=True)
        ]
        setup.policy.arithmetic.add(sequences, trains=False)
        if step is not None:
            shown = [
                {"prompt": rows.prompt(item).text, "reply": setup.tokenizer.decode(reply.ids), "ended": reply.ended}
                for item, reply in zip(items[:_SHOWN_PER_STEP], replies, strict=False)
            ]
            self._log.write(step, shown, held_out=False)
        metrics = {"reply_length": fmean(len(r.ids) for r in replies), "ended": fmean(r.ended for r in replies)}
        return [(sequence,) for sequence in sequences], metrics
