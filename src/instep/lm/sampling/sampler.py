"""The sampler on a policy's own weights: it deals the rows, sizes the batch, and recovers when memory runs out."""

import gc
from collections.abc import Callable, Sequence
from functools import partial
from itertools import islice
from typing import Protocol

import numpy as np
import torch

from instep.data.tokenized.sequence import TokenSequence
from instep.engine.events import EngineEvent
from instep.engine.report import ItemTooLargeError, NonFiniteError
from instep.errors import InputError, InstepError
from instep.lm.forward.probe import short_window
from instep.lm.model import LanguageModel
from instep.lm.sampling.decoding import CachedDecoder
from instep.lm.sampling.hf_generate import GeneratingDecoder
from instep.lm.sampling.interface import Reply, Request, Sampler, Sampling
from instep.lm.sampling.next_token import Chooser
from instep.lm.sampling.state import Room, Row, make_rows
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
# For the mean difference, relative to the spread of the log-probabilities where that is above 1.
_PROBE_TOLERANCES = {"fp32": 2e-4, "fp16": 0.03, "bf16": 0.2}


class Decoder(Protocol):
    bytes_per_token: int

    def decode(self, rows: Sequence[Row], chooser: Chooser, room: Room, *, whole: bool) -> None:
        """Continue the rows until all are done. `whole` says that the weights stay in place between passes."""


def make_sampler(policy: LanguageModel) -> Sampler:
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


def cached_sampler(policy: LanguageModel) -> Sampler | str:
    """The sampler over instep's own cache, or why this model can't have it."""
    fast_paths = policy.forward.fast_paths
    if not fast_paths.packing:
        return "it can't run packed rows"
    decoder = CachedDecoder(policy.model, policy.engine.world, sharing=fast_paths.sharing)
    with short_window(policy.model.config.get_text_config()):
        return _obstacle(decoder, policy) or PolicySampler(policy, decoder)


