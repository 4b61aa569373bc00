"""One side of benchmarks.tools. TRL's runs in TRL's environment, where there is no instep."""

import json
import sys
import time
from pathlib import Path
from statistics import fmean
from typing import Any

import slow_tool

GROUP, NEW_TOKENS, LR = 8, 128, 1e-7


def instep_side(model: str, rows: list, out: str, tool: Any, steps: int, batch: int) -> dict[str, float]:
    import instep

    instep.grpo(
        model=model,
        data=rows,
        out=out,
        tools=[tool],
        reward=slow_tool.alternating,
        steps=steps,
        batch_size=batch,
        group_size=GROUP,
        max_new_tokens=NEW_TOKENS,
        max_turns=2,
        lr=LR,
        eval_share=0,
        device="cpu",
        precision="fp32",
    )
    lines = [json.loads(line) for line in Path(out, "metrics.jsonl").read_text().splitlines()]
    keys = {"seconds": "seconds", "calls": "tool_calls", "tokens": "reply_length"}
    return {name: fmean(line[key] for line in lines) for name, key in keys.items()}


def trl_side(model: str, rows: list, out: str, tool: Any, steps: int, batch: int) -> dict[str, float]:
    import datasets
    import torch
    import transformers
    import trl

    config = trl.GRPOConfig(
        output_dir=out,
        max_steps=steps,
        per_device_train_batch_size=4,
        gradient_accumulation_steps=batch // 4,
        num_generations=GROUP,
        max_completion_length=NEW_TOKENS,
        max_tool_calling_iterations=1,
        learning_rate=LR,
        optim="adamw_torch_fused",
        bf16=False,
        use_cpu=True,
        gradient_checkpointing=False,
        save_strategy="no",
        logging_steps=1,
        report_to=[],
        disable_tqdm=True,
    )
    policy = transformers.AutoModelForCausalLM.from_pretrained(model, dtype=torch.float32)
    policy.config.use_cache = True
    tokenizer = transformers.AutoTokenizer.from_pretrained(model)
    data = datasets.Dataset.from_list(rows)
    trainer = trl.GRPOTrainer(policy, slow_tool.alternating, config, data, processing_class=tokenizer, tools=[tool])
    began = time.perf_counter()
    trainer.train()
    seconds = time.perf_counter() - began
    lines = [line for line in trainer.state.log_history if "tools/call_frequency" in line]
    keys = {"calls": "tools/call_frequency", "tokens": "completions/mean_length"}
    return {"seconds": seconds / steps} | {name: fmean(line[key] for line in lines) for name, key in keys.items()}


def main(side: str, model: str, out: str, kind: str, steps: str, batch: str) -> None:
    rows = [{"prompt": [{"role": "user", "content": f"Where is order {number}?"}]} for number in range(1000, 1256)]
    run = {"instep": instep_side, "TRL": trl_side}[side]
    print(json.dumps(run(model, rows, out, slow_tool.TOOLS[kind], int(steps), int(batch))))


if __name__ == "__main__":
    main(*sys.argv[1:])
