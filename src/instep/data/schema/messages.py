"""Messages in their many spellings, normalised to the one that chat templates read."""

import ast
import datetime
import decimal
import json
import math
import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from instep.data.schema.aliases import FIELDS, MESSAGE_KEYS, ROLES, plain_name
from instep.data.schema.limits import TOO_DEEP, within_limits
from instep.data.schema.records import JSON, BadRowError, SpelledNumber, listed, quoted

Message = dict[str, Any]
"""A turn: role, content (always text), and perhaps tool_calls, tool_call_id, name, reasoning_content and weight."""

_ITEM_END = re.compile(r"""('(?:[^'\\]|\\.)*+'|"(?:[^"\\]|\\.)*+"|\}|['"].*)(\s+(?=['"{]))?""", re.DOTALL)
_OPENING = re.compile(r"""\s*(?:\[\s*)?\{\s*["'](\w{1,40})["']\s*:""")
_ROLE_KEY = re.compile(r"""["'](role|from)["']\s*:\s*["'](system|user|human|assistant|gpt)["']""", re.IGNORECASE)
_SPEAKER = re.compile(r"(?:^\s*|\n\n)(Human|Assistant):")


@dataclass(slots=True)
class Conversation:
    """Messages, with the tools and template arguments that they are rendered with."""

    messages: list[Message]
    tools: list[dict[str, Any]] | None = None
    template_args: dict[str, Any] = field(default_factory=dict)
    has_second_system: bool = False
    """Whether the row's system column was passed over for a system turn that says something else."""


def as_text(value: Any, what: str) -> str:
    """A cell as text. `what` names it in the error for a list or an object."""
    if isinstance(value, str):
        return value
    if value is None:
        return ""
    if isinstance(value, SpelledNumber):
        return value.spelling
    if isinstance(value, bool | int | float):
        return "" if value != value else json.dumps(value)  # NaN is pandas' empty cell.
    if isinstance(value, bytes):
        return value.decode(errors="surrogateescape")
    if isinstance(value, decimal.Decimal | datetime.date | datetime.time):
        return str(value)
    type_name = type(value).__name__
    kind = {"dict": "an object", "list": "a list"}.get(type_name, type_name)
    advice = "Fix the row, pass --skip-bad-rows, or pick the text inside it, as in --columns completion=COLUMN.KEY.0."
    raise BadRowError(f"{what} is {kind}, where text belongs", advice)


def as_structure(value: Any, what: str) -> Any:
    """A list or an object, also from a cell that spells it as JSON or, as pandas does, as Python."""
    if not isinstance(value, str):
        return value
    if not value.strip():
        return None
    try:
        parsed = JSON.decode(value)
    except RecursionError:
        raise BadRowError(TOO_DEEP) from None
    except ValueError as error:
        try:
            parsed = JSON.decode(json.dumps(_python_literal(value.strip())))
        except (ValueError, SyntaxError, TypeError, MemoryError, RecursionError):
            raise BadRowError(f"{what} should hold JSON, but holds {quoted(value)} ({error})") from None
    parsed = within_limits(parsed)
    if isinstance(parsed, BadRowError):
        raise parsed
    return parsed


def _python_literal(text: str) -> Any:
    """The value of a cell written by pandas, which prints a list from Arrow as numpy does, with no commas."""
    with_commas = _ITEM_END.sub(lambda match: match[1] + ("," if match[2] else ""), text)
    return ast.literal_eval(_WithoutNumpy().visit(ast.parse(with_commas, mode="eval")))


class _WithoutNumpy(ast.NodeTransformer):
    """Undoes how pandas writes values inside a cell: a list as array([...], dtype=object), a missing one as nan."""

    def visit_Call(self, node: ast.Call) -> Any:
        is_array = isinstance(node.func, ast.Name) and node.func.id == "array" and len(node.args) == 1
        return self.visit(node.args[0]) if is_array else node

    def visit_Name(self, node: ast.Name) -> Any:
        return ast.Constant(None) if node.id == "nan" else node


def is_message(value: Any) -> bool:
    return isinstance(value, dict) and {"role", "content"} <= {MESSAGE_KEYS.get(plain_name(key)) for key in value}


def opens_as_turns(text: str) -> bool:
    """Whether a text begins as a turn or a list of turns does, in JSON or in Python."""
    opening = _OPENING.match(text)
    return bool(opening and plain_name(opening[1]) in MESSAGE_KEYS and _ROLE_KEY.search(text))


def is_transcript(text: str) -> bool:
    return "\n\nAssistant:" in text and text.lstrip().startswith("Human:")


def read_transcript(text: str) -> list[Message]:
    """The turns of a transcript in Anthropic's form, "\\n\\nHuman: ...\\n\\nAssistant: ..."."""
    pieces = _SPEAKER.split(text)[1:]
    speeches = zip(pieces[::2], pieces[1::2], strict=True)
    return [{"role": ROLES[speaker.lower()], "content": speech.strip()} for speaker, speech in speeches]


