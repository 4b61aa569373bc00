"""A model's tokenizer and chat template, as a run sets them up."""

import datetime
import json
import os
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from instep.charset import read_text
from instep.data.chat.adapt import ConversationPreprocessor
from instep.data.chat.matching import BREAK
from instep.data.chat.model_files import read_settings, read_tokenizer
from instep.data.chat.template import CHATML_TEMPLATE, CHATML_TOKENS, PLAIN_TEMPLATE, ChatTemplate, TemplateRefusalError
from instep.data.chat.template_traits import find_traits
from instep.data.chat.word_cache import Tokens, WordCacheEncoder
from instep.data.config import DataConfig
from instep.data.images.image import MARK, has_marks
from instep.data.images.processor import ImageProcessor, open_image_processor
from instep.data.schema.messages import Conversation, Message
from instep.errors import InputError
from instep.model_source import ModelSource
from instep.text import printable

DEFAULT_MAX_LENGTH = 2048
_NEVER_CLIPPED = 100_000
_POSITION_KEYS = ("max_position_embeddings", "n_positions", "max_seq_len", "seq_length")


@dataclass(frozen=True)
class _Prompting:
    """The few settings of a DataConfig that prompting needs, where there is no data."""

    system_prompt: str | None
    template_args: Mapping[str, Any]
    image_size: int | None = None
    max_length = chat_template = eos_token = None
    add_tokens = ()


