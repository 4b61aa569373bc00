import json
import re

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from instep.data.schema.columns import ColumnMap
from instep.data.schema.records import BadRowError
from instep.errors import InputError
from tests.data import templates as t
from tests.data.kit import assistant, system, user
from tests.data.schema.kit import read

EXCHANGE = [user("Q"), assistant("A")]
HISTORY = [user("Hi"), assistant("Hello")]


@pytest.mark.parametrize(
    "row",
    [
        {"messages": EXCHANGE},
        EXCHANGE,
        {"Messages": [{"Role": "USER", "Content": "Q"}, {"Role": "Assistant", "Content": "A"}]},
        {"messages": json.dumps(EXCHANGE)},
        {"messages": repr(EXCHANGE)},
        {"messages": f"[{user('Q')}\n {assistant('A')}]"},
        {"messages": f"[{json.dumps(user('Q'))!r} {json.dumps(assistant('A'))!r}]"},
        {"messages": [json.dumps(turn) for turn in EXCHANGE]},
        {"messages": {"role": ["user", "assistant"], "content": ["Q", "A"]}},
        {"messages": [user([{"type": "text", "text": "Q"}]), assistant([{"type": "text", "value": "A"}])]},
        {"messages": [user("Q"), assistant("A", tool_calls=None, name=None)], "tools": None},
        {"contents": [{"role": "user", "parts": [{"text": "Q"}]}, {"role": "model", "parts": [{"text": "A"}]}]},
        {"id": 1, "conversations": [{"from": "human", "value": "Q"}, {"from": "gpt", "value": "A"}]},
        {"conversation": [{"human": "Q", "assistant": "A"}]},
        {"messages": [["user", "Q"], ["assistant", "A"]]},
        {"messages": "[('human', 'Q'), ('ai', 'A')]"},
        {"messages": [["Q", "A"]]},
        {"conversations": ["Q", "A"]},
        {"conversations": [{"from": "human", "value": "Q"}, {"from": "bing", "value": "A"}]},
        {"messages": "[{'role': 'user', 'content': array([{'text': 'Q'}], dtype=object), 'name': nan} {'reply': 'A'}]"},
        {"messages": EXCHANGE, "response": "A"},
        {"messages": EXCHANGE, "response": None},
        {"messages": [user("Q")], "response": "A"},
        {"prompt": "Q", "completion": json.dumps(EXCHANGE, indent=2)},
        {"question": "Q", "answers": {"text": ["A", "An A"], "answer_start": [3, 0]}},
        {"question": "Q", "answers": [{"answer_start": 3, "text": "A"}]},
        {"question": "Q", "answers": "{'text': array(['A'], dtype=object), 'answer_start': array([3], dtype=int32)}"},
        {"instruction": "Q", "input": float("nan"), "output": "A"},
        {"prompt": "Q", "prompt_id": 1, "messages": EXCHANGE},
        {"instruction": "Q", "input": "", "output": "A", "text": "### Q ### A"},
        {"Instruction": "Q", "Context": None, "RESPONSE": "A", "category": "qa"},
        {"input": "Q", "output": "A"},
        {"inputText": "Q", "Output Text": "A"},
        {"question": "Q", "answer": "A"},
        {"prompt": [user("Q")], "completion": [assistant("A")]},
        {"prompt": "Q", "completion": "A", "messages": None, "response": ""},
        {"text": "\n\nHuman: Q\n\nAssistant: A"},
        {"prompt": "\n\nHuman: Q\n\nAssistant:", "completion": "A"},
    ],
    ids=json.dumps,
)
def test_spellings_of_one_exchange(row):
    assert read(row).main.messages == EXCHANGE


def test_context_system_and_history():
    assert read({"instruction": "Q", "input": "C", "output": "A"}).main.messages[0] == user("Q\n\nC")
    assert read({"Body": "C", "Question": "Q", "Answer": 3}).main.messages == [user("C\n\nQ"), assistant("3")]
    row = {"system": "S", "history": [["Hi", "Hello"]], "instruction": "Q", "output": "A"}
    assert read(row).main.messages == [system("S"), *HISTORY, *EXCHANGE]


@pytest.mark.parametrize(
    "given", [[{"type": "text", "text": "S"}], [{"text": "S"}], {"role": "system", "parts": [{"text": "S"}]}]
)
def test_a_system_prompt_in_parts(given):
    assert read({"systemInstruction": given, "messages": EXCHANGE}).main.messages == [system("S"), *EXCHANGE]


def test_a_system_column_beside_a_system_turn_is_used_or_counted(run):
    done = run([{"system": "COLUMN", "messages": [system(own), *EXCHANGE]} for own in ("", "COLUMN", "TURN")])
    assert [done.texts(row)[0].count("COLUMN") for row in range(3)] == [1, 1, 0] and "TURN" in done.texts(2)[0]
    assert "Left out the system column in 1 row" in done.notices


