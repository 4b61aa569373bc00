"""The agent: a run's tools and environments with their workers, and the rollouts that it plays with them."""

import math
from collections.abc import Callable, Iterable, Sequence
from itertools import islice

from instep.data.chat.tokenizer import ChatTokenizer
from instep.data.prompts import Prompt
from instep.data.schema.records import listed
from instep.distributed.rank_zero import on_every_rank
from instep.distributed.world import World
from instep.errors import InputError
from instep.lm.sampling import Sampler, Sampling
from instep.notices import notice
from instep.rl.rewards.combined import Rewards
from instep.rl.tool_use.config import ToolsConfig, key_and_source
from instep.rl.tool_use.dialogue import Renderer
from instep.rl.tool_use.feed import run_episodes
from instep.rl.tool_use.play import ENVIRONMENT_SECONDS, Key, Play, Shared, value_of
from instep.rl.tool_use.pool import Pool
from instep.rl.tool_use.sources import load_host
from instep.rl.tool_use.transcript import Transcript
from instep.rl.tool_use.worker import Description, Request
from instep.text import printable


class Agent:
    """Plays episodes with the settings' tools and environments. Every rank makes the same calls, and gets all results.

    It holds worker processes, so `close` it. Make it before a model is loaded, of which they would keep a copy.
    """

    def __init__(self, config: ToolsConfig, tokenizer: ChatTokenizer, world: World) -> None:
        self._config, self._renderer, self._world = config, Renderer(tokenizer), world
        self._copies = False
        """Whether transcripts get a copy of their environment, for reward functions."""
        self._told: set[str] = set()
        try:
            host, tools = load_host(config)
            error = None
        except InputError as refusal:
            error = refusal
        if error := next(filter(None, world.all_gather_object(error)), None):
            raise error
        self._pool = Pool(host, config.tool_workers)
        try:
            described = on_every_rank(world, self._describe)[0]
            self.descriptions = described or {None: Description(None, "", tools.schemas, False, False)}
            for description in self.descriptions.values():
                if description.schemas:
                    self._renderer.require_tools(description.schemas)
        except BaseException:
            self.close()
            raise

    @property
    def reward_names(self) -> list[str]:
        """The classes of the environments that give a reward of their own."""
        return list(dict.fromkeys(one.name for one in self.descriptions.values() if one.has_reward))

    def prepare(self, prompts: Iterable[Prompt], rewards: Rewards | None) -> None:
        """Refuse a row that names no environment where it must, and point out tools that only a row lists."""
        self._copies = bool(rewards and rewards.reads_environments)
        for prompt in prompts:
            offered = {schema["function"]["name"] for schema in self._environment_of(prompt).schemas}
            if absent := {tool["function"]["name"] for tool in prompt.conversation.tools or ()} - offered:
                event = f"{prompt.origin} lists {listed(sorted(absent))} among its tools"
                self._tell_once("rows", f"{event}, but the model is shown only those of --tools and --environment.")

    def play(
        self,
        sampler: Sampler,
        prompts: Sequence[tuple[Prompt, Key]],
        count: int,
        sampling: Sampling,
        *,
        max_length: int | None,
        step: int = 0,
        on_token: Callable[[int], None] | None = None,
    ) -> list[list[Transcript]]:
        """`count` episodes for each prompt. Its key and their number decide all their random numbers.

        `sampling.max_new_tokens` limits the policy's tokens in an episode, and `max_length` a whole sequence.
        """
        world, limit = self._world, max_length or math.inf
        shared = Shared(
            self._config, self._renderer, self._pool, self.reward_names, self._copies, sampling, limit, on_token
        )
        places = [
            (prompt, self._environment_of(prompt), key, number) for prompt, key in prompts for number in range(count)
        ]
        start, stop = (math.ceil(len(places) * rank / world.size) for rank in (world.rank, world.rank + 1))
        episodes = [Play(shared, *place).steps() for place in places[start:stop]]
        results = run_episodes(episodes, sampler, self._pool, world, step)
        for _, remarks in results:
            for kind, remark in remarks.items():
                self._tell_once(kind, f"{remark} Further ones are only counted.")
        transcripts = (transcript for transcript, _ in results)
        return [list(islice(transcripts, count)) for _ in prompts]

    def close(self) -> None:
        self._pool.close()

    def _environment_of(self, prompt: Prompt) -> Description:
        if None in self.descriptions:
            return self.descriptions[None]
        if not isinstance(key := prompt.row.get("environment"), str) or key not in self.descriptions:
            found = "has no column environment" if key is None else f"has the environment {key!r}"
            raise InputError(
                printable(f"{prompt.origin} {found}, but --environment names {listed(self.descriptions)}.")
            )
        return self.descriptions[key]

    def _describe(self) -> dict[str | None, Description]:
        descriptions = {}
        for given in self._config.environment:
            key = key_and_source(given)[0]
            job = self._pool.submit(Request("describe", (key,), 0, max(ENVIRONMENT_SECONDS, self._config.tool_timeout)))
            while not job.done:
                self._pool.poll(0.25)
            descriptions[key] = value_of(job, f"Can't set up --environment {given}")
        return descriptions

    def _tell_once(self, kind: str, message: str) -> None:
        if kind not in self._told:
            self._told.add(kind)
            notice(printable(message))
