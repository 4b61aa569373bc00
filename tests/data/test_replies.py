"""Sampled text read back into turns, on the publishers' templates that TRL ships."""

import random
import re
from functools import cache
from importlib.metadata import distribution

import pytest
from hypothesis import given
from hypothesis import strategies as st

from instep.data.chat.replies import ReplyParser
from instep.data.chat.tokenizer import ChatTokenizer
from instep.data.config import DataConfig
from instep.data.schema.messages import Conversation
from tests.data import publishers
from tests.data.template_sweep import trained
from tests.tiny import tiny_tokenizer

FIELDS = {"city": {"type": "string", "description": "Where."}, "days": {"type": "integer", "description": "How long."}}
SCHEMA = {"type": "object", "properties": FIELDS, "required": ["city"]}
TOOLS = [{"type": "function", "function": {"name": "weather", "description": "Look.", "parameters": SCHEMA}}]
ASKED = Conversation([{"role": "user", "content": "Q"}], TOOLS)
MARKERS = r"<\|[\w\"]+\|>|<｜[^｜]+｜>|<\|\w+>|<\w+\|>"  # noqa: RUF001


def call(**arguments):
    return {"type": "function", "function": {"name": "weather", "arguments": arguments}}


FIRST, SECOND = call(city="São Paulo, {x}", days=3, hours=[1, "a"], rain=True), call(city="12")
TURNS = {
    "plain": {"content": "Hello\nthere"},
    "thought": {"content": "Hi", "reasoning_content": "Hm.\nYes"},
    "call": {"content": "", "tool_calls": [FIRST]},
    "calls": {"content": "", "tool_calls": [FIRST, SECOND]},
    "all": {"content": "Look.", "tool_calls": [SECOND], "reasoning_content": "Hm"},
}


def tokenizer_for(name):
    if name in ("plain", "chatml"):
        return ChatTokenizer(tiny_tokenizer(None), config=DataConfig(model="-", data="-", chat_template=name))
    template = distribution("trl").locate_file(f"trl/chat_templates/{name}.jinja").read_text()
    raw = tiny_tokenizer(template)
    raw.add_special_tokens({"additional_special_tokens": sorted({*re.findall(MARKERS, template)}), "bos_token": "<s>"})
    if "<|return|>" in template:  # gpt-oss, for which the tiny tokenizer's end token only ends a channel
        raw.eos_token = "<|return|>"
    return ChatTokenizer(raw, config=DataConfig(model="-", data="-"))


def as_sampled(tokenizer, turn):
    """What transformers' own rendering has between the prompt and the token at which sampling stops."""
    prompt, whole = (
        tokenizer.tokenizer.apply_chat_template(turns, TOOLS, add_generation_prompt=is_prompt, tokenize=False)
        for turns, is_prompt in ((ASKED.messages, True), ([*ASKED.messages, turn], False))
    )
    assert whole.startswith(prompt)
    stops = [re.escape(tokenizer.decode([stop])) for stop in tokenizer.stop_ids]
    return re.split("|".join(stops), whole.removeprefix(prompt))[0]


@pytest.mark.parametrize(
    ("name", "kinds"),
    [
        ("plain", TURNS),
        ("chatml", TURNS),
        ("qwen3", TURNS),
        ("qwen3_6", TURNS),
        ("glm4moe", TURNS),
        ("qwen2_5", ["plain", "call", "calls"]),
        ("llama3_1", ["plain", "call"]),
        ("gptoss", ["plain", "thought", "call"]),
        ("gemma4", ["plain", "call", "calls"]),
        ("lfm2_2_5", ["plain", "call", "calls"]),
    ],
)
def test_a_rendered_turn_is_read_back_and_no_damage_to_it_raises(name, kinds):
    tokenizer, generator = tokenizer_for(name), random.Random(0)
    parser = ReplyParser(tokenizer)
    for kind in kinds:
        turn = {"role": "assistant", **TURNS[kind]}
        text = as_sampled(tokenizer, turn | {"thinking": "Hm.\nYes"} if (name, kind) == ("gptoss", "thought") else turn)
        assert parser.parse(text, ASKED) == turn, text
        unfinished = [parser.parse_unfinished(text[:end], ASKED) for end in range(len(text) + 1)]
        for part in ("content", "reasoning_content"):  # a stream never takes text back, and holds none for long
            assert all(turn.get(part, "").startswith(each.get(part, "")) for each in unfinished), (text, unfinished)
            assert unfinished[-1].get(part, "") == turn.get(part, ""), text
        for _ in range(20):
            start, end = sorted(generator.choices(range(len(text) + 1), k=2))
            assert parser.parse(text[:start] + text[end:], ASKED)["role"] == "assistant"


