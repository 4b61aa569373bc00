"""Template arguments in each way of giving them, and the limits of a config."""

import json

import pytest
import yaml

from instep import InputError
from instep.config import parser
from instep.recipes.config import SftConfig
from instep.workflows.pipeline.config import PipelineConfig

NEEDED = {"model": "m", "data": "d", "out": "o"}
FLAGS = [word for name, value in NEEDED.items() for word in (f"--{name}", value)]


@pytest.fixture
def from_yaml(tmp_path):
    def from_yaml(text, config_class=SftConfig):
        (tmp_path / "run.yaml").write_text(text)
        return parser.parse(config_class, [*FLAGS, "--config", str(tmp_path / "run.yaml")], command="sft")

    return from_yaml


def from_keywords(**keywords):
    return parser.from_keywords(SftConfig, NEEDED | keywords, call="sft()")


MEANINGS = {
    **dict.fromkeys(["no", "No", "off", "False", "false", "FALSE"], False),
    **dict.fromkeys(["yes", "on", "True"], True),
    **dict.fromkeys(["null", "~"], None),
    "0": 0,
    "-12": -12,
    "1.5": 1.5,
    ".5": 0.5,
    "1e-5": 1e-5,
    "1E3": 1000.0,
    **{text: text for text in ["none", "high", "007", "12:30", "2024-07-26", "0x10", "NaN", "1e999", "26 Jul 2024"]},
    '"no"': "no",
    "'no'": "no",
    '"12"': "12",
    '"1e-5"': "1e-5",
    "'it''s'": "it's",
    '""': "",
    '["no", false, 1e3]': ["no", False, 1000.0],
    '{"a": null}': {"a": None},
}


@pytest.mark.parametrize(("text", "meaning"), MEANINGS.items())
def test_a_template_argument_has_one_meaning(from_yaml, capsys, text, meaning):
    flags = [*FLAGS, "--template-args", f"x={text}"]
    with pytest.raises(SystemExit):
        parser.parse(SftConfig, [*flags, "--print-config"], command="sft")
    configs = [
        parser.parse(SftConfig, flags, command="sft"),
        from_yaml(f"template_args:\n  x: {text}\n"),
        from_yaml(f"template_args: [{json.dumps(f'x={text}')}]\n"),
        from_yaml(capsys.readouterr().out),
        from_yaml(yaml.safe_dump({"template_args": {"x": meaning}, "resolved": {"format": 1}})),
        from_keywords(template_args=f"x={text}"),
        from_keywords(template_args=[f"x={text}"]),
        from_keywords(template_args={"x": meaning}),
    ]
    stage = parser.parse(PipelineConfig, [*FLAGS, "--sft", f"template_args=x={text}"], command="pipeline").sft
    found = [*(config.template_args for config in configs), stage["template_args"]]
    assert list(map(repr, found)) == [repr({"x": meaning})] * len(found)


def test_a_python_string_that_spells_false_stays_text_and_is_pointed_out(monkeypatch):
    monkeypatch.setattr("instep.config.values.notice", (notices := []).append)
    assert from_keywords(template_args={"think": "no", "effort": "low"}).template_args["think"] == "no"
    assert len(notices) == 1 and "the text 'no' for think" in notices[0]


def test_anchors_and_merge_keys_share_settings(from_yaml):
    text = """
    template_args: &arguments {think: no, effort: low}
    columns: {<<: {prompt: [a, b]}, chosen: no}
    sft: &common {lr: 1e-5, batch_size: 4}
    reward: {<<: *common, batch_size: 8, template_args: {<<: [{effort: high}, *arguments]}}
    """
    config = from_yaml(text, PipelineConfig)
    assert config.columns == {"prompt": ["a", "b"], "chosen": "no"}
    assert config.reward == {"lr": 1e-5, "batch_size": 8, "template_args": {"think": False, "effort": "high"}}


def nine_levels(first="[x]", level="[{}]"):
    levels = (f"a{n + 1}: &a{n + 1} " + level.format(", ".join([f"*a{n}"] * 9)) for n in range(9))
    return "{" + ", ".join([f"a0: &a0 {first}", *levels]) + "}"


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (f"template_args: {nine_levels()}", "limit of 4 MB once its aliases"),
        (f"columns: {nine_levels()}", "limit of 4 MB once its aliases"),
        (f"sft: {{template_args: {nine_levels('{x: 1}', '{{<<: [{}]}}')}}}", "limit of 4 MB once its aliases"),
        (f"system_prompt: &a {'x' * 10_000}\ndata: [{'*a, ' * 500}]", "limit of 4 MB once its aliases"),
        ("template_args: &a {x: *a}", "holds itself"),
        ("sft: &a {<<: *a}", "holds itself"),
        (f"template_args: {{x: {'[' * 40}{']' * 40}}}", "limit of 32 levels"),
        ("#" * 4_000_001, "larger than the limit of 4 MB"),
        ("template_args: {x: 1, x: 2}", "two lines for x"),
        ("template_args: {[x]: 1}", "as a collection"),
        ("sft: {<<: 1}", "`<<` merges"),
    ],
    ids=lambda value: value[:30],
)
def test_a_config_past_a_limit_or_in_doubt_is_refused(from_yaml, text, message):
    with pytest.raises(InputError, match=message):
        from_yaml(text, PipelineConfig)


def test_a_keyword_is_held_to_the_same_limit():
    with pytest.raises(InputError, match="template_args comes to more than the limit"):
        from_keywords(template_args=yaml.safe_load(nine_levels()))
