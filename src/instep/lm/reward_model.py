"""A trained reward model, ready to score conversations with its own tokenizer and template."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass

import numpy as np

from instep.data.messages import Conversation, Message
from instep.data.records import BadRowError, UnusableRowError
from instep.data.spans import Aligner
from instep.data.template import TemplateRefusalError
from instep.data.tokenizer import ChatTokenizer, open_tokenizer
from instep.distributed.world import World
from instep.errors import InputError
from instep.lm.building import ModelSpec, build_model, is_reward_model
from instep.lm.layout import Layout
from instep.lm.policy import Policy, make_policy
from instep.model_source import ModelSource, find_model
from instep.notices import notice
from instep.text import counted, printable
from instep.training.first_rank import on_first_rank


def require_trained_head(source: ModelSource) -> None:
    if not is_reward_model(source):
        raise InputError(
            f"{source.name} has no trained reward head, so its scores would be random. "
            f"Train one with `instep reward --model {source.name}`."
        )


@dataclass(frozen=True)
class RewardModel:
    source: ModelSource
    policy: Policy
    tokenizer: ChatTokenizer

    @classmethod
    def open(
        cls,
        name: str,
        world: World,
        *,
        precision: str = "fp32",
        micro_tokens: int | None = None,
        layout: Layout | None = None,
    ) -> "RewardModel":
        source = on_first_rank(world, lambda: find_model(name))
        require_trained_head(source)
        tokenizer, model = open_tokenizer(source), build_model(ModelSpec(source, head="score"), "auto")
        policy = make_policy(
            model, None, world, precision=precision, micro_tokens=micro_tokens, layout=layout or Layout()
        )
        return cls(source, policy, tokenizer)

    def score(self, conversations: Sequence[Sequence[Message]]) -> list[float]:
        """Each conversation ends with the reply to score. Every rank passes them all, and gets all scores."""
        texts = [self._rendered(list(messages)).encode(errors="replace").decode() for messages in conversations]
        return self.score_ids([np.array(tokens.ids, np.int64) for tokens in self.tokenizer.encode(texts)])

    def score_ids(self, sequences: Sequence[np.ndarray]) -> list[float]:
        limit, forward = self.tokenizer.position_limit, self.policy.forward
        if limit and (overlong := sum(len(ids) > limit for ids in sequences)):
            notice(f"{self.source.name} saw only the last {limit:,} tokens of {counted(overlong, 'conversation')}.")
            sequences = [ids[-limit:] for ids in sequences]
        # Neighbours that share a prompt stay together, as far as a pass has room, so that it is computed once.
        groups = forward.sharing_groups(sequences, self.policy.engine.memory_plan.map_cost)

        def scores(model: object, part: list[list[int]]) -> Sequence[object]:
            found = forward.scores(model, forward.load_whole([sequences[index] for group in part for index in group]))
            return found.split(list(map(len, part)))

        results = self.policy.engine.map(groups, scores, cost=lambda group: forward.cost([sequences[i] for i in group]))
        return [score for group in results for score in group.tolist()]

    def _rendered(self, messages: list[Message]) -> str:
        """As in training. What training would have skipped is rendered as it comes."""
        conversation = Conversation(messages)
        with suppress(UnusableRowError, BadRowError):
            draft = Aligner(self.tokenizer).conversation(conversation, "last", set())[-1]
            if messages[-1]["content"].strip():
                return draft.text + draft.tail
        adapted = self.tokenizer.adapter.adapt(conversation, set())
        try:
            return self.tokenizer.template.render(adapted.messages, adapted)
        except TemplateRefusalError as error:
            raise InputError(
                f"The chat template of {self.source.name} refuses a conversation to score: {printable(str(error))}."
            ) from error
