"""A model's answers to prompts, for measuring it: tokens in, and parsed turns with their rewards out."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import TypeVar

from instep.data.chat.adapt import Notes
from instep.data.chat.loss_mask import LossMasker
from instep.data.chat.replies import ReplyParser
from instep.data.chat.tokenizer import ChatTokenizer
from instep.data.prompts import Prompt, with_system_prompt
from instep.data.schema.messages import Conversation, Message
from instep.data.schema.notes import Tally
from instep.data.schema.records import BadRowError, UnusableRowError
from instep.distributed.divided import map_divided
from instep.distributed.world import World
from instep.errors import InputError
from instep.lm.sampling import Reply, Request, Sampler, Sampling
from instep.lm.sampling.text import Detokenizer
from instep.notices import notice
from instep.rl.rewards.calling import Completion, TrainerState
from instep.rl.rewards.combined import Rewards, Scores
from instep.rl.tool_use.agent import Agent
from instep.rl.tool_use.transcript import Transcript, score_episodes
from instep.text import counted, printable

Item = TypeVar("Item")


@dataclass(frozen=True)
class Question:
    """A prompt that the model can answer, with its tokens."""

    index: int
    """Its place among all the prompts. With the seed, that decides its replies' random numbers."""
    prompt: Prompt
    ids: list[int]


@dataclass(frozen=True)
class Answer:
    """One reply to a question."""

    text: str
    """As the model wrote it, without the token or the stop string that ended it."""
    turn: Message
    """The same, parsed into content, reasoning and tool calls."""
    tokens: int
    ended: bool
    reward: float | None = None
    """None without rewards, or where they skipped it."""
    reward_parts: dict[str, float | None] = field(default_factory=dict)
    transcript: Transcript | None = None
    """With tools, the whole episode. `text` and `turn` are then the model's last."""


def encode_prompt(tokenizer: ChatTokenizer, masker: LossMasker, conversation: Conversation, notes: Notes) -> list[int]:
    """The tokens after which the model replies, as in training. `notes` gets what had to be changed."""
    try:
        text = masker.prompt(with_system_prompt(conversation, tokenizer.system_prompt), notes).text
    except UnusableRowError as error:
        raise InputError(printable(f"this is a conversation {error}.")) from error
    except BadRowError as error:
        raise InputError(printable(f"{error.reason}.")) from error
    return tokenizer.encode([text.encode(errors="replace").decode()])[0].ids.tolist()


def questions_of(prompts: Sequence[Prompt], tokenizer: ChatTokenizer, world: World) -> list[Question]:
    """The prompts that the model can answer. The others get a notice, and it is an error if none is left."""
    masker, limit = LossMasker(tokenizer), tokenizer.position_limit
    if tokenizer.images:
        for prompt in prompts:  # any rank may come to answer it
            tokenizer.images.learn(prompt.conversation.images)

    def encoded(prompt: Prompt) -> tuple[list[int] | str, Notes]:
        notes: Notes = set()
        try:
            ids = encode_prompt(tokenizer, masker, prompt.conversation, notes)
        except InputError as error:
            return str(error), notes
        is_too_long = limit and len(ids) >= limit
        return f"its {len(ids):,} tokens leave no room in a context of {limit:,}." if is_too_long else ids, notes

    questions, skipped, tally = [], [], Tally()
    for index, (prompt, (ids, notes)) in enumerate(zip(prompts, map_divided(world, encoded, prompts), strict=True)):
        if isinstance(ids, str):
            skipped.append(printable(f"{prompt.origin}: {ids}"))
            continue
        questions.append(Question(index, prompt, ids))
        for note in sorted(notes):
            tally.count(note, prompt.origin)
    if not questions:
        raise InputError(f"There is no prompt that the model can answer. {''.join(skipped[:1])}".strip())
    if skipped:
        notice(f"Skipped {counted(len(skipped), 'prompt')} that the model can't answer. The first is {skipped[0]}")
    tally.report()
    return questions


