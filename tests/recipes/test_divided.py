"""A resume, an export and a rollout's texts are divided among the ranks, and give what one process gives."""

import json
import sys
from contextlib import nullcontext
from unittest import mock

import pytest
import torch
import transformers
from safetensors.torch import load_file

from instep.engine.events import EngineEvent
from instep.engine.parallel.strategy import STRATEGIES
from instep.recipes.harness.export import export_run
from instep.rl.rewards.calling import Completion
from instep.rl.rewards.model import RewardModel
from instep.training.checkpoint.events import SaveEvent
from instep.workflows.export import export
from tests.byte_counts import MappedReads, counting_bytes
from tests.hearing import notices
from tests.recipes.export.kit import save_source
from tests.recipes.runs import attempt
from tests.recipes.strategies import runs_of
from tests.tiny import tiny_model, tiny_tokenizer, write_rows

pytestmark = pytest.mark.usefixtures("cpu_alone")


def settings_for(folder, model):
    data = write_rows(folder / "rows.jsonl", [{"prompt": prompt, "completion": "some words"} for prompt in "wxyz"])
    return {"model": str(model), "data": data, "out": folder / "run", "eval_share": 0, "lr": 0.01, "precision": "fp32"}


def counted_run(world, settings):
    """This rank's bytes from the start to the first step, and from the last checkpoint to the end."""
    marks, mapped = {}, MappedReads()

    def watched_export(*arguments):
        with mapped:
            return export_run(*arguments)

    with (
        counting_bytes() as totals,
        mock.patch("instep.recipes.harness.run.export_run", watched_export),
        mock.patch("instep.training.checkpoint.replicas._SAVED_TOGETHER", 0),
        # The watch on a mapped file samples a megabyte, which is more than these files hold.
        mock.patch.multiple("instep.model_source", _SAMPLES_PER_FILE=1, _SAMPLE_BYTES=256),
        world.hooks.listening(EngineEvent, lambda event: "resumed" in marks or marks.update(resumed=totals())),
        world.hooks.listening(SaveEvent, lambda event: event.phase == "save" and marks.update(saved=totals())),
    ):
        start, outcome, end = totals(), attempt(world, settings), totals()
    assert outcome.error is None and not any("One rank" in text for text in outcome.notices)
    assert mapped.nbytes
    resume, exporting = marks["resumed"] - start, end - marks["saved"]
    return {
        "read in a resume": resume["read"],
        "hashed in a resume": resume["hashed"],
        "read in an export": exporting["read"] + mapped.nbytes,
        "hashed in an export": exporting["hashed"],
    }


@pytest.mark.skipif(sys.platform != "linux", reason="the bytes are counted in /proc")
def test_no_rank_reads_or_hashes_more_than_one_and_a_half_times_its_share(ranks, tmp_path):
    config = transformers.LlamaConfig(
        vocab_size=260, hidden_size=192, intermediate_size=256, num_hidden_layers=8, num_attention_heads=4
    )
    tiny_model(config=config).bfloat16().save_pretrained(tmp_path / "model", max_shard_size="300kB")
    tiny_tokenizer().save_pretrained(tmp_path / "model")
    # Pruning hashes files, but only such small ones.
    settings = settings_for(tmp_path, tmp_path / "model") | {"keep_checkpoints": 9}
    for size, steps in ((4, 1), (1, 2)):  # a process reads its imports once
        ranks(size).run(counted_run, settings | {"steps": steps, "strategy": "shard"})
    (whole,) = ranks(1).run(counted_run, settings | {"steps": 3})
    checkpoint = sum(path.stat().st_size for path in (tmp_path / "run/checkpoints/step-000003").iterdir())
    assert checkpoint < whole["hashed in a resume"] < 2 * checkpoint < whole["read in a resume"] < 3 * checkpoint
    for steps, strategy in enumerate(reversed(STRATEGIES), 4):
        counts = ranks(4).run(counted_run, settings | {"steps": steps, "strategy": strategy})
        shares = {name: round(max(own[name] for own in counts) / (whole[name] / 4), 2) for name in whole}
        assert max(shares.values()) <= 1.5, (strategy, shares)
    assert len(list((tmp_path / "run/checkpoints/step-000006").glob("model.rank-*.weights.safetensors"))) == 4
    export(str(tmp_path / "run"), None, out=str(tmp_path / "alone"), model=None)
    for name in ("model.safetensors", "config.json"):
        assert (tmp_path / "run/model" / name).read_bytes() == (tmp_path / "alone" / name).read_bytes()


