"""Adapters in instep's models against the same ones in peft's."""

import json
import re
import shutil
from dataclasses import replace
from functools import partial
from pathlib import Path

import huggingface_hub
import peft
import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

from instep.data.chat.tokenizer import open_tokenizer
from instep.errors import InputError
from instep.lm.building import Lora, ModelSpec, build_model, build_skeleton
from instep.lm.fingerprint import fingerprint
from instep.lm.forward.logprobs import FastPaths
from instep.lm.hf import saving
from instep.lm.hf.stochastic_rounding import rounded
from instep.lm.lora.saving import write_adapter
from instep.model_source import find_model
from tests.adapters import assert_same_model, base_model, loaded_by_peft, logits, save_adapter
from tests.agreement import assert_same_step, gradient_error
from tests.hearing import notices
from tests.lm.steps import plain_steps, tuned_steps
from tests.tiny import ARCHITECTURES, VOCABULARY, save_tiny_model, tiny_model

LORA = Lora(4, 6)
FAST = FastPaths(packing=True, sharing=True, chunked_head=True)


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    folder = tmp_path_factory.mktemp("bases")

    def saved(architecture, dtype=torch.float32):
        path = folder / f"{architecture}-{dtype}"
        return str(path) if path.exists() else save_tiny_model(path, architecture, dtype=dtype)

    return saved


def built(name, dtype=torch.float32, **settings):
    return build_model(ModelSpec(find_model(str(name)), **settings), dtype)


def by_our_names(steps):
    def ours(name):
        name = name.removeprefix("base_model.model.")
        return name.replace("token_adapter.trainable_tokens_delta.default", "row_changes")

    return [(loss, {ours(name): grad for name, grad in grads.items()}) for loss, grads in steps]


# Trainable tokens that the batches have as inputs and as targets.
TOKENS = list(range(4, VOCABULARY, 9))
TEXT_ONLY = r".*language_model.*_proj"
SAME_STEP = {
    "llama": ({"trainable_token_indices": TOKENS}, [(1, "cpu", 400), (2, "cpu", 30), (3, "cpu", 30), (1, "sim", 128)]),
    "qwen3": ({"trainable_token_indices": {"embed_tokens": TOKENS, "lm_head": TOKENS}}, [(2, "cpu", 60)]),
    "gpt2": ({"trainable_token_indices": TOKENS}, [(1, "cpu", 60)]),
    "qwen2_moe": ({}, [(2, "cpu", 60)]),
    "gemma3": ({"trainable_token_indices": TOKENS, "target_modules": TEXT_ONLY}, [(1, "cpu", 60)]),
}


@pytest.mark.parametrize("architecture", SAME_STEP)
def test_a_step_with_adapters_and_trained_rows_is_pefts(ranks, base, tmp_path, architecture):
    config, layouts = SAME_STEP[architecture]
    adapter = save_adapter(tmp_path, base(architecture), config)
    reference = partial(loaded_by_peft, adapter, base(architecture))
    expected = by_our_names(plain_steps(reference))
    for size, device, tokens in layouts:
        for steps, fast_paths, _ in ranks(size, device).run(
            tuned_steps, lambda: built(adapter, "auto", lora=LORA), tokens
        ):
            assert fast_paths == FAST
            for found, wanted in zip(steps, expected, strict=True):
                assert_same_step(found, wanted)
    rows = [name for name in expected[0][1] if name.endswith("row_changes")]
    assert len(rows) == {"qwen3": 2, "qwen2_moe": 0}.get(architecture, 1)
    assert gradient_error(steps[0][1], by_our_names(plain_steps(reference, shift=1))[0][1]) > 0.1