class Answerer:
    """Samples, parses and rewards replies. Every rank makes the same calls, and gets all answers."""

    def __init__(
        self,
        sampler: Sampler,
        tokenizer: ChatTokenizer,
        world: World,
        sampling: Sampling,
        *,
        stop: Sequence[str] = (),
        rewards: Rewards | None = None,
        agent: Agent | None = None,
    ) -> None:
        self._sampler, self._tokenizer, self._world = sampler, tokenizer, world
        self._stop, self._rewards, self._agent = stop, rewards, agent
        self._parser = ReplyParser(tokenizer)
        detokenizer = partial(Detokenizer, self._decode, stop) if stop else None
        self._sampling = replace(sampling, stop_ids=tokenizer.stop_ids, detokenizer=detokenizer)

    def answer(
        self,
        questions: Sequence[Question],
        *,
        samples: int = 1,
        seed: int = 0,
        state: TrainerState | None = None,
        on_token: Callable[[int], None] | None = None,
    ) -> list[list[Answer]]:
        """Each question's answers, which do not depend on the other questions."""
        limit = self._tokenizer.position_limit
        if agent := self._agent:
            keyed = [(one.prompt, (seed, "answer", one.index)) for one in questions]
            played = agent.play(self._sampler, keyed, samples, self._sampling, max_length=limit, on_token=on_token)
            scores = score_episodes(self._rewards, [one.prompt for one in questions], played, state)
            return _grouped(_rewarded([_answer_of(one) for group in played for one in group], scores), samples)
        requests = [
            Request(one.ids, samples, (seed, "answer", one.index), limit - len(one.ids) if limit else None)
            for one in questions
        ]
        groups = self._sampler.sample(requests, self._sampling, on_token)
        replies = [(one.prompt, reply) for one, group in zip(questions, groups, strict=True) for reply in group]
        read = map_divided(self._world, lambda pair: self._read(*pair), replies)
        answers = [answer for answer, _ in read]
        if self._rewards:
            completions = [replace(completion, parser=self._parser) for _, completion in read]
            prompts = [one.prompt for one in questions]
            answers = _rewarded(answers, self._rewards.score(prompts, _grouped(completions, samples), state))
        return _grouped(answers, samples)

    def _decode(self, ids: Sequence[int]) -> str:
        return self._tokenizer.decode([token for token in ids if token not in self._tokenizer.stop_ids])

    def _read(self, prompt: Prompt, reply: Reply) -> tuple[Answer, Completion]:
        completion = Completion.decode(self._tokenizer, reply.ids, ended=reply.ids[-1] in self._tokenizer.stop_ids)
        if self._stop and (cut := Detokenizer.of(reply.ids, self._decode, self._stop)).stopped is not None:
            content = (completion.content or "").partition(cut.stopped)[0]
            completion = replace(completion, text=cut.text.lstrip(" "), content=content)
        turn = self._parser.parse(completion.text, prompt.conversation)
        return Answer(completion.text, turn, len(reply.ids), reply.ended), completion


def _answer_of(transcript: Transcript) -> Answer:
    turn = transcript.replies[-1] if transcript.replies else {"role": "assistant", "content": ""}
    return Answer(transcript.text, turn, len(transcript.ids), transcript.ended, transcript=transcript)


def _rewarded(answers: Sequence[Answer], scores: Scores) -> list[Answer]:
    return [
        replace(
            answer,
            reward=_finite(scores.total[at]),
            reward_parts={name: _finite(values[at]) for name, values in scores.parts.items()},
        )
        for at, answer in enumerate(answers)
    ]


def _grouped(items: list[Item], size: int) -> list[list[Item]]:
    return [items[at : at + size] for at in range(0, len(items), size)]


def _finite(value: float) -> float | None:
    return float(value) if math.isfinite(value) else None
