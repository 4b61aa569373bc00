"""Tokenisation with character offsets, through a cache of the words already seen.

The tokenizers library spends most of its time splitting text and tracking offsets, anew for every word. Byte-level
tokenizers treat each word alone, so for those only new words go to the library. The ids are the same.
A long start that a text shares with the one before it, as the sequences of a split row do, is not tokenised again.
"""

import json
import re
from array import array
from bisect import bisect_left, bisect_right
from collections.abc import Iterable
from itertools import accumulate, chain
from operator import itemgetter
from typing import Any

from instep.data.chat.matching import any_of, shared_length

# Ends before a space that follows anything but white space.
_WORD = re.compile(r".[^ ]*(?:(?<=\s) [^ ]*)*", re.DOTALL)
_MOST_CACHED_BYTES = 100_000_000
_ID_BYTES = array("i").itemsize
_LEAST_SHARED = 2_000
"""In characters. Also how far back from the end of what two texts share an added token is looked for."""
_PROBE = "It's 1234567 , isn't it?!  \n\n \tdef f(x):\r\n    return -x  # 猫 猫。 é\u00a0 e\u0301 . . 'll \n"


class _WordCache:
    """The ids and offsets of pieces of text, as bytes and tuples, which the garbage collector need not visit."""

    def __init__(self, backend: Any) -> None:
        self._backend = backend
        self.ids: dict[str, bytes] = {}
        self._offsets: dict[str, tuple[tuple[int, int], ...]] = {}
        self.size = 0
        """Roughly, in bytes."""

    def add(self, pieces: Iterable[str]) -> None:
        new = set(pieces).difference(self.ids)
        # Offsets are slow and large, and a turn seldom starts inside a word that follows a space.
        words = [piece for piece in new if piece[:1] == " "]
        others = [piece for piece in new if piece[:1] != " "]
        for piece, encoding in zip(words, self._backend.encode_batch_fast(words), strict=True):
            self.ids[piece] = array("i", encoding.ids).tobytes()
        for piece, encoding in zip(others, self._backend.encode_batch(others), strict=True):
            self.ids[piece] = array("i", encoding.ids).tobytes()
            self._offsets[piece] = tuple(encoding.offsets)
            self.size += 100 * len(encoding)
        self.size += 150 * len(new) + 4 * sum(map(len, new))

    def offsets(self, piece: str) -> tuple[tuple[int, int], ...]:
        if piece not in self._offsets:
            self._offsets[piece] = tuple(self._backend.encode(piece).offsets)
            self.size += 100 * len(self._offsets[piece])
        return self._offsets[piece]


class Tokens:
    """One text's tokens, put together from those of its pieces."""

    __slots__ = ("_byte_starts", "_cache", "_earlier", "_piece_starts", "_pieces", "ids")

    def __init__(self, pieces: list[str], cache: _WordCache, earlier: "Tokens | None" = None, cut: int = 0) -> None:
        """The text is the first `cut` characters of an `earlier` one, then the pieces."""
        by_piece = list(map(cache.ids.__getitem__, pieces))
        self.ids: array[int] = earlier.ids[: earlier.around(cut)[0]] if earlier else array("i")
        self._pieces, self._cache, self._earlier = pieces, cache, earlier
        self._piece_starts = list(accumulate(map(len, pieces), initial=cut))
        self._byte_starts = list(accumulate(map(len, by_piece), initial=len(self.ids) * _ID_BYTES))
        self.ids.frombytes(b"".join(by_piece))

    def around(self, position: int) -> tuple[int, int]:
        """How many tokens end by this character, and how many start before it. They differ where a token spans it."""
        owner = self
        while owner._earlier and position < owner._piece_starts[0]:
            owner = owner._earlier
        return owner._around(position)

    def _around(self, position: int) -> tuple[int, int]:
        piece = bisect_right(self._piece_starts, position) - 1
        before = self._byte_starts[piece] // _ID_BYTES
        position -= self._piece_starts[piece]
        if not position or piece == len(self._pieces):
            return before, before
        offsets = self._cache.offsets(self._pieces[piece])
        ended = bisect_right(offsets, position, key=itemgetter(1))
        return before + ended, before + bisect_left(offsets, position, key=itemgetter(0))