GROWN = {"vocabulary": VOCABULARY + 3}
FROM_ELSEWHERE = {
    "patterns and biases": ("gpt2", {"rank_pattern": {"c_fc": 2}, "bias": "all", "lora_dropout": 0.5}, {}),
    "DoRA": ("llama", {"use_dora": True, "use_rslora": True}, {}),
    "IA3": ("llama", peft.IA3Config(target_modules=["k_proj", "down_proj"], feedforward_modules=["down_proj"]), {}),
    "copies of tied layers": ("llama", {"modules_to_save": ["embed_tokens", "lm_head"]}, GROWN),
    "tied copies": ("llama", {"modules_to_save": ["embed_tokens"], "ensure_weight_tying": True}, {}),
    "on tied layers": ("llama", {"target_modules": ["embed_tokens", "lm_head", "v_proj"]}, {}),
    "frozen new rows": ("qwen3", {}, GROWN),
    "fewer rows": ("llama", {}, {"vocabulary": VOCABULARY - 4}),
    "trained new rows": ("llama", {"trainable_token_indices": [VOCABULARY + 2, 1]}, GROWN),
    "experts": ("qwen2_moe", {}, {}),
    "reward model": ("llama", {"task_type": "SEQ_CLS"}, {"scorer": True}),
}


@pytest.mark.parametrize("kind", FROM_ELSEWHERE)
def test_an_adapter_from_elsewhere_is_merged_continued_and_written_again(base, tmp_path, kind):
    architecture, config, settings = FROM_ELSEWHERE[kind]
    original, head = base(architecture), "score" if "scorer" in settings else "lm"
    adapter = save_adapter(tmp_path / "theirs", original, config, **settings)
    expected = loaded_by_peft(adapter, original, **settings)
    merged, continued = built(adapter, head=head), built(adapter, head=head, lora=LORA)
    assert not torch.allclose(logits(expected), logits(base_model(original, **settings)), atol=0.01)
    assert_same_model(merged, expected)
    assert_same_model(continued, expected)
    assert all(parameter.requires_grad for parameter in merged.parameters())
    assert trained_names(build_skeleton(ModelSpec(find_model(adapter), head, lora=LORA))) == trained_names(continued)

    (tmp_path / "ours").mkdir()
    write_adapter(tmp_path / "ours", continued, find_model(adapter))
    assert_same_model(loaded_by_peft(tmp_path / "ours", original, **settings), expected)
    assert_same_model(built(tmp_path / "ours", head=head), expected)
    saving.save_model(tmp_path / "merged", merged, merged.named_parameters(), find_model(original))
    assert_same_model(base_model(tmp_path / "merged", scorer=head == "score"), expected)


@pytest.mark.parametrize(
    ("architecture", "config"),
    [
        ("llama", {"modules_to_save": ["embed_tokens", "lm_head"]}),
        ("llama", {"modules_to_save": ["embed_tokens"], "ensure_weight_tying": True}),
        ("llama", {"target_modules": ["embed_tokens", "lm_head", "v_proj"]}),
        ("llama", {"trainable_token_indices": [VOCABULARY + 2, 1]}),
        ("qwen3", {"target_modules": ["embed_tokens", "lm_head"], "use_dora": True}),
        ("qwen3", {"target_modules": ["embed_tokens"], "modules_to_save": ["lm_head"]}),
        ("qwen3", {}),
    ],
)
def test_tokens_are_added_to_an_adapter_that_grew_the_vocabulary(base, tmp_path, architecture, config):
    original, size = base(architecture), VOCABULARY + 3
    adapter = save_adapter(tmp_path / "theirs", original, config, vocabulary=size)
    model, ids = built(adapter, lora=LORA, vocabulary=size + 2), torch.tensor([[1, size - 1, 70, VOCABULARY, 9]])
    expected = loaded_by_peft(adapter, original, vocabulary=size)(input_ids=ids).logits
    # DoRA divides each column of the embedding by its norm, to which the new rows add a little.
    torch.testing.assert_close(
        model(ids).logits[..., :size], expected, rtol=1e-4, atol=2e-4 if "use_dora" in config else 2e-5
    )

    before = logits(model)
    model(ids + 2).logits.log_softmax(2)[..., -1].sum().backward()
    torch.optim.SGD(model.parameters(), 0.01).step()
    assert (logits(model) - before)[..., -1].abs().max() > 0.01
    write_adapter(tmp_path, model, find_model(adapter))
    assert_same_model(loaded_by_peft(tmp_path, original, vocabulary=size + 2), model)
    assert_same_model(built(tmp_path, seed=3), model)


