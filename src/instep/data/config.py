"""The settings that decide which tokens a run sees. Quick to import, since every command's help needs it."""

import math
from dataclasses import dataclass, field
from os import PathLike
from typing import Any, Literal, get_args

from instep.errors import InputError
from instep.text import flag

_LARGEST_IMAGE_SIZE = 4096


@dataclass(frozen=True, kw_only=True)
class DataConfig:
    """Model and data."""

    model: str
    """A model on the Hugging Face Hub, a transformers folder or a run folder."""
    data: tuple[str, ...]
    """Files, folders, globs or Hub data sets (hf:NAME). Their format and columns are recognised."""
    mix: tuple[float, ...] = ()
    """One weight for each --data value: its share of the training rows. By default every row counts once."""
    eval_data: tuple[str, ...] = ()
    """Data to evaluate on, in place of a held-out share."""
    eval_share: float | None = None
    """The share of rows to hold out; 0 holds nothing out. By default 5%, at most 256 rows, and none under 100 rows."""
    columns: dict[str, str] = field(default_factory=dict)
    """Where the fields are, and which labels are good, as in: prompt=dialogue completion=notes.summary
    label=rating good=4..5 image=scan"""
    encoding: str | None = None
    """The encoding of all text files, such as cp1251 or shift_jis. By default Unicode and Windows-1252 are detected."""
    text_rows: Literal["line", "paragraph", "file"] = "line"
    """What makes one row of a plain text file."""
    skip_bad_rows: bool = False
    """Skip and count malformed rows instead of stopping at the first."""
    train_on: Literal["assistant", "last", "everything"] = "assistant"
    """Train every assistant turn, only the last one, or the whole conversation."""
    max_length: int | None = None
    """The most tokens in a sequence. By default 2048, or the model's own limit if that is lower."""
    overlong: Literal["cut", "drop", "split"] = "cut"
    """What happens to a longer row: keep its first --max-length tokens, drop it, or split it into rows and lose no
    token. Only text and token ids are split; conversations and pairs are then cut."""
    system_prompt: str | None = None
    """A system turn for the conversations that have none."""
    chat_template: str | None = None
    """A chat template to use in place of the model's: a Jinja file, the template itself, "chatml" or "plain"."""
    template_args: dict[str, Any] = field(default_factory=dict)
    """Arguments for the chat template, as in: enable_thinking=false"""
    add_tokens: tuple[str, ...] = ()
    """Tokens to add to the vocabulary."""
    eos_token: str | None = None
    """The token that ends a turn. It is added to the vocabulary if it is new."""
    image_size: int | None = None
    """The size in pixels that a model's processor scales images to, which decides how many tokens each takes. By
    default the model's own."""
    fetch_images: bool = False
    """Download the images that rows give as http or https addresses."""

    def __post_init__(self) -> None:
        for name in ("data", "eval_data", "add_tokens"):
            object.__setattr__(self, name, tuple(str(value) for value in _several(getattr(self, name))))
        object.__setattr__(self, "mix", _several(self.mix))
        joined = {name: "+".join(map(str, _several(column))) for name, column in self.columns.items()}
        object.__setattr__(self, "columns", joined)
        if not (self.data or self.blank_rows):
            raise InputError("--data is empty. Name at least one file, folder or data set.")
        if self.mix and len(self.mix) != len(self.data):
            raise InputError(f"--mix needs one weight for each --data value: {len(self.data)}, not {len(self.mix)}.")
        if not all(isinstance(weight, int | float) and 0 < weight < math.inf for weight in self.mix):
            raise InputError(f"--mix weights must be numbers above 0, not {' '.join(map(str, self.mix))}.")
        if self.eval_share is not None and not 0 <= self.eval_share < 1:
            raise InputError(f"--eval-share is {self.eval_share}, but a share is at least 0 and below 1, as in 0.05.")
        if self.eval_share and self.eval_data:
            raise InputError("--eval-data and --eval-share both choose what to evaluate on. Pass one of them.")
        if self.max_length is not None and self.max_length < 2:
            raise InputError(f"--max-length is {self.max_length}, but training needs sequences of 2 tokens or more.")
        for name in ("text_rows", "train_on", "overlong"):
            if getattr(self, name) not in (choices := get_args(DataConfig.__annotations__[name])):
                raise InputError(f"{flag(name)} is one of {', '.join(choices)}, not {getattr(self, name)!r}.")
        check_template_args(self.template_args)
        if "" in (*self.add_tokens, self.eos_token):
            raise InputError("--add-tokens and --eos-token take the spelling of a token, which can't be empty.")
        check_encoding(self.encoding)
        check_image_size(self.image_size)

    @property
    def prompts_are_optional(self) -> bool:
        """Whether something else supplies a row's prompt, if it has none."""
        return False

    @property
    def blank_rows(self) -> int:
        """How many rows with an empty prompt stand in for `data`, where that may be left out."""
        return 0

    def reply_budget(self, max_length: int) -> int:
        """How many of a sequence's tokens a prompt must leave for a sampled reply."""
        return 0


def check_template_args(arguments: dict[str, Any]) -> None:
    if taken := arguments.keys() & {"messages", "tools", "add_generation_prompt"}:
        raise InputError(f"--template-args can't set {min(taken)}, which comes from each row.")


def check_image_size(size: int | None) -> None:
    if size is not None and not 1 <= size <= _LARGEST_IMAGE_SIZE:
        raise InputError(f"--image-size is {size}, but it is a side in pixels, from 1 to {_LARGEST_IMAGE_SIZE}.")


def check_encoding(name: str | None) -> None:
    """Refuse a name that is none of Python's text codecs."""
    try:
        "".encode("utf-8" if name is None else name)
    except (LookupError, ValueError):
        raise InputError(f"--encoding is {name!r}, but it must name a text codec, such as utf-8 or cp1251.") from None


def _several(value: Any) -> tuple[Any, ...]:
    """The value as a tuple. One value stands for a list of one."""
    if value is None:
        return ()
    return (value,) if isinstance(value, str | PathLike | int | float) else tuple(value)
