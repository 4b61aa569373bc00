"""The publishers' own templates. `python -m tests.data.template_sweep` tries all of them."""

import pytest

from instep.errors import InputError
from tests.data import publishers
from tests.data import template_sweep as sweep
from tests.data.kit import assistant, user
from tests.data.template_sweep import TOOLS, call, result

HELLO = [user("Hi"), assistant("Hello.")]
THOUGHT = "<think>\nTwo and two.\n</think>\n\n4"
IN_REPLY = [user("2+2?"), assistant(THOUGHT)]
APART = [user("2+2?"), assistant("4", reasoning_content="Two and two.")]
DEEPSEEK_END = publishers.stops("deepseek")[0]
SAME, INFERRED, NAMED, LEFT_OUT, REFUSED = sweep.OUTCOMES


def rendered(name, turns, **arguments):
    return publishers.reference(name).apply_chat_template(turns, tokenize=False, **arguments)


def test_there_are_over_a_hundred():
    assert len(publishers.NAMES) > 100


@pytest.mark.parametrize(
    ("name", "outcomes"),
    {
        "deepseekv3_v5": [SAME] * 3 + [NAMED] * 2 + [SAME] * 3,
        "gemma4_v10": [INFERRED] * 3 + [NAMED] + [INFERRED] * 4,
        "glm5": [INFERRED] * 3 + [SAME] * 2 + [INFERRED] * 3,
        "gptoss": [SAME] * 6 + [REFUSED, SAME],
        "llama3_1": [SAME] * 3 + [LEFT_OUT] + [SAME] * 2 + [REFUSED, SAME],
        "mistral_medium_3_5": [SAME] * 8,
        "qwen3": [SAME] * 8,
        "smolvlm": [SAME] * 3 + [LEFT_OUT, SAME] + [REFUSED] * 3,
    }.items(),
)
def test_a_part_of_the_sweep(name, outcomes, tmp_path):
    assert [sweep.outcome(name, kind, tmp_path) for kind in sweep.ROWS] == outcomes


@pytest.mark.parametrize(
    ("name", "reply"),
    [
        ("gemma4_v10", "Hello.<turn|>"),
        ("glm4_7", "</think>Hello.<|user|>"),
        ("glm5", "</think>Hello.<|user|>"),
        ("nemotron_3_nano", "</think>Hello.<|im_end|>"),
        ("olmo3_think", "</think>Hello.<|endoftext|>"),
    ],
)
def test_a_plain_reply_follows_a_prompt_that_opens_or_closes_the_reasoning(name, reply, tmp_path):
    done = publishers.run(name, HELLO, tmp_path)
    assert done.trained() == [[reply]]
    assert done.texts() == [rendered(name, HELLO[:1], add_generation_prompt=True) + reply]


@pytest.mark.parametrize(
    ("name", "turns", "reply"),
    [
        ("deepseekv3_v2", IN_REPLY, THOUGHT + DEEPSEEK_END),
        ("deepseekv3_v2", APART, THOUGHT + DEEPSEEK_END),
        ("deepseekv3_v2", [user("2+2?"), assistant("Two.</think>4")], "<think>Two.</think>4" + DEEPSEEK_END),
        ("deepseekv3", APART, "Two and two.\n</think>\n\n4" + DEEPSEEK_END),
        ("olmo3_think", APART, "\nTwo and two.\n</think>\n\n4<|endoftext|>"),
        ("qwen3_8", IN_REPLY, "Two and two.\n</think>\n\n4<|im_end|>"),
        ("gemma4_v2", APART, "<|channel>thought\nTwo and two.\n<channel|>4<turn|>"),
        (
            "gemma4_v5",
            [user("a"), assistant("<|channel>thought\nb\n<channel|>4")],
            "<|channel>thought\nb\n<channel|>4<turn|>",
        ),
    ],
)
def test_reasoning_is_trained_as_the_model_writes_it(name, turns, reply, tmp_path):
    done = publishers.run(name, turns, tmp_path)
    assert done.trained() == [[reply]] and done.notices == ""
    assert done.texts() == [rendered(name, turns[:1], add_generation_prompt=True) + reply]


