"""Dataset formats: from a row in any known one to an example, with its labels and its weight obeyed."""

from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from functools import lru_cache
from itertools import zip_longest
from typing import Any

from instep.data.schema.accounting import KeyAccount
from instep.data.schema.aliases import ANSWER_COLUMNS, FIELDS, plain_name
from instep.data.schema.cells import as_text, is_blank
from instep.data.schema.columns import ColumnMap, RowSchema, find_schema
from instep.data.schema.fields import FieldReader
from instep.data.schema.labels import Label, LabelRules
from instep.data.schema.messages import Conversation, is_message
from instep.data.schema.raw_row import as_json
from instep.data.schema.records import BadRowError, UnreadableFileError, UnusableRowError, quoted
from instep.data.schema.token_ids import TokenRow, hides_tokens, read_token_row
from instep.data.schema.turns import TurnReader
from instep.text import composed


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
    unread: Collection[str] = ()
    """What was not read, beside the schema's unread columns, as in: key "id" of a turn."""
    notes: Collection[str] = ()
    """What its labels and the like changed, each as a sentence in which "{rows}" stands for the count."""
    tokens: TokenRow | None = None
    """The ids of a row that came tokenised. Its `main` is an empty text."""
    desirable: bool | None = None
    """What the label of a row that was read as feedback says."""
    has_turn_labels: bool = False
    may_lack_prompt: bool = False
    """Whether it was read for an environment, which can supply one."""

    @property
    def characters(self) -> int:
        """The length of the text on both sides, before any template."""
        sides = (self.main, self.rejected or "")
        return sum(len(one) if isinstance(one, str) else sum(len(m["content"]) for m in one.messages) for one in sides)

    def require_pair(self) -> Conversation | str:
        """The rejected side. A row that has none is refused."""
        if self.rejected is None:
            raise BadRowError(
                f"this row's format is {self.schema.dataset_format}, but preference training needs pairs",
                'Give rows with "chosen" and "rejected", and a "prompt" unless both are whole conversations, '
                "or name them with --columns chosen=COLUMN rejected=COLUMN.",
            )
        if isinstance(self.main, Conversation) and isinstance(self.rejected, Conversation):
            for one, other in zip_longest(self.main.messages, self.rejected.messages):
                replies = (turn for turn in (one, other) if turn and turn["role"] == "assistant")
                if one != other and any(reply.get("weight", 1) != 1 for reply in replies):
                    raise BadRowError(
                        "a reply in which the sides differ has a weight, but preference training counts it whole",
                        "Remove the weight, pass --skip-bad-rows, or leave all masks unread with --columns mask=.",
                    )
        return self.rejected


