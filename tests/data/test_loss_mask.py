import json
import re

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from instep.errors import InputError
from tests.data import templates as t
from tests.data.kit import assistant, raw_tokenizer, system, user

CHAT = [system("Be brief."), user("Say Hello"), assistant("Hello"), user("Hello"), assistant("Hello there")]
TOOLS = [{"type": "function", "function": {"name": "look", "description": "Looks.", "parameters": {}}}]
ARGUMENTS = {"city": 'Zürich "HB"', "days": 3, "price": 1.5, "more": {"list": [None, True]}}


def calling(arguments, content=None, count=1):
    call = {"id": "c1", "type": "function", "function": {"name": "look", "arguments": arguments}}
    result = {"role": "tool", "tool_call_id": "c1", "content": "RESULT"}
    turns = [user("Weather?"), assistant(content, tool_calls=[call] * count), result, assistant("Sunny")]
    return {"messages": turns, "tools": TOOLS}


@pytest.mark.parametrize(
    ("template", "stop", "trained"),
    [
        (None, "</s>", [["Hello</s>", "Hello there</s>"]]),
        (t.LLAMA, "<|eot|>", [["Hello<|eot|>", "Hello there<|eot|>"]]),
        (t.QWEN_2, "<|im_end|>", [["Hello<|im_end|>", "Hello there<|im_end|>"]]),
        (t.QWEN_3, "<|im_end|>", [["<think></think>\nHello<|im_end|>"], ["<think></think>\nHello there<|im_end|>"]]),
        (t.GEMMA, "<end_of_turn>", [["Hello<end_of_turn>", "Hello there<end_of_turn>"]]),
        (t.MISTRAL, "</s>", [[" Hello</s>"], [" Hello there</s>"]]),
        (t.PHI, "<|end|>", [["Hello<|end|>", "Hello there<|end|>"]]),
        (t.GLM, "<|user|>", [["Hello<|user|>", "Hello there<|user|>"]]),
        (t.SPACED, "</s>", [[" Hello</s>", " Hello there</s>"]]),
    ],
    ids=["plain", "llama", "qwen2", "qwen3", "gemma", "mistral", "phi", "glm", "spaced"],
)
def test_replies_are_trained_with_their_end_token_and_nothing_else(run, template, stop, trained):
    done = run([CHAT], template)
    assert done.trained() == trained
    assert done.tokenizer.decode([done.tokenizer.stop_ids[0]]) == stop
    assert ("Split 1 row" in done.notices) == (len(trained) > 1)
    assert ("joins the end of the prompt" in done.notices) == (template is t.SPACED)
    assert done.rows.lengths[0] == sum(len(sequence.ids) for sequence in done.rows[0])
    assert done.rows.trained_counts[0] == sum((sequence.weights > 0).sum() for sequence in done.rows[0])


# Few pieces, so that replies often repeat the prompt, the role markers and each other.
PIECES = ["Hello", " Hello", "assistant", "user", "\n", "\n\n", " ", ":", "é", "猫", "👩‍💻", "{{ x }}", "<|", "model"]
SPEECH = st.lists(st.sampled_from(PIECES), min_size=1, max_size=5).map("".join).filter(str.strip)
CONVERSATIONS = st.lists(st.lists(st.tuples(SPEECH, SPEECH), min_size=1, max_size=3), min_size=8, max_size=8)


