"""The part `sampling`: a rollout of uneven replies, and a single reply as a share of the memory's bandwidth."""

import time
from collections import ChainMap
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager

import numpy as np

import instep
from benchmarks.gpu.ceilings import copy_bandwidth
from benchmarks.gpu.models import LLAMA_1B, LLAMA_8B, Shape
from benchmarks.gpu.runner import Bench, Result, Row, figure
from benchmarks.switches import switched_off
from instep.devices.contract import DTYPES
from instep.engine.precision import choose_precision
from instep.lm.model import LanguageModel, make_language_model
from instep.lm.sampling import Request, Sampler, Sampling, make_sampler


def part(bench: Bench) -> Iterator[Row]:
    for shape, speed, share in ((LLAMA_1B, 30_000, None), (LLAMA_8B, 6_500, 0.55)):
        sized = shape.sized_for(bench)
        found = ChainMap(*bench.measure(shape.name, _rollouts, sized, bench.device, bench.is_toy, limit=220))
        yield figure(f"{shape.name}: first rollout, tokens/s", found.get("first"), "{:,.0f}")
        yield figure(f"{shape.name}: 256 replies of 32 to 1,024, tokens/s", found.get("next"), "{:,.0f}", least=speed)
        yield figure(f"{shape.name}: one reply, tokens/s", found.get("one_reply"), "{:,.0f}")
        yield figure(f"{shape.name}: one reply, of the copy bandwidth", found.get("share"), "{:.0%}", least=share)


@contextmanager
def sampling_from(
    shape: Shape, device: str, off: Iterable[str] = (), precision: str = "auto"
) -> Iterator[tuple[LanguageModel, Sampler]]:
    with instep.start(device) as world, switched_off(world.accelerator, off):
        world.accelerator.tune()
        precision = choose_precision(world, precision)
        lm = make_language_model(shape.build(world.device, DTYPES[precision]), None, world, precision=precision)
        yield lm, make_sampler(lm)


def tokens_per_second(sampler: Sampler, limits: Sequence[int], prompt_tokens: int) -> float:
    """Of replies with these lengths, at temperature 1, each to a prompt of its own. The time includes the prompts."""
    prompts = np.random.default_rng(0).integers(10, 300, (len(limits), prompt_tokens))
    requests = [Request(prompts[index], 1, (index,), int(limit)) for index, limit in enumerate(limits)]
    began = time.perf_counter()
    groups = sampler.sample(requests, Sampling(max_new_tokens=int(max(limits))))
    return sum(len(reply.ids) for (reply,) in groups) / (time.perf_counter() - began)


def _rollouts(shape: Shape, device: str, is_toy: bool) -> Iterator[Result]:
    limits, prompt = ((2, 5, 8), 8) if is_toy else (np.linspace(32, 1024, 256).round(), 96)
    with sampling_from(shape, device) as (lm, sampler):
        bandwidth = copy_bandwidth(lm.engine.world, is_toy)
        # An embedding is only looked into, unless it is also the LM head.
        unread = 0 if shape.is_tied else lm.model.get_input_embeddings().weight.nbytes
        read = sum(weight.nbytes for weight in lm.model.parameters()) - unread
        _, alone = (tokens_per_second(sampler, [max(limits) // 4], prompt) for _ in range(2))
        yield {"one_reply": alone, "share": alone * read / bandwidth}
        for rollout in ("first", "next"):  # the first also compiles kernels and captures graphs
            yield {rollout: tokens_per_second(sampler, limits, prompt)}
