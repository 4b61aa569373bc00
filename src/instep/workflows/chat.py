"""A conversation with a model."""

from collections.abc import Callable
from dataclasses import replace

from instep.data.schema.messages import Conversation, Message
from instep.distributed.world import World
from instep.errors import InputError
from instep.lm.sampling import Request, Sampling
from instep.notices import notice
from instep.text import composed, counted
from instep.workflows.chat_model import ChatModel

_INCOMPLETE_CHARACTER = "\ufffd"


class Chat:
    """A conversation with one model. It forgets its oldest exchanges when it outgrows the context length."""

    def __init__(
        self, model: ChatModel, world: World, *, sampling: Sampling, seed: int = 0, precision: str = "auto"
    ) -> None:
        self._model = model
        self._tokenizer = model.tokenizer
        self._sampler = model.load_sampler(world, precision)
        self._sampling = replace(sampling, stop_ids=self._tokenizer.stop_ids)
        self._seed = seed
        self._replies = 0
        self.history: list[Message] = []

    def clear(self) -> None:
        self.history = []

    def reply(self, message: str, on_text: Callable[[str], None]) -> bool:
        """Streams the reply to `on_text` and adds it to the history. True if the model ended it by itself."""
        turns, prompt, room = self._fit([*self.history, {"role": "user", "content": composed(message)}])
        tokens: list[int] = []
        shown = ""

        def show(*, finished: bool) -> None:
            nonlocal shown
            # All tokens are decoded together, since a character may span several and a space depends on the last.
            text = self._model.text(tokens)
            if len(text) > len(shown) and (finished or not text.endswith(_INCOMPLETE_CHARACTER)):
                on_text(text[len(shown) :])
                shown = text

        def on_token(token: int) -> None:
            tokens.append(token)
            show(finished=False)

        self._replies += 1
        request = Request(prompt, key=(self._seed, "reply", self._replies), max_new_tokens=room)
        [[reply]] = self._sampler.sample([request], self._sampling, on_token)
        show(finished=True)
        self.history = [*turns, self._model.parser.parse(shown, Conversation(turns))]
        return reply.ended

    def _fit(self, turns: list[Message]) -> tuple[list[Message], list[int], int]:
        """The turns that fit in the context length, their tokens, and how many are left for the reply."""
        limit = self._tokenizer.position_limit
        longest_reply = self._sampling.max_new_tokens
        kept = turns
        prompt = self._encode(kept)
        if not limit:
            return kept, prompt, longest_reply
        while len(kept) > 1 and len(prompt) + min(longest_reply, limit // 2) > limit:
            kept = kept[2:]
            prompt = self._encode(kept)
        if len(prompt) >= limit:
            raise InputError(
                f"That message makes a prompt of {len(prompt):,} tokens, but the model has room for {limit:,}."
            )
        if forgotten := (len(turns) - len(kept)) // 2:
            notice(f"The conversation outgrew its {limit:,}-token context: forgot {counted(forgotten, 'exchange')}.")
        return kept, prompt, min(longest_reply, limit - len(prompt))

    def _encode(self, turns: list[Message]) -> list[int]:
        try:
            return self._model.encode(Conversation(turns), set())
        except InputError as error:
            raise InputError(f"That message can't be answered: {error}") from error
