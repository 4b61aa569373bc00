"""The text side of the served model: its name, its limits, and the way between its tokens and text."""

import re
from collections.abc import Sequence
from functools import cached_property
from http import HTTPStatus
from pathlib import Path

from transformers.convert_slow_tokenizer import bytes_to_unicode

from instep.data.schema.records import quoted
from instep.errors import InputError
from instep.lm.hf.loading import load_config
from instep.workflows.chat_model import ChatModel
from instep.workflows.serve.config import ServeConfig
from instep.workflows.serve.errors import ApiError

_DEFAULT_MAX_LENGTH = 8192
_BYTE_TOKEN = re.compile(r"<0x([0-9A-F]{2})>")
_BYTE_OF = {character: byte for byte, character in bytes_to_unicode().items()}


class ServedModel:
    """Making one loads no weights."""

    def __init__(self, config: ServeConfig) -> None:
        self.name = config.name or config.model
        self.chat = ChatModel(config.model, config.system_prompt, config.template_args, config.image_size)
        self.tokenizer = self.chat.tokenizer
        positions = self.tokenizer.position_limit
        self.max_length = config.max_length or positions or _DEFAULT_MAX_LENGTH
        if positions and self.max_length > positions:
            raise InputError(f"Can't serve a --max-length of {self.max_length}: the model has {positions} positions.")
        self.adapter: str | None = None
        """The name of an adapter that a client has loaded. While there is one, it alone is served."""
        self.weights_root = None if config.accept_weights is None else self._accepting(config.accept_weights)
        self._stop_ids = frozenset(self.tokenizer.stop_ids)
        self._anchor = self.tokenizer.encode(["a"])[0].ids.tolist()

    def _accepting(self, folder: str) -> Path:
        if self.chat.spec.quantize:
            raise InputError(f"--accept-weights can't replace the 4-bit weights of {self.name}. Serve a plain model.")
        if not folder or not (root := Path(folder).expanduser().resolve()).is_dir():
            raise InputError(f"--accept-weights {folder!r} is no folder. Make it, or name one that will hold the run.")
        return root

    @property
    def served_name(self) -> str:
        return self.adapter or self.name

    def require_name(self, name: str | None) -> None:
        if name not in (None, self.served_name):
            problem = f"This server has no model {quoted(name, 200)}. It serves {quoted(self.served_name, 200)}."
            raise ApiError(problem, HTTPStatus.NOT_FOUND, param="model", code="model_not_found")

    def room_after(self, prompt: Sequence[int], max_tokens: int | None) -> int:
        """The most tokens in the reply: as many as were asked for, or by default all that fit."""
        room = self.max_length - len(prompt)
        if room < (1 if max_tokens is None else max_tokens):
            reply = "a reply" if max_tokens is None else f"a reply of {max_tokens:,}"
            problem = (
                f"A prompt of {len(prompt):,} tokens and {reply} exceed the context length of {self.max_length:,}."
            )
            raise ApiError(problem, code="context_length_exceeded")
        return room if max_tokens is None else max_tokens

    def encode(self, prompt: str | list[int], *, with_start: bool) -> list[int]:
        """The tokens of a plain prompt. Text gets the start token if the model has one, but never a second."""
        if isinstance(prompt, str):
            start = self.tokenizer.start_text if with_start else ""
            text = start + prompt.removeprefix(start).encode(errors="replace").decode()
            prompt = list(self.tokenizer.encode([text])[0].ids.tolist())
        if not prompt:
            raise ApiError("A prompt is empty.", param="prompt")
        if min(prompt) < 0 or max(prompt) >= self._vocabulary:
            raise ApiError(f"Token ids must be from 0 to {self._vocabulary - 1}.", param="prompt")
        return prompt

    @cached_property
    def _vocabulary(self) -> int:
        """A model may have rows beyond its tokenizer's, and what it samples must be able to come back as a prompt."""
        return max(len(self.tokenizer.tokenizer), load_config(self.chat.spec.source).get_text_config().vocab_size)

    def continuation(self, ids: Sequence[int]) -> str:
        """The text of tokens that continue a plain prompt, without the one that ends them."""
        return self._within_text([token for token in ids if token not in self._stop_ids])

    def token_bytes(self, token: int) -> bytes:
        """What a token spells, which may be part of a character."""
        if "\ufffd" in (text := self._within_text([token])):
            name = self.tokenizer.tokenizer.convert_ids_to_tokens(token)
            if single := _BYTE_TOKEN.fullmatch(name):
                return bytes.fromhex(single[1])
            if set(name) <= _BYTE_OF.keys():
                return bytes(_BYTE_OF[character] for character in name)
        return text.encode()

    def token_text(self, token: int) -> str:
        """Part of a character is written as OpenAI writes it, so that no two tokens look alike."""
        spelled = self.token_bytes(token)
        try:
            return spelled.decode()
        except UnicodeDecodeError:
            return "bytes:" + "".join(f"\\x{byte:02x}" for byte in spelled)

    def _within_text(self, ids: list[int]) -> str:
        """SentencePiece drops a space at the start of a text, so another token goes first."""
        return self.tokenizer.decode([*self._anchor, *ids])[len(self.tokenizer.decode(self._anchor)) :]