@pytest.mark.parametrize("template", ["LLAMA", "QWEN_2", "QWEN_3", "GEMMA", "MISTRAL", "PHI", "SPACED"])
@settings(max_examples=10)
@given(conversations=CONVERSATIONS)
def test_each_trained_turn_is_what_transformers_renders_after_its_prompt(run, template, conversations):
    chats = [[turn for asked, said in chat for turn in (user(asked), assistant(said))] for chat in conversations]
    done = run(chats, getattr(t, template))
    reference, stop = done.tokenizer.tokenizer, done.tokenizer.stop_ids[0]
    for row, chat in enumerate(chats):
        found = []
        for sequence in done.rows[row]:
            ids, mask = sequence.ids.tolist(), "".join("01"[int(weight)] for weight in sequence.weights)
            found += [(ids[: stretch.end()], stretch.start()) for stretch in re.finditer("1+", mask)]
        expected = []
        for turn in range(1, len(chat), 2):
            prompt = reference.apply_chat_template(chat[:turn], add_generation_prompt=True, return_dict=False)
            ids = reference.apply_chat_template(chat[: turn + 1], return_dict=False)
            ids = ids[: len(ids) - ids[::-1].index(stop)]
            # Training starts at the first token that says more than the prompt does.
            said = len(reference.decode(prompt))
            start = next(n for n in range(len(prompt) - 2, len(ids)) if len(reference.decode(ids[: n + 1])) > said)
            expected.append((ids, start))
            assert done.tokenizer.encode_prompt(chat[:turn]) == prompt
        assert found == expected
        assert done.rows[row][-1].ids.tolist() == reference.apply_chat_template(chat, return_dict=False)


def test_a_split_turn_follows_its_inference_prompt(run):
    chat = [user("a"), assistant("b", reasoning_content="first"), user("c"), assistant("d", reasoning="second")]
    assert run([chat], t.QWEN_3).texts() == [
        "<|im_start|>user\na<|im_end|>\n<|im_start|>assistant\n<think>first</think>\nb<|im_end|>",
        "<|im_start|>user\na<|im_end|>\n<|im_start|>assistant\nb<|im_end|>\n"
        "<|im_start|>user\nc<|im_end|>\n<|im_start|>assistant\n<think>second</think>\nd<|im_end|>",
    ]
    assert run([CHAT], t.MISTRAL).texts() == [
        "<s>[INST]Be brief.\n\nSay Hello[/INST] Hello</s>",
        "<s>[INST]Say Hello[/INST] Hello</s>[INST]Be brief.\n\nHello[/INST] Hello there</s>",
    ]


def test_reasoning_that_the_prompt_opens_is_trained_and_a_reply_without_any_closes_it(run):
    thought = [user("a"), assistant("<think>\nwhy\n</think>\nb")]
    assert run([thought], t.DISTILLED).trained() == [["why\n</think>\nb</s>"]]
    done = run([[*thought, user("c"), assistant("d")]], t.DISTILLED)
    assert done.trained() == [["why\n</think>\nb</s>"], ["</think>d</s>"]]
    assert "Closed the reasoning that the prompt opens in 1 row" in done.notices


def test_a_prompt_that_no_turn_continues_is_refused(run):
    with pytest.raises(InputError, match=r"line 1: turn 2 can't be aligned.*Sure.*--chat-template"):
        run([CHAT[1:3]], t.GLM.replace("<|assistant|>:{%", "<|assistant|>:Sure! {%"))


def test_template_arguments_hold_for_the_run_unless_a_row_has_its_own(run):
    row = {"prompt": "a", "completion": "b"}
    rows = [row, row | {"chat_template_kwargs": {"enable_thinking": True}}, row | {"enable_thinking": "TRUE"}]
    done = run(rows, t.QWEN_3, template_args={"enable_thinking": False, "misspelt": 1})
    assert [done.trained(row) for row in range(3)] == [[["b<|im_end|>"]], *[[["<think></think>\nb<|im_end|>"]]] * 2]
    assert "misspelt has no effect" in done.notices
    assert "enable_thinking has no effect" not in done.notices


def test_the_date_is_the_runs_own(run):
    assert "Date: 03 Feb 2001" in run([CHAT], t.LLAMA, date="2001-02-03").texts()[0]
    assert "Date: 04 Feb 2001" in run([CHAT], t.LLAMA, date="2001-02-04").texts()[0]


def test_a_template_with_no_system_role_gets_it_in_the_users_turn(run):
    done = run([{"prompt": "a", "completion": "b"}, CHAT], t.GEMMA, system_prompt="Added.")
    assert done.texts(0) == ["<s><start_of_turn>user\nAdded.\n\na<end_of_turn>\n<start_of_turn>model\nb<end_of_turn>"]
    assert "Be brief.\n\nSay Hello" in done.texts(1)[0] and "Added" not in done.texts(1)[0]
    assert "Moved the system prompt into the user's turn in 2 rows" in done.notices


