"""From a sampled reply's text back to a turn: its content, its reasoning and its tool calls.

How a template writes these is found by rendering probes. A reading counts only if it renders as the text again, up to
the spelling of a call's arguments.
"""

import ast
import json
import re
import warnings
from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from functools import lru_cache
from itertools import product, zip_longest
from typing import Any

from instep.data.chat.loss_mask import LossMasker
from instep.data.chat.matching import BREAK, shared_length
from instep.data.chat.template_traits import PROBE_TOOLS
from instep.data.chat.tokenizer import ChatTokenizer
from instep.data.schema.messages import Conversation, Message
from instep.data.schema.raw_row import as_json
from instep.data.schema.records import BadRowError, UnreadableFileError, UnusableRowError

_THOUGHT, _CONTENT, _NAME, _ID = "ProbeThought", "ProbeContent", "ProbeName", "call00001"
_ARGUMENTS = {"ProbeKey1": "ProbeValue1", "ProbeKey2": "ProbeValue2"}
_FUNCTION_NAME = re.compile(r"[\w.\-/]+")
_BARE_KEY = re.compile(r"(?<=[{,])[^:,{}\[\]]+(?=:)")
_ESCAPES = re.compile(r"(?:\\u[0-9a-fA-F]{4}|\\[\\nrt])+")
_FRACTION = re.compile(r"(?<!\d)\d+(?:(?:\.\d+)?[eE][-+]?\d+|\.\d+)")
_PYTHON_CONSTANTS = {"True": True, "False": False, "None": None}

Tools = list[dict[str, Any]]


class ReplyParser:
    """Reads the replies of a model with this tokenizer. No text makes it raise: what it can't read stays content."""

    def __init__(self, tokenizer: ChatTokenizer) -> None:
        self._form = lru_cache(maxsize=64)(lambda arguments: _ReplyForm(tokenizer, json.loads(arguments)))

    def parse(self, text: str, prompt: Conversation) -> Message:
        """The assistant's turn that `text` spells after `prompt`. The text comes without its end token."""
        return self._form(as_json(prompt.template_args)).read(text.lstrip(" "), prompt.tools or [])

    def parse_unfinished(self, text: str, prompt: Conversation) -> Message:
        """The reasoning and content that are certain in a reply that is still being written. It has no calls."""
        form = self._form(as_json(prompt.template_args))
        return form.read(form.settled(text.lstrip(" ")), [])

    def reads_calls(self, prompt: Conversation) -> bool:
        """Whether a call, as the template writes it, is read back."""
        form = self._form(as_json(prompt.template_args))
        calls = [_call(_NAME, {"ProbeKey1": "ProbeValue1", "ProbeKey2": 2})]
        texts = (form.written(_turn(thought, "", calls)) for thought in ("", _THOUGHT))
        return any(form.read(text, []).get("tool_calls") == calls for text in texts)

    def has_broken_call(self, turn: Message, prompt: Conversation) -> bool:
        """Whether a parsed turn's content holds the opening of a tool call, which then could not be read."""
        opening = self._form(as_json(prompt.template_args)).call_opening
        return bool(opening) and opening in turn["content"] and "tool_calls" not in turn


