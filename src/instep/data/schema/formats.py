"""Dataset formats: from a row in any known one to a conversation, a text, or a pair of either."""

import re
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from functools import lru_cache
from typing import Any
from unicodedata import is_normalized, normalize

from instep.data.schema.aliases import ANSWER_COLUMNS, plain_name
from instep.data.schema.columns import ColumnMap, RowSchema, find_schema
from instep.data.schema.messages import (
    Conversation,
    Message,
    MessageReader,
    as_structure,
    as_text,
    is_message,
    is_transcript,
    opens_as_turns,
    read_system,
    read_tools,
    read_transcript,
)
from instep.data.schema.raw_row import as_json
from instep.data.schema.records import BadRowError, UnusableRowError, quoted

_UNPAIRED_PREFERENCE = {"prompt", "completion", "label"}
_SPELLS_ANSWER_SPANS = re.compile(r"""\[?\{["'](answer_start["']:|text["']:.*["']answer_start["']:)""", re.DOTALL)


@dataclass(slots=True)
class Example:
    """What one row says, whatever its dataset format."""

    schema: RowSchema
    main: Conversation | str
    """For a pair, its chosen side."""
    rejected: Conversation | str | None = None
    composed: bool = False
    """Whether its accents came as separate characters."""
    columns: dict[Any, Any] | None = None
    """The row itself, if it was read for its prompt."""
    answer: str | None = None

    def require_pair(self) -> Conversation | str:
        """The rejected side. A row that has none is refused."""
        if self.rejected is None:
            raise BadRowError(
                f"this row's format is {self.schema.dataset_format}, but preference training needs pairs",
                'Give rows with "chosen" and "rejected", and a "prompt" unless both are whole conversations, '
                "or name them with --columns chosen=COLUMN rejected=COLUMN.",
            )
        return self.rejected


