"""Loss masks within one reply, whose text comes in segments of different weights."""

from itertools import accumulate, pairwise

from instep.data.chat.matching import BREAK, shared_length
from instep.data.chat.tokenizer import ChatTokenizer
from instep.data.schema.messages import Message
from instep.data.schema.records import BadRowError

_END = "\ufdd2"
"""A non-character that no other search for a place in the text uses."""

MaskSpan = tuple[int, int, float]
"""One stretch of a loss mask: its start, end and weight."""


def with_marked_end(message: Message) -> Message:
    text = message["content"].rstrip()
    return message | {"content": text + _END + message["content"][len(text) :]}


def segment_spans(
    message: Message, text: str, marked: str, start: int, end: int, tokenizer: ChatTokenizer
) -> list[MaskSpan]:
    """The mask of a turn that is written as `text[start:end]`. `marked` is the text for `with_marked_end(message)`.

    Templates trim white space and lay it out anew, so segments are counted off by their other characters, backwards
    from the end of the content. The first few may lie in the prompt, as a `<think>` does.
    """
    texts, weights = map(list, zip(*message["segments"], strict=True))
    content = "".join(texts)
    in_content = _solid(content, 0, len(content))
    content_end = shared_length(text, marked)
    in_text = _solid(text, max(0, start - len(content)), content_end)
    in_text = in_text[max(0, len(in_text) - len(in_content)) :]
    if [text[index] for index in in_text] != [content[index] for index in in_content]:
        raise BadRowError(
            "a reply has weights for parts of its text, but the chat template changes that text",
            "Give the whole turn one weight, or pass --chat-template plain or --skip-bad-rows.",
        )

    edges = []
    counts = accumulate((len(_solid(part, 0, len(part))) for part in texts), initial=0)
    for offset, count in zip(accumulate(map(len, texts[:-1]), initial=0), counts, strict=False):
        # The segment's own white space before its first other character stays with it, where the template kept it.
        here, there = (in_content[count], in_text[count]) if count < len(in_content) else (len(content), content_end)
        space = content[offset:here]
        edges.append(there - shared_length(space[::-1], text[max(0, there - len(space)) : there][::-1]))

    # What the template writes around the text goes with the nearest segment. Reasoning and calls are in none.
    has_reasoning = "reasoning_content" in message and message["reasoning_content"] not in content
    is_call_first = "tool_calls" in message and message["tool_calls"][0]["function"]["name"] in text[start : edges[0]]
    if has_reasoning or is_call_first:
        edges, weights = [start, *edges], [1.0, *weights]
    if "tool_calls" in message:
        edges, weights = [*edges, content_end], [*weights, 1.0]

    tokens = tokenizer.encode([text[start:end].encode(errors="replace").decode()])[0]

    def at_token(edge: int) -> int:
        """A space that ends one segment is in one token with the next word, and that word decides."""
        ended, begun = tokens.around(edge - start)
        return edge - 1 if ended < begun and text[edge - 1] == " " else edge

    inner = [at_token(min(max(edge, start), end)) for edge in edges[1:]]
    spans = zip(pairwise([start, *inner, end]), weights, strict=True)
    return [(first, last, weight * message.get("weight", 1.0)) for (first, last), weight in spans if first < last]


def _solid(text: str, start: int, end: int) -> list[int]:
    """The positions of the characters that a template keeps as they are."""
    return [index for index in range(start, end) if not text[index].isspace() and text[index] != BREAK]