class _ReplyForm:
    """How a template writes a reply under one set of arguments."""

    def __init__(self, tokenizer: ChatTokenizer, template_args: dict[str, Any]) -> None:
        self._masker, self._template_args = LossMasker(tokenizer), template_args
        self._ends = list(filter(None, (tokenizer.traits.reply_end, tokenizer.traits.call_end)))
        probe = _call(_NAME, _ARGUMENTS)
        one_call, two_calls = (
            self.written(_turn("", "", calls)) or self.written(_turn(_THOUGHT, "", calls))
            for calls in ([probe], [probe, probe])
        )
        self._calls = _CallForm(one_call, two_calls)
        before, said, _ = self.written(_turn("", _CONTENT, [probe])).partition(_CONTENT)
        self._after_calls = before.rpartition("}")[2] if said and _NAME in before else ""
        """What ends the calls where content follows them, as in Gemma 4."""
        self._layouts: dict[tuple[str, ...], list[str]] = {}
        """For the parts that a reply may have, what is written before each and after the last."""
        # Content can hold anything, so the layouts that leave the least to it come first.
        for name, thought, content in product((_NAME, ""), (_THOUGHT, ""), ("", _CONTENT)):
            text = self.written(_turn(thought, content, [probe] if name else []))
            head, calls, _ = text.partition(_NAME)
            pieces = re.split(f"({_THOUGHT}|{_CONTENT}|{_NAME})", head + calls)
            parts = tuple(filter(None, (thought, content, name)))
            if (name or content) and tuple(pieces[1::2]) == parts and all(pieces[2:-1:2]):
                self._layouts[parts] = pieces[::2]
        plain, calling = (self._layouts.get((part,), [""])[0] for part in (_CONTENT, _NAME))
        opening = calling.removeprefix(plain).strip()
        opening = opening.partition("{")[0].strip() or opening
        self.call_opening = opening if len(opening) > 3 else ""
        """What marks a call. Empty if that is so short that plain text has it too."""

    def read(self, text: str, tools: Tools) -> Message:
        for parts, literals in self._layouts.items():
            if parts == (_CONTENT,) or (found := _between(literals, text)) is None:
                continue
            values = dict(zip(parts, found, strict=True))
            if self._after_calls and self._after_calls in values.get(_NAME, ""):
                written, end, values[_CONTENT] = values[_NAME].rpartition(self._after_calls)
                values[_NAME] = written + end
            with suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
                calls = list(self._calls.read(values[_NAME], tools)) if _NAME in values else []
                turn = _turn(values.get(_THOUGHT, ""), values.get(_CONTENT, ""), calls)
                written, given = self._calls.essence(self.written(turn)), self._calls.essence(text)
                if written == given or (calls and _characters(written) == _characters(given)):
                    return turn
        plain = self._layouts.get((_CONTENT,), ["", ""])
        is_marked_plain = bool(plain[0].strip()) and text.startswith(plain[0])
        if not is_marked_plain and (reasoned := self._with_open_reasoning(text)):
            return reasoned
        return _turn("", text.removeprefix(plain[0]).removesuffix(plain[1]), [])

    def settled(self, text: str) -> str:
        """The text up to any call, and without an ending that may yet turn out to be a marker or space before one."""
        before = None
        while text != before:
            before, text = text, text.rstrip()
            for parts, (opening, *markers) in self._layouts.items():
                if opening.startswith(text) or (parts[0] == _NAME and opening and text.startswith(opening)):
                    return ""
                for part, marker in zip_longest(parts[1:], map(str.strip, markers)):
                    text = text.partition(marker)[0] if part == _NAME and marker else text
                    begun = (length for length in range(len(marker) - 1, 0, -1) if text.endswith(marker[:length]))
                    text = text[: len(text) - next(begun, 0)]
        return text

    def _with_open_reasoning(self, text: str) -> Message | None:
        """The turn, if its reasoning was cut off, or was opened by the prompt and is closed in some other way."""
        if (literals := self._layouts.get((_THOUGHT, _CONTENT))) is None or not text.startswith(literals[0]):
            return None
        thought, closed, content = text.removeprefix(literals[0]).partition(literals[1].strip() or literals[1])
        return None if closed and literals[0].strip() else _turn(thought.strip(), content.lstrip(), [])

    def written(self, turn: Message) -> str:
        """What training teaches the model to write for this turn, up to its end token. Empty if training refuses it."""
        messages = [{"role": "user", "content": "ProbeQuestion"}, turn]
        conversation = Conversation(messages, PROBE_TOOLS if "tool_calls" in turn else None, self._template_args)
        try:
            rendered = self._masker.conversation(conversation, "last", set())[-1]
        except (BadRowError, UnusableRowError, UnreadableFileError):
            return ""
        text = rendered.text[rendered.loss_mask[0][0] :].replace(BREAK, "").lstrip(" ")
        return next((text.removesuffix(end) for end in self._ends if text.endswith(end)), text)