def test_reasoning_before_a_call_is_trained_and_left_out_of_the_next_prompt(tmp_path):
    turns = [user("Tide?"), assistant("", tool_calls=[call(1)], reasoning_content="Look."), result(1), APART[1]]
    done = publishers.run("deepseekv3_v2", {"messages": turns, "tools": TOOLS}, tmp_path)
    [[called], [answered]] = done.trained()
    assert called.startswith("<think>\nLook.\n</think>\n\n<") and "Said1" in called
    assert answered == THOUGHT + DEEPSEEK_END and "Look." not in done.texts()[1]


def test_a_prompt_that_leaves_no_room_for_reasoning_has_its_argument_named(tmp_path):
    with pytest.raises(InputError, match=r"turn 2 has reasoning.*--template-args thinking=true to train it"):
        publishers.run("deepseekv3_v5", APART, tmp_path)
    with pytest.raises(InputError, match=r"can't be aligned.*--template-args enable_thinking=true so"):
        publishers.run("qwen3", APART, tmp_path, template_args={"enable_thinking": False})
    done = publishers.run("deepseekv3_v5", APART, tmp_path, template_args={"thinking": True})
    assert done.trained() == [["Two and two.</think>4" + DEEPSEEK_END]]
    done = publishers.run("deepseekv3_v5", APART, tmp_path, template_args={"thinking": False})
    assert done.trained() == [["4" + DEEPSEEK_END]] and "leaves out the reasoning" in done.notices


def test_think_tags_for_a_model_that_reasons_otherwise_are_pointed_out(tmp_path):
    assert 'give it as "reasoning_content"' in publishers.run("gptoss", IN_REPLY, tmp_path).notices


@pytest.mark.parametrize("name", ["llama3_1", "gptoss"])
@pytest.mark.parametrize("value", [{"high": "14:05"}, [{"high": "14:05"}, {"low": None}]])
def test_a_result_that_is_an_object_is_encoded_once(name, value, tmp_path):
    turns = [user("Tide?"), assistant("", tool_calls=[call(1)]), result(1, value), assistant("At two.")]
    done = publishers.run(name, {"messages": turns, "tools": TOOLS}, tmp_path)
    assert done.texts() == [rendered(name, turns, tools=TOOLS)] and '{"high": "14:05"}' in done.texts()[0]
    assert "14:05" not in "".join(done.trained()[0])


@pytest.mark.parametrize("name", ["gemma4_v5", "gemma4_v2", "diffusion_gemma"])
@pytest.mark.parametrize("value", [{"high": "14:05"}, "14:05", 1405])
def test_results_within_the_calling_turn_are_rendered_as_transformers_does_and_not_trained(name, value, tmp_path):
    responses = [{"name": "tide", "response": value}] * 2
    turns = [user("Tide?"), assistant("At two.", tool_calls=[call(1), call(2)], tool_responses=responses)]
    done = publishers.run(name, {"messages": turns, "tools": TOOLS}, tmp_path)
    assert done.texts() == [rendered(name, turns, tools=TOOLS).removesuffix("\n")]
    calls = "".join(f'<|tool_call>call:tide{{port:<|"|>Said{n}<|"|>}}<tool_call|>' for n in (1, 2))
    assert done.trained() == [[calls + "<|tool_response>", "At two.<turn|>"]]


def test_parallel_calls_have_one_end_token(tmp_path):
    turns = [user("Tide?"), assistant("I will look.", tool_calls=[call(1), call(2)]), result(1), result(2), HELLO[1]]
    [[called, _]] = publishers.run("qwen2_5", {"messages": turns, "tools": TOOLS}, tmp_path).trained()
    assert called.startswith("I will look.") and called.count("</tool_call>") == 2
    assert called.count("<|im_end|>") == 1 and called.endswith("<|im_end|>")