def test_a_final_answer_beside_a_whole_conversation_is_no_second_reply():
    row = {"messages": EXCHANGE, "answer": "42"}
    with pytest.raises(BadRowError, match=r'"answer" holds another.*--columns messages=messages'):
        read(row)
    assert read(row, messages="messages").main.messages == EXCHANGE


def test_a_question_with_no_answer_has_an_empty_reply():
    row = {"question": "Q", "answers": {"text": [], "answer_start": []}}
    assert read(row).main == read(row, completion="answers.text.0").main
    assert read(row).main.messages == [user("Q"), assistant("")]


def test_a_loss_mask_is_a_weight():
    assert read({"messages": [user("Q"), assistant("A", loss_mask=0)]}).main.messages[1] == assistant("A", weight=0)


def test_a_completion_of_several_turns_continues_its_prompt_unless_it_repeats_it():
    assert read({"prompt": HISTORY, "completion": EXCHANGE}).main.messages == HISTORY + EXCHANGE
    assert read({"prompt": HISTORY, "completion": HISTORY + EXCHANGE}).main.messages == HISTORY + EXCHANGE
    assert read({"prompt": [system("S"), user("Q")], "completion": EXCHANGE}).main.messages == [system("S"), *EXCHANGE]


def test_a_reply_that_looks_like_data_stays_text():
    for reply in (json.dumps(HISTORY), '[{"name": "x"}]', "Human: a\n\nAssistant: b", '{"role": "user"}'):
        assert read({"prompt": "Q", "completion": reply}).main.messages[1] == assistant(reply)


def test_separate_accents_are_joined_and_counted(run):
    done = run([{"prompt": "cafe\u0301", "completion": "\u00e9 or e\u0301"}])
    assert "caf\u00e9\n" in done.texts()[0] and done.trained() == [["\u00e9 or e\u0301</s>"]]
    assert "Joined separate accents" in done.notices


CALL = {"name": "look", "arguments": {"city": "Oslo"}}


@pytest.mark.parametrize(
    "row",
    [
        {"prompt": "Q", "chosen": "A", "rejected": "B"},
        {"Question": "Q", "Chosen": "A", "Rejected": "B", "system": ""},
        {"instruction": "Q", "input": "", "output": "other", "chosen": "A", "rejected": "B"},
        {"prompt": [user("Q")], "chosen": [assistant("A")], "rejected": [assistant("B")]},
        {"chosen": EXCHANGE, "rejected": [user("Q"), assistant("B")]},
        {"prompt": "Q", "chosen": EXCHANGE, "rejected": [user("Q"), assistant("B")], "messages": EXCHANGE},
        {"conversations": [user("Q")], "chosen": {"from": "gpt", "value": "A"}, "rejected": assistant("B")},
        {"conversations": repr([user("Q")]), "chosen": repr(assistant("A")), "rejected": json.dumps(assistant("B"))},
        {"chosen": json.dumps(EXCHANGE, indent=2), "rejected": f" {[user('Q'), assistant('B')]}"},
        {"messages": EXCHANGE, "rejected_response": "B"},
        {"query": "Q", "response": "A", "rejected_response": "B"},
        {"chosen": "\n\nHuman: Q\n\nAssistant: A", "rejected": "\n\nHuman: Q\n\nAssistant: B"},
        {
            "input": {"messages": [user("Q")]},
            "preferred_output": [assistant("A")],
            "non_preferred_output": [assistant("B")],
        },
    ],
    ids=json.dumps,
)
def test_spellings_of_a_pair(row):
    example = read(row)
    assert (example.main.messages, example.rejected.messages) == (EXCHANGE, [user("Q"), assistant("B")])


def test_a_pair_trains_from_where_its_sides_part(run):
    row = {"chosen": [*HISTORY, user("Q"), assistant("A")], "rejected": [*HISTORY, user("Q"), assistant("B")]}
    texts = {"chosen": "the cat said Hello", "rejected": "the cat said one"}
    done = run([row, texts], t.GEMMA, kind="pairs")
    assert done.trained(0) == [["A<end_of_turn>"], ["B<end_of_turn>"]]
    assert done.trained(1) == [[" Hello</s>"], [" one</s>"]]
    assert "Trained only the chosen side of 1 row" in run([row], t.GEMMA).notices


