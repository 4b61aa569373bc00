"""The reward, DPO and KTO losses beside TRL's, for the same weights and rows, with a policy that is not its reference.

TRL also counts what a template writes after a reply's end token, so the template is tried with and without that.
"""

import argparse
import json
import tempfile
from itertools import islice
from pathlib import Path

import torch
import transformers

import instep
from benchmarks import workloads
from benchmarks.measure import measure
from benchmarks.peers import TRL, peer_python
from instep.data.chat.render import prompt_hash
from instep.workflows.evaluate import evaluate


def write_models(name: str, folder: Path) -> None:
    torch.manual_seed(0)
    policy = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    with torch.no_grad():
        for parameter in policy.parameters():
            parameter.mul_(1 + 0.03 * torch.randn_like(parameter))
    policy.save_pretrained(folder / "policy")
    scorer = transformers.AutoModelForSequenceClassification.from_pretrained(name, num_labels=1, dtype=torch.float32)
    scorer.save_pretrained(folder / "reward")
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    for part in ("policy", "reward"):
        tokenizer.save_pretrained(folder / part)
    trimmed = "{% set text %}" + tokenizer.chat_template + "{% endset %}"
    (folder / "trimmed.jinja").write_text(trimmed + "{{ text if add_generation_prompt else text | trim }}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, required=True, help="a file of pairs")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--pairs", type=int, default=4)
    options = parser.parse_args()
    transformers.logging.set_verbosity_error()

    with tempfile.TemporaryDirectory() as name, instep.start("cpu") as world:
        folder, rows = Path(name), islice(workloads.pairs(options.data), options.pairs)
        (folder / "rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
        # In this order, both sides mismatch each prompt with the reply before its own.
        single = sorted(islice(workloads.feedback(options.data), options.pairs), key=lambda r: prompt_hash(r["prompt"]))
        (folder / "feedback.jsonl").write_text("".join(json.dumps(row) + "\n" for row in single))
        write_models(options.model, folder)
        command = [peer_python("trl", *TRL), Path(__file__).with_name("pair_losses_trl.py"), folder, options.model]
        theirs = json.loads(measure(command).stdout.splitlines()[-1])

        def ours(model: str, rows: str = "rows.jsonl", **settings: object) -> float:
            found = evaluate(str(folder / model), world, data=folder / rows, precision="fp32", **settings)
            return found["eval_loss"]

        dpo = {"recipe": "dpo", "reference": options.model}
        found = {
            "reward": ours("reward", centring=0.01),
            "dpo": ours("policy", **dpo),
            "ipo": ours("policy", **dpo, loss="ipo"),
            "dpo with an SFT term": ours("policy", **dpo, sft_weight=0.5),
            "kto": ours("policy", "feedback.jsonl", recipe="kto", reference=options.model, desirable_weight=1.5),
        }
    print("| loss | instep | TRL, nothing after the end token | TRL, the model's own template |\n|---|---|---|---|")
    for loss, value in found.items():
        print(f"| {loss} | {value:.6f} | {' | '.join('' if v is None else f'{v:.6f}' for v in theirs[loss])} |")


if __name__ == "__main__":
    main()
