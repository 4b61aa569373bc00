import io
import json
import os
import shutil
from contextlib import redirect_stdout

import numpy as np
import pytest

from instep import InputError
from instep.cli.main import run
from instep.data.selection import divide
from instep.engine.events import EngineEvent
from instep.engine.report import WorkDroppedError
from instep.errors import InstepError, StoppedError
from instep.model_source import find_model
from instep.training.run.lock import locked
from instep.workflows.pipeline.config import PipelineConfig
from tests.data.schema.kit import read
from tests.planting import Planted
from tests.recipes.runs import contents
from tests.rl.kit import REWARDS, prompts, save_policy
from tests.tiny import conversations, read_metrics, write_rows


def command(world, argv, stop_in=None):
    """What it printed, or its error. `stop_in` is a run that is stopped before its second step."""

    def stop(event):
        if stop_in and event.phase == "forward" and event.step == 2 and (stop_in / "metrics.jsonl").exists():
            raise WorkDroppedError

    from instep.config import parser
    from instep.workflows.pipeline.run import pipeline

    with redirect_stdout(io.StringIO()) as output, world.hooks.listening(EngineEvent, stop):
        try:
            if world.size > 1 or stop_in:  # the command would make a world of its own, with other hooks
                return pipeline(parser.parse(PipelineConfig, list(map(str, argv)), command="pipeline"), world)
            assert run(["pipeline", *map(str, argv)]) == 0
        except InstepError as error:
            return error
    return output.getvalue()


