import json

import pytest

from instep.data.schema.records import BadRowError
from tests.data import templates as t
from tests.data.kit import assistant, user
from tests.data.schema.kit import read, read_prompt, text, turns
from tests.data.schema.vendors import CALL, FUNCTION, RESULT, SPELLED, TOOL, VENDORS, tool


@pytest.mark.parametrize("vendor", VENDORS)
def test_each_vendors_episode_is_read_whole(vendor):
    row, messages = VENDORS[vendor]
    example = read(row)
    assert (example.main.messages, example.main.tools) == (messages, [TOOL])
    assert not example.unread and not example.schema.unread


def test_calls_written_as_turns_are_one_turn_with_one_end_token(run):
    call = {"role": "tool_call", "content": SPELLED}
    given = [user("Q"), assistant("Wait."), call, call, tool("1"), tool("2"), call, tool("3"), assistant("A")]
    joined = [user("Q"), assistant("Wait.", tool_calls=[CALL] * 2), *given[4:6], assistant("", tool_calls=[CALL])]
    assert turns(*given) == [*joined, *given[-2:]]
    [[first, *_]] = run([given], t.QWEN_2).trained()
    assert first.startswith("Wait.") and (first.count('"look"'), first.count("<|im_end|>")) == (2, 1)


@pytest.mark.parametrize(
    ("value", "said", "calls"),
    [
        (SPELLED, "", 1),
        (f"[{SPELLED}, {SPELLED}]", "", 2),
        (f"<think>\nWhy\n</think>\n\n{SPELLED}", "<think>\nWhy\n</think>", 1),
        (f"Wait.\n<tool_call>\n{SPELLED}\n</tool_call>\n<tool_call>{SPELLED}</tool_call>", "Wait.", 2),
    ],
)
def test_a_function_call_turn_may_think_or_speak_first(value, said, calls):
    assert turns({"from": "function_call", "value": value}) == [assistant(said, tool_calls=[CALL] * calls)]


def test_tool_responses_stand_between_a_turns_calls_and_its_text():
    calls = [{"id": "c1"} | CALL, {"id": "c2"} | CALL]
    responses = [{"name": "look", "response": RESULT}, {"name": "look", "response": "rain"}]
    turn = assistant("A", tool_calls=calls, tool_responses=responses, reasoning="Why", weight=2)
    expected = [
        assistant("", tool_calls=calls, reasoning_content="Why", weight=2),
        tool(name="look", tool_call_id="c1", result=RESULT),
        tool("rain", name="look", tool_call_id="c2", result="rain"),
        assistant("A", weight=2),
    ]
    assert turns(turn) == expected and turns(turn | {"content": None}) == expected[:3]


def test_a_result_inside_a_reply_divides_it():
    parts = [{"type": "tool_use", **FUNCTION}, {"type": "tool_result", "content": "rain"}, text("A")]
    assert turns(assistant(parts)) == [assistant("", tool_calls=[CALL]), tool("rain"), assistant("A")]


@pytest.mark.parametrize("result", [RESULT, [], [1, 2], [{"type": "file", "path": "a.txt"}], [{"text": "a", "n": 1}]])
def test_a_result_that_is_an_object_is_kept_beside_its_text(result):
    assert turns(tool(result)) == [tool(json.dumps(result), result=result)] == turns(tool(None, output=result))


def test_a_refusal_is_the_reply():
    assert turns(assistant(None, refusal="No.")) == [assistant("No.")]


@pytest.mark.parametrize(
    "row",
    [
        {"messages": [user("Q"), assistant("", tool_calls=[CALL | {"result": "rain"}])]},
        {"messages": [user("Q"), assistant("A", tool_outputs=["rain"])]},
        {"prompt": "Q", "completion": "A", "tool_calls": [CALL]},
    ],
)
def test_a_call_or_result_that_has_no_place_is_refused(row):
    with pytest.raises(BadRowError, match="--columns tool_use="):
        read(row)
    example = read(row, tool_use="")
    assert example.unread or example.schema.unread


def test_a_request_of_bfcl_has_its_tools_and_keeps_its_columns():
    row = {"question": [[user("Q")]], "function": [TOOL["function"]]}
    for example in (read_prompt(row), read_prompt(row, prompt="question.0", tools="function")):
        assert (example.main.messages, example.main.tools, example.columns) == ([user("Q")], [TOOL], row)
    assert read({"prompt": "Q", "completion": "A", "function": "def f(): ..."}).schema.unread == '"function"'
