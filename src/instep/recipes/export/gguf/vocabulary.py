"""A tokenizer as llama.cpp describes it.

llama.cpp does not run a tokenizer.json. It has its own code for each kind of tokenizer, chosen by a name in the file,
and a wrong name gives other tokens without an error. So a name is written only for a structure that is known in full.
"""

import json
from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

from instep.data.chat.template import TemplateRefusalError
from instep.data.chat.tokenizer import ChatTokenizer
from instep.notices import notice
from instep.recipes.export.gguf.architecture import UnsupportedError

_SPACE = "▁"
_CONTRACTIONS = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)"
_WHITE = r"|\s*[\r\n]+|\s+(?!\S)|\s+"
_LEAD, _UPPER, _LOWER = r"[^\r\n\p{L}\p{N}]?", r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
LLAMA_3 = _CONTRACTIONS + "|" + _LEAD + r"\p{L}+|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*" + _WHITE
QWEN_2 = LLAMA_3.replace("{1,3}", "")
TEKKEN = f"{_LEAD}{_UPPER}*{_LOWER}+|{_LEAD}{_UPPER}+{_LOWER}*" + r"|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n/]*" + _WHITE
_PRE_TOKENIZERS: dict[tuple[tuple[str | None, ...], bool], str] = {
    (("words",), False): "gpt-2",
    (("digits", "words"), False): "smollm",
    ((LLAMA_3, "bytes"), True): "llama-bpe",
    ((LLAMA_3, "bytes"), False): "smaug-bpe",
    ((QWEN_2, "bytes"), False): "qwen2",
    ((TEKKEN, "bytes"), True): "tekken",
}
"""By the steps that split text, and by whether a word that is in the vocabulary skips the merges."""
_MARK_SPACES = {"type": "Replace", "pattern": {"String": " "}, "content": _SPACE}
_LEADING_SPACE = {"type": "Prepend", "prepend": _SPACE}
_NORMAL, _UNKNOWN, _CONTROL, _USER_DEFINED, _UNUSED, _BYTE = range(1, 7)
_PROBE = [
    {"role": "user", "content": "What's 1234 + 56?\n\n  Use  words, café."},
    {"role": "assistant", "content": "It is 1290."},
    {"role": "user", "content": "Thanks"},
]


def vocabulary_metadata(tokenizer: ChatTokenizer, size: int, stop_ids: Sequence[int]) -> dict[str, Any]:
    """The `tokenizer.ggml` keys, for an embedding of `size` rows. Refuses a tokenizer that llama.cpp lacks."""
    definition = json.loads(tokenizer.definition)
    model = definition["model"]
    has_extras = any(map(model.get, ("dropout", "continuing_subword_prefix", "end_of_word_suffix")))
    if model["type"] != "BPE" or has_extras or not model["merges"]:
        raise UnsupportedError("its tokenizer, which is not plain BPE")
    tokens, types = _tokens(definition, size)
    prompt = _probe_prompt(tokenizer)
    own = _sentencepiece(definition, tokens, prompt) if model["byte_fallback"] else _byte_level(definition, prompt)
    values = {"tokens": tokens, "token_type": types, **own, **_special_ids(tokenizer, stop_ids)}
    # llama.cpp takes the start token off a rendered prompt and adds it again, even if the template wrote none.
    values |= {"add_bos_token": adds_start_token(tokenizer), "add_eos_token": False}
    return {f"tokenizer.ggml.{key}": value for key, value in values.items()}


def adds_start_token(tokenizer: ChatTokenizer) -> bool:
    """Whether the server is to put the start token before a prompt."""
    return bool(tokenizer.start_text) and _probe_prompt(tokenizer).startswith(tokenizer.start_text)


def _probe_prompt(tokenizer: ChatTokenizer) -> str:
    with suppress(TemplateRefusalError):
        return tokenizer.template.render(_PROBE, prompt=True)
    return tokenizer.start_text + _PROBE[0]["content"]


def _tokens(definition: dict[str, Any], size: int) -> tuple[list[str], list[int]]:
    """The text and the type of each row of the embedding."""
    model = definition["model"]
    rows = {index: (text, _NORMAL) for text, index in model["vocab"].items()}
    for token in definition["added_tokens"]:
        # Gemma adds runs of its mark for a space. As added tokens, llama.cpp would print the marks themselves.
        if token["special"] or not (model["byte_fallback"] and set(token["content"]) == {_SPACE}):
            rows[token["id"]] = (token["content"], _CONTROL if token["special"] else _USER_DEFINED)
    if model["byte_fallback"]:
        marked = {f"<0x{byte:02X}>": _BYTE for byte in range(256)} | {model["unk_token"]: _UNKNOWN}
        rows |= {model["vocab"][text]: (text, kind) for text, kind in marked.items() if text in model["vocab"]}
    filled = [rows.get(index, (f"[PAD{index}]", _UNUSED)) for index in range(size)]
    return [text for text, _ in filled], [kind for _, kind in filled]


