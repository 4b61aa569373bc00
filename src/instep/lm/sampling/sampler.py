"""The sampler on a policy's own weights: it deals the rows, sizes the batch, and recovers when memory runs out."""

import gc
from collections.abc import Callable, Sequence
from functools import partial
from itertools import islice
from typing import Protocol

import numpy as np
import torch

from instep.data.rows import Sequence as TokenSequence
from instep.engine.report import ItemTooLargeError
from instep.errors import InputError, InstepError
from instep.lm.policy import Policy
from instep.lm.probe import short_window
from instep.lm.sampling.choice import Chooser
from instep.lm.sampling.decoding import CachedDecoder
from instep.lm.sampling.fallback import GeneratingDecoder
from instep.lm.sampling.interface import Reply, Request, Sampler, Sampling
from instep.lm.sampling.rows import Room, Row, make_rows
from instep.notices import notice
from instep.text import counted

# Of the free memory. The rest is for a pass over prompts, and for the copy of a layer's cache while it grows.
_CACHE_SHARE = 0.7
# Choosing a token holds about five fp32 copies of a row's logits.
_BYTES_PER_LOGIT = 20
_TOKENS_PER_ROW = 4
"""Of the device's fastest pass. Beyond that many rows decoding gets no faster, and uneven rows waste more."""

_PROBE_LENGTHS = (9, 6)
_PROBE_TOKENS = 3
# Relative to the spread of the log-probabilities.
_PROBE_TOLERANCES = {"fp32": 5e-4, "fp16": 0.05, "bf16": 0.3}


class Decoder(Protocol):
    bytes_per_token: int

    def decode(self, rows: Sequence[Row], chooser: Chooser, room: Room, *, whole: bool) -> None:
        """Continue the rows until all are done. `whole` says that the weights stay in place between passes."""


def make_sampler(policy: Policy) -> Sampler:
    """The fastest sampler that gives this model's own log-probabilities. Every rank calls it."""
    if not isinstance(sampler := cached_sampler(policy), str):
        return sampler
    notice(f"This model samples through its own cache, which is slower: {sampler}.")
    model, world = policy.model, policy.engine.world
    batched = GeneratingDecoder(model, world, batched=True)
    if not (obstacle := _obstacle(batched, policy)):
        return PolicySampler(policy, batched)
    notice(f"This model samples one reply at a time, which is slower still: {obstacle}.")
    return PolicySampler(policy, GeneratingDecoder(model, world, batched=False))


def cached_sampler(policy: Policy) -> Sampler | str:
    """The sampler over instep's own cache, or why this model can't have it."""
    route = policy.forward.route
    if not route.packing:
        return "it can't run packed rows"
    decoder = CachedDecoder(policy.model, policy.engine.world, sharing=route.sharing)
    with short_window(policy.model.config.get_text_config()):
        return _obstacle(decoder, policy) or PolicySampler(policy, decoder)


