"""A saved model as chat and compare use it: prompts as its training had them, and replies as text."""

from collections.abc import Sequence

import torch

from instep.data.chat.tokenizer import open_tokenizer
from instep.devices.contract import DTYPES
from instep.distributed.world import World
from instep.engine.precision import choose_precision
from instep.lm.building import ModelSpec, build_model
from instep.lm.memory.planner import Layout, ModelSizes
from instep.lm.model import make_language_model
from instep.lm.record import Prompting
from instep.lm.sampling import Sampler, make_sampler
from instep.model_source import find_model


class ChatModel:
    """A saved model with its tokenizer, set up to be prompted as it was in training.

    Making one reads only the config and the tokenizer, so that mistakes show before any weights are loaded.
    """

    def __init__(self, model: str, system_prompt: str | None = None) -> None:
        self.spec = ModelSpec(find_model(model))
        self.need = ModelSizes.of(self.spec, trains=False)
        trained_with = Prompting.of(self.spec.source)
        self.tokenizer = open_tokenizer(
            self.spec.source,
            system_prompt=trained_with.system_prompt if system_prompt is None else system_prompt,
            template_args=trained_with.template_args,
        )

    def load_sampler(self, world: World, precision: str, layout: Layout | None = None) -> Sampler:
        """Load the weights, and return a sampler that holds them."""
        chosen = choose_precision(world, precision)
        # Below fp32 the files' own dtypes are kept, so that the probe sees weights that were not rounded twice.
        model = build_model(self.spec, torch.float32 if chosen == "fp32" else "auto", merged=DTYPES[chosen])
        return make_sampler(make_language_model(model, None, world, precision=chosen, layout=layout or Layout()))

    def text(self, ids: Sequence[int]) -> str:
        """A reply's text, without the token that ends it."""
        said = [token for token in ids if token not in self.tokenizer.stop_ids]
        return self.tokenizer.tokenizer.decode(said, clean_up_tokenization_spaces=False).lstrip(" ")
