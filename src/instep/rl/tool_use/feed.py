"""The feed that advances episodes independently: each goes on as soon as what it waits for is done."""

import math
import time
from collections.abc import Callable, Generator, Sequence
from typing import Generic, TypeVar

from instep.distributed.world import World
from instep.engine.events import WaitEvent
from instep.engine.report import WorkDroppedError
from instep.errors import InputError
from instep.lm.sampling import Sampler
from instep.lm.sampling.state import Batch, ReplyState
from instep.rl.tool_use.pool import Job, Pool

Result = TypeVar("Result")
Awaited = Sequence[ReplyState | Job]
Steps = Generator[Awaited, None, Result]
"""An episode, or a part of one. It yields the reply or the jobs that it waits for."""

_HEARTBEAT_SECONDS = 0.25
_TIMEOUT_FRACTION = 1 / 4
"""The ranks meet this often within the world's time-out, so that none gives up on another whose tools are slow."""


def run_episodes(
    episodes: Sequence[Steps[Result]], sampler: Sampler, pool: Pool, world: World, step: int
) -> list[Result]:
    """Run this rank's episodes to their ends, and give those of all ranks. An `InputError` is raised on all."""
    feed = _Feed(episodes, pool, lambda: world.hooks.emit(WaitEvent("wait", step)))
    try:
        while True:
            is_dropped = False
            try:
                feed.wait_for_turns(time.monotonic() + _HEARTBEAT_SECONDS)
            except WorkDroppedError:
                is_dropped = True
            own = feed.error, is_dropped, feed.finished, feed.finished or bool(feed.states)
            errors, drops, finished, ready = zip(*world.all_gather_object(own), strict=True)
            if error := next(filter(None, errors), None):
                raise error
            if any(drops):
                raise WorkDroppedError("The current episodes were dropped on request.")
            if all(finished):
                return [result for results in world.all_gather_object(feed.results()) for result in results]
            if all(ready):  # a rank that began with no turn would sit idle until the ranks next meet
                feed.closes_at = time.monotonic() + (world.timeout * _TIMEOUT_FRACTION if world.size > 1 else math.inf)
                sampler.follow(feed)
    finally:
        pool.cancel()


class _Feed(Generic[Result]):
    """A sampler's `Feed`, over one rank's episodes."""

    def __init__(self, episodes: Sequence[Steps[Result]], pool: Pool, on_wait: Callable[[], None]) -> None:
        self._episodes, self._pool, self._on_wait = episodes, pool, on_wait
        self._awaited: dict[Steps[Result], Awaited] = dict.fromkeys(episodes, ())
        self._results: dict[Steps[Result], Result] = {}
        self._cached: dict[Steps[Result], ReplyState] = {}
        """Each episode's last turn, whose KV cache is kept for the next."""
        self._unwanted: list[ReplyState] = []
        self.batch_size = len(episodes)
        self.states: list[ReplyState] = []
        self.error: InputError | None = None
        self.closes_at = 0.0

    @property
    def finished(self) -> bool:
        return not self._awaited

    def results(self) -> list[Result]:
        return [self._results[episode] for episode in self._episodes]

    def after_step(self, batch: Batch) -> bool:
        batch.add(self.wait_for_turns(self.closes_at))
        while self._unwanted:
            batch.abort(self._unwanted.pop())
        return self.error is None and time.monotonic() < self.closes_at

    def wait_for_turns(self, deadline: float) -> list[ReplyState]:
        """Advance the episodes, and give their new turns. Waits only while there is nothing to decode."""
        new = self._advance(0)
        while not (self.states or self.finished or self.error) and time.monotonic() < deadline:
            self._on_wait()
            new += self._advance(_HEARTBEAT_SECONDS)
        return new

    def _advance(self, seconds: float) -> list[ReplyState]:
        self._pool.poll(seconds)
        new = []
        while not self.error and (due := [e for e, awaited in self._awaited.items() if all(a.done for a in awaited)]):
            for episode in due:
                new += self._resume(episode)
            self._pool.poll(0)  # so that their calls run during the next step
        self.states[:] = [state for state in (*self.states, *new) if not state.done]
        return new

    def _resume(self, episode: Steps[Result]) -> list[ReplyState]:
        try:
            awaited = self._awaited[episode] = next(episode)
        except StopIteration as stop:
            self._results[episode] = stop.value
            del self._awaited[episode]
            if last := self._cached.pop(episode, None):
                self._unwanted.append(last)
        except InputError as error:
            self.error = self.error or error
        else:
            if isinstance(turn := awaited[0], ReplyState):
                turn.keeps_cache, turn.previous = True, self._cached.get(episode)
                self._cached[episode] = turn
                return [turn]
        return []
