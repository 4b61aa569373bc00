"""Content parts in each vendor's spelling: text, reasoning, tool calls, tool results and media."""

import json
from typing import Any

from instep.data.schema.accounting import MEDIA_ADVICE, RESULT_KEYS, Entry
from instep.data.schema.aliases import plain_name
from instep.data.schema.cells import as_text
from instep.data.schema.masks import MaskReader
from instep.data.schema.media import is_media_part, is_media_type
from instep.data.schema.messages import Draft
from instep.data.schema.records import BadRowError, listed, quoted
from instep.data.schema.tools import read_call, read_calls

_TEXTS = ("text", "input_text", "output_text", "refusal")
REASONING_PARTS = ("reasoning", "thinking", "reasoning_content", "reasoning_text")
CALL_PARTS = ("tool_call", "tool_use", "function_call", "server_tool_use", "mcp_tool_use")
RESULT_PARTS = ("tool_result", "tool_response", "function_response", "function_call_output", "mcp_tool_result")
_OPAQUE = ("redacted_thinking", "cache_point", "thought_signature")
"""Parts that only the vendor's API can read."""
_BODY = ("text", "value", "content")
# Gemini and Bedrock give a part no type, and say what it is by its key.
_KEYED = (*CALL_PARTS, *RESULT_PARTS, *REASONING_PARTS, "json", *_BODY)


class PartReader:
    """Adds a turn's content to the draft of its message."""

    def __init__(self, masks: MaskReader) -> None:
        self._masks = masks

    def read(self, content: Any, draft: Draft, turn: Entry, *, are_parts: bool = False) -> list[Draft]:
        """The draft with its content, and the tool results among the parts as turns of their own, in order.

        A list or an object from a tool is its result, unless it looks like parts or `are_parts` says so.
        """
        if not isinstance(content, list | dict):
            draft.texts.append((as_text(content, f"the content of {turn.what}"), draft.scale))
            return [draft]
        if draft.role == "tool" and not (are_parts or _look_like_parts(content)):
            _add_object(content, draft)
            return [draft]
        drafts = []
        for part in content if isinstance(content, list) else [content]:
            entry = turn.open(part if isinstance(part, dict) else {"text": part}, "a content part")
            if results := self._part(entry, draft):
                if draft.role == "assistant" and not draft.is_empty:
                    drafts.append(draft)
                    draft = Draft(draft.role, draft.what, draft.weight)
                drafts += results
        return drafts if drafts and draft.is_empty else [*drafts, draft]

    def _part(self, part: Entry, draft: Draft) -> list[Draft]:
        """Add one part to the draft. A tool result is returned instead."""
        kind = _kind(part)
        if kind in RESULT_PARTS:
            inner = part.peek(kind)
            result = part.open(part.take(kind), "a tool result") if isinstance(inner, dict) else part
            return self.result(result, kind, are_parts=kind == "tool_result" and result is not part)
        own = self._masks.weight(part, of_reply=draft.role == "assistant")
        weight = draft.scale * (1.0 if own is None else own)
        is_thought = isinstance(part.peek("thought"), bool) and part.take("thought")
        if kind in REASONING_PARTS or (kind in _TEXTS and is_thought):
            text = _reasoning_in(part)
            if text and draft.role == "assistant":
                draft.reasoning.append((text, weight))
            elif text:
                part.account.name_part(kind)
        elif kind in _TEXTS and part.has(kind, *_BODY):
            if text := as_text(part.take(kind, *_BODY), f"a part of {part.what}"):
                draft.texts.append((text, weight))
        elif kind in CALL_PARTS:
            body = part.take(kind, *_BODY)
            draft.calls += [(call, weight) for call in (read_calls(body, part) if body else [read_call(part)])]
        elif kind == "json":
            _add_object(part.take("json", "value"), draft)
        elif kind in _OPAQUE:
            part.left.clear()
            part.account.name_part(kind)
        elif mark := part.account.take_image(part, kind):
            draft.texts.append((mark, weight))
        elif is_media_type(kind):
            _leave_media(part, kind)
        else:
            found = listed(key for key, _ in part.left.values()) if kind == "text" else quoted(kind)
            raise BadRowError(f"{part.what} has a part of an unknown kind ({found or 'empty'})")
        return []

    def result(self, entry: Entry, kind: str = "content", *, are_parts: bool = False) -> list[Draft]:
        """A tool's result that was given inside another turn, as a turn of its own."""
        entry.holder = "a tool result"
        draft = Draft("tool", entry.what, self._masks.weight(entry))
        identifier = entry.take("tool_call_id", "tool_use_id", "call_id", "id")
        for key, value in (("name", entry.take("name", "tool_name")), ("tool_call_id", identifier)):
            if value:
                draft.names[key] = as_text(value, f"the {key} of a result in {entry.what}")
        for key, as_expected in (("is_error", False), ("status", "success"), ("status", "completed")):
            if entry.peek(key) == as_expected:
                entry.take(key)
        keys = (kind, *RESULT_KEYS, *_BODY)
        body = entry.take(*keys)
        if body is None and not entry.has(*keys) and entry.left.keys() - {"is_error", "status", "cache_control"}:
            raise BadRowError(f"a tool result in {entry.what} has no content, only {listed(entry.left)}")
        drafts = self.read(body, draft, entry, are_parts=are_parts and isinstance(body, list))
        if attached := entry.take("parts"):  # Gemini's place for a result's images
            self.read(attached, draft, entry, are_parts=True)
        return drafts