@pytest.mark.parametrize(
    ("row", "reason"),
    [
        ({"prompt": "Q", "chosen": "A", "rejected": "A"}, "whose two sides are identical"),
        ({"prompt": "Q", "chosen": " ", "rejected": "A"}, "with an empty reply"),
        ({"prompt": "Q", "chosen": "A" * 99, "rejected": "A" * 99 + "B"}, "whose two sides come to the same tokens"),
        ({"chosen": EXCHANGE, "rejected": HISTORY}, "whose two sides answer different prompts"),
        ({"prompt": [assistant("Hi"), user("Q")], "chosen": "A", "rejected": "B"}, "whose turns don't alternate"),
    ],
)
def test_pairs_that_teach_nothing_are_skipped_and_counted(run, row, reason):
    done = run([{"prompt": "Q", "chosen": "A", "rejected": "B"}, row], t.GEMMA, kind="pairs", max_length=50)
    assert len(done.rows) == 1 and f"Skipped 1 row {reason}" in done.notices


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ({"prompt": "Q", "chosen": "A"}, 'line 1: has "chosen" but no "rejected"'),
        ({"prompt": "Q", "chosen": None, "rejected": "B"}, 'line 1: has "rejected" but no "chosen"'),
        ({"prompt": "Q", "completion": "A"}, 'preference training needs pairs. Give rows with "chosen" and "rejected"'),
    ],
)
def test_rows_that_are_no_pairs_are_refused(run, row, message):
    with pytest.raises(InputError, match=message):
        run([row], kind="pairs")


def test_an_empty_rejected_reply_is_used_and_counted(run):
    done = run([{"prompt": "Q", "chosen": "A", "rejected": ""}], t.PHI, kind="pairs")
    assert done.trained(0) == [["A<|end|>"], ["<|end|>"]] and "Used an empty rejected reply" in done.notices


def test_prompts_end_where_the_assistant_begins_and_never_hold_the_answer(run):
    done = run([{"prompt": "Q"}, {"question": "Q", "answer": "A"}], t.PHI, kind="prompts")
    assert done.texts(0) == done.texts(1) == ["<|user|>Q<|end|><|assistant|>"]
    with pytest.raises(InputError, match=r'line 1: has a prompt, "prompt", but no reply'):
        run([{"prompt": "Q"}])


@pytest.mark.parametrize(
    ("row", "columns"),
    [
        ({"Frage": "Q", "Antwort": "A"}, {"prompt": "frage", "completion": "Antwort"}),
        ({"Frage": "Q", "Antwort": "A"}, {"question": "Frage, answer=Antwort"}),
        ({"a": {"b": "Q"}, "c": [{"d": "A"}]}, {"prompt": "a.b", "completion": "c[0].d"}),
        ({"a.b": "Q", "c": '{"d": ["x", "A"]}'}, {"prompt": "a.b", "completion": "c.d.-1"}),
        ({"prompt": "Q", "answer": "A", "solution": "no"}, {"completion": "answer"}),
        ({"prompt": "Q", "context": "no", "answer": "A"}, {"context": ""}),
        ({"prompt": "Q", "chosen": "no", "rejected": "A"}, {"completion": "rejected"}),
        (["A", "Q"], {"prompt": "2", "completion": "1"}),
        (
            {"log": [{"who": "Patient", "said": "Q"}, {"who": "Doctor", "said": "A"}]},
            {"messages": "log", "role": "who", "content": "said", "user": "patient", "assistant": "doctor"},
        ),
    ],
)
def test_columns_map_anything_else(row, columns):
    assert read(row, **columns).main.messages == EXCHANGE


def test_columns_join_and_unread_ones_are_reported(run):
    done = run([{"a": "one", "b": "two", "c": "A", "d": 1}], columns={"prompt": ["a", "b"], "completion": "c"})
    assert "one\n\ntwo" in done.texts()[0] and 'did not read "d"' in done.notices
    with pytest.raises(InputError, match=r"Did you mean prompt=Frage\?"):
        ColumnMap.parse({"Frage": "prompt"})


