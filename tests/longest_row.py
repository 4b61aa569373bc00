"""The longest row that `sft` trains under one --max-memory, on one rank and divided among four.

    python -m tests.longest_row

It runs on the simulated device, whose memory is exact, with attention that keeps no scores. Weights are replicated, so
that all of the gain is context parallelism's, and both sides may use every other saving.
"""

import gc
import tempfile
from bisect import bisect_left
from pathlib import Path

from tests.lm.peaks import flash_attention, scaled_llama
from tests.ranks import Pool
from tests.recipes.runs import attempt
from tests.tiny import read_metrics, tiny_tokenizer, write_rows

MAX_MEMORY = 7_000_000
LENGTHS = range(64, 8193, 64)
LEAST_GAIN = 3


def train(world, settings):
    gc.collect()
    world.accelerator.cap_memory(MAX_MEMORY)
    with flash_attention():
        return attempt(world, settings).error


def longest_row(folder, size):
    def is_too_long(length):
        out = folder / f"{size}-{length}"
        settings = {
            "model": str(folder / "model"),
            "data": write_rows(folder / f"{length}.jsonl", [{"text": "a" * (length - 1)}]),
            "out": out,
            "max_length": LENGTHS.stop,
            "steps": 1,
            "eval_share": 0,
            "precision": "fp32",
            "strategy": "replicate",
            "offload": False,
            "context_parallel": size,
        }
        error = pool.run(train, settings)[0]
        print(f"{size} x {length:,}: {error or 'trained'}", flush=True)
        assert "this row of" in str(error) if error else read_metrics(out)[0]["tokens"] >= length - 1
        return bool(error)

    with Pool(size, "sim") as pool:
        return LENGTHS[: bisect_left(LENGTHS, True, key=is_too_long)][-1]


def main():
    with tempfile.TemporaryDirectory(prefix="instep-longest-") as scratch:
        folder, model = Path(scratch), scaled_llama()
        model.config.max_position_embeddings = LENGTHS.stop
        model.resize_token_embeddings(len(tiny_tokenizer()), mean_resizing=False)
        model.save_pretrained(folder / "model")
        tiny_tokenizer().save_pretrained(folder / "model")
        alone, divided = (longest_row(folder, size) for size in (1, 4))
    print(f"One rank trains {alone:,} tokens and four train {divided:,}, which is {divided / alone:.1f} times as many.")
    assert divided >= LEAST_GAIN * alone


if __name__ == "__main__":
    main()