def exported_in_small_files(world, run, out):
    with mock.patch("instep.lm.hf.saving._FILE_BYTES", 10_000), notices() as said:
        export(str(run), None, out=str(out), model=None, world=world)
    return said


def contents(folder):
    tensors = {name: value for path in folder.glob("*.safetensors") for name, value in load_file(path).items()}
    gap = json.loads((folder / "export_gap.json").read_text())
    return tensors, {name: value for name, value in gap.items() if isinstance(value, float)}


@pytest.mark.parametrize(
    ("family", "changes"),
    [
        ("qwen2_moe", {}),
        ("gemma3", {"lora_rank": 2, "add_tokens": ("sun",)}),
        ("llama", {"lora_rank": 2, "quantize": "nf4"}),
    ],
    ids=["experts", "LoRA", "QLoRA"],
)
def test_three_ranks_export_and_measure_what_one_does(ranks, tmp_path, family, changes):
    settings = settings_for(tmp_path, save_source(tmp_path / "model", family, torch.bfloat16))
    assert ranks(1).run(attempt, settings | {"steps": 2} | changes)[0].error is None
    said = ranks(3).run(exported_in_small_files, tmp_path / "run", tmp_path / "divided")[0]
    assert not any("One rank" in text for text in said)
    (tensors, gap), (expected, expected_gap) = contents(tmp_path / "divided"), contents(tmp_path / "run/model")
    torch.testing.assert_close(tensors, expected, rtol=0, atol=0)
    assert gap == pytest.approx(expected_gap, rel=0.01) and gap["training"] > 0.01
    index = json.loads((tmp_path / "divided/model.safetensors.index.json").read_text())
    assert index["weight_map"].keys() == tensors.keys() and len(set(index["weight_map"].values())) >= 3


@pytest.mark.parametrize(
    ("target", "words"),
    [
        ("instep.lm.hf.saving.save_file", "Could not write the model to .*: No space left"),
        ("instep.lm.hf.saving.rounded", "is not the model that was trained"),
        ("instep.recipes.export.relay.source_of", None),
    ],
)
def test_a_fault_on_one_rank_leaves_no_export_or_a_measured_one(ranks, tiny, tmp_path, target, words):
    def fail(*arguments):
        if target.endswith("rounded"):
            return 2 * arguments[0]
        raise OSError(28, "No space left on device")

    def run(world):
        fault = mock.patch(target, fail) if world.rank == 1 else nullcontext()
        with mock.patch("instep.lm.hf.saving._FILE_BYTES", 10_000), fault:
            return attempt(world, settings)

    settings = settings_for(tmp_path, tiny) | {"steps": 1}
    outcomes = ranks(2).run(run)
    if words is None:
        assert outcomes[1].finished.gaps["model"].gap < 1e-5
        assert any("One rank measured the export" in text and "No space" in text for text in outcomes[0].notices)
        return
    for outcome in outcomes:
        with pytest.raises(Exception, match=words):
            raise outcome.error
    assert not list((tmp_path / "run").glob("*model*"))


def test_each_rank_decodes_and_tokenizes_only_its_own_replies(ranks, tmp_path):
    def run(world, settings):
        with (
            mock.patch.object(Completion, "decode", wraps=Completion.decode) as decode,
            mock.patch.object(RewardModel, "_rendered", autospec=True, side_effect=RewardModel._rendered) as render,
        ):
            assert attempt(world, settings, command="grpo").error is None
        return decode.call_count, render.call_count

    changes = {"out": tmp_path / "run", "steps": 1, "batch_size": 8, "eval_data": (), "eval_share": 0}
    assert ranks(2).run(run, runs_of("grpo", tmp_path, ranks).settings | changes) == [(4, 4)] * 2