class ChatTokenizer:
    """A model's tokenizer together with its chat template, stop tokens and length limit."""

    def __init__(
        self,
        tokenizer: Any,
        *,
        config: DataConfig | _Prompting,
        date: str | None = None,
        declared_stop_ids: Collection[int] = (),
        position_limit: int | None = None,
        images: ImageProcessor | None = None,
    ) -> None:
        self.tokenizer = tokenizer
        """transformers' tokenizer, with the added tokens, the end token and the final template."""
        self.date = date or datetime.date.today().isoformat()
        self.position_limit = position_limit
        self.images = images
        """The model's processor, if it can be given images."""
        self.max_length = config.max_length or min(DEFAULT_MAX_LENGTH, position_limit or DEFAULT_MAX_LENGTH)
        """The most tokens in a training sequence, with the default resolved."""
        self.system_prompt = config.system_prompt
        self.start_text = _start_text(tokenizer)
        """The start token, if the tokenizer puts one before plain text."""
        self.own_template = str(tokenizer.chat_template or "")
        """The text of the template, or templates, that the model came with."""
        own_eos = [] if config.eos_token else [tokenizer.eos_token_id]
        self.own_stop_ids = frozenset([*declared_stop_ids, *own_eos])
        """Where the model stopped before this run set it up."""
        size = len(tokenizer)
        self.template_origin = _choose_template(tokenizer, config.chat_template, self.start_text)
        self.template_token_ids = range(size, len(tokenizer))
        """The tokens that were added because a built-in template needs them."""

        variables = tokenizer.special_tokens_map | dict(config.template_args)
        self.template = ChatTemplate(tokenizer.chat_template, variables, self.date, images)
        added = tokenizer.added_tokens_decoder
        self.added_ids = frozenset(added)
        self.special_tokens = frozenset(token.content for token in added.values() if token.special)
        declared = [tokenizer.eos_token, *(added[stop].content for stop in declared_stop_ids if stop in added)]
        self.traits = find_traits(self.template, [token.content for token in added.values()], declared)
        of_images = {images.family.slot, images.family.token} & tokenizer.get_added_vocab().keys() if images else set()
        guarded = self.special_tokens | of_images
        self.preprocessor = ConversationPreprocessor(self.template, self.traits, guarded, config.add_tokens)
        stops = dict.fromkeys(
            filter(None, (self.traits.reply_end, self.traits.call_end, *declared, self.traits.results_opening))
        )
        self.stop_ids: tuple[int, ...] = tuple(tokenizer.convert_tokens_to_ids(list(stops)))
        """Where generation stops. The token that ends a turn comes first."""

    def encode_prompt(self, messages: list[Message]) -> list[int]:
        """The tokens after which the assistant replies, exactly as in training."""
        if self.system_prompt and not (messages and messages[0]["role"] == "system"):
            messages = [{"role": "system", "content": self.system_prompt}, *messages]
        conversation = self.preprocessor.adapt(Conversation(messages), set())
        try:
            text = self.template.render(conversation.messages, prompt=True)
        except TemplateRefusalError as error:
            raise InputError(f"The chat template refuses this conversation: {printable(str(error))}.") from error
        return self.encode([text.encode(errors="replace").decode()])[0].ids.tolist()

    def encode(self, texts: list[str]) -> list[Tokens]:
        """The tokens of each text, with no special tokens added. Those of an image are its id, which is negative."""
        escaped = [text for text in texts if self._is_escaped(text)]
        if not escaped:
            return self._encoder.encode(texts)
        with_breaks = map(self._with_images, escaped, self._encoder_for_breaks.encode(escaped))
        without = iter(self._encoder.encode([text for text in texts if not self._is_escaped(text)]))
        return [next(with_breaks if self._is_escaped(text) else without) for text in texts]

    def _is_escaped(self, text: str) -> bool:
        return BREAK in text or (self.images is not None and has_marks(text))

    def _with_images(self, text: str, tokens: Tokens) -> Tokens:
        if self.images and has_marks(text):
            tokens.ids = self.images.with_ids(tokens.ids, text, lambda position: tokens.around(position)[0])
        return tokens

    def plain_ids(self, ids: list[int]) -> list[int]:
        """The ids as transformers has them, with the model's own token for each of an image's."""
        return [token if token >= 0 else self.images.token_id for token in ids] if self.images else ids

    def decode(self, ids: list[int]) -> str:
        return self.tokenizer.backend_tokenizer.decode(self.plain_ids(ids), skip_special_tokens=False)

    def overflows(self, text: str) -> bool:
        """Whether the text is longer than a training sequence."""
        return len(self.encode([self.clip(text).encode(errors="replace").decode()])[0].ids) > self.max_length

    def clip(self, text: str) -> str:
        """Enough of the text to show that it overflows, so that a huge row costs no more than a long one."""
        if len(text) <= _NEVER_CLIPPED:
            return text
        return text[: max(_NEVER_CLIPPED, (self.max_length + 2) * self._longest_token)]

    @cached_property
    def _longest_token(self) -> int:
        return max(map(len, self._encoder.backend.get_vocab()))

    @cached_property
    def definition(self) -> str:
        """The JSON that defines how text becomes tokens."""
        return self.tokenizer.backend_tokenizer.to_str()

    @cached_property
    def _encoder(self) -> WordCacheEncoder:
        return WordCacheEncoder(self.definition)

    @cached_property
    def _encoder_for_breaks(self) -> WordCacheEncoder:
        """An encoder for escaped text. It matches special tokens before it removes each BREAK and image's mark."""
        definition = json.loads(self.definition)
        removed = [{"String": BREAK}, *([{"Regex": MARK.pattern}] if self.images else [])]
        steps = [*({"type": "Replace", "pattern": each, "content": ""} for each in removed), definition["normalizer"]]
        definition["normalizer"] = {"type": "Sequence", "normalizers": list(filter(None, steps))}
        for token in definition["added_tokens"]:
            token["normalized"] &= token["content"] not in self.preprocessor.guarded
        return WordCacheEncoder(json.dumps(definition))


def load_tokenizer(source: ModelSource, config: DataConfig, *, date: str | None = None) -> ChatTokenizer:
    """The tokenizer for training: with the config's tokens and template, checked against the model."""
    chat = _open(source, config, date)
    if chat.position_limit and chat.max_length > chat.position_limit:
        raise InputError(
            f"--max-length is {chat.max_length}, but {source.name} has only {chat.position_limit} positions."
        )
    if config.eos_token and chat.traits.reply_end not in (None, config.eos_token):
        raise InputError(
            f"--eos-token is {config.eos_token}, but the chat template ends turns with {chat.traits.reply_end}, so "
            "the model would not learn to stop at it. Leave --eos-token out, or pass --chat-template with a template "
            "that ends turns with {{ eos_token }}, such as --chat-template plain."
        )
    return chat