class _CallForm:
    """How a template writes tool calls: with arguments as JSON, as Python, or with markers around keys and values."""

    def __init__(self, one_call: str, two_calls: str) -> None:
        before, _, after = one_call.partition(_NAME)
        self._before_name = _common_ending(before, two_calls.rpartition(_NAME)[0]) if two_calls else ""
        self._before_id = one_call.partition(_ID)[0][-6:] if _ID in one_call else None
        pieces: list[str] = re.split(r"Probe(?:Key|Value)\d", after)
        first, self._before_value, between, _, last = pieces if len(pieces) == 5 else ['"'] * 5
        self._is_json = first.endswith('"') and self._before_value.lstrip('" :') == ""
        self._is_python = first == "("
        self._before_key, self._after_value = _common_ending(first, between), last[: shared_length(between, last)]
        # Gemma writes an object with bare keys, and a token of its own for the quotation mark.
        self._quote = self._after_value if first == "{" and self._before_value == f":{self._after_value}" else None

    def read(self, text: str, tools: Tools) -> Iterator[dict[str, Any]]:
        """The calls in a text that begins with the first one's name. Raises on a malformed one."""
        if self._is_python:
            yield from _python_calls(text[: text.rindex(")") + 1])
            return
        while text:
            if (name := _FUNCTION_NAME.match(text)) is None:
                raise ValueError("a call without a name")
            text = text[name.end() :]
            if self._is_json:
                arguments, end = json.JSONDecoder().raw_decode(text, text.index("{"))
                text = self._split(text[end:])[1]
            else:
                body, text = self._split(text)
                arguments = self._quoted(body, self._quote) if self._quote else self._marked(body, name[0], tools)
            yield _call(name[0], arguments)

    def essence(self, text: str) -> str:
        """The text without what may differ between two spellings of one turn: white space and the calls' ids."""
        if self._before_id:
            text = re.sub(re.escape(self._before_id) + r"\w+", "", text)
        return "".join(text.split())

    def _split(self, text: str) -> tuple[str, str]:
        """The rest of this call, and the text from the next one's name on."""
        return text.partition(self._before_name)[::2] if self._before_name else (text, "")

    @staticmethod
    def _quoted(body: str, quote: str) -> Any:
        pieces = body.split(quote)
        pieces[::2] = [_BARE_KEY.sub(lambda key: json.dumps(key[0].strip()), piece) for piece in pieces[::2]]
        pieces[1::2] = map(json.dumps, pieces[1::2])
        text = "".join(pieces)
        return json.JSONDecoder().raw_decode(text, text.index("{"))[0]

    def _marked(self, body: str, name: str, tools: Tools) -> dict[str, Any]:
        before_key, before_value, after_value = map(
            re.escape, (self._before_key, self._before_value, self._after_value)
        )
        before_value = before_value.replace('"true"', '"(?:true|false)"')  # DeepSeek says there if the value is text
        pairs = re.findall(rf"(?s){before_key}([\w.\- ]{{1,200}}){before_value}(.*?)(?={after_value})", body)
        return {key: value if _takes_text(tools, name, key) else _typed(value) for key, value in pairs}


def _characters(text: str) -> Counter[str]:
    """What all spellings of a call have in common: with keys in any order, 2.50 or 2.5, é or its escape, ' or "."""
    text = _ESCAPES.sub(lambda found: json.loads(f'"{found[0]}"'), text).replace("'", '"')
    text = _FRACTION.sub(lambda found: repr(float(found[0])), text)
    return Counter(re.sub(r"[\s\\]", "", text.lower().replace("none", "null")))


def _between(literals: list[str], text: str) -> list[str] | None:
    """The stretches of the text between these literals, or None if it lacks one. The last need not be there."""
    if not text.startswith(literals[0]):
        return None
    text, found = text.removeprefix(literals[0]), []
    for literal in literals[1:-1]:
        stretch, present, text = text.partition(literal)
        if not present:
            return None
        found.append(stretch)
    return [*found, text.removesuffix(literals[-1])]


def _python_calls(source: str) -> Iterator[dict[str, Any]]:
    """The calls in Python source, which is parsed and never run."""
    with warnings.catch_warnings(action="ignore"):  # about the model's escapes
        tree = ast.parse(source)
    for call in (node for node in ast.walk(tree) if isinstance(node, ast.Call)):
        values = {keyword.arg: keyword.value for keyword in call.keywords}
        arguments = {
            key: _typed(node.id) if isinstance(node, ast.Name) else ast.literal_eval(node)
            for key, node in values.items()
        }
        yield _call(ast.unparse(call.func), arguments)


def _common_ending(first: str, second: str) -> str:
    return first[len(first) - shared_length(first[::-1], second[::-1]) :]


def _takes_text(tools: Tools, name: str, key: str) -> bool:
    for tool in tools:
        with suppress(KeyError, TypeError):
            if tool["function"]["name"] == name:
                return tool["function"]["parameters"]["properties"][key]["type"] == "string"
    return False


def _typed(value: str) -> Any:
    """A value that was written without quotation marks: a number, a list and so on if it spells one, or else text."""
    with suppress(ValueError):
        if not isinstance(parsed := json.loads(value), str):
            return parsed
    if value.startswith(("[", "{")):  # Some templates print a list or an object as Python does.
        with suppress(ValueError, SyntaxError, TypeError), warnings.catch_warnings(action="ignore"):
            return json.loads(json.dumps(ast.literal_eval(value)))
    return _PYTHON_CONSTANTS.get(value, value)


def _call(name: str, arguments: Any) -> dict[str, Any]:
    return {"type": "function", "function": {"name": name, "arguments": arguments}}


def _turn(thought: str, content: str, calls: list[dict[str, Any]]) -> Message:
    optional = {"tool_calls": calls, "reasoning_content": thought}
    return {"role": "assistant", "content": content, **{key: value for key, value in optional.items() if value}}
