"""A hybrid and a model with attention sinks, beside an earlier checkout that ran them a row at a time.

    python -m benchmarks.families --data dolly.jsonl --before CHECKOUT

Both are random models of about 100M parameters. Training is `sft` on 16 rows a step, timed from the second step on.
Sampling is one reply to each row's prompt, with the prompts in the time. The checkout's C extensions must be built in
place. Exits with 1 if training is not 1.3 times as fast as before, and sampling twice.
"""

import argparse
import json
import sys
import tempfile
from itertools import islice
from pathlib import Path

import torch
import transformers

from benchmarks import workloads
from benchmarks.measure import measure

TARGETS = {"training": 1.3, "sampling": 2.0}
ROWS_A_STEP = 16
HERE = Path(__file__).parent


def configs(vocabulary: int, layers: int) -> dict[str, transformers.PretrainedConfig]:
    """The proportions are those of Qwen3.5-0.8B and of gpt-oss-20b."""
    common = {"vocab_size": vocabulary, "num_hidden_layers": layers, "tie_word_embeddings": True}
    return {
        "Qwen3.5": transformers.Qwen3_5TextConfig(
            **common,
            hidden_size=640,
            intermediate_size=2304,
            num_attention_heads=4,
            num_key_value_heads=1,
            linear_num_key_heads=10,
            linear_num_value_heads=10,
        ),
        "gpt-oss": transformers.GptOssConfig(
            **common, hidden_size=320, intermediate_size=320, num_attention_heads=8, num_key_value_heads=1,
            num_local_experts=32,
        ),
    }  # fmt: skip


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, required=True)
    parser.add_argument("--before", type=Path, required=True, help="a checkout of the release to compare with")
    parser.add_argument("--tokenizer", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--models", nargs="*", default=["Qwen3.5", "gpt-oss"])
    parser.add_argument("--precision", default="auto")
    parser.add_argument("--layers", type=int, default=8)
    parser.add_argument("--steps", type=int, default=3)
    parser.add_argument("--prompts", type=int, default=32)
    parser.add_argument("--new-tokens", type=int, default=64)
    parser.add_argument("--cpu-time", action="store_true", help="for a busy machine, with one thread")
    arguments = parser.parse_args()
    checkouts = {"before": arguments.before, "now": HERE.parent}
    for checkout in checkouts.values():
        if not any((checkout / "src").rglob("*.so")):
            parser.error(f"{checkout} has no built extensions. Run `python setup.py build_ext --inplace` there.")

    transformers.logging.disable_progress_bar()
    tokenizer = transformers.AutoTokenizer.from_pretrained(arguments.tokenizer)
    rows = list(islice(workloads.conversations(arguments.data), max(arguments.prompts, arguments.steps * ROWS_A_STEP)))
    prompts = [tokenizer.apply_chat_template(row["prompt"], add_generation_prompt=True)["input_ids"] for row in rows]
    missed = False
    print("| model | work | tokens/s before | now | ratio | target |\n|---|---|--:|--:|--:|---|")
    for name in arguments.models:
        with tempfile.TemporaryDirectory() as scratch:
            folder = Path(scratch)
            torch.manual_seed(0)
            model = transformers.AutoModelForCausalLM.from_config(configs(len(tokenizer), arguments.layers)[name])
            model.bfloat16().save_pretrained(folder / "model")
            tokenizer.save_pretrained(folder / "model")
            (folder / "rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
            job = vars(arguments) | {"batch_size": ROWS_A_STEP, "prompts": prompts[: arguments.prompts]}
            (folder / "job.json").write_text(json.dumps(job, default=str))
            before, now = (_run(checkout, folder, side) for side, checkout in checkouts.items())
        title = f"{name}, {model.num_parameters() / 1e6:.0f}M, {now['precision']}"
        for work, target in TARGETS.items():
            ratio = now[work] / before[work]
            missed |= ratio < target
            verdict = f"{target}: {'met' if ratio >= target else 'missed'}"
            print(
                f"| {title} | {work} | {before[work]:,.0f} | {now[work]:,.0f} | {ratio:.2f} | {verdict} |", flush=True
            )
        print(f"First losses: {before['loss']:.4f} before, {now['loss']:.4f} now.", file=sys.stderr)
    return int(missed)


def _run(checkout: Path, folder: Path, side: str) -> dict:
    command = [sys.executable, "-P", HERE / "families_side.py", folder, side]
    environment = {"PYTHONPATH": str(checkout / "src"), "INSTEP_CACHE": str(folder / "cache")}
    return json.loads(measure(command, environment).stdout.splitlines()[-1])


if __name__ == "__main__":
    sys.exit(main())
