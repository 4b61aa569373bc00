"""Where tools and environments come from: loading them, and their digests."""

import hashlib
import inspect
from functools import partial
from pathlib import Path
from typing import Any

from instep.errors import InputError
from instep.rl.rewards.config import FunctionName, named
from instep.rl.rewards.sources import function_digest
from instep.rl.tool_use.config import ToolsConfig, key_and_source
from instep.rl.tool_use.worker import Factories, Host
from instep.rl.tools import Files, Toolbox, file_and_name, run_file
from instep.text import flag, printable, suggestion


def load_host(config: ToolsConfig) -> tuple[Host, Toolbox]:
    """Run the files that the settings name. No environment is made yet: that happens in the workers."""
    files: Files = {}
    tools = Toolbox.load(config.tools, files)
    return Host(tools, _factories(config, files), config.max_tool_output), tools


def tools_digests(config: ToolsConfig) -> dict[str, str]:
    """A digest for each of the two settings that is given, wherever its files lie."""
    given = {"tools": config.tools, "environment": config.environment}
    return {
        setting: hashlib.sha256("\0".join(_definition(setting, one) for one in values).encode()).hexdigest()
        for setting, values in given.items()
        if values
    }


def _definition(setting: str, given: str) -> str:
    key, source = key_and_source(given) if setting == "environment" else (None, given)
    if isinstance(given, FunctionName):
        return f"{key}={function_digest(_by_methods(given))}"
    file, name = file_and_name(source)
    try:
        return f"{key}={hashlib.sha256(Path(file).expanduser().read_bytes()).hexdigest()}:{name}"
    except OSError as error:
        raise InputError(printable(f"Can't read {file}, which {flag(setting)} names: {error.strerror}.")) from error


def _by_methods(given: FunctionName) -> Any:
    """A class, or a partial of one, as a partial that holds its methods. Their source is all that a rank can find."""
    bound = partial(given.function)  # a partial of a partial is one of its function
    if not isinstance(bound.func, type):
        return given
    methods = dict(inspect.getmembers(bound.func, inspect.isfunction))
    return named(partial(dict, bound.func.__name__, methods, *bound.args, **bound.keywords))


def _factories(config: ToolsConfig, files: Files) -> Factories:
    factories = {}
    for given in config.environment:
        key, source = key_and_source(given)
        if isinstance(given, FunctionName):
            factories[key] = given.function
            continue
        file, name = file_and_name(source)
        names = run_file(file, files, "--environment")
        if not callable(names.get(name)):
            classes = [own for own, value in names.items() if isinstance(value, type) and hasattr(value, "reset")]
            advice = suggestion(name, classes) or f" Write it as {file}:{classes[0] if classes else 'Class'}."
            raise InputError(printable(f"--environment {given} names no class in its file.{advice}"))
        factories[key] = names[name]
    return factories
