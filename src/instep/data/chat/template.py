"""A chat template, compiled as transformers compiles it, with its date frozen."""

import datetime
from collections.abc import Mapping
from functools import cached_property
from typing import Any

from instep.data.chat.tool_results import ResultForm
from instep.data.images.image import MARK, has_marks
from instep.data.images.processor import ImageProcessor
from instep.data.images.rows import with_parts
from instep.data.schema.messages import Conversation, Message
from instep.errors import InputError

# Role markers are ordinary text, which a base model already reads, so it has only the end token to learn.
PLAIN_TEMPLATE = """\
{%- if tools %}
    {{- '### Tools:\\n' }}
    {%- for tool in tools %}{{- tool | tojson }}{{- '\\n' }}{%- endfor %}
    {{- '\\n' }}
{%- endif %}
{%- for message in messages %}
    {{- '### ' + message['role'] | capitalize + ':\\n' }}
    {%- if message['reasoning_content'] %}
        {{- '<think>\\n' + message['reasoning_content'] + '\\n</think>\\n\\n' }}
    {%- endif %}
    {{- message['content'] or '' }}
    {%- for call in message['tool_calls'] or [] %}
        {%- if message['content'] or not loop.first %}{{- '\\n' }}{%- endif %}
        {{- '<tool_call>{"name": ' + call['function']['name'] | tojson + ', "arguments": ' }}
        {%- set arguments = call['function']['arguments'] %}
        {{- arguments if arguments is string else arguments | tojson }}
        {{- '}</tool_call>' }}
    {%- endfor %}
    {%- if message['role'] == 'assistant' %}{{- eos_token }}{%- endif %}
    {{- '\\n\\n' }}
{%- endfor %}
{%- if add_generation_prompt %}{{- '### Assistant:\\n' }}{%- endif %}"""

CHATML_TOKENS = ("<|im_start|>", "<|im_end|>")
# Calls and reasoning have the marks that servers' Hermes and DeepSeek-R1 parsers look for. A tool is written field by
# field, since servers reorder its fields, fill some in and drop others. Earlier turns are never rewritten.
CHATML_TEMPLATE = """\
{%- set has_system = messages[0]['role'] == 'system' %}
{%- if tools %}
    {{- '<|im_start|>system\\n' }}
    {%- if has_system and messages[0]['content'] %}{{- messages[0]['content'] + '\\n\\n' }}{%- endif %}
    {{- 'You can call these tools:\\n<tools>\\n' }}
    {%- for tool in tools %}
        {{- '{"name": ' + tool['function']['name'] | tojson }}
        {{- ', "description": ' + (tool['function']['description'] or '') | tojson }}
        {{- ', "parameters": ' + (tool['function']['parameters'] or {}) | tojson + '}\\n' }}
    {%- endfor %}
    {{- '</tools>\\nWrite each call as:\\n' }}
    {{- '<tool_call>\\n{"name": ..., "arguments": {...}}\\n</tool_call><|im_end|>\\n' }}
{%- endif %}
{%- for message in messages %}
    {%- if message['role'] == 'assistant' %}
        {{- '<|im_start|>assistant\\n' }}
        {%- if message['reasoning_content'] %}
            {{- '<think>\\n' + message['reasoning_content'] + '\\n</think>\\n\\n' }}
        {%- endif %}
        {{- message['content'] or '' }}
        {%- for call in message['tool_calls'] or [] %}
            {%- if message['content'] or not loop.first %}{{- '\\n' }}{%- endif %}
            {{- '<tool_call>\\n{"name": "' + call['function']['name'] + '", "arguments": ' }}
            {%- set arguments = call['function']['arguments'] %}
            {{- arguments if arguments is string else arguments | tojson }}
            {{- '}\\n</tool_call>' }}
        {%- endfor %}
        {{- '<|im_end|>\\n' }}
    {%- elif message['role'] == 'tool' %}
        {{- '<|im_start|>tool\\n<tool_response>\\n' + (message['content'] or '') + '\\n</tool_response><|im_end|>\\n' }}
    {%- elif not (tools and has_system and loop.first) %}
        {{- '<|im_start|>' + message['role'] + '\\n' + (message['content'] or '') + '<|im_end|>\\n' }}
    {%- endif %}
{%- endfor %}
{%- if add_generation_prompt %}{{- '<|im_start|>assistant\\n' }}{%- endif %}"""


class TemplateRefusalError(Exception):
    """The template raised an error on a conversation."""


