"""Rows read for their prompts. The answer and all other columns are kept for rewards, apart from the prompt."""

import json
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import takewhile
from typing import Any, Literal, Self

from instep.data.images.image import shown
from instep.data.images.processor import ImageProcessor
from instep.data.images.reader import ImageReader, folder_of
from instep.data.images.rows import open_account, with_data_urls, with_parts, with_reason
from instep.data.readers.files import DataFile
from instep.data.schema.columns import ColumnMap
from instep.data.schema.feedback import FeedbackReader
from instep.data.schema.formats import Example, ExampleReader
from instep.data.schema.messages import Conversation, Message
from instep.data.schema.notes import Tally, notes_on_reading
from instep.data.schema.raw_row import as_json
from instep.data.schema.records import BadRowError, UnreadableFileError, UnusableRowError
from instep.data.sources import Source, find_source
from instep.errors import InputError
from instep.notices import notice
from instep.text import composed, printable

_PACKED = ("messages", "tools", "template_args", "has_default_system")


@dataclass(frozen=True)
class Prompt:
    """A conversation that awaits a reply, with the row and the answer that rewards read."""

    conversation: Conversation
    """The turns up to the reply, with the row's tools and template arguments. A list of turns stands for one."""
    row: dict[str, Any] = field(default_factory=dict)
    """Every column, as in the file."""
    answer: str | None = None
    origin: str = "a prompt"
    calls: list[dict[str, Any]] | None = None
    """The tool calls of the reply with which the row's conversation goes on, if it makes any."""

    def __post_init__(self) -> None:
        if isinstance(self.conversation, list):
            object.__setattr__(self, "conversation", Conversation(self.conversation))

    @classmethod
    def of_text(cls, text: str) -> Self:
        return cls(Conversation([{"role": "user", "content": composed(text)}]), {"prompt": text})

    @classmethod
    def unpack(cls, packed: bytes, origin: str) -> Self:
        conversation, row, answer, calls = json.loads(packed)
        return cls(Conversation(**conversation), row, answer, origin, calls)

    def pack(self) -> bytes:
        conversation = {name: getattr(self.conversation, name) for name in _PACKED}
        row = with_data_urls(self.row) if self.conversation.images else self.row
        return as_json([conversation, row, self.answer, self.calls]).encode()

    def with_reply(self, reply: str | Message) -> Conversation:
        """The conversation that ends with this reply, which is a turn or the text of one."""
        turn = {"role": "assistant", "content": reply} if isinstance(reply, str) else reply
        return replace(self.conversation, messages=[*self.messages, turn])

    @property
    def extras(self) -> dict[str, Any]:
        """What it is rendered with beside its turns, if anything: `tools` and `template_args`."""
        extras = {"tools": self.conversation.tools, "template_args": self.conversation.template_args}
        return {name: value for name, value in extras.items() if value}

    @property
    def key(self) -> str:
        """Equal for prompts that ask a model the same."""
        return as_json([self.messages, self.extras])

    @property
    def messages(self) -> list[Message]:
        return self.conversation.messages

    @property
    def text(self) -> str:
        """The user's last turn, with "<image>" for each image."""
        asked = next((turn for turn in reversed(self.messages) if turn["role"] == "user"), self.messages[-1])
        return shown(asked["content"])

    @property
    def turns(self) -> list[Message]:
        """Its messages as data has them: images are content parts, which hold a path or a data URL."""
        images = self.conversation.images
        return [with_parts(turn, images) for turn in self.messages] if images else self.messages


def with_system_prompt(conversation: Conversation, system_prompt: str | None) -> Conversation:
    """The conversation with this system turn, unless its row has one. It replaces one that a run's settings gave."""
    messages = conversation.messages[conversation.has_default_system :]
    if not system_prompt or messages[0]["role"] == "system":
        return conversation
    system = {"role": "system", "content": composed(system_prompt)}
    return replace(conversation, messages=[system, *messages], has_default_system=True)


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
    if not messages or not (messages[-1]["content"].strip() or example.may_lack_prompt):
        raise UnusableRowError("with an empty prompt")
    return replace(conversation, messages=messages)


def prompt_of(example: Example) -> Prompt:
    """An example's prompt. With no column for the answer, that is the reply with which the conversation goes on."""
    conversation = conversation_before_reply(example)
    main, answer = example.main, example.answer
    rest = main.messages[len(conversation.messages) :] if isinstance(main, Conversation) else []
    if answer is None and rest:
        answer = rest[-1]["content"]
    replies = takewhile(lambda turn: turn["role"] == "assistant", rest)
    is_approved = example.answer != ""
    calls = [call for turn in replies for call in turn.get("tool_calls", ())] if is_approved else []
    answer = answer if answer and answer.strip() else None
    return Prompt(conversation, example.columns or {}, answer, calls=calls or None)


def read_prompts(names: Sequence[str], columns: Mapping[str, str] | None = None, **options: Any) -> list[Prompt]:
    """The prompts of any data, with no tokenizer, and with training's notices. The options are `prompts_in`'s."""
    return list(prompts_in(list(map(find_source, names)), columns or {}, names_unread=True, **options))


def prompts_in(
    sources: Sequence[Source],
    columns: Mapping[str, str],
    *,
    encoding: str | None = None,
    text_rows: Literal["line", "paragraph", "file"] = "line",
    skip_bad_rows: bool = False,
    pairs: bool = False,
    feedback: bool = False,
    names_unread: bool = False,
    origins: Collection[str] | None = None,
    images: ImageProcessor | None = None,
    fetch_images: bool = False,
    limit: int | None = None,
    is_optional: bool = False,
) -> Iterator[Prompt]:
    """The prompts of these sources, streamed. With `pairs`, a row that is no preference pair is a bad one.

    Skipped rows get a notice. So does what the prompts leave unread, if `names_unread`: rows that are only passed on
    to a run are accounted for there. With `origins`, only the rows at those places are read. Images are refused
    unless there is a processor for them. After `limit` prompts, no further row is read.
    If a prompt `is_optional`, a row that has none gets an empty one. With `feedback`, labels are read as in KTO.
    """
    column_map = ColumnMap.parse(columns)
    reader, given = (FeedbackReader if feedback else ExampleReader)(column_map), 0
    for source in sources:
        tally = Tally()
        for path, name in zip(source.files, source.file_names, strict=True):
            file = DataFile(path, column_map, text_rows, encoding)
            image_reader = ImageReader(images, folder_of(path), fetches=fetch_images) if images else None
            try:
                for place, row in file.records():
                    if given == limit:
                        break
                    origin = place.within(name)
                    if origins is not None and origin not in origins:
                        continue
                    try:
                        if pairs:
                            reader.read(row, open_account(column_map, image_reader)).require_pair()
                        account = open_account(column_map, image_reader)
                        example = reader.read_prompt(row, account, is_optional=is_optional)
                        for note in notes_on_reading(example) if names_unread else ():
                            tally.count(note, origin)
                        yield replace(prompt_of(example), origin=origin)
                        given += 1
                    except UnusableRowError as error:
                        tally.count(f"Skipped {{rows}} {error}", origin)
                    except BadRowError as error:
                        if not skip_bad_rows:
                            refusal = str(error) if images else with_reason(str(error))
                            raise InputError(printable(f"{origin}: {refusal}")) from None
                        tally.count("Skipped {rows} as malformed", f"{origin}: {error.reason}")
            except UnreadableFileError as error:
                raise InputError(printable(f"{error.place.within(name)}: {error}")) from None
            for note in file.notes:
                tally.count(note, name)
        for text in source.notices:
            notice(text)
        tally.report()
