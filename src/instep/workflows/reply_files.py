"""The checks of an --out that names a file for replies."""

import os
from collections.abc import Sequence
from pathlib import Path

from instep.data.sources import find_source
from instep.errors import InputError


def check_out(out: Path, data: Sequence[str]) -> None:
    """Refuse a file that can't be written, or that is among the data. What it holds is for the caller to judge."""
    if out.is_dir():
        raise InputError(f"--out {out} is a folder. Name a file for the replies, such as {out / 'replies.jsonl'}.")
    if out.exists() and not out.is_file():
        raise InputError(f"--out {out} is a device or a pipe. The replies need an ordinary file.")
    if out.exists() and any(out.samefile(file) for name in data for file in find_source(name).files):
        raise InputError(f"--out {out} is among the --data files, and the replies would overwrite it.")
    folder = next(parent for parent in out.absolute().parents if os.path.lexists(parent))
    if not folder.is_dir():
        raise InputError(f"Can't make the folder for the replies, {out.parent}: {folder} is not a folder.")
    if not os.access(folder, os.W_OK):
        raise InputError(f"The replies can't be written to {out}: its folder is read-only.")
