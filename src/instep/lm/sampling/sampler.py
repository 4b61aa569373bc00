"""The sampler that runs in the training processes, on the weights that are being trained.

It picks a decoder, partitions the replies among the ranks, sizes the batch, and recovers when memory runs out.
"""

import gc
import math
import sys
from collections.abc import Callable, Sequence
from functools import partial
from itertools import islice
from typing import Protocol

import numpy as np
import torch

from instep.data.tokenized.sequence import TokenSequence
from instep.devices.ops.paged_attention import PAGE
from instep.engine.events import EngineEvent
from instep.engine.report import ItemTooLargeError, NonFiniteError
from instep.errors import InputError, InstepError
from instep.lm.forward.attention import short_spans
from instep.lm.model import LanguageModel
from instep.lm.sampling.decoding import CachedDecoder
from instep.lm.sampling.hf_generate import GenerateDecoder
from instep.lm.sampling.interface import Reply, Request, Sampling
from instep.lm.sampling.state import BatchLimits, Decoder, Feed, ReplyState, initial_states, run_batch
from instep.notices import notice
from instep.text import counted

_MEMORY_FRACTION = 0.7
"""Of what is free, for the KV cache and the logits. The rest is for prefill, and for the copy of a layer that grows."""
_SHORT_REPLY = 256
"""A batch has room for no more logits than the KV cache has for replies of this many tokens, prompts included."""
_BYTES_PER_LOGIT = 20
"""Sampling a token holds about five fp32 copies of its logits."""
_BATCH_SIZE_DIVISOR = 4
"""The device's fastest micro-batch, in tokens, over the largest decode batch.

Beyond that batch size decoding gets no faster, and replies of uneven length waste more.
"""

_PROBE_LENGTHS = (PAGE - 1, 6)
_PROBE_TOKENS = 3
_PROBE_TOLERANCES = {"fp32": 2e-4, "fp16": 0.03, "bf16": 0.2}
"""For the mean difference, relative to the log-probabilities' standard deviation where that is above 1."""


class Sampler(Protocol):
    """Anything that samples replies from a model's current weights.

    Callers know nothing else of a sampler, so an outside engine can take the place of instep's own. It needs only a
    `Batch`: `initial_states` and `run_batch` then make both of these calls.
    """

    def sample(
        self, requests: Sequence[Request], settings: Sampling, on_token: Callable[[int], None] | None = None
    ) -> list[list[Reply]]:
        """Each request's replies under the weights as they are now. Every rank makes the same call and gets them all.

        `on_token` is called with each token as it is sampled, on the rank that sampled it.
        """

    def follow(self, feed: Feed) -> None:
        """Decode turns as they come, until none is left or the feed closes the batch. Each rank has its own feed."""


def make_sampler(policy: LanguageModel) -> "InProcessSampler":
    """The fastest sampler that gives this model's own log-probabilities. Every rank calls it."""
    sampler = cached_sampler(policy)
    if not isinstance(sampler, str):
        return sampler
    notice(f"This model samples through its own KV cache, which is slower: {sampler}.")
    batched = GenerateDecoder(policy.model, policy.engine.world, batched=True)
    if not (obstacle := _probe_all_ranks(batched, policy)):
        return InProcessSampler(policy, batched)
    notice(f"This model samples one reply at a time, which is slower still: {obstacle}.")
    return InProcessSampler(policy, GenerateDecoder(policy.model, policy.engine.world, batched=False))


def cached_sampler(policy: LanguageModel) -> "InProcessSampler | str":
    """The sampler over instep's own KV cache, or why this model can't have it."""
    if not policy.forward.fast_paths.packing:
        return "it can't run packed rows"
    if (getattr(policy.model.config.get_text_config(), "attention_chunk_size", None) or 0) % PAGE:
        return f"its attention's chunks are no multiple of the KV cache's pages of {PAGE} tokens"
    decoder = CachedDecoder(policy.model, policy.engine.world, policy.forward)
    with short_spans(policy.model, chunk=PAGE):
        return _probe_all_ranks(decoder, policy) or InProcessSampler(policy, decoder)


