"""The images of one row, wherever it has them: in content parts, beside a turn or in a column. Each becomes a mark."""

import base64
import re
from collections.abc import Mapping
from dataclasses import replace
from itertools import count
from typing import Any

from instep.data.images import columns as image_columns
from instep.data.images.columns import each_image, is_file_name, is_image_name, is_the_image
from instep.data.images.decoding import format_of
from instep.data.images.families import NO_IMAGES
from instep.data.images.image import MARK_CLOSES, MARK_OPENS, Image, has_marks, split_at_marks
from instep.data.images.reader import ImageReader
from instep.data.schema.accounting import MEDIA_ADVICE, Entry, KeyAccount
from instep.data.schema.aliases import plain_name
from instep.data.schema.columns import ColumnMap, RowSchema
from instep.data.schema.media import holds_media
from instep.data.schema.messages import Message
from instep.data.schema.records import BadRowError, listed, quoted
from instep.errors import InputError
from instep.text import counted

MAX_IMAGES = 200
_PAYLOADS = ("bytes", "base64", "data", "image", "image_url", "source", "url", "path", "src", "file_uri")
"""Where a part or an object holds its image. The first that it has counts."""
_PLACE = re.compile(f"{MARK_OPENS}([0-9]*){MARK_CLOSES}")
"""What a part leaves that only says where one of the column's images goes, perhaps with that one's index."""
_LLAVA_PLACE = "<image>"


class ImageAccount(KeyAccount):
    """The account of a row whose images are read, where the plain one refuses them."""

    def __init__(self, columns: ColumnMap, reader: ImageReader) -> None:
        super().__init__(columns.ignored)
        self._reader, self._named_column = reader, columns.image
        self._cells: dict[Any, Any] = {}
        """Those with images, by column. They are read after the turns, which may hold the same."""
        self._in_columns: list[Image] | None = None
        self._is_placed = False
        self._count = count(1)

    def take_columns(self, row: dict[Any, Any], schema: RowSchema) -> RowSchema:
        found = image_columns.with_images(row, schema)
        if self._named_column:
            taken = image_columns.named(self._named_column, schema)
        else:
            taken = image_columns.chosen(row, schema, found)
        self._cells = {column: row[column] for column in taken}
        for column in (column for column in found if column not in taken):
            self.name(column, "")
        # Also the columns of images that are empty in this row.
        settled = {*found, *taken, *(column for column in schema.others if is_image_name(plain_name(column)))}
        return (
            replace(schema, others={k: v for k, v in schema.others.items() if k not in settled}) if settled else schema
        )

    def take_image(self, part: Entry, kind: str) -> str:
        body = part.peek(kind)
        if isinstance(body, dict) and kind in ("inline_data", "file_data"):  # Gemini's parts for any media
            if not any(plain_name(key) == "mime_type" and str(body[key]).startswith("image/") for key in body):
                return ""
        elif not is_image_name(kind):
            return ""
        if (value := _payload(part, kind)) is not None:
            return self._read(value, part.what).mark
        index = part.take("index") if isinstance(part.peek("index"), int) and part.peek("index") >= 0 else ""
        return f"{MARK_OPENS}{index}{MARK_CLOSES}"

    def take_images(self, turn: Entry) -> str:
        given = turn.take_each([name for name in turn.left if is_image_name(name)])
        return "".join(self._read(value, turn.what).mark for _, values in given for value in each_image(values))

    def with_images(self, messages: list[Message]) -> list[Message]:
        if self._in_columns is None:
            self._in_columns = self._read_columns()
        self._is_placed = True
        messages = self._placed(messages, self._in_columns)
        for message in (message for message in messages if has_marks(message["content"])):
            if message["role"] == "assistant":
                raise BadRowError("a reply holds an image, which the model can't write")
            if any(isinstance(piece, int) and piece not in self.images for piece in split_at_marks(message["content"])):
                raise BadRowError("a turn holds the non-characters U+FDD4 and U+FDD5, which mark an image")
        return messages

    def close(self) -> None:
        if not self._is_placed and any(any(each_image(cell)) for cell in self._cells.values()):
            raise BadRowError("the row has an image, but no conversation or prompt that it could be a part of")
        super().close()

    def _read_columns(self) -> list[Image]:
        cells, is_told = self._cells, bool(self._named_column)
        if not is_told and (self.images or not all(map(is_file_name, cells))):
            for column in filter(is_file_name, cells):
                self.name(column, "")
            cells = {column: cell for column, cell in cells.items() if not is_file_name(column)}
        read: dict[Any, list[Image]] = {}
        for column, cell in cells.items():
            own = [self._read(value, quoted(column)) for value in each_image(cell)]
            if is_told or not is_the_image(column) or own not in read.values():
                read[column] = own
        if not is_told and len(read) > 1 and not all(plain_name(column)[-1:].isdecimal() for column in read):
            self.notes.add(f"Showed the images of {listed(read)} in {{rows}}; --columns image=COLUMN takes only one")
        return [image for own in read.values() for image in own]

    def _read(self, value: Any, what: str) -> Image:
        if next(self._count) > MAX_IMAGES:
            raise BadRowError(f"the row has more than the limit of {MAX_IMAGES} images")
        if isinstance(value, dict):
            value = _payload(self.open(value, "an image", what))
        image = self._reader.read(value, what, self.notes)
        return self.images.setdefault(image.id, image)

    def _placed(self, messages: list[Message], images: list[Image]) -> list[Message]:
        """The columns' images go where parts or "<image>" say, or else at the start of the user's first turn."""
        texts = [message["content"] for message in messages]
        if not any(MARK_OPENS in text and _PLACE.search(text) for text in texts):
            asked = [at for at, message in enumerate(messages) if message["role"] != "assistant"]
            has_tags = any(_LLAVA_PLACE in texts[at] for at in asked)
            if has_tags and not self.images:
                self.notes.add("Found <image> but no image in {rows}; --columns image=COLUMN says where they are")
            if not has_tags:  # A column may repeat what the turns hold.
                images = [image for image in images if not any(image.mark in text for text in texts)]
            if not images or not asked:
                self._is_placed = not images
                return messages
            if not has_tags:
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
    return _data_url(value) if isinstance(value, bytes) and format_of(value) else value


def _reference(image: Image) -> str:
    return image.path or _data_url(image.read())


def _data_url(content: bytes) -> str:
    return f"data:image/{format_of(content) or 'unknown'};base64,{base64.b64encode(content).decode()}"


def _payload(entry: Entry, *first: str) -> Any:
    """The path, URL or bytes in a part or an object, however deep its vendor nests them."""
    entry.take_each(("type", "mime_type", "media_type", "format", "width", "height"))  # the file itself says these
    if entry.peek("detail") in ("auto", "high"):
        entry.take("detail")
    value = entry.take(*first, *_PAYLOADS)
    if isinstance(value, bytes) or holds_media(value):
        entry.take("path")  # `datasets` keeps the name that the file once had
    return _payload(entry.open(value, "an image")) if isinstance(value, dict) else value