class PolicySampler:
    def __init__(self, policy: LanguageModel, decoder: Decoder) -> None:
        self._model, self._engine, self._world = policy.model, policy.engine, policy.engine.world
        self._decoder = decoder
        fastest = self._world.accelerator.fastest_micro_tokens
        self._most = self._latest = Room(fastest // _TOKENS_PER_ROW, fastest)
        """The limit, which shrinks when memory runs out, and what the latest rows were given within it."""

    def sample(
        self, requests: Sequence[Request], settings: Sampling, on_token: Callable[[int], None] | None = None
    ) -> list[list[Reply]]:
        # To the engine all this is one pass, and a stop signal should not have to wait for its end.
        announce = partial(self._world.hooks.emit, EngineEvent("map", self._engine.steps, self._engine))
        replies = iter(self._run(make_rows(requests, settings), Chooser(settings, self._world, on_token, announce)))
        return [list(islice(replies, request.count)) for request in requests]

    def _run(self, rows: Sequence[Row], chooser: Chooser) -> list[Reply]:
        """Ranks take equal runs of the rows, so a group is divided only where a run ends inside it."""
        world, engine, notices = self._world, self._engine, list[str]()
        share = rows[-(-len(rows) * world.rank // world.size) : -(-len(rows) * (world.rank + 1) // world.size)]
        with engine.gathered() as whole:
            while True:
                try:
                    results = engine.map(range(world.size), partial(self._work, share, chooser, notices, whole))
                    break
                except ItemTooLargeError as error:  # the engine sees one item a rank, which it can't split
                    rank = error.index
                if not any(world.all_gather_object(world.rank == rank and self._shrink(share, notices))):
                    raise InputError(
                        f"Sampling a single reply of up to {max((row.longest for row in rows), default=0):,} tokens, "
                        f"prompt included, does not fit in rank {rank}'s memory. Lower --max-new-tokens, shorten the "
                        "prompts, or give the process more memory."
                    )
        for text in (text for _, texts in results for text in texts):
            notice(text)
            engine.retries += 1
        return [reply for replies, _ in results for reply in replies]

    def _work(
        self, rows: Sequence[Row], chooser: Chooser, notices: list[str], whole: bool, *_: object
    ) -> list[tuple[list[Reply], list[str]]]:
        """After running out of memory the rows go on from the tokens that they have, fewer at a time."""
        accelerator = self._world.accelerator
        while unfinished := [row for row in rows if not row.done]:
            try:
                self._decoder.decode(unfinished, chooser, self._room(unfinished), whole=whole)
                break
            except Exception as error:
                # Unless the weights are whole, the others wait inside the failed pass. The engine releases them.
                if not (whole and accelerator.is_out_of_memory(error) and self._shrink(unfinished, notices)):
                    raise
            gc.collect()
            accelerator.release_memory()
        return [([Reply(row.ids, row.log_probs, row.ended) for row in rows], notices)]

    def _shrink(self, rows: Sequence[Row], notices: list[str]) -> bool:
        """Halve the latest room, if it held more than one of these rows."""
        at_once = min(self._latest.rows, len(rows))
        if at_once <= 1:
            return False
        self._most = self._latest = Room(at_once, self._latest.prompt_tokens).halved()
        notices.append(
            f"Rank {self._world.rank} ran out of memory while sampling {at_once} replies at a time. "
            f"It goes on with {counted(self._most.rows, 'reply', 'replies')} at a time."
        )
        return True

    def _room(self, rows: Sequence[Row]) -> Room:
        accelerator = self._world.accelerator
        tokens = accelerator.round_size(max(row.longest for row in rows))
        vocabulary = self._model.get_input_embeddings().num_embeddings
        row_bytes = tokens * self._decoder.bytes_per_token + vocabulary * _BYTES_PER_LOGIT
        fitting = int(_CACHE_SHARE * accelerator.memory().available / row_bytes)
        prompt_tokens = min(self._most.prompt_tokens, self._engine.memory_plan.map_cost or self._most.prompt_tokens)
        self._latest = Room(max(1, min(fitting, self._most.rows)), int(prompt_tokens))
        return self._latest


def _obstacle(decoder: Decoder, policy: LanguageModel) -> str | None:
    """Why any rank can't use the decoder."""
    engine = policy.engine
    with engine.gathered() as whole:
        found = engine.map(range(engine.world.size), lambda *_: [_own_obstacle(decoder, policy, whole)])
    return next(filter(None, found), None)


def _own_obstacle(decoder: Decoder, policy: LanguageModel, whole: bool) -> str | None:
    """It samples a few tokens after prompts of unequal length, and training's forward pass scores them."""
    model, world, forward = policy.model, policy.engine.world, policy.forward
    vocabulary = model.get_input_embeddings().num_embeddings
    ids = np.random.RandomState(0).randint(vocabulary // 8, vocabulary // 2, (len(_PROBE_LENGTHS), max(_PROBE_LENGTHS)))
    settings = Sampling(max_new_tokens=_PROBE_TOKENS)
    rows = make_rows([Request(row[:n], key=(n,)) for row, n in zip(ids, _PROBE_LENGTHS, strict=True)], settings)
    try:
        decoder.decode(rows, Chooser(settings, world), Room(len(rows), ids.size), whole=whole)
    except NonFiniteError:
        return "the faster way gave logits that are not finite"
    except Exception as error:  # whatever a model makes of a call that it was not written for
        if isinstance(error, InstepError) or world.accelerator.is_out_of_memory(error):
            raise
        return f"the faster way raised {type(error).__name__}: {str(error).strip().partition(chr(10))[0]}"
    sequences = [
        TokenSequence(np.array(row.tokens()), (np.arange(row.length) >= len(row.prompt)).astype(np.float32))
        for row in rows
    ]
    expected = torch.cat(forward.log_probs(model, forward.load(sequences))).cpu()
    difference = float((torch.tensor([row.log_probs for row in rows]).flatten() - expected).abs().mean())
    if difference <= _PROBE_TOLERANCES[policy.engine.precision] * max(1.0, float(expected.std())):
        return None
    return f"the faster way changed the log-probabilities of its replies by {difference:.1g}"
