"""Lists of turns in their many spellings, read as messages."""

import re
from collections import defaultdict, deque
from collections.abc import Mapping
from functools import lru_cache
from typing import Any

from instep.data.schema.accounting import RESULT_KEYS, Entry, KeyAccount
from instep.data.schema.aliases import FIELDS, MESSAGE_KEYS, ROLES, plain_name, spellings
from instep.data.schema.cells import as_structure, as_text
from instep.data.schema.labels import LabelRules
from instep.data.schema.masks import MaskReader, take_segments
from instep.data.schema.messages import Draft, Message
from instep.data.schema.parts import CALL_PARTS, REASONING_PARTS, RESULT_PARTS, PartReader, read_reasoning
from instep.data.schema.records import BadRowError, listed, quoted
from instep.data.schema.tools import read_call, read_calls, split_calls

_OPENING = re.compile(r"""\s*(?:\[\s*)?\{\s*["'](\w{1,40})["']\s*:""")
_ROLE_KEY = re.compile(r"""["'](role|from)["']\s*:\s*["'](system|user|human|assistant|gpt)["']""", re.IGNORECASE)
_SPEAKER = re.compile(r"(?:^\s*|\n\n)(Human|Assistant):")
_REASONING, _CALLS, _RESPONSES = map(spellings, ("reasoning", "tool_calls", "tool_responses"))
_OTHER_CONTENT_KEYS = {"assistant": ("refusal",), "tool": RESULT_KEYS}
# Items of OpenAI's Responses, which have a type and no role, by the role that they are read in.
_ITEMS = dict.fromkeys(CALL_PARTS, "tool_call") | dict.fromkeys(REASONING_PARTS, "reasoning")
_ITEMS |= dict.fromkeys(RESULT_PARTS, "tool")


def opens_as_turns(text: str) -> bool:
    """Whether a text begins as a turn or a list of turns does, in JSON or in Python."""
    opening = _OPENING.match(text)
    return bool(opening and plain_name(opening[1]) in MESSAGE_KEYS and _ROLE_KEY.search(text))


def is_transcript(text: str) -> bool:
    return "\n\nAssistant:" in text and text.lstrip().startswith("Human:")


def read_transcript(text: str) -> list[Message]:
    """The turns of a transcript in Anthropic's form, "\\n\\nHuman: ...\\n\\nAssistant: ..."."""
    pieces = _SPEAKER.split(text)[1:]
    speeches = zip(pieces[::2], pieces[1::2], strict=True)
    return [{"role": ROLES[speaker.lower()], "content": speech.strip()} for speaker, speech in speeches]


