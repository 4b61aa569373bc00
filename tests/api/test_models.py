"""Models and tokenizers in memory, and `fit` on a peft model."""

import json
from functools import partial, wraps
from pathlib import Path

import peft
import pytest
import torch
import transformers
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM, AutoProcessor, AutoTokenizer

import instep
from instep.api.adapters import save_adapter
from instep.lm.objects.checks import check_model, check_trained_parameters
from instep.training.run.folder import RunFolder
from tests.api.toys import column, steady
from tests.hearing import notices
from tests.images import picture, save_vision_model
from tests.tiny import (
    ARCHITECTURES,
    HYBRIDS,
    OTHER_ATTENTION,
    TEMPLATE,
    conversations,
    pairs,
    save_tiny_reward_model,
    tiny_model,
    tiny_tokenizer,
)

SETTINGS = {"data": conversations(12), "eval_share": 0.25, "batch_size": 4, "steps": 2, "lr": 0.01}
SETTINGS |= {"precision": "fp32", "progress": False}
IDS = torch.arange(10, 30)[None]
SIDES = ("chosen", "rejected")


def logits(model):
    with torch.no_grad():
        return model.eval()(input_ids=IDS).logits


def source_of(out):
    return RunFolder(out).require_record().settings["model"]


def with_lora(model, **options):
    return peft.get_peft_model(model, peft.LoraConfig(r=2, target_modules=["q_proj", "up_proj"], **options))


def test_an_unchanged_model_is_its_folder_and_ends_with_the_trained_weights(tmp_path, tiny):
    model, tokenizer = AutoModelForCausalLM.from_pretrained(tiny), AutoTokenizer.from_pretrained(tiny)
    tokenizer.pad_token, model.config.use_cache = tokenizer.eos_token, False
    tokenizer(["a", "bc"], padding=True, truncation=True, max_length=5)
    before, given = logits(model), {"model": model, "tokenizer": tokenizer, **SETTINGS, "add_tokens": ["<new>"]}
    first = instep.sft(out=tmp_path / "sft", stop_when=lambda line: True, **given)
    assert source_of(tmp_path / "sft") == tiny and not torch.allclose(logits(model)[..., :260], before, atol=1e-3)
    assert instep.sft(out=tmp_path / "sft", **given).exported_step == 2  # although the model has changed
    torch.testing.assert_close(logits(model), logits(AutoModelForCausalLM.from_pretrained(first.model)))
    assert tokenizer.encode("<new>") == [260]
    instep.dpo(model=model, tokenizer=tokenizer, out=tmp_path / "dpo", **SETTINGS | {"data": pairs(8), "steps": 1})
    assert source_of(tmp_path / "dpo") == str(first.model.resolve())


def test_a_model_of_no_folder_trains_as_a_saved_one_does_and_a_new_script_resumes(tmp_path, tiny):
    expected = instep.sft(model=tiny, out=tmp_path / "saved", **SETTINGS).history
    given = {"tokenizer": tiny_tokenizer(), "out": tmp_path / "run", **SETTINGS}
    with notices() as said:
        instep.sft(model=tiny_model(), stop_when=lambda line: True, **given)
    copy = Path(source_of(tmp_path / "run"))
    assert any(str(copy) in text and "stay until you delete them" in text for text in said)
    (copy / "model.safetensors").write_bytes(b"damaged")
    assert steady(instep.sft(model=tiny_model(), **given).history) == steady(expected)
    with pytest.raises(instep.InputError, match="--model has other contents"):
        instep.sft(model=tiny_model(seed=1), **given)


