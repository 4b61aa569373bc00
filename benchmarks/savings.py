"""What each optimisation buys: a step of `sft` without it, beside the same step with everything.

python -m benchmarks.savings --data dolly.jsonl --precision bf16

The small fusions save less than a step drifts by, so benchmarks.fusions times those.
"""

import argparse
import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import replace
from itertools import islice
from pathlib import Path
from typing import Any
from unittest.mock import patch

import numpy as np
import torch
import transformers

import instep
from benchmarks import workloads
from benchmarks.measure import spread
from instep.data.tokenized.sequence import TokenSequence
from instep.devices.contract import DTYPES, Accelerator
from instep.devices.cpu import matmul
from instep.devices.cpu.accelerator import Cpu
from instep.devices.cpu.layers import CompiledLayers
from instep.devices.ops.layers import LayerKernels
from instep.lm.building import ModelSpec, build_model
from instep.lm.model import LanguageModel, make_language_model
from instep.model_source import find_model

BATCH = 8


def trainable(model: str, world: instep.World, precision: str = "auto") -> LanguageModel:
    loaded = build_model(ModelSpec(find_model(model)), "auto")
    return make_language_model(
        loaded, lambda p: torch.optim.AdamW(p, lr=1e-6, fused=True), world, precision=precision, max_grad_norm=1
    )


def timed_step(language_model: LanguageModel, batch: list[TokenSequence]) -> float:
    forward = language_model.forward
    began = time.perf_counter()
    language_model.engine.step(
        batch, forward.loss, weight=lambda row: row.weights.sum(), cost=lambda row: len(row.ids), load=forward.load
    )
    return time.perf_counter() - began


def tokenized(model: str, data: Path) -> Iterator[TokenSequence]:
    render = transformers.AutoTokenizer.from_pretrained(model).apply_chat_template
    for row in workloads.conversations(data):
        prompt = render(row["prompt"], add_generation_prompt=True)["input_ids"]
        ids = np.array(render(row["prompt"] + row["completion"])["input_ids"])
        yield TokenSequence(ids, (np.arange(len(ids)) >= len(prompt)).astype(np.float32))


def savings(language_model: LanguageModel) -> dict[str, Callable[[], AbstractContextManager[Any]]]:
    """For each optimisation, a context that turns it off."""
    forward, engine = language_model.forward, language_model.engine

    @contextmanager
    def one_row_a_micro_batch() -> Iterator[None]:
        plan = engine.memory_plan
        engine.memory_plan = replace(plan, step_cost=1)
        yield
        engine.memory_plan = plan

    @contextmanager
    def no_kernels() -> Iterator[None]:
        portable = {name: getattr(LayerKernels, name) for name in vars(CompiledLayers) if not name.startswith("_")}
        with patch.multiple(CompiledLayers, **portable), patch.object(Cpu, "attention", Accelerator.attention):
            yield

    return {
        "several rows a micro-batch": one_row_a_micro_batch,
        "a shared prefix computed once": lambda: patch.object(
            forward, "fast_paths", replace(forward.fast_paths, sharing=False)
        ),
        "logits at trained positions only": lambda: patch.object(
            forward, "fast_paths", replace(forward.fast_paths, chunked_head=False)
        ),
        "fused AdamW": lambda: patch.dict(engine.optimizer.param_groups[0], fused=False),
        "compiled matmuls": lambda: patch.object(matmul, "_is_faster", lambda *_: False),
        "compiled attention": lambda: patch.object(Cpu, "attention", Accelerator.attention),
        "any compiled kernel": no_kernels,
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--data", type=Path, required=True)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--precision", choices=["auto", *DTYPES], default="auto")
    parser.add_argument("--repeats", type=int, default=3)
    options = parser.parse_args()
    rows = tokenized(options.model, options.data)
    first, *batches = (list(islice(rows, BATCH)) for _ in range(options.repeats + 1))

    with instep.start("cpu") as world:
        language_model = trainable(options.model, world, options.precision)
        timed_step(language_model, first)
        # The allocator can't be set back, so these steps can't take turns with the others.
        untuned = [timed_step(language_model, batch) for batch in batches]
        world.accelerator.tune()
        timed_step(language_model, first)
        ratios: dict[str, list[float]] = defaultdict(list)
        for batch, untuned_seconds in zip(batches, untuned, strict=True):
            ratios["freed pages kept"].append(untuned_seconds / timed_step(language_model, batch))
            for name, without in savings(language_model).items():
                with without():
                    seconds = timed_step(language_model, batch)
                with_everything = timed_step(language_model, batch)  # right after, so that drift hits both alike
                ratios[name].append(seconds / with_everything)
        print(f"{world.accelerator.chip()}, {language_model.engine.precision}\n")
    print("| without | a step's time |\n|---|--:|")
    for name, values in ratios.items():
        print(f"| {name} | {spread(values, 2)} |")


if __name__ == "__main__":
    main()
