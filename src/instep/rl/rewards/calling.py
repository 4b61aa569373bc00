"""How a reward function is called: as TRL calls it, by name, or with the three lists (prompts, replies, rows)."""

import base64
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal, Self

from instep.data.chat.replies import ReplyParser
from instep.data.chat.tokenizer import ChatTokenizer
from instep.data.prompts import Prompt
from instep.data.schema.messages import Conversation, Message, is_message
from instep.data.schema.records import listed
from instep.data.schema.turns import is_transcript, opens_as_turns
from instep.errors import InputError
from instep.notices import notice
from instep.text import printable, suggestion

_THREE_LISTS = ("prompts", "replies", "rows")
_COMPLETIONS = {"completions", "completion_ids"}
_FROM_TRL = {*_COMPLETIONS, "prompts", "trainer_state", "log_extra", "log_metric"}
_ONLY_ON_REQUEST = {"replies", "rows", "prompt", "completion"}
"""TRL passes none of these, so they never land in a function's **kwargs."""


@dataclass(frozen=True)
class Completion:
    """A reply as rewards get it."""

    text: str
    """Without its end token. Other special tokens are spelled out, so that none hides from a reward."""
    ids: Sequence[int] | None = None
    """As sampled, with the end token."""
    content: str | None = None
    """The text as TRL decodes it, without special tokens. By default `text`."""
    parser: ReplyParser | None = None
    """That of the model which wrote it."""
    prompt: Conversation | None = None
    turns: Sequence[Message] = ()
    """Of an episode with tools: its prompt as the model got it, and all later turns. `text` is the model's last."""
    environment: bytes | None = None
    """The data of the episode's environment, pickled by its worker."""

    @classmethod
    def decode(
        cls, tokenizer: ChatTokenizer, ids: list[int], *, ended: bool, parser: ReplyParser | None = None
    ) -> Self:
        own = ids[:-1] if ended else ids
        content = tokenizer.tokenizer.decode(own, skip_special_tokens=True)
        return cls(tokenizer.decode(own).lstrip(" "), ids, content, parser)


@dataclass(frozen=True)
class TrainerState:
    """How far the run has come, by the names in transformers' class of this name."""

    global_step: int = 0
    max_steps: int = 1
    epoch: float = 0.0
    num_train_epochs: int = 1


@dataclass(frozen=True)
class Signature:
    """A function's parameters, as its worker found them."""

    text: str
    names: list[str]
    """Those that can be passed by name."""
    required: list[str]
    has_kwargs: bool
    positional: list[str] | None
    """The parameters that three positional arguments would fill, if it can be called so."""
    takes_three_keywords: bool
    """Whether it can be called with prompts=, replies= and rows= alone."""
    mentions: list[str]
    """The keys that it may look for in its **kwargs."""


@dataclass(frozen=True)
class Convention:
    """The arguments that one function gets."""

    style: Literal["trl", "keywords", "positions"]
    names: Sequence[str] = _THREE_LISTS
    columns: Collection[str] = ()
    """Those of the names that are the data's."""

    def request(self, prompt: Prompt, replies: Sequence[Completion], state: Mapping[str, Any]) -> dict[str, Any]:
        """The worker's request for one prompt's replies."""
        count = len(replies)
        values = {"prompts": [prompt.text] * count, "replies": [r.text for r in replies], "rows": [prompt.row] * count}
        if self.style == "trl":
            columns = {name: [prompt.row.get(name)] * count for name in self.columns}
            values |= columns | _trl_arguments(prompt, replies) | {"trainer_state": state}
        # The worker supplies log_metric and log_extra.
        arguments = {name: values.get(name) for name in self.names}
        request: dict[str, Any] = {"style": self.style, "count": count, "arguments": arguments}
        if "environments" in self.names and replies[0].environment:
            request["environments"] = [base64.b64encode(reply.environment or b"").decode() for reply in replies]
        return request


