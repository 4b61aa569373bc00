"""The peak memory of a process under each strategy, beside the estimate of `instep plan`.

python -m benchmarks.memory                       # 303M parameters; the largest case takes about 25 GB
python -m benchmarks.memory --processes 2 --strategies replicate auto --max-memory 5GB

The model is SmolLM2-360M's architecture with fewer layers and random weights, stored in bf16. The peak is the highest
resident size that any process of the whole command reached, in loading, training, saving or export.
"""

import argparse
import json
import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

TOKENIZER = "HuggingFaceTB/SmolLM2-135M-Instruct"
ROWS = 4
# In a process of its own: a child's peak starts from its parent's size.
MAKE_MODEL = """
import sys, torch, transformers
folder, layers, tokenizer = sys.argv[1:]
transformers.logging.disable_progress_bar()
torch.manual_seed(0)
config = transformers.LlamaConfig(
    vocab_size=49152, hidden_size=960, intermediate_size=2560, num_hidden_layers=int(layers), num_attention_heads=15,
    num_key_value_heads=5, tie_word_embeddings=True,
)
transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).save_pretrained(folder)
transformers.AutoTokenizer.from_pretrained(tokenizer).save_pretrained(folder)
"""


def write_rows(path: Path, tokens: int) -> None:
    """Write rows that each fill most of a micro-batch. The chat template adds about 40 tokens."""
    rows = ({"prompt": f"Count {row}.", "completion": " ".join(["one"] * (tokens - 42))} for row in range(2 * ROWS))
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))


def run(*words: object) -> tuple[int, int, str]:
    """A command's exit status, the peak bytes of its largest process, and its output."""
    with tempfile.TemporaryFile("w+") as output:
        command = [sys.executable, "-m", "instep", *map(str, words)]
        process = subprocess.Popen(command, stdout=output, stderr=output)
        _, status, usage = os.wait4(process.pid, 0)
        process.returncode = os.waitstatus_to_exitcode(status)
        output.seek(0)
        return process.returncode, usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024), output.read()


def estimates(flags: list[object]) -> dict[str, int]:
    command = [sys.executable, "-m", "instep", "plan", "sft", *map(str, flags), "--json"]
    plan = json.loads(subprocess.run(command, check=True, stdout=subprocess.PIPE).stdout)
    checkpointing = "--activation-checkpointing" in flags
    options = [option for option in plan["options"] if option["activation_checkpointing"] == checkpointing]
    return {option["strategy"]: option["total"] for option in options}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--processes", type=int, nargs="+", default=[1, 2, 4])
    parser.add_argument("--strategies", nargs="+", default=["replicate", "shard-optimizer", "shard"])
    parser.add_argument("--layers", type=int, default=26)
    parser.add_argument("--tokens", type=int, default=128, help="in a micro-batch")
    parser.add_argument("--precision", default="fp32")
    arguments, other_flags = parser.parse_known_args()

    with tempfile.TemporaryDirectory(prefix="instep-memory-") as scratch:
        model, data, out = (Path(scratch) / name for name in ("model", "rows.jsonl", "run"))
        subprocess.run([sys.executable, "-c", MAKE_MODEL, model, str(arguments.layers), TOKENIZER], check=True)
        write_rows(data, arguments.tokens)
        print("| processes | strategy | peak | estimate | off by | last loss |\n|---|---|---|---|---|---|")
        for processes in arguments.processes:
            flags = ["--model", model, "--data", data, "--eval-share", 0, "--device", "cpu", "--processes", processes]
            flags += ["--precision", arguments.precision, "--micro-tokens", arguments.tokens, *other_flags]
            expected = {}
            for strategy in arguments.strategies:
                own = [*flags, "--strategy", strategy]
                status, peak, output = run("sft", *own, "--out", out, "--steps", 2, "--batch-size", ROWS)
                if status:
                    print(f"| {processes} | {strategy} | status {status}: {output.splitlines()[-1]} |", flush=True)
                else:
                    said = next(line for line in output.splitlines() if line.lstrip().startswith("strategy"))
                    taken = said.split()[1].rstrip(":")
                    if taken not in expected:
                        expected = estimates(own)
                    loss = json.loads((out / "metrics.jsonl").read_text().splitlines()[-1])["loss"]
                    label = strategy if taken == strategy else f"{strategy} ({taken})"
                    cells = [processes, label, f"{peak / 1e9:.2f} GB"]
                    cells += [f"{expected[taken] / 1e9:.2f} GB", f"{expected[taken] / peak - 1:+.0%}", f"{loss:.5f}"]
                    print(f"| {' | '.join(map(str, cells))} |", flush=True)
                shutil.rmtree(out, ignore_errors=True)


if __name__ == "__main__":
    main()
