"""`instep plan`: a job's memory under each strategy, as a table or as JSON."""

import json
from dataclasses import asdict
from typing import TYPE_CHECKING, Any

from instep.config import parser
from instep.errors import InputError
from instep.text import counted, printable
from instep.units import format_bytes
from instep.workflows.plan.config import plan_config_class

if TYPE_CHECKING:
    from instep.lm.memory.layout import Layout
    from instep.workflows.plan.run import Plan

_COLUMNS = ("strategy", "known as", "weights", "gradients", "optimizer", "micro-batch", "total", "host", "sent", "fits")
_KNOWN_AS = {"replicate": "DDP", "shard-optimizer": "ZeRO-1", "shard": "FSDP"}
_LEGEND = """\
For each process. Weights include their kept copies, and the total includes {runtime} for the runtime.
+checkpointing is activation checkpointing. "micro-batch" is its activations and the weights gathered for it.
"host" is offloaded, and "sent" goes to the other ranks in a step of one micro-batch."""


def main(argv: list[str]) -> int:
    recipe, flags = (argv[0], argv[1:]) if argv and not argv[0].startswith("-") else ("sft", argv)
    try:
        config_class = plan_config_class(recipe)
    except InputError as error:
        raise InputError(f"{error} A model goes after --model.") from None
    config = parser.parse(config_class, flags, command=f"plan {recipe}")
    from instep.workflows.plan.run import plan

    made = plan(recipe, config)
    print(json.dumps(_as_json(recipe, made), indent=2) if config.json else printable(_as_text(config.model, made)))
    return 0


def _as_json(recipe: str, plan: "Plan") -> dict[str, Any]:
    machine = plan.machine
    return {
        "recipe": recipe,
        "parameters": [asdict(need.whole) for need in plan.needs],
        "devices": machine.processes,
        "device_memory": int(machine.memory),
        "precision": machine.precision,
        "longest_row": machine.longest_row,
        "options": [
            _settings(option.layout)
            | {name: round(size) for name, size in asdict(option.estimate).items()}
            | {"total": round(option.estimate.total), "fits": option.fits != "no"}
            for option in plan.options
        ],
        "chosen": _settings(plan.chosen) | {"fits": plan.fits, "reason": plan.reason},
    }


def _settings(layout: "Layout") -> dict[str, Any]:
    return asdict(layout) | {"activation_checkpointing": bool(layout.activation_checkpointing)}


def _as_text(model: str, plan: "Plan") -> str:
    machine, policy = plan.machine, plan.needs[0].whole
    whole = policy.trained + policy.frozen + policy.quantized
    others = f", and {counted(len(plan.needs) - 1, 'further model')}" if len(plan.needs) > 1 else ""
    trained = "all" if policy.trained == whole else f"{policy.trained:,}"
    host = ""
    if machine.host_memory is not None and not machine.on_host:
        host = f", and {format_bytes(machine.host_memory)} on the host"
    tokens = max(machine.tokens, machine.longest_row or 0)
    facts = {
        "model": f"{model}, {whole:,} parameters, {trained} trained{others}",
        "devices": f"{machine.processes:,} x {plan.device}, with {format_bytes(machine.memory)} each{host}",
        "precision": machine.precision,
        "micro-batch": f"{tokens:,} tokens; the longest row {machine.longest_row:,}",
    }
    lines = [f"{name:12} {value}" for name, value in facts.items()]
    lines += ["", *_table(plan), "", _LEGEND.format(runtime=format_bytes(plan.options[0].estimate.runtime)), ""]
    lines.append(f"It would take {plan.chosen.describe()}: {plan.reason}.")
    if plan.chosen.offload and machine.host_memory is None:
        offloaded = next(option.estimate.host for option in plan.options if option.layout == plan.chosen)
        lines.append(f"That takes {format_bytes(offloaded)} of the host's memory for each device.")
    if not plan.fits:
        lines.append("Add devices, or try --lora-rank, --quantize nf4 or a lower --max-length.")
    return "\n".join(lines)


def _table(plan: "Plan") -> list[str]:
    rows: list[Any] = [_COLUMNS]
    for option in plan.options:
        size, layout = option.estimate, option.layout
        name = layout.strategy + (" +offload" if layout.offload else "")
        if layout.activation_checkpointing:
            name += " +checkpointing"
        sizes = [size.weights + size.copies, size.gradients, size.optimizer, size.gathered + size.activations]
        cells = [format_bytes(each) if each else "-" for each in (*sizes, size.total, size.host, size.moved)]
        fits = f"{option.fits}  <- chosen" if layout == plan.chosen else option.fits
        rows.append([name, _KNOWN_AS[layout.strategy], *cells, fits])
    name_width, *widths, _ = (max(map(len, column)) for column in zip(*rows, strict=True))
    return ["  ".join([name.ljust(name_width), *map(str.rjust, cells, widths), fits]) for name, *cells, fits in rows]
