"""The part `profile`: where a step and a decoded token spend their time, and what each fast path buys."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from torch.autograd import DeviceType
from torch.profiler import profile

from benchmarks import switches
from benchmarks.gpu.models import LLAMA_1B, Shape
from benchmarks.gpu.runner import Bench, Result, Row, figure
from benchmarks.gpu.sampling import sampling_from, tokens_per_second
from benchmarks.gpu.training import SFT_SMALL
from benchmarks.gpu.workloads import Line, measure_recipe, train

_KERNELS_KEPT, _KERNELS_SHOWN = 40, 5


def part(bench: Bench) -> Iterator[Row]:
    workload, shape = replace(SFT_SMALL, batch_size=32).sized_for(bench), LLAMA_1B.sized_for(bench)
    rows, tokens = (2, 4) if bench.is_toy else (256, 64)
    found = bench.measure("a step", _step, workload.settings(bench), limit=60)
    found += bench.measure("a decoded token", _tokens, shape, bench.device, rows, tokens, limit=60)
    for result in found:
        what, milliseconds = result["what"], result["milliseconds"]
        busy = sum(time for _, _, time in result["kernels"]) + result["in_other_kernels"]
        yield Row(what, f"{milliseconds:.2f} ms, {busy / milliseconds:.0%} of it in {result['launches']:,.0f} kernels")
        for kernel, _, time in result["kernels"][:_KERNELS_SHOWN]:
            yield Row(f"- {kernel[:60].replace('|', ' ')}", f"{time / milliseconds:.0%}")

    for off in [(), *zip(switches.IN_TRAINING)]:
        name = f"{workload.name} {_without(off)}"
        speed = measure_recipe(bench, name, workload, off, limit=60).get("tokens_per_second")
        yield figure(f"{name}, tokens/s", speed, "{:,.0f}")
    for off in [(), *zip(switches.IN_SAMPLING)]:
        name = f"{rows} replies at 1B {_without(off)}"
        (result,) = bench.measure(name, _decoding, shape, bench.device, off, [tokens] * rows, limit=60) or [{}]
        yield figure(f"{name}, tokens/s", result.get("tokens_per_second"), "{:,.0f}")


def _without(off: tuple[str, ...]) -> str:
    return f"without {off[0]}" if off else "with every fast path"


def _step(settings: dict[str, Any]) -> Iterator[Result]:
    """The last step is profiled. The time is that of the one before it, which the profiler has not slowed."""
    profiler = profile()

    def stepped(line: Line) -> None:
        if line["step"] == settings["steps"] - 1:
            profiler.start()
        elif line["step"] == settings["steps"]:
            profiler.stop()

    lines = train("sft", settings, stepped=stepped)
    yield {"what": f"a step of {SFT_SMALL.name}", "milliseconds": 1e3 * lines[-2]["seconds"], **_by_kernel(profiler, 1)}


def _tokens(shape: Shape, device: str, rows: int, tokens: int) -> Iterator[Result]:
    """The prompts have one token, so that every pass is a decode step."""
    with sampling_from(shape, device) as (_, sampler):
        for count in (1, rows):
            _, speed = (tokens_per_second(sampler, [tokens] * count, 1) for _ in range(2))
            with profile() as profiler:
                tokens_per_second(sampler, [tokens] * count, 1)
            what = f"a decoded token at 1B, in a batch of {count}"
            yield {"what": what, "milliseconds": 1e3 * count / speed, **_by_kernel(profiler, tokens)}


def _decoding(shape: Shape, device: str, off: tuple[str, ...], limits: list[int]) -> Iterator[Result]:
    with sampling_from(shape, device, off) as (_, sampler):
        _, speed = (tokens_per_second(sampler, limits, max(limits)) for _ in range(2))
        yield {"tokens_per_second": speed}


def _by_kernel(profiler: profile, repeats: int) -> Result:
    """The costliest kernels, each with its launches and milliseconds in one repeat. On a CPU, the operators."""
    events = [event for event in profiler.key_averages() if not event.is_user_annotation]
    on_device = [event for event in events if event.device_type != DeviceType.CPU]
    times = [(event, event.self_device_time_total) for event in on_device]
    times = times or [(event, event.self_cpu_time_total) for event in events]
    kernels = [(event.key[:200], event.count / repeats, micro / 1e3 / repeats) for event, micro in times]
    kernels.sort(key=lambda kernel: -kernel[2])
    return {
        "launches": sum(count for _, count, _ in kernels),
        "in_other_kernels": sum(time for _, _, time in kernels[_KERNELS_KEPT:]),
        "kernels": kernels[:_KERNELS_KEPT],
    }
