"""An episode's turns and tokens. The policy's ids stay as they were sampled, and the template's are added untrained."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any

import numpy as np

from instep.data.chat.loss_mask import LossMasker
from instep.data.chat.replies import ReplyParser
from instep.data.chat.tokenizer import ChatTokenizer
from instep.data.schema.messages import Conversation, Message
from instep.data.schema.records import BadRowError, UnreadableFileError, UnusableRowError
from instep.data.tokenized.sequence import TokenSequence
from instep.errors import InputError

_QUESTION, _REPLY = {"role": "user", "content": "Hi"}, {"role": "assistant", "content": "Hello"}
_CALL = {"id": "call00001", "type": "function", "function": {"name": "called", "arguments": {}}}
_CALLED = {"role": "assistant", "content": "", "tool_calls": [_CALL]}
_RESULT = {"role": "tool", "name": "called", "tool_call_id": "call00001", "content": "ProbeResult"}
_UNASKED = {"role": "tool", "name": "unknown", "content": "ProbeResult"}


class RefusedError(Exception):
    """The chat template refuses a conversation, and this is why."""


class Renderer:
    """Turns conversations into the tokens that training and serving would give them, and replies into turns."""

    def __init__(self, tokenizer: ChatTokenizer) -> None:
        self.tokenizer, self.parser, self._masker = tokenizer, ReplyParser(tokenizer), LossMasker(tokenizer)

    def require_tools(self, schemas: list[dict[str, Any]]) -> None:
        """Refuse a template under which the model could not use these tools."""
        dropped = self.tokenizer.preprocessor.dropped(Conversation([_QUESTION, _CALLED], schemas))
        faults = [f"leaves out {part}" for part in ("the list of tools", "a tool call") if part in dropped]
        try:
            if _RESULT["content"] not in self._prompt(Conversation([_QUESTION, _CALLED, _RESULT], schemas)):
                faults.append("leaves out a tool's result")
        except RefusedError as error:
            faults.append(f"takes no conversation with these tools ({error})")
        if not self.parser.reads_calls(Conversation([_QUESTION], schemas)):
            faults.append("writes calls in a form that instep can't read")
        if faults:
            raise InputError(
                f"The model can't use tools, since its chat template {faults[0]}. Train it with --chat-template chatml."
            )

    def shows_result_without_call(self, conversation: Conversation) -> bool:
        with suppress(RefusedError):
            return _RESULT["content"] in self._prompt(replace(conversation, messages=[_QUESTION, _REPLY, _UNASKED]))
        return False

    def prompt_ids(self, conversation: Conversation) -> list[int]:
        return self._encode(self._prompt(conversation))

    def ids_after_reply(self, conversation: Conversation, end_token: int) -> list[int] | None:
        """The tokens from the last reply's end to the next one's start. None if the template rewrites what precedes.

        That is judged by the reply as the template writes it, so the policy may have spelled all but its end otherwise.
        """
        following = self._prompt(conversation)
        try:
            [*_, written] = self._masker.conversation(conversation, "last", set(), train_empty=True)
        except (BadRowError, UnusableRowError, UnreadableFileError):
            return None
        end = self.tokenizer.decode([end_token])
        if not (written.text.endswith(end) and following.startswith(written.text)):
            return None
        # With the end token, since what begins a text may be tokenised otherwise.
        return self._encode(end + following[len(written.text) :])[1:]

    def _prompt(self, conversation: Conversation) -> str:
        try:
            return self._masker.prompt(conversation, set()).text
        except UnusableRowError as error:
            raise RefusedError(f"it is a conversation {error}") from error
        except BadRowError as error:
            raise RefusedError(error.reason) from error

    def _encode(self, text: str) -> list[int]:
        return self.tokenizer.encode([text.encode(errors="replace").decode()])[0].ids.tolist()


class Dialogue:
    """One episode's conversation so far, with the token sequences in which the policy wrote its turns."""

    def __init__(self, renderer: Renderer, conversation: Conversation) -> None:
        self._renderer, self.conversation = renderer, conversation
        self.ids: list[int] = []
        """What the policy reads next."""
        self._weights: list[int] = []
        self._earlier: list[TokenSequence] = []

    def begin(self) -> None:
        """Start a sequence with the whole conversation."""
        ids = self._renderer.prompt_ids(self.conversation)
        self._earlier, self.ids, self._weights = self.sequences(), ids, [0] * len(ids)

    def add_reply(self, ids: Sequence[int], turn: Message) -> None:
        self.conversation = replace(self.conversation, messages=[*self.conversation.messages, turn])
        self.ids += ids
        self._weights += [1] * len(ids)

    def add_answers(self, turns: Sequence[Message]) -> None:
        """Add the tools' or the user's turns, and what prompts the next reply."""
        self.conversation = replace(self.conversation, messages=[*self.conversation.messages, *turns])
        if (ids := self._renderer.ids_after_reply(self.conversation, self.ids[-1])) is None:
            self.begin()
        else:
            self.ids += ids
            self._weights += [0] * len(ids)

    def sequences(self) -> list[TokenSequence]:
        """Each up to its last sampled token."""
        weights = np.trim_zeros(np.array(self._weights, np.float32), "b")
        last = TokenSequence(np.array(self.ids[: len(weights)], np.int64), weights)
        return [*self._earlier, last] if len(weights) else list(self._earlier)
