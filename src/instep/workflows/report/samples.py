"""Sample replies, and the whole transcripts of episodes with tools."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any

from instep.text import counted
from instep.workflows.report.markup import Html, joined, number, shown, table, tag

_MOST_PROMPTS, _MOST_REPLIES = 8, 2
_LONGEST_TURN = 50_000
SampleLog = Sequence[Mapping[str, Any]]


def replies_table(name: str, samples: SampleLog) -> Html:
    """A table of replies, with a row for each prompt and a column for each model or step.

    Held-out prompts are preferred: they come back at every evaluation, so they show the change best.
    """
    by_prompt: dict[str, dict[str, list[Mapping[str, Any]]]] = defaultdict(lambda: defaultdict(list))
    held_out = [sample for sample in samples if sample.get("held_out")]
    for sample in held_out or samples:
        column = f"step {sample['step']}" if "step" in sample else str(sample.get("model", "reply"))
        by_prompt[shown(sample["prompt"])][column].append(sample)
    columns = list(dict.fromkeys(column for replies in by_prompt.values() for column in replies))
    if "step" in samples[0] and len(columns) > 3:
        columns = [columns[0], columns[len(columns) // 2], columns[-1]]
    rows: list[list[str]] = []
    for column in columns * _MOST_PROMPTS:  # training prompts differ from step to step, so each column gets its turn
        prompt = next((prompt for prompt, replies in by_prompt.items() if column in replies), None)
        if prompt is not None and len(rows) < _MOST_PROMPTS:
            replies = by_prompt.pop(prompt)
            rows.append([prompt, *(joined(map(_reply, replies[each][:_MOST_REPLIES])) for each in columns)])
    rest = [tag("p", f"{counted(len(by_prompt), 'further prompt')} not shown.")] if by_prompt else []
    return joined([tag("h3", name), table(["prompt", *columns], rows, "replies"), *rest])


def _reply(sample: Mapping[str, Any]) -> Html:
    notes = [f"reward {number(sample['reward'])}"] if sample.get("reward") is not None else []
    if sample.get("ended") is False:
        notes.append("cut off")
    turns = _mappings(sample.get("messages"))
    is_one_exchange = sum(turn.get("role") != "system" for turn in turns) <= 2
    if is_one_exchange and not any(turn.get("tool_calls") for turn in turns):
        body: str = shown(sample["reply"])
    else:
        body = tag("dl", *map(_turn, turns))
    extras = sample["extra"].items() if isinstance(sample.get("extra"), dict) else ()
    folded = [tag("details", tag("summary", name), shown(value)) for name, value in extras]
    return tag("div", body, tag("small", ", ".join(notes)), *folded)


def _turn(turn: Mapping[str, Any]) -> Html:
    parts = [tag("i", shown(turn["reasoning_content"], _LONGEST_TURN))] if turn.get("reasoning_content") else []
    parts.append(joined([shown(turn.get("content"), _LONGEST_TURN)]))
    for call in _mappings(turn.get("tool_calls")):
        function = call["function"] if isinstance(call.get("function"), dict) else call
        parts.append(tag("code", f"{shown(function.get('name'))}({shown(function.get('arguments'), _LONGEST_TURN)})"))
    speaker = " ".join(shown(turn[key]) for key in ("role", "name") if turn.get(key))
    return joined([tag("dt", speaker), tag("dd", *parts, class_="own" if turn.get("role") == "assistant" else "given")])


def _mappings(value: Any) -> list[Mapping[str, Any]]:
    """The objects in a list. A file of samples may be the user's own, and hold anything."""
    return [item for item in value if isinstance(item, dict)] if isinstance(value, list) else []
