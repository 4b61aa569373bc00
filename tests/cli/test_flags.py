import io
import subprocess
import sys

import pytest

import instep
from instep.cli.main import run
from instep.config import parser
from instep.console.messages import console
from instep.recipes.config import SftConfig
from instep.workflows.pipeline.config import PipelineConfig

EVERY_HELP = """
import contextlib, io, sys
from instep.cli.main import COMMANDS, run
for command in COMMANDS:
    with contextlib.suppress(SystemExit), contextlib.redirect_stdout(io.StringIO()) as printed:
        run([command, "--help"])
    assert "usage: instep" in printed.getvalue(), command
    assert not {"torch", "transformers", "numpy", "pyarrow", "rich"} & set(sys.modules), command
"""


def test_no_help_imports_a_slow_library():
    result = subprocess.run([sys.executable, "-c", EVERY_HELP], capture_output=True, text=True, timeout=100)
    assert result.returncode == 0, result.stderr


def printed_config(capsys, *words):
    with pytest.raises(SystemExit) as ending:
        run([*words, "--print-config"])
    assert ending.value.code == 0
    return capsys.readouterr().out


@pytest.mark.parametrize(
    ("command", "config_class", "more"),
    [
        ("sft", SftConfig, ["--add-tokens", "no", "--template-args", "think=false", "--no-offload"]),
        ("pipeline", PipelineConfig, ["--sft", "epochs=2", "data=a", "data=b", "columns=prompt=007"]),
    ],
)
def test_a_printed_config_gives_the_same_settings_back(tmp_path, capsys, command, config_class, more):
    words = ["--model", "m", "--data", "d", "--out", "007", "--lr", "1e-5", "--system-prompt", "Sé: #1\nnull", *more]
    (tmp_path / "all.yaml").write_text(printed_config(capsys, command, *words))
    again = parser.parse(config_class, ["--config", str(tmp_path / "all.yaml")], command=command)
    assert again == parser.parse(config_class, words, command=command)
    assert "# model: (required)" in printed_config(capsys, command)


def test_a_stages_settings_merge_key_by_key_from_file_flags_and_keywords(tmp_path):
    (file := tmp_path / "all.yaml").write_text("model: m\nout: o\ndata: d\nsft:\n  epochs: 2\n  lr: 1e-5\nreward:\n")
    by_flags = parser.parse(PipelineConfig, ["--config", str(file), "--sft", "steps=3", "data=x"], command="pipeline")
    assert by_flags.sft == {"lr": 1e-5, "steps": 3, "data": ("x",)}
    assert parser.from_keywords(PipelineConfig, {"config": file, "sft": {"steps": 3, "data": "x"}}, call="") == by_flags
    with pytest.raises(instep.InputError, match=r"--sft can't set 'epoch'\. Did you mean epochs\?"):
        parser.parse(PipelineConfig, ["--sft", "epoch=3"], command="pipeline")
    file.write_text("sft:\n  steps: many\n")
    with pytest.raises(instep.InputError, match="line 2: steps takes a whole number"):
        parser.parse(PipelineConfig, ["--config", str(file)], command="pipeline")


@pytest.mark.parametrize("no_color", ["", "1"])
def test_no_color_leaves_no_styling_on_a_terminal(monkeypatch, no_color):
    for name, value in {"FORCE_COLOR": "1", "TERM": "xterm-256color", "NO_COLOR": no_color}.items():
        monkeypatch.setenv(name, value)
    monkeypatch.setattr(sys, "stdout", output := io.StringIO())
    console().print("words", style="bold red")
    assert (output.getvalue() == "words\n") == bool(no_color)