class TurnReader:
    """Reads lists of turns. `names` holds the file's own words for role, content, user, assistant and masks.

    A reply with a bad label gets the weight 0, unless it `keeps_labels`.
    """

    def __init__(self, names: Mapping[str, str], labels: LabelRules, *, keeps_labels: bool = False) -> None:
        self._keeps_labels = keeps_labels
        self._role_keys, self._content_keys = (
            (plain_name(names[name]),) if name in names else spellings(name) for name in ("role", "content")
        )
        self._roles = ROLES | {plain_name(word): name for name, word in names.items() if name in ROLES}
        self.masks = MaskReader(names, labels)
        self._parts = PartReader(self.masks)
        self._plain_role = lru_cache(maxsize=64)(self._find_plain_role)

    def read(self, value: Any, what: str, account: KeyAccount) -> list[Message]:
        if isinstance(value, str) and is_transcript(value):
            return read_transcript(value)
        turns = as_structure(value, what)
        if isinstance(turns, dict):
            turns = _transposed(turns) or [turns]
        if not isinstance(turns, list):
            raise BadRowError(f"{what} should be a list of turns, but is {'empty' if turns is None else quoted(turns)}")
        if turns and not isinstance(turns[0], dict):
            turns = self._with_roles(turns)
        messages: list[Any] = []
        last_role = ""
        has_drafts = False
        for number, turn in enumerate(turns, 1):
            if last_role != "reasoning" and (message := self._plain(turn)):
                messages.append(message)
                last_role = ""
            else:
                role, drafts = self._turn(turn, f"turn {number} of {what}", account)
                _add(messages, last_role, drafts, role)
                last_role, has_drafts = role, True
        return [one.message() if isinstance(one, Draft) else one for one in messages] if has_drafts else messages

    def read_system(self, value: Any, account: KeyAccount) -> str:
        """A system prompt as text, or in content parts as the APIs of Anthropic, Bedrock and Gemini have it."""
        what = "the system prompt"
        if not isinstance(value, list | dict):
            return as_text(value, what)
        is_turn = isinstance(value, dict) and ("parts" in value or "content" in value)
        entry = account.open(dict(value) if is_turn else {"content": value}, "a turn", what)
        entry.take_each(("role", "type"))
        *others, last = self._parts.read(entry.take("parts", "content"), Draft("system", what), entry)
        if others or last.role != "system":
            raise BadRowError(f"{what} holds a tool's result, which belongs in a turn")
        return str(last.message()["content"])

    def _plain(self, turn: Any) -> Message | None:
        """The message of a turn that is a role and a text and no more, as most turns of most data are."""
        if type(turn) is not dict or len(turn) != 2:
            return None
        if type(turn.get("content")) is str and turn.get("role") in ("user", "assistant", "system"):
            return turn
        (role_key, speaker), (content_key, text) = turn.items()
        if type(speaker) is str and type(text) is str and len(speaker) < 40:
            role = self._plain_role(role_key, speaker, content_key)
            return {"role": role, "content": text} if role else None
        return None

    def _find_plain_role(self, role_key: Any, speaker: str, content_key: Any) -> str | None:
        is_turn = plain_name(role_key) in self._role_keys and plain_name(content_key) in self._content_keys
        role = self._roles.get(plain_name(speaker))
        return role if is_turn and role != "tool_call" else None

    def _with_roles(self, turns: list[Any]) -> list[Any]:
        """Turns written as [role, content], or as bare texts that alternate from the user."""
        if all(isinstance(turn, str) for turn in turns) and not all(turn.startswith("{") for turn in turns):
            return [{"user" if number % 2 else "assistant": turn} for number, turn in enumerate(turns, 1)]
        pairs = [turn for turn in turns if isinstance(turn, list) and len(turn) == 2 and isinstance(turn[0], str)]
        named = sum(len(role) < 40 and plain_name(role) in self._roles for role, _ in pairs)
        if len(pairs) < len(turns) or named <= len(turns) / 2:
            return turns
        return [{self._role_keys[0]: role, self._content_keys[0]: content} for role, content in pairs]

    def _turn(self, turn: Any, what: str, account: KeyAccount) -> tuple[str, list[Draft]]:
        """A turn's role as it was written, which may be "tool_call" or "reasoning", and its messages."""
        if isinstance(turn, str) and turn.startswith("{"):
            turn = as_structure(turn, what)
        if isinstance(turn, list) and len(turn) == 2:
            turn = {"prompt": turn[0], "completion": turn[1]}
        if not isinstance(turn, dict):
            raise BadRowError(f"{what} should be an object with a role and content, but is {quoted(turn)}")
        entry = account.open(turn, "a turn", what)
        if not entry.has(*self._role_keys):
            entry.left.clear()  # Both readers below account for every key anew.
            if item := _ITEMS.get(plain_name(str(turn.get("type")))):
                draft = Draft("tool" if item == "tool" else "assistant", what)
                return item, self._parts.read(turn, draft, entry, are_parts=True)
            return "", _exchange(turn, what, account)
        speaker = entry.take(*self._role_keys)
        role = self._roles.get(plain_name(as_text(speaker, f"the role in {what}")))
        if role is None:
            advice = "Fix the row, pass --skip-bad-rows, or name the roles: --columns user=ROLE assistant=ROLE."
            raise BadRowError(f"{what} has the unknown role {quoted(speaker)}", advice)
        keys = (*self._content_keys, *_CALLS, *_REASONING, *_RESPONSES, *_OTHER_CONTENT_KEYS.get(role, ()))
        if role != "tool_call" and not entry.has(*keys):
            raise BadRowError(f"{what} has no content, only {listed(turn)}")
        return role, self._drafts(role, entry)

    def _drafts(self, role: str, turn: Entry) -> list[Draft]:
        """A turn's messages: more than one if it also holds the results of tools."""
        in_parts = "parts" in turn.left and "parts" in self._content_keys
        content = turn.take(*self._content_keys)
        if content is None and role in _OTHER_CONTENT_KEYS:
            content = turn.take(*_OTHER_CONTENT_KEYS[role])
        if turn.peek("type") == "message":
            turn.take("type")
        calls = read_calls(turn.take(*_CALLS), turn)
        if role == "tool_call" and not calls:
            content, spelled = split_calls(content) if isinstance(content, str) else ("", [content])
            calls = [call for one in spelled for call in read_calls(one, turn)] or [read_call(turn)]
        role = "assistant" if role == "tool_call" else role
        desirable = self.masks.feedback(turn) if role == "assistant" and self._keeps_labels else None
        first = Draft(role, turn.what, self.masks.weight(turn, of_reply=role == "assistant" and not self._keeps_labels))
        if role == "assistant":
            thoughts = turn.take(*(name for name in _REASONING if not isinstance(turn.peek(name), bool)))
            if reasoning := read_reasoning(thoughts, turn):
                first.reasoning.append((reasoning, first.scale))
        first.calls += [(call, first.scale) for call in calls]

        # Gemma's own form holds the calls, then their results, then what the assistant says about them.
        results = self._responses(turn, calls)
        speech = Draft(role, turn.what, first.weight) if results else first
        if marks := turn.account.take_images(turn):
            speech.texts.append((marks, speech.scale))
        drafts = self._parts.read(content, speech, turn, are_parts=in_parts)
        if len(drafts) == 1:
            drafts[0].texts = take_segments(turn, drafts[0].texts)
        if results:
            before, after = ([one for one in some if not one.is_empty] for some in ([first], drafts))
            drafts = [*before, *results, *after]
        if own := [draft for draft in drafts if draft.role == role]:
            own[-1].desirable = desirable
            for key in ("name", "tool_call_id"):
                if value := turn.take(key):
                    own[0].names.setdefault(key, as_text(value, f"the {key} in {turn.what}"))
        return drafts

    def _responses(self, turn: Entry, calls: list[dict[str, Any]]) -> list[Draft]:
        """A turn's "tool_responses". One with no id answers the first unanswered call of its name."""
        given = as_structure(turn.take(*_RESPONSES), f"the tool responses in {turn.what}")
        if not given:
            return []
        results = []
        for response in given if isinstance(given, list) else [given]:
            entry = turn.open(response if isinstance(response, dict) else {"content": response}, "a tool result")
            value = entry.peek("response")
            results += self._parts.result(entry)
            if isinstance(value, str | int | float):
                results[-1].result = value  # Gemma's templates write a number otherwise than a text.
        answered = {result.names.get("tool_call_id") for result in results}
        waiting: dict[str, deque[str]] = defaultdict(deque)
        for call in calls:
            if "id" in call and call["id"] not in answered:
                waiting[call["function"]["name"]].append(call["id"])
        for result in results:
            if "tool_call_id" not in result.names and (ids := waiting.get(result.names.get("name", ""))):
                result.names["tool_call_id"] = ids.popleft()
        return results


