"""The course of an episode: the policy writes a turn, tools or the environment answer, and so on to its end."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from instep.data.prompts import Prompt, with_system_prompt
from instep.data.schema.messages import Conversation, Message
from instep.errors import InputError
from instep.lm.sampling import Sampling
from instep.lm.sampling.state import ReplyState
from instep.rl.rewards.calling import Completion
from instep.rl.tool_use.config import ToolsConfig
from instep.rl.tool_use.dialogue import Dialogue, RefusedError, Renderer
from instep.rl.tool_use.feed import Steps
from instep.rl.tool_use.pool import Job, Lease, Pool
from instep.rl.tool_use.transcript import Transcript
from instep.rl.tool_use.worker import Description, Request
from instep.rl.tools import result_fields, result_turn
from instep.seeds import derive_seed
from instep.text import printable

ENVIRONMENT_SECONDS = 300.0
"""The least time that an environment gets for anything but a tool call. It may have a server to start."""
_MALFORMED = "the tool call is malformed, so no tool was called"

Key = tuple[int | str, ...]


@dataclass(frozen=True)
class Shared:
    """What all episodes of one rollout share."""

    config: ToolsConfig
    renderer: Renderer
    pool: Pool
    reward_names: Sequence[str]
    copies_environments: bool
    sampling: Sampling
    max_length: float
    on_token: Callable[[int], None] | None
    prompts: dict[tuple[int, ...], tuple[int, ...]] = field(default_factory=dict)
    """One object for each first prompt, by which the sampler knows to prefill it once."""


class Play:
    """One episode under way. `key` and its `number` in its group decide its random numbers."""

    def __init__(self, shared: Shared, prompt: Prompt, environment: Description, key: Key, number: int) -> None:
        self._shared, self._config, self._renderer = shared, shared.config, shared.renderer
        self._prompt, self._description = prompt, environment
        self._seed, self._group_seed = derive_seed(0, *key, "sample", number), derive_seed(0, *key, "reset")
        self._lease: Lease | None = None
        self._requests = 0
        self._remarks: dict[str, str] = {}
        """What the user should hear of once, by its kind."""
        conversation = with_system_prompt(prompt.conversation, self._renderer.tokenizer.system_prompt)
        self._transcript = Transcript(replace(conversation, tools=self._description.schemas or None))
        self._transcript.rewards = dict.fromkeys(shared.reward_names, math.nan)

    def steps(self) -> Steps[tuple[Transcript, dict[str, str]]]:
        transcript = self._transcript
        if self._config.environment:
            self._lease = self._shared.pool.lease()
            transcript.prompt = yield from self._reset(transcript.prompt)
        dialogue = Dialogue(self._renderer, transcript.prompt)
        try:
            yield from self._converse(dialogue)
        except RefusedError as error:
            if transcript.ids:
                self._remarks["refused"] = f"An episode of {self._prompt.origin} ended early: {error}."
            else:
                self._skip("refused", str(error))
        transcript.turns = dialogue.conversation.messages[len(transcript.prompt.messages) :]
        transcript.sequences = dialogue.sequences()
        if self._lease:
            if not transcript.problem:
                yield from self._finish()
            self._lease.released = True
        return transcript, self._remarks

    def _converse(self, dialogue: Dialogue) -> Steps[None]:
        if self._transcript.problem:
            return
        dialogue.begin()
        if self._room(dialogue) < 1:
            limit = f"{self._shared.max_length:,}"
            self._skip("long", f"with its tools the prompt has {len(dialogue.ids):,} tokens, of at most {limit} in all")
        turns = 0
        while self._room(dialogue) >= 1:
            turn, is_whole = yield from self._write(dialogue, turns)
            turns += 1
            is_malformed = bool(self._description.schemas) and self._renderer.parser.has_broken_call(
                turn, dialogue.conversation
            )
            self._transcript.ended = is_whole and not (is_malformed or "tool_calls" in turn)
            is_last = turns == self._config.max_turns or self._room(dialogue) < 1
            if self._transcript.ended:
                answers = yield from self._ask_user(turn)  # also in the last turn, which the environment may judge
            elif is_last or not is_whole:
                return
            elif is_malformed:
                answers = [self._complain(dialogue.conversation)]
            else:
                answers = yield from self._call(turn["tool_calls"])
            if is_last or not answers or self._transcript.problem:
                return
            dialogue.add_answers(answers)

    def _room(self, dialogue: Dialogue) -> int:
        budget = self._shared.sampling.max_new_tokens - len(self._transcript.ids)
        return int(min(budget, self._shared.max_length - len(dialogue.ids)))

    def _write(self, dialogue: Dialogue, number: int) -> Steps[tuple[Message, bool]]:
        """The policy's next turn, and whether it ended that by itself."""
        shared, transcript, prompt = self._shared, self._transcript, tuple(dialogue.ids)
        if number == 0:  # as a reply without tools is sampled
            prompt, seed = shared.prompts.setdefault(prompt, prompt), self._seed
        else:
            seed = derive_seed(self._seed, "turn", number)
        yield [state := ReplyState(prompt, seed, shared.sampling, self._room(dialogue), shared.on_token)]
        transcript.ids += state.ids
        transcript.log_probs += state.log_probs
        transcript.text = Completion.decode(self._renderer.tokenizer, state.ids, ended=state.ended).text
        turn = self._renderer.parser.parse(transcript.text, dialogue.conversation)
        earlier = sum(len(message.get("tool_calls", ())) for message in dialogue.conversation.messages)
        for place, call in enumerate(turn.get("tool_calls", ()), earlier + 1):
            call["id"] = f"call{place:05}"  # by which some templates find a result's tool
        dialogue.add_reply(state.ids, turn)
        return turn, state.ended

    def _call(self, calls: Sequence[dict[str, Any]]) -> Steps[list[Message]]:
        """The tools' turns. An environment takes the calls in order, and otherwise they run at once."""
        functions = [call["function"] for call in calls]
        jobs = [self._submit("call", one["name"], one["arguments"]) for one in functions]
        yield jobs
        if self._lease and (lost := self._lease.lost):
            cause = "a call could not be interrupted at --tool-timeout" if lost.timed_out else "its process ended"
            self._skip("lost", f"the environment was lost, as {cause}")
        return [
            result_turn(call, self._result(call["function"]["name"], job))
            for call, job in zip(calls, jobs, strict=True)
        ]

    def _result(self, name: str, job: Job) -> dict[str, Any]:
        transcript, response = self._transcript, job.response
        assert response is not None
        event = f"In an episode of {self._prompt.origin}, the tool {name}"
        if response.is_misuse:
            raise InputError(printable(f"{event} can't be used: {response.error}."))
        transcript.calls += 1
        transcript.tool_seconds += response.seconds
        if response.timed_out:
            transcript.timeouts += 1
            self._remarks["time"] = f"{event} took over {self._config.tool_timeout:g} seconds (see --tool-timeout)."
        elif response.where:
            self._remarks[f"error in {name}"] = (
                f"{event} raised {response.error}{response.where}, as the model was told."
            )
        transcript.failures += response.timed_out or response.error is not None
        if response.value is None:
            return result_fields({"error": response.error or "the call took too long, and was ended"})
        fields, is_cut = response.value
        transcript.cut_results += is_cut
        if is_cut:
            self._remarks["cut"] = f"{event} gave more than --max-tool-output {self._config.max_tool_output}."
        return fields

    def _complain(self, conversation: Conversation) -> Message:
        """The answer to a malformed call. It is the user's where the template has no result without a call."""
        self._transcript.calls += 1
        self._transcript.failures += 1
        content = result_fields({"error": _MALFORMED})["content"]
        if self._renderer.shows_result_without_call(conversation):
            return {"role": "tool", "name": "unknown", "content": content}
        return {"role": "user", "content": content}

    def _ask_user(self, turn: Message) -> Steps[list[Message]]:
        text = (yield from self._ask("get_user_turn", turn["content"])) if self._description.answers_as_user else None
        return [] if text is None else [{"role": "user", "content": text}]

    def _reset(self, conversation: Conversation) -> Steps[Conversation]:
        """The prompt with the first observation. A group's resets draw the same random numbers, to be comparable."""
        key = self._description.key
        row = {str(name): cell for name, cell in self._prompt.row.items() if key is None or name != "environment"}
        observation = yield from self._ask("reset", key, row, self._group_seed)
        *earlier, last = conversation.messages
        if not (content := last["content"] + (observation or "")).strip():
            advice = "a row's own is named with --columns prompt=COLUMN"
            self._skip("empty", f"it has no prompt, and {self._description.name}.reset gave none ({advice})")
        return replace(conversation, messages=[*earlier, last | {"content": content}])

    def _finish(self) -> Steps[None]:
        transcript, description = self._transcript, self._description
        if description.has_reward or self._shared.copies_environments:
            asked = self._ask("finish", description.has_reward, self._shared.copies_environments)
            reward, transcript.environment = yield from asked
            if reward is not None and math.isfinite(reward):
                transcript.rewards[description.name] = reward

    def _ask(self, method: Any, *arguments: Any) -> Steps[Any]:
        """What the environment gives. The model has no part in an error here, so that stops the run."""
        yield [job := self._submit(method, *arguments)]
        name = f"{self._description.name}.{'get_reward' if method == 'finish' else method}"
        return value_of(job, f"In an episode of {self._prompt.origin}, {name} failed")

    def _submit(self, method: Any, *arguments: Any) -> Job:
        self._requests += 1
        seconds = max(self._config.tool_timeout, 0 if method == "call" else ENVIRONMENT_SECONDS)
        request = Request(method, arguments, derive_seed(self._seed, "request", self._requests), seconds)
        return (self._lease or self._shared.pool).submit(request)

    def _skip(self, kind: str, reason: str) -> None:
        self._remarks[kind] = self._transcript.problem = f"An episode of {self._prompt.origin} is skipped: {reason}."


def value_of(job: Job, failure: str) -> Any:
    """A job's value. If it has none, the error begins with `failure`."""
    response = job.response
    assert response is not None
    if response.timed_out:
        raise InputError(printable(f"{failure}: it took over {job.request.seconds:g} seconds (see --tool-timeout)."))
    if response.error:
        raise InputError(printable(f"{failure}: {response.error}{response.where}."))
    return response.value
