"""Kill a fit before each rename or deletion in turn, among files of a user's, and compare it with an undisturbed one.

python -m tests.kill_sweep
"""

import itertools
import logging
import os
import shutil
import tempfile
from contextlib import contextmanager, suppress
from pathlib import Path
from unittest.mock import patch

from safetensors.torch import load_file

from tests.api.toys import fit, steady
from tests.planting import Planted

COMMANDS = {"extending": {"steps": 4}, "starting over": {"steps": 2, "start_over": True}}


class _Killed(BaseException):
    pass


@contextmanager
def _killed_after(changes):
    """Let that many changes to folders happen and none after them, so that no `finally` can tidy up."""
    count = itertools.count()

    def dying(change):
        def call(*args, **kwargs):
            if next(count) >= changes:
                raise _Killed
            return change(*args, **kwargs)

        return call

    names = ("rename", "replace", "unlink", "rmdir")
    with patch.multiple(os, **{name: dying(getattr(os, name)) for name in names}), suppress(_Killed):
        yield


def _listing(folder):
    return sorted(str(path.relative_to(folder)) for path in folder.rglob("*") if path.name != ".lock")


@patch("os.fsync", lambda descriptor: None)
def kill_sweep(folder, command, stride=1):
    """Kill the command at every `stride`-th change, run it again a step further, and give the number of kills."""
    run, first = folder / "run", folder / "first"
    killed = {"save_every": 1, **COMMANDS[command]}
    again = killed | {"steps": killed["steps"] + 1}
    fit(run, steps=3, save_every=1)
    planted = Planted(run, seed=0)
    planted.beside_everything()
    shutil.copytree(run, first)
    calm = fit(run, **again)
    listing, weights = _listing(run), load_file(calm.model)

    kills = 0
    while True:
        shutil.rmtree(run)
        shutil.copytree(first, run)
        with _killed_after(kills * stride):
            fit(run, **killed)
            return kills
        fitted = fit(run, **again)
        assert not planted.lost() and _listing(run) == listing, f"after {kills * stride} changes"
        assert steady(fitted.history) == steady(calm.history)
        assert all(weights[name].equal(tensor) for name, tensor in load_file(fitted.model).items())
        kills += 1


if __name__ == "__main__":
    logging.getLogger("instep").setLevel(logging.ERROR)
    for name in COMMANDS:
        with tempfile.TemporaryDirectory() as scratch:
            print(f"{name}: {kill_sweep(Path(scratch), name)} kills")
