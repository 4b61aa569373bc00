"""`instep bench`: the latency and bandwidth of collectives on this hardware."""

import json
import os
import re
from dataclasses import asdict, dataclass
from typing import TYPE_CHECKING, Literal

from instep.config.parser import parse
from instep.console.messages import console, show
from instep.errors import InputError
from instep.jobs.command import run_on_ranks
from instep.units import format_bytes, parse_bytes

if TYPE_CHECKING:
    from instep.distributed.world import World

Operation = Literal["all_reduce", "all_gather", "reduce_scatter", "broadcast", "all_to_all", "barrier"]


@dataclass(frozen=True, kw_only=True)
class BenchConfig:
    """Measure the latency and bandwidth of collectives, by size, on any device."""

    subject: Literal["collectives"]
    """What to measure: collectives."""
    operations: tuple[Operation, ...] = ("all_reduce", "all_gather", "reduce_scatter", "broadcast", "barrier")
    """The collectives to time."""
    sizes: tuple[str, ...] = ("4B", "4KiB", "256KiB", "4MiB", "64MiB")
    """Sizes of one rank's input, which is fp32."""
    seconds: float = 0.3
    """Time to spend on each line."""
    device: str = "auto"
    """The kind of device."""
    processes: int | None = None
    """Ranks to start. By default one for each device, and at least two."""
    json: bool = False
    """Print one JSON object instead of a table."""

    def __post_init__(self) -> None:
        if not 0 < self.seconds < 3600:
            raise InputError(f"--seconds is {self.seconds}. A measurement takes more than none and less than an hour.")


def main(argv: list[str]) -> int:
    config = parse(BenchConfig, argv, command="bench", positional=("subject",))
    sizes = [_parse_size(text) for text in config.sizes]
    return run_on_ranks(lambda world: _report(world, config, sizes), device=config.device, processes=_processes(config))


def _parse_size(text: str) -> int:
    """A size in bytes. Unlike an amount of memory, it may be a bare number."""
    plain = re.fullmatch(r"(\d+) *B?", text)
    return int(plain[1]) if plain else parse_bytes(text)


def _processes(config: BenchConfig) -> int | None:
    """How many ranks to start. At least two by default, since the CPU's default of one would measure nothing."""
    if config.processes is not None or "RANK" in os.environ:
        return config.processes
    from instep.devices.registry import find_accelerator

    return max(2, find_accelerator(config.device).default_processes())


def _report(world: "World", config: BenchConfig, sizes: list[int]) -> None:
    from rich.table import Column, Table

    from instep.workflows.bench_collectives import time_collectives

    needed = (world.size + 2) * max(sizes)
    available = min(world.all_gather_object(world.accelerator.memory().available))
    if needed > available:
        raise InputError(
            f"The largest of --sizes needs {format_bytes(needed)} of buffers on each rank, "
            f"and one has only {format_bytes(available)} free."
        )
    timings = list(time_collectives(world, config.operations, sizes, config.seconds))
    if world.rank != 0:
        return
    setting = {
        "processes": world.size,
        "device": world.accelerator.name,
        "chip": world.accelerator.chip(),
        "backend": world.backend,
        "transport": world.transport.name,
    }
    if config.json:
        print(json.dumps({**setting, "timings": list(map(asdict, timings))}, indent=2))
        return
    table = Table("collective", *(Column(title, justify="right") for title in ("bytes", "µs", "GB/s")), box=None)
    for each in timings:
        bandwidth = each.bytes_per_second / 1e9
        table.add_row(each.operation, f"{each.bytes:,}", f"{each.seconds * 1e6:,.1f}", f"{bandwidth:.2f}")
    show(", ".join(f"{name}: {value}" for name, value in setting.items()))
    console().print(table)