def _byte_level(definition: dict[str, Any], prompt: str) -> dict[str, Any]:
    model = definition["model"]
    steps = tuple(map(_step_name, _steps(definition["pre_tokenizer"], "pretokenizers")))
    if (name := _PRE_TOKENIZERS.get((steps, model["ignore_merges"]))) is None:
        raise UnsupportedError("its pre-tokenizer, which is none that instep knows llama.cpp to have")
    if _steps(definition["normalizer"], "normalizers") not in ([], [{"type": "NFC"}]):
        raise UnsupportedError("its tokenizer's normalizer")
    if not _agrees(definition, prompt, None, definition["pre_tokenizer"]):
        raise UnsupportedError("its added tokens, which take the spaces around them")
    return {"model": "gpt2", "pre": name, "merges": [" ".join(pair) for pair in model["merges"]]}


def _step_name(step: dict[str, Any]) -> str | None:
    match step:
        case {"type": "ByteLevel", "add_prefix_space": False, "use_regex": has_pattern}:
            return "words" if has_pattern else "bytes"
        case {"type": "Digits", "individual_digits": True}:
            return "digits"
        case {"type": "Split", "pattern": {"Regex": pattern}, "behavior": "Isolated", "invert": False}:
            return pattern
        case {"type": "Split", "pattern": {"Regex": pattern}, "behavior": "Removed", "invert": True}:
            return pattern  # the same, for a pattern that leaves nothing between its matches
    return None


def _sentencepiece(definition: dict[str, Any], tokens: list[str], prompt: str) -> dict[str, Any]:
    """llama.cpp joins any two pieces that make a token, the one of the highest score first."""
    model = definition["model"]
    steps = [*_steps(definition["normalizer"], "normalizers"), *_steps(definition["pre_tokenizer"], "pretokenizers")]
    if not steps or not all(map(_only_marks_spaces, steps)):
        raise UnsupportedError("the steps that its tokenizer takes before SentencePiece's merges")
    ways = Counter(left + right for left, right in model["merges"])
    pieces = model["vocab"].keys() - {token["content"] for token in definition["added_tokens"]}
    for token, count in ways.items():
        if count < sum(token[:cut] in pieces and token[cut:] in pieces for cut in range(1, len(token))):
            raise UnsupportedError("its tokenizer's merges, which are not SentencePiece's")
    ranks = {token: rank for rank, token in enumerate(ways)}
    for has_prefix in (False, True):
        normalizer = {"type": "Sequence", "normalizers": [*[_LEADING_SPACE] * has_prefix, _MARK_SPACES]}
        if _agrees(definition, prompt, normalizer, None):
            scores = [-float(ranks.get(token, len(ranks))) for token in tokens]
            return {"model": "llama", "pre": "default", "scores": scores, "add_space_prefix": has_prefix}
    raise UnsupportedError("the spaces that its tokenizer adds or drops around the chat template's tokens")


def _only_marks_spaces(step: dict[str, Any]) -> bool:
    match step:
        case {"type": "Metaspace", "split": False}:
            return step["replacement"] == _SPACE
        case {"type": "Split", "pattern": {"String": " "}}:  # Gemma's, which runs when no space is left
            return True
    return step in (_MARK_SPACES, _LEADING_SPACE)


def _steps(stage: dict[str, Any] | None, key: str) -> list[dict[str, Any]]:
    if stage is None:
        return []
    return [step for inner in stage[key] for step in _steps(inner, key)] if key in stage else [stage]


def _agrees(definition: dict[str, Any], prompt: str, normalizer: Any, pre_tokenizer: Any) -> bool:
    """Whether the prompt keeps its tokens under these stages, with added tokens matched to the letter as well."""
    from tokenizers import Tokenizer

    literal = dict.fromkeys(("lstrip", "rstrip", "single_word", "normalized"), False)
    added = [token | literal for token in definition["added_tokens"]]
    theirs = definition | {"normalizer": normalizer, "pre_tokenizer": pre_tokenizer, "added_tokens": added}
    both = (Tokenizer.from_str(json.dumps(each)) for each in (definition, theirs))
    return len({tuple(each.encode(prompt, add_special_tokens=False).ids) for each in both}) == 1


def _special_ids(tokenizer: ChatTokenizer, stop_ids: Sequence[int]) -> dict[str, int]:
    """llama.cpp stops at three ids. The first is also its templates' `eos_token`."""
    raw, stops = tokenizer.tokenizer, list(stop_ids)
    if raw.eos_token_id in stops and "eos_token" in "".join(tokenizer.template.sources.values()):
        stops.insert(0, stops.pop(stops.index(raw.eos_token_id)))
    if others := raw.convert_ids_to_tokens(stops[3:]):
        notice(f"A GGUF file holds three stop tokens. Name the others in requests to llama.cpp: {' '.join(others)}")
    ids = dict(zip(("eos", "eot", "eom"), stops, strict=False))
    # Left out, the start token would be an id of llama.cpp's choosing.
    ids |= {"bos": stops[0] if raw.bos_token_id is None else raw.bos_token_id, "unknown": raw.unk_token_id}
    return {f"{name}_token_id": index for name, index in ids.items() if index is not None}
