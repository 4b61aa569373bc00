from dataclasses import dataclass, field
from pathlib import Path

import pytest
import yaml

from instep import InputError
from instep.lm.record import ModelFindings
from instep.recipes.lora_config import LoraConfig
from instep.recipes.online.config import PpoConfig
from instep.training.config import FREE, SHAPING, LoopConfig, free_settings, settings_marked
from instep.training.run.folder import RunFolder
from instep.training.run.record import Origin, RunRecord

STORED = Path(__file__).parents[1] / "compatibility"
RELEASED = sorted(STORED.rglob("config.yaml"))


@pytest.mark.parametrize("file", RELEASED, ids=lambda file: f"{file.parents[1].name}/{file.parent.name}")
def test_a_released_record_is_written_again_whole(file):
    before, after = yaml.safe_load(file.read_text()), RunFolder(file.parent).require_record().to_stored()
    assert before.pop("resolved").items() <= after.pop("resolved").items()
    assert before == after


def test_what_an_older_release_lacked_reads_as_its_default():
    record = RunFolder(STORED / "format-1" / "run").require_record()
    assert "lora_rank" not in record.settings and "head" not in record.findings
    assert record.settings_as(LoraConfig) == LoraConfig()
    found = record.findings_as(ModelFindings)
    assert (found.head, found.stop_ids, found.date) == ("lm", (0,), "2026-12-25")


def test_a_record_comes_back_as_it_was_and_a_newer_format_is_refused(tmp_path):
    run = RunFolder(tmp_path)
    record = RunRecord(settings={"seed": 3}, command="x", steps=9, origin=Origin("a", 2, 8), findings={"own": [1]})
    run.write_record(record)
    assert run.read_record() == record
    run.config.write_text(run.config.read_text().replace("format: 1", "format: 99"))
    with pytest.raises(InputError, match="format 99, from a newer instep"):
        run.read_record()


def test_a_setting_says_itself_whether_it_defines_a_run():
    @dataclass(frozen=True, kw_only=True)
    class Config(LoopConfig):
        defining: int = 0
        cosmetic: int = field(default=0, metadata=FREE)
        local: int = field(default=0, metadata={**FREE, "inherited": False})

    assert free_settings(Config) - free_settings(LoopConfig) == {"cosmetic", "local"}
    assert free_settings(PpoConfig) - free_settings(LoopConfig) == {
        "merge",
        "merge_into",
        "reward_workers",
        "reward_timeout",
        "reward_retries",
        "accept_reward_edit",
        "log_kl",
        "accept_tool_edit",
        "tool_timeout",
        "tool_workers",
        "rollout_url",
        "rollout_folder",
        "rollout_merged",
        "rollout_concurrency",
        "rollout_wait",
        "rollout_tolerance",
    }
    assert settings_marked(PpoConfig, SHAPING) == [
        "lora_rank",
        "lora_alpha",
        "lora_targets",
        "quantize",
        "double_quant",
        "quantize_experts",
        "train_vision",
        "optimizer",
    ]


def test_a_file_with_aliases_or_endless_nesting_is_no_record(tmp_path):
    run = RunFolder(tmp_path)
    run.write_record(RunRecord(settings={"seed": 3}, command="x", steps=9))
    record = run.config.read_text()
    levels = [f"l{n + 1}: &l{n + 1} {{<<: [{', '.join([f'*l{n}'] * 9)}]}}\n" for n in range(9)]
    for more in ("a: &a [1]\nb: *a\n", "l0: &l0 {a: 1}\n" + "".join(levels), "a: " + "[" * 1000):
        run.config.write_text(record + more)
        assert run.read_record() is None
