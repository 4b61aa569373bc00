"""A conversation with a model."""

from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

from instep.data.images.families import NO_IMAGES
from instep.data.images.image import Image
from instep.data.images.reader import ImageReader
from instep.data.schema.messages import Conversation, Message
from instep.data.schema.records import BadRowError
from instep.distributed.world import World
from instep.errors import InputError
from instep.lm.sampling import Request, Sampling
from instep.notices import notice
from instep.rl.tools import Toolbox
from instep.text import composed, counted, printable
from instep.workflows.chat_model import ChatModel

_INCOMPLETE_CHARACTER = "\ufffd"
_GREETING = [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "Hello"}]


class Chat:
    """A conversation with one model. It forgets its oldest exchanges when it outgrows the context length."""

    def __init__(
        self,
        model: ChatModel,
        world: World,
        *,
        sampling: Sampling,
        seed: int = 0,
        precision: str = "auto",
        tools: Toolbox | None = None,
        max_turns: int = 8,
    ) -> None:
        self._model, self._tools, self._max_turns = model, tools, max_turns
        self._schemas = tools.schemas if tools else None
        if "the list of tools" in model.tokenizer.preprocessor.dropped(Conversation(_GREETING, self._schemas)):
            raise InputError(
                "The model's chat template has no place for tools, so it would never see them. "
                "Train it with --chat-template chatml."
            )
        self._tokenizer = model.tokenizer
        self._sampler = model.load_sampler(world, precision)
        self._sampling = replace(sampling, stop_ids=self._tokenizer.stop_ids)
        self._seed = seed
        self._replies = 0
        self.history: list[Message] = []
        self._images: dict[int, Image] = {}
        self._attached = ""
        """The marks of the images that go with the next message."""

    def clear(self) -> None:
        self.history, self._images, self._attached = [], {}, ""

    def attach(self, name: str, *, fetch: bool = False) -> None:
        """Send an image with the next message. `name` is its path, a data URL or, with `fetch`, an address."""
        if not self._tokenizer.images:
            raise InputError(f"This model can't be shown an image. {NO_IMAGES}")
        notes: set[str] = set()
        try:
            image = ImageReader(self._tokenizer.images, Path.cwd(), fetches=fetch).read(name, "the message", notes)
        except BadRowError as error:
            hint = " To download it, pass --fetch-images." if error.reason.endswith("on the web") else ""
            raise InputError(printable(f"Can't attach it: {error.reason}.{hint}")) from None
        for note in notes:
            notice(note.replace("{rows}", "the message") + ".")
        self._images[image.id] = replace(image, path=None, content=image.read())  # a screenshot's file is soon replaced
        self._attached += image.mark

    def reply(
        self, message: str, on_text: Callable[[str], None], on_result: Callable[[Message], None] = lambda turn: None
    ) -> bool:
        """Streams the reply to `on_text` and adds it to the history. True if the model ended it by itself.

        While the model calls tools they are run, `on_result` gets their turns, and the model goes on.
        """
        attached, self._attached = self._attached, ""
        turns = [*self.history, {"role": "user", "content": attached + composed(message)}]
        for turns_left in reversed(range(self._max_turns)):
            turns, ended = self._add_turn(turns, on_text)
            if not (self._tools and ended and "tool_calls" in turns[-1]):
                break
            if not turns_left:
                notice(f"The model still called tools at --max-turns {self._max_turns}. The exchange is forgotten.")
                return True
            for call in turns[-1]["tool_calls"]:
                call["id"] = f"call{len(turns):05}"  # by which some templates find a result's tool
                turns.append(self._tools.answer(call))
                on_result(turns[-1])
        self.history = turns
        return ended

    def _add_turn(self, turns: list[Message], on_text: Callable[[str], None]) -> tuple[list[Message], bool]:
        """The turns that fit, with the model's next one, and whether the model ended that by itself."""
        turns, prompt, room = self._fit(turns)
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
        return [*turns, self._model.parser.parse(shown, Conversation(turns, self._schemas))], reply.ended

    def _fit(self, turns: list[Message]) -> tuple[list[Message], list[int], int]:
        """The turns that fit in the context length, their tokens, and how many are left for the reply."""
        limit = self._tokenizer.position_limit
        longest_reply = self._sampling.max_new_tokens
        kept = turns
        prompt = self._encode(kept)
        if not limit:
            return kept, prompt, longest_reply
        later_exchanges = [index for index, turn in enumerate(turns) if turn["role"] == "user"][1:]
        forgotten = 0
        while forgotten < len(later_exchanges) and len(prompt) + min(longest_reply, limit // 2) > limit:
            kept = turns[later_exchanges[forgotten] :]
            forgotten += 1
            prompt = self._encode(kept)
        if len(prompt) >= limit:
            raise InputError(
                f"That message makes a prompt of {len(prompt):,} tokens, but the model has room for {limit:,}."
            )
        if forgotten:
            notice(f"The conversation outgrew its {limit:,}-token context: forgot {counted(forgotten, 'exchange')}.")
        return kept, prompt, min(longest_reply, limit - len(prompt))

    def _encode(self, turns: list[Message]) -> list[int]:
        try:
            return self._model.encode(Conversation(turns, self._schemas, images=self._images), set())
        except InputError as error:
            raise InputError(f"That message can't be answered: {error}") from error
