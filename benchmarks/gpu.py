"""`instep sft` against transformers' Trainer on one GPU, offline: the same random model, rows and batches.

The Trainer gets bf16, TF32, fused AdamW, rows sorted by length within a batch, and the best of several micro-batches.
It does not get the kernels that transformers would fetch from the Hub.
"""

import argparse
import json
import os
import sys
import tempfile
from pathlib import Path

import numpy as np
import torch
import transformers
from tokenizers import Tokenizer, models, pre_tokenizers

import instep
from benchmarks.measure import measure
from instep.data.chat.tokenizer import load_tokenizer
from instep.data.config import DataConfig
from instep.data.prepare import prepare
from instep.model_source import find_model

# Vocabulary, hidden size, MLP size, layers, heads, KV heads, and the median tokens of a turn.
SIZES = {
    "1b": (128_256, 2048, 8192, 16, 32, 8, 200),
    "360m": (49_152, 960, 2560, 32, 15, 5, 200),
    "tiny": (256, 32, 64, 2, 4, 2, 12),
}
TEMPLATE = (
    "{% for m in messages %}{{ m.role }} {{ m.content }} <end> {% endfor %}"
    "{% if add_generation_prompt %}assistant {% endif %}"
)
WARM_UP_STEPS = 3
LR = 1e-4


def write_model(folder: Path, size: str) -> None:
    vocabulary, hidden_size, mlp, layers, heads, kv_heads, _ = SIZES[size]
    config = transformers.LlamaConfig(
        vocab_size=vocabulary,
        hidden_size=hidden_size,
        intermediate_size=mlp,
        num_hidden_layers=layers,
        num_attention_heads=heads,
        num_key_value_heads=kv_heads,
        max_position_embeddings=4096,
        tie_word_embeddings=True,
        eos_token_id=0,
    )
    torch.manual_seed(0)
    transformers.logging.disable_progress_bar()
    transformers.LlamaForCausalLM(config).save_pretrained(folder)
    words = ["<end>", "<unknown>", "user", "assistant", *(f"w{index}" for index in range(4, vocabulary))]
    core = Tokenizer(models.WordLevel({word: index for index, word in enumerate(words)}, "<unknown>"))
    core.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=core, eos_token="<end>", chat_template=TEMPLATE)
    tokenizer.save_pretrained(folder)


def write_rows(file: Path, size: str, count: int) -> None:
    """Lengths are log-normal, and words follow Zipf's law, so that there is something to learn."""
    generator = np.random.default_rng(0)
    vocabulary, *_, median = SIZES[size]

    def turn(role: str) -> dict[str, str]:
        length = int(np.clip(generator.lognormal(np.log(median), 0.8), 2, 5 * median))
        return {"role": role, "content": " ".join(f"w{4 + i % (vocabulary - 4)}" for i in generator.zipf(1.2, length))}

    file.write_text("".join(json.dumps({"messages": [turn("user"), turn("assistant")]}) + "\n" for _ in range(count)))


def write_batches(file: Path, model: Path, data: Path, batch_size: int) -> list[int]:
    """The Trainer's input: instep's own tokens in instep's own order. Gives each step's tokens."""
    config = DataConfig(model=str(model), data=str(data), eval_share=0)
    rows = prepare(config, load_tokenizer(find_model(str(model)), config), seed=0).train
    batches = [sorted(batch, key=rows.lengths.item) for batch in instep.batches(range(len(rows)), batch_size, seed=0)]
    sequences = [rows[index][0] for batch in batches for index in batch]
    examples = [{"input_ids": s.ids.tolist(), "labels": np.where(s.weights, s.ids, -100).tolist()} for s in sequences]
    file.write_text(json.dumps(examples))
    return [int(rows.lengths[batch].sum()) for batch in batches]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--size", choices=SIZES, default="360m")
    parser.add_argument("--steps", type=int, default=20)
    parser.add_argument("--batch-size", type=int, default=64)
    parser.add_argument("--micro-batches", type=int, nargs="+", default=[8, 16, 32], help="the Trainer's, in rows")
    parser.add_argument("--device", choices=["cuda", "cpu"], default="cuda", help="cpu only tries the benchmark out")
    options = parser.parse_args()
    if options.device == "cuda" and not torch.cuda.device_count():
        sys.exit("There is no GPU. To try the benchmark itself out, pass --device cpu --size tiny.")
    if options.steps <= WARM_UP_STEPS or any(options.batch_size % rows for rows in options.micro_batches):
        sys.exit(f"It takes more than {WARM_UP_STEPS} steps, and micro-batches that divide the batch.")

    with tempfile.TemporaryDirectory(prefix="instep-gpu-") as name:
        os.environ.update(HF_HUB_OFFLINE="1", INSTEP_CACHE=str(Path(name, "cache")))
        model, data, batches, run = (Path(name, part) for part in ("model", "rows.jsonl", "batches.json", "run"))
        write_model(model, options.size)
        write_rows(data, options.size, options.steps * options.batch_size)
        tokens = write_batches(batches, model, data, options.batch_size)

        settings = {"model": model, "data": data, "out": run, "eval-share": 0, "batch-size": options.batch_size}
        settings |= {"lr": LR, "schedule": "constant", "warmup": 0, "device": options.device, "processes": 1}
        settings["precision"] = "bf16" if options.device == "cuda" else "fp32"
        flags = [word for flag, value in settings.items() for word in (f"--{flag}", value)]
        measure([sys.executable, "-m", "instep", "sft", *flags])
        results = {"instep": [json.loads(line) for line in (run / "metrics.jsonl").read_text().splitlines()]}
        for rows in options.micro_batches:
            arguments = [model, batches, options.device, options.batch_size, rows, LR]
            output = measure([sys.executable, "-m", "benchmarks.gpu_trainer", *arguments]).stdout
            results[f"Trainer, micro-batches of {rows}"] = json.loads(output.splitlines()[-1])

    chip = torch.cuda.get_device_name() if options.device == "cuda" else "CPU"
    print(f"{chip}, torch {torch.__version__}, transformers {transformers.__version__}, Llama {options.size}")
    print(f"{'':30}{'tokens/s':>10}{'peak GB':>9}{'first loss':>12}{'last loss':>11}")
    speeds = {}
    for title, lines in results.items():
        if not lines:
            print(f"{title:30}out of memory")
            continue
        speeds[title] = sum(tokens[WARM_UP_STEPS:]) / sum(line["seconds"] for line in lines[WARM_UP_STEPS:])
        peak, first, last = lines[-1]["peak_memory"] / 1e9, lines[0]["loss"], lines[-1]["loss"]
        print(f"{title:30}{speeds[title]:10,.0f}{peak:9.1f}{first:12.4f}{last:11.4f}")
    ours = speeds.pop("instep")
    if speeds:
        print(f"instep runs at {ours / max(speeds.values()):.2f} times the Trainer's best.")


if __name__ == "__main__":
    main()
