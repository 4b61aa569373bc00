"""The publishers' chat templates that the installed TRL ships, each with a byte-level tokenizer of its markers."""

import importlib.util
import re
from functools import cache
from pathlib import Path

from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from tests.data.kit import Run, write_rows

FOLDER = Path(importlib.util.find_spec("trl").origin).parent / "chat_templates"
NAMES = sorted(path.stem for path in FOLDER.glob("*.jinja") if not path.stem.endswith("_training"))
"""The others are TRL's own rewritings of these."""

_MARKER = re.compile(r"<[|｜][^\s<>]+>|<\w+\|>|<\w+_of_\w+>|\[/?[A-Z_]{4,}\]|</?assistant>|</s>")  # noqa: RUF001
_SPELLED_IN_PIECES = {"phi": ["<|user|>", "<|assistant|>", "<|system|>"]}
# Where each family's models stop, as their configs declare it: first eos_token. The longest name that fits holds.
_STOPS = {
    "": ["<|im_end|>"],
    "cohere": ["<|END_OF_TURN_TOKEN|>"],
    "deepseek": ["<｜end▁of▁sentence｜>"],  # noqa: RUF001
    "diffusion_gemma": ["<eos>", "<turn|>", "<|tool_response>"],
    "gemma": ["<eos>", "<end_of_turn>"],
    "gemma4": ["<eos>", "<turn|>", "<|tool_response>"],
    "glm": ["<|endoftext|>", "<|user|>", "<|observation|>"],
    "gptoss": ["<|return|>", "<|call|>"],
    "idefics": ["<end_of_utterance>"],
    "inkling": ["<|content_model_end_sampling|>"],
    "laguna": ["〈|EOS|〉", "</assistant>"],
    "llama": ["<|eot_id|>", "<|eom_id|>"],
    "llava": ["</s>"],
    "mistral": ["</s>"],
    "muse": ["<|eot|>"],
    "olmo": ["<|endoftext|>", "<|im_end|>"],
    "phi": ["<|endoftext|>", "<|end|>"],
    "phi4": ["<|im_end|>"],
    "phi4_mini": ["<|endoftext|>", "<|end|>"],
    "smolvlm": ["<end_of_utterance>"],
}


def stops(name):
    return _STOPS[max((family for family in _STOPS if name.startswith(family)), key=len)]


@cache
def reference(name):
    """transformers' tokenizer for one template."""
    from transformers import PreTrainedTokenizerFast

    source = (FOLDER / f"{name}.jinja").read_text()
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    backend = Tokenizer(models.BPE({letter: number for number, letter in enumerate(alphabet)}, []))
    backend.pre_tokenizer, backend.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    markers = {"<s>", *stops(name), *_MARKER.findall(source), *_SPELLED_IN_PIECES.get(name[:3], ())}
    backend.add_special_tokens(sorted(markers))
    backend.add_tokens([tag for tag in ("<think>", "</think>", "<tool_call>", "</tool_call>") if tag in source])
    return PreTrainedTokenizerFast(
        tokenizer_object=backend, bos_token="<s>", eos_token=stops(name)[0], chat_template=source
    )


def run(name, row, folder, **settings):
    """One row, or a list of turns, prepared for training under a publisher's template."""
    data = write_rows(folder / "row.jsonl", [{"messages": row} if isinstance(row, list) else row])
    declared = reference(name).convert_tokens_to_ids(stops(name))
    return Run(data, raw=reference(name), declared_stop_ids=declared, **{"max_length": 10**6} | settings)