@pytest.mark.parametrize("method", ["pissa_niter_4", "pissa", "olora", "loftq", "eva", "orthogonal", "gaussian"])
def test_an_adapter_is_one_model_however_it_was_initialized(base, tmp_path, method):
    if method == "loftq":
        pytest.importorskip("peft", "0.22", "before, its LoftQ needs a GPU")
    adapter = save_adapter(tmp_path, base("llama"), {"target_modules": ["q_proj", "up_proj"]})
    changed(
        adapter, init_lora_weights=method, loftq_config={"loftq_bits": 4, "loftq_iter": 1} if method == "loftq" else {}
    )
    with notices() as said:
        torch.seed()
        first = built(adapter, lora=LORA)
        torch.seed()
        assert torch.equal(logits(built(adapter, lora=LORA, seed=1)), logits(first))
    assert_same_model(built(adapter), first)
    assert any("done to its base again" in text for text in said) == method.startswith(("pissa", "olora", "loftq"))
    assert any("SVD is random" in text for text in said) == (method == "pissa_niter_4")
    if method != "pissa_niter_4":
        assert_same_model(first, loaded_by_peft(adapter, base("llama")))


def trained_names(model):
    return {name: parameter.shape for name, parameter in model.named_parameters() if parameter.requires_grad}


@pytest.mark.parametrize(
    ("architecture", "head", "layers"),
    [
        ("llama", "score", "down_proj gate_proj k_proj o_proj q_proj up_proj v_proj"),
        ("gpt2", "lm", "c_attn c_fc c_proj"),
        ("qwen2_moe", "lm", "down_proj experts gate_proj k_proj o_proj q_proj shared_expert_gate up_proj v_proj"),
        ("gemma3", "lm", "down_proj gate_proj k_proj o_proj q_proj up_proj v_proj"),
    ],
)
def test_new_adapters_go_on_all_linear_layers_and_change_nothing(base, tmp_path, architecture, head, layers):
    source = find_model(base(architecture))
    spec = ModelSpec(source, head, vocabulary=VOCABULARY + 2, lora=LORA, trained_tokens=(1,))
    model = build_model(spec)
    names = trained_names(model)
    adapted = {re.sub(r"(\.base_layer)?\.lora_A.*", "", name).split(".")[-1] for name in names if "lora_A" in name}
    assert sorted(adapted) == layers.split()
    assert not any("vision" in name for name in names)
    assert ("score.weight" in names) == (head == "score")
    assert model.get_input_embeddings().row_ids.tolist() == [1, VOCABULARY, VOCABULARY + 1]
    assert trained_names(build_skeleton(spec)) == names
    assert_same_model(model, build_model(replace(spec, lora=None)))

    with torch.no_grad():
        for name in names:
            model.get_parameter(name).add_(0.1 * torch.randn(names[name]))
    write_adapter(tmp_path, model, source)
    expected = loaded_by_peft(tmp_path, source.location, scorer=head == "score", vocabulary=VOCABULARY + 2)
    assert_same_model(model, expected)
    assert_same_model(built(tmp_path, head=head, seed=5), expected)


def test_adapters_start_from_the_seed_and_their_name_alone(base):
    def first(seed, targets=(), dtype=torch.float32):
        torch.seed()
        model = built(base("llama"), dtype, lora=Lora(4, 8, targets), seed=seed)
        return model.get_parameter("model.layers.1.self_attn.v_proj.lora_A.default.weight")

    assert torch.equal(first(0), first(0, ("v_proj",), torch.bfloat16))
    assert not torch.equal(first(0), first(1))


@pytest.mark.parametrize("architecture", ["llama", "gpt2"])
def test_a_qlora_step_is_that_of_peft_with_bitsandbytes(ranks, tmp_path, architecture):
    pytest.importorskip("bitsandbytes")
    # bitsandbytes' CPU kernel is right only for rows of whole blocks.
    config = ARCHITECTURES[architecture]()
    config.hidden_size = config.intermediate_size = 64
    config.head_dim = 16
    original = tmp_path / "base"
    tiny_model(config=config).save_pretrained(original)
    adapter = save_adapter(tmp_path / "adapter", original)
    in_4_bits = transformers.BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4")

    def reference():
        model = loaded_by_peft(adapter, original, quantization_config=in_4_bits, device_map="cpu")
        for module in model.modules():
            module.support_avx512bf16_for_cpu = False  # that kernel rounds to bf16, and has no gradient
        return model

    expected = by_our_names(plain_steps(reference))
    unquantized = plain_steps(partial(loaded_by_peft, adapter, original))
    assert gradient_error(expected[0][1], by_our_names(unquantized)[0][1]) > 0.01
    for size, device in [(2, "cpu"), (1, "sim")] if architecture == "llama" else [(1, "cpu")]:
        for steps, *_ in ranks(size, device).run(tuned_steps, lambda: built(adapter, lora=LORA, quantize="nf4"), 128):
            for found, wanted in zip(steps, expected, strict=True):
                assert_same_step(found, wanted)