class ExampleReader:
    """Turns rows into examples, recognising each row's dataset format by its columns."""

    def __init__(self, columns: ColumnMap, system_prompt: str | None = None) -> None:
        self._turns = MessageReader(columns.turn_names)
        self._system_prompt = system_prompt
        self._schema = lru_cache(maxsize=256)(lambda names: find_schema(names, columns.fields))
        without_reply = {"completion": "", **columns.fields}
        self._prompt_schema = lru_cache(maxsize=256)(lambda names: find_schema(names, without_reply))

    def read(self, row: Any) -> Example:
        row = _with_named_columns(row)
        return _with_composed_accents(self._example(row, _schema_of(row, self._schema)))

    def read_prompt(self, row: Any) -> Example:
        """A row read for its prompt. The answer's column may hold anything, and stays out of the conversation."""
        row = _with_named_columns(row)
        schema = _schema_of(row, self._prompt_schema)
        if "text" in schema.paths or {"chosen", "rejected"} <= schema.paths.keys():
            example = self._example(row, schema)
        else:
            example = Example(schema, self._conversation(self._prompt(row, schema), row, schema))
        example.columns, example.answer = row, _answer(row, schema)
        return _with_composed_accents(example)

    def _example(self, row: dict[Any, Any], schema: RowSchema) -> Example:
        if "text" in schema.paths:
            text = self._text(row, schema, "text")
            if not is_transcript(text):
                return Example(schema, text)
            return Example(schema, self._conversation(read_transcript(text), row, schema))
        messages = self._prompt(row, schema)
        if "chosen" in schema.paths or "rejected" in schema.paths:
            return self._pair(messages, row, schema)
        if "completion" in schema.paths:
            if row.keys() == _UNPAIRED_PREFERENCE and str(row["label"]).strip().lower() == "false":
                raise UnusableRowError('whose "label" marks the reply as a bad one')
            messages = self._completed(messages, row, schema)
        return Example(schema, self._conversation(messages, row, schema))

    def _completed(self, prompt: list[Message], row: Mapping[Any, Any], schema: RowSchema) -> list[Message]:
        reply = self._field(row, schema, "completion", "assistant")
        if not prompt or not reply:
            return prompt + reply
        last = prompt[-1]
        if "messages" in schema.paths and last["role"] == reply[0]["role"] == "assistant" and len(reply) == 1:
            if reply[0]["content"].strip() in ("", last["content"].strip()) and "tool_calls" not in reply[0]:
                return prompt
            if last["content"].strip():
                messages, completion = schema.name("messages"), schema.name("completion")
                raise BadRowError(
                    f"{quoted(messages)} ends with a reply, and {quoted(completion)} holds another",
                    f"To train the conversation alone, pass --columns messages={messages}.",
                )
        if last["role"] == "user" and reply[0]["role"] in ("system", "user"):
            value = schema.values(row, "completion")[0]
            repeats = any(turn["role"] == "user" and last["content"].strip() in turn["content"] for turn in reply)
            if isinstance(value, str) and not repeats:
                return [*prompt, {"role": "assistant", "content": value}]  # The task was to write a chat as JSON.
        return _continued(prompt, reply)

    def _prompt(self, row: Mapping[Any, Any], schema: RowSchema) -> list[Message]:
        messages: list[Message] = []
        for field in ("history", "messages"):
            for value in schema.values(row, field):
                if value or field == "messages":
                    messages += self._turns.read(value, quoted(schema.name(field)))
        if "prompt" not in schema.paths:
            return messages
        turns = self._field(row, schema, "prompt", "user")
        if turns and turns[-1]["role"] == "assistant" and not turns[-1]["content"] and len(turns[-1]) == 2:
            turns = turns[:-1]  # The "Assistant:" that ends a transcript's prompt.
        if (context := self._text(row, schema, "context")).strip() and turns:
            # A question is asked about a passage already shown; an instruction comes before its input.
            pieces = [turns[-1]["content"], context]
            if plain_name(schema.name("prompt")) in ("question", "query"):
                pieces.reverse()
            turns[-1] = turns[-1] | {"content": "\n\n".join(piece for piece in pieces if piece)}
        return messages + turns

    def _pair(self, prompt: list[Message], row: Mapping[Any, Any], schema: RowSchema) -> Example:
        given = {side for side in ("chosen", "rejected") if any(v is not None for v in schema.values(row, side))}
        if "rejected" not in given:
            raise BadRowError('has "chosen" but no "rejected"' if given else "has neither side of its pair")
        rejected = self._field(row, schema, "rejected", "assistant")
        replied = bool(prompt) and prompt[-1]["role"] == "assistant"
        if "chosen" in given:
            chosen = self._field(row, schema, "chosen", "assistant")
        elif "chosen" not in schema.paths and "completion" in schema.paths:
            chosen = self._field(row, schema, "completion", "assistant")
        elif "chosen" not in schema.paths and replied:
            chosen = prompt[-1:]
        else:
            raise BadRowError('has "rejected" but no "chosen"')
        if replied and chosen[-1:] == prompt[-1:]:
            prompt = prompt[:-1]  # "messages" often repeats the chosen conversation whole.
        sides = [_continued(prompt, side) for side in (chosen, rejected)]
        if all(len(side) == 1 and side[0]["role"] == "assistant" for side in sides):
            return Example(schema, sides[0][0]["content"], sides[1][0]["content"])
        return Example(schema, self._conversation(sides[0], row, schema), self._conversation(sides[1], row, schema))

    def _field(self, row: Mapping[Any, Any], schema: RowSchema, field: str, role: str) -> list[Message]:
        """A field that may hold turns, a transcript, or the text of one turn by `role`."""
        value, *others = schema.values(row, field)
        if others:
            return [{"role": role, "content": self._text(row, schema, field)}]
        if field == "completion":
            value = _first_answer(value, schema)
        if isinstance(value, str):
            if field != "completion" and is_transcript(value):
                return read_transcript(value)
            if not _spells_turns(value, field):
                return [{"role": role, "content": value}]
        elif isinstance(value, list) and len(value) == 1 and isinstance(value[0], str):
            return [{"role": role, "content": value[0]}]
        elif not (is_message(value) or (isinstance(value, list) and all(isinstance(turn, dict) for turn in value))):
            return [{"role": role, "content": self._text(row, schema, field)}]
        return self._turns.read(value, quoted(schema.name(field)))

    @staticmethod
    def _text(row: Mapping[Any, Any], schema: RowSchema, field: str) -> str:
        values = schema.values(row, field)
        texts = [value if type(value) is str else as_text(value, quoted(schema.name(field))) for value in values]
        return "\n\n".join(filter(None, texts))

    def _conversation(self, messages: list[Message], row: Mapping[Any, Any], schema: RowSchema) -> Conversation:
        conversation = Conversation(messages)
        given = [read_system(value, "the system prompt") for value in schema.values(row, "system")]
        system = "\n\n".join(text for text in given if text.strip())
        if messages and messages[0]["role"] != "system":
            if content := system or self._system_prompt:
                conversation.messages = [{"role": "system", "content": content}, *messages]
        elif messages and system:
            if own := messages[0]["content"].strip():
                conversation.has_second_system = system.strip() not in own
            else:
                conversation.messages = [messages[0] | {"content": system}, *messages[1:]]
        if "tools" in schema.paths:
            conversation.tools = read_tools(schema.values(row, "tools")[0])
        for value in schema.values(row, "template_args"):
            arguments = as_structure(value, quoted(schema.name("template_args"))) or {}
            if not isinstance(arguments, dict):
                raise BadRowError(f"{quoted(schema.name('template_args'))} should be an object of template arguments")
            conversation.template_args |= {str(name): item for name, item in arguments.items() if item is not None}
        for value in schema.values(row, "enable_thinking"):
            if switch := as_text(value, '"enable_thinking"').strip().lower():
                if switch not in ("true", "false", "1", "0"):
                    raise BadRowError(f'"enable_thinking" is {quoted(switch)}, not true or false')
                conversation.template_args["enable_thinking"] = switch in ("true", "1")
        return conversation


