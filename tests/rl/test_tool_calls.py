import json

import pytest

from instep.data.prompts import read_prompts
from instep.rl.rewards.tool_calls import before_last_calls, expected_calls, same_calls
from tests.tiny import write_rows


def call(name, **arguments):
    return {"type": "function", "function": {"name": name, "arguments": arguments}}


def prompt_of(row, folder):
    [prompt] = before_last_calls(read_prompts([write_rows(folder / "rows.jsonl", [row])]))
    return prompt


USER = {"role": "user", "content": "Go"}
CALLS = [call("f", a=1, b=["x"]), call("g", on=True)]
TURN = {"role": "assistant", "tool_calls": CALLS}
PLAIN = [one["function"] for one in CALLS]
AS_OPENAI_SENDS = [{"function": {**one, "arguments": json.dumps(one["arguments"])}} for one in PLAIN]
ROWS = {
    "the last reply": {"messages": [USER, TURN]},
    "an earlier reply": {"messages": [USER, TURN, {"role": "tool", "content": "1"}, {"role": "gpt", "content": "One"}]},
    "a completion": {"prompt": [USER], "completion": [TURN]},
    "a chosen side": {"prompt": [USER], "chosen": [TURN], "rejected": [{"role": "assistant", "content": "No"}]},
    "a column": {"prompt": "Go", "tool_calls": AS_OPENAI_SENDS},
    "xLAM": {"query": "Go", "answers": json.dumps(PLAIN)},
    "BFCL": {
        "question": [[USER]],
        "ground_truth": [{"f": {"a": [0, 1], "b": [["x"]], "c": [""]}}, {"g": {"on": [True]}}],
    },
}


@pytest.mark.parametrize("row", ROWS.values(), ids=ROWS)
def test_only_the_rows_own_calls_are_right(row, tmp_path):
    prompt = prompt_of(row, tmp_path)
    assert prompt.messages == [USER]
    expected, (f, g) = expected_calls(prompt), CALLS
    for right in (CALLS, [g, call("f", b=["x"], a=1.0)]):
        assert same_calls(right, expected) == 1
    for wrong in (
        *([], [f], [f, f], [f, g, g], [f, call("h", on=True)], [f, call("g", on=1)], [f, call("g")]),
        *([call("f", a="1", b=["x"]), g], [call("f", a=1, b=["x", "x"]), g], [call("f", a=1, b=["x"], d=0), g]),
    ):
        assert same_calls(wrong, expected) == 0, wrong


def test_calls_are_paired_off_where_the_first_match_would_strand_one(tmp_path):
    expected = expected_calls(
        prompt_of({"prompt": "Go", "answer": [{"f": {"a": [1, 2]}}, {"f": {"a": [1]}}]}, tmp_path)
    )
    assert same_calls([call("f", a=1), call("f", a=2)], expected) == 1
    assert same_calls([call("f", a=2), call("f", a=2)], expected) == 0


def test_a_reply_in_words_expects_no_call_and_a_bare_prompt_nothing(tmp_path):
    assert expected_calls(prompt_of({"prompt": "Go", "completion": '{"any": "JSON"}'}, tmp_path)) == []
    assert expected_calls(prompt_of({"prompt": "Go"}, tmp_path)) is None
    assert expected_calls(prompt_of({"messages": [USER, TURN], "label": False}, tmp_path)) is None
