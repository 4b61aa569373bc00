"""--rollout-url, against `instep serve --accept-weights` on a thread of this process, with the ranks in their pools."""

import json
import socket
import threading
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from http import HTTPStatus
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import patch

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file

import instep
from instep import InputError
from instep.endpoint import Endpoint
from instep.errors import StoppedError
from instep.lm.sampling import Sampling
from instep.lm.sampling.state import ReplyState, initial_states, run_batch
from instep.recipes.online.config import GrpoConfig
from instep.recipes.online.remote import batch, weights
from instep.recipes.online.remote.check import WeightsCheck
from instep.recipes.online.remote.client import RolloutClient, ServedPolicy, ServerLostError, Tokens
from instep.testing.faults import Fault
from instep.workflows.serve import app, routes
from instep.workflows.serve import weights as serve_weights
from instep.workflows.serve.errors import ApiError
from tests import images
from tests.agreement import MACHINE_DEPENDENT
from tests.recipes.runs import attempt
from tests.rl import tool_task
from tests.rl.kit import RlRuns
from tests.rl.mock_judge import mock_judge
from tests.serving import serving
from tests.tiny import VOCABULARY, save_tiny_model

QUICK = {"eval_data": (), "minibatches": 1, "kl_weight": 0, "grpo_epochs": 1}
LORA = {"lora_rank": 4, "lr": 0.01}
sweep = pytest.mark.sweep


class Remote:
    """A server that can be stopped, and started again on its port with the weights that it began with."""

    def __init__(self, runs, world):
        self.runs, self.world, self.stack, self.port = runs, world, ExitStack(), 0

    def start(self, model=None, **settings):
        settings = {"accept_weights": str(self.runs.folder), "port": self.port} | settings
        self.server = self.stack.enter_context(serving(model or self.runs.settings["model"], self.world, **settings))
        self.port = int(self.server.url.removesuffix("/v1").rpartition(":")[2])
        return {"rollout_url": self.server.url}

    def stop(self):
        self.stack.close()


@pytest.fixture
def remote(grpo):
    """It takes a request's seed as the reply's own, so that it samples what the trainer would have sampled."""

    def seeded(requests, settings):
        return [replace(state, seed=requests[0].key[0]) for state in initial_states(requests, settings)]

    with instep.start("cpu") as world, patch.object(app, "initial_states", seeded):
        remote = Remote(grpo, world)
        with remote.stack:
            yield remote


@contextmanager
def at_reply(number, act):
    """`act` is called as the server answers its request for that reply, counted from 1. The first 8 are the probe."""
    choice, seen = routes.CompletionExchange.choice, []

    def counting(self, piece, scores):
        if not self.echo:
            seen.append(piece)
            if len(seen) == number:
                act()
        return choice(self, piece, scores)

    with patch.object(routes.CompletionExchange, "choice", counting):
        yield
    assert len(seen) >= number


def dying():
    raise ApiError("The engine died.", HTTPStatus.INTERNAL_SERVER_ERROR)


@contextmanager
def ignoring_weights(after, behind=None):
    """The server goes on answering 200 after so many loads, but keeps its weights, or takes the load before."""
    replace_weights, given = serve_weights._Weights._replace, []

    def planted(self, tensors, origin, *, adapter):
        given.append({name: tensor.clone() for name, tensor in tensors.items()})
        taken = given[-1] if len(given) <= after else given[-2 if behind else after - 1]
        replace_weights(self, taken, origin, adapter=adapter)

    with patch.object(serve_weights._Weights, "_replace", planted):
        yield


def in_small_files(world, settings, command):
    with patch.object(weights, "_FILE_BYTES", 1):
        return attempt(world, settings, command=command)


def assert_same(runs, name, expected):
    assert [(s["prompt"], s["reply"]) for s in runs.samples(name)] == [
        (s["prompt"], s["reply"]) for s in runs.samples(expected)
    ]
    for own, other in zip(runs.metrics(name), runs.metrics(expected), strict=True):
        for key in other.keys() - {*MACHINE_DEPENDENT, "retries"}:
            assert own[key] == pytest.approx(other[key], rel=2e-4, abs=5e-5), (own["step"], key)
    assert not list((runs.folder / name).glob(".rollouts*"))


