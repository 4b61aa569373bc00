"""The decoding of an image's file into what a viewer would show: upright, in RGB, and on white where it is clear."""

import io
import re
import warnings
from contextlib import suppress
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from instep.errors import InputError

if TYPE_CHECKING:
    from PIL.Image import Image as Picture

MAX_PIXELS = 80_000_000
_FORMATS = ("PNG", "JPEG", "WEBP", "GIF", "BMP", "TIFF", "AVIF", "PPM")
"""Not all that pillow knows: for some, such as EPS, it runs another program."""
_SIGNATURE = re.compile(
    rb"(?P<png>\x89PNG)|(?P<jpeg>\xff\xd8\xff)|(?P<gif>GIF8)|(?P<webp>RIFF.{4}WEBP)|(?P<tiff>II\*\0|MM\0\*)"
    rb"|(?P<avif>.{4}ftypavi)|(?P<bmp>BM.{4}\0{4})",
    re.DOTALL,
)
_ORIENTATION, _ON_ITS_SIDE = 0x0112, (5, 6, 7, 8)
_TURNS = {2: "FLIP_LEFT_RIGHT", 3: "ROTATE_180", 4: "FLIP_TOP_BOTTOM", 5: "TRANSPOSE", 6: "ROTATE_270"}
_TURNS |= {7: "TRANSVERSE", 8: "ROTATE_90"}
"""What sets an image upright, by EXIF's orientation."""


class BadImageError(Exception):
    """The message completes "the image ..."."""


class Checked(NamedTuple):
    size: tuple[int, int]
    has_more_frames: bool


def require_pillow() -> Any:
    """The module `PIL.Image`."""
    try:
        from PIL import Image
    except ImportError:
        raise InputError("Reading images needs pillow: pip install 'instep[images]'") from None
    return Image


def format_of(content: bytes) -> str | None:
    """The kind of image that bytes begin as, if any, as a data URL names it."""
    return found.lastgroup if (found := _SIGNATURE.match(content)) else None


def check(content: bytes) -> Checked:
    """Decode a file to its end, so that damage shows before training does, and measure it."""
    pillow = require_pillow()
    try:
        picture = _open(content)
        width, height = picture.size
        if width * height > MAX_PIXELS:
            raise pillow.DecompressionBombError
        has_more_frames = picture.format != "MPO" and getattr(picture, "is_animated", False)
        if picture.format == "TIFF":  # pillow turns these itself
            return Checked(as_shown(picture).size, has_more_frames)
        picture.draft(None, (1, 1))  # a JPEG is then decoded at an eighth of its size
        is_turned = _orientation(picture) in _ON_ITS_SIDE
        return Checked((height, width) if is_turned else (width, height), has_more_frames)
    except pillow.UnidentifiedImageError:
        raise BadImageError(f"is none of {', '.join(_FORMATS)}") from None
    except pillow.DecompressionBombError:
        raise BadImageError(f"has more than the limit of {MAX_PIXELS:,} pixels") from None
    except MemoryError:
        raise
    except Exception as error:  # each of pillow's decoders fails in its own way
        raise BadImageError(f"is damaged ({error})") from None


def decode(content: bytes) -> "Picture":
    """A file that has passed `check`, as it is shown."""
    return as_shown(_open(content))


def as_shown(picture: "Picture") -> "Picture":
    """A copy in RGB, with no metadata by which it could be turned again."""
    from PIL import Image

    # Not `exif_transpose`, which writes all of EXIF again, and fails on a tag that a camera gave the wrong type.
    if turn := _TURNS.get(_orientation(picture)):
        picture = picture.transpose(Image.Transpose[turn])
    if picture.mode[0] in "IF":
        picture = _in_8_bits(picture)
    elif picture.mode == "CMYK":
        picture = _by_its_profile(picture)
    if picture.has_transparency_data:
        picture = Image.alpha_composite(Image.new("RGBA", picture.size, "white"), picture.convert("RGBA"))
    picture = picture.convert("RGB")
    picture.info = {}
    return picture


def _orientation(picture: "Picture") -> int:
    """Load the pixels, and say how they lie. As in a viewer, EXIF that can't be read says nothing."""
    picture.load()
    with suppress(Exception):
        return int(picture.getexif().get(_ORIENTATION, 1))
    return 1


def _open(content: bytes) -> "Picture":
    pillow = require_pillow()
    pillow.init()
    with warnings.catch_warnings(action="ignore", category=pillow.DecompressionBombWarning):
        return pillow.open(io.BytesIO(content), formats=[name for name in _FORMATS if name in pillow.OPEN])


def _in_8_bits(picture: "Picture") -> "Picture":
    """Grey of 16 or 32 bits, which pillow's own conversion would clip to white. Floats are taken to end at 1 or 255."""
    values = np.nan_to_num(np.asarray(picture, np.float32))
    ends = {"F": (1, 255, 65535), "I": (255, 65535)}.get(picture.mode, (65535,))
    white = next((end for end in ends if values.max() <= end), values.max())
    if isinstance(clear := picture.info.get("transparency"), int):
        values = np.where(values == clear, white, values)
    return require_pillow().fromarray((values.clip(0) * (255 / white)).round().astype(np.uint8))


def _by_its_profile(picture: "Picture") -> "Picture":
    """Inks mean little without the press's profile, if the file has one."""
    with suppress(Exception):  # pillow may lack the library, and a profile may be damaged
        from PIL import ImageCms

        own, usual = io.BytesIO(picture.info["icc_profile"]), ImageCms.createProfile("sRGB")
        return ImageCms.profileToProfile(picture, own, usual, outputMode="RGB") or picture
    return picture
