"""Writes the package's stub, which is what editors and type checkers read: python -m tests.api.stub

Run it after adding a recipe or a setting, and on a merge conflict in the stub. The calls themselves don't need it.
"""

import inspect
import textwrap
from pathlib import Path

import instep
from instep.api.signatures import SETTINGS_HEADING

STUB = Path(instep.__file__).with_suffix(".pyi")
HEADER = '''\
# Written by `python -m tests.api.stub`, from the configs. Do not edit.
# ruff: noqa
# fmt: off
"""{summary}"""

from collections.abc import Callable, Iterable, Mapping, Sequence
from os import PathLike
from typing import Any, Literal

from torch.nn import Module

from instep.api.results import Replies
from instep.recipes.harness.run import Finished
from instep.workflows.export import Exported
from instep.workflows.pipeline.run import PipelineResult
'''


def text():
    public = {name: getattr(instep, name) for name in instep.__all__}
    calls = {name: value for name, value in public.items() if SETTINGS_HEADING in (value.__doc__ or "")}
    imports = [
        f"from {value.__module__} import {name} as {name}\n" for name, value in public.items() if name not in calls
    ]
    return "".join([HEADER.format(summary=instep.__doc__), *imports, *map(_definition, calls, calls.values())])


def _definition(name, call):
    signature, lines = inspect.signature(call), []
    for each in signature.parameters.values():
        if each.kind is each.KEYWORD_ONLY and "*," not in lines:
            lines.append("*,")
        lines.append(f"{each.name}: {each.annotation} = {'...' if each.default is ... else repr(each.default)},")
    words = call.__doc__.partition(SETTINGS_HEADING)[0] + f"\n\n`help(instep.{name})` explains each setting."
    parameters, docstring = (textwrap.indent(part, "    ") for part in ("\n".join(lines), f'"""{words}\n"""'))
    return f"\ndef {name}(\n{parameters}\n) -> {signature.return_annotation}:\n{docstring}\n"


def main():
    STUB.write_text(text())


if __name__ == "__main__":
    main()
