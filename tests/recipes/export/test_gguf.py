"""GGUF exports, read back with the gguf package and transformers. `make servers` tries them in llama.cpp and Ollama."""

import json
import re

import gguf
import pytest
import torch
import transformers
from peft import PeftConfig
from transformers.modeling_gguf_pytorch_utils import load_gguf_checkpoint

import instep
from instep.cli.main import run
from instep.recipes.export.gguf import tensor_file
from tests.recipes.export.gguf_kit import TEXTS, save_family, write_gguf
from tests.recipes.export.kit import save_source
from tests.recipes.runs import attempt, contents
from tests.tiny import conversations, write_rows

ODD = 'Say """ and {{ .Prompt }} or {% if %}\\n\nPARAMETER stop "é"'


def fields_of(path):
    return {name: field.contents() for name, field in gguf.GGUFReader(path).fields.items()}


def train(folder, model, **settings):
    data = write_rows(folder / "rows.jsonl", conversations(4))
    with instep.start("cpu") as world:
        outcome = attempt(world, {"model": str(model), "data": data, "out": folder / "run", "steps": 2} | settings)
    assert outcome.error is None
    return str(folder / "run")


@pytest.fixture(scope="module")
def tuned(tmp_path_factory):
    """A LoRA run with ChatML, on a base that lacks its tokens."""
    folder = tmp_path_factory.mktemp("tuned")
    base = save_source(folder / "base", "wide llama")
    definition = json.loads((path := folder / "base/tokenizer.json").read_text().replace("<|spare2|>", "ed"))
    definition["model"]["merges"] = [["e", "d"]]  # llama.cpp needs one
    path.write_text(json.dumps(definition | {"added_tokens": definition["added_tokens"][:3]}))
    return train(folder, base, chat_template="chatml", lora_rank=4, lr=0.02, system_prompt=ODD)


@pytest.mark.parametrize("family", ["llama2", "qwen3", "gemma2"])
def test_transformers_reads_the_same_weights(tmp_path, family):
    model, _ = save_family(tmp_path, family)
    read = load_gguf_checkpoint(str(write_gguf(tmp_path)), True, model)
    assert read["tensors"].keys() == dict(model.named_parameters()).keys()
    torch.testing.assert_close(read["tensors"], dict(model.named_parameters()), atol=1e-3, rtol=1e-3, check_dtype=False)


@pytest.mark.parametrize(
    ("family", "expected"),
    [
        ("llama3", {"pre": "llama-bpe", "add_bos_token": True, "eos_token_id": 4, "eot_token_id": 2}),
        ("smollm", {"pre": "smollm", "add_bos_token": False}),
        ("mistral3", {"pre": "tekken", "eos_token_id": 2}),
        ("qwen2", {"pre": "qwen2", "rope.scaling.type": "yarn", "rope.scaling.original_context_length": 64}),
        ("llama2", {"model": "llama", "add_space_prefix": True}),
        ("mistral", {"add_space_prefix": False, "context_length": 256, "attention.key_length": 64}),
        ("gemma3", {"eos_token_id": 6, "rope.freq_base_swa": 100.0, "attention.sliding_window": 6}),
    ],
)
def test_the_settings_are_those_that_gave_the_same_model_in_llama_cpp(tmp_path, family, expected):
    save_family(tmp_path, family)
    fields = fields_of(write_gguf(tmp_path))
    short = {re.sub(r"tokenizer\.ggml\.|^\w+\.", "", name, count=1): value for name, value in fields.items()}
    assert short.items() >= expected.items() and len(short["tokens"]) == 704


def other_pattern(definition):
    definition["pre_tokenizer"]["pretokenizers"][0]["pattern"]["Regex"] += "|x"


@pytest.mark.parametrize(
    ("family", "changes", "words"),
    [
        ("llama3", {"edit": other_pattern}, "its pre-tokenizer"),
        ("llama3", {"edit": lambda known: known.update(normalizer={"type": "Lowercase"})}, "normalizer"),
        ("llama3", {"edit": lambda known: known["added_tokens"][4].update(rstrip=True)}, "its added tokens"),
        ("gemma", {"edit": lambda known: known["model"]["merges"].pop()}, "not SentencePiece's"),
        ("gemma2", {"query_pre_attn_scalar": 7}, "query_pre_attn_scalar"),
        ("qwen3", {"layer_types": ["sliding_attention"] * 2, "sliding_window": 4}, "layer_types"),
        ("smollm", {"hidden_act": "relu"}, "activation"),
    ],
)
def test_what_llama_cpp_would_get_wrong_is_refused(tmp_path, family, changes, words):
    save_family(tmp_path, family, **changes)
    with pytest.raises(instep.InputError, match=f"{words}.*--converter"):
        write_gguf(tmp_path)


