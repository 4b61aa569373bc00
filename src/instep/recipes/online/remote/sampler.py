"""The sampler behind --rollout-url: it keeps a server on the policy's weights, and outlasts that server's restarts."""

import hashlib
import math
import os
import secrets
import time
from collections.abc import Callable, Sequence
from contextlib import ExitStack, suppress
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any, TypeVar

import numpy as np

from instep import files
from instep.distributed.rank_zero import on_every_rank, on_rank_zero
from instep.engine.events import WaitEvent
from instep.errors import InputError, InstepError, StoppedError
from instep.lm.hf.saving import WriteError, write_errors
from instep.lm.sampling import Reply, Request, Sampling
from instep.lm.sampling.state import Feed, ReplyState, initial_states, run_batch
from instep.notices import notice
from instep.recipes.harness.algorithm import Setup
from instep.recipes.online.remote.batch import RemoteBatch, Requests
from instep.recipes.online.remote.check import WeightsCheck
from instep.recipes.online.remote.client import RolloutClient, ServedPolicy, ServerLostError
from instep.recipes.online.remote.config import RemoteConfig
from instep.recipes.online.remote.weights import WeightWriter
from instep.training.run.host_checks import require_shared_folder

Result = TypeVar("Result")

_PROBE_REPLIES, _PROBE_TOKENS = 8, 24
_MOST_LOSSES = 5
"""In one rollout. A server that keeps coming back may be failing on these very requests."""
_SECONDS_BETWEEN_KNOCKS = 0.25