@pytest.mark.parametrize(
    ("command", "changes", "size", "device", "layout"),
    [
        ("grpo", QUICK, 3, "cpu", {"strategy": "shard"}),
        ("grpo", QUICK | LORA, 2, "cpu", {"strategy": "shard"}),
        ("ppo", {"minibatches": 1, "ppo_epochs": 1}, 1, "sim", {}),
        pytest.param("grpo", {}, 2, "cpu", {"strategy": "replicate"}, marks=sweep),
        pytest.param("grpo", {}, 2, "sim", {"strategy": "shard-optimizer"}, marks=sweep),
        pytest.param("grpo", {}, 4, "cpu", {"strategy": "shard", "shard_size": 2}, marks=sweep),
        pytest.param("grpo", {}, 2, "sim", {"strategy": "shard", "offload": True}, marks=sweep),
        pytest.param("grpo", {}, 2, "cpu", {"context_parallel": 2}, marks=sweep),
        pytest.param("ppo", LORA, 2, "sim", {"strategy": "shard-optimizer"}, marks=sweep),
        pytest.param("grpo", LORA, 2, "cpu", {"rollout_merged": True}, marks=sweep),
    ],
)
def test_a_run_through_the_server_equals_one_that_samples_in_place(remote, command, changes, size, device, layout):
    runs = RlRuns(remote.runs.folder / command, remote.runs.ranks, command)
    runs.settings |= changes | {"steps": 2, "eval_replies": 1}
    runs.finish("local")
    settings = runs.settings | layout | remote.start() | {"out": runs.folder / "remote"}
    assert [each.error for each in runs.ranks(size, device).run(in_small_files, settings, command)] == [None] * size
    assert_same(runs, "remote", "local")
    assert remote.server.model.adapter is None


@pytest.mark.parametrize(
    ("architecture", "changes", "words"),
    [
        ("llama", LORA | {"add_tokens": ("<|start|>",)}, "trained rows of the embedding"),
        pytest.param("qwen2_moe", {"strategy": "shard"}, None, marks=sweep),
        pytest.param("qwen2_moe", LORA, "stacked experts", marks=sweep),
        pytest.param("llama", LORA | {"quantize": "nf4", "rollout_merged": True}, None, marks=sweep),
    ],
)
def test_weights_that_are_stored_otherwise_than_they_are_trained(remote, grpo, architecture, changes, words):
    grpo.settings |= QUICK | changes | {"model": save_tiny_model(grpo.folder / "other", architecture), "steps": 2}
    outcome = grpo.attempt("run", 2, **remote.start(), rollout_tolerance=1e-4)
    assert outcome.error is None and all(line["sampler_gap"] < 1e-4 for line in grpo.metrics("run"))
    assert [words in text for text in outcome.notices if "merged model" in text] == [True] * bool(words)


@sweep
def test_the_task_that_needs_a_tool_is_learned_through_the_server(remote, grpo):
    grpo.settings = tool_task.settings(grpo.folder, tool_task.save_start(grpo.folder))
    grpo.finish("local")
    with at_reply(8 + 70, dying):  # among the first evaluation's second turns
        outcome = grpo.attempt("remote", 2, strategy="shard", **remote.start())
    lines = grpo.metrics("remote")
    assert lines[0]["eval_start_reward"] < 0.65 and lines[-1]["eval_reward"] > 0.85
    assert outcome.error is None and any("Waiting for it" in text for text in outcome.notices)
    assert_same(grpo, "remote", "local")


