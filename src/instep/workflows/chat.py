"""A conversation with a model."""

from collections.abc import Callable

from instep.data.tokenizer import open_tokenizer
from instep.devices.contract import DTYPES
from instep.distributed.world import World
from instep.engine.engine import choose_precision
from instep.errors import InputError
from instep.lm.generation import Sampling, generate
from instep.lm.loading import load_model
from instep.model_source import find_model
from instep.notices import notice
from instep.seeds import derive_seed
from instep.text import counted
from instep.training.run_folder import RunFolder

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
        source = find_model(model)
        trained_with = RunFolder(model).read_record() or {}
        self._tokenizer = open_tokenizer(
            source,
            system_prompt=trained_with.get("system_prompt") if system_prompt is None else system_prompt,
            template_args=trained_with.get("template_args"),
        )
        self._model = load_model(source, DTYPES[choose_precision(world, precision)])
        world.accelerator.place(self._model, world.device)
        self._world, self._sampling, self._max_new_tokens, self._seed = world, sampling, max_new_tokens, seed
        self._replies = 0
        self.history: list[dict[str, str]] = []

    def clear(self) -> None:
        self.history = []

    def reply(self, message: str, on_text: Callable[[str], None]) -> bool:
        """Streams the reply to `on_text` and adds it to the history. True if the model ended it by itself."""
        turns, prompt, room = self._fit([*self.history, {"role": "user", "content": message}])
        stop_ids, tokens, shown = self._tokenizer.stop_ids, list[int](), ""

        def show(*, finished: bool) -> None:
            nonlocal shown
            # All tokens are decoded together, since a character may span several and a space depends on the last.
            said = [token for token in tokens if token not in stop_ids]
            text = self._tokenizer.tokenizer.decode(said, clean_up_tokenization_spaces=False).lstrip(" ")
            if len(text) > len(shown) and (finished or not text.endswith(_INCOMPLETE_CHARACTER)):
                on_text(text[len(shown) :])
                shown = text

        def on_token(token: int) -> None:
            tokens.append(token)
            show(finished=False)

        self._replies += 1
        seed = derive_seed(self._seed, "reply", self._replies)
        generate(
            self._model,
            self._world,
            prompt,
            stop_ids=stop_ids,
            max_new_tokens=room,
            sampling=self._sampling,
            seed=seed,
            on_token=on_token,
        )
        show(finished=True)
        self.history = [*turns, {"role": "assistant", "content": shown}]
        return tokens[-1] in stop_ids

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
