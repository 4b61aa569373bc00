"""The prompts that a server is tried on: short held-out ones of each kind that a template treats in its own way."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import chain, count, islice, zip_longest
from typing import Any

from instep.data.chat.tokenizer import load_tokenizer
from instep.data.prepare import prepare
from instep.data.prompts import Prompt, prompts_in, with_system_prompt
from instep.data.schema.messages import Conversation
from instep.data.sources import find_source
from instep.errors import InputError
from instep.lm.record import Prompting
from instep.notices import notice
from instep.recipes.registry import find_recipe
from instep.training.run.folder import record_behind
from instep.workflows.chat_model import ChatModel
from instep.workflows.serve.messages import api_message, read_conversation

_MOST_ROWS = 1000
_CITY = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
_TOOL = {"type": "function", "function": {"name": "weather", "description": "A city's weather.", "parameters": _CITY}}


@dataclass(frozen=True)
class Probe:
    """One request, with the tokens that training would have made of it."""

    origin: str
    request: dict[str, Any]
    conversation: Conversation
    ids: list[int]
    has_made_up_tool: bool = False
    """The data had no tools, so the server need not take any."""


def choose_probes(
    model: ChatModel, data: Sequence[str], columns: dict[str, str], number: int, reply_length: int
) -> list[Probe]:
    """The shortest of each kind in turn. Short replies end within the limit, which shows how the server stops."""
    prompts = prompts_in(list(map(find_source, data)), columns) if data else _held_out(model)
    kinds: defaultdict[tuple[bool, str], list[Prompt]] = defaultdict(list)
    for prompt in chain.from_iterable(map(_with_first_call, islice(prompts, _MOST_ROWS))):
        roles = {turn["role"] for turn in prompt.messages}
        history = next((role for role in ("tool", "assistant") if role in roles), "")
        kinds[bool(prompt.conversation.tools), history].append(prompt)
    for alike in kinds.values():
        alike.sort(key=lambda prompt: len(prompt.key) + 4 * len(prompt.answer or ""))
    in_order = sorted(kinds, key=lambda kind: (bool(kind[1]), kind[1] != "tool", not kind[0]))
    limit = model.tokenizer.position_limit
    usable: dict[tuple[int, ...], Probe] = {}
    for prompt in filter(None, chain.from_iterable(zip_longest(*map(kinds.__getitem__, in_order)))):
        with suppress(InputError):  # the template refuses it, so it was not trained either
            probe = _probe(model, prompt.conversation, prompt.origin)
            if not limit or len(probe.ids) + reply_length <= limit:
                usable.setdefault(tuple(probe.ids), probe)
        if len(usable) == number:
            break
    if not usable:
        raise InputError("No prompt fits the model with its reply. Lower --max-new-tokens, or name others with --data.")
    probes = list(usable.values())
    return probes + _missing_kind(model, probes)


def _held_out(model: ChatModel) -> Iterable[Prompt]:
    source = model.spec.source
    if (record := record_behind(source)) is None:
        raise InputError(f"{source.name} is no run's model, so it has no held-out prompts. Name some with --data.")
    recipe = find_recipe(record.command)
    config: Any = record.settings_as(recipe.config_class())
    config = replace(config, chat_template=None, add_tokens=(), eos_token=None)  # the saved tokenizer has them
    try:
        sources = list(map(find_source, config.eval_data or config.data))
    except InputError as error:
        raise InputError(
            f"Can't find the run's data. Go to where it was trained, or name prompts with --data. {error}"
        ) from None
    options = {name: getattr(config, name) for name in ("encoding", "text_rows", "skip_bad_rows")}
    prompts = prompts_in(sources, config.columns, **options)
    if config.eval_data:
        return prompts
    tokenizer = load_tokenizer(source, config, date=model.tokenizer.date)
    held_out = prepare(config, tokenizer, seed=config.seed, kind=recipe.algorithm().under(config).row_format).held_out
    if not len(held_out):
        notice("The run held no rows out, so the prompts are from its training data.")
        return prompts
    return prompts_in(sources, config.columns, origins=set(map(held_out.origin, range(len(held_out)))), **options)


def _with_first_call(prompt: Prompt) -> Iterator[Prompt]:
    """A row's prompt is for its last reply. If an earlier one calls a tool, that one's prompt is given too."""
    yield prompt
    if at := next((at for at, turn in enumerate(prompt.messages) if "tool_calls" in turn), 0):
        yield Prompt(replace(prompt.conversation, messages=prompt.messages[:at]), origin=prompt.origin)


def _missing_kind(model: ChatModel, probes: list[Probe]) -> list[Probe]:
    """If all have tools, the first without. If none has, the first with one, provided that the template shows it."""
    first, with_tools = probes[0], [bool(probe.conversation.tools) for probe in probes]
    if any(with_tools) and not all(with_tools):
        return []
    tools, change = (None, "without its tools") if all(with_tools) else ([_TOOL], "with a tool")
    with suppress(InputError):
        other = _probe(model, replace(first.conversation, tools=tools), f"{first.origin}, {change}")
        return [replace(other, has_made_up_tool=bool(tools))] if other.ids != first.ids else []
    return []


def _probe(model: ChatModel, conversation: Conversation, origin: str) -> Probe:
    """The run's system prompt and template arguments are no part of the model's files, so the request has them."""
    numbers = count(1)
    turns = with_system_prompt(conversation, model.tokenizer.system_prompt).messages
    messages = [api_message(turn, lambda: f"call{next(numbers):05}") for turn in turns]
    unanswered: list[str] = []
    for message in messages:
        if message["role"] != "tool":
            unanswered = [call["id"] for call in message.get("tool_calls", ())]
        elif unanswered:
            message.setdefault("tool_call_id", unanswered.pop(0))
    arguments = Prompting.of(model.spec.source).template_args | conversation.template_args
    sources = model.tokenizer.template.sources.values()
    arguments = {name: value for name, value in arguments.items() if any(name in source for source in sources)}
    request = {"messages": messages, "tools": conversation.tools, "chat_template_kwargs": arguments}
    asked = read_conversation(messages, conversation.tools, arguments)
    return Probe(origin, {name: value for name, value in request.items() if value}, asked, model.encode(asked, set()))