@pytest.mark.parametrize("change", ["weight", "config", "template"])
def test_no_change_in_memory_is_lost(tiny, change):
    model, tokenizer = AutoModelForCausalLM.from_pretrained(tiny), AutoTokenizer.from_pretrained(tiny)
    if change == "weight":
        model.model.norm.weight.data[3] += 1
    elif change == "config":
        model = AutoModelForCausalLM.from_pretrained(tiny, rms_norm_eps=0.1)
    else:
        tokenizer.chat_template, model = TEMPLATE.replace("\n", ": "), tiny
    turns = [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "Hello"}]
    found = instep.evaluate(model, tokenizer=tokenizer, data=[turns], precision="fp32")["eval_loss"]
    model = AutoModelForCausalLM.from_pretrained(tiny) if change == "template" else model
    ids = tokenizer.apply_chat_template(turns, return_tensors="pt").input_ids
    ids = ids[:, : int((ids == 0).nonzero()[-1, 1]) + 1]
    labels = ids.masked_fill(torch.arange(ids.shape[1]) < ids.shape[1] - len("Hello") - 1, -100)
    assert found == pytest.approx(model(ids, labels=labels).loss.item(), rel=1e-5)


def test_a_peft_model_trains_its_adapter_and_resumes_whatever_peft_drew(tmp_path, tiny):
    def new(seed):
        torch.manual_seed(seed)
        return with_lora(AutoModelForCausalLM.from_pretrained(tiny), use_rslora=True)

    given = {"out": tmp_path, "system_prompt": "Be brief.", **SETTINGS}
    instep.sft(model=new(0), stop_when=lambda line: True, **given)
    before = logits(model := new(1))
    finished = instep.sft(model=model, **given)
    settings = json.loads((tmp_path / "adapter/adapter_config.json").read_text())
    assert settings["base_model_name_or_path"] == tiny and settings["use_rslora"] and finished.step == 2
    assert not torch.allclose(logits(model), before, atol=1e-3)
    merged = AutoModelForCausalLM.from_pretrained(finished.model)
    torch.testing.assert_close(logits(model), logits(merged), atol=1e-4, rtol=1e-4)
    assert (
        instep.generate(model, "Hi", max_new_tokens=2).lines == instep.generate(tmp_path, "Hi", max_new_tokens=2).lines
    )


