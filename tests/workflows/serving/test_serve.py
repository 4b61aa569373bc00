import json
import re
import signal
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import openai
import pytest
import torch
import transformers

import instep
from instep.cli.main import run
from instep.errors import InputError
from instep.lm.sampling.passes import Passes
from instep.workflows.serve.listener import listen
from tests.commands import Command
from tests.serving import TOOLS, ask, send, serving, user, wait_until
from tests.tiny import save_tiny_model, tiny_model, tiny_tokenizer

CHAT, COMPLETIONS = "/v1/chat/completions", "/v1/completions"
HI = {"messages": [user("hi")], "temperature": 0}
IDS = {"return_token_ids": True}


@pytest.fixture(scope="module")
def world():
    with instep.start("cpu") as world:
        yield world


@pytest.fixture(scope="module")
def tuned(taught, world):
    with serving(taught, world, max_replies=4, max_body="100KB") as server:
        yield server


@pytest.fixture(scope="module")
def untrained(taught, tiny, world):
    with serving(tiny, world) as server:
        yield server


def client(server, key="none"):
    return openai.OpenAI(base_url=server.url, api_key=key, max_retries=0)


@contextmanager
def decoding_held(monkeypatch):
    """Inside, a decode step waits. Gives an event that is set once one does."""
    waiting, released, decode = threading.Event(), threading.Event(), Passes.decode
    monkeypatch.setattr(Passes, "decode", lambda *step: (waiting.set(), released.wait(100), decode(*step))[-1])
    try:
        yield waiting
    finally:
        released.set()


@pytest.mark.parametrize(
    ("question", "tools", "content", "reasoning", "finish"),
    [("hi", [], "é, a < b.", "", "stop"), ("why", [], "so", "hm", "stop"), ("go", TOOLS, "ok", "", "tool_calls")],
)
def test_the_official_client_gets_the_same_turn_streamed_and_whole(tuned, question, tools, content, reasoning, finish):
    request = {"model": "m", "messages": [user(question)], "tools": tools, "temperature": 0, "logprobs": True}
    whole = client(tuned).chat.completions.create(**request)
    [choice] = whole.choices
    assert (choice.message.content, getattr(choice.message, "reasoning_content", "")) == (content, reasoning)
    *chunks, last = client(tuned).chat.completions.create(
        **request, stream=True, stream_options={"include_usage": True}
    )
    deltas = [chunk.choices[0].delta for chunk in chunks]
    assert deltas[0].role == "assistant" and last.usage == whole.usage
    assert [delta.content for delta in deltas if delta.content][:2] == list(content[:2])
    assert "".join(delta.content or "" for delta in deltas) == content
    assert "".join(getattr(delta, "reasoning_content", "") for delta in deltas) == reasoning
    assert [chunk.choices[0].finish_reason for chunk in chunks] == [None] * (len(chunks) - 1) + [finish]
    assert choice.finish_reason == finish
    assert [entry for chunk in chunks for entry in chunk.choices[0].logprobs.content] == choice.logprobs.content
    assert content in bytes(byte for entry in choice.logprobs.content for byte in entry.bytes).decode()
    for calls in (choice.message.tool_calls, deltas[-1].tool_calls):
        found = [(call.function.name, json.loads(call.function.arguments)) for call in calls or ()]
        assert found == [("f", {"x": 1})] * len(tools)


def test_a_tools_result_goes_back_and_is_rendered_as_in_training(tuned, taught):
    create, request = client(tuned).chat.completions.create, {"model": "m", "tools": TOOLS, "temperature": 0}
    message = create(messages=[user("go")], **request).choices[0].message
    result = {"role": "tool", "tool_call_id": message.tool_calls[0].id, "content": "7"}
    answer = create(messages=[user("go"), message.model_dump(), result], extra_body=IDS, **request)
    assert answer.choices[0].message.content == "is 7"
    assert transformers.AutoTokenizer.from_pretrained(f"{taught}/model").decode(answer.prompt_token_ids) == (
        '<|start|>f<|end|><|start|>s\nS<|end|><|start|>u\ngo<|end|><|start|>a\nok<c>{"n": "f", "a": {"x": 1}}</c>'
        "<|end|><|start|>t\n7<|end|><|start|>a\n"
    )
    assert not create(messages=[user("go")], tool_choice="none", **request).choices[0].message.tool_calls
    assert [model.id for model in client(tuned).models.list()] == [client(tuned).models.retrieve("m").id]


