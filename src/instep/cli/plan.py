"""`instep plan`."""

import json
from dataclasses import asdict
from typing import TYPE_CHECKING, Any

from instep.config import parser
from instep.errors import InputError
from instep.recipes.registry import RECIPES
from instep.text import counted, printable, suggestion
from instep.units import format_bytes
from instep.workflows.plan.config import plan_config_class

if TYPE_CHECKING:
    from instep.lm.memory.planner import Layout
    from instep.workflows.plan.run import Plan

_COLUMNS = ("strategy", "weights", "gradients", "optimizer", "a pass", "total", "on host", "sent", "fits")
_LEGEND = """\
For each process. Weights include their kept copies, and the total includes {runtime} for the runtime.
+recompute is activation checkpointing, "on host" is offloaded, and "sent" goes to the others in a step of one pass."""


def main(argv: list[str]) -> int:
    recipe, flags = (argv[0], argv[1:]) if argv and not argv[0].startswith("-") else ("sft", argv)
    if recipe not in RECIPES:
        hint = suggestion(recipe, RECIPES) or f" The recipes are {', '.join(RECIPES)}; a model goes after --model."
        raise InputError(f"There is no recipe {recipe!r} to plan for.{hint}")
    config = parser.parse(plan_config_class(recipe), flags, command=f"plan {recipe}")
    from instep.workflows.plan.run import plan

    made = plan(recipe, config)
    print(json.dumps(_as_object(recipe, made), indent=2) if config.json else printable(_as_text(config.model, made)))
    return 0


def _as_object(recipe: str, plan: "Plan") -> dict[str, Any]:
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
    return {
        "strategy": layout.strategy,
        "offload": layout.offload,
        "activation_checkpointing": bool(layout.activation_checkpointing),
    }


def _as_text(model: str, plan: "Plan") -> str:
    machine, policy = plan.machine, plan.needs[0].whole
    whole = policy.trained + policy.frozen + policy.quantized
    others = f", and {counted(len(plan.needs) - 1, 'further model')}" if len(plan.needs) > 1 else ""
    can_offload = machine.host_memory is not None and not machine.on_host
    host = f", and {format_bytes(machine.host_memory or 0)} on the host" * can_offload
    facts = {
        "model": f"{model}, {whole:,} parameters, {'all' if policy.trained == whole else f'{policy.trained:,}'} "
        f"trained{others}",
        "devices": f"{machine.processes:,} x {plan.device}, with {format_bytes(machine.memory)} each{host}",
        "precision": machine.precision,
        "passes": f"{max(machine.tokens, machine.longest_row or 0):,} tokens; the longest row {machine.longest_row:,}",
    }
    lines = [f"{name:10} {value}" for name, value in facts.items()]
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
        name = layout.strategy + " +offload" * layout.offload + " +recompute" * bool(layout.activation_checkpointing)
        sizes = [size.weights + size.copies, size.gradients, size.optimizer, size.gathered + size.activations]
        cells = [format_bytes(each) if each else "-" for each in (*sizes, size.total, size.host, size.moved)]
        rows.append([name, *cells, option.fits + "  <- chosen" * (layout == plan.chosen)])
    first, *widths = (max(map(len, column)) for column in list(zip(*rows, strict=True))[:-1])
    return ["  ".join([name.ljust(first), *map(str.rjust, cells, widths), fits]) for name, *cells, fits in rows]
