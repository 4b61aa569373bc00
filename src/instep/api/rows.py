"""Rows and data sets in memory, as files in the cache. They are named by their contents, so that a call resumes."""

import base64
import filecmp
import hashlib
import io
import json
from collections.abc import Iterable, Iterator, Mapping, Sized
from datetime import date, time, timedelta
from decimal import Decimal
from itertools import chain, islice
from os import PathLike
from pathlib import Path
from typing import Any
from uuid import UUID

import numpy as np
from torch.utils.data import Dataset

from instep import files
from instep.api.signatures import ROW_SETTINGS
from instep.data.cache import cache_folder
from instep.data.images.decoding import as_shown
from instep.data.schema.messages import is_message
from instep.errors import InputError


def with_rows_in_files(settings: Mapping[str, Any]) -> dict[str, Any]:
    paths = {name: _as_paths(settings[name], name) for name in ROW_SETTINGS if settings.get(name) is not None}
    return {**settings, **paths}


def _as_paths(data: Any, setting: str) -> Any:
    """A path, rows, or a list of either, as paths."""
    if _is_path(data):
        return data
    rest = iter(rows_of(data, setting))
    first = list(islice(rest, 1))
    if first and not _is_data_set(first[0]):
        return _write(chain(first, rest), setting)
    return [
        part if _is_path(part) else _write(rows_of(part, f"{setting}[{number}]"), setting, f"{setting}_{number}")
        for number, part in enumerate(chain(first, rest))
    ]


def _is_path(value: Any) -> bool:
    return isinstance(value, str | PathLike)


def _is_data_set(value: Any) -> bool:
    """Whether an item of `data` is a data set and not a row. A row may be a list too, of its turns or its cells."""
    if not isinstance(value, list | tuple | np.ndarray):
        has_rows = isinstance(value, Iterable | Dataset) or hasattr(value, "to_pylist")
        return _is_path(value) or (has_rows and not isinstance(value, Mapping))
    first = next(iter(value), None)
    if isinstance(first, list):
        return any(map(is_message, first[:1]))
    return isinstance(first, Mapping) and not is_message(dict(first))


def rows_of(data: Any, name: str) -> Iterable[Any]:
    if hasattr(data, "to_records"):  # The iterators of pandas', Polars' and Arrow's tables go over columns.
        return data.to_dict("records")
    if hasattr(data, "to_dicts"):
        return data.to_dicts()
    if hasattr(data, "to_pylist"):
        return data.to_pylist()
    if columns := _decoded_columns(data):
        return _with_stored_images(data, columns)
    if isinstance(data, Dataset) and not isinstance(data, Iterable) and isinstance(data, Sized):
        return map(data.__getitem__, range(len(data)))
    if isinstance(data, Mapping) or not isinstance(data, Iterable):
        raise InputError(f"{name} takes paths or rows, but is a {type(data).__name__}. Of several splits, pass one.")
    return data


def _decoded_columns(data: Any) -> list[str]:
    """The columns of images in a `datasets.Dataset` that has no transform or format of the user's."""
    if not hasattr(data, "cache_files") or not hasattr(data, "features") or data.format["type"] is not None:
        return []
    features = data.features.to_dict()
    return [name for name in data.format["columns"] if '"_type": "Image"' in json.dumps(features[name])]


def _with_stored_images(data: Any, columns: list[str]) -> Iterator[dict[str, Any]]:
    """Its rows with each image's own file or path. Decoded and saved again, a photo would be ten times the size."""
    others = data.with_format(None, [name for name in data.format["columns"] if name not in columns])
    stored = data.with_format("arrow", columns)
    return (others[row] | stored[row].to_pylist()[0] for row in range(len(data)))


def _write(rows: Iterable[Any], setting: str, name: str | None = None) -> Path:
    """The rows' file. One of several gets a `name`, which its held-out loss is logged under."""
    folder, digest = cache_folder() / "rows", hashlib.sha256()
    folder.mkdir(parents=True, exist_ok=True)
    partial = files.aside(folder / setting)
    try:
        with partial.open("wb") as file:
            for number, row in enumerate(rows):
                line = _as_json(row, f"Row {number} of {name or setting}").encode() + b"\n"
                digest.update(line)
                file.write(line)
        key = digest.hexdigest()[:16]
        path = folder / key / f"{name}.jsonl" if name else folder / f"{key}.jsonl"
        if not path.is_file() or not filecmp.cmp(partial, path, shallow=False):  # another rank may be reading it
            path.parent.mkdir(exist_ok=True)
            partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)
    return path


def _as_json(row: Any, where: str) -> str:
    try:
        return json.dumps(row, default=_plain)
    except (TypeError, ValueError) as error:
        raise InputError(f"{where} must hold what JSON can: {error}.") from error


def _plain(value: Any) -> Any:
    """For `json.dumps`: an array or a tensor as a list, a tokenizer's output as a dict, and an image as a data URL."""
    if hasattr(value, "tolist"):
        return value.tolist()
    if isinstance(value, Mapping):
        return dict(value)
    if isinstance(value, Path | date | time | timedelta | Decimal | UUID):
        return None if value != value else str(value)  # pandas' NaT is a date too
    if hasattr(value, "getexif"):  # pillow's, which is what `datasets` gives
        as_shown(value).save(file := io.BytesIO(), "PNG", compress_level=1)
        value = file.getvalue()
    if isinstance(value, bytes):
        return f"data:image/unknown;base64,{base64.b64encode(value).decode()}"
    raise TypeError(f"one holds a {type(value).__name__}")
