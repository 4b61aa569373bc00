"""samples.jsonl: a few replies of each step and evaluation, for people to read."""

import json
import math
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any

from instep.data.images.rows import with_parts
from instep.data.schema.messages import Message
from instep.distributed.world import World
from instep.ledger import Ledger
from instep.notices import notice
from instep.text import json_line
from instep.training.run.folder import RunFolder


class SampleLog:
    """The writer of samples.jsonl, on rank 0. Its first write drops the lines that a resumed run will write again."""

    def __init__(self, run: RunFolder | None, world: World) -> None:
        self._path = run.samples if run and world.rank == 0 else None
        self._rewound = False

    def write(self, step: int, samples: Sequence[Mapping[str, Any]], *, held_out: bool) -> None:
        if self._path is None:
            return
        try:
            if not self._rewound:
                ledger, name = Ledger(self._path.parent), self._path.name
                earlier = self._path.read_bytes() if ledger.knows(name) and self._path.is_file() else b""
                lines = [
                    line for line in earlier.decode(errors="replace").split("\n") if _precedes(line, step, held_out)
                ]
                ledger.write(name, "".join(f"{line}\n" for line in lines).encode(), growing=True)
            self._rewound = True
            with self._path.open("a", encoding="utf-8") as file:
                file.writelines(_line({"step": step, "held_out": held_out, **sample}) for sample in samples)
        except OSError as error:
            notice(f"Can't write {self._path} ({error.strerror}), so this run shows no more of its replies.")
            self._path = None


def shown_messages(messages: Sequence[Message]) -> list[Message]:
    """A conversation as a line's `messages`, without the fields that repeat its text."""
    turns = map(with_parts, messages)
    return [{name: value for name, value in turn.items() if name not in ("segments", "result")} for turn in turns]


def _precedes(line: str, step: int, held_out: bool) -> bool:
    """Whether a line is from before this point. A stopped run may have left later ones, and half a line."""
    with suppress(ValueError, KeyError, TypeError):
        sample = json.loads(line)
        return (sample["step"], sample["held_out"]) < (step, held_out)
    return False


def _line(sample: Mapping[str, Any]) -> str:
    return json_line({key: None if isinstance(v, float) and math.isnan(v) else v for key, v in sample.items()})
