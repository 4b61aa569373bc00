"""Whether a call of `fit` begins a run or continues the one in its folder."""

import json
import platform
from collections.abc import Mapping
from importlib.metadata import version
from typing import Any

from instep.errors import InputError
from instep.training import checkpoint_format as stored
from instep.training.config import LoopConfig
from instep.training.run_folder import FORMAT, RunFolder
from instep.training.run_start import Origin, Start, earlier_findings

COMMAND = "fit"
_FREE = ("steps", "epochs", "out", "eval_every", "save_every", "save_minutes", "keep_best", "patience", "precision")


def plan_fit(run: RunFolder, config: LoopConfig, steps: int, defining: Mapping[str, Any]) -> Start:
    """Changes nothing on disk. Code and data can't be compared, so `defining` is what stands for them."""
    try:
        defining = json.loads(json.dumps(defining))
    except (TypeError, ValueError) as error:
        raise InputError(f"`settings` are written to config.yaml, so they must be plain values: {error}.") from error
    versions = {"python": platform.python_version(), **{name: version(name) for name in ("instep", "torch")}}
    resolved = {"format": FORMAT, "command": COMMAND, "steps": steps, "versions": versions}
    record = {**{name: getattr(config, name) for name in _FREE}, **defining, "resolved": resolved}
    if (before := earlier_findings(run, config)) is None:
        return Start(record, steps, Origin(), afresh=True)

    if (command := before["resolved"]["command"]) != COMMAND:
        raise InputError(f"{run.path} holds a run of instep {command}, which fit can't continue. Name another `out`.")
    changes = [
        f"{name} was {before[name]!r} and is now {value!r}"
        for name, value in defining.items()
        if before.get(name, value) != value
    ]
    if changes:
        raise InputError(
            f"{run.path} holds another fit: {'; '.join(changes)}. Name another `out`, or pass start_over=True to "
            "delete that one."
        )
    done = max(stored.saved_steps(run.checkpoints), default=0)
    if run.model.exists() and not done:
        raise InputError(f"{run.path} holds a fitted model but no checkpoint. Name another `out`, to keep that model.")
    if steps < done:
        raise InputError(f"The fit in {run.path} is at step {done}, past this call's {steps}. Raise steps or epochs.")
    return Start(record, steps, Origin(), afresh=False)