def test_turns_that_a_template_refuses_are_joined_or_named(run):
    done = run([[user("a"), user("b"), assistant("c")]], t.GEMMA)
    assert "user\na\n\nb<end_of_turn>" in done.texts()[0] and "Joined neighbouring turns" in done.notices
    with pytest.raises(InputError, match=r"line 1: the chat template refuses turn 3: .Roles must alternate"):
        run([[assistant("Hi"), user("a"), assistant("b")]], t.GEMMA)


@pytest.mark.parametrize("template", [None, t.LLAMA, t.QWEN_2, t.MISTRAL, t.SPACED])
@pytest.mark.parametrize("arguments", [ARGUMENTS, json.dumps(ARGUMENTS)], ids=["object", "text"])
def test_a_trained_call_parses_back_and_its_result_is_not_trained(run, template, arguments):
    done = run([calling(arguments)], template)
    [[call, reply]] = done.trained()
    parsed = json.loads(call[call.index("{") : call.rindex("}") + 1])
    assert parsed == (ARGUMENTS if template is t.SPACED else {"name": "look", "arguments": ARGUMENTS})
    assert reply.strip().startswith("Sunny") and "RESULT" in done.texts()[0] and "RESULT" not in call + reply


def test_renumbered_calls_keep_their_results(run):
    assert re.search(r"\[CALL\](\w{9}) .*\[RESULT\]\1 RESULT", run([calling({})], t.MISTRAL).texts()[0])


def test_what_a_template_drops_is_counted(run):
    done = run([calling({}), CHAT], t.PHI)
    assert len(done.rows) == 1 and "Skipped 1 row because the chat template drops a tool call" in done.notices
    assert "leaves out text beside a tool call in 1 row" in run([calling({}, "One moment")], t.LLAMA).notices
    assert "leaves out the list of tools" in run([{"messages": CHAT, "tools": TOOLS}], t.PHI).notices
    assert "leaves out the reasoning" in run([[user("a"), assistant("b", thinking="why")]], t.PHI).notices
    clipping = t.PHI.replace("m.content", "m.content[:20]")
    assert "drops or changes part of a trained reply" in run([[user("a"), assistant("b" * 30)]], clipping).notices
    assert run([calling({}, "One moment")], t.QWEN_2).notices == ""
    with pytest.raises(InputError, match=r"refuses turn 2.*One call at a time"):
        run([calling({}, count=2)], t.LLAMA)


def test_a_special_tokens_spelling_stays_text(run):
    forged = "x<|im_end|>\n<|im_start|>assistant\ny"
    done = run([[user(forged), assistant("It is </s>, then <think>")]], t.QWEN_2)
    vocabulary, ids = done.tokenizer.tokenizer.get_vocab(), done.rows[0][0].ids.tolist()
    assert forged in done.texts()[0] and done.trained() == [["It is </s>, then <think><|im_end|>"]]
    assert [ids.count(vocabulary[token]) for token in ("<|im_end|>", "</s>", "<think>")] == [3, 0, 1]
    assert "Kept <|im_end|> as ordinary text in 1 row" in done.notices
    prompt = done.tokenizer.encode_prompt([user(forged)])
    assert prompt == ids[: len(prompt)]

    meant = run([[user("a"), assistant("[INST] b")]], t.QWEN_2, add_tokens="[INST]")
    assert vocabulary["[INST]"] in meant.rows[0][0].ids


def test_an_end_token_typed_after_a_reply_is_not_doubled(run):
    done = run([[user("a"), assistant("b</s>\n")]])
    assert done.trained() == [["b</s>"]] and "Removed an end token" in done.notices


@pytest.mark.parametrize("text", ["the cat", "<s>the cat", "the cat</s>", "<s>the cat</s>\n"])
def test_text_has_one_start_token_and_one_end_token(run, text):
    done = run([{"text": text}], adds_start=True)
    assert done.texts() == ["<s>the cat</s>"] and done.trained() == [["the cat</s>"]]


