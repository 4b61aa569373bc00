"""The building of a token store from one source."""

import pickle
from collections.abc import Callable, Generator, Iterator
from contextlib import closing
from functools import partial
from itertools import chain
from pathlib import Path
from typing import Any

from instep.data.chat.adapt import Notes
from instep.data.chat.loss_mask import LossMasker, RenderedText
from instep.data.chat.render import RenderedRow, RowFormat, natural_kind, render_row
from instep.data.chat.tokenizer import ChatTokenizer
from instep.data.chat.word_cache import Tokens
from instep.data.config import DataConfig
from instep.data.images.reader import FetchError, ImageReader, folder_of
from instep.data.images.rows import open_account
from instep.data.readers.files import DataFile
from instep.data.schema.columns import ColumnMap
from instep.data.schema.feedback import FeedbackReader, labelled_replies, third_label
from instep.data.schema.formats import Example, ExampleReader
from instep.data.schema.notes import notes_on_reading
from instep.data.schema.records import BadRowError, Place, UnreadableFileError, UnusableRowError
from instep.data.sources import Source
from instep.data.tokenized.documents import TokenRowEncoder, pieces
from instep.data.tokenized.images import around_images
from instep.data.tokenized.store import Encoded, StoreWriter, Summary, TokenBatch, Where
from instep.data.tokenized.workers import map_in_order
from instep.errors import InputError
from instep.text import printable

_BATCH_BYTES = 250_000
_WORK_OF_AN_IMAGE = 10_000
"""In bytes of text. A row that only names its image is short, but takes long."""
_BATCHES_BEFORE_WORKERS = 8

_RawBatch = list[tuple[Where, bytes]]
"""Rows as read, pickled for a worker, which also gives their size. They never touch a disk."""