@pytest.mark.parametrize(
    ("limit", "content", "finish"), [({"stop": [" <"]}, "é, a", "stop"), ({"max_completion_tokens": 3}, "é,", "length")]
)
def test_a_reply_ends_at_a_stop_string_or_its_limit(tuned, limit, content, finish):
    [choice] = ask(tuned.url, CHAT, HI | limit)[1]["choices"]
    assert (choice["message"]["content"], choice["finish_reason"]) == (content, finish)


@pytest.mark.parametrize("architecture", ["llama", "gemma2"])
def test_log_probabilities_of_prompt_and_reply_are_transformers_own(architecture, world, tmp_path):
    prompts = ["One, two", "é"]
    with serving(save_tiny_model(tmp_path, architecture), world) as server:
        request = {"model": "m", "prompt": prompts, "echo": True, "logprobs": 3, "temperature": 0.5, "seed": 1}
        choices = client(server).completions.create(**request, max_tokens=4, n=2, extra_body=IDS).choices
        [alone, _] = client(server).completions.create(**request, max_tokens=0).choices
        chunks = list(client(server).completions.create(**request, max_tokens=4, stream=True))
    assert (alone.text, alone.logprobs.tokens, alone.logprobs.text_offset) == (prompts[0], [*prompts[0]], [*range(8)])
    assert "".join(chunk.choices[0].text for chunk in chunks if chunk.choices[0].index == 0) == choices[0].text
    assert [choice.index for choice in choices] == [0, 1, 2, 3]
    for choice in choices:
        assert choice.prompt_token_ids == tiny_tokenizer().encode(prompts[choice.index // 2])
        ids = torch.tensor(choice.prompt_token_ids + choice.token_ids)
        expected = tiny_model(architecture)(ids[None]).logits[0, :-1].log_softmax(1).detach()
        first, *given = choice.logprobs.token_logprobs
        assert first is None and given == pytest.approx(expected.gather(1, ids[1:, None])[:, 0].tolist(), abs=1e-4)
        top = [sorted(each.values(), reverse=True)[:3] for each in choice.logprobs.top_logprobs[1:]]
        torch.testing.assert_close(torch.tensor(top), expected.topk(3).values, atol=1e-4, rtol=0)


def test_sixteen_clients_share_a_batch_and_get_what_they_get_alone(untrained, monkeypatch):
    def reply(number):
        request = {"prompt": "ab" * (number + 1), "max_tokens": 20 + 2 * number, "temperature": number % 2, "seed": 5}
        scores = {"echo": True, "logprobs": 1} if number == 15 else {}
        return ask(untrained.url, COMPLETIONS, request | scores | IDS)[1]["choices"][0]["token_ids"]

    alone, sizes, decode = list(map(reply, range(16))), [], Passes.decode
    monkeypatch.setattr(Passes, "decode", lambda *step: (sizes.append(len(step[2])), decode(*step))[1])
    with ThreadPoolExecutor(16) as pool:
        with decoding_held(monkeypatch):
            together = pool.map(reply, range(16))
            wait_until(lambda: ask(untrained.url, "/health")[1]["replies"] == 16)
        assert list(together) == alone
    assert len(set(map(tuple, alone))) > 12 and max(sizes) >= 8


def test_running_out_of_memory_changes_no_reply(tiny, untrained, world, monkeypatch):
    request = {"prompt": ["a", "bc"], "n": 2, "seed": 1, "logprobs": 1} | IDS
    expected, decode = ask(untrained.url, COMPLETIONS, request)[1]["choices"], Passes.decode

    def of_two_at_most(passes, ids, positions, *rest):
        if len(positions) > 2 and positions.max() > 4:
            raise MemoryError
        return decode(passes, ids, positions, *rest)

    with serving(tiny, world) as server:
        monkeypatch.setattr(Passes, "decode", of_two_at_most)
        given = ask(server.url, COMPLETIONS, request)[1]["choices"]
        wait_until(lambda: server.worker.policy.engine.retries == 1)  # it is counted after the last reply has gone out
    for one, other in zip(given, expected, strict=True):
        assert one["token_ids"] == other["token_ids"]
        assert one["logprobs"]["token_logprobs"] == pytest.approx(other["logprobs"]["token_logprobs"], abs=1e-4)


def test_the_seed_decides_sampled_replies(untrained):
    def replies(**seed):
        choices = ask(untrained.url, COMPLETIONS, {"prompt": "a", "n": 2} | seed | IDS)[1]["choices"]
        return [tuple(choice["token_ids"]) for choice in choices]

    assert replies(seed=1) == replies(seed=1)
    assert len({*replies(seed=1), *replies(seed=2), *replies(), *replies()}) == 8


IMAGE = [{"type": "text", "text": "hi"}, {"type": "image_url", "image_url": {"url": "data:image/png;base64,AAAA"}}]
REFUSED = [
    (CHAT, b"{", 400, "not valid JSON"),
    (CHAT, b"\xff\xfe\xff", 400, "not valid JSON"),
    (CHAT, b"[" * 50_000, 400, "not valid JSON"),
    (CHAT, b"[]", 400, "JSON object"),
    (CHAT, {}, 400, "Invalid messages"),
    (CHAT, {"messages": [{"role": "wizard", "content": "hi"}]}, 400, "wizard"),
    (CHAT, {"messages": [{}]}, 400, "conversation"),
    (CHAT, {"messages": [user(IMAGE)]}, 400, "image"),
    (CHAT, {"messages": [user("hi") | {"colour": "red"}]}, 400, "colour"),
    (CHAT, {"messages": [user("a" * 600)]}, 400, "context length"),
    (CHAT, HI | {"max_tokens": 600}, 400, "context length"),
    (CHAT, HI | {"temperature": float("nan")}, 400, "Invalid temperature"),
    (CHAT, HI | {"temperatur": 1}, 400, "temperature"),
    (CHAT, HI | {"\ud800": 1}, 400, "no parameter"),
    (CHAT, HI | {"presence_penalty": 1}, 400, "does not implement presence_penalty"),
    (CHAT, HI | {"response_format": {"type": "json_object"}}, 400, "does not implement response_format"),
    (CHAT, HI | {"tool_choice": "required"}, 400, "Invalid tool_choice"),
    (CHAT, HI | {"reasoning_effort": "low"}, 400, "never reads"),
    (CHAT, HI | {"top_logprobs": 2}, 400, "needs logprobs"),
    (CHAT, HI | {"n": 5}, 400, "--max-replies"),
    (CHAT, HI | {"model": "other"}, 404, 'serves "m"'),
    (CHAT, HI | {"user": "a" * 200_000}, 413, "--max-body"),
    (CHAT, [b" " * 60_000] * 2, 413, "--max-body"),
    (CHAT, None, 405, "GET"),
    (COMPLETIONS, {"prompt": ""}, 400, "empty"),
    (COMPLETIONS, {"prompt": [[1], [260]]}, 400, "from 0 to 259"),
    ("/v1/embeddings", {}, 404, "/v1/embeddings"),
]


def test_bad_requests_get_openais_error_form_and_leave_it_serving(tuned):
    for path, body, expected, words in REFUSED:
        status, response = ask(tuned.url, path, body)
        assert status == expected and words in response["error"]["message"], response
        assert response["error"].keys() == {"message", "type", "param", "code"}
    send(tuned.url, CHAT, b"{", {"Content-Length": "50"}).close()
    harmless = {"user": "u", "presence_penalty": 0, "stop": None, "temperature": 1e-40, "top_k": 10**30}
    assert ask(tuned.url, CHAT, HI | harmless)[1]["choices"][0]["message"]["content"] == "é, a < b."
    assert ask(tuned.url, CHAT, {"messages": [user("\ud800")], "max_tokens": 1})[0] == 200


@pytest.mark.parametrize("stream", [False, True])
def test_a_full_queue_refuses_and_a_closed_connection_frees_its_replies(tuned, monkeypatch, stream):
    with decoding_held(monkeypatch) as waiting:
        connection = send(tuned.url, CHAT, HI | {"n": 4, "stream": stream})
        assert waiting.wait(100)
        states = list(tuned.worker.states)
        with pytest.raises(openai.RateLimitError):
            client(tuned).chat.completions.create(model="m", **HI)
        connection.close()
        wait_until(lambda: ask(tuned.url, "/health")[1]["replies"] == 0)
    whole = ask(tuned.url, CHAT, HI)[1]["usage"]["completion_tokens"]
    assert len(states) == 4 and all(len(state.ids) <= 2 < whole for state in states)


@pytest.mark.parametrize("stream", [False, True])
def test_a_failure_in_the_model_reaches_the_client_and_leaves_it_serving(tuned, monkeypatch, stream):
    with monkeypatch.context() as patch, pytest.raises(openai.APIError, match="ZeroDivisionError"):
        patch.setattr(Passes, "decode", lambda *_: 1 / 0)
        list(client(tuned).chat.completions.create(model="m", **HI, stream=stream))
    assert ask(tuned.url, CHAT, HI)[0] == 200


def test_with_no_key_only_this_machines_pages_may_ask(tuned):
    for headers in ({"Host": "pages.invalid"}, {"Origin": "https://pages.invalid"}, {"Origin": "null"}, {"Host": "["}):
        assert ask(tuned.url, "/v1/models", None, headers)[0] == 403
    assert ask(tuned.url, "/v1/models", None, {"Host": "localhost:1", "Origin": "http://[::1]:3000"})[0] == 200


def test_a_wrong_address_is_refused_before_the_model_loads(monkeypatch):
    monkeypatch.delenv("INSTEP_API_KEY", raising=False)
    with listen("127.0.0.1", 0, has_key=False) as taken, pytest.raises(InputError, match="Can't listen"):
        run(["serve", "nowhere", "--port", str(taken.getsockname()[1])])
    monkeypatch.setattr("socket.create_server", lambda *_, **__: pytest.fail("it listens"))
    with pytest.raises(InputError, match="Set INSTEP_API_KEY"):
        run(["serve", "nowhere", "--host", "0.0.0.0"])


def test_the_command_serves_on_the_simulated_device_behind_its_key_until_a_signal(untrained, tiny):
    flags = ("--port", 0, "--device", "sim", "--precision", "fp32")
    request = {"prompt": "abc", "max_tokens": 6, "seed": 3, "echo": True, "logprobs": 1}
    with Command("serve", tiny, *flags, env={"INSTEP_API_KEY": "sesame"}) as job:
        assert job.wait_until(lambda: "Ctrl-C" in job.stderr), job.stderr
        url = re.search(r"http://127\.0\.0\.1:\d+", job.stderr)[0]
        assert ask(url, "/health")[0] == 200
        for wrong in ({}, {"Authorization": "Bearer sesam"}, {"Authorization": "Bearer é"}):
            assert ask(url, COMPLETIONS, request, wrong)[0] == 401
        status, response = ask(url, COMPLETIONS, request, {"Authorization": "Bearer sesame"})
        assert status == 200, response
        job.signal_group(signal.SIGTERM)
        assert job.wait() == 0 and "Traceback" not in job.stderr
    given, expected = (
        each["choices"][0]["logprobs"] for each in (response, ask(untrained.url, COMPLETIONS, request)[1])
    )
    assert given["tokens"] == expected["tokens"]
    assert given["token_logprobs"][1:] == pytest.approx(expected["token_logprobs"][1:], abs=1e-4)
