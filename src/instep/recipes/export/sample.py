"""The sample that a run's exports are measured on. The run keeps it, so that `instep export` needs no data."""

import json
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any, Self

import numpy as np

from instep.data.chat.template import ChatTemplate, TemplateRefusalError
from instep.data.chat.tokenizer import ChatTokenizer
from instep.data.prepare import Prepared
from instep.data.tokenized.sequence import TokenSequence
from instep.errors import InputError
from instep.text import counted
from instep.training.run.folder import RunFolder

_ROWS = 3
_TOKENS_PER_ROW = 40
_CONTEXT = 12
"""Tokens before the first trained one."""
_CONVERSATION = [
    {"role": "user", "content": "What is 12 × 12? Answer briefly."},  # noqa: RUF001
    {"role": "assistant", "content": "It is 144, which is also called a gross."},
    {"role": "user", "content": "And half of that?"},
]


@dataclass(frozen=True)
class Sample:
    """A few rows as tokens, and what the run's tokenizer and chat template made of some text."""

    rows: list[list[int]]
    origin: str
    """What the rows are, as in "3 held-out rows"."""
    encoded: dict[str, list[int]] = field(default_factory=dict)
    """Texts, with their tokens."""
    prompt: str | None = None
    """The rendering of a fixed conversation, unless the template refused it."""

    @classmethod
    def of(cls, data: Prepared, tokenizer: ChatTokenizer) -> Self:
        """Rows spread over those that are held out, or if there are none, over the training rows."""
        pool, kind = (data.held_out, "held-out row") if len(data.held_out) else (data.train, "training row")
        chosen = np.linspace(0, len(pool) - 1, min(_ROWS, len(pool))).astype(int)
        rows = [_excerpt(pool[index][0]) for index in chosen]
        texts, prompt = [tokenizer.decode(row) for row in rows], None
        with suppress(TemplateRefusalError):
            prompt = tokenizer.template.render(_CONVERSATION, prompt=True)
            texts.append(prompt)
        encoded = {text: tokens.ids.tolist() for text, tokens in zip(texts, tokenizer.encode(texts), strict=True)}
        return cls(rows, counted(len(rows), kind), encoded, prompt)

    @classmethod
    def read(cls, run: RunFolder) -> Self:
        """The sample that a run kept. If it is lost, or the run is an earlier release's, a fixed text serves."""
        if run.ledger.knows(run.export_sample.name) and not run.ledger.changed(run.export_sample.name):
            return cls(**json.loads(run.export_sample.read_bytes()))
        text = "\n".join(turn["content"] for turn in _CONVERSATION)
        return cls([_open_tokenizer(run.tokenizer).encode(text)[:_TOKENS_PER_ROW]], "a fixed text")

    def to_json(self) -> str:
        return json.dumps(asdict(self)) + "\n"

    def tokenizer_fault(self, folder: Path, template_args: Mapping[str, Any], date: str) -> str | None:
        """How the tokenizer and chat template in `folder` differ from the run's, if they do."""
        tokenizer = _open_tokenizer(folder)
        if any(tokenizer.encode(text, add_special_tokens=False) != ids for text, ids in self.encoded.items()):
            return "its tokenizer gives other tokens than training had"
        if self.prompt is None:
            return None
        with suppress(InputError, TemplateRefusalError):
            # Not `apply_chat_template`, which can't be given the run's date.
            template = ChatTemplate(
                tokenizer.chat_template or "", {**tokenizer.special_tokens_map, **template_args}, date
            )
            if template.render(_CONVERSATION, prompt=True) == self.prompt:
                return None
        return "its chat template renders a conversation otherwise than training did"


def _excerpt(sequence: TokenSequence) -> list[int]:
    """A short row whole. Of a long one, its first token and a stretch around the first trained one, or its end.

    Images are left out.
    """
    is_text = sequence.ids >= 0
    sequence = TokenSequence(sequence.ids[is_text], sequence.weights[is_text])
    trained = np.flatnonzero(sequence.weights)
    end = len(sequence.ids)
    if len(trained):
        end = min(end, max(trained[0] - _CONTEXT, 0) + _TOKENS_PER_ROW)
    return [int(sequence.ids[0]), *sequence.ids[max(end - _TOKENS_PER_ROW, 0) + 1 : end].tolist()]


def _open_tokenizer(folder: Path) -> Any:
    from transformers import AutoTokenizer

    return AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
