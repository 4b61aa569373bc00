"""Tiny models of each family that instep writes as GGUF, with tokenizers of the family's structure."""

import json
from functools import cache
from pathlib import Path

import transformers
from tokenizers import Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers, processors, trainers

from instep.data.chat.template import CHATML_TEMPLATE
from instep.lm.record import Prompting
from instep.model_source import find_model
from instep.recipes.export.gguf import vocabulary
from instep.recipes.export.gguf.writing import GgufExport
from tests.data import templates
from tests.tiny import tiny_model

TEXTS = [
    "Hello, World! It's 12345 o'clock, I'LL say: x=3.14159/2;",
    "  two  spaces,\ttabs\r\n\n\nand   a last one ",
    "def parseHTTPHeader(a_b):\n    return a_b[10:200]  # naïve café",
    "東京は 2024 年。Привет, мир! 🙂",
    "the model's tokens and the models' weights weren't there",
]
_SPECIAL = [
    "<unk>",
    "<s>",
    "</s>",
    "<|im_start|>",
    "<|im_end|>",
    "<start_of_turn>",
    "<end_of_turn>",
    "[INST]",
    "[/INST]",
]
_SIZES = {
    "hidden_size": 64, "intermediate_size": 96, "num_hidden_layers": 2, "num_attention_heads": 2,
    "num_key_value_heads": 1, "max_position_embeddings": 512, "bos_token_id": 1, "eos_token_id": 2,
    "pad_token_id": None, "vocab_size": 704,
}  # fmt: skip
_WIDE = {**_SIZES, "head_dim": 64}
_GEMMA = {**_WIDE, "query_pre_attn_scalar": 64, "sliding_window": 6}
_STRETCHED = {"factor": 8.0, "original_max_position_embeddings": 64, "rope_theta": 500.0}
_LLAMA_3 = {"rope_type": "llama3", "low_freq_factor": 1.0, "high_freq_factor": 4.0, **_STRETCHED}
_GEMMA_3_ROPE = {
    "full_attention": {"rope_type": "linear", "factor": 8.0, "rope_theta": 1e6},
    "sliding_attention": {"rope_type": "default", "rope_theta": 100.0},
}
_GEMMA_3 = {**_GEMMA, "num_hidden_layers": 6, "rope_parameters": _GEMMA_3_ROPE}
_VISION = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
_VISION |= {"image_size": 8, "patch_size": 4}
_CHATML = "{{- bos_token }}\n" + CHATML_TEMPLATE

FAMILIES = {
    "llama2": (lambda: transformers.LlamaConfig(**_SIZES, attention_bias=True, mlp_bias=True), "prefixed", _CHATML),
    "llama3": (lambda: transformers.LlamaConfig(**_SIZES, rope_parameters=_LLAMA_3), "llama-bpe", _CHATML),
    "smollm": (lambda: transformers.LlamaConfig(**_SIZES, tie_word_embeddings=True), "smollm", CHATML_TEMPLATE),
    "mistral": (lambda: transformers.MistralConfig(**_WIDE, sliding_window=256), "metaspace", templates.MISTRAL),
    "mistral3": (
        lambda: transformers.Mistral3Config(
            text_config={**_WIDE, "model_type": "mistral", "sliding_window": None},
            vision_config={**_VISION, "model_type": "pixtral", "head_dim": 8},
            tie_word_embeddings=False,
        ),
        "tekken",
        templates.MISTRAL,
    ),
    "qwen2": (
        lambda: transformers.Qwen2Config(**_SIZES, rope_parameters={"rope_type": "yarn", **_STRETCHED}),
        "qwen2",
        templates.QWEN_2,
    ),
    "qwen3": (lambda: transformers.Qwen3Config(**_WIDE, tie_word_embeddings=True), "qwen2", templates.QWEN_3),
    "gpt-2 tokens": (lambda: transformers.LlamaConfig(**_SIZES), "gpt-2", CHATML_TEMPLATE),
    "smaug tokens": (lambda: transformers.LlamaConfig(**_SIZES), "smaug-bpe", _CHATML),
    "gemma": (lambda: transformers.GemmaConfig(**_WIDE), "gemma", templates.GEMMA),
    "gemma2": (
        lambda: transformers.Gemma2Config(**_GEMMA, attn_logit_softcapping=1.5, final_logit_softcapping=8.0),
        "gemma",
        templates.GEMMA,
    ),
    "gemma3 text": (lambda: transformers.Gemma3TextConfig(**_GEMMA_3), "gemma", templates.GEMMA),
    "gemma3": (
        lambda: transformers.Gemma3Config(text_config=_GEMMA_3, vision_config=_VISION, mm_tokens_per_image=4),
        "gemma",
        templates.GEMMA,
    ),
}
"""For each: its config, the kind of its tokenizer, and its chat template."""
_PATTERNS = {"llama-bpe": vocabulary.LLAMA_3, "smaug-bpe": vocabulary.LLAMA_3, "tekken": vocabulary.TEKKEN}
_PATTERNS["qwen2"] = vocabulary.QWEN_2