@pytest.mark.parametrize(
    "row",
    [
        {"Frage": "Q", "Antwort": "A"},
        {"prompt": "Q", "response": "A", "output": "B"},
        {"instruction": "Q", "question": "R", "answer": "A"},
        {"messages": EXCHANGE, "prompt": "R", "completion": "B"},
        {"text": "Q", "answer": "A"},
        {"text": "A", "prompt": "Q"},
    ],
)
def test_an_ambiguous_row_lists_its_columns_and_the_flag(row):
    with pytest.raises(BadRowError, match="--columns") as raised:
        read(row)
    assert all(f'"{column}"' in str(raised.value) for column in row)


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ("just text", "should be an object"),
        ({"messages": "oops"}, "should hold JSON"),
        ({"prompt": "Q", "chosen": repr(EXCHANGE)[:-4], "rejected": "B"}, '"chosen" should hold JSON'),
        ({"messages": [["user", "Q"], ["narrator", "N"], ["assistant", "A"]]}, 'unknown role "narrator"'),
        ({"messages": 3}, "should be a list of turns"),
        ({"messages": [user("Q"), "A"]}, "turn 2 .* should be an object"),
        ({"messages": [{"content": "Q"}]}, "turn 1 .* has no role"),
        ({"messages": [user("Q"), {"role": "assistant"}]}, "turn 2 .* has no content"),
        ({"messages": [{"role": "narrator", "content": "Q"}]}, 'unknown role "narrator"'),
        ({"messages": [user([{"type": "image_url", "image_url": "x"}])]}, "part that is not text"),
        ({"messages": [user("Q"), assistant("A", weight=-1)]}, "weight of turn 2"),
        ({"messages": [user("Q"), assistant("", tool_calls=[{"name": "f", "arguments": "{"}])]}, "should hold JSON"),
        ({"prompt": "Q", "completion": {"a": 1}}, '"completion" is an object, where text belongs'),
        ({"prompt": "Q", "completion": "half \ud83d"}, "surrogate"),
    ],
)
def test_a_malformed_row_stops_the_run_unless_skipped(run, row, message):
    rows = [EXCHANGE, row, EXCHANGE]
    with pytest.raises(InputError, match=rf"\.jsonl, line 2: .*{message}.*--skip-bad-rows"):
        run(rows)
    done = run(rows, skip_bad_rows=True)
    assert len(done.rows) == 2 and "Skipped 1 row as malformed" in done.notices


@pytest.mark.parametrize(
    ("row", "reason"),
    [
        ({"prompt": "Q", "completion": " \n"}, "with an empty reply"),
        ({"prompt": "Q", "completion": None}, "with an empty reply"),
        ({"prompt": "", "completion": "A"}, "with a reply to an empty prompt"),
        ({"system": "S", "prompt": "", "completion": "A"}, "with a reply to an empty prompt"),
        ({"messages": []}, "with no assistant turn"),
        ([user("Q")], "with no assistant turn"),
        ([user("Q"), assistant("A", weight=0)], "whose replies have a weight of 0"),
        ({"text": ""}, "with no text"),
    ],
)
def test_a_row_with_nothing_to_learn_is_skipped_and_counted(run, row, reason):
    done = run([EXCHANGE, row])
    assert len(done.rows) == 1 and f"Skipped 1 row {reason} (" in done.notices and "line 2" in done.notices
    with pytest.raises(InputError, match=f"Nothing to train on .*{reason}"):
        run([row])


WORDS = "messages prompt completion input chosen rejected text system tools history role content from value user"
WORDS += " assistant tool tool_calls function name arguments type weight id chat_template_kwargs tool_result"
WORDS += " train_detail tool_responses tool_call reasoning thinking functionCall toolResult json parts toolSpec mask"
NAMES = st.sampled_from(WORDS.split())
ANYTHING = st.recursive(
    st.sampled_from([None, True, 0, 1.5, "", "[{", "</s>", "\n\nHuman: a\n\nAssistant:", [], {}]) | NAMES,
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(NAMES, inner, max_size=3),
    max_leaves=5,
)
CALLING = assistant("", tool_calls=[{"id": "c", "function": CALL}])
SOUND_ROWS = [
    {"messages": [user([{"type": "text", "text": "Q"}]), CALLING, {"role": "tool", "content": "R"}], "tools": [CALL]},
    {"prompt": [user("Q")], "chosen": [assistant("A")], "rejected": "B", "system": "S"},
    {"instruction": "Q", "input": "C", "output": "A", "history": [["a", "b"]], "chat_template_kwargs": {"a": 1}},
]


@st.composite
def damaged_rows(draw):
    """A sound row in which one value, at any depth, is replaced or added."""
    row = holder = json.loads(json.dumps(draw(st.sampled_from(SOUND_ROWS))))
    while True:
        key = draw(st.sampled_from(list(holder) if isinstance(holder, dict) else range(len(holder))))
        if not isinstance(holder[key], dict | list) or draw(st.integers(0, 3)) == 0:
            holder[draw(st.just(key) | NAMES) if isinstance(holder, dict) else key] = draw(ANYTHING)
            return row
        holder = holder[key]


@settings(max_examples=20)
@given(rows=st.lists(damaged_rows(), min_size=15, max_size=15), kind=st.sampled_from(["sft", "pairs", "prompts"]))
def test_every_damaged_row_is_used_or_counted(run, rows, kind):
    done = run([*rows, SOUND_ROWS[1]], t.MISTRAL, kind=kind, skip_bad_rows=True)
    assert len(done.rows) + sum(map(int, re.findall(r"^Skipped (\d+)", done.notices, re.MULTILINE))) == 16
