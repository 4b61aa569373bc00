"""Tool definitions and tool calls in each vendor's spelling, normalised to OpenAI's, which chat templates read."""

from typing import Any

from instep.data.schema.accounting import Entry, KeyAccount
from instep.data.schema.aliases import plain_name
from instep.data.schema.cells import as_structure
from instep.data.schema.records import BadRowError

_WHAT = "the list of tools"
_GROUPS = ("tools", "function_declarations", "tool_spec")
"""The keys under which Bedrock and Gemini hold definitions."""
_SETTINGS = {"tool_choice", "function_calling_config", "cache_point", "cache_control"}
"""They steer an API, and no model sees them."""
_PARAMETERS = ("input_schema", "parameters_json_schema")
_GEMINI_TYPES = ("OBJECT", "ARRAY", "STRING", "INTEGER", "NUMBER", "BOOLEAN", "NULL")


def read_tools(value: Any, account: KeyAccount) -> list[dict[str, Any]]:
    """A column's definitions. All that one holds goes to the chat template, but for an API's own settings."""
    given = as_structure(value, _WHAT) or []
    tools = []
    for tool in given if isinstance(given, list) else [given]:
        tool = as_structure(tool, "a tool")
        if not isinstance(tool, dict):
            raise BadRowError("each tool should be an object with a name and parameters")
        names = set(map(plain_name, tool))
        if "function" in tool or "name" in tool or names.isdisjoint({*_GROUPS, *_SETTINGS}):
            tools.append(_definition(tool, account))
            continue
        entry = account.open(tool, "the tools", _WHAT)
        for key, group in entry.take_each(_GROUPS):
            inner = read_tools(group, account)
            tools += _with_json_types(inner) if plain_name(key) == "function_declarations" else inner
    return tools


def _definition(tool: dict[str, Any], account: KeyAccount) -> dict[str, Any]:
    account.open({key: item for key, item in tool.items() if plain_name(key) in _SETTINGS}, "a tool", _WHAT)
    tool = {key: item for key, item in tool.items() if plain_name(key) not in _SETTINGS}
    if "function" in tool or "name" not in tool:
        return tool
    function = {}
    for key, item in tool.items():
        if plain_name(key) in _PARAMETERS and not tool.get("parameters"):
            is_wrapped = isinstance(item, dict) and item.keys() == {"json"}
            function["parameters"] = as_structure(item["json"], "a tool's schema") if is_wrapped else item
        elif key != "type":
            function.setdefault(key, item)
        elif item not in ("function", "custom"):
            account.leave(key, item, "a tool", _WHAT)
    return {"type": "function", "function": function}


def _with_json_types(value: Any) -> Any:
    """Gemini writes a schema's types in capitals."""
    if isinstance(value, list):
        return [_with_json_types(item) for item in value]
    if not isinstance(value, dict):
        return value
    return {
        key: item.lower() if key == "type" and item in _GEMINI_TYPES else _with_json_types(item)
        for key, item in value.items()
    }


def read_calls(value: Any, turn: Entry) -> list[dict[str, Any]]:
    """One call or a list of them, as objects or as JSON."""
    what = f"the tool call in {turn.what}"
    given = as_structure(value, what) or []
    calls = [as_structure(call, what) for call in (given if isinstance(given, list) else [given])]
    return [read_call(turn.open(call if isinstance(call, dict) else {}, "a tool call")) for call in calls]


def read_call(call: Entry) -> dict[str, Any]:
    call.holder = "a tool call"
    call.take_each(("type", "index"))  # The message says both by where it puts the call.
    identifier = call.take("call_id", "tool_use_id", "tool_call_id", "id")
    function = call.open(call.take("function"), call.holder) if isinstance(call.peek("function"), dict) else call
    name = function.take("name", "tool_name")
    if not isinstance(name, str):
        raise BadRowError(f"a tool call in {call.what} names no function")
    given = function.take("arguments", "parameters", "input", "args", "params")
    arguments = as_structure(given, f'"arguments" in {call.what}')
    if not isinstance(arguments, dict | None):
        raise BadRowError(f"the arguments of the call in {call.what} are not an object")
    known = {"id": str(identifier)} if identifier else {}
    return {**known, "type": "function", "function": {"name": name, "arguments": arguments or {}}}


def split_calls(text: str) -> tuple[str, list[str]]:
    """What the assistant says, and the JSON of its calls, from a turn in which LLaMA-Factory has both."""
    if text.lstrip().startswith(("{", "[")):
        return "", [text]
    thought, closing, rest = text.partition("</think>") if "</think>" in text else ("", "", text)
    before, *blocks = rest.split("<tool_call>")
    if not blocks:
        return thought + closing, [rest]
    pieces = [block.partition("</tool_call>") for block in blocks]
    said = thought + closing + before + "".join(after for _, _, after in pieces)
    return said.rstrip(), [call for call, _, _ in pieces]
