"""Servers with a fault planted in them. INSTEP_TEST_ALL_LAYOUTS=1 also tries the rarer faults and servers."""

import json
import os
import re
import shutil
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path

import pytest
import torch
import transformers

import instep
from instep.cli.main import run
from instep.errors import InputError
from instep.workflows.chat_model import ChatModel
from instep.workflows.verify.config import VerifyConfig
from instep.workflows.verify.probes import choose_probes
from instep.workflows.verify.run import verify
from tests.serving import TEMPLATE, ask, serving
from tests.tiny import conversations, tiny_tokenizer, write_rows


@pytest.fixture(scope="module")
def world():
    with instep.start("cpu") as world:
        yield world


def changed(taught, folder, template=TEMPLATE, weights=None):
    """A copy of the run's model with a fault in it."""
    shutil.copytree(f"{taught}/model", folder)
    (folder / "chat_template.jinja").write_text(template)
    if weights:
        model = transformers.AutoModelForCausalLM.from_pretrained(folder)
        for parameter in model.parameters():
            parameter.data = weights(parameter.data)
        model.save_pretrained(folder)
    return str(folder)


def without(value, keys):
    if isinstance(value, dict):
        return {key: without(item, keys) for key, item in value.items() if key not in keys}
    return [without(item, keys) for item in value] if isinstance(value, list) else value


@contextmanager
def in_front_of(url, hides=(), changes=None):
    """A server that passes requests on with `changes`, and leaves some keys out of the responses."""

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
            status, response = ask(url, self.path, json.loads(body) | (changes or {}) if body else None)
            self.send_response(status)
            self.end_headers()
            self.wfile.write(json.dumps(without(response, hides)).encode())

        do_GET = do_POST

        def log_message(self, *_):
            pass

    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}"
        finally:
            server.shutdown()


def verdict_on(world, taught, url, **settings):
    return verify(VerifyConfig(model=taught, url=url, **{"max_new_tokens": 48} | settings), world)


def faults(*arguments, **settings):
    return {fault.name for fault in verdict_on(*arguments, **settings).faults}


ALL = bool(os.environ.get("INSTEP_TEST_ALL_LAYOUTS"))
NO_IDS = {"token_ids", "prompt_token_ids"}
TEXT_ONLY = NO_IDS | {"logprobs"}


def noisy(weight):
    return weight + 0.05 * torch.randn(weight.shape, generator=torch.Generator().manual_seed(0))


PLANTED = {
    "rounding": ({"weights": lambda weight: weight.bfloat16().float()}, None),
    "a template as long": ({"template": TEMPLATE.replace("m.role[0]", "m.role[1]")}, "wrong template"),
    "a second start": ({"template": "<|start|>" + TEMPLATE}, "doubled start token"),
    "other weights": ({"weights": noisy}, "stale weights"),
    "nothing": ({}, None),
    "a longer template": ({"template": TEMPLATE.replace("<|end|>{% endfor", "<|end|>\n{% endfor")}, "wrong template"),
    "a template without tools": ({"template": TEMPLATE.replace("if tools", "if false")}, "wrong template"),
}


@pytest.mark.parametrize("planted", list(PLANTED)[: None if ALL else 4])
def test_each_fault_in_the_files_is_named_whether_or_not_the_server_shows_token_ids(planted, taught, world, tmp_path):
    change, name = PLANTED[planted]
    short = {"prompts": 2, "max_new_tokens": 12}
    with serving(changed(taught, tmp_path / "model", **change), world) as server:
        assert faults(world, taught, server.url, **short) == {name} - {None}
        with in_front_of(server.url, NO_IDS) as url:
            assert faults(world, taught, url, **short) == {name} - {None}


@pytest.fixture(scope="module")
def right(taught, world):
    with serving(taught, world) as server:
        yield server


STOPS = [("", ()), ("<|end|>7", ()), ("<|end|>", TEXT_ONLY), ("<|end|>7", TEXT_ONLY), ("", TEXT_ONLY), ("<|end|>s", ())]


@pytest.mark.parametrize(("stops", "hides"), STOPS[: None if ALL else 4])
def test_a_wrong_stop_token_is_named(stops, hides, right, taught, world, monkeypatch):
    monkeypatch.setattr(right.model.tokenizer, "stop_ids", tuple(tiny_tokenizer().encode(stops)))
    with in_front_of(right.url, hides, {"stop": "7"} if hides and "7" in stops else {}) as url:
        assert faults(world, taught, url) == (set() if stops == "<|end|>" else {"wrong stop token"})


@pytest.mark.parametrize(
    ("changes", "name"),
    [
        ({"temperature": 5, "seed": 0}, "wrong sampling"),
        ({"tool_choice": "none"}, "wrong parsing"),
        ({"tool_choice": "required"}, "refused request"),
    ],
)
def test_a_servers_own_settings_are_named(changes, name, right, taught, world):
    with in_front_of(right.url, changes=changes) as url:
        assert name in faults(world, taught, url, prompts=2) <= {name, "wrong stop token"}


def test_the_model_before_a_short_run_is_told_from_rounding_on_held_out_rows(tiny, world, tmp_path):
    data = write_rows(tmp_path / "rows.jsonl", conversations(20))
    out = str(tmp_path / "run")
    instep.sft(model=tiny, data=data, out=out, steps=2, lr=1e-3, eval_share=0.1, progress=False, device="cpu")
    probes = choose_probes(ChatModel(out), (), {}, 8, 8)
    assert len(probes) == 2
    with serving(tiny, world) as server:
        verdict = verdict_on(world, out, server.url, max_new_tokens=8)
    [fault] = verdict.faults
    assert verdict.log_prob_error < VerifyConfig.tolerance and "began with" in fault.evidence


def names_of_faults(world, taught, url):
    return faults(world, taught, url, prompts=2)


@pytest.mark.parametrize(("size", "device"), [(2, "cpu"), (1, "sim")])
def test_the_verdict_is_the_same_on_any_layout(size, device, right, taught, ranks):
    with in_front_of(right.url, changes={"tool_choice": "none"}) as url:
        assert ranks(size, device).run(names_of_faults, taught, url) == [{"wrong parsing"}] * size


def test_the_command_gives_its_verdict_as_a_status(right, taught, world, cpu_alone, capsys):
    def status(url, model=taught):
        return run(["verify", model, "--url", url, "--device", "cpu", "--max-new-tokens", "48"])

    assert status(right.url) == 0
    printed = capsys.readouterr().out
    assert "4 of 4 (2 with tools) have training's tokens" in printed and "4 of 4 ended" in printed
    with serving(str(Path(taught).parent / "base"), world) as server:
        assert status(server.url) == 1
    assert re.findall("FAULT (.+?):", capsys.readouterr().out) == ["stale weights"]
    with pytest.raises(InputError, match="No answer"):
        status(server.url)
    with pytest.raises(InputError, match="--url must be"):
        status("file:///model")
    with pytest.raises(InputError, match="--data"):
        status(right.url, str(Path(taught).parent / "base"))
