"""The recipe that CONTRIBUTING.md adds, with its one file and one line, in a copy of the package."""

import json
import re
import shutil
import sys
from pathlib import Path

import pytest

import instep
from instep.recipes.registry import RECIPES
from tests.commands import Command
from tests.tiny import pairs, read_metrics, write_rows

GUIDE = Path(__file__).parents[2] / "CONTRIBUTING.md"
USE = """
import sys
import instep
from instep.cli.main import run

model, data, out = sys.argv[1:]
flags = ["--model", model, "--data", data, "--batch-size", "4", "--eval-share", "0.25", "--precision", "fp32"]
run(["--help"])
run(["plan", "simpo", *flags, "--beta", "3"])
run(["simpo", *flags, "--beta", "3", "--lr", "0.01", "--steps", "2", "--out", out])
instep.simpo(config=f"{out}/config.yaml", steps=3)
run(["eval", out, "--json", "--device", "cpu", "--precision", "fp32"])
"""


def test_a_new_recipe_gets_its_command_its_call_plan_and_eval(tiny, tmp_path):
    package = shutil.copytree(Path(instep.__file__).parent, tmp_path / "src/instep")
    section = GUIDE.read_text().partition("## Add a recipe")[2]
    recipe, line = re.findall(r"```python\n(.*?)```", section, re.S)[:2]
    assert line.count("\n") == 1
    (package / "recipes/preference/simpo.py").write_text(recipe)
    registry = package / "recipes/registry.py"
    registry.write_text(registry.read_text().replace("RECIPES = {\n", "RECIPES = {\n" + line))

    data, out = write_rows(tmp_path / "pairs.jsonl", pairs(16)), tmp_path / "run"
    with Command(tiny, data, out, launcher=[sys.executable, "-c", USE], env={"PYTHONPATH": str(package.parent)}) as use:
        assert use.wait() == 0, use.stderr
        printed = use.stdout

    assert re.search(r"^  simpo +tune", printed, re.M) and "It would take replicate" in printed
    assert "resuming        after step 2" in printed
    lines, measured = read_metrics(out), json.loads(printed.splitlines()[-1])
    assert [line["step"] for line in lines] == [1, 2, 3]
    assert measured["recipe"] == "simpo" and measured["eval_loss"] == pytest.approx(lines[-1]["eval_loss"], rel=1e-5)
    assert lines[-1]["eval_loss"] != pytest.approx(lines[0]["eval_start_loss"], rel=1e-3)
    assert "trained by SimPO" in (out / "model/README.md").read_text()


@pytest.mark.parametrize("name", RECIPES)
def test_a_recipe_knows_its_own_name(name):
    assert RECIPES[name].algorithm().command == name
