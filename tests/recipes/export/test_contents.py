"""An export keeps all that its source held, and what would fail in it fails before the first step."""

import json
import shutil
from pathlib import Path

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

import instep
from instep.lm.hf import saving
from tests.recipes.export.kit import change_json, save_source
from tests.recipes.runs import Runs, attempt
from tests.tiny import VOCABULARY, conversations, pairs


def tensors_in(folder):
    return {name: value for path in Path(folder).glob("*.safetensors") for name, value in load_file(path).items()}


def add_tensors(folder, added, rename=str):
    own = {rename(name): value.clone() for name, value in tensors_in(folder).items()}
    save_file(own | added, Path(folder) / "model.safetensors", {"format": "pt"})


@pytest.mark.parametrize(
    ("family", "command", "names"),
    [
        ("qwen3_5", "sft", ["mtp.fc.weight", "mtp.layers.0.mlp.up_proj.weight"]),
        ("glm4_moe", "sft", ["model.layers.2.eh_proj.weight", "model.layers.2.mlp.experts.0.up_proj.weight"]),
        ("qwen3", "reward", ["model.layers.2.eh_proj.weight"]),
    ],
)
def test_tensors_that_transformers_does_not_load_are_copied(tmp_path, ranks, family, command, names):
    runs = Runs(tmp_path, ranks, command, pairs if command == "reward" else conversations)
    source, added = save_source(tmp_path / "source", family), {name: torch.randn(16, 64).half() for name in names}
    add_tensors(source, added)
    runs.finish("run", model=source, steps=1, lora_rank=4 * (family == "glm4_moe"))
    before, after = tensors_in(source), tensors_in(tmp_path / "run/model")
    assert before.keys() ^ after.keys() == ({"lm_head.weight", "score.weight"} if command == "reward" else set())
    torch.testing.assert_close({name: after[name] for name in added}, added, rtol=0, atol=0)
    assert json.loads((tmp_path / "run/model" / saving.WEIGHTS_INDEX).read_text())["weight_map"].keys() == after.keys()


def test_a_copied_embedding_grows_and_a_renamed_weight_leaves_no_stale_copy(runs):
    source, embedding = save_source(runs.folder / "source", "gpt2"), torch.randn(VOCABULARY, 32)
    names = tensors_in(source).keys()
    add_tensors(source, {"h.2.embed_tokens.weight": embedding}, lambda name: name.removeprefix("transformer."))
    runs.finish("run", model=source, steps=1, add_tokens=("sun",))
    after = tensors_in(runs.folder / "run/model")
    grown = after.pop("h.2.embed_tokens.weight")
    assert after.keys() == names
    assert len(grown) == VOCABULARY + 1 and torch.equal(grown[:-1], embedding)


@pytest.mark.parametrize(
    "settings",
    [
        {"min_p": 0.05, "temperature": 0.6, "top_p": 0.95, "top_k": 20},
        {"length_penalty": 2.0, "pad_token_id": -1, "output_scores": True, "max_length": 20, "our_own": {"a": 1}},
    ],
)
def test_the_generation_config_keeps_values_that_transformers_would_not_save(runs, settings):
    change_json(runs.folder / "tiny/generation_config.json", **settings, eos_token_id=2)
    runs.finish("run", steps=1, lora_rank=4)
    for part in ("model", "adapter"):
        written = json.loads((runs.folder / "run" / part / "generation_config.json").read_text())
        assert written.items() >= settings.items() and "do_sample" not in written
        assert written["eos_token_id"] == [0, 2]


def test_generation_settings_of_an_old_config_reach_the_export(runs):
    (runs.folder / "tiny/generation_config.json").unlink()
    change_json(runs.folder / "tiny/config.json", temperature=0.7)
    runs.finish("run", steps=1)
    assert transformers.GenerationConfig.from_pretrained(runs.folder / "run/model").temperature == 0.7


def fail(*arguments, **options):
    raise NotImplementedError("no way back")


def without_template(save):
    return lambda self, folder, **_: (save(self, folder), Path(folder, "chat_template.jinja").unlink())


@pytest.mark.parametrize(
    ("target", "stand_in", "words"),
    [
        ("transformers.LlamaConfig.save_pretrained", fail, "NotImplementedError: no way back"),
        ("instep.lm.hf.tensor_names.revert_weight_conversion", lambda model, tensors: {"odd": 0}, "under a name"),
        ("peft.tuners.lora.Linear.merge", fail, "Can't merge"),
        (
            "transformers.PreTrainedTokenizerBase.save_pretrained",
            without_template(transformers.PreTrainedTokenizerBase.save_pretrained),
            "its chat template renders",
        ),
        ("shutil.disk_usage", lambda path: shutil._ntuple_diskusage(0, 0, 150_000), "export needs 110 kB"),
    ],
)
def test_what_would_fail_in_the_export_is_refused_before_the_first_step(runs, monkeypatch, target, stand_in, words):
    monkeypatch.setattr(target, stand_in)
    with instep.start("cpu") as world:
        error = attempt(world, runs.settings | {"out": runs.folder / "run", "lora_rank": 4}).error
    assert isinstance(error, instep.InputError) and words in str(error)
    assert not (runs.folder / "run").exists()
