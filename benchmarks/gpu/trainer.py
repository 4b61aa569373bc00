"""The peers' side of a training workload: transformers' Trainer, with Liger's kernels or with torch.compile.

It has bf16 autocast over fp32 weights, TF32, fused AdamW and no activation checkpointing. Its rows need no padding or
mask. Under LoRA the frozen weights are bf16, and in DPO the reference's log-probabilities are given, as instep's are.
"""

import gc
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from importlib.util import find_spec
from typing import Any

import torch
import torch.nn.functional as F
import transformers
from torch import Tensor

from benchmarks.gpu.runner import Result
from benchmarks.gpu.workloads import Workload
from instep.devices.registry import find_accelerator

LIGER, COMPILE = PEERS = ("Liger", "torch.compile")


def obstacle(peer: str, device: str) -> str | None:
    """Why the peer can't run here, if it can't."""
    if peer == LIGER and device == "cpu":
        return "needs a GPU"
    return "not installed" if peer == LIGER and not find_spec("liger_kernel") else None


def sweep(workload: Workload, peer: str, device: str, micro_batches: Sequence[int]) -> Iterator[Result]:
    """The speed and peak memory at each of these rising numbers of rows, until memory runs out."""
    for rows in micro_batches:
        if device == "cuda":
            gc.collect()
            torch.cuda.empty_cache()
            torch.cuda.reset_peak_memory_stats()
        try:
            clock = _train(workload, peer, device, rows)
        except torch.OutOfMemoryError:
            print(f"Out of memory at {rows} rows.")
            return
        speed, peak = workload.speed(clock.seconds), clock.accelerator.memory().peak
        yield {"rows": rows, "tokens_per_second": round(speed), "peak_gb": peak / 1e9, "seconds": clock.seconds}


def _train(workload: Workload, peer: str, device: str, rows: int) -> "_Clock":
    on_gpu, clock = device == "cuda", _Clock(device)
    model = workload.shape.build(device, torch.bfloat16 if workload.lora_rank and on_gpu else torch.float32)
    model.config.use_cache = False
    blocks, reply_log_probs = model.model.layers, _reply_log_probs
    if peer == COMPILE:
        # A block at a time, with the loss: the layers share one compilation, where a whole model's takes minutes.
        torch.compiler.reset()
        options = {"dynamic": False, "backend": "inductor" if on_gpu else "eager"}
        model.loss_function = torch.compile(model.loss_function, **options)
        reply_log_probs = torch.compile(reply_log_probs, **options)
        for block in blocks:
            block.compile(**options)
    if rank := workload.lora_rank:
        from peft import LoraConfig, get_peft_model

        lora = LoraConfig(task_type="CAUSAL_LM", r=rank, lora_alpha=2 * rank, target_modules="all-linear")
        model = get_peft_model(model, lora)

    is_dpo = workload.command == "dpo"
    ids = torch.randint(workload.shape.vocabulary, (workload.steps * workload.batch_size, 1 + is_dpo, workload.length))
    with tempfile.TemporaryDirectory() as out:
        arguments = transformers.TrainingArguments(
            out,
            per_device_train_batch_size=rows,
            gradient_accumulation_steps=workload.batch_size // rows,
            max_steps=workload.steps,
            learning_rate=1e-5,
            optim="adamw_torch_fused",
            use_cpu=not on_gpu,
            bf16=on_gpu,
            tf32=True if on_gpu else None,
            use_liger_kernel=peer == LIGER,
            logging_nan_inf_filter=False,  # It would wait for the GPU after every micro-batch.
            remove_unused_columns=False,
            save_strategy="no",
            report_to="none",
            disable_tqdm=True,
        )
        trainer = transformers.Trainer(model, arguments, _collate, list(ids), callbacks=[clock])
        if is_dpo:
            trainer.compute_loss = lambda model, inputs, **_: _dpo_loss(model, inputs["input_ids"], reply_log_probs)
        trainer.train()
    trainer.accelerator.free_memory()
    return clock


def _collate(rows: list[Tensor]) -> dict[str, Tensor]:
    return dict.fromkeys(("input_ids", "labels"), torch.cat(rows))


def _dpo_loss(model: Any, ids: Tensor, reply_log_probs: Callable[[Tensor, Tensor], Tensor]) -> Tensor:
    """The second half of each row is a reply, and only there are logits computed."""
    reply = ids.shape[1] // 2
    logits = model(input_ids=ids, logits_to_keep=reply + 1).logits[:, :-1]
    chosen, rejected = reply_log_probs(logits, ids[:, -reply:]).view(-1, 2).unbind(1)
    return -F.logsigmoid(0.1 * (chosen - rejected)).mean()


def _reply_log_probs(logits: Tensor, targets: Tensor) -> Tensor:
    return (logits.gather(2, targets[..., None])[..., 0] - logits.logsumexp(2)).sum(1)


class _Clock(transformers.TrainerCallback):
    def __init__(self, device: str) -> None:
        self.accelerator = find_accelerator(device)
        self.seconds: list[float] = []

    def on_step_begin(self, *_: object, **__: object) -> None:
        self.accelerator.synchronize()
        self._began = time.perf_counter()

    def on_step_end(self, *_: object, **__: object) -> None:
        self.accelerator.synchronize()
        self.seconds.append(round(time.perf_counter() - self._began, 4))
