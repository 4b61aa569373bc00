"""`ImageProcessor`: a model's own preparation of images, and the way from an id back to its image."""

import json
from array import array
from collections.abc import Callable, Iterable, MutableMapping, Sequence
from functools import cached_property, lru_cache
from pathlib import Path
from typing import Any
from weakref import WeakValueDictionary

import numpy as np

from instep.data.images.decoding import BadImageError, decode, require_pillow
from instep.data.images.families import FAMILIES, Layout, Settings
from instep.data.images.image import MARK, Image
from instep.errors import InputError

_PROCESSOR_FILE, _IMAGE_PROCESSOR_FILE = "processor_config.json", "preprocessor_config.json"
_REMEMBERED_LAYOUTS = 1024


class ImageProcessor:
    """Lays images out among a model's tokens, and makes the inputs of its vision tower. Making one loads nothing."""

    def __init__(
        self, name: str, config: Settings, read: Callable[[str], Settings], tokenizer: Any, size: int | None
    ) -> None:
        """`config` is that of the model `name`, `read` gives one of its JSON files, and `size` is --image-size."""
        self._name, self._config = name, config
        self.family, self._class_name = FAMILIES[config["model_type"]]
        self._outer = read(_PROCESSOR_FILE)
        own = self._outer.get("image_processor") or read(_IMAGE_PROCESSOR_FILE)
        self.settings = {**own, **self.family.resized(own, config, size)} if size and self.family.resized else own
        self.token_id: int = tokenizer.convert_tokens_to_ids(self.family.token)
        self._is_complete = bool(own) and self.family.token in tokenizer.get_added_vocab()
        self._in_use: WeakValueDictionary[int, Image] = WeakValueDictionary()
        self._stores: list[Callable[[int], Image | None]] = []
        self.layout = lru_cache(_REMEMBERED_LAYOUTS)(self._layout)
        """The layout of an image of this width and height. It raises `BadImageError` if the processor refuses those."""
        self.layout_of = lru_cache(_REMEMBERED_LAYOUTS)(lambda image_id: self.layout(self._image(image_id).size))
        """Likewise, of the image with this id."""

    @property
    def fingerprint(self) -> list[Any]:
        """All that layouts depend on."""
        return [self._is_complete and self.settings, self._config]

    def learn(self, images: MutableMapping[int, Image]) -> None:
        """Know a conversation's images for as long as it, or another with the same, is in use."""
        for image_id, image in images.items():
            images[image_id] = self._in_use.setdefault(image_id, image)

    def learn_store(self, find: Callable[[int], Image | None]) -> None:
        self._stores.append(find)

    def find(self, image_id: int) -> Image | None:
        stored = (find(image_id) for find in self._stores)
        return self._in_use.get(image_id) or next(filter(None, stored), None)

    def expanded(self, text: str, image_ids: Sequence[int]) -> str:
        """A rendered conversation with each slot replaced by its image's tokens, of which the first gets the mark."""
        first, *others = text.split(self.family.slot)
        if len(others) != len(image_ids):
            raise ValueError(f"it has a place for {len(others)} of the conversation's {len(image_ids)} images")
        token, images = self.family.token, map(self._image, image_ids)
        spelled = (self.layout(image.size).text.replace(token, image.mark + token, 1) for image in images)
        return first + "".join(own + after for own, after in zip(spelled, others, strict=True))

    def with_ids(self, ids: Iterable[int], text: str, tokens_before: Callable[[int], int]) -> "array[int]":
        """The tokens of an `expanded` text, with each image's id in place of the family's token."""
        wide = np.array(ids, np.int64)
        fillable = np.flatnonzero(wide == self.token_id)
        for mark in MARK.finditer(text):
            if text.startswith(self.family.token, mark.end()) and (image := self.find(int(mark[1]))):
                first = np.searchsorted(fillable, tokens_before(mark.start()))
                wide[fillable[first : first + self.layout(image.size).tokens]] = image.id
        return array("q", wide.tobytes())

    def inputs(self, image_id: int) -> list[dict[str, np.ndarray]]:
        """The arguments of each call of the model's `get_image_features` that an image takes."""
        output = self._processor([decode(self._image(image_id).read())], return_tensors="np", **self.family.options)
        return self.family.calls(output)

    def save(self, folder: Path) -> None:
        """Write the settings as transformers reads them, so that an export sees images as its training did."""
        if not self._is_complete:
            return
        outer = {**self._outer, **self.family.processor_settings(self.settings, self._config)}
        if "image_processor" in outer:
            outer["image_processor"] = self.settings
        for name, settings in ((_IMAGE_PROCESSOR_FILE, self.settings), (_PROCESSOR_FILE, outer)):
            if settings:
                (folder / name).write_text(json.dumps(settings, indent=2, sort_keys=True) + "\n")

    def _image(self, image_id: int) -> Image:
        if image := self.find(image_id):
            return image
        raise LookupError("a turn refers to an image that it does not come with")

    def _layout(self, size: tuple[int, int]) -> Layout:
        """It depends on the size alone, so the processor gets a blank image and spares itself all arithmetic."""
        pillow, processor = require_pillow(), self._processor
        quickly = {"do_rescale": False, "do_normalize": False, "resample": pillow.Resampling.NEAREST}
        try:
            output = processor([pillow.new("RGB", size)], return_tensors="np", **quickly, **self.family.options)
        except (ValueError, ZeroDivisionError) as error:
            raise BadImageError(f"is {size[0]} by {size[1]} pixels, which the model can't take ({error})") from None
        return self.family.layout(processor, output, self._config)

    @cached_property
    def _processor(self) -> Any:
        import transformers

        if not self._is_complete:
            raise InputError(
                f"{self._name} can't be given images: it needs its {_IMAGE_PROCESSOR_FILE}, and a tokenizer with "
                f"{self.family.token}. Copy them from the model that it was made from."
            )
        require_pillow()
        return getattr(transformers, self._class_name).from_dict(dict(self.settings))


def open_image_processor(
    name: str, config: Settings, read: Callable[[str], Settings], tokenizer: Any, size: int | None
) -> ImageProcessor | None:
    """The processor of a model that can be given images, or None for any other."""
    family, _ = FAMILIES.get(config.get("model_type", ""), (None, None))
    sees = family is not None and "vision_config" in config
    if size and not (sees and family and family.resized):
        why = "takes every image at one size" if sees else "is no model that instep can give images to"
        raise InputError(f"--image-size has no effect: {name} {why}. Leave it out.")
    return ImageProcessor(name, config, read, tokenizer, size) if sees else None