def _add(messages: list[Any], last_role: str, drafts: list[Draft], role: str) -> None:
    """Add a turn's drafts. Reasoning, text and calls that were written as separate turns are one turn to the model."""
    last = messages[-1] if messages else None
    if role == "tool_call" and isinstance(last, dict) and last["role"] == "assistant":
        last = messages[-1] = Draft("assistant", drafts[0].what, texts=[(last["content"], 1.0)])
    joins = role == "tool_call" or last_role == "reasoning"
    if joins and isinstance(last, Draft) and drafts and last.role == drafts[0].role == "assistant":
        later, *drafts = drafts
        if last_role == "reasoning" and later.weight is not None:
            last.weight = later.weight
            last.reasoning = [(text, weight * later.weight) for text, weight in last.reasoning]
        if last_role == role == "tool_call" and later.weight is None and last.calls:
            # In ms-swift, the weight of the first of parallel calls holds for them all.
            later.calls = [(call, weight if weight != 1 else last.calls[-1][1]) for call, weight in later.calls]
        last.extend(later)
    messages += drafts


def _transposed(turns: dict[str, Any]) -> list[dict[str, Any]] | None:
    """Turns from one list for each key, as `datasets` stores a sequence of them, or None."""
    if not all(isinstance(item, list) for item in turns.values()) or len(set(map(len, turns.values()))) != 1:
        return None
    return [dict(zip(turns, items, strict=True)) for items in zip(*turns.values(), strict=True)]


def _exchange(turn: dict[str, Any], what: str, account: KeyAccount) -> list[Draft]:
    """A turn that names its speakers by key, as in {"human": ..., "assistant": ...}."""
    roles = {"system": "system", "prompt": "user", "context": "user", "completion": "assistant"}
    by_key = {key: roles.get(FIELDS.get(plain_name(key), "")) for key in turn}
    if {"user", "assistant"} <= set(by_key.values()):  # It may also say where it came from, as The Cauldron's do.
        account.open({key: value for key, value in turn.items() if not by_key[key]}, "a turn", what)
        turn = {key: value for key, value in turn.items() if by_key[key]}
    speakers = [by_key[key] for key in turn]
    if not turn or None in speakers or len(set(speakers)) < len(speakers):
        advice = "Fix the row, pass --skip-bad-rows, or name its keys: --columns role=KEY content=KEY."
        raise BadRowError(f"{what} has no role, only {listed(turn) or 'an empty object'}", advice)
    spoken = dict(zip(speakers, turn.values(), strict=True))
    order = [role for role in ("system", "user", "assistant") if spoken.get(role) is not None]
    return [Draft(role, what, texts=[(as_text(spoken[role], what), 1.0)]) for role in order]