def test_4_bit_layers_keep_no_dequantized_matrix_for_backward():
    bitsandbytes = pytest.importorskip("bitsandbytes")
    from instep.lm.hf.nf4 import Nf4Linear

    plain, inputs = torch.nn.Linear(128, 24), torch.randn(3, 128, requires_grad=True)
    layer, kept = Nf4Linear(plain), []
    with torch.autograd.graph.saved_tensors_hooks(kept.append, lambda nothing: nothing):
        outputs = layer(inputs)
    functional = bitsandbytes.functional
    weight = functional.dequantize_4bit(*functional.quantize_4bit(plain.weight.detach(), quant_type="nf4"))
    torch.testing.assert_close(outputs, inputs @ weight.T + plain.bias)
    assert not kept
    assert layer.packed.nbytes + layer.scales.nbytes == 128 * 24 * 4.5 / 8


def test_the_stored_dtypes_round_nothing(base, tmp_path):
    """Gemma scales its embeddings by a number that bf16 can't hold, and here one weight is stored wider."""
    folder = shutil.copytree(base("gemma2", torch.bfloat16), tmp_path / "mixed")
    tensors = load_file(folder / "model.safetensors")
    save_file(tensors | {"model.norm.weight": torch.rand(32)}, folder / "new", {"format": "pt"})
    (folder / "new").rename(folder / "model.safetensors")
    model = built(folder, "auto")
    assert model.get_input_embeddings().weight.dtype == torch.bfloat16
    assert model.get_input_embeddings().weight is model.get_output_embeddings().weight
    assert torch.equal(logits(model.float()), logits(base_model(folder)))


def test_weights_of_another_shape_than_the_configs_are_refused(base, tmp_path):
    shutil.copytree(base("llama"), tmp_path, dirs_exist_ok=True)
    config = tmp_path / "config.json"
    config.write_text(config.read_text().replace('"intermediate_size": 48', '"intermediate_size": 50'))
    with pytest.raises(InputError, match=r"as \[32, 48\], but its config calls for \[32, 50\]"):
        built(tmp_path, "auto")


def test_an_encoder_is_refused_as_a_reward_model(tmp_path):
    transformers.RobertaConfig(architectures=["RobertaForSequenceClassification"], num_labels=1).save_pretrained(
        tmp_path
    )
    with pytest.raises(InputError, match="is a roberta encoder"):
        built(tmp_path, head="score")


def test_a_frozen_model_takes_its_adapter_without_becoming_fp32(base, tmp_path):
    spec = ModelSpec(find_model(save_adapter(tmp_path, base("llama", torch.bfloat16))))
    found, exact = build_model(spec, "auto", merged=torch.bfloat16), build_model(spec)
    expected = {name: rounded(weight, torch.bfloat16, name) for name, weight in exact.state_dict().items()}
    torch.testing.assert_close(dict(found.state_dict()), expected, rtol=0, atol=0)


@pytest.mark.parametrize("architecture", ["llama", "qwen2_moe", "gemma3"])
def test_a_large_model_is_written_in_several_files_and_let_go_on_the_way(base, tmp_path, monkeypatch, architecture):
    monkeypatch.setattr(saving, "_FILE_BYTES", 10_000)
    source = find_model(base(architecture, torch.bfloat16))
    model, held = built(source.location), []

    def watched():
        given = []
        for name, parameter in model.named_parameters():
            held.append(sum(each.nbytes for each in given))
            given.append(parameter)
            yield name, parameter

    saving.save_model(tmp_path, model, watched(), source)
    original, written = load_file(Path(source.location) / "model.safetensors"), {}
    for path in tmp_path.glob("model-*.safetensors"):
        written |= load_file(path)
    torch.testing.assert_close(written, original, rtol=0, atol=0)
    assert max(held) < 0.7 * sum(tensor.nbytes for tensor in original.values())
    assert_same_model(built(tmp_path, "auto").float(), base_model(source.location))


