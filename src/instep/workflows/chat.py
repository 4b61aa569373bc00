"""A conversation with a model."""

from collections.abc import Callable
from dataclasses import replace

from instep.distributed.world import World
from instep.errors import InputError
from instep.lm.sampling import Request, Sampling
from instep.notices import notice
from instep.text import counted
from instep.workflows.chat_model import Speaker

_INCOMPLETE_CHARACTER = "\ufffd"


class Chat:
    def __init__(
        self,
        model: str,
        world: World,
        *,
        sampling: Sampling,
        max_new_tokens: int,
        seed: int = 0,
        system_prompt: str | None = None,
        precision: str = "auto",
    ) -> None:
        self._speaker = Speaker(model, system_prompt)
        self._tokenizer, self._sampler = self._speaker.tokenizer, self._speaker.load_sampler(world, precision)
        self._sampling = replace(sampling, max_new_tokens=max_new_tokens, stop_ids=self._tokenizer.stop_ids)
        self._max_new_tokens, self._seed = max_new_tokens, seed
        self._replies = 0
        self.history: list[dict[str, str]] = []

    def clear(self) -> None:
        self.history = []

    def reply(self, message: str, on_text: Callable[[str], None]) -> bool:
        """Streams the reply to `on_text` and adds it to the history. True if the model ended it by itself."""
        turns, prompt, room = self._fit([*self.history, {"role": "user", "content": message}])
        tokens, shown = list[int](), ""

        def show(*, finished: bool) -> None:
            nonlocal shown
            # All tokens are decoded together, since a character may span several and a space depends on the last.
            text = self._speaker.text(tokens)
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
        self.history = [*turns, {"role": "assistant", "content": shown}]
        return reply.ended

    def _fit(self, turns: list[dict[str, str]]) -> tuple[list[dict[str, str]], list[int], int]:
        """The turns that fit in the model's positions, their tokens, and how many are left for the reply."""
        limit, kept = self._tokenizer.position_limit, turns
        prompt = self._tokenizer.encode_prompt(kept)
        while limit and len(kept) > 1 and len(prompt) + min(self._max_new_tokens, limit // 2) > limit:
            kept = kept[2:]
            prompt = self._tokenizer.encode_prompt(kept)
        if limit and len(prompt) >= limit:
            raise InputError(
                f"That message makes a prompt of {len(prompt):,} tokens, but the model has room for {limit:,}."
            )
        if forgotten := (len(turns) - len(kept)) // 2:
            notice(
                f"The conversation outgrew the model's {limit:,} positions: forgot {counted(forgotten, 'exchange')}."
            )
        return kept, prompt, min(self._max_new_tokens, limit - len(prompt)) if limit else self._max_new_tokens
