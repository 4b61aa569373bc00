"""The fields of one row, put together as a conversation, a text, or a pair of either."""

import re
from typing import Any

from instep.data.schema.accounting import KeyAccount
from instep.data.schema.aliases import plain_name
from instep.data.schema.cells import as_structure, as_text
from instep.data.schema.columns import RowSchema
from instep.data.schema.media import embeds_media
from instep.data.schema.messages import Conversation, Message, is_message
from instep.data.schema.records import BadRowError, quoted
from instep.data.schema.tools import read_tools
from instep.data.schema.turns import TurnReader, is_transcript, opens_as_turns, read_transcript

_SETTINGS = frozenset(("system", "tools", "template_args", "enable_thinking"))
_SPELLS_ANSWER_SPANS = re.compile(r"""\[?\{["'](answer_start["']:|text["']:.*["']answer_start["']:)""", re.DOTALL)


class FieldReader:
    """Reads the fields of one row."""

    def __init__(
        self, row: dict[Any, Any], schema: RowSchema, account: KeyAccount, turns: TurnReader, system_prompt: str | None
    ) -> None:
        self._row = row
        self._schema = schema
        self._paths = schema.paths
        self._account = account
        self._turns = turns
        self._system_prompt = system_prompt

    def _values(self, field: str) -> list[Any]:
        return self._schema.values(self._row, field)

    def _name(self, field: str) -> str:
        return self._schema.quoted_names[field]

    def sides(self) -> tuple[Conversation | str, Conversation | str | None]:
        """What the row says, and for a pair its rejected side."""
        if "text" in self._paths:
            text = self._text("text")
            if not is_transcript(text):
                return text, None
            return self.conversation(read_transcript(text)), None
        messages = self.prompt()
        if "chosen" in self._paths or "rejected" in self._paths:
            return self._pair(messages)
        if "completion" in self._paths:
            messages = self._completed(messages)
        return self.conversation(messages), None

    def _completed(self, prompt: list[Message]) -> list[Message]:
        has_reply = "messages" in self._paths and prompt and prompt[-1]["role"] == "assistant"
        if has_reply and self._values("completion") == [prompt[-1]["content"]]:
            return prompt  # The column repeats the last turn, whatever its text may spell.
        reply = self._field("completion", "assistant")
        if not prompt or not reply:
            return prompt + reply
        last = prompt[-1]
        if "messages" in self._paths and last["role"] == reply[0]["role"] == "assistant" and len(reply) == 1:
            if reply[0]["content"].strip() in ("", last["content"].strip()) and "tool_calls" not in reply[0]:
                return prompt
            if last["content"].strip():
                messages, completion = self._schema.name("messages"), self._schema.name("completion")
                raise BadRowError(
                    f"{quoted(messages)} ends with a reply, and {quoted(completion)} holds another",
                    f"To train the conversation alone, pass --columns messages={messages}.",
                )
        if last["role"] == "user" and reply[0]["role"] in ("system", "user"):
            value = self._values("completion")[0]
            repeats = any(turn["role"] == "user" and last["content"].strip() in turn["content"] for turn in reply)
            if isinstance(value, str) and not repeats:
                return [*prompt, {"role": "assistant", "content": value}]  # The task was to write a chat as JSON.
        return _continued(prompt, reply, self._account)

    def prompt(self) -> list[Message]:
        messages: list[Message] = []
        for field in ("history", "messages"):
            for value in self._values(field) if field in self._paths else ():
                if value or field == "messages":
                    messages += self._turns.read(value, self._name(field), self._account)
        if self._paths.keys() <= {"completion", "system"}:
            return [{"role": "user", "content": ""}]  # A caption's prompt, which its image will fill.
        if "prompt" not in self._paths:
            return messages
        turns = self._field("prompt", "user")
        if turns and turns[-1]["role"] == "assistant" and not turns[-1]["content"] and len(turns[-1]) == 2:
            turns = turns[:-1]  # The "Assistant:" that ends a transcript's prompt.
        if "context" in self._paths and (context := self._text("context")).strip() and turns:
            if "segments" in turns[-1]:
                raise BadRowError(f"{self._name('context')} can't be added to a prompt that ends with a masked reply")
            # A question is asked about a passage already shown; an instruction comes before its input.
            pieces = [turns[-1]["content"], context]
            if plain_name(self._schema.name("prompt")) in ("question", "query"):
                pieces.reverse()
            turns[-1] = turns[-1] | {"content": "\n\n".join(piece for piece in pieces if piece)}
        return messages + turns

    def _pair(self, prompt: list[Message]) -> tuple[Conversation | str, Conversation | str]:
        given = {side for side in ("chosen", "rejected") if any(v is not None for v in self._values(side))}
        if "rejected" not in given:
            raise BadRowError('has "chosen" but no "rejected"' if given else "has neither side of its pair")
        if "chosen" not in given and isinstance(self._values("rejected")[0], bool):
            name = self._schema.name("rejected")
            advice = f"If it is a label, pass --columns label={name} bad=true."
            raise BadRowError(f"{quoted(name)} is true or false, where a pair's rejected reply belongs", advice)
        rejected = self._field("rejected", "assistant")
        replied = bool(prompt) and prompt[-1]["role"] == "assistant"
        if "chosen" in given:
            chosen = self._field("chosen", "assistant")
        elif "chosen" not in self._paths and "completion" in self._paths:
            chosen = self._field("completion", "assistant")
        elif "chosen" not in self._paths and replied:
            chosen = prompt[-1:]
        else:
            raise BadRowError('has "rejected" but no "chosen"')
        if replied and chosen[-1:] == prompt[-1:]:
            prompt = prompt[:-1]  # "messages" often repeats the chosen conversation whole.
        sides = [_continued(prompt, side, self._account) for side in (chosen, rejected)]
        if all(len(side) == 1 and side[0]["role"] == "assistant" for side in sides):
            if any(side[0].keys() & {"tool_calls", "reasoning_content", "segments"} for side in sides):
                raise BadRowError("the pair's replies have tool calls, reasoning or masks, but no prompt to follow")
            for field in sorted(_SETTINGS & self._paths.keys()):
                self._account.name(self._schema.name(field), "")
            return sides[0][0]["content"], sides[1][0]["content"]
        return self.conversation(sides[0]), self.conversation(sides[1])

    def _field(self, field: str, role: str) -> list[Message]:
        """A field that may hold turns, a transcript, or the text of one turn by `role`."""
        value, *others = self._values(field)
        if others:
            return [{"role": role, "content": self._text(field)}]
        if field == "completion":
            value = _first_answer(value, self._schema)
        elif isinstance(value, list) and len(value) == 1 and isinstance(value[0], list):
            value = value[0] if all(map(is_message, value[0])) else value  # BFCL lists rounds of turns.
        if isinstance(value, str):
            if field != "completion" and is_transcript(value):
                return read_transcript(value)
            if not _spells_turns(value, field):
                return [{"role": role, "content": value}]
        elif isinstance(value, list) and len(value) == 1 and isinstance(value[0], str):
            return [{"role": role, "content": value[0]}]
        elif not (is_message(value) or (isinstance(value, list) and all(isinstance(turn, dict) for turn in value))):
            return [{"role": role, "content": self._text(field)}]
        return self._turns.read(value, self._name(field), self._account)

    def _text(self, field: str) -> str:
        values = self._values(field)
        texts = [value if type(value) is str else as_text(value, self._name(field)) for value in values]
        return "\n\n".join(filter(None, texts))

    def _keep_encoded_media(self) -> None:
        if "media" not in self._account.ignored:
            raise BadRowError(
                "a turn or a tool's result holds media in base64, which would be read as text",
                "If that is meant, pass --columns media=. To leave such rows out, pass --skip-bad-rows.",
            )
        self._account.notes.add("Kept media in base64 as text in {rows}")

    def conversation(self, messages: list[Message]) -> Conversation:
        if any(map(embeds_media, messages)):
            self._keep_encoded_media()
        conversation = Conversation(messages)
        system = "" if _SETTINGS.isdisjoint(self._paths) else self._read_settings(conversation)
        if messages and messages[0]["role"] != "system":
            if content := system or self._system_prompt:
                conversation.messages = [{"role": "system", "content": content}, *messages]
                conversation.has_default_system = not system
        elif messages and system:
            if own := messages[0]["content"].strip():
                conversation.has_second_system = system.strip() not in own
            else:
                conversation.messages = [messages[0] | {"content": system}, *messages[1:]]
        conversation.messages = self._account.with_images(conversation.messages)
        conversation.images = dict(self._account.images)
        return conversation

    def _read_settings(self, conversation: Conversation) -> str:
        """Give the conversation the row's tools and template arguments, and return its system prompt."""
        tools = [tool for value in self._values("tools") for tool in read_tools(value, self._account)]
        conversation.tools = tools or None
        for value in self._values("template_args"):
            arguments = as_structure(value, self._name("template_args")) or {}
            if not isinstance(arguments, dict):
                raise BadRowError(f"{self._name('template_args')} should be an object of template arguments")
            conversation.template_args |= {str(name): item for name, item in arguments.items() if item is not None}
        for value in self._values("enable_thinking"):
            if switch := as_text(value, '"enable_thinking"').strip().lower():
                if switch not in ("true", "false", "1", "0"):
                    raise BadRowError(f'"enable_thinking" is {quoted(switch)}, not true or false')
                conversation.template_args["enable_thinking"] = switch in ("true", "1")
        given = [self._turns.read_system(value, self._account) for value in self._values("system")]
        return "\n\n".join(text for text in given if text.strip())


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


def _continued(prompt: list[Message], reply: list[Message], account: KeyAccount) -> list[Message]:
    """The prompt and then the reply, unless the reply is a whole conversation that opens as the prompt does."""
    if len(reply) < 2 or reply[0]["role"] not in ("system", "user"):
        return prompt + reply
    repeats = any(turn["role"] == "user" and turn in prompt for turn in reply[:2])
    if prompt and prompt[-1]["role"] != "user" and not repeats and reply[0]["role"] == "user":
        return prompt + reply
    whole = [turn for turn in prompt[:1] if turn["role"] == "system" and reply[0]["role"] != "system"] + reply
    said = {turn["content"].strip() for turn in whole}
    if any(turn["content"].strip() not in said for turn in prompt):
        account.notes.add("Left out the prompt in {rows} whose reply is a whole conversation that differs from it")
    return whole
