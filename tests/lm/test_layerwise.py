"""How often loading a model copies it to the device."""

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from instep.lm.memory.layout import Layout
from instep.lm.model import make_language_model
from tests.tiny import tiny_model


@pytest.mark.parametrize(("strategy", "copies"), [("replicate", 1), ("shard", 4)])
def test_a_model_that_the_device_will_hold_whole_is_copied_there_once(ranks, strategy, copies):
    def load(world):
        model, sent = tiny_model(), []
        weight = model.model.layers[0].mlp.up_proj.weight.detach()

        class Watching(TorchDispatchMode):
            def __torch_dispatch__(self, function, types, args=(), kwargs=None):
                result = function(*args, **(kwargs or {}))
                if isinstance(result, torch.Tensor) and not result.is_cpu and not result.is_meta:
                    on_host = [each for each in args if isinstance(each, torch.Tensor) and each.is_cpu]
                    sent.extend(each for each in on_host if each.data_ptr() == weight.data_ptr())
                return result

        with Watching():
            make_language_model(model, torch.optim.AdamW, world, layout=Layout(strategy))
        return len(sent)

    assert ranks(1, "sim").run(load) == [copies]