class RemoteSampler:
    """A `Sampler` whose replies come from a server. Every rank makes the same calls, and sends its own requests.

    Making one tries all routes with the weights as they are, so that a wrong server shows before the run begins.
    """

    def __init__(self, setup: Setup[Any], settings: Sampling) -> None:
        config: RemoteConfig = setup.config
        assert setup.run is not None and config.rollout_url is not None
        self._config, self._world, self._policy = config, setup.world, setup.policy
        if config.rollout_merged and not setup.spec.lora:
            raise InputError("--rollout-merged is for LoRA. This run trains all weights, and sends them whole anyway.")
        self._client = RolloutClient(config.rollout_url, self._policy.model.get_input_embeddings().num_embeddings)
        self._writer = WeightWriter(self._policy, setup.spec, merged=config.rollout_merged)
        # It is the run's own, so runs can share a folder, and a resume replaces what a killed start has left.
        name = f"rollouts-{hashlib.sha256(os.fsencode(setup.run.path.resolve())).hexdigest()[:12]}"
        self._name: str = self._world.broadcast_object(name)
        self._home = Path(config.rollout_folder or setup.run.path).expanduser().resolve()
        self._files = ExitStack()
        self._missing_folders = [each for each in (self._home, *self._home.parents) if not os.path.lexists(each)]
        self._served: ServedPolicy | None = None
        self._served_steps: int | None = None
        """The engine's count for the weights that the server has, and was checked on."""
        self._check: WeightsCheck | None = None
        has_work = on_rank_zero(self._world, setup.run.has_work)
        try:
            self._recovering(partial(self._try_out, setup, settings))
        except BaseException as error:
            self.close()
            if type(error) is StoppedError and not has_work:
                raise InputError(f"{error} Start it, or correct --rollout-url.") from None
            raise
        if self._writer.writes_adapter:  # the server needs its files, and the run's folder is swept as the run begins
            self._served_steps = None

    def sample(
        self, requests: Sequence[Request], settings: Sampling, on_token: Callable[[int], None] | None = None
    ) -> list[list[Reply]]:
        states = initial_states(requests, settings, on_token)
        self._recovering(self.sync, partial(self._decode, self._own(states)))
        replies = iter(self._gathered(states))
        return [list(islice(replies, request.count)) for request in requests]

    def follow(self, feed: Feed) -> None:
        self._recovering(self.sync, lambda: self._decode(feed.states, feed))

    def sync(self) -> None:
        """Give the server the policy's weights and check it on them, unless it has them already."""
        if self._served_steps != self._policy.engine.steps:
            self._recovering(self._publish, self._require_current)

    def close(self) -> None:
        """Take the run's adapter off the server, and delete its files and the folders that were made for them."""
        if self._world.rank != 0:
            return
        with self._files:
            if self._served and self._served.version is None:
                self._client.unload_adapter(self._served.name)
        for folder in self._missing_folders:
            with suppress(OSError):  # another run has files there
                folder.rmdir()

    def _recovering(self, *stages: Callable[[], None]) -> None:
        """Run the stages, and again from the first whenever the server was lost and has come back."""
        for _ in range(_MOST_LOSSES):
            try:
                for stage in stages:
                    stage()
                return
            except ServerLostError as error:
                loss = str(error)
            self._served_steps = None
            notice(f"{loss} Waiting for it, for up to {self._config.rollout_wait:g} seconds.")
            on_every_rank(self._world, self._wait_for_health)
        raise StoppedError(f"{loss} It was lost {_MOST_LOSSES} times in one rollout.")

    def _wait_for_health(self) -> None:
        deadline = time.monotonic() + self._config.rollout_wait
        while True:
            time.sleep(_SECONDS_BETWEEN_KNOCKS)
            self._announce_wait()
            try:
                return self._client.require_health()
            except ServerLostError as error:
                if time.monotonic() >= deadline:
                    waited = f"--rollout-wait of {self._config.rollout_wait:g} seconds"
                    raise StoppedError(f"{error} It was given its {waited}.") from None

    def _try_out(self, setup: Setup[Any], settings: Sampling) -> None:
        rows, held_out = setup.data.train, setup.data.held_out
        _, limit = self._ask(self._client.base_model)
        longest = int(max(part.lengths.max() for part in (rows, held_out) if len(part))) + settings.max_new_tokens
        if setup.agent:  # tools' results may fill all the room
            longest = setup.tokenizer.max_length
        if limit < longest:
            raise InputError(
                f"{self._client.subject} takes {limit:,.0f} tokens, and a prompt with its reply may have "
                f"{longest:,}. Raise its --max-model-len, or lower --max-length."
            )
        self._publish()
        shortest = np.resize(np.argsort(rows.lengths, kind="stable")[:_PROBE_REPLIES], _PROBE_REPLIES)
        prompts = [rows[int(row)][0].ids.tolist() for row in shortest]
        length = int(min(_PROBE_TOKENS, min(limit, setup.tokenizer.max_length) - max(map(len, prompts)) - 1))
        plain = Sampling(temperature=settings.temperature, max_new_tokens=max(1, length))
        states = initial_states([Request(ids, key=("probe", place)) for place, ids in enumerate(prompts)], plain)
        self._decode(self._own(states))
        replies = self._gathered(states)
        probe = [(prompt, reply.ids) for prompt, reply in zip(prompts, replies, strict=True)]
        self._check = WeightsCheck(self._policy, probe, self._client.subject)
        self._require_current()
        if settings.temperature != 1:
            self._check.require_temperature([each for one in replies for each in one.log_probs], settings.temperature)

    def _publish(self) -> None:
        try:
            folder = self._home / on_rank_zero(self._world, self._new_folder)
            require_shared_folder(self._world, folder, "--rollout-folder")
            self._writer.write(folder)
            on_rank_zero(self._world, partial(_share, folder))
        except WriteError as error:
            raise InputError(
                f"Can't write the server's weights in {self._home}: {error}. Name another --rollout-folder."
            ) from error
        if self._writer.writes_adapter:  # its files stay, since vLLM reads an evicted adapter again
            self._served = self._ask(partial(self._client.load_adapter, folder, self._name))
        else:
            with self._files:
                self._served = self._ask(lambda: self._client.load_weights(folder, secrets.token_hex(8)))

    @write_errors()
    def _new_folder(self) -> str:
        self._files.close()
        return self._files.enter_context(files.staging(self._home / self._name)).name

    def _require_current(self) -> None:
        assert self._check is not None and self._served is not None
        scores = self._ask(partial(self._client.score, self._served, self._check.sequences))
        advice = "Read its log for weights that it left out. A quantized server needs a higher tolerance."
        if self._writer.writes_adapter:
            advice = "It must serve the adapter's base as it is. For a quantized base, pass --rollout-merged."
        self._check.require_current(scores, self._config.rollout_tolerance, advice)
        self._served_steps = self._policy.engine.steps

    def _decode(self, states: Sequence[ReplyState], feed: Feed | None = None) -> None:
        """Finish this rank's replies. Every rank raises what one has met, and a lost server only if that is all."""

        def decode() -> InstepError | None:
            assert self._served is not None
            try:
                with self._requests() as requests:
                    run_batch(RemoteBatch(requests, self._served), [state for state in states if not state.done], feed)
            except InstepError as error:
                return error
            return None

        # A feed forks processes, so it stays on this thread. It closes the batch before any rank would time out.
        outcomes = self._world.all_gather_object(decode()) if feed else on_every_rank(self._world, decode)
        if problems := [each for each in outcomes if each is not None]:
            raise min(problems, key=lambda each: isinstance(each, ServerLostError))

    def _own(self, states: list[ReplyState]) -> list[ReplyState]:
        """This rank's slice. A group's replies stay together, so that the server meets them one after another."""
        world = self._world
        start, stop = (math.ceil(len(states) * rank / world.size) for rank in (world.rank, world.rank + 1))
        return states[start:stop]

    def _gathered(self, states: list[ReplyState]) -> list[Reply]:
        own = [Reply(state.ids, state.log_probs, state.ended) for state in self._own(states)]
        return [reply for replies in self._world.all_gather_object(own) for reply in replies]

    def _ask(self, call: Callable[[], Result]) -> Result:
        """One call of the client, made by rank 0 for all."""

        def ask() -> Result:
            with self._requests() as requests:
                return requests.result(call)

        return on_rank_zero(self._world, ask)

    def _requests(self) -> Requests:
        concurrency = max(1, self._config.rollout_concurrency // self._world.size)
        return Requests(self._client, concurrency, self._config.rollout_wait, self._announce_wait)

    def _announce_wait(self) -> None:
        self._world.hooks.emit(WaitEvent("wait", self._policy.engine.steps + 1))


@write_errors()
def _share(folder: Path) -> None:
    """safetensors writes files for their owner only, and the server may run as another user."""
    for path in folder.iterdir():
        path.chmod(folder.stat().st_mode & 0o666)
