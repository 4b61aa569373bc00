"""How the tensors in a model's files relate to its parameters. transformers renames, joins and splits them."""

import copy
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from functools import partial

from torch import Tensor
from transformers import PreTrainedModel
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import (
    WeightConverter,
    WeightRenaming,
    dot_natural_key,
    rename_source_key,
    revert_weight_conversion,
)


@dataclass(frozen=True)
class Conversion:
    """The stored tensors that one or a few of a model's are made from, and how."""

    target: str
    """The first of the model's."""
    converter: WeightConverter | None
    """None if the one stored tensor is at most renamed."""
    model: PreTrainedModel
    """The model, or one of its shapes. Some converters look those up."""
    names: list[str] = field(default_factory=list)
    patterns: list[str] = field(default_factory=list)
    """For each name, the converter's pattern that it matches."""

    def apply(self, target: str, read: Callable[[str], Tensor]) -> Tensor:
        """The model's tensor `target`, from what `read` gives for the stored names."""
        if self.converter is None:
            return read(self.names[0])
        converter = copy.deepcopy(self.converter)
        for name, pattern in zip(self.names, self.patterns, strict=True):
            converter.add_tensor(self.target, name, pattern, partial(read, name))
        made = converter.convert(self.target, model=self.model, config=self.model.config)[target]
        return made[0] if isinstance(made, list) else made


def as_stored(model: PreTrainedModel, tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Some of the model's tensors, with the names and layout that `save_pretrained` gives them."""
    return revert_weight_conversion(model, dict(tensors))


def conversions(model: PreTrainedModel, stored: Iterable[str]) -> tuple[dict[str, Conversion], list[str]]:
    """The model's tensors that files with these names would fill, and the names that it would not load."""
    transforms = get_model_conversion_mapping(model)
    renamings = [each for each in transforms if isinstance(each, WeightRenaming)]
    converters = [each for each in transforms if isinstance(each, WeightConverter)]
    by_pattern = {pattern: each for each in converters for pattern in each.source_patterns}
    own = model.state_dict()
    filled: dict[str, Conversion] = {}
    unloaded = []
    for name in sorted(stored, key=dot_natural_key):  # the order in which experts are stacked
        renamed, pattern = rename_source_key(name, renamings, converters, model.base_model_prefix, own)
        if renamed not in own:
            renamed, pattern = name, None
        if renamed not in own:
            unloaded.append(name)
            continue
        conversion = filled.setdefault(renamed, Conversion(renamed, by_pattern.get(pattern), model))
        conversion.names.append(name)
        conversion.patterns.append(pattern)
        parts = conversion.converter.target_patterns if conversion.converter else []
        # One that is split is renamed to the first of its parts.
        filled |= {renamed.replace(parts[0], part): conversion for part in parts[1:]}
    return filled, unloaded