def changed(adapter, **settings):
    path = Path(adapter) / "adapter_config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | settings))


def as_mlx_lm_writes_it(adapter):
    (adapter / "adapter_model.safetensors").rename(adapter / "adapters.safetensors")
    settings = {"fine_tune_type": "lora", "model": "base", "num_layers": 2, "lora_parameters": {"rank": 8}}
    (adapter / "adapter_config.json").write_text(json.dumps(settings))


@pytest.mark.parametrize(
    ("damage", "words"),
    [
        (lambda a: (a / "adapter_model.safetensors").rename(a / "adapter_model.bin"), "is a pickle"),
        (lambda a: (a / "adapter_model.safetensors").unlink(), r"has no adapter_model.safetensors\. Copy"),
        (as_mlx_lm_writes_it, "in mlx-lm's format.*mlx_lm.fuse"),
        (partial(changed, init_lora_weights="corda"), "initialized with corda, which changed its base"),
        (partial(changed, init_lora_weights="lora_ga"), "initialized with lora_ga, which changed its base"),
        (lambda a: (a / "adapter_model.safetensors").write_bytes(b"half"), "Can't read the weights"),
        (lambda a: (a / "adapter_config.json").write_text("[1"), "as a JSON object"),
        (partial(changed, base_model_name_or_path=None), "names no base"),
        (partial(changed, base_model_name_or_path="/no/such/base"), "Can't find the base"),
        (lambda a: changed(a, base_model_name_or_path=str(a)), "is itself an adapter"),
        (partial(changed, r=8), "other shapes than its base"),
        (partial(changed, target_modules=["q_proj"]), "that fit no layer"),
        (partial(changed, target_modules=["q_proj", "k_proj", "v_proj"]), "that its config calls for"),
        (partial(changed, target_modules=["query"]), "Can't put the adapter"),
        (partial(changed, peft_type="PROMPT_TUNING", num_virtual_tokens=4), "with num_virtual_tokens"),
        (partial(changed, target_modules=["embed_tokens"], ensure_weight_tying=True), "ties the adapters"),
        (partial(changed, task_type="SEQ_CLS"), "is a reward model"),
    ],
)
def test_an_adapter_that_cant_be_used_is_refused_with_the_cause(base, tmp_path, damage, words):
    save_adapter(tmp_path, base("llama"), {"target_modules": ["q_proj", "v_proj"]})
    damage(tmp_path)
    with pytest.raises(InputError, match=words):
        built(tmp_path)


def test_an_adapter_and_its_base_may_both_be_on_the_hub(base, tmp_path, monkeypatch):
    def publish(folder, name, commit):
        repository = tmp_path / "hub" / f"models--{name.replace('/', '--')}"
        shutil.copytree(folder, repository / "snapshots" / commit)
        (repository / "refs").mkdir()
        (repository / "refs/main").write_text(commit)

    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path / "hub"))
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    adapter = save_adapter(tmp_path / "adapter", base("llama"))
    changed(adapter, base_model_name_or_path="someone/base")
    publish(base("llama"), "someone/base", "a" * 40)
    publish(adapter, "someone/adapter", "b" * 40)

    source, model = find_model("someone/adapter"), built("someone/adapter", lora=LORA)
    assert fingerprint(source) == f"{'b' * 40} on {'a' * 40}"
    assert open_tokenizer(source).stop_ids == (0,)
    assert_same_model(model, loaded_by_peft(adapter, base("llama")))
    write_adapter(tmp_path, model, source)
    written = json.loads((tmp_path / "adapter_config.json").read_text())
    assert (written["base_model_name_or_path"], written["revision"]) == ("someone/base", "a" * 40)


@pytest.mark.parametrize(
    ("name", "words"), [("model.gguf", "does not read GGUF"), ("notes.txt", r"model\.safetensors")]
)
def test_a_folder_without_pickles_is_not_blamed_on_them(base, tmp_path, name, words):
    shutil.copy(Path(base("llama"), "config.json"), tmp_path)
    (tmp_path / name).touch()
    with pytest.raises(InputError, match=words) as refusal:
        built(tmp_path)
    assert "pickles," not in str(refusal.value)