def _with_named_columns(row: Any) -> dict[Any, Any]:
    if isinstance(row, Exception):
        raise row
    if isinstance(row, list):
        return {"messages": row} if row and is_message(row[0]) else {str(n): cell for n, cell in enumerate(row, 1)}
    if not isinstance(row, dict):
        raise BadRowError(f"a row should be an object with named fields, but this is {quoted(row)}")
    if isinstance(request := row.get("input"), dict) and "messages" in request:
        return {key: value for key, value in row.items() if key != "input"} | request  # OpenAI's preference format
    return row


def _schema_of(row: Mapping[Any, Any], find: Callable[[tuple[Any, ...]], RowSchema]) -> RowSchema:
    try:
        return find(tuple(row))
    except BadRowError:
        # Tables merged from several dataset formats give every row every column, and leave the unused ones empty.
        with suppress(BadRowError):
            schema = find(tuple(key for key, value in row.items() if value not in (None, "")))
            if schema.paths.keys() & {"messages", "completion", "rejected"}:
                return schema
        raise


def _answer(row: Mapping[Any, Any], schema: RowSchema) -> str | None:
    """A row's answer: the column that --columns names, or else the first of ANSWER_COLUMNS that it has."""
    values = schema.values(row, "completion")
    if not values:
        read = {path[0] for paths in schema.paths.values() for path in paths}
        others = {plain_name(name): cell for name, cell in row.items() if name not in read and cell not in (None, "")}
        values = [others[name] for name in ANSWER_COLUMNS if name in others][:1]
    return "\n\n".join(map(_answer_text, values)) if values else None


def _answer_text(value: Any) -> str:
    """An answer as text: the first of several accepted ones, or the last turn of a reply given as turns."""
    if isinstance(value, list) and value:
        return _answer_text(value[-1] if is_message(value[-1]) else value[0])
    if isinstance(value, dict) and (key := next((key for key in ("content", "text", "value") if key in value), None)):
        return _answer_text(value[key])
    if isinstance(value, list | dict):
        return as_json(value) if value else ""
    return as_text(value, "the answer")


def _with_composed_accents(example: Example) -> Example:
    example.main, example.rejected = _composed(example.main, example), _composed(example.rejected, example)
    return example


def _composed(side: Any, example: Example) -> Any:
    """A side in NFC, if it came in NFD. macOS and PDF tools write that form, which models have hardly seen."""
    if isinstance(side, Conversation):
        for message in side.messages:
            if not message["content"].isascii():
                message["content"] = _composed(message["content"], example)
    elif isinstance(side, str) and is_normalized("NFD", side) and not is_normalized("NFC", side):
        example.composed = True
        return normalize("NFC", side)
    return side


def _spells_turns(text: str, field: str) -> bool:
    """Whether a cell holds turns, as a table must, and not just text that looks like JSON."""
    is_side = field in ("chosen", "rejected")
    if not text.lstrip().startswith(("[", "{") if is_side else "["):
        return False
    try:
        turns = as_structure(text, "") if text.lstrip("[ \t\n").startswith("{") else None
    except BadRowError:
        # Damaged turns, as in a cell that a spreadsheet cut short, must be refused and not trained as they stand.
        return opens_as_turns(text) and (is_side or text.rstrip().endswith("}]"))
    return is_message(turns) or (isinstance(turns, list) and all(map(is_message, turns)))


def _first_answer(value: Any, schema: RowSchema) -> Any:
    """SQuAD and its kin list each accepted answer with its place in the passage. Any other value stays as it is."""
    spans = value
    if isinstance(value, str):
        if not _SPELLS_ANSWER_SPANS.match(value) or plain_name(schema.name("completion")) != "answers":
            return value
        spans = as_structure(value, quoted(schema.name("completion")))
    first = spans[0] if isinstance(spans, list) and spans else spans
    if not (isinstance(first, dict) and {"text", "answer_start"} <= first.keys()):
        return value
    texts = first["text"]
    return as_text(next(iter(texts), "") if isinstance(texts, list) else texts, "the answer")


def _continued(prompt: list[Message], reply: list[Message]) -> list[Message]:
    """The prompt and then the reply, unless the reply is a whole conversation that opens as the prompt does."""
    if len(reply) < 2 or reply[0]["role"] not in ("system", "user"):
        return prompt + reply
    repeats = any(turn["role"] == "user" and turn in prompt for turn in reply[:2])
    if prompt and prompt[-1]["role"] != "user" and not repeats:
        return prompt + reply if reply[0]["role"] == "user" else reply
    system = [turn for turn in prompt[:1] if turn["role"] == "system" and reply[0]["role"] != "system"]
    return system + reply
