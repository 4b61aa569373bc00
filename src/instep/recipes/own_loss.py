"""A loss of the user's own: finding the function, checking what it gives, and its part in the run's digest."""

import hashlib
from collections.abc import Callable
from pathlib import Path
from typing import Any

from torch import Tensor

from instep.errors import InputError
from instep.rl.rewards import worker
from instep.rl.rewards.config import FunctionName
from instep.rl.rewards.sources import function_digest
from instep.text import printable


def load_loss(given: str) -> Callable[..., Any]:
    """The function that --loss names. Its file is run in this process, since gradients flow through it."""
    if isinstance(given, FunctionName):
        return given.function
    file, name = _file_and_name(given)
    try:
        return worker.load_function(file, name, module_name="instep_loss")
    except (Exception, SystemExit) as error:
        raise InputError(printable(f"Can't load --loss {given}: it {worker.described(error)}.")) from error


def loss_digest(given: str) -> str:
    """A digest of the function's source, or of its whole file, wherever that lies."""
    if isinstance(given, FunctionName):
        return function_digest(given)
    file, name = _file_and_name(given)
    try:
        return hashlib.sha256(Path(file).read_bytes() + b"\0" + name.encode()).hexdigest()
    except OSError as error:
        raise InputError(printable(f"Can't read the file of --loss {given}: {error.strerror}.")) from error


def shape_in_words(result: object) -> str:
    """What a loss gave, for a message that says what it should have."""
    return f"shape {tuple(result.shape)}" if isinstance(result, Tensor) else f"a {type(result).__name__}"


def _file_and_name(given: str) -> tuple[str, str]:
    file, _, name = given.rpartition(":")
    if file == "python":
        raise InputError(f"The loss {name} was passed from Python. Pass it again there, or name it as file.py:{name}.")
    return str(Path(file).expanduser()), name
