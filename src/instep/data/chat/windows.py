"""The prompts of all the replies in a long conversation, without rendering all that precedes each of them."""

from bisect import bisect_left, bisect_right
from collections.abc import Iterator
from typing import NamedTuple

from instep.data.chat.matching import shared_length
from instep.data.chat.template import ChatTemplate, TemplateRefusalError
from instep.data.schema.messages import Conversation, Message

ALWAYS_WHOLE = 16
"""So many replies of every row get their prompt from a rendering of all the turns before them."""
_TURNS_OF_CONTEXT = 4


class DistantEffectError(Exception):
    """The template writes a turn in a way that depends on turns far from it, so windows don't add up to the whole."""


class Prompted(NamedTuple):
    """The prompt of one reply."""

    text: str
    window: list[Message]
    """The turns before the reply, but for those that are too far back to matter."""
    window_text: str
    """The prompt that these turns give. It ends as `text` does."""


class Windows:
    """Shortened forms of one conversation, which a template takes as it takes the whole."""

    def __init__(self, template: ChatTemplate, conversation: Conversation) -> None:
        self._template = template
        self._conversation = conversation
        self._messages = messages = conversation.messages
        self._questions = [index for index, message in enumerate(messages) if message["role"] == "user"]

    def prompts(self, turns: list[int], *, whole: bool) -> Iterator[Prompted]:
        """The prompt of each of these turns. Unless `whole`, it is the one before, changed as its window changes.

        A whole rendering checks the outcome at the last turn and whenever the count of turns doubles.
        """
        text = ""
        for count, turn in enumerate(turns, 1):
            if whole or count <= ALWAYS_WHOLE:
                text = self._prompt(self._messages[:turn])
                yield Prompted(text, self._messages[:turn], text)
                continue
            prompted = self._advanced(text, turns[count - 2], turn)
            text = prompted.text
            if (count == len(turns) or is_checked(count)) and text != self._prompt(self._messages[:turn]):
                raise DistantEffectError
            yield prompted

    def window(self, start: int, end: int) -> list[Message]:
        """The turns from `start` or shortly before it, behind the system prompt and the question that they answer."""
        messages = self._messages
        while start > 0 and messages[start]["role"] not in ("user", "assistant"):
            start -= 1
        asked = bisect_right(self._questions, start)
        if not asked:
            return messages[:end]
        question = self._questions[asked - 1]
        return messages[: self._questions[0]] + messages[question : min(question + 1, start)] + messages[start:end]

    def _advanced(self, text: str, previous: int, turn: int) -> Prompted:
        """The prompt of `turn`, from `text`, that of the turn `previous`."""
        start = max(0, previous - _TURNS_OF_CONTEXT)
        asked = bisect_left(self._questions, previous)
        if asked and asked < bisect_left(self._questions, turn):
            start = min(start, self._questions[asked - 1])  # A new question may rewrite all since the last.
        earlier = self.window(start, previous)
        window = earlier + self._messages[previous:turn]
        try:
            old, new = self._prompt(earlier), self._prompt(window)
        except TemplateRefusalError:
            self._prompt(self._messages[:turn])  # If the fault is the row's, this names it.
            raise DistantEffectError from None
        same = shared_length(old, new)
        if not text.endswith(old[same:]):
            raise DistantEffectError
        return Prompted(text[: len(text) - len(old) + same] + new[same:], window, new)

    def _prompt(self, messages: list[Message]) -> str:
        return self._template.render(messages, self._conversation, prompt=True)


def is_checked(count: int) -> bool:
    """Whether this count of replies is one of those at which the whole prompt is looked at."""
    return count >= ALWAYS_WHOLE and count.bit_count() == 1