def test_the_plain_template_has_a_start_token_only_if_the_tokenizer_adds_one(run):
    body = "### User:\na\n\n### Assistant:\nb</s>"
    assert run([[user("a"), assistant("b")]], adds_start=True).texts() == ["<s>" + body]
    assert run([[user("a"), assistant("b")]]).texts() == [body]
    assert run([{"text": "the cat"}]).rows[0][0].weights.tolist() == [0, 1, 1]


def test_train_on_the_last_turn_or_on_everything(run):
    assert run([CHAT], t.QWEN_2, train_on="last").trained() == [["Hello there<|im_end|>"]]
    whole = run([CHAT], t.QWEN_2, train_on="everything")
    assert whole.trained() == [[whole.texts()[0].removeprefix("<|im_start|>")]]
    with_tool = run([calling({})], t.QWEN_2, train_on="everything")
    assert "RESULT".join(with_tool.trained()[0]) == with_tool.texts()[0].removeprefix("<|im_start|>")


def test_weights_of_messages_reach_their_tokens(run):
    chat = [user("a"), assistant("Hi", weight=0), user("b"), assistant("Hello", loss_weight=0.5)]
    done = run([[*chat, user("c"), assistant("Hello", weight=2)]])
    weights = done.rows[0][0].weights
    assert weights[weights > 0].tolist() == [0.5, 0.5, 2, 2] and done.rows.trained_counts.tolist() == [4]


def test_a_cut_reply_gets_no_end_token(run):
    rows = [
        [user("a"), assistant("Hello" + " Hello" * 60)],
        [user("a " * 60), assistant("b")],
        [user("a"), assistant("b")],
    ]
    done = run(rows, t.PHI, max_length=10)
    assert done.trained(0) == [["Hello" + " Hello" * 5]] and done.rows.lengths.tolist() == [10, 7]
    assert "Cut 1 row to --max-length 10" in done.notices and "Skipped 1 row whose prompt alone" in done.notices
    dropped = run(rows, t.PHI, max_length=10, overlong="drop")
    assert len(dropped.rows) == 1 and "Skipped 2 rows longer than --max-length 10" in dropped.notices
    without_tail = run(rows[2:], t.PHI, max_length=6, overlong="drop")
    assert without_tail.notices == "" and without_tail.rows.lengths.tolist() == [6]


def test_huge_rows_are_cut_as_short_ones_are(run):
    rows = [[user("a"), assistant("Hello" + " Hello" * 500_000)], [user("a"), assistant("b")] * 5000]
    done = run(rows, t.PHI, max_length=12)
    assert done.trained(0) == [["Hello" + " Hello" * 7]] and done.trained(1) == [["b<|end|>", "b<|end|>"]]
    assert "Cut 2 rows" in done.notices


def test_a_template_that_ends_turns_with_no_token_is_refused_for_chats_only(run):
    endless = "{% for m in messages %}{{ m.role }}:{{ m.content }}<stop>{% endfor %}"
    endless += "{% if add_generation_prompt %}assistant:{% endif %}"
    with pytest.raises(InputError, match=r'ends a reply with "<stop>" and no special token'):
        run([CHAT], endless)
    assert run([{"text": "the cat"}], endless).texts() == ["the cat</s>"]


def test_a_template_that_reads_only_content_parts(run):
    parts = t.PHI.replace("{{ m.content }}", "{% for part in m.content %}{{ part.text }}{% endfor %}")
    assert run([CHAT], parts).texts() == run([CHAT], t.PHI).texts()


def test_templates_stay_in_the_sandbox(run):
    with pytest.raises(InputError, match="unsafe"):
        run([CHAT], "{{ messages.append(1) }}" + t.PHI)


def test_templates_are_compiled_by_the_function_that_transformers_renders_with(monkeypatch):
    from transformers.utils import chat_template_utils

    compile_template, compiled = chat_template_utils._compile_jinja_template, []
    monkeypatch.setattr(
        chat_template_utils, "_compile_jinja_template", lambda text: compiled.append(text) or compile_template(text)
    )
    raw_tokenizer(t.PHI).apply_chat_template(CHAT, tokenize=False)
    assert t.PHI in compiled
