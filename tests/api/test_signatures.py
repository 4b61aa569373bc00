"""The calls' signatures, as `inspect`, a type checker and an editor see them."""

import ast
import inspect
import pickle
import subprocess
import sys
from dataclasses import fields
from os import environ
from pathlib import Path

import pytest

import instep
from instep.recipes.registry import RECIPES
from tests.api import stub

SCRIPT = """\
from pathlib import Path

import torch

import instep

rows = [{"prompt": "1 + 1?", "completion": "2"}]
tuned = instep.sft(model="m", data=[rows, Path("more.jsonl")], mix=[3, 1], out=Path("a"), lr=1e-4, on_log=print)
last: float = tuned.history[-1]["loss"]
instep.grpo(model=tuned.model, data=rows, reward=[lambda prompts, replies, rows: [0.0], "number"], out="b")
instep.dpo(model=torch.nn.Identity(), from_="a@2", log_to="wandb", stop_when=lambda line: line["step"] > 3)
texts: list[str] = instep.generate(tuned.model, ["Hi"], max_new_tokens=4).texts
folder: Path = instep.export("a", step=2, dtype="bf16").path
instep.sft(learning_rate=1e-4)  # wrong
instep.sft(schedule="cosin")  # wrong
instep.sft(batch_size="8")  # wrong
instep.sft(group_size=8)  # wrong
print(tuned.histroy)  # wrong
instep.evaluat("a")  # wrong
"""


def test_the_stub_is_up_to_date():
    assert stub.STUB.read_text() == stub.text(), "Run: python -m tests.api.stub"


@pytest.mark.parametrize("name", RECIPES)
def test_a_recipes_call_shows_every_setting(name):
    call, settings = getattr(instep, name), {each.name for each in fields(RECIPES[name].config_class())}
    (defined,) = (node for node in ast.parse(stub.text()).body if getattr(node, "name", None) == name)
    assert settings < set(inspect.signature(call).parameters) == {each.arg for each in defined.args.kwonlyargs}
    assert inspect.signature(call).parameters["schedule"].default == "cosine" and "\nseed: Decides" in call.__doc__
    assert pickle.loads(pickle.dumps(call)) is call


@pytest.mark.sweep  # mypy takes a minute to read torch
def test_mypy_finds_a_scripts_mistakes_and_no_others(tmp_path):
    (script := tmp_path / "script.py").write_text(SCRIPT)
    command = [sys.executable, "-m", "mypy", "--follow-imports=silent", "--hide-error-context", str(script)]
    root = Path(__file__).parents[2]
    found = subprocess.run(command, cwd=root, env=environ | {"MYPYPATH": "src"}, capture_output=True, text=True).stdout
    faulted = {int(line.split(":")[1]) for line in found.splitlines() if ": error:" in line}
    assert faulted == {number for number, line in enumerate(SCRIPT.splitlines(), 1) if "# wrong" in line}, found
