"""Which of a chat template's tokens a model has never learnt. Adapters alone could not teach it to write them."""

from collections.abc import Collection

import torch
import torch.nn.functional as F
from torch import Tensor

from instep.data.chat.tokenizer import ChatTokenizer
from instep.lm.hf.loading import load_config, stored_tensors
from instep.model_source import ModelSource

_SAMPLED_ROWS = 4096
_SMALL_NORM = 0.05
"""Of the median row's norm."""
_SAME_DIRECTION = 0.99
"""SmolLM2-135M's unused tokens have cosines above 0.998, and the two that its chat model learnt have below 0.98."""


def unlearnt_tokens(source: ModelSource, tokenizer: ChatTokenizer) -> set[int]:
    """The template's added tokens that the model seems never to have been trained on.

    It errs towards too many: a wrong guess costs a row of parameters, while a missed token never ends a reply.
    """
    added = tokenizer.tokenizer.get_added_vocab()
    traits = tokenizer.traits
    template = "".join(tokenizer.template.sources.values())
    spellings = {*traits.frame_tokens, traits.reply_end, traits.call_end}
    config = load_config(source).get_text_config()
    used = {
        token
        for text, token in added.items()
        if text.strip() and (text in spellings or text in template) and token < config.vocab_size
    }
    found = used - {*tokenizer.own_stop_ids, getattr(config, "bos_token_id", None), *_in_learnt_template(tokenizer)}
    if used - found:
        for matrix in stored_tensors(source.whole, lambda shape: len(shape) == 2 and shape[0] == config.vocab_size):
            found |= _never_updated(matrix, sorted(used), added.values())
    return found


def _in_learnt_template(tokenizer: ChatTokenizer) -> set[int]:
    """The added tokens of the model's own template, if it was trained with that template.

    Base models often come with their chat model's template, but are not declared to stop where it ends a turn.
    """
    own = tokenizer.own_template
    spelled = {token for text, token in tokenizer.tokenizer.get_added_vocab().items() if text in own}
    return spelled if "eos_token" in own or spelled & tokenizer.own_stop_ids else set()


def _never_updated(matrix: Tensor, tokens: list[int], special: Collection[int]) -> set[int]:
    """The tokens whose rows are close to zero, or point the same way as another special token's.

    In training, weight decay wears an unseen token's row down, and the softmax pushes all such rows the same way.
    """
    others = torch.tensor([token for token in special if token < len(matrix)])
    rows = matrix[tokens].double()
    sample = matrix[:: max(1, len(matrix) // _SAMPLED_ROWS)].double()
    small = rows.norm(dim=1) < _SMALL_NORM * sample.norm(dim=1).median()
    cosines = F.normalize(rows - sample.mean(0)) @ F.normalize(matrix[others].double() - sample.mean(0)).T
    alike = ((cosines > _SAME_DIRECTION) & (torch.tensor(tokens)[:, None] != others)).any(1)
    return {token for token, is_unseen in zip(tokens, small | alike, strict=True) if is_unseen}
