"""The calculated tables of docs/benchmarks.md, from `instep plan`. Nothing is measured."""

import tempfile
from pathlib import Path

import transformers

from instep.lm.memory.layout import Layout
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
QLORA = {"lora_rank": 16, "quantize": "nf4", "double_quant": True}
ON_ONE_CARD = (
    ("8B", 2048, 1, 8),
    ("8B", 2048, 1, 12),
    ("8B", 80_000, 1, 24),
    ("8B", 350_000, 1, 80),
    ("70B", 2048, 1, 48),
    ("70B", 2048, 2, 24),
)
"""The model, the tokens of a row, and the cards with the GB of each."""
ROWS_A_DEVICE = 4


def table() -> list[str]:
    lines = [
        "| model | devices | `replicate` (DDP) | `shard-optimizer` (ZeRO-1) | `shard` (FSDP) "
        "| `shard` with activation checkpointing | `auto` takes "
        "| messages | GB sent | in seconds | not hidden | computing |",
        "|---|--:|--:|--:|--:|--:|---|--:|--:|--:|--:|--:|",
    ]
    with tempfile.TemporaryDirectory() as folder:
        for name, shape in MODELS.items():
            config = Path(folder) / f"{name}.json"
            transformers.LlamaConfig(**COMMON, **shape).to_json_file(config)
            job = {"model": str(config), "device_memory": "80GB"}
            for devices in DEVICES:
                made = plan("sft", plan_config_class("sft")(**job, devices=devices, batch_size=ROWS_A_DEVICE * devices))
                totals = [estimate_layout(made.needs, layout, made.machine).estimate.total for layout in LAYOUTS]
                step = made.step
                cells = [name, devices, *(f"{total / 1e9:,.0f}" for total in totals)]
                cells += [made.chosen.describe() if made.fits else "", f"{step.messages.count:,}"]
                cells += [f"{step.messages.sent / 1e9:,.0f}"]
                cells += [f"{each:.1f}" for each in (step.messages.seconds, step.exposed_seconds, step.compute_seconds)]
                lines.append(f"| {' | '.join(map(str, cells))} |")
    return lines


def one_card_table() -> list[str]:
    lines = [
        "| QLoRA job | cards | `auto` takes | on a card | on the host | copied in a micro-batch | fits |",
        "|---|---|---|--:|--:|--:|---|",
    ]
    with tempfile.TemporaryDirectory() as folder:
        for name, row, devices, memory in ON_ONE_CARD:
            config = Path(folder) / f"{name}.json"
            transformers.LlamaConfig(**COMMON, **MODELS[name]).to_json_file(config)
            job = {"model": str(config), "max_length": row, "devices": devices, "device_memory": f"{memory}GB"}
            made = plan("sft", plan_config_class("sft")(**job, **QLORA))
            size = made.taken.estimate
            strategy = made.chosen.strategy + " with offload" * made.chosen.offload
            savings = made.chosen.expected.names(made.layers) + ["host embedding"] * made.chosen.host_embedding
            choice = ", ".join([strategy, *savings])
            cells = [f"{name}, rows of {row:,}", f"{devices} x {memory} GB", choice]
            cells += [f"{each / 1e9:.1f}" for each in (size.total, size.host, size.copied)]
            lines.append(f"| {' | '.join(cells)} | {'yes' if made.fits else 'no'} |")
    return lines


if __name__ == "__main__":
    print("\n".join([*table(), "", *one_card_table()]))