class StoreBuilder:
    """Reads, renders and tokenises a source, a batch at a time. With no `kind`, the first row decides it."""

    def __init__(self, config: DataConfig, tokenizer: ChatTokenizer, kind: RowFormat | None) -> None:
        self._config = config
        self._tokenizer = tokenizer
        self._kind = kind
        self._columns = ColumnMap.parse(config.columns)
        examples = (FeedbackReader if kind == "feedback" else ExampleReader)(self._columns, config.system_prompt)
        self._read: Callable[..., Example] = examples.read
        if kind == "prompts":
            self._read = partial(examples.read_prompt, is_optional=config.prompts_are_optional)
        self._masker = LossMasker(tokenizer)
        self._token_rows = TokenRowEncoder(tokenizer)
        self._reply_budget = config.reply_budget(tokenizer.max_length) if kind == "prompts" else 0

    def build(self, source: Source, folder: Path) -> None:
        self._source = source
        writer = StoreWriter(folder)
        summary = Summary()
        with closing(self._token_batches(self._raw_batches(source, summary))) as batches:
            for batch in batches:
                writer.add(batch)
                summary.absorb(batch.summary)
                summary.refusal = summary.refusal or third_label(summary.notes)
                if summary.refusal:
                    break
        summary.kind = self._kind
        writer.finish(summary)

    def _token_batches(self, batches: Iterator[_RawBatch]) -> Generator[TokenBatch, None, None]:
        # Small data needs no workers. Large data hands them its kind, and a tokenizer that knows the common words.
        for count, batch in enumerate(batches, 1):
            yield self._tokenise(batch)
            if count >= _BATCHES_BEFORE_WORKERS and self._kind:
                break
        yield from map_in_order(self._tokenise, batches)

    def _raw_batches(self, source: Source, summary: Summary) -> Iterator[_RawBatch]:
        batch: _RawBatch = []
        size = 0
        for number, path in enumerate(source.files):
            file = DataFile(path, self._columns, self._config.text_rows, self._config.encoding)
            try:
                for place, value in file.records():
                    packed = pickle.dumps(value)
                    batch.append(((number, *place), packed))
                    size += len(packed) + (_WORK_OF_AN_IMAGE if self._tokenizer.images and b"image" in packed else 0)
                    if size > _BATCH_BYTES:
                        yield batch
                        batch, size = [], 0
            except UnreadableFileError as error:
                batch.append(((number, *error.place), pickle.dumps(error)))  # After the rows before it, in its turn.
                break
            if file.format not in summary.formats:
                summary.formats.append(file.format)
            for note in file.notes:
                summary.count(note, (number, 0, 0))
        yield batch

    def _tokenise(self, batch: _RawBatch) -> TokenBatch:
        tokenised = TokenBatch()
        rows = list(self._rendered_rows(batch, tokenised))
        texts = [self._needed(one.text + one.tail, example) for _, example, row, _ in rows for one in row.renderings]
        encodings = iter(self._tokenizer.encode(texts))
        for where, example, row, given in rows:
            encoded = [(rendered, next(encodings)) for rendered in row.renderings]
            sequences = given or [self._sequence(rendered, tokens, row.notes) for rendered, tokens in encoded]
            uncut = max([len(ids) for ids, _ in sequences])
            if uncut > self._tokenizer.max_length and self._splits(example):
                self._add_pieces(tokenised, sequences, row, uncut, where)
                continue
            try:
                if self._reply_budget and uncut + self._reply_budget > self._tokenizer.max_length:
                    raise UnusableRowError(
                        f"whose prompt leaves no room for --max-new-tokens {self._reply_budget} "
                        f"within --max-length {self._tokenizer.max_length}"
                    )
                if uncut > self._tokenizer.max_length:
                    sequences = self._shorten(sequences)
                if self._kind != "prompts" and not all(spans for _, spans in sequences):
                    raise UnusableRowError("with no token to train")
                if self._kind == "pairs" and sequences[0][0] == sequences[1][0]:
                    raise UnusableRowError("whose two sides come to the same tokens within --max-length")
            except UnusableRowError as error:
                hint = self._image_hint(sequences) if uncut + self._reply_budget > self._tokenizer.max_length else ""
                tokenised.summary.count(note := f"Skipped {{rows}} {error}{hint}", where)
                if uncut > self._tokenizer.max_length:
                    self._count_lost(tokenised.summary, note, example, encoded, given, kept=0)
                continue
            if uncut > self._tokenizer.max_length:
                why = ", since only text and token ids are split" if self._config.overlong == "split" else ""
                row.notes.add(note := f"Cut {{rows}} to --max-length {self._tokenizer.max_length}{why}")
                kept = sum(len(ids) for ids, _ in sequences)
                self._count_lost(tokenised.summary, note, example, encoded, given, kept)
            figures = (uncut, row.prompt_hash, row.content_hash, 0, example.desirable is False, *where)
            tokenised.add(sequences, figures, row.prompt)
            for note in row.notes:
                tokenised.summary.count(note, where)
        return tokenised

    def _splits(self, example: Example) -> bool:
        """Whether the row is split if it is long. A conversation is not: its replies would lose their prompts."""
        return self._config.overlong == "split" and self._kind == "sft" and isinstance(example.main, str)

    def _needed(self, text: str, example: Example) -> str:
        return text if self._splits(example) else self._tokenizer.clip(text)

    def _add_pieces(
        self, tokenised: TokenBatch, sequences: list[Encoded], row: RenderedRow, uncut: int, where: Where
    ) -> None:
        """Add a long document as several rows. They share its prompt hash, so they are held out together."""
        tokenizer, limit = self._tokenizer, self._tokenizer.max_length
        start_id = tokenizer.tokenizer.bos_token_id if tokenizer.start_text else None
        for number, piece in enumerate(chain.from_iterable(pieces(one, limit, start_id) for one in sequences), 1):
            tokenised.add([piece], (uncut, row.prompt_hash, row.content_hash ^ number, number, 0, *where), row.prompt)
        for note in (*row.notes, f"Split {{rows}} into pieces of at most --max-length {limit}"):
            tokenised.summary.count(note, where)

    def _count_lost(
        self,
        summary: Summary,
        note: str,
        example: Example,
        encoded: list[tuple[RenderedText, Tokens]],
        given: list[Encoded],
        kept: int,
    ) -> None:
        """Count the tokens that a long row loses, of its texts or of the `given` ids that it came with.

        A far end, never rendered or tokenised, counts at the rest's rate.
        """
        texts = [rendered.text + rendered.tail for rendered, _ in encoded]
        read = sum(len(self._tokenizer.clip(text)) for text in texts)
        whole = max(sum(map(len, texts)), 0 if self._kind == "prompts" else example.characters)
        tokens = sum(len(ids) for ids, _ in given) or sum(len(one.ids) for _, one in encoded) * whole // read
        summary.lost_tokens[note] = summary.lost_tokens.get(note, 0) + tokens - kept
        summary.lost_is_estimate |= read < whole

    def _rendered_rows(
        self, batch: _RawBatch, tokenised: TokenBatch
    ) -> Iterator[tuple[Where, Example, RenderedRow, list[Encoded]]]:
        """The usable rows, each with its sequences if it came as token ids."""
        summary = tokenised.summary
        for where, packed in batch:
            summary.rows += 1
            try:
                example = self._example(pickle.loads(packed), where, tokenised)
                schema = example.schema
                summary.shapes[schema.dataset_format] = summary.shapes.get(schema.dataset_format, 0) + 1
                for note in notes_on_reading(example):
                    summary.count(note, where)
                self._kind = self._kind or natural_kind(example)
                for one in labelled_replies(example) if self._kind == "feedback" else [example]:
                    try:
                        row = render_row(one, self._kind, self._config.train_on, self._masker)
                        yield where, one, row, self._token_rows.sequences(one.tokens, row.notes) if one.tokens else []
                    except UnusableRowError as error:  # The row's other replies may still do.
                        summary.count(f"Skipped {{rows}} {error}", where)
            except UnusableRowError as error:
                summary.count(f"Skipped {{rows}} {error}", where)
            except (BadRowError, UnreadableFileError) as error:
                if isinstance(error, UnreadableFileError) or not self._config.skip_bad_rows:
                    summary.refusal = where, str(error)
                    return
                summary.count("Skipped {rows} as malformed", where, error.reason)

    def _example(self, row: Any, where: Where, tokenised: TokenBatch) -> Example:
        if not (processor := self._tokenizer.images):
            return self._read(row, open_account(self._columns, None))
        file, fetches = where[0], self._config.fetch_images
        reader = ImageReader(processor, folder_of(self._source.files[file]), fetches=fetches)
        account = open_account(self._columns, reader)
        try:
            return self._read(row, account)
        except FetchError as error:
            if self._config.skip_bad_rows:
                raise
            # Not as the store's refusal, which is cached.
            raise InputError(printable(f"{Place(*where[1:]).within(self._source.file_names[file])}: {error}")) from None
        finally:
            tokenised.images.note(file, account.images, reader.files)

    def _sequence(self, rendered: RenderedText, tokens: Tokens, notes: Notes) -> Encoded:
        """The ids, with the loss mask in tokens. A token is trained if any of its characters is."""
        ids = tokens.ids
        spans = []
        previous = 1  # Nothing predicts the first token.
        for start, end, weight in rendered.loss_mask:
            first, begun = tokens.around(start)
            last = tokens.around(end)[1]
            if previous <= first < begun:
                if ids[first] in self._tokenizer.added_ids:
                    first += 1  # A role marker that swallows the white space after it still belongs to the prompt.
                elif self._config.train_on != "everything":
                    notes.add("Trained a token that joins the end of the prompt to the start of the reply in {rows}")
            first = max(first, previous)
            if first < last and weight > 0:
                spans.append((first, last, weight))
            previous = max(previous, last)
        if rendered.tail and previous <= self._tokenizer.max_length < len(ids):
            ids = ids[: self._tokenizer.max_length]  # Only the tail is too long, and losing it is no cut.
        return ids, around_images(spans, ids)

    def _shorten(self, sequences: list[Encoded]) -> list[Encoded]:
        """Keep the first tokens. Nothing is added, so a reply that was cut does not teach the model to stop there."""
        limit = self._tokenizer.max_length
        if self._config.overlong == "drop" or self._kind == "prompts":
            raise UnusableRowError(f"longer than --max-length {limit}")
        kept = []
        for ids, spans in sequences:
            if inside := [(start, min(end, limit), weight) for start, end, weight in spans if start < limit]:
                kept.append((ids[: inside[-1][1]], inside))
        if len(kept) < (2 if self._kind == "pairs" else 1):
            raise UnusableRowError(f"whose prompt alone fills --max-length {limit}")
        return kept

    def _image_hint(self, sequences: list[Encoded]) -> str:
        images = self._tokenizer.images
        can_shrink = images and images.family.resized and min(sequences[0][0], default=0) < 0
        return " (a lower --image-size takes fewer tokens)" if can_shrink else ""
