"""The images of one row, wherever it has them: in content parts, beside a turn or in a column. Each becomes a mark."""

import base64
import re
from collections.abc import Collection, Iterator, Mapping
from dataclasses import replace
from itertools import count
from typing import Any

from instep.data.images.families import NO_IMAGES
from instep.data.images.image import MARK_CLOSES, MARK_OPENS, Image, has_marks, split_at_marks
from instep.data.images.reader import ImageReader
from instep.data.schema.accounting import MEDIA_ADVICE, Entry, KeyAccount, is_absent
from instep.data.schema.aliases import plain_name
from instep.data.schema.cells import as_structure, is_blank
from instep.data.schema.columns import ColumnMap, RowSchema
from instep.data.schema.media import MEDIA_NAME, ORNAMENT_NAME, holds_media
from instep.data.schema.messages import Message
from instep.data.schema.records import BadRowError, quoted
from instep.errors import InputError
from instep.text import counted

MAX_IMAGES = 200
_NOT_AN_IMAGE = re.compile("audio|video|media|pixel_values|inline_data|file_data|^output_")
_PAYLOADS = ("bytes", "base64", "data", "image", "image_url", "source", "url", "path", "src", "file_uri")
"""Where a part or an object holds its image. The first that it has counts."""
_PLACE = re.compile(f"{MARK_OPENS}([0-9]*){MARK_CLOSES}")
"""What a part leaves that only says where one of the column's images goes, perhaps with that one's index."""
_LLAVA_PLACE = "<image>"
_SIGNATURES = {b"\x89PNG": "png", b"\xff\xd8\xff": "jpeg", b"GIF8": "gif"}


class ImageAccount(KeyAccount):
    """The account of a row whose images are read, where the plain one refuses them."""

    def __init__(self, columns: ColumnMap, reader: ImageReader) -> None:
        super().__init__(columns.ignored)
        self._reader, self._named_column = reader, columns.image
        self._in_columns: list[Image] = []
        self._is_placed = False
        self._count = count(1)

    def take_columns(self, row: dict[Any, Any], schema: RowSchema) -> RowSchema:
        if self._named_column:
            taken = [name for name in schema.others if plain_name(name) == plain_name(self._named_column)]
            if not taken:
                raise BadRowError(f"there is no column {quoted(self._named_column)} to take images from")
        else:
            taken = [name for name in schema.others if "text" not in schema.paths and _holds_images(name, row[name])]
        self._in_columns = [self._read(value, quoted(name)) for name in taken for value in _each(row[name])]
        return replace(schema, others={k: v for k, v in schema.others.items() if k not in taken}) if taken else schema

    def take_image(self, part: Entry, kind: str) -> str:
        body = part.peek(kind)
        if isinstance(body, dict) and kind in ("inline_data", "file_data"):  # Gemini's parts for any media
            if not any(plain_name(key) == "mime_type" and str(body[key]).startswith("image/") for key in body):
                return ""
        elif not _is_image_name(kind):
            return ""
        if (value := _payload(part, kind)) is not None:
            return self._read(value, part.what).mark
        index = part.take("index") if isinstance(part.peek("index"), int) and part.peek("index") >= 0 else ""
        return f"{MARK_OPENS}{index}{MARK_CLOSES}"

    def take_images(self, turn: Entry) -> str:
        given = turn.take_each([name for name in turn.left if _is_image_name(name)])
        return "".join(self._read(value, turn.what).mark for _, values in given for value in _each(values))

    def with_images(self, messages: list[Message]) -> list[Message]:
        self._is_placed = True
        messages = self._placed(messages)
        for message in (message for message in messages if has_marks(message["content"])):
            if message["role"] == "assistant":
                raise BadRowError("a reply holds an image, which the model can't write")
            if any(isinstance(piece, int) and piece not in self.images for piece in split_at_marks(message["content"])):
                raise BadRowError("a turn holds the non-characters U+FDD4 and U+FDD5, which mark an image")
        return messages

    def close(self) -> None:
        if self._in_columns and not self._is_placed:
            raise BadRowError("the row has an image, but no conversation or prompt that it could be a part of")
        super().close()

    def _read(self, value: Any, what: str) -> Image:
        if next(self._count) > MAX_IMAGES:
            raise BadRowError(f"the row has more than the limit of {MAX_IMAGES} images")
        if isinstance(value, dict):
            value = _payload(self.open(value, "an image", what))
        image = self._reader.read(value, what, self.notes)
        return self.images.setdefault(image.id, image)

    def _placed(self, messages: list[Message]) -> list[Message]:
        """The columns' images go where parts or "<image>" say, or else at the start of the user's first turn."""
        images, texts = self._in_columns, [message["content"] for message in messages]
        if not any(MARK_OPENS in text and _PLACE.search(text) for text in texts):
            asked = [at for at, message in enumerate(messages) if message["role"] != "assistant"]
            if not images or not asked:
                self._is_placed = not images
                return messages
            if not any(_LLAVA_PLACE in texts[at] for at in asked):
                first = next((at for at in asked if messages[at]["role"] == "user"), asked[0])
                texts[first] = _LLAVA_PLACE * len(images) + texts[first]
            for at in asked:
                texts[at] = texts[at].replace(_LLAVA_PLACE, MARK_OPENS + MARK_CLOSES)
        given = [index for text in texts for index in _PLACE.findall(text)]
        indices = [int(index) if index else in_turn for index, in_turn in zip(given, count(), strict=False)]
        if set(indices) != set(range(len(images))):
            raise BadRowError(
                f"the conversation has a place for {counted(len(set(indices)), 'image')}, but the row gives "
                f"{len(images)}" + (f", and none is number {max(indices)}" if len(set(indices)) == len(images) else "")
            )
        marks = (images[index].mark for index in indices)
        filled = [_PLACE.sub(lambda _: next(marks), text) for text in texts]
        return [message | {"content": text} for message, text in zip(messages, filled, strict=True)]


