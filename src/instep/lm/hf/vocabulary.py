"""A model's vocabulary: its size, and whether the embedding and the LM head are one matrix."""

import torch
from transformers import PreTrainedModel

from instep.seeds import derive_seed


def grow_vocabulary(model: PreTrainedModel, size: int, seed: int) -> None:
    """Give the model at least `size` tokens."""
    if size > model.get_input_embeddings().num_embeddings:
        resize_vocabulary(model, size, seed)


@torch.no_grad()
def resize_vocabulary(model: PreTrainedModel, size: int, seed: int) -> None:
    """Resize all that has a row for each token: the embedding, the LM head, and Gemma's per-layer embeddings.

    What grows becomes fp32. Its new rows start near the mean of the old ones, so that they disturb no prediction.
    """
    shapes = {name: parameter.shape for name, parameter in model.named_parameters()}
    model.resize_token_embeddings(size, mean_resizing=False)
    for name, parameter in model.named_parameters():
        if parameter.shape > shapes[name] and not parameter.is_meta:
            parameter.data = parameter.data.float()
            old, new = parameter[: shapes[name][0]], parameter[shapes[name][0] :]
            noise = torch.randn(new.shape, generator=torch.Generator().manual_seed(derive_seed(seed, name)))
            new.copy_(old.mean(0) + 0.1 * old.std(0) * noise)


def correct_tie(model: PreTrainedModel) -> bool:
    """Untie the config if the LM head has weights of its own. Gives whether it had to.

    Whatever believes the config discards that head: transformers when it resizes, and most servers when they load.
    """
    configs = (model.config, model.config.get_text_config())
    head = model.get_output_embeddings()
    if head is None or head.weight is model.get_input_embeddings().weight:
        return False
    if not getattr(model.config, "tie_word_embeddings", False):
        return False
    for config in configs:
        config.tie_word_embeddings = False
    return True
