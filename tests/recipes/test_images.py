"""The commands on rows with images: training, resuming, exports, and replies."""

import json
import math
import socket

import pytest
import torch
import transformers
from peft import PeftModel
from safetensors.torch import load_file

import instep
from instep.errors import StoppedError
from instep.testing.faults import Fault
from instep.workflows.generate.config import GenerateConfig
from instep.workflows.generate.run import generate
from tests.agreement import assert_same_run
from tests.commands import in_process
from tests.images import (
    asking,
    data_url,
    own_inputs,
    own_loss,
    own_model,
    picture,
    reply,
    save_vision_model,
    write_with_images,
)
from tests.recipes.runs import Runs
from tests.serving import ask, serving
from tests.tiny import save_tiny_reward_model, write_rows

WORDS = ["red", "green", "blue", "cat", "dog"]
CONVERSATIONS = [[asking(n, "What?") if n % 5 else asking(f"Text {n}"), reply(WORDS[n % 4])] for n in range(1, 17)]
TRAINING, HELD_OUT = CONVERSATIONS[:12], CONVERSATIONS[12:]
BRIEFLY = {"steps": 4, "batch_size": 4, "eval_every": 4, "max_length": 256}


def runs_on(folder, ranks, command="sft", row=lambda turns: {"messages": turns}, family="idefics3"):
    runs = Runs(folder, ranks, command)
    runs.settings |= BRIEFLY | {
        "model": save_vision_model(folder / "seeing", family),
        "data": write_with_images(folder / "train.jsonl", list(map(row, TRAINING)), 17),
        "eval_data": write_rows(folder / "eval.jsonl", list(map(row, HELD_OUT))),
    }
    return runs


def pair(turns):
    return {"prompt": turns[:1], "chosen": turns[1:], "rejected": [reply("no idea")]}


@torch.no_grad()
def held_out_loss(model, folder):
    losses, counts = zip(*(own_loss(model, folder, turns) for turns in HELD_OUT), strict=True)
    return float(sum(losses) / sum(counts))


def own_reply(folder, turns, tokens=5):
    inputs, tokenizer = own_inputs(folder, turns, prompt=True), transformers.AutoTokenizer.from_pretrained(folder)
    ids = own_model(folder).generate(**inputs, max_new_tokens=tokens)[0, inputs["input_ids"].shape[1] :]
    return tokenizer.decode([token for token in ids if token]).lstrip(" ")


def changed_parts(runs, name):
    before, after = (load_file(runs.folder / one / "model.safetensors") for one in ("seeing", f"{name}/model"))
    changed = [key for key, tensor in before.items() if not torch.equal(tensor, after[key])]
    return {part for part in ("vision_model", "connector", "text_model") if any(part in key for key in changed)}


def test_sft_resumes_bit_for_bit_notices_another_image_and_exports_with_its_processor(tmp_path, ranks):
    runs = runs_on(tmp_path, ranks)
    runs.settings |= {"image_size": 8, "eval_reward": "regex:e", "eval_max_new_tokens": 3}
    assert isinstance(runs.attempt("run", 2, [Fault("sigterm", rank=0, step=3)]).error, StoppedError)
    picture(99).save(tmp_path / "3.png")
    runs.refused("run", "data", 2)
    picture(3).save(tmp_path / "3.png")
    lines = runs.finish("run", 2)
    runs.finish("calm", 2)
    runs.assert_identical("run", "calm")
    assert changed_parts(runs, "run") == {"text_model"} and "eval_reward" in lines[-1]
    exported = tmp_path / "run" / "model"
    assert own_inputs(exported, HELD_OUT[0])["pixel_values"].shape == (1, 1, 3, 8, 8)
    assert held_out_loss(own_model(exported), exported) == pytest.approx(lines[-1]["eval_loss"], rel=1e-5)