class WordCacheEncoder:
    """A tokenizer's backend, asked only for new words where that gives the same ids, and else for whole texts."""

    def __init__(self, definition: str) -> None:
        from tokenizers import Tokenizer

        self.backend = Tokenizer.from_str(definition)
        self.backend.no_padding()
        self.backend.no_truncation()
        self.backend.post_processor = None  # It would trim spaces off the offsets.
        self._cache = _WordCache(self.backend)

        added = self.backend.get_added_tokens_decoder().values()
        self._added = re.compile(f"({any_of(token.content for token in added if not token.normalized).pattern})")
        # Tokenisation starts afresh at such a token, whatever precedes it.
        self._fresh_start = any_of(t.content for t in added if not (t.normalized or t.lstrip or t.single_word))
        self.by_word = _treats_words_alone(self.backend)
        if self.by_word:
            self.by_word = self.encode([_PROBE])[0].ids.tolist() == self.backend.encode(_PROBE).ids

    def encode(self, texts: list[str]) -> list[Tokens]:
        if not self.by_word or self._cache.size > _MOST_CACHED_BYTES:
            self._cache = _WordCache(self.backend)  # Replaced, not cleared: earlier results still refer to it.
        cache = self._cache
        cuts = list(map(self._last_shared_token, ["", *texts], texts))
        split = [self._pieces(text[cut:]) for text, cut in zip(texts, cuts, strict=True)]
        cache.add(chain.from_iterable(split))
        encoded: list[Tokens] = []
        for text, cut, pieces in zip(texts, cuts, split, strict=True):
            if not cut:
                encoded.append(Tokens(pieces, cache))
                continue
            earlier = encoded[-1]
            tokens, (ended, begun) = Tokens(pieces, cache, earlier, cut), earlier.around(cut)
            is_sound = ended == begun and tokens.ids[ended] == earlier.ids[ended]  # Not if part of a longer token.
            encoded.append(tokens if is_sound else self.encode([text])[0])
        return encoded

    def _last_shared_token(self, earlier: str, text: str) -> int:
        """Where the last added token starts in a long start that the two texts share, or else 0."""
        if len(earlier) < _LEAST_SHARED or not text.startswith(earlier[:_LEAST_SHARED]):
            return 0
        shared = shared_length(earlier, text)
        for start in range(shared - _LEAST_SHARED, -_LEAST_SHARED, -_LEAST_SHARED):
            if found := [token.start() for token in self._fresh_start.finditer(text, max(0, start), shared)]:
                return found[-1]
            shared = max(0, start)
        return 0

    def _pieces(self, text: str) -> list[str]:
        if not self.by_word:
            return [text]
        parts = iter(self._added.split(text))
        words = _WORD.findall(next(parts))
        for added_token in parts:
            words.append(added_token)
            words += _WORD.findall(next(parts))
        return words


def _treats_words_alone(backend: Any) -> bool:
    """Whether a word's tokens can't depend on its neighbours. In any doubt, the library gets each text whole."""
    normalizers = _steps(backend.normalizer, "normalizers")
    splitters = _steps(backend.pre_tokenizer, "pretokenizers")
    kinds = {step["type"] for step in splitters}
    added = backend.get_added_tokens_decoder().values()
    if (
        type(backend.model).__name__ != "BPE"
        or backend.decoder is None
        or any(step["type"] != "NFC" for step in normalizers)
        or "ByteLevel" not in kinds
        or not kinds <= {"ByteLevel", "Split", "Digits"}
        or any(step.get("add_prefix_space") for step in splitters)
        or any(token.lstrip or token.rstrip or token.single_word or re.search(r"\S ", token.content) for token in added)
    ):
        return False
    with_inner_space = (token for token in backend.get_vocab(with_added_tokens=False) if "Ġ" in token[1:])
    return not any(re.search(r"\S ", backend.decoder.decode([token])) for token in with_inner_space)


def _steps(component: Any, key: str) -> list[dict[str, Any]]:
    if component is None:
        return []
    state = json.loads(component.__getstate__())
    return state.get(key, [state])
