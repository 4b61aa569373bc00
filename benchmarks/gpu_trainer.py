"""The Trainer's side of benchmarks.gpu. Its last line is a JSON list of steps, empty if memory ran out."""

import json
import os
import sys
import time
from pathlib import Path

import torch
import transformers

from instep.devices.registry import find_accelerator


class Clock(transformers.TrainerCallback):
    """A callback that notes each step's time, peak memory and loss."""

    def __init__(self, device: str) -> None:
        self.accelerator = find_accelerator(device)
        self.lines = []

    def on_step_begin(self, *_: object, **__: object) -> None:
        self.accelerator.synchronize()
        self.began = time.perf_counter()

    def on_step_end(self, *_: object, **__: object) -> None:
        self.accelerator.synchronize()
        self.lines.append({"seconds": time.perf_counter() - self.began, "peak_memory": self.accelerator.memory().peak})

    def on_log(self, *_: object, logs: dict[str, float], **__: object) -> None:
        if "loss" in logs:
            self.lines[-1]["loss"] = logs["loss"]


def main(model: str, batches: str, device: str, batch_size: str, rows: str, lr: str) -> None:
    # With several in sight, the Trainer would spread over them and multiply the batch.
    os.environ["CUDA_VISIBLE_DEVICES"] = os.environ.get("CUDA_VISIBLE_DEVICES", "0").split(",")[0]
    on_gpu = device == "cuda"
    clock = Clock(device)
    tokenizer = transformers.AutoTokenizer.from_pretrained(model, pad_token="<end>")
    trainer = transformers.Trainer(
        transformers.AutoModelForCausalLM.from_pretrained(model, dtype=torch.float32, use_kernels=False),
        transformers.TrainingArguments(
            str(Path(batches).with_name("trainer")),
            per_device_train_batch_size=int(rows),
            gradient_accumulation_steps=int(batch_size) // int(rows),
            train_sampling_strategy="sequential",
            num_train_epochs=1,
            learning_rate=float(lr),
            lr_scheduler_type="constant",
            adam_beta2=0.95,
            optim="adamw_torch_fused",
            use_cpu=not on_gpu,
            bf16=on_gpu,
            tf32=True if on_gpu else None,
            logging_steps=1,
            logging_nan_inf_filter=False,  # It would wait for the GPU after every micro-batch.
            save_strategy="no",
            report_to="none",
            disable_tqdm=True,
        ),
        transformers.DataCollatorForSeq2Seq(tokenizer, pad_to_multiple_of=8),
        json.loads(Path(batches).read_text()),
        callbacks=[clock],
    )
    try:
        trainer.train()
    except torch.OutOfMemoryError:
        clock.lines = []
    print(json.dumps(clock.lines))


if __name__ == "__main__":
    main(*sys.argv[1:])
