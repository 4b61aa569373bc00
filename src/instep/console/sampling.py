"""The progress of a job that writes replies."""

import time

from instep.console.messages import say
from instep.text import counted

_QUIET_SECONDS = 30


class SamplingProgress:
    """A line every so often, on rank 0. It counts its own tokens, and takes every other rank to sample as many."""

    def __init__(self, ranks: int) -> None:
        self._ranks, self._tokens = ranks, 0
        self._prompts = ""
        self._said_at = time.monotonic()

    def advance(self, done: int, total: int) -> None:
        if not self._prompts:
            say(f"Answering {counted(total - done, 'prompt')}.")
            self._said_at = time.monotonic()
        self._prompts = f"{done:,} of {total:,} prompts written"

    def count(self, _: int) -> None:
        self._tokens += self._ranks
        if time.monotonic() - self._said_at > _QUIET_SECONDS:
            self._said_at = time.monotonic()
            say(f"  {self._prompts}, about {self._tokens:,} tokens so far")
