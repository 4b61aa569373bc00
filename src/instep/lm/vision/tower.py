"""The vision tower: from images' ids to the features that stand for their tokens."""

from collections import OrderedDict
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import numpy as np
import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint
from transformers import PreTrainedModel

from instep.data.images.processor import ImageProcessor
from instep.distributed.world import World
from instep.lm.hf.loading import other_towers

_KEPT_BYTES = 256 << 20
_MOST_THREADS = 8


class Tower:
    """Runs a model's own vision tower and projector.

    It sees one image at a time, so an image's features don't depend on its micro-batch, to the last bit, and nor does
    the tower's memory. Those of a frozen tower can then be kept for later epochs, turns and passes.
    """

    def __init__(self, model: PreTrainedModel, world: World, images: ImageProcessor) -> None:
        self._images = images
        self._send = partial(world.accelerator.send, device=world.device)
        self._trains = any(parameter.requires_grad for parameter in other_towers(model))
        self._kept: OrderedDict[int, Tensor] = OrderedDict()
        """On the host, the latest used last."""
        self._kept_bytes = 0

    def features(self, model: PreTrainedModel, image_ids: Sequence[int]) -> Tensor:
        """(all their tokens, depths, hidden size). Depth 0 is the embedding, and depth n is added after block n."""
        found = {image_id: self._recall(image_id) for image_id in image_ids if image_id in self._kept}
        missing = [image_id for image_id in image_ids if image_id not in found]
        with ThreadPoolExecutor(min(torch.get_num_threads(), _MOST_THREADS)) as decoding:
            for image_id, calls in zip(missing, decoding.map(self._images.inputs, missing), strict=True):
                found[image_id] = torch.cat([self._run(model, arguments) for arguments in calls])
                if not self._trains:
                    self._keep(image_id, found[image_id])
        return torch.cat([found[image_id] for image_id in image_ids])

    def forget(self) -> None:
        """Drop the features that were kept. Whoever replaces the frozen weights must call it."""
        self._kept.clear()
        self._kept_bytes = 0

    def _run(self, model: PreTrainedModel, arguments: dict[str, np.ndarray]) -> Tensor:
        inputs = {name: self._send(torch.from_numpy(np.ascontiguousarray(each))) for name, each in arguments.items()}
        if not (self._trains and torch.is_grad_enabled()):
            with torch.no_grad():
                return _features(model, inputs)
        # An image has many times more patches than tokens, so their activations would dwarf a micro-batch's own.
        return checkpoint(_features, model, inputs, use_reentrant=False, preserve_rng_state=False)

    def _recall(self, image_id: int) -> Tensor:
        self._kept.move_to_end(image_id)
        return self._send(self._kept[image_id])

    def _keep(self, image_id: int, features: Tensor) -> None:
        self._kept[image_id] = features.cpu()
        self._kept_bytes += features.nbytes
        while self._kept_bytes > _KEPT_BYTES:
            self._kept_bytes -= self._kept.popitem(last=False)[1].nbytes


def _features(model: PreTrainedModel, inputs: dict[str, Tensor]) -> Tensor:
    output = model.base_model.get_image_features(**inputs)
    depths = [output.pooler_output, *(getattr(output, "deepstack_features", None) or ())]
    # Families give a tensor with or without a batch dimension, or a list that has one for each image.
    return torch.stack([(each if isinstance(each, Tensor) else each[0]).flatten(0, -2) for each in depths], 1)
