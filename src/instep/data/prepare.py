"""Data preparation: from a config to the rows that a run trains and evaluates on."""

import hashlib
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from instep.data.cache import cache_key, cached_store
from instep.data.chat.render import RowFormat
from instep.data.chat.tokenizer import ChatTokenizer
from instep.data.config import DataConfig
from instep.data.images.reader import folder_of
from instep.data.images.rows import with_reason
from instep.data.readers.files import format_hint
from instep.data.schema.columns import ColumnMap
from instep.data.selection import held_out_target, hold_out, mix
from instep.data.sources import Source, blank_source, find_source
from instep.data.tokenized.build import StoreBuilder
from instep.data.tokenized.dataset import Rows
from instep.data.tokenized.store import Store
from instep.errors import InputError
from instep.text import counted, printable
from instep.units import format_bytes

_ANNOUNCED_FROM_BYTES = 20_000_000


@dataclass(frozen=True)
class Prepared:
    """A run's training and held-out rows."""

    train: Rows
    held_out: Rows
    digests: dict[str, str]
    """Digests of the contents of `data` and of `eval_data`, wherever their files lie."""
    notices: list[str]
    """All that was cut, dropped, skipped or changed, counted."""

    @property
    def image_tokens(self) -> int:
        """The tokens of the largest image, or 0."""
        return max(self.train.image_tokens, self.held_out.image_tokens)


@dataclass(frozen=True)
class Tokenised:
    """One source, with its token store."""

    source: Source
    store: Store

    @property
    def digest(self) -> str:
        return self.source.digest + self.store.images.digest

    @property
    def notices(self) -> list[str]:
        notices = [*self.source.notices, *self.store.notices()]
        summary = self.store.summary
        if len(summary.dataset_formats) > 1:
            counts = "; ".join(f"{counted(count, 'row')} of {name}" for name, count in summary.shapes.items())
            notices.append(printable(f"{self.source.name} mixes dataset formats: {counts}."))
        return notices


def prepare(config: DataConfig, tokenizer: ChatTokenizer, *, seed: int, kind: RowFormat = "sft") -> Prepared:
    """A run's rows. Every rank may call this at once: one on each host does the work, and all get the same rows."""
    training, evaluation = tokenise(config, tokenizer, kind)
    for part in (*training, *evaluation):
        if not len(part.store):
            rows = counted(part.store.summary.rows, "row")
            raise InputError(" ".join([f"Nothing to train on in the {rows} of {part.source.name}.", *part.notices]))
    return select(config, tokenizer, training, evaluation, seed)


def tokenise(
    config: DataConfig, tokenizer: ChatTokenizer, kind: RowFormat | None
) -> tuple[list[Tokenised], list[Tokenised]]:
    """The sources for training and for evaluation. With no `kind`, the first row decides it."""
    ColumnMap.parse(config.columns)
    sources = [find_source(name) for name in (*config.data, *config.eval_data)]
    parts = []
    for source in sources:
        store = _store(source, config, tokenizer, kind)
        if not kind and store.summary.kind == "prompts" and store.summary.dataset_formats != {"prompt only"}:
            store = _store(source, config, tokenizer, "sft")  # The first row only lacks its reply.
        parts.append(Tokenised(source, store))
        kind = kind or store.summary.kind
    if not config.data:
        with blank_source(config.blank_rows) as source:
            return [Tokenised(source, _store(source, config, tokenizer, kind))], parts
    return parts[: len(config.data)], parts[len(config.data) :]


def _store(source: Source, config: DataConfig, tokenizer: ChatTokenizer, kind: RowFormat | None) -> Store:
    template = tokenizer.template
    key = cache_key(
        source.digest,
        [format_hint(file) for file in source.files],
        hashlib.sha256(tokenizer.definition.encode()).hexdigest(),
        [template.sources, template.variables, template.date, tokenizer.stop_ids, tokenizer.start_text],
        [kind, tokenizer.max_length, config.overlong, config.train_on, config.system_prompt],
        [config.reply_budget(tokenizer.max_length), config.prompts_are_optional],
        [config.columns, config.encoding, config.text_rows, config.skip_bad_rows, config.add_tokens],
        tokenizer.images and [tokenizer.images.fingerprint, config.fetch_images],
    )

    def build(folder: Path) -> None:
        StoreBuilder(config, tokenizer, kind).build(source, folder)
        source.check_unchanged()

    size = sum(size for size, _ in source.stamps)
    wait = f"Tokenising {source.name} ({format_bytes(size)}). Later starts will reuse the result."
    while True:
        store = cached_store(key, source.file_names, build, wait if size > _ANNOUNCED_FROM_BYTES else "")
        store.images.folders = list(map(folder_of, source.files))
        if not (changed := store.images.changed()):
            break
        key = cache_key(key, changed)  # Only the store knows which files of images it depends on.
    if tokenizer.images:
        tokenizer.images.learn_store(store.images.find)
    if store.summary.refusal:
        where, message = store.summary.refusal
        raise InputError(printable(f"{store.name(where)}: {message if tokenizer.images else with_reason(message)}"))
    if not store.summary.rows:
        raise InputError(f"{source.name} holds no rows, so there is nothing to train on.")
    return store


def select(
    config: DataConfig, tokenizer: ChatTokenizer, training: list[Tokenised], evaluation: list[Tokenised], seed: int
) -> Prepared:
    """Hold rows out, then mix the rest, so that no repeated row is on both sides."""
    notices = [notice for part in (*training, *evaluation) for notice in part.notices]
    for name in config.template_args:
        if not any(name in source for source in tokenizer.template.sources.values()):
            notices.append(f"--template-args {name} has no effect: the chat template never reads it.")
    rows = Rows([part.store for part in training])
    prompts = rows.column("prompt_hash")
    as_read = prompts[rows.first_pieces()]  # A split document counts once, however many pieces it has.
    target = 0 if evaluation or not config.data else held_out_target(len(as_read), config.eval_share)
    held = np.isin(prompts, as_read[hold_out(as_read, target, seed)])
    if target and not held.any():
        is_one_document = len(as_read) == 1 < len(rows)
        why = (
            "a document's pieces stay together. Pass --eval-data"
            if is_one_document
            else "all rows have the same prompt"
        )
        notices.append(f"Held nothing out for evaluation: {why}.")
    held_out = Rows([part.store for part in evaluation]) if evaluation else rows.take(np.flatnonzero(held))
    if evaluation and (shared := int(np.isin(held_out.column("prompt_hash"), prompts).sum())):
        notices.append(f"The training data has the prompt of {counted(shared, 'evaluation row')} of {len(held_out):,}.")

    kept = np.flatnonzero(~held)
    if config.mix and all(len(part.store) for part in training):
        ends = np.cumsum([len(part.store) for part in training])
        by_source = np.split(kept, np.searchsorted(kept, ends[:-1]))
        mixed = mix(by_source, config.mix, rows.column("content_hash"), seed)
        for part, before, after in zip(training, by_source, mixed, strict=True):
            if len(after) > len(before):
                notices.append(
                    f"To meet --mix, an epoch repeats the {counted(len(before), 'row')} of {part.source.name} "
                    f"to make {len(after):,}."
                )
        kept = np.concatenate(mixed)
    digests = {
        name: hashlib.sha256(",".join(part.digest for part in parts).encode()).hexdigest()
        for name, parts in (("data", training), ("eval_data", evaluation))
    }
    return Prepared(rows.take(kept), held_out, digests, notices)
