"""Reads, renders and tokenises one source into a store, a batch at a time."""

from bisect import bisect_left, bisect_right
from collections import deque
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import Any

from instep.data.adapt import Notes
from instep.data.columns import ColumnMap, Layout
from instep.data.config import DataConfig
from instep.data.drafting import DraftedRow, Kind, draft_row, natural_kind
from instep.data.readers.files import DataFile
from instep.data.records import BadRowError, UnreadableFileError, UnusableRowError, listed
from instep.data.shapes import ExampleReader, describe
from instep.data.sources import Source
from instep.data.spans import Aligner, Draft, Span
from instep.data.store import StoreWriter, Summary, Where
from instep.data.tokenizer import ChatTokenizer

_BATCH_CHARACTERS = 250_000
_MOST_LAYOUTS_REPORTED = 8

_Batch = list[tuple[Where, DraftedRow]]


class _RefusedError(Exception):
    """Its arguments are the place and the message."""


class Builder:
    def __init__(self, config: DataConfig, tokenizer: ChatTokenizer, kind: Kind | None) -> None:
        """With no `kind`, the first row decides it."""
        self._config, self._tokenizer, self._kind = config, tokenizer, kind
        self._columns = ColumnMap.parse(config.columns)
        self._examples = ExampleReader(self._columns, config.system_prompt)
        self._aligner = Aligner(tokenizer)
        self._summary = Summary()
        self._layouts: dict[int, tuple[Layout, str, str]] = {}

    def build(self, source: Source, folder: Path) -> None:
        writer = StoreWriter(folder)
        try:
            # The tokenizer's own threads work on one batch while this one renders the next and stores the last.
            with ThreadPoolExecutor(1) as pool:
                running: deque[tuple[_Batch, Future[list[Any]]]] = deque()
                for batch in self._batches(source):
                    texts = [self._tokenizer.clip(draft.text) for _, row in batch for draft in row.drafts]
                    running.append((batch, pool.submit(self._tokenizer.encode, texts)))
                    if len(running) > 2:
                        self._store(*running.popleft(), writer)
                for batch, encodings in running:
                    self._store(batch, encodings, writer)
        except _RefusedError as refusal:
            self._summary.refusal = refusal.args
        self._summary.kind = self._kind
        writer.finish(self._summary)

    def _batches(self, source: Source) -> Iterator[_Batch]:
        batch: _Batch = []
        size = 0
        for number, path in enumerate(source.files):
            file = DataFile(path, self._columns, self._config.text_rows)
            where = (number, 0, 0)
            try:
                for place, value in file.records():
                    where = (number, *place)
                    if row := self._draft(value, where):
                        batch.append((where, row))
                        size += sum([len(draft.text) for draft in row.drafts])
                    if size > _BATCH_CHARACTERS:
                        yield batch
                        batch, size = [], 0
            except UnreadableFileError as error:
                raise _RefusedError((number, *error.place), str(error)) from error
            self._summary.formats[file.format] = self._summary.formats.get(file.format, 0) + 1
            for note in file.notes:
                self._summary.count(note, (number, 0, 0))
        yield batch

    def _draft(self, value: Any, where: Where) -> DraftedRow | None:
        self._summary.rows += 1
        try:
            example = self._examples.read(value)
            self._count_layout(example.layout, where)
            self._kind = self._kind or natural_kind(example)
            return draft_row(example, self._kind, self._config.train_on, self._aligner)
        except UnusableRowError as error:
            self._summary.count(f"Skipped {{rows}} {error}", where)
        except BadRowError as error:
            if not self._config.skip_bad_rows:
                raise _RefusedError(where, str(error)) from error
            self._summary.count("Skipped {rows} as malformed", where, error.reason)
        return None

    def _count_layout(self, layout: Layout, where: Where) -> None:
        if id(layout) in self._layouts:
            _, shape, unread = self._layouts[id(layout)]
        elif len(self._layouts) < _MOST_LAYOUTS_REPORTED:
            shape, unread = describe(layout), listed(layout.unread)
            self._layouts[id(layout)] = layout, shape, unread
        else:
            shape = describe(layout).partition(" (")[0] + " (other columns)"
            unread = "other columns" if layout.unread else ""
        self._summary.shapes[shape] = self._summary.shapes.get(shape, 0) + 1
        if unread:
            self._summary.count(f"In {{rows}}, did not read {unread}", where)

    def _store(self, batch: _Batch, future: Future[list[Any]], writer: StoreWriter) -> None:
        encodings = iter(future.result())
        for where, row in batch:
            sequences = [self._sequence(draft, next(encodings), row.notes) for draft in row.drafts]
            uncut = max([len(ids) for ids, _ in sequences])
            try:
                if uncut > self._tokenizer.max_length:
                    sequences = self._shorten(sequences, row.notes)
                if self._kind != "prompts" and not all(spans for _, spans in sequences):
                    raise UnusableRowError("with no token to train")
                if self._kind == "pairs" and sequences[0][0] == sequences[1][0]:
                    raise UnusableRowError("whose two sides come to the same tokens within --max-length")
            except UnusableRowError as error:
                self._summary.count(f"Skipped {{rows}} {error}", where)
                continue
            writer.add(sequences, (uncut, row.prompt_hash, row.content_hash, *where))
            for note in row.notes:
                self._summary.count(note, where)
        writer.flush()

    def _sequence(self, draft: Draft, encoding: Any, notes: Notes) -> tuple[list[int], list[Span]]:
        """Turn spans of characters into spans of tokens. A token is trained if any of its characters is."""
        ids, offsets = encoding.ids, encoding.token_to_chars
        tokens, spans, previous = range(len(ids)), [], 1
        for start, end, weight in draft.spans:
            first = bisect_right(tokens, start, key=lambda token: offsets(token)[1])
            last = len(ids) if end == len(draft.text) else bisect_left(tokens, end, key=lambda token: offsets(token)[0])
            if previous <= first < last and offsets(first)[0] < start:
                if ids[first] in self._tokenizer.added_ids:
                    first += 1  # A role marker that swallows the white space after it still belongs to the prompt.
                elif self._config.train_on != "everything":
                    notes.add("Trained a token that joins the end of the prompt to the start of the reply in {rows}")
            first = max(first, previous)
            if first < last and weight > 0:
                spans.append((first, last, weight))
            previous = max(previous, last)
        return ids, spans

    def _shorten(
        self, sequences: list[tuple[list[int], list[Span]]], notes: Notes
    ) -> list[tuple[list[int], list[Span]]]:
        """Keep the first tokens. Nothing is added, so a reply that was cut does not teach the model to stop there."""
        limit = self._tokenizer.max_length
        if self._config.overlong == "drop" or self._kind == "prompts":
            raise UnusableRowError(f"longer than --max-length {limit}")
        kept = []
        for ids, spans in sequences:
            if spans := [(start, min(end, limit), weight) for start, end, weight in spans if start < limit]:
                kept.append((ids[: spans[-1][1]], spans))
        if len(kept) < (2 if self._kind == "pairs" else 1):
            raise UnusableRowError(f"whose prompt alone fills --max-length {limit}")
        notes.add(f"Cut {{rows}} to --max-length {limit}")
        return kept
