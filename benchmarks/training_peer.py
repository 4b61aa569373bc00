"""The peers' side of the training benchmark. It runs in TRL's environment, where there is no instep."""

import argparse
import json
import os
import time
from pathlib import Path
from typing import Any

import torch
import transformers

BATCH = 16


def make_trainer(options: argparse.Namespace) -> Any:
    rows = [json.loads(line) for line in options.data.read_text().splitlines()]
    tokenizer = transformers.AutoTokenizer.from_pretrained(options.model)
    model = transformers.AutoModelForCausalLM.from_pretrained(options.model, dtype=torch.float32)
    model.config.use_cache = False
    settings = {
        "output_dir": options.out,
        "max_steps": options.steps,
        "per_device_train_batch_size": options.micro,
        "gradient_accumulation_steps": BATCH // options.micro // int(os.environ.get("WORLD_SIZE", "1")),
        "learning_rate": 1e-5,
        "optim": "adamw_torch_fused",
        "bf16": options.precision == "bf16",
        "use_cpu": True,
        "gradient_checkpointing": False,
        "ddp_find_unused_parameters": False,
        "save_strategy": "no",
        "logging_steps": 1,
        "report_to": [],
        "disable_tqdm": True,
    }
    if options.trainer == "trl":
        import datasets
        import trl

        config = trl.SFTConfig(**settings, padding_free=True, max_length=None)
        return trl.SFTTrainer(model, config, train_dataset=datasets.Dataset.from_list(rows), processing_class=tokenizer)

    examples = []
    for row in rows:
        prompt = tokenizer.apply_chat_template(row["prompt"], add_generation_prompt=True)["input_ids"]
        whole = tokenizer.apply_chat_template(row["prompt"] + row["completion"])["input_ids"]
        examples.append({"input_ids": whole, "labels": [t if i >= len(prompt) else -100 for i, t in enumerate(whole)]})
    collator = transformers.DataCollatorWithFlattening()
    return transformers.Trainer(model, transformers.TrainingArguments(**settings), collator, examples)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    for name, kind in {"model": str, "data": Path, "out": str, "steps": int, "trainer": str, "micro": int}.items():
        parser.add_argument(f"--{name}", type=kind, required=True)
    parser.add_argument("--precision", default="fp32")
    trainer = make_trainer(parser.parse_args())
    began = time.perf_counter()
    trainer.train()
    seconds = time.perf_counter() - began
    if trainer.is_world_process_zero():
        losses = [entry["loss"] for entry in trainer.state.log_history if "loss" in entry]
        tokens = sum(len(example["input_ids"]) for example in trainer.train_dataset)
        print(json.dumps({"seconds": seconds, "tokens": tokens, "losses": losses}))


if __name__ == "__main__":
    main()
