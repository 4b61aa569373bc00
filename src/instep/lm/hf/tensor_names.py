"""How the tensors in a model's files relate to its parameters. transformers renames, joins and splits them."""

from collections.abc import Iterable, Iterator, Mapping

import torch
from torch import Tensor
from transformers import PreTrainedModel
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import WeightConverter, WeightRenaming, rename_source_key, revert_weight_conversion

from instep.lm.hf.loading import load_config, load_skeleton, read_headers
from instep.lm.hf.score_head import has_trained_head
from instep.model_source import ModelSource


def as_stored(model: PreTrainedModel, tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Some of the model's tensors, with the names and layout that `save_pretrained` gives them."""
    return revert_weight_conversion(model, dict(tensors))


def match_names(model: PreTrainedModel, stored: Iterable[str]) -> tuple[set[str], list[str]]:
    """The model's tensors that files with these names would fill, and the names that it would not load."""
    transforms = get_model_conversion_mapping(model)
    renamings = [each for each in transforms if isinstance(each, WeightRenaming)]
    converters = [each for each in transforms if isinstance(each, WeightConverter)]
    targets = {pattern: each.target_patterns for each in converters for pattern in each.source_patterns}
    own = model.state_dict()
    filled, unloaded = set(), []
    for name in stored:
        renamed, pattern = rename_source_key(name, renamings, converters, model.base_model_prefix, own)
        if renamed in own:  # one that is split is renamed to the first of its parts
            parts = targets.get(pattern, [""])
            filled |= {renamed.replace(parts[0], part) for part in parts}
        elif name in own:
            filled.add(name)
        else:
            unloaded.append(name)
    return filled, unloaded


def unloaded_tensors(source: ModelSource, vocabulary: int = 0) -> Iterator[tuple[str, Tensor]]:
    """The source's tensors that transformers does not load, such as the layers for multi-token prediction.

    The config still describes them, and other runtimes need them. Those layers may have an embedding and an LM head of
    their own, which grow to `vocabulary` by mean rows.
    """
    config, stored = load_config(source), read_headers(source)
    size = config.get_text_config().vocab_size
    _, names = match_names(load_skeleton(source, scorer=has_trained_head(config)), stored)
    for name in sorted(names):
        tensor = stored[name].read()
        if tensor.dim() == 2 and len(tensor) == size < vocabulary and ("embed" in name or "head" in name):
            tensor = torch.cat([tensor, tensor.mean(0).expand(vocabulary - size, -1)])
        yield name, tensor
