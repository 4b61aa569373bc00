"""Sampled tokens a second, beside transformers' `generate` on the same weights: python -m benchmarks.sampler

Both sides sample at temperature 1, in the same precision, with no stop token. Time includes the prompts. Only tokens
within a reply's limit count. Exits with 1 if instep is not twice as fast at 16 rows and at 64.
"""

import argparse
import copy
import statistics
import sys
import time
from importlib.metadata import version

import numpy as np
import torch
import transformers

import instep
from instep.devices.contract import DTYPES
from instep.engine.precision import choose_precision
from instep.lm.building import ModelSpec, build_model
from instep.lm.model import make_language_model
from instep.lm.sampling import Request, Sampling, make_sampler
from instep.model_source import find_model

TARGET = 2.0
PROMPT_TOKENS = (40, 120)
# Hidden size, layers, heads, KV heads, intermediate size and vocabulary, as in Llama-like models of these sizes.
SIZES = {
    "tiny": (64, 2, 4, 2, 128, 1000),
    "135M": (576, 30, 9, 3, 1536, 49152),
    "1B": (2048, 16, 32, 8, 8192, 128256),
    "3B": (3072, 28, 24, 8, 8192, 128256),
    "8B": (4096, 32, 32, 8, 14336, 128256),
}


def random_model(size, dtype, device):
    names = "hidden_size num_hidden_layers num_attention_heads num_key_value_heads intermediate_size vocab_size"
    config = transformers.LlamaConfig(**dict(zip(names.split(), SIZES[size], strict=True)), tie_word_embeddings=True)
    with device:
        return transformers.AutoModelForCausalLM.from_config(config, dtype=dtype).eval()


def workloads(arguments, vocabulary):
    """By name: the requests, and whether the target applies."""
    generator = np.random.default_rng(0)

    def requests(limits, count=1):
        lengths = generator.integers(*PROMPT_TOKENS, size=len(limits))
        return [
            Request(generator.integers(10, vocabulary, size=length), count, (number,), int(limit))
            for number, (length, limit) in enumerate(zip(lengths, limits, strict=True))
        ]

    tokens = arguments.new_tokens
    found = {}
    for rows in arguments.rows:
        found[f"{rows} x {tokens} tokens"] = requests([tokens] * rows), rows in (16, 64)
    found[f"2 groups of 8 x {tokens} tokens"] = requests([tokens] * 2, count=8), False
    if arguments.uneven_rows:
        limits = np.geomspace(arguments.longest, arguments.longest / 32, arguments.uneven_rows).round()
        found[f"{len(limits)} of {limits.min():.0f} to {limits.max():,.0f} tokens"] = requests(limits), False
    return found


def run_instep(sampler, requests):
    groups = sampler.sample(requests, Sampling(max_new_tokens=max(request.max_new_tokens for request in requests)))
    return sum(len(reply.ids) for group in groups for reply in group)


def run_generate(model, requests):
    """One batch, padded on the left, that runs until its longest reply is done."""
    rows = [request for request in requests for _ in range(request.count)]
    width = max(len(row.prompt_ids) for row in rows)
    longest = max(row.max_new_tokens for row in rows)
    ids = torch.tensor(np.stack([np.pad(row.prompt_ids, (width - len(row.prompt_ids), 0)) for row in rows]))
    ids = ids.to(model.device)
    output = model.generate(input_ids=ids, attention_mask=(ids > 0).long(), max_new_tokens=longest).cpu()
    assert output.shape == (len(rows), width + longest)
    return sum(row.max_new_tokens for row in rows)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--random", choices=SIZES, help="a model of this size with random weights, in place of --model")
    parser.add_argument("--device", default="auto")
    parser.add_argument("--precision", default="auto")
    parser.add_argument("--rows", type=int, nargs="*", default=[1, 16, 64])
    parser.add_argument("--new-tokens", type=int, default=64)
    parser.add_argument("--uneven-rows", type=int, default=4, help="replies whose limits fall from --longest to 1/32")
    parser.add_argument("--longest", type=int, default=1024)
    parser.add_argument("--rounds", type=int, default=1, help="times that the two sides take turns")
    parser.add_argument("--cpu-time", action="store_true", help="for a busy machine, with one thread")
    arguments = parser.parse_args()
    clock = time.process_time if arguments.cpu_time else time.perf_counter

    with instep.start(arguments.device) as world:
        world.accelerator.tune()
        precision = choose_precision(world, arguments.precision)
        if arguments.random:
            model = random_model(arguments.random, DTYPES[precision], world.device)
        else:
            model = build_model(ModelSpec(find_model(arguments.model)), DTYPES[precision])
        plain = copy.deepcopy(model).to(world.device)
        plain.generation_config = transformers.GenerationConfig(do_sample=True, top_k=0, pad_token_id=0)
        sides = (
            (run_instep, make_sampler(make_language_model(model, None, world, precision=precision))),
            (run_generate, plain),
        )
        for run, subject in sides:
            run(subject, [Request([10] * (8 + n), max_new_tokens=6) for n in range(2)])

        print(
            f"{arguments.random or arguments.model} in {precision} on {world.accelerator.chip()}, "
            f"{torch.get_num_threads()} threads; torch {version('torch')}, transformers {version('transformers')}. "
            f"Tokens a second, the median of {arguments.rounds}.\n"
        )
        print("| replies | instep | generate | ratio (range) | target |\n|---|--:|--:|--:|---|")
        missed = False
        for name, (requests, has_target) in workloads(arguments, model.config.get_text_config().vocab_size).items():
            ours, theirs = [], []
            for _ in range(arguments.rounds):
                for speeds, (run, subject) in zip((ours, theirs), sides, strict=True):
                    start = clock()
                    speeds.append(run(subject, requests) / (clock() - start))
            ratios = np.divide(ours, theirs)
            ratio = statistics.median(ratios)
            missed |= has_target and ratio < TARGET
            cells = [name, *(f"{statistics.median(speeds):,.1f}" for speeds in (ours, theirs)), f"{ratio:.2f}", ""]
            if len(ratios) > 1:
                cells[-2] += f" ({ratios.min():.2f} to {ratios.max():.2f})"
            if has_target:
                cells[-1] = "met" if ratio >= TARGET else "missed"
            print(f"| {' | '.join(cells)} |", flush=True)
    return int(missed)


if __name__ == "__main__":
    sys.exit(main())
