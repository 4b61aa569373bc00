"""The parts `sft`, `lora` and `dpo`: instep on its defaults, beside each peer at its best micro-batch."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

from benchmarks.gpu import trainer
from benchmarks.gpu.models import LLAMA_8B, QWEN_05B, QWEN_15B
from benchmarks.gpu.runner import Bench, Result, Row, figure
from benchmarks.gpu.workloads import Workload, measure_recipe

SFT_SMALL = Workload("SFT 0.5B", "sft", QWEN_05B, length=1024, batch_size=64)
SFT_LARGE = Workload("SFT 1.5B", "sft", QWEN_15B, length=1024, batch_size=64)
LORA = Workload("LoRA 8B", "sft", LLAMA_8B, length=4096, batch_size=8, lora_rank=16)
DPO = Workload("DPO 1.5B", "dpo", QWEN_15B, length=1024, batch_size=16)
_LEAD = 1.3


def sft(bench: Bench) -> Iterator[Row]:
    yield from _compare(bench, SFT_SMALL, (8, 16, 32), mfu=0.38)
    yield from _compare(bench, SFT_LARGE, (8, 16, 32), mfu=0.48)


def lora(bench: Bench) -> Iterator[Row]:
    yield from _compare(bench, LORA, (1, 2, 4), speed=12_500)


def dpo(bench: Bench) -> Iterator[Row]:
    yield from _compare(bench, DPO, (4, 8, 16))


def _compare(
    bench: Bench, workload: Workload, micro_batches: Sequence[int], mfu: float | None = None, speed: int | None = None
) -> Iterator[Row]:
    """The peers try each micro-batch, in rows or pairs. Memory is compared at the first."""
    workload, name = workload.sized_for(bench), workload.name
    micro_batches = (1,) if bench.is_toy else micro_batches
    own = measure_recipe(bench, f"{name}, instep", workload, limit=150)
    yield figure(f"{name}: tokens/s", own.get("tokens_per_second"), "{:,.0f}", least=speed)
    yield figure(f"{name}: MFU", own.get("mfu"), "{:.1%}", least=mfu)

    # To instep, a pair costs its prompt once and two replies.
    micro_tokens = micro_batches[0] * workload.length * (3 if workload.command == "dpo" else 2) // 2
    short = replace(workload, steps=2)
    equal = measure_recipe(bench, f"{name}, equal micro-batch", short, limit=100, micro_tokens=micro_tokens)

    peers: list[Result] = []
    for peer in trainer.PEERS:
        if obstacle := trainer.obstacle(peer, bench.device):
            yield Row(f"{name}: Trainer with {peer}", obstacle)
            continue
        found = bench.measure(f"{name}, {peer}", trainer.sweep, workload, peer, bench.device, micro_batches, limit=150)
        best = max(found, key=lambda result: result["tokens_per_second"], default={})
        form = f"{{:,.0f}} in micro-batches of {best.get('rows')}"
        yield figure(f"{name}: Trainer with {peer}, tokens/s", best.get("tokens_per_second"), form)
        peers += found

    lead = own["tokens_per_second"] / max(each["tokens_per_second"] for each in peers) if own and peers else None
    yield figure(f"{name}: times the best peer that ran", lead, "{:.2f}", least=_LEAD)
    leanest = min((each["peak_gb"] for each in peers if each["rows"] == micro_batches[0]), default=None)
    what = f"{name}: peak in micro-batches of {micro_batches[0]}, beside the leanest peer's"
    yield figure(what, equal.get("peak_gb"), "{:.1f} GB", most=leanest)
