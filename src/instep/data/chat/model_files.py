"""Reading a model's tokenizer, chat template and settings from its files."""

import importlib.util
import json
from typing import Any

from instep.charset import read_text
from instep.errors import InputError
from instep.model_source import ModelSource
from instep.notices import notice
from instep.text import printable

_TEKKEN = "tekken.json"
# A model that also sees images may keep its template with its processor, where transformers' tokenizers don't look.
_PROCESSOR_FILES = ("chat_template.json", "processor_config.json")


def read_tokenizer(source: ModelSource) -> Any:
    """transformers' tokenizer for a model, backed by the tokenizers library, with the model's chat template."""
    # An adapter brings a tokenizer only if its training may have changed the base's.
    owner = source if source.base is None or _find_file(source, "tokenizer_config.json") else source.base
    try:
        tokenizer = _load(owner)
    except Exception as error:  # The tokenizers library raises plain Exception for a damaged file.
        _refuse_lone_tokenizer_model(owner, source.name)
        reason = printable(" ".join(str(error).split())[:300])
        raise InputError(f"Can't load the tokenizer of {source.name}: {reason}") from error
    if not hasattr(tokenizer, "backend_tokenizer") or len(tokenizer) <= len(tokenizer.added_tokens_decoder):
        _refuse_lone_tokenizer_model(owner, source.name)
        raise InputError(f"{source.name} has no tokenizer.json, which instep needs to find tokens in the text.")
    if _has_suspect_pattern(tokenizer.backend_tokenizer):
        notice(
            f"transformers warns that the tokenizer of {source.name} splits text by another pattern than Mistral's "
            'models were trained with. To correct it, add "fix_mistral_regex": true to the tokenizer_config.json of a '
            "local copy. instep uses the tokenizer as it is."
        )
    if not tokenizer.chat_template:
        tokenizer.chat_template = _processor_template(owner) or _processor_template(source.whole)
    return tokenizer


def read_settings(source: ModelSource, name: str) -> dict[str, Any]:
    """What one of a model's JSON files holds, or nothing if it has no such file."""
    path = _find_file(source, name)
    try:
        return dict(json.loads(read_text(path))) if path else {}
    except (ValueError, TypeError) as error:
        raise InputError(f"The {name} of {source.name} is not a JSON object: {error}") from error


def _load(source: ModelSource) -> Any:
    from transformers import AutoTokenizer

    is_described = _find_file(source, "tokenizer_config.json") or _find_file(source, "tokenizer.json")
    if not is_described and (tekken := _find_file(source, _TEKKEN)):
        # AutoTokenizer would read the vocabulary, but not know the start and end tokens.
        from transformers.integrations.mistral.tokenizer import convert_tekken_tokenizer

        tokenizer = convert_tekken_tokenizer(tekken)
        tokenizer.add_bos_token = True
        return tokenizer
    # Where mistral-common is installed, transformers would prefer its tokenizer, which has no template and no offsets.
    return AutoTokenizer.from_pretrained(
        source.location, revision=source.revision, trust_remote_code=False, mistral_format=False
    )


def _refuse_lone_tokenizer_model(source: ModelSource, name: str) -> None:
    """When transformers can't read it with sentencepiece, it tries tiktoken, and reports only the second failure."""
    if _find_file(source, "tokenizer.json") or not (path := _find_file(source, "tokenizer.model")):
        return
    with open(path, "rb") as file:
        start = file.read(8)
    # A SentencePiece model starts with the tag of its first piece, and a tiktoken file with base64 and a rank.
    needs = {"sentencepiece": "sentencepiece", "protobuf": "google.protobuf"} if start.startswith(b"\n") else {}
    needs |= {"tiktoken": "tiktoken"} if b"= 0" in start else {}
    missing = [package for package, module in needs.items() if not _is_installed(module)]
    if not missing:
        cause = "that file is damaged or was not downloaded whole. Download it again"
    else:
        cause = f"converting that takes {' and '.join(missing)}. Run `pip install {' '.join(missing)}`"
    raise InputError(f"{name} has tokenizer.model but no tokenizer.json, and {cause}, or add the tokenizer.json.")


def _is_installed(module: str) -> bool:
    try:
        return importlib.util.find_spec(module) is not None
    except ModuleNotFoundError:
        return False


def _has_suspect_pattern(backend: Any) -> bool:
    """transformers marks the tokenizers of older Mistral models, even those that tell capitals apart as they should."""
    if getattr(backend, "fix_mistral_regex", None) is not False:
        return False
    return b"p{Lu}" not in backend.pre_tokenizer.__getstate__()


def _processor_template(source: ModelSource) -> str | dict[str, str] | None:
    if path := _find_file(source, "chat_template.jinja"):
        return read_text(path)
    for name in _PROCESSOR_FILES:
        template = read_settings(source, name).get("chat_template")
        if isinstance(template, list) and all(isinstance(one, dict) for one in template):
            template = {one.get("name"): one.get("template") for one in template}
        if not template:
            continue
        if not all(isinstance(text, str) for text in (template.values() if isinstance(template, dict) else [template])):
            raise InputError(f'The "chat_template" in the {name} of {source.name} is not text. Mend or remove it.')
        return template
    return None


def _find_file(source: ModelSource, name: str) -> str | None:
    from transformers.utils import cached_file

    try:
        return cached_file(source.location, name, revision=source.revision)
    except OSError:
        return None
