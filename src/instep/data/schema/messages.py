"""Conversations and their messages, in the one form that chat templates read."""

from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from instep.data.schema.aliases import MESSAGE_KEYS, plain_name
from instep.data.schema.records import BadRowError

if TYPE_CHECKING:
    from instep.data.images.image import Image

Message = dict[str, Any]
"""A turn: role, content (always text), and perhaps tool_calls, tool_call_id, name, reasoning_content and weight.

A reply whose text is unevenly weighted also has `segments`: a list of [text, weight], whose texts make up the content
and whose weights multiply the turn's. A tool turn that was given as an object or a list, or in `tool_responses`,
has that value as `result`. A reply that was read as feedback may have its label, as `desirable`.
"""


@dataclass(slots=True)
class Conversation:
    """Messages, with the tools and template arguments that they are rendered with."""

    messages: list[Message]
    tools: list[dict[str, Any]] | None = None
    template_args: dict[str, Any] = field(default_factory=dict)
    has_second_system: bool = False
    """Whether the row's system column was passed over for a system turn that says something else."""
    has_default_system: bool = False
    """Whether its system turn is the run's, and not the row's own."""
    images: dict[int, "Image"] = field(default_factory=dict, compare=False)
    """What the marks in its turns stand for, by id."""


def is_message(value: Any) -> bool:
    if not isinstance(value, dict):
        return False
    keys = {MESSAGE_KEYS.get(plain_name(key)) for key in value}
    return "role" in keys and ("content" in keys or "tool_calls" in keys)


@dataclass(slots=True)
class Draft:
    """A message being put together from its pieces, each with its weight in the loss."""

    role: str
    what: str
    """Its place in the row, for errors."""
    weight: float | None = None
    """The weight given to the whole turn. Those of the pieces include it."""
    texts: list[tuple[str, float]] = field(default_factory=list)
    reasoning: list[tuple[str, float]] = field(default_factory=list)
    calls: list[tuple[dict[str, Any], float]] = field(default_factory=list)
    result: Any = None
    names: dict[str, str] = field(default_factory=dict)
    """Its name and tool_call_id."""
    desirable: bool | None = None

    @property
    def scale(self) -> float:
        return 1.0 if self.weight is None else self.weight

    @property
    def content(self) -> str:
        return "".join([text for text, _ in self.texts])

    @property
    def is_empty(self) -> bool:
        return not (self.calls or self.reasoning or self.content)

    def extend(self, later: "Draft") -> None:
        self.texts += later.texts
        self.reasoning += later.reasoning
        self.calls += later.calls
        self.names = later.names | self.names
        self.desirable = self.desirable if later.desirable is None else later.desirable

    def message(self) -> Message:
        message: Message = {"role": self.role, "content": self.content}
        if self.calls and self.role != "assistant":
            raise BadRowError(f"{self.what} holds a tool call, which only the assistant can make")
        if self.calls:
            message["tool_calls"] = [call for call, _ in self.calls]
        if self.reasoning:
            message["reasoning_content"] = "".join([text for text, _ in self.reasoning])
        message |= self.names
        if self.desirable is not None:
            message["desirable"] = self.desirable
        if self.result is not None and len(self.texts) == 1:
            message["result"] = self.result
        return message | self._loss_mask()

    def _loss_mask(self) -> dict[str, Any]:
        """The weight and segments. Only the text has segments, so the weight is that of the reasoning and calls."""
        texts = [piece for piece in self.texts if piece[0]]
        of_texts = {weight for _, weight in texts}
        of_rest = {weight for _, weight in (*self.reasoning, *self.calls)}
        if len(of_rest) > 1 or (of_rest == {0} and any(of_texts)):
            raise BadRowError(
                f"{self.what} masks some of a turn's reasoning or tool calls, which are only trained with all of it",
                "Give the turn one weight, pass --skip-bad-rows, or leave all masks unread with --columns mask=.",
            )
        if of_rest or len(of_texts) == 1 or (of_texts and self.role != "assistant"):
            weight = max(of_rest or of_texts)
        else:
            weight = (self.weight or 1.0) if of_texts else self.scale
        mask: dict[str, Any] = {} if self.weight is None and weight == 1 else {"weight": weight}
        if self.role == "assistant" and of_texts - {weight}:
            mask["segments"] = [[text, own / weight] for text, own in texts]
        return mask
