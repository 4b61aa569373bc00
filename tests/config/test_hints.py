"""An option of another tool gets its counterpart from the manual's page on migrating."""

import re
from importlib.metadata import distribution
from pathlib import Path

import pytest

import instep
from instep.cli.main import run
from instep.config import hints
from tests.compatibility.surface import flags

PAGE = Path(__file__).parents[2] / "docs/migrating.md"
OLDER_TRL = {
    "PPOTrainer", "reward_model_path", "response_length", "num_ppo_epochs", "num_mini_batches", "kl_coef", "gamma",
    "lam", "cliprange", "cliprange_value", "missing_eos_penalty", "vf_coef",
}  # fmt: skip


def refusal(*words):
    with pytest.raises(instep.InputError) as caught:
        run(list(map(str, words)))
    return str(caught.value)


@pytest.mark.parametrize(
    ("words", "ending"),
    [
        ("sft --lora_r 8", "--lora_r. It is TRL's, Axolotl's and Unsloth's; here: --lora-rank."),
        ("sft --sequence-len=512", "--sequence-len. It is Axolotl's; here: --max-length."),
        ("plan sft --max_seq_length 512", "It is Unsloth's; here: --max-length."),
        ("ppo --enable_ema", "It is DeepSpeed-Chat's; here: --average-decay 0.992."),
        ("sft --dataset_num_proc 4", "here: not needed: tokens are cached."),
        ("grpo --beta 0.1", "It is TRL's; here: --kl-weight."),
        ("sft --beta 0.1", "Did you mean --betas?"),
        ("sft --num_generations 4", "See instep sft --help."),
        ("sft --report_to tokens", "here: --log-to."),
        ("pipeline --sft num_epochs=2", "here: epochs."),
    ],
)
def test_a_flag_gets_the_counterpart_that_its_command_has(words, ending):
    assert refusal(*words.split()).endswith(ending)


def test_the_pages_example_is_what_is_printed():
    command, printed = re.search(r"\$ instep (.*?)\n(.*?)\n```", PAGE.read_text(), re.S).groups()
    assert refusal(*command.split()) == printed


def test_a_whole_config_is_translated_into_keys_before_any_value_is_read(tmp_path):
    text = "data: {dataset: a}\nbase_model: m\nload_in_4bit: true\nunheard_of: 1\ntrl: {beta: 1}\nscale_rewards: none\n"
    (file := tmp_path / "theirs.yaml").write_text(text)
    assert refusal("grpo", "--config", file).splitlines() == [
        f"{file}, line 2: there is no setting 'base_model'. It is Axolotl's; here: model.",
        "Also from another tool:",
        "  load_in_4bit   quantize: nf4, with lora_rank",
        "  trl            no such section: its keys stand at the top level",
        "  scale_rewards  scale_advantages: false for TRL's none",
    ]


def test_a_keyword_gets_its_counterpart():
    with pytest.raises(instep.InputError, match=r"no setting 'learning_rate'\. It is .*; here: lr\.$"):
        instep.sft(model="m", data="d", out="o", learning_rate=1e-4)


def test_the_page_names_only_flags_that_exist():
    ours = {flag for option in hints.options() for flag in re.findall(r"(?<![\w-])--[a-z][a-z-]*", option.counterpart)}
    assert len(ours) > 40 and ours <= {flag for own in flags().values() for flag in own}


def test_trl_has_the_names_that_the_page_gives_it():
    trl, transformers = (distribution(name).locate_file(name) for name in ("trl", "transformers"))
    sources = [*trl.glob("trainer/*.py"), *trl.glob("experimental/*/*.py"), trl / "scripts/utils.py"]
    sources += [transformers / "training_args.py", transformers / "trainer_callback.py"]
    text = "".join(source.read_text(encoding="utf-8") for source in sources)
    declared = {*re.findall(r"^(?: +|class )(\w+)[:(]", text, re.M), "num_processes"}  # the last is Accelerate's
    assert {option.name for option in hints.options() if option.tool == "TRL"} - declared <= OLDER_TRL