@pytest.mark.sweep
@pytest.mark.parametrize("kind", ["pissa", "dora", "resized", "4 bits", "named", "scorer"])
def test_other_peft_models_begin_and_end_as_they_are_in_memory(tmp_path, tiny, kind):
    tokenizer, loading, options = AutoTokenizer.from_pretrained(tiny), {}, {}
    if kind == "4 bits":
        loading["quantization_config"] = transformers.BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4")
    model = AutoModelForCausalLM.from_pretrained(tiny, **loading)
    if kind == "resized":
        tokenizer.add_tokens(["<new>"])
        model.resize_token_embeddings(len(tokenizer), mean_resizing=False)
        options["modules_to_save"] = ["norm"]
    elif kind == "scorer":
        model = transformers.AutoModelForSequenceClassification.from_pretrained(tiny, num_labels=1)
        options["task_type"] = "SEQ_CLS"
    options |= {"pissa": {"init_lora_weights": "pissa"}, "dora": {"use_dora": True}}.get(kind, {})
    config = peft.LoraConfig(r=2, target_modules=["q_proj", "up_proj"], **options)
    model = peft.get_peft_model(model, config, "mine" if kind == "named" else "default")
    pair = {side: [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": side}] for side in SIDES}
    rows = [pair if kind == "scorer" else {"input_ids": IDS[0]}]

    def loss():
        if kind != "scorer":
            return torch.nn.functional.cross_entropy(logits(model)[0, :-1].float(), IDS[0, 1:]).item()
        sides = [tokenizer.apply_chat_template(pair[side], return_tensors="pt") for side in SIDES]
        chosen, rejected = (model.eval()(**side).logits for side in sides)
        return -torch.nn.functional.logsigmoid(chosen - rejected).item()

    before, train = loss(), instep.reward if kind == "scorer" else instep.sft
    settings = SETTINGS | {"data": rows, "eval_data": rows, "eval_share": 0}
    lines = train(model=model, tokenizer=tokenizer, out=tmp_path, **settings).history
    found = [lines[0]["eval_start_loss"], lines[-1]["eval_loss"]]
    assert (
        found == pytest.approx([before, loss()], rel=5e-3 if kind == "4 bits" else 1e-4) and found[1] < 0.99 * found[0]
    )


def test_images_and_a_changed_vision_model_in_memory_are_as_their_files(tmp_path):
    folder = save_vision_model(tmp_path / "seeing")
    model = transformers.AutoModelForImageTextToText.from_pretrained(folder)
    model.lm_head.weight.data *= 2
    picture(0).save(path := tmp_path / "0.png")

    def loss(model, image, **more):
        return instep.evaluate(model, data=[{"prompt": "What?", "completion": "A cat.", "image": image}], **more)

    found = [loss(model, picture(0)), loss(model, path.read_bytes(), tokenizer=AutoProcessor.from_pretrained(folder))]
    model.save_pretrained(folder)
    assert found == [loss(folder, str(path))] * 2 != [loss(folder, picture(1))] * 2


def test_a_result_of_another_kind_leaves_the_model_and_says_so(tmp_path, tiny):
    before = logits(model := AutoModelForCausalLM.from_pretrained(tiny))
    with notices() as said:
        instep.reward(model=model, out=tmp_path, **SETTINGS | {"data": pairs(8), "steps": 1})
    assert "unchanged, since the run made a LlamaForSequenceClassification" in said[-1]
    assert torch.equal(logits(model), before)


def test_a_reward_model_in_memory_scores_as_its_folder_does(tmp_path, tiny):
    folder = save_tiny_reward_model(tmp_path)
    scorer = transformers.AutoModelForSequenceClassification.from_pretrained(folder)
    replies = [instep.generate(tiny, ["Hi"], reward=each, max_new_tokens=3) for each in (folder, [scorer])]
    assert replies[0].lines == replies[1].lines and replies[0].lines[0]["reward"]


def test_a_model_that_its_files_could_not_stand_for_is_refused(tmp_path):
    class Gate(torch.nn.SiLU):
        pass

    patched, frozen, merged, open_norm = tiny_model(), tiny_model(), with_lora(tiny_model()), with_lora(tiny_model())
    patched.model.layers[0].mlp.act_fn = Gate()
    frozen.model.layers[0].requires_grad_(False)
    merged.merge_adapter()
    open_norm.base_model.model.model.norm.requires_grad_(True)
    (larger := tiny_tokenizer()).add_tokens(["<new>"])
    for changes, words in [
        ({"model": torch.nn.Linear(1, 1)}, "neither a transformers model nor a peft one"),
        ({"model": patched}, "model.layers.0.mlp.act_fn is a Gate"),
        ({"model": frozen}, "9 frozen parameters"),
        ({"model": merged}, "neither merged nor disabled"),
        ({"model": open_norm}, "norm.weight has requires_grad"),
        ({"model": with_lora(tiny_model()).get_base_model()}, "is no PeftModel"),
        ({"tokenizer": None}, "Pass one, as tokenizer="),
        ({"tokenizer": "gpt2"}, "but is a str"),
        ({"tokenizer": larger}, "261 tokens, but the model has embeddings for 260"),
    ]:
        with pytest.raises(instep.InputError, match=words):
            instep.sft(**{"model": tiny_model(), "tokenizer": tiny_tokenizer()} | changes, out=tmp_path, **SETTINGS)
    assert not list(tmp_path.iterdir())


def steer(*arguments):
    return None


@pytest.mark.parametrize(
    ("patch", "words"),
    [
        (lambda mlp: mlp.register_forward_hook(steer), r"layers\.1\.mlp has the hook steer"),
        (lambda mlp: mlp.register_forward_pre_hook(partial(steer, 1)), "has the hook steer"),
        (lambda mlp: mlp.register_full_backward_hook(steer), "has the hook steer"),
        (lambda mlp: mlp.register_full_backward_pre_hook(steer), "has the hook steer"),
        (lambda mlp: mlp.up_proj.weight.register_hook(steer), r"gradient of \S+up_proj.weight has the hook"),
        (lambda mlp: mlp.up_proj.weight.register_post_accumulate_grad_hook(steer), "weight has the hook"),
        (lambda mlp: setattr(mlp, "forward", wraps(mlp.forward)(lambda x: x)), "has <lambda> in place of its forward"),
        (lambda mlp: setattr(mlp, "forward", torch.no_grad()(steer)), "has steer in place of its forward"),
        (lambda mlp: setattr(mlp, "act_fn", torch.nn.ReLU()), "act_fn is a ReLU where the config has a SiLU"),
        (lambda mlp: delattr(mlp, "up_proj"), "up_proj is missing"),
    ],
)
def test_no_hook_or_patch_is_dropped_in_silence(tmp_path, tiny, patch, words):
    patch((model := AutoModelForCausalLM.from_pretrained(tiny)).model.layers[1].mlp)
    with pytest.raises(instep.InputError, match=words):
        instep.sft(model=model, out=tmp_path, **SETTINGS)


def test_a_patched_class_a_loss_function_and_a_half_frozen_adapter_are_refused(monkeypatch):
    model, adapted = tiny_model(), with_lora(tiny_model())
    model.loss_function = steer
    with pytest.raises(instep.InputError, match="The model has steer in place of its loss_function"):
        check_model(model)
    adapted.get_decoder().layers[0].mlp.up_proj.lora_A.requires_grad_(False)
    with pytest.raises(instep.InputError, match=r"lora_A\.default\.weight is frozen"):
        check_trained_parameters(adapted)
    monkeypatch.setattr(type(model.model.norm), "forward", steer)
    with pytest.raises(instep.InputError, match="input_layernorm has steer in place of its forward"):
        check_model(tiny_model())


@pytest.mark.parametrize(
    "architecture",
    [
        pytest.param(name, marks=[] if name == "llama" else pytest.mark.sweep)
        for name in ARCHITECTURES | OTHER_ATTENTION | HYBRIDS
    ],
)
def test_what_the_libraries_attach_to_a_model_is_no_patch(architecture):
    from accelerate.hooks import AlignDevicesHook, add_hook_to_module

    model = tiny_model(architecture)
    model(input_ids=IDS, output_hidden_states=True)
    model.enable_input_require_grads()
    add_hook_to_module(model.get_decoder(), AlignDevicesHook("cpu"))
    check_model(model)
    if architecture == "llama":
        check_model(adapted := with_lora(peft.prepare_model_for_kbit_training(model), modules_to_save=["lm_head"]))
        check_trained_parameters(adapted)


@pytest.mark.parametrize("wrap", [partial(torch.compile, backend="eager"), lambda model: model.base_model])
def test_a_wrapper_does_not_rename_the_adapter_that_fit_saves(tmp_path, wrap):
    model = with_lora(tiny_model())
    wrapper = wrap(model)
    save_adapter(wrapper, wrapper.state_dict(), tmp_path)
    torch.testing.assert_close(
        load_file(tmp_path / "adapter_model.safetensors"), peft.get_peft_model_state_dict(model), rtol=0, atol=0
    )


@pytest.mark.parametrize(("size", "wrapped"), [(1, True), (1, False), (2, True)])
def test_fit_saves_the_adapter_of_a_peft_model(tmp_path, tiny, ranks, size, wrapped):
    def train(world):
        model = with_lora(AutoModelForCausalLM.from_pretrained(tiny), modules_to_save=["norm"] if wrapped else None)
        model = model if wrapped else model.get_base_model()
        rows = torch.randint(4, 260, (8, 12), generator=torch.Generator().manual_seed(0))

        def loss(model, ids):
            return model(input_ids=ids, labels=ids).loss * len(ids)

        options = {"optimizer": lambda parameters: torch.optim.SGD(parameters, lr=0.5), "progress": False}
        options |= {"strategy": "shard" if size > 1 else "replicate"}
        fitted = instep.fit(model, rows, loss, out=tmp_path, steps=2, batch_size=4, **options)
        assert len(column(fitted.history, "loss")) == 2
        return fitted.adapter, logits(model)

    adapter, trained = ranks(size).run(train)[0]
    base = AutoModelForCausalLM.from_pretrained(tiny)
    assert not torch.allclose(logits(base), trained, atol=1e-3)
    torch.testing.assert_close(logits(peft.PeftModel.from_pretrained(base, adapter)), trained, atol=1e-5, rtol=1e-5)
    if size == 1 and wrapped:
        assert instep.evaluate(tmp_path, data=conversations(2))["eval_loss"] > 0