def choose_convention(function: str, signature: Signature, columns: Collection[str]) -> Convention:
    """The way to call a function, given the data's columns. One whose meaning is in doubt is refused."""
    names, positional = set(signature.names), signature.positional
    subject = printable(f"The reward function {function} takes {signature.text}")
    if not names & {*_COMPLETIONS, "replies", "rows"} and signature.has_kwargs:
        names |= set(signature.mentions)
        if names & _COMPLETIONS and "replies" in names:
            raise InputError(f"{subject} and mentions both completions and replies. Make one of them a parameter.")
    if signature.takes_three_keywords and not names & _COMPLETIONS:
        return Convention("keywords")
    if positional is None or set(positional) & (_FROM_TRL - {"prompts", "completions"}):
        return _by_name(subject, signature, columns)

    _, second, third = positional
    asks_for_rows = second == "completions" and third == "rows" and third not in columns
    if names & _COMPLETIONS and signature.has_kwargs and not asks_for_rows:
        return _by_name(subject, signature, columns)
    places = {"prompts": 0, "completions": 1, "replies": 1, "rows": 2}
    misplaced = any(places.get(name, place) != place for place, name in enumerate(positional))
    if misplaced or (second == "completions" and third in columns):
        raise InputError(
            f"{subject}, which could be filled by name or by position. To have it called by name, as in TRL, take "
            "completions and **kwargs. To get texts and whole rows, name the parameters (prompts, replies, rows)."
        )
    if third != "rows" and (second == "completions" or third in columns):
        notice(f"{subject}, so {third} gets whole rows. For columns by name, as in TRL, take completions and **kwargs.")
    return Convention("positions")


def _by_name(subject: str, signature: Signature, columns: Collection[str]) -> Convention:
    available = {*_FROM_TRL, *columns, "replies", "rows"}
    if missing := [name for name in signature.required if name not in available or name not in signature.names]:
        raise InputError(
            printable(
                f"{subject}, but nothing supplies {missing[0]} by name.{suggestion(missing[0], available)} It can have "
                f"prompts, completions, rows and the data's columns: {listed(sorted(columns))}."
            )
        )
    passed = available & set(signature.names) | (available - _ONLY_ON_REQUEST if signature.has_kwargs else set())
    return Convention("trl", sorted(passed), passed & set(columns))


def _trl_arguments(prompt: Prompt, replies: Sequence[Completion]) -> dict[str, Any]:
    ids = [reply.ids for reply in replies]
    if replies[0].turns:
        prompts = [reply.prompt and reply.prompt.messages for reply in replies]
        return {
            "prompts": prompts,
            "completions": [list(map(_as_in_trl, r.turns)) for r in replies],
            "completion_ids": ids,
        }
    contents: list[Any] = [reply.text if reply.content is None else reply.content for reply in replies]
    asked: Any = prompt.text
    if is_conversational(prompt):
        asked, contents = prompt.turns, [[{"role": "assistant", "content": content}] for content in contents]
    elif is_transcript(written := str(prompt.row.get("prompt"))):
        asked = written
    return {"prompts": [asked] * len(replies), "completions": contents, "completion_ids": ids}


def _as_in_trl(turn: Message) -> Message:
    """There, a result that is a list stays one."""
    fields = {name: value for name, value in turn.items() if name != "result"}
    return fields | {"content": turn["result"]} if isinstance(turn.get("result"), list) else fields


def is_conversational(prompt: Prompt) -> bool:
    """Whether the row gave its prompt as turns, and not as plain text. As in TRL, a `prompt` column decides."""
    if prompt.row.get("prompt"):
        return _holds_turns(prompt.row["prompt"])
    return sum(turn["role"] != "system" for turn in prompt.messages) > 1 or any(map(_holds_turns, prompt.row.values()))


def _holds_turns(cell: Any) -> bool:
    if isinstance(cell, str):
        return opens_as_turns(cell)
    return isinstance(cell, list) and bool(cell) and is_message(cell[0])
