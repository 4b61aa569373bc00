"""`instep chat`: a conversation with a model, typed or piped."""

import os
import re
import sys
from collections.abc import Iterator
from contextlib import redirect_stdout, suppress
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Literal

from instep.config import parser
from instep.config.checks import above_zero, at_least, require
from instep.console.messages import say
from instep.data.config import check_image_size, check_template_args
from instep.errors import InputError
from instep.text import printable

if TYPE_CHECKING:
    from instep.workflows.chat import Chat


@dataclass(frozen=True, kw_only=True)
class ChatConfig:
    """Talk to a model. /clear forgets the conversation and /quit ends it. Each piped line is one message.
    /image PATH sends an image with the next."""

    model: str
    """A run folder, a transformers folder, an adapter or a model on the Hugging Face Hub."""
    system_prompt: str | None = None
    """A system turn to open the conversation. By default the one that the run was trained with, if any."""
    template_args: dict[str, Any] = field(default_factory=dict)
    """Arguments for the chat template, on top of those that the run trained with, as in: enable_thinking=false"""
    image_size: int | None = None
    """The size in pixels that the model's processor scales images to. By default the one that it was trained with."""
    fetch_images: bool = False
    """Download the images that are given as http or https addresses."""
    tools: tuple[str, ...] = ()
    """Python functions that the model may call, as file.py or file.py:function. They need types and a docstring."""
    max_turns: int = 8
    """The most turns that the model gets for one message, with its tools' results between them."""
    max_new_tokens: int = 512
    """The longest reply."""
    temperature: float = 0.6
    """0 always takes the likeliest token."""
    top_p: float = 0.9
    """Sample among the likeliest tokens that hold this much probability together."""
    top_k: int = 0
    """Sample among this many of the likeliest tokens. 0 is all."""
    repetition_penalty: float | None = None
    """Above 1, tokens that the reply has used become less likely. By default 1.1, or 1 at temperature 0."""
    seed: int = 0
    """The same seed gives the same replies."""
    device: str = "auto"
    """The kind of device. `instep doctor` lists them."""
    precision: Literal["auto", "fp32", "bf16", "fp16"] = "auto"
    """auto takes this chip's fastest."""

    def __post_init__(self) -> None:
        at_least(self, 1, "max_new_tokens", "max_turns")
        at_least(self, 0, "temperature", "top_k")
        require(self, "top_p", 0 < self.top_p <= 1, "above 0 and at most 1")
        above_zero(self, "repetition_penalty")
        check_template_args(self.template_args)
        check_image_size(self.image_size)


def main(argv: list[str]) -> int:
    config = parser.parse(ChatConfig, argv, command="chat", positional=("model",))
    from instep.distributed.startup import start
    from instep.lm.sampling import Sampling
    from instep.rl.tools import Toolbox
    from instep.workflows.chat import Chat
    from instep.workflows.chat_model import ChatModel

    tools = Toolbox.load(config.tools) if config.tools else None
    # Small models, sampled without a penalty, can fall into repeating a sentence until the limit.
    penalty = config.repetition_penalty or (1.1 if config.temperature else 1.0)
    sampling = Sampling(config.temperature, config.top_p, penalty, config.top_k, config.max_new_tokens)
    with start(config.device) as world:
        model = ChatModel(config.model, config.system_prompt, config.template_args, config.image_size)
        chat = Chat(
            model,
            world,
            sampling=sampling,
            seed=config.seed,
            precision=config.precision,
            tools=tools,
            max_turns=config.max_turns,
        )
        interactive = sys.stdin.isatty()
        messages = _typed() if interactive else _piped()
        for message in messages:
            if message in ("/quit", "/exit", "quit", "exit"):
                break
            if message in ("/clear", "clear"):
                chat.clear()
                say("(The conversation is forgotten.)")
            elif message.split()[:1] == ["/image"]:
                _attach(chat, message.removeprefix("/image").strip(" \t'\""), config.fetch_images, interactive)
            elif message:
                _answer(chat, message, interactive)
    return 0


def _typed() -> Iterator[str]:
    with suppress(ImportError):
        import readline  # noqa: F401  (gives `input` line editing and a history)
    say("Type a message. /clear forgets the conversation, Ctrl-C cuts a reply short, and /quit or Ctrl-D ends.")
    try:
        while True:
            yield input("\n> ").strip()
    except (EOFError, KeyboardInterrupt):
        print()


def _piped() -> Iterator[str]:
    for line in sys.stdin:
        yield line.encode(errors="replace").decode().lstrip("\ufeff").strip()


def _attach(chat: "Chat", name: str, fetch: bool, interactive: bool) -> None:
    unescaped = re.sub(r"\\(.)", r"\1", name)  # as a terminal writes a file that is dragged into it
    try:
        chat.attach(unescaped if os.path.exists(os.path.expanduser(unescaped)) else name, fetch=fetch)
    except InputError as error:
        if not interactive:
            raise
        say(f"({error})")
    else:
        say("(The image goes with your next message.)")


def _answer(chat: "Chat", message: str, interactive: bool) -> None:
    from instep.console.wrapping import StreamedText

    output, is_in_line = StreamedText(sys.stdout), False

    def show_text(text: str) -> None:
        nonlocal is_in_line
        is_in_line = True
        output.write(printable(text))

    def show_result(turn: dict[str, Any]) -> None:
        nonlocal is_in_line
        output.write("\n" * is_in_line)
        is_in_line = False
        say(printable(f"({turn['name']} gave: {turn['content']})"))

    try:
        with redirect_stdout(sys.stderr):  # what a tool prints is no part of the reply
            ended = chat.reply(message, show_text, show_result)
    except (InputError, KeyboardInterrupt) as error:
        if not interactive:
            raise
        output.write("\n")
        say(f"({str(error) or 'Cut short, and left out of the conversation.'})")
        return
    output.write("\n")
    if not ended:
        say("(The reply was cut off at its limit; see --max-new-tokens.)")
