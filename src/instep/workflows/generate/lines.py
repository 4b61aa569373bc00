"""The lines of the output. Each is a reply for scripts to read, and a labelled conversation to train on."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from instep.data.prompts import Prompt
from instep.data.schema.messages import Message
from instep.rl.answering import Answer, Question
from instep.workflows.generate.config import GenerateConfig

Line = dict[str, Any]


def lines_of(question: Question, answers: Sequence[Answer], key: str, config: GenerateConfig) -> list[Line]:
    """A line for each answer that is kept. `key` tells a later start what they are answers to."""
    numbers: Sequence[int] = range(len(answers))
    if config.keep == "best":
        numbers = [max(numbers, key=lambda number: _merit(answers[number]))]
    lines = []
    for number in numbers:
        answer = answers[number]
        line = {
            "index": question.index,
            "sample": number,
            "reply": answer.turn["content"],
            "reasoning": answer.turn.get("reasoning_content"),
            "tool_calls": answer.turn.get("tool_calls", []),
            "ended": answer.ended,
            "tokens": answer.tokens,
        }
        transcript, is_rewarded = answer.transcript, bool(config.reward or answer.reward_parts)
        if transcript:
            line["tool_calls"] = [call for turn in transcript.replies for call in turn.get("tool_calls", ())]
            line |= {"model_turns": len(transcript.replies), "tool_failures": transcript.failures}
        if is_rewarded:
            line["reward"] = answer.reward
        if len(answer.reward_parts) > 1:
            line["reward_parts"] = answer.reward_parts
        if config.keep == "best":
            line["sample_rewards"] = [each.reward for each in answers]
        # Training on a reply that was cut off would teach the model to stop there.
        line["label"] = answer.ended and (not is_rewarded or config.passes(answer.reward))
        lines.append(line | _conversation(question.prompt, answer) | {"key": key})
    return lines


def _merit(answer: Answer) -> tuple[bool, bool, float]:
    """A whole reply beats one that was cut off, whatever their rewards."""
    return answer.reward is not None, answer.ended, answer.reward or 0.0


def _conversation(prompt: Prompt, answer: Answer) -> Line:
    turns = [answer.turn]
    if answer.transcript:
        prompt = replace(prompt, conversation=answer.transcript.prompt)
        turns = [turn if turn["role"] == "assistant" else _as_data(turn) for turn in answer.transcript.turns]
    return {"messages": [*map(_as_data, prompt.turns), *turns], **prompt.extras}


def _as_data(turn: Message) -> Message:
    """A turn of the prompt as the readers take it. An earlier reply is not the model's, so it is not trained."""
    data = {name: value for name, value in turn.items() if name not in ("segments", "result")}
    if "result" in turn:
        data["content"] = turn["result"]
    return data | {"weight": 0} if turn["role"] == "assistant" else data