def test_the_tower_trains_on_request_alike_on_one_process_and_sharded_on_simulated_devices(tmp_path, ranks):
    runs = runs_on(tmp_path, ranks)
    alone = runs.finish("alone", train_vision=True)
    assert_same_run(runs.finish("sharded", 2, device="sim", strategy="shard", train_vision=True), alone)
    assert changed_parts(runs, "sharded") == {"vision_model", "connector", "text_model"}
    exported = tmp_path / "alone" / "model"
    assert held_out_loss(own_model(exported), exported) == pytest.approx(alone[-1]["eval_loss"], rel=1e-5)


@pytest.mark.parametrize(("family", "train_vision"), [("gemma3", True), ("qwen2_5_vl", False)])
def test_an_adapter_loads_in_peft_with_the_loss_that_the_run_measured(tmp_path, ranks, family, train_vision):
    runs = runs_on(tmp_path, ranks, family=family)
    lines = runs.finish("run", lora_rank=4, lr=0.03, train_vision=train_vision)
    adapter = tmp_path / "run" / "adapter"
    tensors = load_file(adapter / "adapter_model.safetensors")
    assert any("vis" in name and "lora_B" in name and tensors[name].any() for name in tensors) == train_vision
    for model in (
        PeftModel.from_pretrained(own_model(tmp_path / "seeing"), adapter),
        own_model(tmp_path / "run/model"),
    ):
        assert held_out_loss(model, adapter) == pytest.approx(lines[-1]["eval_loss"], rel=1e-4)


def test_dpo_compares_replies_to_an_image(tmp_path, ranks):
    runs = runs_on(tmp_path, ranks, "dpo", pair)
    lines = runs.finish("run", 2)
    models = [own_model(tmp_path / name).requires_grad_(False) for name in ("run/model", "seeing")]

    def reward(turns):
        trained, reference = (own_loss(model, tmp_path / "seeing", turns)[0] for model in models)
        return 0.1 * float(reference - trained)

    margins = [reward(turns) - reward([turns[0], reply("no idea")]) for turns in HELD_OUT]
    assert lines[0]["loss"] == pytest.approx(math.log(2))
    assert lines[-1]["eval_margin"] == pytest.approx(sum(margins) / len(margins), rel=1e-3)


def test_grpo_samples_what_it_trains_on_and_rewards_get_the_images(tmp_path, ranks):
    runs = runs_on(tmp_path, ranks, "grpo", lambda turns: {"prompt": turns[:1]}, "qwen2_5_vl")
    (tmp_path / "rewards.py").write_text(
        "import os\n"
        "def reward(prompts, completions, **_):\n"
        "    content = prompts[0][0]['content']\n"
        "    assert content[:4] == 'Text' or os.path.isfile(content[0]['image'])\n"
        "    return [sum(map(ord, turns[0]['content'])) % 7 for turns in completions]\n"
    )
    runs.settings |= {"reward": f"{tmp_path}/rewards.py:reward", "group_size": 4, "batch_size": 8, "steps": 2}
    lines = runs.finish("run", 2, max_new_tokens=4)
    assert all(line["sampler_gap"] < 1e-4 < line["grad_norm"] for line in lines)
    assert "<image>What?" in (tmp_path / "run" / "samples.jsonl").read_text()


def test_what_cannot_use_images_says_so(tmp_path, ranks):
    runs = runs_on(tmp_path, ranks, "reward", pair, "gemma3")
    runs.refused("run", "train.jsonl, line 1 has an image, and `instep reward` takes none")
    runs.command = "dpo"
    runs.refused("run", "line 1: .* not text .* Images are for SmolVLM", model=tmp_path / "tiny")
    runs.refused("run", "--train-vision would train nothing", train_vision=True, columns={"media": ""})
    runs.refused("run", "takes every image at one size", image_size=8)
    runs.refused("run", "--lora-targets names no layer of the", train_vision=True, lora_rank=2, lora_targets="up_proj")
    runs.command, runs.settings["batch_size"] = "grpo", 8
    runs.refused("run", "line 1 has an image, which --reward", reward=save_tiny_reward_model(tmp_path / "scorer"))
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        runs.refused(
            "run", "sends only tokens", reward="exact", rollout_url=f"http://127.0.0.1:{unused.getsockname()[1]}"
        )