@pytest.mark.parametrize(("changes", "behind"), [({}, False), pytest.param(LORA, True, marks=sweep)])
def test_stale_weights_stop_the_run_before_it_samples_from_them(remote, grpo, changes, behind):
    grpo.settings |= QUICK | changes | remote.start()
    with ignoring_weights(after=2 + bool(changes), behind=behind):
        error = grpo.attempt("run", 2).error
    assert isinstance(error, InputError) and "stale weights" in str(error) and "of 1 update ago" in str(error)
    assert grpo.steps("run") == [2] and len(grpo.metrics("run")) == 2
    if not behind:  # the server is left one update back, at weights that a resume has never seen
        with patch.object(serve_weights._Weights, "_replace"):
            error = grpo.attempt("run", 2, rollout_tolerance=10).error
        assert "not changed by a bit in 1 step" in str(error) and grpo.steps("run") == [2]


def test_stale_weights_are_caught_where_rounding_hides_the_updates(remote, grpo):
    grpo.settings |= QUICK | remote.start() | {"precision": "bf16", "lr": 1e-5, "schedule": "constant", "steps": 4}
    with ignoring_weights(after=1):
        error = grpo.attempt("run").error
    assert "not changed by a bit in 2 steps" in str(error) and grpo.steps("run") == [2]
    assert len(grpo.finish("run")) == 4


def test_the_tolerance_grows_only_as_the_probe_becomes_less_likely():
    policy = SimpleNamespace(engine=SimpleNamespace(steps=0, precision="bf16"))

    def compare(check, log_prob, gap):
        with patch.object(check, "_log_probs", return_value=np.array([log_prob])):
            check.require_current([[log_prob + gap]], 0.1, "")
        policy.engine.steps += 1

    with pytest.raises(InputError, match=r"0\.24 nats a token .* allows 0\.1\."):
        compare(WeightsCheck(policy, [([1], [2])], ""), -3.0, 0.24)
    compare(check := WeightsCheck(policy, [([1], [2])], ""), -3.0, 0.02)
    compare(check, -9.0, 0.24)


def test_an_adapters_files_stay_for_as_long_as_it_is_asked_for(remote, grpo):
    """vLLM reads an adapter again after it has made room for another."""
    load, loaded, found = serve_weights._Weights.load_adapter, [], []

    def noting(self, request):
        loaded.append(Path(request.lora_path))
        return load(self, request)

    with (
        patch.object(serve_weights._Weights, "load_adapter", noting),
        at_reply(8 + 1, lambda: found.append(loaded[-1].is_dir())),
    ):
        grpo.finish("run", **QUICK, **LORA, **remote.start(), steps=1)
    assert found == [True]


def test_a_reply_does_not_go_on_under_another_clients_adapter(remote):
    client = RolloutClient(remote.start()["rollout_url"], VOCABULARY)
    add = remote.server.worker.add

    def swapping(choices):
        remote.server.model.adapter = "theirs"
        add(choices)

    with patch.object(remote.server.worker, "add", swapping), pytest.raises(ServerLostError, match="status 404"):
        client.complete(ServedPolicy("m"), [4, 5], Sampling(max_new_tokens=2), 0)


def test_an_old_server_is_refused_and_a_repeated_key_is_blanked(monkeypatch):
    monkeypatch.setenv("INSTEP_API_KEY", "sk-made-up")
    with mock_judge() as server:
        server.answer = lambda _: (403, {"error": {"message": "No quota for sk-made-up"}})
        endpoint = RolloutClient(f"{server.url}/completions", 10)._endpoint
        assert "for [key]" in endpoint.send("/v1/chat/completions", {"messages": [{"content": "0"}] * 2}, seconds=60)[1]
    choice = {"finish_reason": "stop", "token_ids": [1], "logprobs": {"token_logprobs": [-1.0]}}
    with (
        patch.object(Endpoint, "send", return_value=(200, json.dumps({"choices": [choice]}))),
        pytest.raises(InputError, match=r"vLLM 0\.36 or later"),
    ):
        RolloutClient(server.url, 10).complete(ServedPolicy("adapter"), [1], Sampling(), 0)


