"""Published models' shapes with random weights, and a tokenizer and rows to go with them."""

import json
import random
import string
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path

import torch
import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers

from benchmarks.gpu.runner import Bench, Result

_TEMPLATE = (
    "{% for m in messages %}{{ '=' if m.role == 'assistant' else '?' }}{{ m.content }}<end>{% endfor %}"
    "{% if add_generation_prompt %}={% endif %}"
)
"""Its roles are no added tokens: under LoRA, instep would train the rows of those that look unlearnt."""


@dataclass(frozen=True)
class Shape:
    """A model's architecture and sizes."""

    name: str
    family: str
    vocabulary: int
    hidden: int
    mlp: int
    layers: int
    heads: int
    kv_heads: int
    is_tied: bool

    def sized_for(self, bench: Bench) -> "Shape":
        toy = replace(self, vocabulary=320, hidden=32, mlp=64, layers=min(self.layers, 2), heads=2, kv_heads=1)
        return toy if bench.is_toy else self

    def build(self, device: torch.device | str, dtype: torch.dtype) -> transformers.PreTrainedModel:
        config = transformers.AutoConfig.for_model(
            self.family,
            vocab_size=self.vocabulary,
            hidden_size=self.hidden,
            intermediate_size=self.mlp,
            num_hidden_layers=self.layers,
            num_attention_heads=self.heads,
            num_key_value_heads=self.kv_heads,
            tie_word_embeddings=self.is_tied,
            max_position_embeddings=2**19,
            bos_token_id=None,
            eos_token_id=0,
        )
        torch.manual_seed(0)
        with torch.device(device):
            return transformers.AutoModelForCausalLM.from_config(config, dtype=dtype).eval()


QWEN_05B = Shape("Qwen2.5 0.5B", "qwen2", 151_936, 896, 4864, 24, 14, 2, is_tied=True)
QWEN_15B = Shape("Qwen2.5 1.5B", "qwen2", 151_936, 1536, 8960, 28, 12, 2, is_tied=True)
LLAMA_1B = Shape("Llama 3.2 1B", "llama", 128_256, 2048, 8192, 16, 32, 8, is_tied=True)
LLAMA_8B = Shape("Llama 3.1 8B", "llama", 128_256, 4096, 14_336, 32, 32, 8, is_tied=False)
LLAMA_70B = Shape("Llama 3.1 70B", "llama", 128_256, 8192, 28_672, 80, 64, 8, is_tied=False)


def model_folder(bench: Bench, shape: Shape) -> Path:
    """A folder with a model of that shape, which is written on first use. A byte of its text is a token."""
    folder = bench.scratch / f"{shape.family}-{shape.hidden}x{shape.layers}"
    if not (folder / "tokenizer.json").exists():
        bench.measure(f"writing {shape.name}", write_model, folder, shape, bench.device, limit=120)
    return folder


def write_model(folder: Path, shape: Shape, device: str, corpus: Path | None = None) -> Iterator[Result]:
    """The tokenizer is a byte-level BPE, with merges only if there is a corpus to learn them from."""
    transformers.logging.disable_progress_bar()
    shape.build(device, torch.bfloat16).save_pretrained(folder, max_shard_size="4GB")
    core = Tokenizer(models.BPE())
    core.pre_tokenizer, core.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(vocab_size=shape.vocabulary, special_tokens=["<end>"], initial_alphabet=alphabet)
    core.train([str(corpus)] if corpus else [], trainer)
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=core, eos_token="<end>", chat_template=_TEMPLATE)
    tokenizer.save_pretrained(folder)
    yield {"bytes": sum(file.stat().st_size for file in folder.iterdir())}


def write_rows(file: Path, count: int, length: int, *, pairs: bool) -> Path:
    """Random texts of exactly `length` tokens, or pairs whose two sides are that long, with half of it the prompt."""
    generator = random.Random(0)

    def text(tokens: int) -> str:
        return "".join(generator.choices(string.ascii_letters + string.digits, k=tokens))

    def pair() -> dict[str, str]:
        half = length // 2  # the template adds three tokens to the prompt, and one to a reply
        return {"prompt": text(half - 3), "chosen": text(half - 1), "rejected": text(half - 1)}

    file.write_text("".join(json.dumps(pair() if pairs else {"text": text(length - 1)}) + "\n" for _ in range(count)))
    return file