def test_kto_takes_pillows_images_from_memory_as_it_takes_their_files(tmp_path, ranks):
    def rows(image):
        return [{"prompt": "What?", "completion": WORDS[n], "label": n % 2 == 0, "image": image(n)} for n in range(4)]

    settings = {
        "model": save_vision_model(tmp_path / "seeing"),
        "steps": 2,
        "batch_size": 4,
        "lr": 0.003,
        "device": "cpu",
    }
    files = write_with_images(tmp_path / "rows.jsonl", rows("{}.png".format), 4)
    given = {"files": files, "memory": rows(picture), "others": rows(lambda n: picture(n + 9))}
    margins = [
        instep.kto(data=data, out=tmp_path / name, **settings).history[-1]["margin"] for name, data in given.items()
    ]
    assert margins[0] == pytest.approx(margins[1], rel=1e-4) and margins[0] != pytest.approx(margins[2], rel=1e-3)


@pytest.fixture(scope="module")
def seeing(tmp_path_factory):
    folder = tmp_path_factory.mktemp("seeing")
    write_with_images(folder / "rows.jsonl", [{"messages": turns[:1]} for turns in HELD_OUT], 17)
    return folder, save_vision_model(folder / "model", "gemma3")


def generated(world, settings):
    return generate(GenerateConfig(**settings), world)


def test_generate_writes_transformers_replies_in_lines_that_keep_their_images(seeing, ranks, tmp_path):
    (folder, model), out = seeing, tmp_path / "replies.jsonl"
    settings = {"model": model, "max_new_tokens": 5, "precision": "fp32"}
    ranks(2).run(generated, settings | {"data": folder / "rows.jsonl", "out": out})
    ranks(1).run(generated, settings | {"data": out, "out": tmp_path / "again.jsonl"})
    first, again = ([json.loads(line) for line in path.open()] for path in (out, tmp_path / "again.jsonl"))
    assert [line["reply"] for line in first] == [own_reply(model, turns[:1]) for turns in HELD_OUT]
    assert [line["messages"] for line in again] == [line["messages"] for line in first]
    assert first[0]["messages"][0]["content"][0] == {"type": "image", "image": str(folder / "13.png")}


def test_chat_sends_an_image_with_the_next_message(seeing):
    folder, model = seeing
    words = ["chat", model, "--temperature", 0, "--max-new-tokens", 5, "--device", "cpu", "--precision", "fp32"]
    picture(13).save(folder / "a b.png")
    typed = f"/image '{folder}/13.png'\nWhat?\n/clear\nWhat?\n/clear\n/image {folder}/a\\ b.png\nWhat?\n"
    printed = in_process(None, words, typed)
    expected = [instep.text.printable(own_reply(model, [turn])) for turn in (asking(13, "What?"), asking("What?"))]
    assert printed == "\n".join([*expected, expected[0], ""]) and expected[0] != expected[1]


def test_serve_takes_data_urls_and_follows_no_path_or_address(seeing):
    folder, model = seeing

    def asked(url):
        content = [
            {"type": "image_url", "image_url": {"url": url, "detail": "auto"}},
            {"type": "text", "text": "What?"},
        ]
        body = {"messages": [{"role": "user", "content": content}], "max_tokens": 5, "temperature": 0}
        return ask(server.url, "/v1/chat/completions", body | {"return_token_ids": True})

    with instep.start("cpu") as world, serving(model, world) as server:
        status, answer = asked(data_url(picture(13)))
        assert status == 200 and answer["choices"][0]["message"]["content"] == own_reply(model, HELD_OUT[0][:1])
        assert answer["prompt_token_ids"] == own_inputs(model, HELD_OUT[0][:1], prompt=True)["input_ids"][0].tolist()
        for url in (str(folder / "13.png"), (folder / "13.png").as_uri(), f"{server.url}/health"):
            status, answer = asked(url)
            assert status == 400 and "Send it as a data URL" in answer["error"]["message"]
        status, answer = asked(data_url(picture(13))[:200])
        assert status == 400 and "is damaged" in answer["error"]["message"]