def _byte_level(kind):
    """Its merges are learnt from whole texts, so only the pre-tokenizer keeps them from joining two words."""
    core = Tokenizer(models.BPE(ignore_merges=kind in ("llama-bpe", "tekken")))
    core.pre_tokenizer = as_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(
        vocab_size=700, initial_alphabet=alphabet, special_tokens=_SPECIAL, show_progress=False
    )
    core.train_from_iterator([text[start : start + 6] for text in TEXTS for start in range(len(text))], trainer)
    words = pre_tokenizers.ByteLevel(add_prefix_space=False)
    if kind in _PATTERNS:
        steps = [pre_tokenizers.Split(Regex(_PATTERNS[kind]), "isolated"), as_bytes]
    else:
        steps = [pre_tokenizers.Digits(individual_digits=True), words] if kind == "smollm" else [words]
    core.pre_tokenizer, core.decoder = pre_tokenizers.Sequence(steps), decoders.ByteLevel()
    return core


def _sentencepiece(kind):
    """As transformers converts one: every way to join two pieces is a merge, in the order of the tokens."""
    text = "▁".join(TEXTS[:3] + TEXTS[4:]).replace(" ", "▁")
    pieces = dict.fromkeys(text[start : start + size] for size in (2, 3, 1) for start in range(len(text)))
    tokens = [*_SPECIAL, *(f"<0x{byte:02X}>" for byte in range(256)), *pieces]
    ids = {token: index for index, token in enumerate(tokens)}
    merges = [(piece[:cut], piece[cut:]) for piece in pieces for cut in range(1, len(piece))]
    core = Tokenizer(models.BPE(ids, merges, unk_token="<unk>", byte_fallback=True, fuse_unk=True))
    core.add_special_tokens(_SPECIAL)
    if kind == "metaspace":
        core.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first", split=False)
    else:
        core.normalizer = normalizers.Sequence(
            [*[normalizers.Prepend("▁")] * (kind == "prefixed"), normalizers.Replace(" ", "▁")]
        )
    core.decoder = decoders.Sequence([decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()])
    return core


@cache
def _definition(kind):
    core = _sentencepiece(kind) if kind in ("prefixed", "metaspace", "gemma") else _byte_level(kind)
    core.post_processor = processors.TemplateProcessing(single="<s> $A", special_tokens=[("<s>", 1)])
    return core.to_str()


def save_family(folder, family, edit=lambda definition: None, **settings):
    """Save a tiny model, and give it with its tokenizer. `edit` may change the tokenizer's JSON."""
    transformers.logging.disable_progress_bar()
    make_config, kind, template = FAMILIES[family]
    config, definition = make_config(), json.loads(_definition(kind))
    config.update(settings)
    edit(definition)
    auto = transformers.AutoModelForImageTextToText if config.sub_configs else transformers.AutoModelForCausalLM
    model = tiny_model(config=config, auto=auto)
    model.save_pretrained(folder)
    core = Tokenizer.from_str(json.dumps(definition))
    names = {"unk_token": "<unk>", "bos_token": "<s>", "eos_token": "</s>"}
    transformers.PreTrainedTokenizerFast(tokenizer_object=core, chat_template=template, **names).save_pretrained(folder)
    return model, transformers.AutoTokenizer.from_pretrained(folder)


def write_gguf(folder, kind="f16", **prompting):
    """The GGUF file of a saved model, in its folder."""
    source, prompting = find_model(str(folder)), Prompting(**prompting)
    export = GgufExport(source, source, prompting, prompting.open(source).stop_ids)
    export.write(source, path := Path(folder, f"{kind}.gguf"), kind)
    return path