class InProcessSampler:
    """A `Sampler` that runs a decoder on each rank, through the model's engine."""

    def __init__(self, policy: LanguageModel, decoder: Decoder) -> None:
        self._engine, self._world = policy.engine, policy.engine.world
        self._decoder = decoder
        self._logit_bytes = policy.model.get_input_embeddings().num_embeddings * _BYTES_PER_LOGIT
        fastest = self._world.accelerator.fastest_micro_tokens
        self._ceiling = BatchLimits(fastest // _BATCH_SIZE_DIVISOR, fastest, sys.maxsize)
        """Lowered for good when memory runs out."""
        self._latest = self._ceiling
        """The limits of the latest batch, which free memory may have kept below the ceiling."""

    def sample(
        self, requests: Sequence[Request], settings: Sampling, on_token: Callable[[int], None] | None = None
    ) -> list[list[Reply]]:
        """See `Sampler`. To the engine this is one micro-batch, so each step emits an event that a stop can act on."""
        replies = iter(self._run(initial_states(requests, settings, on_token)))
        return [list(islice(replies, request.count)) for request in requests]

    def follow(self, feed: Feed) -> None:
        self._run(feed.states, feed)

    def _run(self, states: Sequence[ReplyState], feed: Feed | None = None) -> list[Reply]:
        """Each rank takes an equal, consecutive slice, so few prompts are prefilled on two ranks."""
        world, engine = self._world, self._engine
        start, stop = (math.ceil(len(states) * rank / world.size) for rank in (world.rank, world.rank + 1))
        local = states if feed else states[start:stop]
        notices: list[str] = []
        work = partial(self._decode_local, local, feed, notices)
        with engine.gathered() as gathered:
            while True:
                try:
                    results = engine.map(range(world.size), partial(work, gathered), divided=False)
                    break
                except ItemTooLargeError as error:  # the engine sees one item a rank, which it can't split
                    rank = error.index
                shrunk = world.rank == rank and self._shrink(local, notices)
                if not any(world.all_gather_object(shrunk)):
                    longest = max(world.all_gather_object(max((state.max_length for state in states), default=0)))
                    raise InputError(
                        f"Sampling a single reply of up to {longest:,} tokens, prompt included, does not fit in rank "
                        f"{rank}'s memory. Lower --max-new-tokens, shorten the prompts, or give each rank more memory."
                    )
        for _, texts in results:
            for text in texts:
                notice(text)
                engine.retries += 1
        return [reply for replies, _ in results for reply in replies]

    def _decode_local(
        self, states: Sequence[ReplyState], feed: Feed | None, notices: list[str], gathered: bool, *_: object
    ) -> list[tuple[list[Reply], list[str]]]:
        """Finish this rank's replies. After running out of memory they go on where they were, in a smaller batch.

        Unless the weights are `gathered`, the other ranks then wait in an all-gather. So the error goes to the engine,
        which releases them.
        """
        accelerator = self._world.accelerator
        announce = partial(self._world.hooks.emit, EngineEvent("map", self._engine.steps, self._engine))
        while unfinished := [state for state in states if not state.done]:
            try:
                limits = self._fitting_limits(unfinished, feed.batch_size if feed else len(unfinished))
                _decode(self._decoder, unfinished, limits, gathered, announce, feed)
                break
            except Exception as error:
                at_fault = feed.states if feed else unfinished
                if not (gathered and accelerator.is_out_of_memory(error) and self._shrink(at_fault, notices)):
                    raise
            gc.collect()
            accelerator.release_memory()
        return [([Reply(state.ids, state.log_probs, state.ended) for state in states], notices)]

    def _shrink(self, states: Sequence[ReplyState], notices: list[str]) -> bool:
        """Halve the limits. False if the batch was down to one reply already."""
        at_once = min(self._latest.batch_size, len(states))
        if at_once <= 1:
            return False
        tokens = (max(1, limit // 2) for limit in (self._latest.prefill_tokens, self._latest.cache_tokens))
        self._ceiling = self._latest = BatchLimits(at_once // 2, *tokens)
        notices.append(
            f"Rank {self._world.rank} ran out of memory while sampling {at_once} replies at a time. "
            f"It goes on with {counted(self._ceiling.batch_size, 'reply', 'replies')} at a time."
        )
        return True

    def _fitting_limits(self, states: Sequence[ReplyState], count: int) -> BatchLimits:
        """Share the free memory between the logits, any recurrent states and the KV cache."""
        memory = _MEMORY_FRACTION * self._world.accelerator.memory().available
        wanted = min(self._ceiling.batch_size, 1 << (count - 1).bit_length())
        token_bytes = max(1, self._decoder.bytes_per_token)  # a model may have no attention at all
        fixed_bytes = self._logit_bytes + self._decoder.bytes_per_reply
        reply_bytes = fixed_bytes + token_bytes * min(_SHORT_REPLY, *(state.max_length for state in states))
        batch_size = max(1, min(wanted, int(memory / reply_bytes)))
        cache_tokens = min(self._ceiling.cache_tokens, (memory - batch_size * fixed_bytes) / token_bytes)
        own_tokens = (self._engine.memory_plan.map_cost or math.inf) / self._engine.mesh.context_parallel
        prefill_tokens = min(self._ceiling.prefill_tokens, max(1, own_tokens))
        self._latest = BatchLimits(batch_size, int(prefill_tokens), max(1, int(cache_tokens)))
        return self._latest


def _decode(
    decoder: Decoder,
    states: Sequence[ReplyState],
    limits: BatchLimits,
    gathered: bool,
    after_pass: Callable[[], None],
    feed: Feed | None = None,
) -> None:
    with decoder.batch(limits, gathered=gathered, after_pass=after_pass) as batch:
        run_batch(batch, states, feed)


def _probe_all_ranks(decoder: Decoder, policy: LanguageModel) -> str | None:
    """Why the decoder can't be used, if the probe fails on any rank."""
    engine = policy.engine
    with engine.gathered() as gathered:
        found = engine.map(range(engine.world.size), lambda *_: [_probe(decoder, policy, gathered)], divided=False)
    return next(filter(None, found), None)


def _probe(decoder: Decoder, policy: LanguageModel, gathered: bool) -> str | None:
    """Check the decoder against training's forward pass, and say what is wrong, if anything.

    It samples a few tokens after prompts of unequal length, and the two must give the same log-probabilities.
    """
    world, forward = policy.engine.world, policy.forward.divided_among(None)
    vocabulary = policy.model.get_input_embeddings().num_embeddings
    ids = np.random.RandomState(0).randint(vocabulary // 8, vocabulary // 2, (len(_PROBE_LENGTHS), max(_PROBE_LENGTHS)))
    settings = Sampling(max_new_tokens=_PROBE_TOKENS)
    requests = [Request(prompt[:n], key=(n,)) for prompt, n in zip(ids, _PROBE_LENGTHS, strict=True)]
    states = initial_states(requests, settings)
    try:
        _decode(decoder, states, BatchLimits(len(states), ids.size, sys.maxsize), gathered, lambda: None)
    except NonFiniteError:
        return "the faster way gave logits that are not finite"
    except Exception as error:  # whatever a model makes of a call that it was not written for
        if isinstance(error, InstepError) or world.accelerator.is_out_of_memory(error):
            raise
        first_line = str(error).strip().partition("\n")[0]
        return f"the faster way raised {type(error).__name__}: {first_line}"
    sequences = [
        TokenSequence(np.array(state.tokens()), (np.arange(state.length) >= len(state.prompt)).astype(np.float32))
        for state in states
    ]
    expected = torch.cat(forward.log_probs(policy.model, forward.load(sequences))).cpu()
    difference = float((torch.tensor([state.log_probs for state in states]).flatten() - expected).abs().mean())
    if difference <= _PROBE_TOLERANCES[policy.engine.precision] * max(1.0, float(expected.std())):
        return None
    return f"the faster way changed the log-probabilities of its replies by {difference:.1g}"
