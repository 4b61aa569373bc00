"""The calculated tables of docs/scaling.md, from the memory model that `instep plan` prints. Nothing is measured."""

import tempfile
from dataclasses import replace
from pathlib import Path

import transformers

from instep.lm.memory.layout import Layout
from instep.lm.memory.planner import fastest_fitting
from instep.workflows.plan.config import plan_config_class
from instep.workflows.plan.run import estimate_layout, plan

COMMON = {"vocab_size": 128256, "num_key_value_heads": 8, "max_position_embeddings": 8192}
MODELS = {
    "8B": {"hidden_size": 4096, "intermediate_size": 14336, "num_hidden_layers": 32, "num_attention_heads": 32},
    "70B": {"hidden_size": 8192, "intermediate_size": 28672, "num_hidden_layers": 80, "num_attention_heads": 64},
}
DEVICES = (8, 32, 128, 512)
LAYOUTS = (
    Layout("replicate"),
    Layout("shard-optimizer"),
    Layout("shard"),
    Layout("shard", activation_checkpointing=True),
)
# Assumed: what a device sustains in bf16, and what it can send inside a host of eight and between hosts.
FLOPS, BYTES_A_SECOND_INSIDE, BYTES_A_SECOND_BETWEEN = 400e12, 300e9, 50e9


def table() -> list[str]:
    lines = [
        "| model | devices | `replicate` (DDP) | `shard-optimizer` (ZeRO-1) | `shard` (FSDP) "
        "| `shard` with activation checkpointing | `auto` takes | it sends | in seconds | tokens to match |",
        "|---|--:|--:|--:|--:|--:|---|--:|--:|--:|",
    ]
    with tempfile.TemporaryDirectory() as folder:
        for name, shape in MODELS.items():
            config = Path(folder) / f"{name}.json"
            transformers.LlamaConfig(**COMMON, **shape).to_json_file(config)
            made = plan("sft", plan_config_class("sft")(model=str(config), device_memory="80GB"))
            for devices in DEVICES:
                machine = replace(made.machine, processes=devices)
                totals = [estimate_layout(made.needs, layout, machine).estimate.total for layout in LAYOUTS]
                chosen = estimate_layout(made.needs, fastest_fitting(made.needs, machine)[0], machine)
                sent = chosen.estimate.moved
                seconds = sent / (BYTES_A_SECOND_INSIDE if devices <= 8 else BYTES_A_SECOND_BETWEEN)
                flops_a_token = (8 if chosen.layout.activation_checkpointing else 6) * made.needs[0].whole.trained
                tokens = seconds * FLOPS / flops_a_token
                choice = "" if chosen.fits == "no" else chosen.layout.describe()
                cells = [name, devices, *(f"{total / 1e9:,.0f}" for total in totals), choice]
                cells += [f"{sent / 1e9:.0f}", f"{seconds:.1f}", f"{round(tokens, -2):,.0f}"]
                lines.append(f"| {' | '.join(map(str, cells))} |")
    return lines


if __name__ == "__main__":
    print("\n".join(table()))
