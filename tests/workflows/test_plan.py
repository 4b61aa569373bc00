"""`instep plan`."""

import json
import shutil
import subprocess
import sys
from pathlib import Path
from unittest import mock

import pytest
import transformers

from benchmarks import scaling
from instep.cli.main import run
from instep.errors import InputError
from tests.tiny import conversations, write_rows

# Meta's published counts.
LLAMA_8B = 8_030_261_248
QLORA = ["--lora-rank", 16, "--quantize", "nf4"]
ELSEWHERE = ["--devices", 8, "--device-memory", "80GB"]


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    path = tmp_path_factory.mktemp("configs") / "llama-8b.json"
    transformers.LlamaConfig(**scaling.COMMON, **scaling.MODELS["8B"]).to_json_file(path)
    return path


@pytest.fixture
def plan(capsys):
    def planned(*words):
        assert run(["plan", *map(str, words), "--json"]) == 0
        return json.loads(capsys.readouterr().out)

    return planned


def plain(made, strategy):
    return next(option for option in made["options"] if option["strategy"] == strategy)


def test_a_bare_config_gives_the_bytes_that_adam_in_mixed_precision_takes(plan, llama):
    made = plan("--model", llama, *ELSEWHERE)
    assert made["parameters"] == [{"trained": LLAMA_8B, "frozen": 0, "quantized": 0}]
    # bf16 weights, and in fp32 the gradient, the master and two moments
    for strategy, per_parameter in {"replicate": 18, "shard-optimizer": 6 + 12 / 8, "shard": 16 / 8}.items():
        option = plain(made, strategy)
        assert option["weights"] + option["gradients"] + option["optimizer"] == pytest.approx(per_parameter * LLAMA_8B)
    assert plain(made, "replicate")["moved"] == pytest.approx(2 * 7 / 8 * 4 * LLAMA_8B)
    assert not plain(made, "replicate")["fits"]
    assert (made["chosen"]["strategy"], made["chosen"]["fits"]) == ("shard", True)


def test_8_bit_adamw_takes_two_bytes_a_weight_instead_of_eight(plan, llama):
    def per_parameter(*words):
        made = plan(*words, "--model", llama, *ELSEWHERE, "--optimizer", "adamw-8bit")
        return plain(made, "replicate")["optimizer"] / sum(model["trained"] for model in made["parameters"])

    assert per_parameter() == pytest.approx(2.03, abs=0.01) and per_parameter("ppo") == pytest.approx(2.03, abs=0.01)
    assert 4.5 < per_parameter("--lora-rank", 16) < 5.5  # the rows of each adapter's second matrix are too short


def test_the_recipes_own_flags_count(plan, llama):
    def weights(*words):
        return plain(plan(*words, "--model", llama, *ELSEWHERE), "replicate")["weights"]

    assert weights("--lora-rank", 8) == pytest.approx(2 * LLAMA_8B, rel=0.01)
    assert weights("--lora-rank", 8, "--quantize", "nf4") < 0.8 * LLAMA_8B
    ppo = plan("ppo", "--model", llama, *ELSEWHERE)["parameters"]
    assert [bool(model["trained"]) for model in ppo] == [True, True, False]  # policy, critic, reward model


@pytest.mark.parametrize("recipe", ["sft", "reward", "dpo", "ppo", "grpo"])
def test_no_weights_are_needed_and_the_device_at_hand_is_the_default(ranks, tiny, tmp_path, recipe):
    shutil.copy(Path(tiny) / "config.json", tmp_path)

    def work(world):
        from instep.workflows.plan.config import plan_config_class
        from instep.workflows.plan.run import plan

        made = plan(recipe, plan_config_class(recipe)(model=str(tmp_path), device="sim"))
        return made.device, made.machine.memory, made.chosen.strategy

    assert ranks(1, "sim").run(work) == [("sim (simulated accelerator)", 8e9, "replicate")]


def test_a_training_command_is_planned_as_it_stands(plan, tiny, tmp_path, capsys):
    rows = [*conversations(5), {"prompt": "a", "completion": "b" * 300}]
    command = ["sft", "--model", tiny, "--data", write_rows(tmp_path / "rows.jsonl", rows), "--out", tmp_path / "run"]
    command += ["--device", "cpu", "--processes", 2, "--max-memory", "1GB", "--strategy", "shard"]
    made = plan(*command)
    assert 300 < made["longest_row"] < 330 and (made["devices"], made["device_memory"]) == (2, 10**9)
    assert made["chosen"]["strategy"] == "shard" and not (tmp_path / "run").exists()
    run(["plan", *map(str, command)])
    (marked,) = (line for line in capsys.readouterr().out.splitlines() if "<- chosen" in line)
    assert marked.startswith("shard  ") and marked.split()[1] == "FSDP"


def test_what_is_offloaded_must_fit_in_the_host(ranks, llama):
    def work(world, free):
        from instep.workflows.plan.config import plan_config_class
        from instep.workflows.plan.run import plan

        with mock.patch("instep.devices.host_memory.free_bytes", lambda: free):
            made = plan(
                "sft",
                plan_config_class("sft")(model=str(llama), device="sim", precision="bf16", lora_rank=8, max_length=64),
            )
        return made.fits, made.chosen.offload

    assert ranks(1, "sim").run(work, 64e9) == [(True, True)]
    assert not ranks(1, "sim").run(work, 8e9)[0][0]


