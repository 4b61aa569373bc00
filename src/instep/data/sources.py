"""Sources, which --data values name: a file, a folder, a glob or a data set on the Hub."""

import glob
import hashlib
import json
import os
import re
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path

from instep.data.readers.files import format_hint
from instep.data.schema.media import IMAGE_FILE
from instep.data.schema.records import listed
from instep.errors import InputError
from instep.text import counted, printable, suggestion

_HUB_PREFIX = re.compile(r"hf://datasets/|hf:(?://)?")
_HUB_NAME = re.compile(r"(?P<name>[\w-][\w.-]*/[\w.-]+)(?:/(?P<subset>[\w.-]+))?(?::(?P<split>[\w.-]+))?")
_NOT_DATA = re.compile(r"(readme|licen[cs]e|dataset_infos?|dataset_dict|state)(\.\w+)?|(\.|~\$|__MACOSX).*", re.I)
_EVALUATION_SPLIT = re.compile(r"(?<![a-z])(test|valid|validation|val|dev|eval)(?![a-z])", re.I)
_TRAINING_SPLIT = re.compile(r"(?<![a-z])train(ing)?(?![a-z])", re.I)
_BLANK = "the stand-in for --data"


@dataclass(frozen=True)
class Source:
    """The files that one --data value names, with a digest of their contents."""

    name: str
    """The value as the user gave it."""
    files: list[Path]
    file_names: list[str]
    digest: str
    stamps: list[tuple[int, int]]
    """Each file's size and time of change."""
    notices: list[str]

    def check_unchanged(self) -> None:
        """Refuse files that changed since they were hashed. A store must hold the contents of its key."""
        if not all(map(Path.exists, self.files)) or [_stamp(file) for file in self.files] != self.stamps:
            raise InputError(f"{self.name} changed while it was being read. Run again once it is complete.")


def find_source(name: str) -> Source:
    path = Path(os.path.expanduser(name))
    notices: list[str] = []
    names = None
    try:
        if name and path.is_dir():
            files = _folder(name, path, notices)
        elif path.is_file():
            files, names = [path], [name]
        elif name and path.exists():
            raise InputError(f"{name} is a pipe or a device, but data is read more than once. Save it to a file.")
        elif _HUB_PREFIX.match(name) or _could_be_on_hub(name):
            files = _download(name)
            names = [name if len(files) == 1 else f"{name}, part {part}" for part in range(1, len(files) + 1)]
        else:
            files = _matches(name, path)
        stamps = [_stamp(file) for file in files]
        digest = hashlib.sha256(b"".join(map(_file_digest, files))).hexdigest()
    except OSError as error:
        raise InputError(printable(f"Can't open the data in {error.filename or name}: {error.strerror}.")) from error
    return Source(name, files, [printable(str(file)) for file in names or files], digest, stamps, notices)


@contextmanager
def blank_source(rows: int) -> Iterator[Source]:
    """Rows with an empty prompt, as TRL makes them for an environment that has no data set."""
    with tempfile.TemporaryDirectory(prefix="instep-") as folder:
        path = Path(folder, "blank.jsonl")
        path.write_text('{"prompt": [{"role": "user", "content": ""}]}\n' * rows)
        yield replace(find_source(str(path)), name=_BLANK, file_names=[_BLANK])


def _stamp(file: Path) -> tuple[int, int]:
    status = file.stat()
    return status.st_size, status.st_mtime_ns


def _file_digest(file: Path) -> bytes:
    with file.open("rb") as stream:
        return hashlib.file_digest(stream, "sha256").digest()


def _folder(name: str, folder: Path, notices: list[str]) -> list[Path]:
    """The data files below a folder, in the order of their names."""
    if (folder / "dataset_dict.json").is_file():
        splits = sorted(entry.name for entry in folder.iterdir() if entry.is_dir())
        if "train" not in splits and len(splits) != 1:
            raise InputError(printable(f"{name} has the splits {listed(splits)}. Name one, as in {name}/SPLIT."))
        split = "train" if "train" in splits else splits[0]
        if len(splits) > 1:
            notices.append(printable(f"Read only the train split of {name}, which has {listed(splits)}."))
        return _folder(name, folder / split, notices)
    if (folder / "state.json").is_file() and (shards := _shards(folder)):
        return shards

    found = {path.relative_to(folder).as_posix(): path for path in folder.rglob("*") if path.is_file()}
    inside = sorted(text for text in found if not any(_NOT_DATA.fullmatch(part) for part in text.split("/")))
    wanted = [text for text in inside if format_hint(found[text])]
    if not wanted:
        raise InputError(f"The folder {name} holds no data files, such as .jsonl, .json, .csv, .parquet or .txt.")
    wanted = [text for text in wanted if not text.lower().endswith(".md")] or wanted
    if any(map(_TRAINING_SPLIT.search, wanted)):
        wanted = [text for text in wanted if _TRAINING_SPLIT.search(text) or not _EVALUATION_SPLIT.search(text)]
    if others := sorted(set(inside) - set(wanted)):
        count = counted(len(others), "file")
        images = " An image is read only where a row names it." * any(map(IMAGE_FILE.search, others))
        notices.append(printable(f"Left out {count} in {name}, as test data or not data: {listed(others, 5)}.{images}"))
    return [found[text] for text in wanted]


def _shards(folder: Path) -> list[Path]:
    """The files of a saved `datasets` folder. Those that its `map` left beside them are not part of it."""
    try:
        state = json.loads((folder / "state.json").read_bytes())
        return [folder / Path(entry["filename"]).name for entry in state["_data_files"]]
    except (ValueError, KeyError, TypeError):
        return []


def _matches(name: str, path: Path) -> list[Path]:
    if glob.has_magic(name):
        if files := [Path(match) for match in sorted(glob.glob(str(path), recursive=True)) if os.path.isfile(match)]:
            return files
        raise InputError(f"No data file matches {name}.")
    hint = suggestion(path.name, os.listdir(path.parent) if path.parent.is_dir() else [])
    raise InputError(printable(f"There is no data file or folder {name or repr(name)}.{hint}"))


def _could_be_on_hub(name: str) -> bool:
    """Whether a name is taken for a Hub data set. One that looks like a path isn't, so a typo stays off the network."""
    return bool(_HUB_NAME.fullmatch(name)) and not format_hint(Path(name)) and not Path(name.split("/")[0]).exists()


def _download(name: str) -> list[Path]:
    """The Arrow files in which `datasets` keeps one split."""
    parts = _HUB_NAME.fullmatch(_HUB_PREFIX.sub("", name, count=1))
    if parts is None:
        raise InputError(f"{name} is not a data set's name. Write hf:OWNER/NAME, or hf:OWNER/NAME/SUBSET:SPLIT.")
    try:
        import datasets
    except ImportError as error:
        raise InputError(
            f"{name} is not a file or folder here. To read it from the Hugging Face Hub: pip install 'instep[datasets]'"
        ) from error
    try:
        split = datasets.load_dataset(parts["name"], parts["subset"], split=parts["split"] or "train")
    except Exception as error:  # It raises errors of many families for a name or a connection that fails.
        reason = printable(" ".join(str(error).split())[:400])
        raise InputError(f"{name} is not a file or folder here, and the Hub did not provide it: {reason}") from error
    return [Path(entry["filename"]) for entry in split.cache_files]
