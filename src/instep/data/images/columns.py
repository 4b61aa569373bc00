"""Which of a row's columns give its images. Data sets often have one picture in several: its bytes, path and URL."""

import re
from collections.abc import Iterator, Mapping
from typing import Any

from instep.data.images.decoding import format_of
from instep.data.schema.accounting import MEDIA_ADVICE, is_absent
from instep.data.schema.aliases import plain_name
from instep.data.schema.cells import as_structure, is_blank
from instep.data.schema.columns import RowSchema
from instep.data.schema.media import IMAGE_FILE, MEDIA_NAME, ORNAMENT_NAME, holds_media
from instep.data.schema.records import BadRowError, quoted

_OTHER_MEDIA = re.compile("audio|video|media|pixel_values|inline_data|file_data")
_ANSWER = re.compile("(output|answer|solution|target|chosen|rejected)_")
_FILE_NAME = re.compile(r"(\w+_)?file_names?|filenames?|file_?paths?")
"""As in the metadata of the Hub's imagefolder. Such a column counts only if it has the name of an image's file."""
_ONE_OF_SEVERAL = re.compile(r"(input|question|query)_.*|(?!.*b(ase)?64$).*\d")


def is_image_name(name: str) -> bool:
    """Whether a key or a content part of this plain name holds an image for the model to see."""
    return bool(MEDIA_NAME.fullmatch(name)) and not _OTHER_MEDIA.search(name) and not _ANSWER.match(name)


def is_file_name(column: Any) -> bool:
    """Whether a column gives an image only where the row has no other. Beside one, it tells what that was called."""
    return bool(_FILE_NAME.fullmatch(name := plain_name(column))) and not is_image_name(name)


def is_the_image(column: Any) -> bool:
    """Whether its name says "the image", as `image` and `image_url` do, and not which of several, as `image_2` does."""
    return is_image_name(name := plain_name(column)) and not _ONE_OF_SEVERAL.fullmatch(name)


def with_images(row: Mapping[Any, Any], schema: RowSchema) -> list[Any]:
    """Of the columns that no field reads, all that hold or name an image."""
    return [column for column in schema.others if _has_image(column, row[column])]


def named(setting: str, schema: RowSchema) -> list[Any]:
    """The columns that --columns image= names, as one or as A+B."""
    columns = {plain_name(column): column for column in schema.others}
    names = [setting] if plain_name(setting) in columns else setting.split("+")
    if missing := [name for name in names if plain_name(name) not in columns]:
        raise BadRowError(f"there is no column {quoted(missing[0])} to take images from")
    return [columns[plain_name(name)] for name in names]


def chosen(row: Mapping[Any, Any], schema: RowSchema, found: list[Any]) -> list[Any]:
    """Which of those that were `found` the model sees. Of several ways to one image, it is the most direct."""
    if "text" in schema.paths:
        for column in found:
            if schema.others[column] or not is_image_name(plain_name(column)) or holds_media(row[column]):
                raise BadRowError(
                    f"has an image in {quoted(column)}, but only a plain text to go with it",
                    f"If that is its caption, pass --columns image={column} completion={schema.name('text')}, and if "
                    f"it is a question, --columns prompt={schema.name('text')}. {MEDIA_ADVICE}",
                )
        return []  # An article is whole without the link to its picture.
    if answers := [column for column in found if _ANSWER.match(plain_name(column))]:
        raise BadRowError(
            f"the image in {quoted(answers[0])} seems to be an answer, which the model can't write",
            f"Name the columns that it is to see, as in --columns image=A or image=A+B. {MEDIA_ADVICE}",
        )
    rivals = {
        column: _distance(column, row[column]) for column in found if is_the_image(column) or is_file_name(column)
    }
    return [column for column in found if column not in rivals or rivals[column] == min(rivals.values())]


def each_image(cell: Any) -> Iterator[Any]:
    """The images in a cell, which may be one, a list, or a list as a table spells it."""
    if isinstance(cell, str) and cell.startswith(("['", '["', "[{", "{'", '{"')):
        cell = as_structure(cell, "a list of images")
    return (
        value for value in (cell if isinstance(cell, list) else [cell]) if not (is_blank(value) or is_absent(value))
    )


def _has_image(column: Any, cell: Any) -> bool:
    """By the column's name, or whatever its name, by its first bytes."""
    if MEDIA_NAME.fullmatch(name := plain_name(column)) and not _OTHER_MEDIA.search(name):
        return _first(cell) is not None
    if is_file_name(column) and isinstance(first := _first(cell), str) and IMAGE_FILE.search(first):
        return True
    value = cell[0] if isinstance(cell, list) and cell else cell
    value = value.get("bytes") if isinstance(value, dict) else value
    is_image = format_of(value) if isinstance(value, bytes) else isinstance(value, str) and value[:11] == "data:image/"
    return bool(is_image) and not ORNAMENT_NAME.search(name)


def _distance(column: Any, cell: Any) -> int:
    """0 for an image that the row holds, and then in turn for a path, a file's name and an address."""
    value = _first(cell)
    if isinstance(value, dict):
        value = value.get("bytes") or value.get("url") or value.get("path") or value
    if not isinstance(value, str) or holds_media(value):
        return 0
    return 3 if value.lower().startswith(("http://", "https://")) else 2 if is_file_name(column) else 1


def _first(cell: Any) -> Any:
    return next(each_image(cell), None)
