"""The rows of each workload, from any data file, in the dataset format that TRL reads."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

from instep.data.readers.files import DataFile
from instep.data.schema.columns import ColumnMap
from instep.data.schema.formats import Example, ExampleReader
from instep.data.schema.messages import Conversation

LONGEST_ROW = 1500
Turns = list[dict[str, str]]


def conversations(path: Path, shortest: int = 0, longest: int = LONGEST_ROW) -> Iterator[dict[str, Turns]]:
    """Those of so many characters, each as a prompt and its last reply."""
    for example in _examples(path):
        turns = _turns(example.main)
        # The blank line that joins an instruction to its context is not the file's own text.
        if turns and turns[-1]["role"] == "assistant" and shortest <= _characters(turns) <= longest + 2:
            yield {"prompt": turns[:-1], "completion": turns[-1:]}


def pairs(path: Path) -> Iterator[dict[str, Turns]]:
    """The last pair of each prompt, if it has up to 1,500 characters."""
    by_prompt = {}
    for example in _examples(path):
        chosen, rejected = _turns(example.main), _turns(example.rejected)
        if chosen and rejected and chosen[:-1] == rejected[:-1]:
            by_prompt[str(chosen[:-1])] = {"prompt": chosen[:-1], "chosen": chosen[-1:], "rejected": rejected[-1:]}
    return (row for row in by_prompt.values() if sum(map(_characters, row.values())) <= LONGEST_ROW)


def feedback(path: Path) -> Iterator[dict[str, Any]]:
    """One side of each of `pairs`, the chosen and the rejected one in turn, so that no two share a prompt."""
    for number, row in enumerate(pairs(path)):
        side = ("chosen", "rejected")[number % 2]
        yield {"prompt": row["prompt"], "completion": row[side], "label": side == "chosen"}


def prompts(path: Path) -> Iterator[dict[str, Turns]]:
    for example in _examples(path):
        if turns := _turns(example.main):
            yield {"prompt": turns[:-1] if turns[-1]["role"] == "assistant" else turns}


def _examples(path: Path) -> Iterator[Example]:
    columns = ColumnMap.parse({})
    reader = ExampleReader(columns)
    return (reader.read(row) for _, row in DataFile(path, columns).records())


def _turns(side: Any) -> Turns:
    messages = side.messages if isinstance(side, Conversation) else []
    return [{"role": turn["role"], "content": turn["content"]} for turn in messages]


def _characters(turns: Turns) -> int:
    return sum(len(turn["content"]) for turn in turns)