class ExampleReader:
    """Turns rows into examples, recognising each row's dataset format by its columns."""

    def __init__(self, columns: ColumnMap, system_prompt: str | None = None) -> None:
        self._columns = columns
        self._system_prompt = system_prompt
        self._turns = TurnReader(columns.turn_names, columns.labels)
        self._schema = lru_cache(maxsize=256)(lambda names: find_schema(names, columns))
        # A turn's label is beside the point in a prompt, which is not trained, and in a pair, which is ranked.
        self._unjudged_turns = TurnReader(columns.turn_names, LabelRules(""))
        self._prompt_schema = lru_cache(maxsize=256)(lambda names: find_schema(names, columns, for_prompt=True))

    def read(self, row: Any, account: KeyAccount | None = None) -> Example:
        """A row's example. A new `account` may be given that reads images, which are otherwise refused."""
        row, account = self._renamed(_with_named_columns(row)), account or KeyAccount(self._columns.ignored)
        schema = account.take_columns(row, _schema_of(row, self._schema))
        schema.check_unread(row, account)
        turns = self._unjudged_turns if "rejected" in schema.paths else self._turns
        if "input_ids" in schema.paths:
            cells = {name: schema.values(row, name)[0] for name in schema.paths}
            example = Example(schema, "", tokens=read_token_row(cells))
        else:
            example = Example(schema, *FieldReader(row, schema, account, turns, self._system_prompt).sides())
            if "input_ids" in schema.others:
                self._account_for_ids(row, schema, account)
        if schema.labels:
            self._obey_labels(example, schema.label_values(row), account)
        elif self._columns.labels.source and not account.labelled:
            raise BadRowError(
                f"neither the row nor its turns have the label {quoted(self._columns.labels.source)}",
                "Correct --columns. To leave out the rows that have none, pass --skip-bad-rows.",
            )
        if schema.masks:
            masks = account.open({column: row[column] for column in schema.masks}, "", "the row")
            _weigh(example, self._turns.masks.row_weight(masks))
        return _settled(example, account)

    def read_prompt(self, row: Any, account: KeyAccount | None = None, *, is_optional: bool = False) -> Example:
        """A row read for its prompt. The answer's column may hold anything, and stays out of the conversation."""
        row = self._renamed(columns := _with_named_columns(row))
        account = account or KeyAccount(self._columns.ignored)
        if is_optional and self._lacks_prompt(row):
            row = row | {"prompt": ""}
            account.notes.add("Found no prompt in {rows}, so the model gets only what the environment's reset gives")
        schema = account.take_columns(row, _schema_of(row, self._prompt_schema))
        schema.check_unread(row, account)
        if "input_ids" in schema.paths:
            raise BadRowError("has only token ids, where a prompt is needed", "Give the prompts as text or as turns.")
        reader = FieldReader(row, schema, account, self._unjudged_turns, self._system_prompt)
        if "text" in schema.paths or {"chosen", "rejected"} <= schema.paths.keys():
            example = Example(schema, *reader.sides())
        else:
            example = Example(schema, reader.conversation(reader.prompt()))
        example.columns, example.answer, example.may_lack_prompt = columns, _answer(row, schema), is_optional
        # The prompt is sound whatever a label says. Only a reply that stands in for the answer is in doubt.
        is_doubted = schema.labels and not self._approves(example, schema.label_values(row), account)
        if is_doubted and _answers_by_reply(example):
            example.answer = ""
            account.notes.add("Took no answer from the reply in {rows} whose label does not approve of it")
        return _settled(example, account)

    def _lacks_prompt(self, row: dict[Any, Any]) -> bool:
        """Whether a prompt is all that the row needs to be read. Tables give null for one that only other rows have."""
        if row.get("prompt") is not None:
            return False
        with suppress(BadRowError):
            return self._prompt_schema(tuple(row)).paths.get("prompt") == (("prompt",),)
        with suppress(BadRowError):
            return "prompt" in self._prompt_schema((*row, "prompt")).paths
        return False

    def _account_for_ids(self, row: dict[Any, Any], schema: RowSchema, account: KeyAccount) -> None:
        """A row with both text and ids is read as text, unless that would train what its labels hide."""
        if self._columns.fields or "mask" in account.ignored:
            return
        if "text" in schema.paths and hides_tokens(row.get("labels"), row.get("attention_mask")):
            raise BadRowError(
                'has a text, and "labels" that leave some of its token ids untrained',
                "Choose with --columns input_ids=input_ids, or train the whole text with --columns text=text.",
            )
        account.notes.add("Read the text of {rows} with token ids too; --columns input_ids=input_ids trains the ids")

    def _renamed(self, row: dict[Any, Any]) -> dict[Any, Any]:
        """The row with those columns renamed of which only the values tell what they are, unless --columns does."""
        if "instructions" not in row and "function" not in row:
            return row
        names = {old: new for old, new in _told_by_values(row) if old not in self._columns.names and new not in row}
        return {names.get(key, key): value for key, value in row.items()}

    def _approves(self, example: Example, labels: list[Label], account: KeyAccount) -> bool:
        """Whether the labels let the main side's reply stand, once a pair is in their order."""
        if example.rejected is None:
            return not self._columns.labels.rejects_answer(labels)
        try:
            self._obey_labels(example, labels, account)
        except (UnusableRowError, UnreadableFileError):
            return False
        return True

    def _obey_labels(self, example: Example, labels: list[Label], account: KeyAccount) -> None:
        rules, main, schema = self._columns.labels, example.main, example.schema
        if example.rejected is not None:
            sides = schema.name("chosen") if "chosen" in schema.paths else "chosen", schema.name("rejected")
            ranking = [label for label in labels if not rules.says_nothing_of_ranking(label, sides)]
            for key, value in labels if example.columns is None else ():  # a prompt's schema names them
                if key not in dict(ranking) and not is_blank(value):
                    account.name(key, "")
            if ranking and not rules.first_wins(ranking, sides):
                example.main, example.rejected = example.rejected, main
                account.notes.add(f"Took {quoted(sides[1])} as the chosen side in {{rows}}, as the label says")
            return
        reply = _last_reply(main)
        bad, others = None, [key for key, _ in labels]
        if reply is not None or isinstance(main, str):
            bad, others = rules.judge_reply(labels, reply)
        if bad is not None:
            raise UnusableRowError(f"whose {quoted(bad)} marks the {'text' if reply is None else 'reply'} as a bad one")
        if not others and all(is_blank(value) for _, value in labels):
            account.notes.add(f"Trained {{rows}} whose {quoted(labels[0][0])} is empty")
        for key in others:
            account.name(key, "")


