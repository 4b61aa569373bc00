"""An LLM judge as a reward: what it is shown of a reply, and its requests' way through the workers."""

import json
from collections.abc import Sequence
from dataclasses import asdict, replace

from instep.data.prompts import Prompt
from instep.data.schema.messages import Message
from instep.distributed.world import World
from instep.errors import InputError
from instep.rl.rewards.calling import Completion
from instep.rl.rewards.config import RewardsConfig, RewardTerm
from instep.rl.rewards.functions import CallResult, RewardFunction
from instep.rl.rewards.judge_config import read_judge
from instep.text import printable

_SHOWN_OF_A_TURN = ("role", "name", "content", "tool_calls")
_TRIAL = (Prompt.of_text("What is 2 + 2?"), Completion("4"))


class JudgeReward:
    """A judge, with this rank's workers. Every rank makes the same calls."""

    def __init__(self, term: RewardTerm, config: RewardsConfig, world: World) -> None:
        self._given, self._judge, self._timeout = term.given, read_judge(term.target), config.reward_timeout
        loaded = replace(term, target=json.dumps(asdict(self._judge)))
        self._function = RewardFunction(loaded, config, world, trains_on_host=False, at_once=self._judge.concurrency)

    def try_out(self) -> None:
        """Refuse a wrong address, key, model or request before anything is sampled."""
        (call,) = self._ask([self._material(*_TRIAL)], step=0, is_trial=True)
        if call.timed_out:
            raise InputError(
                printable(f"--reward {self._given} took over {self._timeout:g} seconds on a trial.")
                + " Raise --reward-timeout."
            )

    def verdicts(self, replies: Sequence[tuple[Prompt, Completion]], step: int) -> list[CallResult]:
        """Each reply's result. Equal replies to one prompt are judged once, so no noise tells them apart."""
        materials = [self._material(prompt, reply) for prompt, reply in replies]
        distinct = list(dict.fromkeys(materials))
        calls = dict(zip(distinct, self._ask(distinct, step=step, is_trial=False), strict=True))
        return [calls[material] for material in materials]

    def close(self) -> None:
        self._function.close()

    def _ask(self, materials: Sequence[str], *, step: int, is_trial: bool) -> list[CallResult]:
        requests = [{"style": "judge", "arguments": {"material": one, "is_trial": is_trial}} for one in materials]
        calls = self._function.call(requests, step)
        if error := next((call.error for call in calls if call.error), None):
            raise InputError(printable(f"The judge of --reward {self._given} {error}."))
        return calls

    def _material(self, prompt: Prompt, reply: Completion) -> str:
        """JSON, so that no reply can close its quotation and pose as the rubric or the reference answer."""
        conversation = reply.prompt or prompt.conversation
        parts = {
            "tools": conversation.tools,
            "conversation": _shown(conversation.messages),
            "reference_answer": prompt.answer if self._judge.show_answer else None,
            "reply": _shown(reply.turns) if reply.turns else reply.text,
        }
        present = {name: part for name, part in parts.items() if part is not None}
        return json.dumps(present, ensure_ascii=False, indent=1, default=str)


def _shown(turns: Sequence[Message]) -> list[Message]:
    return [{name: turn[name] for name in _SHOWN_OF_A_TURN if name in turn} for turn in turns]