def open_account(columns: ColumnMap, reader: ImageReader | None) -> KeyAccount:
    """A new row's account. Its images are read if there is a reader, unless --columns leaves all media unread."""
    if columns.image and not reader:
        raise InputError(f"--columns image={columns.image} names images, but none are read here. {NO_IMAGES}")
    return ImageAccount(columns, reader) if reader and "media" not in columns.ignored else KeyAccount(columns.ignored)


def with_reason(refusal: str) -> str:
    """The refusal of a row by a model that reads no images, with that reason if the row holds media."""
    return refusal.replace(MEDIA_ADVICE, f"{NO_IMAGES} {MEDIA_ADVICE}")


def with_parts(message: Message, images: Mapping[int, Image] | None = None) -> Message:
    """A turn with content parts in place of its marks. With `images` they hold those, so that it can be read again."""
    if not has_marks(message["content"]):
        return message

    def part(piece: str | int) -> dict[str, str]:
        if isinstance(piece, str):
            return {"type": "text", "text": piece}
        return {"type": "image"} | ({"image": _reference(images[piece])} if images else {})

    return message | {"content": list(map(part, split_at_marks(message["content"])))}


def with_data_urls(value: Any) -> Any:
    """A row or a cell in which images' bytes have become text, so that JSON can hold them."""
    if isinstance(value, dict):
        return {key: with_data_urls(item) for key, item in value.items()}
    if isinstance(value, list):
        return list(map(with_data_urls, value))
    return _data_url(value) if isinstance(value, bytes) and holds_media(value) else value


def _reference(image: Image) -> str:
    return image.path or _data_url(image.read())


def _data_url(content: bytes) -> str:
    kind = next((kind for start, kind in _SIGNATURES.items() if content.startswith(start)), "unknown")
    return f"data:image/{kind};base64,{base64.b64encode(content).decode()}"


def _is_image_name(name: str) -> bool:
    return bool(MEDIA_NAME.fullmatch(name)) and not _NOT_AN_IMAGE.search(name)


def _holds_images(column: Any, value: Any) -> bool:
    """By the column's name, or whatever its name, by its first bytes."""
    if _is_image_name(name := plain_name(column)):
        return True
    value = value[0] if isinstance(value, list) and value else value
    value = value.get("bytes") if isinstance(value, dict) else value
    starts: Collection[Any] = _SIGNATURES if isinstance(value, bytes) else ["data:image/"]
    return isinstance(value, bytes | str) and value.startswith(tuple(starts)) and not ORNAMENT_NAME.search(name)


def _each(cell: Any) -> Iterator[Any]:
    """The images in a cell, which may be one, a list, or a list as a table spells it."""
    if isinstance(cell, str) and cell.startswith(("['", '["', "[{", "{'", '{"')):
        cell = as_structure(cell, "a list of images")
    return (
        value for value in (cell if isinstance(cell, list) else [cell]) if not (is_blank(value) or is_absent(value))
    )


def _payload(entry: Entry, *first: str) -> Any:
    """The path, URL or bytes in a part or an object, however deep its vendor nests them."""
    entry.take_each(("type", "mime_type", "media_type", "format", "width", "height"))  # the file itself says these
    if entry.peek("detail") in ("auto", "high"):
        entry.take("detail")
    value = entry.take(*first, *_PAYLOADS)
    if isinstance(value, bytes):
        entry.take("path")  # `datasets` keeps the name that the file once had
    return _payload(entry.open(value, "an image")) if isinstance(value, dict) else value
