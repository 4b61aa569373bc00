"""TRL's side of `benchmarks.defaults`. All that decides the result is at its default, but the batch and the steps."""

import argparse
import json
from pathlib import Path

import datasets
import torch
import transformers
import trl

BATCH, MICRO = 16, 2
TRAINERS = {
    "sft": (trl.SFTTrainer, trl.SFTConfig),
    "reward": (trl.RewardTrainer, trl.RewardConfig),
    "dpo": (trl.DPOTrainer, trl.DPOConfig),
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("recipe", choices=TRAINERS)
    for name, kind in {"model": str, "data": Path, "out": Path, "steps": int}.items():
        parser.add_argument(f"--{name}", type=kind, required=True)
    options = parser.parse_args()
    make_trainer, make_config = TRAINERS[options.recipe]
    config = make_config(
        output_dir=options.out,
        max_steps=options.steps,
        per_device_train_batch_size=MICRO,
        gradient_accumulation_steps=BATCH // MICRO,
        model_init_kwargs={"dtype": torch.float32},
        bf16=bool(torch.cpu.get_capabilities().get("avx512_bf16")),
        use_cpu=True,
        gradient_checkpointing=False,
        save_strategy="no",
        report_to=[],
        disable_tqdm=True,
    )
    rows = datasets.Dataset.from_list([json.loads(line) for line in options.data.read_text().splitlines()])
    tokenizer = transformers.AutoTokenizer.from_pretrained(options.model)
    trainer = make_trainer(model=options.model, args=config, train_dataset=rows, processing_class=tokenizer)
    trainer.train()
    trainer.save_model(options.out / "model")
    (options.out / "settings.json").write_text(json.dumps({"lr": config.learning_rate}))


if __name__ == "__main__":
    main()
