import dataclasses
import subprocess

import pytest
import yaml

from instep import InputError
from instep.cli.main import COMMANDS, run
from instep.config import parser
from instep.recipes.config import SftConfig
from instep.text import flag
from tests.commands import INSTEP
from tests.tiny import read_metrics

NEEDED = ["--model", "m", "--data", "d", "--out", "o"]


def parse(*argv):
    return parser.parse(SftConfig, list(map(str, argv)), command="sft")


@pytest.fixture(autouse=True)
def untuned(monkeypatch):
    monkeypatch.setattr("instep.devices.cpu.accelerator.Cpu.tune", lambda self: None)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_yaml_and_flags_mean_the_same(tmp_path, encoding):
    text = (
        "model: m\r\ndata: [a, b]\r\nout: 007\r\nlr: 1e-5\r\nbatch-size: 4\r\nsystem_prompt: no\r\n"
        "eos_token: '[END]'\r\nadd_tokens: <é>\r\nskip_bad_rows: yes\r\n"
        "template_args: {enable_thinking: false}\r\nsteps:\r\n"
    )
    (tmp_path / "run.yaml").write_bytes(text.encode(encoding))
    words = "--model m --data a b --out 007 --lr 1e-5 --batch-size 4 --system-prompt no --eos-token [END]"
    words += " --add-tokens <é> --skip-bad-rows --template-args enable_thinking=false"
    config = parse("--config", tmp_path / "run.yaml")
    assert config == parse(*words.split())
    assert (config.out, config.lr, config.system_prompt, config.data) == ("007", 1e-5, "no", ("a", "b"))


def test_flags_override_the_file_and_its_other_way_to_say_the_length(tmp_path):
    (tmp_path / "run.yaml").write_text("epochs: 3\nseed: 5\nlr: 0.1\nskip_bad_rows: true\n")
    config = parse(*NEEDED, "--config", tmp_path / "run.yaml", "--steps", 7, "--lr", 0.2, "--no-skip-bad-rows")
    assert (config.steps, config.epochs, config.seed, config.lr, config.skip_bad_rows) == (7, None, 5, 0.2, False)


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("--batch-sise 3", r"no flag --batch-sise\. Did you mean --batch-size\?"),
        ("--batch 3", "no flag --batch"),
        ("--steps many", "--steps takes a whole number, not 'many'"),
        ("--steps", "expected one argument"),
        ("--steps 0", "--steps is 0, but it must be at least 1"),
        ("--steps 1 --epochs 1", "Pass one of them"),
        ("--lr nan", "--lr takes a number"),
        ("--precision fp8", "one of auto, fp32, bf16, fp16"),
        ("--max-memory 3", "Write it with a unit"),
        ("--patience 2", "needs a metric"),
        ("--betas 0.9", "two numbers"),
        ("--config nowhere.yaml", "nowhere.yaml"),
    ],
)
def test_a_bad_flag_is_named(words, message):
    with pytest.raises(InputError, match=message):
        parse(*NEEDED, *words.split())


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("seed: 1\nbatch_sise: 3\n", r"line 2: there is no setting 'batch_sise'\. Did you mean batch_size\?"),
        ("seed: 1\nseed: 2\n", "line 2: seed is set a second time"),
        ("seed: [1\n", "not valid YAML"),
        ("- seed\n", "`name: value` lines"),
        ("seed: [1, 2]\n", "takes one value"),
        ("seed: {a: 1}\n", "can't be nested"),
        ("seed:\n", "seed has no value"),
        ("lr: 0,001\n", "line 1: lr takes a number, not '0,001'"),
        ("template_args: {a: !!python/name:os.system ''}\n", "line 1: .*not valid YAML"),
    ],
)
def test_a_bad_config_is_named_by_line(tmp_path, text, message):
    (tmp_path / "run.yaml").write_text(text)
    with pytest.raises(InputError, match=message):
        parse(*NEEDED, "--config", tmp_path / "run.yaml")


def test_what_is_missing_or_misspelt_gives_one_line_and_status_two():
    for words, message in [("sft --model m", "needs --out and --data"), ("sftt", "Did you mean sft?")]:
        result = subprocess.run([*INSTEP, *words.split()], capture_output=True, text=True, timeout=60)
        assert (result.returncode, result.stdout, len(result.stderr.splitlines())) == (2, "", 1)
        assert message in result.stderr


@pytest.mark.parametrize("command", COMMANDS)
def test_every_command_has_help(command, capsys):
    with pytest.raises(SystemExit) as ending:
        run([command, "--help"])
    assert ending.value.code == 0 and f"instep {command}" in capsys.readouterr().out


def test_the_help_explains_every_setting(capsys):
    with pytest.raises(SystemExit):
        parse("--help")
    text = " ".join(capsys.readouterr().out.split())
    assert all(flag(field.name) in text for field in dataclasses.fields(SftConfig))
    assert "--batch-size N The global batch: rows in a step, over all processes." in text
    assert "micro-batches is automatic. (default: 16)" in text


def test_a_runs_own_config_repeats_it_and_a_branch_needs_only_what_changes(sft, settings, tmp_path, capsys):
    out = settings["out"]
    assert run([*sft, "--save-every", "4", "--seed", "3", "--system-prompt", "Be brief: yes\n"]) == 0
    assert run(["sft", "--config", str(out / "config.yaml")]) == 0
    assert "already finished, at step 8" in capsys.readouterr().out

    branch = ["sft", "--from", f"{out}@4", "--out", str(tmp_path / "branch"), "--lr", "0.01", "--device", "cpu"]
    assert run(branch) == 0
    source, branched = read_metrics(out), read_metrics(tmp_path / "branch")
    assert [line["tokens"] for line in branched] == [line["tokens"] for line in source]
    assert branched[4]["lr"] / source[4]["lr"] == pytest.approx(0.01 / 0.00094)
    assert yaml.safe_load((tmp_path / "branch" / "config.yaml").read_text())["seed"] == 3

    assert run(["export", str(out), "--step", "4"]) == 0
    assert (out / "exports" / "step-4" / "model.safetensors").exists()