def read_reasoning(value: Any, holder: Entry, separator: str = "") -> str:
    """Reasoning as text, or nested in parts as Mistral, Bedrock and OpenAI's Responses have it."""
    if isinstance(value, list):
        return separator.join(read_reasoning(item, holder) for item in value)
    if isinstance(value, dict):
        part = holder.open(value, "a content part")
        if is_media_type(kind := _kind(part)):
            _leave_media(part, kind)
        return _reasoning_in(part)
    return as_text(value, f"the reasoning in {holder.what}")


def _reasoning_in(part: Entry) -> str:
    if part.peek("closed") is True:
        part.take("closed")
    text = read_reasoning(part.take(*REASONING_PARTS, *_BODY), part)
    return text or read_reasoning(part.take("summary"), part, "\n\n")


def _leave_media(part: Entry, kind: str) -> None:
    if "media" not in part.account.ignored:
        raise BadRowError(f"{part.what} has a part that is not text ({quoted(kind)})", MEDIA_ADVICE)
    part.left.clear()
    part.account.name_part(kind)


def _kind(part: Entry) -> str:
    if (kind := part.take("type")) is not None:
        return plain_name(as_text(kind, f"a part's type in {part.what}"))
    keyed = [name for name in _KEYED if name in part.left]
    kind = next(iter(keyed or [name for name in part.left if name in _OPAQUE or is_media_type(name)]), "text")
    return "text" if kind in _BODY else kind


def _look_like_parts(content: list[Any] | dict[Any, Any]) -> bool:
    """Whether what a tool turn holds is content parts, and not the data that the tool returned."""
    items = content if isinstance(content, list) else [content]
    if not items or not all(isinstance(item, dict) for item in items):
        return False
    if any(map(is_media_part, items)):
        return True
    kinds = [plain_name(str(item.get("type") or (next(iter(item)) if len(item) == 1 else ""))) for item in items]
    are_texts = all("type" in item and kind in _TEXTS for item, kind in zip(items, kinds, strict=True))
    return isinstance(content, list) and (are_texts or all(kind in RESULT_PARTS for kind in kinds))


def _add_object(value: Any, draft: Draft) -> None:
    draft.texts.append((json.dumps(value, ensure_ascii=False, default=str), draft.scale))
    if draft.role == "tool" and isinstance(value, list | dict):
        draft.result = value
