"""One episode with a tool in each vendor's form, and the messages that it is read as."""

import json

from tests.data.kit import assistant, system, user
from tests.data.schema.kit import text

ARGUMENTS, RESULT = {"city": "Oslo"}, {"sun": 1}
FUNCTION = {"name": "look", "arguments": ARGUMENTS}
CALL = {"type": "function", "function": FUNCTION}
SCHEMA = {"type": "object", "properties": {"city": {"type": "string"}}}
NAMED = {"name": "look", "description": "Look."}
TOOL = {"type": "function", "function": NAMED | {"parameters": SCHEMA}}
SPELLED, SPELLED_RESULT = json.dumps(FUNCTION), json.dumps(RESULT)


def tool(content=SPELLED_RESULT, **more):
    return {"role": "tool", "content": content, **more}


def episode(call, result):
    calling = assistant("Wait.", tool_calls=[call], reasoning_content="Why")
    return [system("S"), user("Q"), calling, result, assistant("A")]


BY_ID = episode({"id": "c1"} | CALL, tool(tool_call_id="c1"))
VENDORS = {
    "openai": (
        {
            "messages": [
                {"role": "developer", "content": "S"},
                user("Q"),
                assistant(
                    "Wait.",
                    reasoning="Why",
                    tool_calls=[{"id": "c1", "function": FUNCTION | {"arguments": json.dumps(ARGUMENTS)}}],
                ),
                tool(tool_call_id="c1"),
                assistant("A", refusal=None, annotations=[]),
            ],
            "tools": [TOOL],
        },
        BY_ID,
    ),
    "openai functions": (
        {
            "messages": [
                system("S"),
                user("Q"),
                assistant("Wait.", thinking="Why", function_call=FUNCTION),
                {"role": "function", "name": "look", "content": SPELLED_RESULT},
                assistant("A"),
            ],
            "functions": [TOOL["function"]],
        },
        episode(CALL, tool(name="look")),
    ),
    "openai responses": (
        {
            "instructions": "S",
            "input": [
                user([{"type": "input_text", "text": "Q"}]),
                {"type": "reasoning", "summary": [{"type": "summary_text", "text": "Why"}]},
                assistant("Wait."),
                {"type": "function_call", "call_id": "c1", "name": "look", "arguments": json.dumps(ARGUMENTS)},
                {"type": "function_call_output", "call_id": "c1", "output": SPELLED_RESULT},
            ],
            "output": [assistant([{"type": "output_text", "text": "A", "annotations": []}], type="message")],
            "tools": [{"type": "function", **TOOL["function"]}],
        },
        BY_ID,
    ),
    "anthropic": (
        {
            "system": [text("S")],
            "messages": [
                user("Q"),
                assistant(
                    [
                        {"type": "thinking", "thinking": "Why"},
                        text("Wait."),
                        {"type": "tool_use", "id": "c1", "name": "look", "input": ARGUMENTS},
                    ]
                ),
                user([{"type": "tool_result", "tool_use_id": "c1", "content": [text(SPELLED_RESULT)]}]),
                assistant("A"),
            ],
            "tools": [NAMED | {"input_schema": SCHEMA}],
        },
        BY_ID,
    ),
    "gemini": (
        {
            "systemInstruction": {"role": "system", "parts": [{"text": "S"}]},
            "contents": [
                {"role": "user", "parts": [{"text": "Q"}]},
                {
                    "role": "model",
                    "parts": [
                        {"text": "Why", "thought": True},
                        {"text": "Wait.", "thought": False},
                        {"functionCall": {"name": "look", "args": ARGUMENTS}},
                    ],
                },
                {"role": "function", "parts": [{"functionResponse": {"name": "look", "response": RESULT}}]},
                {"role": "model", "parts": [{"text": "A"}]},
            ],
            "tools": [
                {
                    "functionDeclarations": [
                        NAMED | {"parameters": {"type": "OBJECT", "properties": {"city": {"type": "STRING"}}}}
                    ]
                }
            ],
        },
        episode(CALL, tool(name="look", result=RESULT)),
    ),
    "bedrock": (
        {
            "system": [{"text": "S"}],
            "messages": [
                user([{"text": "Q"}]),
                assistant(
                    [
                        {"reasoningContent": {"reasoningText": {"text": "Why"}}},
                        {"text": "Wait."},
                        {"toolUse": {"toolUseId": "c1", "name": "look", "input": ARGUMENTS}},
                    ]
                ),
                user([{"toolResult": {"toolUseId": "c1", "content": [{"json": RESULT}], "status": "success"}}]),
                assistant([{"text": "A"}]),
            ],
            "toolConfig": {"tools": [{"toolSpec": NAMED | {"inputSchema": {"json": SCHEMA}}}]},
        },
        episode({"id": "c1"} | CALL, tool(tool_call_id="c1", result=RESULT)),
    ),
    "mistral": (
        {
            "messages": [
                system("S"),
                user("Q"),
                assistant(
                    [{"type": "thinking", "thinking": [text("W"), text("hy")], "closed": True}, text("Wait.")],
                    tool_calls=[{"id": "c1", "index": 0, "function": FUNCTION}],
                ),
                tool(tool_call_id="c1"),
                assistant("A"),
            ],
            "tools": [TOOL],
        },
        BY_ID,
    ),
    "ms-swift": (
        {
            "messages": [
                system("S"),
                user("Q"),
                assistant("Wait.", reasoning_content="Why"),
                {"role": "tool_call", "content": SPELLED},
                {"role": "tool_response", "content": SPELLED_RESULT},
                assistant("A"),
            ],
            "tools": json.dumps([json.dumps(TOOL)]),
        },
        episode(CALL, tool()),
    ),
    "llama-factory": (
        {
            "system": "S",
            "messages": [
                user([{"type": "text", "value": "Q"}]),
                assistant(
                    [
                        {"type": "reasoning", "value": "Why"},
                        {"type": "text", "value": "Wait."},
                        {"type": "tool_call", "value": SPELLED},
                    ]
                ),
                tool([{"type": "text", "value": SPELLED_RESULT}]),
                assistant("A"),
            ],
            "tools": json.dumps([TOOL["function"]]),
        },
        episode(CALL, tool()),
    ),
}