@pytest.mark.parametrize("kind", ["f16", "q8_0"])
def test_a_run_is_written_measured_and_prompted_as_in_training(tuned, tmp_path, capsys, kind):
    assert run(["export", tuned, "--format", "gguf", "--gguf-type", kind, "--out", str(tmp_path / "m.gguf")]) == 0
    assert sorted(path.name for path in tmp_path.iterdir()) == ["m.Modelfile", "m.gguf"]
    figures = re.search(rf"by (\S+) in log.*by (\S+), and rounding to {kind} by about (\S+)\.", capsys.readouterr().out)
    gap, training, rounding = map(float, figures.groups())
    assert rounding / 3 < gap < 3 * rounding < training

    fields, tensors = fields_of(tmp_path / "m.gguf"), gguf.GGUFReader(tmp_path / "m.gguf").tensors
    assert {tensor.tensor_type.name for tensor in tensors} == {"F32", kind.upper()}
    assert fields["tokenizer.ggml.tokens"][fields["tokenizer.ggml.eos_token_id"]] == "<|im_end|>"
    tokenizer, turn = (
        transformers.AutoTokenizer.from_pretrained(f"{tuned}/model"),
        {"role": "user", "content": TEXTS[0]},
    )
    expected = tokenizer.apply_chat_template([{"role": "system", "content": ODD}, turn], tokenize=False)
    assert (
        tokenizer.apply_chat_template([turn], chat_template=fields["tokenizer.chat_template"], tokenize=False)
        == expected
    )
    first, template, last = (tmp_path / "m.Modelfile").read_text().split('"""')
    assert first == 'FROM "./m.gguf"\nTEMPLATE ' and r"Say \x22\x22\x22 and {{ .Prompt }}" in template
    assert re.findall('stop "(.*)"', last) == ["<|im_end|>", "<|end|>"]


def test_chatml_trains_the_rows_of_its_new_tokens_and_the_card_says_that_vllm_refuses_them(tuned):
    assert all(
        rows[-2:] == [260, 261]
        for rows in PeftConfig.from_pretrained(f"{tuned}/adapter").trainable_token_indices.values()
    )
    with open(f"{tuned}/adapter/README.md") as card:
        assert "vLLM would refuse this adapter, since it has trained rows" in card.read()


def test_a_file_with_wrong_weights_is_not_written(tuned, tmp_path, monkeypatch):
    monkeypatch.setattr(tensor_file, "rounded", lambda tensor, dtype, name: tensor.roll(1, 0).to(dtype))
    with pytest.raises(instep.InstepError, match="GGUF file is not the model that was trained"):
        run(["export", tuned, "--format", "gguf", "--out", str(tmp_path / "m.gguf")])
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        ("--format gguf", "needs a file"),
        ("--out m.gguf", "Add --format gguf"),
        ("--gguf-type q8_0", "needs --format gguf"),
        ("--format gguf --out m.gguf --no-merge", "Leave --no-merge out"),
        ("--format gguf --out mine.gguf", "mine.Modelfile is already there"),
        ('--format gguf --out a"b.gguf', "plainer name"),
        ("--format gguf --out m.gguf --converter none.py", "does not run"),
    ],
)
def test_a_refused_command_changes_nothing(tuned, tmp_path, monkeypatch, flags, words):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "mine.Modelfile").write_text("mine")
    before = contents(tmp_path)
    with pytest.raises(instep.InputError, match=words):
        run(["export", tuned, *flags.split()])
    assert contents(tmp_path) == before


def test_another_family_is_refused_or_given_to_the_converter(tmp_path, caplog):
    command = ["export", train(tmp_path, save_source(tmp_path / "base", "gpt2")), "--format", "gguf"]
    command += ["--out", str(tmp_path / "m.gguf")]
    with pytest.raises(instep.InputError, match="its type, gpt2"):
        run(command)
    (stand_in := tmp_path / "convert.py").write_text(
        "import os, sys\nprint('  - GPT2LMHeadModel')\n"
        "if sys.argv[2:]: open(sys.argv[3], 'w').write(str([*os.listdir(sys.argv[1]), *sys.argv[4:]]))"
    )
    assert run([*command, "--converter", str(stand_in)]) == 0 and "not measured" in caplog.text
    assert re.search("model.safetensors.*'--outtype', 'f16'", (tmp_path / "m.gguf").read_text())
