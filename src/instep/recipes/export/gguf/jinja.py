"""The chat template for a GGUF file, with the run's system prompt and template arguments written into it.

A server is told nothing else about how the model was prompted, and llama.cpp turns reasoning on by itself.
"""

import json
from collections.abc import Mapping
from typing import Any

from instep.data.chat.tokenizer import ChatTokenizer
from instep.notices import notice

_ESCAPES = str.maketrans({"\\": "\\\\", '"': '\\"', "\n": "\\n", "\r": "\\r"})
_KNOWN_TO_SERVERS = ("bos_token", "eos_token")


def template_metadata(tokenizer: ChatTokenizer, template_args: Mapping[str, Any]) -> dict[str, Any]:
    """The `tokenizer.chat_template` keys."""
    sources = {name: text for name, text in tokenizer.template.sources.items() if name in ("default", "tool_use")}
    tokens = {
        name: text
        for name, text in tokenizer.tokenizer.special_tokens_map.items()
        if name not in _KNOWN_TO_SERVERS and name in "".join(sources.values())
    }
    settings = tokens | {name: value for name, value in template_args.items() if name.isidentifier()}
    preamble = "".join(f"{{%- set {name} = {_literal(value)} %}}" for name, value in settings.items())
    if tokenizer.system_prompt and tokenizer.traits.keeps_system:
        turns = _literal([{"role": "system", "content": tokenizer.system_prompt}])
        preamble += (
            f"{{%- if messages[0]['role'] != 'system' %}}{{%- set messages = {turns} + messages %}}{{%- endif %}}"
        )
    elif tokenizer.system_prompt:
        notice("The chat template has no system role. Begin the first message to llama.cpp with the system prompt.")
    preamble += "\n" if preamble else ""  # which Jinja drops, in place of the template's own first one
    return {"tokenizer.chat_template" + f".{name}" * (name != "default"): preamble + sources[name] for name in sources}


def _literal(value: Any) -> str:
    """The value as Jinja, with only the escapes that llama.cpp's engine knows."""
    if isinstance(value, dict):
        return "{" + ", ".join(f"{_literal(key)}: {_literal(item)}" for key, item in value.items()) + " }"
    if isinstance(value, list | tuple):
        return f"[{', '.join(map(_literal, value))}]"
    if isinstance(value, bool | int | float):
        return json.dumps(value)
    return "none" if value is None else f'"{str(value).translate(_ESCAPES)}"'
