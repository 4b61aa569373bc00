"""Conversations as OpenAI's API spells them. They are read as rows of training data are."""

import json
from collections.abc import Callable, Mapping
from typing import Any

from instep.data.images.processor import ImageProcessor
from instep.data.images.reader import ImageReader
from instep.data.images.rows import open_account
from instep.data.schema.columns import ColumnMap
from instep.data.schema.formats import ExampleReader
from instep.data.schema.messages import Conversation, Message
from instep.data.schema.records import BadRowError, UnreadableFileError, UnusableRowError
from instep.errors import InputError

_KEYS = ("role", "content", "reasoning_content", "name", "tool_call_id")


def read_conversation(
    messages: list[Any], tools: list[Any] | None, template_args: Mapping[str, Any], images: ImageProcessor | None = None
) -> Conversation:
    """A request's conversation. What training would leave unread is refused, since a client would see no notice.

    Images must come with it. A client can make the server neither read a file nor call an address.
    """
    columns = ColumnMap.parse({})
    account = open_account(columns, ImageReader(images) if images else None)
    try:
        example = ExampleReader(columns).read_prompt({"messages": messages, "tools": tools or None}, account)
    except BadRowError as error:
        raise InputError(f"The conversation can't be read: {error.reason}.") from None
    except (UnusableRowError, UnreadableFileError) as error:
        raise InputError(f"The conversation can't be used: {error}.") from None
    if not isinstance(example.main, Conversation) or not example.main.messages:
        raise InputError("The conversation has no message with a role and content.")
    if example.unread:
        raise InputError(f"The model would never see the {min(example.unread)}. Leave it out.")
    example.main.template_args = dict(template_args)
    return example.main


def api_message(turn: Message, new_id: Callable[[], str]) -> dict[str, Any]:
    """A turn for the API, where each call has an id and its arguments are JSON text."""
    message = {key: turn[key] for key in _KEYS if key in turn}
    for call in turn.get("tool_calls", ()):
        function = call["function"] | {"arguments": json.dumps(call["function"]["arguments"], ensure_ascii=False)}
        written = {"id": call.get("id") or new_id(), "type": "function", "function": function}
        message.setdefault("tool_calls", []).append(written)
    return message