def test_a_job_that_fits_nowhere_is_told_so(llama, capsys):
    run(["plan", "--model", str(llama), "--device-memory", "4GB"])
    assert "nothing is expected to fit" in (said := capsys.readouterr().out) and "Add devices" in said


@pytest.mark.parametrize(
    ("name", "text", "more", "words"),
    [
        ("broken.json", "{", [], "broken.json"),
        ("empty.json", "{}", [], "empty.json"),
        ("model.safetensors", "", [], "not a model's config.json"),
        ("c.json", "{}", ["--devices", "0"], "--devices is 0"),
        ("c.json", "{}", ["--device-memory", "80"], "not an amount of memory"),
    ],
)
def test_bad_input(tmp_path, name, text, more, words):
    (tmp_path / name).write_text(text)
    with pytest.raises(InputError, match=words) as refusal:
        run(["plan", "--model", str(tmp_path / name), *more])
    assert "instep-plan-" not in str(refusal.value)


def test_an_unknown_recipe_is_refused():
    with pytest.raises(InputError, match=r"no recipe 'org/model'\. The recipes are sft, .* goes after --model"):
        run(["plan", "org/model"])


def test_a_long_row_takes_the_cheapest_savings_and_their_share_of_the_host(plan, llama):
    def taken(tokens, *words):
        made = plan("--model", llama, *QLORA, "--device-memory", "24GB", "--max-length", tokens, *words)
        chosen = made["chosen"]
        settings = {key: value for key, value in chosen.items() if key not in ("fits", "reason")}
        option = next(option for option in made["options"] if settings.items() <= option.items())
        return (chosen["checkpointed_layers"], chosen["offload_activations"], chosen["tiles"], chosen["fits"]), option

    layers, *others = taken(4096)[0]
    assert 0 < layers < 32 and others == [False, False, True]
    assert taken(4096, "--activation-checkpointing")[0] == (32, False, False, True)
    savings, option = taken(80_000)
    assert savings == (32, True, True, True)
    assert option["host"] == 32 * 80_000 * 4096 * 2 == option["copied"] / 2
    assert option["transfer_seconds"] == pytest.approx(option["copied"] / 25e9)
    assert taken(80_000, "--no-offload-activations")[0][1:] == (False, True, False)


@pytest.mark.parametrize(
    ("size", "tokens", "devices", "memory", "offload", "host_embedding"),
    [
        ("8B", 2048, 1, "8GB", False, True),
        ("8B", 80_000, 1, "24GB", False, False),
        ("8B", 350_000, 1, "80GB", False, False),
        ("70B", 2048, 1, "48GB", False, True),
        ("70B", 2048, 2, "24GB", True, False),
    ],
)
def test_qlora_of_llama_fits_small_cards(plan, tmp_path, size, tokens, devices, memory, offload, host_embedding):
    transformers.LlamaConfig(**scaling.COMMON, **scaling.MODELS[size]).save_pretrained(tmp_path)
    hardware = ["--devices", devices, "--device-memory", memory]
    chosen = plan("--model", tmp_path, *QLORA, "--double-quant", "--max-length", tokens, *hardware)["chosen"]
    assert (chosen["fits"], chosen["offload"], chosen["host_embedding"]) == (True, offload, host_embedding)


def test_a_rollouts_kv_cache_is_counted(plan, llama):
    made = plan("grpo", "--model", llama, *QLORA, "--device-memory", "24GB", "--max-length", 4096, "--batch-size", 64)
    a_row = 4096 * 32 * 2 * 8 * 128 * 2  # tokens, layers, keys and values, heads, their size, bf16
    assert made["options"][0]["kv_cache"] == a_row and made["kv_cache"]["size"] == 64 * a_row
    assert 20 < made["kv_cache"]["at_once"] < 32


def test_only_what_is_not_yet_set_is_advised(llama, capsys):
    run(["plan", "--model", str(llama), *map(str, QLORA), "--device-memory", "2GB", "--no-offload"])
    said = capsys.readouterr().out
    assert "Add devices, or try --double-quant, or leaving out --no-offload, or a lower --max-length." in said
    assert "none with a real card's" in said
    run(["plan", "--model", str(llama), "--devices", "2", "--device-memory", "2GB"])
    assert "--quantize nf4, or --optimizer adamw-8bit, or --context-parallel, or a" in capsys.readouterr().out


def test_qlora_is_planned_without_bitsandbytes(tiny):
    program = "import sys; sys.modules['bitsandbytes'] = None; from instep.cli.main import run; run(sys.argv[1:])"
    words = ["plan", "--model", tiny, *QLORA, "--double-quant", *ELSEWHERE, "--json"]
    said = subprocess.check_output([sys.executable, "-c", program, *map(str, words)], timeout=300)
    assert json.loads(said)["parameters"][0]["quantized"] > 0


@pytest.mark.parametrize("table", [scaling.table, scaling.one_card_table])
def test_the_docs_tables_are_what_the_code_calculates(table):
    assert "\n".join(table()) in (Path(__file__).parents[2] / "docs/benchmarks.md").read_text()
