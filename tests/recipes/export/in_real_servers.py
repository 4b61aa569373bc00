"""GGUF exports in the real llama.cpp and Ollama, held against transformers. `make servers` runs it."""

import json
import os
import socket
import subprocess
import time
from contextlib import contextmanager, suppress
from urllib.request import ProxyHandler, build_opener

import pytest
import torch

from tests.recipes.export.gguf_kit import FAMILIES, TEXTS, save_family, write_gguf

SYSTEM = 'Say """ and {{ .Prompt }} or {% if %}\\n\nPARAMETER stop "é"'
TURNS = [{"role": role, "content": text} for role, text in zip(["user", "assistant", "user"], TEXTS[::2], strict=True)]
_CITY = {"type": "object", "required": ["city"], "properties": {"city": {"type": "string", "description": "Où?"}}}
TOOLS = [{"type": "function", "function": {"name": "weather", "description": "Look.", "parameters": _CITY}}]
_CALL = {"id": "call00001", "type": "function", "function": {"name": "weather", "arguments": {"city": "Oslo"}}}
CALLED = [
    TURNS[0],
    {"role": "assistant", "content": "Wait.", "tool_calls": [_CALL, _CALL]},
    *[{"role": "tool", "content": "Rain", "tool_call_id": "call00001"}] * 2,
]


@contextmanager
def served(command, health, **environment):
    """A server on a free port of the loopback, as a function that posts to it. PORT stands for the port."""
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = str(free.getsockname()[1])
    environment = os.environ | {name: str(value).replace("PORT", port) for name, value in environment.items()}

    def ask(route, **body):
        data = json.dumps(body).encode() if body else None
        with build_opener(ProxyHandler({})).open(f"http://127.0.0.1:{port}{route}", data, timeout=100) as answer:
            return json.load(answer)

    ask.environment = environment
    with subprocess.Popen([str(word).replace("PORT", port) for word in command], env=environment) as server:
        try:
            while server.poll() is None:
                with suppress(OSError):
                    ask(health)
                    break
                time.sleep(0.1)
            yield ask
        finally:
            server.terminate()


def llama_cpp(path):
    exact = ["--flash-attn", "off", "--cache-type-k", "f32", "--cache-type-v", "f32", "--no-warmup", "--threads", 1]
    return served(["llama-server", "-m", path, "--host", "127.0.0.1", "--port", "PORT", "-np", 1, *exact], "/health")


@pytest.mark.parametrize("kind", ["f16", "q8_0"])
@pytest.mark.parametrize("family", FAMILIES)
def test_llama_cpp_has_the_same_tokens_and_log_probabilities(tmp_path, family, kind):
    model, tokenizer = save_family(tmp_path, family)
    with llama_cpp(write_gguf(tmp_path, kind)) as ask:
        for text in TEXTS:
            turns = [{"role": "user", "content": text}, *TURNS[1:]]
            prompt = ask("/apply-template", messages=turns)["prompt"]
            ids = tokenizer.apply_chat_template(turns, add_generation_prompt=True)["input_ids"]
            assert ask("/tokenize", content=prompt, add_special=True)["tokens"] == ids
        with torch.no_grad():
            expected = model(input_ids=torch.tensor([ids])).logits[0].log_softmax(1)
        errors = []
        for length in range(2, len(ids), 9):
            # A grammar keeps the server from holding a token back as part of a character. It leaves these figures be.
            reply = ask("/completion", prompt=ids[:length], n_predict=1, n_probs=20, grammar='root ::= "a"')
            likeliest = reply["completion_probabilities"][0]["top_logprobs"]
            errors += [abs(each["logprob"] - float(expected[length - 1, each["id"]])) for each in likeliest]
    print(f"\n{family}, {kind}: mean gap {(gap := sum(errors) / len(errors)):.5f}")
    assert gap < {"f16": 0.01, "q8_0": 0.15}[kind]


def test_llama_cpp_renders_tools_and_the_runs_prompting_as_transformers_does(tmp_path):
    _, tokenizer = save_family(tmp_path / "tools", "smollm")
    with llama_cpp(write_gguf(tmp_path / "tools", system_prompt=SYSTEM)) as ask:
        turns = [{"role": "system", "content": SYSTEM}, *CALLED]
        expected = tokenizer.apply_chat_template(turns, TOOLS, add_generation_prompt=True, tokenize=False)
        assert ask("/apply-template", messages=CALLED, tools=TOOLS)["prompt"] == expected
    save_family(tmp_path / "thinks", "qwen3")
    with llama_cpp(write_gguf(tmp_path / "thinks", template_args={"enable_thinking": False})) as ask:
        assert ask("/apply-template", messages=TURNS)["prompt"].endswith("<think></think>\n")


@pytest.fixture(scope="module")
def ollama(tmp_path_factory):
    settings = {"HOME": tmp_path_factory.mktemp("ollama"), "OLLAMA_HOST": "127.0.0.1:PORT", "OLLAMA_NO_CLOUD": 1}
    with served(["ollama", "serve"], "/api/version", **settings) as ask:
        yield ask


@pytest.mark.parametrize("system", [None, "Be brief.\nVery.", SYSTEM], ids=["none", "plain", "odd"])
@pytest.mark.parametrize("family", ["smollm", "llama3", "qwen2", "qwen3", "gemma2"])
def test_ollama_builds_the_same_prompt(tmp_path, ollama, family, system):
    _, tokenizer = save_family(tmp_path, family)
    modelfile = write_gguf(tmp_path, system_prompt=system).with_suffix(".Modelfile")
    subprocess.run(["ollama", "create", "tiny", "-f", modelfile], env=ollama.environment, check=True)
    turns = [{"role": "system", "content": system}, *TURNS] if system else TURNS
    if system and family == "gemma2":
        turns = [{"role": "user", "content": f"{system}\n\n{TURNS[0]['content']}"}, *TURNS[1:]]
    expected = tokenizer.apply_chat_template(turns, add_generation_prompt=True, tokenize=False)
    request = {"model": "tiny", "stream": False, "keep_alive": 0, "options": {"num_predict": 1, "num_thread": 1}}

    def rendered(**more):
        return ollama("/api/chat", **request, **more, _debug_render_only=True)["_debug_info"]["rendered_template"]

    assert rendered(messages=TURNS) == expected.removeprefix("<s>")
    request["options"] |= {"temperature": 0, "num_predict": 8}
    counted = ollama("/api/chat", **request, messages=TURNS)["prompt_eval_count"]
    assert counted == len(tokenizer.encode(expected, add_special_tokens=False))
    if family == "smollm" and not system:  # Ollama writes JSON without spaces, and a schema's keys in this order
        expected = tokenizer.apply_chat_template(CALLED, TOOLS, add_generation_prompt=True, tokenize=False)
        assert rendered(messages=CALLED, tools=TOOLS).replace(" ", "") == expected.replace(" ", "")
