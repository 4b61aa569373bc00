"""A saved model as chat and compare use it: prompts as its training had them, and replies as text and turns."""

from collections.abc import Mapping, Sequence
from typing import Any, cast

import torch

from instep.data.chat.adapt import Notes
from instep.data.chat.loss_mask import LossMasker
from instep.data.chat.replies import ReplyParser
from instep.data.schema.messages import Conversation
from instep.devices.contract import DTYPES
from instep.distributed.world import World
from instep.engine.precision import choose_precision
from instep.lm.building import ModelSpec, build_model
from instep.lm.memory.layout import Layout
from instep.lm.memory.planner import choose_layout
from instep.lm.memory.sizes import ModelSizes
from instep.lm.model import LanguageModel, make_language_model
from instep.lm.record import Prompting
from instep.lm.sampling import Sampler, make_sampler
from instep.model_source import find_model
from instep.rl.answering import encode_prompt
from instep.training.config import HardwareConfig


class ChatModel:
    """A saved model with its tokenizer, set up to be prompted as it was in training.

    Making one reads only the config and the tokenizer, so that mistakes show before any weights are loaded.
    """

    def __init__(
        self,
        model: str,
        system_prompt: str | None = None,
        template_args: Mapping[str, Any] | None = None,
        image_size: int | None = None,
    ) -> None:
        self.spec = ModelSpec.of_saved(find_model(model))
        self.need = ModelSizes.of(self.spec, trains=False)
        self.tokenizer = (
            Prompting.of(self.spec.source).changed(system_prompt, template_args).open(self.spec.source, image_size)
        )
        self.parser = ReplyParser(self.tokenizer)
        self._masker = LossMasker(self.tokenizer)

    def encode(self, conversation: Conversation, notes: Notes) -> list[int]:
        """The tokens after which the model replies, as in training. `notes` gets what had to be changed."""
        return encode_prompt(self.tokenizer, self._masker, conversation, notes)

    def load_sampler(self, world: World, precision: str, layout: Layout | None = None) -> Sampler:
        """Load the weights, and return a sampler that holds them."""
        return make_sampler(self.load(world, precision, layout))

    def load(self, world: World, precision: str, layout: Layout | None = None) -> LanguageModel:
        """Load the weights. By default their layout is the fastest that fits."""
        layout = layout or choose_layout([self.need], world, HardwareConfig(precision=cast(Any, precision)))[0]
        chosen = choose_precision(world, precision)
        # Below fp32 the files' own dtypes are kept, so that the probe sees weights that were not rounded twice.
        dtype = torch.float32 if chosen == "fp32" else "auto"
        model = build_model(self.spec, dtype, merged=DTYPES[chosen], device=world.device, world=world)
        return make_language_model(model, None, world, precision=chosen, layout=layout, images=self.tokenizer.images)

    def text(self, ids: Sequence[int]) -> str:
        """A reply's text, without the token that ends it."""
        said = [token for token in ids if token not in self.tokenizer.stop_ids]
        return self.tokenizer.tokenizer.decode(said, clean_up_tokenization_spaces=False).lstrip(" ")