def _last_reply(side: Conversation | str) -> str | None:
    messages = [] if isinstance(side, str) else side.messages
    return next((message["content"] for message in reversed(messages) if message["role"] == "assistant"), None)


def _weigh(example: Example, weight: float | None) -> None:
    """Apply the weight of a whole row."""
    if weight is None or weight == 1:
        return
    if not weight:
        raise UnusableRowError("with a weight of 0")
    if isinstance(example.main, str) or example.rejected is not None:
        raise BadRowError(
            f"has the weight {weight:g}, but a text or a pair is either trained or not",
            "Make it 0 or 1, or leave it unread with --columns mask=.",
        )
    example.main.messages = [
        message | {"weight": weight * message.get("weight", 1)} if message["role"] == "assistant" else message
        for message in example.main.messages
    ]


def _answers_by_reply(example: Example) -> bool:
    """Whether a prompt's answer is the reply that a label judges, and not a ground truth beside that reply."""
    if _last_reply(example.main) is not None:
        return example.answer is None
    fields = [FIELDS.get(name) for name in map(plain_name, example.schema.others) if name in ANSWER_COLUMNS]
    return "completion" not in example.schema.paths and fields == ["completion"]


def _settled(example: Example, account: KeyAccount) -> Example:
    """The finished example, with the account of all that it leaves out of its row."""
    account.close()
    example.unread, example.notes, example.has_turn_labels = account.unread, account.notes, account.labelled
    example.main = _composed(example.main, example)
    if example.rejected is not None:
        example.rejected = _composed(example.rejected, example)
    return example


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


def _told_by_values(row: dict[Any, Any]) -> Iterator[tuple[str, str]]:
    """Pairs of a column and its field, in OpenAI's Responses and in BFCL. Elsewhere they hold a prompt, or code."""
    items = (row.get("input"), row.get("output")) if "input" in row else ()
    if any(isinstance(turns, list) and any(map(is_message, turns)) for turns in items):
        yield "instructions", "system"
    tools = None if "functions" in row else row.get("function")
    if isinstance(tools, list) and all(isinstance(tool, dict) and "parameters" in tool for tool in tools):
        yield "function", "tools"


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


def _composed(side: Any, example: Example) -> Any:
    """A side in NFC, if it came in NFD."""
    if isinstance(side, Conversation):
        for message in side.messages:
            if "segments" in message:
                message["segments"] = [[_composed(text, example), weight] for text, weight in message["segments"]]
                message["content"] = "".join(text for text, _ in message["segments"])
            elif not message["content"].isascii():
                message["content"] = _composed(message["content"], example)
    elif isinstance(side, str) and (text := composed(side)) != side:
        example.composed = True
        return text
    return side