CURRENT = {
    "qwen3_8_v2": TURNS,
    "qwen3_coder_v2": ["plain", "call", "calls"],
    "llama3_2": ["plain", "call"],
    "mistral_large_4_v2": TURNS,
    "gemma4_v10": TURNS,
    "glm5_3_v2": TURNS,
    "gptoss": ["plain", "thought", "call"],
}
"""The newest template of each family, and the kinds of turn that it has a place for."""
SWITCHES = {"gemma4_v10": {"enable_thinking": True}}


@cache
def parser_for(name):
    raw = publishers.reference(name)
    stops = raw.convert_tokens_to_ids(publishers.stops(name))
    return ReplyParser(ChatTokenizer(raw, config=DataConfig(model="-", data="-"), declared_stop_ids=stops))


@pytest.mark.parametrize("name", CURRENT)
def test_what_training_teaches_is_read_back_and_no_text_raises(name, tmp_path):
    asked, texts = Conversation(ASKED.messages, TOOLS, SWITCHES.get(name, {})), []
    for kind in CURRENT[name]:
        turn = {"role": "assistant", **TURNS[kind]}
        row = {"messages": [*asked.messages, turn], "tools": TOOLS}
        [(whole, [(start, end)])], _ = trained(name, row, tmp_path, template_args=asked.template_args)
        texts.append(re.split("|".join(map(re.escape, publishers.stops(name))), whole[start:end])[0])
        assert parser_for(name).parse(texts[-1], asked) == turn, texts[-1]

    odd = st.text(st.characters(), max_size=3) | st.sampled_from(["", "\ud800", "1e999", "9" * 5000, "[" * 2000, "{1}"])

    @given(st.sampled_from(texts), st.lists(st.tuples(st.integers(0, 300), st.integers(-9, 9), odd), max_size=3))
    def edited(text, edits):
        for start, length, inserted in edits:
            start %= len(text) + 1
            text = text[:start] + inserted + text[max(0, start + length) :]
        assert isinstance(parser_for(name).parse(text, asked)["content"], str)

    edited()


@pytest.mark.parametrize(
    "text",
    [
        '<tool_call>\n{"name": "weather", "arguments": {"city": \n</tool_call>',
        '<tool_call>\n{"name": "weather", "arguments": {}}\n</tool_call> and a word that would be hidden',
        '<tool_call>\n{"name": "weather", "arguments": {"city": "hidden", "city": "Rome"}}\n</tool_call>',
        '<tool_call>\n{"name": "weather", "arguments": {"city": ' + "[" * 5000,
    ],
    ids=["cut off", "followed by text", "a key twice", "too deep"],
)
def test_a_call_that_would_lose_any_text_stays_content(text):
    assert ReplyParser(tokenizer_for("qwen2_5")).parse(text, ASKED) == {"role": "assistant", "content": text}


@pytest.mark.parametrize(
    ("name", "respellings"),
    [
        ("qwen2_5", {"2.5": "2.50", "1000.0": "1e3", "é": "\\u00e9", "/b": "\\/b"}),
        ("qwen3_coder_v2", {"2.5": "2.50", "True": "true"}),
        ("gemma4_v10", {"days:2.5,far:1000.0": "far:1000.0,days:2.5"}),
        ("lfm2_2_5", {"2.5": "2.50"}),
        ("deepseekv4_1_flash", {"2.5": "2.50"}),
    ],
)
def test_a_call_is_read_however_its_arguments_are_spelled(name, respellings):
    turn = {"role": "assistant", "content": "", "tool_calls": [call(city="é a/b", days=2.5, far=1000.0, rain=True)]}
    text = parser_for(name)._form("{}").written(turn)
    for usual, other in respellings.items():
        assert usual in text and parser_for(name).parse(text.replace(usual, other), ASKED) == turn, other


@pytest.mark.parametrize(("name", "text"), [("qwen3", "<think>\nLet me"), ("qwen3_6", "Let me")])
def test_reasoning_that_was_cut_off_is_no_answer(name, text):
    turn = ReplyParser(tokenizer_for(name)).parse(text, ASKED)
    assert turn == {"role": "assistant", "content": "", "reasoning_content": "Let me"}
