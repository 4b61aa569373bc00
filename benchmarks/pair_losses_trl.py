"""TRL's side of benchmarks.pair_losses. It runs in TRL's environment, where there is no instep."""

import json
import sys
from pathlib import Path
from typing import Any

import datasets
import torch
import transformers
import trl


def main(folder: Path, reference_name: str) -> None:
    rows, feedback = (
        datasets.Dataset.from_list([json.loads(line) for line in (folder / name).read_text().splitlines()])
        for name in ("rows.jsonl", "feedback.jsonl")
    )
    settings = {"output_dir": folder / "out", "use_cpu": True, "bf16": False, "per_device_eval_batch_size": len(rows)}
    settings |= {"report_to": [], "gradient_checkpointing": False}
    policy, reference = (
        transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
        for name in (folder / "policy", reference_name)
    )

    def loss(trainer_class: Any, models: list[Any], config: Any, rows: Any = rows, *, trimmed: bool = False) -> float:
        tokenizer = transformers.AutoTokenizer.from_pretrained(folder / "policy")
        if trimmed:
            tokenizer.chat_template = (folder / "trimmed.jinja").read_text()
        trainer = trainer_class(*models, config, train_dataset=rows, eval_dataset=rows, processing_class=tokenizer)
        return trainer.evaluate()["eval_loss"]

    def dpo(**changes: Any) -> list[float]:
        config = trl.DPOConfig(**settings, **changes)
        return [loss(trl.DPOTrainer, [policy, reference], config, trimmed=trimmed) for trimmed in (True, False)]

    scorer = transformers.AutoModelForSequenceClassification.from_pretrained(folder / "reward")
    reward = loss(trl.RewardTrainer, [scorer], trl.RewardConfig(**settings, center_rewards_coefficient=0.01))
    found = {"reward": [None, reward], "dpo": dpo(), "ipo": dpo(loss_type="ipo")}
    config = trl.KTOConfig(**settings, per_device_train_batch_size=len(feedback), desirable_weight=1.5)
    found["kto"] = [loss(trl.KTOTrainer, [policy, reference], config, feedback, trimmed=t) for t in (True, False)]
    print(json.dumps(found | {"dpo with an SFT term": dpo(loss_type=["sigmoid", "sft"], loss_weights=[1.0, 0.5])}))


if __name__ == "__main__":
    main(Path(sys.argv[1]), sys.argv[2])