def rows_of(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


def pairs(count):
    return [{"prompt": f"question {n // 2}", "chosen": f"yes {n}", "rejected": "no", "id": n} for n in range(count)]


@pytest.fixture
def flags(tmp_path):
    data = write_rows(tmp_path / "pairs.jsonl", pairs(44))
    small = ["--steps", 2, "--batch-size", 4, "--max-new-tokens", 6, "--precision", "fp32", "--eval-share", 0.1]
    return ["--model", save_policy(tmp_path / "base"), "--data", data, *small]


def test_one_file_through_all_stages_stopped_and_continued(ranks, flags, tmp_path):
    out, calm = tmp_path / "out", tmp_path / "calm"
    assert isinstance(ranks(1).run(command, [*flags, "--out", out], out / "reward")[0], StoppedError)
    assert len(read_metrics(out / "reward")) == 1 and not (out / "ppo").exists()
    first_stage = contents(out / "sft")
    printed = ranks(1).run(command, [*flags, "--out", out])[0]
    assert "resuming        after step 1" in printed and "win rate" in printed and contents(out / "sft") == first_stage

    shares = {name: rows_of(out / "data" / f"{name}.jsonl") for name in ("sft", "reward", "ppo", "held-out")}
    asked = {name: {row["prompt"] for row in rows} for name, rows in shares.items()}
    assert [len(each) for each in asked.values()] == [4, 8, 8, 2] and len(set.union(*asked.values())) == 22
    assert sorted((row for rows in shares.values() for row in rows), key=lambda row: row["id"]) == pairs(44)
    replies = rows_of(out / "comparison.jsonl")
    assert [line["model"] for line in replies] == ["base", "sft", "ppo"] * 2
    assert {line["prompt"] for line in replies} == asked["held-out"] and None not in [r["reward"] for r in replies]
    assert find_model(str(out)).location == str(out / "model") and (out / "model").resolve() == out / "ppo/model"

    before = contents(out)
    (tmp_path / "mine.py").touch()
    again = ranks(1).run(command, [*flags, "--out", out])[0]
    assert contents(out) == before and again.partition("== compare")[2] == printed.partition("== compare")[2]
    for words, more in {
        "--seed has changed": ["--seed", 1],
        "would train the sft stage further": ["--steps", 3],
        "--gamma was 1.0 and is now 0.5. To train this stage": ["--ppo", "gamma=0.5"],
        "is not in its file": ["--start-over", "--ppo", f"reward={tmp_path / 'mine.py'}:missing"],
        "lies in the pipeline's own folder": ["--start-over", "--model", out / "sft"],
    }.items():
        assert words in str(ranks(1).run(command, [*flags, "--out", out, *more])[0])
        assert contents(out / "sft") == first_stage and (out / "ppo/model").exists()
    ranks(1).run(command, [*flags, "--out", out, "--redo", "ppo", "--ppo", "ratio-clip=0.5"])
    assert contents(out / "sft") == first_stage and "ratio_clip: 0.5" in (out / "ppo/config.yaml").read_text()

    ranks(2).run(command, [*flags, "--out", calm])
    for key in ("reward", "loss", "kl"):
        found, expected = ([line[key] for line in read_metrics(folder / "ppo")] for folder in (out, calm))
        assert found == pytest.approx(expected, rel=1e-3, abs=1e-4)
    assert [line["reply"] for line in rows_of(calm / "comparison.jsonl")] == [line["reply"] for line in replies]


def test_kto_is_a_last_stage_on_single_replies(ranks, tiny, tmp_path):
    rows = [row | {"label": number % 2 == 0} for number, row in enumerate(conversations(24))]
    argv = ["--model", tiny, "--data", write_rows(tmp_path / "rows.jsonl", rows), "--out", tmp_path / "out"]
    argv += ["--steps", 1, "--algorithm", "kto", "--split", 1, 0, 1, "--max-new-tokens", 2, "--precision", "fp32"]
    assert isinstance(ranks(1).run(command, [*argv, "--device", "cpu"])[0], str)
    assert {line["model"] for line in rows_of(tmp_path / "out/comparison.jsonl")} == {"base", "sft", "kto"}


def test_dpo_on_the_simulated_device_and_starting_over(ranks, flags, tmp_path):
    argv = [*flags, "--out", tmp_path / "out", "--steps", 1, "--algorithm", "dpo", "--device", "sim"]
    assert "Finished" in ranks(1, "sim").run(command, [*argv, "--split", 0, 0, 1])[0]
    assert [line["model"] for line in rows_of(tmp_path / "out/comparison.jsonl")] == ["base", "dpo"] * 2
    assert "win rate" in ranks(1, "sim").run(command, [*argv, "--start-over"])[0]
    assert [line["model"] for line in rows_of(tmp_path / "out/comparison.jsonl")] == ["base", "sft", "dpo"] * 2


def test_a_yaml_file_with_data_for_each_stage_and_grpo_with_a_function(ranks, tmp_path):
    (tmp_path / "rewards.py").write_text(REWARDS)
    (tmp_path / "all.yaml").write_text(f"""
model: {save_policy(tmp_path / "base")}
out: {tmp_path / "out"}
precision: fp32
steps: 1
lora_rank: 2
sft:
  data: {write_rows(tmp_path / "chats.jsonl", conversations(6))}
  lr: 1e-3
  epochs: 1
grpo:
  data: {write_rows(tmp_path / "prompts.jsonl", prompts(20))}
  reward: [{tmp_path / "rewards.py"}:spread, exact]
  max-new-tokens: 4
""")
    assert "win rate" in ranks(1).run(command, ["--config", tmp_path / "all.yaml", "--grpo", "group-size=4"])[0]
    assert not (tmp_path / "out/reward").exists() and read_metrics(tmp_path / "out/sft")[0]["lr"] == 1e-3
    assert read_metrics(tmp_path / "out/grpo")[0]["epoch"] == pytest.approx(8 / 18, abs=1e-5)
    assert rows_of(tmp_path / "out/comparison.jsonl")[0]["reward_parts"].keys() == {"spread", "exact"}


def test_what_is_wrong_with_a_later_stage_is_refused_before_the_first_trains(ranks, flags, tmp_path):
    broken = write_rows(tmp_path / "broken.jsonl", [*pairs(8), {"prompt": "Q", "chosen": "A"}])
    (tmp_path / "taken/notes").mkdir(parents=True)
    few = write_rows(tmp_path / "few.jsonl", pairs(4))
    for words, more in {
        'broken.jsonl, line 9: has "chosen" but no "rejected"': ["--data", broken],
        "Before the reward stage could run": ["--reward", f"data={write_rows(tmp_path / 'c.jsonl', conversations(3))}"],
        "Can't read the reward function's file": ["--ppo", "reward=missing.py:f"],
        "In the grpo stage: --batch-size is 4": ["--algorithm", "grpo"],
        "ppo has settings, but the last stage is dpo": ["--algorithm", "dpo", "--ppo", "gamma=0.5"],
        "The reward stage has no data": ["--split", 1, 0, 1],
        "the sft stage's adapter, of rank 2": ["--lora-rank", 2, "--ppo", "lora-rank=4"],
        "can't have its own out": ["--sft", "out=elsewhere"],
        "is not a pipeline's folder": ["--out", tmp_path / "taken"],
    }.items():
        error = ranks(1).run(command, [*flags, "--out", tmp_path / "out", *more])[0]
        assert isinstance(error, InputError) and words in str(error) and not (tmp_path / "out/sft").exists()
    error = ranks(1).run(command, ["--model", tmp_path / "base", "--data", few, "--out", tmp_path / "out"])[0]
    assert "can't be divided among 3 stages" in str(error)


def test_a_record_of_the_users_or_a_copied_one_makes_no_folder_a_pipelines(ranks, flags, tmp_path):
    out = tmp_path / "project"
    (out / "data").mkdir(parents=True)
    write_rows(out / "data/sft.jsonl", pairs(3))
    for record in ({"jobs": ["lint"]}, [], {"division": {"--seed": 0}, "rows": {"sft": 5}}):
        (out / "pipeline.json").write_text(json.dumps(record))
        before = contents(out)
        assert "is not a pipeline's folder" in str(ranks(1).run(command, [*flags, "--out", out, "--start-over"])[0])
        assert contents(out) == before


def test_only_its_own_files_go_and_a_refused_command_changes_nothing(ranks, flags, tmp_path):
    out = tmp_path / "out"
    argv = [*flags, "--out", out, "--steps", 1, "--algorithm", "dpo", "--split", 1, 0, 1]
    other = write_rows(tmp_path / "other.jsonl", pairs(30))

    def attempt(*more):
        return ranks(1).run(command, [*argv, *more])[0]

    def refused(words, *more):
        before = contents(out)
        error = attempt(*more)
        assert isinstance(error, InputError) and words in str(error) and contents(out) == before

    assert "Finished" in attempt()
    for busy in (out, out / "dpo"):
        with locked(busy):
            refused("Another job is using", "--start-over", "--data", other)
    refused("--keep-best takes", "--start-over", "--data", other, "--sft", "keep-best=nothing")
    refused("--keep-best takes", "--start-over", "--dpo", "keep-best=nothing")
    refused("nowhere", "--start-over", "--dpo", "lora-rank=2", "lora-targets=nowhere")
    cut = shutil.copytree(tmp_path / "base", tmp_path / "cut")
    os.truncate(cut / "model.safetensors", 5000)
    refused("Can't load the model", "--start-over", "--model", cut)
    refused("Can't load the model", "--start-over", "--dpo", f"model={cut}")
    refused("--lr was", "--redo", "dpo", "--sft", "lr=0.5")
    refused("which the pipeline would replace", "--redo", "sft", "--sft", f"data={out / 'data/sft.jsonl'}")

    share, weights = (out / "data/dpo.jsonl").read_bytes(), (out / "sft/model/model.safetensors").read_bytes()
    (out / "data/dpo.jsonl").write_bytes(share[:50])
    (out / "sft/model/model.safetensors").write_bytes(weights[:50])
    (out / "pipeline.json").write_text("[]")
    assert "Finished" in attempt()
    assert (out / "data/dpo.jsonl").read_bytes() == share
    assert (out / "sft/model/model.safetensors").read_bytes() == weights

    mine = shutil.copyfile(out / "data/sft.jsonl", out / "data/mine.jsonl")
    planted = Planted(out, seed=0)
    planted.beside_everything()
    planted.over("comparison.jsonl", "comparison.json", "data/held-out.jsonl", "dpo/model/README.md")
    for more in (["--redo", "sft", "--sft", f"data={mine}"], ["--start-over", "--data", other]):
        assert "Finished" in attempt(*more)
        assert not planted.lost() and mine.exists()


def test_shares_depend_on_the_prompts_and_the_seed_alone():
    hashes = np.arange(1000) // 2 * 7919
    shares = divide(hashes, [2, 4, 4], seed=0)
    assert np.bincount(shares).tolist() == [200, 400, 400] and (shares[::2] == shares[1::2]).all()
    assert (divide(hashes[::-1], [2, 4, 4], seed=0) == shares[::-1]).all()
    assert (divide(hashes, [2, 4, 4], seed=1) != shares).any()
    assert sorted(divide(np.arange(3), [1, 100, 1], seed=0)) == [0, 1, 2]


def test_labels_reach_every_stage_through_the_splits(ranks, flags, tmp_path):
    """Half of the winners are in the second column, and a sixth of the rows are ties."""
    sides = [("yes", "no", "model_a"), ("no", "yes", "model_b")] * 2 + [("no", "yes", "b"), ("no", "nay", "tie")]
    rows = [dict(zip(("response_a", "response_b", "winner"), side, strict=True)) for side in sides * 6]
    data = write_rows(tmp_path / "arena.jsonl", [{"prompt": f"question {n}"} | row for n, row in enumerate(rows)])
    flags[flags.index("--data") + 1] = data
    argv = [*flags, "--out", tmp_path / "out", "--steps", 1, "--algorithm", "dpo", "--split", 1, 0, 1]
    assert "Finished" in ranks(1).run(command, argv)[0]
    shares = [row for path in (tmp_path / "out/data").iterdir() for row in rows_of(path)]
    assert len(shares) == 30 and {read(row).main.messages[-1]["content"] for row in shares} == {"yes"}