def test_a_lost_server_is_waited_for_and_then_the_run_saves(remote, grpo):
    grpo.settings |= QUICK | remote.start()
    grpo.finish("calm", 2)

    def restart():
        remote.stop()
        remote.start()

    def lose(how):
        threads.append(threading.Thread(target=how))
        threads[-1].start()
        dying()

    threads = []
    with at_reply(8 + 12 + 5, lambda: lose(remote.stop)):
        error = grpo.attempt("run", 2, rollout_wait=0.3).error
    assert isinstance(error, StoppedError) and error.exit_status == 75 and grpo.steps("run") == [1]
    assert "--rollout-wait of 0.3 seconds. Stopped, and saved at step 1 of 3" in str(error)
    threads.pop().join()
    assert type(grpo.attempt("run", 2, rollout_wait=0).error) is StoppedError

    remote.start()
    with at_reply(8 + 12 + 5, lambda: lose(restart)):
        outcome = grpo.attempt("run", 2)
    threads.pop().join()
    assert outcome.error is None and any("Waiting for it" in text for text in outcome.notices)
    assert_same(grpo, "run", "calm")


@sweep
def test_replies_from_weights_that_something_else_gave_the_server_are_sampled_again(remote, grpo):
    grpo.settings |= QUICK | remote.start() | {"rollout_concurrency": 1, "steps": 2}
    grpo.finish("calm")
    other = RolloutClient(remote.server.url, 0)
    with at_reply(8 + 12 + 3, lambda: other.load_weights(grpo.folder / "policy", "another run's")):
        outcome = grpo.attempt("run")
    assert any("something else has replaced its weights" in text for text in outcome.notices)
    grpo.assert_identical("run", "calm")


def test_a_stop_signal_while_the_server_samples_drops_the_step(remote, grpo):
    grpo.settings |= QUICK | remote.start(max_replies=9)  # fewer than a step asks for
    error = grpo.attempt("run", 2, [Fault("sigterm", rank=1, step=2, phase="wait")]).error
    assert isinstance(error, StoppedError) and "on a signal" in str(error) and grpo.steps("run") == [1]
    grpo.refused("run", "--importance-cap was 2.0", rollout_url=None)


def test_a_wrong_server_is_refused_before_the_run_begins(remote, grpo):
    grpo.settings |= QUICK | remote.start(accept_weights=None)
    grpo.refused("run", "VLLM_SERVER_DEV_MODE=1")
    grpo.refused("run", "--enable-lora", **LORA, rollout_folder=grpo.folder / "run/for/server")
    remote.stop()
    grpo.refused("run", "does not answer .* correct --rollout-url", rollout_wait=0)
    remote.start(save_tiny_model(grpo.folder / "other", seed=3), max_length=100)
    grpo.refused("run", "does not compute the policy.* the adapter's base", **LORA)
    grpo.refused("run", "takes 100 tokens", max_new_tokens=90)
    grpo.refused("run", "outside this server's --accept-weights", rollout_folder=grpo.folder.parent)
    with patch.object(app, "Choice", lambda *fields, choice=app.Choice: choice(*fields[:-1])):
        grpo.refused("run", "--logprobs-mode processed_logprobs")


@sweep
def test_a_vision_model_goes_through_the_server_with_text_but_not_with_images(remote, grpo):
    grpo.settings |= QUICK | {"model": images.save_vision_model(grpo.folder / "vision"), "steps": 2}
    grpo.settings |= remote.start()
    assert all(line["sampler_gap"] < 1e-4 for line in grpo.finish("text", 2, strategy="shard"))
    rows = [{"prompt": [images.asking(1, f"what is {number}?")]} for number in range(4)]
    grpo.refused("images", "sends only tokens", data=images.write_with_images(grpo.folder / "images.jsonl", rows))


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        ({"rollout_wait": 5}, "Add --rollout-url"),
        ({"rollout_url": "http://me:secret@127.0.0.1:1"}, "must be like"),
        ({"rollout_url": "http://me:1/secret@127.0.0.1:1"}, "must be like"),
        ({"rollout_url": "http://127.0.0.1:1/#secret"}, "must be like"),
        ({"rollout_url": "ftp://127.0.0.1"}, "must be like"),
        ({"rollout_url": "127.0.0.1:port"}, "must be like"),
        ({"rollout_url": "127.0.0.1:1", "importance_cap": 0.5}, "at least 1"),
    ],
)
def test_wrong_settings(settings, words):
    with pytest.raises(InputError, match=words) as error:
        GrpoConfig(model="m", data="d", out="o", reward="exact", **settings)
    assert "secret" not in str(error.value)


