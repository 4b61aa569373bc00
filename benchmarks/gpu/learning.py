"""The part `learning`: a small Llama, trained from scratch on real text, ends where it does on the plain path."""

from collections.abc import Iterator
from typing import Any

from benchmarks import switches
from benchmarks.gpu.models import Shape, write_model
from benchmarks.gpu.runner import Bench, Result, Row, figure
from benchmarks.gpu.workloads import train

SMALL = Shape("a small Llama", "llama", 8192, 512, 1536, 6, 8, 4, is_tied=True)
_PATHS = {"fast": (), "plain": (*switches.KERNELS, "chunked LM head")}


def part(bench: Bench) -> Iterator[Row]:
    if bench.data is None:
        yield Row("held-out loss, fast path beside plain", "needs --data")
        return
    folder = bench.scratch / "small-llama"
    bench.measure("writing a small Llama", write_model, folder, SMALL.sized_for(bench), "cpu", bench.data, limit=60)
    settings = {"model": str(folder), "data": str(bench.data), "device": bench.device, "max_length": 1024}
    settings |= {"steps": 2 if bench.is_toy else 200, "lr": 1e-3, "eval_share": 0.1, "eval_every": 0}
    losses = []
    for path, off in _PATHS.items():
        for found in bench.measure(f"the {path} path", _held_out_loss, settings, off, limit=200):
            losses.append(found["after"])
            yield Row(f"held-out loss on the {path} path", f"{found['before']:.4f} to {found['after']:.4f}")
    gap = abs(losses[0] / losses[1] - 1) if len(losses) == 2 else None
    yield figure("the gap between them", gap, "{:.2%}", most=0.01)


def _held_out_loss(settings: dict[str, Any], off: tuple[str, ...]) -> Iterator[Result]:
    lines = train("sft", settings, off)
    seconds = sum(line["seconds"] for line in lines)
    yield {"before": lines[0]["eval_start_loss"], "after": lines[-1]["eval_loss"], "seconds": seconds}
