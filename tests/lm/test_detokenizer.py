"""The incremental detokeniser gives what decoding a whole reply gives, and ends at a stop string."""

import random

import pytest
from tokenizers import Tokenizer, decoders, models

from instep.lm.sampling.text import Detokenizer

PIECES = ["▁", "▁a", "a", "b", "ab", "▁▁", "\n", "b▁"]


def byte_level():
    """Tokens that begin and end within characters, as in GPT-2's vocabulary."""
    spellings = [b"a", b"b", b" a", b"\n", b"ab\xe2", b"\x82", b"\xac", b"\x82\xacb", b"\xc3\xa9", b""]
    return [[token] for token in range(len(spellings))], lambda ids: b"".join(spellings[i] for i in ids).decode(
        errors="replace"
    )


def sentencepiece():
    """Llama 2's decoder, which drops a leading space and spells rare characters in bytes."""
    vocabulary = {piece: n for n, piece in enumerate([*PIECES, "<0xE2>", "<0x82>", "<0xAC>"])}
    tokenizer = Tokenizer(models.BPE(vocabulary, []))
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1, 0)]
    tokenizer.decoder = decoders.Sequence(steps)
    return [[n] for n in range(len(PIECES))] + [[8, 9, 10]], tokenizer.decode


def up_to_a_stop(text, stop):
    for end in range(len(text) + 1):
        if met := [string for string in stop if text[:end].endswith(string)]:
            return text[: end - len(max(met, key=len))], max(met, key=len)
    return text, None


@pytest.mark.parametrize("vocabulary", [byte_level, sentencepiece])
@pytest.mark.parametrize("stop", [[], ["\n"], ["aab", "€b"], ["ab a", "b "]])
def test_the_pieces_add_up_to_the_whole_reply_before_its_stop(vocabulary, stop):
    characters, decode = vocabulary()
    generator = random.Random(0)
    for _ in range(300):
        ids = [token for _ in range(generator.randrange(12)) for token in generator.choice(characters)]
        detokenizer = Detokenizer(decode, stop)
        pieces = [*map(detokenizer.add, ids), detokenizer.finish()]
        assert ("".join(pieces), detokenizer.stopped) == up_to_a_stop(decode(ids), stop), ids
        assert detokenizer.text == "".join(pieces)


def test_text_is_held_only_while_it_is_in_doubt():
    detokenizer = Detokenizer(byte_level()[1], ["ab\n"])
    assert [detokenizer.add(token) for token in (1, 4, 5, 6, 0, 1, 1, 0, 1, 3)] == [
        *("b", "", "", "ab€", "", "", "abb", "", "", "")
    ]
    assert detokenizer.stopped == "ab\n"


def test_a_long_reply_is_not_decoded_again_at_each_token():
    lengths = []
    Detokenizer.of([0, 2, 1] * 300, lambda ids: lengths.append(len(ids)) or byte_level()[1](ids))
    assert max(lengths) <= 3
