"""Rows read for their prompts. The answer and all other columns are kept for rewards, apart from the prompt."""

import json
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Literal, Self

from instep.data.readers.files import DataFile
from instep.data.schema.columns import ColumnMap
from instep.data.schema.formats import Example, ExampleReader
from instep.data.schema.messages import Conversation, Message
from instep.data.schema.raw_row import as_json
from instep.data.schema.records import BadRowError, UnreadableFileError, UnusableRowError
from instep.data.sources import Source, find_source
from instep.errors import InputError
from instep.notices import notice
from instep.text import counted, printable


@dataclass(frozen=True)
class Prompt:
    """A conversation that awaits a reply, with the row and the answer that rewards read."""

    conversation: Conversation
    """The turns up to the reply, with the row's tools and template arguments. A list of turns stands for one."""
    row: dict[str, Any] = field(default_factory=dict)
    """Every column, as in the file."""
    answer: str | None = None
    origin: str = "a prompt"

    def __post_init__(self) -> None:
        if isinstance(self.conversation, list):
            object.__setattr__(self, "conversation", Conversation(self.conversation))

    @classmethod
    def of_text(cls, text: str) -> Self:
        return cls(Conversation([{"role": "user", "content": text}]), {"prompt": text})

    @classmethod
    def unpack(cls, packed: bytes, origin: str) -> Self:
        conversation, row, answer = json.loads(packed)
        return cls(Conversation(*conversation), row, answer, origin)

    def pack(self) -> bytes:
        conversation = [self.messages, self.conversation.tools, self.conversation.template_args]
        return as_json([conversation, self.row, self.answer]).encode()

    def with_reply(self, reply: str) -> Conversation:
        """The conversation that ends with this reply."""
        return replace(self.conversation, messages=[*self.messages, {"role": "assistant", "content": reply}])

    @property
    def messages(self) -> list[Message]:
        return self.conversation.messages

    @property
    def text(self) -> str:
        """The user's last turn."""
        return next((turn for turn in reversed(self.messages) if turn["role"] == "user"), self.messages[-1])["content"]


def conversation_before_reply(example: Example) -> Conversation:
    """The conversation up to its last reply, or up to where a pair's sides part."""
    main, rejected = example.main, example.rejected
    if isinstance(main, str) and rejected is not None:
        raise UnusableRowError("with two answers but no prompt")
    conversation = Conversation([{"role": "user", "content": main}]) if isinstance(main, str) else main
    messages = list(conversation.messages)
    if isinstance(rejected, Conversation):
        sides = enumerate(zip(messages, rejected.messages, strict=False))
        parting = next((index for index, (one, other) in sides if one != other and one["role"] == "assistant"), None)
        messages = messages[:parting]
    while messages and messages[-1]["role"] == "assistant":
        messages.pop()
    if not messages or not messages[-1]["content"].strip():
        raise UnusableRowError("with an empty prompt")
    return replace(conversation, messages=messages)


def prompt_of(example: Example) -> Prompt:
    """An example's prompt. With no column for the answer, that is the reply with which the conversation goes on."""
    conversation = conversation_before_reply(example)
    main, answer = example.main, example.answer
    if answer is None and isinstance(main, Conversation) and main.messages[len(conversation.messages) :]:
        answer = main.messages[-1]["content"]
    return Prompt(conversation, example.columns or {}, answer if answer and answer.strip() else None)


def read_prompts(names: Sequence[str], columns: Mapping[str, str] | None = None, **options: Any) -> list[Prompt]:
    """The prompts of any data, with no tokenizer. The options are those of `prompts_in`."""
    return list(prompts_in(list(map(find_source, names)), columns or {}, **options))


def prompts_in(
    sources: Sequence[Source],
    columns: Mapping[str, str],
    *,
    encoding: str | None = None,
    text_rows: Literal["line", "paragraph", "file"] = "line",
    skip_bad_rows: bool = False,
    pairs: bool = False,
) -> Iterator[Prompt]:
    """The prompts of these sources, streamed. With `pairs`, a row that is no preference pair is a bad one."""
    column_map = ColumnMap.parse(columns)
    reader = ExampleReader(column_map)
    skipped: Counter[str] = Counter()
    first: dict[str, str] = {}
    for path, name in (file for source in sources for file in zip(source.files, source.file_names, strict=True)):
        try:
            for place, row in DataFile(path, column_map, text_rows, encoding).records():
                try:
                    if pairs:
                        reader.read(row).require_pair()
                    yield replace(prompt_of(reader.read_prompt(row)), origin=place.within(name))
                except (UnusableRowError, BadRowError) as error:
                    if isinstance(error, BadRowError) and not skip_bad_rows:
                        raise InputError(printable(f"{place.within(name)}: {error}")) from None
                    reason = "as malformed" if isinstance(error, BadRowError) else str(error)
                    skipped[reason] += 1
                    first.setdefault(reason, place.within(name))
        except UnreadableFileError as error:
            raise InputError(printable(f"{error.place.within(name)}: {error}")) from None
    for reason, count in skipped.items():
        notice(printable(f"Skipped {counted(count, 'row')} {reason} (first: {first[reason]})."))
