"""What a model would be trained on, worked out without its weights."""

from collections import Counter
from dataclasses import dataclass
from itertools import groupby, pairwise

import numpy as np

from instep.data.chat.tokenizer import ChatTokenizer, load_tokenizer
from instep.data.config import DataConfig
from instep.data.prepare import Tokenised, select, tokenise
from instep.data.tokenized.dataset import Rows
from instep.data.tokenized.sequence import TokenSequence
from instep.model_source import find_model
from instep.text import counted


@dataclass(frozen=True)
class TextSpan:
    """A stretch of text whose tokens have the same weight in the loss mask."""

    text: str
    weight: float
    """0 where the text is not trained."""


@dataclass(frozen=True)
class SampleRow:
    """One row as the model sees it."""

    origin: str
    sequences: list[list[TextSpan]]


@dataclass(frozen=True)
class LengthBin:
    """One bar of the histogram of lengths."""

    up_to: int
    rows: int


@dataclass(frozen=True)
class EvalOverlap:
    """The size of the evaluation data, and how much of it is also in the training data."""

    rows: int
    used: int
    same_prompt: int
    """Rows whose first user turn is also in the training data."""
    identical: int


@dataclass(frozen=True)
class DataReport:
    """A description of all the data, with nothing held out or repeated. Its fields are `instep data --json`'s keys."""

    rows: int
    used: int
    tokens: int
    trained_tokens: int
    cut: int
    split: int
    """Rows that --overlong split divides."""
    pieces: int
    """The rows that those become."""
    duplicates: int
    """Rows that the model would see exactly as it sees an earlier one."""
    kind: str | None
    formats: list[str]
    shapes: dict[str, int]
    template: str
    end_token: str | None
    max_length: int
    histogram: list[LengthBin]
    """The used rows by their longest sequence, before any cut."""
    evaluation: EvalOverlap | None
    notices: list[str]
    samples: list[SampleRow]


def inspect_data(config: DataConfig, samples: int = 3) -> DataReport:
    tokenizer = load_tokenizer(find_model(config.model), config)
    training, evaluation = tokenise(config, tokenizer, kind=None)
    summaries = [part.store.summary for part in training]
    rows = Rows([part.store for part in training])
    uncut, pieces, as_read = rows.column("uncut"), rows.column("piece"), rows.first_pieces()
    return DataReport(
        rows=sum(summary.rows for summary in summaries),
        used=int(as_read.sum()),
        tokens=int(rows.lengths.sum()),
        trained_tokens=int(rows.trained_counts.sum()),
        cut=int((uncut[pieces == 0] > tokenizer.max_length).sum()),
        split=int((pieces == 1).sum()),
        pieces=int((pieces > 0).sum()),
        duplicates=int(as_read.sum()) - len(np.unique(rows.column("content_hash")[as_read])),
        kind=summaries[0].kind,
        formats=list(dict.fromkeys(name for summary in summaries for name in summary.formats)),
        shapes=dict(sum((Counter(summary.shapes) for summary in summaries), Counter())),
        template=tokenizer.template_origin,
        end_token=tokenizer.traits.reply_end,
        max_length=tokenizer.max_length,
        histogram=_histogram(uncut[as_read]),
        evaluation=_overlap(rows, evaluation) if evaluation else None,
        notices=select(config, tokenizer, training, evaluation, seed=0).notices,
        samples=[
            SampleRow(
                rows.origin(index) + (f", piece {pieces[index]}" if pieces[index] else ""),
                [_spans(sequence, tokenizer) for sequence in rows[index]],
            )
            for index in range(min(samples, len(rows)))
        ],
    )


def _histogram(lengths: np.ndarray) -> list[LengthBin]:
    """The rows by length, in bins that end at powers of two."""
    if not len(lengths):
        return []
    powers = np.ceil(np.log2(np.maximum(lengths, 1))).astype(int)
    counts = np.bincount(powers)
    return [LengthBin(2**power, int(counts[power])) for power in range(powers.min(), len(counts))]


def _overlap(rows: Rows, evaluation: list[Tokenised]) -> EvalOverlap:
    held_out = Rows([part.store for part in evaluation])
    held_out = held_out.take(np.flatnonzero(held_out.first_pieces()))
    shared = [int(np.isin(held_out.column(name), rows.column(name)).sum()) for name in ("prompt_hash", "content_hash")]
    return EvalOverlap(sum(part.store.summary.rows for part in evaluation), len(held_out), *shared)


def _spans(sequence: TokenSequence, tokenizer: ChatTokenizer) -> list[TextSpan]:
    """A sequence as text, divided where its loss mask changes.

    It is decoded from the stored tokens, so that it shows what training gets and not what was meant.
    """
    bounds = [0, *(np.flatnonzero(np.diff(sequence.weights)) + 1).tolist(), len(sequence.ids)]
    # A span decoded alone would lose its leading space, so take each from the text that leads up to its end.
    texts = [_text(sequence.ids[:bound].tolist(), tokenizer) for bound in bounds]
    return [
        TextSpan(longer[len(shorter) :], float(sequence.weights[start]))
        for start, (shorter, longer) in zip(bounds, pairwise(texts), strict=False)
    ]


def _text(ids: list[int], tokenizer: ChatTokenizer) -> str:
    """Tokens as text, in which each run of an image's is only counted."""
    runs = ((is_image, list(run)) for is_image, run in groupby(ids, lambda token: token < 0))
    return "".join(
        f"[{counted(len(run), 'image token')}]" if is_image else tokenizer.decode(run) for is_image, run in runs
    )