def test_importance_weights_are_truncated_ratios_of_the_trainer_to_the_sampler(grpo):
    """A sampler that understates every probability by one factor scales the whole gradient by that, up to the cap."""

    def gradient(name, shift, **settings):
        def shifted(groups):
            return [[replace(r, log_probs=[each - shift for each in r.log_probs]) for r in group] for group in groups]

        _, [line] = grpo.watch(name, edit=shifted, **QUICK, steps=1, **settings)
        return line["grad_norm"], line.get("importance_capped")

    plain, _ = gradient("plain", 1.0)
    assert gradient("below", -1.0, importance_cap=2) == pytest.approx((plain / torch.e, 0), rel=1e-4)
    assert gradient("above", 1.0, importance_cap=2) == pytest.approx((plain * 2, 1), rel=1e-4)


def test_a_reply_goes_on_where_the_server_ended_it_at_a_token_of_its_own():
    def complete(policy, prompt, settings, seed):
        asked.append((prompt, settings.max_new_tokens))
        return Tokens([5, 6], [-1.0, -2.0])

    asked, state = [], ReplyState((1,), 0, Sampling(), 3)
    with batch.Requests(SimpleNamespace(complete=complete), 2, 1, lambda: None) as requests:
        run_batch(batch.RemoteBatch(requests, ServedPolicy("m")), [state])
    assert asked == [((1,), 3), ((1, 5, 6), 1)] and state.ids == [5, 6, 5] and not state.ended


def test_a_server_that_hangs_counts_as_lost():
    with socket.create_server(("127.0.0.1", 0)) as silent:
        client = RolloutClient(f"127.0.0.1:{silent.getsockname()[1]}", 10)
        with (
            patch.object(batch, "_SILENT_SECONDS", 0.05),
            patch("instep.recipes.online.remote.client._SECONDS_FOR_HEALTH", 0.05),
            pytest.raises(ServerLostError, match="timed out"),
            batch.Requests(client, 1, 1, lambda: None) as requests,
        ):
            requests.result(client.base_model)


def test_the_server_takes_only_whole_safetensors_models_from_its_folder(remote, grpo):
    client = RolloutClient(remote.start()["rollout_url"], 0)
    before = client.score(ServedPolicy("m"), [[4, 5, 6]])
    tensors = load_file(grpo.folder / "policy" / "model.safetensors")
    for name in ("pickled", "damaged", "adapter", "deeper"):
        (grpo.folder / name).mkdir()
    torch.save(tensors, grpo.folder / "pickled" / "pytorch_model.bin")
    (grpo.folder / "damaged" / "model.safetensors").write_bytes(b"half a file")
    torch.save(tensors, grpo.folder / "adapter" / "adapter_model.bin")
    (grpo.folder / "adapter" / "adapter_config.json").write_text(json.dumps({"peft_type": "LORA"}))
    more = {"model.layers.9.mlp.up_proj.weight": torch.zeros(1)}
    save_file(tensors | more, grpo.folder / "deeper" / "model.safetensors")
    (grpo.folder / "link").symlink_to(grpo.folder.parent)
    refusals = {
        "pickled": "must hold",
        "damaged": "Can't read",
        "deeper": "another model",
        "none": "no folder",
        "long" * 100: "no folder",
        "\ud800": "outside",
        "link": "outside",
        "..": "outside",
    }
    for name, words in refusals.items():
        with pytest.raises(InputError, match=f"status 40[03].*{words}"):
            client.load_weights(grpo.folder / name, "1")
    with pytest.raises(InputError, match="never opens"):
        client.load_adapter(grpo.folder / "adapter", "a")
    with pytest.raises(InputError, match=r"status 400.*reload_weights"):
        client._send("/collective_rpc", {"method": "sleep", "kwargs": {"weights_path": "."}}, "")
    assert client.score(ServedPolicy("m"), [[4, 5, 6]]) == before
