"""An Ollama Modelfile. Ollama runs no Jinja, so the chat template is written again as a Go template."""

import json
import re
from collections.abc import Mapping, Sequence
from typing import Any

from instep.data.chat.template import CHATML_TEMPLATE, TemplateRefusalError
from instep.data.chat.tokenizer import ChatTokenizer
from instep.data.schema.messages import Conversation
from instep.notices import notice
from instep.recipes.export.gguf.vocabulary import adds_start_token

_SAMPLING = {"temperature": "temperature", "top_k": "top_k", "top_p": "top_p", "min_p": "min_p"}
_SAMPLING |= {"repetition_penalty": "repeat_penalty"}
# Ollama finds the marks of calls and of reasoning in the template's own text, so here they are not string literals.
_CHATML = """\
{{- $system := or .System DEFAULT }}
{{- if or $system .Tools }}<|im_start|>system
{{ $system }}
{{- if .Tools }}{{ if $system }}

{{ end }}You can call these tools:
<tools>
{{ range .Tools }}{"name": {{ json .Function.Name }}, "description": {{ json .Function.Description }}, \
"parameters": {{ json .Function.Parameters }}}
{{ end }}</tools>
Write each call as:
<tool_call>
{"name": ..., "arguments": {...}}
</tool_call>
{{- end }}<|im_end|>
{{ end }}
{{- range .Messages }}
{{- if eq .Role "assistant" }}<|im_start|>assistant
{{ if .Thinking }}<think>
{{ .Thinking }}
</think>

{{ end }}{{ .Content }}{{ $follows := .Content }}
{{- if .ToolCalls }}{{ range .ToolCalls }}{{ if $follows }}{{ "\\n" }}{{ end }}{{ $follows = "call" }}<tool_call>
{"name": "{{ .Function.Name }}", "arguments": {{ json .Function.Arguments }}}
</tool_call>{{ end }}{{ end }}<|im_end|>
{{ else if eq .Role "tool" }}<|im_start|>tool
<tool_response>
{{ .Content }}
</tool_response><|im_end|>
{{ else if eq .Role "user" }}<|im_start|>user
{{ .Content }}<|im_end|>
{{ end }}
{{- end }}<|im_start|>assistant
{{ "" }}"""


def modelfile(file_name: str, tokenizer: ChatTokenizer, stop_ids: Sequence[int], generation: Mapping[str, Any]) -> str:
    """The Modelfile of the GGUF file beside it. `generation` is the model's generation config."""
    lines = [f'FROM "./{file_name}"']
    if template := _go_template(tokenizer):
        lines.append(f'TEMPLATE """{template}"""')
    else:
        notice(
            "The chat template rewrites earlier turns, so the Modelfile has no TEMPLATE. Copy that of the base model, "
            "from `ollama show --template`, and check it with `instep verify`."
        )
    if (system := tokenizer.system_prompt) and all(map(is_quotable, system.split("\n"))):
        lines.append(f'SYSTEM """{system}"""')  # The template has it too, in a form that holds any text.
    stops = tokenizer.tokenizer.convert_ids_to_tokens(list(stop_ids))
    lines += [f'PARAMETER stop "{stop}"' for stop in stops if is_quotable(stop)]
    settings = {"repetition_penalty": 1.0, **generation}  # Ollama's default is 1.1
    lines += [
        f"PARAMETER {name} {settings[key]}"
        for key, name in _SAMPLING.items()
        if isinstance(settings.get(key), int | float)
    ]
    return "\n".join(lines) + "\n"


def is_quotable(text: str) -> bool:
    """Whether the text can stand between a Modelfile's quotation marks, which have no escapes."""
    return text.isprintable() and '"' not in text


def _go_template(tokenizer: ChatTokenizer) -> str | None:
    """The template for plain conversations, if it writes fixed text between the turns. ChatML's is whole."""
    default = _literal(tokenizer.system_prompt or "")
    if tokenizer.template.sources["default"].endswith(CHATML_TEMPLATE):
        return _CHATML.replace("DEFAULT", default)
    try:
        opening, closing = _between_turns(tokenizer, "user")
        before_system, after_system, _ = _between_turns(tokenizer, "system", "user")
        _, before_reply, after_reply, _ = _between_turns(tokenizer, "user", "assistant", "user")
        longer = _between_turns(tokenizer, "system", *["user", "assistant"] * 2, "user")
    except (TemplateRefusalError, ValueError):
        return None
    if longer != [before_system, after_system, *[before_reply, after_reply] * 2, closing]:
        return None
    return (
        f"{{{{ $system := or .System {default} }}}}"
        f"{{{{ if $system }}}}{_printed(before_system)}{{{{ $system }}}}{_printed(after_system)}"
        f"{{{{ else }}}}{_printed(opening)}{{{{ end }}}}\n"
        '{{- range .Messages }}{{ if eq .Role "user" }}{{ .Content }}\n'
        '{{- else if eq .Role "assistant" }}' + _printed(before_reply) + "{{ .Content }}" + _printed(after_reply)
    ) + ("{{ end }}{{ end }}" + _printed(closing))


def _between_turns(tokenizer: ChatTokenizer, *roles: str) -> list[str]:
    """The template's text before each turn of a prompt, and after the last. Raises if a turn is out of place."""
    words = [f"Probe{number}Word" for number in range(len(roles))]
    turns = [{"role": role, "content": word} for role, word in zip(roles, words, strict=True)]
    text = tokenizer.template.render(tokenizer.preprocessor.adapt(Conversation(turns), set()).messages, prompt=True)
    pieces = re.split(r"(Probe\dWord)", text.removeprefix(tokenizer.start_text * adds_start_token(tokenizer)))
    if pieces[1::2] != words:
        raise ValueError("the template drops or moves a turn")
    return pieces[::2]


def _printed(text: str) -> str:
    return "{{ " + _literal(text) + " }}"


def _literal(text: str) -> str:
    """A Go string that holds no quotation mark, and so can't end the Modelfile's."""
    escaped = ("\\x22" if each == '"' else json.dumps(each, ensure_ascii=False)[1:-1] for each in text)
    return '"' + "".join(escaped) + '"'