def open_tokenizer(
    source: ModelSource,
    *,
    system_prompt: str | None = None,
    template_args: Mapping[str, Any] | None = None,
    date: str | None = None,
    image_size: int | None = None,
) -> ChatTokenizer:
    """The tokenizer as the model has it, for prompts."""
    return _open(source, _Prompting(system_prompt, template_args or {}, image_size), date)


def _open(source: ModelSource, config: DataConfig | _Prompting, date: str | None) -> ChatTokenizer:
    from transformers import AddedToken

    tokenizer = read_tokenizer(source)
    known = tokenizer.get_added_vocab()
    tokenizer.add_tokens([AddedToken(text, normalized=False) for text in config.add_tokens if text not in known])
    if config.eos_token:
        tokenizer.add_special_tokens({"eos_token": config.eos_token})

    model = read_settings(source.whole, "config.json")

    def own_settings(name: str) -> dict[str, Any]:
        return read_settings(source, name) or read_settings(source.whole, name)

    images = open_image_processor(source.name, dict(model), own_settings, tokenizer, config.image_size)
    model |= model.get("text_config") or {}
    stops = own_settings("generation_config.json").get("eos_token_id")
    if not isinstance(stops, list):
        stops = [stops] if isinstance(stops, int) else []
    limit = _position_limit(model)
    return ChatTokenizer(
        tokenizer, config=config, date=date, declared_stop_ids=stops, position_limit=limit, images=images
    )


def _position_limit(model: dict[str, Any]) -> int | None:
    limit = next((model[key] for key in _POSITION_KEYS if isinstance(model.get(key), int) and model[key] > 0), None)
    rope = model.get("rope_parameters") or model.get("rope_scaling") or {}
    if limit and rope.get("rope_type", rope.get("type")) in ("yarn", "linear", "dynamic"):
        # These stretch the positions, and configs often keep the length from before.
        return max(limit, int((rope.get("original_max_position_embeddings") or limit) * (rope.get("factor") or 1)))
    return limit


def _start_text(tokenizer: Any) -> str:
    bare, framed = (tokenizer.encode("a", add_special_tokens=framing) for framing in (False, True))
    start = [tokenizer.bos_token_id]
    return tokenizer.bos_token if framed[:1] == start and bare[:1] != start else ""


def _choose_template(tokenizer: Any, choice: str | None, start_text: str) -> str:
    """Give the tokenizer its final template, and say where that came from."""
    own = tokenizer.chat_template
    if choice is None and own:
        return "the model's own"
    start = "{{- bos_token }}\n" if start_text else ""
    if choice == "chatml":
        known = tokenizer.get_added_vocab()
        tokenizer.add_tokens([text for text in CHATML_TOKENS if text not in known], special_tokens=True)
        tokenizer.chat_template = start + CHATML_TEMPLATE
        return choice
    if choice is None or choice == "plain":
        if not tokenizer.eos_token:
            raise InputError("The tokenizer has no end token for the plain chat template. Name one with --eos-token.")
        tokenizer.chat_template = start + PLAIN_TEMPLATE
        return "plain" if choice else "plain, since the model has none"
    if "{{" in choice or "{%" in choice:
        tokenizer.chat_template = choice
        return "given by --chat-template"
    if isinstance(own, dict) and choice in own:
        tokenizer.chat_template = own[choice]
    elif os.path.isfile(os.path.expanduser(choice)):
        tokenizer.chat_template = read_text(choice)
    else:
        raise InputError(f'--chat-template is {choice!r}, which is not a file, a Jinja template, "chatml" or "plain".')
    return choice
