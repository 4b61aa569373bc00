"""Decide whether a call of `fit` begins a run or continues the one in its folder."""

import json
from collections.abc import Mapping
from typing import Any

from instep.distributed.world import World
from instep.errors import InputError
from instep.training.checkpoint import format as stored
from instep.training.config import LoopConfig
from instep.training.run.folder import RunFolder
from instep.training.run.record import RunRecord, installed_versions
from instep.training.run.resume import Start, earlier_record

COMMAND = "fit"
_FREE = ("steps", "epochs", "out", "eval_every", "save_every", "save_minutes", "keep_best", "patience", "precision")
"""The settings that a fit records although they may change when it resumes."""


def agreed_settings(world: World, defining: Mapping[str, Any], held_out: int) -> dict[str, Any]:
    """The settings that define a fit, as plain values. Raises unless every rank has the same."""
    try:
        plain = json.loads(json.dumps(defining))
    except (TypeError, ValueError) as error:
        raise InputError(f"`settings` are written to config.yaml, so they must be plain values: {error}.") from error
    first, *others = world.all_gather_object(plain | {"held-out rows": held_out})
    for rank, theirs in enumerate(others, 1):
        for name in first | theirs:
            if first.get(name) != theirs.get(name):
                raise InputError(
                    f"The ranks called fit differently: {name} is {first.get(name)!r} on rank 0 and "
                    f"{theirs.get(name)!r} on rank {rank}. Give each the same arguments, with the whole dataset."
                )
    return plain


def plan_fit(run: RunFolder, config: LoopConfig, steps: int, defining: dict[str, Any]) -> Start:
    """Decide how to start, and change nothing on disk. Code and data can't be compared, so `defining` stands for them.

    A setting that only one side has is ignored, unless it is among the user's `settings`. It comes of another release
    of torch or instep, or of another way to pass the optimizer.
    """
    settings = {**{name: getattr(config, name) for name in _FREE}, **defining}
    record = RunRecord(settings=settings, command=COMMAND, steps=steps, versions=installed_versions())
    if (own := earlier_record(run, config)) is None:
        return Start(record, afresh=True)

    if own.command != COMMAND:
        raise InputError(
            f"{run.path} holds a run of instep {own.command}, which fit can't continue. Name another `out`."
        )
    before = dict(own.settings)
    names = [name for name in before | defining if name.startswith("settings.") or name in before.keys() & defining]
    changes = [
        f"{name} was {before.get(name)!r} and is now {defining.get(name)!r}"
        for name in names
        if before.get(name) != defining.get(name)
    ]
    if changes:
        raise InputError(
            f"{run.path} holds another fit: {'; '.join(changes)}. Name another `out`, or pass start_over=True to "
            "delete that one."
        )
    done = max(stored.saved_steps(run.checkpoints), default=0)
    if run.exported() and not done:
        raise InputError(f"{run.path} holds a fitted model but no checkpoint. Name another `out`, to keep that model.")
    if steps < done:
        raise InputError(f"The fit in {run.path} is at step {done}, past this call's {steps}. Raise steps or epochs.")
    return Start(record, afresh=False)