class PolicySampler:
    def __init__(self, policy: Policy, decoder: Decoder) -> None:
        self._model, self._engine, self._world, self._decoder = (
            policy.model,
            policy.engine,
            policy.engine.world,
            decoder,
        )
        self._most: Room | None = None
        """What this rank is down to since it ran out of memory."""

    def sample(
        self, requests: Sequence[Request], settings: Sampling, on_token: Callable[[int], None] | None = None
    ) -> list[list[Reply]]:
        replies = iter(self._run(make_rows(requests, settings), Chooser(settings, self._world, on_token)))
        return [list(islice(replies, request.count)) for request in requests]

    def _run(self, rows: Sequence[Row], chooser: Chooser) -> list[Reply]:
        """Ranks take equal runs of the rows, so a group is divided only where a run ends inside it."""
        world, engine = self._world, self._engine
        share = rows[-(-len(rows) * world.rank // world.size) : -(-len(rows) * (world.rank + 1) // world.size)]
        notices: list[str] = []
        with engine.gathered() as whole:
            lockstep = not whole and world.size > 1
            work = partial(self._work, share, chooser, notices, whole)
            while True:
                shrinkings = len(notices)
                try:
                    results = engine.map(range(world.size), work)
                    break
                except ItemTooLargeError as error:
                    # The engine sees one item a rank and gives up, but in lockstep that item may have just shrunk.
                    if not lockstep or not any(world.all_gather_object(len(notices) > shrinkings)):
                        raise InputError(
                            f"Sampling a single reply of up to {max(row.longest for row in rows):,} tokens, prompt "
                            f"included, does not fit in rank {error.index}'s memory. Lower --max-new-tokens, shorten "
                            "the prompts, or give the process more memory."
                        ) from None
        for text in (text for _, texts in results for text in texts):
            notice(text)
            engine.retries += not lockstep  # in lockstep the engine has counted them
        return [reply for replies, _ in results for reply in replies]

    def _work(
        self, rows: Sequence[Row], chooser: Chooser, notices: list[str], whole: bool, *_: object
    ) -> list[tuple[list[Reply], list[str]]]:
        """After running out of memory the rows go on from the tokens that they have, fewer at a time."""
        accelerator = self._world.accelerator
        while unfinished := [row for row in rows if not row.done]:
            room = self._room(unfinished)
            try:
                self._decoder.decode(unfinished, chooser, room, whole=whole)
                break
            except Exception as error:
                at_once = min(room.rows, len(unfinished))
                if not accelerator.is_out_of_memory(error) or at_once == 1:
                    raise
                self._most = Room(at_once, room.prompt_tokens).halved()
                notices.append(
                    f"Rank {self._world.rank} ran out of memory while sampling {at_once} replies at a time. "
                    f"It goes on with {counted(self._most.rows, 'reply', 'replies')} at a time."
                )
                if (
                    not whole and self._world.size > 1
                ):  # the others wait inside the failed pass, and only the engine can release them
                    raise
            gc.collect()
            accelerator.release_memory()
        return [([Reply(row.ids, row.log_probs, row.ended) for row in rows], notices)]

    def _room(self, rows: Sequence[Row]) -> Room:
        accelerator = self._world.accelerator
        tokens = accelerator.round_size(max(row.longest for row in rows))
        vocabulary = self._model.get_input_embeddings().num_embeddings
        row_bytes = tokens * self._decoder.bytes_per_token + vocabulary * _BYTES_PER_LOGIT
        fitting = int(_CACHE_SHARE * accelerator.memory().available / row_bytes)
        most = self._most or Room(
            accelerator.fastest_micro_tokens // _TOKENS_PER_ROW,
            int(self._engine.memory_plan.map_cost or accelerator.fastest_micro_tokens),
        )
        return Room(max(1, min(fitting, most.rows)), most.prompt_tokens)


def _obstacle(decoder: Decoder, policy: Policy) -> str | None:
    """Why any rank can't use the decoder."""
    engine = policy.engine
    with engine.gathered() as whole:
        found = engine.map(range(engine.world.size), lambda *_: [_own_obstacle(decoder, policy, whole)])
    return next(filter(None, found), None)


def _own_obstacle(decoder: Decoder, policy: Policy, whole: bool) -> str | None:
    """It samples a few tokens after prompts of unequal length, and training's forward pass scores them."""
    model, world, forward = policy.model, policy.engine.world, policy.forward
    vocabulary = model.get_input_embeddings().num_embeddings
    ids = np.random.RandomState(0).randint(vocabulary // 8, vocabulary // 2, (len(_PROBE_LENGTHS), max(_PROBE_LENGTHS)))
    settings = Sampling(max_new_tokens=_PROBE_TOKENS)
    rows = make_rows([Request(row[:n], key=(n,)) for row, n in zip(ids, _PROBE_LENGTHS, strict=True)], settings)
    try:
        decoder.decode(rows, Chooser(settings, world), Room(len(rows), ids.size), whole=whole)
    except Exception as error:  # whatever a model makes of a call that it was not written for
        if isinstance(error, InstepError) or world.accelerator.is_out_of_memory(error):
            raise
        return f"the faster way raised {type(error).__name__}: {str(error).strip().partition(chr(10))[0]}"
    sequences = [
        TokenSequence(np.array(row.tokens()), (np.arange(row.length) >= len(row.prompt)).astype(np.float32))
        for row in rows
    ]
    expected = torch.cat(forward.log_probs(model, forward.load(sequences))).cpu()
    difference = float((torch.tensor([row.log_probs for row in rows]).flatten() - expected).abs().max())
    if difference <= _PROBE_TOLERANCES[policy.engine.precision] * max(1.0, float(expected.std())):
        return None
    return f"the faster way changed the log-probabilities of its replies by {difference:.1g}"
