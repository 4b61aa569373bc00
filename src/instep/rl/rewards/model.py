"""A trained reward model, ready to score conversations with its own tokenizer and template."""

import json
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import Any, cast

import numpy as np
from torch import Tensor

from instep.data.chat.adapt import Notes
from instep.data.chat.loss_mask import LossMasker
from instep.data.chat.template import TemplateRefusalError
from instep.data.chat.tokenizer import ChatTokenizer
from instep.data.prompts import with_system_prompt
from instep.data.schema.messages import Conversation, Message
from instep.data.schema.records import BadRowError, UnusableRowError
from instep.devices.contract import DTYPES
from instep.distributed.rank_zero import on_every_rank, on_rank_zero
from instep.distributed.world import World
from instep.engine.precision import choose_precision
from instep.engine.report import ItemTooLargeError
from instep.errors import InputError
from instep.lm.building import ModelSpec, build_model, is_reward_model
from instep.lm.memory.layout import Layout
from instep.lm.memory.planner import choose_layout
from instep.lm.memory.sizes import ModelSizes
from instep.lm.model import LanguageModel, make_language_model
from instep.lm.record import Prompting
from instep.model_source import ModelSource, find_model
from instep.notices import notice
from instep.text import counted, printable
from instep.training.config import HardwareConfig


def require_trained_head(source: ModelSource) -> None:
    if not is_reward_model(source):
        raise InputError(
            f"{source.name} has no trained reward head, so its scores would be random. "
            f"Train one with `instep reward --model {source.name}`."
        )


@dataclass(frozen=True)
class RewardModel:
    """A frozen scorer with the tokenizer and chat template that it was trained with."""

    source: ModelSource
    lm: LanguageModel
    tokenizer: ChatTokenizer
    prompting: Prompting
    """The system prompt, template arguments and date of the model's training, if a run holds it."""
    _told: Notes = field(default_factory=set)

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
        """Load the model that `name` stands for, by default in the fastest layout that fits. Every rank calls it."""
        source = on_rank_zero(world, lambda: find_model(name))
        require_trained_head(source)
        prompting = on_rank_zero(world, lambda: Prompting.of(source))
        tokenizer = prompting.open(source)
        spec = ModelSpec.of_saved(source, "score")
        hardware = HardwareConfig(precision=cast(Any, precision), micro_tokens=micro_tokens)
        layout = layout or choose_layout([ModelSizes.of(spec, trains=False)], world, hardware)[0]
        model = build_model(
            spec, "auto", merged=DTYPES[choose_precision(world, precision)], device=world.device, world=world
        )
        lm = make_language_model(model, None, world, precision=precision, micro_tokens=micro_tokens, layout=layout)
        return cls(source, lm, tokenizer, prompting)

    def prompted_with(self, system_prompt: str | None, template_args: Mapping[str, Any]) -> "RewardModel":
        """The same model, with these on top of what it was trained with."""
        prompting = self.prompting.changed(system_prompt, template_args)
        if prompting == self.prompting:
            return self
        return replace(self, tokenizer=prompting.open(self.source), prompting=prompting)

    def score(self, conversations: Sequence[Conversation | Sequence[Message]]) -> list[float]:
        """A score for each conversation, which ends with the reply. Every rank passes them all, and gets all scores."""
        whole = [one if isinstance(one, Conversation) else Conversation(list(one)) for one in conversations]
        world = self.lm.engine.world
        own = whole[len(whole) * world.rank // world.size : len(whole) * (world.rank + 1) // world.size]
        by_rank = on_every_rank(world, lambda: self._tokenized(own))
        notes = {note for _, theirs in by_rank for note in theirs}
        # What a policy happens to type, such as a special token, is no news. What the scorer never sees is.
        for note in sorted(note for note in notes - self._told if note.startswith("The chat template")):
            self._told.add(note)
            notice(printable(note.replace("{rows}", f"conversations that {self.source.name} scores") + "."))
        return self.score_ids([ids for theirs, _ in by_rank for ids in theirs])

    def score_ids(self, sequences: Sequence[np.ndarray]) -> list[float]:
        """A score for each sequence of token ids. One beyond the model's positions is cut from the left."""
        limit = self.tokenizer.position_limit
        if limit and (overlong := sum(len(ids) > limit for ids in sequences)):
            notice(f"{self.source.name} saw only the last {limit:,} tokens of {counted(overlong, 'conversation')}.")
            sequences = [ids[-limit:] for ids in sequences]
        # Neighbours that share a prompt stay together, so that it is computed once. All ranks must group alike.
        engine, forward = self.lm.engine, self.lm.forward
        budget = min(engine.world.all_gather_object(engine.memory_plan.map_cost or 0))
        with suppress(ItemTooLargeError):
            return self._score_groups(sequences, forward.sharing_groups(sequences, budget))
        try:
            return self._score_groups(sequences, [[index] for index in range(len(sequences))])
        except ItemTooLargeError as error:
            raise InputError(
                f"{self.source.name} has no room to score a conversation of {len(sequences[error.index]):,} tokens. "
                "Give each process more memory, or lower --max-length."
            ) from None

    def _score_groups(self, sequences: Sequence[np.ndarray], groups: list[list[int]]) -> list[float]:
        forward = self.lm.forward

        def scores(model: Any, micro: list[list[int]]) -> Sequence[Tensor]:
            found = forward.scores(model, forward.load_whole([sequences[index] for group in micro for index in group]))
            return found.split(list(map(len, micro)))

        results = self.lm.engine.map(groups, scores, cost=lambda group: forward.cost([sequences[i] for i in group]))
        self.lm.arithmetic.add_whole(sequences, trains=False)
        return [score for group in results for score in group.tolist()]

    def _tokenized(self, conversations: Sequence[Conversation]) -> tuple[list[np.ndarray], Notes]:
        notes: Notes = set()
        texts = [self._rendered(one, notes).encode(errors="replace").decode() for one in conversations]
        return [np.array(tokens.ids, np.int64) for tokens in self.tokenizer.encode(texts)], notes

    def _rendered(self, conversation: Conversation, notes: Notes) -> str:
        """The conversation's text, as in training. What training would have skipped is rendered as it comes."""
        conversation = with_system_prompt(conversation, self.tokenizer.system_prompt)
        for candidate in (conversation, _with_calls_as_text(conversation)):
            with suppress(UnusableRowError, BadRowError):
                rendered = LossMasker(self.tokenizer).conversation(candidate, "last", notes, train_empty=True)[-1]
                if candidate is not conversation:
                    notes.add("The chat template can't show tool calls, so they are written as text in {rows}")
                return rendered.text + rendered.tail
        adapted = self.tokenizer.preprocessor.adapt(candidate, notes)
        try:
            return self.tokenizer.template.render(adapted.messages, adapted)
        except TemplateRefusalError as error:
            raise InputError(
                f"The chat template of {self.source.name} refuses a conversation to score: {printable(str(error))}."
            ) from error


def _with_calls_as_text(conversation: Conversation) -> Conversation:
    """The conversation with tool calls in the content of their turns, and tools' results as the user's turns."""
    messages = []
    for message in conversation.messages:
        calls = [
            json.dumps(call["function"], ensure_ascii=False, default=str) for call in message.get("tool_calls", ())
        ]
        content = "\n".join(filter(None, (message["content"], *(f"<tool_call>{call}</tool_call>" for call in calls))))
        others = {key: value for key, value in message.items() if key not in ("tool_calls", "tool_call_id")}
        messages.append(others | {"role": "user" if message["role"] == "tool" else message["role"], "content": content})
    return replace(conversation, messages=messages)
