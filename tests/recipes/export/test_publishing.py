"""A push to a stand-in for the Hub on the loopback, and what is said of an adapter and vLLM."""

import base64
import json
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest
import torch
from safetensors.torch import save_file

import instep
from instep.cli.main import run
from instep.recipes.export.vllm import vllm_advice
from tests.recipes.runs import attempt
from tests.tiny import conversations, write_rows


class StandIn(BaseHTTPRequestHandler):
    """The routes of a push. It asks for every file within the commit, where the Hub takes large ones apart."""

    def do_GET(self):
        name = self.path.removeprefix("/api/models/")
        if self.headers["Authorization"] != "Bearer made-up":
            self.answer({"error": "Invalid token"}, 401)
        elif "whoami" in self.path:
            self.answer({"name": "me"})
        elif name in self.server.private:
            self.answer({"id": name, "private": self.server.private[name]})
        else:
            self.answer({}, 404, "RepoNotFound")

    def do_POST(self):
        lines = list(map(json.loads, self.rfile.read(int(self.headers["Content-Length"])).splitlines()))
        body, address = lines[0], f"http://127.0.0.1:{self.server.server_port}/me/tuned"
        if self.path == "/api/repos/create":
            is_private = body.get("private", body.get("visibility") == "private")
            self.server.private.setdefault(f"{body['organization']}/{body['name']}", is_private)
            self.answer({"url": address})
        elif "/preupload/" in self.path:
            self.answer({"files": [file | {"uploadMode": "regular", "shouldIgnore": False} for file in body["files"]]})
        elif "/commit/" in self.path and self.server.is_full:
            self.answer({"error": "Storage is full"}, 403)
        elif "/commit/" in self.path:
            self.server.files |= {
                line["value"]["path"]: base64.b64decode(line["value"]["content"]) for line in lines[1:]
            }
            self.answer({"commitUrl": f"{address}/commit/1", "commitOid": "1"})
        else:
            self.answer({})

    def answer(self, body, status=200, code=""):
        self.send_response(status)
        self.send_header("X-Error-Code", code)
        self.end_headers()
        self.wfile.write(json.dumps(body).encode())

    def log_message(self, *arguments):
        pass


@pytest.fixture
def hub(monkeypatch):
    with HTTPServer(("127.0.0.1", 0), StandIn) as server:
        server.private, server.files, server.is_full = {"me/open": False, "me/closed": True}, {}, False
        monkeypatch.setattr("huggingface_hub.constants.ENDPOINT", f"http://127.0.0.1:{server.server_port}")
        monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", False)
        monkeypatch.setenv("HF_TOKEN", "made-up")
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        yield server
        server.shutdown()


@pytest.fixture(scope="module")
def tuned(tmp_path_factory, tiny):
    folder = tmp_path_factory.mktemp("tuned")
    settings = {"data": write_rows(folder / "rows.jsonl", conversations(4)), "steps": 1, "lora_rank": 20}
    with instep.start("cpu") as world:
        assert attempt(world, {"model": tiny, "out": folder / "run", "merge": False, **settings}).error is None
    return folder / "run"


def push(tuned, *flags):
    return run(["export", str(tuned), "--no-merge", "--no-check", "--push-to-hub", *map(str, flags)])


@pytest.mark.parametrize("flags", [[], ["--public"]])
def test_the_exports_own_files_are_pushed_and_private_by_default(hub, tuned, capsys, flags):
    (folder := tuned / "exports/step-1").mkdir(parents=True, exist_ok=True)
    (folder / "notes.txt").write_text("mine")
    assert push(tuned, "tuned", *flags) == 0 and "Pushed it to http://127.0.0.1" in capsys.readouterr().out
    assert hub.private["me/tuned"] is (not flags)
    assert hub.files == {path.name: path.read_bytes() for path in folder.iterdir() if path.name != "notes.txt"}


@pytest.mark.parametrize(
    ("flags", "token", "words"),
    [
        (["me/open"], "made-up", "is public"),
        (["closed", "--public"], "made-up", "is private"),
        (["a/b/c"], "made-up", "Can't push to"),
        (["tuned"], "expired", "Can't push to"),
    ],
)
def test_a_push_is_refused_before_any_work(hub, tuned, tmp_path, monkeypatch, flags, token, words):
    monkeypatch.setenv("HF_TOKEN", token)
    with pytest.raises(instep.InputError, match=words):
        push(tuned, *flags, "--out", tmp_path / "out")
    assert not list(tmp_path.iterdir()) and not hub.files and len(hub.private) == 2


def test_a_failed_push_keeps_the_export(hub, tuned, tmp_path):
    hub.is_full = True
    with pytest.raises(instep.InstepError, match="push to me/tuned failed"):
        push(tuned, "tuned", "--out", tmp_path)
    assert (tmp_path / "adapter_model.safetensors").exists()


@pytest.mark.parametrize(
    ("settings", "tensor", "words"),
    [
        ({}, None, "--max-lora-rank 32 "),
        ({"use_dora": True}, None, "refuse this adapter, since it is DoRA"),
        ({}, "base_model.model.lm_head.weight", "refuse this adapter, since it holds whole weights"),
        ({"alpha_pattern": {"q_proj": 4}}, None, "another model for this adapter, since it scales"),
        ({"init_lora_weights": "pissa_niter_4"}, None, "another model for this adapter, since it changes its base"),
    ],
)
def test_vllms_flags_are_given_or_its_reason_to_refuse(tuned, tmp_path, settings, tensor, words):
    config = json.loads((tuned / "adapter/adapter_config.json").read_text())
    (tmp_path / "adapter_config.json").write_text(json.dumps(config | settings))
    if tensor:
        save_file({tensor: torch.ones(1)}, tmp_path / "adapter_model.safetensors")
    else:
        (tmp_path / "adapter_model.safetensors").symlink_to(tuned / "adapter/adapter_model.safetensors")
    assert words in vllm_advice(tmp_path)
