"""Weights for parts of one reply."""

from itertools import groupby

import pytest

from instep.data.chat.loss_mask import LossMasker
from instep.data.chat.tokenizer import ChatTokenizer
from instep.data.config import DataConfig
from instep.data.schema.messages import Conversation
from instep.data.schema.records import BadRowError
from tests.data import templates as t
from tests.data.kit import assistant, raw_tokenizer, user


def parted(*segments, **more):
    return assistant("".join(text for text, _ in segments), segments=list(map(list, segments)), **more)


def masked(template, *turns, train_on="assistant"):
    """The stretches of text that have a weight above 0."""
    tokenizer = ChatTokenizer(raw_tokenizer(template), config=DataConfig(model="unused", data="unused"))
    [rendered] = LossMasker(tokenizer).conversation(Conversation(list(turns)), train_on, set())
    spans = [span for span in rendered.loss_mask if span[0] < span[1]]
    stretches = [(list(same), weight) for weight, same in groupby(spans, key=lambda span: span[2]) if weight]
    return [(rendered.text[same[0][0] : same[-1][1]].replace("\ufdd0", ""), weight) for same, weight in stretches]


@pytest.mark.parametrize(
    ("template", "reply", "expected"),
    [
        (t.QWEN_2, parted(("Go. ", 0), ("Yes!", 1)), [("Yes!<|im_end|>", 1)]),
        (t.QWEN_2, parted(("Go. ", 0), ("Hello", 1)), [(" Hello<|im_end|>", 1)]),
        (t.QWEN_2, parted(("Yes ", 1), ("Hello", 0)), [("Yes", 1)]),
        (t.QWEN_2, parted(("a", 1), ("a", 0), ("a", 2), weight=0.5), [("a", 0.5), ("a<|im_end|>", 1)]),
        (t.GEMMA, parted(("\n\n a", 0), ("\nb", 1), ("c \n", 2)), [("\nb", 1), ("c<end_of_turn>", 2)]),
        (t.GEMMA, parted(("model", 1), ("\n", 0)), [("model", 1)]),
        (t.MISTRAL, parted(("a", 0), ("b", 1)), [("b</s>", 1)]),
        (t.QWEN_2, parted(("x<|im_", 0), ("end|>y", 1)), [("end|>y<|im_end|>", 1)]),
        (t.QWEN_2, parted(("a", 0), ("b", 1), ("<|im_end|>", 2)), [("b", 1), ("<|im_end|>", 2)]),
        (t.DISTILLED, parted(("<think>\nwhy\n</think>\n", 0), ("b", 1)), [("b</s>", 1)]),
        (t.DISTILLED, parted(("<think>\nwhy", 2), ("\n</think>b", 0)), [("why", 2)]),
        (
            t.QWEN_3,
            parted(("a", 0), ("b", 2), reasoning_content="why"),
            [("<think>why</think>\n", 1), ("b<|im_end|>", 2)],
        ),
    ],
)
def test_each_segment_has_its_weight_and_the_end_token_that_of_the_last(template, reply, expected):
    assert masked(template, user("a"), reply) == expected


def test_a_call_is_in_no_segment():
    call = {"type": "function", "function": {"name": "look", "arguments": {}}}
    assert masked(t.QWEN_2, user("a"), parted(("b", 2), ("c", 0), tool_calls=[call])) == [
        ("b", 2),
        ('<tool_call>{"name": "look", "arguments": {}}</tool_call><|im_end|>', 1),
    ]


def test_segments_last_through_the_joining_of_turns():
    turns = [user("a"), parted(("b", 1), ("c", 0)), assistant("d")]
    assert masked(t.GEMMA, *turns) == [("b", 1), ("d<end_of_turn>", 1)]


def test_segments_of_an_earlier_reply_hold_when_everything_is_trained():
    turns = [user("a"), parted(("b", 1), ("c", 0), ("d", 1)), user("e"), assistant("f")]
    assert masked(t.GLM, *turns, train_on="everything") == [
        ("<|user|>:a<|assistant|>:b", 1),
        ("d<|user|>:e<|assistant|>:f<|user|>", 1),
    ]


def test_segments_that_the_template_rewrites_are_refused():
    with pytest.raises(BadRowError, match="weights for parts of its text"):
        masked(t.PHI.replace("m.content", "m.content | replace('bc', 'cb')"), user("a"), parted(("b", 0), ("c", 1)))


def test_the_tokens_of_a_file_follow_the_segments(run):
    detail = [
        {"begin_offset": 0, "end_offset": 8, "train": False},
        {"begin_offset": 9, "end_offset": 13, "train": True},
    ]
    reply = assistant("Go away. Hello", train_detail=detail)
    assert run([[user("Hi"), reply]], t.GEMMA).trained() == [[" Hello<end_of_turn>"]]
    pair = {"prompt": [user("Hi")], "chosen": [reply], "rejected": [assistant("No")]}
    assert run([pair], t.GEMMA, kind="pairs").trained() == [[" Hello<end_of_turn>"], ["No<end_of_turn>"]]
