"""TRL's side of the benchmark of SFT with images."""

import argparse
import json
import time
from pathlib import Path

import datasets
import torch
import transformers
import trl


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    kinds = {"model": str, "data": Path, "out": str, "precision": str}
    for name, kind in (kinds | dict.fromkeys(("steps", "batch-size", "micro", "image-size"), int)).items():
        parser.add_argument(f"--{name}", type=kind, required=True)
    options = parser.parse_args()

    model = transformers.AutoModelForImageTextToText.from_pretrained(options.model, dtype=torch.float32)
    model.config.use_cache = False
    for frozen in (model.model.vision_model, model.model.connector):
        frozen.requires_grad_(False)
    processor = transformers.AutoProcessor.from_pretrained(options.model)
    processor.image_processor.size = processor.image_processor.max_image_size = {"longest_edge": options.image_size}
    processor.image_seq_len = (
        options.image_size // model.config.vision_config.patch_size // model.config.scale_factor
    ) ** 2
    rows = datasets.Dataset.from_list(list(map(json.loads, options.data.read_text().splitlines())))
    config = trl.SFTConfig(
        options.out,
        max_steps=options.steps,
        per_device_train_batch_size=options.micro,
        gradient_accumulation_steps=options.batch_size // options.micro,
        learning_rate=1e-5,
        optim="adamw_torch_fused",
        bf16=options.precision == "bf16",
        use_cpu=True,
        gradient_checkpointing=False,
        max_length=None,
        save_strategy="no",
        logging_steps=1,
        report_to=[],
        disable_tqdm=True,
    )
    with_images = rows.cast_column("images", datasets.List(datasets.Image()))
    trainer = trl.SFTTrainer(model, config, train_dataset=with_images, processing_class=processor)
    began = time.perf_counter()
    trainer.train()
    seconds = time.perf_counter() - began
    steps = [entry for entry in trainer.state.log_history if "loss" in entry]
    losses = [entry["loss"] for entry in steps]
    print(json.dumps({"seconds": seconds, "tokens": int(steps[-1]["num_tokens"]), "losses": losses}))


if __name__ == "__main__":
    main()
