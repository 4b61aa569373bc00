"""The part `memory`: whether large QLoRA jobs fit under `--max-memory`, and the speed that each option costs.

A job is tried on two of its layers, with the cap lowered by what the others would hold: their 4-bit weights, and
their adapters with AdamW's state. Their activations would be on the host. Without bitsandbytes the two layers are
bf16, and the cap is raised by the difference.
"""

from collections.abc import Iterator
from dataclasses import replace
from importlib.util import find_spec

from benchmarks.gpu.models import LLAMA_8B, LLAMA_70B, Shape
from benchmarks.gpu.runner import Bench, Result, Row, figure
from benchmarks.gpu.training import SFT_LARGE
from benchmarks.gpu.workloads import Workload, measure_recipe

_RANK, _FEW_LAYERS = 16, 2
_NF4_BYTES, _BF16_BYTES = 0.5 + 4 / 64, 2
_TRAINED_BYTES = 18
"""Of an adapter's weight: its bf16 copy, and in fp32 its master, its gradient and two moments."""
_JOBS = ((LLAMA_8B, 2048, 8), (LLAMA_8B, 80_000, 24), (LLAMA_70B, 2048, 48), (LLAMA_8B, 350_000, 80))
"""The model, the row's tokens, and the GB that it should fit in."""
_OPTIONS = {
    "no option": {},
    "--activation-checkpointing": {"activation_checkpointing": True},
    "--offload-activations": {"offload_activations": True},
    "--optimizer adamw-8bit": {"optimizer": "adamw-8bit"},
    "--offload": {"offload": True},
}
_LORA_OPTIONS = {"LoRA": {"lora_rank": _RANK}, "QLoRA": {"lora_rank": _RANK, "quantize": "nf4"}}


def part(bench: Bench) -> Iterator[Row]:
    can_quantize = find_spec("bitsandbytes") is not None
    for shape, length, gigabytes in _JOBS:
        yield _on_few_layers(bench, shape, length, gigabytes, can_quantize)

    workload = replace(SFT_LARGE, batch_size=16, steps=4).sized_for(bench)
    for option, changes in (_OPTIONS | (_LORA_OPTIONS if can_quantize else {})).items():
        name = f"{workload.name}, {option}"
        yield Row(name, _cost(measure_recipe(bench, name, workload, limit=60, **changes)))

    shape, length, gigabytes = _JOBS[0]
    whole = Workload(f"QLoRA, {shape.name}, rows of {length:,}, whole", "sft", shape, length, 2, _RANK, steps=2)
    if can_quantize:
        changes = {"quantize": "nf4", "max_memory": f"{gigabytes}GB"}
        found = measure_recipe(bench, whole.name, whole.sized_for(bench), limit=200, **changes)
        yield Row(whole.name, _cost(found), f"{gigabytes} GB", bool(found))
    else:
        yield Row(whole.name, "needs bitsandbytes", f"{gigabytes} GB")


def _on_few_layers(bench: Bench, shape: Shape, length: int, gigabytes: int, can_quantize: bool) -> Row:
    name = f"QLoRA, {shape.name}, a row of {length:,}, from {_FEW_LAYERS} layers{'' if can_quantize else ' in bf16'}"
    workload = Workload(name, "sft", replace(shape, layers=_FEW_LAYERS), length, 1, _RANK, steps=1).sized_for(bench)
    sized = shape.sized_for(bench)
    present = _FEW_LAYERS * _layer_bytes(sized, _NF4_BYTES if can_quantize else _BF16_BYTES)
    absent = sized.layers * _layer_bytes(sized, _NF4_BYTES) - present
    changes = {"max_memory": f"{(gigabytes * 1e9 - absent) / 1e6:.0f}MB", "offload_activations": True}
    found = measure_recipe(bench, name, workload, limit=120, quantize="nf4" if can_quantize else None, **changes)
    return figure(name, found["peak_gb"] + absent / 1e9 if found else None, "{:.1f} GB", most=gigabytes)


def _layer_bytes(shape: Shape, per_weight: float) -> float:
    keys = shape.hidden * shape.kv_heads // shape.heads
    widths = [shape.hidden] * 2 + [keys] * 2 + [shape.mlp] * 3
    return sum(per_weight * shape.hidden * width + _TRAINED_BYTES * _RANK * (shape.hidden + width) for width in widths)


def _cost(found: Result) -> str:
    return f"{found['tokens_per_second']:,} tokens/s in {found['peak_gb']:.1f} GB" if found else "not measured"