def read_system(value: Any, what: str) -> str:
    """A system prompt as text, or in content parts as the APIs of Anthropic, Bedrock and Gemini have it."""
    if isinstance(value, dict):
        value = value.get("parts", value.get("content", [value]))
    return _parts(value, what)[0] if isinstance(value, list) else as_text(value, what)


def read_tools(value: Any) -> list[dict[str, Any]] | None:
    tools = as_structure(value, "the list of tools")
    if not tools:
        return None
    tools = [as_structure(tool, "a tool") for tool in (tools if isinstance(tools, list) else [tools])]
    if not all(isinstance(tool, dict) for tool in tools):
        raise BadRowError("each tool should be an object with a name and parameters")
    return [tool if "function" in tool or "name" not in tool else _wrap_tool(tool) for tool in tools]


def _wrap_tool(tool: dict[str, Any]) -> dict[str, Any]:
    function = {key.replace("input_schema", "parameters"): item for key, item in tool.items() if key != "type"}
    return {"type": "function", "function": function}


class MessageReader:
    """Reads lists of turns. `names` holds the file's own words for role, content, user and assistant."""

    def __init__(self, names: Mapping[str, str]) -> None:
        own = {plain_name(word): name for name, word in names.items()}
        self._keys = {alias: name for alias, name in MESSAGE_KEYS.items() if name not in names}
        self._keys |= {word: name for word, name in own.items() if name in MESSAGE_KEYS}
        self._roles = ROLES | {word: name for word, name in own.items() if name in ROLES}

    def read(self, value: Any, what: str) -> list[Message]:
        if isinstance(value, str) and is_transcript(value):
            return read_transcript(value)
        turns = as_structure(value, what)
        if isinstance(turns, dict):
            turns = _transposed(turns) or [turns]
        if not isinstance(turns, list):
            raise BadRowError(f"{what} should be a list of turns, but is {'empty' if turns is None else quoted(turns)}")
        if turns and not isinstance(turns[0], dict):
            turns = self._with_roles(turns)
        messages: list[Message] = []
        for number, turn in enumerate(turns, 1):
            is_plain = type(turn) is dict and len(turn) == 2 and type(turn.get("content")) is str
            if is_plain and turn.get("role") in ("user", "assistant", "system"):
                messages.append(turn)  # Most turns of most data need nothing done.
            else:
                messages += self._turn(turn, f"turn {number} of {what}")
        return messages

    def _with_roles(self, turns: list[Any]) -> list[Any]:
        """Turns written as [role, content], or as bare texts that alternate from the user."""
        if all(isinstance(turn, str) for turn in turns) and not all(turn.startswith("{") for turn in turns):
            return [{"user" if number % 2 else "assistant": turn} for number, turn in enumerate(turns, 1)]
        pairs = [turn for turn in turns if isinstance(turn, list) and len(turn) == 2 and isinstance(turn[0], str)]
        named = sum(len(role) < 40 and plain_name(role) in self._roles for role, _ in pairs)
        if len(pairs) < len(turns) or named <= len(turns) / 2:
            return turns
        keys = {"role": "role", "content": "content"} | {name: key for key, name in self._keys.items()}
        return [{keys["role"]: role, keys["content"]: content} for role, content in pairs]

    def _turn(self, turn: Any, what: str) -> list[Message]:
        if isinstance(turn, str) and turn.startswith("{"):
            turn = as_structure(turn, what)
        if isinstance(turn, list) and len(turn) == 2:
            turn = {"prompt": turn[0], "completion": turn[1]}
        if not isinstance(turn, dict):
            raise BadRowError(f"{what} should be an object with a role and content, but is {quoted(turn)}")
        parts: dict[str, Any] = {}
        for key, item in turn.items():
            if (name := self._keys.get(plain_name(key))) and parts.get(name) is None:
                parts[name] = item
        if "role" not in parts:
            return _exchange(turn, what)
        role = self._roles.get(plain_name(as_text(parts["role"], f"the role in {what}")))
        if role is None:
            advice = "Fix the row, pass --skip-bad-rows, or name the roles: --columns user=ROLE assistant=ROLE."
            raise BadRowError(f"{what} has the unknown role {quoted(parts['role'])}", advice)
        if role == "tool_call":
            role = "assistant"
            parts |= {"tool_calls": parts.get("content"), "content": ""}
        if not parts.keys() & {"content", "tool_calls", "reasoning"}:
            raise BadRowError(f"{what} has no content, only {listed(turn)}")
        return _message(role, parts, what)


def _transposed(turns: dict[str, Any]) -> list[dict[str, Any]] | None:
    """Turns from one list for each key, as `datasets` stores a sequence of them, or None."""
    if not all(isinstance(item, list) for item in turns.values()) or len(set(map(len, turns.values()))) != 1:
        return None
    return [dict(zip(turns, items, strict=True)) for items in zip(*turns.values(), strict=True)]


