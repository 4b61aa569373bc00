"""The families of models that can be given images: how each writes one among its tokens, and how it is resized."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from instep.errors import InputError

Settings = Mapping[str, Any]
"""What a model's config or its image processor is made from."""

_TILES_AT_A_TIME = 4


@dataclass(frozen=True)
class Layout:
    """How one image stands in a prompt."""

    text: str
    """What takes the place of the family's `slot`."""
    tokens: int
    """How many of that text's tokens the vision tower fills."""
    grid: tuple[int, int] | None = None
    """Their rows and columns, if RoPE's positions follow those (M-RoPE)."""


@dataclass(frozen=True, kw_only=True)
class TowerShape:
    """The numbers of a vision tower that its memory depends on."""

    layers: int
    hidden_size: int
    intermediate_size: int
    widened: int = 2
    """How many tensors of that size an MLP keeps for backward."""
    rotates: bool = False
    """Whether its attention has RoPE."""
    patch_size: int
    frames: int = 1
    """In a patch. A still image is repeated in each."""
    patches_per_token: int
    tile_tokens: int = 0
    """Those of one tile, or 0 if the tower takes an image of any size whole."""
    tiles: int = 1
    """How many it is given at a time."""
    depths: int = 1
    """How many of the language model's layers get features."""

    @property
    def patch_values(self) -> int:
        return 3 * self.frames * self.patch_size**2


def _whole(output: Any) -> list[dict[str, np.ndarray]]:
    return [{name: output[name] for name in ("pixel_values", "image_grid_thw") if name in output}]


@dataclass(frozen=True, kw_only=True)
class Family:
    """What the models with one kind of processor have in common."""

    token: str
    """The token that the vision tower fills."""
    slot: str
    """What the chat template writes for the processor to replace."""
    written: str
    """All that the template writes for an image."""
    layout: Callable[[Any, Any, Settings], Layout]
    """From the image processor, its output and the model's config."""
    tower: Callable[[Settings], TowerShape]
    """From the model's config, with its defaults filled in."""
    options: Settings = field(default_factory=dict)
    """What the model's processor passes to its image processor."""
    calls: Callable[[Any], list[dict[str, np.ndarray]]] = _whole
    """The image processor's output, as the arguments of one or several calls of the vision tower."""
    resized: Callable[[Settings, Settings, int], Settings] | None = None
    """The settings that change, from their own, the model's config and --image-size. None if images have one size."""
    processor_settings: Callable[[Settings, Settings], Settings] = lambda settings, config: {}
    """What the processor around the image processor must be told of those settings."""
    has_grid_positions: bool = False
    attends_both_ways: bool = False
    """Whether each of an image's tokens sees the later ones too."""


def _pixels_per_token(config: Settings) -> int:
    """Along one side of a tile."""
    return int(config["vision_config"].get("patch_size", 32) * config.get("scale_factor", 2))