class ChatTemplate:
    """A model's compiled Jinja chat template, with the variables that it is rendered with."""

    def __init__(
        self,
        source: str | Mapping[str, str],
        variables: Mapping[str, Any],
        date: str,
        images: ImageProcessor | None = None,
    ) -> None:
        """`source` is one template, or several by name, of which "tool_use" serves conversations with tools."""
        self.sources = {"default": source} if isinstance(source, str) else dict(source)
        if "default" not in self.sources:
            raise InputError(
                f"The model has several chat templates ({', '.join(self.sources)}) and no default. "
                "Name one with --chat-template."
            )
        self.variables = dict(variables)
        self.images = images
        self.date = date if any("strftime_now" in text for text in self.sources.values()) else None
        self._default = _compile(self.sources["default"])
        self._for_tools = _compile(self.sources["tool_use"]) if "tool_use" in self.sources else self._default
        today = datetime.datetime.fromisoformat(date)
        self._context = {**self._default.globals, "documents": None, **variables}
        self._context["strftime_now"] = lambda pattern: today.strftime(pattern)
        self.result_form = ResultForm()
        """How tool results that are objects are passed, once the template's traits have been found."""
        # The templates of some models that also see images read only content that comes as a list of parts.
        self._needs_parts = False
        if not self._shows_content():
            self._needs_parts = True
            self._needs_parts = self._shows_content()

    def _shows_content(self) -> bool:
        try:
            return "Probe" in self.render([{"role": "user", "content": "Probe"}])
        except TemplateRefusalError:
            return False

    @cached_property
    def reasoning_switches(self) -> list[str]:
        """The arguments that the template reads and that may turn reasoning on or off, by their names."""
        from jinja2.meta import find_undeclared_variables

        parsed = map(self._default.environment.parse, self.sources.values())
        names = {name for tree in parsed for name in find_undeclared_variables(tree)}
        return sorted(
            (name for name in names if "think" in name or "reason" in name), key=lambda n: ("enable" not in n, n)
        )

    def render(self, messages: list[Message], within: Conversation | None = None, *, prompt: bool = False) -> str:
        """Render `messages` with the tools and arguments of `within`. With `prompt`, the assistant speaks next."""
        if not (self.images and any(has_marks(turn["content"]) for turn in messages)):
            return self._render(messages, within, prompt)
        image_ids = [int(image_id) for turn in messages for image_id in MARK.findall(turn["content"])]
        if self._writes_images:
            messages = list(map(with_parts, messages))
        else:
            messages = [turn | {"content": MARK.sub(self.images.family.written, turn["content"])} for turn in messages]
        try:
            return self.images.expanded(self._render(messages, within, prompt), image_ids)
        except (ValueError, LookupError) as error:
            raise TemplateRefusalError(str(error)) from error

    @cached_property
    def _writes_images(self) -> bool:
        """Whether it knows content parts that are images. One that doesn't is given the model's usual text for them."""
        parts = [{"type": "image"}, {"type": "text", "text": "Probe"}]
        try:
            text = self._render([{"role": "user", "content": parts}], None, False)
        except TemplateRefusalError:
            return False
        return bool(self.images and self.images.family.slot in text)

    def _render(self, messages: list[Message], within: Conversation | None, prompt: bool) -> str:
        tools = within.tools if within else None
        arguments = within.template_args if within else {}
        messages = self.result_form.arrange(messages)
        if self._needs_parts:
            messages = list(map(_in_parts, messages))
        compiled = self._for_tools if tools else self._default
        context = {**self._context, **arguments, "messages": messages, "tools": tools, "add_generation_prompt": prompt}
        try:
            # As `render` does, but without merging the globals in again, which is a third of its time.
            return "".join(compiled.root_render_func(compiled.new_context(context, shared=True)))
        except Exception as error:  # A template is a program, and fails as programs do.
            raise TemplateRefusalError(str(error).strip().rstrip(".") or type(error).__name__) from error


def _in_parts(turn: Message) -> Message:
    content = turn["content"]
    return turn if isinstance(content, list) else turn | {"content": [{"type": "text", "text": content}]}


def _compile(source: str) -> Any:
    from jinja2 import TemplateSyntaxError

    # The public way to render checks and copies every message on each call, and can't be given a date.
    from transformers.utils.chat_template_utils import _compile_jinja_template

    try:
        environment = _compile_jinja_template(source).environment.overlay()
    except TemplateSyntaxError as error:
        raise InputError(
            f"The chat template is not valid Jinja, at its line {error.lineno}: {error.message}"
        ) from error

    # The sandbox judges an attribute by its name and its owner's type, at length, on every use.
    verdicts: dict[tuple[type, str], bool] = {}
    judge = environment.is_safe_attribute

    def is_safe_attribute(owner: Any, name: str, value: Any) -> bool:
        key = (type(owner), name)
        if key not in verdicts:
            verdicts[key] = judge(owner, name, value)
        return verdicts[key]

    environment.is_safe_attribute = is_safe_attribute
    compiled = environment.from_string(_with_searches_cut_short(environment.parse(source)))
    compiled.globals = dict(compiled.globals)  # Each rendering lists them, which is slow for a ChainMap.
    return compiled


def _with_searches_cut_short(tree: Any) -> Any:
    """Leave a loop once a flag makes its whole body do nothing, which changes no text.

    Gemma 4's template searches all the other turns for each turn's neighbour, as `for ...: if not ns.found: ...`.
    """
    from jinja2 import nodes

    for loop in tree.find_all(nodes.For):
        if len(loop.body) != 1 or not isinstance(branch := loop.body[0], nodes.If) or loop.else_ or loop.test:
            continue
        flag = branch.test.node if isinstance(branch.test, nodes.Not) else branch.test
        if not (isinstance(flag, nodes.Getattr) and isinstance(flag.node, nodes.Name)):
            continue
        if not isinstance(loop.target, nodes.Name) or flag.node.name in ("loop", loop.target.name):
            continue  # The flag would change from one item to the next.
        if not branch.body:
            branch.body = [nodes.Break(lineno=branch.lineno)]
        elif not (branch.elif_ or branch.else_):
            branch.else_ = [nodes.Break(lineno=branch.lineno)]
    return tree