def _exchange(turn: dict[str, Any], what: str) -> list[Message]:
    """A turn that names its speakers by key, as in {"human": ..., "assistant": ...}."""
    roles = {"system": "system", "prompt": "user", "context": "user", "completion": "assistant"}
    speakers = [roles.get(FIELDS.get(plain_name(key), "")) for key in turn]
    if not turn or None in speakers or len(set(speakers)) < len(speakers):
        advice = "Fix the row, pass --skip-bad-rows, or name its keys: --columns role=KEY content=KEY."
        raise BadRowError(f"{what} has no role, only {listed(turn) or 'an empty object'}", advice)
    spoken = dict(zip(speakers, turn.values(), strict=True))
    order = [role for role in ("system", "user", "assistant") if spoken.get(role) is not None]
    return [{"role": role, "content": as_text(spoken[role], what)} for role in order]


def _message(role: str, parts: dict[str, Any], what: str) -> list[Message]:
    content = parts.get("content")
    reasoning = as_text(parts.get("reasoning"), f"the reasoning in {what}")
    calls = as_structure(parts.get("tool_calls"), f"the tool call in {what}") or []
    calls = list(calls) if isinstance(calls, list) else [calls]
    results: list[Message] = []
    if role == "tool" and isinstance(content, dict | list) and not _are_text_parts(content):
        content = json.dumps(content, ensure_ascii=False, default=str)
    elif isinstance(content, dict | list):
        content, thoughts, more_calls, results = _parts(content if isinstance(content, list) else [content], what)
        reasoning += thoughts
        calls += more_calls

    message: Message = {"role": role, "content": as_text(content, f"the content of {what}")}
    if calls and role != "assistant":
        raise BadRowError(f"{what} holds a tool call, which only the assistant can make")
    if calls:
        message["tool_calls"] = [_call(call, what) for call in calls]
    if reasoning and role == "assistant":
        message["reasoning_content"] = reasoning
    message |= {key: as_text(parts[key], f"the {key} in {what}") for key in ("name", "tool_call_id") if parts.get(key)}
    if parts.get("weight") not in (None, ""):
        message["weight"] = _weight(parts["weight"], what)
    return results if results and not message["content"] else [*results, message]


def _are_text_parts(content: Any) -> bool:
    is_filled_list = isinstance(content, list) and bool(content)
    return is_filled_list and all(isinstance(part, dict) and part.get("type") == "text" for part in content)


def _parts(parts: list[Any], what: str) -> tuple[str, str, list[Any], list[Message]]:
    """Sort content parts into text, reasoning, tool calls and tool results."""
    text = reasoning = ""
    calls, results = [], []
    for part in parts:
        part = {plain_name(key): item for key, item in part.items()} if isinstance(part, dict) else {"text": part}
        kind = plain_name(as_text(part.get("type"), f"a part's type in {what}") or "text")
        body = next((part[key] for key in (kind, "text", "value", "content") if part.get(key) is not None), None)
        if kind in ("text", "input_text", "output_text") and body is not None:
            text += as_text(body, f"a part of {what}")
        elif kind in ("reasoning", "thinking"):
            reasoning += as_text(body, f"a reasoning part of {what}")
        elif kind in ("tool_call", "tool_use"):
            calls.append(part if body is None else body)
        elif kind == "tool_result":
            results += _message("tool", {"content": body, "tool_call_id": part.get("tool_use_id")}, what)
        else:
            found = quoted(kind) if kind != "text" else listed(part)
            raise BadRowError(f"{what} has a part that is not text ({found}), and only text can be trained on")
    return text, reasoning, calls, results


def _call(call: Any, what: str) -> dict[str, Any]:
    call = as_structure(call, f"the tool call in {what}")
    function = call.get("function", call) if isinstance(call, dict) else None
    if not isinstance(function, dict) or not isinstance(function.get("name"), str):
        raise BadRowError(f"a tool call in {what} names no function")
    given = next((function[key] for key in ("arguments", "parameters", "input", "args") if key in function), None)
    arguments = as_structure(given, f'"arguments" in {what}')
    if not isinstance(arguments, dict | None):
        raise BadRowError(f"the arguments of the call in {what} are not an object")
    known = {"id": str(call["id"])} if call.get("id") else {}
    return {**known, "type": "function", "function": {"name": function["name"], "arguments": arguments or {}}}


def _weight(value: Any, what: str) -> float:
    try:
        weight = float({"true": 1, "false": 0}.get(value.lower(), value) if isinstance(value, str) else value)
    except (TypeError, ValueError, OverflowError):
        weight = math.nan
    if not (weight == 0 or 1e-30 < weight < 1e30):
        raise BadRowError(f"the weight of {what} is {quoted(value)}, not a number from 0 up")
    return weight
