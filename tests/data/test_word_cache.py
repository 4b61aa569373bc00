from functools import cache

import pytest
from hypothesis import given
from hypothesis import strategies as st
from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers, trainers

from instep.data.chat import word_cache
from instep.data.chat.word_cache import WordCacheEncoder
from tests.data.kit import raw_tokenizer

PIECES = [
    *" \n\t\r.,'猫é\u0301\xa0\x1c\u3000",
    "  ",
    "the",
    "The",
    "'s",
    "12345",
    "👩‍💻",
    "<a>",
    "<a><b>",
    "<think>",
    "<",
]
MODERN = r"(?i:'s|'t)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
BYTES = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
SPLITTERS = {
    "classic": pre_tokenizers.ByteLevel(add_prefix_space=False),
    "digits": pre_tokenizers.Sequence([pre_tokenizers.Digits(True), pre_tokenizers.ByteLevel(add_prefix_space=False)]),
    "modern": pre_tokenizers.Sequence([pre_tokenizers.Split(Regex(MODERN), "isolated"), BYTES]),
    "tokens of several words": BYTES,
    "prefix space": pre_tokenizers.ByteLevel(add_prefix_space=True),
    "swallowing": pre_tokenizers.ByteLevel(add_prefix_space=False),
}


@cache
def make(kind):
    backend = Tokenizer(models.BPE())
    backend.pre_tokenizer, backend.decoder = SPLITTERS[kind], decoders.ByteLevel()
    if kind == "modern":
        backend.normalizer = normalizers.NFC()
    trainer = trainers.BpeTrainer(initial_alphabet=pre_tokenizers.ByteLevel.alphabet(), show_progress=False)
    backend.train_from_iterator([first + second for first in PIECES for second in PIECES], trainer)
    backend.add_special_tokens([AddedToken("<a>", rstrip=kind == "swallowing", normalized=False), "<a><b>"])
    backend.add_tokens(["<think>"])
    return backend, WordCacheEncoder(backend.to_str())


def test_only_tokenizers_that_treat_words_alone_are_asked_word_by_word():
    assert [kind for kind in SPLITTERS if make(kind)[1].by_word] == ["classic", "digits", "modern"]


@pytest.mark.parametrize("kind", SPLITTERS)
@given(texts=st.lists(st.lists(st.sampled_from(PIECES), max_size=12).map("".join), max_size=3))
def test_ids_and_offsets_are_the_librarys(kind, texts):
    backend, ours = make(kind)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(word_cache, "_MOST_CACHED_BYTES", 2000)
        results = [ours.encode([text])[0] for text in texts]
    for text, tokens in zip(texts, results, strict=True):
        expected = backend.encode(text)
        assert tokens.ids.tolist() == expected.ids
        for position in range(len(text) + 1):
            ended = sum(end <= position for _, end in expected.offsets)
            assert tokens.around(position) == (ended, sum(start < position for start, _ in expected.offsets))


@pytest.mark.parametrize("by_word", [True, False])
def test_texts_that_start_alike_get_the_tokens_and_offsets_that_they_get_alone(by_word):
    backend = Tokenizer.from_str(raw_tokenizer().backend_tokenizer.to_str())
    backend.add_tokens([AddedToken("<s>>", normalized=False), AddedToken("x<s>", normalized=False)])
    if not by_word:
        backend.pre_tokenizer = pre_tokenizers.Sequence(
            [pre_tokenizers.Metaspace(prepend_scheme="first"), backend.pre_tokenizer]
        )
    encoder = WordCacheEncoder(backend.to_str())
    start = "the cat said Hello</s>" * 100
    endings = ["a<s> b", "a<s> bc</s> d", "a<s>> e", "a<s>", " " * 2500 + "f", " " * 2500 + "g", "x<s> h", "x<s> i"]
    texts = [start + ending for ending in endings]
    assert encoder.by_word == by_word
    for text, tokens in zip(texts, encoder.encode(texts), strict=True):
        [alone] = encoder.encode([text])
        assert tokens.ids.tolist() == backend.encode(text, add_special_tokens=False).ids
        assert all(tokens.around(at) == alone.around(at) for at in (9, *range(len(start) - 9, len(start) + 5)))
