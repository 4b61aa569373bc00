"""Tiny models whose LoRA adapters are far from zero, so that each shows in the outputs."""

import torch

from instep.lm.lora.inject import inject
from tests.tiny import tiny_model


def adapted_model(architecture="llama", **settings):
    import peft

    model = tiny_model(architecture)
    config = {"r": 3, "lora_alpha": 5, "target_modules": r"(?!.*vision).*\.layers\..*_proj", **settings}
    inject(model, peft.LoraConfig(**config), "No adapters")
    with torch.no_grad():
        for name, parameter in model.named_parameters():
            if ".lora_B." in name:
                parameter.normal_(0, 0.1)
    return model
