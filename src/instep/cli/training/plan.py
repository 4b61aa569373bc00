"""`instep plan`: a job's memory under each strategy, as a table or as JSON."""

import json
from collections.abc import Iterator
from dataclasses import asdict
from typing import TYPE_CHECKING, Any

from instep.config import parser
from instep.console.messages import show
from instep.errors import InputError
from instep.text import counted
from instep.units import format_bytes
from instep.workflows.plan.config import plan_config_class

if TYPE_CHECKING:
    from instep.lm.memory.layout import Layout
    from instep.workflows.plan.run import Plan

_COLUMNS = ("strategy", "known as", "weights", "gradients", "optimizer", "micro-batch", "total", "host", "sent", "fits")
_KNOWN_AS = {"replicate": "DDP", "shard-optimizer": "ZeRO-1", "shard": "FSDP"}
_LEGEND = """\
For each process. Weights include their kept copies, and the total includes {runtime} for the runtime.
+checkpointing is activation checkpointing, +to-host offloads what it keeps, and +tiles runs MLPs and norms in tiles.
+host-embedding leaves a frozen embedding on the host.
"micro-batch" is its activations and the weights gathered for it. "host" is offloaded, and "sent" goes to the other
ranks in a step of one micro-batch."""
_CHECKS = (
    "These sizes are calculated. They have been compared with peaks on the CPU and on a simulated device, and none "
    "with a real card's."
)


def main(argv: list[str]) -> int:
    recipe, flags = (argv[0], argv[1:]) if argv and not argv[0].startswith("-") else ("sft", argv)
    try:
        config_class = plan_config_class(recipe)
    except InputError as error:
        raise InputError(f"{error} A model goes after --model.") from None
    config = parser.parse(config_class, flags, command=f"plan {recipe}")
    from instep.workflows.plan.run import plan

    made = plan(recipe, config)
    if config.json:
        print(json.dumps(_as_json(recipe, made), indent=2))
    else:
        show(_as_text(config.model, made))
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
        "image_tokens": tower.image_tokens if (tower := plan.needs[0].tower) else 0,
        "options": [
            _settings(option.layout, plan.layers)
            | {name: round(size) for name, size in asdict(option.estimate).items()}
            | {"transfer_seconds": None if machine.on_host else option.transfer_seconds}
            | {"total": round(option.estimate.total), "fits": option.fits != "no"}
            for option in plan.options
        ],
        "chosen": _settings(plan.chosen, plan.layers) | {"fits": plan.fits, "reason": plan.reason},
        "step": _step(plan),
        "kv_cache": plan.kv_cache and asdict(plan.kv_cache),
        "checked_on_a_card": [],
    }


def _step(plan: "Plan") -> dict[str, Any]:
    step = plan.step
    times = {
        "seconds": step.messages.seconds,
        "exposed_seconds": step.exposed_seconds,
        "compute_seconds": step.compute_seconds,
    }
    counts = {"micro_batches": step.micro_batches, "messages": step.messages.count, "sent": round(step.messages.sent)}
    return counts | {name: None if plan.machine.on_host else seconds for name, seconds in times.items()}


def _settings(layout: "Layout", layers: int) -> dict[str, Any]:
    savings = layout.savings(layers)
    return {
        "strategy": layout.strategy,
        "shard_size": layout.shard_size,
        "context_parallel": layout.context_parallel,
        "offload": layout.offload,
        "activation_checkpointing": bool(savings.checkpointed),
        "checkpointed_layers": savings.checkpointed,
        "offload_activations": savings.offloaded,
        "tiles": savings.tiled,
        "host_embedding": layout.host_embedding,
    }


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
    if (tower := plan.needs[0].tower) and tower.image_tokens:
        facts["images"] = (
            f"up to {tower.image_tokens:,} tokens, in a tower that {'trains' if tower.trains else 'is frozen'}"
        )
    elif tower:
        facts["images"] = "none; --data, --image-size or --train-vision counts them"
    lines = [f"{name:12} {value}" for name, value in facts.items()]
    lines += ["", *_table(plan), "", _LEGEND.format(runtime=format_bytes(plan.options[0].estimate.runtime)), ""]
    lines.append(f"It would take {plan.chosen.describe()}: {plan.reason}.")
    return "\n".join([*lines, *_remarks(plan), _CHECKS])


def _remarks(plan: "Plan") -> Iterator[str]:
    """What the chosen layout takes beside the device's memory, and what to do if it does not fit."""
    machine, size = plan.machine, plan.taken.estimate
    if size.host and machine.host_memory is None:
        yield f"That takes {format_bytes(size.host)} of the host's memory for each device."
    if (step := plan.step).messages.count and not machine.on_host:
        yield (
            f"In a step of {counted(step.micro_batches, 'micro-batch', 'micro-batches')}, a device sends "
            f"{format_bytes(step.messages.sent)} in {counted(step.messages.count, 'message')}. On usual links they "
            f"take {step.messages.seconds:,.2f} s, of which {step.exposed_seconds:,.2f} s are not hidden behind "
            f"{step.compute_seconds:,.2f} s of computation."
        )
    if size.copied and not machine.on_host:
        amounts = {"to and from the host": size.copied, "to the other ranks": size.moved}
        moves = " and ".join(f"{format_bytes(amount)} {where}" for where, amount in amounts.items() if amount)
        seconds = plan.taken.transfer_seconds
        yield f"A step of one micro-batch moves {moves}: about {seconds:,.2f} s on usual links, if nothing hides it."
    if cache := plan.kv_cache:
        yield (
            f"The KV cache takes up to {format_bytes(cache.size)} for a device's "
            f"{counted(cache.replies, 'reply', 'replies')}, and there is room for {cache.at_once:,} at a time."
        )
    if not plan.fits:
        yield f"Add devices, or try {', or '.join(plan.advice)}."


def _table(plan: "Plan") -> list[str]:
    rows: list[Any] = [_COLUMNS]
    for option in plan.options:
        size, layout = option.estimate, option.layout
        name = layout.strategy + (" +offload" if layout.offload else "")
        savings = layout.savings(plan.layers)
        some = f" {savings.checkpointed}/{plan.layers}" if savings.checkpointed < plan.layers else ""
        marks = (f" +checkpointing{some}", " +to-host", " +tiles")
        name += "".join(mark for mark, is_on in zip(marks, savings, strict=True) if is_on)
        name += f" +groups-of-{layout.shard_size}" * bool(layout.shard_size)
        name += " +host-embedding" * layout.host_embedding
        sizes = [size.weights + size.copies, size.gradients, size.optimizer, size.micro_batch]
        cells = [format_bytes(each) if each else "-" for each in (*sizes, size.total, size.host, size.moved)]
        fits = f"{option.fits}  <- chosen" if layout == plan.chosen else option.fits
        rows.append([name, _KNOWN_AS[layout.strategy], *cells, fits])
    name_width, *widths, _ = (max(map(len, column)) for column in zip(*rows, strict=True))
    return ["  ".join([name.ljust(name_width), *map(str.rjust, cells, widths), fits]) for name, *cells, fits in rows]