def _tiles(_: Any, output: Any, config: Settings) -> Layout:
    """Each tile of a large image, row by row, and then the whole of it at the size of one tile."""
    each = (output["pixel_values"].shape[-1] // _pixels_per_token(config)) ** 2
    rows, columns = int(output["rows"][0][0]), int(output["cols"][0][0])
    gap, filled = "<fake_token_around_image>", "<image>" * each
    lines = (
        "".join(f"{gap}<row_{row + 1}_col_{column + 1}>{filled}" for column in range(columns)) for row in range(rows)
    )
    tiles = "\n".join(lines) + "\n\n" if rows else ""
    return Layout(f"{tiles}{gap}<global-img>{filled}{gap}", (rows * columns + 1) * each)


def _by_tiles(output: Any) -> list[dict[str, np.ndarray]]:
    """The tower sees each tile alone, so a few at a time give the same in less memory."""
    tiles = output["pixel_values"]
    starts = range(0, tiles.shape[1], _TILES_AT_A_TIME)
    return [{"pixel_values": tiles[:, start : start + _TILES_AT_A_TIME]} for start in starts]


def _resized_tiles(_: Settings, config: Settings, size: int) -> Settings:
    """Below the size of a tile, the one tile shrinks. The tower spreads its positions over whatever it is given."""
    tile, step = config["vision_config"].get("image_size", 224), _pixels_per_token(config)
    if size < tile and size % step:
        raise InputError(f"--image-size is {size}, but below {tile} this model needs a multiple of {step}.")
    return {"size": {"longest_edge": size}, "max_image_size": {"longest_edge": min(size, tile)}}


def _tokens_of_a_tile(settings: Settings, config: Settings) -> Settings:
    side = (settings.get("max_image_size") or {}).get("longest_edge")
    return {"image_seq_len": (side // _pixels_per_token(config)) ** 2} if side else {}


def _patches(processor: Any, output: Any, _: Settings) -> Layout:
    rows, columns = (int(side) // processor.merge_size for side in output["image_grid_thw"][0][1:])
    return Layout("<|image_pad|>" * (rows * columns), rows * columns, (rows, columns))


def _resized_patches(settings: Settings, _: Settings, size: int) -> Settings:
    """Releases spell the least and the most pixels in two ways, and readers prefer either."""
    most = size**2
    least = min(most, settings.get("min_pixels") or (settings.get("size") or {}).get("shortest_edge") or 56**2)
    return {"min_pixels": least, "max_pixels": most, "size": {"shortest_edge": least, "longest_edge": most}}


def _square(_: Any, __: Any, config: Settings) -> Layout:
    tokens = config.get("mm_tokens_per_image", 256)
    return Layout(f"\n\n<start_of_image>{'<image_soft_token>' * tokens}<end_of_image>\n\n", tokens)


def _siglip(config: Settings) -> TowerShape:
    """Gemma 3's, which has an image as one tile."""
    own, tokens = config["vision_config"], config["mm_tokens_per_image"]
    return TowerShape(
        layers=own["num_hidden_layers"],
        hidden_size=own["hidden_size"],
        intermediate_size=own["intermediate_size"],
        patch_size=own["patch_size"],
        patches_per_token=(own["image_size"] // own["patch_size"]) ** 2 // tokens,
        tile_tokens=tokens,
    )


def _tiled_siglip(config: Settings) -> TowerShape:
    tokens = (config["vision_config"]["image_size"] // _pixels_per_token(config)) ** 2
    return replace(_siglip({**config, "mm_tokens_per_image": tokens}), tiles=_TILES_AT_A_TIME)


def _qwen_tower(config: Settings) -> TowerShape:
    """Qwen2-VL's has other names and a GELU in three steps, and Qwen2.5-VL's a gated MLP."""
    own = config["vision_config"]
    hidden_size = own.get("embed_dim") or own["hidden_size"]
    return TowerShape(
        layers=own["depth"],
        hidden_size=hidden_size,
        intermediate_size=own.get("intermediate_size") or int(hidden_size * own["mlp_ratio"]),
        widened={"quick_gelu": 3, "silu": 4}.get(own["hidden_act"], 2),
        rotates=True,
        patch_size=own["patch_size"],
        frames=own["temporal_patch_size"],
        patches_per_token=own["spatial_merge_size"] ** 2,
        depths=1 + len(own.get("deepstack_visual_indexes") or ()),
    )


_SMOLVLM = Family(
    token="<image>",
    slot="<image>",
    written="<image>",
    layout=_tiles,
    tower=_tiled_siglip,
    options={"return_row_col_info": True},
    calls=_by_tiles,
    resized=_resized_tiles,
    processor_settings=_tokens_of_a_tile,
)
_QWEN = Family(
    token="<|image_pad|>",
    slot="<|image_pad|>",
    written="<|vision_start|><|image_pad|><|vision_end|>",
    layout=_patches,
    tower=_qwen_tower,
    resized=_resized_patches,
    has_grid_positions=True,
)
_GEMMA = Family(
    token="<image_soft_token>",
    slot="<start_of_image>",
    written="<start_of_image>",
    layout=_square,
    tower=_siglip,
    options={"do_pan_and_scan": False},
    attends_both_ways=True,
)

_QWENS = ("qwen2_vl", "qwen2_5_vl", "qwen3_vl", "qwen3_vl_moe", "qwen3_5", "qwen3_5_moe")
FAMILIES = {
    "idefics3": (_SMOLVLM, "Idefics3ImageProcessorPil"),
    "smolvlm": (_SMOLVLM, "SmolVLMImageProcessorPil"),
    "gemma3": (_GEMMA, "Gemma3ImageProcessorPil"),
    **dict.fromkeys(_QWENS, (_QWEN, "Qwen2VLImageProcessorPil")),
}
"""By the config's `model_type`: the family, and transformers' image processor that needs pillow and no torchvision."""
NO_IMAGES = "Images are for SmolVLM, Qwen-VL and Gemma 3, in sft, dpo, kto, grpo, generate, chat and serve."
