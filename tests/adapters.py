"""Adapters that peft itself makes and loads, as the reference for instep's."""

import warnings

import torch
import transformers

from tests.tiny import VOCABULARY

IDS = torch.tensor([[1, 70, 2, 200, 9, 0, 1, 3, 41, 0]])


def base_model(folder, *, scorer=False, vocabulary=None, **settings):
    kind = transformers.AutoModelForSequenceClassification if scorer else transformers.AutoModelForCausalLM
    settings |= {"num_labels": 1} if scorer else {}
    model = kind.from_pretrained(folder, dtype=torch.float32, attn_implementation="eager", **settings)
    if vocabulary:
        model.resize_token_embeddings(vocabulary, mean_resizing=False)
    return model


def save_adapter(folder, base, config=None, **settings):
    """Every trained weight is far from where it starts, so that each one shows in the outputs."""
    import peft

    config = config or {}
    if isinstance(config, dict):
        config = peft.LoraConfig(**{"r": 4, "lora_alpha": 6, "target_modules": "all-linear", **config})
    torch.manual_seed(1)
    with warnings.catch_warnings(action="ignore"), torch.no_grad():
        model = peft.get_peft_model(base_model(base, **settings), config)
        for parameter in model.parameters():
            if parameter.requires_grad:
                parameter.add_(0.1 * torch.randn_like(parameter))
        model.save_pretrained(folder)
    return str(folder)


def loaded_by_peft(adapter, base, **settings):
    import peft

    with warnings.catch_warnings(record=True, action="always") as raised:
        model = peft.PeftModel.from_pretrained(base_model(base, **settings), adapter, is_trainable=True)
    assert not [warning for warning in raised if "missing adapter keys" in str(warning.message)]
    return model.eval()


@torch.no_grad()
def logits(model):
    """Where the vocabulary has grown, its last token is among the inputs."""
    size = model.config.get_text_config().vocab_size
    return model(input_ids=IDS.masked_fill(IDS == 200, size - 1 if size > VOCABULARY else 200)).logits


def assert_same_model(found, expected):
    torch.testing.assert_close(logits(found), logits(expected), rtol=1e-4, atol=2e-5)
