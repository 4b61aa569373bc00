"""What LoRA and QLoRA save, and how an exported adapter does when peft loads it.

python -m benchmarks.lora memory [--model M] [--kinds all lora nf4 nf4-double] [-- FLAGS OF SFT]
python -m benchmarks.lora check RUN --data HELD_OUT.jsonl
"""

import argparse
import json
import subprocess
import sys
import tempfile
from pathlib import Path

from benchmarks.measure import measure

EXAMPLES = Path(__file__).parent.parent / "examples" / "questions.jsonl"
LORA = ["--lora-rank", 16]
KINDS = {
    "all": [],
    "lora": LORA,
    "nf4": [*LORA, "--quantize", "nf4"],
    "nf4-double": [*LORA, "--quantize", "nf4", "--double-quant", "--merge-into", "quantized"],
}
QUESTION = "What is the capital of France?"


def memory(arguments: argparse.Namespace) -> None:
    """Peak memory and time of the whole command, with its checkpoint and export, and what the export answers."""
    print("| trained | peak GB | seconds | checkpoint MB | held-out loss | gap of model/ | answer |")
    for kind in arguments.kinds:
        with tempfile.TemporaryDirectory() as folder:
            run = Path(folder) / "run"
            flags = ["--model", arguments.model, "--data", arguments.data, "--out", run, "--device", "cpu"]
            flags += ["--precision", arguments.precision, *KINDS[kind]]
            flags += arguments.flags or ["--steps", 3, "--batch-size", 8, "--eval-share", 0.05]
            cost = measure([sys.executable, "-m", "instep", "sft", *flags])
            lines = [json.loads(line) for line in (run / "metrics.jsonl").read_text().splitlines()]
            saved = sum(path.stat().st_size for path in run.glob("checkpoints/*/*"))
            gap = json.loads((run / "model/export_gap.json").read_text())["gap"]
            chat = [
                sys.executable,
                "-m",
                "instep",
                "chat",
                run / "model",
            ]
            chat += ["--temperature", "0", "--max-new-tokens", "16", "--precision", arguments.precision]
            answer = subprocess.run(chat, input=QUESTION, capture_output=True, text=True, check=True).stdout.strip()
        print(
            f"| {kind} | {cost.peak_bytes / 1e9:.2f} | {cost.seconds:.0f} | {saved / 1e6:,.0f} | "
            f"{lines[0]['eval_start_loss']:.3f} to {lines[-1]['eval_loss']:.3f} | {gap:.2g} | {answer} |",
            flush=True,
        )


def check(arguments: argparse.Namespace) -> None:
    """Losses and replies from peft and transformers. instep gives only the token ids and the loss mask."""
    import peft
    import torch
    import transformers
    import yaml

    from instep.data.chat.tokenizer import load_tokenizer
    from instep.data.config import DataConfig
    from instep.data.prepare import prepare
    from instep.model_source import find_model

    run = Path(arguments.run)
    record = yaml.safe_load((run / "config.yaml").read_text())
    config = DataConfig(model=str(run), data=(arguments.data,), eval_share=0)
    chat = load_tokenizer(find_model(str(run)), config)
    prepared = prepare(config, chat, seed=0).train
    rows = [sequence for index in range(len(prepared)) for sequence in prepared[index]]

    @torch.no_grad()
    def loss(model: torch.nn.Module) -> float:
        total = 0.0
        for row in rows:
            ids, weights = torch.tensor(row.ids).long(), torch.tensor(row.weights)
            losses = torch.nn.functional.cross_entropy(model(ids[None]).logits[0, :-1], ids[1:], reduction="none")
            total += float(losses @ weights[1:])
        return total / int(prepared.trained_counts.sum())

    def adapted(**settings: object) -> torch.nn.Module:
        model = peft.AutoPeftModelForCausalLM.from_pretrained(run / "adapter", dtype=torch.float32, **settings)
        for module in model.modules():
            module.support_avx512bf16_for_cpu = False  # bitsandbytes would round to bf16 on those chips
        return model

    print("the run's last eval_loss:", json.loads((run / "metrics.jsonl").read_text().splitlines()[-1])["eval_loss"])
    if record["quantize"]:
        in_4_bits = transformers.BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4")
        print("peft on the 4-bit base:", loss(adapted(quantization_config=in_4_bits, device_map="cpu")))
    print("peft on the unquantized base:", loss(adapted()))
    merged = transformers.AutoModelForCausalLM.from_pretrained(run / "model", dtype=torch.float32)
    print("the merged model, saved in the base's dtype:", loss(merged))

    prompts = [row.ids[: row.weights.nonzero()[0][0]].tolist() for row in rows[: arguments.prompts]]
    chat.tokenizer.padding_side, chat.tokenizer.pad_token_id = "left", chat.stop_ids[0]
    batch = chat.tokenizer.pad({"input_ids": prompts}, return_tensors="pt")
    replies = merged.generate(**batch, max_new_tokens=64, do_sample=False)[:, batch["input_ids"].shape[1] :]
    ended = sum(chat.stop_ids[0] in reply for reply in replies.tolist())
    print(f"greedy replies that end by themselves within 64 tokens: {ended} of {len(prompts)}")
    for reply in replies[:3].tolist():
        print(" ", repr(chat.decode(reply).partition(chat.traits.reply_end)[0]))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    commands = parser.add_subparsers(required=True)
    measuring = commands.add_parser("memory")
    measuring.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    measuring.add_argument("--kinds", nargs="+", choices=KINDS, default=list(KINDS))
    measuring.add_argument("--precision", default="fp32")
    measuring.add_argument("--data", default=EXAMPLES)
    measuring.add_argument("flags", nargs="*", help="in place of three steps of eight rows")
    measuring.set_defaults(function=memory)
    checking = commands.add_parser("check")
    checking.add_argument("run", help="a finished LoRA run of instep sft")
    checking.add_argument("--data", required=True, help="the run's --eval-data")
    checking.add_argument("--prompts", type=int, default=20)
    checking.set_defaults(function=check)
    arguments = parser.parse_args()
    arguments.function(arguments)


if __name__ == "__main__":
    main()
