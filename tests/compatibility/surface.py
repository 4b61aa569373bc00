"""What scripts may depend on. To add what is new to the record: python -m tests.compatibility.surface

It never removes anything. Taking a line out of the record breaks users' scripts. It also writes the package's stub.
"""

import inspect
import io
import json
import re
import tempfile
from contextlib import redirect_stdout, suppress
from dataclasses import fields, is_dataclass
from pathlib import Path
from types import FunctionType

import instep
from instep.cli.main import COMMANDS, run
from instep.testing import faults, sim
from tests.api import stub
from tests.api.toys import Points, fit
from tests.tiny import conversations, pairs, read_metrics, save_tiny_model

RECORD = Path(__file__).with_name("surface.json")
TESTING = {"Fault": faults.Fault, "inject": faults.inject, "simulate": sim.simulate, "ALL_LIMITS": sim.ALL_LIMITS}


def names():
    """Each public name, with its parameters, fields and methods."""
    public = {name: getattr(instep, name) for name in instep.__all__}
    return {name: _parts(value) for name, value in (public | {f"testing.{n}": v for n, v in TESTING.items()}).items()}


def _parts(value):
    parts = [field.name for field in fields(value)] if is_dataclass(value) else _parameters(value)
    if value in (instep.World, instep.SyncBatchNorm):  # users don't make the one, and the other's are torch's
        parts = []
    for owner in value.__mro__ if inspect.isclass(value) else ():
        for name, member in vars(owner).items() if owner.__module__.startswith("instep") else ():
            if not name.startswith("_") and (inspect.isroutine(member) or isinstance(member, property)):
                parts += [name, *(f"{name}({each})" for each in _parameters(getattr(value, name)))]
    return parts


def _parameters(function):
    if hasattr(function, "__signature__") and inspect.isfunction(function):  # its settings are among the flags
        function = FunctionType(function.__code__, {}, closure=function.__closure__)
    with suppress(TypeError, ValueError):
        named = inspect.signature(function).parameters.values()
        return [p.name for p in named if p.name != "self" and p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)]
    return []


def flags():
    found = {}
    for command in COMMANDS:
        with suppress(SystemExit), redirect_stdout(io.StringIO()) as printed:
            run([command, "--help"])
        found[command] = re.findall(r"(?:^  |, )(--[a-z][a-z0-9-]*)", printed.getvalue(), re.M)
    return found


def metrics(folder):
    """The keys of a real first line of each recipe."""
    common = {"model": save_tiny_model(folder / "tiny"), "steps": 1, "batch_size": 4, "eval_share": 0.25}
    common |= {"precision": "fp32", "device": "cpu", "processes": 1, "progress": False}
    sampling = {"data": conversations(8), "reward": "regex:e", "max_new_tokens": 4, "kl_weight": 0.1}
    settings = {"sft": {"data": conversations(8)}, "reward": {"data": pairs(8)}, "dpo": {"data": pairs(8)}}
    teacher = save_tiny_model(folder / "teacher", seed=1)
    settings |= {"kto": {"data": pairs(8), "batch_size": 12}, "distill": {"data": conversations(8), "teacher": teacher}}
    settings |= {"ppo": sampling, "grpo": sampling | {"group_size": 2}}
    for command, own in settings.items():
        getattr(instep, command)(out=folder / command, **common | own)
    fit(folder / "fit", steps=1, eval_data=Points(3), device="cpu")
    return {command: list(read_metrics(folder / command)[0]) for command in [*settings, "fit"]}


def lost(recorded, present):
    return [
        f"{group} {entry}".strip()
        for group, entries in recorded.items()
        for entry in (["", *entries] if group not in present else set(entries) - set(present[group]))
    ]


def _documented(parts):
    manual = "".join(page.read_text() for page in (Path(__file__).parents[2] / "docs").rglob("*.md"))
    return [part for part in parts if re.search(rf"[`.(, ]{part.partition('(')[0]}[`(,=)]", manual)]


def main():
    stub.main()
    public = {name: _documented(parts) for name, parts in names().items()}
    record = json.loads(RECORD.read_text()) if RECORD.exists() else {}
    with tempfile.TemporaryDirectory() as folder:
        for kind, present in {"names": public, "flags": flags(), "metrics": metrics(Path(folder))}.items():
            groups = record.setdefault(kind, {})
            groups |= {group: sorted({*groups.get(group, []), *entries}) for group, entries in present.items()}
    RECORD.write_text(json.dumps(record, indent=1) + "\n")


if __name__ == "__main__":
    main()
